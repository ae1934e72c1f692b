"""Telemetry: spans, metrics and log lines.

They come from stored events, so they hold only what the journal does. When nothing receives them, a run is left
exactly as it was, and OpenTelemetry is not imported.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tierline.core.context import AgentSpec, Context
from tierline.core.events import Event
from tierline.core.plugin import Plugin
from tierline.core.records import StoredRecord, to_event
from tierline.governance.telemetry import activation, run_log
from tierline.governance.telemetry.protocols import ObservedJournal

_SUPPRESSED = ContextVar("unobserved", default=False)


@dataclass(frozen=True)
class RunTelemetry:
    """`begin` takes the number of the run that starts, and returns the `traceparent` of its span."""

    agent: AgentSpec
    open_span: Callable[[int], str | None] = lambda run: None


@contextmanager
def instrument_run(agent: AgentSpec, journal: ObservedJournal) -> Iterator[RunTelemetry]:
    """Instrument one attempt of a run. When this ends, however it ends, so has every span."""
    if _SUPPRESSED.get():
        yield RunTelemetry(agent)
        return
    with ExitStack() as stack:
        telemetry = RunTelemetry(agent)
        if run_log.log.isEnabledFor(logging.INFO):
            _subscribe(journal, partial(run_log.log_event, journal))
        if activation.activate_telemetry():
            from tierline.governance.telemetry.tracing import TracingPlugin

            tracing = TracingPlugin(agent.name, journal)
            stack.callback(tracing.end)
            _subscribe(journal, tracing.on_stored_event)
            telemetry = RunTelemetry(_with_plugin(agent, tracing), tracing.begin)
        if problem := activation.pop_setup_problem():
            telemetry = replace(telemetry, agent=_with_plugin(telemetry.agent, _TelemetryWarningPlugin(problem)))
        yield telemetry


@contextmanager
def suppress_telemetry() -> Iterator[None]:
    """For a run that is only a means to something else, and that nobody would call one."""
    token = _SUPPRESSED.set(True)
    try:
        yield
    finally:
        _SUPPRESSED.reset(token)


def _with_plugin(agent: AgentSpec, plugin: Plugin) -> AgentSpec:
    return replace(agent, plugins=(plugin, *agent.plugins))


def _subscribe(journal: ObservedJournal, on_stored_event: Callable[[Event], None]) -> None:
    """`on_event` comes a little later. A span has to exist before the work that it is the parent of."""
    previous = journal.on_stored

    def on_stored(records: list[StoredRecord]) -> None:
        previous(records)
        for record in records:
            try:
                on_stored_event(to_event(record))
            except Exception as error:  # A program's own span processor runs in here.
                run_log.log.warning("Telemetry failed on %s: %s", record.type, type(error).__name__)

    journal.on_stored = on_stored


@dataclass
class _TelemetryWarningPlugin(Plugin):
    text: str

    async def around_run(self, ctx: Context, proceed: Callable[[], Any]) -> Any:
        ctx.warn(self.text)
        return await proceed()
