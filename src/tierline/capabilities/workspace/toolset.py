"""`Workspace`: the toolset. Each path is checked before anyone is asked to approve a call, and again as it runs."""

import contextlib
import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tierline.capabilities.function_tools import tool
from tierline.capabilities.shell import SandboxKind, ShellTools
from tierline.capabilities.shell.git.repository_guard import configured_paths
from tierline.capabilities.workspace.access.boundary import FileAccess, WorkspaceBoundary, fold_path
from tierline.capabilities.workspace.access.guarded_paths import GuardedPathFinder
from tierline.capabilities.workspace.edit import patches
from tierline.capabilities.workspace.edit.write_plan import FileChange, FileWritePlan, patch_paths
from tierline.capabilities.workspace.file_tools import WorkspaceFileTools
from tierline.capabilities.workspace.search.search_tools import WorkspaceSearchTools
from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.tools import BoundCall, Tool
from tierline.foundation.system.concurrency import run_in_thread
from tierline.foundation.system.dirs import user_data_dir
from tierline.foundation.system.git import find_git_dir, find_worktree_root
from tierline.foundation.system.paths import PathName, is_within, real_path

FILE_TOOLS: dict[str, FileAccess] = {
    "read_file": "read",
    "write_file": "write",
    "edit_file": "edit",
    "apply_patch": "edit",
    "glob": "read",
    "grep": "read",
}
SHELL_TOOLS = ("shell", "process_output", "process_input", "process_stop")
_TEMPORARY_PATH = re.compile(r"(/tmp|/.*/tierline-\w+/tmp)(/|$)")  # As commands know it on Linux, and on macOS.


