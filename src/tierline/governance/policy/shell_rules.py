"""Shell rules such as `shell(git *)`. An allow rule matches strictly, and an ask or deny rule matches broadly."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from tierline.core.errors import UsageError
from tierline.governance.policy.shell_parser import (
    UNKNOWN_COMMAND,
    CommandWords,
    ParsedCommandLine,
    leading_words,
    parse_command_line,
    program_name,
    split_command_pattern,
)

SHELL_TOOL = "shell"


@dataclass(frozen=True)
class ShellRule:
    text: str
    words: tuple[str, ...]
    has_wildcard_tail: bool  # Whether it ends in a lone *, which stands for any further words, or none.

    def allows(self, command: CommandWords) -> bool:
        if len(command) < len(self.words) or (len(command) > len(self.words) and not self.has_wildcard_tail):
            return False
        return all(map(_word_matches, self.words, command))

    def restricts(self, command: CommandWords, *, possibly: bool) -> bool:
        """Whatever the program's folder, the options before the subcommand, and the words that follow.

        With `possibly`, whether a match cannot be ruled out.
        """
        if not self.words or (possibly and command[0] is None):
            return True
        if not _word_matches(program_name(self.words) or "", program_name(command)):
            return False
        wanted = self.words[1:]
        given = command[1:]
        if letters := "".join(word[1:] for word in given if word and re.fullmatch(r"-[A-Za-z]{1,2}", word)):
            given = (*given, f"-{letters}")  # So -r -f is -rf.
        subcommand = next((word for word in wanted if not word.startswith("-")), None)
        for word in wanted:
            candidates = leading_words(given) if word == subcommand else given
            if possibly and None in candidates:
                continue
            if not any(_word_or_flag_matches(word, each) for each in (given if possibly else candidates)):
                return False
        return True


@functools.lru_cache(maxsize=4096)
def parse_shell_rule(text: str) -> ShellRule | None:
    """None for a rule of another kind."""
    if not (found := re.fullmatch(rf"\s*{SHELL_TOOL}\s*\((.*?)(\)?)\s*", text, re.IGNORECASE | re.DOTALL)):
        return None
    try:
        words = split_command_pattern(found[1] if found[2] else "")
    except ValueError:
        raise UsageError(
            f"The rule {text!r} must name one command, such as shell(git status) or shell(git *)."
        ) from None
    if words[-1].endswith(":*"):  # Another program's way to say "and any arguments", which here would catch nothing.
        raise UsageError(f"The rule {text!r} ends in :*. For any further words, write shell({found[1][:-2]} *).")
    has_wildcard_tail = words[-1] == "*"
    return ShellRule(text.strip(), tuple(words[:-1] if has_wildcard_tail else words), has_wildcard_tail)


def parse_shell_rules(rules: Iterable[str]) -> list[ShellRule]:
    return [rule for text in rules if (rule := parse_shell_rule(text))]


def parse_command_argument(arguments: dict[str, Any]) -> ParsedCommandLine:
    line = arguments.get("command")
    return parse_command_line(line) if isinstance(line, str) else ParsedCommandLine((), (UNKNOWN_COMMAND,))


def find_allowing_rules(rules: Iterable[str], arguments: dict[str, Any]) -> list[str]:
    """The rules that between them allow every segment of a call's command. Empty if any segment is left over."""
    known = parse_shell_rules(rules)
    segments = parse_command_argument(arguments).segments if known else ()
    used = [next((rule.text for rule in known if rule.allows(segment)), "") for segment in segments]
    return list(dict.fromkeys(used)) if all(used) else []


def find_restricting_rule(rules: Iterable[str], arguments: dict[str, Any], *, possibly: bool = False) -> str | None:
    """The first rule that matches any part of a call's command or, with `possibly`, that cannot be ruled out."""
    for rule in parse_shell_rules(rules):
        commands = parse_command_argument(arguments).all_commands
        if any(rule.restricts(command, possibly=possibly) for command in commands):
            return rule.text
    return None


def _word_matches(pattern: str, word: str | None) -> bool:
    return word is not None and fnmatchcase(word, re.sub(r"[?\[]", r"[\g<0>]", pattern))


def _word_or_flag_matches(pattern: str, word: str | None) -> bool:
    """Also knows -rf in -fvr, and --force in --force=yes."""
    if word and re.fullmatch(r"-[A-Za-z]+", pattern) and re.fullmatch(r"-[A-Za-z]+", word):
        return set(pattern) <= set(word)
    return _word_matches(pattern, word) or (pattern.startswith("--") and _word_matches(f"{pattern}=*", word))
