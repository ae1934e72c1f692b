"""`RunScope`: a place in a run, with the agent, policies and plugins that apply there.

This is the kernel's own view of a place. Tools, plugins and workflows get a `Context` in its stead. A scope only adds
to the policies and plugins above it, so handing work down never loosens a rule.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from tierline.core.context import AgentSpec, Context
from tierline.core.event_path import EventPath
from tierline.core.events import NodeStarted, WaitStarted
from tierline.core.plugin import Plugin, overrides
from tierline.core.policy import CallPrincipal, PolicyProtocol
from tierline.core.tools import Tool
from tierline.core.workflow_settings import WorkflowSettings
from tierline.governance.budget import Budget
from tierline.orchestration.journal import Journal
from tierline.orchestration.kernel.model_override import ModelOverride
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.state.session_state import SessionState

T = TypeVar("T")
StepAction = Tool | WaitStarted | NodeStarted


class KernelContext(Context, Protocol):
    """What the kernel needs of a `Context`. A workflow's steps lead back into the kernel, which so need not know it."""

    async def run_workflow(self, body: Callable[[Context], Awaitable[T]], settings: WorkflowSettings = ...) -> T:
        """Run a workflow's code, with keyed steps open to it."""


class PluginHooks:
    """The hooks that also cover subagents, outermost first."""

    def __init__(self, plugins: Sequence[Plugin] = ()) -> None:
        self.plugins = list({id(plugin): plugin for plugin in plugins}.values())
        self.prepare_call = [p.prepare_call for p in self.plugins if overrides(p, "prepare_call")]
        self.around_model = [p.around_model for p in self.plugins if overrides(p, "around_model")]
        self.around_tool = [p.around_tool for p in self.plugins if overrides(p, "around_tool")]


@dataclass(slots=True, eq=False, repr=False)
class RunScope:
    supervisor: RunSupervisor
    context_type: Callable[["RunScope"], KernelContext]
    path: str
    spec: AgentSpec
    policies: tuple[PolicyProtocol, ...] = ()
    hooks: PluginHooks = field(default_factory=PluginHooks)
    depth: int = 0
    agents: tuple[str, ...] = ()  # From the root down.
    budget_share: Budget | None = None  # Past it, agents here fail, where the run would pause.
    copy_override: ModelOverride | None = None  # That of the nearest agent above that `Agent.replace` gave a model.
    # Awaited before each call, wait and child workflow here, with its path. They hold back what may be a repeat.
    preconditions: tuple[Callable[[str, StepAction], Awaitable[None]], ...] = ()
    map_item: str | None = None  # A digest of the item of `Context.map` that is being worked on.

    @property
    def journal(self) -> Journal:
        return self.supervisor.journal

    @property
    def state(self) -> SessionState:
        return self.supervisor.state

    @property
    def principal(self) -> CallPrincipal:
        return CallPrincipal(self.agents, self.supervisor.state.roles)

    @property
    def without(self) -> tuple[str, ...]:
        """The tools that are switched off here. A background call keeps those of the run that made it."""
        call = self.state.background_call_above(self.path)
        return call.without if call else self.state.without

    async def check_preconditions(self, action: StepAction) -> None:
        for precondition in self.preconditions:
            await precondition(self.path, action)

    def new_context(self) -> KernelContext:
        return self.context_type(self)

    def at(self, path: str, deeper: int = 0) -> "RunScope":
        return RunScope(
            self.supervisor,
            self.context_type,
            path,
            self.spec,
            self.policies,
            self.hooks,
            self.depth + deeper,
            self.agents,
            self.budget_share,
            self.copy_override,
            self.preconditions,
            self.map_item,
        )

    def for_agent(self, spec: AgentSpec) -> "RunScope":
        """The scope of an agent's conversation at this path."""
        if self.copy_override and self.copy_override.applies_to(spec.model):
            spec = replace(spec, model=self.copy_override.model)
        copy_override = ModelOverride.of_copy(spec) or self.copy_override
        of_run = self.supervisor.model_override
        if of_run and (EventPath(self.path).is_root or of_run.applies_to(spec.model)):
            spec = replace(spec, model=of_run.model)
        spec = self.supervisor.register_agent(spec, self.path)
        hooks = PluginHooks([*self.hooks.plugins, *spec.plugins])
        policies = (*self.policies, spec.policy) if spec.policy else self.policies
        agents = (*self.agents, spec.name)
        return replace(self, spec=spec, policies=policies, hooks=hooks, agents=agents, copy_override=copy_override)

    async def require_deps(self, tool: Tool) -> None:
        """Stop before a tool that would find no deps, so that neither the call nor its approval is spent."""
        if tool.needs_deps and self.supervisor.deps is None and (self.state.has_deps or self.spec.needs_deps):
            reason = f"{tool.name} needs the run's deps, which are never stored, so it was not run. Resume with deps=."
            await self.supervisor.halt(self.path, "failed", reason, "settings")

    def timeout_for(self, tool: Tool) -> float | None:
        """A read also ends with this scope's share of the time. A write that was cut short would be left in doubt."""
        if tool.effect != "read" or not self.budget_share or self.budget_share.seconds is None:
            return tool.timeout
        return min(tool.timeout or math.inf, self.budget_share.seconds - self.supervisor.elapsed)
