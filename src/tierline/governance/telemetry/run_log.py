"""The run log: a line for each thing that a run does, with names, outcomes and counts, and never content."""

import logging

from tierline.core import events as e
from tierline.governance.telemetry.protocols import ObservedJournal

log = logging.getLogger("tierline.runs")


def log_event(journal: ObservedJournal, event: e.Event) -> None:
    level, fields = _level_and_fields(event)
    if fields is not None and log.isEnabledFor(level):
        fields = {"session": journal.state.session, "path": journal.redactor.redact(event.path), **fields}
        line = " ".join(f"{name}={_format_value(value)}" for name, value in fields.items() if value is not None)
        log.log(level, "%s %s", event.type, line, extra={"tierline": {"event": event.type, **fields}})


def _level_and_fields(event: e.Event) -> tuple[int, dict[str, object] | None]:
    match event:
        case e.RunStarted():
            return logging.INFO, {"trace": event.trace and event.trace.split("-")[1]}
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
        case _:
            return logging.DEBUG, None


def _format_value(value: object) -> str:
    """A model chooses some names, and must not be able to start a line or a field with one."""
    text = str(value)
    return text if text.isprintable() and " " not in text else ascii(text)
