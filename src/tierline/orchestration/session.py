"""A conversation with an agent. The object holds nothing: any process can make another, at any later time."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from typing import Any

from tierline.core.errors import UsageError
from tierline.core.events import Event, InputReceived, RunFinished
from tierline.core.results import Result
from tierline.core.values import checked_name, checked_roles, checked_text
from tierline.foundation.attachments import Files, attach
from tierline.foundation.redaction import Redactor
from tierline.governance.budget import Budget
from tierline.orchestration.commands import Commands
from tierline.orchestration.drive import Job, check_agent, compact, drive, typed
from tierline.orchestration.feed import Feed
from tierline.orchestration.state import State


class Session(Commands):
    """Made by `Agent.session`."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.store, job.session)
        self._job = job

    def __repr__(self) -> str:
        return f"Session({self.id!r})"

    async def run(
        self, goal: str, *, user: str | None = None, roles: Sequence[str] = (), deps: Any = None, files: Files = ()
    ) -> Result:
        """Work on a new goal. If the last run is unfinished, it is cancelled and its questions are withdrawn."""
        return await _result(self._with_goal(goal, user, roles, deps, files))

    async def resume(
        self, *, budget: Budget | None = None, deps: Any = None, roles: Sequence[str] | None = None
    ) -> Result:
        """Go on after a pause, a limit, a failure or a crash.

        `budget` is the run's new total. `roles` are its user's, if they have changed.
        """
        return await _result(self._resumed(budget, deps, roles))

    def stream(
        self, goal: str, *, user: str | None = None, roles: Sequence[str] = (), deps: Any = None, files: Files = ()
    ) -> AsyncGenerator[Event, None]:
        """As `run`, giving each event as it happens. The last has `.result`. Leaving early cancels the run."""
        return _events(self._with_goal(goal, user, roles, deps, files))

    def stream_resume(
        self, *, budget: Budget | None = None, deps: Any = None, roles: Sequence[str] | None = None
    ) -> AsyncGenerator[Event, None]:
        """As `resume`, giving each event as it happens."""
        return _events(self._resumed(budget, deps, roles))

    async def compact(self) -> Result:
        """Replace the conversation so far, as the model sees it, with a summary. The journal keeps all of it."""
        return await compact(self._job)

    async def result(self) -> Result:
        return typed(await super().result(), self._job.agent)

    async def send(self, text: str, *, by: str | None = None) -> None:
        checked_text(text, "The message")
        if not (await self._state()).seq:
            await self._create(self._job.agent.name, None if by is None else checked_name(by, "by"))
        await super().send(text, by=by)

    async def fork(self, at: int | None = None, *, id: str | None = None) -> "Session":
        return Session(replace(self._job, session=(await super().fork(at, id=id)).id))

    async def _state(self) -> State:
        state = await super()._state()
        check_agent(state, self._job.agent)
        return state

    def _redactor(self) -> Redactor:
        redactor = Redactor()
        redactor.learn_of(self._job.agent)
        return redactor

    def _resumed(self, budget: Budget | None, deps: Any, roles: Sequence[str] | None) -> Job:
        job = replace(self._job, new_budget=budget, deps=deps)
        return job if roles is None else replace(job, roles=checked_roles(roles))

    def _with_goal(self, goal: str, user: str | None, roles: Sequence[str], deps: Any, files: Files) -> Job:
        user = None if user is None else checked_name(user, "user")
        message = InputReceived(checked_text(goal, "The goal"), files=attach(files))
        if message.files and not (strategy := self._job.agent.strategy).converses:
            raise UsageError(
                f"The workflow {strategy.name} takes no files. Give it their paths, and a tool to read them."
            )
        return replace(self._job, goal=message, user=user, roles=checked_roles(roles), deps=deps)


async def _result(job: Job) -> Result:
    result = (await drive(job)).result
    assert result
    return result


async def _events(job: Job) -> AsyncGenerator[Event, None]:
    feed = Feed()
    task = asyncio.create_task(drive(job, feed))
    task.add_done_callback(lambda _: feed.close())
    try:
        # This stretch's own ending is held back until the session is free, so that its reader can resume at once.
        ending: Event | None = None
        while events := await feed.take():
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
