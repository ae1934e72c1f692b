"""Draws one tool call or workflow step. Whatever is left out is counted, so nothing is cut silently."""

import re
from collections import deque
from itertools import takewhile
from typing import Any

from rich.text import Text

from tierline.capabilities.shell import split_exit_code
from tierline.channels.common import diffs, layout
from tierline.channels.common.format import format_count, format_duration
from tierline.channels.common.layout import StyledLine
from tierline.channels.common.screen import StyledPart, abbreviate, styled_text
from tierline.channels.terminal.output.edit_diff import FileDiff, read_edit_diff
from tierline.core.errors import Outcome, ToolError
from tierline.core.json_values import as_text
from tierline.governance.policy.sandbox_access import ACCESS_ARGUMENT, SandboxAccess
from tierline.orchestration.views.items import StepView, TodoItem, ToolCallView

RESULT_LINES = 5
EDIT_LINES = 30  # Of each file.
NEW_FILE_LINES = 16
EDIT_FILES = 8
LIVE_OUTPUT_CHARS = 2000
# Too long for a headline, and shown elsewhere.
_LONG_ARGUMENTS = {"content", "old", "new", "patch", "todos", "options"}
_OUTCOME_MARKS: dict[Outcome, StyledPart] = {"ok": ("✓ ", "green"), "error": ("✗ ", "red"), "unknown": ("? ", "yellow")}
_PAGE_FOOTER = re.compile(r"^\[Lines (\d{1,9}) to (\d{1,9}) of (\d{1,9})\.", re.MULTILINE)
_TODO_MARKS = {"pending": ("○ ", ""), "doing": ("▸ ", "bold cyan"), "done": ("✓ ", "dim")}

TodoList = tuple[TodoItem, ...]


