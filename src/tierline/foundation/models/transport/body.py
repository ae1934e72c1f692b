"""A response is read for what it is, not for what its Content-Type says: events, or one JSON document."""

import codecs
from collections.abc import Callable

from tierline.foundation.models.transport.faults import Fault, reported
from tierline.foundation.models.transport.sse import EventParser

MAX_REPLY = 64 << 20  # Bytes of one response, framing included.

# Takes one JSON document, and returns whether the reply is now complete.
Take = Callable[[bytes], bool]


class Body:
    """The body of a 200, fed in pieces of any size."""

    def __init__(self, take: Take) -> None:
        self.done = False
        self._take = take
        self._size = 0
        self._held = bytearray()  # Until the first character shows what this is. After that, all of a document.
        self._parser: EventParser | None = None
        self._whole = False

    def feed(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size > MAX_REPLY:
            raise Fault("request", f"sent more than {MAX_REPLY >> 20} MiB, so the reply was dropped", "Set max_tokens.")
        if self._parser is None:
            self._held += chunk
            if self._whole or not (first := chunk.lstrip(codecs.BOM_UTF8 + b" \t\r\n")[:1]):
                return
            self._whole = first in b"{[<"
            if self._whole:
                return
            self._parser, chunk = EventParser(), bytes(self._held)
        for name, data in self._parser.feed(chunk):
            if self.done:
                return
            if name == b"error":
                raise reported(data)
            if name != b"ping" and data.strip():
                self.done = self._take(data)

    def end(self) -> None:
        if not self._whole:
            try:
                # The standard drops an event that no blank line ends, but servers end their last so.
                self.feed(b"\n\n")
            except Fault as fault:
                fault.of_the_line = fault.status is None and fault.kind == "transport"  # It was cut short.
                raise
            return
        document = bytes(self._held.removeprefix(codecs.BOM_UTF8).strip())
        if document.startswith(b"<"):
            raise Fault("request", "answered with a web page", "Check the base URL: as a rule it ends in /v1.")
        self._take(document)
