"""Renders a session as lines for the scrollback, each printed once, and as a live view of what is under way."""

from collections.abc import Sequence

from tierline.channels.common import layout
from tierline.channels.common.event_summary import server_tool_notes
from tierline.channels.common.format import format_wait
from tierline.channels.common.layout import StyledLine
from tierline.channels.common.mentions import strip_attached_files
from tierline.channels.common.screen import abbreviate, styled_text
from tierline.channels.terminal.output.call_node import draw_excerpt, truncate
from tierline.channels.terminal.output.call_tree import TerminalCallTree
from tierline.channels.terminal.output.markdown import StreamingMarkdown
from tierline.channels.terminal.output.scrollback import ScrollbackBuffer
from tierline.coding.partial_reply import with_partial_replies
from tierline.core.events import Event, ModelFinished, RunFinished
from tierline.core.messages import Attachment
from tierline.orchestration.views.items import (
    MessageChanged,
    NoticeAdded,
    QuestionChanged,
    RunChanged,
    StepChanged,
    TodosChanged,
    ToolCallChanged,
)
from tierline.orchestration.views.session_view import SessionView

MESSAGE_LINES = 30  # Of the user's own message, when it is printed back.


class TerminalRenderer:
    def __init__(self, scrollback: ScrollbackBuffer) -> None:
        self._scrollback = scrollback
        self._reset()

    def _reset(self) -> None:
        self.view = SessionView(keep_finished=False)
        self.tree = TerminalCallTree(self._scrollback)
        self.messages_received = 0  # From the user.
        self._reply: StreamingMarkdown | None = None
        self._reasoning: list[str] = []
        self._scrollback.expandable = ""

    def show(self, event: Event) -> None:
        for change in self.view.apply(event):
            match change:
                case MessageChanged():
                    self._on_message(change)
                case ToolCallChanged():
                    self.tree.on_call(change)
                case StepChanged():
                    self.tree.on_step(change)
                case QuestionChanged():
                    self.tree.on_question(change)
                case TodosChanged():
                    self.tree.on_todos(change)
                case NoticeAdded(kind="model_error") if _is_overflow(event):
                    pass  # A compaction follows, or else the run's own error.
                case NoticeAdded():
                    self._on_notice(change)
                case RunChanged(event=RunFinished() as ending):
                    self._on_run_end(ending)
        self.tree.flush()

    def replay(self, events: Sequence[Event], runs: int) -> None:
        """Switch to a stored session, and print only its last few runs."""
        self._reset()
        events = with_partial_replies(events)
        starts = [0, *(at for at, event in enumerate(events[:-1], 1) if _is_final_run_end(event))]
        start = starts[-min(len(starts), max(1, runs))]
        self.view.load(events[:start])
        if start and runs:
            self._scrollback.write(styled_text(("Earlier messages are not shown.", "dim")))
        printed = len(self._scrollback.lines)
        for event in events[start:]:
            self.show(event)
        if not runs:
            del self._scrollback.lines[printed:]

    def echo(self, message: str, files: Sequence[Attachment] = ()) -> None:
        rows = strip_attached_files(message).split("\n")
        more = f"\n… {len(rows) - MESSAGE_LINES:,} more lines" if len(rows) > MESSAGE_LINES else ""
        shown = "\n".join(truncate(row, 2000) for row in rows[:MESSAGE_LINES])
        is_shell_command = shown.startswith("!")
        text = styled_text((shown, "bold magenta" if is_shell_command else "bold"), (more, "dim italic"))
        self._scrollback.write(text, ("> ", "bold magenta" if is_shell_command else "bold cyan"))
        for file in files:
            self._scrollback.lines.append(layout.row(self._scrollback.width(), (f"  └ Attached {file.name}", "dim")))

    def take_final_lines(self) -> list[StyledLine]:
        self._flush_reply()
        lines = self._scrollback.lines
        self._scrollback.lines = []
        return lines

    def draw_live(self, spinner: str) -> list[StyledLine]:
        width = self._scrollback.width()
        lines = self.tree.draw_live(spinner)
        if reasoning := "".join(self._reasoning[-400:])[-width * 4 :].strip():
            lines += [[], *layout.draw(styled_text((" ".join(reasoning.split()), "dim italic")), width, "  ")[-3:]]
        if self._reply:
            lines += self._reply.preview(width)
        return lines

    def _on_message(self, change: MessageChanged) -> None:
        message = change.message
        if message.author == "user":
            if change.what == "queued":
                self.messages_received += 1
            else:
                self.echo(message.text, message.files)
        elif message.is_root:
            self._on_root_reply(change)
        else:
            self.tree.on_subagent_reply(change)
        if change.what == "completed" and message.reply:
            for note in server_tool_notes(message.reply):
                self.tree.add_note(message.parent, note)

    def _on_root_reply(self, change: MessageChanged) -> None:
        match change.what:
            case "text":
                self._end_reasoning()
                self._reply = self._reply or StreamingMarkdown()
                self._reply.add(change.delta)
            case "reasoning":
                self._reasoning.append(change.delta)
            case "completed":
                self._end_reply()
            case _ if self.view.ending:  # What the end of the run cut short stays on screen.
                self._end_reply()
            case "retracted":
                if self._reply and self._reply.has_begun:
                    self.tree.add_note(None, "The text above is taken back.")
                self._reply = None
            case "dropped":
                self._reasoning = []

    def _on_notice(self, notice: NoticeAdded) -> None:
        match notice.kind:
            case "warning":
                self._scrollback.problem("warning", notice.text)
            case "nudge":
                self.tree.add_note(notice.owner, f"Told the model: {abbreviate(notice.text, 200)}", "yellow")
            case "model_error":
                self.tree.add_note(notice.owner, f"The model failed: {abbreviate(notice.text, 200)}")
            case "fallback":
                self.tree.add_note(notice.owner, f"Falling back to {notice.text}.", "yellow")
            case "compaction":
                self.tree.add_note(notice.owner, "Context compacted.")
            case "handoff":
                self.tree.add_note(notice.owner, f"{notice.text} takes over.")
            case "signal" | "retry" | "undo":
                self.tree.add_note(notice.owner, notice.text, "cyan")

    def _on_run_end(self, ending: RunFinished) -> None:
        if _is_final_run_end(ending):
            self.tree.close()
        if ending.status == "cancelled":
            self._scrollback.write(styled_text(("Interrupted.", "yellow")), ("⊘ ", "yellow"))
        elif ending.error:
            self._scrollback.problem("error" if ending.status == "failed" else "warning", ending.error)
        elif wait := format_wait(self.view.waiting_for, ending.wake_at):
            self._scrollback.write(styled_text((f"{wait}.", "dim")))

    def _flush_reply(self, *, last: bool = False) -> None:
        if self._reply:
            self._scrollback.write_prose(self._reply.take_final_lines(self._scrollback.width(), last=last))

    def _end_reply(self) -> None:
        self._flush_reply(last=True)
        self._reply = None
        self._end_reasoning()

    def _end_reasoning(self) -> None:
        if reasoning := "".join(self._reasoning).strip():
            self._scrollback.expandable = reasoning
            excerpt = draw_excerpt(" ".join(reasoning.split()), self._scrollback.width() - 2, 1, "dim italic")
            self._scrollback.write_block(layout.prefix_lines(excerpt, ("∴ ", "dim"), "  "))
        self._reasoning = []


def _is_overflow(event: Event) -> bool:
    return isinstance(event, ModelFinished) and event.failure == "overflow"


def _is_final_run_end(event: Event) -> bool:
    return isinstance(event, RunFinished) and event.status in ("completed", "cancelled")
