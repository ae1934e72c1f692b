"""When a person must approve a call, what they are shown, and what their approval then covers.

An approval is for one call, with the arguments and defaults that were shown. If anything else would run, it asks again.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, cast

from tierline.core import legacy
from tierline.core.errors import ToolError, UsageError
from tierline.core.event_path import EventPath
from tierline.core.events import QuestionAsked
from tierline.core.json_values import as_text, to_json_value
from tierline.core.policy import PolicyDecision
from tierline.core.results import QuestionCause
from tierline.core.schema_defaults import defaults_of
from tierline.core.tools import BoundCall, Tool
from tierline.governance.policy.policy import approval_prompt
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.state.session_state import ToolCallState


@dataclass(frozen=True, slots=True)
class ReasonToAsk:
    cause: QuestionCause
    prompt: str
    roles: tuple[str, ...] = ()  # Besides those that policy demands.


class CallApproval:
    def __init__(self, supervisor: RunSupervisor, tool: Tool, call: ToolCallState) -> None:
        self._supervisor = supervisor
        self._journal = supervisor.journal
        self._state = supervisor.state
        self._tool = tool
        self._call = call

    def bind(self, arguments: dict[str, Any]) -> BoundCall:
        """Validate arguments. Raises `ToolError` for those that do not fit."""
        try:
            bound = self._tool.bind(arguments)
            if not isinstance(bound, BoundCall):
                raise UsageError(f"The bind function of {self._tool.name} must be sync, and return a BoundCall.")
            return bound
        except (Exception, SystemExit) as error:
            edit = f"A person changed the arguments to {as_text(arguments):.2000}. " if self._call.edited_by else ""
            raise ToolError(edit + self._supervisor.describe_user_error(self._call.path, error)) from None

    def check_expiry(self) -> None:
        call = self._call
        if call.question and call.question.expired and not (call.effect or call.elicitation):
            raise ToolError("The time for approving this call ran out, so it was not run.", outcome="denied")

    def bound_call(self) -> BoundCall:
        """What a person approved is what runs, even if validation would now read "tomorrow" as another day."""
        call = self._call
        bound = self.bind(call.arguments)
        if not (call.asked and call.answer):
            return bound
        arguments = call.arguments
        if not self._is_as_approved(bound):
            arguments = call.asked.arguments if call.answer.arguments is None else call.answer.arguments
            bound = self.bind(arguments)
        if not self._is_as_approved(bound):
            raise ToolError("The arguments no longer mean what was approved, so it was not run. Call it again.")
        if pinned := self._changed_defaults(bound):
            with suppress(ToolError):  # It is then asked about again.
                return self.bind(arguments | pinned)
        return bound

    def reason_to_ask(
        self, bound: BoundCall, decision: PolicyDecision, taint_warning: str | None
    ) -> ReasonToAsk | None:
        """`taint_warning` says why a person must look, if untrusted text may have caused the call."""
        call = self._call
        also = f" {taint_warning}" if taint_warning else ""
        if inherited := self._inherited():
            given = "; ".join(f"{asked.tool}: {asked.prompt:.300}" for asked in inherited[:10])
            prompt = f"This session is a fork, and what was approved before it does not count here again ({given})."
            return ReasonToAsk("fork", prompt + also, tuple(role for asked in inherited for role in asked.roles))
        if warning := self.unknown_outcome(bound):
            return ReasonToAsk("unknown_outcome", warning + also)
        answer = call.answer
        if answer and call.asked and not self._has_defaults_as_shown(call.asked, bound):
            prompt = f"The defaults of {call.tool} have changed since this call was approved.{also}"
            rule = f"{approval_prompt(decision)} " if call.asked.cause == "policy" else ""
            return ReasonToAsk(call.asked.cause, rule + prompt, call.asked.roles)
        if taint_warning and not (answer and not answer.automatic):
            return ReasonToAsk("taint", taint_warning)
        if decision.verdict == "ask" and not (answer and set(answer.roles) >= set(decision.approvers)):
            return ReasonToAsk("policy", approval_prompt(decision))
        return None

    def unknown_outcome(self, bound: BoundCall) -> str | None:
        """What to ask, if an earlier call of this tool holds this one back.

        Any approval clears the tool. An exact repeat still asks, unless the person knew of the first one's outcome.
        """
        call = self._call
        if call.effect or not (self._state.uncleared_unknowns or self._state.unresolved_calls):
            return None
        informed = call.asked.seq if call.asked and call.answer and call.asked.cause == "unknown_outcome" else 0
        unseen = [first for first in self._unknown_twins(bound) if first.result and first.result.seq > informed]
        if not (unknowns := self._state.uncleared_unknowns.get(call.tool) or unseen):
            return None
        earlier = f"{call.tool} {as_text(unknowns[-1].arguments):.500}"
        return f"Nobody knows whether this earlier call took effect: {earlier}"

    def inherited_key(self, bound: BoundCall) -> str | None:
        """The idempotency key of the call that this one repeats, so that the other side can tell."""
        if self._call.nonce or not (keys := [first.idempotency_key for first in self._repeated(bound)]):
            return None
        in_use = {other.inherited_key for other in self._state.open_calls()}
        return next((key for key in keys if key not in in_use), keys[0])

    def ask(self, bound: BoundCall, decision: PolicyDecision, reason: ReasonToAsk) -> None:
        prompt = reason.prompt
        roles = tuple(dict.fromkeys((*decision.approvers, *reason.roles)))
        defaults = self._defaults(bound.arguments)
        outer = self._tool.defaults(bound.arguments)
        if outer:
            prompt += f" Left at their defaults: {as_text(outer)}"
        if roles:
            prompt += f" It must be approved by someone with the role {' and '.join(roles)}."
        if inner := {name: value for name, value in defaults.items() if name not in outer}:
            prompt += f" Left at their defaults inside the arguments: {as_text(inner)}"
        if any(first.effect == "write" for first in self._repeated(bound)):
            prompt += " This call repeats one whose outcome is unknown, and gets that one's idempotency key."
        question = QuestionAsked(
            "",
            "approval",
            reason.cause,
            self._call.tool,
            bound.arguments,
            prompt,
            expires=datetime.now(UTC) + timedelta(seconds=decision.expires) if decision.expires else None,
            roles=roles,
            defaults=defaults,
            by_rule=decision.by_rule if reason.cause == "policy" else None,
        )
        self._journal.record_question(question, self._call.path)

    def _is_as_approved(self, bound: BoundCall) -> bool:
        """The values that the approver typed may have been validated into another form."""
        assert self._call.asked
        assert self._call.answer
        shown = self._call.asked.arguments
        edited = self._call.answer.arguments
        if edited is None:
            return bound.arguments == shown
        return all(item in bound.arguments.items() for item in edited.items() if item in shown.items())

    def _inherited(self) -> Sequence[QuestionAsked]:
        call = self._call
        if call.effect or not self._tool.changes_things:
            return ()
        return [asked for under, asked in self._state.inherited_approvals if EventPath(call.path).is_below(under)]

    def _unknown_twins(self, bound: BoundCall) -> list[ToolCallState]:
        """The unknown writes that this call repeats, or would repeat if a person had changed neither."""
        same = self._repeated(bound)
        versions = _argument_versions(self._call)
        return [
            first
            for first in self._state.unresolved_calls.get(self._call.tool, ())
            if first.effect == "write"
            and (first in same or any(arguments in versions for arguments in _argument_versions(first)))
        ]

    def _repeated(self, bound: BoundCall) -> list[ToolCallState]:
        """The calls that may have arrived and are this same one, however their arguments were spelt."""
        return [
            first
            for first in self._state.unresolved_calls.get(self._call.tool, ())
            if first.arguments == self._call.arguments
            or self._effective_arguments_of(first.arguments) == self._effective_arguments(bound)
        ]

    def _effective_arguments_of(self, arguments: dict[str, Any]) -> dict[str, Any] | None:
        try:
            return self._effective_arguments(self._tool.bind(arguments))
        except Exception:
            return None

    def _effective_arguments(self, bound: BoundCall) -> dict[str, Any]:
        arguments = self._tool.defaults(bound.arguments) | bound.arguments
        return {name: value for name, value in arguments.items() if value is not None}

    def _defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """As the journal would have them."""
        defaults = to_json_value(defaults_of(self._tool.spec.parameters, arguments))
        return cast(dict[str, Any], self._journal.redactor.clean(defaults))

    def _changed_defaults(self, bound: BoundCall) -> dict[str, Any]:
        """The parameters whose default is no longer the one that was shown, with that one."""
        assert self._call.asked
        parameters = self._tool.spec.parameters.get("properties", {})
        now = self._defaults(bound.arguments)
        return {
            name: shown
            for name, shown in (self._call.asked.defaults or {}).items()
            if name in parameters and name not in bound.arguments and now.get(name) != shown
        }

    def _has_defaults_as_shown(self, asked: QuestionAsked, bound: BoundCall) -> bool:
        if asked.defaults is None:
            return legacy.showed_defaults(asked, self._journal.redactor.clean(self._tool.defaults(asked.arguments)))
        now = self._defaults(asked.arguments)
        changed = {name for name in {*now, *asked.defaults} if now.get(name) != asked.defaults.get(name)}
        return changed <= bound.arguments.keys()


def _argument_versions(call: ToolCallState) -> list[dict[str, Any]]:
    """Its arguments as they are, and as they were requested."""
    return [call.arguments, call.request.arguments] if call.request else [call.arguments]
