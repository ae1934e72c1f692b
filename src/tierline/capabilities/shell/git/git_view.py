"""Arranges what git finds in one command's sandbox, so that the guards do not mislead it."""

import glob
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tierline.capabilities.shell.command_confinement import CommandConfinement
from tierline.capabilities.shell.git import command_lines
from tierline.capabilities.shell.git.checkout_check import write_checkout_check
from tierline.capabilities.shell.git.hidden_files import HiddenGitFiles, exclude_lines
from tierline.capabilities.shell.git.settings_copy import CommitSettingsCopy, copy_public_settings
from tierline.capabilities.shell.granted_folders import is_wide
from tierline.capabilities.shell.path_guard import ShellPathGuard
from tierline.foundation.system.git import find_common_dir, format_settings
from tierline.foundation.system.git_index import GitIndex
from tierline.foundation.system.paths import is_within

_IDENTITY_VARIABLE = re.compile(r"GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)|EMAIL")


class SandboxGitView:
    def __init__(self, root: Path, *, for_coding: bool) -> None:
        self._root = root
        self._for_coding = for_coding
        self._told: set[Path] = set()

    def arrange(
        self,
        confined: CommandConfinement,
        command: str,
        indexes: Sequence[GitIndex],
        guard: ShellPathGuard,
        scratch: Path,
        *,
        has_git_access: bool,
    ) -> None:
        """Adds to `confined`. The files for that go into `scratch`, until the command has ended."""
        hidden = [path for path, access in guard.access.items() if access == "none" and path != self._root]
        folder = Path(tempfile.mkdtemp(dir=scratch))
        confined.afterwards.append(partial(shutil.rmtree, folder, ignore_errors=True))
        makes_repository = not indexes and command_lines.makes_repository(command)
        if has_git_access:
            _add_checkout_check(confined, indexes, folder / "bin")
        if has_git_access or (self._for_coding and makes_repository):
            self._add_commit_settings(confined, hidden, folder / "settings")
        elif self._for_coding:
            _add_lfs_storage(confined, indexes, folder / "lfs")
        if makes_repository:
            self._exclude_in_new_repository(confined, hidden, folder)
        substitutes: dict[Path, Path] = {}
        for index in indexes:
            own = Path(tempfile.mkdtemp(dir=folder))
            if self._for_coding and (config := find_common_dir(index.git_dir) / "config") in hidden:
                substitutes[config] = copy_public_settings(self._root, config, own / "config")
            if guard.is_writable(index.git_dir):
                substitutes |= self._for_writing(confined, command, index, hidden, own)
            elif guard.access[self._root] != "none":
                substitutes |= HiddenGitFiles(index, hidden).marked_copy(own / "index", scratch)
        for path in substitutes:
            confined.rules.setdefault(path, "read")
        confined.options = replace(confined.options, substitutes=substitutes)

    def _for_writing(
        self, confined: CommandConfinement, command: str, index: GitIndex, hidden: list[Path], folder: Path
    ) -> dict[Path, Path]:
        """The substitutes that keep git from recording a hidden file."""
        files = HiddenGitFiles(index, hidden)
        untracked = files.untracked()
        addable = hidden if command_lines.adds_ignored_files(command) else {*files.tracked, *untracked} & {*hidden}
        (folder / "unreadable").touch(mode=0)
        substitutes = {path: folder / "unreadable" for path in addable if path.is_file() and ".git" not in path.parts}
        substitutes |= files.excluding_copy(folder / "exclude", untracked)
        if sys.platform == "linux":  # Elsewhere, no file can be shown in place of another.
            confined.afterwards.append(files.release)
            stand_ins = files.stand_ins(folder / "tree")
            substitutes |= stand_ins | files.attributes_copy(folder / "attributes", stand_ins)
        left_out = {*untracked, *files.tracked}.difference(files.unchanged())
        confined.afterwards.append(partial(self._tell_left_out, left_out, command))
        return substitutes

    def _tell_left_out(self, paths: set[Path], command: str) -> Iterator[str]:
        """Once, and again whenever a command names one."""
        words = {os.path.normpath(word.strip("'\";")) for word in command.split()}
        news = {path for path in paths if path not in self._told or os.path.relpath(path, self._root) in words}
        self._told |= paths
        if names := sorted(os.path.relpath(path, self._root) for path in news):
            yield (
                f"Git in the sandbox leaves out the changes to these hidden files: {', '.join(names):.300}. "
                'To commit those takes "all" in access.'
            )

    def _exclude_in_new_repository(self, confined: CommandConfinement, hidden: list[Path], folder: Path) -> None:
        if not (inside := [path for path in hidden if self._root in path.parents]):
            return
        template = folder / "template"
        (template / "info").mkdir(parents=True)
        (template / "hooks").mkdir()
        comment = b"# These were hidden from the sandbox in which this repository was made.\n"
        (template / "info/exclude").write_bytes(comment + exclude_lines(self._root, inside))
        confined.rules[template] = "read"
        confined.variables["GIT_TEMPLATE_DIR"] = str(template)
        if self._for_coding:
            confined.afterwards.append(lambda: ["The new repository's info/exclude lists the hidden files."])

    def _add_commit_settings(self, confined: CommandConfinement, hidden: list[Path], folder: Path) -> None:
        """They are copied for each command, and read-only, so that an earlier one cannot have changed them."""
        settings = CommitSettingsCopy(self._root, folder)
        confined.rules[folder] = "read"
        confined.options = replace(confined.options, git_config=settings.file)
        for path in settings.named_paths:
            if os.path.lexists(path) and not (is_wide(path) or is_within(path, [self._root, *hidden])):
                confined.rules.setdefault(path, "read")
        confined.variables |= {name: os.environ[name] for name in filter(_IDENTITY_VARIABLE.fullmatch, os.environ)}
        confined.variables["GIT_EDITOR"] = "true"  # It takes the message that git proposes, as after a conflict.


def _add_checkout_check(confined: CommandConfinement, indexes: Sequence[GitIndex], folder: Path) -> None:
    if write_checkout_check(folder, [index.top for index in indexes], confined.rules):
        confined.rules[folder] = "read"
        confined.variables["PATH"] = os.pathsep.join([str(folder), *os.get_exec_path()])


def _add_lfs_storage(confined: CommandConfinement, indexes: Sequence[GitIndex], folder: Path) -> None:
    """To compare a file, Git LFS stores it, so that even `git status` would fail in a read-only repository."""
    if not (git_dirs := [index.git_dir for index in indexes if (find_common_dir(index.git_dir) / "lfs").is_dir()]):
        return
    folder.mkdir()
    (folder / "config").write_bytes(format_settings([("lfs.storage", str(folder))]))
    confined.rules[folder] = "write"
    confined.variables["GIT_CONFIG_COUNT"] = str(len(git_dirs))
    for number, git_dir in enumerate(git_dirs):
        confined.variables[f"GIT_CONFIG_KEY_{number}"] = f"includeIf.gitdir:{glob.escape(str(git_dir))}.path"
        confined.variables[f"GIT_CONFIG_VALUE_{number}"] = str(folder / "config")
