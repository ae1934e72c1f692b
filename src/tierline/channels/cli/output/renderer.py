"""Prints a run as it happens, and a summary at its end."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tierline.channels.cli.output.undo import undo_lines
from tierline.channels.common.event_summary import server_tool_notes
from tierline.channels.common.format import format_count, format_duration, format_tokens
from tierline.channels.common.screen import ConsoleScreen, abbreviate, format_call
from tierline.core import events as e
from tierline.core.results import Result
from tierline.orchestration.views.items import (
    MessageChanged,
    NoticeAdded,
    StepChanged,
    StepView,
    TodoItem,
    TodosChanged,
    ToolCallChanged,
    ToolCallView,
)
from tierline.orchestration.views.session_view import SessionView

_STATUS_STYLES = {"completed": "green", "waiting": "yellow", "limit": "yellow"}
_TODO_MARKS = {"pending": ("[ ]", ""), "doing": ("[>]", "bold"), "done": ("[x]", "dim")}


class CLIRenderer:
    """`history` is what a resumed run did before. It is not printed, but places the calls that are still open."""

    def __init__(self, screen: ConsoleScreen, *, stream_answer: bool, history: Iterable[e.Event] = ()) -> None:
        self._screen = screen
        self._stream_answer = stream_answer
        self._view = SessionView(keep_finished=False).load(history)
        self._printed_todos: tuple[TodoItem, ...] = ()
        self.has_printed_answer = False

    def show(self, event: e.Event) -> None:
        was_compacting = self._view.is_compacting
        for change in self._view.apply(event):
            match change:
                case MessageChanged() if change.message.is_root or change.message.author == "model":
                    self._show_message(change)
                case ToolCallChanged():
                    self._show_call(change)
                case StepChanged("started", StepView(kind="workflow") as step):
                    self._screen.line(_indent(step.parent), ("◆ ", "cyan"), abbreviate(step.name))
                case NoticeAdded("undo") if isinstance(event, e.UndoFinished) and event.items:
                    for parts in undo_lines(event.items):
                        self._screen.line(_indent(change.owner), *parts)
                case NoticeAdded("model_error") if isinstance(event, e.ModelFinished) and event.failure == "overflow":
                    pass  # A compaction follows, or else the run's own error.
                case NoticeAdded():
                    self._show_notice(change)
                case TodosChanged():
                    self._show_todos(change)
        if self._view.is_compacting and not was_compacting:
            self._screen.hint("thinking…")

    def _show_message(self, change: MessageChanged) -> None:
        screen = self._screen
        message = change.message
        indent = _indent(message.parent)
        match change.what:
            case "started" if message.author == "model":
                screen.hint("thinking…")
            case "text" if not message.is_root:
                speaker = message.agent or (message.subagent.name if message.subagent else message.model)
                screen.aside(message.path, f"{indent}{speaker}: ", change.delta)
            case "text" if self._stream_answer:
                screen.answer(change.delta)
                self.has_printed_answer = True
            case "reasoning":
                screen.aside(f"{message.path} thinks", f"{indent}thinking: ", change.delta)
            case "retracted" if self._stream_answer or not message.is_root:
                screen.line((f"{indent}(the text above is taken back)", "dim"))
            case "completed" if reply := message.reply:
                if not (message.is_root and reply.stop == "pause"):  # The next reply goes on with a paused one.
                    screen.end_line()
                for note in server_tool_notes(reply):
                    screen.line((f"{indent}{note}", "dim"))
            case "completed":
                screen.end_line()

    def _show_call(self, change: ToolCallChanged) -> None:
        screen = self._screen
        call = change.call
        indent = _indent(call.parent)
        match change.what:
            case "requested":
                screen.line(indent, ("→ ", "cyan"), format_call(call.tool, call.arguments))
            case "reopened":
                screen.line(indent, ("↻ ", "cyan"), format_call(call.tool, call.arguments))
            case "deferred":
                screen.line(indent, ("… ", "yellow"), abbreviate(call.tool), ("  pending, in the background", "dim"))
            case "retrying":
                detail = f"  retry {call.retries}, after: {abbreviate(call.value, 200)}"
                screen.line(indent, ("↻ ", "yellow"), abbreviate(call.tool), (detail, "dim"))
            case "edited":
                screen.line(indent, ("  changed to ", "yellow"), format_call(call.tool, call.arguments))
            case "progress" if progress := change.progress:
                count = f" {progress.done:g}/{progress.total:g}" if progress.done is not None and progress.total else ""
                screen.hint(f"{_indent(call)}{abbreviate(progress.text, 60)}{count}")
            case "finished":
                mark = ("✓ ", "green") if call.status == "ok" else ("✗ ", "red")
                took = "" if call.seconds is None else f" ({format_duration(call.seconds)})"
                value = abbreviate(call.value, 100 if call.status == "ok" else 300)
                if call.status == "ok" and call.tool in ("edit_file", "apply_patch") and isinstance(call.value, str):
                    value = abbreviate(call.value.partition("\n")[0])  # The changed lines follow.
                screen.line(indent, mark, abbreviate(call.tool), took, (f"  {value}", "dim"))

    def _show_notice(self, notice: NoticeAdded) -> None:
        screen = self._screen
        indent = _indent(notice.owner)
        match notice.kind:
            case "warning":
                screen.problem("warning", notice.text)
            case "fallback":
                screen.line((f"{indent}falling back to {notice.text}", "yellow"))
            case "model_error":
                screen.line((f"{indent}✗ model ", "red"), (abbreviate(notice.text, 200), "dim"))
            case "nudge":
                screen.line((f"{indent}! told the model: {abbreviate(notice.text, 200)}", "yellow"))
            case "compaction" if notice.text in ("shrink", "summary", "list"):
                screen.line((f"{indent}(the conversation was shortened to fit the model)", "dim"))
            case "handoff":
                screen.line((f"{indent}⇒ {notice.text} takes over", "cyan"))
            case "signal" | "retry" | "undo":
                screen.line((f"{indent}{notice.text}", "cyan"))

    def _show_todos(self, change: TodosChanged) -> None:
        for todo in change.todos:
            if todo not in self._printed_todos:  # The whole list comes again with each change to an item.
                mark, style = _TODO_MARKS[todo.status]
                self._screen.line((f"{_indent(change.owner)}{mark} {abbreviate(todo.text)}", style))
        self._printed_todos = change.todos


def _indent(owner: ToolCallView | StepView | None) -> str:
    """For what is a part of `owner`. A subagent shares the level of the call or step that started it."""
    if owner is None:
        return ""
    if isinstance(owner, StepView) and owner.kind == "subagent" and owner.parent:
        return _indent(owner.parent)
    return _indent(owner.parent) + "  "


def print_run_summary(screen: ConsoleScreen, result: Result, events: Sequence[e.Event]) -> None:
    """One line for the whole run, also the parts of it that earlier processes did."""
    starts = [event for event in events if isinstance(event, e.RunStarted)]
    first = next((start.seq for start in starts if start.run == starts[-1].run), 0)
    own = [event for event in events if event.seq > first]  # A background call keeps the path of an earlier run.
    used = Counter({event.path: event.tool for event in own if isinstance(event, e.ToolStarted)}.values())
    errors = sum(isinstance(event, e.ToolFinished) and event.outcome != "ok" for event in own)
    errors += sum(isinstance(event, e.ModelFinished) and event.error is not None for event in own)
    tools = ", ".join(f"{name} ({count})" if count > 1 else name for name, count in used.items()) or "none"
    facts = [
        format_count(result.steps, "step"),
        format_count(errors, "error"),
        f"tools: {tools}",
        f"tokens: {format_tokens(result.usage)}",
    ]
    if result.usage.usd:
        facts.append(f"${result.usage.usd:.4f}")
    facts.append(f"session {result.session}")
    status = (result.status, f"bold {_STATUS_STYLES.get(result.status, 'red')}")
    screen.line(status, ("".join(f" · {fact}" for fact in facts), "dim"))
