"""Says whether a call may run, must be approved or is refused. The strictest rule that matches wins."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from tierline.core.errors import UsageError, describe
from tierline.core.rules import Caller, Containment, Decision, Rules, Verdict
from tierline.core.tools import Tool
from tierline.governance.command_rules import SHELL, allowing, catching, command_rules

STRICTEST_FIRST: tuple[Verdict, ...] = ("deny", "ask", "allow")
NOBODY = Caller()
UNRESTRICTED = Decision("allow", "default")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Rules by tool name, with `*` and `?` as wildcards and in any letter case, or by command: `shell(git *)`.

    `writes` is the verdict for a tool that changes things and that no rule names. Unset, it is "allow" in a program
    and "ask" on the command line, and "ask" for the other commands once some are allowed.
    """

    allow: Sequence[str] = ()
    ask: Sequence[str] = ()
    deny: Sequence[str] = ()
    writes: Verdict | None = None
    taint: Containment | None = None
    taint_exempt: Sequence[str] = ()
    redact: Sequence[str] = ()

    def __post_init__(self) -> None:
        for verdict in STRICTEST_FIRST:
            given = getattr(self, verdict)
            names = () if isinstance(given, str) else tuple(given)
            if isinstance(given, str) or not all(isinstance(name, str) for name in names):
                raise UsageError(f'Policy\'s {verdict} must be a list of tool names, such as ["order"].')
            command_rules(names)  # Raises for one that is malformed.
            object.__setattr__(self, verdict, names)
        if self.writes not in (None, *STRICTEST_FIRST):
            raise UsageError(f"Policy's writes must be one of {STRICTEST_FIRST}, not {self.writes!r}.")

    def decide(self, tool: Tool, arguments: dict[str, Any], caller: Caller = NOBODY) -> Decision:
        decision = self._by_rule(tool, arguments) or self._by_default(tool)
        if decision.verdict != "deny" and "unconfined" in tool.labels:
            return Decision("ask", "there is no sandbox here")
        return decision

    def containment(self, tool: Tool) -> Containment | None:
        return "off" if any(matches(pattern, tool.name) for pattern in self.taint_exempt) else self.taint

    def idle(self, tools: Sequence[Tool], *, complete: bool) -> list[str]:
        return []

    def _by_rule(self, tool: Tool, arguments: dict[str, Any]) -> Decision | None:
        runs_commands = SHELL in tool.spellings or "command" in tool.labels
        for verdict in STRICTEST_FIRST[:2]:
            rules = getattr(self, verdict)
            named = next((rule for rule in rules if any(matches(rule, name) for name in tool.spellings)), None)
            if rule := named or (runs_commands and catching(rules, arguments)):
                return Decision(verdict, f"{verdict} {rule}")
        allowed = [rule for rule in self.allow if matches(rule, tool.name)][:1]
        allowed = allowed or (allowing(self.allow, arguments) if tool.name == SHELL else [])
        if self.writes == "deny" and not allowed:
            return None  # Doubt must not soften that into a question.
        if runs_commands and (rule := catching([*self.deny, *self.ask], arguments, doubt=True)):
            return Decision("ask", f"it may come under {rule}")
        return Decision("allow", f"allow {', '.join(allowed)}") if allowed else None

    def _by_default(self, tool: Tool) -> Decision:
        writes = self.writes or ("ask" if tool.name == SHELL and command_rules(self.allow) else None)
        return Decision(writes, f"{writes} writes") if writes and tool.changes_things else UNRESTRICTED


def matches(pattern: str, name: str) -> bool:
    return fnmatchcase(name.lower(), pattern.strip().lower())


def strictest(policies: Sequence[Rules], tool: Tool, arguments: dict[str, Any], caller: Caller) -> Decision:
    """Judge a call by its agent's policy and by those of all the agents above it. A policy that fails, denies."""
    try:
        return combined([policy.decide(tool, arguments, caller) for policy in policies])
    except Exception as error:
        return Decision("deny", f"the policy failed: {describe(error)}")


def combined(decisions: Sequence[Decision]) -> Decision:
    """The strictest verdict, on the terms of all."""
    if len(decisions) < 2:
        return decisions[0] if decisions else UNRESTRICTED
    first = min(decisions, key=lambda decision: STRICTEST_FIRST.index(decision.verdict))
    return Decision(
        first.verdict,
        first.rule,
        min((decision.expires for decision in decisions if decision.expires), default=None),
        tuple(dict.fromkeys(role for decision in decisions for role in decision.approvers)),
        tuple(dict.fromkeys(rate for decision in decisions for rate in decision.rates)),
    )
