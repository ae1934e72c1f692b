"""Decides which questions need no person: by `--yes`, by the project's "always allow" rules or by the session's.

Only a question whose cause is "policy" is approved here, and none for a role or an unconfined command. Access beyond
the sandbox is approved only by a rule that names it.
"""

from collections.abc import Set
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tierline.coding.always_allow import AlwaysAllowRules
from tierline.core.errors import ToolError, UsageError
from tierline.core.policy import Verdict
from tierline.core.results import Answer, Question
from tierline.governance.policy.coding_policy import CodingAgentPolicy
from tierline.governance.policy.modes import PermissionModePolicy
from tierline.governance.policy.rule import name_matches
from tierline.governance.policy.sandbox_access import ACCESS_TOOLS, ESCALATES, SANDBOXED, SandboxAccess
from tierline.governance.policy.shell_rules import SHELL_TOOL, find_restricting_rule
from tierline.governance.policy.suggested_rules import (
    check_allow_rule,
    rules_cover_call,
    suggest_allow_rules,
    suggest_session_rules,
)

RuleScope = Literal["configuration", "project", "session"]


class PermissionRule(NamedTuple):
    verdict: Verdict | Literal["limit"]
    text: str
    scope: RuleScope


class RuleOffer(NamedTuple):
    """The rules that a person can add with an approval, for the session or for the project."""

    session: list[str]
    project: list[str]


class AutomaticAnswers:
    """`folder` is None for an agent written in Python, which has no remembered rules."""

    def __init__(self, permissions: PermissionModePolicy, folder: Path | None) -> None:
        self.yes = False
        self.attended = False
        self.session_rules: list[str] = []
        self._permissions = permissions
        self._project_rules = AlwaysAllowRules(folder) if folder else None

    @property
    def asks_nothing(self) -> bool:
        """Whether the run is meant to reach its end with no person."""
        return not self.attended and (self.yes or self._permissions.mode == "full")

    def answer_to(self, question: Question, labels: Set[str]) -> Answer | None:
        """`labels` are those of the question's tool, if it is one of the shell's."""
        if not is_routine(question, labels):
            return None
        if not question.by_rule and self.rules_cover(question.tool, question.arguments, labels):
            return Answer(approve=True)
        if not (ESCALATES in labels and (access := access_of(question))):
            return Answer(approve=True) if self.yes else None
        return Answer(approve=False, reason=_denial_reason(access)) if self.asks_nothing else None

    def rules_cover(self, tool: str, arguments: dict[str, Any], labels: Set[str]) -> bool:
        if self._is_listed_to_ask(tool, arguments):  # Only a rule that was made for this very call answers that.
            return rules_cover_call(self._stored_rules(), tool, arguments)
        rules = [*self.session_rules, *self._stored_rules()]
        return bool(rules) and rules_cover_call(rules, tool, arguments, reads_are_free=self._are_reads_free(labels))

    def offer(self, question: Question, labels: Set[str]) -> RuleOffer:
        if not (self._project_rules and is_routine(question, labels)) or question.by_rule:
            return RuleOffer([], [])
        call = (question.tool, question.arguments)
        if self._is_listed_to_ask(*call):
            return RuleOffer([], suggest_allow_rules(*call))
        return RuleOffer(
            suggest_session_rules(*call, reads_are_free=self._are_reads_free(labels), is_sandboxed=SANDBOXED in labels),
            suggest_allow_rules(*call, reads_are_free=self._are_reads_free(labels)),
        )

    def rules(self) -> list[PermissionRule]:
        permissions = self._permissions
        policy = permissions.policy
        granting = permissions.access_rules if isinstance(permissions, CodingAgentPolicy) else []
        listed: dict[Verdict, list[str]] = {
            "deny": [*policy.deny],
            "ask": [*policy.ask],
            "allow": [*policy.allow, *granting],
        }
        return [
            *(PermissionRule(verdict, text, "configuration") for verdict, texts in listed.items() for text in texts),
            *(
                PermissionRule(rule.verdict, str(rule).removeprefix(f"{rule.verdict} "), "configuration")
                for rule in policy.rules
            ),
            *(PermissionRule("allow", text, "project") for text in self._stored_rules()),
            *(PermissionRule("allow", text, "session") for text in self.session_rules),
        ]

    def allow(self, rule: str, scope: RuleScope) -> None:
        if not self._project_rules or scope == "configuration":
            raise UsageError("These rules are in the agent's own policy. Change them there.")
        check_allow_rule(rule := rule.strip())
        if scope == "project":
            self._project_rules.add(rule)
        elif rule not in self.session_rules:
            self.session_rules.append(rule)

    def forget(self, rule: str) -> None:
        rule = rule.strip()
        scopes = {found.scope for found in self.rules() if found.text == rule}
        if not scopes - {"configuration"}:
            advice = "It is in a file of configuration. Remove it there." if scopes else "/permissions lists them."
            raise UsageError(f"There is no remembered rule {rule!r:.200}. {advice}")
        self.session_rules = [other for other in self.session_rules if other != rule]
        if self._project_rules:
            self._project_rules.remove(rule)

    def _are_reads_free(self, labels: Set[str]) -> bool:
        permissions = self._permissions
        return SANDBOXED in labels and isinstance(permissions, CodingAgentPolicy) and permissions.reads_are_free

    def _is_listed_to_ask(self, tool: str, arguments: dict[str, Any]) -> bool:
        policy = self._permissions.policy
        if tool == SHELL_TOOL and find_restricting_rule([*policy.ask, *policy.deny], arguments, possibly=True):
            return True
        return any(name_matches(pattern, tool) for pattern in policy.ask)

    def _stored_rules(self) -> list[str]:
        return self._project_rules.rules() if self._project_rules else []


def access_of(question: Question) -> SandboxAccess:
    """What an approval would give beyond the sandbox."""
    try:
        return SandboxAccess.of_call(question.arguments) if question.tool in ACCESS_TOOLS else SandboxAccess()
    except ToolError:  # It is a tool of the user's own, with the same name.
        return SandboxAccess()


def is_routine(question: Question, labels: Set[str]) -> bool:
    return question.cause == "policy" and not question.roles and "unconfined" not in labels


def granting_flag(access: SandboxAccess) -> str:
    if access.everything:
        return "--sandbox off"
    return f"--add-dir {access.folders[0]}" if access.folders else f"--allow shell+{'+'.join(access.items)}"


def _denial_reason(access: SandboxAccess) -> str:
    advice = f"Say that the user can run again with {granting_flag(access)}."
    return f"Nobody is there to approve more than the sandbox gives. {advice}"
