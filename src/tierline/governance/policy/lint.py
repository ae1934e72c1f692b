"""Lints a policy for rules that match nothing, or not what was meant. A typo must not pass for protection."""

import difflib
from collections.abc import Iterable, Iterator, Sequence

from tierline.core.tools import Tool
from tierline.governance.policy.arguments import find_missing_argument
from tierline.governance.policy.path_globs import takes_paths
from tierline.governance.policy.rule import Rule, name_matches, runs_commands
from tierline.governance.policy.shell_rules import parse_shell_rule
from tierline.governance.policy.three_valued import UndecidableMatch

SIMILARITY_CUTOFF = 0.8  # How alike two names must be for one to be a typo of the other.
# The runtime offers these only at times, so they are in no list of an agent's tools.
_TRANSIENT_TOOLS = ("read_more", "search_tools", "run_code", "find_functions", "adopt_plan")


def lint_rule(subject: str, rule: Rule, tools: Sequence[Tool], *, complete: bool) -> Iterator[str]:
    """`subject` is how a sentence about the rule begins."""
    unknown = list(_unknown_names(rule, tools))
    for name, kind, hint in unknown:
        if hint or complete:
            which = "" if subject.endswith(f" {name}`") else f" named {name}"
            yield f"{subject} matches no {kind}{which}.{hint}"
    covered = [tool for tool in tools if rule.covers(tool)]
    if rule.path:
        covered = [tool for tool in covered if takes_paths(tool) or (rule.restricts and runs_commands(tool))]
    if rule.verdict == "limit":
        covered = [tool for tool in covered if tool.effect != "composite"]
    if covered:
        yield from _unknown_arguments(subject, rule, covered, complete=complete)
    elif complete and not unknown and not any(name in _TRANSIENT_TOOLS for name in rule.tool or ()):
        if rule.path:
            yield f"{subject} matches no tool that takes a path."
        elif rule.verdict == "limit":
            yield f"{subject} matches no tool that can be limited."
        else:
            yield f"{subject} matches no tool."


def _unknown_names(rule: Rule, tools: Sequence[Tool]) -> Iterator[tuple[str, str, str]]:
    servers = {tool.source for tool in tools if tool.source}
    for pattern in rule.server or ():
        if not any(name_matches(pattern, server) for server in servers):
            yield pattern, "server", did_you_mean(pattern, servers)
    for pattern in rule.tool or ():
        single = Rule("deny" if rule.restricts else "allow", tool=pattern, server="*" if rule.server else None)
        if not any(map(single.covers, tools)) and not any(name_matches(pattern, name) for name in _TRANSIENT_TOOLS):
            # An allow rule may have a server's own name for a tool, where ours is needed.
            qualified = [tool.name for tool in tools if tool.source and name_matches(pattern, tool.alias)]
            names = () if parse_shell_rule(pattern) else (name for tool in tools for name in tool.spellings)
            yield pattern, "tool", f" Did you mean {qualified[0]}?" if qualified else did_you_mean(pattern, names)


def _unknown_arguments(subject: str, rule: Rule, covered: list[Tool], *, complete: bool) -> Iterator[str]:
    if not (condition := rule.condition):
        return
    for path in dict.fromkeys(condition.argument_paths):
        lacking = [(tool, found) for tool in covered if (found := find_missing_argument(tool.spec.parameters, path))]
        if not lacking:
            continue
        tool, (name, others) = lacking[0]
        hint = did_you_mean(name, others)
        # A tool that lacks it is undecidable at every call, unless the condition first asks whether it is there.
        caught = rule.restricts and isinstance(condition.evaluate({}), UndecidableMatch)
        if caught or (len(lacking) == len(covered) and (complete or hint or tool.name in (rule.tool or ()))):
            more = f" and {len(lacking) - 1} more do" if len(lacking) > 1 else " does"
            effect = " So it may catch every call." if caught else ""
            yield f"{subject} reads the argument {name}, which {tool.name}{more} not have.{effect}{hint}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A question to end a sentence with, if the name looks like a typo of one that is known."""
    spellings = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.strip().lower()[:200], spellings, n=1, cutoff=SIMILARITY_CUTOFF)
    return f" Did you mean {spellings[close[0]]}?" if close else ""
