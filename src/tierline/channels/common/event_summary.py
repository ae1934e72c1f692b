"""One-line summaries of events. Text of any length is cut to fit."""

from collections import Counter

from tierline.channels.common.format import format_tokens
from tierline.channels.common.screen import abbreviate, format_call
from tierline.core import events as e
from tierline.core.messages import Reply
from tierline.core.results import UndoStatus

UNDO_LABELS: dict[UndoStatus, str] = {
    "pending": "to undo",
    "irreversible": "cannot be undone",
    "undone": "undone",
    "kept": "kept",
    "failed": "failed",
    "unknown": "unknown",
}


def summarize_event(event: e.Event) -> str:
    match event:
        case e.SessionCreated():
            return f"agent {event.agent}, {event.at.astimezone():%Y-%m-%d}"
        case e.SessionForked():
            return f"from {event.parent}"
        case e.SessionErased():
            return f"by {event.actor}: {abbreviate(event.reason)}"
        case e.InputReceived():
            files = "".join(f" [{abbreviate(file.name)}]" for file in event.files)
            return f"{event.actor}: {abbreviate(event.text)}{files}"
        case e.CancelRequested():
            return f"by {event.actor}"
        case e.ResumeRequested(retry_failed=True):
            return f"by {event.actor}, to try the failed steps again"
        case e.RunStarted(undoes=int(run)):
            return f"to undo run {run}"
        case e.RunFinished(status="waiting", has_replied=True):
            return f"waiting for background calls, after the reply: {abbreviate(event.output)}"
        case e.RunFinished():
            return f"{event.status} {abbreviate(event.error or '')}"
        case e.ContextTainted():
            return abbreviate(event.source)
        case e.HandoffRequested():
            return f"to {event.agent}"
        case e.ContextCompacted():
            return f"{event.how}: messages {event.start} to {event.stop}"
        case e.StrategyStarted() | e.NodeStarted():
            return event.name
        case e.StrategyFinished():
            return abbreviate(event.output)
        case e.SleepStarted():
            return f"until {event.until.astimezone():%Y-%m-%d %H:%M:%S}"
        case e.ModelStarted():
            return event.model
        case e.ModelFinished(reply=reply):
            text = event.error or reply.text or f"calls {', '.join(call.name for call in reply.tool_calls)}"
            return f"\n{' ' * 14}".join([f"{abbreviate(text)} ({format_tokens(reply.usage)})", *reply_notes(reply)])
        case e.ToolRequested():
            return format_call(event.tool, event.arguments) + (f", to undo {event.undoes}" if event.undoes else "")
        case e.ToolDecided():
            return f"{event.verdict} (rule: {abbreviate(event.rule)})"
        case e.ToolStarted():
            return f"{event.tool} ({event.effect})"
        case e.ToolReconciled():
            return "it took effect" if event.happened else "it did not take effect"
        case e.ToolFinished():
            return f"{event.outcome}: {abbreviate(event.value)}"
        case e.QuestionAsked():
            return f"{event.id} {abbreviate(event.prompt)}"
        case e.QuestionAnswered():
            return f"{event.id} {describe_answer(event)}"
        case e.ValueRecorded(failed=True):
            return f"failed: {abbreviate(event.value)}"
        case e.ValueRecorded():
            return f"{event.name or 'step'} = {abbreviate(event.value)}"
        case _:
            return _summarize_wait_retry_or_undo(event)


def _summarize_wait_retry_or_undo(event: e.Event) -> str:
    match event:
        case e.WaitStarted():
            until = f" until {event.until.astimezone():%Y-%m-%d %H:%M:%S}" if event.until else ""
            return f"for the signal {abbreviate(event.name)}{until}"
        case e.WaitCancelled():
            return "it no longer waits"
        case e.SignalReceived():
            kept = "" if event.path else " (kept for a later wait)"
            return f"{abbreviate(event.name)} from {event.actor}: {abbreviate(event.value)}{kept}"
        case e.ToolDeferred():
            return "it goes on in the background"
        case e.ToolRetrying():
            return f"retry {event.retry}, after: {abbreviate(event.error)}"
        case e.StepReopened():
            return "it is tried again"
        case e.UndoRequested():
            return f"of run {event.run}, by {event.actor}"
        case e.UndoStarted() | e.UndoFinished():
            counts = Counter(UNDO_LABELS[item.status] for item in event.items)
            return ", ".join(f"{count:,} {label}" for label, count in counts.items()) or "no writes"
        case _:
            return ""


def reply_notes(reply: Reply) -> list[str]:
    repairs = (f"repaired: {note}" for note in reply.repairs)
    return [*server_tool_notes(reply), *repairs, *(f"warning: {note}" for note in reply.warnings)]


def server_tool_notes(reply: Reply) -> list[str]:
    """What the provider's own tools did, and the sources that the reply cites."""
    calls = [f"the provider ran {format_call(call.name, call.arguments)}" for call in reply.server_tool_calls]
    sources = dict.fromkeys(
        f"{abbreviate(cited.title)} {abbreviate(cited.url, 2000)}".strip() for cited in reply.citations
    )
    return calls + [f"source: {source}" for source in sources if source]


def describe_answer(answer: e.QuestionAnswered) -> str:
    if answer.withdrawn:
        return f"withdrawn, because {answer.reason}"
    if not answer.approve:
        verb = "denied"
    elif answer.value in (None, {}):
        verb = "approved"
    else:
        verb = "answered"
    detail = answer.arguments or answer.value or answer.reason
    text = f"{verb} by {answer.actor}{' (automatic)' if answer.automatic else ''}"
    return f"{text}: {abbreviate(detail)}" if detail else text
