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

    def __init__(self, on_data: JsonDocumentHandler, content_type: str = "") -> None:
        self.done = False
        self._on_data = on_data
        self._size = 0
        self._buffer = bytearray()  # Until the first character shows what this is. After that, all of a document.
        self._sse: SSEParser | None = None
        self._frames: aws_eventstream.AWSEventStreamParser | None = None
        self._declares_frames = content_type == aws_eventstream.CONTENT_TYPE
        self._is_document = False

    def feed(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size > MAX_REPLY:
            description = f"sent more than {MAX_REPLY >> 20} MiB, so the reply was dropped"
            raise ProviderFailure("request", description, "Set max_tokens.")
        if self._sse is None and self._frames is None:
            self._buffer += chunk
            if self._is_document or not self._detect_format(chunk):
                return
            chunk = bytes(self._buffer)
        if self._frames:
            for document in self._frames.feed(chunk):
                self.done = self.done or self._on_data(document)
                if self.done:
                    return
        elif self._sse:
            self._feed_events(self._sse, chunk)

    def _detect_format(self, chunk: bytes) -> bool:
        """Choose a parser, if the body has events and enough of it has come to show which kind."""
        may_be_frame = self._buffer.startswith(b"\0")
        if may_be_frame and len(self._buffer) < aws_eventstream.PRELUDE_BYTES and not self._declares_frames:
            return False
        if aws_eventstream.starts_with_frame(self._buffer):
            self._frames = aws_eventstream.AWSEventStreamParser()
            return True
        if not (first := chunk.lstrip(codecs.BOM_UTF8 + b" \t\r\n")[:1]):
            return False
        if first in b"{[<" and not may_be_frame:
            self._is_document = True
        elif self._declares_frames:
            self._frames = aws_eventstream.AWSEventStreamParser()
        else:
            self._sse = SSEParser()
        return not self._is_document

    def _feed_events(self, parser: SSEParser, chunk: bytes) -> None:
        for name, data in parser.feed(chunk):
            if self.done:
                return
            if name == b"error":
                raise parse_provider_error(data)
            if name != b"ping" and data.strip():
                self.done = self._on_data(data)

    def end(self) -> None:
        if self._frames:
            self._frames.end()
            return
        if not self._is_document:
            try:
                # The standard drops an event that no blank line ends, but servers end their last so.
                self.feed(b"\n\n")
            except ProviderFailure as failure:
                failure.connection_lost = failure.status is None and failure.kind == "transport"  # It was cut short.
                raise
            return
        document = bytes(self._buffer.removeprefix(codecs.BOM_UTF8).strip())
        if document.startswith(b"<"):
            advice = "Check the base URL: as a rule it ends in /v1."
            raise ProviderFailure("request", "answered with a web page", advice)
        self._on_data(document)
