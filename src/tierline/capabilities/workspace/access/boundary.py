"""Decides which paths a tool may touch. A path is judged by where it really leads, and tools use that real path."""

import glob
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from tierline.capabilities.shell.granted_folders import is_private, is_wide, private_paths
from tierline.capabilities.workspace.access import sensitive_files
from tierline.capabilities.workspace.access.path_patterns import PathPatterns, is_pattern, without_trailing_wildcard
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
        self.added: list[Path] = []  # Beyond the root. They are among `folders`.
        self.shown: list[Path] = []  # Files and folders beyond the root that can only be read.
        self.protected = list(map(without_trailing_wildcard, self._absolute_paths(protect, "protect")))
        self.read_only = list(map(without_trailing_wildcard, self._absolute_paths(read_only, "read_only")))
        if data_dir and not self.root.is_relative_to(real_path(data_dir)):
            self.protected.append(real_path(data_dir))
        self._folded_protected = list(map(fold_path, self.protected))
        self._protected_patterns = PathPatterns(filter(is_pattern, self._folded_protected))
        self._read_only_patterns = PathPatterns(map(fold_path, self.read_only))
        self._folded_root = fold_path(self.root)
        # Links are not followed, or one that is named like a fixture would expose whatever it leads to.
        self._exposed = [fold_path(path) for path in self._absolute_paths(expose, "expose", os.path.normpath)]
        self._exposed_patterns = PathPatterns(())

    def add_folder(self, path: PathName, *, writable: bool) -> Path:
        folder = real_path(self.root / os.path.expanduser(path))
        if not os.path.isdir(folder):  # noqa: PTH112 (it never raises)
            raise UsageError(f"{folder} cannot be added, since it is not a folder.")
        if folder.is_relative_to(self.root) or folder in (self.added if writable else self.shown):
            return folder
        if is_wide(folder):
            raise UsageError(f"{folder} is too wide to add to the workspace. Name a folder inside it.")
        if not writable:
            self.shown.append(folder)
            return folder
        if is_private(folder) or ".git" in folder.parts:
            raise UsageError(f"{folder} cannot be added, since it holds keys or settings that start programs.")
        self.added.append(folder)
        for folders in filter(None, self.folders.values()):
            folders.append(folder)
        return folder

    def expose_widely(self, names: Iterable[PathName]) -> list[Path]:
        """Let these have `**`, and be read where they lie beyond the root. Returns those that are too wide for that."""
        given = self._absolute_paths(map(os.path.expanduser, names), "expose", os.path.normpath)
        paths = list(map(without_trailing_wildcard, given))
        patterns = [path for path in paths if path.is_relative_to(self.root) or "**" in path.parts]
        outside = (str(path) for path in paths if path not in patterns)
        found = [real_path(each) for path in outside for each in glob.glob(path, include_hidden=True)]  # noqa: PTH207
        self.shown += [path for path in found if not is_wide(path)]
        # Whoever names a folder above the workspace does not mean the secrets in it.
        patterns += [path for path in self.shown if not self.root.is_relative_to(path)]
        self._exposed = []
        self._exposed_patterns = PathPatterns(map(fold_path, patterns))
        return list(filter(is_wide, found))

    @property
    def outside(self) -> list[Path]:
        """All that can be read beyond the root."""
        return [*self.added, *self.shown]

    def top_of(self, real: Path) -> Path:
        """The root, or else the folder beyond it that a path lies in."""
        return next((top for top in (self.root, *self.outside) if real.is_relative_to(top)), self.root)

    def resolve(self, path: str, access: FileAccess) -> Path:
        """Return the real path that `path` leads to, or refuse it."""
        if not _is_valid_path(path):
            raise ToolError(f"{path!r:.80} is not a path. Use at most {MAX_PATH:,} characters, on one line.")
        if access != "read" and path.endswith(("/", os.sep)):
            raise ToolError(f"{path} names a folder. Add the name of a file; missing folders are made for it.")
        if access == "read" and self.outside and path.startswith("~/"):
            path = os.path.expanduser(path)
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
        if any(".git" in map(fold_name, start.relative_to(self.top_of(start)).parts) for start in roots):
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
            special = special or self._protected_patterns.may_end_with(folded)
            if not special or self.is_visible(self.root / name):
                kept.append(name)
        return kept

    def _is_plain(self, folder: str, protected: tuple[str, ...]) -> bool:
        special = (*protected, *sensitive_files.KEY_FOLDERS, ".git")
        names = map(fold_name, folder.split("/"))
        may_be_protected = self._protected_patterns.may_end_with
        return not (folder.startswith("/") or any(name.startswith(special) or may_be_protected(name) for name in names))

    def why_hidden(self, parts: tuple[str, ...], real: Path) -> str | None:
        """`parts` is a folded path from the workspace's folder, and `real` is where it leads."""
        if reason := sensitive_files.why_private(parts, real):
            return reason
        exposed = any(_is_under_pattern(fold_path(real), pattern) for pattern in self._exposed)
        exposed = exposed or self._exposed_patterns.covers(fold_path(real))
        return None if exposed else sensitive_files.why_secret(parts, real)

    def relative_name(self, real: Path) -> str:
        """Beyond the root, it is the absolute path."""
        return (real.relative_to(self.root) if real.is_relative_to(self.root) else real).as_posix()

    def describe(self, access: FileAccess) -> str:
        if self.root in self.folders[access]:
            return "the workspace"
        own = (folder for folder in self.folders[access] if folder not in self.added)
        return ", ".join(sorted({f"{self.relative_name(folder)}/" for folder in own}))

    def _why_denied(self, path: str, real: Path, access: FileAccess) -> str | None:
        # Whoever writes ~/notes means a home folder, and would get a folder named ~.
        allowed = [*self.folders[access], *(self.shown if access == "read" else ())]
        if Path(path).parts[:1] == ("~",) or not is_within(real, allowed):
            return "it is outside the allowed folders"
        # At a loop, realpath gives up and leaves the links after it unresolved.
        if real_path(real) != real:
            return "its links form a loop"
        folded = fold_path(real)
        if any(is_within(folded, [each]) or _is_store_sidecar(folded, each) for each in self._folded_protected):
            return "it is protected"
        if not real.is_relative_to(self.root) and _is_private_in(folded, allowed):
            return "it is protected"
        # A link may have the harmless name or the special one, so both ends count.
        for each in dict.fromkeys([folded, fold_path(Path(os.path.normpath(self.root / path)))]):
            if access != "read" and (reason := sensitive_files.why_read_only(each.parts)):
                return reason
            if self._protected_patterns.covers(each):
                return "it is protected"
            if access != "read" and self._read_only_patterns.covers(each):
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


def _is_private_in(folded: Path, allowed: list[Path]) -> bool:
    """Whether it lies in a private folder, such as ~/.ssh, and is in reach only through a wider one."""
    ways_in = [folder for folder in map(fold_path, allowed) if folded.is_relative_to(folder)]
    around = (private for private in map(fold_path, private_paths()) if folded.is_relative_to(private))
    return any(not any(folder.is_relative_to(private) for folder in ways_in) for private in around)


def _is_under_pattern(path: Path, pattern: Path) -> bool:
    pairs = zip(path.parts, pattern.parts, strict=False)
    return len(path.parts) >= len(pattern.parts) and all(a == b or ("*" in b and fnmatchcase(a, b)) for a, b in pairs)


def _is_store_sidecar(path: Path, store: Path) -> bool:
    """A database keeps part of itself beside its file, as in runs.db-wal."""
    return str(path).startswith(f"{store}-")


def fold_path(path: Path) -> Path:
    return Path(path.anchor.casefold(), *map(fold_name, path.parts[1:]))


def fold_name(name: str) -> str:
    """One spelling for names that macOS or Windows take for the same: .GIT, `.git.` and .git:stream are all .git."""
    return unicodedata.normalize("NFC", name.casefold()).partition(":")[0].rstrip(". ")
