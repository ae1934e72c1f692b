"""A parser for AWS's binary event stream, which gives one JSON document for each event.

The result does not depend on how the bytes were split.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import Any

from msgspec.json import encode

from tierline.foundation.models.transport.failures import ProviderFailure, parse_provider_error
from tierline.foundation.system.extras import require_extra

CONTENT_TYPE = "application/vnd.amazon.eventstream"
PRELUDE_BYTES = 12  # Bytes that open a frame: two lengths, and their checksum.


def starts_with_frame(data: bytes | bytearray) -> bool:
    return len(data) >= PRELUDE_BYTES and zlib.crc32(data[:8]) == int.from_bytes(data[8:PRELUDE_BYTES])


class AWSEventStreamParser:
    """Takes a stream in pieces and gives `{"<event type>": <payload>}` for each whole frame."""

    def __init__(self) -> None:
        require_extra("bedrock", "Reading Bedrock's event stream", "botocore")
        from botocore.eventstream import EventStreamBuffer, ParserError

        self._buffer = EventStreamBuffer()
        self._unparsed_bytes = 0
        # Only the checksums raise botocore's own error. Headers that make no sense raise the others.
        self._parse_errors = (ParserError, struct.error, LookupError, ValueError)

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        self._buffer.add_data(chunk)
        self._unparsed_bytes += len(chunk)
        while frame := self._next_frame():
            self._unparsed_bytes -= frame.prelude.total_length
            headers = frame.headers
            if headers.get(":message-type") in ("exception", "error"):
                name = headers.get(":exception-type") or headers.get(":error-code") or ""
                body = frame.payload or str(headers.get(":error-message", name)).encode()
                raise parse_provider_error(body, headers={"x-amzn-errortype": str(name)})
            yield b"{%b:%b}" % (encode(str(headers.get(":event-type", ""))), frame.payload or b"{}")

    def end(self) -> None:
        if self._unparsed_bytes:
            raise ProviderFailure("transport", "broke off in the middle of an event", connection_lost=True)

    def _next_frame(self) -> Any:
        try:
            return next(self._buffer, None)
        except self._parse_errors as error:
            raise ProviderFailure("transport", f"sent a corrupt event ({type(error).__name__})") from None
