"""Builds a subagent from its file. Its tools are the main agent's, or fewer: a file can only take away."""

import os
from collections.abc import Awaitable, Callable
from functools import partial

from tierline.capabilities.skills import Skills
from tierline.capabilities.subagent import InheritedToolset
from tierline.capabilities.workspace.toolset import SHELL_TOOLS
from tierline.config.compat.agent_files import AgentFile
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.messages import ModelBackend, Reply, Request
from tierline.core.plugin import Plugin
from tierline.core.tools import Tool
from tierline.foundation.files.user_files import FileProblem
from tierline.foundation.models.model import Model, provider_of
from tierline.governance.policy.policy import SubagentPolicy
from tierline.governance.policy.rule import name_matches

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
    return AgentSpec(
        file.name,
        model,
        "\n\n".join(filter(None, parts)),
        toolsets=() if file.tools == () else (InheritedToolset(main, partial(_allows_tool, file)),),
        # For the calls that its composite tools make.
        policy=SubagentPolicy(deny=_denied_patterns(file), writes=file.writes),
        plugins=(TurnLimitPlugin(file.name, file.max_turns),) if file.max_turns else (),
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


def _allows_tool(file: AgentFile, tool: Tool) -> bool:
    names = [tool.name, f"{tool.source}__{tool.alias}"] if tool.source else [tool.name]
    # A server's own name for a tool can deny it, but not allow it: its read_file is not the one that Read means.
    if any(name_matches(pattern, name) for pattern in _denied_patterns(file) for name in tool.spellings):
        return False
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
