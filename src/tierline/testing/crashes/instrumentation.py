"""Subclasses of the real kernel that observe each write and each workflow in one crash trial."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeVar

from tierline.core.context import Context
from tierline.core.errors import describe_error
from tierline.core.events import EPOCH
from tierline.core.json_values import as_text
from tierline.core.workflow_settings import DEFAULT_SETTINGS, WorkflowSettings
from tierline.orchestration.context import RunContext
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.kernel.task_tracking import current_tracker
from tierline.orchestration.workflows.replay import WorkflowReplay
from tierline.testing.crashes.report import CrashFailureKind
from tierline.testing.crashes.side_effects import ON_EFFECT, SharedStateWatcher

T = TypeVar("T")


@dataclass
class TrialObservation:
    fault: str | None
    shared: SharedStateWatcher
    now: datetime = EPOCH  # Long sleeps that end by then are over.
    lost_replies: list[str] = field(default_factory=list)  # The names of the trials that this run offers.
    writes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # The paths of each, by its call.
    has_lost_write: bool = False  # Whether one was cut short, and its hook found no trace of it.
    wrong_hooks: dict[str, CrashFailureKind] = field(default_factory=dict)
    running: set[asyncio.Task[object]] = field(default_factory=set)
    effects: dict[str, None] = field(default_factory=dict)  # Outside steps, as sentences.
    mismatches: dict[str, str] = field(default_factory=dict)  # By the workflow's path.
    changes: Counter[tuple[str, str]] = field(default_factory=Counter)  # The entries of a workflow that changed a name.


CURRENT_OBSERVATION: ContextVar[TrialObservation] = ContextVar("observation")


class ObservedRunSupervisor(RunSupervisor):
    async def sleep(self, path: str, until: datetime) -> None:
        if until > CURRENT_OBSERVATION.get().now:
            await super().sleep(path, until)

    async def run_tool(self, code: Callable[[Context], Awaitable[object]], ctx: Context) -> object:
        """A write runs to its end even if the run dies meanwhile, which is the harder case and the same each time."""
        observation = CURRENT_OBSERVATION.get()
        call = self.state.calls[ctx.path]
        if call.effect != "write":
            return await code(ctx)

        async def write() -> object:
            value = await code(ctx)
            observation.writes[f"{call.tool} {as_text(call.arguments):.300}"].append(ctx.path)
            return value

        task = asyncio.create_task(write())
        observation.running.add(task)
        try:
            value = await asyncio.shield(task)
        except asyncio.CancelledError:
            if not self.stopping:
                task.cancel()
            raise
        trial = f"lose the reply of {call.tool} at {ctx.path}"
        observation.lost_replies.append(trial)
        if trial == observation.fault:
            raise TimeoutError
        return value

    async def run_reconcile_hook(self, hook: Callable[[Context], Awaitable[object]], ctx: Context) -> object:
        observation = CURRENT_OBSERVATION.get()
        call = self.state.calls[ctx.path]
        was_written = any(ctx.path in paths for paths in observation.writes.values())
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
        return found


class ObservedRunContext(RunContext):
    __slots__ = ()

    async def run_workflow(
        self, body: Callable[[Context], Awaitable[T]], settings: WorkflowSettings = DEFAULT_SETTINGS
    ) -> T:
        async def observed(ctx: Context) -> T:
            assert self._replay
            self._observe(self._replay)
            await asyncio.sleep(0)  # From its next step on, the task is observed.
            return await body(ctx)

        try:
            return await RunContext.run_workflow(self, observed, settings)
        finally:
            # The code is the same at each trial, so a difference that a deploy could get away with is a fault here.
            if self._replay and (found := self._replay.mismatch or next(iter(self._replay.changes), None)):
                CURRENT_OBSERVATION.get().mismatches[self._name] = found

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
