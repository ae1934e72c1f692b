"""`Session`, a conversation with an agent. It holds no state: any process can make another, at any time."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from typing import Any

from tierline.core.errors import UsageError
from tierline.core.events import Event, InputReceived, RunFinished
from tierline.core.json_values import checked_name, checked_roles, checked_text
from tierline.core.results import Result
from tierline.core.tenants import checked_tenant
from tierline.foundation.files.attachments import AttachmentSources, load_attachments
from tierline.foundation.text.redaction import SecretRedactor
from tierline.governance.budget import Budget
from tierline.orchestration.kernel.event_bus import EventQueue
from tierline.orchestration.runner import RunRequest, check_session, compact_session, run_until_stop, with_typed_output
from tierline.orchestration.session_client import SessionClient
from tierline.orchestration.state.session_state import SessionState


class Session(SessionClient):
    """One conversation with an agent, kept in its store. Get one from `Agent.session`."""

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
        deps: Any = None,
        files: AttachmentSources = (),
    ) -> Result:
        """Work on a new goal. If the last run is unfinished, it is cancelled and its questions are withdrawn."""
        return await _run_to_result(self._with_goal(goal, user, tenant, roles, deps, files))

    async def resume(
        self, *, budget: Budget | None = None, deps: Any = None, roles: Sequence[str] | None = None
    ) -> Result:
        """Go on after a pause, a limit, a failure or a crash.

        `budget` is the run's new total. `roles` are its user's, if they have changed.
        """
        return await _run_to_result(self._resumed(budget, deps, roles))

    def stream(
        self,
        goal: str,
        *,
        user: str | None = None,
        tenant: str | None = None,
        roles: Sequence[str] = (),
        deps: Any = None,
        files: AttachmentSources = (),
    ) -> AsyncGenerator[Event, None]:
        """As `run`, giving each event as it happens. The last has `.result`. Leaving early cancels the run."""
        return _stream_events(self._with_goal(goal, user, tenant, roles, deps, files))

    def resume_stream(
        self, *, budget: Budget | None = None, deps: Any = None, roles: Sequence[str] | None = None
    ) -> AsyncGenerator[Event, None]:
        """As `resume`, giving each event as it happens."""
        return _stream_events(self._resumed(budget, deps, roles))

    stream_resume = resume_stream  # The name under which it was first released.

    async def compact(self) -> Result:
        """Replace the conversation so far, as the model sees it, with a summary. The journal keeps all of it."""
        return await compact_session(self._request)

    async def result(self) -> Result:
        return with_typed_output(await super().result(), self._request.agent)

    async def send(self, text: str, *, by: str | None = None) -> None:
        checked_text(text, "The message")
        if not (await self._state()).seq:
            await self._create(self._request.agent.name, None if by is None else checked_name(by, "by"))
        await super().send(text, by=by)

    async def fork(self, at: int | None = None, *, id: str | None = None) -> "Session":
        return Session(replace(self._request, session=(await super().fork(at, id=id)).id))

    async def _state(self) -> SessionState:
        state = await super()._state()
        check_session(state, self._request)
        return state

    def _redactor(self) -> SecretRedactor:
        redactor = SecretRedactor()
        redactor.add_agent_secrets(self._request.agent)
        return redactor

    def _resumed(self, budget: Budget | None, deps: Any, roles: Sequence[str] | None) -> RunRequest:
        request = replace(self._request, new_budget=budget, deps=deps)
        return request if roles is None else replace(request, roles=checked_roles(roles))

    def _with_goal(
        self, goal: str, user: str | None, tenant: str | None, roles: Sequence[str], deps: Any, files: AttachmentSources
    ) -> RunRequest:
        user = None if user is None else checked_name(user, "user")
        message = InputReceived(checked_text(goal, "The goal"), files=load_attachments(files))
        if message.files and not (strategy := self._request.agent.strategy).takes_messages:
            raise UsageError(
                f"The workflow {strategy.name} takes no files. Give it their paths, and a tool to read them."
            )
        return replace(
            self._request, goal=message, user=user, tenant=checked_tenant(tenant), roles=checked_roles(roles), deps=deps
        )


async def _run_to_result(request: RunRequest) -> Result:
    result = (await run_until_stop(request)).result
    assert result
    return result


async def _stream_events(request: RunRequest) -> AsyncGenerator[Event, None]:
    queue = EventQueue()
    task = asyncio.create_task(run_until_stop(request, queue))
    task.add_done_callback(lambda _: queue.close())
    try:
        # This attempt's own ending is held back until the session is free, so that its reader can resume at once.
        ending: Event | None = None
        while events := await queue.take():
            for event in events:
                if ending:
                    yield ending
                ending = event if type(event) is RunFinished else None
                if not ending:
                    yield event
        yield await task
    finally:
        if task.cancel():
            await asyncio.wait([task])
