"""An exported session as a test. The agent's own code runs, and all that is outside it is from the file."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tierline.orchestration.agent import Agent


def replay(file: str | os.PathLike[str], agent: Agent | str, *, deps: Any = None) -> None:
    """Raise `AssertionError`, with a diff, at the first thing that the agent does otherwise than in the file.

    Args:
        file: What `tierline export` wrote.
        agent: Today's agent. One that is named as "module:name" is imported without need of its model's key.
        deps: For the agent's plugins and workflows. No tool runs, so none needs them.
    """
    __tracebackhide__ = True
    from tierline.config.project import load_agent
    from tierline.orchestration.blocking import block_on
    from tierline.testing.replay.casting import from_code, keyless
    from tierline.testing.replay.playback import first_divergence
    from tierline.testing.replay.recording import Recording

    recording = Recording(file)
    if isinstance(agent, str):
        with keyless(recording):
            agent = load_agent(agent)
    if divergence := block_on(first_divergence(recording, from_code(agent), deps)):
        raise AssertionError(f"{os.fspath(file)}: {divergence}")
