"""Renders events as lines for the scrollback, each printed once, and as a live view of what is under way."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime

from rich.console import RenderableType

from tierline.channels.common import layout
from tierline.channels.common.event_summary import server_tool_notes
from tierline.channels.common.format import format_wake_time
from tierline.channels.common.layout import StyledLine
from tierline.channels.common.screen import StyledPart, abbreviate
from tierline.channels.common.usage_meter import SessionUsageMeter
from tierline.channels.terminal.input.mentions import strip_attached_files
from tierline.channels.terminal.output.call_tree import TerminalCallTree
from tierline.channels.terminal.output.call_view import TAIL_CHARS, draw_excerpt
from tierline.channels.terminal.output.markdown import StreamingMarkdown
from tierline.core import events as e
from tierline.core.json_values import as_text

MESSAGE_LINES = 30  # Of the user's own message, when it is printed back.
_COMPACTION_PATH = re.compile(
    r"/summary\d+-[0-9a-f]{6}/"
)  # The model's work on a compaction, which one line stands for.


class TerminalRenderer:
    def __init__(self, width: Callable[[], int]) -> None:
        self.width = width
        self._lines: list[StyledLine] = []
        self._packed = False  # Whether the last thing printed was a one-line call, which the next may follow closely.
        self.reset()

    def reset(self) -> None:
        """Forget the session, for another."""
        self.seq = 0
        self.meter = SessionUsageMeter()
        self.heard = 0  # The user's messages that have been recorded.
        self.queued: list[str] = []  # Messages in the journal that the model has not been shown yet.
        self.latest = ""  # The whole of the last result or thought.
        self.compacting = False
        self.converses = True  # Whether the run takes messages.
        self.wake_at: datetime | None = None
        self.tree = TerminalCallTree(self)
        self._prose: StreamingMarkdown | None = None
        self._thought: list[str] = []
        self._answered = False
        self._warned: set[str] = set()
        self._trying: dict[str, str] = {}

    def say(self, item: RenderableType, mark: StyledPart = "  ", *, packed: bool = False) -> None:
        self.put(layout.draw(item, self.width(), mark), packed=packed)

    def put(self, lines: list[StyledLine], *, packed: bool = False) -> None:
        self._lines += lines if packed and self._packed else [[], *lines]
        self._packed = packed

    def add(self, lines: list[StyledLine]) -> None:
        """With no gap, as they go on with what was printed last."""
        self._lines += lines

    def problem(self, level: str, message: str) -> None:
        style = "red" if level == "error" else "yellow"
        self.say(layout.text((message, style)), ("✗ " if level == "error" else "! ", f"bold {style}"))

    def echo(self, message: str) -> None:
        rows = strip_attached_files(message).split("\n")
        more = f"\n… {len(rows) - MESSAGE_LINES:,} more lines" if len(rows) > MESSAGE_LINES else ""
        shown = "\n".join(row if len(row) <= 2000 else f"{row[:2000]}…" for row in rows[:MESSAGE_LINES])
        self.say(layout.text((shown, "bold"), (more, "dim italic")), ("> ", "bold cyan"))

    def take(self) -> list[StyledLine]:
        """The lines that are final, and that have not been taken before."""
        self._settle()
        lines = self._lines
        self._lines = []
        return lines

    def live(self, spinner: str) -> list[StyledLine]:
        width = self.width()
        lines = self.tree.live(spinner)
        if thought := "".join(self._thought[-400:])[-width * 4 :].strip():
            lines += [[], *layout.draw(layout.text((" ".join(thought.split()), "dim italic")), width, "  ")[-3:]]
        return [*lines, *(self._prose.preview(width) if self._prose else [])]

    def show(self, event: e.Event) -> None:
        if event.seq:
            if event.seq <= self.seq:
                return
            self.seq = event.seq
            self.meter.count(event)
        self.compacting = bool(_COMPACTION_PATH.search(event.path))
        if self.compacting:
            return
        match event.type.partition(".")[0]:
            case "text" | "reasoning" | "model":
                self._model(event)
            case "tool" | "question" | "value" | "part":
                self.tree.follow(event)
            case _:
                self._conversation(event)
        self.tree.flush()

    def replay(self, events: Sequence[e.Event], runs: int) -> None:
        """Take up a stored session, and print only its last few runs."""
        self.reset()
        starts = [0, *(at for at, event in enumerate(events[:-1], 1) if _is_final_run_end(event))]
        start = starts[-min(len(starts), max(1, runs))]
        for event in events[:start]:
            self.meter.count(event)
            if "/" not in event.path and isinstance(event, e.InputReceived | e.InputDelivered):
                self.queued = [*self.queued, event.text] if isinstance(event, e.InputReceived) else []
        if start and runs:
            self.say(layout.text(("Earlier messages are not shown.", "dim")))
        printed = len(self._lines)
        for event in events[start:]:
            self.show(event)
        if not runs:
            del self._lines[printed:]

    def _conversation(self, event: e.Event) -> None:
        at_root = "/" not in event.path
        match event:
            case e.InputReceived(nudge=True):
                self.tree.note(event.path, f"Told the model: {abbreviate(event.text[1:-1], 200)}", "yellow")
            case e.InputReceived() if at_root:
                self.heard += 1
                self.queued.append(event.text)
            case e.InputReceived():
                self.tree.begin(event)
            case e.InputDelivered() if at_root:
                for message in self.queued:
                    self.echo(message)
                self.queued = []
                self._answered = False
            case e.ContextCompacted():
                self.tree.note(event.path, "Context compacted.")
            case e.HandoffRequested():
                self.tree.note(event.path.rpartition("/")[0], f"{event.agent} takes over.")
            case e.WarningIssued():
                self._warn(event.text)
            case e.StrategyStarted() if event.path.count("/") == 1:
                self.converses = event.converses
            case e.StrategyFinished() if event.path.count("/") == 1:
                self._answer(as_text(event.output))
            case e.RunFinished():
                self._finish(event)

    def _finish(self, event: e.RunFinished) -> None:
        self._end_speech()
        self.wake_at = event.wake_at
        if _is_final_run_end(event):
            self.tree.flush(last=True)
            self.tree = TerminalCallTree(self)
            self.converses = True
        if event.status == "completed" and not self._answered and event.output is not None:
            self._answer(as_text(event.output))
        elif event.status == "cancelled":
            self.say(layout.text(("Interrupted.", "yellow")), ("⊘ ", "yellow"))
        elif event.error:
            self.problem("error" if event.status == "failed" else "warning", event.error)
        elif event.wake_at:
            self.say(layout.text((f"{format_wake_time(event.wake_at)}.", "dim")))

    def _warn(self, *texts: str) -> None:
        """Each once, although every run meets the same trouble again."""
        for text in texts:
            if text not in self._warned:
                self._warned.add(text)
                self.problem("warning", text)

    def _model(self, event: e.Event) -> None:
        at_root = event.path.count("/") == 1
        match event:
            case e.ModelStarted():
                if self._trying.get(event.path, event.model) != event.model:
                    self.tree.note(event.path, f"Falling back to {event.model}.", "yellow")
                self._trying[event.path] = event.model
                self._answered &= not at_root
            case e.TextDelta() | e.ReasoningDelta() if not at_root:
                owner = self.tree.owner(event.path)
                owner.tail = (owner.tail + event.text)[-TAIL_CHARS:]
            case e.TextDelta() if not self._answered:  # A workflow's answer comes twice.
                self._speak(event.text)
            case e.ReasoningDelta():
                self._thought.append(event.text)
            case e.TextReset() if at_root:
                printed = self._prose and self._prose.begun
                self._prose = None
                if printed:
                    self.tree.note(event.path, "The text above is taken back.")
            case e.ModelFinished(error=str(error)):
                self._thought = [] if at_root else self._thought
                self.tree.note(event.path, f"The model failed: {abbreviate(error, 200)}", "dim")
            case e.ModelFinished():
                self._replied(event, at_root)

    def _replied(self, event: e.ModelFinished, at_root: bool) -> None:
        reply = event.reply
        owner = self.tree.owner(event.path)
        self._trying.pop(event.path, None)
        owner.tail = ""
        if at_root:
            self._answer(reply.text)
            self._answered = not reply.tool_calls
        elif reply.tool_calls and reply.text.strip():
            self.tree.note(event.path, abbreviate(reply.text, 200), "dim italic")
        for note in server_tool_notes(reply):
            self.tree.note(event.path, note)
        self._warn(*reply.warnings)

    def _answer(self, text: str) -> None:
        """End a text, which has not been streamed if it comes from the store."""
        if not self._prose:
            self._speak(text)
        self._end_speech()
        self._answered = True

    def _speak(self, text: str) -> None:
        self._end_thought()
        self._prose = self._prose or StreamingMarkdown()
        self._prose.add(text)

    def _settle(self, *, last: bool = False) -> None:
        if self._prose and (lines := self._prose.settle(self.width(), last=last)):
            self._lines += lines
            self._packed = False

    def _end_speech(self) -> None:
        self._end_thought()
        self._settle(last=True)
        self._prose = None

    def _end_thought(self) -> None:
        thought = "".join(self._thought).strip()
        self._thought = []
        if thought:
            self.latest, width = thought, self.width() - 2
            self.put(
                layout.prefix_lines(
                    draw_excerpt(" ".join(thought.split()), width, 1, "dim italic"), ("∴ ", "dim"), "  "
                )
            )


def _is_final_run_end(event: e.Event) -> bool:
    return isinstance(event, e.RunFinished) and event.status in ("completed", "cancelled")
