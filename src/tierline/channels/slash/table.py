"""The table of commands: those that are built in, and after them the user's own."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from rich.console import RenderableType

from tierline.channels.common import layout
from tierline.channels.common.screen import abbreviate
from tierline.channels.slash import (
    diff,
    plan_approval,
    prompts,
    reports,
    session_commands,
    setting_commands,
    transcript,
    user_shell,
)
from tierline.channels.slash.host import SlashCommandHost
from tierline.coding.session import CodingSession
from tierline.config.custom_commands import find_custom_commands
from tierline.core.store import Store
from tierline.foundation.files.user_files import FileProblem

SlashCommandHandler = Callable[[SlashCommandHost, str], Awaitable[str | None]]


class SlashCommand(NamedTuple):
    """It has a `handler`, which may return a message to send, or else a `prompt`, which it stands for."""

    handler: SlashCommandHandler | None
    summary: str
    argument: str = ""
    prompt: Callable[[str], str] | None = None
    needs_idle: bool = False  # Whether it has to wait until no run is going on.
    uninterruptible: bool = False
    in_editor: bool = True


def available_commands(
    coding: CodingSession, *, is_editor: bool = False, warn: Callable[[str], object] | None = None
) -> dict[str, SlashCommand]:
    """By name. The user's files are read anew, so a command can be tried as soon as it is saved."""
    commands = {name: one for name, one in BUILT_IN_COMMANDS.items() if one.in_editor or not is_editor}
    problems: list[FileProblem] = []
    for custom in find_custom_commands(coding.folder, problems) if coding.folder else ():
        name = custom.name.casefold()
        if name in BUILT_IN_COMMANDS or name in ALIASES:
            problems.append(FileProblem(custom.file, None, f"/{name} is built in. To use this one, rename it."))
        else:
            commands[name] = SlashCommand(None, custom.description, custom.argument_hint, custom.expand)
    for problem in problems:
        if warn and not problem.minor:
            warn(str(problem))
    return commands


def _report(report: Callable[[CodingSession], Awaitable[RenderableType]]) -> SlashCommandHandler:
    async def handler(host: SlashCommandHost, _: str) -> None:
        host.show(await report(host.coding))

    return handler


def _store_report(report: Callable[[CodingSession, Store], Awaitable[RenderableType]]) -> SlashCommandHandler:
    async def handler(host: SlashCommandHost, _: str) -> None:
        host.show(await report(host.coding, host.store))

    return handler


async def _help(host: SlashCommandHost, _: str) -> None:
    rows = [
        (abbreviate(f"/{name} {command.argument}", 30), abbreviate(command.summary))
        for name, command in available_commands(host.coding, is_editor=host.is_editor).items()
    ]
    host.show(layout.grid([*rows, ("", ""), *host.key_help] if host.key_help else rows, "cyan", ""))


async def _exit(host: SlashCommandHost, _: str) -> None:
    host.exit()


SHELL_COMMAND = SlashCommand(user_shell.run, "Run a command yourself", "COMMAND", in_editor=False)
ALIASES = {"quit": "exit", "new": "clear"}
BUILT_IN_COMMANDS = {
    "help": SlashCommand(_help, "List the commands"),
    "model": SlashCommand(setting_commands.model, "Show or change the model", "[SPEC]"),
    "effort": SlashCommand(setting_commands.effort, "Show or change how hard the model thinks", "[LEVEL]"),
    "mode": SlashCommand(setting_commands.mode, "Show or change what needs your approval", "[MODE]"),
    "implement": SlashCommand(
        plan_approval.implement, "Approve the plan, to be carried out", "[MODE]", needs_idle=True
    ),
    "permissions": SlashCommand(setting_commands.permissions, "List, add or forget rules", "[allow RULE]"),
    "sandbox": SlashCommand(_report(reports.sandbox), "Show what commands can reach"),
    "add-dir": SlashCommand(setting_commands.add_dir, "Let the agent work in another folder too", "FOLDER"),
    "status": SlashCommand(_store_report(reports.status), "Show the session, model, mode and folders"),
    "diff": SlashCommand(diff.show_changes, "Show the uncommitted changes", "[PATH]"),
    "review": SlashCommand(None, "Have the changes reviewed", "[TARGET]", prompts.review),
    "init": SlashCommand(None, "Have AGENTS.md written or improved", "", prompts.init),
    "rewind": SlashCommand(
        session_commands.rewind, "Take files or conversation back", "[TURN]", needs_idle=True, uninterruptible=True
    ),
    "compact": SlashCommand(session_commands.compact, "Summarise the conversation", "[FOCUS]", needs_idle=True),
    "copy": SlashCommand(transcript.copy, "Copy the last answer", in_editor=False),
    "export": SlashCommand(transcript.export, "Save the conversation as Markdown", "[FILE]"),
    "rename": SlashCommand(session_commands.rename, "Name this session", "NAME"),
    "sessions": SlashCommand(_store_report(reports.sessions), "List this folder's sessions", in_editor=False),
    "resume": SlashCommand(
        session_commands.resume, "Go to another session", "[NAME|ID]", needs_idle=True, in_editor=False
    ),
    "fork": SlashCommand(session_commands.fork, "Go on in a copy of this session", needs_idle=True, in_editor=False),
    "clear": SlashCommand(session_commands.clear, "Start a new conversation (/new)", needs_idle=True, in_editor=False),
    "context": SlashCommand(_store_report(reports.context), "Show what fills the context"),
    "cost": SlashCommand(_report(reports.cost), "Show tokens and money spent"),
    "tools": SlashCommand(_report(reports.tools), "List tools, and which of them ask"),
    "skills": SlashCommand(_report(reports.skills), "List skills"),
    "agents": SlashCommand(_report(reports.agents), "List subagents"),
    "mcp": SlashCommand(_report(reports.servers), "List MCP servers and their tools"),
    "processes": SlashCommand(session_commands.processes, "List background processes, or stop one", "[stop ID]"),
    "exit": SlashCommand(_exit, "Leave", in_editor=False),
}
