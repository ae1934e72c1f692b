"""The only way that a tool runs. Every call, from a model or from code and at any depth, passes the same stages.

1. A call that has finished returns its record. One that was interrupted goes by the recovery rule.
2. Its arguments are validated, and plugins may change or veto them.
3. Policy decides, with what the caller has read in mind, and the decision is recorded.
4. If a person must approve, the call waits. Stages 2 and 3 come again on waking.
5. It waits for its rate, and goes back to stage 2 if a write of the same tool has meanwhile ended unknown. The start
   is recorded (for a write, on the disk itself), and it runs under its timeout.
   A tool may stop to ask a person. It then counts as not started, and comes to this stage again with the answer.
6. The result is recorded, and the caller gets that record.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError, describe_error
from tierline.core.events import QuestionAsked, ToolDecided, ToolFinished, ToolReconciled, ToolRequested, ToolStarted
from tierline.core.forms import is_confirmation
from tierline.core.json_values import apply_argument_edit, as_text, to_json_value
from tierline.core.limits import MAX_ELICITATIONS
from tierline.core.messages import Attachment, ToolCall
from tierline.core.plugin import wrap_with_hooks
from tierline.core.policy import PolicyDecision, RateLimit
from tierline.core.tools import BoundCall, Elicitation, Tool, WithFiles
from tierline.foundation.files.attachments import load_attachments
from tierline.governance.ambiguous_errors import ambiguous_cause
from tierline.governance.policy.policy import combine_decisions, strictest_decision
from tierline.governance.rate_limits import rate_limited
from tierline.governance.taint.containment import taint_approval_reason
from tierline.orchestration.kernel.gateway.approvals import CallApproval
from tierline.orchestration.kernel.recovery import RecoveryAction, record_result, recovery_action, unknown_outcome_error
from tierline.orchestration.kernel.task_tracking import TaskTracker
from tierline.orchestration.kernel.user_code import run_user_code

if TYPE_CHECKING:
    from tierline.orchestration.workflows.context import RunContext


async def run_tool_call(
    scope: RunContext, tool: Tool, request: ToolCall, after: Sequence[asyncio.Task[Any]] = (), actor: str = "model"
) -> ToolFinished:
    """Take the call at `scope.path` to its end. It may be asked about at once, but does not start before `after`."""
    run = scope.supervisor
    call = run.state.calls.get(scope.path)
    if call and call.result:
        return call.result
    with run.branch(scope.path):
        if not (call and call.request):
            await run.halt_if_full(scope.path)
            run.journal.record(ToolRequested(request.name, request.arguments), scope.path, actor)
        call = run.state.calls[scope.path]
        passage = _ToolCallPipeline(scope, tool)
        try:
            value = await passage.go(after)
            result = record_result(run.journal, call, "ok", value, files=passage.files, lasting=tool.lasting)
        except ToolError as error:
            why = "it expired" if call.question and call.question.expired else "its call ended"
            words = describe_error(error)[:100_000]
            result = record_result(run.journal, call, error.outcome, words, why, cut_short=passage.cut_short)
        await run.journal.flush()
        return result


class _ToolCallPipeline:
    """One call's way through the stages. Each stage either hands on, or raises the ToolError that ends the call."""

    def __init__(self, scope: RunContext, tool: Tool) -> None:
        self.scope = scope
        self.tool = tool
        self.run = scope.supervisor
        self.journal = scope.supervisor.journal
        self.call = scope.supervisor.state.calls[scope.path]
        self.entered = False
        self.held_back = False  # Whether it was about to start when an unknown outcome came in its way.
        self.returned = False
        self.cut_short = self.call.attempts > 0  # Whether any attempt may have arrived without an answer.
        self.rates: Sequence[RateLimit] = ()
        self.suspicion: str | None = None  # Why a person must look, if untrusted text may have caused the call.
        self.files: tuple[Attachment, ...] = ()
        self.doubt: ToolError | None = None  # Set for as long as it is unknown whether a write took effect.

    @property
    def approval(self) -> CallApproval:
        return CallApproval(self.journal, self.tool, self.call, self.bind)

    async def go(self, after: Sequence[asyncio.Task[Any]]) -> Any:
        match recovery_action(self.call, self.tool.effect):
            case RecoveryAction.IN_DOUBT:
                return await self.reconcile(
                    unknown_outcome_error(self.call.tool, "was interrupted"), ended=not self.call.maybe_running
                )
            case RecoveryAction.GIVE_UP:
                raise ToolError(f"{self.call.tool} was interrupted {self.call.attempts} times. Find another way.")
            case RecoveryAction.RUN:
                invocation = await self.authorise()
                if not all(task.done() for task in after):
                    await self.run.wait(self.call.path, asyncio.wait(after))
                    invocation = await self.authorise()  # An earlier write may have ended in doubt.
                while True:
                    try:
                        return await self.execute(invocation)
                    except ToolError:
                        if not self.held_back:
                            raise
                    self.entered = self.held_back = False
                    invocation = await self.authorise()

    async def authorise(self) -> BoundCall:
        call = self.call
        while True:
            answer = call.answer
            if answer and not answer.approve:
                reason = f" Their reason: {answer.reason}" if answer.reason else ""
                raise ToolError(
                    f"A person denied this call, so it was not run. Do not repeat it.{reason}", outcome="denied"
                )
            invocation, decision = await self.decide()
            if call.answer is not answer:  # It came while a plugin was deciding.
                continue
            if decision.verdict == "deny":
                raise ToolError(
                    f"Policy denied this call ({decision.rule}), so it was not run. "
                    "Find another way, or stop and say what you need.",
                    outcome="denied",
                )
            self.rates = decision.rates
            self.check_expiry()
            if call.question and not answer:
                await self.run.wait_for_answer(call.question)
            elif why := self.approval.reason_to_ask(invocation, decision, self.suspicion):
                self.approval.ask(invocation, decision, why)
            else:
                return invocation

    def check_expiry(self) -> None:
        if (question := self.call.question) and question.expired and not (self.call.effect or self.call.elicitation):
            raise ToolError("The time for approving this call ran out, so it was not run.", outcome="denied")

    async def decide(self) -> tuple[BoundCall, PolicyDecision]:
        call = self.call
        changed = None
        invocation = self.approval.invocation()
        try:
            prepared = await self.prepare(invocation.arguments)
        except (Exception, SystemExit) as error:
            decision = PolicyDecision("deny", f"a plugin refused it: {self.run.describe_user_error(call.path, error)}")
        else:
            if call.decision is None and prepared != invocation.arguments:
                changed = apply_argument_edit(call.arguments, invocation.arguments, prepared)
                invocation = self.bind(changed)
            decision = strictest_decision(self.scope.policies, self.tool, invocation.arguments, self.scope.principal)
        if call.taint and decision.verdict != "deny":
            evidence = self.run.state.taints.evidence
            self.suspicion = taint_approval_reason(
                self.scope.policies, self.tool, invocation.arguments, call.taint, evidence
            )
            if self.suspicion:
                also = f", and {decision.rule}" if decision.verdict == "ask" else ""
                decision = combine_decisions([PolicyDecision("ask", f"tainted by {call.taint}{also}"), decision])
        if PolicyDecision(decision.verdict, decision.rule) != call.decision:
            self.journal.record(ToolDecided(decision.verdict, decision.rule, changed), call.path)
        return invocation, decision

    def bind(self, arguments: dict[str, Any]) -> BoundCall:
        try:
            return self.tool.bind(arguments)
        except (Exception, SystemExit) as error:
            edit = f"A person changed the arguments to {as_text(arguments):.2000}. " if self.call.edited_by else ""
            raise ToolError(edit + self.run.describe_user_error(self.call.path, error)) from None

    async def prepare(self, arguments: dict[str, Any]) -> dict[str, Any]:
        for hook in self.scope.hooks.prepare_call:
            call = ToolCall(self.call.tool, to_json_value(arguments))
            call = await hook(self.scope, call) or call
            if call.name != self.call.tool:
                raise UsageError("a plugin may change a call's arguments, but not its tool")
            arguments = to_json_value(call.arguments)
        return arguments

    async def execute(self, invocation: BoundCall) -> Any:
        """Run the tool inside the plugins. Whatever they do, the result tells the truth about a write."""
        cleared = ToolCall(self.call.tool, invocation.arguments)

        async def proceed(call: ToolCall = cleared) -> Any:
            if (call.name, call.arguments) != (cleared.name, cleared.arguments):
                raise ToolError("A plugin changed the call after it was cleared, so it was not run.")
            if self.entered and self.tool.effect in ("write", "composite"):
                raise ToolError("A plugin tried to run it a second time.")
            self.entered = True
            value = await self.start(invocation)
            while isinstance(value, Elicitation):
                self.inquire(invocation, value)
                value = await self.start(invocation)
            if isinstance(value, WithFiles):
                self.files = load_attachments(value.files)
                value = value.value
            return value

        hooks = self.scope.hooks.around_tool
        shown = ToolCall(cleared.name, to_json_value(cleared.arguments)) if hooks else cleared
        try:
            with self.run.interruptible(self.call.path):
                value = await self.guarded(wrap_with_hooks(hooks, self.scope, proceed)(shown))
        except ToolError as error:
            if self.returned:
                raise ToolError(f"{cleared.name} did run, but its result is lost: {error}") from None
            if not self.doubt:
                raise
        return await self.reconcile(self.doubt, ended=False) if self.doubt else value

    def inquire(self, invocation: BoundCall, inquiry: Elicitation) -> None:
        self.returned = False
        if self.call.elicitation_count == MAX_ELICITATIONS:
            raise ToolError(f"{self.call.tool} has asked {MAX_ELICITATIONS} questions, which is the limit.")
        kind: Literal["approval", "input"] = "approval" if is_confirmation(inquiry.schema) else "input"
        id = self.run.state.next_question_id
        (prompt, schema, state) = to_json_value([inquiry.prompt, inquiry.schema, inquiry.state])
        question = QuestionAsked(id, kind, "tool", self.call.tool, invocation.arguments, prompt, (), schema, state)
        self.journal.record(question, self.call.path)

    async def work(self, invocation: BoundCall) -> Callable[[Context], Awaitable[object]]:
        """The tool from its beginning or, once the person whom it asked has answered, from there."""
        call = self.call
        resume = invocation.resume
        if not (inquiry := call.elicitation):
            return invocation.run
        if resume is None:
            raise ToolError(f"{call.tool} is no longer the tool that asked, so it was not run.")
        while not (response := call.elicitation_answer):
            await self.run.wait_for_answer(self.run.state.questions[inquiry.id])
        return lambda ctx: resume(
            ctx, to_json_value(inquiry.state), to_json_value(response.value) if response.approve else None
        )

    async def start(self, invocation: BoundCall) -> object:
        work = await self.work(invocation)
        if self.tool.effect == "composite":
            return await self.perform(work, invocation)
        async with rate_limited(self.rates, self.journal.ledger) if self.rates else nullcontext():
            if self.run.interrupted_writes and not self.call.effect:
                await self.run.wait_for_interrupted(self.call)
            if self.approval.unknown_outcome(invocation):
                self.held_back = True
                raise ToolError(f"An earlier call of {self.call.tool} has an unknown outcome, so this one was not run.")
            return await self.perform(work, invocation)

    async def perform(self, work: Callable[[Context], Awaitable[object]], invocation: BoundCall) -> object:
        self.run.raise_if_stopping()
        self.check_expiry()
        name = self.tool.name
        effect = self.tool.effect
        if effect != "composite":
            self.run.mark_uninterruptible(self.call.path)
        if not (effect == "composite" and self.call.effect):
            if "untrusted" in self.tool.labels:
                self.scope.distrust(f"{name} {as_text(self.call.arguments):.200} at {self.call.path}")
            self.journal.record(ToolStarted(name, effect, self.approval.inherited_key(invocation)), self.call.path)
        await self.journal.flush(sync=effect == "write")
        if effect == "composite":
            return await self.scope.compose(work)
        self.doubt = unknown_outcome_error(name, "was interrupted") if effect == "write" else None
        try:
            value = await self.timed(partial(self.scope.run_tool, work))
            self.doubt = None
            self.returned = True
        except Exception as error:
            self.doubt = None
            failure = self.failure(error)
            if failure is error:
                raise
            raise failure from None
        finally:
            if self.doubt:
                self.run.interrupted_writes.append(self.call)
        return value

    def failure(self, error: Exception) -> Exception:
        """What the call ends with, now that its tool has raised. A write is left in doubt if it may have arrived."""
        name = self.tool.name
        is_timeout = isinstance(error, TimeoutError)
        cause = ambiguous_cause(error)
        self.cut_short = self.cut_short or cause is not None
        if self.tool.effect != "write":  # It does no harm to call it again.
            if is_timeout:
                return ToolError(f"{name} timed out. Try a smaller request, or another way.")
            return ToolError(str(error)) if isinstance(error, ToolError) and error.outcome == "unknown" else error
        if cause is None:
            return error
        words = self.run.describe_user_error(self.call.path, error)
        if describe_error(cause) not in words:
            words = f"{words}, after {describe_error(cause)}"
        self.doubt = unknown_outcome_error(
            name, "timed out" if is_timeout else f"could not tell how it ended ({words:.2000})"
        )
        return self.doubt

    async def reconcile(self, doubt: ToolError, *, ended: bool) -> Any:
        """Ask the outside system about a write. Unless the write has `ended`, "it did not happen" may yet change."""
        try:
            hook = self.approval.invocation().reconcile
            value = await self.guarded(self.timed(partial(self.scope.run_reconcile_hook, hook))) if hook else None
        except ToolError as error:
            raise ToolError(f"{doubt} (Checking failed: {error})", outcome="unknown") from None
        if not hook or (value is None and not ended):
            raise doubt
        self.journal.record(ToolReconciled(happened=value is not None), self.call.path)
        if value is None:
            raise ToolError(f"{self.call.tool} was interrupted, and a check shows no effect. It is safe to call again.")
        return value

    async def timed(self, start: Callable[[], Awaitable[object]]) -> object:
        async with asyncio.timeout(self.scope.timeout_for(self.tool)):
            return await run_user_code(start, TaskTracker(self.run.tracker), f"The tool {self.call.tool}")

    async def guarded(self, work: Awaitable[object]) -> Any:
        """Await users' code. What comes out is a value fit for the journal or a ToolError, or a cancellation."""
        try:
            value = await work
        except ToolError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            self.run.raise_if_stopping()
            raise ToolError(self.run.describe_user_error(self.call.path, error)) from None
        try:
            if self.run.state.is_full:  # It was not when the call began.
                raise UsageError("the session has reached its limit of size")
            return to_json_value(value)
        except UsageError as error:
            raise ToolError(f"The result cannot be kept: {error}. Ask for less.") from None
