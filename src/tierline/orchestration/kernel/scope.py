"""A place in a run, and what applies there: all of a `Context` but its keyed steps.

A place only adds to the policies and plugins above it, so handing work down never loosens a rule.
"""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tierline.core.context import AgentSpec
from tierline.core.errors import ToolError, UsageError
from tierline.core.events import ContextTainted, Event, HandoffRequested, ToolProgress, ValueRecorded, WarningIssued
from tierline.core.json_values import checked_json_value, checked_name, digest, replace_surrogates, to_json_value
from tierline.core.memory import MemoryStore
from tierline.core.plugin import Plugin, overrides
from tierline.core.policy import CallPrincipal, PolicyProtocol
from tierline.core.tools import Tool
from tierline.governance.budget import Budget
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.workflows.replay import WorkflowReplay

IN_RECORD_STEP = ContextVar("recording", default=False)  # True in the task of a `record` step.


class PluginHooks:
    """The hooks that also cover subagents, outermost first."""

    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self.plugins = list({id(plugin): plugin for plugin in plugins}.values())
        self.prepare_call = [p.prepare_call for p in self.plugins if overrides(p, "prepare_call")]
        self.around_model = [p.around_model for p in self.plugins if overrides(p, "around_model")]
        self.around_tool = [p.around_tool for p in self.plugins if overrides(p, "around_tool")]


@dataclass(slots=True, eq=False, repr=False)
class RunScope:
    supervisor: RunSupervisor
    path: str
    spec: AgentSpec
    policies: tuple[PolicyProtocol, ...] = ()
    hooks: PluginHooks = field(default_factory=lambda: PluginHooks(()))
    depth: int = 0
    agents: tuple[str, ...] = ()  # From the root down.
    budget_share: Budget | None = None  # Of the run's budget. Past it, agents here fail, where the run would pause.
    composite: WorkflowReplay | None = None  # The one that runs here, and what its keys begin with.
    prefix: str = ""

    def at(self, path: str, deeper: int = 0) -> Self:
        return type(self)(
            self.supervisor,
            path,
            self.spec,
            self.policies,
            self.hooks,
            self.depth + deeper,
            self.agents,
            self.budget_share,
        )

    def for_agent(self, spec: AgentSpec) -> Self:
        """The scope of an agent's conversation at this path."""
        self.supervisor.journal.redactor.learn_of(spec)
        for plugin in spec.plugins:
            self.supervisor.event_bus.add(plugin, self.path)
        hooks = PluginHooks([*self.hooks.plugins, *spec.plugins])
        policies = (*self.policies, spec.policy) if spec.policy else self.policies
        return replace(self, spec=spec, policies=policies, hooks=hooks, agents=(*self.agents, spec.name))

    @property
    def session(self) -> str:
        return self.supervisor.state.session

    @property
    def agent(self) -> str:
        return self.spec.name

    @property
    def user(self) -> str | None:
        return self.supervisor.state.user

    @property
    def deps(self) -> Any:
        return self.supervisor.deps

    @property
    def idempotency_key(self) -> str:
        call = self.supervisor.state.calls.get(self.path)
        return call.idempotency_key if call and call.nonce else digest((self.supervisor.state.nonce, self.path))

    @property
    def notes(self) -> MemoryStore:
        return self.supervisor.journal.notes

    @property
    def principal(self) -> CallPrincipal:
        return CallPrincipal(self.agents, self.supervisor.state.roles)

    @property
    def taint(self) -> str | None:
        return self.supervisor.state.taints.at(self.path)

    @property
    def callers_taint(self) -> str | None:
        """As `taint`, without what this call reads itself."""
        call = self.supervisor.state.calls.get(self.path)
        return call.taint if call else self.taint

    def distrust(self, source: str) -> None:
        self.supervisor.record_from_any_thread(ContextTainted(self._clean(source)), self.path)

    def progress(self, text: str, *, done: float | None = None, total: float | None = None) -> None:
        self.supervisor.publish_from_any_thread(ToolProgress(self._clean(text), done, total, path=self.path))

    def warn(self, text: str) -> None:
        if (text := self._clean(text)) not in self.supervisor.warnings:
            self.supervisor.warnings.add(text)
            logging.getLogger("tierline.warnings").warning(text)
            self.supervisor.publish_from_any_thread(WarningIssued(text, path=self.path))

    def hand_over(self, agent: str) -> None:
        call = self.supervisor.state.calls.get(self.path)
        if not (call and call.conversation) or agent not in self.spec.team:
            raise UsageError(f"Only a tool that the model calls can hand over, and only to one of {[*self.spec.team]}.")
        if call.conversation.next_agent not in (None, agent):
            raise ToolError(f"The conversation is already going to {call.conversation.next_agent}.")
        self.supervisor.record_from_any_thread(HandoffRequested(agent), self.path)

    def step_result(self, path: str) -> Event | None:
        return made.last if (made := self.supervisor.state.step_record(path)) else None

    async def run_tool(self, work: Callable[[Any], Awaitable[object]]) -> object:
        """Run a tool's own code, which is all that a replay has to take the place of."""
        return await work(self)

    async def run_reconcile_hook(self, hook: Callable[[Any], Awaitable[object]]) -> object:
        """Run a tool's `reconcile` hook."""
        return await self.run_tool(hook)

    def timeout_for(self, tool: Tool) -> float | None:
        """A read also ends with this place's share of the time. A write that was cut short would be left in doubt."""
        if tool.effect != "read" or not self.budget_share or self.budget_share.seconds is None:
            return tool.timeout
        return min(tool.timeout or math.inf, self.budget_share.seconds - self.supervisor.elapsed)

    def _clean(self, text: str) -> str:
        return self.supervisor.journal.redactor.redact(replace_surrogates(text))[:2000]

    def get(self, name: str, default: Any = None) -> Any:
        values = self.supervisor.state.values
        return to_json_value(values[name]) if name in values else default

    def set(self, name: str, value: object) -> None:
        if self.composite and self.composite.open and not IN_RECORD_STEP.get():
            raise UsageError("A workflow would do this again at every resume. Call ctx.set inside ctx.record.")
        event = ValueRecorded(checked_json_value(value, "The value"), checked_name(name, "A value's name"))
        self.supervisor.record_from_any_thread(event, self.path)
