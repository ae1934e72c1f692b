"""Draws one call, or one step of a workflow. Whatever is left out is counted, so nothing is cut in silence."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from rich.text import Text

from tierline.channels.cli.screen import Part, brief
from tierline.channels.cli.wording import duration
from tierline.channels.terminal import diffs, ink
from tierline.channels.terminal.ink import Line
from tierline.core.errors import Outcome
from tierline.core.values import as_text

RESULT_LINES = 5
EDIT_LINES = 16
TAIL = 2000  # Characters of live output that are kept.
_BODIES = {"content", "old", "new", "patch", "todos", "options"}  # Too long for a headline, and shown elsewhere.
_MARKS: dict[Outcome, Part] = {"ok": ("✓ ", "green"), "error": ("✗ ", "red"), "unknown": ("? ", "yellow")}
_FAILED = re.compile(r"\[exit code -?[1-9]\d*\]$")
_TODOS = {"pending": ("○ ", ""), "doing": ("▸ ", "bold cyan"), "done": ("✓ ", "dim")}


@dataclass(eq=False)
class Call:
    name: str
    arguments: dict[str, Any]
    children: deque[Call | Text] = field(default_factory=deque)  # Those that are not printed yet.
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

    def headline(self, width: int, mark: Part, note: str = "") -> Line:
        note = f"  {note}" if note else ""
        line = ink.row(width - len(note), mark, (brief(self.name), "bold"), f" {subject(self.arguments)}".rstrip())
        return [*line, *ink.row(width, (note, "dim"))]

    def running(self, width: int, spinner: str, rows: int) -> list[Line]:
        mark = ("? ", "yellow") if self.asking else (f"{spinner} ", "cyan") if self.started else ("○ ", "dim")
        said = [line for line in self.tail.replace("\r", "\n").split("\n") if line.strip()][-rows:]
        tail = [ink.row(width, ("  │ ", "dim"), (line, "dim")) for line in said]
        return tail if self.opened else [self.headline(width, mark), *tail]

    def finished(self, width: int, *, nested: bool = False) -> list[Line]:
        """A call that only read, or that a subagent made, takes one line if it went well."""
        ok, result = self.outcome == "ok", self.result
        took = duration(self.seconds) if self.seconds >= 1 else ""
        if self.todos is not None:
            return [ink.row(width, ("☰ ", "cyan"), ("Plan", "bold")), *_todos(self.todos, width)]
        if self.opened:
            return _under(excerpt(result, width - 4, 3, "dim" if ok else "red") or [ink.row(width, ("Done", "dim"))])
        if ok and (self.reads or nested):
            count = result.count("\n") + 1
            gist = f"{count:,} lines" if count > 1 else brief(result, max(1, width // 3))
            return [self.headline(width, self.mark, " · ".join(filter(None, [gist, took])))]
        style = "red" if self.outcome == "error" else "dim"
        body = excerpt(result, width - 4, 1 if nested else RESULT_LINES, style)
        edit = self._edit(width - 4) if ok and not self.reviewed else []
        return [self.headline(width, self.mark, took), *_under([*body, *edit])]

    @property
    def mark(self) -> Part:
        failed = self.outcome == "ok" and "command" in self.arguments and _FAILED.search(self.result[-30:])
        return _MARKS.get("error" if failed else self.outcome or "cancelled", ("⊘ ", "yellow"))

    @property
    def result(self) -> str:
        text = "" if self.value is None else as_text(self.value)
        return (text.removesuffix("[exit code 0]") if "command" in self.arguments else text).strip("\n").rstrip()

    def _edit(self, width: int) -> list[Line]:
        """Drawn from the arguments, since the file has changed by now."""
        match self.arguments:
            case {"path": str(), "old": str(old), "new": str(new)}:
                rows = list(diffs.compare(f"{old}\n", f"{new}\n"))
            case {"path": str(), "content": str(content)}:
                rows = list(diffs.compare("", content))
            case {"patch": str(patch)}:
                signed = (line if line[:1] in ("+", "-", " ") else f" {line}" for line in patch.splitlines())
                rows = [(line[0], 0, line[1:]) for line in signed]
            case _:
                return []
        shown = [(sign, number, _clipped(line, width * 2)) for sign, number, line in rows[:EDIT_LINES]]
        more = [_more(len(rows) - EDIT_LINES, width)] if len(rows) > EDIT_LINES else []
        return [*diffs.draw_rows(shown, width, numbered=False), *more]


def subject(arguments: dict[str, Any]) -> str:
    """The arguments as a person would say them: the first ones that are text need no name."""
    given = [(name, value) for name, value in arguments.items() if name not in _BODIES and value not in (None, "")]
    bare = next((number for number, (_, value) in enumerate(given) if not isinstance(value, str)), len(given))
    said = [brief(value, 300) for _, value in given[: min(bare, 2)]]
    return " · ".join([*said, *(f"{brief(name)}={brief(value)}" for name, value in given[len(said) : 10])])


def excerpt(text: str, width: int, room: int, style: str) -> list[Line]:
    """The start and the end of a text, since a log has its verdict last."""
    rows = text.split("\n") if text else []
    head = len(rows) if len(rows) <= room + 1 else (room + 1) // 3 or 1
    tail = rows[len(rows) - (room - head) :] if head < len(rows) else []

    def drawn(part: list[str]) -> list[Line]:
        if len(rows) == 1:  # As a rule a message, which is worth a few lines.
            return ink.draw(ink.text((_clipped(part[0], width * 5 // 2), style)), width) if part else []
        return [ink.row(width, (line[: width * 4].rstrip("\r").expandtabs(4), style)) for line in part]

    left_out = len(rows) - head - len(tail)
    return [*drawn(rows[:head]), *([_more(left_out, width)] if left_out else []), *drawn(tail)]


def _clipped(line: str, length: int) -> str:
    return line if len(line) <= length else f"{line[:length]}…"


def _more(count: int, width: int) -> Line:
    return ink.row(width, (f"… {count:,} more lines", "dim italic"))


def _under(lines: list[Line]) -> list[Line]:
    return ink.hang(lines, ("  └ ", "dim"), "    ")


def _todos(todos: list[Any], width: int) -> list[Line]:
    lines = []
    for todo in todos:
        match todo:
            case {"text": text, "status": str(status)} if status in _TODOS:
                mark, style = _TODOS[status]
                lines += ink.draw(ink.text((brief(text, 500), style)), width, (f"  {mark}", style))
    return lines
