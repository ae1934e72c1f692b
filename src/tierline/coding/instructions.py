"""The user's and the project's own instructions, as the coding agent is given them.

Those of the workspace and above are in the system prompt. The others come with a tool's result, so that the prompt,
and a provider's cache of it, stay the same.
"""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from tierline.capabilities.workspace import Workspace
from tierline.capabilities.workspace.edit.patches import parse_patch
from tierline.capabilities.workspace.edit.write_plan import patch_paths
from tierline.capabilities.workspace.toolset import FILE_TOOLS
from tierline.config.folder import ProjectFolder
from tierline.config.instructions import InstructionFile, InstructionReader
from tierline.core.context import Context
from tierline.core.event_path import EventPath
from tierline.core.json_values import digest
from tierline.core.limits import MAX_RESULT_CHARS
from tierline.core.messages import Reply, Request, ToolCall, ToolMessage
from tierline.core.plugin import Plugin
from tierline.foundation.files.user_files import FileProblem
from tierline.foundation.system.paths import real_path


class ProjectInstructions:
    def __init__(self, folder: ProjectFolder, root: Path, problems: list[FileProblem]) -> None:
        self._reader = InstructionReader(folder, root, problems)
        self.text = "\n\n".join(map(str, self._reader.files))

    def plugins(self, workspace: Workspace) -> list[Plugin]:
        return [NestedInstructionsPlugin(self._reader, workspace.root)]


class NestedInstructionsPlugin(Plugin):
    """A session value lists the files that each conversation holds. One that compaction has dropped comes again."""

    def __init__(self, reader: InstructionReader, root: Path) -> None:
        self._reader = reader
        self._root = root

    async def around_model(
        self, ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        key = _value_name(ctx.path)
        results = [message.text for message in request.messages if isinstance(message, ToolMessage)]
        given = ctx.get(key, [])
        kept = [title for title in given if any(_closing_line(title) in text for text in results)]
        if kept != given:
            ctx.set(key, kept)
        return await proceed(request)

    async def around_tool(self, ctx: Context, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[Any]]) -> Any:
        result = await proceed(call)
        path = EventPath(ctx.path)
        # A script would take the addition for a part of the file.
        if call.name not in FILE_TOOLS or not path.is_call or not isinstance(result, str):
            return result
        key = _value_name(path.calling_conversation)
        given = ctx.get(key, [])
        due = [file for file in self._applicable_files(ctx, call) if file.title not in given]
        # Of a result that is too long, the model sees the first three quarters of a page, and the last quarter.
        page = min(MAX_RESULT_CHARS, ctx.context_window or MAX_RESULT_CHARS)
        blocks = _fitting_blocks(due, page * 2 // 3)
        if not blocks:
            return result
        ctx.set(key, [*given, *blocks])
        added = "\n\n".join(blocks.values())
        is_safe_at_end = len(added) < max(page // 4, page - len(result) - 2)
        return f"{result}\n\n{added}" if is_safe_at_end else f"{added}\n\n{result}"

    def _applicable_files(self, ctx: Context, call: ToolCall) -> list[InstructionFile]:
        names = [call.arguments.get("path", ".")]
        if call.name == "apply_patch":
            names = [name for name, _ in patch_paths(parse_patch(call.arguments["patch"]))]
        paths = [real_path(self._root / name) for name in names]
        problems: list[FileProblem] = []
        files = self._reader.files_for(paths, problems)
        for problem in problems:
            if not problem.minor:
                ctx.warn(str(problem))
        return [file for file in files if real_path(file.file) not in paths]


def _fitting_blocks(files: list[InstructionFile], room: int) -> dict[str, str]:
    """By title. A file that finds no room is named, for the model to read."""
    blocks = {}
    for file in files:
        text = (
            file.text if len(file.text) < room else "They are too long to stand here. Read that file before you go on."
        )
        blocks[file.title] = f"[Instructions for these files, from {file.title}:]\n{text}\n{_closing_line(file.title)}"
        room -= len(blocks[file.title])
    return blocks


def _closing_line(title: str) -> str:
    return f"[End of the instructions from {title}.]"


def _value_name(conversation: str) -> str:
    """The root conversation outlasts its runs."""
    return "instructions" if EventPath(conversation).is_root else f"instructions:{digest(conversation)[:20]}"
