"""Handoff tools, which pass the conversation to another agent. They stay visible however many tools there are."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from tierline.capabilities.function_tools import call_sync_or_async, tool
from tierline.core.context import AgentLike, AgentSpec, Context
from tierline.core.tools import Tool


class Handoff:
    """Tools named `handoff_to_NAME`, each of which passes the whole conversation to that agent for good.

    Args:
        agents: To hand back to an agent that is defined later, give a function that returns it.
        on_handoff: A function of the `Context`, sync or async, that runs before each handoff and refuses it if it
            raises. It runs again if a crash interrupts it.

    Example:
        billing = Agent(model, name="billing", description="Handles invoices and refunds.")
        triage = Agent(model, name="triage", tools=[Handoff(billing)])
    """

    def __init__(
        self, *agents: AgentLike | Callable[[], AgentLike], on_handoff: Callable[[Context], object] | None = None
    ) -> None:
        for agent in agents:
            if not (callable(agent) or hasattr(agent, "spec")):
                raise TypeError(f"Handoff takes agents one by one, as in Handoff(billing, sales), not {agent!r:.60}.")
        self._on_handoff = on_handoff
        self._agents = agents

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        """One tool for each of the agents that serve the session's tenant."""
        return [
            found for agent, found in zip(self._resolved, self._tools, strict=True) if agent.spec.serves(ctx.tenant)
        ]

    @property
    def successors(self) -> list[AgentSpec]:
        return [agent.spec for agent in self._resolved]

    @cached_property
    def _resolved(self) -> list[AgentLike]:
        return [agent() if callable(agent) else agent for agent in self._agents]

    @cached_property
    def _tools(self) -> list[Tool]:
        return [_handoff_tool(agent.spec.name, agent.description, self._on_handoff) for agent in self._resolved]


def handoff_tool_name(agent: str) -> str:
    return f"handoff_to_{agent}"


def _handoff_tool(name: str, description: str, on_handoff: Callable[[Context], object] | None) -> Tool:
    async def handoff(ctx: Context) -> str:
        if on_handoff:
            await call_sync_or_async(on_handoff, ctx)
        ctx.hand_over(name)
        return f"The conversation is now with {name}."

    description = f"Pass this conversation to {name}, who then answers the user. {description}".strip()
    built = tool(handoff, effect="read", name=handoff_tool_name(name), description=description).as_tool()
    return replace(built, pinned=True)
