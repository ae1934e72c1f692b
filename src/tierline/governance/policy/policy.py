"""`Policy` decides whether a call runs, needs approval or is denied. The strictest matching rule wins."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

from msgspec.structs import replace

from tierline.core.errors import UsageError, describe_error
from tierline.core.policy import CallPrincipal, Containment, PolicyDecision, PolicyProtocol, Verdict
from tierline.core.tools import Tool
from tierline.foundation.text.redaction import validate_redaction_pattern
from tierline.governance.policy.lint import lint_rule
from tierline.governance.policy.rule import UNDECIDABLE_COMMAND, Rule, name_matches, runs_commands
from tierline.governance.policy.shell_rules import (
    SHELL_TOOL,
    find_allowing_rules,
    find_restricting_rule,
    parse_shell_rules,
)
from tierline.governance.policy.three_valued import UndecidableMatch

STRICTEST_FIRST: tuple[Verdict, ...] = ("deny", "ask", "allow")
ANONYMOUS_REQUESTER = CallPrincipal()
DEFAULT_ALLOW = PolicyDecision("allow", "default")
ALLOW_WRITES = PolicyDecision("allow", "allow writes")
MAX_RULES = 1000
_ASK_WITHOUT_SANDBOX = PolicyDecision("ask", "there is no sandbox here")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Which calls run, which a person must approve and which are refused. The strictest rule that matches wins.

    Args:
        allow: Tool names, with `*` and `?` as wildcards and in any letter case, or commands: `shell(git *)`.
        ask: Likewise.
        deny: Likewise.
        rules: For what a name cannot say: arguments, paths, callers, terms of approval and rates.
        writes: The verdict for a tool that changes things and that no rule matches. Unset, it is "allow" in a program
            and "ask" on the command line, and "ask" for the other commands once some are allowed.
        taint: What a write or a send does after an untrusted read: "ask" (the default), "quiet" or "off".
        taint_exempt: Names of the tools that this leaves alone.
        redact: Regular expressions for secrets, to keep them from the journal and the model.

    Example:
        agent = Agent(model, tools=[stock, order], policy=Policy(ask=["order"], deny=["delete_*"]))
    """

    allow: Sequence[str] = ()
    ask: Sequence[str] = ()
    deny: Sequence[str] = ()
    rules: Sequence[Rule] = ()
    writes: Verdict | None = None
    taint: Containment | None = None
    taint_exempt: Sequence[str] = ()
    redact: Sequence[str] = ()

    def __post_init__(self) -> None:
        for key in (*STRICTEST_FIRST, "taint_exempt"):
            if not all(name.strip() for name in self._freeze_list(key, str, 'tool names, such as ["order"]')):
                raise UsageError(f"Policy's {key} has an empty name. Remove it.")
            parse_shell_rules(getattr(self, key))  # Raises for one that is malformed.
        if parse_shell_rules(self.taint_exempt):
            raise UsageError("Policy's taint_exempt takes the names of tools, and no commands.")
        for pattern in self._freeze_list("redact", str, "regular expressions, as text"):
            validate_redaction_pattern(pattern)
        if len(self._freeze_list("rules", Rule, 'rules, such as [Rule("ask", tool="order")]')) > MAX_RULES:
            raise UsageError(f"Policy's rules may be {MAX_RULES:,} at most. Give one rule a list of tools.")
        for name, uses in Counter(rule.name for rule in self.rules if rule.name).most_common(1):
            if uses > 1:
                raise UsageError(f"Policy's rules have the name {name!r} twice. Give each its own.")
        for key, known in (("writes", STRICTEST_FIRST), ("taint", get_args(Containment))):
            if getattr(self, key) not in (None, *known):
                raise UsageError(f"Policy's {key} must be one of {known}, not {getattr(self, key)!r}.")

    def decide(
        self, tool: Tool, arguments: dict[str, Any], caller: CallPrincipal = ANONYMOUS_REQUESTER
    ) -> PolicyDecision:
        decision = self._decide_by_rules(tool, arguments, caller, self._decide_by_lists(tool, arguments))
        if decision.verdict != "deny" and "unconfined" in tool.labels:
            return combine_decisions([_ASK_WITHOUT_SANDBOX, decision])
        return decision

    def containment(self, tool: Tool) -> Containment | None:
        return "off" if any(name_matches(pattern, tool.name) for pattern in self.taint_exempt) else self.taint

    def lint(self, tools: Sequence[Tool], *, complete: bool) -> list[str]:
        subjects = [(f"The rule `{rule}`", rule) for rule in (*self.listed, *self.rules)]
        subjects += [(f"`taint_exempt {name.strip()}`", Rule("allow", tool=name)) for name in self.taint_exempt]
        return [found for subject, rule in subjects for found in lint_rule(subject, rule, tools, complete=complete)]

    idle = lint  # The name under which it was first released.

    @cached_property
    def listed(self) -> list[Rule]:
        """The three lists, as rules."""
        return [Rule(verdict, tool=name) for verdict in STRICTEST_FIRST for name in getattr(self, verdict)]

    def _freeze_list(self, key: str, kind: type, what: str) -> tuple[Any, ...]:
        given = getattr(self, key)
        items = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (None,)
        if not all(isinstance(item, kind) for item in items):
            raise UsageError(f"Policy's {key} must be a list of {what}.")
        object.__setattr__(self, key, items)
        return items

    def _decide_by_lists(self, tool: Tool, arguments: dict[str, Any]) -> PolicyDecision | None:
        commands = runs_commands(tool)
        for verdict in ("deny", "ask"):
            rules = getattr(self, verdict)
            named = next((rule for rule in rules if any(name_matches(rule, name) for name in tool.spellings)), None)
            if rule := named or (commands and find_restricting_rule(rules, arguments)):
                return PolicyDecision(verdict, f"{verdict} {rule}")
        allowed = [rule for rule in self.allow if name_matches(rule, tool.name)][:1]
        if not allowed and tool.name == SHELL_TOOL:
            allowed = find_allowing_rules(self.allow, arguments)
        if self.writes == "deny" and not allowed:
            return None  # An undecidable command must not soften that into a question.
        by_list = PolicyDecision("allow", f"allow {', '.join(allowed)}") if allowed else None
        return self._ask_if_undecidable(tool, arguments) or by_list

    def _ask_if_undecidable(self, tool: Tool, arguments: dict[str, Any]) -> PolicyDecision | None:
        rule = runs_commands(tool) and find_restricting_rule([*self.deny, *self.ask], arguments, possibly=True)
        return PolicyDecision("ask", f"it may come under {rule}") if rule else None

    def _decide_by_rules(
        self, tool: Tool, arguments: dict[str, Any], caller: CallPrincipal, by_list: PolicyDecision | None
    ) -> PolicyDecision:
        matched: list[PolicyDecision] = []
        additional: list[PolicyDecision] = []  # These add to the verdict that there would be, and never take its place.
        for rule in self.rules:
            result = rule.evaluate(tool, arguments, caller)
            if result is True and rule.verdict == "limit":
                additional.append(rule.decision)
            elif result is True:
                matched.append(rule.decision)
            elif isinstance(result, UndecidableMatch) and rule.restricts:
                verdict = "ask" if result is UNDECIDABLE_COMMAND and rule.verdict == "deny" else rule.decision.verdict
                description = f"{rule.decision.rule}, as {result.reason}"
                additional.append(replace(rule.decision, verdict=verdict, rule=description))
        if matched and not by_list:
            by_list = self._ask_if_undecidable(tool, arguments)
        if by_list:
            matched.append(by_list)
        found = matched or [self._default_decision(tool)]
        # Of equal verdicts the first is named, which is to be a rule's, and never a limit's.
        ordered = sorted([*found, *additional], key=lambda decision: (bool(decision.rates), not decision.by_rule))
        return combine_decisions(ordered)

    def _default_decision(self, tool: Tool) -> PolicyDecision:
        writes = self.writes
        if not writes and tool.name == SHELL_TOOL and parse_shell_rules(self._allowed_patterns()):
            writes = "ask"
        if not (writes and tool.changes_things):
            return DEFAULT_ALLOW
        return ALLOW_WRITES if writes == "allow" else PolicyDecision(writes, f"{writes} writes")

    def _allowed_patterns(self) -> Iterator[str]:
        yield from self.allow
        yield from (name for rule in self.rules if not rule.restricts for name in rule.tool or ())


