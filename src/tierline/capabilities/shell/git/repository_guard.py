"""Lets a command write a repository's own files, less those that make git start a program outside the sandbox.

What a mount can cover is read-only while the command runs. The rest is noted before it, and put right after it.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tierline.capabilities.shell.git.command_lines import HARMLESS_SETTING
from tierline.capabilities.shell.git.settings_copy import INCLUDE_SETTING
from tierline.capabilities.shell.path_guard import ShellPathGuard, active_hooks, blocked_name
from tierline.foundation.system.git import file_settings, find_common_dir, repository_settings, run_git
from tierline.foundation.system.paths import is_within, real_path

MAX_GIT_FILE = 1_000_000  # Bytes of a file of settings, or of a rebase's list of steps.

_HOOK_NAMES = (
    *("pre-commit", "prepare-commit-msg", "commit-msg", "post-commit", "pre-merge-commit", "post-merge", "pre-push"),
    *("pre-rebase", "post-rewrite", "post-checkout", "post-index-change", "reference-transaction", "pre-auto-gc"),
    *("applypatch-msg", "pre-applypatch", "post-applypatch"),
)
_ADDRESS_SETTING = re.compile(r".+\.(url|pushurl|remote|pushremote|pushdefault)")
_REMOTE_ADDRESS = re.compile(r"(https?|ssh|git)://[^-].*|\w[\w.@-]*:(?!:|//).*")
_STRATEGIES = rb"(ort|recursive|resolve|octopus|ours|subtree)\s*$"
# In the files of a rebase or a cherry-pick that is under way, the lines that name a program.
_PROGRAM_LINES = {
    "rebase-merge/git-rebase-todo": re.compile(rb"\s*(exec|x)\s"),
    "sequencer/todo": re.compile(rb"\s*(exec|x)\s"),
    "rebase-merge/strategy": re.compile(rb"(?!" + _STRATEGIES + rb")"),
    "rebase-apply/strategy": re.compile(rb"(?!" + _STRATEGIES + rb")"),
    "sequencer/opts": re.compile(rb"(?i).*strategy\s*=(?!\s*" + _STRATEGIES + rb")"),
}
BULK_FOLDERS = frozenset(("objects", "refs", "logs", "hooks", "lfs", "rr-cache"))  # No repository lies in these.


def configured_paths(root: Path, top: Path, git_dir: Path) -> tuple[list[Path], list[Path]]:
    """A working tree's folders of hooks, and the other files that git takes programs from. They may lie anywhere."""
    folders = [find_common_dir(git_dir) / "hooks"]
    files = []
    for origin, name, value in repository_settings(root, git_dir):
        if name == "core.hookspath" and value:
            folders.append(top / os.path.expanduser(value))
        elif INCLUDE_SETTING.fullmatch(name) and value:
            files.append(origin.parent / os.path.expanduser(value))
    for folder in folders:
        with suppress(OSError):
            files += [hook for hook in folder.iterdir() if hook.is_symlink()]
    # If the hooks lie at the top of the workspace, the rest of it must stay writable.
    wide = [folder for folder in folders if root.is_relative_to(real_path(folder))]
    # Husky's hooks, in .husky/_, only start the files of their names in the folder above.
    delegated = [folder.parent for folder in folders if folder.name == "_"]
    files += [folder / name for folder in (*wide, *delegated) for name in _HOOK_NAMES]
    return [folder for folder in folders if folder not in wide], files


