"""The crash test runner. It runs a goal without faults, then once with each possible fault, and compares."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tierline.core.errors import StoreError, UsageError
from tierline.core.messages import ModelBackend
from tierline.core.records import StoredRecord
from tierline.core.results import Question, Result
from tierline.core.store import Lease, SessionSummary
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.orchestration.agent import Agent
from tierline.orchestration.journal import read_state
from tierline.orchestration.runner import RunRequest
from tierline.orchestration.session import Session
from tierline.orchestration.state.session_state import SessionState
from tierline.testing.crashes.instrumentation import (
    CURRENT_OBSERVATION,
    ObservedRunContext,
    ObservedRunSupervisor,
    TrialObservation,
)
from tierline.testing.crashes.report import CrashFailure, CrashFailureKind, CrashReport
from tierline.testing.crashes.side_effects import SharedStateWatcher, install_audit_hook


class CrashInjectingStore(InMemoryStore):
    """A *boundary* lies before and after each commit. It is named by an event, as commits differ from run to run."""

    def __init__(self, crash_at: str | None) -> None:
        super().__init__()
        self.boundaries: list[str] = []
        self.is_dead = False
        self.has_died = False
        self._crash_at = crash_at
        self._seen = Counter[tuple[str, str]]()

    def has_ended(self, process_id: str) -> bool:
        return self.has_died

    async def append(
        self,
        lease: Lease,
        records: Sequence[StoredRecord],
        *,
        taken: Sequence[int] = (),
        summary: SessionSummary | None = None,
    ) -> None:
        labels = [self._label(record) for record in records]
        self._cross_boundary([f"crash before {label}" for label in labels])
        await super().append(lease, records, taken=taken, summary=summary)
        self._cross_boundary([f"crash after {label}" for label in reversed(labels)])

    def _label(self, record: StoredRecord) -> str:
        self._seen[record.type, record.path] += 1
        count = self._seen[record.type, record.path]
        label = f"{record.type} at {record.path}" if record.path else record.type
        return label if count == 1 else f"{label} #{count}"

    def _cross_boundary(self, names: list[str]) -> None:
        self.boundaries += names[:1]
        if self._crash_at in names:
            self.boundaries.append(self._crash_at)
            self._crash_at = None
            self.is_dead = True
            self.has_died = True
        if self.is_dead:
            raise StoreError("The crash test has stopped this run.")

    async def sync(self) -> None:
        await asyncio.sleep(0)  # As a disk would, it lets parallel branches go on.


NO_FAULT = "no fault"
MAX_RESUMES = 1000  # Of one trial.
SESSION_ID = "crash-test"
_REPEAT_DENIAL_REASON = "The earlier call may have taken effect."
_DECLARE_WRITE_ADVICE = "Declare the tool that does it a write, or have it use ctx.idempotency_key."
_MOVE_TO_STEP_ADVICE = "Move that into a tool, and call it with ctx.call."


@dataclass(frozen=True)
class CrashTrialOutcome:
    result: Result
    observation: TrialObservation
    boundaries: list[str]
    effects: Counter[str]
    has_interrupted_write: bool


@dataclass
class CrashTestRunner:
    make_agent: Callable[[], Agent | Awaitable[Agent]]
    goal: str
    start_options: dict[str, Any]  # The arguments of `Session.run` that a resume does not take again.
    deps: Any
    model: ModelBackend | str | None
    answer: Callable[[Question], Any] | None
    effects: Callable[[], Any] | None

    async def run(self, only: str | None) -> CrashReport:
        if not callable(self.make_agent):
            raise UsageError("crash_test takes a function that builds the agent, such as `lambda: agent`.")
        for name, function in (("answer", self.answer), ("effects", self.effects)):
            if not (function is None or callable(function)):
                raise UsageError(f"{name}= takes a function, not {function!r:.60}.")
        install_audit_hook()
        baseline = await asyncio.create_task(self._run_trial(None))
        if baseline.result.status != "completed" and not baseline.observation.mismatches:
            raise UsageError(f"Without any fault, the run ends as {baseline.result.status!r}: {baseline.result.error}")
        faults = [*baseline.boundaries, *dict.fromkeys(baseline.observation.lost_replies)]
        if only is not None:
            if only != NO_FAULT and not only.startswith(("crash before ", "crash after ", "lose the reply of ")):
                raise UsageError(f"There is no trial {only!r:.200}. Give the `trial` of a failure.")
            faults = [] if only == NO_FAULT else [only]

        failures: dict[object, CrashFailure] = {}
        trials = 0
        for fault in [NO_FAULT, *faults]:
            outcome = baseline if fault == NO_FAULT else await asyncio.create_task(self._run_trial(fault))
            if fault in outcome.observation.lost_replies + outcome.boundaries:
                trials += 1
            elif only == fault != NO_FAULT:
                raise UsageError(f"The run never comes to the place of the trial {only!r:.200}.")
            for kind, subject, message in _find_failures(outcome, baseline):
                failures.setdefault((kind, subject), CrashFailure(kind, fault, f"{fault}: {message}"))
        return CrashReport(trials, list(failures.values()))

    async def _run_trial(self, fault: str | None) -> CrashTrialOutcome:
        """It has a task of its own, for its context."""
        agent = await _maybe_await(self.make_agent())
        if not isinstance(agent, Agent):
            raise UsageError(f"make_agent must return an Agent, not {agent!r:.60}.")
        store = CrashInjectingStore(fault)
        effects_before = await self._effects()
        observation = TrialObservation(fault, SharedStateWatcher(agent.spec, self.deps))
        CURRENT_OBSERVATION.set(observation)
        request = RunRequest(
            store,
            SESSION_ID,
            agent.spec,
            agent.budget,
            supervisor_type=ObservedRunSupervisor,
            context_type=ObservedRunContext,
        )
        session = Session(request)
        for _ in range(MAX_RESUMES):
            with suppress(StoreError):
                await self._advance(session, store, observation)
            await asyncio.gather(*observation.running, return_exceptions=True)
            store.is_dead = False
            if (state := await read_state(store, SESSION_ID)).status not in ("new", "running", "waiting"):
                effects = await self._effects() - effects_before
                was_cut_short = bool(state.unknown_writes) or observation.has_lost_write
                return CrashTrialOutcome(state.result(), observation, store.boundaries, effects, was_cut_short)
        raise UsageError(f"The run was resumed {MAX_RESUMES:,} times, and still waits. Give it a goal that has an end.")

    async def _advance(self, session: Session, store: CrashInjectingStore, observation: TrialObservation) -> None:
        """What an operator would do next."""
        state = await read_state(store, SESSION_ID)
        if not state.run:
            await session.run(self.goal, deps=self.deps, model=self.model, **self.start_options)
            return
        if not await store.inbox(SESSION_ID):  # Otherwise an answer waits there.
            for question in state.questions.values():
                await self._answer(session, state, question)
        if state.ending and state.ending.wake_at and not state.questions:
            observation.now = state.ending.wake_at
        await session.resume(deps=self.deps, model=self.model)

    async def _answer(self, session: Session, state: SessionState, question: Question) -> None:
        if question.cause == "unknown_outcome" and _is_repeat(state, question):
            return await session.answer(question.id, False, reason=_REPEAT_DENIAL_REASON, by="crash test")
        if self.answer:
            given = await _maybe_await(self.answer(question))
        elif question.kind == "approval":
            given = True
        elif question.options:
            given = question.options[0]
        else:
            raise UsageError(f"The run asks for input: {question.prompt!r:.200}. Give crash_test an answer= function.")
        if question.kind == "approval":
            return await session.answer(question.id, given, by="crash test", roles=question.roles)
        return await session.answer(question.id, value=given, by="crash test")

    async def _effects(self) -> Counter[str]:
        return Counter(map(repr, await _maybe_await(self.effects()) if self.effects else ()))


async def _maybe_await(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def _is_repeat(state: SessionState, question: Question) -> bool:
    """Of an unknown write, or of a workflow with one inside. Any other call of the same tool may go on."""
    call = state.calls[question.path]
    earlier = [*state.uncleared_unknowns.get(call.tool, ()), *state.unresolved_calls.get(call.tool, ())]
    return any(first.arguments == call.arguments for first in earlier)


def _find_failures(
    outcome: CrashTrialOutcome, baseline: CrashTrialOutcome
) -> Iterator[tuple[CrashFailureKind, str, str]]:
    """Each with its kind, and with what tells it from others of that kind."""
    observation = outcome.observation
    for call, paths in observation.writes.items():
        if len(paths) > (expected := max(1, len(baseline.observation.writes.get(call, ())))):
            times = f"{len(paths)} times and not {expected}, at {' and '.join(paths)}"
            advice = "Check its reconcile hook, and whatever calls it again."
            yield "repeated_write", call, f"The write {call} ran {times}. {advice}"
    for effect, count in outcome.effects.items():
        if count > (expected := max(1, baseline.effects[effect])):
            message = f"{effect:.300} happened {count} times and not {expected}. {_DECLARE_WRITE_ADVICE}"
            yield "repeated_write", effect, message
    # Rows with ids all differ, so only their number shows a repeat.
    if outcome.effects.total() > baseline.effects.total() and max(outcome.effects.values()) == 1:
        counts = f"{outcome.effects.total()} effects and not {baseline.effects.total()}"
        yield "repeated_write", "", f"There were {counts}: {', '.join(outcome.effects):.500}. {_DECLARE_WRITE_ADVICE}"
    for message, kind in observation.wrong_hooks.items():
        yield kind, message, message
    for effect in observation.effects:
        yield "effect_outside_step", effect, f"{effect} {_MOVE_TO_STEP_ADVICE}"
    for workflow, reason in observation.mismatches.items():
        advice = "Put whatever varies, such as the time or a random id, into ctx.record."
        yield "no_replay", workflow, f"{workflow} does not replay: {reason}. {advice}"
    # A run may well stop over a write whose outcome is unknown, or that was not made.
    if outcome.result.status != "completed" and not (observation.mismatches or outcome.has_interrupted_write):
        error = outcome.result.error or ""
        yield "no_recovery", error, f"The run ends as {outcome.result.status!r}: {error}"
