"""Decides which paths a tool may touch. A path is judged by where it really leads, and tools use that real path."""

import os
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from tierline.capabilities.workspace.access import sensitive_files
from tierline.core.errors import ToolError, UsageError
from tierline.foundation.system.paths import PathName, is_within, overlapping_folders, real_path

FileAccess = Literal["read", "write", "edit"]

MAX_PATH = 4096  # Characters.
# Control characters, and bytes of a name that are not UTF-8.
_INVALID_PATH_CHARACTERS = re.compile("[\0-\x1f\ud800-\udfff]")


class WorkspaceBoundary:
    def __init__(
        self,
        root: PathName,
        read: Iterable[PathName] | None,
        write: Iterable[PathName] | None,
        protect: Iterable[PathName],
        read_only: Iterable[PathName] = (),
        expose: Iterable[PathName] = (),
        data_dir: Path | None = None,  # Our data, which is protected unless the workspace lies in it.
    ) -> None:
        self.root = real_path(os.path.expanduser(root))
        if not self.root.is_dir():
            raise UsageError(f"The workspace {self.root} is not a folder. Create it, or name another.")
        readable = self._allowed_folders(read, "read")
        writable = self._allowed_folders(write, "write")
        editable = overlapping_folders(readable, writable)
        self.folders: dict[FileAccess, list[Path]] = {"read": readable, "write": writable, "edit": editable}
        self.protected = self._absolute_paths(protect, "protect")
        self.read_only = self._absolute_paths(read_only, "read_only")
        if data_dir and not self.root.is_relative_to(real_path(data_dir)):
            self.protected.append(real_path(data_dir))
        self._folded_protected = list(map(_fold_path, self.protected))
        self._folded_read_only = list(map(_fold_path, self.read_only))
        self._folded_root = _fold_path(self.root)
        # Links are not followed, or one that is named like a fixture would expose whatever it leads to.
        self._exposed = [_fold_path(path) for path in self._absolute_paths(expose, "expose", os.path.normpath)]

    def resolve(self, path: str, access: FileAccess) -> Path:
        """Return the real path that `path` leads to, or refuse it."""
        if not _is_valid_path(path):
            raise ToolError(f"{path!r:.80} is not a path. Use at most {MAX_PATH:,} characters, on one line.")
        if access != "read" and path.endswith(("/", os.sep)):
            raise ToolError(f"{path} names a folder. Add the name of a file; missing folders are made for it.")
        real = real_path(self.root / path)
        if reason := self._why_denied(path, real, access):
            raise ToolError(
                f"Cannot {access} {path}: {reason}. You may {access} other files in {self.describe(access)}, "
                "by paths relative to the workspace."
            )
        return real

    def is_visible(self, path: Path) -> bool:
        """Whether a listing or an error may mention `path`."""
        return not self._why_denied(str(path), real_path(path), "read")

    def search_roots(self, path: str) -> list[Path]:
        """Where a search of `path` begins: there, or in the folders below it that may be read."""
        below = set[Path]()
        if _is_valid_path(path) and not is_within(real := real_path(self.root / path), self.folders["read"]):
            below = {each for each in self.folders["read"] if each.is_relative_to(real) and each.exists()}
            below = {each for each in below if real.is_relative_to(self.root) and not is_within(each, below - {each})}
        roots = sorted(below) or [self.resolve(path, "read")]
        if any(".git" in map(fold_name, start.relative_to(self.root).parts) for start in roots):
            raise ToolError(f"Cannot search {path}: it is inside .git. Use git's own commands.")
        return roots

    def filter_visible(self, names: list[str]) -> list[str]:
        """Those of many names, from the readable folders, that are not guarded. Links are not looked into."""
        kept = []
        is_folder_visible = dict[str, bool]()
        protected = tuple({path.name for path in self._folded_protected})
        for name in names:
            folder, _, basename = name.rpartition("/")
            if folder not in is_folder_visible:
                is_folder_visible[folder] = self._is_plain(folder, protected) or self.is_visible(self.root / folder)
            if not is_folder_visible[folder] or _INVALID_PATH_CHARACTERS.search(name):
                continue
            folded = fold_name(basename)
            special = sensitive_files.may_be_sensitive(folded) or folded.startswith(protected)
            if not special or self.is_visible(self.root / name):
                kept.append(name)
        return kept

    def _is_plain(self, folder: str, protected: tuple[str, ...]) -> bool:
        special = (*protected, *sensitive_files.KEY_FOLDERS, ".git")
        return not any(fold_name(part).startswith(special) for part in folder.split("/"))

    def why_hidden(self, parts: tuple[str, ...], real: Path) -> str | None:
        """`parts` is a folded path from the workspace's folder, and `real` is where it leads."""
        if reason := sensitive_files.why_private(parts, real):
            return reason
        exposed = any(_is_under_pattern(_fold_path(real), pattern) for pattern in self._exposed)
        return None if exposed else sensitive_files.why_secret(parts, real)

    def relative_name(self, real: Path) -> str:
        return real.relative_to(self.root).as_posix()

    def describe(self, access: FileAccess) -> str:
        if self.root in self.folders[access]:
            return "the workspace"
        return ", ".join(sorted({f"{self.relative_name(folder)}/" for folder in self.folders[access]}))

    def _why_denied(self, path: str, real: Path, access: FileAccess) -> str | None:
        # Whoever writes ~/notes means a home folder, and would get a folder named ~.
        if Path(path).parts[:1] == ("~",) or not is_within(real, self.folders[access]):
            return "it is outside the allowed folders"
        # At a loop, realpath gives up and leaves the links after it unresolved.
        if real_path(real) != real:
            return "its links form a loop"
        folded = _fold_path(real)
        if any(is_within(folded, [each]) or _is_store_sidecar(folded, each) for each in self._folded_protected):
            return "it is protected"
        # A link may have the harmless name or the special one, so both ends count.
        for each in dict.fromkeys([folded, _fold_path(Path(os.path.normpath(self.root / path)))]):
            if access != "read" and (reason := sensitive_files.why_read_only(each.parts)):
                return reason
            if access != "read" and any(_is_under_pattern(each, pattern) for pattern in self._folded_read_only):
                return "only a person may change it"
            inside = each.is_relative_to(self._folded_root)
            if reason := self.why_hidden(each.parts[len(self.root.parts) if inside else 1 :], real):
                return reason
        return None

    def _allowed_folders(self, names: Iterable[PathName] | None, option: str) -> list[Path]:
        folders = [self.root] if names is None else self._absolute_paths(names, option)
        for folder in folders:
            if not folder.is_relative_to(self.root):
                raise UsageError(f"{option} names {folder}, which is outside {self.root}. Name a folder inside it.")
            if folder.exists() and not folder.is_dir():
                raise UsageError(f"{option} names {folder}, which is a file. Name a folder.")
        return folders

    def _absolute_paths(
        self, names: Iterable[PathName], option: str, normalize: Callable[[Path], str] = os.path.realpath
    ) -> list[Path]:
        if isinstance(names, str | os.PathLike):
            raise UsageError(f"{option} must be a list. Write {option}=[{os.fspath(names)!r}].")
        try:
            return [Path(normalize(self.root / name)) for name in names]
        except (TypeError, ValueError):
            raise UsageError(f"{option} must be a list of paths, not {names!r}.") from None


def _is_valid_path(path: str) -> bool:
    return len(path) <= MAX_PATH and not _INVALID_PATH_CHARACTERS.search(path)


def _is_under_pattern(path: Path, pattern: Path) -> bool:
    pairs = zip(path.parts, pattern.parts, strict=False)
    return len(path.parts) >= len(pattern.parts) and all(a == b or ("*" in b and fnmatchcase(a, b)) for a, b in pairs)


def _is_store_sidecar(path: Path, store: Path) -> bool:
    """A database keeps part of itself beside its file, as in runs.db-wal."""
    return str(path).startswith(f"{store}-")


def _fold_path(path: Path) -> Path:
    return Path(path.anchor.casefold(), *map(fold_name, path.parts[1:]))


def fold_name(name: str) -> str:
    """One spelling for names that macOS or Windows take for the same: .GIT, `.git.` and .git:stream are all .git."""
    return name.casefold().partition(":")[0].rstrip(". ")
