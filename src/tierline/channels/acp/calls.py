"""A tool call as an editor draws it. Editors render Markdown, so what a tool or a model wrote goes in a fence."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acp import schema

from tierline.capabilities.workspace.changes import Change
from tierline.channels.cli.asking import tells_all
from tierline.channels.cli.screen import brief, safe, signature
from tierline.core.limits import PAGE
from tierline.core.values import as_text

Content = (
    schema.ContentToolCallContent
    | schema.FileEditToolCallContent
    | schema.TerminalToolCallContent
    | schema.ToolCallContentSession
)
MAX_DIFF = 2_000_000  # Characters of one file, before and after together.

# For each built-in tool: its kind, how its title begins, and the argument that completes it.
_KNOWN: dict[str, tuple[schema.ToolKind, str, str]] = {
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


def fenced(text: str) -> str:
    fence = "`" * max(3, max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence}\n{text.removesuffix(chr(10))}\n{fence}"


def quoted(text: str) -> Content:
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=fenced(safe(text))))


@dataclass
class Card:
    """One call, whose id is its path. `changes` is what it would do to the files, where that is known."""

    id: str
    tool: str
    arguments: dict[str, Any]
    folder: Path
    agent: str = ""  # The subagent that made it.
    changes: Sequence[Change] = ()
    output: str = field(default="", init=False)

    @property
    def kind(self) -> schema.ToolKind:
        return _KNOWN[self.tool][0] if self.tool in _KNOWN else "other"

    @property
    def title(self) -> str:
        _, verb, name = _KNOWN.get(self.tool, ("other", "", ""))
        title = f"{verb} {brief(self.arguments.get(name, ''), 200)}".strip() or signature(self.tool, self.arguments)
        return safe(f"{self.agent}: {title}" if self.agent else title)

    def start(self) -> schema.ToolCallStart:
        return schema.ToolCallStart(**self._fields(), status="pending", content=self._diffs() or None)

    def asking(self, prompt: str) -> schema.ToolCallUpdate:
        """A title is cut short, so this shows the whole of what would be approved."""
        diffs = self._diffs() if self.changes else []
        rest = "" if len(diffs) == len(self.changes) and tells_all(self.changes, self.arguments) else self._spelt_out()
        content = [*diffs, *(quoted(text) for text in (rest, prompt) if text)]
        return schema.ToolCallUpdate(**self._fields(), status="pending", content=content)

    def running(self) -> schema.ToolCallProgress:
        content = [quoted(self.output)] if self.output else self._diffs()
        return schema.ToolCallProgress(tool_call_id=self.id, status="in_progress", content=content)

    def finished(self, value: Any, *, ok: bool) -> schema.ToolCallProgress:
        text = as_text(value)
        text = text if len(text) <= PAGE else f"{text[:PAGE]}\n[{len(text) - PAGE:,} more characters]"
        content = (self._diffs() if ok else []) or [quoted(text)]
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
            return [schema.ToolCallLocation(path=self._absolute(c.path), line=_first_line(c)) for c in self.changes]
        path = self.arguments.get("path")
        on_files = self.kind in ("read", "edit", "search") and isinstance(path, str)
        return [schema.ToolCallLocation(path=self._absolute(str(path)))] if on_files else []

    def _diffs(self) -> list[Content]:
        return [
            schema.FileEditToolCallContent(path=self._absolute(c.path), old_text=c.before, new_text=c.after or "")
            for c in self.changes or self._stated()
            if len(c.before or "") + len(c.after or "") <= MAX_DIFF
        ]

    def _stated(self) -> list[Change]:
        """What the arguments alone say. The journal does not keep a file as it was."""
        match self.tool, self.arguments:
            case "edit_file", {"path": str(path), "old": str(old), "new": str(new)}:
                return [Change(path, old, new)]
            case "write_file", {"path": str(path), "content": str(content)}:
                return [Change(path, None, content)]
            case _:
                return []

    def _spelt_out(self) -> str:
        return "\n".join(
            f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            for name, value in self.arguments.items()
        )

    def _absolute(self, path: str) -> str:
        return os.path.normpath(self.folder / path)


def _first_line(change: Change) -> int:
    pairs = zip((change.before or "").split("\n"), (change.after or "").split("\n"), strict=False)
    return next((number for number, (old, new) in enumerate(pairs, 1) if old != new), 1)
