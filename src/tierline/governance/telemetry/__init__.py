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
    """`begin` is told the number of the run that starts, and returns the `traceparent` of its span."""

    agent: AgentSpec
    begin: Callable[[int], str | None] = lambda run: None


@contextmanager
def instrument_run(agent: AgentSpec, journal: ObservedJournal) -> Iterator[RunTelemetry]:
    """Watch one stretch of a run. When this ends, however it ends, so has every span."""
    if _SUPPRESSED.get():
        yield RunTelemetry(agent)
        return
    with ExitStack() as stack:
        watch = RunTelemetry(agent)
        if run_log.log.isEnabledFor(logging.INFO):
            _subscribe(journal, partial(run_log.log_event, journal))
        if activation.activate_telemetry():
            from tierline.governance.telemetry.tracing import TracingPlugin

            tracing = TracingPlugin(agent.name, journal)
            stack.callback(tracing.end)
            _subscribe(journal, tracing.hear)
            watch = RunTelemetry(replace(agent, plugins=(tracing, *agent.plugins)), tracing.begin)
        if problem := activation.pop_setup_problem():
            watch = replace(
                watch, agent=replace(watch.agent, plugins=(_TelemetryWarningPlugin(problem), *watch.agent.plugins))
            )
        yield watch


@contextmanager
def suppress_telemetry() -> Iterator[None]:
    """For a run that is only a means to something else, and that nobody would call one."""
    token = _SUPPRESSED.set(True)
    try:
        yield
    finally:
        _SUPPRESSED.reset(token)


def _subscribe(journal: ObservedJournal, hear: Callable[[Event], None]) -> None:
    """`on_event` comes a little later. A span has to exist before the work that it is the parent of."""
    others = journal.on_stored

    def stored(records: list[StoredRecord]) -> None:
        others(records)
        for record in records:
            try:
                hear(to_event(record))
            except Exception as error:  # A program's own span processor runs in here.
                run_log.log.warning("Telemetry failed on %s: %s", record.type, type(error).__name__)

    journal.on_stored = stored


@dataclass
class _TelemetryWarningPlugin(Plugin):
    text: str

    async def around_run(self, ctx: Context, proceed: Callable[[], Any]) -> Any:
        ctx.warn(self.text)
        return await proceed()
