"""A coding session that Temporal workers run. It is followed through the store, so this process may exit."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, cast

from tierline.channels.cli.command_session import CommandSession
from tierline.channels.hub.hosted_session import HostedSession
from tierline.channels.hub.subscription import QUIET_SECONDS, SessionSubscription
from tierline.channels.temporal import create_temporal_engine
from tierline.coding.agent_setup import AgentSetup
from tierline.core.errors import UsageError
from tierline.core.events import Event, InputReceived, QuestionAsked, RunFinished, RunStarted, WarningIssued
from tierline.core.json_values import checked_name, checked_roles
from tierline.core.results import FinalStatus
from tierline.core.store import session_busy_error
from tierline.foundation.files.attachments import AttachmentSources, load_attachments
from tierline.governance.budget import Budget
from tierline.orchestration.journal import read_state
from tierline.orchestration.runner import check_session
from tierline.orchestration.session_client import interrupt_run, login_name
from tierline.orchestration.state.session_state import to_question


class TemporalCodingSession(CommandSession):
    def __init__(
        self,
        setup: AgentSetup,
        session: str,
        temporal: str,
        queue: str,
        *,
        budget: Budget | None = None,
        yes: bool = False,
        tenant: str | None = None,
    ) -> None:
        super().__init__(setup, session, budget=budget, yes=yes, tenant=tenant)
        self._engine = create_temporal_engine(temporal, queue, setup.store)
        self._hosted = HostedSession(setup.store, session, setup.agent)

    @property
    def notices(self) -> list[str]:
        return []  # This machine's sandbox is not the workers'.

    async def stream(
        self,
        goal: str,
        *,
        user: str | None = None,
        roles: Sequence[str] = (),
        deps: Any = None,
        files: AttachmentSources = (),
    ) -> AsyncGenerator[Event, None]:
        budget = self._budget.as_record() if self._budget else None
        by = checked_name(user or "user", "user")
        message = InputReceived(goal, files=load_attachments(files), roles=checked_roles(roles), budget=budget)
        await self._engine.client()  # First, so that a wrong address leaves no goal behind.
        if not (self._setup.agent.serves(self._tenant) or await self._setup.store.summary(self._id)):
            raise UsageError(self._setup.agent.tenant_refusal(self._tenant))
        await self._hosted.create(self._setup.agent.name, user, tenant=self._tenant)
        request = replace(self._setup.run_request(self._id), tenant=self._tenant)
        state = await read_state(self._setup.store, self._id)
        check_session(state, request)
        if (status := (await self.session.result()).status) == "running":
            raise session_busy_error(self._id)
        if status in ("waiting", "interrupted") and not state.has_replied:
            await interrupt_run(self._setup.store, self._id, for_new_goal=True)
        async with aclosing(self._follow(await self._hosted.post_message(message, by))) as events:
            async for event in events:
                yield event

    async def resume_stream(self, *, budget: Budget | None = None, deps: Any = None) -> AsyncGenerator[Event, None]:
        after = len(await self.session.events())
        await self._approve_allowed()
        await self._hosted.request_resume(login_name(), budget, None)
        async with aclosing(self._follow(after)) as events:
            async for event in events:
                yield event

    async def retry_stream(self, budget: Budget | None) -> AsyncGenerator[Event, None]:
        after = await self._hosted.request_resume(login_name(), budget, None, retry_failed=True)
        async with aclosing(self._follow(after)) as events:
            async for event in events:
                yield event

    async def _follow(self, after: int) -> AsyncGenerator[Event, None]:
        await self._hosted.host(login_name())
        await self._engine.wake(self._id, self._setup.agent.name)
        has_begun = False
        ending_seq = 0
        since = time.monotonic()
        async with aclosing(SessionSubscription(self._setup.store, self._id, after).batches("pause", dict)) as batches:
            async for batch in batches:
                if not has_begun and time.monotonic() - since > QUIET_SECONDS:
                    queue = self._engine.queue_of(self._setup.agent.name)
                    yield WarningIssued(
                        f"No worker of {queue} has taken the session yet. Is one running, on this store?"
                    )
                    has_begun = True
                for event in batch:
                    has_begun = has_begun or isinstance(event, RunStarted)
                    if isinstance(event, QuestionAsked) and await self._answer_unasked(to_question(event)):
                        await self._engine.wake(self._id, self._setup.agent.name)
                    elif isinstance(event, RunFinished):
                        ending_seq = event.seq
                    else:
                        yield event
        result = await self.session.result()
        yield RunFinished(cast(FinalStatus, result.status), result.to_dict()["output"], result=result, seq=ending_seq)
