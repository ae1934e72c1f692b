"""One trial of a crash test. It runs the goal with a fault, and at each stop does what people and services would."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tierline.core.errors import StoreError, UsageError
from tierline.core.event_path import EventPath
from tierline.core.events import InputReceived
from tierline.core.json_values import as_text
from tierline.core.results import Question, Result
from tierline.core.store import InboxMessage
from tierline.foundation.text.redaction import SecretRedactor
from tierline.orchestration.agent import Agent
from tierline.orchestration.journal import Journal, read_state, to_inbox_message
from tierline.orchestration.run_request import RunRequest
from tierline.orchestration.session import Session
from tierline.orchestration.state.session_state import SessionState
from tierline.testing.crashes.instrumentation import (
    CURRENT_OBSERVATION,
    ObservedRunContext,
    ObservedRunSupervisor,
    TrialObservation,
)
from tierline.testing.crashes.plan import NO_FAULT, CrashTestOptions, TrialPlan
from tierline.testing.crashes.side_effects import SharedStateWatcher
from tierline.testing.crashes.store import CrashInjectingStore
from tierline.testing.signal_values import value_for_signal

MAX_RESUMES = 1000  # Of one trial.
SESSION_ID = "crash-test"
ACTOR = "crash test"
_MESSAGE_KEY = "crash test"
_REPEAT_DENIAL_REASON = "The earlier call may have taken effect."

SentSignal = tuple[str, object]  # A name and a value.


@dataclass(frozen=True)
class CrashTrialOutcome:
    result: Result  # That of the goal, before any undo that the test asks for.
    state: SessionState  # At the very end.
    observation: TrialObservation
    boundaries: list[str]
    effects_before_undo: Counter[str]
    effects: Counter[str]
    signals: list[SentSignal]

    @property
    def has_message(self) -> bool:
        return _MESSAGE_KEY in self.state.schedule.keys

    @property
    def has_interrupted_write(self) -> bool:
        return bool(self.state.unknown_writes) or self.observation.has_lost_write

    @property
    def has_undone_itself(self) -> bool:
        return self.result.status == "failed" and self.result.undo is not None and self.result.cause is None

    @property
    def problem(self) -> str:
        """Why the goal did not complete."""
        if self.result.status != "waiting" or not self.result.waiting_for:
            return f"ends as {self.result.status!r}: {self.result.error}"
        name = as_text([self.result.waiting_for[0]])[1:-1]
        return (
            f"waits for the signal {name}, with no timeout. Give crash_test its value, as in signals={{{name}: True}}."
        )


class CrashTrial:
    def __init__(self, options: CrashTestOptions, plan: TrialPlan, usual_signals: Sequence[SentSignal]) -> None:
        self._options = options
        self._plan = plan
        self._early_signals = usual_signals if plan.variant == "early signals" else ()
        self._store = CrashInjectingStore(plan.fault)
        self._observation = TrialObservation(plan.fault)
        self._signals: dict[str, SentSignal] = {}  # By the wait's path.
        self._undo_retries: set[int] = set()  # The undo runs that were resumed after they had failed.

    async def run(self) -> CrashTrialOutcome:
        """Give it a task of its own, for its context."""
        CURRENT_OBSERVATION.set(self._observation)
        await self._use_agent(self._options.make_agent, "make_agent")
        if self._plan.variant == "an early message":
            self._store.early_message = self._message()
        await self._deploy_if_due()
        at_start = await self._effects()
        state = await self._settle(self._advance_goal)
        result = state.result()
        before_undo = effects = await self._effects() - at_start
        if self._options.undo and result.status != "waiting" and result.cause != "code":
            state = await self._settle(self._advance_undo)
            effects = await self._effects() - at_start
        sent = [signal for signal in self._signals.values() if signal[1] is not None]
        return CrashTrialOutcome(result, state, self._observation, self._store.boundaries, before_undo, effects, sent)

    async def _settle(self, advance: Callable[[SessionState], Any]) -> SessionState:
        """`advance` returns False once there is nothing left to do."""
        for _ in range(MAX_RESUMES):
            state = await read_state(self._store, SESSION_ID)
            with suppress(StoreError):
                if not await advance(state):
                    return state
            await asyncio.gather(*self._observation.running, return_exceptions=True)
            self._store.is_dead = False
            await self._deploy_if_due()
        raise UsageError(f"The run was resumed {MAX_RESUMES:,} times, and still waits. Give it a goal that has an end.")

    async def _advance_goal(self, state: SessionState) -> bool:
        options = self._options
        if state.run:
            return state.status in ("running", "waiting") and await self._resume(state)
        if self._early_signals and not state.seq:
            async with Journal.open(self._store, SESSION_ID) as journal:
                journal.create(self._agent.name, options.start["user"], tenant=options.start["tenant"])
                await journal.flush()
        for number, signal in enumerate(self._early_signals):
            await self._send_twice(signal, f"early {number}")
        await self._session.run(options.goal, deps=options.deps, model=options.model, **options.start)
        return True

    async def _advance_undo(self, state: SessionState) -> bool:
        """A message may have started a second run. Each is undone, the last first."""
        if state.undoes and state.status in ("running", "waiting"):
            return await self._resume(state)
        if state.undoes and state.status == "failed" and state.run not in self._undo_retries:
            await self._session.resume(deps=self._options.deps, model=self._options.model)
            self._undo_retries.add(state.run)
        elif run := state.undoes - 1 if state.undoes else state.last_goal_run:
            await self._session.undo(run=run, deps=self._options.deps, by=ACTOR)
        else:
            return False
        return True

    async def _resume(self, state: SessionState) -> bool:
        """Returns False if the run waits for something that will never come."""
        if not await self._store.inbox(SESSION_ID):  # Otherwise a command waits there.
            has_acted = await self._send_message(state) or await self._answer_and_signal(state)
            if not has_acted and state.ending and state.ending.seq == state.seq:
                if not state.ending.wake_at:
                    return False
                self._observation.skip_to(state.ending.wake_at)
        await self._session.resume(deps=self._options.deps, model=self._options.model)
        return True

    async def _send_message(self, state: SessionState) -> bool:
        is_pending = state.status == "waiting" and any(map(state.outlasts_run, state.background))
        is_due = self._plan.variant == "a message in a pause" and is_pending and _MESSAGE_KEY not in state.schedule.keys
        if is_due:
            await self._store.post(SESSION_ID, self._message())
        return is_due

    def _message(self) -> InboxMessage:
        assert self._options.message
        message = InputReceived(self._options.message, key=_MESSAGE_KEY)
        return to_inbox_message(message, self._options.start["user"] or "user", SecretRedactor())

    async def _answer_and_signal(self, state: SessionState) -> bool:
        for question in state.questions.values():
            await self._answer(state, question)
        for path, wait in state.signals.waits.items():
            if path not in self._signals:
                self._signals[path] = (wait.name, await self._signal_value(wait.name))
            if self._signals[path][1] is not None:
                await self._send_twice(self._signals[path], f"event {wait.seq}")
        return (await read_state(self._store, SESSION_ID)).seq > state.seq

    async def _signal_value(self, name: str) -> object:
        given = self._options.signals or {}
        return value_for_signal(name, given) if isinstance(given, Mapping) else await _maybe_await(given(name))

    async def _send_twice(self, signal: SentSignal, key: str) -> None:
        """As a webhook's sender may."""
        for _ in range(2):
            await self._session.signal(*signal, key=key, by=ACTOR)

    async def _answer(self, state: SessionState, question: Question) -> None:
        session = self._session
        if question.cause == "unknown_outcome" and _is_repeat(state, question):
            return await session.answer(question.id, False, reason=_REPEAT_DENIAL_REASON, by=ACTOR)
        if question.cause == "unknown_outcome" and self._would_undo_nothing(state, question):
            given = False
        elif self._options.answer:
            given = await _maybe_await(self._options.answer(question))
        elif question.kind == "approval":
            given = True
        elif question.options:
            return await session.answer(question.id, value=question.options[0], by=ACTOR)
        else:
            raise UsageError(f"The run asks for input: {question.prompt!r:.200}. Give crash_test an answer= function.")
        if question.kind == "approval":
            return await session.answer(question.id, given, by=ACTOR, roles=question.roles)
        return await session.answer(question.id, value=given, by=ACTOR)

    def _would_undo_nothing(self, state: SessionState, question: Question) -> bool:
        """Whether an undo asks about a write that was in fact never made, as a person would find on looking."""
        if question.path in state.calls:
            return False
        undo = state.undos[EventPath(EventPath(question.path).parent).parent][-1]
        return any(
            (item.tool, item.arguments, item.status) == (question.tool, question.arguments, "pending")
            and item.path not in self._observation.made
            for item in undo.start.items
        )

    async def _deploy_if_due(self) -> None:
        observation = self._observation
        fault = self._plan.fault
        is_due = fault == NO_FAULT or self._store.has_died or fault in observation.lost_replies
        if self._plan.deploys and is_due and not observation.is_deployed:
            assert self._options.deploy
            await self._use_agent(self._options.deploy, "deploy")
            observation.is_deployed = True

    async def _use_agent(self, build: Callable[[], object], option: str) -> None:
        agent = await _maybe_await(build())
        if not isinstance(agent, Agent):
            raise UsageError(f"{option} must return an Agent, not {agent!r:.60}.")
        self._agent = agent.spec
        self._observation.shared = SharedStateWatcher(agent.spec, self._options.deps)
        request = RunRequest(
            self._store,
            SESSION_ID,
            agent.spec,
            agent.budget,
            supervisor_type=ObservedRunSupervisor,
            context_type=ObservedRunContext,
        )
        self._session = Session(request)

    async def _effects(self) -> Counter[str]:
        effects = self._options.effects
        return Counter(map(repr, await _maybe_await(effects()) if effects else ()))


async def _maybe_await(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def _is_repeat(state: SessionState, question: Question) -> bool:
    """Of an unknown write, or of a workflow with one inside. Any other call of the same tool may go on."""
    if not (call := state.calls.get(question.path)):
        return False
    earlier = [*state.uncleared_unknowns.get(call.tool, ()), *state.unresolved_calls.get(call.tool, ())]
    return any(first.arguments == call.arguments for first in earlier)
