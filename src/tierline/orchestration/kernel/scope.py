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
    run: RunSupervisor
    path: str
    spec: AgentSpec
    policies: tuple[PolicyProtocol, ...] = ()
    hooks: PluginHooks = field(default_factory=lambda: PluginHooks(()))
    depth: int = 0
    agents: tuple[str, ...] = ()  # From the root down.
    share: Budget | None = None  # Of the run's budget. Past it, agents here fail, where the run would pause.
    composite: WorkflowReplay | None = None  # The one that runs here, and what its keys begin with.
    prefix: str = ""

    def at(self, path: str, deeper: int = 0) -> Self:
        return type(self)(
            self.run, path, self.spec, self.policies, self.hooks, self.depth + deeper, self.agents, self.share
        )

    def entering(self, spec: AgentSpec) -> Self:
        """The scope of an agent's conversation at this path."""
        self.run.journal.redactor.learn_of(spec)
        for plugin in spec.plugins:
            self.run.observers.add(plugin, self.path)
        hooks = PluginHooks([*self.hooks.plugins, *spec.plugins])
        policies = (*self.policies, spec.policy) if spec.policy else self.policies
        return replace(self, spec=spec, policies=policies, hooks=hooks, agents=(*self.agents, spec.name))

    @property
    def session(self) -> str:
        return self.run.state.session

    @property
    def agent(self) -> str:
        return self.spec.name

    @property
    def user(self) -> str | None:
        return self.run.state.user

    @property
    def deps(self) -> Any:
        return self.run.deps

    @property
    def idempotency_key(self) -> str:
        call = self.run.state.calls.get(self.path)
        return call.idempotency_key if call and call.nonce else digest((self.run.state.nonce, self.path))

    @property
    def notes(self) -> MemoryStore:
        return self.run.journal.notes

    @property
    def caller(self) -> CallPrincipal:
        return CallPrincipal(self.agents, self.run.state.roles)

    @property
    def taint(self) -> str | None:
        return self.run.state.taints.at(self.path)

    @property
    def callers_taint(self) -> str | None:
        """As `taint`, without what this call reads itself."""
        call = self.run.state.calls.get(self.path)
        return call.taint if call else self.taint

    def distrust(self, source: str) -> None:
        self.run.record_from_any_thread(ContextTainted(self._clean(source)), self.path)

    def progress(self, text: str, *, done: float | None = None, total: float | None = None) -> None:
        self.run.show_from_any_thread(ToolProgress(self._clean(text), done, total, path=self.path))

    def warn(self, text: str) -> None:
        if (text := self._clean(text)) not in self.run.warnings:
            self.run.warnings.add(text)
            logging.getLogger("tierline.warnings").warning(text)
            self.run.show_from_any_thread(WarningIssued(text, path=self.path))

    def hand_over(self, agent: str) -> None:
        call = self.run.state.calls.get(self.path)
        if not (call and call.thread) or agent not in self.spec.team:
            raise UsageError(f"Only a tool that the model calls can hand over, and only to one of {[*self.spec.team]}.")
        if call.thread.next_agent not in (None, agent):
            raise ToolError(f"The conversation is already going to {call.thread.next_agent}.")
        self.run.record_from_any_thread(HandoffRequested(agent), self.path)

    def recall(self, path: str) -> Event | None:
        return made.last if (made := self.run.state.step(path)) else None

    async def perform(self, work: Callable[[Any], Awaitable[object]]) -> object:
        """Run a tool's own code, which is all that a replay has to take the place of."""
        return await work(self)

    async def reconcile(self, hook: Callable[[Any], Awaitable[object]]) -> object:
        """Run a tool's `reconcile` hook."""
        return await self.perform(hook)

    def time_for(self, tool: Tool) -> float | None:
        """A read also ends with this place's share of the time. A write that was cut short would be left in doubt."""
        if tool.effect != "read" or not self.share or self.share.seconds is None:
            return tool.timeout
        return min(tool.timeout or math.inf, self.share.seconds - self.run.elapsed)

    def _clean(self, text: str) -> str:
        return self.run.journal.redactor.redact(replace_surrogates(text))[:2000]

    def get(self, name: str, default: Any = None) -> Any:
        values = self.run.state.values
        return to_json_value(values[name]) if name in values else default

    def set(self, name: str, value: object) -> None:
        if self.composite and self.composite.open and not IN_RECORD_STEP.get():
            raise UsageError("A workflow would do this again at every resume. Call ctx.set inside ctx.record.")
        event = ValueRecorded(checked_json_value(value, "The value"), checked_name(name, "A value's name"))
        self.run.record_from_any_thread(event, self.path)