class GitDirGuard:
    """One repository's folder, with those of its submodules and worktrees, as it stands just before a command."""

    def __init__(self, root: Path, folder: Path, writable: Sequence[Path], *, writes_config: bool) -> None:
        self._root = root
        self._folder = folder
        self._writable = writable
        self.git_dirs, self._links = _find_git_dirs(folder)
        self._heads = {git_dir: _read(git_dir / "HEAD") for git_dir in self.git_dirs}
        self._configs = {git_dir: _read(git_dir / "config") for git_dir in self.git_dirs}
        self._steps = {git_dir / name: _read(git_dir / name) for git_dir in self.git_dirs for name in _PROGRAM_LINES}
        self.hook_folders = [git_dir / "hooks" for git_dir in self.git_dirs if not _is_worktree(git_dir)]
        self.read_only = [*self.hook_folders, *self._links]
        for git_dir in self.git_dirs:
            self.read_only += [git_dir / "commondir", git_dir / "config.worktree"]
            if _is_worktree(git_dir):
                # A worktree that the command cannot see looks deleted, and git would prune it.
                is_in_reach = is_within(root, [_worktree_top(git_dir)]) or is_within(_worktree_top(git_dir), writable)
                self.read_only.append(git_dir / "gitdir" if is_in_reach else git_dir)
            elif not writes_config or (git_dir / "config").is_symlink():
                self.read_only.append(git_dir / "config")

    def restore(self, guard: ShellPathGuard) -> Iterator[str]:
        """Yields what to tell the model and the user."""
        git_dirs, links = _find_git_dirs(self._folder)
        yield from (guard.set_aside(link) for link in links if link not in self._links)
        for git_dir in dict.fromkeys([*self.git_dirs, *git_dirs]):
            if real_path(git_dir) != git_dir or not git_dir.is_dir():
                continue
            try:
                if git_dir in self.git_dirs:
                    yield from self._restore_layout(git_dir, guard)
                else:
                    yield from self._check_new(git_dir, guard)
                yield self._restore_config(git_dir)
                yield from self._remove_program_lines(git_dir, guard)
            except OSError as error:
                yield f"{self._name(git_dir)} could not be checked after a command ({error.strerror}). Check it."

    def _restore_layout(self, git_dir: Path, guard: ShellPathGuard) -> Iterator[str]:
        """Git passes over a broken repository, and would take the settings of one that a command made beside it."""
        is_head = re.compile(rb"ref: refs/|[0-9a-f]{40}").match
        if not is_head(self._heads[git_dir]):
            return
        if not is_head(_read(git_dir / "HEAD")) and not _is_link_to_branch(git_dir / "HEAD"):
            yield guard.set_aside(git_dir / "HEAD")
            (git_dir / "HEAD").write_bytes(self._heads[git_dir])
        for folder in () if _is_worktree(git_dir) else (git_dir / "objects", git_dir / "refs"):
            if not (folder.is_dir() and os.access(folder, os.X_OK)):
                yield guard.set_aside(folder)
                folder.mkdir()

    def _check_new(self, git_dir: Path, guard: ShellPathGuard) -> Iterator[str]:
        planted = [*active_hooks(git_dir / "hooks"), git_dir / "config.worktree"]
        if not (_is_worktree(git_dir) and _read(git_dir / "commondir").strip() == b"../.."):
            planted.append(git_dir / "commondir")
        elif not (top := _worktree_top(git_dir)).exists():
            yield (
                f"The worktree {top} was made in the sandbox alone, and is gone. Make it again with --force, "
                "and with its folder in access."
            )
        yield from map(guard.set_aside, planted)

    def _restore_config(self, git_dir: Path) -> str:
        config = git_dir / "config"
        before = self._configs.get(git_dir, b"")
        is_plain = _is_small_file(config)
        if config in self._links or not os.path.lexists(config) or (is_plain and _read(config) == before):
            return ""
        after = file_settings(self._root, config) if is_plain else None
        draft = blocked_name(git_dir / "config.checked")
        draft.write_bytes(before)
        old = file_settings(self._root, draft) or []
        changed = _changed_settings(old, old if after is None else after)
        refused = [name for name, values in changed.items() if not self._is_harmless(git_dir, name, values)]
        if after is not None and not refused:
            draft.unlink()
            return ""
        for name in changed.keys() - refused:
            run_git(self._root, "config", "--file", str(draft), "--unset-all", name)
            for value in changed[name]:
                run_git(self._root, "config", "--file", str(draft), "--add", "--", name, value)
        aside = config.rename(blocked_name(config))
        draft.rename(config)
        return (
            f"Only a person may change {', '.join(refused) or 'that':.200} in {self._name(config)}. That happened "
            f"while a command ran, so it was put back. The changed file is kept as {aside.name}."
        )

    def _is_harmless(self, git_dir: Path, name: str, values: list[str]) -> bool:
        if name == "core.worktree":  # A new submodule has it.
            tops = [real_path(git_dir / value) for value in values]
            return git_dir not in self.git_dirs and all(is_within(top, self._writable) for top in tops)
        if _ADDRESS_SETTING.fullmatch(name) and not all(map(self._is_harmless_address, values)):
            return False
        return bool(HARMLESS_SETTING.fullmatch(name))

    def _is_harmless_address(self, address: str) -> bool:
        """A push to a repository on this machine runs that one's hooks, so it must be none that a command can write."""
        if address == "." or _REMOTE_ADDRESS.fullmatch(address) or re.fullmatch(r"\w[\w-]*", address):
            return True
        path = address.removeprefix("file://")
        return ":" not in path and not is_within(real_path(self._root / path), [*self._writable, self._folder])

    def _remove_program_lines(self, git_dir: Path, guard: ShellPathGuard) -> Iterator[str]:
        for name, pattern in _PROGRAM_LINES.items():
            file = git_dir / name
            if not os.path.lexists(file):
                continue
            if real_path(file) != file or not _is_small_file(file):
                yield guard.set_aside(file)
                continue
            known = set(self._steps.get(file, b"").split(b"\n"))
            lines = _read(file).split(b"\n")
            kept = [line for line in lines if line in known or not line or not pattern.match(line)]
            if kept != lines:
                file.unlink()
                file.write_bytes(b"\n".join(kept))
                yield f"A command left lines in {self._name(file)} that would start a program, so they were removed."

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self._root)


