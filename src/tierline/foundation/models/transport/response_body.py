"""Parses a response body as server-sent events, AWS binary frames or one JSON document.

The format is detected from the bytes, and not taken on trust from the Content-Type.
"""

import codecs
from collections.abc import Callable

from tierline.foundation.models.transport import aws_eventstream
from tierline.foundation.models.transport.failures import ProviderFailure, parse_provider_error
from tierline.foundation.models.transport.sse import SSEParser

MAX_REPLY = 64 << 20  # Bytes of one response, framing included.

# Takes one JSON document, and returns whether the reply is now complete.
JsonDocumentHandler = Callable[[bytes], bool]


class ResponseBodyParser:
    """The body of a 200, fed in pieces of any size."""

    def __init__(self, take: JsonDocumentHandler, content_type: str = "") -> None:
        self.done = False
        self._take = take
        self._size = 0
        self._held = bytearray()  # Until the first character shows what this is. After that, all of a document.
        self._parser: SSEParser | None = None
        self._frames: aws_eventstream.AWSEventStreamParser | None = None
        self._said_to_be_frames = content_type == aws_eventstream.CONTENT_TYPE
        self._whole = False

    def feed(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size > MAX_REPLY:
            raise ProviderFailure(
                "request", f"sent more than {MAX_REPLY >> 20} MiB, so the reply was dropped", "Set max_tokens."
            )
        if self._parser is None and self._frames is None:
            self._held += chunk
            if self._whole or not self._recognise(chunk):
                return
            chunk = bytes(self._held)
        if self._frames:
            for document in self._frames.feed(chunk):
                self.done = self.done or self._take(document)
                if self.done:
                    return
        elif self._parser:
            self._feed_events(self._parser, chunk)

    def _recognise(self, chunk: bytes) -> bool:
        """Choose a parser, if the body has events and enough of it has come to show which kind."""
        if (
            self._held.startswith(b"\0")
            and len(self._held) < aws_eventstream.PRELUDE_BYTES
            and not self._said_to_be_frames
        ):
            return False
        if aws_eventstream.starts_with_frame(self._held):
            self._frames = aws_eventstream.AWSEventStreamParser()
            return True
        if not (first := chunk.lstrip(codecs.BOM_UTF8 + b" \t\r\n")[:1]):
            return False
        if first in b"{[<" and not self._held.startswith(b"\0"):
            self._whole = True
        elif self._said_to_be_frames:
            self._frames = aws_eventstream.AWSEventStreamParser()
        else:
            self._parser = SSEParser()
        return not self._whole

    def _feed_events(self, parser: SSEParser, chunk: bytes) -> None:
        for name, data in parser.feed(chunk):
            if self.done:
                return
            if name == b"error":
                raise parse_provider_error(data)
            if name != b"ping" and data.strip():
                self.done = self._take(data)

    def end(self) -> None:
        if self._frames:
            self._frames.end()
            return
        if not self._whole:
            try:
                # The standard drops an event that no blank line ends, but servers end their last so.
                self.feed(b"\n\n")
            except ProviderFailure as fault:
                fault.of_the_line = fault.status is None and fault.kind == "transport"  # It was cut short.
                raise
            return
        document = bytes(self._held.removeprefix(codecs.BOM_UTF8).strip())
        if document.startswith(b"<"):
            raise ProviderFailure(
                "request", "answered with a web page", "Check the base URL: as a rule it ends in /v1."
            )
        self._take(document)
