"""Tells a command from a message, and builds the message that a prompt command stands for."""

import difflib
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from tierline.channels.common.mentions import COMMAND_HEADING, ExpandedMessage, expand_mentions
from tierline.channels.slash.host import SlashCommandHost
from tierline.channels.slash.table import ALIASES, BUILT_IN_COMMANDS, SHELL_COMMAND, SlashCommand, available_commands
from tierline.coding.session import CodingSession
from tierline.core.errors import UsageError

_SLASH_LINE = re.compile(r"/([^\s/]+)(?:\s+(.*))?", re.DOTALL)
_USUAL_NAME = re.compile(r"[A-Za-z][\w:-]*")
_SHORT_FORMS = {"a": "agents", "e": "exit", "ex": "exit", "p": "processes"}  # Although others begin so too.
_SHELL_LINE = re.compile(r"!(?!\[[^\]]*\]\()(.*)", re.DOTALL)  # Not an image in Markdown.


class ParsedCommand(NamedTuple):
    name: str
    command: SlashCommand
    argument: str

    async def run(self, host: SlashCommandHost) -> str | None:
        """Returns the message to send next, if there is one."""
        assert self.command.handler
        if host.is_editor and not self.command.in_editor:
            raise UsageError(f"/{self.name} works only in a terminal. /help lists the commands that work here.")
        return await self.command.handler(host, self.argument)


def is_command(text: str) -> bool:
    """Whether it has the form of one, known or not."""
    found = _SLASH_LINE.fullmatch(text.strip())
    return bool(_USUAL_NAME.fullmatch(found[1]) if found else _SHELL_LINE.fullmatch(text.strip()))


def parse_command(text: str, coding: CodingSession, *, shell: bool = False) -> ParsedCommand | None:
    """The command that the channel has to run. None for a message, or for a command that `prepare_message` expands.

    `shell` says that a person typed the text, who may run a program with `!`.
    """
    if shell and (found := _SHELL_LINE.fullmatch(text.strip())):
        return ParsedCommand("!", SHELL_COMMAND, found[1].strip())
    parsed = _find_command(text, coding)
    return parsed if parsed and parsed.command.handler else None


def prepare_message(text: str, coding: CodingSession, warn: Callable[[str], None]) -> ExpandedMessage:
    """What the model gets: the text as it was typed, what its command stands for, and its @files. This blocks."""
    if parsed := _find_command(text, coding):
        if not parsed.command.prompt:
            raise UsageError(f"/{parsed.name} works only in a conversation. Start one with `tierline`.")
        text = text.strip() + COMMAND_HEADING + parsed.command.prompt(parsed.argument)
    return expand_mentions(text, coding.workspace, warn, max_chars=coding.max_message_chars)


def is_prompt_command(text: str, coding: CodingSession) -> bool:
    try:
        parsed = _find_command(text, coding)
    except UsageError:
        return False
    return bool(parsed and parsed.command.prompt)


def _find_command(text: str, coding: CodingSession) -> ParsedCommand | None:
    if not (found := _SLASH_LINE.fullmatch(text.strip())):
        return None
    name = ALIASES.get(found[1].casefold(), found[1].casefold())
    argument = found[2] or ""
    commands = BUILT_IN_COMMANDS if name in BUILT_IN_COMMANDS else available_commands(coding)
    if name not in commands:
        if not _USUAL_NAME.fullmatch(name) or os.path.lexists(f"/{found[1]}"):  # A message may begin with a path.
            return None
        name = _complete_name(name, commands)
    if argument and not (commands[name].argument or commands[name].prompt):
        raise UsageError(f"/{name} takes nothing after it.")
    return ParsedCommand(name, commands[name], argument)


def _complete_name(start: str, commands: dict[str, SlashCommand]) -> str:
    """Only a built-in command can be shortened, so that a slip never sends a file's prompt."""
    if start in _SHORT_FORMS:
        return _SHORT_FORMS[start]
    matches = [name for name in commands if name.startswith(start)]
    if len(matches) == 1 and matches[0] in BUILT_IN_COMMANDS:
        return matches[0]
    if start in ("login", "logout"):
        raise UsageError(f"There is no /{start}. Run `tierline {start}` in your shell.")
    close = matches[:5] or difflib.get_close_matches(start[:40], commands, 1)
    advice = f"Did you mean /{' or /'.join(close)}?" if close else "/help lists them."
    raise UsageError(f"There is no /{start:.40}. {advice}")