class SubagentPolicy(Policy):
    """Denies the tools that an agent was not given either, so it is no mistake that its rules match none."""

    def lint(self, tools: Sequence[Tool], *, complete: bool) -> list[str]:
        return []


def strictest_decision(
    policies: Sequence[PolicyProtocol], tool: Tool, arguments: dict[str, Any], caller: CallPrincipal
) -> PolicyDecision:
    """Judge a call by its agent's policy and by those of all the agents above it. A policy that fails, denies."""
    try:
        return combine_decisions([policy.decide(tool, arguments, caller) for policy in policies])
    except Exception as error:
        return PolicyDecision("deny", f"the policy failed: {describe_error(error)}")


def approval_prompt(decision: PolicyDecision) -> str:
    return f"Policy asks before this call ({decision.rule})."


def combine_decisions(decisions: Sequence[PolicyDecision]) -> PolicyDecision:
    """The strictest verdict, with the expiry, approvers and rates of them all."""
    if len(decisions) < 2:
        return decisions[0] if decisions else DEFAULT_ALLOW
    first = min(decisions, key=lambda decision: STRICTEST_FIRST.index(decision.verdict))
    return PolicyDecision(
        first.verdict,
        first.rule,
        min((decision.expires for decision in decisions if decision.expires), default=None),
        tuple(dict.fromkeys(role for decision in decisions for role in decision.approvers)),
        tuple(dict.fromkeys(rate for decision in decisions for rate in decision.rates)),
        first.by_rule,
        any(decision.only_reads for decision in decisions),
    )
