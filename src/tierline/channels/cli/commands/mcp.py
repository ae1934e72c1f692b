"""`tierline mcp`: serves over MCP the tools or the agent that `run` would use here, under the same policy."""

import logging
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tierline.capabilities.mcp import MCP
from tierline.capabilities.mcp.settings import GATEWAYS_VARIABLE
from tierline.capabilities.subagent import delegate_tool
from tierline.channels.cli.options import CommandFlags, fallback_option, model_options, permission_options, store_option
from tierline.channels.common.screen import ConsoleScreen
from tierline.channels.common.server_socket import LOOPBACK
from tierline.channels.common.tenants import check_serves_tenant
from tierline.channels.mcp_server import serve_service
from tierline.channels.mcp_server.service import MCPToolService
from tierline.core.context import AgentSpec
from tierline.core.errors import UsageError
from tierline.core.json_values import digest
from tierline.core.tenants import checked_tenant


@click.command()
@click.option("--port", type=int, help="Serve HTTP at /mcp, where 0 is any free port. By default, stdio.")
@click.option("--host", default=LOOPBACK, metavar="ADDRESS", help="Any but loopback needs $TIERLINE_TOKEN.")
@click.option("--gateway", is_flag=True, help="Serve the tools of this folder's MCP servers, in place of its own.")
@click.option("--as-agent", is_flag=True, help="Serve this folder's agent as one tool, in place of its tools.")
@click.option("--agent", metavar="MODULE:NAME", help="Serve an Agent written in Python as one tool.")
@click.option("--tenant", metavar="NAME", help="The tenant that every call's session belongs to.")
@model_options
@permission_options
@fallback_option
@click.option("--steps", type=int, help="Each call's limit of model requests.")
@click.option("--tokens", type=int, help="Each call's limit of tokens.")
@click.option("--seconds", type=float, help="Each call's limit of time.")
@click.option("--yes", "-y", is_flag=True, help="Approve what policy would ask about.")
@store_option
def mcp(port: int | None, host: str, gateway: bool, as_agent: bool, tenant: str | None, **given: Any) -> int:
    """Serve this folder's tools, its MCP servers, or an agent, over MCP."""
    flags = CommandFlags(**given)
    screen = ConsoleScreen()
    logging.getLogger("tierline.warnings").addHandler(logging.StreamHandler())  # No screen follows these runs.
    project = replace(flags.project(screen), is_served=True)
    serves_agent = as_agent or bool(flags.agent)
    if gateway and serves_agent:
        raise UsageError("--gateway serves other servers' tools, so it does not go with --as-agent or --agent.")
    if not (serves_agent or flags.model):
        project = replace(project, needs_model=False)
    with redirect_stdout(sys.stderr):
        setup = project.start(flags.session_store, {})
    check_serves_tenant(setup.agent, checked_tenant(tenant))
    shell = setup.builder.workspace(setup.agent.model.name).shell if setup.builder else None
    if flags.yes and shell and shell.sandbox_problem:
        raise UsageError(f"{shell.sandbox_problem} To let --yes approve commands without one, give --sandbox off.")
    if serves_agent:
        tool = delegate_tool(setup.agent, flags.python_agent.description if flags.python_agent else "")
        served = AgentSpec(setup.agent.name, setup.agent.model, tools=[tool])
    elif gateway:
        served = _gateway_agent(setup.agent, project.file or project.folder)
    else:
        served = _own_tools_agent(setup.agent)
    budget = flags.budget(setup.budget) or setup.budget
    serve_service(MCPToolService(served, setup.store, budget, yes=flags.yes, tenant=tenant), port, host, None)
    return 0


def _own_tools_agent(agent: AgentSpec) -> AgentSpec:
    """Without the tools that act on a conversation, and without other servers': one of those may be this command."""
    tools = [tool for tool in agent.tools if not tool.pinned]
    toolsets = [toolset for toolset in agent.toolsets if not isinstance(toolset, MCP)]
    return replace(agent, name="tierline", instructions="", tools=tools, toolsets=toolsets, plugins=())


def _gateway_agent(agent: AgentSpec, config_path: Path) -> AgentSpec:
    """A client's own file may list this very command. The copy that is started from it offers nothing."""
    servers = [toolset for toolset in agent.toolsets if isinstance(toolset, MCP)]
    if not servers:
        raise UsageError(
            "There are no MCP servers to stand in front of. Add an [mcp.NAME] table to tierline.toml, "
            "and trust that file with --config."
        )
    outer_gateways = os.environ.get(GATEWAYS_VARIABLE, "").split()
    own = digest(os.path.realpath(config_path))
    os.environ[GATEWAYS_VARIABLE] = " ".join([*outer_gateways, own])
    toolsets = () if own in outer_gateways else servers
    return replace(agent, name="gateway", instructions="", tools=(), toolsets=toolsets, plugins=())
