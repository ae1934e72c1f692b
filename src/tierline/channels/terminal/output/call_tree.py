"""The tree of a run's tool calls and steps. They print in tree order, so parallel work is never interleaved."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from rich.text import Text

from tierline.capabilities.builtin import todos as meta
from tierline.channels.common import layout
from tierline.channels.common.layout import StyledLine
from tierline.channels.common.screen import abbreviate
from tierline.channels.terminal.output.call_view import TAIL_CHARS, TerminalCallView
from tierline.core import events as e
from tierline.core import legacy
from tierline.core.errors import Outcome

if TYPE_CHECKING:
    from tierline.channels.terminal.output.renderer import TerminalRenderer

_INDENT_GUIDE = ("  │ ", "dim")


class TerminalCallTree:
    def __init__(self, out: TerminalRenderer) -> None:
        self._out = out
        self.doing = ""  # The item of the plan that is in hand.
        self._plan: list[str] = []
        self._root = TerminalCallView("", {})
        self._calls: dict[str, TerminalCallView] = {}

    def flush(self, *, last: bool = False) -> None:
        """Print what has finished. When the run is over, all else counts as cancelled."""
        if last:
            self._close(self._root)
        self._print(self._root, 0)

    def live(self, spinner: str) -> list[StyledLine]:
        lines = list(self._under_way(self._root, self._out.width(), spinner))
        first = next(iter(self._root.children), None)
        return [[], *lines] if lines and not (isinstance(first, TerminalCallView) and first.opened) else lines

    def reviewed(self, path: str) -> None:
        if call := self._calls.get(path):
            call.reviewed = True

    def lineage(self, path: str) -> list[TerminalCallView]:
        """The calls and steps above a path, outermost first."""
        parts = path.split("/")
        found = (self._calls.get("/".join(parts[:end])) for end in range(1, len(parts)))
        return list(dict.fromkeys(call for call in found if call))

    def begin(self, event: e.InputReceived) -> None:
        """A conversation under a call is that call's own if it was given the task. Otherwise it is a step."""
        owner = self.owner(event.path)
        if not owner.step and event.text in (str(value).strip() for value in owner.arguments.values()):
            self._calls[event.path] = owner
            return
        assigned = legacy.task_title(event)
        task = event.text if assigned is None else assigned
        name = unquote(event.path.rpartition("/")[2])
        self._add(
            event.path, TerminalCallView(name, {"task": task}, started=event.at, step=True, reads=assigned is not None)
        )

    def follow(self, event: e.Event) -> None:
        if isinstance(event, e.NodeStarted):
            self._add(event.path, TerminalCallView(event.name, {}, started=event.at, step=True, reads=True))
        elif isinstance(event, e.ToolRequested):
            self._add(event.path, TerminalCallView(event.tool, event.arguments))
        elif isinstance(event, e.ToolFinished) and event.path not in self._calls:  # Cancelled before its request.
            self._add(event.path, TerminalCallView(event.tool, {}))
        call = self._calls.get(event.path)
        match event:
            case e.ValueRecorded(name=meta.TODOS, value=[*todos]):
                self._planned(event.path, call, todos)
            case e.QuestionAnswered(withdrawn=False) if not call:  # A workflow's own, which no result will show.
                said = event.value if event.value is not None else "yes" if event.approve else "no"
                self.note(event.path, f"Answered: {abbreviate(said, 200)}")
            case _ if call:
                self._update(call, event)

    def _planned(self, path: str, call: TerminalCallView | None, todos: list[Any]) -> None:
        items = [todo for todo in todos if isinstance(todo, dict)]
        self.doing = next((abbreviate(todo.get("text", "")) for todo in items if todo.get("status") == "doing"), "")
        earlier = self._plan
        self._plan = [str(todo.get("text")) for todo in items]
        if call and not call.step:
            call.todos = todos
        elif self._plan != earlier:  # A strategy keeps it, and its steps show how far it has come.
            self.owner(path).children.append(TerminalCallView("", {}, todos=todos, outcome="ok"))

    def _update(self, call: TerminalCallView, event: e.Event) -> None:
        match event:
            case e.ToolStarted():
                call.started = event.at
                call.reads = event.effect == "read"
            case e.ToolProgress():
                count = f" {event.done:g}/{event.total:g}" if event.done is not None and event.total else ""
                call.tail = f"{call.tail}\n{event.text}{count}"[-TAIL_CHARS:]
            case e.QuestionAsked():
                call.asking = True
            case e.QuestionAnswered():
                call.asking = False
                call.arguments = event.arguments or call.arguments
            case e.ValueRecorded(name=None) if call.step:
                self._end(call, event, "error" if event.failed else "ok")
            case e.ToolFinished():
                self._end(call, event, event.outcome)

    def _end(self, call: TerminalCallView, event: e.ToolFinished | e.ValueRecorded, outcome: Outcome) -> None:
        call.outcome = outcome
        call.value = event.value
        match event.value:
            case _ if call.step and not call.arguments:  # A part, whose value is the workflow's own bookkeeping.
                call.value = None
            case {"result": result, "succeeded": bool(succeeded)} if call.step:  # A step of a plan.
                call.outcome = "ok" if succeeded else "error"
                call.value = result
        call.seconds = (event.at - (call.started or event.at)).total_seconds()
        self._out.latest = call.result or self._out.latest
        self._close(call)
        del self._calls[event.path]

    def _add(self, path: str, call: TerminalCallView) -> None:
        self.owner(path).children.append(call)
        self._calls[path] = call

    def owner(self, path: str) -> TerminalCallView:
        return next((call for call in reversed(self.lineage(f"{path}/")) if not call.outcome), self._root)

    def note(self, path: str, text: str, style: str = "dim") -> None:
        self.owner(path).children.append(layout.text((text, style)))

    def _close(self, call: TerminalCallView) -> None:
        for child in call.children:
            if isinstance(child, TerminalCallView) and not child.outcome:
                self._close(child)
                child.outcome = "cancelled"

    def _print(self, parent: TerminalCallView, depth: int) -> None:
        """Print the children that have finished, up to the first that has not."""
        waiting = parent.children
        width = self._out.width() - 4 * depth
        while waiting:
            child = waiting[0]
            if isinstance(child, Text):
                self._put_at(depth, layout.draw(child, width, "" if depth else "  "), packed=False)
            else:
                if child.children and not child.opened:
                    child.opened = True
                    self._put_at(depth, [child.headline(width, ("◆ ", "cyan"))], packed=False)
                self._print(child, depth + 1)
                if not child.outcome:
                    return
                lines = child.finished(width, nested=bool(depth))
                if child.opened:
                    self._out.add(_indent_lines(lines, depth))
                else:
                    self._put_at(depth, lines, packed=len(lines) == 1)
            waiting.popleft()

    def _put_at(self, depth: int, lines: list[StyledLine], *, packed: bool) -> None:
        if depth:
            self._out.add(_indent_lines(lines, depth))
        else:
            self._out.put(lines, packed=packed)

    def _under_way(self, parent: TerminalCallView, width: int, spinner: str) -> Iterator[StyledLine]:
        calls = (child for child in parent.children if isinstance(child, TerminalCallView))
        # Of a subagent whose turn to be printed has not come, only the latest calls.
        for call in calls if parent is self._root or parent.opened else deque(calls, 2):
            if call.outcome:
                yield call.headline(width, call.mark)
            else:
                yield from call.running(width, spinner, 4 if parent is self._root else 1)
                yield from _indent_lines(list(self._under_way(call, width - 4, spinner)), 1)


def _indent_lines(lines: list[StyledLine], depth: int) -> list[StyledLine]:
    rails = (_INDENT_GUIDE[0] * depth, _INDENT_GUIDE[1])
    return layout.prefix_lines(lines, rails, rails)
