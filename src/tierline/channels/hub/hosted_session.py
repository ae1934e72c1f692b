"""The commands of a hosted session. A caller may send one twice, and each is stored before it is acknowledged."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, cast

from tierline.channels.hub.auth import Caller, session_not_found
from tierline.channels.hub.signal_receipt import SignalReceipt
from tierline.channels.hub.state_cache import SessionStateCache
from tierline.core.context import AgentSpec
from tierline.core.errors import ConflictError, SessionBusyError, UsageError
from tierline.core.events import (
    AnyEvent,
    CancelRequested,
    Event,
    InputReceived,
    QuestionAnswered,
    QuestionAsked,
    ResumeRequested,
    SessionCreated,
    SignalReceived,
    UndoRequested,
    WaitStarted,
)
from tierline.core.json_values import checked_name, digest
from tierline.core.records import to_event
from tierline.core.results import Question, UndoItem
from tierline.core.store import SessionSummary, Store
from tierline.foundation.text.redaction import SecretRedactor
from tierline.governance.budget import Budget
from tierline.orchestration.context import RunContext
from tierline.orchestration.journal import Journal, encode_event, read_state, to_inbox_message
from tierline.orchestration.run_start import run_to_undo
from tierline.orchestration.runner import take_commands
from tierline.orchestration.session_client import SessionClient, check_accepts_messages
from tierline.orchestration.signal_check import TYPE_LOOKUP_SECONDS, check_signal_type
from tierline.orchestration.state.forks import lasting_approvals
from tierline.orchestration.state.session_state import SessionState
from tierline.orchestration.workflows.step_locator import StepLocator
from tierline.orchestration.workflows.undo import plan_undo, writes_of_run

SessionDepsLoader = Callable[[SessionState], Awaitable[Any]]


class HostedSession(SessionClient):
    """`agent` is None if this process does not serve the session's.

    `checked` is the summary on which a caller's access was checked. If another owner or tenant takes the id, it is not
    found. `load_deps` is for the commands that look into the agent's workflows.
    """

    def __init__(
        self,
        store: Store,
        id: str,
        agent: AgentSpec | None = None,
        state_cache: SessionStateCache | None = None,
        checked: SessionSummary | None = None,
        load_deps: SessionDepsLoader | None = None,
    ) -> None:
        super().__init__(store, id)
        self._checked = checked
        self._load_deps = load_deps
        self.agent = agent
        self.tenant = checked.tenant if checked else None
        self._state_cache = state_cache or SessionStateCache(store)

    async def events(self, after: int = 0) -> list[AnyEvent]:
        if after > 0:
            return [cast(AnyEvent, to_event(record)) for record in await self._store.read(self.id, after)]
        return await super().events()

    async def question(self, id: str) -> tuple[Question | QuestionAsked | None, int]:
        """One that is open or has been, and the `seq` that the journal has reached."""
        state = await self._state()
        if asked := state.questions.get(id):
            return asked, state.seq
        events = await self.events()
        return next((one for one in events if isinstance(one, QuestionAsked) and one.id == id), None), len(events)

    async def recorded_answer(self, question: str) -> QuestionAnswered | None:
        latest_first = reversed(await self.events())
        return next((one for one in latest_first if isinstance(one, QuestionAnswered) and one.id == question), None)

    async def recorded_budget(self) -> Budget | None:
        """The one that the run was given, if it was given its own."""
        limits = (await self._existing()).budget
        return Budget(**limits) if limits else None

    async def fork_as(self, caller: Caller, at: int | None, id: str) -> None:
        """Past a workflow's approval, to fork is to approve it again. The copy ends where this was checked."""
        state = SessionState()
        events = await self.events()
        for event in events[:at]:
            state.apply(event)
        for asked in lasting_approvals(state):
            for role in ("approver", *asked.roles):
                caller.require(role, f"fork where the approval {asked.id} would count a second time")
        await self._fork(len(events) if at is None else at, id, by=caller.name, reapproved=True)

    async def create(
        self,
        agent: str,
        owner: str | None,
        *,
        hosted: bool = True,
        tenant: str | None = None,
        seed: Sequence[Event] = (),
    ) -> None:
        await self._create(agent, owner, hosted=hosted, tenant=tenant, seed=seed)

    async def is_first_message(self, message: InputReceived) -> bool:
        """Whether the session has none yet, or this is a repeat of one by its key."""
        state = await self._existing()
        return not state.goal or message.key in state.schedule.keys

    async def post_message(self, message: InputReceived, by: str) -> int:
        """Returns the `seq` after which the message is found."""
        state = await self._existing()
        if first_seq := state.schedule.keys.get(message.key or ""):
            after = first_seq - 1
        else:
            after = state.seq
            try:
                check_accepts_messages(state, going_on=state.status in ("running", "waiting") or state.awaits_mend)
            except UsageError as error:
                raise ConflictError(str(error)) from None
            await self._post(state, message, by, wait=True)
        if message.key:  # Another request with the key may have come first, also just now.
            redacted = encode_event(message, self._redactor(state))[0]
            first = next(
                (one for one in await self.events(after) if getattr(one, "key", None) == message.key), redacted
            )
            if not (isinstance(first, InputReceived) and (first.text, first.files) == (redacted.text, redacted.files)):
                raise _reused_key_error()
        return after

    async def post_signal(self, signal: SignalReceived, by: str) -> SignalReceipt:
        """For a signal that names this session."""
        state = await self._existing()
        after = state.seq
        if not await self._send_signal(signal, by):
            return SignalReceipt("repeat")
        for event in await self.events(after):
            if isinstance(event, SignalReceived) and event.key == signal.key:
                if event.sent != signal.sent:  # Another request with the key came first, just now.
                    return SignalReceipt("repeat")
                return SignalReceipt("delivered" if event.path else "kept", self.id)
        return SignalReceipt("kept", self.id)

    async def check_signal(self, state: SessionState, signal: SignalReceived) -> None:
        """Raise if its value does not fit the open wait that it would end."""
        if wait := state.signals.wait_for(signal):
            await self._check_signal(state, wait, signal)

    async def post_assigned_signal(self, state: SessionState, signal: SignalReceived, by: str, *, wait: bool) -> None:
        """For a signal from the mailbox. It is posted only once, however long a holder takes to read it."""
        message = to_inbox_message(signal, by, self._redactor(state), state.nonce)
        if message not in (await self._store.inbox(self.id)).values():
            await self._post(state, signal, by, wait=wait)
            return
        with suppress(SessionBusyError):
            async with Journal.open(self._store, self.id) as journal:
                await take_commands(journal)

    async def host(self, by: str) -> None:
        """Take over a session that began elsewhere, if it now has something to do."""
        if (found := await self._store.summary(self.id)) and found.due:
            return
        state = await self._existing()
        if state.schedule.due and not state.schedule.hosted:
            await self._post(state, ResumeRequested(), by, wait=True)

    async def request_resume(
        self,
        by: str,
        budget: Budget | None,
        key: str | None,
        roles: tuple[str, ...] | None = None,
        *,
        retry_failed: bool = False,
    ) -> int:
        state = await self._existing()
        after = state.seq
        if retry_failed and not state.ending and key not in state.schedule.keys:
            raise self._not_at_rest_error("its failed steps can be tried again")
        command = ResumeRequested(budget.as_record() if budget else None, key, roles, retry_failed or None)
        await self._post(state, command, by, wait=True)
        return after

    async def is_undo_run(self) -> bool:
        """Whether its latest run is an undo."""
        return bool((await self._existing()).undoes)

    async def undo_plan(self, run: int | None) -> list[UndoItem]:
        assert self.agent
        state = await read_state(self._store, self.id)  # A cached one could move on during the dry run.
        self._check_owner(state.tenant, state.owner)
        writes = writes_of_run(state, run_to_undo(state, run))
        locator = StepLocator(self._store, state, await self._deps(state), RunContext).start_at_root(self.agent)
        return await plan_undo(state, writes, locator)

    async def request_undo(self, by: str, run: int | None, key: str | None) -> int:
        """Returns the `seq` after which the request is found."""
        key = key or os.urandom(16).hex()  # By which to find it in the journal.
        state = await self._existing()
        if key not in state.schedule.keys:
            if state.status == "running" or state.schedule.is_due:
                raise self._not_at_rest_error("its writes can be undone")
            if not await self._post(state, UndoRequested(run_to_undo(state, run), key), by, wait=True):
                raise SessionBusyError(
                    f"The process that holds session {self.id} does not respond, so the undo is not confirmed. It is "
                    "queued. Look at the session before you rely on it."
                )
        if not (seq := (await self._existing()).schedule.keys.get(key)):  # A run began meanwhile.
            raise self._not_at_rest_error("its writes can be undone")
        first = (await self.events(seq - 1))[0]
        if not (isinstance(first, UndoRequested) and run in (None, first.run)):
            raise _reused_key_error()
        return seq - 1

    async def request_cancel(self, by: str, key: str | None) -> None:
        state = await self._existing()
        run = state.run
        is_about_to_run = state.schedule.is_due and state.status != "running"
        await self._post(state, CancelRequested(run, key), by, wait=True)
        # A run that was only about to start may have done so, under the next number.
        if is_about_to_run and (await self._existing()).run == run + 1:
            await self._post(state, CancelRequested(run + 1, key), by, wait=True)

    async def _check_signal(self, state: SessionState, wait: WaitStarted, signal: SignalReceived) -> None:
        if self.agent and wait.is_typed:
            deps = None
            with suppress(Exception):  # The workflow may come to its wait without them.
                async with asyncio.timeout(TYPE_LOOKUP_SECONDS):
                    deps = await self._deps(state)
            await check_signal_type(self._store, self.agent, state, wait, signal, deps)

    async def _deps(self, state: SessionState) -> Any:
        return await self._load_deps(state) if self._load_deps else None

    def _not_at_rest_error(self, act: str) -> ConflictError:
        return ConflictError(f"Session {self.id} is in the middle of a run. Once that stops or is cancelled, {act}.")

    async def _state(self) -> SessionState:
        state = await self._state_cache.state(self.id)
        if self._checked and not state.seq:
            raise session_not_found(self.id)
        self._check_owner(state.tenant, state.owner)
        return state

    def _check_owner(self, tenant: str | None, owner: str | None) -> None:
        if self._checked and (tenant, owner) != (self._checked.tenant, self._checked.owner):
            raise session_not_found(self.id)

    def _check_access(self, created: SessionCreated) -> None:
        self._check_owner(created.tenant, created.owner)

    def _redactor(self, state: SessionState) -> SecretRedactor:
        redactor = super()._redactor(state)
        if self.agent:
            redactor.add_agent_secrets(self.agent)
        return redactor


def _reused_key_error() -> ConflictError:
    return ConflictError("That idempotency key was used for another request. Give each its own.")


def scoped_idempotency_key(caller: Caller, key: str | None) -> str | None:
    """An idempotency key as it is stored. No caller can use up another's."""
    return None if key is None else digest((caller.scoped_name, checked_name(key, "An idempotency key")))
