"""Decides whether a tool call may run. The result is an `AuthorizedCall`, or the `ToolError` that ends the call.

Its arguments are validated, and plugins may change or veto them. Policy then decides, with what the caller has read in
mind, and the decision is recorded. If a person must approve, the call waits, and all of this comes again on waking.
"""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.events import ToolDecided
from tierline.core.json_values import apply_argument_edit, to_json_value
from tierline.core.messages import ToolCall
from tierline.core.plugin import ApprovalRequiredError
from tierline.core.policy import PolicyDecision, RateLimit
from tierline.core.tools import BoundCall, Tool
from tierline.governance.policy.policy import combine_decisions, strictest_decision
from tierline.governance.taint.containment import taint_approval_reason
from tierline.orchestration.kernel.gateway.approvals import CallApproval
from tierline.orchestration.kernel.scope import RunScope
from tierline.orchestration.state.session_state import ToolCallState


class AuthorizedCall(NamedTuple):
    """A call that may run, with just these arguments and within these rates."""

    bound: BoundCall
    rates: tuple[RateLimit, ...]


class CallAuthorizer:
    def __init__(self, scope: RunScope, ctx: Context, tool: Tool, call: ToolCallState) -> None:
        self._scope = scope
        self._ctx = ctx
        self._tool = tool
        self._call = call
        self.approval = CallApproval(scope.supervisor, tool, call)

    async def authorize(
        self, on_accepted: Callable[[PolicyDecision], None], check: Callable[[BoundCall], Awaitable[None]]
    ) -> AuthorizedCall:
        """`check` raises for a call that cannot succeed, before anyone is asked about it."""
        call = self._call
        is_checked = False
        while True:
            answer = call.answer
            if answer and not answer.approve:
                reason = f" Their reason: {answer.reason}" if answer.reason else ""
                raise ToolError(
                    f"A person denied this call, so it was not run. Do not repeat it.{reason}", outcome="denied"
                )
            bound, decision, taint_warning = await self._decide()
            if call.answer is not answer:  # It came while a plugin was deciding.
                continue
            if decision.verdict == "deny":
                raise ToolError(
                    f"Policy denied this call ({decision.rule}), so it was not run. "
                    "Find another way, or stop and say what you need.",
                    outcome="denied",
                )
            self.approval.check_expiry()
            on_accepted(decision)
            if call.question and not answer:
                await self._scope.supervisor.wait_for_answer(call.question)
            elif not (why := self.approval.reason_to_ask(bound, decision, taint_warning)):
                return AuthorizedCall(bound, decision.rates)
            elif bound.check and not (is_checked or call.effect):
                await check(bound)
                is_checked = True
            else:
                self.approval.ask(bound, decision, why)

    async def _decide(self) -> tuple[BoundCall, PolicyDecision, str | None]:
        """The third value says why a person must look, if untrusted text may have caused the call."""
        scope = self._scope
        call = self._call
        bound = self.approval.bound_call()
        changed = None
        try:
            prepared, questions = await self._run_plugins(bound.arguments)
        except (Exception, SystemExit) as error:
            reason = scope.supervisor.describe_user_error(call.path, error)
            decision = PolicyDecision("deny", f"a plugin refused it: {reason}")
        else:
            if call.decision is None and prepared != bound.arguments:
                changed = apply_argument_edit(call.arguments, bound.arguments, prepared)
                bound = self.approval.bind(changed)
            decision = strictest_decision(scope.policies, self._tool, bound.arguments, scope.principal)
            decision = combine_decisions([*questions, decision])
        taint_warning = None
        if call.taint and decision.verdict != "deny" and not decision.only_reads:
            evidence = scope.state.taints.provenance
            taint_warning = taint_approval_reason(scope.policies, self._tool, bound.arguments, call.taint, evidence)
        if taint_warning:
            also = f", and {decision.rule}" if decision.verdict == "ask" else ""
            decision = combine_decisions([PolicyDecision("ask", f"tainted by {call.taint}{also}"), decision])
        if PolicyDecision(decision.verdict, decision.rule) != call.decision:
            scope.supervisor.journal.record(ToolDecided(decision.verdict, decision.rule, changed), call.path)
        return bound, decision, taint_warning

    async def _run_plugins(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], list[PolicyDecision]]:
        """The arguments as the plugins leave them, and why any of those wants a person to approve."""
        questions = []
        for hook in self._scope.hooks.prepare_call:
            call = ToolCall(self._tool.name, to_json_value(arguments))
            try:
                call = await hook(self._ctx, call) or call
            except ApprovalRequiredError as asked:
                call = asked.call
                questions.append(PolicyDecision("ask", str(asked), by_rule=True))
            if call.name != self._tool.name:
                raise UsageError("a plugin may change a call's arguments, but not its tool")
            arguments = to_json_value(call.arguments)
        return arguments, questions
