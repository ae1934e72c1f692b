"""Tool calls as ACP updates. Editors render Markdown, so what a tool or a model wrote goes in a code fence."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acp import schema

from tierline.capabilities.workspace.edit.write_plan import FileChange
from tierline.channels.common.markdown_text import code_fence
from tierline.channels.common.questions import diff_shows_whole_call
from tierline.channels.common.screen import abbreviate, format_call
from tierline.core.json_values import as_text
from tierline.core.limits import MAX_RESULT_CHARS
from tierline.foundation.text.escaping import escape_controls

ACPToolCallContent = (
    schema.ContentToolCallContent
    | schema.FileEditToolCallContent
    | schema.TerminalToolCallContent
    | schema.ToolCallContentSession
)
MAX_DIFF = 2_000_000  # Characters of one file, before and after together.

# For each built-in tool: its kind, how its title begins, and the argument that completes it.
_BUILT_IN_TOOLS: dict[str, tuple[schema.ToolKind, str, str]] = {
    "read_file": ("read", "Read", "path"),
    "write_file": ("edit", "Write", "path"),
    "edit_file": ("edit", "Edit", "path"),
    "apply_patch": ("edit", "Apply a patch", ""),
    "glob": ("search", "Find", "pattern"),
    "grep": ("search", "Search for", "pattern"),
    "shell": ("execute", "", "command"),
    "run_code": ("execute", "Run a script", ""),
    "web_fetch": ("fetch", "Fetch", "url"),
    "web_search": ("fetch", "Search the web for", "query"),
    "write_todos": ("think", "Update the plan", ""),
    "task": ("think", "Delegate:", "task"),
    "ask_user": ("other", "", "question"),
}


def _fenced_content(text: str) -> ACPToolCallContent:
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=code_fence(escape_controls(text))))


@dataclass
class ACPToolCall:
    """One call, whose id is its path. `changes` is what it would do to the files, where that is known."""

    id: str
    tool: str
    arguments: dict[str, Any]
    folder: Path
    agent: str = ""  # The subagent that made it.
    changes: Sequence[FileChange] = ()
    output: str = field(default="", init=False)

    @property
    def kind(self) -> schema.ToolKind:
        return _BUILT_IN_TOOLS[self.tool][0] if self.tool in _BUILT_IN_TOOLS else "other"

    @property
    def title(self) -> str:
        _, verb, name = _BUILT_IN_TOOLS.get(self.tool, ("other", "", ""))
        subject = abbreviate(self.arguments.get(name, ""), 200)
        title = f"{verb} {subject}".strip() or format_call(self.tool, self.arguments)
        return escape_controls(f"{self.agent}: {title}" if self.agent else title)

    def requested(self) -> schema.ToolCallStart:
        return schema.ToolCallStart(**self._fields(), status="pending", content=self._diffs() or None)

    def edited(self) -> schema.ToolCallProgress:
        return schema.ToolCallProgress(**self._fields(), content=self._diffs())

    def asking(self, prompt: str) -> schema.ToolCallUpdate:
        """A title is cut short, so this shows the whole of what would be approved."""
        diffs = self._diffs() if self.changes else []
        is_whole = len(diffs) == len(self.changes) and diff_shows_whole_call(self.changes, self.arguments)
        arguments = "" if is_whole else self._arguments_text()
        content = [*diffs, *(_fenced_content(text) for text in (arguments, prompt) if text)]
        return schema.ToolCallUpdate(**self._fields(), status="pending", content=content)

    def pending(self, reason: str) -> schema.ToolCallProgress:
        return schema.ToolCallProgress(tool_call_id=self.id, status="pending", content=[_fenced_content(reason)])

    def running(self) -> schema.ToolCallProgress:
        content = [_fenced_content(self.output)] if self.output else self._diffs()
        return schema.ToolCallProgress(tool_call_id=self.id, status="in_progress", content=content)

    def finished(self, value: Any, *, ok: bool) -> schema.ToolCallProgress:
        text = as_text(value)
        if len(text) > MAX_RESULT_CHARS:
            text = f"{text[:MAX_RESULT_CHARS]}\n[{len(text) - MAX_RESULT_CHARS:,} more characters]"
        content = (self._diffs() if ok else []) or [_fenced_content(text)]
        return schema.ToolCallProgress(tool_call_id=self.id, status="completed" if ok else "failed", content=content)

    def _fields(self) -> dict[str, Any]:
        return {
            "tool_call_id": self.id,
            "title": self.title,
            "name": self.tool,
            "kind": self.kind,
            "locations": self._locations() or None,
            "raw_input": self.arguments,
        }

    def _locations(self) -> list[schema.ToolCallLocation]:
        if self.changes:
            return [
                schema.ToolCallLocation(path=self._absolute(c.path), line=_first_changed_line(c)) for c in self.changes
            ]
        path = self.arguments.get("path")
        on_files = self.kind in ("read", "edit", "search") and isinstance(path, str)
        return [schema.ToolCallLocation(path=self._absolute(str(path)))] if on_files else []

    def _diffs(self) -> list[ACPToolCallContent]:
        return [
            schema.FileEditToolCallContent(path=self._absolute(c.path), old_text=c.before, new_text=c.after or "")
            for c in self.changes or self._changes_from_arguments()
            if len(c.before or "") + len(c.after or "") <= MAX_DIFF
        ]

    def _changes_from_arguments(self) -> list[FileChange]:
        """What the arguments alone say. The journal does not keep a file as it was."""
        match self.tool, self.arguments:
            case "edit_file", {"path": str(path), "old": str(old), "new": str(new)}:
                return [FileChange(path, old, new)]
            case "write_file", {"path": str(path), "content": str(content)}:
                return [FileChange(path, None, content)]
            case _:
                return []

    def _arguments_text(self) -> str:
        return "\n".join(
            f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            for name, value in self.arguments.items()
        )

    def _absolute(self, path: str) -> str:
        return os.path.normpath(self.folder / path)


def _first_changed_line(change: FileChange) -> int:
    pairs = zip((change.before or "").split("\n"), (change.after or "").split("\n"), strict=False)
    return next((number for number, (old, new) in enumerate(pairs, 1) if old != new), 1)
