"""The encoder of AWS event stream frames: two lengths, their CRC, headers, a payload, and a CRC of it all."""

import json
import struct
import zlib
from typing import Any

_STRING_HEADER_TYPE = 7
_FRAME_OVERHEAD_BYTES = 16  # The two lengths and the two CRCs.


def event_frame(type: str, payload: dict[str, Any]) -> bytes:
    return _encode_frame({":event-type": type, ":content-type": "application/json", ":message-type": "event"}, payload)


def exception_frame(type: str, message: str) -> bytes:
    headers = {":exception-type": type, ":content-type": "application/json", ":message-type": "exception"}
    return _encode_frame(headers, {"message": message})


def _encode_frame(headers: dict[str, str], payload: dict[str, Any]) -> bytes:
    head = b"".join(_encode_header(name.encode(), value.encode()) for name, value in headers.items())
    body = json.dumps(payload, ensure_ascii=False).encode()
    lengths = struct.pack(">II", _FRAME_OVERHEAD_BYTES + len(head) + len(body), len(head))
    return _with_crc(_with_crc(lengths) + head + body)


def _encode_header(name: bytes, value: bytes) -> bytes:
    return bytes([len(name)]) + name + struct.pack(">BH", _STRING_HEADER_TYPE, len(value)) + value


def _with_crc(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
