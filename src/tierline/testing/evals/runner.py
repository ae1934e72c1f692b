"""The eval runner, which runs cases concurrently.

A question is answered only if the case says how, and never if it needs a person.
"""

import asyncio
import inspect
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from tierline.coding.agent_setup import AgentSetup
from tierline.coding.session import CodingSession
from tierline.core.errors import UsageError, describe_error
from tierline.core.events import ModelFinished
from tierline.core.json_values import as_text, checked_roles, digest, to_json_value
from tierline.core.messages import ModelBackend
from tierline.core.results import Answer, Question, Result
from tierline.governance.budget import Budget
from tierline.orchestration.session_client import new_session_id
from tierline.testing.evals.agent_factory import EvalAgentFactory
from tierline.testing.evals.cases import EvalCase
from tierline.testing.evals.checks import check_attempt, matches_any_glob
from tierline.testing.evals.llm_judge import run_judge
from tierline.testing.evals.results import EvalAttempt
from tierline.testing.signal_values import value_for_signal

ACTOR = "eval"
MAX_OUTPUT = 2000  # Characters of an answer in the results. The journal has all of it.
MAX_FAILURES = 20
# These count only where they are given, so results from before cases had them can still be resumed.
_OPTIONAL_IN_DIGEST = ("user", "roles", "tenant", "history", "values", "signals")


@dataclass(frozen=True)
class EvalRunner:
    """`flags` names the set-up, so that the results of two are never mixed. By default the agent's model judges."""

    agent_factory: EvalAgentFactory
    flags: object = None
    budget: Callable[[Budget], Budget | None] = lambda own: None
    judge: ModelBackend | None = None
    roles: tuple[str, ...] = ()  # For the cases that name none.
    deps: Any = None
    deps_for: Callable[[EvalCase], Any] | None = None
    model: ModelBackend | None = None  # Each run's own.

    def __post_init__(self) -> None:
        if self.deps_for is not None and not callable(self.deps_for):
            raise UsageError(f"deps_for takes a function of the case, not {self.deps_for!r:.60}. One object is deps.")
        if self.deps_for is not None and self.deps is not None:
            raise UsageError("Give either deps, for all cases, or deps_for, which makes them for each.")

    def digest(self, case: EvalCase) -> str:
        fields = msgspec.to_builtins(case).items()
        given = {name: value for name, value in fields if value is not None or name not in _OPTIONAL_IN_DIGEST}
        return digest([given, self.flags])[:12]

    async def run(
        self, wanted: Iterable[tuple[EvalCase, int]], jobs: int, done: Callable[[EvalAttempt], object]
    ) -> None:
        waiting = iter(wanted)

        async def work() -> None:
            for case, number in waiting:
                done(await self.attempt(case, number))

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(jobs):
                    group.create_task(work())
        except ExceptionGroup as errors:  # A broken store or set-up. Every other attempt would meet it too.
            raise errors.exceptions[0] from None

    async def attempt(self, case: EvalCase, number: int) -> EvalAttempt:
        with tempfile.TemporaryDirectory(prefix="tierline-eval-", ignore_cleanup_errors=True) as scratch:
            folder = _write_case_files(scratch, case)
            setup = self.agent_factory(folder)
            model = self.model or setup.agent.model
            deps = await self._deps(case)
            roles = self.roles if case.roles is None else case.roles
            started = time.monotonic()
            coding_session = CodingSession(setup, f"eval-{new_session_id()}", budget=self.budget(setup.budget))
            try:
                result, failures = await _run_case(case, setup, coding_session, roles, deps, self.model)
            except UsageError as error:
                raise UsageError(f"The case {case.name} cannot be run. {error}") from error
            finally:
                if setup.builder:  # The servers of an agent in Python may be shared with other attempts.
                    await coding_session.close()
            seconds = time.monotonic() - started
            events = await coding_session.session.events()
            failures += check_attempt(case, result, events, folder)
        errors = [event.error for event in events if isinstance(event, ModelFinished) and event.error]
        if unknown := result.status == "failed" and result.error in errors:  # Also where the case expects a failure.
            failures = failures or [f"The request to the model failed. {result.error}"]
        if case.judge and not failures:
            judged = await run_judge(case, result, events, self.judge or model, setup.store)
            unknown = judged.output is None
            if judged.output is None:
                failures = [f"The judge gave no verdict. {judged.error}"]
            elif not judged.output.passed:
                failures = [f"The judge says: {judged.output.reason:.1000}"]
        verdict: Literal["passed", "failed"] = "failed" if failures else "passed"
        return EvalAttempt(
            case=case.name,
            number=number,
            digest=self.digest(case),
            verdict="error" if unknown else verdict,
            failures=tuple(failures[:MAX_FAILURES]),
            session=result.session,
            model=model.name,
            status=result.status,
            output="" if result.output is None else as_text(to_json_value(result.output))[:MAX_OUTPUT],
            steps=result.steps,
            tokens=result.usage.input_tokens + result.usage.output_tokens,
            usd=result.usage.usd,
            seconds=round(seconds, 3),
        )

    async def _deps(self, case: EvalCase) -> Any:
        if self.deps_for is None:
            return self.deps
        try:
            deps = self.deps_for(case)
            return await deps if inspect.iscoroutine(deps) else deps
        except Exception as error:
            raise UsageError(f"The deps of {case.name} could not be made ({describe_error(error)}).") from error


