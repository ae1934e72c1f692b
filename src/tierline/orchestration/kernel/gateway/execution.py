"""Runs an authorized tool call, and says how it ended. No plugin can hide that a write ran, or may have.

`execute` calls the plugins, and the innermost calls `_run_to_result`. That is `_start`, which waits for the call's
rate, records the start (for a write, on the disk itself) and runs the tool under its timeout. A tool may stop to ask a
person. It then counts as not started, and comes to `_start` again with the answer. So does a retry.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

from msgspec import Struct

from tierline.core.context import Context
from tierline.core.errors import ResultLostError, ToolBugError, ToolError, UsageError, describe_error, may_be_bug
from tierline.core.events import QuestionAsked, ToolReconciled, ToolRetrying, ToolStarted
from tierline.core.forms import is_confirmation
from tierline.core.json_conversion import ValueTooLargeError
from tierline.core.json_values import as_text, describe_lost_result, to_json_value
from tierline.core.limits import MAX_ELICITATIONS
from tierline.core.messages import Attachment, ToolCall
from tierline.core.plugin import wrap_with_hooks
from tierline.core.tools import BoundCall, Elicitation, Tool, WithFiles
from tierline.foundation.files.attachments import load_attachments
from tierline.governance.ambiguous_errors import ambiguous_cause
from tierline.governance.rate_limits import rate_limited
from tierline.orchestration.kernel.gateway.approvals import CallApproval
from tierline.orchestration.kernel.gateway.authorization import AuthorizedCall
from tierline.orchestration.kernel.recovery import unknown_outcome_error
from tierline.orchestration.kernel.scope import KernelContext, RunScope
from tierline.orchestration.kernel.task_tracking import TaskTracker
from tierline.orchestration.kernel.user_code import run_user_code
from tierline.orchestration.state.session_state import ToolCallState

ToolCode = Callable[[Context], Awaitable[object]]


class CallSucceeded(Struct, frozen=True):
    value: Any
    files: tuple[Attachment, ...] = ()
    is_waiting: bool = False


class CallFailed(Struct, frozen=True):
    error: ToolError
    may_have_arrived: bool = False  # Whether a request may have got through without an answer.


class CallInDoubt(Struct, frozen=True):
    """Nobody knows whether a write took effect. Unless it `has_ended`, "it did not happen" may yet change."""

    error: ToolError
    has_ended: bool = False


class CallHeldBack(Struct, frozen=True):
    """It was about to start when another write of its tool ended with an unknown outcome."""


CallOutcome = CallSucceeded | CallFailed | CallInDoubt | CallHeldBack


class TransientToolError(Exception):
    """An attempt failed in a way that allows another. Only a replay raises it, for a retry that is on the record."""


class CallExecutor:
    def __init__(
        self, scope: RunScope, ctx: KernelContext, tool: Tool, call: ToolCallState, approval: CallApproval
    ) -> None:
        self._scope = scope
        self._supervisor = scope.supervisor
        self._journal = scope.supervisor.journal
        self._ctx = ctx
        self._tool = tool
        self._call = call
        self._approval = approval
        # What became of the tool itself, each time that a plugin let it run. A plugin can hide none of it.
        self._tool_outcomes: list[CallOutcome] = []
        self._may_retry = False  # Of the failure of the last attempt.

    async def execute(self, authorized: AuthorizedCall) -> CallOutcome:
        await self._scope.require_deps(self._tool)
        self._tool_outcomes = []
        cleared = ToolCall(self._tool.name, authorized.bound.arguments)
        is_spent = False

        async def proceed(call: ToolCall = cleared) -> Any:
            nonlocal is_spent
            if (call.name, call.arguments) != (cleared.name, cleared.arguments):
                raise ToolError("A plugin changed the call after it was cleared, so it was not run.")
            if is_spent:
                raise ToolError("A plugin tried to run it a second time.")
            is_spent = self._tool.effect in ("write", "composite")
            return await self._run_to_result(authorized)

        hooks = self._scope.hooks.around_tool
        shown = ToolCall(cleared.name, to_json_value(cleared.arguments)) if hooks else cleared
        try:
            with self._supervisor.in_hooks(self._call.path):
                value = await self._await_user_code(wrap_with_hooks(hooks, self._ctx, proceed)(shown))
        except ToolError as error:
            return self._outcome_of_error(error)
        if self._tool_outcomes and isinstance(self._tool_outcomes[-1], CallInDoubt):
            return self._tool_outcomes[-1]
        files: tuple[Attachment, ...] = ()
        for outcome in self._tool_outcomes:
            if isinstance(outcome, CallSucceeded) and outcome.files:
                files = outcome.files
        return CallSucceeded(value, files, _is_waiting(authorized.bound, value))

    async def check(self, bound: BoundCall) -> None:
        """Raises `ToolError` if the tool can tell that the call would fail."""
        assert bound.check
        await self._scope.require_deps(self._tool)
        await self._await_user_code(self._run_with_timeout(partial(self._supervisor.run_check, bound.check, self._ctx)))

    async def reconcile(self, doubt: CallInDoubt) -> CallSucceeded:
        """Ask the outside system whether a write took effect. Raises `ToolError` unless it did."""
        call = self._call
        value = None
        try:
            if hook := self._approval.bound_call().reconcile:
                await self._scope.require_deps(self._tool)
                check = partial(self._supervisor.run_reconcile_hook, hook, self._ctx)
                value = await self._await_user_code(self._run_with_timeout(check))
        except ToolError as error:
            raise ToolError(f"{doubt.error} (Checking failed: {error})", outcome="unknown") from None
        if not hook or (value is None and not doubt.has_ended):
            raise doubt.error
        self._journal.record(ToolReconciled(happened=value is not None), call.path)
        if value is None:
            raise ToolError(f"{call.tool} was interrupted, and a check shows no effect. It is safe to call again.")
        return CallSucceeded(value)

    def _outcome_of_error(self, error: ToolError) -> CallOutcome:
        outcomes = self._tool_outcomes
        if outcomes and isinstance(outcomes[-1], CallInDoubt | CallHeldBack):
            return outcomes[-1]
        if self._tool.effect != "composite" and any(isinstance(outcome, CallSucceeded) for outcome in outcomes):
            error = ResultLostError(f"{self._call.tool} did run, but its result is lost: {error}")
        return CallFailed(error, self._may_have_arrived())

    def _may_have_arrived(self) -> bool:
        return any(isinstance(one, CallFailed) and one.may_have_arrived for one in self._tool_outcomes)

    async def _run_to_result(self, authorized: AuthorizedCall) -> object:
        value = await self._start_with_retries(authorized)
        while isinstance(value, Elicitation):
            self._record_question(authorized.bound, value)
            value = await self._start_with_retries(authorized)
        self._tool_outcomes.append(CallSucceeded(value))
        if isinstance(value, WithFiles):
            self._tool_outcomes.append(CallSucceeded(value.value, load_attachments(value.files)))
            return value.value
        return value

    async def _start_with_retries(self, authorized: AuthorizedCall) -> object:
        call = self._call
        if self._tool.retries and self._tool.effect == "write":
            self._ctx.warn(
                f"{self._tool.name} is a write, so it is never retried. If a repeat does no harm, as with an "
                'idempotency key, declare it with effect="idempotent".'
            )
        while True:
            self._may_retry = False
            try:
                return await self._start(authorized)
            except Exception as error:
                if not (self._may_retry and call.retries < self._tool.retries):
                    raise
                reason = self._supervisor.describe_user_error(call.path, error)
            self._journal.record(ToolRetrying(reason[:2000], call.retries + 1, self._may_have_arrived()), call.path)
            await self._journal.flush()
            await self._supervisor.back_off(call.retries)

    def _allows_retry(self, error: Exception) -> bool:
        """A `ToolError` is the tool's own verdict. Any failure of a write may have come after a part of its effect."""
        return self._tool.effect != "write" and (not isinstance(error, ToolError) or error.outcome == "unknown")

    async def _start(self, authorized: AuthorizedCall) -> object:
        call = self._call
        bound = authorized.bound
        code = await self._resume_with_answer(bound, call.elicitation) if call.elicitation else bound.run
        self._supervisor.mark_hooks_passed(call.path)
        if self._tool.effect == "composite":
            await self._record_start(bound)
            return await self._ctx.run_workflow(code, self._tool.workflow_settings)
        self._supervisor.mark_uninterruptible(call.path)  # The wait for a rate limit ends by itself.
        await self._await_interrupted_writes()  # Also here, since this wait may last, and must then hold no slot.
        rates = authorized.rates
        async with rate_limited(rates, self._journal.ledger, self._scope.state.tenant) if rates else nullcontext():
            await self._await_interrupted_writes()
            if self._approval.unknown_outcome(bound):
                self._tool_outcomes.append(CallHeldBack())
                raise ToolError(f"An earlier call of {call.tool} has an unknown outcome, so this one was not run.")
            await self._record_start(bound)
            return await self._run_tool(code)

    async def _await_interrupted_writes(self) -> None:
        if self._supervisor.interrupted_writes and not self._call.effect:
            await self._supervisor.wait_for_interrupted(self._call)

    async def _record_start(self, bound: BoundCall) -> None:
        call = self._call
        tool = self._tool
        self._supervisor.raise_if_stopping()
        self._approval.check_expiry()
        is_workflow = tool.effect == "composite"
        if not (is_workflow and call.effect):  # A workflow that is entered again has started already.
            if "untrusted" in tool.labels:
                self._ctx.mark_untrusted(f"{tool.name} {as_text(call.arguments):.200} at {call.path}")
            self._journal.record(ToolStarted(tool.name, tool.effect, self._approval.inherited_key(bound)), call.path)
        await self._journal.flush(sync=tool.effect == "write")

    async def _run_tool(self, code: ToolCode) -> object:
        is_write = self._tool.effect == "write"
        if is_write:  # Until it has returned or raised, which it may never do.
            self._tool_outcomes.append(CallInDoubt(unknown_outcome_error(self._tool.name, "was interrupted")))
        try:
            value = await self._run_with_timeout(partial(self._supervisor.run_tool, code, self._ctx))
            if is_write:
                self._tool_outcomes.pop()
            return value
        except Exception as error:
            self._may_retry = self._allows_retry(error)
            raised = self._note_failure(error)
            if raised is error:
                raise
            raise raised from None
        finally:
            if is_write and self._tool_outcomes and isinstance(self._tool_outcomes[-1], CallInDoubt):
                self._supervisor.interrupted_writes.append(self._call)

    def _note_failure(self, error: Exception) -> Exception:
        """Returns the error for the plugins. A write is left in doubt if its request may have arrived."""
        name = self._tool.name
        is_timeout = isinstance(error, TimeoutError)
        cause = ambiguous_cause(error)
        if self._tool.effect == "write" and cause is not None:
            words = self._supervisor.describe_user_error(self._call.path, error)
            if describe_error(cause) not in words:
                words = f"{words}, after {describe_error(cause)}"
            what = "timed out" if is_timeout else f"could not tell how it ended ({words:.2000})"
            self._tool_outcomes.append(doubt := CallInDoubt(unknown_outcome_error(name, what)))
            return doubt.error
        plain_error = ToolError(describe_error(error))
        self._tool_outcomes.append(CallFailed(plain_error, may_have_arrived=cause is not None))
        if self._tool.effect == "write":
            return error
        if is_timeout:
            return ToolError(f"{name} timed out. Try a smaller request, or another way.")
        if isinstance(error, ToolError) and error.outcome == "unknown":  # It does no harm to call it again.
            return plain_error
        return error

    def _record_question(self, bound: BoundCall, elicitation: Elicitation) -> None:
        call = self._call
        if call.elicitation_count == MAX_ELICITATIONS:
            raise ToolError(f"{call.tool} has asked {MAX_ELICITATIONS} questions, which is the limit.")
        kind: Literal["approval", "input"] = "approval" if is_confirmation(elicitation.schema) else "input"
        prompt, schema, state = to_json_value([elicitation.prompt, elicitation.schema, elicitation.state])
        question = QuestionAsked("", kind, "tool", call.tool, bound.arguments, prompt, schema=schema, state=state)
        self._journal.record_question(question, call.path)

    async def _resume_with_answer(self, bound: BoundCall, asked: QuestionAsked) -> ToolCode:
        """The tool from where it stopped to ask, once the person has answered."""
        call = self._call
        if (resume := bound.resume) is None:
            raise ToolError(f"{call.tool} is no longer the tool that asked, so it was not run.")
        while not (answer := call.elicitation_answer):
            await self._supervisor.wait_for_answer(self._supervisor.state.questions[asked.id])
        form = to_json_value(answer.value) if answer.approve else None
        return lambda ctx: resume(ctx, to_json_value(asked.state), form)

    async def _run_with_timeout(self, start: Callable[[], Awaitable[object]]) -> object:
        async with asyncio.timeout(self._scope.timeout_for(self._tool)):
            return await run_user_code(start, TaskTracker(self._supervisor.tracker), f"The tool {self._call.tool}")

    async def _await_user_code(self, work: Awaitable[object]) -> Any:
        """What comes out is a value fit for the journal, a `ToolError` or a cancellation."""
        supervisor = self._supervisor
        try:
            value = await work
        except ToolError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            supervisor.raise_if_stopping()
            kind = ToolBugError if may_be_bug(error) else ToolError
            raise kind(supervisor.describe_user_error(self._call.path, error)) from None
        try:
            if supervisor.state.is_full:  # It was not when the call began.
                raise ValueTooLargeError("the session has reached its limit of size")
            # A model needs the names of a row's fields. A workflow or a script reads it by position.
            return to_json_value(value, field_names=bool(self._call.conversation))
        except UsageError as error:
            reason = describe_lost_result(error)
            self._ctx.warn(f"{self._call.tool} did run, but its result is lost: {reason}")
            raise ToolError(reason) from None


def _is_waiting(bound: BoundCall, value: object) -> bool:
    try:
        return bool(bound.is_waiting and bound.is_waiting(value))
    except Exception:  # The call has run, and its result must not be lost to this.
        return False
