"""Loads the files that are attached to a message, and detects each one's media type by its first bytes.

Providers reject a file whose stated type is wrong, and do so again at every later step.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from tierline.core.errors import UsageError
from tierline.core.json_values import replace_surrogates
from tierline.core.limits import MAX_FILE_BYTES, MAX_FILES
from tierline.core.messages import Attachment

AttachmentSource = str | os.PathLike[str] | bytes
AttachmentSources = Sequence[AttachmentSource]

_MAGIC_NUMBERS = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF.{4}WEBP",
    "application/pdf": rb".{0,1019}%PDF-",
}


def load_attachments(files: AttachmentSources) -> tuple[Attachment, ...]:
    if isinstance(files, str | bytes | os.PathLike):
        raise UsageError('files must be a list, such as ["chart.png"].')
    if len(files) > MAX_FILES:
        raise UsageError(f"A message may have {MAX_FILES} files, and this one has {len(files)}.")
    attached = []
    bytes_left = MAX_FILE_BYTES
    for number, file in enumerate(files, 1):
        data = file if isinstance(file, bytes) else _read_file(Path(file), bytes_left + 1)
        name = "" if isinstance(file, bytes) else replace_surrogates(Path(file).name)
        if (bytes_left := bytes_left - len(data)) < 0:
            raise UsageError(f"The files of one message may have {MAX_FILE_BYTES // 10**6} MB. Send fewer or smaller.")
        if not (kind := media_type(data)):
            label = name or f"File {number}"
            raise UsageError(f"{label} is not a PNG, JPEG, GIF, WebP or PDF. Put text in the prompt.")
        attached.append(Attachment(data, kind, name or f"file{number}.{kind.partition('/')[2]}"))
    return tuple(attached)


def media_type(data: bytes) -> str | None:
    return next((kind for kind, start in _MAGIC_NUMBERS.items() if re.match(start, data, re.DOTALL)), None)


def _read_file(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}). Give the path of a file.") from None
