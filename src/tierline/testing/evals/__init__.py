"""Evals: cases, their checks, the runner and its reports. `evaluate` runs them from Python."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tierline.core.errors import UsageError
from tierline.testing.evals.cases import EvalCase, cases_from_python, read_cases, select_cases
from tierline.testing.evals.results import EvalAttempt, EvalReport

if TYPE_CHECKING:
    from tierline.core.messages import ModelBackend
    from tierline.core.store import Store
    from tierline.orchestration.agent import Agent

__all__ = ["EvalCase", "EvalReport", "evaluate"]


async def evaluate(
    agent: Agent | Callable[[Path], Agent],
    cases: str | os.PathLike[str] | Iterable[dict[str, Any]],
    *,
    deps: Any = None,
    deps_for: Callable[[EvalCase], Any] | None = None,
    model: ModelBackend | str | None = None,
    only: str | Sequence[str] = (),
    repeat: int = 1,
    jobs: int = 4,
    judge: ModelBackend | str | None = None,
    store: str | os.PathLike[str] | Store = ":memory:",
) -> EvalReport:
    """Run cases and check what the agent did in each, as `tierline eval` does.

    The model and the tools really run. A write that no rule allows runs only if its case lists it under `approve`.

    Args:
        agent: An agent, or a function from an attempt's scratch folder to one.
        cases: The path of a file of cases, or dicts with the keys of its `[[case]]` tables.
        deps: The deps of every attempt.
        deps_for: Instead, makes the deps of each attempt from its case. It may be async.
        model: In place of the agent's, as in `Agent.run`, so also for the agents that it hands over to.
        only: Run only the cases of these names. `*` is a wildcard.
        repeat: Attempts at each case.
        jobs: Attempts at once.
        judge: The model for the `judge` checks. By default the one that did the work.
        store: Where the attempts' sessions go, in place of the agent's own store.

    Example:
        cases = [{"name": "count", "goal": "How many A-17?", "calls": [{"tool": "stock"}]}]
        report = await evaluate(agent, cases)
        assert not report.failed, str(report)
    """
    from tierline.coding.project import CodingProject
    from tierline.foundation.stores import open_store
    from tierline.orchestration.run_settings import checked_model
    from tierline.testing.evals.agent_factory import make_agent_factory
    from tierline.testing.evals.reports import build_report
    from tierline.testing.evals.runner import EvalRunner

    for name, count in (("repeat", repeat), ("jobs", jobs)):
        if type(count) is not int or count < 1:
            raise UsageError(f"{name} must be a whole number above 0, not {count!r:.60}.")
    if agent is None:
        raise UsageError("evaluate takes an Agent, not None.")
    given = read_cases(Path(cases)) if isinstance(cases, str | os.PathLike) else cases_from_python(cases)
    chosen = select_cases(given, [only] if isinstance(only, str) else only, repeat)
    needs_files = any(case.files or case.leaves for case in chosen)
    project = CodingProject(consent=lambda *_: False)  # No folder is read for an agent in Python.
    runner = EvalRunner(
        make_agent_factory(project, open_store(store), agent, needs_files=needs_files),
        judge=checked_model(judge),
        model=checked_model(model),
        deps=deps,
        deps_for=deps_for,
    )
    wanted = [(case, number) for number in range(1, repeat + 1) for case in chosen]
    attempts: list[EvalAttempt] = []
    await runner.run(wanted, min(jobs, len(wanted)), attempts.append)
    finished = {(attempt.case, attempt.number): attempt for attempt in attempts}
    return build_report([finished[case.name, number] for case, number in wanted])
