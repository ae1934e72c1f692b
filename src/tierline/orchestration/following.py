"""A workflow in the model's place. Its work is one turn of the conversation, so any strategy can go on from it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tierline.core.events import StrategyFinished, StrategyStarted, TextDelta
from tierline.core.values import as_text, storable
from tierline.orchestration.delivery import deliver
from tierline.orchestration.run import AgentStoppedError

if TYPE_CHECKING:
    from tierline.orchestration.scope import Scope


async def check_strategy(scope: Scope) -> None:
    """Another strategy would begin the work again, and repeat its writes."""
    thread, strategy = scope.run.state.thread(scope.path), scope.spec.strategy
    if thread.task and thread.task.name != strategy.name:
        began = f"the strategy {thread.task.name}"
    elif strategy.workflow and thread.turns and not (thread.task or thread.outcome):
        began = "a plain loop"
    else:
        return
    reason = f"This run began under {began}, so it cannot go on under {strategy.name}. Change it back, and resume."
    await scope.run.halt(scope.path, "failed", reason)


async def follow(scope: Scope) -> Any:
    """Put the conversation's requests to the agent's workflow, until none is left. Returns the last answer."""
    run, thread = scope.run, scope.run.state.thread(scope.path)
    while True:
        await run.checkpoint()
        if thread.task:
            await _take_turn(scope.at(thread.task.path), "\n\n".join(item.text for item in thread.requests))
        elif thread.inbox:
            await deliver(scope)
        elif thread.refusal:
            raise AgentStoppedError(thread.refusal)
        elif thread.outcome and (thread.answer or not thread.requests):
            return thread.outcome.output
        else:
            start = StrategyStarted(scope.spec.strategy.name, scope.spec.strategy.converses)
            run.journal.record(start, f"{scope.path}/turn{thread.turns + 1}")


async def _take_turn(turn: Scope, goal: str) -> None:
    run, workflow = turn.run, turn.spec.strategy.workflow
    assert workflow
    with run.branch(turn.path), run.loosely(turn.path):
        output = storable(await turn.compose(lambda ctx: workflow(ctx, goal)), "The answer")
    if turn.spec.output:  # Before it is recorded, so that a mended workflow can answer again.
        turn.spec.output.load(output)
    run.check()
    answer = run.journal.record(StrategyFinished(output), turn.path)
    run.observers.live(TextDelta(as_text(answer.output), turn.agent, path=turn.path))
