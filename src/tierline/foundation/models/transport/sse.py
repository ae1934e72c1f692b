"""A parser for server-sent events, as the HTML standard defines them.

The result does not depend on how the bytes were split. `id` and `retry` serve only to reconnect, which a POST cannot
do, so they are skipped like comments.
"""

import codecs


class SSEParser:
    """Takes a stream in pieces and gives the name and data of each whole event."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []  # The line that has not ended yet.
        self._data: list[bytes] = []
        self._name = b""
        self._after_cr = False
        self._first = True

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        if self._after_cr and chunk:
            chunk = chunk.removeprefix(b"\n")
            self._after_cr = False
        if b"\r" in chunk:
            self._after_cr = chunk.endswith(b"\r")
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0] = b"".join((*self._partial, lines[0]))
            self._partial.clear()
            if self._first:
                lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
                self._first = False
        self._partial.append(rest)

        events = []
        data = self._data
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data":
                data.append(value.removeprefix(b" "))
            elif not line:
                if data:
                    events.append((self._name, b"\n".join(data)))
                    data.clear()
                self._name = b""
            elif field == b"event":
                self._name = value.removeprefix(b" ")
            elif field in (b"error", b'{"error"'):  # Not in the standard, but how some servers break off.
                events.append((b"error", value if field == b"error" else line))
        return events
