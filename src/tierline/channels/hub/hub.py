"""`Hub`: agents as a service. Every command names its caller, and no run depends on whoever started or reads it."""

import asyncio
import contextvars
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, cast, get_args, overload

import msgspec

from tierline.channels.hub.auth import Caller, session_not_found, sessions_in_scope
from tierline.channels.hub.engine import InProcessEngine, SessionEngine
from tierline.channels.hub.hosted_session import HostedSession, scoped_idempotency_key
from tierline.channels.hub.journal_reader import JournalReader, SessionRemovedError
from tierline.channels.hub.notification import QuestionCallback
from tierline.channels.hub.notifier import QuestionNotifier
from tierline.channels.hub.question_inbox import QuestionInbox
from tierline.channels.hub.runner import HubSessionRunner, ServedAgent
from tierline.channels.hub.session_settings import BudgetChooser, DepsLoader, ModelChooser, SessionInfo, SessionSettings
from tierline.channels.hub.signal_receipt import SignalReceipt
from tierline.channels.hub.signal_router import SignalRouter
from tierline.channels.hub.state_cache import SessionStateCache
from tierline.channels.hub.subscription import FollowUntil, SessionSubscription, effective_status
from tierline.channels.limits.json_payload import check_form_answer, check_json_text
from tierline.channels.limits.memory_quota import MemoryClaim
from tierline.channels.temporal import DEFAULT_TASK_QUEUE, create_temporal_engine
from tierline.core.errors import (
    ConflictError,
    ForbiddenError,
    NotFoundError,
    SessionBusyError,
    TierlineError,
    UsageError,
)
from tierline.core.events import AnyEvent, Event, InputReceived, QuestionAnswered, SessionForked
from tierline.core.history import History, HistoryMessage
from tierline.core.json_values import checked_text, digest, to_json_value
from tierline.core.output import OutputSchema
from tierline.core.results import Answer, Question, Result, UndoItem, as_answer
from tierline.core.store import SessionSummary, Store
from tierline.core.tools import checked_tool_name
from tierline.core.type_variables import DepsT, OutputT
from tierline.foundation.files.attachments import AttachmentSources, load_attachments
from tierline.foundation.stores import open_store
from tierline.governance.budget import Budget
from tierline.orchestration.agent import Agent
from tierline.orchestration.kernel.roles import RoleDirectory
from tierline.orchestration.run_settings import seed_events
from tierline.orchestration.runner import with_typed_output
from tierline.orchestration.session_client import checked_session_id, new_session_id, question_id
from tierline.orchestration.signals import new_signal
from tierline.orchestration.state.session_state import SessionState
from tierline.orchestration.views.partial_output import PartialOutputReader

if TYPE_CHECKING:
    from typing_extensions import TypeForm

MAX_WITHOUT = 1000


