"""The run log: a line for each thing that a run does, with names, outcomes and counts, and never content."""

import logging
from collections import Counter

from tierline.core import events as e
from tierline.governance.telemetry.protocols import ObservedJournal
from tierline.governance.telemetry.signals import taken_signals

log = logging.getLogger("tierline.runs")


def log_event(journal: ObservedJournal, event: e.Event) -> None:
    _log_line(journal, event, *_level_and_fields(event))
    for signal in taken_signals(journal.state, event):
        _log_line(journal, signal, logging.INFO, {"name": signal.name, "by": signal.actor})


def _log_line(journal: ObservedJournal, event: e.Event, level: int, fields: dict[str, object] | None) -> None:
    if fields is not None and log.isEnabledFor(level):
        fields = {"session": journal.state.session, "path": journal.redactor.redact(event.path), **fields}
        line = " ".join(f"{name}={_format_value(value)}" for name, value in fields.items() if value is not None)
        log.log(level, "%s %s", event.type, line, extra={"tierline": {"event": event.type, **fields}})


def _level_and_fields(event: e.Event) -> tuple[int, dict[str, object] | None]:
    match event:
        case e.RunStarted():
            return logging.INFO, {"trace": event.trace and event.trace.split("-")[1], "undoes": event.undoes}
        case e.RunFinished():
            return logging.INFO, {"status": event.status, "seconds": event.seconds}
        case e.QuestionAsked():
            return logging.INFO, {"id": event.id, "cause": event.cause, "tool": event.tool}
        case e.ModelStarted():
            return logging.DEBUG, {"model": event.model}
        case e.ModelFinished(reply=reply):
            tokens = {"input_tokens": reply.usage.input_tokens, "output_tokens": reply.usage.output_tokens}
            if event.error is None:
                return logging.DEBUG, {"outcome": "ok", **tokens}
            return logging.INFO, {"outcome": "error", **tokens}
        case e.ToolStarted():
            return logging.DEBUG, {"tool": event.tool, "effect": event.effect}
        case e.ToolFinished():
            level = logging.DEBUG if event.outcome == "ok" else logging.INFO
            return level, {"tool": event.tool[:64], "outcome": event.outcome}
        case e.ToolRequested(undoes=str(write)):
            return logging.INFO, {"tool": event.tool, "undoes": write}
        case e.ToolRetrying():
            return logging.INFO, {"retry": event.retry}
        case e.ToolDeferred():
            return logging.DEBUG, {}
        case e.StepReopened():
            return logging.INFO, {}
        case e.WaitStarted():
            return logging.INFO, {"name": event.name}
        case e.UndoRequested():
            return logging.INFO, {"run": event.run, "by": event.actor}
        case e.UndoFinished():
            return logging.INFO, dict(Counter[str](item.status for item in event.items))
        case _:
            return logging.DEBUG, None


def _format_value(value: object) -> str:
    """A model chooses some names, and must not be able to start a line or a field with one."""
    text = str(value)
    return text if text.isprintable() and " " not in text else ascii(text)
