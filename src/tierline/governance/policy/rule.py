"""`Rule`: one rule of a policy. An undecidable call matches a rule that restricts, and never one that allows."""

import difflib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal, get_args

from tierline.core.errors import ToolError, UsageError
from tierline.core.json_values import checked_name
from tierline.core.messages import ToolSpec
from tierline.core.policy import CallPrincipal, PolicyDecision, RateLimit
from tierline.core.tools import LEGAL_NAME, BoundCall, Effect, Tool
from tierline.core.typed_arguments import TypedArguments
from tierline.governance.policy.arguments import find_missing_argument, parse_call, with_defaults
from tierline.governance.policy.conditions import RuleCondition
from tierline.governance.policy.path_globs import PathGlob, match_call_paths, takes_paths
from tierline.governance.policy.shell_rules import (
    SHELL_TOOL,
    find_allowing_rules,
    find_restricting_rule,
    parse_shell_rule,
    parse_shell_rules,
)
from tierline.governance.policy.three_valued import MatchResult, UndecidableMatch, all_match
from tierline.governance.policy.typed_values import call_with_types, with_types

RuleVerdict = Literal["allow", "ask", "deny", "limit"]
RuleNames = str | Sequence[str] | None

LABELS = ("untrusted", "private", "sends", "edits", "command", "unconfined")
MAX_EXPIRY = 366 * 86400  # Seconds.
# A command line can hide what it does, so an undecidable one is asked about, even under a rule that denies.
UNDECIDABLE_COMMAND = UndecidableMatch("it cannot be told what this command will do")
_LIST_FIELDS = ("tool", "server", "effect", "label", "path", "agent", "role", "unless_role")
_VERDICT_BY_FIELD = {"expires": "ask", "approver": "ask", "per_minute": "limit", "at_once": "limit"}


