"""`crash_test`, which tests an agent under simulated crashes and lost replies.

The agent's own tools, workflows and model run, on an in-memory journal.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tierline.testing.crashes.report import CrashFailure, CrashReport

if TYPE_CHECKING:
    from tierline.core.history import History
    from tierline.core.messages import ModelBackend
    from tierline.core.results import Question
    from tierline.governance.budget import Budget
    from tierline.orchestration.agent import Agent

__all__ = ["CrashFailure", "CrashReport", "crash_test"]


async def crash_test(
    make_agent: Callable[[], Agent | Awaitable[Agent]],
    goal: str,
    *,
    deps: Any = None,
    user: str | None = None,
    tenant: str | None = None,
    roles: Iterable[str] = (),
    model: ModelBackend | str | None = None,
    budget: Budget | None = None,
    history: History | None = None,
    values: Mapping[str, object] | None = None,
    answer: Callable[[Question], Any] | None = None,
    effects: Callable[[], Iterable[object] | Awaitable[Iterable[object]]] | None = None,
    signals: Mapping[str, object] | Callable[[str], object] | None = None,
    message: str | None = None,
    undo: bool = False,
    deploy: Callable[[], Agent | Awaitable[Agent]] | None = None,
    only: str | None = None,
) -> CrashReport:
    """Run a goal once for each place where its process could die, and once for each write whose reply could be lost.

    Each trial is resumed to its end. The tools really run, many times, so point them at a test system.

    Args:
        make_agent: Builds the agent, once for each trial. Reset your test system here.
        goal: What the agent is to do.
        deps: For every attempt of every trial, as in `Agent.run`.
        user: Whom the runs are for.
        tenant: That user's.
        roles: That user's.
        model: The run's own, as in `Agent.run`.
        budget: The run's own.
        history: The messages that each trial's session starts with.
        values: The values that it starts with.
        answer: Given each question, returns True or False for an approval, and otherwise the value. By default all is
            approved, and a request for input gets its first option. The repeat of an unknown write is always denied.
        effects: Lists what has happened in your test system, such as its payments. A trial that has more items than
            the run without faults, or one item more often, fails. This finds a write that is declared a read, too.
        signals: The values of the signals that the run waits for, by name or by a pattern such as "paid:*", or from a
            function of the name. Each is sent twice with one key: once it is waited for and, in further trials, before
            the run. A wait that gets none, or None, times out.
        message: What the user says, in further trials, while a background call is pending. It must ask for no write.
        undo: Whether each trial is undone after its run. The undo is then stopped at each place too.
        deploy: Builds the next version of the agent, for the test system that `make_agent` last set up. Each trial is
            run once more, and after its fault goes on under that version.
        only: The `trial` of a failure.

    Example:
        report = await crash_test(lambda: Agent(model, tools=[order]), "Order A-17", user="clerk")
        assert not report.failures, report
    """
    from tierline.core.json_values import checked_roles
    from tierline.testing.crashes.plan import CrashTestOptions
    from tierline.testing.crashes.runner import CrashTestRunner

    start = {
        "user": user,
        "tenant": tenant,
        "roles": checked_roles(roles),
        "budget": budget,
        "history": list(history) if isinstance(history, Iterator) else history,  # Every trial reads it.
        "values": values,
    }
    options = CrashTestOptions(make_agent, goal, start, deps, model, answer, effects, signals, message, undo, deploy)
    return await CrashTestRunner(options).run(only)
