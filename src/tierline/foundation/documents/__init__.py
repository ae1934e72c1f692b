"""Extracts a file's text as sections that can be cited. A file is read whole, or is refused with the reason."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Literal

from tierline.core.errors import describe_error
from tierline.core.json_values import replace_surrogates
from tierline.foundation.documents import markup, office, structured
from tierline.foundation.documents.section import MAX_CHARACTERS, DocumentSection, UnreadableDocumentError, check_count

__all__ = ["FORMATS", "DocumentKind", "DocumentSection", "UnreadableDocumentError", "extract_sections"]

DocumentKind = Literal["text", "markdown", "html", "json", "csv", "pdf", "docx"]
DocumentParser = Callable[[bytes], Iterable[DocumentSection]]

FORMATS: dict[str, tuple[DocumentKind, DocumentParser]] = {
    ".txt": ("text", markup.parse_plain_text),
    ".text": ("text", markup.parse_plain_text),
    ".rst": ("text", markup.parse_plain_text),
    ".md": ("markdown", markup.parse_markdown),
    ".markdown": ("markdown", markup.parse_markdown),
    ".mdx": ("markdown", markup.parse_markdown),
    ".html": ("html", markup.parse_html),
    ".htm": ("html", markup.parse_html),
    ".json": ("json", structured.parse_json),
    ".jsonl": ("json", structured.parse_json_lines),
    ".csv": ("csv", structured.parse_csv),
    ".tsv": ("csv", structured.parse_csv),
    ".pdf": ("pdf", office.parse_pdf),
    ".docx": ("docx", office.parse_docx),
}
# The first alternative is a colour code in a log.
_INVISIBLE_CHARACTERS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\xad\u200b\u2060\ufeff]")
_SPACES = re.compile("[\xa0\u2000-\u200a\u202f]")


def extract_sections(content: bytes, suffix: str) -> list[DocumentSection]:
    """Raises `UnreadableDocumentError`, whatever is wrong with the file."""
    sections = []
    size = 0
    try:
        for place, text in FORMATS[suffix][1](content) if content else ():
            size += len(text)
            check_count(size, MAX_CHARACTERS, "characters of text")
            if text := _normalize_text(text):
                sections.append(DocumentSection(_normalize_text(place), text))
    except UnreadableDocumentError:
        raise
    except RecursionError:
        raise UnreadableDocumentError("it is nested too deeply. Flatten it.") from None
    except Exception as error:  # A parser that meets a damaged file can raise anything.
        reason = describe_error(error)
        raise UnreadableDocumentError(f"it is not a valid {suffix} file ({reason:.200}). Save it again.") from None
    return sections


def _normalize_text(text: str) -> str:
    """Without the differences that cannot be seen, which would hide a word from a search or an address from a mask."""
    text = unicodedata.normalize("NFC", _SPACES.sub(" ", _INVISIBLE_CHARACTERS.sub("", replace_surrogates(text))))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.splitlines())).strip()