def _write_case_files(scratch: str, case: EvalCase) -> Path:
    folder = Path(os.path.realpath(scratch))
    for name, text in case.files.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode())
        except OSError as error:
            raise UsageError(f"The case {case.name} cannot have a file {name}: {error.strerror}. Rename it.") from None
    return folder


async def _run_case(
    case: EvalCase,
    setup: AgentSetup,
    coding_session: CodingSession,
    roles: tuple[str, ...],
    deps: Any,
    model: ModelBackend | None,
) -> tuple[Result, list[str]]:
    """Returns where the run stopped, and any answer or signal of the case's that was refused."""
    session = coding_session.session
    scripted = iter(case.answers)
    signalled: set[str] = set()
    is_routine = CodingSession(setup, session.id).is_routine  # A case may approve what --yes may.
    events = session.stream(
        case.goal,
        user=case.user,
        tenant=case.tenant,
        roles=roles,
        deps=deps,
        model=model,
        history=case.history,
        values=case.values,
    )
    while True:
        async with aclosing(events):
            async for _ in events:
                pass
        result = await session.result()
        answers = [
            (question, answer)
            for question in result.questions
            if (answer := _answer_from_case(case, question, scripted, is_routine))
        ]
        values = {name: value_for_signal(name, case.signals or {}) for name in result.waiting_for}
        signals = {name: value for name, value in values.items() if value is not None and name not in signalled}
        if result.status != "waiting" or not (answers or signals):
            return result, []
        for name, value in signals.items():
            signalled.add(name)
            try:
                await session.signal(name, value, by=ACTOR)
            except UsageError as error:
                return result, [f"The case's signal was refused. {error}"]
        for question, answer in answers:
            automatic = question.cause != "tool" and bool(answer.approve) and not question.roles
            try:
                await session.answer(question.id, answer, by=ACTOR, automatic=automatic, roles=_approver_roles(case))
            except UsageError as error:
                return result, [f"The case's answer was refused. {error}"]
        events = session.resume_stream(deps=deps, model=model)


def _answer_from_case(
    case: EvalCase, question: Question, scripted: Iterator[Any], is_routine: Callable[[Question], bool]
) -> Answer | None:
    if question.cause == "tool":
        if (given := next(scripted, None)) is None:
            return None
        return Answer(approve=given) if question.kind == "approval" else Answer(value=given)
    if matches_any_glob(question.tool, case.deny):
        return Answer(approve=False)
    has_the_roles = question.cause == "policy" and set() < set(question.roles) <= set(_approver_roles(case))
    is_approved = matches_any_glob(question.tool, case.approve) and (has_the_roles or is_routine(question))
    return Answer(approve=True) if is_approved else None


def _approver_roles(case: EvalCase) -> tuple[str, ...]:
    return checked_roles(case.approver_roles or ())
