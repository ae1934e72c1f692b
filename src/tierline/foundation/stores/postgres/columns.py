"""Records as one binary array for each column. Left to psycopg, lists cost more than all the rest of an append."""

import struct
from collections.abc import Sequence

from psycopg import abc, adapt, postgres, pq

from tierline.core.records import Record

_INT4, _INT8, _TEXT, _BYTEA = (postgres.types[name].oid for name in ("int4", "int8", "text", "bytea"))
_HEAD, _INT, _BIGINT = struct.Struct("!iiIii"), struct.Struct("!i"), struct.Struct("!q")
_NULL = _INT.pack(-1)


class Array(bytes):
    """As Postgres's `array_recv` reads it."""


class ArrayDumper(adapt.Dumper):
    """It names no type, so the statement's cast does."""

    format = pq.Format.BINARY

    def dump(self, obj: Array) -> bytes:
        return obj


class LenientTextLoader(adapt.Loader):
    """One damaged value must not fail a statement that reads many sessions' rows."""

    format = pq.Format.BINARY

    def load(self, data: abc.Buffer) -> str:
        return str(data, errors="replace")


def columns(records: Sequence[Record]) -> dict[str, Array]:
    return {
        "seq": bigints([record.seq for record in records]),
        "type": _array(_TEXT, [record.type.encode() for record in records]),
        "version": _array(_INT4, [_INT.pack(record.version) for record in records]),
        "at": bigints([record.at for record in records]),
        "path": byteas([record.path.encode(errors="surrogatepass") for record in records]),
        "actor": byteas([record.actor.encode(errors="surrogatepass") for record in records]),
        "payload": byteas([record.payload for record in records]),
        "salt": byteas([record.salt for record in records]),
        "hash": byteas([record.hash for record in records]),
    }


def bigints(numbers: Sequence[int]) -> Array:
    return _array(_INT8, [_BIGINT.pack(number) for number in numbers])


def byteas(items: Sequence[bytes | None]) -> Array:
    return _array(_BYTEA, items)


def _array(element: int, items: Sequence[bytes | None]) -> Array:
    parts = [_HEAD.pack(1, None in items, element, len(items), 1)]  # One dimension, which counts from 1.
    for item in items:
        parts += (_NULL,) if item is None else (_INT.pack(len(item)), item)
    return Array(b"".join(parts))
