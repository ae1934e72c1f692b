"""Takes the signals that name no session through the store's mailbox, to the sessions that wait for them.

A signal is stored before anything else is tried. Its sender delivers it if a wait is open, and a sweep completes
whatever a sender could not. No session holds up the signals for another.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime, timedelta
from functools import partial

from tierline.channels.hub.auth import Caller
from tierline.channels.hub.hosted_session import HostedSession
from tierline.channels.hub.runner import ServedAgent
from tierline.channels.hub.signal_receipt import SignalReceipt
from tierline.core.errors import ConflictError, TierlineError, UsageError, describe_error
from tierline.core.events import SignalReceived
from tierline.core.signals import SignalMailbox, StoredSignal
from tierline.core.store import MissingStorePartError, SessionSummary, Store, mailbox_of
from tierline.foundation.text.redaction import SecretRedactor
from tierline.orchestration.journal import encode_event, read_state
from tierline.orchestration.signal_check import TYPE_LOOKUP_SECONDS
from tierline.orchestration.signals import mailbox_address, settle_assignments
from tierline.orchestration.state.session_state import SessionState

SWEEP_SECONDS = 1.0
EXPIRY_SWEEP_SECONDS = 600.0
RETRY_SECONDS = 30.0  # After the signals of an address could not be delivered.
ADDRESSES_AT_ONCE = 50
# For so long a sweep leaves a signal to its sender, who alone can be told that its value does not fit.
SENDER_SECONDS = 2 * TYPE_LOOKUP_SECONDS
log = logging.getLogger("tierline.warnings")
# Is given the name of a signal's sender, and the session that has taken it.
SessionWaker = Callable[[str, HostedSession], Awaitable[None]]


class SignalRouter:
    def __init__(
        self, store: Store, agents: Mapping[str, ServedAgent], open_session: Callable[[SessionSummary], HostedSession]
    ) -> None:
        self._store = store
        self._agents = agents
        self._open_session = open_session

    async def send(self, caller: Caller, signal: SignalReceived, wake: SessionWaker) -> SignalReceipt:
        mailbox = self._mailbox()
        address = mailbox_address(caller.tenant, signal.name)
        payload = encode_event(signal, self._redactor(caller.tenant))[1]
        try:
            is_new = await mailbox.add(
                StoredSignal(signal.key, address, caller.tenant, caller.name, payload, signal.expires), signal.sent
            )
        except UsageError as error:  # The mailbox is full.
            raise ConflictError(str(error)) from None
        delivered_to = None
        refusal = None

        async def offer(stored: StoredSignal, event: SignalReceived, state: SessionState) -> SessionState:
            nonlocal delivered_to, refusal
            if stored.id != signal.key or not (hosted := await self._recipient(stored, state)):
                return state
            try:
                await hosted.check_signal(state, event)
            except UsageError as error:
                refusal = error
                await mailbox.remove(address, stored.id)
                return state
            state = await self._deliver(hosted, stored, event, state, wake, wait=True)
            if event.key in state.signals.keys:
                delivered_to = state.session
            return state

        try:
            await settle_assignments(self._store, mailbox, address, offer)
        except TierlineError as error:
            if refusal:
                raise
            log.warning("A signal is stored, and will be delivered later: %s", describe_error(error))
        if refusal:
            raise refusal
        if not is_new:
            return SignalReceipt("repeat", delivered_to)
        return SignalReceipt("delivered" if delivered_to else "kept", delivered_to)

    async def sweep(self, wake: SessionWaker) -> None:
        """Until it is cancelled, deliver what the senders have left, and remove what has expired."""
        if not (mailbox := mailbox_of(self._store)):
            await asyncio.Event().wait()
            return
        settling: dict[str, asyncio.Task[None]] = {}
        retry_at: dict[str, float] = {}
        next_expiry = 0.0
        logged_error = None
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                now = time.monotonic()
                settling = {address: task for address, task in settling.items() if not task.done()}
                for address in [address for address, retry in retry_at.items() if retry <= now]:
                    del retry_at[address]
                try:
                    for address in await mailbox.deliverable(datetime.now(UTC), ADDRESSES_AT_ONCE + len(retry_at)):
                        if address not in settling and address not in retry_at:
                            settling[address] = tasks.create_task(self._settle(address, wake, retry_at))
                    if now >= next_expiry:
                        next_expiry = now + EXPIRY_SWEEP_SECONDS
                        if count := await mailbox.remove_expired(datetime.now(UTC)):
                            log.warning("Signals that expired before any session waited for them: %d.", count)
                except Exception as error:  # The sweeps must go on once the store is put right.
                    if logged_error != describe_error(error):
                        logged_error = describe_error(error)
                        log.warning("The signals that wait cannot be listed: %s", logged_error)
                else:
                    logged_error = None

    async def _settle(self, address: str, wake: SessionWaker, retry_at: dict[str, float]) -> None:
        try:
            await settle_assignments(self._store, self._mailbox(), address, partial(self._offer_abandoned, wake))
        except Exception as error:
            retry_at[address] = time.monotonic() + RETRY_SECONDS
            log.warning("A signal cannot be delivered, and will be tried again: %s", describe_error(error))

    async def _offer_abandoned(
        self, wake: SessionWaker, stored: StoredSignal, event: SignalReceived, state: SessionState
    ) -> SessionState:
        if abs(datetime.now(UTC) - event.sent) < timedelta(seconds=SENDER_SECONDS):
            return state
        hosted = await self._recipient(stored, state)
        return await self._deliver(hosted, stored, event, state, wake, wait=False) if hosted else state

    async def _recipient(self, stored: StoredSignal, state: SessionState) -> HostedSession | None:
        """None if the session can take no signal. This one is then free for the next waiter."""
        assert stored.waiter
        found = await self._store.summary(state.session)
        if found and found.status != "imported" and not state.is_full:
            return self._open_session(found)
        await self._mailbox().remove_waiter(stored.address, stored.waiter)
        return None

    async def _deliver(
        self,
        hosted: HostedSession,
        stored: StoredSignal,
        event: SignalReceived,
        state: SessionState,
        wake: SessionWaker,
        *,
        wait: bool,
    ) -> SessionState:
        await hosted.post_assigned_signal(state, event, stored.actor, wait=wait)
        state = await read_state(self._store, hosted.id)
        if event.key in state.signals.keys:
            await wake(stored.actor, hosted)
        return state

    def _mailbox(self) -> SignalMailbox:
        if not (mailbox := mailbox_of(self._store)):
            raise MissingStorePartError(
                f"The store {type(self._store).__name__} has no `signals`, so it cannot keep a signal that names no "
                "session. Name the session, or use another store."
            )
        return mailbox

    def _redactor(self, tenant: str | None) -> SecretRedactor:
        """Any of the tenant's agents may turn out to be the one that waits."""
        redactor = SecretRedactor(tenant)
        for served in self._agents.values():
            if served.spec.serves(tenant):
                redactor.add_agent_secrets(served.spec)
        return redactor