class Hub(Generic[DepsT]):
    """Runs agents' sessions in the background, for any number of channels. Use it with `async with`.

    Args:
        agents: One or several, with different names. A caller's default is the first that serves their tenant.
        store: Where all their sessions are kept. By default the first agent's store.
        deps: Anything that tools need from their `Context`, if it is the same for all sessions.
        deps_for: A function, async or not, from a `SessionInfo` to that session's deps. It is called each time that
            the session runs or goes on. If it raises, the run fails with nothing spent, and can be resumed. It is
            also called to plan an undo, and to check a signal's type.
        model_for: The same for its model, so that each tenant can have its own key. None stands for the agent's.
        budget_for: The same for its budget, so that each tenant can have its own caps. The agent's other limits stay.
        drain: Seconds that runs get when the hub closes. What is unfinished then goes on at the next start.
        temporal: A Temporal server's HOST:PORT. The sessions are then run by `tierline worker`, and none here.
        queue: The name that sets this deployment apart from others on that server.
        roles_for: An async function from a name to that person's roles today, or to None if it has no such person.
            It is asked whenever a run starts or goes on, so that revoked roles stop counting.
        on_question: A function, async or not, that is given a `QuestionNotification` at least once for each question
            that waits, whichever process asked it. If it raises or takes over 30 seconds, it is called again later.

    Attributes:
        notifier: What calls `on_question`, or None without one.

    Example:
        async with Hub(agent, deps_for=load_deps) as hub:
            clerk = Caller("clerk", tenant="north")
            after = await hub.send(clerk, "ticket-8", "Where is order 12?")
            async for event in hub.follow(clerk, "ticket-8", after):
                print(event.type)
    """

    def __init__(
        self,
        agents: Agent[DepsT] | Sequence[Agent[DepsT] | ServedAgent],
        *,
        store: str | os.PathLike[str] | Store | None = None,
        deps: DepsT | None = None,
        deps_for: DepsLoader[DepsT] | None = None,
        model_for: ModelChooser | None = None,
        budget_for: BudgetChooser | None = None,
        drain: float = 25.0,
        temporal: str | None = None,
        queue: str = DEFAULT_TASK_QUEUE,
        roles_for: RoleDirectory | None = None,
        on_question: QuestionCallback | None = None,
    ) -> None:
        if not (agents := [agents] if isinstance(agents, Agent) else list(agents)):
            raise UsageError("A hub needs at least one agent.")
        if deps is not None and deps_for:
            raise UsageError("Give deps, which all sessions share, or deps_for, and not both.")
        default_store = agents[0].store if isinstance(agents[0], Agent) else agents[0].run_request("").store
        self.store: Store = open_store(store or default_store)
        self.drain = drain
        self._deps = deps
        self.agents: dict[str, ServedAgent] = {}
        for agent in agents:
            self.add(agent)
        self._settings = SessionSettings(deps_for, model_for, budget_for)
        self.runner = HubSessionRunner(self.agents, roles_for, self._settings)
        self.engine: SessionEngine
        if temporal:
            self.engine = create_temporal_engine(temporal, queue, self.store)
        else:
            self.engine = InProcessEngine(self.store, self.runner)
        self.notifier: QuestionNotifier | None = (
            None if on_question is None else QuestionNotifier(self.store, self.agents, on_question)
        )
        self._sweeper: asyncio.Task[None] | None = None
        self._closed = False
        self._subscriptions: set[SessionSubscription] = set()
        self._state_cache = SessionStateCache(self.store)
        self._inbox = QuestionInbox(self.store, self._state_cache)
        self._signal_router = SignalRouter(self.store, self.agents, self._hosted_session)

    def add(self, agent: Agent[DepsT] | ServedAgent) -> None:
        """Serve one more agent.

        Example:
            hub.add(Agent(model, name="billing"))
        """
        served = ServedAgent.of(agent, self.store, self._deps) if isinstance(agent, Agent) else agent
        if self.agents.setdefault(served.name, served) is not served:
            raise UsageError(f"Two agents are named {served.name}. Give each its own, with name=.")

    async def __aenter__(self) -> Self:
        self._closed = False
        self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed = True
        sweeper = self._sweeper
        self._sweeper = None
        if sweeper:
            sweeper.cancel()
            await asyncio.wait([sweeper])
            await self.engine.drain(self.drain)
        for subscription in self._subscriptions:
            subscription.close()
        if sweeper and self.notifier:
            await self.notifier.close(self.drain)

    def start(self) -> None:
        """Begin to pick up the sessions that are due, unless that has begun or the hub has closed."""
        if not (self._closed or (self._sweeper and not self._sweeper.done())):
            self._sweeper = asyncio.create_task(self._sweep(), context=contextvars.Context())
            if self.notifier:
                self.notifier.start()

    async def _sweep(self) -> None:
        async with asyncio.TaskGroup() as sweeps:
            sweeps.create_task(self.engine.run())
            sweeps.create_task(self._signal_router.sweep(self._wake))

    def new_id(self, caller: Caller, key: str | None = None) -> str:
        """An id for a new session. It is the same for the same idempotency key."""
        return new_session_id() if key is None else digest(scoped_idempotency_key(caller, key))[:20]

    async def send(
        self,
        caller: Caller,
        session: str,
        text: str,
        *,
        agent: str | None = None,
        key: str | None = None,
        without: Sequence[str] = (),
        files: AttachmentSources = (),
        history: History | None = None,
        values: Mapping[str, object] | None = None,
    ) -> int:
        """Store a message, in a new session if there is none of that id. Returns the `seq` to follow from.

        It starts a run, or steers the one that is going. A run that waits reads it once it has its answers.
        `history` and `values` seed a new session, as in `Agent.run`.

        Example:
            after = await hub.send(caller, "ticket-8", "Where is order 12?", key="message-1")
        """
        caller.require("user", "send a message")
        if len(without) > MAX_WITHOUT:
            raise UsageError(f"At most {MAX_WITHOUT:,} tools can be switched off.")
        message = InputReceived(
            checked_text(text, "The message"),
            without=tuple(map(checked_tool_name, without)),
            files=load_attachments(files),
            key=scoped_idempotency_key(caller, key),
            roles=tuple(caller.roles),
        )
        is_new = not await self.store.summary(checked_session_id(session))
        if is_new:
            served = self.served_to(caller, agent)
            if not served.spec.serves(caller.tenant):  # The operator sees it, but has no tenant to give the session.
                raise ForbiddenError(served.spec.tenant_refusal(caller.tenant))
            seed = seed_events(served.spec, history, values)
            created = HostedSession(self.store, session, served.spec)
            await created.create(served.name, caller.name, tenant=caller.tenant, seed=seed)
        found = await self._runnable(caller, session)
        caller = caller.acting_in(found)
        hosted = self._hosted_session(found)
        if agent not in (None, found.agent):
            raise ConflictError(f"Session {session} belongs to the agent {found.agent}. Start another for {agent!r}.")
        if (history or values) and not (is_new or await hosted.is_first_message(message)):
            raise ConflictError(f"Session {session} exists already. history and values only seed a new one.")
        if message.files and hosted.agent and not hosted.agent.strategy.takes_messages:
            raise UsageError(f"The workflow {hosted.agent.strategy.name} takes no files.")
        if hosted.agent and hosted.agent.strategy.workflow:
            check_json_text(message.text, "The message")
        after = await hosted.post_message(message, caller.name)
        await self._wake(caller.name, hosted)
        return after

    async def answer(
        self,
        caller: Caller,
        session: str,
        question: str | Question,
        approve: bool | Answer | None = None,
        *,
        arguments: dict[str, Any] | None = None,
        reason: str | None = None,
        value: Any = None,
        key: str | None = None,
    ) -> int:
        """Answer a question, and let the run go on. Returns the `seq` to follow from. A repeat changes nothing.

        To approve a call takes the role "approver". The answer's fields are as in `Session.answer`.

        Example:
            manager = Caller("manager", roles=["approver"], tenant="north")
            await hub.answer(manager, "ticket-7", question.id, approve=True)
        """
        shown = question
        question = question_id(question)
        answer = as_answer(approve, arguments, reason, value)
        found = await self._find(session)
        hosted = self._hosted_session(found)
        if not (caller.reaches(found) or caller.has_role_in(found, "approver")):
            raise session_not_found(session)
        asked, after = await hosted.question(question)
        if not (asked and caller.sees(found, asked)):
            if not caller.reaches(found):
                raise session_not_found(session)
            raise NotFoundError(f"Session {session} has no question {question!r:.60}. Look at its open questions.")
        if asked.kind == "approval" and answer.approve is not False:
            for role in ("approver", *asked.roles):
                caller.require(role, f"approve {question}")
        _check_not_imported(found)
        caller = caller.acting_in(found)
        if asked.schema:
            check_form_answer(answer.value)
        try:
            key = scoped_idempotency_key(caller, key)
            await hosted.answer(shown, answer, key=key, by=caller.name, roles=caller.roles)
        except UsageError as error:
            if any(other.id == question for other in await hosted.questions()):
                raise
            recorded = await hosted.recorded_answer(question)  # None if the session was removed meanwhile.
            if not (recorded and _is_repeat(recorded, caller, answer, is_form=bool(asked.schema))):
                raise ConflictError(str(error)) from None
            return recorded.seq - 1
        await self._wake(caller.name, hosted)
        return after

    async def signal(
        self, caller: Caller, name: str, value: object = True, *, key: str | None = None, session: str | None = None
    ) -> SignalReceipt:
        """Send a signal to the `Context.wait` of that name that has waited longest in the caller's tenant.

        It is stored before this returns, and the session goes on. If nothing waits yet, it is kept for 30 days.

        Args:
            caller: A "signaller" or an admin. One with no tenant reaches the sessions that have none, but the
                operator may name any `session`.
            name: The signal's name.
            value: JSON, or a pydantic model or dataclass. It is refused if it does not fit the type of an open wait.
            key: An idempotency key, such as the id of a webhook's event. Of a tenant's signals with one name and key,
                only the first counts, whoever sends it. With `session`, that holds within the session.
            session: The only session that may take it.

        Example:
            payments = Caller("payments", ["signaller"], tenant="north")
            receipt = await hub.signal(payments, "paid:A-17", {"cents": 500}, key="event-81")
        """
        role = "admin" if "admin" in caller.roles else "signaller"
        caller.require(role, "send a signal")
        signal = new_signal(name, value, key)
        if session is None:
            return await self._signal_router.send(caller, signal, self._wake)
        if not caller.has_role_in(found := await self._find(session), role):
            raise session_not_found(session)
        _check_not_imported(found)
        caller = caller.acting_in(found)
        hosted = self._hosted_session(found)
        receipt = await hosted.post_signal(signal, caller.name)
        await self._wake(caller.name, hosted)
        return receipt

    async def cancel(self, caller: Caller, session: str, *, key: str | None = None) -> None:
        """Stop the run, if there is one, and withdraw its questions.

        Example:
            await hub.cancel(caller, "ticket-7")
        """
        found = await self._writable(caller, session)
        caller = caller.acting_in(found)
        await self._hosted_session(found).request_cancel(caller.name, scoped_idempotency_key(caller, key))

    async def resume(
        self,
        caller: Caller,
        session: str,
        *,
        budget: Budget | None = None,
        key: str | None = None,
        retry_failed: bool = False,
    ) -> int:
        """Go on after a failure, a limit or a fork. Only an admin can give the run a new budget, or resume an undo.

        `retry_failed` is as in `Session.resume`. It raises `ConflictError` while the session is running.

        Example:
            fork = await hub.fork(caller, "ticket-7")
            after = await hub.resume(caller, fork)
        """
        found = await self._runnable(caller, session)
        caller = caller.acting_in(found)
        hosted = self._hosted_session(found)
        if await hosted.is_undo_run():
            caller.require("admin", "resume an undo")
        if budget:
            caller.require("admin", "change a budget")
            if budget.tenant_caps and not caller.is_operator:
                raise ForbiddenError("Only an admin who has no tenant can change a tenant's caps.")
        after = await hosted.request_resume(
            caller.name, budget, scoped_idempotency_key(caller, key), tuple(caller.roles), retry_failed=retry_failed
        )
        await self._wake(caller.name, hosted)
        return after

    async def undo_plan(self, caller: Caller, session: str, *, run: int | None = None) -> list[UndoItem]:
        """The writes that `undo` would take back and those that it cannot, the last first. It takes the role "admin".

        Example:
            for item in await hub.undo_plan(Caller("manager", ["admin"], tenant="north"), "ticket-7"):
                print(item.tool, item.status)
        """
        found = await self._runnable(caller, session)
        caller.require("admin", "plan an undo")
        return await self._hosted_session(found).undo_plan(run)

    async def undo(self, caller: Caller, session: str, *, run: int | None = None, key: str | None = None) -> int:
        """Undo the writes of a run, as `Session.undo` does. Returns the `seq` to follow from.

        It takes the role "admin", and raises `ConflictError` while the session is running. A run that waits is
        cancelled. `result` then says in `undo` what became of each write.

        Example:
            after = await hub.undo(Caller("manager", ["admin"], tenant="north"), "ticket-7", key="complaint-3")
        """
        found = await self._runnable(caller, session)
        caller.require("admin", "undo a run")
        caller = caller.acting_in(found)
        hosted = self._hosted_session(found)
        after = await hosted.request_undo(caller.name, run, scoped_idempotency_key(caller, key))
        await self._wake(caller.name, hosted)
        return after

    async def changed_budget(self, caller: Caller, session: str, limits: Mapping[str, Any]) -> Budget:
        """For `resume`: the run's budget with these limits in it, and without the tenant's caps, which still hold."""
        found = await self._runnable(caller, session)
        caller.require("admin", "change a budget")
        if not (budget := await self._hosted_session(found).recorded_budget()):
            info = SessionInfo(session, found.owner, found.tenant, found.agent)
            try:
                budget = await self._settings.budget(info, self.agents[found.agent].run_request(session).budget)
            except Exception as error:  # It is the application's, and its words are not for a client.
                raise TierlineError("The run's budget could not be loaded. Try again shortly.") from error
        return replace(budget, **limits, tenant_usd_per_day=None, tenant_usd_per_month=None)

    async def fork(
        self, caller: Caller, session: str, at: int | None = None, *, id: str | None = None, key: str | None = None
    ) -> str:
        """Copy a session up to the event `at`, and return the copy's id. It does nothing until it is told to.

        Example:
            fork = await hub.fork(caller, "ticket-7")
            await hub.send(caller, fork, "Try another supplier.")
        """
        found = await self._writable(caller, session)
        id = self.new_id(caller, key and digest((session, at, key))) if id is None else checked_session_id(id)
        try:
            await self._hosted_session(found).fork_as(caller.acting_in(found), at, id)
        except ForbiddenError:
            raise
        except (UsageError, SessionBusyError) as error:
            if not (existing := await self.store.summary(id)):
                raise
            events = await self._hosted_session(existing).events() if key and caller.reaches(existing) else []
            if not any(isinstance(event, SessionForked) and event.parent == session for event in events):
                raise ConflictError(str(error)) from None
        return id

    @overload
    async def result(self, caller: Caller, session: str, *, output: "TypeForm[OutputT]") -> Result[OutputT]: ...
    @overload
    async def result(self, caller: Caller, session: str) -> Result: ...
    async def result(self, caller: Caller, session: str, *, output: Any = None) -> Result:
        """Where a session stands. It is "running" from the moment that it has something to do.

        Its `output` is JSON, unless its type is given, as in `hub.result(caller, "ticket-7", output=Order)`.

        Example:
            print((await hub.result(caller, "ticket-7")).status)
        """
        return with_typed_output(await self._result(caller, session), OutputSchema.of(output))

    async def messages(self, caller: Caller, session: str, *, tools: bool = False) -> list[HistoryMessage]:
        """A session's conversation, as `Session.messages` gives it.

        Example:
            transcript = [message.to_dict() for message in await hub.messages(caller, "ticket-7")]
        """
        return await self._hosted_session(await self.summary(caller, session)).messages(tools=tools)

    async def values(self, caller: Caller, session: str) -> dict[str, Any]:
        """A session's values, as `Session.values` gives them.

        Example:
            language = (await hub.values(caller, "ticket-7")).get("language")
        """
        return await self._hosted_session(await self.summary(caller, session)).values()

    async def _result(self, caller: Caller, session: str) -> Result:
        found = await self.summary(caller, session)
        hosted = self._hosted_session(found)
        is_about_to_run = found.due and await effective_status(self.store, found) == "running"
        result = await hosted.result()
        if is_about_to_run and result.status != "running":  # What it shows may be from the last attempt.
            now = await self.store.summary(session)
            if not (now and now.due and await effective_status(self.store, now) == "running"):
                return await hosted.result()
            return msgspec.structs.replace(result, status="running", output=None, error=None, wake_at=None, cause=None)
        return result

    async def events(self, caller: Caller, session: str, after: int = 0) -> list[AnyEvent]:
        """A session's stored events whose `seq` is greater than `after`.

        Example:
            print([event.type for event in await hub.events(caller, "ticket-7")])
        """
        journal = await self.reader(caller, session)
        events = await HostedSession(self.store, session).events(after)
        await journal.confirm()
        return events

    async def reader(self, caller: Caller, session: str, claim: MemoryClaim | None = None) -> JournalReader:
        """For a channel that reads a session more than once, or in pages. It never reads a later one of that id."""
        journal = JournalReader(self.store, checked_session_id(session), claim)
        try:
            await journal.confirm()  # First, so that the owner who is checked is that of the session which is read.
        except SessionRemovedError:
            raise session_not_found(session) from None
        await self.summary(caller, session)
        return journal

    async def follow(
        self,
        caller: Caller,
        session: str,
        after: int = 0,
        *,
        until: FollowUntil = "pause",
        output: "TypeForm[OutputT]" = Any,
    ) -> AsyncGenerator[AnyEvent[OutputT], None]:
        """The stored events past `after`, once each and in order, with the live ones between them.

        It ends when the session is at rest or removed, or the hub closes. With "end" it stays through a wait for a
        person. A request's deltas are a prefix of its text, possibly an empty one. `model.finished` has the whole.
        An `output.partial` has the type of the agent's answer. Give that as `output` to tell a type checker.

        Example:
            after = await hub.send(caller, "ticket-8", "Where is order 12?")
            async for event in hub.follow(caller, "ticket-8", after):
                if event.type == "text.delta":
                    print(event.text, end="")
        """
        if until not in get_args(FollowUntil):
            raise UsageError(f"until must be one of {', '.join(get_args(FollowUntil))}, not {until!r:.60}.")
        with suppress(SessionRemovedError):
            found = await self.summary(caller, session)
            partials = self.partial_outputs(found) if output is Any else PartialOutputReader(OutputSchema.of(output))
            async with aclosing(self.batches(caller, session, after, until)) as batches:
                async for batch in batches:
                    for event in partials.expand(batch):
                        yield cast("AnyEvent[OutputT]", event)

    def partial_outputs(self, session: SessionSummary) -> PartialOutputReader:
        """For a channel that passes `output.partial` on."""
        served = self.agents.get(session.agent)
        return PartialOutputReader(served.spec.output if served else None)

    async def batches(
        self, caller: Caller, session: str | JournalReader, after: int, until: FollowUntil
    ) -> AsyncGenerator[list[Event], None]:
        """As `follow`, with the events that are ready together, and an empty list now and then if there are none.

        `session` may be the caller's `reader`. If the session is removed, this raises `NotFoundError`.
        """
        journal = await self.reader(caller, session) if isinstance(session, str) else session
        subscription = SessionSubscription(self.store, journal.session, after, journal)
        buffered = partial(self.runner.buffered_deltas, journal.session)
        self._subscriptions.add(subscription)
        try:
            async with aclosing(subscription.batches(until, buffered)) as batches:
                async for batch in batches:
                    yield batch
        finally:
            self._subscriptions.remove(subscription)

    async def summary(self, caller: Caller, session: str) -> SessionSummary:
        """A session's entry in the listing. Raises `NotFoundError` if there is none that the caller may reach.

        Example:
            print((await hub.summary(caller, "ticket-7")).updated)
        """
        if not caller.reaches(found := await self._find(session)):
            raise session_not_found(session)
        return found

    async def sessions(
        self, caller: Caller, limit: int = 50, before: tuple[datetime, str] | None = None
    ) -> list[SessionSummary]:
        """The caller's own sessions or, for an admin, all of their tenant's. The latest come first.

        For the next page, give the `updated` and the `session` of the last one as `before`.

        Example:
            for summary in await hub.sessions(caller, limit=20):
                print(summary.session, summary.status, summary.goal)
        """
        if "user" not in caller.roles:
            return []
        owner = None if "admin" in caller.roles else caller.name
        found = await sessions_in_scope(self.store, caller, limit, owner=owner, before=before)
        return [one._replace(status=await effective_status(self.store, one)) for one in found]

    async def inbox(self, caller: Caller) -> list[tuple[SessionSummary, Question]]:
        """The open questions of the caller's sessions and, for an approver, their tenant's approvals, latest first.

        Example:
            for summary, question in await hub.inbox(Caller("manager", roles=["approver"], tenant="north")):
                print(summary.session, question.tool, question.arguments)
        """
        return await self._inbox.visible_to(caller)

    def served(self, agent: str | None) -> ServedAgent:
        """Among all the agents. For a request, use `served_to`."""
        return _choose_agent(self.agents, agent)

    def agents_for(self, caller: Caller) -> dict[str, ServedAgent]:
        """Those that serve the caller's tenant, the default first. The operator sees the others too."""
        serving = {name: served for name, served in self.agents.items() if served.spec.serves(caller.tenant)}
        return serving | self.agents if caller.is_operator else serving

    def served_to(self, caller: Caller, agent: str | None = None) -> ServedAgent:
        """The agent of that name, or the caller's default. One that is limited to other tenants is as none."""
        return _choose_agent(self.agents_for(caller), agent)

    async def _find(self, session: str) -> SessionSummary:
        found = await self.store.summary(checked_session_id(session))
        if not found or found.status == "erased":
            raise session_not_found(session)
        return found

    async def _writable(self, caller: Caller, session: str) -> SessionSummary:
        found = await self.summary(caller, session)
        _check_not_imported(found)
        return found

    async def _runnable(self, caller: Caller, session: str) -> SessionSummary:
        found = await self._writable(caller, session)
        if not ((served := self.agents.get(found.agent)) and served.spec.serves(found.tenant)):
            raise ConflictError(f"Session {session} belongs to the agent {found.agent}, which is not served here.")
        return found

    def _hosted_session(self, found: SessionSummary) -> HostedSession:
        served = self.agents.get(found.agent)
        agent = served.spec if served else None
        return HostedSession(self.store, found.session, agent, self._state_cache, found, self._load_deps)

    async def _load_deps(self, state: SessionState) -> Any:
        try:
            return await self._settings.deps(state, self.agents[state.agent].run_request(state.session).deps)
        except Exception as error:  # It is the application's, and its words are not for a client.
            raise TierlineError("The session's deps could not be loaded. Try again shortly.") from error

    async def _wake(self, by: str, hosted: HostedSession) -> None:
        if hosted.agent:
            self.start()
            await hosted.host(by)
            if not self._closed:
                await self.engine.wake(hosted.id, hosted.agent.name, hosted.tenant)


def _choose_agent(agents: dict[str, ServedAgent], name: str | None) -> ServedAgent:
    if not agents:
        raise NotFoundError("No agent here serves you. Ask whoever runs this service for access.")
    if name is not None and name not in agents:
        raise NotFoundError(f"There is no agent {name!r:.60} here. There is: {', '.join(agents)}.")
    return agents[name or next(iter(agents))]


def _is_repeat(recorded: QuestionAnswered, caller: Caller, answer: Answer, *, is_form: bool) -> bool:
    """A form's values are converted before they are recorded, so they are not compared."""
    return (
        recorded.actor == caller.name
        and recorded.approve == (answer.approve is not False)
        and recorded.arguments == to_json_value(answer.arguments)
        and (is_form or recorded.value == to_json_value(answer.value))
    )


def _check_not_imported(found: SessionSummary) -> None:
    if found.status == "imported":
        raise ConflictError(f"Session {found.session} was imported to be read, so it cannot go on.")
