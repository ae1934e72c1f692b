"""Tries today's policies on recorded calls, each with the policies of its own place and the roles that it had."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tierline.core import events as e
from tierline.core.context import AgentSpec
from tierline.core.policy import CallPrincipal, PolicyDecision, Verdict
from tierline.core.records import StoredRecord
from tierline.core.store import Store
from tierline.core.tools import Tool
from tierline.governance.policy.policy import strictest_decision
from tierline.governance.taint.containment import taint_approval_reason
from tierline.governance.taint.provenance import ProvenanceIndex
from tierline.orchestration.context import RunContext
from tierline.orchestration.journal import verified_events
from tierline.orchestration.state.session_state import SessionState, ToolCallState
from tierline.orchestration.workflows.step_locator import StepLocator

# A decision has only the words of its rule to say where it came from.
_BY_TAINT = "tainted by "
_BY_PLUGIN = "a plugin refused it"
_BY_PLAN_MODE = "plan mode is read-only"
_BY_OTHER_MODES = ("plan mode", "auto-edit mode", "full mode")


class DecisionChange(NamedTuple):
    is_waiting: bool
    tool: str
    was: Verdict
    now: Verdict
    rule: str


def changed_decision(
    call: ToolCallState, before: PolicyDecision, now: PolicyDecision, *, is_waiting: bool
) -> DecisionChange | None:
    """None also if the difference is not policy's. A terminal's mode can change at any time, and is not recorded."""
    is_policy = not (before.rule.startswith((_BY_PLUGIN, _BY_PLAN_MODE)) or before.rule in _BY_OTHER_MODES)
    if before.verdict == now.verdict or not is_policy or now.rule.startswith(_BY_TAINT):
        return None
    return DecisionChange(is_waiting, call.tool, before.verdict, now.verdict, now.rule)


class _DecidedCall(NamedTuple):
    call: ToolCallState
    roles: tuple[str, ...]


@dataclass
class PastCallCheck:
    """The finished calls of one session. `agent_for` gives the agent as it is for an attempt with that origin."""

    store: Store
    agent_for: Callable[[dict[str, str]], AgentSpec]
    deps: Any
    changes: list[DecisionChange] = field(default_factory=list)
    tried: int = 0
    decided: int = 0

    async def run(self, records: Iterable[StoredRecord]) -> None:
        state = SessionState()
        decided: dict[str, _DecidedCall] = {}
        origins: dict[str, dict[str, str]] = {}
        for event in verified_events(records):
            if isinstance(event, e.RunStarted) and event.run != state.run:  # The state is about to forget its calls.
                await self._try_finished(state, decided, origins)
            state.apply(event)
            if isinstance(event, e.ToolDecided):
                decided[event.path] = _DecidedCall(state.calls[event.path], state.roles)
                origins[event.path] = state.origin
        await self._try_finished(state, decided, origins)

    async def _try_finished(
        self, state: SessionState, decided: dict[str, _DecidedCall], origins: dict[str, dict[str, str]]
    ) -> None:
        finished = [decided.pop(path) for path, found in list(decided.items()) if found.call.result]
        self.decided += len(finished)
        locators: dict[int, StepLocator] = {}
        for call, roles in finished:
            origin = origins[call.path]
            if id(origin) not in locators:
                locator = StepLocator(self.store, state, self.deps, RunContext)
                locators[id(origin)] = locator.start_at_root(self.agent_for(origin))
            now = await _decision_today(locators[id(origin)], call, roles)
            if now and call.decision:
                self.tried += 1
                if change := changed_decision(call, call.decision, now, is_waiting=False):
                    self.changes.append(change)


async def _decision_today(locator: StepLocator, call: ToolCallState, roles: tuple[str, ...]) -> PolicyDecision | None:
    """None if today's code does not come to the call."""
    undoes = call.request.undoes if call.request else None
    try:
        found = await locator.locate(undoes or call.path)
    except Exception:  # As from a toolset whose server is down.
        return None
    if not (found and isinstance(found.subject, Tool) and (tool := found.subject.undo if undoes else found.subject)):
        return None
    arguments = call.arguments
    with suppress(Exception):  # Those that the tool no longer takes are judged as they were recorded.
        arguments = tool.bind(arguments).arguments
    policies = found.scope.policies
    decision = strictest_decision(policies, tool, arguments, CallPrincipal(found.scope.agents, roles))
    was_tainted = call.decision and call.decision.rule.startswith(_BY_TAINT)
    if was_tainted and decision.verdict == "allow":  # With no evidence, it asks unless policy now ignores taint.
        still_asks = taint_approval_reason(policies, tool, arguments, call.taint or "", ProvenanceIndex())
        return call.decision if still_asks else decision
    return decision
