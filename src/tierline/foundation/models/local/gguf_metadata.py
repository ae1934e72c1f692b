"""Reads the metadata at the head of a GGUF file. `gguf.GGUFReader` spends seconds on a large vocabulary."""

import struct
from pathlib import Path
from typing import Any, BinaryIO

_SCALAR_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_UINT32 = 4
_STRING = 8
_ARRAY = 9
_UINT64 = 10


def read_gguf_metadata(path: Path) -> dict[str, Any]:
    """Raises ValueError if the file is cut short or is not GGUF."""
    with path.open("rb") as file:
        try:
            *_, count = struct.unpack("<4sIQQ", file.read(24))
            return {_read_value(file, _STRING): _read_value(file, _read_value(file, _UINT32)) for _ in range(count)}
        except (struct.error, KeyError, OverflowError, MemoryError):
            raise ValueError("its header is damaged") from None


def _read_value(file: BinaryIO, kind: int) -> Any:
    if kind == _STRING:
        return file.read(_read_value(file, _UINT64)).decode(errors="replace")
    if kind == _ARRAY:
        item = _read_value(file, _UINT32)
        return [_read_value(file, item) for _ in range(_read_value(file, _UINT64))]
    layout = f"<{_SCALAR_FORMATS[kind]}"
    return struct.unpack(layout, file.read(struct.calcsize(layout)))[0]
