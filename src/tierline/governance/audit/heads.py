"""Signed journal heads: where each journal ended at one time, under a key that the store never sees.

Each line's HMAC covers that of the line before, and the last line says that it is the last. So without the key no
head can be changed, added or left out.
"""

import hmac
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec

from tierline.core.errors import StoreError, UsageError
from tierline.core.records import StoredRecord
from tierline.foundation.files.user_files import UnusableFileError, read_text

FORMAT = "tierline.heads"
VERSION = 1
KEY_VARIABLE = "TIERLINE_AUDIT_KEY"
MIN_KEY = 16
MAX_KEY = 4096
MAX_LINE = 4096


class JournalHead(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    session: str
    seq: int
    hash: str


def load_audit_key(file: Path | None) -> bytes:
    try:
        key = (read_text(file, MAX_KEY) if file else os.environ.get(KEY_VARIABLE, "")).strip()
    except UnusableFileError as error:
        raise UsageError(str(error)) from None
    if len(key) < MIN_KEY:
        raise UsageError(
            f"Heads need a key of {MIN_KEY} characters or more, in {KEY_VARIABLE} or in a file named by --key-file. "
            "To make one: openssl rand -hex 32"
        )
    return key.encode(errors="surrogateescape")


class JournalHeadsWriter:
    def __init__(self, key: bytes, file: BinaryIO) -> None:
        self._key = key
        self._file = file
        self._mac = ""
        self.count = 0
        self._write({"format": FORMAT, "version": VERSION, "at": datetime.now(UTC).isoformat(timespec="seconds")})

    def add(self, session: str, last: StoredRecord) -> None:
        self._write(msgspec.structs.asdict(JournalHead(session, last.seq, last.hash.hex())))
        self.count += 1

    def end(self) -> None:
        self._write({"sessions": self.count})

    def _write(self, fields: dict[str, object]) -> None:
        self._mac = _mac(self._key, self._mac, fields)
        self._file.write(msgspec.json.encode(fields | {"mac": self._mac}) + b"\n")


def read_heads(key: bytes, path: Path) -> Iterator[JournalHead]:
    """Yield each head once it is authenticated. A file that fails raises `StoreError`; any other file, `UsageError`."""
    mac = ""
    ended = False
    for number, fields in _read_lines(path):
        if not mac:
            _check_format(path, fields)
        if ended:
            raise StoreError(
                f"{path} goes on after its last head, at line {number}. Keep each set in a file of its own."
            )
        claimed = str(fields.pop("mac", ""))
        first = not mac
        mac = _mac(key, mac, fields)
        if not hmac.compare_digest(claimed.encode(), mac.encode()):
            cause = "The key is another than the one that made it, or the" if first else "The"
            raise StoreError(f"Line {number} of {path} does not match the key. {cause} file was changed.")
        ended = "sessions" in fields
        if not (first or ended):
            yield msgspec.convert(fields, JournalHead)
    if not mac:
        _check_format(path, {})
    if not ended:
        raise StoreError(f"{path} was cut short, so heads may be missing from it. Restore it.")


def _read_lines(path: Path) -> Iterator[tuple[int, dict[str, object]]]:
    """A line that is no JSON object counts as an empty one, which no key matches."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
                if not line.strip():
                    continue
                try:
                    yield number, msgspec.json.decode(line, type=dict[str, object])
                except (msgspec.DecodeError, RecursionError):
                    yield number, {}
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8. Save it as UTF-8.") from None


def _check_format(path: Path, header: dict[str, object]) -> None:
    if header.get("format") != FORMAT:
        raise UsageError(f"{path} is not a file of heads. Make one with: tierline audit head --output FILE")
    if header.get("version") != VERSION:
        raise UsageError(f"A newer Tierline wrote {path}. Upgrade to open it.")


def _mac(key: bytes, previous: str, fields: dict[str, object]) -> str:
    return hmac.new(key, msgspec.json.encode([FORMAT, previous, fields], order="sorted"), "sha256").hexdigest()
