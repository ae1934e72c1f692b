"""The tree of a run's tool calls and steps. They print in tree order, so parallel work is never interleaved."""

from collections import deque
from collections.abc import Iterable, Iterator
from copy import copy

from rich.text import Text

from tierline.channels.common import layout
from tierline.channels.common.layout import StyledLine
from tierline.channels.common.screen import abbreviate, styled_text
from tierline.channels.terminal.output.call_node import (
    CallNode,
    CallTreeEntry,
    TodoList,
    draw_todos,
    summarize_arguments,
)
from tierline.channels.terminal.output.scrollback import ScrollbackBuffer
from tierline.core.event_path import EventPath
from tierline.orchestration.views.items import (
    MessageChanged,
    QuestionChanged,
    StepChanged,
    StepView,
    TodosChanged,
    ToolCallChanged,
    ToolCallView,
)


class TerminalCallTree:
    def __init__(self, scrollback: ScrollbackBuffer) -> None:
        self._scrollback = scrollback
        self._top: deque[CallTreeEntry] = deque()  # The outermost entries that are not printed yet.
        self._open: dict[str, CallNode] = {}  # By path.
        self._background: list[CallNode] = []  # They are printed when they finish, and hold nothing back until then.
        self._todos: TodoList = ()
        self._denials: set[str] = set()  # The reasons that have been printed.

    @property
    def current_todo(self) -> str:
        return next((todo.text for todo in self._todos if todo.status == "doing"), "")

    def callers(self, path: str) -> list[CallNode]:
        """The calls and steps above a path, outermost first."""
        nodes = [self._open[above] for above in EventPath(path).ancestors() if above in self._open]
        return list(dict.fromkeys(reversed(nodes)))

    def mark_reviewed(self, path: str) -> None:
        if node := self._open.get(path):
            node.is_reviewed = True

    def add_note(self, owner: ToolCallView | StepView | None, text: str, style: str = "dim") -> None:
        self._children(owner).append(styled_text((text, style)))

    def on_call(self, change: ToolCallChanged) -> None:
        node = self._node(change.call) or self._add(change.call)
        if progress := change.progress:
            count = f" {progress.done:g}/{progress.total:g}" if progress.done is not None and progress.total else ""
            node.add_output(f"\n{progress.text}{count}")
        elif change.what == "finished":
            self._finish(change.call)
        elif change.what == "retrying":
            note = f"Retry {change.call.retries} of {node.name}, after: {abbreviate(change.call.value, 200)}"
            self.add_note(change.call, note, "yellow")
        elif change.call.is_background and change.call.parent is None and node not in self._background:
            call = f"{node.name} {abbreviate(summarize_arguments(node.arguments), 60)}".rstrip()
            self._top[self._top.index(node)] = styled_text((f"{call} goes on in the background.", "dim"))
            self._background.append(node)

    def on_step(self, change: StepChanged) -> None:
        step = change.step
        if change.what == "finished":
            self._finish(step)
        elif step.is_whole_call and (call := self._node(step.parent)):
            self._open[step.path] = call
        else:
            self._add(step)

    def on_subagent_reply(self, change: MessageChanged) -> None:
        message = change.message
        if not (node := self._node(message.parent)):
            return
        if change.what in ("text", "reasoning"):
            node.add_output(change.delta)
        elif change.what == "completed":
            node.live_output = ""
            if message.reply and message.reply.tool_calls and message.text.strip():
                self.add_note(message.parent, abbreviate(message.text, 200), "dim italic")

    def on_question(self, change: QuestionChanged) -> None:
        """Notes the answer to a workflow's own question, which no call's result will show."""
        answer = change.view.answer
        if not answer or answer.withdrawn or change.view.question.path in self._open:
            return
        value = answer.value
        if value is None:
            value = "yes" if answer.approve else "no"
        self.add_note(change.owner, f"Answered: {abbreviate(value, 200)}")

    def on_todos(self, change: TodosChanged) -> None:
        if isinstance(change.owner, ToolCallView) and (node := self._node(change.owner)):
            node.todos = change.todos
        elif [todo.text for todo in change.todos] != [todo.text for todo in self._todos]:
            # A strategy's list is printed only when its items change, since its steps show how far it has come.
            self._children(change.owner).append(change.todos)
        self._todos = change.todos

    def flush(self) -> None:
        self._print_finished(self._top, 0)

    def close(self) -> None:
        """Print all that is left. The run is over, so unfinished work counts as cancelled, but in the background."""
        _abandon_unfinished(self._top)
        self.flush()
        self._open = {path: node for path, node in self._open.items() if not node.outcome}
        self._todos = ()

    def draw_live(self, spinner: str) -> list[StyledLine]:
        nodes = [*_nodes(self._top), *self._background]
        lines = list(_draw_running(nodes, self._scrollback.width(), spinner, output_rows=4))
        first = next(iter(self._top), None)
        continues_scrollback = isinstance(first, CallNode) and first.is_headline_printed
        return [[], *lines] if lines and not continues_scrollback else lines

    def _node(self, item: ToolCallView | StepView | None) -> CallNode | None:
        return self._open.get(item.path) if item else None

    def _children(self, owner: ToolCallView | StepView | None) -> deque[CallTreeEntry]:
        node = self._node(owner)
        return node.children if node and not node.outcome else self._top

    def _add(self, item: ToolCallView | StepView) -> CallNode:
        node = self._open[item.path] = CallNode(item)
        self._children(item.parent).append(node)
        return node

    def _finish(self, item: ToolCallView | StepView) -> None:
        node = self._open.pop(item.path, None)
        if node and node.item is item:  # A subagent that shares its call's node does not end it.
            self._scrollback.expandable = node.result or self._scrollback.expandable
            _abandon_unfinished(node.children)
            node.item = copy(item)  # It may be reopened before this is printed.
            if node in self._background:
                self._background.remove(node)
                self._top.append(node)

    def _print_finished(self, entries: deque[CallTreeEntry], depth: int) -> None:
        """Print the entries that have finished, up to the first that has not."""
        width = self._scrollback.width() - 4 * depth
        while entries:
            entry = entries[0]
            if isinstance(entry, Text):
                self._print(layout.draw(entry, width, "" if depth else "  "), depth)
            elif isinstance(entry, tuple):
                self._print(draw_todos(entry, width), depth)
            else:
                if entry.children and not entry.is_headline_printed:
                    entry.is_headline_printed = True
                    self._print([entry.draw_headline(width, ("◆ ", "cyan"))], depth)
                self._print_finished(entry.children, depth + 1)
                if not entry.outcome:
                    return
                if entry.outcome == "denied":
                    entry.is_denied_again = entry.result in self._denials
                    self._denials.add(entry.result)
                lines = entry.draw_finished(width, nested=depth > 0)
                if entry.is_headline_printed:
                    self._scrollback.lines += _indent(lines, depth)
                else:
                    self._print(lines, depth, compact=len(lines) == 1)
            entries.popleft()

    def _print(self, lines: list[StyledLine], depth: int, *, compact: bool = False) -> None:
        if depth:
            self._scrollback.lines += _indent(lines, depth)
        else:
            self._scrollback.write_block(lines, compact=compact)


def _nodes(entries: Iterable[CallTreeEntry]) -> list[CallNode]:
    return [entry for entry in entries if isinstance(entry, CallNode)]


def _abandon_unfinished(entries: Iterable[CallTreeEntry]) -> None:
    for node in _nodes(entries):
        if not node.outcome:
            _abandon_unfinished(node.children)
            node.is_abandoned = True


def _draw_running(nodes: list[CallNode], width: int, spinner: str, output_rows: int) -> Iterator[StyledLine]:
    for node in nodes:
        if node.outcome:
            yield node.draw_headline(width, node.mark)
            continue
        yield from node.draw_running(width, spinner, output_rows)
        children = _nodes(node.children)
        if not node.is_headline_printed:  # Its turn to be printed has not come, so only its latest calls are shown.
            children = children[-2:]
        yield from _indent(_draw_running(children, width - 4, spinner, output_rows=1), 1)


def _indent(lines: Iterable[StyledLine], depth: int) -> list[StyledLine]:
    guides = ("  │ " * depth, "dim")
    return layout.prefix_lines(lines, guides, guides)
