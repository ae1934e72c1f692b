"""Counts the values in a JSON document without parsing it, in a few passes and with no memory per value."""

from typing import NamedTuple

_PIECE_BYTES = 1 << 20  # Splitting makes an object for each string, so only so much is split at a time.


class JsonSize(NamedTuple):
    values: int = 0
    keys: int = 0
    containers: int = 0  # The values that are lists or objects.

    def plus(self, text: bytes) -> "JsonSize":
        """With the punctuation of `text` counted in. Unless its strings were taken out, that is an upper bound."""
        containers = text.count(b"[") + text.count(b"{")
        return JsonSize(
            values=self.values + text.count(b",") + containers,
            keys=self.keys + text.count(b":"),
            containers=self.containers + containers,
        )


def without_escapes(data: bytes) -> bytes:
    """JSON in UTF-8, such that every quote that is left begins or ends a string."""
    return data.replace(b"\\\\", b"").replace(b'\\"', b"")


def without_strings(unescaped: bytes) -> bytes:
    """The punctuation, numbers and constants in what `without_escapes` gave."""
    kept = []
    quotes = 0
    for start in range(0, len(unescaped), _PIECE_BYTES):
        parts = unescaped[start : start + _PIECE_BYTES].split(b'"')
        kept.append(b"".join(parts[quotes % 2 :: 2]))
        quotes += len(parts) - 1
    return b"".join(kept)
