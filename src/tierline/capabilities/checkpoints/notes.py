"""The small files beside the shadow's contents. Each is there whole or not at all, and can name any path."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


def save(file: Path, value: object) -> None:
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = file.with_name(f"{os.urandom(8).hex()}.tmp")
    try:
        draft.write_bytes(msgspec.msgpack.encode(value))
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def load(file: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.msgpack.decode(file.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None


def joined(paths: Iterable[str]) -> bytes:
    """Bytes, since a file's name need not be UTF-8."""
    return os.fsencode("\0".join(paths))


def split(paths: bytes) -> list[str]:
    return os.fsdecode(paths).split("\0") if paths else []
