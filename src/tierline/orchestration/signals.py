"""Builds signals, and settles what a store's mailbox has assigned by what the sessions' journals say.

An assignment stands until the journal has the signal, or shows that its wait will never take it. So anyone may settle
one at any time, and no signal reaches two waits. A stored signal's `id` is the `key` of its event.
"""

import os
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import cast

from msgspec.structs import replace

from tierline.core import limits
from tierline.core.errors import StoreError, UsageError
from tierline.core.events import Event, SignalReceived, WaitStarted
from tierline.core.json_values import as_text, checked_json_value, checked_name, digest
from tierline.core.records import decode_event, erasure_event, first_defect
from tierline.core.signals import SignalMailbox, SignalWaiter, StoredSignal
from tierline.core.store import Store
from tierline.orchestration.journal import read_state
from tierline.orchestration.state.session_state import SessionState

# Is given an assigned signal whose wait is open, with its event and its session's state. Returns the state after it.
SignalOffer = Callable[[StoredSignal, SignalReceived, SessionState], Awaitable[SessionState]]


def new_signal(name: str, value: object, key: object) -> SignalReceived:
    name = checked_name(name, "A signal's name")
    value = checked_json_value(value, "The signal's value")
    if len(as_text(value)) > limits.MAX_SIGNAL_CHARS:
        raise UsageError(f"A signal's value may have {limits.MAX_SIGNAL_CHARS:,} characters as JSON. Send a reference.")
    key = os.urandom(16).hex() if key is None else checked_name(str(key) if type(key) is int else key, "A signal's key")
    now = datetime.now(UTC)
    expires = now + timedelta(days=limits.SIGNAL_RETENTION_DAYS)
    return SignalReceived(name, value, digest((name, key)), now, expires, digest(name))


def mailbox_address(tenant: str | None, name: str) -> str:
    return digest((tenant, digest(name)))


def address_of_wait(state: SessionState, wait: WaitStarted) -> str:
    return digest((state.tenant, wait.name_digest))


def waiter_of(state: SessionState, path: str) -> SignalWaiter:
    return SignalWaiter(state.session, state.nonce, path)


async def leave_mailbox(mailbox: SignalMailbox, state: SessionState, wait: WaitStarted, last: Event) -> None:
    """For a wait that the stored event `last` has ended. Its signal is marked first, or it would be free again."""
    address = address_of_wait(state, wait)
    if isinstance(last, SignalReceived) and last.wait:
        await mailbox.mark_delivered(address, last.key)
    await mailbox.remove_waiter(address, waiter_of(state, wait.path))


async def settle_assignments(
    store: Store, mailbox: SignalMailbox, address: str, offer: SignalOffer, held: SessionState | None = None
) -> None:
    """Offer each assigned signal to its wait, and pass on those whose wait has ended. `held` is the caller's own."""
    unsettled: set[StoredSignal] = set()
    while assigned := [one for one in await mailbox.assign(address, datetime.now(UTC)) if one not in unsettled]:
        for signal in assigned:
            assert signal.waiter
            assert signal.payload
            is_own = held is not None and held.session == signal.waiter.session
            state = held if held and is_own else await _state_of(store, signal.waiter.session)
            event = _addressed(signal.payload, signal.waiter)
            if _is_open(state, signal.waiter, event) and event.key not in state.signals.keys:
                state = await offer(signal, event, state)
            is_taken = state.nonce == signal.waiter.nonce and event.key in state.signals.keys
            if is_taken:
                await mailbox.mark_delivered(address, signal.id)
            if not _is_open(state, signal.waiter, event):
                await mailbox.remove_waiter(address, signal.waiter)
            elif not is_taken:
                unsettled.add(signal)


def _addressed(payload: bytes, waiter: SignalWaiter) -> SignalReceived:
    sent = cast(SignalReceived, decode_event(SignalReceived.type, SignalReceived.version, payload))
    return replace(sent, wait=waiter.path)


def _is_open(state: SessionState, waiter: SignalWaiter, signal: SignalReceived) -> bool:
    return state.nonce == waiter.nonce and state.signals.wait_for(signal) is not None


async def _state_of(store: Store, session: str) -> SessionState:
    """A session that was erased or is damaged waits for nothing, and must not hold up those behind it."""
    try:
        return await read_state(store, session)
    except StoreError:
        records = await store.read(session)
        if erasure_event(records) or first_defect(records):
            return SessionState()
        raise
