"""One remote task, up to its result or its next question. An answer is sent once, and only to what it answers.

All that is needed to go on from a question is the task's id, which the journal keeps with the question.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import cast

from a2a.client import Client
from a2a.types import (
    AgentCard,
    CancelTaskRequest,
    GetTaskRequest,
    Message,
    Part,
    Role,
    SendMessageConfiguration,
    SendMessageRequest,
    StreamResponse,
    Task,
    TaskState,
)
from a2a.utils.constants import INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES

from tierline.capabilities.a2a.address import Address
from tierline.capabilities.a2a.link import connect, curable, elsewhere, passing, reason, refused
from tierline.capabilities.a2a.parts import data_of, text_of
from tierline.capabilities.a2a.questions import MAX_QUESTION, Asked, Json, asked
from tierline.core.context import Context
from tierline.core.errors import ToolError
from tierline.core.tools import Inquiry
from tierline.core.values import as_text, digest

CANCEL_SECONDS = 3.0  # For passing a cancel on.
OUTAGE_SECONDS = 60.0  # That a server may be away in the middle of a task.
MAX_PAUSE = 2.0  # Seconds between two looks at a task that is not streamed.
_AT_REST = INTERRUPTED_TASK_STATES | TERMINAL_TASK_STATES


class Call:
    def __init__(self, name: str, address: Address, card: AgentCard, ctx: Context) -> None:
        self._name, self._address, self._card, self._ctx = name, address, card, ctx
        self._task = ""
        self._heard = asyncio.Event()
        self._round = 0
        self._sent = False  # Whether the message of this stretch may have had an effect.

    async def begin(self, text: str) -> object:
        try:
            async with connect(self._address, self._card) as client:
                ending = await self._exchange(client, Message(parts=[Part(text=text)]))
        except Exception as error:
            failure = error
        else:
            return await self._outcome(ending)
        raise self._failure(failure)  # Outside the handler, since the gateway looks for a lost reply in its context.

    async def resume(self, state: Json, form: Json | None) -> object:
        self._task, self._round = state["task"], state["round"]
        try:
            async with connect(self._address, self._card) as client:
                ending = await self._answer(client, state["mark"], form)
        except Exception as error:
            failure = error
        else:
            if ending is None:
                await self._cancel()
                raise declined(self._name)
            return await self._outcome(ending)
        if self._sent or not curable(failure):
            raise self._failure(failure)
        return undelivered(self._name, state, form, reason(failure))

    async def _answer(self, client: Client, mark: str, form: Json | None) -> Task | Message | None:
        """Someone may have answered over there since, or in a fork of this session. The answer is then dropped."""
        task = await self._look(client)
        if task.status.state not in INTERRUPTED_TASK_STATES or (question := asked(task)).mark != mark:
            self._sent = True
            return await self._exchange(client, None)
        if not (reply := question.reply(form)):
            return None
        return await self._exchange(client, Message(task_id=task.id, context_id=task.context_id, parts=[reply]))

    async def _exchange(self, client: Client, message: Message | None) -> Task | Message:
        async def carry() -> Task | Message:
            return (message and await self._send(client, message)) or await self._await_rest(client)

        work = asyncio.create_task(carry())
        work.add_done_callback(lambda _: self._heard.set())
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            try:
                if not self._task:  # It takes the task's id to cancel it.
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._heard.wait(), CANCEL_SECONDS)
            finally:
                work.cancel()
                await asyncio.gather(work, return_exceptions=True)
            await self._cancel()
            raise

    async def _send(self, client: Client, message: Message) -> Task | Message | None:
        """Returns how it ended, if the server has said all of that. Otherwise the task has to be fetched."""
        message.role, message.message_id = Role.ROLE_USER, digest((self._ctx.idempotency_key, self._round))
        streams = self._card.capabilities.streaming
        # The task's id is needed soon, to cancel by. An answer has it, and an early look could show the old question.
        wishes = SendMessageConfiguration(return_immediately=not (streams or self._task), history_length=0)
        events = client.send_message(SendMessageRequest(message=message, configuration=wishes))
        self._sent, last = True, None
        try:
            async with aclosing(cast(AsyncGenerator[StreamResponse], events)) as stream:
                async for event in stream:
                    if event.HasField("message"):
                        return event.message
                    last, update = event, event.status_update
                    self._task = self._task or event.task.id or update.task_id or event.artifact_update.task_id
                    self._heard.set()
                    if update.status.state in _AT_REST:
                        break
                    if note := text_of(update.status.message.parts):
                        self._ctx.progress(note)
        except Exception as error:
            self._sent = last is not None or not refused(error)
            if not (self._sent and self._task):
                raise
            return None
        if not (last and self._task):
            raise ToolError("it answered with neither a task nor a message")
        return last.task if last.task.status.state in _AT_REST else None

    async def _await_rest(self, client: Client) -> Task:
        pause, seen = 0.05, time.monotonic()
        while True:
            try:
                if (task := await self._look(client)).status.state in _AT_REST:
                    return task
                seen = time.monotonic()
            except Exception as error:
                if not passing(error) or time.monotonic() - seen > OUTAGE_SECONDS:
                    raise
            await asyncio.sleep(pause := min(MAX_PAUSE, pause * 1.5))

    async def _look(self, client: Client) -> Task:
        return await client.get_task(GetTaskRequest(id=self._task, history_length=1))

    async def _cancel(self) -> None:
        if self._task:
            await cancel_task(self._address, self._card, self._task)

    async def _outcome(self, ending: Task | Message) -> object:
        if isinstance(ending, Message):
            return _value([list(ending.parts)], "\n")
        state, said = ending.status.state, list(ending.status.message.parts)
        if state in INTERRUPTED_TASK_STATES:
            return await self._inquiry(asked(ending))
        if state != TaskState.TASK_STATE_COMPLETED:
            how = TaskState.Name(state).removeprefix("TASK_STATE_").lower()
            raise ToolError(f"The task of {self._name} ended as {how}, and a part of it may be done. {text_of(said)}")
        if ending.artifacts:
            return _value([list(artifact.parts) for artifact in ending.artifacts], "")
        last = [list(message.parts) for message in ending.history[-1:] if message.role == Role.ROLE_AGENT]
        return _value([said] if said else last, "\n")

    async def _inquiry(self, question: Asked) -> Inquiry:
        prompt = "\n".join(filter(None, [f"The remote agent {self._name} asks:", question.problem, question.text]))
        if len(prompt) + len(as_text(question.form)) > MAX_QUESTION:
            await self._cancel()
            raise ToolError(f"{self._name} asked a question of over {MAX_QUESTION:,} characters, so it was cancelled.")
        state = {"task": self._task, "mark": question.mark, "round": self._round + 1}
        state |= {"server": digest(self._address.url), "prompt": prompt, "form": question.form}
        return Inquiry(prompt, question.form, state)

    def _failure(self, error: Exception) -> ToolError:
        task = f" in its task {self._task:.200}" if self._task else ""
        message = f"The remote agent {self._name} failed{task}: {reason(error)}.{elsewhere(self._address, self._card)}"
        return ToolError(message, outcome="unknown" if self._sent else "error")


async def cancel_task(address: Address, card: AgentCard, task: str) -> None:
    with suppress(Exception):
        async with asyncio.timeout(CANCEL_SECONDS), connect(address, card) as client:
            await client.cancel_task(CancelTaskRequest(id=task))


def declined(name: str) -> ToolError:
    return ToolError(f"A person declined what {name} asked. Do not repeat the call.")


def undelivered(name: str, state: Json, form: Json | None, why: str) -> Inquiry:
    """The task still waits over there, so the question stays open here."""
    if form is None:
        raise declined(name)
    prompt = f"Your answer was not sent, because {name} could not be reached ({why}). Answer again once it can."
    return Inquiry(f"{prompt}\n{state['prompt']}", state["form"], state)


def _value(groups: list[list[Part]], joint: str) -> object:
    match groups:
        case [[only]] if only.HasField("data"):
            return data_of(only)
        case _:
            return "\n\n".join(text_of(parts, joint) for parts in groups) or "It is done, and there is no answer."
