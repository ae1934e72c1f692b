"""A session's commands, for callers who may send one twice. Each is in the journal before it is acknowledged."""

from dataclasses import asdict

from tierline.channels.hub.callers import Caller, ConflictError
from tierline.core.context import AgentSpec
from tierline.core.errors import UsageError
from tierline.core.events import CancelRequested, InputReceived, ResumeRequested
from tierline.core.store import Store
from tierline.core.values import checked_name, digest
from tierline.foundation.redaction import Redactor
from tierline.governance.budget import Budget
from tierline.orchestration.commands import Commands, check_room
from tierline.orchestration.journal import encode


class Steering(Commands):
    """`agent` is None if this process does not serve the session's."""

    def __init__(self, store: Store, id: str, agent: AgentSpec | None = None) -> None:
        super().__init__(store, id)
        self.agent = agent

    async def create(self, agent: str, owner: str | None, *, hosted: bool = True) -> None:
        await self._create(agent, owner, hosted=hosted)

    async def tell(self, message: InputReceived, by: str) -> int:
        """Returns the `seq` after which the message is found."""
        state = await self._existing()
        if message.key and (seq := state.agenda.keys.get(message.key)):
            first, again = (await self.events(seq - 1))[0], encode(message, self._redactor())[0]
            if not (isinstance(first, InputReceived) and (first.text, first.files) == (again.text, again.files)):
                raise ConflictError("That idempotency key was used for another request. Give each its own.")
            return seq - 1
        try:
            check_room(state, going_on=state.status in ("running", "waiting"))
        except UsageError as error:
            raise ConflictError(str(error)) from None
        await self._post(message, by, wait=True)
        return state.seq

    async def host(self, by: str) -> None:
        """Take over a session that began elsewhere, if it now has something to do."""
        if (found := await self._store.summary(self.id)) and found.due:
            return
        agenda = (await self._existing()).agenda
        if agenda.due and not agenda.hosted:
            await self._post(ResumeRequested(), by, wait=True)

    async def go_on(self, by: str, budget: Budget | None, key: str | None) -> int:
        state = await self._existing()
        await self._post(ResumeRequested(asdict(budget) if budget else None, key), by, wait=True)
        return state.seq

    async def stop(self, by: str, key: str | None) -> None:
        before = await self._existing()
        await self._post(CancelRequested(before.run, key), by, wait=True)
        # A run that was only about to start may have done so, under the next number.
        if before.agenda.due and not before.unfinished and (now := await self._existing()).run == before.run + 1:
            await self._post(CancelRequested(now.run, key), by, wait=True)

    def _redactor(self) -> Redactor:
        redactor = Redactor()
        if self.agent:
            redactor.learn_of(self.agent)
        return redactor


def scoped(caller: Caller, key: str | None) -> str | None:
    """An idempotency key as it is stored. No caller can use up another's."""
    return None if key is None else digest((caller.name, checked_name(key, "An idempotency key")))
