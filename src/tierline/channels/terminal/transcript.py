"""Folds events into lines for the scrollback, each printed once, and a view of what is still under way.

Calls are printed in the order of their tree, so the work of parallel subagents is never interleaved.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import unquote

from rich.console import RenderableType
from rich.text import Text

from tierline.capabilities import meta
from tierline.channels.cli.screen import brief
from tierline.channels.terminal import ink
from tierline.channels.terminal.calls import TAIL, Call, excerpt
from tierline.channels.terminal.ink import Line, Part
from tierline.channels.terminal.markdown import Prose
from tierline.channels.terminal.mentions import as_typed
from tierline.channels.terminal.meter import Meter
from tierline.core import events as e
from tierline.core.values import as_text

MESSAGE_LINES = 30  # Of the user's own message, when it is printed back.
_SUMMARY = re.compile(r"/summary\d+-[0-9a-f]{6}/")  # The model's work on a compaction, which one line stands for.
_RAIL = ("  │ ", "dim")


class Transcript:
    def __init__(self, width: Callable[[], int]) -> None:
        self._width = width
        self._lines: list[Line] = []
        self._packed = (
            False  # Whether the last thing printed was a call on one line, which the next may follow closely.
        )
        self.reset()

    def reset(self) -> None:
        """Forget the session, for another."""
        self.seq, self.meter = 0, Meter()
        self.queued: list[str] = []  # Messages in the journal that the model has not been shown yet.
        self.latest = ""  # The whole of the last result or thought.
        self.doing = ""  # The item of the plan that is in hand.
        self.compacting = False
        self._root = Call("", {})
        self._calls: dict[str, Call] = {}
        self._prose: Prose | None = None
        self._thought: list[str] = []
        self._answered = self._warned = False
        self._trying: dict[str, str] = {}

    def say(self, item: RenderableType, mark: Part = "  ", *, packed: bool = False) -> None:
        self.put(ink.draw(item, self._width(), mark), packed=packed)

    def put(self, lines: list[Line], *, packed: bool = False) -> None:
        self._lines += lines if packed and self._packed else [[], *lines]
        self._packed = packed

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
        width = self._width()
        lines = list(self._under_way(self._root, width, spinner))
        lines = [[], *lines] if lines and not self._opened(self._root) else lines
        if thought := "".join(self._thought[-400:])[-width * 4 :].strip():
            lines += [[], *ink.draw(ink.text((" ".join(thought.split()), "dim italic")), width, "  ")[-3:]]
        return [*lines, *(self._prose.preview(width) if self._prose else [])]

    def reviewed(self, path: str) -> None:
        if call := self._calls.get(path):
            call.reviewed = True

    def lineage(self, path: str) -> list[Call]:
        """The calls and steps above a path, outermost first."""
        parts = path.split("/")
        found = (self._calls.get("/".join(parts[:end])) for end in range(1, len(parts)))
        return list(dict.fromkeys(call for call in found if call))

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
            case "tool" | "question" | "value":
                self._call(event)
            case _:
                self._conversation(event)
        self._print(self._root, 0)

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
                self._note(event.path, f"Told the model: {brief(event.text[1:-1], 200)}", "yellow")
            case e.InputReceived() if at_root:
                self.queued.append(event.text)
            case e.InputReceived():
                self._step(event)
            case e.InputDelivered() if at_root:
                for message in self.queued:
                    self.echo(message)
                self.queued, self._answered = [], False
            case e.ContextCompacted():
                self._note(event.path, "Context compacted.")
            case e.ContextHanded():
                self._note(event.path.rpartition("/")[0], f"{event.agent} takes over.")
            case e.Warned():
                self.problem("warning", event.text)
            case e.StrategyFinished() if event.path.count("/") == 1:
                self._answer(as_text(event.output))
            case e.RunFinished():
                self._finish(event)

    def _finish(self, event: e.RunFinished) -> None:
        self._end_speech()
        if _ends_for_good(event):
            self._close(self._root)
            self._print(self._root, 0)
            self._calls, self.doing = {}, ""
        if event.status == "completed" and not self._answered and event.output is not None:
            self._answer(as_text(event.output))
        elif event.status == "cancelled":
            self.say(ink.text(("Interrupted.", "yellow")), ("⊘ ", "yellow"))
        elif event.error:
            self.problem("error" if event.status == "failed" else "warning", event.error)

    def _model(self, event: e.Event) -> None:
        at_root = event.path.count("/") == 1
        match event:
            case e.ModelStarted():
                if self._trying.get(event.path, event.model) != event.model:
                    self._note(event.path, f"Falling back to {event.model}.", "yellow")
                self._trying[event.path] = event.model
                self._answered &= not at_root
            case e.TextDelta() | e.ReasoningDelta() if not at_root:
                owner = self._owner(event.path)
                owner.tail = (owner.tail + event.text)[-TAIL:]
            case e.TextDelta() if not self._answered:  # A workflow's answer comes twice.
                self._speak(event.text)
            case e.ReasoningDelta():
                self._thought.append(event.text)
            case e.TextReset() if at_root:
                printed, self._prose = self._prose and self._prose.begun, None
                if printed:
                    self._note(event.path, "The text above is taken back.")
            case e.ModelFinished(error=str(error)):
                self._thought = [] if at_root else self._thought
                self._note(event.path, f"The model failed: {brief(error, 200)}", "dim")
            case e.ModelFinished():
                self._replied(event, at_root)

    def _replied(self, event: e.ModelFinished, at_root: bool) -> None:
        reply, owner = event.reply, self._owner(event.path)
        self._trying.pop(event.path, None)
        owner.tail = ""
        if at_root:
            self._answer(reply.text)
            self._answered = not reply.tool_calls
        elif reply.tool_calls and reply.text.strip():
            self._note(event.path, brief(reply.text, 200), "dim italic")
        elif not reply.tool_calls and owner.step:
            owner.outcome, owner.value = "ok", reply.text
            owner.seconds = (event.at - (owner.started or event.at)).total_seconds()
        for warning in () if self._warned else reply.warnings:
            self._warned = True
            self.problem("warning", warning)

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
        if self._prose and (lines := self._prose.settle(self._width(), last=last)):
            self._lines += lines
            self._packed = False

    def _end_speech(self) -> None:
        self._end_thought()
        self._settle(last=True)
        self._prose = None

    def _end_thought(self) -> None:
        thought, self._thought = "".join(self._thought).strip(), []
        if thought:
            self.latest, width = thought, self._width() - 2
            self.put(ink.hang(excerpt(" ".join(thought.split()), width, 1, "dim italic"), ("∴ ", "dim"), "  "))

    def _step(self, event: e.InputReceived) -> None:
        """A conversation under a call is that call's own if it was given the task. Otherwise it is a step."""
        owner = self._owner(event.path)
        if any(isinstance(value, str) and value.strip() == event.text for value in owner.arguments.values()):
            self._calls[event.path] = owner
        else:
            name = unquote(event.path.rpartition("/")[2])
            self._add(event.path, Call(name, {"task": event.text}, started=event.at, step=True))

    def _call(self, event: e.Event) -> None:
        if isinstance(event, e.ToolRequested):
            self._add(event.path, Call(event.tool, event.arguments))
        elif isinstance(event, e.ToolFinished) and event.path not in self._calls:  # Cancelled before its request.
            self._add(event.path, Call(event.tool, {}))
        if not (call := self._calls.get(event.path)):
            return
        match event:
            case e.ToolStarted():
                call.started, call.reads = event.at, event.effect == "read"
            case e.ToolProgress():
                count = f" {event.done:g}/{event.total:g}" if event.done is not None and event.total else ""
                call.tail = f"{call.tail}\n{event.text}{count}"[-TAIL:]
            case e.QuestionAsked():
                call.asking = True
            case e.QuestionAnswered():
                call.asking, call.arguments = False, event.arguments or call.arguments
            case e.ValueRecorded(name=meta.TODOS, value=[*todos]):
                call.todos = todos
                doing = (todo for todo in todos if isinstance(todo, dict) and todo.get("status") == "doing")
                self.doing = brief(next(doing, {}).get("text", ""))
            case e.ValueRecorded(failed=True) if call.step:
                call.outcome, call.value = "error", event.value
            case e.ToolFinished():
                call.outcome, call.value = event.outcome, event.value
                call.seconds = (event.at - (call.started or event.at)).total_seconds()
                self.latest = call.result
                self._close(call)
                del self._calls[event.path]

    def _add(self, path: str, call: Call) -> None:
        self._owner(path).children.append(call)
        self._calls[path] = call

    def _owner(self, path: str) -> Call:
        return next((call for call in reversed(self.lineage(f"{path}/")) if not call.outcome), self._root)

    def _note(self, path: str, text: str, style: str = "dim") -> None:
        self._owner(path).children.append(ink.text((text, style)))

    def _close(self, call: Call) -> None:
        for child in call.children:
            if isinstance(child, Call) and not child.outcome:
                self._close(child)
                child.outcome = "cancelled"

    def _print(self, parent: Call, depth: int) -> None:
        """Print the children that have finished, up to the first that has not."""
        waiting, width = parent.children, self._width() - 4 * depth
        while waiting:
            child = waiting[0]
            if isinstance(child, Text):
                self._put_at(depth, ink.draw(child, width, "" if depth else "  "), packed=False)
            else:
                if child.children and not child.opened:
                    child.opened = True
                    self._put_at(depth, [child.headline(width, ("◆ ", "cyan"))], packed=False)
                self._print(child, depth + 1)
                if not child.outcome:
                    return
                lines = child.finished(width, nested=bool(depth))
                if child.opened:
                    self._lines += _railed(lines, depth)
                else:
                    self._put_at(depth, lines, packed=len(lines) == 1)
            waiting.popleft()

    def _put_at(self, depth: int, lines: list[Line], *, packed: bool) -> None:
        if depth:
            self._lines += _railed(lines, depth)
        else:
            self.put(lines, packed=packed)

    def _opened(self, parent: Call) -> bool:
        return bool(parent.children) and isinstance(first := parent.children[0], Call) and first.opened

    def _under_way(self, parent: Call, width: int, spinner: str) -> Iterator[Line]:
        calls = (child for child in parent.children if isinstance(child, Call))
        # Of a subagent whose turn to be printed has not come, only the latest calls.
        for call in calls if parent is self._root or parent.opened else deque(calls, 2):
            if call.outcome:
                yield call.headline(width, call.mark)
            else:
                yield from call.running(width, spinner, 4 if parent is self._root else 1)
                yield from _railed(list(self._under_way(call, width - 4, spinner)), 1)


def _ends_for_good(event: e.Event) -> bool:
    return isinstance(event, e.RunFinished) and event.status in ("completed", "cancelled")


def _railed(lines: list[Line], depth: int) -> list[Line]:
    rails = (_RAIL[0] * depth, _RAIL[1])
    return ink.hang(lines, rails, rails)
