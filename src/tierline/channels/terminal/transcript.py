"""Folds events into lines for the scrollback, each printed once, and a view of what is still under way."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime

from rich.console import RenderableType

from tierline.channels.cli.gist import server_tool_notes
from tierline.channels.cli.screen import Part, brief
from tierline.channels.cli.wording import sleeps
from tierline.channels.terminal import ink
from tierline.channels.terminal.calls import TAIL, excerpt
from tierline.channels.terminal.ink import Line
from tierline.channels.terminal.markdown import Prose
from tierline.channels.terminal.mentions import as_typed
from tierline.channels.terminal.meter import Meter
from tierline.channels.terminal.tree import Tree
from tierline.core import events as e
from tierline.core.values import as_text

MESSAGE_LINES = 30  # Of the user's own message, when it is printed back.
_SUMMARY = re.compile(r"/summary\d+-[0-9a-f]{6}/")  # The model's work on a compaction, which one line stands for.


class Transcript:
    def __init__(self, width: Callable[[], int]) -> None:
        self.width = width
        self._lines: list[Line] = []
        self._packed = False  # Whether the last thing printed was a one-line call, which the next may follow closely.
        self.reset()

    def reset(self) -> None:
        """Forget the session, for another."""
        self.seq, self.meter = 0, Meter()
        self.heard = 0  # The user's messages that have been recorded.
        self.queued: list[str] = []  # Messages in the journal that the model has not been shown yet.
        self.latest = ""  # The whole of the last result or thought.
        self.compacting = False
        self.converses = True  # Whether the run takes messages.
        self.wake_at: datetime | None = None
        self.tree = Tree(self)
        self._prose: Prose | None = None
        self._thought: list[str] = []
        self._answered = False
        self._warned: set[str] = set()
        self._trying: dict[str, str] = {}

    def say(self, item: RenderableType, mark: Part = "  ", *, packed: bool = False) -> None:
        self.put(ink.draw(item, self.width(), mark), packed=packed)

    def put(self, lines: list[Line], *, packed: bool = False) -> None:
        self._lines += lines if packed and self._packed else [[], *lines]
        self._packed = packed

    def add(self, lines: list[Line]) -> None:
        """With no gap, as they go on with what was printed last."""
        self._lines += lines

    def problem(self, level: str, message: str) -> None:
        style = "red" if level == "error" else "yellow"
        self.say(ink.text((message, style)), ("✗ " if level == "error" else "! ", f"bold {style}"))

    def echo(self, message: str) -> None:
        rows = as_typed(message).split("\n")
        more = f"\n… {len(rows) - MESSAGE_LINES:,} more lines" if len(rows) > MESSAGE_LINES else ""
        shown = "\n".join(row if len(row) <= 2000 else f"{row[:2000]}…" for row in rows[:MESSAGE_LINES])
        self.say(ink.text((shown, "bold"), (more, "dim italic")), ("> ", "bold cyan"))

    def take(self) -> list[Line]:
        """The lines that are final, and that have not been taken before."""
        self._settle()
        lines, self._lines = self._lines, []
        return lines

    def live(self, spinner: str) -> list[Line]:
        width, lines = self.width(), self.tree.live(spinner)
        if thought := "".join(self._thought[-400:])[-width * 4 :].strip():
            lines += [[], *ink.draw(ink.text((" ".join(thought.split()), "dim italic")), width, "  ")[-3:]]
        return [*lines, *(self._prose.preview(width) if self._prose else [])]

    def show(self, event: e.Event) -> None:
        if event.seq:
            if event.seq <= self.seq:
                return
            self.seq = event.seq
            self.meter.count(event)
        self.compacting = bool(_SUMMARY.search(event.path))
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
        starts = [0, *(at for at, event in enumerate(events[:-1], 1) if _ends_for_good(event))]
        start = starts[-min(len(starts), max(1, runs))]
        for event in events[:start]:
            self.meter.count(event)
            if "/" not in event.path and isinstance(event, e.InputReceived | e.InputDelivered):
                self.queued = [*self.queued, event.text] if isinstance(event, e.InputReceived) else []
        if start and runs:
            self.say(ink.text(("Earlier messages are not shown.", "dim")))
        printed = len(self._lines)
        for event in events[start:]:
            self.show(event)
        if not runs:
            del self._lines[printed:]

    def _conversation(self, event: e.Event) -> None:
        at_root = "/" not in event.path
        match event:
            case e.InputReceived(nudge=True):
                self.tree.note(event.path, f"Told the model: {brief(event.text[1:-1], 200)}", "yellow")
            case e.InputReceived() if at_root:
                self.heard += 1
                self.queued.append(event.text)
            case e.InputReceived():
                self.tree.begin(event)
            case e.InputDelivered() if at_root:
                for message in self.queued:
                    self.echo(message)
                self.queued, self._answered = [], False
            case e.ContextCompacted():
                self.tree.note(event.path, "Context compacted.")
            case e.ContextHanded():
                self.tree.note(event.path.rpartition("/")[0], f"{event.agent} takes over.")
            case e.Warned():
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
        if _ends_for_good(event):
            self.tree.flush(last=True)
            self.tree, self.converses = Tree(self), True
        if event.status == "completed" and not self._answered and event.output is not None:
            self._answer(as_text(event.output))
        elif event.status == "cancelled":
            self.say(ink.text(("Interrupted.", "yellow")), ("⊘ ", "yellow"))
        elif event.error:
            self.problem("error" if event.status == "failed" else "warning", event.error)
        elif event.wake_at:
            self.say(ink.text((f"{sleeps(event.wake_at)}.", "dim")))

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
                owner.tail = (owner.tail + event.text)[-TAIL:]
            case e.TextDelta() if not self._answered:  # A workflow's answer comes twice.
                self._speak(event.text)
            case e.ReasoningDelta():
                self._thought.append(event.text)
            case e.TextReset() if at_root:
                printed, self._prose = self._prose and self._prose.begun, None
                if printed:
                    self.tree.note(event.path, "The text above is taken back.")
            case e.ModelFinished(error=str(error)):
                self._thought = [] if at_root else self._thought
                self.tree.note(event.path, f"The model failed: {brief(error, 200)}", "dim")
            case e.ModelFinished():
                self._replied(event, at_root)

    def _replied(self, event: e.ModelFinished, at_root: bool) -> None:
        reply, owner = event.reply, self.tree.owner(event.path)
        self._trying.pop(event.path, None)
        owner.tail = ""
        if at_root:
            self._answer(reply.text)
            self._answered = not reply.tool_calls
        elif reply.tool_calls and reply.text.strip():
            self.tree.note(event.path, brief(reply.text, 200), "dim italic")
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
        self._prose = self._prose or Prose()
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
        thought, self._thought = "".join(self._thought).strip(), []
        if thought:
            self.latest, width = thought, self.width() - 2
            self.put(ink.hang(excerpt(" ".join(thought.split()), width, 1, "dim italic"), ("∴ ", "dim"), "  "))


def _ends_for_good(event: e.Event) -> bool:
    return isinstance(event, e.RunFinished) and event.status in ("completed", "cancelled")
