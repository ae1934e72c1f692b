"""Limits on a client's JSON, checked before anything parses it.

Parsing and validating cost time and memory for each value, on the event loop, and 16 MiB can hold eight million
values. This check makes a few passes over the bytes, and builds nothing for a value.
"""

import json
from itertools import accumulate

from tierline.core.errors import UsageError
from tierline.foundation.text.json_size import without_escapes, without_strings

MAX_VALUES = 100_000
MAX_TEXT_VALUES = 250_000  # A FlowGram document of the largest size fits.
MAX_LEVELS = 256
MAX_LONG_DIGITS = 10_000  # In all long numbers together. Reading one takes time by the square of its length.
_LONG_NUMBER = b"0" * 100
_DEPTH_CHANGES = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _DEPTH_CHANGES)
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


class JsonLimitError(UsageError):
    """The JSON has too many values, too many levels or too long a number."""


def check_json(data: bytes, what: str = "The request", max_values: int = MAX_VALUES) -> int:
    """Returns about how many values there are. Whether it is JSON at all is for the parser to say."""
    if not json.detect_encoding(data).startswith("utf-8"):  # Python's parser would take it, and it is not measured.
        raise JsonLimitError(f"{what} is not in UTF-8.")
    too_many = JsonLimitError(f"{what} has more than {max_values:,} JSON values. Send less at once.")
    unescaped = without_escapes(data)
    if unescaped.count(b'"') > 4 * max_values:  # A value has at most two strings: its key and itself.
        raise too_many
    structure = without_strings(unescaped)
    brackets = structure.translate(None, _NOT_BRACKETS)
    values = 1 + structure.count(b",") + len(brackets) // 2
    if values > max_values:
        raise too_many
    if max(accumulate(map(_DEPTH_CHANGES.__getitem__, brackets)), default=0) > MAX_LEVELS:
        raise JsonLimitError(f"{what} is nested more than {MAX_LEVELS} levels deep.")
    if structure.translate(_DIGITS_AS_ZEROS).count(_LONG_NUMBER) * len(_LONG_NUMBER) > MAX_LONG_DIGITS:
        raise JsonLimitError(f"{what} has more than {MAX_LONG_DIGITS:,} digits in very long numbers.")
    return values


def check_json_text(text: str, what: str) -> None:
    """For a text that is parsed later if it looks like JSON, such as a workflow's goal."""
    if text.lstrip("\ufeff \t\r\n").startswith(("{", "[")):
        check_json(text.encode(errors="replace"), what, MAX_TEXT_VALUES)


def check_form_answer(answer: object) -> None:
    """A form takes JSON in a text, and a list as a text with commas."""
    texts = answer.values() if isinstance(answer, dict) else [answer]
    if sum(text.count(mark) for text in texts if isinstance(text, str) for mark in ",[{") > MAX_VALUES:
        raise JsonLimitError(f"The answer has more than {MAX_VALUES:,} commas and brackets. Send less at once.")
