"""Works out the sandbox of one command from the workspace's rules and the access that the command was given."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from tierline.capabilities.shell.command_confinement import CommandConfinement
from tierline.capabilities.shell.git import command_lines
from tierline.capabilities.shell.git.git_view import SandboxGitView
from tierline.capabilities.shell.git.hidden_files import HiddenGitFiles
from tierline.capabilities.shell.git.repository_guard import GitDirGuard, configured_paths
from tierline.capabilities.shell.git.working_trees import WorkingTreeFinder, checked_out_submodules
from tierline.capabilities.shell.granted_folders import check_folder, private_paths
from tierline.capabilities.shell.path_guard import GuardedPaths, ShellPathGuard
from tierline.core.errors import ToolError
from tierline.foundation.sandboxes.spec import SandboxOptions
from tierline.foundation.system.git_index import GitIndex
from tierline.foundation.system.paths import is_within, real_path
from tierline.governance.policy.read_only_commands import is_read_only_call
from tierline.governance.policy.sandbox_access import SandboxAccess


class CommandConfiner:
    def __init__(
        self,
        root: Path,
        readable: Sequence[Path],
        writable: Sequence[Path],
        guarded: Callable[..., GuardedPaths],
        *,
        for_coding: bool,
    ) -> None:
        self.readable = list(readable)
        self.writable = list(writable)
        self._root = root
        self._guarded = guarded
        self._for_coding = for_coding
        self._trees = WorkingTreeFinder(root)
        self._git_view = SandboxGitView(root, for_coding=for_coding)

    def confine(self, command: str, access: SandboxAccess, scratch: Path, *, background: bool) -> CommandConfinement:
        """Blocks while the workspace is scanned."""
        call = {"command": command, "background": background}
        only_looks = self._for_coding and not access and is_read_only_call(call)
        opened = self._opened_folders(command, access)
        readable = [*self.readable, *opened]
        writable = [] if only_looks else [*self.writable, *opened]
        guarded = self._find_guarded(readable)
        indexes = self._trees.in_reach(guarded, readable)

        git_dirs = self._trees.writable_git_dirs(indexes, writable) if access.git else []
        writes_config = access.git and not background and command_lines.writes_config(command)
        repositories = [GitDirGuard(self._root, each, writable, writes_config=writes_config) for each in git_dirs]
        shown = _committed_secrets(guarded, indexes) if self._for_coding else frozenset()
        hidden = [path for path in guarded.hidden if path not in shown]
        read_only = [*guarded.read_only, *(() if access.git else shown)]  # Git alone may change them.
        if self._for_coding and (writable or git_dirs):
            read_only = [path for path in read_only if path not in git_dirs]
            read_only += self._git_programs(indexes, repositories, git_dirs, writable)
        guard = ShellPathGuard(
            self._root, [*readable, *git_dirs], [*writable, *git_dirs], GuardedPaths(hidden, read_only)
        )
        for folder in guard.missing:
            folder.mkdir(parents=True, exist_ok=True)

        network = False if only_looks else access.network or None
        outside = tuple(folder for folder in writable if not folder.is_relative_to(self._root))
        confined = CommandConfinement(guard.access, SandboxOptions(network, outside, shown))
        confined.afterwards += [partial(repository.restore, guard) for repository in repositories]
        confined.afterwards.append(lambda: [guard.restore()])
        if self._for_coding and not only_looks:
            submodules = checked_out_submodules(indexes)
            confined.afterwards.append(partial(self._trees.check_submodules, indexes, submodules, guard))
        try:
            self._git_view.arrange(confined, command, indexes, guard, scratch, has_git_access=access.git)
        except OSError:
            confined.restore()
            raise
        return confined

    def _opened_folders(self, command: str, access: SandboxAccess) -> list[Path]:
        folders = [Path(name) for name in access.folders]
        for folder in folders:
            check_folder(folder)
        if access.git and self._root not in self.readable:
            raise ToolError('Not run: git would show the folders that may not be read here. Ask for "all".')
        if access.git and real_path(os.path.expanduser("~")).is_relative_to(self._root):
            raise ToolError('Not run: git would take the hidden files of the home for empty ones. Ask for "all".')
        outer = self._trees.outer
        # From a subfolder, git would change its branch and leave the files above as they were.
        if access.git and outer and self._root in self.writable and command_lines.writes_working_tree(command):
            folders.append(outer.top)
        return [folder for folder in folders if not is_within(folder, self.writable)]

    def _find_guarded(self, readable: list[Path]) -> GuardedPaths:
        outside = [folder for folder in readable if not folder.is_relative_to(self._root)]
        guarded = self._guarded(*filter(os.path.isdir, outside))
        private = [path for path in private_paths() if is_within(path, outside)] if outside else []
        private = [path for path in private if not self._root.is_relative_to(path) and path not in outside]
        hidden = [*guarded.hidden, *filter(os.path.lexists, private)]
        presumed = list(guarded.presumed_secrets)
        if (outer := self._trees.outer) and outer.top != self._root:  # The sandbox shows the files above, less these.
            above = [real_path(path) for path in outer.top.glob(".env*") if path.is_file()]
            presumed += [path for path in above if path.parent == outer.top and not is_within(path, hidden)]
            hidden += above
        return GuardedPaths(hidden, [*guarded.read_only, *private], presumed)

    def _git_programs(
        self, indexes: list[GitIndex], repositories: list[GitDirGuard], git_dirs: list[Path], writable: list[Path]
    ) -> list[Path]:
        """The paths that git takes programs from. Missing folders of hooks are made, for a mount to cover."""
        paths = [path for repository in repositories for path in repository.read_only]
        hook_folders = [folder for repository in repositories for folder in repository.hook_folders]
        for index in indexes:
            folders, files = configured_paths(self._root, index.top, index.git_dir)
            hook_folders += folders if self._trees.is_users(index.top) else []
            paths += [*folders, *files]
        for folder in map(real_path, hook_folders):
            if is_within(folder, git_dirs) or (is_within(folder, writable) and ".git" not in folder.parts):
                with suppress(OSError):
                    folder.mkdir(parents=True, exist_ok=True)
        return paths


def _committed_secrets(guarded: GuardedPaths, indexes: list[GitIndex]) -> frozenset[Path]:
    """A file that only looks like a secret is none if git has it as it is."""
    return frozenset(path for index in indexes for path in HiddenGitFiles(index, guarded.presumed_secrets).unchanged())
