"""Checks a signal's value for its sender, against the type that today's code waits for.

The wait itself has the last word. So if its type cannot be had quickly, the signal is let through.
"""

import asyncio
from contextlib import suppress
from typing import Any

from tierline.core.context import AgentSpec
from tierline.core.errors import UsageError
from tierline.core.events import SignalReceived, WaitStarted
from tierline.core.output import OutputSchema
from tierline.core.store import Store
from tierline.orchestration.context import RunContext
from tierline.orchestration.state.session_state import SessionState
from tierline.orchestration.workflows.step_locator import StepLocator

TYPE_LOOKUP_SECONDS = 2.0


async def check_signal_type(
    store: Store, agent: AgentSpec, state: SessionState, wait: WaitStarted, signal: SignalReceived, deps: Any = None
) -> None:
    found = None
    if wait.is_typed:
        with suppress(Exception):
            async with asyncio.timeout(TYPE_LOOKUP_SECONDS):
                found = await StepLocator(store, state, deps, RunContext).start_at_root(agent).locate(wait.path)
    if found and isinstance(found.subject, OutputSchema):
        try:
            found.subject.load(signal.value)
        except UsageError as error:
            raise UsageError(f"The signal {signal.name} was not stored. {error}") from None
