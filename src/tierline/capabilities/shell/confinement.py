"""Works out the sandbox of one command from the workspace's rules and the access that the command was given."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from tierline.capabilities.shell import git_commands
from tierline.capabilities.shell.git_guard import BULK_FOLDERS, GitDirGuard, configured_paths
from tierline.capabilities.shell.granted_folders import check_folder, is_wide, private_paths
from tierline.capabilities.shell.hidden_files import HiddenGitFiles, exclude_lines
from tierline.capabilities.shell.path_guard import GuardedPaths, ShellPathGuard, executable_git_paths
from tierline.core.errors import ToolError
from tierline.foundation.sandboxes.spec import PathAccess, SandboxOptions
from tierline.foundation.system.git import (
    file_settings,
    find_common_dir,
    find_git_dir,
    find_worktree_root,
    format_settings,
)
from tierline.foundation.system.git_index import GitIndex
from tierline.foundation.system.paths import is_within, real_path
from tierline.governance.policy.read_only_commands import is_read_only_call
from tierline.governance.policy.sandbox_access import SandboxAccess

_IDENTITY_VARIABLE = re.compile(r"GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)|EMAIL")
_PUBLIC_GIT_SETTING = re.compile(r"(core|extensions|user|branch|remote|submodule|commit|tag|pull|push|merge)\..*")
_USER_IN_ADDRESS = re.compile(r"(?<=://)[^/\s]*@")


@dataclass
class CommandConfinement:
    """`restore` must be called once the command has ended."""

    rules: dict[Path, PathAccess]
    options: SandboxOptions
    variables: dict[str, str] = field(default_factory=dict)
    afterwards: list[Callable[[], Iterable[str] | None]] = field(default_factory=list)

    def restore(self) -> str:
        """Returns what to tell the model and the user, if anything."""
        notes: list[str] = []
        for step in self.afterwards:
            try:
                notes += step() or ()
            except OSError as error:
                notes.append(f"What a command changed could not be checked ({error}). Check it.")
        return " ".join(filter(None, notes))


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
        self._users_repositories: set[Path] | None = None  # Those that were there before any command.
        self._told: set[Path] = set()
        self.kept_from_git: set[str] = set()  # The names of the tracked files that it has not let git replace.

    def confine(self, command: str, access: SandboxAccess, scratch: Path, *, background: bool) -> CommandConfinement:
        """Blocks while the workspace is scanned."""
        call = {"command": command, "background": background}
        only_looks = self._for_coding and not access and is_read_only_call(call)
        opened = self._opened_folders(command, access)
        readable = [*self.readable, *opened]
        writable = [] if only_looks else [*self.writable, *opened]
        guarded = self._find_guarded(readable)
        indexes = self._indexes(guarded, readable)
        if self._users_repositories is None:
            self._users_repositories = {index.top for index in indexes}
        if self._for_coding:
            guarded = _with_committed_files_shown(guarded, indexes, writable=access.git)
        writes_config = access.git and not background and git_commands.writes_config(command)
        git_dirs = self._writable_git_dirs(indexes, writable) if access.git else []
        repositories = [GitDirGuard(self._root, each, writable, writes_config=writes_config) for each in git_dirs]
        read_only = [path for path in guarded.read_only if path not in git_dirs]
        read_only += [path for repository in repositories for path in repository.read_only]
        hook_folders = [folder for repository in repositories for folder in repository.hook_folders]
        for index in indexes if self._for_coding and (writable or git_dirs) else ():
            folders, files = configured_paths(self._root, index.top, index.git_dir)
            hook_folders += folders if index.top in self._users_repositories else []
            read_only += [*folders, *files]
        for folder in map(real_path, hook_folders):  # A mount needs something to cover.
            if is_within(folder, git_dirs) or (is_within(folder, writable) and ".git" not in folder.parts):
                with suppress(OSError):
                    folder.mkdir(parents=True, exist_ok=True)
        guarded = replace(guarded, read_only=read_only)
        guard = ShellPathGuard(self._root, [*readable, *git_dirs], [*writable, *git_dirs], guarded)
        for folder in guard.missing:
            folder.mkdir(parents=True, exist_ok=True)

        network = False if only_looks else access.network or None
        outside = tuple(folder for folder in writable if not folder.is_relative_to(self._root))
        confined = CommandConfinement(guard.access, SandboxOptions(network, access.git, outside))
        confined.afterwards += [partial(repository.restore, guard) for repository in repositories]
        confined.afterwards.append(lambda: [guard.restore()])
        if self._for_coding and not only_looks:
            settled = {top for index in indexes for top in index.gitlinks() if os.path.lexists(top / ".git")}
            confined.afterwards.append(partial(self._check_gitlinks, indexes, settled, guard))
        if access.git:
            confined.variables = {name: os.environ[name] for name in filter(_IDENTITY_VARIABLE.fullmatch, os.environ)}
            confined.variables["GIT_EDITOR"] = "true"  # It takes the message that git proposes, as after a conflict.
        try:
            self._hide_from_git(confined, indexes, guard, scratch, command)
        except OSError:
            confined.restore()
            raise
        return confined

    @cached_property
    def _outer_index(self) -> GitIndex | None:
        """Found once, before any command has run, so that none can lead a later one to another repository."""
        top = find_worktree_root(self._root)
        if top is None or (top != self._root and is_wide(top)):
            return None
        git_dir = real_path(find_git_dir(top))
        is_repository = os.path.lexists(git_dir / "HEAD") and os.path.lexists(find_common_dir(git_dir) / "objects")
        return GitIndex(self._root, top, git_dir) if is_repository else None

    def _opened_folders(self, command: str, access: SandboxAccess) -> list[Path]:
        folders = [Path(name) for name in access.folders]
        for folder in folders:
            check_folder(folder)
        if access.git and self._root not in self.readable:
            raise ToolError('Not run: git would show the folders that may not be read here. Ask for "all".')
        outer = self._outer_index
        # From a subfolder, git would change its branch and leave the files above as they were.
        if access.git and outer and self._root in self.writable and git_commands.writes_working_tree(command):
            folders.append(outer.top)
        return [folder for folder in folders if not is_within(folder, self.writable)]

    def _find_guarded(self, readable: list[Path]) -> GuardedPaths:
        outside = [folder for folder in readable if not folder.is_relative_to(self._root)]
        guarded = self._guarded(*filter(os.path.isdir, outside))
        private = [path for path in private_paths() if is_within(path, outside)] if outside else []
        private = [path for path in private if not self._root.is_relative_to(path) and path not in outside]
        hidden = [*guarded.hidden, *filter(os.path.lexists, private)]
        if (outer := self._outer_index) and outer.top != self._root:  # The sandbox shows the files above, less these.
            hidden += [real_path(path) for path in outer.top.glob(".env*") if path.is_file()]
        return replace(guarded, hidden=hidden, read_only=[*guarded.read_only, *private])

    def _indexes(self, guarded: GuardedPaths, readable: list[Path]) -> list[GitIndex]:
        """Of each working tree in reach. A .git file counts only if it leads into one of their repositories."""
        tops = {self._root, *(path.parent for path in guarded.read_only if path.name == ".git")}
        found = [GitIndex(self._root, top, find_git_dir(top)) for top in sorted(tops) if is_within(top, readable)]
        found = [index for index in found if real_path(index.git_dir) == index.git_dir and index.git_dir.is_dir()]
        outer = [self._outer_index] if self._outer_index else []
        known = [find_common_dir(index.git_dir) for index in outer]
        known += [index.git_dir for index in found if index.git_dir == index.top / ".git"]
        return list(dict.fromkeys([*outer, *(index for index in found if is_within(index.git_dir, known))]))

    def _writable_git_dirs(self, indexes: list[GitIndex], writable: list[Path]) -> list[Path]:
        own = (
            index for index in indexes if index == self._outer_index or is_within(index.top, [self._root, *writable])
        )
        folders = {find_common_dir(index.git_dir) for index in own}
        return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))

    def _check_gitlinks(self, indexes: list[GitIndex], settled: set[Path], guard: ShellPathGuard) -> Iterator[str]:
        """`git status` also runs in each submodule, with that one's settings."""
        git_dirs = [find_common_dir(index.git_dir) for index in indexes]
        pending = [top for index in indexes for top in index.gitlinks() if top not in settled]
        for top in pending:  # It grows with the submodules of each.
            git = top / ".git"
            if real_path(top) != top or not os.path.lexists(git) or top in (self._users_repositories or ()):
                continue
            if git.is_dir() and not git.is_symlink():
                yield from map(guard.set_aside, executable_git_paths(git))
            elif git.is_symlink() or not _is_checked_git_dir(find_git_dir(top), git_dirs):
                yield guard.set_aside(git)
                continue
            pending += [each for each in GitIndex(self._root, top, find_git_dir(top)).gitlinks() if each not in pending]

    def _hide_from_git(
        self,
        confined: CommandConfinement,
        indexes: list[GitIndex],
        guard: ShellPathGuard,
        scratch: Path,
        command: str,
    ) -> None:
        hidden = [path for path, access in guard.access.items() if access == "none" and path != self._root]
        read_only = [path for path, access in guard.access.items() if access == "read" and path not in self.readable]
        folder = Path(tempfile.mkdtemp(dir=scratch))
        confined.afterwards.append(partial(shutil.rmtree, folder, ignore_errors=True))
        (folder / "unreadable").touch(mode=0)
        substitutes: dict[Path, Path] = {}
        if not indexes and git_commands.makes_repository(command):
            self._exclude_in_new_repository(confined, [path for path in hidden if self._root in path.parents], folder)
        for number, index in enumerate(indexes):
            files = HiddenGitFiles(index, hidden)
            if self._for_coding and (config := find_common_dir(index.git_dir) / "config") in hidden:
                substitutes[config] = self._public_config(config, folder / f"config{number}")
            if not guard.is_writable(index.git_dir):
                if self._root in self.readable:
                    substitutes |= files.marked_copy(folder / f"index{number}")
                continue
            untracked = files.untracked()
            substitutes |= files.excluding_copy(folder / f"exclude{number}", untracked)
            forces = git_commands.adds_ignored_files(command)
            unreadable = {*files.tracked, *untracked, *(path for path in hidden if forces and ".git" not in path.parts)}
            substitutes |= {path: folder / "unreadable" for path in hidden if path in unreadable and path.is_file()}
            confined.afterwards.append(files.unmark)
            self.kept_from_git.update(files.mark(read_only))
            left_out = {*untracked, *files.tracked}.difference(files.unchanged())
            confined.afterwards.append(partial(self._tell_left_out, left_out))
        for path in substitutes:
            confined.rules.setdefault(path, "read")
        confined.options = replace(confined.options, substitutes=substitutes)

    def _exclude_in_new_repository(self, confined: CommandConfinement, hidden: list[Path], folder: Path) -> None:
        if not hidden:
            return
        template = folder / "template"
        (template / "info").mkdir(parents=True)
        (template / "hooks").mkdir()
        comment = b"# These were hidden from the sandbox in which this repository was made.\n"
        (template / "info/exclude").write_bytes(comment + exclude_lines(self._root, hidden))
        confined.rules[template] = "read"
        confined.variables["GIT_TEMPLATE_DIR"] = str(template)
        if self._for_coding:
            confined.afterwards.append(lambda: ["The new repository's info/exclude lists the hidden files."])

    def _public_config(self, config: Path, copy: Path) -> Path:
        """A repository's settings without the token for which they are hidden."""
        settings = file_settings(self._root, config) or []
        public = [(name, _USER_IN_ADDRESS.sub("", value)) for name, value in settings if "@" not in name]
        is_public = _PUBLIC_GIT_SETTING.fullmatch
        has_secret = re.compile(r"(?i)token|pass|header|command|[?&]").search
        copy.write_bytes(format_settings([each for each in public if is_public(each[0]) and not has_secret(str(each))]))
        return copy

    def _tell_left_out(self, paths: set[Path]) -> Iterator[str]:
        if names := sorted(os.path.relpath(path, self._root) for path in paths - self._told):
            self._told |= paths
            yield f"Git in the sandbox leaves out the changes to these hidden files: {', '.join(names):.300}."


def _with_committed_files_shown(guarded: GuardedPaths, indexes: list[GitIndex], *, writable: bool) -> GuardedPaths:
    """A file that only looks like a secret is none if git has it as it is. Git alone may change it."""
    shown = {path for index in indexes for path in HiddenGitFiles(index, guarded.presumed_secrets).unchanged()}
    hidden = [path for path in guarded.hidden if path not in shown]
    return replace(guarded, hidden=hidden, read_only=[*guarded.read_only, *(() if writable else shown)])


def _is_checked_git_dir(git_dir: Path, repositories: list[Path]) -> bool:
    parts = [git_dir.relative_to(folder).parts for folder in repositories if folder in git_dir.parents]
    return any(each[0] in ("modules", "worktrees") and BULK_FOLDERS.isdisjoint(each) for each in parts)
