"""A2A task operations for one caller and one agent. Each goes through the hub, which alone decides on access."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial

from a2a.types import Message, Part, Role
from a2a.utils import errors

from tierline.capabilities.a2a.parts import parts_text
from tierline.channels.a2a import questions
from tierline.channels.a2a.renderer import A2ATaskUpdate, A2AUpdateRenderer
from tierline.channels.a2a.tasks import A2AContext, A2ATask
from tierline.channels.hub import Caller, Hub
from tierline.channels.hub.auth import TokenCheck, while_authorized
from tierline.channels.hub.hosted_session import scoped_idempotency_key
from tierline.channels.hub.journal_reader import JournalReader
from tierline.channels.limits.memory_quota import MemoryClaim
from tierline.core.errors import NotFoundError, UsageError
from tierline.core.files import File, quoted_text_file
from tierline.core.json_values import digest
from tierline.foundation.files.attachments import load_attachments

STOP_SECONDS = 10.0  # That a cancel waits for the task's tools to stop.
MAX_LISTED = 200  # Sessions that a list of tasks is drawn from. Each one's journal is read.
_COPIES = 5  # Of a task that is being sent, the SDK keeps a protobuf, a dict, its JSON and a frame.


@dataclass(frozen=True)
class A2ATaskHandle:
    """A task, and the context that it is a part of. `problem` is why the message that led here was not taken."""

    journal: JournalReader
    context: A2AContext
    task: A2ATask
    problem: str | None = None


@dataclass(frozen=True)
class A2ATaskService:
    hub: Hub
    caller: Caller
    agent: str
    claim: MemoryClaim

    async def find(self, id: str, key: str | None = None) -> A2ATaskHandle:
        """With a `key`, the context also remembers the task that took that message."""

        def wanted(task: A2ATask) -> bool:
            return task.id == id or (key is not None and task.has_key(key))

        with suppress(UsageError):
            journal, context = await self._load_context(id.rpartition(":")[0], wanted)
            for task in context.tasks:
                if task.id == id:
                    return A2ATaskHandle(journal, context, task)
        raise errors.TaskNotFoundError(f"You have no task {id!r:.80} with the agent {self.agent}.")

    async def tasks(self, session: str) -> list[A2ATask]:
        """Those of one context or, if none is named, of the latest, without their content."""
        if session:
            sessions = [session]
        else:
            latest = await self.hub.sessions(self.caller, MAX_LISTED)
            sessions = [summary.session for summary in latest if summary.agent == self.agent]
        found = []
        for id in sessions:
            with suppress(NotFoundError):
                _, context = await self._load_context(id, lambda task: False)
                for task in context.tasks:
                    task.forget_content()
                    found.append(task)
        return found

    async def with_content(self, listed: Sequence[A2ATask]) -> list[A2ATask]:
        await self.claim.hold("listed", _COPIES * sum(task.size for task in listed))
        ids = {task.id for task in listed}
        found: dict[str, A2ATask] = {}
        for session in {task.session for task in listed}:
            with suppress(NotFoundError):
                _, context = await self._load_context(session, lambda task: task.id in ids)
                found |= {task.id: task for task in context.tasks if task.id in ids}
        return [found[task.id] for task in listed if task.id in found]

    async def accept_message(self, message: Message) -> A2ATaskHandle:
        if message.role != Role.ROLE_USER:
            raise errors.InvalidParamsError("A message to an agent has the role ROLE_USER.")
        key = digest(("a2a", self.agent, message.message_id))
        if message.task_id:
            return await self._answer_question(message, key)
        return await self._start_task(message, key)

    async def cancel(self, id: str) -> A2ATask:
        if (task := (await self.find(id)).task).is_final:
            raise errors.TaskNotCancelableError(f"The task has already ended as {task.phase}.")
        await self.hub.cancel(self.caller, task.session)
        handle = await self.find(id)
        if not handle.task.is_final:
            with suppress(TimeoutError):
                async with asyncio.timeout(STOP_SECONDS), aclosing(self.follow(handle)) as updates:
                    async for _ in updates:
                        pass
        return handle.task

    async def follow(
        self, handle: A2ATaskHandle, is_authorized: TokenCheck | None = None
    ) -> AsyncGenerator[A2ATaskUpdate, None]:
        """Keep `handle` up to date until its task next comes to rest, or the hub closes."""
        context = handle.context
        task = handle.task
        renderer = A2AUpdateRenderer(task)
        subscription = self.hub.batches(self.caller, handle.journal, context.follow_after, "end")
        if is_authorized:
            subscription = while_authorized(subscription, is_authorized)
        async with aclosing(subscription) as batches:
            async for batch in batches:
                for event in batch:
                    if 0 < event.seq <= context.seq:
                        continue
                    before = task.phase
                    for update in renderer.render(event, context.apply(event)):
                        yield update
                    if task.is_at_rest and task.phase != before:
                        return
                await self._claim_for(context)

    async def _start_task(self, message: Message, key: str) -> A2ATaskHandle:
        session = message.context_id or self.hub.new_id(self.caller, key)
        stored_key = scoped_idempotency_key(self.caller, key)
        with suppress(NotFoundError):
            _, context = await self._load_context(session, lambda task: task.has_key(stored_key))
            if (other := context.unfinished_task) and not (other.has_replied or context.task_with_key(stored_key)):
                raise errors.UnsupportedOperationError(
                    f"This context has the unfinished task {other.id}. Answer it with its taskId, wait or cancel it."
                )
        files = [_to_file(part) for part in message.parts if _is_file(part)]
        try:
            text = parts_text(_with_file_name(part) for part in message.parts if not _is_file(part))
            load_attachments(files)
        except UsageError as error:
            raise errors.ContentTypeNotSupportedError(str(error)) from None
        await self.hub.send(self.caller, session, text, agent=self.agent, key=key, files=files)
        journal, context = await self._load_context(session, lambda task: task.has_key(stored_key))
        if not (task := context.task_with_key(stored_key)):
            raise errors.InternalError("The message is stored, but its session is busy. Send it again with this id.")
        return A2ATaskHandle(journal, context, task)

    async def _answer_question(self, message: Message, key: str) -> A2ATaskHandle:
        stored_key = scoped_idempotency_key(self.caller, key)
        handle = await self.find(message.task_id, stored_key)
        task = handle.task
        if message.context_id not in ("", task.session):
            raise errors.InvalidParamsError(f"That task is in the context {task.session}.")
        if handle.context.task_with_key(stored_key):
            return handle
        if task.phase != "input_required":
            can_go_on = task.is_final or task.has_replied
            advice = "Send a message with its contextId alone to go on" if can_go_on else "Wait for it, or cancel it"
            raise errors.UnsupportedOperationError(f"The task is {task.phase}, and asks nothing. {advice}.")
        try:
            question, answer = questions.parse_answer(message, task, self.caller.name)
            await self.hub.answer(self.caller, task.session, question.id, answer, key=key)
        except UsageError as error:
            return replace(await self.find(task.id), problem=str(error))
        return await self.find(task.id)

    async def _load_context(self, session: str, wanted: Callable[[A2ATask], bool]) -> tuple[JournalReader, A2AContext]:
        journal = await self.hub.reader(self.caller, session, self.claim)
        if (await self.hub.summary(self.caller, session)).agent != self.agent:
            raise NotFoundError(f"The context {session} belongs to another agent.")
        context = A2AContext(session, wanted)
        await journal.replay(context.apply, partial(self._claim_for, context))
        return journal, context

    async def _claim_for(self, context: A2AContext) -> None:
        await self.claim.hold("tasks", _COPIES * context.weight)


def _to_file(part: Part) -> File:
    return File(part.raw, part.filename, part.media_type)


def _with_file_name(part: Part) -> Part:
    """A part of a text type is in the message itself, where guardrails read it and a workflow can take it."""
    if not (part.raw and part.filename):
        return part
    (file,) = load_attachments([_to_file(part)])
    if not file.is_text:
        raise UsageError(f"{file.name} is not text. Send it with the media type {file.media_type}.")
    return Part(text=quoted_text_file(file))


def _is_file(part: Part) -> bool:
    return part.HasField("raw") and not part.media_type.startswith("text/")
