"""The gateway's pipeline, which is the only way that a tool runs, for a model or for code and at any depth.

1. A call that has finished returns its record. One that was interrupted goes by the recovery rule.
2. It is authorized: validated, passed by plugins and policy and, if need be, approved by a person.
3. It is executed. If a write of the same tool has meanwhile ended unknown, it goes back to be authorized again.
4. A write whose outcome is unknown is reconciled, if its tool knows how.
5. The result is recorded, and the caller gets that record.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from tierline.core.errors import ToolError, describe_error
from tierline.core.events import ToolFinished, ToolRequested
from tierline.core.messages import ToolCall
from tierline.core.policy import PolicyDecision
from tierline.core.tools import BoundCall, Tool
from tierline.orchestration.kernel.gateway.authorization import CallAuthorizer
from tierline.orchestration.kernel.gateway.execution import (
    CallExecutor,
    CallFailed,
    CallHeldBack,
    CallInDoubt,
    CallSucceeded,
)
from tierline.orchestration.kernel.recovery import RecoveryAction, record_result, recovery_action, unknown_outcome_error
from tierline.orchestration.kernel.scope import RunScope
from tierline.orchestration.state.session_state import ToolCallState

MAX_ERROR_CHARS = 100_000


async def run_tool_call(
    scope: RunScope,
    tool: Tool,
    request: ToolCall,
    after: Sequence[asyncio.Task[Any]] = (),
    actor: str = "model",
    *,
    undoes: str | None = None,
    on_accepted: Callable[[PolicyDecision], None] = lambda decision: None,
) -> ToolFinished:
    """Take the call at `scope.path` to its end. It may be asked about at once, but does not start before `after`.

    `on_accepted` is called whenever its arguments are found valid and policy does not deny it.
    """
    supervisor = scope.supervisor
    journal = supervisor.journal
    call = supervisor.state.calls.get(scope.path)
    if call and call.result:
        return call.result
    with supervisor.branch(scope.path):
        await scope.check_preconditions(tool)
        if not (call and call.request):
            await supervisor.halt_if_full(scope.path)
            aliases = (
                tuple(name for name in (tool.name, *tool.aliases) if name != request.name) if tool.aliases else None
            )
            journal.record(ToolRequested(request.name, request.arguments, aliases, undoes), scope.path, actor)
        call = supervisor.state.calls[scope.path]
        was_interrupted = call.attempts > 0
        try:
            outcome = await _authorize_and_execute(scope, tool, call, after, on_accepted)
        except ToolError as error:
            outcome = CallFailed(error)
        if isinstance(outcome, CallSucceeded):
            result = record_result(
                journal,
                call,
                "ok",
                outcome.value,
                files=outcome.files,
                lasting=tool.lasting,
                is_waiting=outcome.is_waiting,
            )
        else:
            result = record_result(
                journal,
                call,
                outcome.error.outcome,
                describe_error(outcome.error)[:MAX_ERROR_CHARS],
                why="it expired" if call.question and call.question.expired else "its call ended",
                may_have_arrived=was_interrupted or call.may_have_arrived or outcome.may_have_arrived,
                error=outcome.error,
            )
        await journal.flush()
        return result


async def _authorize_and_execute(
    scope: RunScope,
    tool: Tool,
    call: ToolCallState,
    after: Sequence[asyncio.Task[Any]],
    on_accepted: Callable[[PolicyDecision], None],
) -> CallSucceeded | CallFailed:
    ctx = scope.new_context()
    authorizer = CallAuthorizer(scope, ctx, tool, call)
    executor = CallExecutor(scope, ctx, tool, call, authorizer.approval)
    action = recovery_action(call, tool.effect)
    if action is RecoveryAction.GIVE_UP:
        raise ToolError(f"{call.tool} was interrupted {call.attempts} times. Find another way.")
    if action is RecoveryAction.IN_DOUBT:
        error = unknown_outcome_error(call.tool, "was interrupted")
        return await executor.reconcile(CallInDoubt(error, has_ended=not call.maybe_running))

    async def check(bound: BoundCall) -> None:
        if not all(task.done() for task in after):  # It may build on what those write.
            await scope.supervisor.wait(call.path, asyncio.wait(after))
        await executor.check(bound)

    while True:
        authorized = await authorizer.authorize(on_accepted, check)
        if not all(task.done() for task in after):
            await scope.supervisor.wait(call.path, asyncio.wait(after))
            continue  # One of those may have ended with an unknown outcome.
        outcome = await executor.execute(authorized)
        if isinstance(outcome, CallInDoubt):
            return await executor.reconcile(outcome)
        if not isinstance(outcome, CallHeldBack):
            return outcome