@dataclass(frozen=True)
class Rule:
    """A verdict on the calls that fit all that is given. Of a list, any one item is enough.

    Args:
        verdict: "allow", "ask" or "deny"; or "limit", which only makes calls wait.
        name: What the journal calls it. By default it is spelt out.
        tool: Names, with `*` and `?`, or commands such as `shell(git push *)`.
        server: Names of MCP servers, likewise.
        effect: "read", "idempotent", "write" or "composite".
        label: Such as "untrusted", "private" or "sends".
        when: A condition such as "quantity > 100", or a function from the arguments to True or False.
        path: Globs on the files that the call touches.
        agent: Names of agents. To restrict, any from the root down counts; to allow, only the one that calls.
        role: Roles of the run's user.
        unless_role: Roles whose users the rule leaves out.
        expires: Seconds from the question within which the call must be approved and start.
        approver: The role that whoever approves must have.
        per_minute: How many of the matching calls may start in a minute.
        at_once: How many may run together.
        match: Calls such as "order(quantity=101)" that it must match. They are checked here.
        not_match: Calls that it must not match.

    Example:
        large = Rule("ask", tool="order", when="units > 100", approver="manager", match=["order(units=101)"])
        policy = Policy(rules=[large])
    """

    verdict: RuleVerdict
    _: KW_ONLY
    name: str | None = None
    tool: RuleNames = None
    server: RuleNames = None
    effect: RuleNames = None
    label: RuleNames = None
    when: str | Callable[[dict[str, Any]], bool] | None = None
    path: RuleNames = None
    agent: RuleNames = None
    role: RuleNames = None
    unless_role: RuleNames = None
    expires: float | None = None
    approver: str | None = None
    per_minute: int | None = None
    at_once: int | None = None
    match: RuleNames = field(default=None, repr=False)
    not_match: RuleNames = field(default=None, repr=False)

    def __post_init__(self) -> None:
        _check_choice("verdict", self.verdict, get_args(RuleVerdict))
        for key in (*_LIST_FIELDS, "match", "not_match"):
            object.__setattr__(self, key, _normalize_names(key, getattr(self, key)))
        for key, known in (("effect", get_args(Effect)), ("label", LABELS)):
            for value in getattr(self, key) or ():
                _check_choice(key, value, known)
        if self.when is None and not any(getattr(self, key) for key in _LIST_FIELDS):
            raise UsageError('A rule must say which calls it is for. For all of them, write tool="*".')
        when: object = self.when
        if not (isinstance(when, str | None) or callable(when)) or inspect.iscoroutinefunction(when):
            raise UsageError('A rule\'s when must be a condition such as "quantity > 100", or a plain function.')
        self._check_verdict_options()
        parse_shell_rules(self.tool or ())
        _ = self.condition, self._globs, self.decision  # Each raises if it is malformed.
        self._check_examples()

    def __str__(self) -> str:
        if self.name is not None:
            return checked_name(self.name, "A rule's name")
        parts = [
            f"{key.replace('_', ' ')} {' or '.join(getattr(self, key))}" for key in _LIST_FIELDS if getattr(self, key)
        ]
        if self.when:
            text = self.when if isinstance(self.when, str) else f"{getattr(self.when, '__name__', 'a function')}()"
            parts.append(f"when {' '.join(text.split())}")
        rates = {"per minute": self.per_minute, "at once": self.at_once}
        parts += [f"{limit} {unit}" for unit, limit in rates.items() if limit]
        return f"{self.verdict} {', '.join(parts).removeprefix('tool ')}"

    @property
    def restricts(self) -> bool:
        return self.verdict != "allow"

    @cached_property
    def condition(self) -> RuleCondition | None:
        return RuleCondition(self.when) if isinstance(self.when, str) else None

    @cached_property
    def decision(self) -> PolicyDecision:
        """On a call that it surely matches."""
        description = f"the rule `{self}`"
        if self.verdict == "limit":
            rate = RateLimit(str(self), self.per_minute, self.at_once)
            return PolicyDecision("allow", description, rates=(rate,), by_rule=True)
        approvers = (self.approver.strip().casefold(),) if self.approver else ()
        return PolicyDecision(self.verdict, description, self.expires, approvers, by_rule=True)

    def evaluate(self, tool: Tool, arguments: dict[str, Any], caller: CallPrincipal) -> MatchResult:
        return self.covers(tool) and self.applies_to(caller) and self._match_arguments(tool, arguments)

    judge = evaluate  # The name under which it was first released.

    def covers(self, tool: Tool) -> bool:
        """Whether it is for this tool, whatever the call."""
        return self._matches_tool(tool) and self._matches_traits(tool)

    def applies_to(self, caller: CallPrincipal) -> bool:
        agents = caller.agents if self.restricts else caller.agents[-1:]
        return (
            (not self.agent or any(name_matches(pattern, name) for pattern in self.agent for name in agents))
            and (not self.role or any(role.casefold() in caller.roles for role in self.role))
            and not any(role.casefold() in caller.roles for role in self.unless_role or ())
        )

    binds = applies_to  # The name under which it was first released.

    def _matches_tool(self, tool: Tool) -> bool:
        if self.server and not (tool.source and any(name_matches(pattern, tool.source) for pattern in self.server)):
            return False
        commands = runs_commands(tool) if self.restricts else tool.name == SHELL_TOOL
        return not self.tool or self._matches_name(tool) or (commands and any(map(parse_shell_rule, self.tool)))

    def _matches_name(self, tool: Tool) -> bool:
        # A server chooses its tools' names, so one of those can allow only where the rule also names the server.
        names = tool.spellings if self.restricts or self.server else [tool.name]
        return any(name_matches(pattern, name) for pattern in self.tool or () for name in names)

    def _matches_traits(self, tool: Tool) -> bool:
        effects = (tool.effect, "write") if self.restricts and tool.changes_things else (tool.effect,)
        has_effect = not self.effect or any(effect in self.effect for effect in effects)
        return has_effect and (not self.label or not tool.labels.isdisjoint(self.label))

    def _match_arguments(self, tool: Tool, arguments: dict[str, Any]) -> MatchResult:
        typed = arguments.typed if isinstance(arguments, TypedArguments) else None
        if self.when or self.path:
            arguments = with_defaults(arguments, tool.spec.parameters)
        return all_match(self._argument_results(tool, arguments, typed))

    def _argument_results(self, tool: Tool, arguments: dict[str, Any], typed: Any) -> Iterator[MatchResult]:
        if self.tool and not self._matches_name(tool):
            yield self._match_command(self.tool, arguments)
        if self.path and runs_commands(tool):
            yield UNDECIDABLE_COMMAND
        elif self.path and self.tool and tool.name in self.tool and not takes_paths(tool):
            yield UndecidableMatch("no argument is known to be a path")
        elif self.path:
            yield match_call_paths(self._globs, tool, arguments, broad=self.restricts)
        if self.condition:
            missing = (find_missing_argument(tool.spec.parameters, path) for path in self.condition.argument_paths)
            if not self.restricts and any(missing):
                yield UndecidableMatch("the tool has no such argument")
            yield self.condition.evaluate(with_types(arguments, typed, Decimal))
        elif callable(self.when):
            yield _call_predicate(self.when, arguments, typed)

    def _match_command(self, patterns: Sequence[str], arguments: dict[str, Any]) -> MatchResult:
        if not self.restricts:
            return bool(find_allowing_rules(patterns, arguments))
        if find_restricting_rule(patterns, arguments):
            return True
        return UNDECIDABLE_COMMAND if find_restricting_rule(patterns, arguments, possibly=True) else False

    @cached_property
    def _globs(self) -> list[PathGlob]:
        return [PathGlob(pattern, broad=self.restricts) for pattern in self.path or ()]

    def _check_verdict_options(self) -> None:
        for key, verdict in _VERDICT_BY_FIELD.items():
            if getattr(self, key) is not None and self.verdict != verdict:
                raise UsageError(f'{key} goes only with the verdict "{verdict}". Give it a rule of its own.')
        if self.verdict == "limit" and self.per_minute is None and self.at_once is None:
            raise UsageError('A rule with the verdict "limit" needs per_minute or at_once.')
        for key in ("per_minute", "at_once"):
            if (limit := getattr(self, key)) is not None and not (type(limit) is int and 0 < limit < 2**31):
                raise UsageError(f"A rule's {key} must be a whole number above 0, not {limit!r:.60}.")
        if self.expires is not None and not (type(self.expires) in (int, float) and 0 < self.expires <= MAX_EXPIRY):
            raise UsageError(f"A rule's expires must be seconds, above 0 and up to a year, not {self.expires!r:.60}.")
        if self.approver is not None:
            checked_name(self.approver, "A rule's approver")

    def _check_examples(self) -> None:
        """An example has no tool and no caller behind it, so it tries only the names, the condition and the paths."""
        wanted = {text: self._match_example(text) for text in self.match or ()}
        unwanted = {text: self._match_example(text) for text in self.not_match or ()}
        for text, result in wanted.items():
            # If all of them could be undecidable, a misspelt argument would pass.
            if result is not True and not (result and self.restricts and True in wanted.values()):
                reason = _mismatch_reason(result, "it does not")
                raise UsageError(f"The rule `{self}` must match {text:.200}, but {reason}.")
        for text, result in unwanted.items():
            if result is True or (result and self.restricts):
                reason = _mismatch_reason(result, "it does")
                raise UsageError(f"The rule `{self}` must not match {text:.200}, but {reason}.")

    def _match_example(self, example: str) -> MatchResult:
        name, arguments = parse_call(example)
        tool = placeholder_tool(name, arguments)
        return self._matches_tool(tool) and self._match_arguments(tool, arguments)


