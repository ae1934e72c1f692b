"""`File`, and the other forms in which a program can give a file to a model."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tierline.core.json_values import digest
from tierline.core.limits import MAX_NAME
from tierline.core.messages import Attachment

_LONGEST_EXTENSION = 10


@dataclass(frozen=True, slots=True)
class File:
    """A file that is held in memory, such as an upload, for `files=` and `WithFiles`.

    It may be a PNG, JPEG, GIF, WebP or PDF, or text such as Markdown, CSV, TSV and JSON.

    Args:
        data: The content. Text is a `str`, or bytes in UTF-8 or in UTF-16 with a byte order mark.
        name: What the model is told that it is called. Folders and control characters are removed.
        media_type: The kind of a text whose name does not show it. An image or a PDF is known by its content.

    Example:
        await agent.run("Which order is the largest?", files=[File(b"order,usd\\nA-17,40\\n", "orders.csv")])
    """

    data: bytes | str = field(repr=False)
    name: str | None
    media_type: str | None = None


class OpenFile(Protocol):
    """What `open` returns, a `BytesIO`, or the upload of a web framework."""

    def read(self, size: int, /) -> Any: ...


AttachmentSource = (
    str
    | os.PathLike[str]
    | bytes
    | bytearray
    | File
    | Attachment
    | OpenFile
    | tuple[str, bytes | str | OpenFile]
    | tuple[str, bytes | str | OpenFile, str]
)
AttachmentSources = Sequence[AttachmentSource]


def plain_file_name(name: str) -> str:
    """The last part of a path of any system, without what could hide text or end a quotation or a tag."""
    last_part = name.replace("\\", "/").rpartition("/")[2]
    if len(last_part) > MAX_NAME:
        last_part = f"{last_part[: MAX_NAME - _LONGEST_EXTENSION - 1]}…{last_part[-_LONGEST_EXTENSION:]}"
    spaced = " ".join(last_part.split())
    return re.sub(r'["<>]', "_", "".join(filter(str.isprintable, spaced)))


def quoted_text_file(file: Attachment) -> str:
    """A text file as a model reads it: unchanged, between tags that its content cannot close."""
    text = file.data.decode(errors="replace").removesuffix("\n")
    tag = f"file-{digest(text)[:16]}" if re.search(r"<\s*/\s*file", text, re.IGNORECASE) else "file"
    return f'<{tag} name="{plain_file_name(file.name)}" type="{file.media_type}">\n{text}\n</{tag}>'
