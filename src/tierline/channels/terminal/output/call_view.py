"""Draws one tool call or workflow step. Whatever is left out is counted, so nothing is cut silently."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from rich.text import Text

from tierline.channels.common import diffs, layout
from tierline.channels.common.format import format_duration
from tierline.channels.common.layout import StyledLine
from tierline.channels.common.screen import StyledPart, abbreviate
from tierline.core.errors import Outcome
from tierline.core.json_values import as_text

RESULT_LINES = 5
EDIT_LINES = 16
TAIL_CHARS = 2000  # Characters of live output that are kept.
_LONG_ARGUMENTS = {
    "content",
    "old",
    "new",
    "patch",
    "todos",
    "options",
}  # Too long for a headline, and shown elsewhere.
_OUTCOME_MARKS: dict[Outcome, StyledPart] = {"ok": ("✓ ", "green"), "error": ("✗ ", "red"), "unknown": ("? ", "yellow")}
_NONZERO_EXIT = re.compile(r"\[exit code -?[1-9]\d*\]$")
_TODO_MARKS = {"pending": ("○ ", ""), "doing": ("▸ ", "bold cyan"), "done": ("✓ ", "dim")}


@dataclass(eq=False)
class TerminalCallView:
    name: str
    arguments: dict[str, Any]
    children: deque[TerminalCallView | Text] = field(default_factory=deque)  # Those that are not printed yet.
    started: datetime | None = None
    seconds: float = 0.0
    step: bool = False  # Whether it is a workflow's conversation or part, which ends with a value at its path.
    reads: bool = False
    asking: bool = False
    reviewed: bool = False  # Whether a person has just been shown all of it.
    opened: bool = False  # Whether its headline is printed, above its children.
    tail: str = ""
    todos: list[Any] | None = None
    outcome: Outcome | None = None
    value: Any = None

    def headline(self, width: int, mark: StyledPart, note: str = "") -> StyledLine:
        note = f"  {note}" if note else ""
        line = layout.row(
            width - len(note), mark, (abbreviate(self.name), "bold"), f" {summarize_arguments(self.arguments)}".rstrip()
        )
        return [*line, *layout.row(width, (note, "dim"))]

    def running(self, width: int, spinner: str, rows: int) -> list[StyledLine]:
        mark = ("? ", "yellow") if self.asking else (f"{spinner} ", "cyan") if self.started else ("○ ", "dim")
        said = [line for line in self.tail.replace("\r", "\n").split("\n") if line.strip()][-rows:]
        tail = [layout.row(width, ("  │ ", "dim"), (line, "dim")) for line in said]
        return tail if self.opened else [self.headline(width, mark), *tail]

    def finished(self, width: int, *, nested: bool = False) -> list[StyledLine]:
        """A call that only read, or that a subagent made, takes one line if it went well."""
        ok = self.outcome == "ok"
        result = self.result
        took = format_duration(self.seconds) if self.seconds >= 1 else ""
        if self.todos is not None:
            return [layout.row(width, ("☰ ", "cyan"), ("Plan", "bold")), *_draw_todos(self.todos, width)]
        if self.opened:
            return _indent_result(
                draw_excerpt(result, width - 4, 3, "dim" if ok else "red") or [layout.row(width, ("Done", "dim"))]
            )
        if ok and (self.reads or nested):
            count = result.count("\n") + 1
            gist = f"{count:,} lines" if count > 1 else abbreviate(result, max(1, width // 3))
            return [self.headline(width, self.mark, " · ".join(filter(None, [gist, took])))]
        style = "red" if self.outcome == "error" else "dim"
        body = draw_excerpt(result, width - 4, 1 if nested else RESULT_LINES, style)
        edit = self._edit(width - 4) if ok and not self.reviewed else []
        return [self.headline(width, self.mark, took), *_indent_result([*body, *edit])]

    @property
    def mark(self) -> StyledPart:
        failed = self.outcome == "ok" and "command" in self.arguments and _NONZERO_EXIT.search(self.result[-30:])
        return _OUTCOME_MARKS.get("error" if failed else self.outcome or "cancelled", ("⊘ ", "yellow"))

    @property
    def result(self) -> str:
        text = "" if self.value is None else as_text(self.value)
        return (text.removesuffix("[exit code 0]") if "command" in self.arguments else text).strip("\n").rstrip()

    def _edit(self, width: int) -> list[StyledLine]:
        """Drawn from the arguments, since the file has changed by now."""
        match self.arguments:
            case {"path": str(), "old": str(old), "new": str(new)}:
                rows = list(diffs.diff_rows(f"{old}\n", f"{new}\n"))
            case {"path": str(), "content": str(content)}:
                rows = list(diffs.diff_rows("", content))
            case {"patch": str(patch)}:
                signed = (line if line[:1] in ("+", "-", " ") else f" {line}" for line in patch.splitlines())
                rows = [(line[0], 0, line[1:]) for line in signed]
            case _:
                return []
        shown = [(sign, number, _truncate(line, width * 2)) for sign, number, line in rows[:EDIT_LINES]]
        more = [_omitted_lines_row(len(rows) - EDIT_LINES, width)] if len(rows) > EDIT_LINES else []
        return [*diffs.draw_rows(shown, width, numbered=False), *more]


def summarize_arguments(arguments: dict[str, Any]) -> str:
    """The arguments as a person would say them: the first ones that are text need no name."""
    given = [
        (name, value) for name, value in arguments.items() if name not in _LONG_ARGUMENTS and value not in (None, "")
    ]
    bare = next((number for number, (_, value) in enumerate(given) if not isinstance(value, str)), len(given))
    said = [abbreviate(value, 300) for _, value in given[: min(bare, 2)]]
    return " · ".join([*said, *(f"{abbreviate(name)}={abbreviate(value)}" for name, value in given[len(said) : 10])])


def draw_excerpt(text: str, width: int, room: int, style: str) -> list[StyledLine]:
    """The start and the end of a text, since a log has its verdict last."""
    rows = text.split("\n") if text else []
    head = len(rows) if len(rows) <= room + 1 else (room + 1) // 3 or 1
    tail = rows[len(rows) - (room - head) :] if head < len(rows) else []

    def drawn(part: list[str]) -> list[StyledLine]:
        if len(rows) == 1:  # As a rule a message, which is worth a few lines.
            return layout.draw(layout.text((_truncate(part[0], width * 5 // 2), style)), width) if part else []
        return [layout.row(width, (line[: width * 4].rstrip("\r").expandtabs(4), style)) for line in part]

    left_out = len(rows) - head - len(tail)
    return [*drawn(rows[:head]), *([_omitted_lines_row(left_out, width)] if left_out else []), *drawn(tail)]


def _truncate(line: str, length: int) -> str:
    return line if len(line) <= length else f"{line[:length]}…"


def _omitted_lines_row(count: int, width: int) -> StyledLine:
    return layout.row(width, (f"… {count:,} more lines", "dim italic"))


def _indent_result(lines: list[StyledLine]) -> list[StyledLine]:
    return layout.prefix_lines(lines, ("  └ ", "dim"), "    ")


def _draw_todos(todos: list[Any], width: int) -> list[StyledLine]:
    lines = []
    for todo in todos:
        match todo:
            case {"text": text, "status": str(status)} if status in _TODO_MARKS:
                mark, style = _TODO_MARKS[status]
                lines += layout.draw(layout.text((abbreviate(text, 500), style)), width, (f"  {mark}", style))
    return lines
