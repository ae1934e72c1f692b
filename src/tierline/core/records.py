"""The stored form of an event. Each hash covers the one before it, so no record can change unnoticed.

The hash takes in a salted digest of the payload and not the payload itself. So a payload can be erased while the
chain still verifies, and what is left does not let anyone test guesses at it.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple, TypeVar, cast

import msgspec
from msgspec.structs import replace

from tierline.core.errors import StoreError
from tierline.core.events import EPOCH, STORED_EVENT_TYPES, Event, SessionErased, SessionForked

E = TypeVar("E", bound=Event)
GENESIS_HASH = bytes(32)
_SALT = 16
_LATEST = 1 << 57  # In the year 6536. Much later, and it could not be shown as a date.
MICROSECOND = timedelta(microseconds=1)


class StoredRecord(NamedTuple):
    """An event as a store keeps it. A store returns each field exactly as it was given.

    Attributes:
        seq, type, version, path, actor: As in `Event`.
        at: Microseconds since 1970, UTC.
        payload: The event's own fields as JSON, or None once it is erased.
        salt: Random bytes or, once the payload is erased, its salted digest.
        hash: Covers this record and the one before it, so that no change goes unnoticed.

    Example:
        for record in await store.read("ticket-7"):
            print(record.seq, record.type, record.time)
    """

    seq: int
    type: str
    version: int
    at: int
    path: str
    actor: str
    payload: bytes | None
    salt: bytes
    hash: bytes

    @property
    def time(self) -> datetime:
        """Its `at`, as a time in UTC."""
        return EPOCH + self.at * MICROSECOND

    def erased(self) -> "StoredRecord":
        """A copy without the payload, with which the journal still verifies."""
        return self._replace(payload=None, salt=_digest(self.payload, self.salt))


class ChainDefect(NamedTuple):
    seq: int
    description: str  # Ends the sentence "Event 7 ...".


def make_record(event: Event, payload: bytes, previous: bytes) -> StoredRecord:
    """Chain an event, whose envelope is filled in, to the hash of the one before it."""
    envelope = (event.seq, event.type, event.version, (event.at - EPOCH) // MICROSECOND, event.path, event.actor)
    salt = os.urandom(_SALT)
    return tuple.__new__(StoredRecord, (*envelope, payload, salt, _hash(previous, envelope, payload, salt)))


def first_defect(records: Sequence[StoredRecord]) -> ChainDefect | None:
    """The first place where a whole journal is not as it was written. An erasure that is on the record is no flaw."""
    previous = GENESIS_HASH
    erased = len(records) - 1 if records and records[-1].type == SessionErased.type else 0
    for seq, record in enumerate(records, 1):
        if record.seq != seq or not is_chained_to(previous, record):
            return ChainDefect(seq, _describe_defect(records, seq, previous))
        if record.payload is None and seq > erased:
            return ChainDefect(seq, "was emptied, and no erasure accounts for that")
        if record.payload is not None and seq <= erased:
            return ChainDefect(seq, "has content, though the journal says that it was erased")
        previous = record.hash
    return None


def verified_records(records: Iterable[StoredRecord]) -> Iterator[StoredRecord]:
    """Yield a journal's records from its start, and raise at the first that is not as it was written."""
    records = list(records)
    _refuse_erased(records)
    flaw = first_defect(records)
    yield from records[: flaw.seq - 1] if flaw else records
    if flaw:
        way_on = f" Those before it are sound: fork the session at {flaw.seq - 1} to go on from there."
        raise StoreError(f"Event {flaw.seq} of this session {flaw.description}.{way_on if flaw.seq > 1 else ''}")


def session_id_of(records: Sequence[StoredRecord]) -> str | None:
    """The id of the session that a sound journal belongs to, by its own account."""
    naming = next((record for record in reversed(records) if record.type.startswith("session.")), None)
    return getattr(to_event(naming), "session", None) if naming else None


