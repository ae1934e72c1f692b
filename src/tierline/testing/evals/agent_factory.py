"""Builds the agent under test for each eval attempt. It works in a scratch folder, never in the user's."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tierline.capabilities.workspace import Workspace
from tierline.coding.agent_builder import CodingAgentBuilder
from tierline.coding.agent_setup import AgentSetup
from tierline.coding.project import CodingProject
from tierline.core.errors import UsageError, describe_error
from tierline.core.store import Store
from tierline.orchestration.agent import Agent

EvalAgentFactory = Callable[[Path], AgentSetup]
AGENT_FUNCTION_ADVICE = "As the agent, give a function that takes a case's folder and returns the Agent."


def make_agent_factory(project: CodingProject, store: Store, source: object, *, needs_files: bool) -> EvalAgentFactory:
    """`source` is an agent, a function from a folder to one, or None for the folder's own."""
    if source is None:
        own = project.start(store, {})  # Once, since it may ask for trust.
        return lambda folder: _setup_in_folder(own, folder)
    if isinstance(source, Agent):
        if needs_files:
            raise UsageError(
                f"Some cases have files, and this agent cannot be told where they are. {AGENT_FUNCTION_ADVICE}"
            )
        if any(isinstance(each, Workspace) for spec in source.spec.team.values() for each in spec.toolsets):
            raise UsageError(
                f"This agent's Workspace is a folder of yours, which the cases would change. {AGENT_FUNCTION_ADVICE}"
            )
        shared = replace(project, agent=source).start(store, {})
        return lambda folder: shared
    return lambda folder: replace(project, agent=_build_agent(source, folder)).start(store, {})


def _build_agent(function: object, folder: Path) -> Agent:
    try:
        agent = function(folder) if callable(function) else function
    except Exception as error:
        raise UsageError(f"The agent could not be made ({describe_error(error)}). {AGENT_FUNCTION_ADVICE}") from None
    if not isinstance(agent, Agent):
        raise UsageError(f"The agent is a {type(agent).__name__}. Name an Agent. Or else: {AGENT_FUNCTION_ADVICE}")
    return agent


def _setup_in_folder(setup: AgentSetup, folder: Path) -> AgentSetup:
    assert setup.builder
    builder = CodingAgentBuilder(setup.builder.folder, folder, setup.store, setup.permissions, setup.builder.sandbox)
    agent = builder.agent(setup.agent.model, setup.origin.get("strategy"))
    origin = setup.origin | {"folder": str(folder)}
    return _EvalScratchSetup(setup.project, setup.store, agent, setup.budget, setup.permissions, origin, builder)


class _EvalScratchSetup(AgentSetup):
    @property
    def checkpoints(self) -> None:
        """Nobody rewinds a scratch folder, and its copies would outlast it."""
