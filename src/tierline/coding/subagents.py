"""Builds a subagent from its file. Its tools are the main agent's, or fewer: a file can only take away."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tierline.capabilities.skills import Skills
from tierline.capabilities.subagent import InheritedToolset
from tierline.capabilities.workspace.coding_toolset import CodingWorkspace
from tierline.capabilities.workspace.toolset import SHELL_TOOLS
from tierline.coding.environment import EnvironmentPlugin
from tierline.config.compat.agent_files import AgentFile
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.messages import ModelBackend, Reply, Request
from tierline.core.plugin import Plugin
from tierline.core.policy import CallPrincipal, PolicyDecision
from tierline.core.tools import Tool
from tierline.foundation.files.user_files import FileProblem
from tierline.foundation.models.model import Model, provider_of
from tierline.governance.policy.policy import ANONYMOUS_REQUESTER, DEFAULT_ALLOW, SubagentPolicy
from tierline.governance.policy.read_only_commands import is_read_only_call
from tierline.governance.policy.rule import name_matches
from tierline.governance.policy.sandbox_access import ACCESS_ARGUMENT
from tierline.governance.policy.shell_rules import SHELL_TOOL, find_allowing_rules

MODEL_ALIASES = {
    "haiku": "claude-haiku-5-5",
    "sonnet": "claude-sonnet-5-6",
    "opus": "claude-opus-5-5",
    "fable": "claude-fable-5-2",
}


class TurnLimitPlugin(Plugin):
    def __init__(self, agent: str, turns: int) -> None:
        self._agent = agent
        self._turns = turns

    async def around_model(
        self, ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        if ctx.agent == self._agent and sum(isinstance(item, Reply) for item in request.messages) >= self._turns:
            raise ToolError(f"It has used its limit of {self._turns} turns. Give it a smaller task.")
        return await proceed(request)


@dataclass(frozen=True, kw_only=True)
class LimitedShellPolicy(SubagentPolicy):
    """Denies all but some commands. The main agent's policy still judges those, so none runs unasked for this."""

    commands: tuple[str, ...]  # With none, any command that only looks.

    @property
    def limit(self) -> str:
        listed = ", ".join(rule.removeprefix(f"{SHELL_TOOL}(")[:-1] for rule in self.commands)
        if self.writes != "deny":
            return f"only these commands: {listed}"
        return f"only commands that look and need no access, such as {listed or 'ls, rg, git log and git diff'}"

    def decide(
        self, tool: Tool, arguments: dict[str, Any], caller: CallPrincipal = ANONYMOUS_REQUESTER
    ) -> PolicyDecision:
        if tool.name != SHELL_TOOL:
            return super().decide(tool, arguments, caller)
        is_listed = not self.commands or find_allowing_rules(self.commands, arguments)
        only_looks = is_read_only_call(arguments) and not arguments.get(ACCESS_ARGUMENT)
        if not is_listed or arguments.get("background") or (self.writes == "deny" and not only_looks):
            return PolicyDecision("deny", f"this agent may run {self.limit}, with no redirects and in the foreground")
        return DEFAULT_ALLOW if self.writes == "deny" else super().decide(tool, arguments, caller)


def build_subagent(
    file: AgentFile, main: AgentSpec, skills: Skills, project_instructions: str, problems: list[FileProblem]
) -> AgentSpec:
    """`main` is the main agent before it is given `task`, so that no subagent has that."""
    model = main.model
    parts = [file.instructions, project_instructions]
    try:
        model = _resolve_model(file.model, main.model)
    except UsageError as error:
        problems.append(FileProblem(file.file, None, f"The agent uses {model.name} in place of {file.model}. {error}"))
    for name in file.skills:
        try:
            parts.append(f"The skill {name}:\n{skills.load(name)}")
        except ToolError as error:
            problems.append(FileProblem(file.file, None, str(error)))
    policy = SubagentPolicy(deny=_denied_patterns(file), writes=file.writes)
    if has_limited_shell := _has_limited_shell(file, main):
        policy = LimitedShellPolicy(deny=policy.deny, writes=file.writes, commands=file.commands)
        parts.append(f"Your shell runs {policy.limit}.")
    plugins: list[Plugin] = [plugin for plugin in main.plugins if isinstance(plugin, EnvironmentPlugin)]
    if file.max_turns:
        plugins.append(TurnLimitPlugin(file.name, file.max_turns))
    inherited = InheritedToolset(main, partial(_allows_tool, file, has_limited_shell))
    return AgentSpec(
        file.name,
        model,
        "\n\n".join(filter(None, parts)),
        toolsets=() if file.tools == () and not has_limited_shell else (inherited,),
        policy=policy,  # Also for the calls that its composite tools make.
        plugins=tuple(plugins),
        tool_search_threshold=main.tool_search_threshold,
    )


def _resolve_model(named: str, main: ModelBackend) -> ModelBackend:
    if not isinstance(main, Model):
        return main
    if ":" not in named:
        if not named or provider_of(main.name) != "anthropic" or named in main.name.split("-"):
            return main
        pinned = os.environ.get(f"ANTHROPIC_DEFAULT_{named.upper()}_MODEL") if named in MODEL_ALIASES else None
        named = f"anthropic:{pinned or MODEL_ALIASES.get(named, named)}"
    return main if named == main.name else main.replace(named)


def _has_limited_shell(file: AgentFile, main: AgentSpec) -> bool:
    """Never with the plain workspace, on which released sessions are replayed."""
    if not any(isinstance(toolset, CodingWorkspace) and SHELL_TOOL in toolset.names for toolset in main.toolsets):
        return False
    if file.has_read_only_shell:
        return file.writes == "deny"
    return bool(file.commands) and SHELL_TOOL not in (file.tools or ()) and SHELL_TOOL not in file.denied


def _allows_tool(file: AgentFile, has_limited_shell: bool, tool: Tool) -> bool:
    names = [tool.name, f"{tool.source}__{tool.alias}"] if tool.source else [tool.name]
    # A server's own name for a tool can deny it, but not allow it: its read_file is not the one that Read means.
    if any(name_matches(pattern, name) for pattern in _denied_patterns(file) for name in tool.spellings):
        return False
    if has_limited_shell and tool.name == SHELL_TOOL:
        return True
    if file.writes == "deny" and tool.changes_things:
        return False
    if file.tools is None:
        return tool.name != "write_todos"  # A session has one list, and it is the main agent's.
    allowed = [*file.tools, *SHELL_TOOLS] if "shell" in file.tools else file.tools
    return any(name_matches(pattern, name) for pattern in allowed for name in names)


def _denied_patterns(file: AgentFile) -> list[str]:
    """With the tools that could do the same as one that the file denies."""
    denied = list(file.denied)
    if "write_file" in denied or "edit_file" in denied:
        denied.append("apply_patch")
    if "shell" in denied:
        denied += SHELL_TOOLS
    return denied
