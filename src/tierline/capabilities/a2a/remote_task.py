"""Runs one remote A2A task up to its result or its next question, which becomes a question of this session.

A question is never truncated. An answer is sent once, as the task's next message, and only to the question that it
answers. To resume from a question takes only the task's id, which the journal keeps with the question.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, Literal, cast

import msgspec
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

from tierline.capabilities.a2a.address import A2AAddress
from tierline.capabilities.a2a.client import (
    connect,
    failure_reason,
    had_no_effect,
    is_recoverable,
    is_transient,
    origin_mismatch_hint,
)
from tierline.capabilities.a2a.parts import QUESTIONS_MEDIA_TYPE, data_part, part_data, parts_text
from tierline.core.context import Context
from tierline.core.errors import ToolError
from tierline.core.json_values import as_text, digest
from tierline.core.tools import Elicitation

Json = dict[str, Any]
MAX_QUESTION = 100_000  # Characters, with its form.
CANCEL_SECONDS = 3.0  # For passing a cancel on.
OUTAGE_SECONDS = 60.0  # That a server may be away in the middle of a task.
MAX_POLL_INTERVAL = 2.0  # Seconds, for a task that is not streamed.
_STOPPED_STATES = INTERRUPTED_TASK_STATES | TERMINAL_TASK_STATES
_APPROVAL_FORM: Json = {"type": "object", "properties": {}}
_TEXT_FORM: Json = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}


class A2ARemoteQuestion(msgspec.Struct, frozen=True):
    """It has an `id` if the other side is Tierline. `mark` changes when the task has gone on to another question."""

    kind: Literal["approval", "input"]
    text: str
    id: str = ""
    schema: Json | None = None
    problem: str | None = None  # Why the last answer was not taken.
    mark: str = ""

    @property
    def form(self) -> Json:
        return self.schema or (_APPROVAL_FORM if self.kind == "approval" else _TEXT_FORM)

    def reply(self, filled: Json | None) -> Part | None:
        """A2A has no word for declining, so only Tierline is told of it."""
        if not self.id:
            return None if filled is None else Part(text=filled.get("answer", "That is done. Go on."))
        if filled is None:
            return data_part({"question": self.id, "approve": False})
        value = filled if self.schema else filled.get("answer")
        return data_part({"question": self.id, "approve": True, "value": value})


def pending_question(task: Task) -> A2ARemoteQuestion:
    message = task.status.message
    for part in message.parts:
        if part.media_type == QUESTIONS_MEDIA_TYPE:
            with suppress(msgspec.DecodeError, RecursionError, LookupError, TypeError):
                first = msgspec.convert(part_data(part)["questions"][0], A2ARemoteQuestion)
                return msgspec.structs.replace(first, mark=digest((first.id, first.text)))
    text = parts_text(message.parts) or "It needs more input, and does not say what."
    mark = digest((message.message_id, text))
    if task.status.state == TaskState.TASK_STATE_AUTH_REQUIRED:  # A key that was typed here would be journalled.
        return A2ARemoteQuestion("approval", f"{text}\nAuthorise it there, and then approve here.", mark=mark)
    return A2ARemoteQuestion("input", text, mark=mark)


class A2ARemoteTask:
    def __init__(self, name: str, address: A2AAddress, card: AgentCard, ctx: Context) -> None:
        self._name = name
        self._address = address
        self._card = card
        self._ctx = ctx
        self._task_id = ""
        self._has_response = asyncio.Event()
        self._round = 0
        self._sent = False  # Whether the message of this attempt may have had an effect.

    async def begin(self, text: str) -> object:
        try:
            async with connect(self._address, self._card) as client:
                final = await self._exchange(client, Message(parts=[Part(text=text)]))
        except Exception as error:
            failure = error
        else:
            return await self._to_result(final)
        raise self._failure(failure)  # Outside the handler, since the gateway looks for a lost reply in its context.

    async def resume(self, state: Json, form: Json | None) -> object:
        self._task_id = state["task"]
        self._round = state["round"]
        try:
            async with connect(self._address, self._card) as client:
                final = await self._send_answer(client, state["mark"], form)
        except Exception as error:
            failure = error
        else:
            if final is None:
                await self._cancel()
                raise declined_error(self._name)
            return await self._to_result(final)
        if self._sent or not is_recoverable(failure):
            raise self._failure(failure)
        return ask_again_after_failure(self._name, state, form, failure_reason(failure))

    async def _send_answer(self, client: Client, mark: str, form: Json | None) -> Task | Message | None:
        """Someone may have answered over there since, or in a fork of this session. The answer is then dropped."""
        task = await self._get_task(client)
        if task.status.state not in INTERRUPTED_TASK_STATES or (question := pending_question(task)).mark != mark:
            self._sent = True
            return await self._exchange(client, None)
        if not (reply := question.reply(form)):
            return None
        return await self._exchange(client, Message(task_id=task.id, context_id=task.context_id, parts=[reply]))

    async def _exchange(self, client: Client, message: Message | None) -> Task | Message:
        async def send_and_wait() -> Task | Message:
            if message and (final := await self._send(client, message)):
                return final
            return await self._poll_until_stopped(client)

        work = asyncio.create_task(send_and_wait())
        work.add_done_callback(lambda _: self._has_response.set())
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            try:
                if not self._task_id:  # It takes the task's id to cancel it.
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._has_response.wait(), CANCEL_SECONDS)
            finally:
                work.cancel()
                await asyncio.gather(work, return_exceptions=True)
            await self._cancel()
            raise

    async def _send(self, client: Client, message: Message) -> Task | Message | None:
        """Returns how it ended, if the server has said all of that. Otherwise the task has to be fetched."""
        message.role = Role.ROLE_USER
        message.message_id = digest((self._ctx.idempotency_key, self._round))
        streams = self._card.capabilities.streaming
        # The task's id is needed soon, to cancel by. An answer has it, and an early poll could show the old question.
        config = SendMessageConfiguration(return_immediately=not (streams or self._task_id), history_length=0)
        events = client.send_message(SendMessageRequest(message=message, configuration=config))
        self._sent = True
        last = None
        try:
            async with aclosing(cast(AsyncGenerator[StreamResponse], events)) as stream:
                async for event in stream:
                    if event.HasField("message"):
                        return event.message
                    last = event
                    update = event.status_update
                    self._task_id = self._task_id or event.task.id or update.task_id or event.artifact_update.task_id
                    self._has_response.set()
                    if update.status.state in _STOPPED_STATES:
                        break
                    if note := parts_text(update.status.message.parts):
                        self._ctx.progress(note)
        except Exception as error:
            self._sent = last is not None or not had_no_effect(error)
            if not (self._sent and self._task_id):
                raise
            return None
        if not (last and self._task_id):
            raise ToolError("it answered with neither a task nor a message")
        return last.task if last.task.status.state in _STOPPED_STATES else None

    async def _poll_until_stopped(self, client: Client) -> Task:
        interval = 0.05
        last_seen = time.monotonic()
        while True:
            try:
                if (task := await self._get_task(client)).status.state in _STOPPED_STATES:
                    return task
                last_seen = time.monotonic()
            except Exception as error:
                if not is_transient(error) or time.monotonic() - last_seen > OUTAGE_SECONDS:
                    raise
            interval = min(MAX_POLL_INTERVAL, interval * 1.5)
            await asyncio.sleep(interval)

    async def _get_task(self, client: Client) -> Task:
        return await client.get_task(GetTaskRequest(id=self._task_id, history_length=1))

    async def _cancel(self) -> None:
        if self._task_id:
            await cancel_task(self._address, self._card, self._task_id)

    async def _to_result(self, final: Task | Message) -> object:
        if isinstance(final, Message):
            return _result_value([list(final.parts)], "\n")
        state = final.status.state
        status_parts = list(final.status.message.parts)
        if state in INTERRUPTED_TASK_STATES:
            return await self._elicitation(pending_question(final))
        if state != TaskState.TASK_STATE_COMPLETED:
            how = TaskState.Name(state).removeprefix("TASK_STATE_").lower()
            raise ToolError(
                f"The task of {self._name} ended as {how}, and a part of it may be done. {parts_text(status_parts)}"
            )
        if final.artifacts:
            return _result_value([list(artifact.parts) for artifact in final.artifacts], "")
        last = [list(message.parts) for message in final.history[-1:] if message.role == Role.ROLE_AGENT]
        return _result_value([status_parts] if status_parts else last, "\n")

    async def _elicitation(self, question: A2ARemoteQuestion) -> Elicitation:
        prompt = "\n".join(filter(None, [f"The remote agent {self._name} asks:", question.problem, question.text]))
        if len(prompt) + len(as_text(question.form)) > MAX_QUESTION:
            await self._cancel()
            raise ToolError(f"{self._name} asked a question of over {MAX_QUESTION:,} characters, so it was cancelled.")
        state = {"task": self._task_id, "mark": question.mark, "round": self._round + 1}
        state |= {"server": digest(self._address.url), "prompt": prompt, "form": question.form}
        return Elicitation(prompt, question.form, state)

    def _failure(self, error: Exception) -> ToolError:
        task = f" in its task {self._task_id:.200}" if self._task_id else ""
        hint = origin_mismatch_hint(self._address, self._card)
        message = f"The remote agent {self._name} failed{task}: {failure_reason(error)}.{hint}"
        return ToolError(message, outcome="unknown" if self._sent else "error")


async def cancel_task(address: A2AAddress, card: AgentCard, task: str) -> None:
    with suppress(Exception):
        async with asyncio.timeout(CANCEL_SECONDS), connect(address, card) as client:
            await client.cancel_task(CancelTaskRequest(id=task))


def declined_error(name: str) -> ToolError:
    return ToolError(f"A person declined what {name} asked. Do not repeat the call.")


def ask_again_after_failure(name: str, state: Json, form: Json | None, reason: str) -> Elicitation:
    """The task still waits over there, so the question stays open here."""
    if form is None:
        raise declined_error(name)
    prompt = f"Your answer was not sent, because {name} could not be reached ({reason}). Answer again once it can."
    return Elicitation(f"{prompt}\n{state['prompt']}", state["form"], state)


def _result_value(groups: list[list[Part]], separator: str) -> object:
    match groups:
        case [[only]] if only.HasField("data"):
            return part_data(only)
    return "\n\n".join(parts_text(parts, separator) for parts in groups) or "It is done, and there is no answer."
