"""The service behind the MCP server, which lists tools and makes a session for each call.

A client's call is an ordinary session, whose model only passes that call on. So the kernel has no special case.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tierline.coding.missing_model import MissingModel
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import UsageError
from tierline.core.event_path import EventPath
from tierline.core.messages import ModelBackend, ModelStreamHandler, Reply, Request, ToolCall
from tierline.core.plugin import Plugin
from tierline.core.policy import CallPrincipal, Containment, PolicyDecision, PolicyProtocol
from tierline.core.store import Store, check_keeps_tenant
from tierline.core.tools import Tool
from tierline.foundation.models.model import Model
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.governance.budget import Budget
from tierline.governance.telemetry import suppress_telemetry
from tierline.orchestration.kernel.tool_registry import ToolRegistry
from tierline.orchestration.run_request import RunRequest
from tierline.orchestration.session import Session
from tierline.orchestration.session_client import new_session_id
from tierline.orchestration.state.conversation import Conversation

RELAY_INSTRUCTIONS = "Pass on the call of an MCP client."  # Sets the relay's own conversation apart from any under it.
_FIRST_TURN = EventPath(EventPath.of_run(1)).turn(1)
CALL_PATH = EventPath(_FIRST_TURN).call(0)  # Of the client's call.


@dataclass(frozen=True)
class MCPToolService:
    """What is served. The agent's name and instructions are the server's, and its model is for composites."""

    agent: AgentSpec
    store: Store
    budget: Budget
    deps: Any = None
    yes: bool = False  # Whether to approve, unseen, what policy would ask about.
    token: str | None = None
    tenant: str | None = None  # Of every call's session.
    _reported: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        check_keeps_tenant(self.store, self.tenant)
        if len(self.agent.team) > 1:
            raise UsageError("A client's call has no conversation to hand over. Serve the agent that has the Handoff.")

    def session(self, call: ToolCall, id: str | None, client: str, outermost: Sequence[Plugin] = ()) -> Session:
        # A call's session may have only its own tool, beside which a rule for any other would seem idle.
        agent = replace(self.agent, policy=self.agent.policy and _ReportOncePolicy(self.agent.policy, None))
        if own := [tool for tool in agent.tools if tool.name == call.name]:  # No other schema is then journalled.
            agent = replace(agent, tools=own, toolsets=())
        relay = MCPRelayModel(call, self.agent.model, [*self.agent.secrets, *filter(None, [self.token])])
        agent = replace(
            agent, name=f"mcp:{agent.name}", model=relay, instructions=RELAY_INSTRUCTIONS, tool_search_threshold=None
        )
        agent = replace(agent, plugins=[*outermost, *agent.plugins])
        request = RunRequest(self.store, id or new_session_id(), agent, self.budget, origin={"client": client})
        return Session(replace(request, tenant=self.tenant))

    async def tools(self) -> list[Tool]:
        """What is on offer now. A toolset needs a `Context` to say, so it is asked in a session that is thrown away."""
        policy = self.agent.policy and _ReportOncePolicy(self.agent.policy, self._reported)
        listing = _ToolListingPlugin(replace(self.agent, policy=policy, tool_search_threshold=None))
        request = RunRequest(InMemoryStore(), new_session_id(), replace(self.agent, plugins=[listing]), Budget())
        with suppress_telemetry():
            result = await Session(request).run("List the tools.", tenant=self.tenant, deps=self.deps)
        if result.status != "completed":
            raise UsageError(f"The tools cannot be listed. {result.error}")
        return listing.found


@dataclass(frozen=True)
class MCPRelayModel:
    """Makes one call and stops. That is no request to a model, so it reports no attempt and spends no budget."""

    call: ToolCall
    model: ModelBackend
    secrets: Sequence[str]
    name = "relay"
    is_metered = False
    window = None  # With one, a large call would be summarised away, and then made again.

    async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
        if not request.instructions.startswith(RELAY_INSTRUCTIONS):  # Further on, it could be a server's text.
            return await self.model.reply(request, listener)
        called = any(isinstance(message, Reply) for message in request.messages)
        return Reply("The call has ended.") if called else Reply(tool_calls=(self.call,))


def default_model_or_placeholder() -> ModelBackend:
    try:
        return Model()
    except UsageError as error:
        return MissingModel(str(error))


@dataclass(frozen=True)
class _ReportOncePolicy:
    """A policy that reports an idle rule once, by adding it to `reported`. Without that set, it reports none."""

    policy: PolicyProtocol
    reported: set[str] | None

    @property
    def redact(self) -> Sequence[str]:
        return self.policy.redact

    def decide(self, tool: Tool, arguments: dict[str, Any], caller: CallPrincipal) -> PolicyDecision:
        return self.policy.decide(tool, arguments, caller)

    def containment(self, tool: Tool) -> Containment | None:
        return self.policy.containment(tool)

    def lint(self, tools: Sequence[Tool], *, complete: bool) -> list[str]:
        if self.reported is None:
            return []
        new = [problem for problem in self.policy.lint(tools, complete=complete) if problem not in self.reported]
        self.reported.update(new)
        return new


class _ToolListingPlugin(Plugin):
    def __init__(self, agent: AgentSpec) -> None:
        self._agent = agent
        self.found: list[Tool] = []

    async def around_run(self, ctx: Context, proceed: Callable[[], Awaitable[Any]]) -> None:
        registry = ToolRegistry(self._agent, Conversation(), ctx.path)
        self.found = [registry.find(ToolCall(spec.name), 0) for spec in (await registry.request(ctx)).tools]
