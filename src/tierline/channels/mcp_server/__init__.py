"""Tools, or a whole agent, as an MCP server. The SDK is imported only once something is served."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tierline.channels.common.server_socket import LOOPBACK
from tierline.channels.common.tenants import check_serves_tenant
from tierline.channels.mcp_server.service import MCPToolService, default_model_or_placeholder
from tierline.core.errors import UsageError
from tierline.core.messages import ModelBackend
from tierline.core.plugin import Plugin
from tierline.core.store import Store
from tierline.core.tenants import checked_tenant
from tierline.core.tools import ToolLike, Toolset
from tierline.foundation.system.extras import require_extra
from tierline.governance.budget import Budget
from tierline.governance.policy.policy import Policy
from tierline.governance.telemetry import activation
from tierline.orchestration.agent import Agent


def serve_mcp(
    tools_or_agent: Sequence[ToolLike | Toolset] | Agent,
    *,
    name: str | None = None,
    instructions: str = "",
    port: int | None = None,
    host: str = LOOPBACK,
    token: str | None = None,
    policy: Policy | None = None,
    budget: Budget | None = None,
    plugins: Sequence[Plugin] = (),
    store: str | os.PathLike[str] | Store | None = None,
    model: ModelBackend | str | None = None,
    deps: Any = None,
    tenant: str | None = None,
) -> None:
    """Serve over MCP until the process is stopped. Each call is a session, and each question an elicitation.

    Args:
        tools_or_agent: A list of functions, tools, toolsets and agents, or one agent. An agent is a tool of its own
            name, with the argument `task`.
        name: The server's name. By default the agent's, or "tierline".
        instructions: What to tell a client about the server.
        port: Serve streamable HTTP at `/mcp`, where 0 is any free port. By default, standard input and output.
        host: The address to listen on. Any but a loopback address needs a token.
        token: What an HTTP client must send as `Authorization: Bearer`. By default `$TIERLINE_TOKEN`.
        policy: Which calls must be approved or are denied, at any depth. By default all are allowed.
        budget: The limits of each call. By default the agent's, or 50 steps.
        plugins: As an agent's.
        store: Where calls are journalled. By default the agent's store, or the one that an agent would get.
        model: Answers a composite's `ctx.complete`. Other tools need none, and an agent has its own.
        deps: Anything that tools need from their `Context`.
        tenant: The tenant that every call's session belongs to. An agent that is limited to others is not listed.

    Example:
        serve_mcp([stock, order], port=8085, tenant="north")
    """
    tenant = checked_tenant(tenant)
    if isinstance(agent := tools_or_agent, Agent):
        if model is not None:
            raise UsageError("An agent is served with its own model. Give model= to the Agent.")
        check_serves_tenant(agent.spec, tenant)
        tools: Sequence[ToolLike | Toolset] = [agent]
        name = name or agent.name
        budget = budget or agent.budget
        store = store or agent.store
        model = agent.spec.model
    elif isinstance(agent, list | tuple):
        tools = [one for one in agent if not isinstance(one, Agent) or one.spec.serves(tenant)]
    else:
        raise TypeError(f"serve_mcp takes a list of tools or an Agent, not {agent!r:.60}.")
    name = name or "tierline"
    model = model or default_model_or_placeholder()
    built = Agent(model, name=name, tools=tools, policy=policy, budget=budget, plugins=plugins, store=store)
    service = MCPToolService(
        replace(built.spec, instructions=instructions), built.store, built.budget, deps, tenant=tenant
    )
    serve_service(service, port, host, token)


def serve_service(service: MCPToolService, port: int | None, host: str, token: str | None) -> None:
    require_extra("mcp", "Serving MCP", "mcp")
    from tierline.channels.mcp_server.transports import serve_over_http, serve_over_stdio

    # The SDK opens its span, in the client's trace, before any run begins.
    activation.activate_telemetry(service.agent.name)
    if port is not None:
        serve_over_http(service, host, port, token)
    elif host != LOOPBACK or token is not None:
        raise UsageError("A host and a token are for HTTP. Give a port too.")
    else:
        serve_over_stdio(service)