class CallNode:
    """A call or step of the session's view, with how much of it has been printed."""

    def __init__(self, item: ToolCallView | StepView) -> None:
        self.item = item
        self.name = item.tool if isinstance(item, ToolCallView) else item.name
        self.children: deque[CallTreeEntry] = deque()  # Those that are not printed yet.
        self.live_output = ""
        self.todos: TodoList | None = None
        self.is_headline_printed = False  # As it is above its first child.
        self.is_reviewed = False  # Whether a person has just been shown all of it.
        self.is_denied_again = False  # Whether the reason has been printed for an earlier call.
        self.is_abandoned = False  # Whether its caller or its run has ended without it.

    @property
    def arguments(self) -> dict[str, Any]:
        item = self.item
        if isinstance(item, ToolCallView):
            return item.arguments
        return {"task": item.task if item.title is None else item.title}

    @property
    def outcome(self) -> Outcome | None:
        match self.item:
            case _ if self.is_abandoned:
                return "cancelled"
            case StepView(kind="subagent", value={"result": _, "succeeded": False}):  # A step of a plan.
                return "error"
        status = self.item.status
        return None if status == "pending" or status == "waiting" or status == "running" else status

    @property
    def result(self) -> str:
        return self._whole_result.strip("\n").rstrip()

    @property
    def _whole_result(self) -> str:
        match self.item:
            case StepView(kind="workflow"):  # Its value is the workflow's own bookkeeping.
                value = None
            case StepView(value={"result": value, "succeeded": bool()}):
                pass
            case _:
                value = self.item.value
        text = "" if value is None else as_text(value)
        if "command" in self.arguments:
            text, _ = _read_command_result(text)
        return text

    @property
    def mark(self) -> StyledPart:
        outcome = self.outcome or "cancelled"
        if outcome == "ok" and "command" in self.arguments:
            _, has_failed = _read_command_result(self.result)
            outcome = "error" if has_failed else "ok"
        return _OUTCOME_MARKS.get(outcome, ("⊘ ", "yellow"))

    def add_output(self, text: str) -> None:
        self.live_output = (self.live_output + text)[-LIVE_OUTPUT_CHARS:]

    def draw_headline(self, width: int, mark: StyledPart, note: str = "") -> StyledLine:
        note = f"  {note}" if note else ""
        arguments = f" {summarize_arguments(self.arguments)}".rstrip()
        access = _describe_access(self.arguments)
        access = f"  {abbreviate(access, max(24, width // 3))}" if access else ""
        line = layout.row(width - len(access + note), mark, (abbreviate(self.name), "bold"), arguments)
        return [*line, *layout.row(width, (access, "yellow"), (note, "dim"))]

    def draw_pending(self, width: int) -> StyledLine:
        note = "pending, waits for an answer" if self.item.status == "waiting" else "pending"
        return self.draw_headline(width, ("… ", "yellow"), note)

    def draw_running(self, width: int, spinner: str, output_rows: int) -> list[StyledLine]:
        rows = [row for row in self.live_output.replace("\r", "\n").split("\n") if row.strip()]
        output = [layout.row(width, ("  │ ", "dim"), (row, "dim")) for row in rows[-output_rows:]]
        if self.is_headline_printed:
            return output
        if isinstance(self.item, ToolCallView) and self.item.is_background:
            return [self.draw_pending(width), *output]
        if self.item.status == "waiting":
            mark = ("? ", "yellow")
        elif self.item.started_at:
            mark = (f"{spinner} ", "cyan")
        else:
            mark = ("○ ", "dim")
        return [self.draw_headline(width, mark), *output]

    def draw_finished(self, width: int, *, nested: bool) -> list[StyledLine]:
        """A call that only read, or that a subagent made, takes one line if it went well."""
        if self.todos is not None:
            return draw_todos(self.todos, width)
        is_ok = self.outcome == "ok"
        result = self.result
        if self.is_headline_printed:
            excerpt = draw_excerpt(result, width - 4, 3, "dim" if is_ok else "red")
            return _indent_result(excerpt or [layout.row(width, ("Done", "dim"))])
        seconds = self.item.seconds or 0
        duration = format_duration(seconds) if seconds >= 1 else ""
        if self.is_denied_again:
            return [self.draw_headline(width, self.mark, "denied again")]
        edit = read_edit_diff(self.arguments if is_ok else {}, self._whole_result)
        result = edit.message.strip("\n").rstrip()
        if is_ok and (nested or self._is_minor):
            summary = _summarize_result(result, max(1, width // 3))
            return [self.draw_headline(width, self.mark, " · ".join(filter(None, [summary, duration])))]
        style = "red" if self.outcome == "error" else "dim"
        body = draw_excerpt(result, width - 4, 1 if nested else RESULT_LINES, style)
        if not self.is_reviewed:
            body += _draw_diffs(edit.files, width - 4)
        return [self.draw_headline(width, self.mark, duration), *_indent_result(body)]

    @property
    def _is_minor(self) -> bool:
        """Whether it is a call that only read, a graph's node or a strategy's own step."""
        item = self.item
        if isinstance(item, ToolCallView):
            return item.effect == "read"
        return item.kind == "workflow" or item.title is not None


CallTreeEntry = CallNode | TodoList | Text


def summarize_arguments(arguments: dict[str, Any]) -> str:
    """The arguments as a person would say them: the first two need no name if they are text."""
    hidden = _LONG_ARGUMENTS | {ACCESS_ARGUMENT} if _describe_access(arguments) else _LONG_ARGUMENTS
    given = [(name, value) for name, value in arguments.items() if name not in hidden and value not in (None, "", [])]
    unnamed = [abbreviate(value, 300) for _, value in takewhile(lambda pair: isinstance(pair[1], str), given[:2])]
    named = [f"{abbreviate(name)}={abbreviate(value)}" for name, value in given[len(unnamed) : 10]]
    return " · ".join([*unnamed, *named])


def draw_excerpt(text: str, width: int, max_rows: int, style: str) -> list[StyledLine]:
    """The start and the end of a text, since a log has its verdict last."""
    if not text:
        return []
    rows = text.split("\n")
    if len(rows) == 1:  # As a rule a message, which is worth a few lines.
        return layout.draw(styled_text((truncate(text, width * 5 // 2), style)), width)

    def draw(part: list[str]) -> list[StyledLine]:
        return [layout.row(width, (row[: width * 4].rstrip("\r").expandtabs(4), style)) for row in part]

    if len(rows) <= max_rows + 1:
        return draw(rows)
    head = (max_rows + 1) // 3 or 1
    omitted = len(rows) - max_rows
    return [*draw(rows[:head]), _omitted_lines_row(omitted, width), *draw(rows[head + omitted :])]


def draw_todos(todos: TodoList, width: int) -> list[StyledLine]:
    lines = [layout.row(width, ("☰ ", "cyan"), ("Plan", "bold"))]
    for todo in todos:
        mark, style = _TODO_MARKS[todo.status]
        lines += layout.draw(styled_text((abbreviate(todo.text, 500), style)), width, (f"  {mark}", style))
    return lines


def truncate(line: str, length: int) -> str:
    return line if len(line) <= length else f"{line[:length]}…"


def _read_command_result(text: str) -> tuple[str, bool]:
    """The part of the shell tool's result that is worth showing, and whether the command failed."""
    output, exit_code = split_exit_code(text)
    return (text, True) if exit_code else (output, False)


def _draw_diffs(files: list[FileDiff], width: int) -> list[StyledLine]:
    lines = []
    for name, rows, is_numbered in files[:EDIT_FILES]:
        if name and len(files) > 1:
            lines.append(layout.row(width, (name, "bold")))
        limit = NEW_FILE_LINES if all(sign == "+" for sign, _, _ in rows) else EDIT_LINES
        shown = [(sign, number, _truncate_row(line, width * 2)) for sign, number, line in rows[:limit]]
        lines += diffs.draw_rows(shown, width, numbered=is_numbered)
        if len(rows) > limit:
            lines.append(_omitted_lines_row(len(rows) - limit, width))
    if len(files) > EDIT_FILES:
        lines.append(layout.row(width, (f"… {format_count(len(files) - EDIT_FILES, 'more file')}", "dim italic")))
    return lines


def _truncate_row(line: str, length: int) -> str:
    return line if len(line) <= length else f"{line[:length]}…\n"


def _summarize_result(result: str, width: int) -> str:
    if page := _PAGE_FOOTER.search(result):
        first, last, total = map(int, page.groups())
        return format_count(total, "line") if last - first + 1 == total else f"lines {first:,}-{last:,} of {total:,}"
    count = result.count("\n") + 1
    return f"{count:,} lines" if count > 1 else abbreviate(result, width)


def _describe_access(arguments: dict[str, Any]) -> str:
    """What a command gets beyond the sandbox."""
    try:
        access = SandboxAccess.of_call(arguments if "command" in arguments else {})
    except ToolError:
        return ""
    return "no sandbox" if access.everything else " ".join(f"+{item}" for item in access.items)


def _omitted_lines_row(count: int, width: int) -> StyledLine:
    return layout.row(width, (f"… {count:,} more lines", "dim italic"))


def _indent_result(lines: list[StyledLine]) -> list[StyledLine]:
    return layout.prefix_lines(lines, ("  └ ", "dim"), "    ")
