"""The stored form of an event. Each hash covers the one before it, so no record can change unnoticed.

The hash takes in a salted digest of the payload and not the payload itself. So a payload can be erased while the
chain still verifies, and what is left does not let anyone test guesses at it.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple, cast

import msgspec
from msgspec.structs import replace

from tierline.core.errors import StoreError
from tierline.core.events import EPOCH, STORED, Event, SessionErased, SessionForked

GENESIS = bytes(32)
_SALT = 16
_LATEST = 1 << 57  # In the year 6536. Much later, and it could not be shown as a date.
MICROSECOND = timedelta(microseconds=1)


class Record(NamedTuple):
    seq: int
    type: str
    version: int
    at: int  # Microseconds since 1970, UTC.
    path: str
    actor: str
    payload: bytes | None  # JSON, or None once erased.
    salt: bytes  # Once the payload is erased, its salted digest.
    hash: bytes

    @property
    def time(self) -> datetime:
        return EPOCH + self.at * MICROSECOND

    def erased(self) -> "Record":
        return self._replace(payload=None, salt=_digest(self.payload, self.salt))


class Flaw(NamedTuple):
    seq: int
    fate: str  # Ends the sentence "Event 7 ...".


def seal(event: Event, payload: bytes, previous: bytes) -> Record:
    """Chain an event, whose envelope is filled in, to the hash of the one before it."""
    envelope = (event.seq, event.type, event.version, (event.at - EPOCH) // MICROSECOND, event.path, event.actor)
    salt = os.urandom(_SALT)
    return tuple.__new__(Record, (*envelope, payload, salt, _hash(previous, envelope, payload, salt)))


def first_flaw(records: Sequence[Record]) -> Flaw | None:
    """The first place where a whole journal is not as it was written. An erasure that is on the record is no flaw."""
    previous = GENESIS
    erased = len(records) - 1 if records and records[-1].type == SessionErased.type else 0
    for seq, record in enumerate(records, 1):
        if record.seq != seq or not follows(previous, record):
            return Flaw(seq, _fate(records, seq, previous))
        if record.payload is None and seq > erased:
            return Flaw(seq, "was emptied, and no erasure accounts for that")
        if record.payload is not None and seq <= erased:
            return Flaw(seq, "has content, though the journal says that it was erased")
        previous = record.hash
    return None


def verified(records: Iterable[Record]) -> Iterator[Record]:
    """Yield a journal's records from its start, and raise at the first that is not as it was written."""
    records = list(records)
    _refuse_erased(records)
    flaw = first_flaw(records)
    yield from records[: flaw.seq - 1] if flaw else records
    if flaw:
        way_on = f" Those before it are sound: fork the session at {flaw.seq - 1} to go on from there."
        raise StoreError(f"Event {flaw.seq} of this session {flaw.fate}.{way_on if flaw.seq > 1 else ''}")


def owner(records: Sequence[Record]) -> str | None:
    """The id of the session that a sound journal belongs to, by its own account."""
    naming = next((record for record in reversed(records) if record.type.startswith("session.")), None)
    return getattr(unseal(naming), "session", None) if naming else None


def erasure(records: Sequence[Record]) -> SessionErased | None:
    """The event that ends a sound journal whose content was erased."""
    if not records or records[-1].type != SessionErased.type or first_flaw(records):
        return None
    return cast(SessionErased, unseal(records[-1]))


def imported(records: Sequence[Record]) -> SessionForked | None:
    """The event that ends a journal which was imported only to be read."""
    if records and records[-1].type == SessionForked.type:
        with suppress(StoreError):  # Damage is for `verified` to report, with the way round it.
            event = cast(SessionForked, unseal(records[-1]))
            return event if event.imported else None
    return None


def live(records: Sequence[Record]) -> Sequence[Record]:
    """Return a journal's records, unless it is one that nothing may go on from."""
    _refuse_erased(records)
    if event := imported(records):
        raise StoreError(
            f"Session {event.session} was imported to be read, so it cannot go on. If you trust its file as you "
            "would a program: tierline import FILE --trust --session NEW"
        )
    return records


def copied(records: Sequence[Record]) -> int:
    """How many of a sound journal's events are copies of another session's. An import under its own id has none."""
    if event := erasure(records):
        return event.copied
    forks = (cast(SessionForked, unseal(record)) for record in reversed(records) if record.type == SessionForked.type)
    return next((fork.seq - 1 for fork in forks if fork.parent != fork.session), 0)


def unseal(record: Record) -> Event:
    seq, type, version, at, path, actor, payload, _, _ = record
    if payload is None:
        raise StoreError(f"The content of event {seq} was erased, so this session cannot go on.")
    return replace(decode(type, version, payload), seq=seq, at=EPOCH + timedelta(0, 0, at), path=path, actor=actor)


def decode(type: str, version: int, payload: bytes) -> Event:
    kind = STORED.get(type)
    if kind is None or version > kind.version:
        raise StoreError(f"A newer Tierline wrote this session ({type}, version {version}). Upgrade to open it.")
    try:
        return msgspec.json.decode(payload, type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise StoreError(f"This session has a {type} event that Tierline did not write ({error}).") from None


def stamp(event: Event, seq: int, at: datetime, path: str, actor: str) -> Event:
    return replace(event, seq=seq, at=at, path=path, actor=actor)


def _refuse_erased(records: Sequence[Record]) -> None:
    if event := erasure(records):
        raise StoreError(
            f"Session {event.session} was erased by {event.actor} on {event.at:%Y-%m-%d} ({event.reason}), so it "
            "cannot be read or go on. Start a session with another id."
        )


def follows(previous: bytes, record: Record) -> bool:
    # Unless the salt's length is fixed, bytes could move between it and the payload, and the hash would not change.
    sized = len(record.salt) == (len(GENESIS) if record.payload is None else _SALT)
    dated = type(record.at) is type(record.version) is int and 0 <= record.at < _LATEST
    return sized and dated and record.hash == _hash(previous, record[:6], record.payload, record.salt)


def _fate(records: Sequence[Record], seq: int, previous: bytes) -> str:
    """What became of the event that belongs at `seq`."""
    for place, record in enumerate(records[seq - 1 :], seq):
        if follows(previous, record._replace(seq=seq)):
            return "was changed" if place == seq else "was moved"
    return "was changed" if records[seq - 1].seq == seq else "was removed"


def _digest(payload: bytes | None, salt: bytes) -> bytes:
    return salt if payload is None else hashlib.sha256(salt + payload).digest()


def _hash(previous: bytes, envelope: tuple[object, ...], payload: bytes | None, salt: bytes) -> bytes:
    return hashlib.sha256(previous + _digest(payload, salt) + msgspec.json.encode(envelope)).digest()
