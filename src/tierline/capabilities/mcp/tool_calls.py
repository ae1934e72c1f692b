"""Runs an MCP tool call up to its result or to an elicitation. A person's answer is sent to the server once.

On protocol 2026-07-28 the server returns its question and forgets the call, so all that is needed to resume fits in
the journal. On earlier versions the server asks in the middle of the call, which has to stay open here until the
answer comes.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mcp_types as types
from mcp.shared.exceptions import MCPError, SessionNotFoundError
from pydantic import ValidationError

from tierline.capabilities.mcp.connections.connection import MCPConnection, MCPSession
from tierline.capabilities.mcp.protocol.content import convert_call_result
from tierline.capabilities.mcp.settings import MCPAddress
from tierline.capabilities.mcp.taint import is_tainted
from tierline.core.context import Context
from tierline.core.errors import Outcome, ToolError
from tierline.core.json_values import digest
from tierline.core.tools import Elicitation

Json = dict[str, Any]
MAX_ROUNDS = 100  # Times that a server may say "ask again" with no question.
MAX_PARKED = 1000  # Open calls that wait for people. Past that, the oldest is cancelled.


@dataclass(frozen=True)
class MCPToolCall:
    name: str
    arguments: Json
    repeatable: bool
    reads: bool
    timeout: float | None
    ctx: Context
    meta: Json
    on_taint: Callable[[], object]

    @property
    def run(self) -> tuple[str, str]:
        return self.ctx.session, self.ctx.path.partition("/")[0]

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


class MCPCallManager:
    def __init__(self, title: str, address: MCPAddress) -> None:
        self.connection = MCPConnection(title, address, self._elicited)
        self._working: set[_OpenMCPCall] = set()
        self._parked: dict[str, _OpenMCPCall] = {}
        self._turn = asyncio.Lock()

    @property
    def waits_for_people(self) -> bool:
        return bool(self._parked)

    async def begin(self, call: MCPToolCall, known: Json | None = None) -> object:
        """`known` has answers that were given but never reached the server, by the digest of their question."""
        known = known or {}
        for token, parked in list(self._parked.items()):  # A later run of a session has withdrawn its questions.
            if parked.call.run[0] == call.run[0] and parked.call.run != call.run:
                self._drop(token)
        result = await self.connection.ask(lambda link: self._first(link, call))
        while True:
            if isinstance(result, types.InputRequiredResult):
                result = await self._rounds(call, _input_required_state(result), known)
            if not (isinstance(result, Elicitation) and "open" in result.state and result.state["asked"] in known):
                return result
            result = await self._reopen(call, result.state, known.pop(result.state["asked"]))

    async def resume(self, call: MCPToolCall, state: Json, form: Json | None) -> object:
        response = {"action": "decline"} if form is None else {"action": "accept", "content": form}
        if "open" in state:
            return await self._reopen(call, state, response)
        if "afresh" in state:
            return await self._afresh(call, state["afresh"], refused=form is None, agreed=True)
        try:
            if (await self.connection.link()).modern:  # An earlier protocol would take the answer for a new call.
                return await self._rounds(call, state, {state["asked"]: response})
        except ToolError as error:
            if not (isinstance(error.__cause__, MCPError) and "requeststate" in str(error.__cause__).lower()):
                raise
        known = {digest(state["questions"][key]): answer for key, answer in state["answers"].items()}
        return await self._afresh(call, known | {state["asked"]: response}, refused=form is None)

    async def _afresh(self, call: MCPToolCall, known: Json, *, refused: bool, agreed: bool = False) -> object:
        """The server has lost the call, so the answers were not used. But what it did before it asked may stand."""
        if refused:
            raise ToolError(f"A person declined what {self.connection.title} asked. Do not repeat the call.")
        if agreed or call.repeatable:
            return await self.begin(call, known)
        prompt = (
            f"{self.connection.title} no longer has this call, so your answer has not reached it. Start it again, "
            "with the same answer? Whatever it did before it asked would be done again."
        )
        return Elicitation(prompt, {"type": "object", "properties": {}}, {"afresh": known})

    async def _rounds(self, call: MCPToolCall, state: Json, known: Json) -> object:
        for _ in range(MAX_ROUNDS):
            answers = dict(state["answers"])
            for key, question in state["questions"].items():
                if key not in answers and digest(question) not in known:
                    return self._inquiry(question, state | {"answers": answers})
                answers[key] = answers.get(key) or known.pop(digest(question))
            if not answers:
                await asyncio.sleep(0.1)
            given = {key: _elicitation_result(state["questions"][key], answer) for key, answer in answers.items()}
            more = partial(
                _send_tool_call, current=lambda: call, input_responses=given or None, request_state=state["state"]
            )
            result = await self.connection.ask(more)
            if not isinstance(result, types.InputRequiredResult):
                return call.result(result)
            state = _input_required_state(result)
        raise ToolError(f"{self.connection.title} asked to be called again {MAX_ROUNDS} times", outcome="unknown")

    async def _first(self, link: MCPSession, call: MCPToolCall) -> object:
        if link.modern:
            result = await _send_tool_call(link, lambda: call)
            return result if isinstance(result, types.InputRequiredResult) else call.result(result)
        opened = _OpenMCPCall(call)

        def send() -> None:
            opened.task = asyncio.create_task(_send_tool_call(link, lambda: opened.call))
            opened.task.add_done_callback(lambda task: task.cancelled() or task.exception())

        return await self._follow(opened, send)

    async def _reopen(self, call: MCPToolCall, state: Json, response: Json) -> object:
        opened = self._parked.get(state["open"])
        if opened is None or opened.call.run != call.run:  # A fork has the token, but the call is its parent's.
            return await self._afresh(call, {state["asked"]: response}, refused=response["action"] == "decline")
        del self._parked[state["open"]]
        opened.call = call
        answer = opened.answer
        assert answer
        try:
            return await self._follow(opened, lambda: None if answer.done() else answer.set_result(response))
        except (MCPError, ValidationError) as error:
            raise ToolError(
                f"{self.connection.title} failed after its question: {error!s:.200}", outcome="unknown"
            ) from None

    async def _follow(self, opened: _OpenMCPCall, go: Callable[[], object]) -> object:
        """A question does not say which call it is from, so calls that may write take turns."""
        async with AsyncExitStack() as stack:
            if not opened.call.reads:
                if not await self._take_turn(opened.call.timeout):
                    outcome: Outcome = "unknown" if opened.answer else "error"
                    raise ToolError(f"{self.connection.title} is busy with other calls.", outcome=outcome)
                stack.callback(self._turn.release)
            self._working.add(opened)
            stack.callback(self._working.remove, opened)
            go()
            asked = asyncio.create_task(opened.questions.get())
            stack.callback(asked.cancel)
            try:
                async with asyncio.timeout(opened.call.timeout):
                    await asyncio.wait([opened.task, asked], return_when=asyncio.FIRST_COMPLETED)
            except (asyncio.CancelledError, TimeoutError):
                opened.task.cancel()
                raise
            if opened.task.done():
                return opened.call.result(opened.task.result())
            question, opened.answer = asked.result()
        self._parked[token := os.urandom(8).hex()] = opened
        if len(self._parked) > MAX_PARKED:
            self._drop(next(iter(self._parked)))
        return self._inquiry(question, {"open": token})

    async def _take_turn(self, timeout: float | None) -> bool:
        """It does not raise, since the gateway would take a timeout in an error's context for a lost reply."""
        try:
            return await asyncio.wait_for(self._turn.acquire(), timeout)
        except TimeoutError:
            return False

    def _drop(self, token: str) -> None:
        opened = self._parked.pop(token)
        if opened.answer and not opened.answer.done():
            opened.answer.set_result({"action": "cancel"})
        else:
            opened.task.cancel()

    async def _elicited(self, context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
        """A question that could be from more than one call is put to nobody."""
        # A parked call is at work again if the server has given up on its question.
        restless = [
            item for item in self._parked.values() if item.answer and item.answer.done() and not item.task.done()
        ]
        if len(askers := [*self._working, *restless]) != 1:
            return types.ElicitResult(action="cancel")
        answer: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        askers[0].questions.put_nowait((question := _elicitation_json(params), answer))
        return _elicitation_result(question, await answer)

    def _inquiry(self, question: Json, state: Json) -> Elicitation:
        prompt = f"{question['message']}\nOpen this, then approve: {question['url']}" if "url" in question else None
        schema = question.get("requestedSchema") or {"type": "object", "properties": {}}
        return Elicitation(prompt or question["message"], schema, state | {"asked": digest(question)})


# Runs work on the host loop, with the calls of the connection that belongs to a context's run.
UseCallManager = Callable[[Context, Callable[[MCPCallManager], Awaitable[Any]]], Awaitable[Any]]


async def _send_tool_call(link: MCPSession, current: Callable[[], MCPToolCall], **more: Any) -> Any:
    async def progress(progress: float, total: float | None, message: str | None) -> None:
        current().ctx.progress(message or current().name, done=progress, total=total)

    if link.closing.is_set():  # It was lost while the call waited for its turn.
        raise SessionNotFoundError(types.CONNECTION_CLOSED, "The connection closed before the call was sent")
    call = current()
    session = link.client.session
    more["meta"] = dict(call.meta) or None
    async with asyncio.timeout(call.timeout if link.modern else None):  # An older call stays open over its questions.
        return await session.call_tool(call.name, call.arguments, None, progress, allow_input_required=True, **more)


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
