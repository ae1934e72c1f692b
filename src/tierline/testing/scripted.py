"""`Scripted`, a mock model that replies from a script.

Its reply depends only on the history that it is sent, so it works across resumes and processes.
"""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from operator import countOf
from typing import Any

from msgspec.structs import replace

from tierline.core.errors import ModelError
from tierline.core.json_values import to_json_value
from tierline.core.messages import FREE, Message, ModelStreamHandler, Reply, Request, ToolCall, Usage

# Text to answer with, a call, several calls (and text) in one reply, a whole Reply, or an error to raise.
ScriptedTurn = str | ToolCall | Sequence[str | ToolCall] | Reply | Exception
ScriptFunction = Callable[[Sequence[Message]], ScriptedTurn | Awaitable[ScriptedTurn]]


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """A turn for `Scripted`, in which the model calls the tool of this name with these arguments.

    Example:
        model = Scripted(call("stock", sku="A-17"), "We have 7.")
    """
    return ToolCall(tool, to_json_value(arguments))


class Scripted:
    """A model for tests. It replies with its turns in order, or with what one function of the history returns.

    The next turn is found by counting the replies already in the history. A message there has `.text`; a reply also
    has `.tool_calls`, and a tool's result has `.name` and `.failed`. Unless a `Reply` says otherwise, a request uses
    10 input and 10 output tokens. `requests` keeps all that were received.

    Args:
        turns: Each is a text, a `call`, a list of those, a `Reply`, a `ModelError` to raise, or a function that gives
            one.

    Attributes:
        window: The context size in tokens, which is None unless you set it.
        name: "scripted".

    Example:
        agent = Agent(Scripted(call("stock", sku="A-17"), "We have 7."), tools=[stock])
        assert (await agent.run("How many A-17?")).output == "We have 7."
    """

    name = "scripted"
    window: int | None = None
    secrets = ()

    def __init__(self, *turns: ScriptedTurn | ScriptFunction) -> None:
        self._turns = turns
        self.requests: list[Request] = []

    async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
        await listener.attempt(self.name, FREE)
        self.requests.append(request)
        await asyncio.sleep(0)  # Others get a turn, as they would while a real model thinks.
        number = countOf(map(type, request.messages), Reply)
        if len(self._turns) == 1 and callable(self._turns[0]):
            turn: Any = self._turns[0]
        elif number < len(self._turns):
            turn = self._turns[number]
        else:
            raise ModelError(f"The script has {len(self._turns)} turns, and the agent asked for another.")
        turn = turn(request.messages) if callable(turn) else turn
        reply = _turn_to_reply(await turn if inspect.isawaitable(turn) else turn, number)
        if reply.reasoning:
            listener.reasoning(reply.reasoning)
        for word in re.findall(r"\s*\S+|\s+", reply.text):
            listener.text(word)
        return reply


def _turn_to_reply(turn: ScriptedTurn, number: int) -> Reply:
    if isinstance(turn, Exception):
        raise turn
    if not isinstance(turn, Reply):
        parts = [turn] if isinstance(turn, str | ToolCall) else turn
        text = "".join(part for part in parts if isinstance(part, str))
        turn = Reply(text, tool_calls=tuple(part for part in parts if isinstance(part, ToolCall)), usage=Usage(10, 10))
    calls = (replace(each, id=each.id or f"call_{number}_{index}") for index, each in enumerate(turn.tool_calls))
    return replace(turn, tool_calls=tuple(calls))
