"""The file tools as the coding agent's model has them: with line numbers, and with a guard for unread files.

A workflow, a script or an MCP client computes with what it reads, so its calls get the plain results and no guard.
"""

from pathlib import Path
from typing import cast

from tierline.capabilities.workspace import numbered_lines, text_file
from tierline.capabilities.workspace.access.boundary import WorkspaceBoundary
from tierline.capabilities.workspace.edit.hints import MissingTextError
from tierline.capabilities.workspace.edit.patches import FilePatch
from tierline.capabilities.workspace.edit.read_tracking import FileReadTracker
from tierline.capabilities.workspace.edit.write_plan import FileWritePlan
from tierline.capabilities.workspace.file_tools import WorkspaceFileTools, first_line_index
from tierline.capabilities.workspace.text_codec import normalize_newlines, split_lines
from tierline.core.context import Context, InternalContext
from tierline.core.errors import ToolError
from tierline.core.messages import UserMessage


class CodingFileTools(WorkspaceFileTools):
    def __init__(self, boundary: WorkspaceBoundary, *, offers_read: bool) -> None:
        super().__init__(boundary)
        self._offers_read = offers_read

    def _read_text(self, ctx: Context, real: Path, data: bytes, offset: int, limit: int) -> str:
        if not _is_called_by_model(ctx):
            return super()._read_text(ctx, real, data, offset, limit)
        if not text_file.is_text(data):  # The error is all that there is to see of it, and it can then be replaced.
            FileReadTracker(ctx).mark_seen(real, data)
        document = text_file.TextFile(data)
        lines = split_lines(document.text)
        room = numbered_lines.MAX_PAGE_CHARS
        if ctx.context_window:  # A page takes an eighth of it at most, so that no compaction has to cut a new one.
            room = min(room, ctx.context_window // 2)
        return numbered_lines.format_page(lines, first_line_index(lines, offset), limit, room) + document.encoding_note

    def _new_plan(self, ctx: Context) -> FileWritePlan:
        if not _is_called_by_model(ctx):
            return super()._new_plan(ctx)
        return CodingWritePlan(self._boundary, cast(InternalContext, ctx), offers_read=self._offers_read)

    def _edit_result(self, name: str, plan: FileWritePlan) -> str:
        if not isinstance(plan, CodingWritePlan):
            return super()._edit_result(name, plan)
        count = f" ({plan.replacements:,} replacement{'' if plan.replacements == 1 else 's'})"
        heading = f"Edited {name}{count if plan.replaces_all else ''}.{plan.warning()}"
        return "\n".join([heading, *numbered_lines.format_changes(plan.text_changes(), with_names=False)])

    def _patch_result(self, plan: FileWritePlan) -> str:
        changes = plan.text_changes() if isinstance(plan, CodingWritePlan) else []
        return "\n".join([super()._patch_result(plan), *numbered_lines.format_changes(changes, with_names=True)])


class CodingWritePlan(FileWritePlan):
    def __init__(self, boundary: WorkspaceBoundary, ctx: InternalContext, *, offers_read: bool) -> None:
        self._reads = FileReadTracker(ctx)
        super().__init__(boundary, self._reads)
        self._ctx = ctx
        self._offers_read = offers_read
        self._sources: dict[Path, Path] = {}  # Where each moved or copied file came from.
        self.replaces_all = False
        self.replacements = 0

    def write(self, path: str, content: str) -> None:
        super().write(path, content)
        with self._resolved(path, "write") as real:
            write = self._writes[real]
            if write.before and write.before != write.after and self._needs_reading(real, write.before):
                raise ToolError(
                    "it exists already, and you have not read it, so its content would be lost. "
                    "Read it first, or choose another name."
                )

    def edit(self, path: str, old: str, new: str, replace_all: bool = False) -> None:
        super().edit(path, old, new, replace_all)
        self.replaces_all = replace_all
        self.replacements = sum(before.count(normalize_newlines(old)) for _, before, _ in self.text_changes())

    def text_changes(self) -> list[tuple[str, str, str]]:
        """The name, old text and new text of each file that was changed. The model knows one that it added."""
        changes = []
        for real, write in self._changed().items():
            before = self._writes[self._sources.get(real, real)].before
            if before is not None and write.after is not None and all(map(text_file.is_text, (before, write.after))):
                name = self._boundary.relative_name(real)
                changes.append((name, text_file.TextFile(before).text, text_file.TextFile(write.after).text))
        return changes

    def _move(self, source: Path, file: FilePatch, data: bytes | None, mode: int | None) -> None:
        super()._move(source, file, data, mode)
        self._sources[self._boundary.resolve(file.target or "", "edit")] = self._sources.get(source, source)

    def _explain_missing_text(self, error: MissingTextError) -> str:
        if not numbered_lines.has_line_numbers(error.text):
            return str(error)
        advice = "You seem to have copied line numbers, which are not in the file. Leave out each, and its tab."
        return f"{error.problem} {advice} {error.hint}"

    def _needs_reading(self, real: Path, data: bytes) -> bool:
        if self._reads.has_seen(real) or not (self._offers_read and self._boundary.is_visible(real)):
            return False
        # Whoever approved the call was shown what it replaces.
        return not (self._ctx.is_approved or self._was_sent_by_user(real, data))

    def _was_sent_by_user(self, real: Path, data: bytes) -> bool:
        """Whether a message that the model can still see has the file's name and all its text, as @file sends them."""
        if not text_file.is_text(data):
            return False
        name = self._boundary.relative_name(real)
        text = text_file.TextFile(data).text.strip("\n")
        for message in self._ctx.messages:
            if isinstance(message, UserMessage) and message.kind == "input" and name in message.text:
                attached = [file.data.decode(errors="replace") for file in message.files if file.is_text]
                if any(text in normalize_newlines(part) for part in (message.text, *attached)):
                    return True
        return False


def _is_called_by_model(ctx: Context) -> bool:
    return bool(cast(InternalContext, ctx).messages)
