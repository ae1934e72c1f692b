"""The read-only routes that show what an agent is and what its model was sent."""

from typing import Annotated, Any, cast

import msgspec
from fastapi import APIRouter, Path, Request, Response
from pydantic import BaseModel, Field

from tierline.capabilities.function_tools import to_tool
from tierline.channels.http.dependencies import CurrentCaller, CurrentHub
from tierline.channels.http.schemas import MAX_SEQ, json_response
from tierline.channels.hub import Caller, ServedAgent
from tierline.coding.agent_setup import ToolListingContext
from tierline.core import policy
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import NotFoundError, describe_error
from tierline.core.plugin import Plugin, overrides
from tierline.core.tools import SEARCH_TOOLS, Effect, Tool, Toolset, disambiguate_names
from tierline.foundation.text.redaction import SecretRedactor
from tierline.governance.policy.modes import without_argument_rules
from tierline.governance.policy.policy import Policy
from tierline.orchestration.state.session_state import rebuild_requests

router = APIRouter(prefix="/v1", tags=["inspecting"])


class AgentSummaryBody(BaseModel):
    name: str
    description: str
    model: str
    strategy: str


class AgentListBody(BaseModel):
    agents: list[AgentSummaryBody] = Field(description="The first is the default.")


class OfferedToolBody(BaseModel):
    name: str
    description: str
    parameters: dict[str, Any]
    effect: Effect
    labels: list[str]
    verdict: policy.Verdict = Field(description="On a call of yours that no rule singles out by its arguments.")
    rule: str


class GraphTargetBody(BaseModel):
    node: str
    label: str | None = Field(description="What a router returns to go there, if that is not the node's name.")


class GraphEdgeBody(BaseModel):
    sources: list[str] = Field(description="The edge is taken once all of them have run.")
    targets: list[GraphTargetBody]
    routed: bool = Field(description="Whether a router chooses among the targets.")


class GraphNodeBody(BaseModel):
    name: str
    graph: "GraphBody | None"


class GraphBody(BaseModel):
    name: str
    nodes: list[GraphNodeBody] = Field(description='Besides these there are "start" and "end".')
    edges: list[GraphEdgeBody]


class AgentDetailsBody(AgentSummaryBody):
    tools: list[OfferedToolBody]
    graphs: list[GraphBody] = Field(description="Its strategy and those of its tools that are graphs.")
    warnings: list[str] = Field(description="Why some tools are not listed.")


class ModelRequestBody(BaseModel):
    model: str
    path: str
    instructions: str
    tools: list[dict[str, Any]]
    output: dict[str, Any] | None
    messages: list[dict[str, Any]]
    max_tokens: int | None


@router.get("/agents")
async def list_agents(hub: CurrentHub, caller: CurrentCaller) -> AgentListBody:
    """The agents that serve you."""
    _require_viewer_role(caller)
    return AgentListBody(agents=[_agent_summary(served) for served in hub.agents_for(caller).values()])


@router.get("/agents/{name:path}")
async def get_agent(hub: CurrentHub, caller: CurrentCaller, name: str) -> AgentDetailsBody:
    """An agent's tools and graphs. To list the tools, its MCP servers are started."""
    _require_viewer_role(caller)
    served = hub.served_to(caller, name)
    request = served.run_request("")
    warnings = list[str]()
    redactor = SecretRedactor()
    listing = ToolListingContext(warnings.append, caller.name, request.deps, tenant=caller.tenant)
    tools = await _list_tools(request.agent, listing)
    decide = without_argument_rules(request.agent.policy or Policy()).decide
    principal = policy.CallPrincipal((name,), tuple(caller.roles))
    charts = [request.agent.strategy.chart, *(tool.chart for tool in tools)]
    redactor.add_agent_secrets(request.agent)
    return AgentDetailsBody(
        **dict(_agent_summary(served)),
        tools=[_tool_body(tool, decide(tool, {}, principal)) for tool in tools],
        graphs=[GraphBody.model_validate(chart) for chart in charts if chart],
        warnings=[redactor.redact(warning) for warning in warnings],
    )


@router.get("/sessions/{id}/requests/{seq}", response_model=ModelRequestBody)
async def get_request(
    http: Request, hub: CurrentHub, caller: CurrentCaller, id: str, seq: Annotated[int, Path(ge=1, le=MAX_SEQ)]
) -> Response:
    """What the model was sent at the `model.started` event of this `seq`, as `tierline log --request` has it."""
    journal = await hub.reader(caller, id, http.state.claim)
    for started, request in rebuild_requests((await journal.load())[:seq]):
        if started.seq == seq:
            return json_response({"model": started.model, "path": started.path, **msgspec.to_builtins(request)})
    raise NotFoundError(f"Session {id} made no request at event {seq}. Give the seq of a model.started event.")


def _require_viewer_role(caller: Caller) -> None:
    if "approver" not in caller.roles:
        caller.require("user", "look at the agents")


def _agent_summary(served: ServedAgent) -> AgentSummaryBody:
    spec = served.spec
    return AgentSummaryBody(
        name=spec.name, description=served.description, model=spec.model.name, strategy=spec.strategy.name
    )


async def _list_tools(agent: AgentSpec, ctx: ToolListingContext) -> list[Tool]:
    """By the names that a run gives them, which are those that `without` takes."""
    sources: list[Toolset | Plugin] = [*agent.toolsets, *(one for one in agent.plugins if overrides(one, "tools"))]
    found = list(agent.tools)
    for source in sources:
        try:
            found += map(to_tool, await source.tools(cast(Context, ctx)))
        except Exception as error:  # It may need more of a run than there is here.
            ctx.warn(f"The tools of {type(source).__name__} cannot be listed now. {describe_error(error)}")
    return disambiguate_names(found, SEARCH_TOOLS)


def _tool_body(tool: Tool, decision: policy.PolicyDecision) -> OfferedToolBody:
    spec = msgspec.structs.asdict(tool.spec)
    labels = sorted(tool.labels)
    return OfferedToolBody(**spec, effect=tool.effect, labels=labels, verdict=decision.verdict, rule=decision.rule)
