"""Allow rules that also grant access beyond the sandbox, such as `shell+git(git commit *)`.

No rule can grant a folder or everything.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from tierline.core.errors import UsageError
from tierline.governance.policy.read_only_commands import is_read_only_command
from tierline.governance.policy.sandbox_access import GIT, NETWORK, SandboxAccess
from tierline.governance.policy.shell_parser import MAX_READ, UNKNOWN_COMMAND, CommandWords
from tierline.governance.policy.shell_rules import SHELL_TOOL, ShellRule, parse_command_argument, parse_shell_rule

_ACCESS_RULE = re.compile(rf"\s*{SHELL_TOOL}((?:\+[^+(\s]*)+)\s*(\(.*)?", re.IGNORECASE | re.DOTALL)
_FORCING_GIT_OPTION = re.compile(r"-[a-z]*f[a-z]*|--(fo|disc|upl|exe)\S*( .*)?", re.DOTALL)
_CHANGING_BRANCH_OPTION = re.compile(r"-.*", re.DOTALL)  # With no option, it can only make a new branch.
# How models pass a message of several lines. With its delimiter quoted, bash expands nothing in it.
# Inside a substitution, it also ends at a line that begins with the delimiter and has a closing parenthesis.
_HEREDOC = r"""<<'(\w{1,40})'\n(?:(?!\1(?:\n|[^\n]*\)))[^\n]*+(?<!\\)\n)*+\1"""
_HEREDOC_ARGUMENT = re.compile(rf'(?<= )"\$\(cat {_HEREDOC}\n\s*\)"(?=\s|\Z)')
_HEREDOC_INPUT = re.compile(rf"(?<= -F - ){_HEREDOC}\n?\Z")
_HEREDOC_WORD = "\u2026"


@dataclass(frozen=True)
class AccessRule:
    text: str
    access: SandboxAccess
    command: ShellRule | None  # None for any command.

    def allows(self, words: CommandWords) -> bool:
        """A `*` does not stand for an option of git's that discards work or starts a program."""
        if not self.command:
            return True
        further = words[len(self.command.words) :] if self.access and words[0] == "git" else ()
        forcing = _CHANGING_BRANCH_OPTION if words[1:2] == ("branch",) else _FORCING_GIT_OPTION
        is_forced = any(forcing.fullmatch(word) for word in further if word)
        return self.command.allows(words) and not is_forced


def parse_access_rule(text: str) -> AccessRule | None:
    """None for a rule of another kind."""
    if not (found := _ACCESS_RULE.fullmatch(text)):
        return None
    kinds = set(found[1].lower().split("+")[1:])
    if not kinds <= {GIT, NETWORK}:
        raise UsageError(f"The rule {text!r:.100} can grant only +git and +network. A person approves anything more.")
    command = parse_shell_rule(SHELL_TOOL + found[2]) if found[2] else None
    return AccessRule(text.strip(), SandboxAccess(GIT in kinds, NETWORK in kinds), command)


def rule_text(command: str, access: SandboxAccess) -> str:
    return f"{'+'.join([SHELL_TOOL, *access.items])}({command})"


def plain_commands(arguments: dict[str, Any]) -> tuple[CommandWords, ...]:
    """The segments of a call's command line, in which a quoted here-document counts as one word."""
    if not isinstance(line := arguments.get("command"), str) or _HEREDOC_WORD in line or len(line) > MAX_READ:
        return parse_command_argument(arguments).segments
    line = _HEREDOC_INPUT.sub(_HEREDOC_WORD, _HEREDOC_ARGUMENT.sub(_HEREDOC_WORD, line))
    segments = parse_command_argument({"command": line}).segments
    # One that is no word of its own was inside quotes or a comment, where bash reads it differently.
    messages = [pair for words in segments for pair in pairwise(words) if pair[1] == _HEREDOC_WORD]
    is_each_a_message = sum(option in ("-m", "-am", "-") for option, _ in messages) == line.count(_HEREDOC_WORD)
    return segments if is_each_a_message else ()


def find_covering_rules(rules: Iterable[str], arguments: dict[str, Any], *, reads_are_free: bool) -> list[str]:
    """The rules that between them allow a shell call, with the access that it asks for. Empty if they do not.

    Each segment needs a rule. Each kind of access needs a rule that grants it to every segment that does more than
    look, since all the segments of a line get it.
    """
    access = SandboxAccess.of_call(arguments)
    if access.everything or access.folders:
        return []
    known = [rule for text in rules if (rule := parse_access_rule(text) or _without_access(text))]
    segments = plain_commands(arguments)
    needing = [words for words in segments if not (reads_are_free and is_read_only_command(words))]
    used = []
    for words in needing or segments or [UNKNOWN_COMMAND]:
        matching = [rule for rule in known if not rule.command or (segments and rule.allows(words))]
        if access:
            found = [next((rule for rule in matching if kind in rule.access.items), None) for kind in access.items]
        else:  # To grant access to any command is not to allow every command.
            found = [next((rule for rule in matching if rule.command or not rule.access), None)]
        if not all(found):
            return []
        used += [rule.text for rule in found if rule]
    return list(dict.fromkeys(used))


def _without_access(text: str) -> AccessRule | None:
    command = parse_shell_rule(text)
    return AccessRule(text, SandboxAccess(), command) if command or text == SHELL_TOOL else None
