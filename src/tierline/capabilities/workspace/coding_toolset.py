"""The workspace as the coding agent has it. `Workspace` keeps the results that programs parse."""

import inspect
from dataclasses import replace
from typing import Any

import msgspec

from tierline.capabilities.workspace.coding_file_tools import CodingFileTools
from tierline.capabilities.workspace.toolset import Workspace
from tierline.core.context import Context
from tierline.core.tools import BoundCall, Tool
from tierline.foundation.system.concurrency import run_in_thread
from tierline.foundation.system.paths import PathName

_DESCRIPTIONS = {
    "read_file": (
        "Read a text file, an image or a PDF, or list a folder. "
        "offset is the first line, from the end if negative, and limit the number of lines."
    ),
    "write_file": "Create a text file, or replace one that you have read.",
    "edit_file": "Replace the one exact match of old in a file with new. Leave out line numbers.",
    "apply_patch": (
        "Change, add, delete and move several files, wholly or not at all. Give a unified diff, or:\n"
        "*** Begin Patch\n*** Update File: PATH\n@@\n context\n-old\n+new\n"
        "*** Add File: PATH\n+line\n*** Delete File: PATH\n*** End Patch"
    ),
    "grep": "Find the lines in files that match a Python regex. It goes line by line: no match spans two.",
}


class CheckedWorkspace(Workspace):
    """The plain tools, but nobody is asked to approve a write that cannot be made."""

    def _tool(self, name: str) -> Tool:
        unchecked = super()._tool(name)

        def bind(arguments: dict[str, Any]) -> BoundCall:
            bound = unchecked.bind(arguments)

            async def check(ctx: Context) -> None:
                await self._refuse_hooks(name, bound.arguments)
                await run_in_thread(lambda: self._files.check(ctx, name, bound.arguments))

            return replace(bound, check=check)

        return replace(unchecked, bind=bind) if unchecked.changes_things else unchecked


class CodingWorkspace(CheckedWorkspace):
    _is_for_coding = True

    def __init__(self, path: PathName = ".", **options: Any) -> None:
        super().__init__(path, **options)
        self._files = CodingFileTools(self._boundary, offers_read="read_file" in self.names)

    def _tool(self, name: str) -> Tool:
        plain = super()._tool(name)
        if name not in _DESCRIPTIONS:
            return plain
        docstring = inspect.getdoc(getattr(self._search if name == "grep" else self._files, name)) or ""
        description = plain.spec.description.replace(docstring, _DESCRIPTIONS[name])  # It may name folders too.
        return replace(plain, spec=msgspec.structs.replace(plain.spec, description=description))
