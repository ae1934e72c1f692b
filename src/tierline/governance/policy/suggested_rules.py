"""The allow rules that are offered with a question, to stop the questions like it."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from tierline.core.errors import UsageError
from tierline.core.tools import LEGAL_NAME
from tierline.governance.policy.access_rules import (
    AccessRule,
    find_covering_rules,
    parse_access_rule,
    plain_commands,
    rule_text,
)
from tierline.governance.policy.read_only_commands import is_read_only_command
from tierline.governance.policy.sandbox_access import ACCESS_ARGUMENT, ACCESS_TOOLS, SandboxAccess
from tierline.governance.policy.shell_parser import CommandWords
from tierline.governance.policy.shell_rules import SHELL_TOOL, parse_shell_rule

EDIT_TOOLS = ("edit_file", "write_file", "apply_patch")
# Whoever allows one of these for a session means to let a commit be made.
COMMIT_COMMANDS = ("git add", "git commit", "git mv", "git branch", "git switch -c", "git checkout -b")

_CHECKERS = "pytest|unittest|mypy|pyright|ruff|black|flake8|pylint|tox|nox|tsc|eslint|prettier|jest|vitest|mocha|rspec"
# Whoever allows one of these means it with any arguments. Any other command is remembered word for word.
_COMMON_PREFIX = re.compile(
    r"((uv|poetry|pdm|pipenv) run |(bundle|pnpm|npm) exec |npx )?"
    rf"([\w./-]*/)?(python[\d.]* -m )?({_CHECKERS})"
    r"|cargo (build|check|clippy|fmt|test|add|fetch)|go (build|test|vet|fmt|get|mod tidy)|dotnet (build|test)"
    r"|(npm|pnpm|yarn|bun) (test|t|install|i|ci|add|run [\w:-]+)|uv (add|sync|lock|pip install)"
    r"|([\w./-]*/)?(python[\d.]* -m )?pip3? install|(make|just|mvn|gradle|\./gradlew|\./mvnw) [a-z][\w:-]*"
    r"|git (status|diff|log|show|blame|ls-files|rev-parse|add|commit|mv|branch|fetch|switch -c|checkout -b)"
    r"|ls|pwd|cat|head|tail|wc|grep|echo|which|cd|mkdir"
)
_MAX_PREFIX_WORDS = 5


def suggest_allow_rules(tool: str, arguments: dict[str, Any], *, reads_are_free: bool = False) -> list[str]:
    """The narrow rules that "always allow this" would store. Empty if it cannot be said safely."""
    if tool != SHELL_TOOL:
        return [] if tool == "process_input" else [tool]  # Input to a shell or an interpreter can be any command.
    access = SandboxAccess.of_call(arguments)
    segments = plain_commands(arguments)
    needing = [words for words in segments if not (reads_are_free and is_read_only_command(words))]
    patterns = [_pattern_for(words, access) for words in needing or segments]
    if access.everything or access.folders or not all(patterns):
        return []
    return list(dict.fromkeys(rule_text(pattern, access) for pattern in patterns))


def suggest_session_rules(
    tool: str, arguments: dict[str, Any], *, reads_are_free: bool, is_sandboxed: bool
) -> list[str]:
    """They last only for one conversation, so they can be wider."""
    if tool in EDIT_TOOLS:
        return list(EDIT_TOOLS)
    rules = suggest_allow_rules(tool, arguments, reads_are_free=reads_are_free)
    if not rules and is_sandboxed and not arguments.get(ACCESS_ARGUMENT):
        return list(ACCESS_TOOLS)  # No narrower rule can say what a script, or input to a process, will do.
    committing = _commit_rules()
    return rules if set(rules).isdisjoint(committing) else list(dict.fromkeys([*committing, *rules]))


def describe_rules(rules: Sequence[str]) -> str:
    """For a choice in a question, where there is little room."""
    names = list(rules)
    groups = {
        "all edits": EDIT_TOOLS,
        "all commands in the sandbox": ACCESS_TOOLS,
        "git add, mv, commit and new branches": _commit_rules(),
    }
    for words, group in groups.items():
        if set(group) <= set(names):
            names = [words, *(name for name in names if name not in group)]
    return ", ".join(names)


def rules_cover_call(
    rules: Sequence[str], tool: str, arguments: dict[str, Any], *, reads_are_free: bool = False
) -> bool:
    if tool == SHELL_TOOL:
        return bool(find_covering_rules(rules, arguments, reads_are_free=reads_are_free))
    return tool in rules and not (tool == "process_input" and arguments.get(ACCESS_ARGUMENT))


def check_allow_rule(rule: str) -> None:
    """Raises `UsageError` for one that is malformed."""
    check_spelling(rule)
    if not (parse_access_rule(rule) or parse_shell_rule(rule) or LEGAL_NAME.fullmatch(rule)):
        raise UsageError(f"{rule!r:.100} is no rule. Give a tool's name, shell(npm test *) or shell+git(git commit *).")


def check_spelling(rule: str) -> None:
    """Raises `UsageError` for a command's rule as Claude Code spells it, which here would match nothing."""
    if found := re.fullmatch(r"Bash(?:\((.*?)(:\*)?\))?", rule.strip()):
        command = f"({found[1]}{' *' if found[2] else ''})" if found[1] else ""
        raise UsageError(f"The tool for commands is {SHELL_TOOL}. Write {SHELL_TOOL}{command:.200}.")


def _commit_rules() -> list[str]:
    return [rule_text(f"{command} *", SandboxAccess(git=True)) for command in COMMIT_COMMANDS]


def _pattern_for(segment: CommandWords, access: SandboxAccess) -> str:
    words = [word for word in segment if word is not None and "*" not in word]
    for length in range(1, _MAX_PREFIX_WORDS + 1):
        prefix = words[:length]
        is_plain = list(segment[:length]) == prefix and not any(" " in word for word in prefix)
        if is_plain and _COMMON_PREFIX.fullmatch(" ".join(prefix)):
            pattern = f"{' '.join(prefix)} *"
            if AccessRule("", access, parse_shell_rule(f"{SHELL_TOOL}({pattern})")).allows(segment):
                return pattern
    return shlex.join(words) if len(words) == len(segment) else ""
