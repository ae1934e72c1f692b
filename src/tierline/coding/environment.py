"""Tells the model the date, the branch, the status and the toolchain, without changing its prompt within a session."""

from pathlib import Path

from tierline.core.events import Event
from tierline.core.plugin import Plugin
from tierline.orchestration.state.session_state import SessionState


class EnvironmentPlugin(Plugin):
    pass


async def environment_events(root: Path, state: SessionState) -> list[Event]:
    """What to record before a new goal."""
    return []
