"""Spans, metrics and log lines are made from stored events, so they hold nothing that the journal would not.

With nobody to receive them, a run is left exactly as it was, and OpenTelemetry is not imported.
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
from tierline.core.records import Record, unseal
from tierline.governance.telemetry import lines, switch
from tierline.governance.telemetry.source import Source

_UNOBSERVED = ContextVar("unobserved", default=False)


@dataclass(frozen=True)
class Watch:
    """`begin` is told the number of the run that starts, and returns the `traceparent` of its span."""

    agent: AgentSpec
    begin: Callable[[int], str | None] = lambda run: None


@contextmanager
def observed(agent: AgentSpec, journal: Source) -> Iterator[Watch]:
    """Watch one stretch of a run. When this ends, however it ends, so has every span."""
    if _UNOBSERVED.get():
        yield Watch(agent)
        return
    with ExitStack() as stack:
        watch = Watch(agent)
        if lines.log.isEnabledFor(logging.INFO):
            _listen(journal, partial(lines.write, journal))
        if switch.is_on():
            from tierline.governance.telemetry.tracing import Tracing

            tracing = Tracing(agent.name, journal)
            stack.callback(tracing.end)
            _listen(journal, tracing.hear)
            watch = Watch(replace(agent, plugins=(tracing, *agent.plugins)), tracing.begin)
        if problem := switch.take_problem():
            watch = replace(watch, agent=replace(watch.agent, plugins=(_Notice(problem), *watch.agent.plugins)))
        yield watch


@contextmanager
def unobserved() -> Iterator[None]:
    """For a run that is only a means to something else, and that nobody would call one."""
    token = _UNOBSERVED.set(True)
    try:
        yield
    finally:
        _UNOBSERVED.reset(token)


def _listen(journal: Source, hear: Callable[[Event], None]) -> None:
    """`on_event` comes a little later. A span has to exist before the work that it is the parent of."""
    others = journal.on_stored

    def stored(records: list[Record]) -> None:
        others(records)
        for record in records:
            try:
                hear(unseal(record))
            except Exception as error:  # A program's own span processor runs in here.
                lines.log.warning("Telemetry failed on %s: %s", record.type, type(error).__name__)

    journal.on_stored = stored


@dataclass
class _Notice(Plugin):
    text: str

    async def around_run(self, ctx: Context, proceed: Callable[[], Any]) -> Any:
        ctx.warn(self.text)
        return await proceed()
