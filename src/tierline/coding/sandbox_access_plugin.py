"""Puts into a command's call the access that it will need, so that the person is asked once and the command works."""

from typing import Any

from tierline.capabilities.workspace import Workspace
from tierline.coding.automatic_answers import AutomaticAnswers, granting_flag
from tierline.core.context import Context
from tierline.core.messages import ToolCall
from tierline.core.plugin import Plugin
from tierline.core.tools import Tool
from tierline.governance.policy.access_inference import infer_access
from tierline.governance.policy.modes import PermissionModePolicy
from tierline.governance.policy.sandbox_access import ACCESS_ARGUMENT, ESCALATES, NETWORK, SANDBOXED, SandboxAccess
from tierline.governance.policy.shell_rules import SHELL_TOOL


class SandboxAccessPlugin(Plugin):
    def __init__(self, workspace: Workspace, permissions: PermissionModePolicy, automatic: AutomaticAnswers) -> None:
        self._workspace = workspace
        self._permissions = permissions
        self._automatic = automatic

    async def prepare_call(self, ctx: Context, call: ToolCall) -> ToolCall | None:
        tool = next((tool for tool in self._workspace.offered if tool.name == call.name), None)
        if not (tool and ESCALATES in tool.labels):
            return None
        plain = {name: value for name, value in call.arguments.items() if name != ACCESS_ARGUMENT}
        if SANDBOXED not in tool.labels:  # The argument would promise a limit that does not exist.
            return ToolCall(call.name, plain, call.id)
        if call.name != SHELL_TOOL:
            return None
        asked = _beyond_sandbox(tool, SandboxAccess.of_call(call.arguments))
        needed = _beyond_sandbox(tool, SandboxAccess.of_call(call.arguments) | infer_access(call.arguments))
        arguments = plain | {ACCESS_ARGUMENT: needed} if needed else plain
        if needed and not asked and self._would_stop_command(tool, plain, arguments):
            if self._permissions.decide(tool, plain).verdict != "deny":
                flag = granting_flag(SandboxAccess.of_call(arguments))
                ctx.warn(f"A command may need more than the sandbox gives. To allow that, give {flag}.")
            arguments = plain
        return ToolCall(call.name, arguments, call.id)

    def _would_stop_command(self, tool: Tool, plain: dict[str, Any], with_access: dict[str, Any]) -> bool:
        """A guess must not get a command denied, nor hold up a script's command that runs unasked in the sandbox."""
        automatic = self._automatic
        if self._permissions.decide(tool, with_access).verdict == "deny":
            return True
        if automatic.attended or (self._permissions.mode == "auto" and not automatic.yes):
            return False
        if self._runs_unasked(tool, with_access):
            return False
        return automatic.asks_nothing or self._runs_unasked(tool, plain)

    def _runs_unasked(self, tool: Tool, arguments: dict[str, Any]) -> bool:
        verdict = self._permissions.decide(tool, arguments).verdict
        return verdict == "allow" or self._automatic.rules_cover(tool.name, arguments, tool.labels)


def _beyond_sandbox(tool: Tool, access: SandboxAccess) -> list[str]:
    has_network = "sends" in tool.labels
    return [item for item in access.items if not (has_network and item == NETWORK)]