def _find_git_dirs(folder: Path) -> tuple[list[Path], list[Path]]:
    """A repository's folder and those within it, and the links among them that could stand for more."""
    git_dirs = []
    links = []
    pending = [folder]
    while pending:
        current = pending.pop()
        try:
            if not os.access(current, os.R_OK | os.W_OK | os.X_OK):  # Or a command could close it to this check.
                current.chmod(current.stat().st_mode | 0o700)
            children = list(current.iterdir())
        except OSError:
            continue
        names = {child.name for child in children if child.name == "hooks" or not child.is_dir()}
        if current == folder or not names.isdisjoint(("HEAD", "config", "commondir", "config.worktree", "hooks")):
            git_dirs.append(current)
            links += [child for child in children if child.name == "config" and child.is_symlink()]
            children = [child for child in children if child.name not in BULK_FOLDERS]
        if current == folder:
            children = [child for child in children if child.name in ("modules", "worktrees")]
        links += [child for child in children if child.is_symlink()]
        pending += [child for child in children if child.is_dir() and not child.is_symlink()]
    return git_dirs, list(dict.fromkeys(links))


def _changed_settings(before: list[tuple[str, str]], after: list[tuple[str, str]]) -> dict[str, list[str]]:
    """The values that each now has."""
    old: dict[str, list[str]] = {name: [] for name, _ in (*before, *after)}
    new: dict[str, list[str]] = {name: [] for name in old}
    for values, settings in ((old, before), (new, after)):
        for name, value in settings:
            values[name].append(value)
    return {name: values for name, values in new.items() if values != old[name]}


def _is_worktree(git_dir: Path) -> bool:
    return find_common_dir(git_dir) != git_dir


def _worktree_top(git_dir: Path) -> Path:
    named = os.fsdecode(_read(git_dir / "gitdir")).strip().replace("\0", "")
    return real_path(git_dir / named).parent


def _is_link_to_branch(head: Path) -> bool:
    return head.is_symlink() and str(head.readlink()).startswith("refs/")


def _is_small_file(path: Path) -> bool:
    with suppress(OSError):
        return not path.is_symlink() and path.is_file() and path.stat().st_size <= MAX_GIT_FILE
    return False


def _read(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes() if _is_small_file(path) else b""
    return b""
