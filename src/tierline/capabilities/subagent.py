"""Subagents as tools. Each is an ordinary composite tool, whose one step is a conversation of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tierline.capabilities.function_tools import to_tool, tool
from tierline.core.context import AgentLike, AgentSpec, Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.json_values import as_text
from tierline.core.messages import ToolSpec
from tierline.core.output import OutputSchema
from tierline.core.tools import BoundCall, Tool, ToolLike
from tierline.foundation.text.choice_list import format_choice_list


def delegate_tool(agent: AgentSpec, description: str) -> Tool:
    async def delegate(ctx: Context, task: str) -> object:
        """
        Args:
            task: All that the agent needs to know. It cannot see this conversation.
        """
        return await ctx.delegate(agent.name, agent, task)

    description = description or f"Hand a task to the agent {agent.name}."
    built = tool(delegate, effect="composite", name=agent.name, description=description).as_tool()
    if agent.input:
        built = _with_typed_input(built, agent, agent.input)
    schema = agent.output.schema if agent.output else {"type": "string"}
    return replace(built, secrets=agent.secrets, returns=lambda: schema)


def _with_typed_input(built: Tool, agent: AgentSpec, input: OutputSchema) -> Tool:
    """The type's fields are the tool's parameters. The agent's task is their JSON."""

    def bind(arguments: dict[str, Any]) -> BoundCall:
        try:
            valid = input.dump(input.load(arguments))
        except UsageError as error:
            raise ToolError(f"{agent.name} was not run. {error}") from None
        return BoundCall(valid, lambda ctx: ctx.delegate(agent.name, agent, as_text(valid)))

    return replace(built, spec=ToolSpec(agent.name, built.spec.description, input.object_schema()), bind=bind)


def task_tool(agents: Sequence[tuple[AgentSpec, str]]) -> Tool:
    """One tool for many agents, each given with its description."""
    named = {spec.name.casefold(): spec for spec, _ in agents}

    async def task(ctx: Context, agent: str, task: str) -> object:
        """
        Args:
            agent: Its name.
            task: All that the agent needs to know. It cannot see this conversation.
        """
        if not (spec := named.get(agent.strip().casefold())):
            names = ", ".join(spec.name for spec in named.values())
            raise ToolError(f"There is no agent named {agent!r:.200}. The agents are: {names}.")
        return await ctx.delegate(spec.name, spec, task)

    lines = format_choice_list({spec.name: description for spec, description in agents})
    built = tool(task, effect="composite", description=f"Hand a task to one of these agents:\n{lines}").as_tool()
    return replace(built, pinned=True, secrets=[secret for spec in named.values() for secret in spec.secrets])


@dataclass(frozen=True)
class LimitedSubagent:
    """A subagent that serves only some tenants. The others' models do not learn of it."""

    agent: AgentLike

    @property
    def secrets(self) -> Sequence[str]:
        return self.agent.spec.secrets

    async def tools(self, ctx: Context) -> Sequence[ToolLike]:
        return [self.agent.as_tool()] if self.agent.spec.serves(ctx.tenant) else []


@dataclass(frozen=True)
class InheritedToolset:
    """Those of an agent's tools that a subagent inherits. Their toolsets stay shared, and so do their servers."""

    parent: AgentSpec
    includes: Callable[[Tool], bool]

    async def tools(self, ctx: Context) -> Sequence[ToolLike]:
        # One after another will do: the parent has started its servers before it could delegate.
        lists = [self.parent.tools, *[await toolset.tools(ctx) for toolset in self.parent.toolsets]]
        return [item for tools in lists for item in tools if self.includes(to_tool(item))]
