"""`Journal`, the one writer of a session. Nothing is acted on, or shown to anyone, before it is stored.

`record` folds an event into the state at once, with no await between a check and its consequence. `flush` stores all
that has been recorded, in one transaction, and comes before every action.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from tierline.core import events as e
from tierline.core.errors import StoreError, UsageError, describe_error
from tierline.core.ledger import UsageLedger
from tierline.core.memory import MemoryStore
from tierline.core.records import (
    GENESIS_HASH,
    StoredRecord,
    decode_event,
    make_record,
    resumable_records,
    to_event,
    verified_records,
)
from tierline.core.signals import SignalMailbox
from tierline.core.store import InboxMessage, Lease, Store, check_keeps_tenant, ledger_of, mailbox_of, notes_of
from tierline.core.tenants import scoped_notes
from tierline.foundation.elicitation import cancel_elicitations
from tierline.foundation.text.redaction import SecretRedactor
from tierline.orchestration.state.forks import fork_event
from tierline.orchestration.state.session_state import SessionState

E = TypeVar("E", bound=e.Event)
log = logging.getLogger("tierline.warnings")


class Journal:
    def __init__(self, store: Store, lease: Lease, wakeup: asyncio.Event) -> None:
        self.state = SessionState()
        self.redactor = SecretRedactor()
        self.wakeup = wakeup  # Set when an inbox message may have come, and by the run for reasons of its own.
        self.on_stored: Callable[[list[StoredRecord]], None] = lambda records: None
        self._store = store
        self._lease = lease
        self._head = GENESIS_HASH
        self._records: list[StoredRecord] = []  # Recorded and not yet stored.
        self._taken: list[int] = []
        self._last_message = 0
        self._summarised: tuple[object, ...] = ()
        self._appending: list[asyncio.Future[None]] | None = None  # During an append, those that wait for its end.
        self._failure: StoreError | None = None
        self._seq_at_open = 0  # The events that were there already.

    @classmethod
    @asynccontextmanager
    async def open(cls, store: Store, session: str) -> AsyncIterator["Journal"]:
        """Hold a session, with its state folded. Raises `SessionBusyError` if another writer has it."""
        loop = asyncio.get_running_loop()
        wakeup = asyncio.Event()

        def on_message() -> None:
            with suppress(RuntimeError):  # The loop was closed under a run.
                loop.call_soon_threadsafe(wakeup.set)

        lease = await store.acquire(session, on_message)
        journal = cls(store, lease, wakeup)
        try:
            journal._fold(resumable_records(await store.read(session)))
            yield journal
        finally:
            with suppress(StoreError):  # What was stored stands, and the lease ends with the process.
                await store.release(lease)
        await journal.cancel_abandoned_elicitations()

    @property
    def notes(self) -> MemoryStore:
        return scoped_notes(notes_of(self._store), self.state.tenant)

    @property
    def ledger(self) -> UsageLedger:
        return ledger_of(self._store)

    @property
    def store(self) -> Store:
        """To read other sessions with. This one is written only through `record`."""
        return self._store

    @property
    def mailbox(self) -> SignalMailbox | None:
        return mailbox_of(self._store)

    def create(self, agent: str, owner: str | None, *, hosted: bool = False, tenant: str | None = None) -> None:
        check_keeps_tenant(self._store, tenant)
        self.redactor.tenant = tenant
        self.record(e.SessionCreated(self._lease.session, agent, os.urandom(16).hex(), owner, hosted, tenant))

    def fork(self, records: list[StoredRecord], actor: str, *, reapproved: bool) -> None:
        """Begin with the records of another session. They keep their hashes, which prove where they came from."""
        self._fold(records)
        self._records += records
        self.record(fork_event(self.state, self._lease.session, reapproved=reapproved), actor=actor)

    def record(self, event: E, path: str = "", actor: str = e.RUNTIME) -> E:
        """Add an event. Returns it as it will be read back: stamped, and with secrets redacted."""
        clean, payload = encode_event(event, self.redactor)
        stamped = msgspec.structs.replace(clean, seq=self.state.seq + 1, at=datetime.now(UTC), path=path, actor=actor)
        record = make_record(stamped, payload, self._head)
        try:
            self.state.apply(stamped, len(payload))
        except Exception as error:  # The state is half changed, and any later event would leave a gap in the chain.
            self._fail(failure := StoreError(f"A {event.type} event could not be applied: {describe_error(error)}"))
            raise failure from error
        self._head = record.hash
        self._records.append(record)
        return stamped

    def record_question(self, question: e.QuestionAsked, path: str) -> None:
        """Add a question, under the session's next id for one."""
        state = self.state
        stamps = {"id": state.next_question_id, "session": state.session, "owner": state.owner, "tenant": state.tenant}
        self.record(msgspec.structs.replace(question, **stamps), path)

    async def flush(self, *, sync: bool = False) -> None:
        """Store what has been recorded. With `sync`, it also survives a power cut."""
        while self._appending is not None:
            self._appending.append(turn := asyncio.get_running_loop().create_future())
            await turn
        self.raise_if_failed()
        if self._records or self._taken:
            await self._append()
        try:
            if sync:
                await self._store.sync()
        except StoreError as error:
            self._fail(error)
            raise

    @contextmanager
    def failing_with_store(self) -> Iterator[None]:
        """For other uses of the store. Its failure stops the run as a crash would, and is no error of a workflow's."""
        try:
            yield
        except StoreError as error:
            self._fail(error)
            raise

    def raise_if_failed(self) -> None:
        """Once a write has failed, nothing more can be stored."""
        if self._failure:
            raise self._failure

    async def take_inbox(self) -> bool:
        """Journal the commands that others have left, and flush. Returns whether there were any."""
        messages = await self._store.inbox(self._lease.session)
        fresh = [number for number in messages if number > self._last_message]
        for number in fresh:
            message = messages[number]
            event = _decode_inbox_message(message, self.state)
            if event and self.state.accepts(event):
                self.record(event, self.state.path_of(event), message.actor)
            self._taken.append(number)
            self._last_message = number
        await self.flush(sync=bool(fresh))
        return bool(fresh)

    async def repair_summary(self) -> None:
        """A summary that was damaged may say that the session is due, and would have it woken for ever."""
        listed = await self._store.summary(self._lease.session)
        summary = self.state.summary()
        if self.state.seq and listed and listed.due != summary.due:
            await self._store.append(self._lease, [], summary=summary)

    async def cancel_abandoned_elicitations(self) -> None:
        """Of the calls that ended during this hold, while they waited for an answer."""
        if self.state.abandoned_elicitations and not self._failure:
            await cancel_elicitations(
                asked for seq, asked in self.state.abandoned_elicitations if seq > self._seq_at_open
            )

    async def _append(self) -> None:
        records = self._records
        taken = self._taken
        waiting: list[asyncio.Future[None]] = []
        self._records = []
        self._taken = []
        self._appending = waiting
        state = self.state
        listing = (state.status, state.goal, state.schedule.hosted and state.schedule.due, *state.questions)
        summary = state.summary() if state.seq and listing != self._summarised else None
        try:
            await self._store.append(self._lease, records, taken=taken, summary=summary)
            self._summarised = listing
            self.on_stored(records)
        except asyncio.CancelledError:  # The next flush sends the same records again.
            self._records = records + self._records
            self._taken = taken + self._taken
            self._summarised = ()
            raise
        except BaseException as error:
            self._fail(error if isinstance(error, StoreError) else StoreError("The journal was interrupted."))
            raise
        finally:
            self._appending = None
            for turn in waiting:
                if not turn.done():
                    turn.set_result(None)

    def _fail(self, error: StoreError) -> None:
        """The state is now ahead of the store, so nothing more may be done on the strength of it."""
        self._failure = error
        self.wakeup.set()

    def _fold(self, records: Iterable[StoredRecord]) -> None:
        for record in verified_records(records):
            self.state.apply_record(record)
            self._head = record.hash
        self._seq_at_open = self.state.seq
        self.redactor.tenant = self.state.tenant


