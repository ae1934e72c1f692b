"""Encodes records as one binary array for each column. With psycopg's own lists, encoding dominates an append."""

import struct
from collections.abc import Sequence

from psycopg import abc, adapt, postgres, pq

from tierline.core.records import StoredRecord

_INT4, _INT8, _TEXT, _BYTEA = (postgres.types[name].oid for name in ("int4", "int8", "text", "bytea"))
_HEAD = struct.Struct("!iiIii")
_INT = struct.Struct("!i")
_BIGINT = struct.Struct("!q")
_NULL = _INT.pack(-1)


class BinaryArray(bytes):
    """As Postgres's `array_recv` reads it."""


class BinaryArrayDumper(adapt.Dumper):
    """It names no type, so the statement's cast does."""

    format = pq.Format.BINARY

    def dump(self, obj: BinaryArray) -> bytes:
        return obj


class LenientTextLoader(adapt.Loader):
    """One damaged value must not fail a statement that reads many sessions' rows."""

    format = pq.Format.BINARY

    def load(self, data: abc.Buffer) -> str:
        return str(data, errors="replace")


def record_columns(records: Sequence[StoredRecord]) -> dict[str, BinaryArray]:
    return {
        "seq": bigint_array([record.seq for record in records]),
        "type": _encode_array(_TEXT, [record.type.encode() for record in records]),
        "version": _encode_array(_INT4, [_INT.pack(record.version) for record in records]),
        "at": bigint_array([record.at for record in records]),
        "path": bytea_array([record.path.encode(errors="surrogatepass") for record in records]),
        "actor": bytea_array([record.actor.encode(errors="surrogatepass") for record in records]),
        "payload": bytea_array([record.payload for record in records]),
        "salt": bytea_array([record.salt for record in records]),
        "hash": bytea_array([record.hash for record in records]),
    }


def bigint_array(numbers: Sequence[int]) -> BinaryArray:
    return _encode_array(_INT8, [_BIGINT.pack(number) for number in numbers])


def bytea_array(items: Sequence[bytes | None]) -> BinaryArray:
    return _encode_array(_BYTEA, items)


def _encode_array(element: int, items: Sequence[bytes | None]) -> BinaryArray:
    parts = [_HEAD.pack(1, None in items, element, len(items), 1)]  # One dimension, which counts from 1.
    for item in items:
        if item is None:
            parts.append(_NULL)
        else:
            parts += (_INT.pack(len(item)), item)
    return BinaryArray(b"".join(parts))
