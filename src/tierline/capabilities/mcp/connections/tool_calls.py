"""Runs an MCP tool call up to its result or to an elicitation. A person's answer is sent to the server once.

On protocol 2026-07-28 the server returns its question and forgets the call, so all that is needed to resume fits in
the journal. On earlier versions the server asks in the middle of the call, which has to stay open here until the
answer comes.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mcp_types as types
from mcp.shared.exceptions import MCPError, SessionNotFoundError
from pydantic import ValidationError

from tierline.capabilities.mcp.connections.connection import MCPConnection, MCPSession
from tierline.capabilities.mcp.protocol.content import convert_call_result
from tierline.capabilities.mcp.protocol.jsonrpc import Json
from tierline.capabilities.mcp.settings import MCPAddress
from tierline.capabilities.mcp.taint import is_tainted
from tierline.core.context import Context
from tierline.core.errors import Outcome, ToolError
from tierline.core.event_path import EventPath
from tierline.core.json_values import digest
from tierline.core.tools import Effect, Elicitation

MAX_ROUNDS = 100  # Times that a server may say "ask again" with no question.
MAX_PARKED = 1000  # Open calls that wait for people. Past that, the oldest is cancelled.


@dataclass(frozen=True)
class MCPToolCall:
    name: str
    arguments: Json
    effect: Effect
    timeout: float | None
    ctx: Context
    meta: Json
    on_taint: Callable[[], object]

    @property
    def run(self) -> tuple[str, str]:
        return self.ctx.session, EventPath(self.ctx.path).run

    def result(self, result: types.CallToolResult) -> object:
        if is_tainted(result.meta):
            self.on_taint()
        return convert_call_result(result)


@dataclass(eq=False)
class _OpenMCPCall:
    call: MCPToolCall
    task: "asyncio.Task[Any]" = field(init=False)
    questions: asyncio.Queue[tuple[Json, asyncio.Future[Json]]] = field(default_factory=asyncio.Queue)
    answer: asyncio.Future[Json] | None = None

    @property
    def is_running_again(self) -> bool:
        """Whether the server has given up on the question of this parked call, and gone on."""
        return bool(self.answer and self.answer.done() and not self.task.done())


class MCPCallManager:
    def __init__(self, title: str, address: MCPAddress) -> None:
        self.connection = MCPConnection(title, address, self._on_elicitation)
        self._active: set[_OpenMCPCall] = set()
        self._parked: dict[str, _OpenMCPCall] = {}
        self._write_lock = asyncio.Lock()

    @property
    def has_parked_calls(self) -> bool:
        return bool(self._parked)

    async def begin(self, call: MCPToolCall, unsent: Json | None = None) -> object:
        """`unsent` has answers that were given but never reached the server, by the digest of their question."""
        unsent = unsent or {}
        for token, parked in list(self._parked.items()):  # A later run of a session has withdrawn its questions.
            if parked.call.ctx.session == call.ctx.session and parked.call.run != call.run:
                self._cancel_parked(token)
        result = await self.connection.request(lambda session: self._send_first(session, call))
        while True:
            if isinstance(result, types.InputRequiredResult):
                result = await self._run_input_rounds(call, _input_required_state(result), unsent)
            if not (isinstance(result, Elicitation) and "open" in result.state and result.state["asked"] in unsent):
                return result
            result = await self._answer_open_call(call, result.state, unsent.pop(result.state["asked"]))

    async def resume(self, call: MCPToolCall, state: Json, form: Json | None) -> object:
        response = {"action": "decline"} if form is None else {"action": "accept", "content": form}
        if "open" in state:
            return await self._answer_open_call(call, state, response)
        if "afresh" in state:
            return await self._restart(call, state["afresh"], declined=form is None, confirmed=True)
        try:
            if (await self.connection.session()).is_modern:  # An earlier protocol would take the answer for a new call.
                return await self._run_input_rounds(call, state, {state["asked"]: response})
        except ToolError as error:
            if not (isinstance(error.__cause__, MCPError) and "requeststate" in str(error.__cause__).lower()):
                raise
        unsent = {digest(state["questions"][key]): answer for key, answer in state["answers"].items()}
        return await self._restart(call, unsent | {state["asked"]: response}, declined=form is None)

    async def _restart(self, call: MCPToolCall, unsent: Json, *, declined: bool, confirmed: bool = False) -> object:
        """The server has lost the call, so the answers were not used. But what it did before it asked may stand."""
        if declined:
            raise ToolError(f"A person declined what {self.connection.title} asked. Do not repeat the call.")
        if confirmed or call.effect != "write":
            return await self.begin(call, unsent)
        prompt = (
            f"{self.connection.title} no longer has this call, so your answer has not reached it. Start it again, "
            "with the same answer? Whatever it did before it asked would be done again."
        )
        return Elicitation(prompt, {"type": "object", "properties": {}}, {"afresh": unsent})

    async def _run_input_rounds(self, call: MCPToolCall, state: Json, unsent: Json) -> object:
        for _ in range(MAX_ROUNDS):
            answers = dict(state["answers"])
            for key, question in state["questions"].items():
                if key not in answers and digest(question) not in unsent:
                    return _to_elicitation(question, state | {"answers": answers})
                answers[key] = answers.get(key) or unsent.pop(digest(question))
            if not answers:
                await asyncio.sleep(0.1)
            given = {key: _elicitation_result(state["questions"][key], answer) for key, answer in answers.items()}
            options = {"input_responses": given or None, "request_state": state["state"]}
            result = await self.connection.request(partial(_send_tool_call, current=lambda: call, **options))
            if not isinstance(result, types.InputRequiredResult):
                return call.result(result)
            state = _input_required_state(result)
        raise ToolError(f"{self.connection.title} asked to be called again {MAX_ROUNDS} times", outcome="unknown")

    async def _send_first(self, session: MCPSession, call: MCPToolCall) -> object:
        if session.is_modern:
            result = await _send_tool_call(session, lambda: call)
            return result if isinstance(result, types.InputRequiredResult) else call.result(result)
        open_call = _OpenMCPCall(call)

        def send() -> None:
            open_call.task = asyncio.create_task(_send_tool_call(session, lambda: open_call.call))
            open_call.task.add_done_callback(lambda task: task.cancelled() or task.exception())

        return await self._wait_for_call(open_call, send)

    async def _answer_open_call(self, call: MCPToolCall, state: Json, response: Json) -> object:
        open_call = self._parked.get(state["open"])
        if open_call is None or open_call.call.run != call.run:  # A fork has the token, but the call is its parent's.
            return await self._restart(call, {state["asked"]: response}, declined=response["action"] == "decline")
        del self._parked[state["open"]]
        open_call.call = call
        answer = open_call.answer
        assert answer
        try:
            return await self._wait_for_call(open_call, lambda: None if answer.done() else answer.set_result(response))
        except (MCPError, ValidationError) as error:
            message = f"{self.connection.title} failed after its question: {error!s:.200}"
            raise ToolError(message, outcome="unknown") from None

    async def _wait_for_call(self, open_call: _OpenMCPCall, proceed: Callable[[], object]) -> object:
        """Up to its result or a question. A question does not name its call, so writes run one at a time."""
        async with AsyncExitStack() as stack:
            if open_call.call.effect != "read":
                if not await self._acquire_write_lock(open_call.call.timeout):
                    outcome: Outcome = "unknown" if open_call.answer else "error"
                    raise ToolError(f"{self.connection.title} is busy with other calls.", outcome=outcome)
                stack.callback(self._write_lock.release)
            self._active.add(open_call)
            stack.callback(self._active.remove, open_call)
            proceed()
            asked = asyncio.create_task(open_call.questions.get())
            stack.callback(asked.cancel)
            try:
                async with asyncio.timeout(open_call.call.timeout):
                    await asyncio.wait([open_call.task, asked], return_when=asyncio.FIRST_COMPLETED)
            except (asyncio.CancelledError, TimeoutError):
                open_call.task.cancel()
                raise
            if open_call.task.done():
                return open_call.call.result(open_call.task.result())
            question, open_call.answer = asked.result()
        token = os.urandom(8).hex()
        self._parked[token] = open_call
        if len(self._parked) > MAX_PARKED:
            self._cancel_parked(next(iter(self._parked)))
        return _to_elicitation(question, {"open": token})

    async def _acquire_write_lock(self, timeout: float | None) -> bool:
        """It does not raise, since the gateway would take a timeout in an error's context for a lost reply."""
        try:
            return await asyncio.wait_for(self._write_lock.acquire(), timeout)
        except TimeoutError:
            return False

    def _cancel_parked(self, token: str) -> None:
        open_call = self._parked.pop(token)
        if open_call.answer and not open_call.answer.done():
            open_call.answer.set_result({"action": "cancel"})
        else:
            open_call.task.cancel()

    async def _on_elicitation(self, context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
        """A question that could be from more than one call is put to nobody."""
        resumed = [each for each in self._parked.values() if each.is_running_again]
        askers = [*self._active, *resumed]
        if len(askers) != 1:
            return types.ElicitResult(action="cancel")
        answer: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        question = _elicitation_json(params)
        askers[0].questions.put_nowait((question, answer))
        return _elicitation_result(question, await answer)


def _to_elicitation(question: Json, state: Json) -> Elicitation:
    prompt = question["message"]
    if "url" in question:
        prompt += f"\nOpen this, then approve: {question['url']}"
    schema = question.get("requestedSchema") or {"type": "object", "properties": {}}
    return Elicitation(prompt, schema, state | {"asked": digest(question)})


async def _send_tool_call(session: MCPSession, current: Callable[[], MCPToolCall], **options: Any) -> Any:
    async def progress(progress: float, total: float | None, message: str | None) -> None:
        current().ctx.progress(message or current().name, done=progress, total=total)

    if session.closing.is_set():  # It was lost while the call waited for the write lock.
        raise SessionNotFoundError(types.CONNECTION_CLOSED, "The connection closed before the call was sent")
    call = current()
    options["meta"] = dict(call.meta) or None
    timeout = call.timeout if session.is_modern else None  # An older call stays open over its questions.
    async with asyncio.timeout(timeout):
        call_tool = session.client.session.call_tool
        return await call_tool(call.name, call.arguments, None, progress, allow_input_required=True, **options)


def _input_required_state(result: types.InputRequiredResult) -> Json:
    questions = {}
    for key, request in (result.input_requests or {}).items():
        if not isinstance(request, types.ElicitRequest):
            raise ToolError(f"The server asks for {request.method}, which Tierline does not offer.")
        questions[key] = _elicitation_json(request.params)
    return {"state": result.request_state, "questions": questions, "answers": {}}


def _elicitation_json(request: types.ElicitRequestParams) -> Json:
    return request.model_dump(mode="json", by_alias=True, include={"message", "requested_schema", "url"})


def _elicitation_result(question: Json, response: Json) -> types.ElicitResult:
    return types.ElicitResult.model_validate({"action": response["action"]} if "url" in question else response)
