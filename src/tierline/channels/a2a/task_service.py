"""A2A task operations for one caller and one agent. Each goes through the hub, which alone decides on access."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial

from a2a.types import Message, Role
from a2a.utils import errors

from tierline.capabilities.a2a.parts import parts_text
from tierline.channels.a2a import questions
from tierline.channels.a2a.renderer import A2ATaskUpdate, A2AUpdateRenderer
from tierline.channels.a2a.tasks import A2AContext, A2ATask
from tierline.channels.hub import Caller, Hub, NotFoundError
from tierline.channels.hub.auth import TokenCheck, while_authorized
from tierline.channels.hub.hosted_session import scoped_idempotency_key
from tierline.channels.hub.journal_reader import JournalReader
from tierline.channels.limits.memory_quota import MemoryClaim
from tierline.core.errors import UsageError
from tierline.core.json_values import digest
from tierline.foundation.files.attachments import load_attachments

STOP_SECONDS = 10.0  # That a cancel waits for the task's tools to stop.
MAX_LISTED = 200  # Sessions that a list of tasks is drawn from. Each one's journal is read.
_COPIES = 5  # Of a task that is being sent, the SDK keeps a protobuf, a dict, its JSON and a frame.


@dataclass(frozen=True)
class A2ATaskHandle:
    """A task, and the fold that it is a part of. `problem` is why the message that led here was not taken."""

    journal: JournalReader
    context: A2AContext
    work: A2ATask
    problem: str | None = None


@dataclass(frozen=True)
class A2ATaskService:
    hub: Hub
    caller: Caller
    agent: str
    claim: MemoryClaim

    async def find(self, id: str, key: str | None = None) -> A2ATaskHandle:
        """With a `key`, the context also remembers the task that took that message."""

        def wanted(work: A2ATask) -> bool:
            return work.id == id or (key is not None and work.took(key))

        with suppress(UsageError):
            journal, context = await self._context(id.rpartition(":")[0], wanted)
            for work in context.tasks:
                if work.id == id:
                    return A2ATaskHandle(journal, context, work)
        raise errors.TaskNotFoundError(f"You have no task {id!r:.80} with the agent {self.agent}.")

    async def tasks(self, session: str) -> list[A2ATask]:
        """Those of one context or, if none is named, of the latest, without their content."""
        latest = () if session else await self.hub.sessions(self.caller, MAX_LISTED)
        found = []
        for id in [session] if session else [one.session for one in latest if one.agent == self.agent]:
            with suppress(NotFoundError):
                _, context = await self._context(id, lambda work: False)
                for work in context.tasks:
                    work.forget_content()
                    found.append(work)
        return found

    async def with_content(self, listed: Sequence[A2ATask]) -> list[A2ATask]:
        await self.claim.hold("listed", _COPIES * sum(work.size for work in listed))
        ids = {work.id for work in listed}
        found: dict[str, A2ATask] = {}
        for session in {work.session for work in listed}:
            with suppress(NotFoundError):
                _, context = await self._context(session, lambda work: work.id in ids)
                found |= {work.id: work for work in context.tasks if work.id in ids}
        return [found[work.id] for work in listed if work.id in found]

    async def take(self, message: Message) -> A2ATaskHandle:
        if message.role != Role.ROLE_USER:
            raise errors.InvalidParamsError("A message to an agent has the role ROLE_USER.")
        key = digest(("a2a", self.agent, message.message_id))
        return await (self._reply if message.task_id else self._begin)(message, key)

    async def cancel(self, id: str) -> A2ATask:
        if (work := (await self.find(id)).work).over:
            raise errors.TaskNotCancelableError(f"The task has already ended as {work.phase}.")
        await self.hub.cancel(self.caller, work.session)
        place = await self.find(id)
        if not place.work.over:
            with suppress(TimeoutError):
                async with asyncio.timeout(STOP_SECONDS), aclosing(self.follow(place)) as updates:
                    async for _ in updates:
                        pass
        return place.work

    async def follow(
        self, place: A2ATaskHandle, still: TokenCheck | None = None
    ) -> AsyncGenerator[A2ATaskUpdate, None]:
        """Keep `place` up to date until its task next comes to rest, or the hub closes."""
        context = place.context
        work = place.work
        updates = A2AUpdateRenderer(work)
        after = context.streaming - 1 if context.streaming else context.seq  # Only then is its text given in full.
        every = self.hub.batches(self.caller, place.journal, after, "end")
        async with aclosing(while_authorized(every, still) if still else every) as batches:
            async for batch in batches:
                for event in batch:
                    if 0 < event.seq <= context.seq:
                        continue
                    before = work.phase
                    if event.seq:
                        context.apply(event)
                    for update in updates.of(event):
                        yield update
                    if work.at_rest and work.phase != before:
                        return
                await self._claim_for(context)

    async def _begin(self, message: Message, key: str) -> A2ATaskHandle:
        session = message.context_id or self.hub.new_id(self.caller, key)
        stored = scoped_idempotency_key(self.caller, key)
        with suppress(NotFoundError):
            _, context = await self._context(session, lambda work: work.took(stored))
            if (live := context.live) and not context.having(stored):
                raise errors.UnsupportedOperationError(
                    f"This context has the unfinished task {live.id}. Answer it with its taskId, wait or cancel it."
                )
        binary = [part.HasField("raw") and not part.media_type.startswith("text/") for part in message.parts]
        files = [part.raw for part, is_file in zip(message.parts, binary, strict=True) if is_file]
        text = parts_text(part for part, is_file in zip(message.parts, binary, strict=True) if not is_file)
        try:
            load_attachments(files)
        except UsageError as error:
            raise errors.ContentTypeNotSupportedError(str(error)) from None
        await self.hub.send(self.caller, session, text, agent=self.agent, key=key, files=files)
        journal, context = await self._context(session, lambda work: work.took(stored))
        if not (work := context.having(stored)):
            raise errors.InternalError("The message is stored, but its session is busy. Send it again with this id.")
        return A2ATaskHandle(journal, context, work)

    async def _reply(self, message: Message, key: str) -> A2ATaskHandle:
        place = await self.find(message.task_id, scoped_idempotency_key(self.caller, key))
        work = place.work
        if message.context_id not in ("", work.session):
            raise errors.InvalidParamsError(f"That task is in the context {work.session}.")
        if place.context.having(scoped_idempotency_key(self.caller, key)):
            return place
        if work.phase != "input_required":
            then = "Send a message with its contextId alone to go on" if work.over else "Wait for it, or cancel it"
            raise errors.UnsupportedOperationError(f"The task is {work.phase}, and asks nothing. {then}.")
        try:
            question, answer = questions.parse_answer(message, work, self.caller.name)
            given = {"arguments": answer.arguments, "reason": answer.reason, "value": answer.value}
            await self.hub.answer(self.caller, work.session, question, answer.approve, **given, key=key)
        except UsageError as error:
            now = await self.find(work.id)
            return replace(now, problem=str(error))
        return await self.find(work.id)

    async def _context(self, session: str, wanted: Callable[[A2ATask], bool]) -> tuple[JournalReader, A2AContext]:
        journal = await self.hub.reader(self.caller, session, self.claim)
        if (await self.hub.summary(self.caller, session)).agent != self.agent:
            raise NotFoundError(f"The context {session} belongs to another agent.")
        context = A2AContext(session, wanted)
        await journal.replay(context.apply, partial(self._claim_for, context))
        return journal, context

    async def _claim_for(self, context: A2AContext) -> None:
        await self.claim.hold("tasks", _COPIES * context.weight)
