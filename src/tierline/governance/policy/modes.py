"""Permission modes: how much a coding agent may do without asking.

No mode loosens a rule that asks or denies, or hides a missing sandbox.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import msgspec

from tierline.core.errors import UsageError
from tierline.core.policy import CallPrincipal, Containment, PolicyDecision, PolicyProtocol, Verdict
from tierline.core.tools import Tool
from tierline.governance.policy.policy import ALLOW_WRITES, ANONYMOUS_REQUESTER, Policy
from tierline.governance.policy.sandbox_access import SANDBOXED
from tierline.governance.policy.shell_parser import CommandWords
from tierline.governance.policy.shell_rules import parse_command_argument

PermissionMode = Literal["plan", "ask", "auto-edit", "auto", "full"]
PERMISSION_MODES: dict[PermissionMode, str] = {
    "plan": "Reads and proposes, and changes nothing",
    "ask": "Asks before edits, and before commands that do more than look",
    "auto-edit": "Edits files freely, and asks before commands that do more than look",
    "auto": "Edits and runs freely in the sandbox, and asks only to leave it",
    "full": "Runs everything that no rule asks about or denies",
}
# Full mode is left out: one key too many must not switch off every question.
_NEXT_MODE: dict[PermissionMode, PermissionMode] = {"ask": "auto-edit", "auto-edit": "auto", "auto": "plan"}

# Plan mode's commands for a plain `Workspace`, whose sandbox does not hold them to reading.
_READ_ONLY_COMMANDS = ("ls", "pwd", "cat", "head", "tail", "wc", "grep", "echo", "which")
_READ_ONLY_GIT_COMMANDS = ("status", "diff", "log", "show", "blame", "ls-files", "rev-parse")
_UNSAFE_GIT_OPTIONS = ("--ou", "--ext", "--he")  # --output, --ext-diff and --help, however they are shortened.
_PLAN_MODE_REASON = (
    "plan mode is read-only: finish looking, then present your plan and wait for the user to change the mode. "
    f"Only these commands run, with no redirects: {', '.join(_READ_ONLY_COMMANDS)}, "
    f"git {'/'.join(_READ_ONLY_GIT_COMMANDS)}"
)


class PermissionModePolicy:
    """A policy under a mode. The mode is read at each decision, so it can change during a run."""

    def __init__(self, policy: Policy, mode: PermissionMode = "ask") -> None:
        self.policy = policy
        self.mode = validate_permission_mode(mode)
        self._strict = replace(policy, writes=policy.writes or "ask")
        self._permissive = replace(policy, writes="allow") if self._strict.writes == "ask" else None

    @property
    def redact(self) -> Sequence[str]:
        return self.policy.redact

    def containment(self, tool: Tool) -> Containment | None:
        return self.policy.containment(tool)

    def lint(self, tools: Sequence[Tool], *, complete: bool) -> list[str]:
        return self.policy.lint(tools, complete=complete)

    def decide(
        self, tool: Tool, arguments: dict[str, Any], caller: CallPrincipal = ANONYMOUS_REQUESTER
    ) -> PolicyDecision:
        mode = self.mode
        if mode == "plan" and tool.changes_things and not _is_read_only_call(tool, arguments):
            return PolicyDecision("deny", _PLAN_MODE_REASON)
        # Outside a sandbox, even a command that only looks can read what the file tools guard.
        is_safe_read = mode == "plan" and "sends" not in tool.labels
        is_edit = mode in ("auto-edit", "auto") and "edits" in tool.labels
        if is_safe_read or is_edit or mode == "full" or (mode == "auto" and _is_sandboxed(tool)):
            return self._decide_leniently(tool, arguments, caller, f"{mode} mode")
        return self._strict.decide(tool, arguments, caller)

    def _decide_leniently(
        self, tool: Tool, arguments: dict[str, Any], caller: CallPrincipal, reason: str
    ) -> PolicyDecision:
        """Allow a write for `reason`, unless a rule says otherwise."""
        if not self._permissive:
            return self._strict.decide(tool, arguments, caller)
        decision = self._permissive.decide(tool, arguments, caller)
        return msgspec.structs.replace(decision, rule=reason) if decision.rule == ALLOW_WRITES.rule else decision

    def default_verdicts(self, tools: Sequence[Tool]) -> list[tuple[Tool, Verdict]]:
        """Each tool with the verdict on a call that no rule singles out by its arguments."""
        general = without_argument_rules(self)
        return [(tool, general.decide(tool, {}, ANONYMOUS_REQUESTER).verdict) for tool in tools]


def validate_permission_mode(name: str) -> PermissionMode:
    if name not in PERMISSION_MODES:
        raise UsageError(f"There is no mode {name!r:.40}. The modes are: {', '.join(PERMISSION_MODES)}.")
    return name


def next_mode(mode: PermissionMode) -> PermissionMode:
    return _NEXT_MODE.get(mode, "ask")


def without_argument_rules(rules: PolicyProtocol) -> PolicyProtocol:
    policy = rules.policy if isinstance(rules, PermissionModePolicy) else rules
    if not isinstance(policy, Policy):
        return rules
    general = replace(policy, rules=[rule for rule in policy.rules if not (rule.when or rule.path)])
    return type(rules)(general, rules.mode) if isinstance(rules, PermissionModePolicy) else general


def _is_sandboxed(tool: Tool) -> bool:
    return SANDBOXED in tool.labels or ("command" in tool.labels and "sends" not in tool.labels)


def _is_read_only_call(tool: Tool, arguments: dict[str, Any]) -> bool:
    if "command" not in tool.labels or arguments.get("background"):
        return False
    segments = parse_command_argument(arguments).segments
    return bool(segments) and all(map(_is_read_only_command, segments))


def _is_read_only_command(words: CommandWords) -> bool:
    if words[0] != "git":
        return words[0] in _READ_ONLY_COMMANDS
    rest = words[2:] if words[1:2] == ("--no-pager",) else words[1:]
    if not rest or rest[0] not in _READ_ONLY_GIT_COMMANDS:
        return False
    # A pattern could match a file that is named like an option.
    return all(word is not None and not word.startswith(_UNSAFE_GIT_OPTIONS) for word in rest)