class _InboxAddress(msgspec.Struct):
    session_nonce: Any = None


def _decode_inbox_message(message: InboxMessage, state: SessionState) -> e.Event | None:
    """None if it was meant for a session that has been removed since, and whose id may now be another's.

    One that is damaged is dropped too, or it would fail every later command. That of a newer release has to wait.
    """
    kind = e.STORED_EVENT_TYPES.get(message.type)
    try:
        event = decode_event(message.type, message.version, message.payload)
    except StoreError as error:
        if kind is None or message.version > kind.version:
            raise
        log.warning("A command for session %s cannot be read, so it was dropped. %s", state.session, error)
        return None
    nonce = msgspec.json.decode(message.payload, type=_InboxAddress).session_nonce
    return event if state.seq and nonce in (None, state.nonce) else None


def verified_events(records: Iterable[StoredRecord]) -> Iterator[e.Event]:
    """A journal's events from its start, each checked against the chain."""
    return map(to_event, verified_records(records))


async def read_state(store: Store, session: str) -> SessionState:
    """Where a session stands, without holding it."""
    state = SessionState()
    for record in verified_records(await store.read(session)):
        state.apply_record(record)
    return state


def to_inbox_message(event: e.Event, actor: str, redactor: SecretRedactor, nonce: str | None = None) -> InboxMessage:
    """With a `nonce`, it counts only for the session that has that one."""
    fields = msgspec.json.decode(encode_event(event, redactor)[1])
    return InboxMessage(event.type, event.version, actor, msgspec.json.encode(fields | {"session_nonce": nonce}))


def encode_event(event: E, redactor: SecretRedactor) -> tuple[E, bytes]:
    """Return the event without secrets or text that UTF-8 cannot hold, and its payload.

    It is read back here, since an event that could not be would make its whole session unreadable.
    """
    try:
        with suppress(UnicodeEncodeError):
            payload = msgspec.json.encode(event)
            if not redactor.may_contain_secret(payload):
                msgspec.json.decode(payload, type=type(event))
                return event, payload
        payload = msgspec.json.encode(redactor.clean(event))
        return msgspec.json.decode(payload, type=type(event)), payload
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise UsageError(f"This {event.type} event cannot be recorded: {error}.") from None
