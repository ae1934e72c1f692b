"""`replay`, which runs an exported session as a regression test.

The agent's own code runs. Everything outside it comes from the exported file.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tierline.orchestration.agent import Agent


def replay(file: str | os.PathLike[str], agent: Agent | str, *, deps: Any = None) -> None:
    """Raise `AssertionError`, with a diff, at the first thing that the agent does otherwise than in the file.

    Args:
        file: What `tierline export` wrote.
        agent: The agent as it is now. One that is named as "module:name" is imported without need of its model's key.
        deps: For the agent's plugins and workflows. No tool runs, so none needs them.
    """
    __tracebackhide__ = True
    from tierline.coding.project import load_agent
    from tierline.orchestration.sync import block_on
    from tierline.testing.replay.agent_factory import factory_from_agent, placeholder_api_keys
    from tierline.testing.replay.recording import SessionRecording
    from tierline.testing.replay.runner import first_divergence

    recording = SessionRecording(file)
    if isinstance(agent, str):
        with placeholder_api_keys(recording):
            agent = load_agent(agent)
    if divergence := block_on(first_divergence(recording, factory_from_agent(agent), deps)):
        raise AssertionError(f"{os.fspath(file)}: {divergence}")
