"""Protects from sandboxed commands the same paths that the workspace protects from the file tools.

A mount needs an existing path, so it can protect neither a name that is still free nor a link. Those are noted
before a command, and restored after it. The user may have made the change, so nothing is deleted, no history is
moved, and all that is done is reported.
"""

import itertools
import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tierline.core.errors import ToolError
from tierline.foundation.sandboxes.spec import PathAccess
from tierline.foundation.system.paths import overlapping_folders, real_path

MAX_GUARDED = 1000  # Paths that exist. Each is a mount, and bubblewrap slows with the square of their number.
# A line of git's settings that starts no program, as init, clone and remote write them.
_HARMLESS_GIT_SETTING = re.compile(
    r'\[(core|user|init|extensions|pull|push|lfs|(remote|branch) "[^"\\]*")\]|(repositoryformatversion|filemode|bare'
    r"|logallrefupdates|ignorecase|precomposeunicode|symlinks|autocrlf|objectformat|refstorage|name|email|url|fetch"
    r"|remote|merge|rebase|vscode-merge-base) = .*|",
    re.IGNORECASE,
)
_INACTIVE_HOOK_SUFFIXES = (".sample", ".blocked")
_restore_lock = threading.Lock()


@dataclass(frozen=True)
class GuardedPaths:
    hidden: Sequence[Path] = ()
    read_only: Sequence[Path] = ()
    presumed_secrets: Sequence[Path] = ()  # Those of `hidden` that nobody has named, and that only look like secrets.


class ShellPathGuard:
    """The workspace's rules as they stand just before one command."""

    def __init__(self, root: Path, readable: Sequence[Path], writable: Sequence[Path], guarded: GuardedPaths) -> None:
        self._root = root
        # A folder that has become a link since it was allowed would carry its access elsewhere.
        readable = [path for path in readable if real_path(path) == path]
        writable = [path for path in writable if real_path(path) == path]
        # No mount can be written and not read, so a command gets neither.
        self._writable = overlapping_folders(writable, readable)
        self.access: dict[Path, PathAccess] = {root: "none", **dict.fromkeys(readable, "read")}
        self.access |= dict.fromkeys(self._writable, "write")
        read_only = [*guarded.read_only, *([] if root / ".git" in writable else [root / ".git"])]
        self._restrict({real_path(path) for path in read_only}, {real_path(path) for path in guarded.hidden})
        self.missing = [f for f in self._writable if self.access[f] == "write" and not os.path.lexists(f)]
        places = {place for path in read_only for place in self._unmountable(path)}
        self._links = {place: _link_target(place) for place in places}

    def restore(self) -> str:
        """Undo what appeared under a guarded name. Returns what to tell the model and the user, if anything."""
        with _restore_lock:
            places = dict(self._links)
            git = self._root / ".git"
            if git in places and not places[git] and not _link_target(git) and os.path.isdir(git):  # noqa: PTH112
                del places[git]  # A new repository stays, less whatever would make git start a program.
                places |= dict.fromkeys(executable_git_paths(git))
            return " ".join(filter(None, (self._restore_path(*place) for place in sorted(places.items()))))

    def set_aside(self, path: Path) -> str:
        """Rename what a command may not leave behind, and say so."""
        return self._restore_path(path, None)

    def _restrict(self, read_only: set[Path], hidden: set[Path]) -> None:
        read_only = {path for path in read_only if hidden.isdisjoint((path, *path.parents))}
        restrictions: dict[PathAccess, set[Path]] = {"read": read_only, "none": hidden}
        for access, paths in restrictions.items():
            for folder in self.access:
                if not paths.isdisjoint((folder, *folder.parents)) and self.access[folder] != "none":
                    self.access[folder] = access
            outermost = (path for path in paths if paths.isdisjoint(path.parents))
            self.access |= {path: access for path in outermost if access == "none" or self.is_writable(path)}
        if sum(map(os.path.lexists, self.access)) > MAX_GUARDED:
            raise ToolError(
                f"Not run: the workspace has more than {MAX_GUARDED:,} secret or protected files, which is more than "
                "the sandbox can cover. Tell the user, who can protect their folder as a whole."
            )

    def is_writable(self, path: Path) -> bool:
        return next((self.access[each] for each in (path, *path.parents) if each in self.access), "read") == "write"

    def _unmountable(self, path: Path) -> list[Path]:
        """The links on the way to it, and where it would be if it is missing."""
        places = [real_path(each.parent) / each.name for each in (path, *path.parents) if _link_target(each)]
        if not os.path.lexists(real_path(path)):
            places.append(real_path(path))
        return [place for place in places if self.is_writable(place.parent)]

    def _restore_path(self, place: Path, link: str | None) -> str:
        if _link_target(place) == link and (link or not os.path.lexists(place)):
            return ""
        # Moving it through a new link would move a file somewhere else, so it is the link that goes.
        changed = next((folder for folder in reversed(place.parents) if _link_target(folder)), place)
        name = os.path.relpath(changed, self._root)
        aside = blocked_name(changed)
        try:
            moved = os.path.lexists(changed) and changed.rename(aside)
            if link:
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(link)
        except OSError as error:
            return f"{name} changed while a command ran, and could not be put back ({error.strerror}). Check it."
        done = f"it is now named {aside.name}. A person who made it can rename it back" if moved else "it was put back"
        return f"Only a person may change {name}. That happened while a command ran, so {done}."


def active_hooks(hooks: Path) -> list[Path]:
    try:
        if not _link_target(hooks):
            return [hook for hook in hooks.iterdir() if not hook.suffix.startswith(_INACTIVE_HOOK_SUFFIXES)]
    except OSError:
        pass
    return [hooks]


def blocked_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.blocked{number or ''}") for number in itertools.count())
    return next(name for name in names if not os.path.lexists(name))


def executable_git_paths(git: Path) -> list[Path]:
    """The parts of a repository that can name a program."""
    found = [git / "commondir", git / "config.worktree", *active_hooks(git / "hooks")]
    return found if _is_harmless_config(git / "config") else [*found, git / "config"]


def _is_harmless_config(config: Path) -> bool:
    with suppress(OSError, ValueError):
        if not _link_target(config) and config.is_file() and config.stat().st_size < 100_000:
            return all(_HARMLESS_GIT_SETTING.fullmatch(line.strip()) for line in config.read_text("utf-8").split("\n"))
    return False


def _link_target(path: Path) -> str | None:
    try:
        return str(path.readlink())
    except OSError:
        return None
