"""Decodes a file's bytes in the same way for every tool, so that the text encodes back to the same bytes.

The search processes load this file on its own, so it imports only the standard library.
"""

import codecs
import re

LEGACY_ENCODING = "cp1252"  # Latin-1 as Windows extends it. Any other legacy bytes pass through it unharmed.

_BYTE_ORDER_MARKS = {  # The mark of UTF-32 begins with that of UTF-16, so it comes first.
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_ANY_MARK = tuple(_BYTE_ORDER_MARKS)
_SURROGATE = re.compile("[\ud800-\udfff]")
_LEGACY_CHARACTERS = {0xDC00 + byte: bytes([byte]).decode(LEGACY_ENCODING, "replace") for byte in range(0x80, 0x100)}


def decode(data: bytes) -> tuple[bytes, str, str] | None:
    """The byte order mark, the encoding and the text, with stray bytes as surrogates. None if it is binary."""
    mark = next(filter(data.startswith, _BYTE_ORDER_MARKS)) if data.startswith(_ANY_MARK) else b""
    encoding = _BYTE_ORDER_MARKS.get(mark, "utf-8")
    body = data[len(mark) :]
    if encoding == "utf-8" and b"\0" in body:
        return None
    try:
        text = body.decode(encoding, lossless_error_handler(encoding))
    except UnicodeDecodeError:
        return None
    if not mark and not text.isascii() and _SURROGATE.search(text):
        # A few stray bytes do not make a file of UTF-8 a legacy one.
        valid = len(body.decode("utf-8", "ignore"))
        if len(text) - valid > valid - len(body.decode("ascii", "ignore")):
            encoding = LEGACY_ENCODING
            text = body.decode(LEGACY_ENCODING, lossless_error_handler(LEGACY_ENCODING))
    return None if "\0" in text else (mark, encoding, text)


def lossless_error_handler(encoding: str) -> str:
    """The error handler that carries whatever is invalid in `encoding` there and back."""
    return "surrogateescape" if encoding in ("utf-8", LEGACY_ENCODING) else "surrogatepass"


def to_display_text(text: str) -> str:
    """Decoded text as the model sees it: one character for each, except that every line ends with one newline."""
    if not text.isascii():
        text = _SURROGATE.sub(lambda stray: _LEGACY_CHARACTERS.get(ord(stray[0]), "\N{REPLACEMENT CHARACTER}"), text)
    return normalize_newlines(text)


def normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def split_lines(text: str) -> list[str]:
    """Unlike str.splitlines, this does not break at a form feed, so its numbers are an editor's."""
    return text.removesuffix("\n").split("\n") if text else []
