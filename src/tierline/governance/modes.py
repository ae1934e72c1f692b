"""How much a coding agent may do unasked. No mode loosens a rule that asks or denies, or hides a missing sandbox."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import msgspec

from tierline.core.errors import UsageError
from tierline.core.rules import Containment, Decision, Requester, Rules, Verdict
from tierline.core.tools import Tool
from tierline.governance.command_rules import SHELL, allowing, reading
from tierline.governance.commands import Words
from tierline.governance.policy import NOBODY, Policy

Mode = Literal["plan", "ask", "auto-edit", "full"]
MODES: dict[Mode, str] = {
    "plan": "Reads and proposes, and changes nothing",
    "ask": "Asks before each edit and command",
    "auto-edit": "Edits files freely, and asks before commands",
    "full": "Runs everything that no rule asks about or denies",
}

_LOOKING = ("ls", "pwd", "cat", "head", "tail", "wc", "grep", "echo", "which")
_GIT_LOOKING = ("status", "diff", "log", "show", "blame", "ls-files", "rev-parse")
_GIT_ACTING = ("--ou", "--ext", "--he")  # --output, --ext-diff and --help, however they are shortened.
_PLAN = (
    "plan mode is read-only: finish looking, then present your plan and wait for the user to change the mode. "
    f"Only these commands run, with no redirects: {', '.join(_LOOKING)}, git {'/'.join(_GIT_LOOKING)}"
)
# Whoever always allows one of these means it with any arguments. Any other command is remembered word for word.
_EVERYDAY = [
    *(["git", name] for name in _GIT_LOOKING),
    *([name] for name in (*_LOOKING, "cd", "pytest", "mypy", "ruff", "tsc", "eslint", "jest", "vitest")),
    *([python, "-m", name] for python in ("python", "python3") for name in ("pytest", "unittest", "mypy")),
    *(["cargo", name] for name in ("build", "check", "clippy", "fmt", "test")),
    *(["go", name] for name in ("build", "test", "vet")),
    *([name, "test"] for name in ("npm", "pnpm", "yarn")),
    ["uv", "run", "pytest"],
]


class Permissions:
    """A policy under a mode. The mode is read at each decision, so it can change during a run."""

    def __init__(self, policy: Policy, mode: Mode = "ask") -> None:
        self.policy, self.mode = policy, checked_mode(mode)
        self._strict = replace(policy, writes=policy.writes or "ask")
        self._free = replace(policy, writes="allow") if self._strict.writes == "ask" else None

    @property
    def redact(self) -> Sequence[str]:
        return self.policy.redact

    def containment(self, tool: Tool) -> Containment | None:
        return self.policy.containment(tool)

    def idle(self, tools: Sequence[Tool], *, complete: bool) -> list[str]:
        return self.policy.idle(tools, complete=complete)

    def decide(self, tool: Tool, arguments: dict[str, Any], caller: Requester = NOBODY) -> Decision:
        mode = self.mode
        if mode == "plan" and tool.changes_things and not _only_looks(tool, arguments):
            return Decision("deny", _PLAN)
        # Outside a sandbox, even a command that only looks can read what the file tools guard.
        looks = mode == "plan" and "sends" not in tool.labels
        if self._free and (looks or mode == "full" or (mode == "auto-edit" and "edits" in tool.labels)):
            decision = self._free.decide(tool, arguments, caller)
            by_mode = decision.rule == "allow writes"
            return msgspec.structs.replace(decision, rule=f"{mode} mode") if by_mode else decision
        return self._strict.decide(tool, arguments, caller)

    def usual(self, tools: Sequence[Tool]) -> list[tuple[Tool, Verdict]]:
        """Each tool with the verdict on a call that no rule singles out by its arguments."""
        general = in_general(self)
        return [(tool, general.decide(tool, {}, NOBODY).verdict) for tool in tools]


def checked_mode(name: str) -> Mode:
    if name not in MODES:
        raise UsageError(f"There is no mode {name!r:.40}. The modes are: {', '.join(MODES)}.")
    return name


def in_general(rules: Rules) -> Rules:
    """Without the rules that single out a call by its arguments."""
    policy = rules.policy if isinstance(rules, Permissions) else rules
    if not isinstance(policy, Policy):
        return rules
    general = replace(policy, rules=[rule for rule in policy.rules if not (rule.when or rule.path)])
    return Permissions(general, rules.mode) if isinstance(rules, Permissions) else general


def suggest(tool: str, arguments: dict[str, Any]) -> list[str]:
    """The narrow rules that "always allow this" would store. Empty if it cannot be said safely."""
    if tool != SHELL:
        return [] if tool == "process_input" else [tool]  # Input to a shell or an interpreter can be any command.
    rules = [_rule_for(segment) for segment in reading(arguments).segments]
    return list(dict.fromkeys(rules)) if all(rules) else []


def covers(rules: Sequence[str], tool: str, arguments: dict[str, Any]) -> bool:
    """Whether stored rules cover a call."""
    return tool in rules or (tool == SHELL and bool(allowing(rules, arguments)))


def _only_looks(tool: Tool, arguments: dict[str, Any]) -> bool:
    segments = reading(arguments).segments if "command" in tool.labels and not arguments.get("background") else ()
    return bool(segments) and all(map(_looks, segments))


def _looks(words: Words) -> bool:
    if words[0] != "git":
        return words[0] in _LOOKING
    rest = words[2:] if words[1:2] == ("--no-pager",) else words[1:]
    # A pattern could match a file that is named like an option.
    return bool(rest) and rest[0] in _GIT_LOOKING and all(w is not None and not w.startswith(_GIT_ACTING) for w in rest)


def _rule_for(segment: Words) -> str:
    words = [word for word in segment if word is not None and "*" not in word]
    for start in _EVERYDAY:
        if list(segment[: len(start)]) == start:
            return f"{SHELL}({' '.join(start)} *)"
    return f"{SHELL}({shlex.join(words)})" if len(words) == len(segment) else ""
