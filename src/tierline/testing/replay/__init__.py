"""`replay`, which runs an exported session as a regression test.

The agent's own code runs. Everything outside it comes from the exported file.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tierline.core.messages import ModelBackend
    from tierline.orchestration.agent import Agent


def replay(
    file: str | os.PathLike[str], agent: Agent | str, *, deps: Any = None, model: ModelBackend | str | None = None
) -> None:
    """Raise `AssertionError`, with a diff, at the first thing that the agent does otherwise than in the file.

    Args:
        file: What `tierline export` wrote.
        agent: The agent as it is now. One that is named as "module:name" is imported without need of its model's key.
        deps: For the agent's instructions, validators, plugins and workflows. No tool runs, so none needs them.
        model: The one that a run was given as its own. It is not asked, and only its context window counts.

    Example:
        replay("tests/refund.jsonl", "desk:agent", deps=Deps(orders={}))
    """
    __tracebackhide__ = True
    from tierline.coding.project import load_agent
    from tierline.orchestration.run_settings import checked_model
    from tierline.orchestration.sync import block_on
    from tierline.testing.replay.agent_factory import factory_from_agent, placeholder_api_keys
    from tierline.testing.replay.recording import SessionRecording
    from tierline.testing.replay.runner import first_divergence

    recording = SessionRecording(file)
    with placeholder_api_keys(recording):
        loaded = load_agent(agent) if isinstance(agent, str) else agent
        own_model = checked_model(model)
    if divergence := block_on(first_divergence(recording, factory_from_agent(loaded), deps, own_model)):
        raise AssertionError(f"{os.fspath(file)}: {divergence}")
