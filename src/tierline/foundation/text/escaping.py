"""Escapes control characters in text from a model, a tool, a user or a file, so that it cannot drive a terminal."""

import re

# Control codes other than tab and newline, and the marks that reorder text on screen.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Those of them that JSON allows in a string as they are.
_JSON_CONTROLS = map(chr, (*range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)))
_JSON_ESCAPES = {control.encode(): rb"\u%04x" % ord(control) for control in _JSON_CONTROLS}
_JSON_UNESCAPES = {escape: control for control, escape in _JSON_ESCAPES.items()}
_RAW_IN_JSON = re.compile(b"|".join(map(re.escape, _JSON_ESCAPES)))
# An escaped backslash is matched too, so that the text after it is not taken for an escape.
_ESCAPE_IN_JSON = re.compile(rb"\\\\|\\u[0-9a-f]{4}")


def escape_controls(text: str) -> str:
    """Spell out each control code and bidirectional override as Python would. Tabs and newlines stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def escape_json(document: bytes) -> bytes:
    """The same JSON value, with no raw control code or bidirectional override in its UTF-8."""
    return _RAW_IN_JSON.sub(lambda found: _JSON_ESCAPES[found[0]], document)


def unescape_json(document: bytes) -> bytes:
    """Undo `escape_json` byte for byte, for JSON that msgspec wrote, which never has these escapes of its own."""
    if rb"\u" not in document:
        return document
    return _ESCAPE_IN_JSON.sub(lambda found: _JSON_UNESCAPES.get(found[0], found[0]), document)
