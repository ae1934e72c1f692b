"""`Session`, a conversation with an agent. It holds no state: any process can make another, at any time."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic

from tierline.core.errors import UsageError
from tierline.core.events import (
    Event,
    InputReceived,
    RunFinished,
    SessionCreated,
    SignalReceived,
    StreamEvent,
    WaitStarted,
)
from tierline.core.history import History, HistoryMessage
from tierline.core.json_values import checked_name, checked_roles, checked_text
from tierline.core.messages import ModelBackend
from tierline.core.results import Answer, Question, Result, UndoItem, as_answer
from tierline.core.tenants import checked_tenant
from tierline.core.type_variables import DepsT, OutputT_co
from tierline.foundation.files.attachments import AttachmentSources, load_attachments
from tierline.foundation.text.redaction import SecretRedactor
from tierline.governance.budget import Budget
from tierline.orchestration.admin.retention import erase_session
from tierline.orchestration.context import RunContext
from tierline.orchestration.kernel.event_bus import EventQueue
from tierline.orchestration.run_request import RunRequest, UndoCommand
from tierline.orchestration.run_settings import checked_budget, checked_model, seed_events
from tierline.orchestration.run_start import run_to_undo
from tierline.orchestration.runner import (
    check_session,
    compact_session,
    no_session_error,
    run_until_stop,
    with_typed_output,
)
from tierline.orchestration.session_client import SessionClient, login_name
from tierline.orchestration.signal_check import check_signal_type
from tierline.orchestration.signals import new_signal
from tierline.orchestration.state.session_state import SessionState
from tierline.orchestration.sync import block_on
from tierline.orchestration.views.partial_output import PartialOutputReader
from tierline.orchestration.workflows.step_locator import StepLocator
from tierline.orchestration.workflows.undo import plan_undo, writes_of_run


class Session(SessionClient, Generic[DepsT, OutputT_co]):
    """One conversation with an agent, kept in its store. Get one from `Agent.session`.

    Attributes:
        id: The session's id, with which any process can open it again.

    Example:
        session = agent.session("ticket-12")
        result = await session.run("Refund order 12")
        for question in result.questions:
            await session.answer(question.id, approve=True)
        result = await session.resume()
    """

    def __init__(self, job: RunRequest) -> None:
        super().__init__(job.store, job.session)
        self._request = job

    def __repr__(self) -> str:
        return f"Session({self.id!r})"

    async def run(
        self,
        goal: str,
        *,
        user: str | None = None,
        tenant: str | None = None,
        roles: Sequence[str] = (),
        deps: DepsT | None = None,
        model: ModelBackend | str | None = None,
        budget: Budget | None = None,
        history: History | None = None,
        values: Mapping[str, object] | None = None,
        files: AttachmentSources = (),
    ) -> Result[OutputT_co]:
        """Work on a new goal, as `Agent.run` does. An unfinished run is cancelled, but for its background calls.

        Example:
            result = await session.run("And how many B-2?", user="clerk")
        """
        return await _run_to_result(
            self._with_goal(goal, user, tenant, roles, deps, model, budget, history, values, files)
        )

    def run_sync(
        self,
        goal: str,
        *,
        user: str | None = None,
        tenant: str | None = None,
        roles: Sequence[str] = (),
        deps: DepsT | None = None,
        model: ModelBackend | str | None = None,
        budget: Budget | None = None,
        history: History | None = None,
        values: Mapping[str, object] | None = None,
        files: AttachmentSources = (),
    ) -> Result[OutputT_co]:
        """As `run`, but blocking. Ctrl-C cancels the run and is then raised."""
        return block_on(
            _run_to_result(self._with_goal(goal, user, tenant, roles, deps, model, budget, history, values, files))
        )

    def stream(
        self,
        goal: str,
        *,
        user: str | None = None,
        tenant: str | None = None,
        roles: Sequence[str] = (),
        deps: DepsT | None = None,
        model: ModelBackend | str | None = None,
        budget: Budget | None = None,
        history: History | None = None,
        values: Mapping[str, object] | None = None,
        files: AttachmentSources = (),
    ) -> AsyncGenerator[StreamEvent[OutputT_co], None]:
        """As `run`, giving each event as it happens. The last has `.result`. Leaving early cancels the run.

        Example:
            async for event in session.stream("And how many B-2?"):
                print(event.type)
        """
        return _stream_events(self._with_goal(goal, user, tenant, roles, deps, model, budget, history, values, files))

    async def resume(
        self,
        *,
        budget: Budget | None = None,
        deps: DepsT | None = None,
        model: ModelBackend | str | None = None,
        roles: Sequence[str] | None = None,
        retry_failed: bool = False,
    ) -> Result[OutputT_co]:
        """Go on after a pause, a limit, a failure or a crash.

        Args:
            budget: The run's new total.
            deps: As the run was given. They are not stored, so they have to come again.
            model: The same, if the run was given one.
            roles: Its user's, if they have changed.
            retry_failed: Whether a workflow's steps that failed are tried again, also if it has completed without
                them. That leaves out denials, unknown outcomes, and a failure that was followed by a write.

        Example:
            result = await session.resume(budget=Budget(steps=100))
        """
        return await _run_to_result(self._resumed(budget, deps, model, roles, retry_failed))

    def resume_sync(
        self,
        *,
        budget: Budget | None = None,
        deps: DepsT | None = None,
        model: ModelBackend | str | None = None,
        roles: Sequence[str] | None = None,
        retry_failed: bool = False,
    ) -> Result[OutputT_co]:
        """As `resume`, but blocking."""
        return block_on(_run_to_result(self._resumed(budget, deps, model, roles, retry_failed)))

    def resume_stream(
        self,
        *,
        budget: Budget | None = None,
        deps: DepsT | None = None,
        model: ModelBackend | str | None = None,
        roles: Sequence[str] | None = None,
        retry_failed: bool = False,
    ) -> AsyncGenerator[StreamEvent[OutputT_co], None]:
        """As `resume`, giving each event as it happens."""
        return _stream_events(self._resumed(budget, deps, model, roles, retry_failed))

    stream_resume = resume_stream  # The name under which it was first released.

    async def run_or_resume(
        self,
        goal: str,
        *,
        user: str | None = None,
        tenant: str | None = None,
        roles: Sequence[str] = (),
        deps: DepsT | None = None,
        model: ModelBackend | str | None = None,
        budget: Budget | None = None,
        history: History | None = None,
        values: Mapping[str, object] | None = None,
        files: AttachmentSources = (),
        retry_failed: bool = False,
    ) -> Result[OutputT_co]:
        """Start a job or, if the session has this goal already, go on with it from wherever it was stopped.

        A job that has completed, or that a person has cancelled, returns its result. Another goal is refused. The
        arguments are those of `run`, and `retry_failed` is as for `resume`.

        Example:
            result = await agent.session("stocktake-2026-12").run_or_resume("Count all stock")
        """
        request = self._with_goal(goal, user, tenant, roles, deps, model, budget, history, values, files)
        return await _run_to_result(replace(request, is_job=True, retry_failed=retry_failed))

    def run_or_resume_sync(
        self,
        goal: str,
        *,
        user: str | None = None,
        tenant: str | None = None,
        roles: Sequence[str] = (),
        deps: DepsT | None = None,
        model: ModelBackend | str | None = None,
        budget: Budget | None = None,
        history: History | None = None,
        values: Mapping[str, object] | None = None,
        files: AttachmentSources = (),
        retry_failed: bool = False,
    ) -> Result[OutputT_co]:
        """As `run_or_resume`, but blocking."""
        request = self._with_goal(goal, user, tenant, roles, deps, model, budget, history, values, files)
        return block_on(_run_to_result(replace(request, is_job=True, retry_failed=retry_failed)))

    async def undo_plan(self, *, run: int | None = None, deps: DepsT | None = None) -> list[UndoItem]:
        """The writes that `undo` would take back and those that it cannot, the last first. It changes nothing.

        Example:
            irreversible = [item.tool for item in await session.undo_plan() if item.status == "irreversible"]
        """
        state = await self._existing()
        locator = StepLocator(self._store, state, deps, RunContext).start_at_root(self._request.agent)
        return await plan_undo(state, writes_of_run(state, run_to_undo(state, run)), locator)

    async def undo(
        self, *, run: int | None = None, deps: DepsT | None = None, by: str | None = None
    ) -> Result[OutputT_co]:
        """Undo the writes of a run with their tools' `undo` hooks, the last first. An unfinished run is cancelled.

        This is a run of its own, which may wait for approval and is resumed like any other. Its `undo` says what
        became of each write. It has failed if a hook did. No write is undone twice.

        Args:
            run: The number of that run. By default the latest that was no undo.
            deps: As for `run`.
            by: Who asked for it, for the record. By default the user that this process runs as.

        Example:
            result = await session.undo(by="manager")
            print([(item.tool, item.status) for item in result.undo])
        """
        return await _run_to_result(self._undoing(run, deps, by))

    def undo_stream(
        self, *, run: int | None = None, deps: DepsT | None = None, by: str | None = None
    ) -> AsyncGenerator[StreamEvent[OutputT_co], None]:
        """As `undo`, giving each event as it happens."""
        return _stream_events(self._undoing(run, deps, by))

    def undo_sync(
        self, *, run: int | None = None, deps: DepsT | None = None, by: str | None = None
    ) -> Result[OutputT_co]:
        """As `undo`, but blocking."""
        return block_on(self.undo(run=run, deps=deps, by=by))

    async def signal(self, name: str, value: object = True, *, key: str | None = None, by: str | None = None) -> None:
        signal = new_signal(name, value, key)
        if not (await self._state()).seq:
            await self._create(self._request.agent.name, None, tenant=self._request.tenant)
        await self._send_signal(signal, by or login_name())

    signal.__doc__ = SessionClient.signal.__doc__

    def signal_sync(self, name: str, value: object = True, *, key: str | None = None, by: str | None = None) -> None:
        """As `signal`, but blocking."""
        block_on(self.signal(name, value, key=key, by=by))

    def answer_sync(
        self,
        question: str | Question,
        approve: bool | Answer | None = None,
        *,
        arguments: dict[str, Any] | None = None,
        reason: str | None = None,
        value: Any = None,
        by: str | None = None,
        roles: Sequence[str] = (),
        automatic: bool = False,
        key: str | None = None,
    ) -> None:
        """As `answer`, but blocking."""
        answer = as_answer(approve, arguments, reason, value)
        block_on(self.answer(question, answer, by=by, roles=roles, automatic=automatic, key=key))

    def result_sync(self) -> Result[OutputT_co]:
        """As `result`, but blocking."""
        return block_on(self.result())

    def questions_sync(self) -> list[Question]:
        """As `questions`, but blocking."""
        return block_on(self.questions())

    def messages_sync(self, *, tools: bool = False) -> list[HistoryMessage]:
        """As `messages`, but blocking."""
        return block_on(self.messages(tools=tools))

    def cancel_sync(self, *, by: str | None = None) -> None:
        """As `cancel`, but blocking."""
        block_on(self.cancel(by=by))

    async def compact(self, *, model: ModelBackend | str | None = None, focus: str = "") -> Result[OutputT_co]:
        """Replace the conversation so far, as the model sees it, with a summary. The journal keeps all of it.

        `focus` says what the summary must keep above all.

        Example:
            await session.cancel()
            await session.compact()
        """
        request = replace(self._request, model=checked_model(model))
        return await compact_session(request, focus and checked_text(focus, "The focus"))

    async def result(self) -> Result[OutputT_co]:
        """Where the session stands, without running it. Raises `NotFoundError` if there is no such session.

        Example:
            print((await session.result()).status)
        """
        return with_typed_output(await super().result(), self._request.agent.output)

    async def send(self, text: str, *, by: str | None = None) -> None:
        """Queue a message. A running agent reads it before its next step; any other, when it next runs.

        Example:
            await session.send("Make it five units.", by="clerk")
        """
        checked_text(text, "The message")
        if not (await self._state()).seq:
            owner = None if by is None else checked_name(by, "by")
            await self._create(self._request.agent.name, owner, tenant=self._request.tenant)
        await super().send(text, by=by)

    async def fork(self, at: int | None = None, *, id: str | None = None) -> "Session[DepsT, OutputT_co]":
        """Copy the session up to the event `at` (by default, all of it) into a new one, which goes its own way.

        Example:
            other = await session.fork(id="ticket-7-again")
            await other.run("Try another supplier.")
        """
        return Session(replace(self._request, session=(await super().fork(at, id=id)).id))

    async def erase(self, *, reason: str, by: str | None = None) -> None:
        """Erase all that the session holds, for good. What it cost, and who erased it and why, stay on record.

        Example:
            await session.erase(reason="Request 114", by="privacy-desk")
        """
        await erase_session(self._store, self.id, by=by or login_name(), reason=reason, tenant=self._request.tenant)

    async def _check_signal(self, state: SessionState, wait: WaitStarted, signal: SignalReceived) -> None:
        await check_signal_type(self._store, self._request.agent, state, wait, signal)

    def _undoing(self, run: int | None, deps: object, by: str | None) -> RunRequest:
        return replace(self._request, deps=deps, undo=UndoCommand(checked_name(by or login_name(), "by"), run))

    async def _state(self) -> SessionState:
        state = await super()._state()
        check_session(state, self._request)
        return state

    def _check_access(self, created: SessionCreated) -> None:
        if self._request.tenant not in (None, created.tenant):
            raise no_session_error(self.id)

    def _redactor(self, state: SessionState) -> SecretRedactor:
        redactor = super()._redactor(state)
        redactor.add_agent_secrets(self._request.agent)
        return redactor

    def _resumed(
        self,
        budget: Budget | None,
        deps: object,
        model: ModelBackend | str | None,
        roles: Sequence[str] | None,
        retry_failed: bool,
    ) -> RunRequest:
        request = replace(self._request, new_budget=checked_budget(budget), deps=deps, model=checked_model(model))
        request = replace(request, retry_failed=retry_failed)
        return request if roles is None else replace(request, roles=checked_roles(roles))

    def _with_goal(
        self,
        goal: str,
        user: str | None,
        tenant: str | None,
        roles: Sequence[str],
        deps: object,
        model: ModelBackend | str | None,
        budget: Budget | None,
        history: History | None,
        values: Mapping[str, object] | None,
        files: AttachmentSources,
    ) -> RunRequest:
        request = self._request
        message = InputReceived(checked_text(goal, "The goal"), files=load_attachments(files))
        if message.files and not (strategy := request.agent.strategy).takes_messages:
            raise UsageError(
                f"The workflow {strategy.name} takes no files. Give it their paths, and a tool to read them."
            )
        if request.tenant is not None and tenant not in (None, request.tenant):
            raise UsageError(f"This session was opened for the tenant {request.tenant}, and not for {tenant!r:.60}.")
        budget = checked_budget(budget)
        return replace(
            request,
            goal=message,
            user=None if user is None else checked_name(user, "user"),
            tenant=checked_tenant(tenant) or request.tenant,
            roles=checked_roles(roles),
            deps=deps,
            model=checked_model(model),
            new_budget=budget.with_user_cap(request.budget) if budget else request.new_budget,
            seed=seed_events(request.agent, history, values),
        )


async def _run_to_result(request: RunRequest) -> Result:
    result = (await run_until_stop(request)).result
    assert result
    return result


async def _stream_events(request: RunRequest) -> AsyncGenerator[Any, None]:
    queue = EventQueue()
    partials = PartialOutputReader(request.agent.output)
    task = asyncio.create_task(run_until_stop(request, queue))
    task.add_done_callback(lambda _: queue.close())
    try:
        # This attempt's own ending is held back until the session is free, so that its reader can resume at once.
        ending: Event | None = None
        while events := await queue.take():
            for event in partials.expand(events):
                if ending:
                    yield ending
                ending = event if type(event) is RunFinished else None
                if not ending:
                    yield event
        yield await task
    finally:
        if task.cancel():
            await asyncio.wait([task])
