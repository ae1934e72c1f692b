"""Subclasses of the real kernel that observe each write and each workflow in one crash trial."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeVar

from tierline.core.context import AgentSpec, Context
from tierline.core.errors import describe_error
from tierline.core.event_path import EventPath
from tierline.core.json_values import as_text
from tierline.core.tools import Tool
from tierline.core.workflow_settings import WorkflowSettings
from tierline.orchestration.context import RunContext
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.kernel.task_tracking import current_tracker
from tierline.orchestration.workflows.replay import WorkflowReplay
from tierline.testing.crashes.report import CrashFailureKind
from tierline.testing.crashes.side_effects import ON_EFFECT, SharedStateWatcher

T = TypeVar("T")


@dataclass
class TrialObservation:
    fault: str
    shared: SharedStateWatcher = field(init=False)
    is_deployed: bool = False
    timers: dict[str, datetime] = field(default_factory=dict)  # The end of each sleep and each wait, by its path.
    skipped: set[str] = field(default_factory=set)  # Those of them that are over.
    retrying_tools: set[str] = field(default_factory=set)
    lost_replies: list[str] = field(default_factory=list)  # The names of the trials that this run offers.
    writes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # The paths of each, by its call.
    made: set[str] = field(default_factory=set)  # The paths of the writes and idempotent calls that have run.
    undos: dict[str, list[str]] = field(default_factory=dict)  # By an undo's path, those of the writes that it undid.
    interrupted_undos: set[str] = field(default_factory=set)  # The writes whose undo was cut short, and did nothing.
    has_lost_write: bool = False  # Whether one was cut short, and its hook found no trace of it.
    wrong_hooks: dict[str, CrashFailureKind] = field(default_factory=dict)
    running: set[asyncio.Task[object]] = field(default_factory=set)
    effects: dict[str, None] = field(default_factory=dict)  # Outside steps, as sentences.
    mismatches: dict[str, str] = field(default_factory=dict)  # By the workflow's path.
    changes: Counter[tuple[str, str]] = field(default_factory=Counter)  # The entries of a workflow that changed a name.

    def skip_to(self, time: datetime) -> None:
        """A timer that starts later is not over, however short it is."""
        self.skipped |= {path for path, until in self.timers.items() if until <= time}


CURRENT_OBSERVATION: ContextVar[TrialObservation] = ContextVar("observation")


class ObservedRunSupervisor(RunSupervisor):
    async def sleep(self, path: str, until: datetime) -> None:
        """However short a wait is, the run pauses in it, so that its signal can be sent."""
        observation = CURRENT_OBSERVATION.get()
        observation.timers[path] = until
        if path in observation.skipped:
            return
        if path not in self.state.signals.waits:
            await super().sleep(path, until)
            return
        self._timers[path] = until
        try:
            await self.wait(path, asyncio.Event().wait())
        finally:
            del self._timers[path]

    async def back_off(self, retry: int) -> None:
        await asyncio.sleep(0)

    def register_agent(self, spec: AgentSpec, path: str) -> AgentSpec:
        CURRENT_OBSERVATION.get().retrying_tools |= {tool.name for tool in spec.tools if tool.retries}
        return super().register_agent(spec, path)

    def note_step(self, path: str, place: object, subject: object) -> None:
        if isinstance(subject, Tool) and subject.retries:
            CURRENT_OBSERVATION.get().retrying_tools.add(subject.name)

    async def run_tool(self, code: Callable[[Context], Awaitable[object]], ctx: Context) -> object:
        observation = CURRENT_OBSERVATION.get()
        call = self.state.calls[ctx.path]
        if call.effect == "read":
            return await code(ctx)
        undoes = call.request.undoes if call.request else None
        if undoes:
            observation.undos.setdefault(EventPath(ctx.path).parent, []).append(undoes)
        if call.effect == "write":
            value = await self._run_write(code, ctx)
        else:
            observation.made.add(ctx.path)
            value = await code(ctx)
        trial = f"lose the reply of {call.tool} at {ctx.path}"
        may_be_repeated = call.effect == "write" or undoes or call.tool in observation.retrying_tools
        if may_be_repeated and trial not in observation.lost_replies:
            observation.lost_replies.append(trial)
            if trial == observation.fault:
                raise TimeoutError
        return value

    async def _run_write(self, code: Callable[[Context], Awaitable[object]], ctx: Context) -> object:
        """It runs to its end even if the run dies meanwhile, which is the harder case and the same each time."""
        observation = CURRENT_OBSERVATION.get()
        call = self.state.calls[ctx.path]

        async def write() -> object:
            value = await code(ctx)
            observation.writes[f"{call.tool} {as_text(call.arguments):.300}"].append(ctx.path)
            observation.made.add(ctx.path)
            return value

        task = asyncio.create_task(write())
        observation.running.add(task)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if not self.stopping:
                task.cancel()
            raise

    async def run_reconcile_hook(self, hook: Callable[[Context], Awaitable[object]], ctx: Context) -> object:
        observation = CURRENT_OBSERVATION.get()
        call = self.state.calls[ctx.path]
        was_written = ctx.path in observation.made
        subject = f"The reconcile hook of {call.tool}"
        try:
            found = await hook(ctx)
        except Exception as error:
            observation.wrong_hooks[f"{subject} raises {describe_error(error):.300}"] = "no_recovery"
            raise
        if was_written and found is None:
            missed = f"{subject} finds no trace of a write that was made, so the model is told to make it again."
            observation.wrong_hooks[missed] = "repeated_write"
        elif found is not None and not was_written:
            invented = f"{subject} returns {found!r:.100} for a write that was never made. It must return None then."
            observation.wrong_hooks[invented] = "no_recovery"
        observation.has_lost_write |= found is None
        if found is None and call.request and call.request.undoes:
            observation.interrupted_undos.add(call.request.undoes)
        return found


class ObservedRunContext(RunContext):
    __slots__ = ()

    async def _run_steps(self, body: Callable[[Context], Awaitable[T]], settings: WorkflowSettings) -> T:
        async def observed(ctx: Context) -> T:
            assert self._replay
            self._observe(self._replay)
            await asyncio.sleep(0)  # From its next step on, the task is observed.
            return await body(ctx)

        try:
            return await RunContext._run_steps(self, observed, settings)
        finally:
            # On the same code, a difference that a deploy could get away with is a fault.
            observation = CURRENT_OBSERVATION.get()
            found = self._replay and (self._replay.mismatch or next(iter(self._replay.changes), None))
            if found and not observation.is_deployed:
                observation.mismatches[self._name] = found

    @property
    def _name(self) -> str:
        call = self._scope.supervisor.state.calls.get(self.path)
        return f"The workflow {call.tool if call else self._scope.spec.strategy.name} at {self.path}"

    def _observe(self, replay: WorkflowReplay) -> None:
        observation = CURRENT_OBSERVATION.get()
        run_step = replay.tracker.run_step
        changed: set[str] = set()

        def on_effect(what: str, location: str) -> None:
            if current_tracker() is replay.tracker and not replay.is_busy:
                observation.effects[f"{self._name} {what} outside a step ({location})."] = None

        def compare(step: Callable[..., object], *args: object) -> None:
            before = observation.shared.snapshot()
            was_busy = replay.is_busy
            run_step(step, *args)
            if was_busy or replay.is_busy or self._scope.supervisor.stopping:
                return
            for name in set(observation.shared.changed_since(before)) - changed:
                changed.add(name)
                observation.changes[self.path, name] += 1
                if observation.changes[self.path, name] > 1:  # Once may be a cache.
                    observation.effects[f"{self._name} changes `{name}` outside a step, again at each resume."] = None

        ON_EFFECT.set(on_effect)
        replay.tracker.run_step = compare