def placeholder_tool(name: str, arguments: dict[str, Any]) -> Tool:
    """A write of which nothing is known but one call."""

    def bind(arguments: dict[str, Any]) -> BoundCall:
        raise ToolError(f"{name} is only imagined.")

    if not LEGAL_NAME.fullmatch(name):
        raise UsageError(f"{name!r:.80} is not the name of a tool. A server's is written as server__tool.")
    source, _, alias = name.partition("__")
    schema = {"properties": {key: {} for key in arguments}, "additionalProperties": True}
    return Tool(ToolSpec(name, "", schema), bind, source=source if alias else "", alias=alias)


def name_matches(pattern: str, name: str) -> bool:
    return fnmatchcase(name.lower(), pattern.strip().lower())


def runs_commands(tool: Tool) -> bool:
    return SHELL_TOOL in tool.spellings or "command" in tool.labels


def _call_predicate(
    predicate: Callable[[dict[str, Any]], object], arguments: dict[str, Any], typed: Any
) -> MatchResult:
    try:
        result = call_with_types(predicate, arguments, typed)
    except Exception as error:
        return UndecidableMatch(f"its function raised {type(error).__name__}")
    if isinstance(result, bool | UndecidableMatch):
        return result
    return UndecidableMatch("its function returned neither True nor False")


def _mismatch_reason(result: MatchResult, otherwise: str) -> str:
    return f"it is in doubt: {result.reason}" if isinstance(result, UndecidableMatch) else otherwise


def _normalize_names(key: str, given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    items = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    if not (items and all(isinstance(item, str) and item.strip() for item in items)):
        raise UsageError(f"A rule's {key} must be text or a list of texts, and not empty. It is {given!r:.80}.")
    return tuple(item.strip().lower() if key in ("effect", "label") else item.strip() for item in items)


def _check_choice(key: str, value: object, known: Sequence[str]) -> None:
    if value not in known:
        close = difflib.get_close_matches(str(value)[:100], known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."
        raise UsageError(f"A rule's {key} cannot be {value!r:.60}. {hint}")
