"""Loads the files that are attached to a message. An image or a PDF is known by its first bytes.

Providers reject a file whose stated type is wrong, and do so again at every later step. Text is kept as plain UTF-8.
"""

import codecs
import inspect
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from tierline.core.errors import UsageError, describe_error
from tierline.core.files import AttachmentSource as AttachmentSource
from tierline.core.files import AttachmentSources as AttachmentSources
from tierline.core.files import File, plain_file_name
from tierline.core.limits import MAX_FILE_BYTES, MAX_FILES
from tierline.core.messages import Attachment
from tierline.foundation.files.user_files import UnusableFileError, decode_text

_MAGIC_NUMBERS = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF.{4}WEBP",
    "application/pdf": rb".{0,1019}%PDF-",
}
_TEXT_TYPES = {
    ".txt": "text/plain",
    ".md": "text/markdown",
    ".markdown": "text/markdown",
    ".csv": "text/csv",
    ".tsv": "text/tab-separated-values",
    ".json": "application/json",
}
_MEDIA_EXTENSIONS = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
# Formats that people often send, by their first bytes, each with what to do instead.
_REFUSED_FORMATS = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a spreadsheet, another office document or an archive. Save it as CSV or PDF",
    rb"RIFF.{4}WAVE|ID3[\x02-\x04]|OggS\0|fLaC\0": "audio. Send a transcript",
}
_ACCEPTED_FORMATS = "a PNG, JPEG, GIF, WebP or PDF"
_URL = re.compile(r"[a-z][a-z0-9+.-]+://|data:[\w.+-]*[/;,]", re.IGNORECASE)
_GENERATED_NAME = re.compile(r"file\d+\.\w+")


def load_attachments(files: AttachmentSources) -> tuple[Attachment, ...]:
    if isinstance(files, str | bytes | Mapping) or hasattr(files, "read") or not isinstance(files, Iterable):
        raise UsageError('files must be a list, such as ["chart.png"] or [File(data, "orders.csv")].')
    sources = list(islice(files, MAX_FILES + 1))
    if len(sources) > MAX_FILES:
        raise UsageError(f"A message may have {MAX_FILES} files, and this one has more. Send fewer.")
    attached = []
    bytes_left = MAX_FILE_BYTES
    for number, source in enumerate(sources, 1):
        file = _to_file(source, number, bytes_left + 1)
        if len(file.data) <= bytes_left:
            attached.append(_to_attachment(file, number))
            bytes_left -= len(attached[-1].data)
        if len(attached) < number or bytes_left < 0:
            raise UsageError(f"The files of one message may have {MAX_FILE_BYTES // 10**6} MB. Send fewer or smaller.")
    return tuple(attached)


def media_type(data: bytes) -> str | None:
    """The type of an image or a PDF."""
    return next((kind for kind, start in _MAGIC_NUMBERS.items() if re.match(start, data, re.DOTALL)), None)


def _to_file(source: Any, number: int, limit: int) -> File:
    match source:
        case str() if _URL.match(source):
            # It is not repeated here, as it may hold a signature.
            raise UsageError(f"File {number} is a URL, and none is fetched. Get its bytes, and give File(data, name).")
        case str() | os.PathLike():
            return File(_read_path(Path(source), limit), Path(source).name)
        case Attachment():
            return File(source.data, None if _GENERATED_NAME.fullmatch(source.name) else source.name, source.media_type)
        case File(name=str() | None, media_type=str() | None):
            return File(_read_content(source.data, number, limit), source.name, source.media_type)
        case (str(name), content):
            return File(_read_content(content, number, limit), name)
        case (str(name), content, str(stated_type)):
            return File(_read_content(content, number, limit), name, stated_type)
        case File() | tuple():
            raise UsageError(f"File {number} has its parts in the wrong order. Give File(data, name) or (name, data).")
    # An upload has the sender's name as `filename`, and its `name` is that of the form's field.
    given = getattr(source, "filename", getattr(source, "name", None))
    return File(_read_content(source, number, limit), given if isinstance(given, str) else None)


def _read_path(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UsageError(
            f"{path!s:.200} cannot be read ({reason}). Give the path of a file, or its content as File(data, name)."
        ) from None


def _read_content(content: Any, number: int, limit: int) -> bytes | str:
    if isinstance(content, bytes | str):
        return content
    if isinstance(content, bytearray | memoryview):
        return bytes(content)
    stream = getattr(content, "file", content)  # Starlette's upload reads asynchronously, and has the open file here.
    if not hasattr(stream, "read") or inspect.iscoroutinefunction(stream.read):
        kind = type(content).__name__
        raise UsageError(f"File {number} is a {kind}. Give a path, an open file, or its bytes as File(data, name).")
    try:
        with suppress(AttributeError, OSError):  # A pipe has no start to go back to.
            stream.seek(0)  # One that was just written or looked at stands at its end.
        pieces = [stream.read(limit)]
        while pieces[-1] and (limit := limit - len(pieces[-1])) > 0:
            pieces.append(stream.read(limit))
        return "".join(pieces) if isinstance(pieces[0], str) else b"".join(pieces)
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f'File {number} cannot be read ({describe_error(error):.200}). Open it with "rb", and leave it open.'
        ) from None


def _to_attachment(file: File, number: int) -> Attachment:
    name = plain_file_name(file.name or "")
    label = name or f"File {number}"
    extension = Path(name).suffix.lower()
    stated_type = (file.media_type or "").partition(";")[0].strip().lower()
    text_type = _TEXT_TYPES.get(extension, stated_type if stated_type in _TEXT_TYPES.values() else None)
    data = file.data.encode(errors="replace") if isinstance(file.data, str) else file.data
    if not data:
        raise UsageError(f"{label} is empty. Leave it out, or give its content.")
    kind = media_type(data)
    # Text may mention the mark of a PDF, or begin as a GIF does.
    if kind and not (text_type and not data.startswith(b"%PDF-") and _is_text(data)):
        return Attachment(data, kind, name or f"file{number}.{kind.partition('/')[2]}", is_named=bool(name))
    for start, advice in _REFUSED_FORMATS.items():
        if re.match(start, data, re.DOTALL):
            raise UsageError(f"{label} cannot be attached: it is {advice}.")
    if extension in _MEDIA_EXTENSIONS or stated_type.startswith(("image/", "application/pdf")):
        raise UsageError(f"{label} is not {_ACCEPTED_FORMATS}, to judge by its content. Convert it to one of those.")
    if not (name or text_type or isinstance(file.data, str)):  # It may as well be base64, or a server's error page.
        raise UsageError(f'{label} is not {_ACCEPTED_FORMATS}. Text needs a name, as in File(data, "orders.csv").')
    try:
        text = _decode(data)
    except UnusableFileError as error:
        line = f" (line {error.problem.line})" if error.problem.line else ""
        raise UsageError(f"{label} is not {_ACCEPTED_FORMATS}, nor plain text{line}. {error.problem.message}") from None
    return Attachment(text.encode(), text_type or "text/plain", name or f"file{number}.txt", is_named=bool(name))


def _decode(data: bytes) -> str:
    is_utf_16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return decode_text(Path(), data, "utf-16" if is_utf_16 else "utf-8-sig")


def _is_text(data: bytes) -> bool:
    try:
        _decode(data)
    except UnusableFileError:
        return False
    return True
