"""Finds and reads the files of a knowledge folder.

No link is followed, and a file that is hidden or named like a secret is never opened.
"""

import os
import re
import stat
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from tierline.core.errors import UsageError
from tierline.foundation.documents import FORMATS, UnreadableDocumentError
from tierline.foundation.system.paths import nofollow_opener

MAX_ENTRIES = 100_000  # Files and folders that are looked at.
MAX_BYTES = 50_000_000  # In one file.
SETTLE_SECONDS = 2.0  # The coarsest clock of a file system. A file this young can change again and keep its times.

_GENERATED_FOLDERS = ("node_modules", "__pycache__", "__MACOSX", "site-packages")
# Of the name without its suffix. password-policy is a document, and chrome-passwords is not.
_SECRET_NAME = re.compile(
    r"(.*[ ._-])?(secrets?|credentials?|passwords?|(api|access|private)[ _-]?keys?|recovery[ _-]codes)(\..*)?"
    r"|client_secret_.*|service[_-]?account[_-]?key.*",
    re.IGNORECASE,
)
_SECRET_FILES = ("auth.json", "mcp.json", "token.json", "token.txt", "tokens.json", "tokens.txt")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,10}-----\s{0,9}(\\r)?(\\n)?[\w+/:, -]{20}")


@dataclass(frozen=True, slots=True)
class KnowledgeFile:
    name: str  # Its path in the folder, with forward slashes.
    suffix: str
    modified: float
    stamp: str


@dataclass(slots=True)
class KnowledgeFolderScan:
    files: list[KnowledgeFile] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)


def scan_folder(root: Path, exclude: Sequence[str]) -> KnowledgeFolderScan:
    scan = KnowledgeFolderScan()
    folders = [""]
    seen = 0
    for folder in folders:
        try:
            with os.scandir(root / folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            if not folder:  # Perhaps a drive is not mounted. That is no reason to forget all that was on it.
                raise UsageError(
                    f"The knowledge folder {root} cannot be read ({error.strerror}). Restore it."
                ) from None
            scan.problems[folder] = _os_error_text(error)
            continue
        seen += len(entries)
        if seen > MAX_ENTRIES:
            raise UsageError(f"{root} has more than {MAX_ENTRIES:,} entries. Name a folder in it, or use exclude=.")
        for entry in entries:
            name = folder + entry.name
            try:
                if reason := _skip_reason(entry, name, exclude):
                    scan.skipped[name] = reason
                elif entry.is_dir():
                    folders.append(f"{name}/")
                else:
                    scan.files.append(_describe_file(name, entry.stat()))
            except OSError as error:
                scan.problems[name] = _os_error_text(error)
    return scan


def read_source_file(path: Path) -> bytes:
    """The file may have become a link or a pipe since the scan."""
    try:
        with open(path, "rb", opener=nofollow_opener) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or os.path.realpath(path) != str(path):
                raise UnreadableDocumentError("it is no longer a plain file in the folder. Index again.")
            if status.st_size > MAX_BYTES:
                raise UnreadableDocumentError(
                    f"it has {status.st_size:,} bytes, and the limit is {MAX_BYTES:,}. Split it."
                )
            data = file.read(status.st_size)
    except OSError as error:
        raise UnreadableDocumentError(_os_error_text(error)) from None
    if _PRIVATE_KEY.search(data):
        raise UnreadableDocumentError("it holds a private key. Take the key out, or move the file.")
    return data


def _skip_reason(entry: os.DirEntry[str], name: str, exclude: Sequence[str]) -> str | None:
    if entry.name.startswith((".", "~$")):  # Office gives the second kind of name to its lock files.
        return "hidden"
    if entry.is_symlink():  # What one leads to inside the folder is judged under its own name.
        return "a link"
    is_excluded = any(fnmatchcase(name, glob) or fnmatchcase(entry.name, glob) for glob in exclude)
    if is_excluded or entry.name in _GENERATED_FOLDERS:
        return "excluded"
    path = Path(entry.name)
    if _SECRET_NAME.fullmatch(path.stem) or path.name.lower() in _SECRET_FILES:
        return "named as a secret"
    if not entry.is_dir() and not (entry.is_file() and path.suffix.lower() in FORMATS):
        return "not a known format"
    return None


def _describe_file(name: str, status: os.stat_result) -> KnowledgeFile:
    is_settled = abs(time.time() - status.st_ctime) > SETTLE_SECONDS
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    return KnowledgeFile(name, Path(name).suffix.lower(), status.st_mtime, stamp if is_settled else "")


def _os_error_text(error: OSError) -> str:
    return f"{error.strerror or type(error).__name__}. Check that it is there, and its permissions."
