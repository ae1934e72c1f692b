"""`RemoteAgent`: an A2A agent as one tool.

The tool is offered even while the agent is unreachable, so no waiting call is ever lost.
"""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from tierline.capabilities.a2a.address import A2AAddress
from tierline.capabilities.a2a.sdk import load_sdk
from tierline.capabilities.function_tools import tool
from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.json_values import digest
from tierline.core.limits import TOOL_TIMEOUT
from tierline.core.messages import ToolSpec
from tierline.core.tools import BoundCall, Tool, checked_tool_name
from tierline.foundation.elicitation import ELICITATION_CANCELLERS
from tierline.foundation.system.extras import require_extra

if TYPE_CHECKING:
    from a2a.types import AgentCard

CARD_SECONDS = 5.0  # That a card may take.
CARD_RETRY_SECONDS = 60.0  # Before a step asks again for a card that did not come. A call always asks.
MAX_DESCRIPTION = 2000  # Characters that a card may put before the model.
# Gives the tools that a model was shown at a path, where no server may be asked.
RECORDED_TOOL_SPECS: ContextVar[Callable[[str], Sequence[ToolSpec]] | None] = ContextVar("recorded", default=None)


def is_remote_task(state: object) -> bool:
    """Whether this is the state of an elicitation that a remote agent made."""
    return isinstance(state, dict) and {"task", "mark"} <= state.keys()


class RemoteAgent:
    """An agent that speaks A2A, as a tool with one argument, `task`. Its questions become this session's.

    Args:
        url: Where its card is: below this at `/.well-known/agent-card.json`, or here if this ends in `.json`.
        name: The tool's. It is never taken from the card, because policy goes by it.
        description: What the model is told of it. By default what its card says.
        token: Sent as a bearer token, to the origin of `url` and no other.
        headers: Sent in the same way.
        timeout: Seconds for a call, without the time that it waits for a person.

    Example:
        supplier = RemoteAgent("https://agents.example.com/supplier", name="supplier")
        agent = Agent(model, tools=[supplier])
    """

    def __init__(
        self,
        url: str,
        *,
        name: str = "remote_agent",
        description: str | None = None,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = TOOL_TIMEOUT,
    ) -> None:
        require_extra("a2a", "A remote agent", "a2a")
        if timeout is not None and not timeout > 0:
            raise UsageError("A remote agent's timeout must be more than 0 seconds, or None.")
        if token is not None and not token.strip():
            raise UsageError("A remote agent's token is empty. Give one, or leave it out.")
        bearer = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        if token and any(given.lower() == "authorization" for given in headers or ()):
            raise UsageError("Give a remote agent a token or an Authorization header, not both.")
        self.name: str = checked_tool_name(name)
        self._address = A2AAddress(url.strip(), {**(headers or {}), **bearer})
        self.secrets: list[str] = self._address.secrets
        load_sdk()
        self._description = description
        self._timeout = timeout
        self._card: AgentCard | None = None
        self._retry_at = 0.0
        self._offered: Tool | None = None
        ELICITATION_CANCELLERS.add(self)

    def __repr__(self) -> str:
        return f"RemoteAgent({self._address.url!r}, name={self.name!r})"

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        """Its one tool, which is offered even while the remote agent cannot be reached."""
        description = self._description or await self._describe(ctx) or f"Hand a task to the agent {self.name}."
        if not self._offered or self._offered.spec.description != description:
            spec = msgspec.structs.replace(self._declared.spec, description=description)
            self._offered = replace(self._declared, spec=spec, bind=self._bind, secrets=self.secrets)
        return [self._offered]

    async def cancel_inquiry(self, tool: str, state: Any) -> None:
        """Cancel the remote task of a call that was given up while it waited for a person."""
        from tierline.capabilities.a2a.remote_task import cancel_task

        server = digest(self._address.url)
        if tool == self.name and is_remote_task(state) and state.get("server", server) == server:
            await cancel_task(self._address, self._card or await self._read_card(), state["task"])

    async def _describe(self, ctx: Context) -> str | None:
        if recorded := RECORDED_TOOL_SPECS.get():
            return next((spec.description for spec in recorded(ctx.path) if spec.name == self.name), None)
        if not self._card and time.monotonic() >= self._retry_at:
            try:
                await self._read_card()
            except ToolError as error:
                self._retry_at = time.monotonic() + CARD_RETRY_SECONDS
                ctx.warn(f"{error} A call of it will try again.")
        if not self._card:
            return None
        about = self._card.description
        skills = [f"- {skill.name}: {skill.description}" for skill in self._card.skills if skill.description != about]
        return "\n".join([about, *skills]).strip()[:MAX_DESCRIPTION]

    async def _read_card(self) -> "AgentCard":
        from tierline.capabilities.a2a.client import failure_reason, read_card

        try:
            async with asyncio.timeout(CARD_SECONDS):
                self._card = await read_card(self._address)
        except Exception as error:
            reason = failure_reason(error)
        else:
            return self._card
        # Outside the handler, since the gateway looks for a lost reply in its context.
        raise ToolError(f"The remote agent {self.name} has no usable card at {self._address.card_url}: {reason}.")

    @cached_property
    def _declared(self) -> Tool:
        def delegate(task: str) -> None:
            """
            Args:
                task: All that the agent needs to know. It cannot see this conversation.
            """

        declared = tool(delegate, name=self.name, timeout=self._timeout, untrusted=True, sends=True).as_tool()
        return replace(declared, returns=lambda: None)

    def _bind(self, arguments: dict[str, Any]) -> BoundCall:
        arguments = self._declared.bind(arguments).arguments
        if not arguments["task"].strip():
            raise ToolError("The task is empty. Say what the agent should do.")

        async def run(ctx: Context) -> object:
            from tierline.capabilities.a2a.remote_task import A2ARemoteTask

            card = self._card or await self._read_card()
            return await A2ARemoteTask(self.name, self._address, card, ctx).begin(arguments["task"])

        return BoundCall(arguments, run, resume=self._resume)

    async def _resume(self, ctx: Context, state: dict[str, Any], form: dict[str, Any] | None) -> object:
        from tierline.capabilities.a2a.remote_task import A2ARemoteTask, ask_again_after_failure

        try:
            card = self._card or await self._read_card()
        except ToolError as error:
            return ask_again_after_failure(self.name, state, form, str(error).rstrip("."))
        return await A2ARemoteTask(self.name, self._address, card, ctx).resume(state, form)
