"""The tools `read_file`, `write_file`, `edit_file` and `apply_patch`. Each checks its paths again when it runs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from tierline.capabilities.workspace import disk, text_file
from tierline.capabilities.workspace.access.boundary import FileAccess, WorkspaceBoundary
from tierline.capabilities.workspace.edit import patches
from tierline.capabilities.workspace.edit.read_tracking import FileReadTracker
from tierline.capabilities.workspace.edit.write_plan import FileWritePlan, patch_paths
from tierline.capabilities.workspace.folder_listing import explain_file_errors, list_folder
from tierline.capabilities.workspace.text_codec import split_lines
from tierline.core.context import Context
from tierline.core.errors import ToolError
from tierline.core.tools import WithFiles
from tierline.foundation.files.attachments import media_type

# 5 MB in base64. A provider that refuses an image would refuse every later request of the conversation too.
MAX_IMAGE = 3_750_000


class WorkspaceFileTools:
    def __init__(self, boundary: WorkspaceBoundary) -> None:
        self._boundary = boundary

    def read_file(self, ctx: Context, path: str, offset: int = 1, limit: int = 0) -> str | WithFiles:
        """Read a file, or list a folder. offset and limit pick lines."""
        real = self._boundary.resolve(path, "read")
        with explain_file_errors(self._boundary, real, "read"):
            if real.is_dir():
                return list_folder(self._boundary, real)
            data = disk.load(real)
            attached = _as_attachment(self._boundary.relative_name(real), data)
            result = attached or self._read_text(ctx, real, data, offset, limit)
        FileReadTracker(ctx).mark_seen(real, data)
        return result

    def write_file(self, ctx: Context, path: str, content: str) -> str:
        """Create or overwrite a text file."""
        name, plan = self._change_files(ctx, [(path, "write")], lambda plan: plan.write(path, content))
        return f"Wrote {name} ({plan.size():,} bytes)."

    def edit_file(self, ctx: Context, path: str, old: str, new: str, replace_all: bool = False) -> str:
        """Replace the one exact match of old in a file with new."""
        name, plan = self._change_files(ctx, [(path, "edit")], lambda plan: plan.edit(path, old, new, replace_all))
        return self._edit_result(name, plan)

    def apply_patch(self, ctx: Context, patch: str) -> str:
        """Apply a unified diff to several files, wholly or not at all. It can add, delete and rename."""
        files = patches.parse_patch(patch)
        with _saying_nothing_changed():
            _, plan = self._change_files(ctx, patch_paths(files), lambda plan: plan.patch(files))
        return self._patch_result(plan)

    def check(self, ctx: Context, tool: str, arguments: dict[str, Any]) -> None:
        """Raise the error that a call of a writing tool would, and change nothing."""
        plan = self._new_plan(ctx)
        with _saying_nothing_changed() if tool == "apply_patch" else nullcontext():
            plan.add_call(tool, arguments)
            plan.check()

    def _read_text(self, ctx: Context, real: Path, data: bytes, offset: int, limit: int) -> str:
        document = text_file.TextFile(data)
        lines = split_lines(document.text)
        first = first_line_index(lines, offset)
        chosen = lines[first : first + limit if limit > 0 else None]
        if len(chosen) == len(lines):
            return document.text + document.encoding_note
        return "\n".join([*chosen, f"[Lines {first + 1} to {first + len(chosen)} of {len(lines)}.]"])

    def _new_plan(self, ctx: Context) -> FileWritePlan:
        return FileWritePlan(self._boundary, FileReadTracker(ctx))

    def _edit_result(self, name: str, plan: FileWritePlan) -> str:
        return f"Edited and saved {name}.{plan.warning()}"

    def _patch_result(self, plan: FileWritePlan) -> str:
        return f"Applied the patch: {plan.summary() or 'it changes nothing'}.{plan.warning()}"

    def _change_files(
        self, ctx: Context, paths: Iterable[tuple[str, FileAccess]], fill_plan: Callable[[FileWritePlan], None]
    ) -> tuple[str, FileWritePlan]:
        """Make a change, and return the name of its first file and its plan."""
        reals = [self._boundary.resolve(path, access) for path, access in paths]
        with disk.lock_files(reals):
            plan = self._new_plan(ctx)
            fill_plan(plan)
            plan.commit()
        return self._boundary.relative_name(reals[0]), plan


def first_line_index(lines: list[str], offset: int) -> int:
    first = max(0, len(lines) + offset if offset < 0 else offset - 1)
    if first >= max(1, len(lines)):
        raise ToolError(f"it has only {len(lines):,} lines. Give a smaller offset.")
    return first


def _as_attachment(name: str, data: bytes) -> WithFiles | None:
    kind = media_type(data)
    # Text may mention the mark of a PDF, or begin as a GIF does.
    if kind and (data.startswith(b"%PDF-") or name.lower().endswith(".pdf") or not text_file.is_text(data)):
        if kind.startswith("image/") and len(data) > MAX_IMAGE:
            raise ToolError(f"an image may have {MAX_IMAGE:,} bytes. Make a smaller copy, and read that.")
        return WithFiles(f"{name} ({kind}, {len(data):,} bytes) is attached.", [data])
    return None


@contextmanager
def _saying_nothing_changed() -> Iterator[None]:
    try:
        yield
    except ToolError as error:
        if error.outcome == "unknown":
            raise
        raise ToolError(f"No file was changed. {error}") from None
