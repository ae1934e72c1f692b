"""The routes that show what an agent is and what its model was sent. None of them changes anything."""

from typing import Annotated, Any, cast

import msgspec
from fastapi import APIRouter, Path, Request, Response
from pydantic import BaseModel, Field

from tierline.capabilities.functions import to_tool
from tierline.channels.http.bodies import MAX_SEQ
from tierline.channels.http.given import TheCaller, TheHub
from tierline.channels.hub import Caller, NotFoundError, Served
from tierline.config.setup import Outside
from tierline.core import rules
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import describe
from tierline.core.plugin import Plugin, overrides
from tierline.core.tools import Effect, Tool, Toolset, told_apart
from tierline.foundation.redaction import Redactor
from tierline.governance.modes import in_general
from tierline.governance.policy import Policy
from tierline.orchestration.requests import requests
from tierline.orchestration.shortlist import SEARCH_TOOLS

router = APIRouter(prefix="/v1", tags=["inspecting"])


class AgentSummary(BaseModel):
    name: str
    description: str
    model: str
    strategy: str


class Agents(BaseModel):
    agents: list[AgentSummary] = Field(description="The first is the default.")


class OfferedTool(BaseModel):
    name: str
    description: str
    parameters: dict[str, Any]
    effect: Effect
    labels: list[str]
    verdict: rules.Verdict = Field(description="On a call of yours that no rule singles out by its arguments.")
    rule: str


class GraphTarget(BaseModel):
    node: str
    label: str | None = Field(description="What a router returns to go there, if that is not the node's name.")


class GraphEdge(BaseModel):
    sources: list[str] = Field(description="The edge is taken once all of them have run.")
    targets: list[GraphTarget]
    routed: bool = Field(description="Whether a router chooses among the targets.")


class GraphNode(BaseModel):
    name: str
    graph: "Graph | None"


class Graph(BaseModel):
    name: str
    nodes: list[GraphNode] = Field(description='Besides these there are "start" and "end".')
    edges: list[GraphEdge]


class AgentDetails(AgentSummary):
    tools: list[OfferedTool]
    graphs: list[Graph] = Field(description="Its strategy and those of its tools that are graphs.")
    warnings: list[str] = Field(description="Why some tools are not listed.")


class ModelRequest(BaseModel):
    model: str
    path: str
    instructions: str
    tools: list[dict[str, Any]]
    output: dict[str, Any] | None
    messages: list[dict[str, Any]]
    max_tokens: int | None


@router.get("/agents")
async def list_agents(hub: TheHub, caller: TheCaller) -> Agents:
    """The agents that are served."""
    _check(caller)
    return Agents(agents=[_summary(served) for served in hub.agents.values()])


@router.get("/agents/{name:path}")
async def get_agent(hub: TheHub, caller: TheCaller, name: str) -> AgentDetails:
    """An agent's tools and graphs. To list the tools, its MCP servers are started."""
    _check(caller)
    served = hub.served(name)
    job, warnings, redactor = served.job(""), list[str](), Redactor()
    tools = await _tools(job.agent, Outside(warnings.append, caller.name, job.deps))
    decide = in_general(job.agent.policy or Policy()).decide
    asker = rules.Requester((name,), tuple(caller.roles))
    charts = [job.agent.strategy.chart, *(tool.chart for tool in tools)]
    redactor.learn_of(job.agent)
    return AgentDetails(
        **dict(_summary(served)),
        tools=[_offered(tool, decide(tool, {}, asker)) for tool in tools],
        graphs=[Graph.model_validate(chart) for chart in charts if chart],
        warnings=[redactor.redact(warning) for warning in warnings],
    )


@router.get("/sessions/{id}/requests/{seq}", response_model=ModelRequest)
async def get_request(
    http: Request, hub: TheHub, caller: TheCaller, id: str, seq: Annotated[int, Path(ge=1, le=MAX_SEQ)]
) -> Response:
    """What the model was sent at the `model.started` event of this `seq`, as `tierline log --request` has it."""
    journal = await hub.reader(caller, id, http.state.claim)
    for started, request in requests((await journal.load())[:seq]):
        if started.seq == seq:
            sent = {"model": started.model, "path": started.path, **msgspec.to_builtins(request)}
            return Response(msgspec.json.encode(sent), media_type="application/json")
    raise NotFoundError(f"Session {id} made no request at event {seq}. Give the seq of a model.started event.")


def _check(caller: Caller) -> None:
    if "approver" not in caller.roles:
        caller.require("user", "look at the agents")


def _summary(served: Served) -> AgentSummary:
    spec = served.spec
    names = {"name": spec.name, "model": spec.model.name, "strategy": spec.strategy.name}
    return AgentSummary(**names, description=served.description)


async def _tools(agent: AgentSpec, outside: Outside) -> list[Tool]:
    """By the names that a run gives them, which are those that `without` takes."""
    sources: list[Toolset | Plugin] = [*agent.toolsets, *(one for one in agent.plugins if overrides(one, "tools"))]
    found = list(agent.tools)
    for source in sources:
        try:
            found += map(to_tool, await source.tools(cast(Context, outside)))
        except Exception as error:  # It may need more of a run than there is here.
            outside.warn(f"The tools of {type(source).__name__} cannot be listed now. {describe(error)}")
    return told_apart(found, SEARCH_TOOLS)


def _offered(tool: Tool, decision: rules.Decision) -> OfferedTool:
    spec, labels = msgspec.structs.asdict(tool.spec), sorted(tool.labels)
    return OfferedTool(**spec, effect=tool.effect, labels=labels, verdict=decision.verdict, rule=decision.rule)
