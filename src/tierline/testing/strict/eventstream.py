"""Writes the frames of AWS's binary event stream: two lengths, their CRC, headers, a payload, and a CRC of it all."""

import json
import struct
import zlib
from typing import Any

_STRING = 7  # The type of a header's value.
_OVERHEAD = 16  # Bytes of the two lengths and the two CRCs.


def event(type: str, payload: dict[str, Any]) -> bytes:
    return _frame({":event-type": type, ":content-type": "application/json", ":message-type": "event"}, payload)


def exception(type: str, message: str) -> bytes:
    headers = {":exception-type": type, ":content-type": "application/json", ":message-type": "exception"}
    return _frame(headers, {"message": message})


def _frame(headers: dict[str, str], payload: dict[str, Any]) -> bytes:
    head = b"".join(_header(name.encode(), value.encode()) for name, value in headers.items())
    body = json.dumps(payload, ensure_ascii=False).encode()
    lengths = struct.pack(">II", _OVERHEAD + len(head) + len(body), len(head))
    return _with_crc(_with_crc(lengths) + head + body)


def _header(name: bytes, value: bytes) -> bytes:
    return bytes([len(name)]) + name + struct.pack(">BH", _STRING, len(value)) + value


def _with_crc(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
