"""Keeps the start and the end of what a process prints, in memory that does not grow with it."""

import re
import threading

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PARTIAL_CHARACTER = re.compile(rb"(?:[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")
_WORD = 200  # Bytes. A cut moves this far to fall between words, since half a key would not be redacted.


class Output:
    """One thread adds, and others take."""

    def __init__(self, head: int, tail: int) -> None:
        self._head, self._tail = head, tail
        self._kept, self._dropped = bytearray(), 0
        self._lock = threading.Lock()

    def add(self, data: bytes) -> None:
        with self._lock:
            self._kept += data
            if (excess := len(self._kept) - self._head - self._tail) > 0:
                del self._kept[self._head : self._head + excess]
                self._dropped += excess

    def take(self, *, whole_lines: bool = False) -> str:
        """All that has come since the last time."""
        with self._lock:
            end = len(self._kept)
            if whole_lines:
                end = max(self._kept.rfind(b"\n"), self._kept.rfind(b"\r")) + 1
            elif partial := _PARTIAL_CHARACTER.search(self._kept, max(0, end - 3)):
                end = partial.start()
            if self._dropped and end <= self._head:
                return ""
            data, dropped = bytes(self._kept[:end]), self._dropped
            del self._kept[:end]
            self._dropped = 0
        if not dropped:
            return _text(data)
        head = data[: max(data.rfind(b"\n", 0, self._head) + 1, self._head - _WORD, 0)]
        line = data.find(b"\n", self._head, self._head + _WORD)
        tail = data[line + 1 if line >= 0 else self._head + _WORD :]
        gap = f"[{dropped + len(data) - len(head) - len(tail):,} bytes left out]"
        return "\n".join(filter(None, [_text(head).removesuffix("\n"), gap, _text(tail)]))


def _text(data: bytes) -> str:
    return _COLOUR.sub("", data.decode(errors="replace")).replace("\0", "\ufffd")
