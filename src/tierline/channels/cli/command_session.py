"""`CommandSession`: a coding session, with the two other ways in which a command can begin an attempt."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from tierline.coding.output_schema import ORIGIN_KEY
from tierline.coding.session import CodingSession
from tierline.core.events import Event
from tierline.governance.budget import Budget
from tierline.governance.policy.coding_policy import CodingAgentPolicy
from tierline.orchestration.journal import read_state


class CommandSession(CodingSession):
    """Like its other streams, these leave out the questions that need no person."""

    @property
    def has_output_schema(self) -> bool:
        return ORIGIN_KEY in self._setup.origin

    @property
    def reads_are_free(self) -> bool:
        """Whether it is a folder's agent, and no rule limits what that reads in its workspace."""
        permissions = self._setup.permissions
        return bool(self.root) and isinstance(permissions, CodingAgentPolicy) and permissions.reads_are_free

    async def retry_stream(self, budget: Budget | None) -> AsyncGenerator[Event, None]:
        await self._approve_allowed()
        attempt = self.session.resume_stream(budget=budget, retry_failed=True)
        async with aclosing(self._auto_approve(self._id, attempt)) as events:
            async for event in events:
                yield event

    async def undo_stream(self, run: int, by: str | None) -> AsyncGenerator[Event, None]:
        state = await read_state(self._setup.store, self._id)
        if state.undoes == run:  # The questions of any other run are withdrawn, and must not be approved.
            await self._approve_allowed()
        attempt = self.session.undo_stream(run=run, by=by)
        async with aclosing(self._auto_approve(self._id, attempt)) as events:
            async for event in events:
                yield event
