"""Export and import of one session as JSON Lines: a header, then one line for each event. Reading verifies it.

Each payload is written byte for byte as it was hashed, so the file is both plain JSON and verifiable.
"""

import codecs
import os
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec

from tierline.core.errors import StoreError, UsageError
from tierline.core.events import EPOCH
from tierline.core.records import MICROSECOND, StoredRecord, first_defect, session_id_of
from tierline.foundation.text.escaping import unescape_json

FORMAT = "tierline.session"
VERSION = 1
MAX_BYTES = 1 << 30
MAX_HEADER = 4096  # So that a large file of another kind is refused at once.


class _ArchiveFormat(msgspec.Struct):
    format: str
    version: int


class _ArchiveHeader(_ArchiveFormat):
    session: str
    events: Annotated[int, msgspec.Meta(ge=1)]


class _ArchiveLine(msgspec.Struct, forbid_unknown_fields=True):
    seq: int
    type: str
    path: str
    actor: str
    payload: msgspec.Raw
    at: Annotated[datetime, msgspec.Meta(tz=True)]
    version: int
    salt: str
    hash: str


def write_archive(session: str, records: Iterable[StoredRecord], file: BinaryIO) -> None:
    """Write a whole journal to a file that is open in binary mode. One that does not verify is refused."""
    records = list(records)
    if defect := first_defect(records):
        raise StoreError(
            f"Event {defect.seq} of session {session} {defect.description}, so an export of it would not verify."
        )
    file.write(msgspec.json.encode(_ArchiveHeader(FORMAT, VERSION, session, len(records))) + b"\n")
    for r in records:
        payload = msgspec.Raw(r.payload or b"null")
        line = _ArchiveLine(r.seq, r.type, r.path, r.actor, payload, r.time, r.version, r.salt.hex(), r.hash.hex())
        file.write(msgspec.json.encode(line) + b"\n")


def read_archive(path: str | os.PathLike[str]) -> tuple[str, list[StoredRecord]]:
    """The session's id and its records. Raises `UsageError` for any other file, and `StoreError` for a damaged one."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            header = _read_header(path, file)
            records = [_parse_record(path, number, line) for number, line in _read_lines(path, file)]
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if defect := first_defect(records):
        raise _damaged_archive_error(path, f"event {defect.seq} {defect.description}")
    if len(records) != header.events:
        raise _damaged_archive_error(path, f"it ends at event {len(records)}, and its first line says {header.events}")
    if (named := session_id_of(records)) != header.session:
        raise _damaged_archive_error(
            path, f"its first line names session {header.session!r}, and its events are those of {named!r}"
        )
    return header.session, records


def _read_header(path: Path, file: BinaryIO) -> _ArchiveHeader:
    line = b""
    while not line.strip() and (more := file.readline(MAX_HEADER)) and len(line) < MAX_HEADER:
        line += more.removeprefix(codecs.BOM_UTF8)
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(f"{path} is UTF-16. Save it as UTF-8, or make it with: tierline export SESSION --output FILE")
    try:
        found = msgspec.json.decode(line, type=_ArchiveFormat)
        if found.format == FORMAT and found.version > VERSION:
            raise UsageError(f"A newer Tierline wrote {path} (format {found.version}). Upgrade to open it.")
        if found.format == FORMAT:
            return msgspec.json.decode(line, type=_ArchiveHeader)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass
    raise UsageError(f"{path} is not an exported session. Make one with: tierline export SESSION --output FILE")


def _read_lines(path: Path, file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, numbered as the events that they should be."""
    size = 0
    number = 0
    too_large = UsageError(f"{path} is larger than {MAX_BYTES >> 20:,} MiB, which is the limit for one session.")
    if os.fstat(file.fileno()).st_size > MAX_BYTES:  # A pipe has no size, so the lines are counted too.
        raise too_large
    while line := file.readline(MAX_BYTES + 1):
        size += len(line)
        if size > MAX_BYTES:
            raise too_large
        if line.strip():
            number += 1
            yield number, line


def _parse_record(path: Path, number: int, text: bytes) -> StoredRecord:
    try:
        line = msgspec.json.decode(text, type=_ArchiveLine)
        payload = msgspec.json.format(line.payload, indent=-1)  # A formatter may have added spaces.
        payload = unescape_json(payload)  # It may have been copied from a terminal.
        envelope = (line.seq, line.type, line.version, (line.at - EPOCH) // MICROSECOND, line.path, line.actor)
        content = None if payload == b"null" else payload
        return StoredRecord(*envelope, content, bytes.fromhex(line.salt), bytes.fromhex(line.hash))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise _damaged_archive_error(path, f"event {number} cannot be read ({error})") from None


def _damaged_archive_error(path: Path, what: str) -> StoreError:
    return StoreError(
        f"{path} is not as it was exported: {what}. Restore it or export it again, and let no formatter sort its keys."
    )
