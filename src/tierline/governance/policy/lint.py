"""Lints a policy for rules that match nothing, or not what was meant. A typo must not pass for protection."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tierline.core.tools import Tool
from tierline.governance.policy.arguments import find_missing_argument
from tierline.governance.policy.path_globs import takes_paths
from tierline.governance.policy.rule import Rule, name_matches, runs_commands
from tierline.governance.policy.shell_rules import parse_shell_rule
from tierline.governance.policy.three_valued import UndecidableMatch

SIMILARITY_CUTOFF = 0.8  # How alike two names must be for one to be a slip for the other.
# The runtime offers these only at times, so they are in no list of an agent's tools.
_TRANSIENT_TOOLS = ("read_more", "search_tools", "run_code", "find_functions", "adopt_plan")


def lint_rule(subject: str, rule: Rule, tools: Sequence[Tool], *, complete: bool) -> Iterator[str]:
    """`subject` is how a sentence about the rule begins."""
    named = list(_unknown_names(rule, tools))
    for name, kind, near in named:
        if near or complete:
            which = "" if subject.endswith(f" {name}`") else f" named {name}"
            yield f"{subject} matches no {kind}{which}.{near}"
    covered = [tool for tool in tools if rule.covers(tool)]
    if rule.path:
        covered = [tool for tool in covered if takes_paths(tool) or (rule.restricts and runs_commands(tool))]
    if rule.verdict == "limit":
        covered = [tool for tool in covered if tool.effect != "composite"]
    if covered:
        yield from _unknown_arguments(subject, rule, covered, complete=complete)
    elif complete and not named and not any(name in _TRANSIENT_TOOLS for name in rule.tool or ()):
        sort = " that takes a path" if rule.path else " that can be limited" if rule.verdict == "limit" else ""
        yield f"{subject} matches no tool{sort}."


def _unknown_names(rule: Rule, tools: Sequence[Tool]) -> Iterator[tuple[str, str, str]]:
    servers = {tool.source for tool in tools if tool.source}
    for pattern in rule.server or ():
        if not any(name_matches(pattern, server) for server in servers):
            yield pattern, "server", did_you_mean(pattern, servers)
    for pattern in rule.tool or ():
        alone = Rule(rule.verdict if rule.verdict == "allow" else "deny", tool=pattern)
        alone = replace(alone, server="*") if rule.server else alone
        if not any(map(alone.covers, tools)) and not any(name_matches(pattern, name) for name in _TRANSIENT_TOOLS):
            # An allow rule may have a server's own name for a tool, where ours is needed.
            ours = [
                f" Did you mean {tool.name}?" for tool in tools if tool.source and name_matches(pattern, tool.alias)
            ]
            names = () if parse_shell_rule(pattern) else (name for tool in tools for name in tool.spellings)
            yield pattern, "tool", ours[0] if ours else did_you_mean(pattern, names)


def _unknown_arguments(subject: str, rule: Rule, covered: list[Tool], *, complete: bool) -> Iterator[str]:
    if not (condition := rule.condition):
        return
    for route in dict.fromkeys(condition.routes):
        without = [(tool, found) for tool in covered if (found := find_missing_argument(tool.spec.parameters, route))]
        if not without:
            continue
        tool, (name, others) = without[0]
        near = did_you_mean(name, others)
        # A tool that lacks it is in doubt at every call, unless the condition first asks whether it is there.
        caught = rule.restricts and isinstance(condition.holds({}), UndecidableMatch)
        if caught or (len(without) == len(covered) and (complete or near or tool.name in (rule.tool or ()))):
            more = f" and {len(without) - 1} more do" if len(without) > 1 else " does"
            effect = " So it may catch every call." if caught else ""
            yield f"{subject} reads the argument {name}, which {tool.name}{more} not have.{effect}{near}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A question to end a sentence with, if the name looks like a slip for one that is known."""
    spelt = {each.lower(): each for each in known}
    near = difflib.get_close_matches(name.strip().lower()[:200], spelt, n=1, cutoff=SIMILARITY_CUTOFF)
    return f" Did you mean {spelt[near[0]]}?" if near else ""
