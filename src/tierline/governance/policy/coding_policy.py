"""The coding agent's policy: commands that only look run unasked, and access beyond the sandbox is asked about.

No mode and no plain allow rule grants access. Only a person does, or a rule that names it.
"""

from dataclasses import replace
from typing import Any

import msgspec

from tierline.core.policy import CallPrincipal, PolicyDecision
from tierline.core.tools import Tool
from tierline.governance.policy.access_rules import find_covering_rules, parse_access_rule
from tierline.governance.policy.modes import PermissionMode, PermissionModePolicy
from tierline.governance.policy.policy import ANONYMOUS_REQUESTER, Policy, combine_decisions
from tierline.governance.policy.read_only_commands import is_read_only_call, shows_git_history
from tierline.governance.policy.rule import placeholder_tool
from tierline.governance.policy.sandbox_access import ESCALATES, SANDBOXED, SANDBOXED_PROCESS, SandboxAccess
from tierline.governance.policy.shell_rules import SHELL_TOOL, parse_shell_rule

_PLAN_MODE_DENIAL = PolicyDecision("deny", "plan mode is read-only: finish looking, then present your plan")
_SERVED_DENIAL = PolicyDecision("deny", "a served agent's commands stay in the sandbox, unless a rule grants more")


class CodingAgentPolicy(PermissionModePolicy):
    def __init__(self, policy: Policy, mode: PermissionMode = "ask", *, is_served: bool = False) -> None:
        """Those who approve a served agent's calls do not own its machine, so they cannot grant access."""
        self.is_served = is_served
        self.access_rules = [rule for rule in policy.allow if parse_access_rule(rule)]
        super().__init__(replace(policy, allow=[rule for rule in policy.allow if rule not in self.access_rules]), mode)
        self._command_rules = [*self.access_rules, *filter(parse_shell_rule, self.policy.allow)]
        # A command that shows a file's content would get round a rule on reading files.
        self.reads_are_free = not _restricts_reading(policy)
        self.protects_files = False  # The sandbox hides those, but git can show what they held in any commit.

    def decide(
        self, tool: Tool, arguments: dict[str, Any], caller: CallPrincipal = ANONYMOUS_REQUESTER
    ) -> PolicyDecision:
        access = requested_access(tool, arguments)
        is_command = tool.name == SHELL_TOOL and ESCALATES in tool.labels
        is_sandboxed = is_command and SANDBOXED in tool.labels
        if is_command and not access and is_read_only_call(arguments):
            if is_sandboxed and self._shows_nothing_guarded(arguments):
                decision = self._decide_leniently(tool, arguments, caller, "it only looks")
                return msgspec.structs.replace(decision, only_reads=True)
            if self.mode == "plan":
                return self._strict.decide(tool, arguments, caller)
        if SANDBOXED_PROCESS in tool.labels:
            return self._decide_leniently(tool, arguments, caller, "it ends the session's own process")
        if self.mode == "plan" and tool.changes_things and (access or is_command or "command" not in tool.labels):
            return _PLAN_MODE_DENIAL
        if is_sandboxed and (rules := self._covering_rules(arguments)):
            return self._decide_leniently(tool, arguments, caller, f"allow {', '.join(rules)}")
        decision = super().decide(tool, arguments, caller)
        if not access:
            return decision
        if self.is_served:
            return _SERVED_DENIAL
        question = PolicyDecision("ask", f"it also gets {access.describe()}")
        is_singled_out = decision.verdict == "ask" and decision.rule != "ask writes"
        if is_singled_out:
            return msgspec.structs.replace(decision, rule=f"{decision.rule}; {question.rule}")
        return combine_decisions([question, decision])

    def _shows_nothing_guarded(self, arguments: dict[str, Any]) -> bool:
        if not self.reads_are_free:
            return is_read_only_call(arguments, names_only=True)
        return not (self.protects_files and shows_git_history(arguments))

    def _covering_rules(self, arguments: dict[str, Any]) -> list[str]:
        return find_covering_rules(self._command_rules, arguments, reads_are_free=self.reads_are_free)


def requested_access(tool: Tool, arguments: dict[str, Any]) -> SandboxAccess:
    """With no sandbox there is nothing to leave, and each command is judged as one that has everything."""
    return SandboxAccess.of_call(arguments) if {ESCALATES, SANDBOXED} <= tool.labels else SandboxAccess()


def _restricts_reading(policy: Policy) -> bool:
    readers = [replace(placeholder_tool(name, {}), effect="read") for name in ("read_file", "grep")]
    restricting = [rule for rule in (*policy.listed, *policy.rules) if rule.verdict in ("ask", "deny")]
    return any(rule.covers(reader) for rule in restricting for reader in readers)