class Workspace:
    """Tools that read, change and search files and run commands, confined to a folder.

    No tool touches a secret file or a store, or writes under `.git`, to a `tierline.toml` or to an MCP configuration.

    Args:
        path: The folder. The paths in the other arguments are relative to it, or absolute.
        read: The folders in it that may be read: by default all of it, and none if the list is empty.
        write: Likewise for writing. Editing needs both.
        protect: Files and folders that no tool may read or write. Each also covers its siblings named `<name>-*`.
            A `*` stands for any part of one name, and `**` for any number of folders.
        read_only: Files and folders that no tool may write, with `*` and `**` as above.
        expose: Files and folders that only look like secrets, such as test keys, and are not guarded. `*` as above.
        tools: The names of the tools to offer. By default all that have a folder to work in.
        sandbox: What commands may do. With "read-only", no other tool writes either.
        network: Whether commands in the sandbox may use the network.
        env: More variables for commands in the sandbox: names of yours, in which `*` may stand, or `NAME=value`.
        add_dirs: More folders to work in, with the same guards. Tools reach them by absolute or `../` paths.

    Attributes:
        shell: What runs its commands, or None if it offers no tool for them.

    Example:
        agent = Agent(model, tools=[Workspace(".", write=["handbook"])], policy=Policy(writes="ask"))
    """

    _is_for_coding = False  # Whether a command can ask for more than the sandbox gives, and long output is kept.

    def __init__(
        self,
        path: PathName = ".",
        *,
        read: Iterable[PathName] | None = None,
        write: Iterable[PathName] | None = None,
        protect: Iterable[PathName] = (),
        read_only: Iterable[PathName] = (),
        expose: Iterable[PathName] = (),
        tools: Iterable[str] | None = None,
        sandbox: SandboxKind = "workspace-write",
        network: bool = False,
        env: Iterable[str] = (),
        add_dirs: Iterable[PathName] = (),
    ) -> None:
        for option, value in (("env", env), ("add_dirs", add_dirs)):
            if isinstance(value, str | os.PathLike):
                raise UsageError(f"{option} must be a list. Write {option}=[{os.fspath(value)!r}].")
        expose = list(expose) if isinstance(expose, Iterator) else expose
        boundary = WorkspaceBoundary(path, read, write, protect, read_only, expose, data_dir=user_data_dir())
        self._boundary = boundary
        self._files = WorkspaceFileTools(boundary)
        self._search = WorkspaceSearchTools(boundary)
        if isinstance(tools, str):
            raise UsageError(f"tools must be a list. Write tools=[{tools!r}].")
        wanted = None if tools is None else set(tools)
        self._file_tool_names = [
            name
            for name, access in FILE_TOOLS.items()
            if boundary.folders[access]
            and (wanted is None or name in wanted)
            and (access == "read" or sandbox != "read-only")
        ]
        if unknown := (wanted or set()).difference(FILE_TOOLS, SHELL_TOOLS):
            known = ", ".join([*FILE_TOOLS, *SHELL_TOOLS])
            raise UsageError(f"A workspace has no tool named {min(unknown, key=str)!r}. Choose from: {known}.")
        folders = boundary.folders
        shell = ShellTools(
            self.root,
            sandbox=sandbox,
            network=network,
            readable=folders["read"],
            writable=folders["write"],
            guarded=GuardedPathFinder(boundary).guarded,
            env=list(env),
            for_coding=self._is_for_coding,
        )
        # Where there is no sandbox a command can write, so whoever allows no edits gets a shell only by naming it.
        if wanted is None:
            wanted = set(SHELL_TOOLS) if folders["edit"] else set()
        self._shell_tool_names = wanted.intersection(SHELL_TOOLS)
        self.shell: ShellTools | None = shell if self._shell_tool_names else None
        self._warnings: list[str] = []
        if self._is_for_coding:
            too_wide = boundary.expose_widely(expose)
            self._warnings += [f"{each} is too wide to expose. Name a file or a folder inside it." for each in too_wide]
            for shown in boundary.shown:
                shell.add_path(shown, writable=False)
        for folder in add_dirs:
            self.add_dir(folder)

    @property
    def root(self) -> Path:
        """The folder's real path."""
        return self._boundary.root

    @property
    def added_dirs(self) -> list[Path]:
        """The real paths of the folders that were added to work in."""
        return list(self._boundary.added)

    def add_dir(self, path: PathName, *, writable: bool = True) -> Path:
        """Let the tools and commands work in one more folder, with the same guards. Returns its real path.

        Raises `UsageError` if it is no folder, is as wide as the home, or holds keys, as ~/.ssh does.
        """
        folder = self._boundary.add_folder(path, writable=writable)
        if self.shell and folder in self._boundary.outside:
            self.shell.add_path(folder, writable=writable)
        return folder

    @property
    def names(self) -> list[str]:
        """The names of its tools. Unlike `tools`, this does not try out the sandbox."""
        return [*self._file_tool_names, *(name for name in SHELL_TOOLS if name in self._shell_tool_names)]

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        """The file tools and the command tools that its settings allow."""
        while self._warnings:
            ctx.warn(self._warnings.pop(0))
        if self.shell:
            self.shell.report_notes(ctx)
        return self.offered

    @functools.cached_property
    def offered(self) -> tuple[Tool, ...]:
        commands = [each for each in self.shell.tools if each.name in self._shell_tool_names] if self.shell else []
        return (*self._file_tools.values(), *commands)

    @functools.cached_property
    def _file_tools(self) -> dict[str, Tool]:
        return {name: self._tool(name) for name in self._file_tool_names}

    def preview(self, tool: str, arguments: dict[str, Any]) -> list[FileChange]:
        """What a call would do to files, without doing it. It is empty if the call would fail, or changes no file."""
        if tool not in self._file_tool_names or FILE_TOOLS[tool] == "read":
            return []
        plan = FileWritePlan(self._boundary)
        try:
            valid = self._file_tools[tool].bind(arguments).arguments
            if tool == "apply_patch":
                plan.patch(patches.parse_patch(valid["patch"]))
            elif tool == "write_file":
                plan.write(**valid)
            else:
                plan.edit(**valid)
        except (ToolError, OSError, ValueError, TypeError):
            return []
        return plan.changes()

    def readable_path(self, path: str) -> Path | None:
        """Where a path leads, if `read_file` may read it. It need not exist."""
        try:
            return self._boundary.resolve(path, "read")
        except ToolError:
            return None

    def paths(self) -> list[str]:
        """The files that `glob` would find, or the 50,000 nearest the top. This blocks."""
        try:
            return self._search.paths()
        except ToolError:
            return []

    def _tool(self, name: str) -> Tool:
        access = FILE_TOOLS[name]
        method: Callable[..., object] = getattr(self._search if name in ("glob", "grep") else self._files, name)
        description = inspect.getdoc(method) or ""
        if self.root not in self._boundary.folders[access]:  # A few words here save a refused call.
            description += f" Only in {self._boundary.describe(access)}"
        unchecked = tool(method, description=description, effect="read" if access == "read" else "write").as_tool()

        def bind(arguments: dict[str, Any]) -> BoundCall:
            bound = unchecked.bind(arguments)
            if self._is_for_coding and access == "read" and self._may_be_temporary(bound.arguments.get("path", ".")):
                return dataclasses.replace(bound, run=functools.partial(self._read_temporary, name, bound))
            self._check_paths(name, bound.arguments)
            if self._is_for_coding and access != "read":
                return dataclasses.replace(bound, run=functools.partial(self._write_unless_hook, name, bound))
            return bound

        labels = frozenset(() if access == "read" else ["edits"])
        touches = functools.partial(self._touches, name)
        return dataclasses.replace(unchecked, bind=bind, labels=labels, touches=touches)

    def _may_be_temporary(self, path: str) -> bool:
        is_ours = is_within(Path(os.path.normpath(path)), [self.root, *self._boundary.outside])
        return bool(self.shell and _TEMPORARY_PATH.match(path)) and not is_ours

    async def _read_temporary(self, name: str, bound: BoundCall, ctx: Context) -> object:
        """Commands have a /tmp of their own. It is read as a workspace is, so no link leads out of it."""
        path = bound.arguments["path"]
        found = self.shell.temporary_path(ctx.session, path) if self.shell else None
        if found is None or self.readable_path(path):
            return await bound.run(ctx)
        folder, inner = found
        reader = type(self)(folder, write=(), tools=[name])
        return await reader._tool(name).bind({**bound.arguments, "path": inner}).run(ctx)

    async def _write_unless_hook(self, name: str, bound: BoundCall, ctx: Context) -> object:
        await self._refuse_hooks(name, bound.arguments)
        return await bound.run(ctx)

    async def _refuse_hooks(self, name: str, arguments: dict[str, Any]) -> None:
        """Git's settings say where its hooks are. They are read here, since `bind` must not depend on them."""
        if self._is_for_coding and (top := find_worktree_root(self.root)):
            folders, files = await run_in_thread(lambda: configured_paths(self.root, top, find_git_dir(top)))
            guarded = [fold_path(real_path(path)) for path in (*folders, *files)]
            for path in self._touches(name, arguments)[1]:
                if is_within(fold_path(real_path(self.root / path)), guarded):
                    raise ToolError(f"Cannot change {path}: only a person may change git's hooks and settings.")

    def _touches(self, name: str, arguments: dict[str, Any]) -> tuple[str, list[str]]:
        """Both ends of a link count, since a rule may name either."""
        given = [arguments.get("path", ".")]
        if name == "apply_patch":
            given = [path for path, _ in patch_paths(patches.parse_patch(arguments["patch"]))]
        elif name in ("glob", "grep"):
            pattern = arguments.get("glob" if name == "grep" else "pattern", "")
            with contextlib.suppress(ToolError):  # Then the search fails, and reads nothing.
                given = self._search.names(given[0], pattern) or given
        root = os.path.join(self.root, "")  # noqa: PTH118 (Path takes much longer, and a search has many files)
        ends = (end(os.path.join(root, path)) for path in given for end in (os.path.realpath, os.path.normpath))  # noqa: PTH118
        tops = (root, *(os.path.join(folder, "") for folder in self._boundary.outside))  # noqa: PTH118
        reached = (end for end in ends if f"{end}{os.sep}".startswith(tops))
        names = (end[len(root) :] if f"{end}{os.sep}".startswith(root) else end for end in reached)
        return self.root.as_posix(), list(dict.fromkeys(name.replace(os.sep, "/") for name in names))

    def _check_paths(self, name: str, arguments: dict[str, Any]) -> None:
        if name == "apply_patch":
            for path, access in patch_paths(patches.parse_patch(arguments["patch"])):
                self._boundary.resolve(path, access)
        elif name in ("glob", "grep"):
            self._boundary.search_roots(arguments.get("path", "."))
        else:
            self._boundary.resolve(arguments["path"], FILE_TOOLS[name])