def erasure_event(records: Sequence[StoredRecord]) -> SessionErased | None:
    """The event that ends a sound journal whose content was erased."""
    if not records or records[-1].type != SessionErased.type or first_defect(records):
        return None
    return cast(SessionErased, to_event(records[-1]))


def import_event(records: Sequence[StoredRecord]) -> SessionForked | None:
    """The event that ends a journal which was imported only to be read."""
    if records and records[-1].type == SessionForked.type:
        with suppress(StoreError):  # Damage is for `verified` to report, with the way round it.
            event = cast(SessionForked, to_event(records[-1]))
            return event if event.imported else None
    return None


def resumable_records(records: Sequence[StoredRecord]) -> Sequence[StoredRecord]:
    """Return a journal's records, unless it is one that nothing may go on from."""
    _refuse_erased(records)
    if event := import_event(records):
        raise StoreError(
            f"Session {event.session} was imported to be read, so it cannot go on. If you trust its file as you "
            "would a program: tierline import FILE --trust --session NEW"
        )
    return records


def count_copied_events(records: Sequence[StoredRecord]) -> int:
    """How many of a sound journal's events are copies of another session's. An import under its own id has none."""
    if event := erasure_event(records):
        return event.copied
    forks = (cast(SessionForked, to_event(record)) for record in reversed(records) if record.type == SessionForked.type)
    return next((fork.seq - 1 for fork in forks if fork.parent != fork.session), 0)


def to_event(record: StoredRecord) -> Event:
    seq, type, version, at, path, actor, payload, _, _ = record
    if payload is None:
        raise StoreError(f"The content of event {seq} was erased, so this session cannot go on.")
    return replace(
        decode_event(type, version, payload), seq=seq, at=EPOCH + timedelta(0, 0, at), path=path, actor=actor
    )


def decode_event(type: str, version: int, payload: bytes) -> Event:
    kind = STORED_EVENT_TYPES.get(type)
    if kind is None or version > kind.version:
        raise StoreError(f"A newer Tierline wrote this session ({type}, version {version}). Upgrade to open it.")
    try:
        return msgspec.json.decode(payload, type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise StoreError(f"This session has a {type} event that Tierline did not write ({error}).") from None


def with_envelope(event: E, seq: int, at: datetime, path: str, actor: str) -> E:
    return replace(event, seq=seq, at=at, path=path, actor=actor)


def _refuse_erased(records: Sequence[StoredRecord]) -> None:
    if event := erasure_event(records):
        raise StoreError(
            f"Session {event.session} was erased by {event.actor} on {event.at:%Y-%m-%d} ({event.reason}), so it "
            "cannot be read or go on. Start a session with another id."
        )


def is_chained_to(previous: bytes, record: StoredRecord) -> bool:
    # Unless the salt's length is fixed, bytes could move between it and the payload, and the hash would not change.
    sized = len(record.salt) == (len(GENESIS_HASH) if record.payload is None else _SALT)
    dated = type(record.at) is type(record.version) is int and 0 <= record.at < _LATEST
    return sized and dated and record.hash == _hash(previous, record[:6], record.payload, record.salt)


def _describe_defect(records: Sequence[StoredRecord], seq: int, previous: bytes) -> str:
    """What became of the event that belongs at `seq`."""
    for place, record in enumerate(records[seq - 1 :], seq):
        if is_chained_to(previous, record._replace(seq=seq)):
            return "was changed" if place == seq else "was moved"
    return "was changed" if records[seq - 1].seq == seq else "was removed"


def _digest(payload: bytes | None, salt: bytes) -> bytes:
    return salt if payload is None else hashlib.sha256(salt + payload).digest()


def _hash(previous: bytes, envelope: tuple[object, ...], payload: bytes | None, salt: bytes) -> bytes:
    return hashlib.sha256(previous + _digest(payload, salt) + msgspec.json.encode(envelope)).digest()
