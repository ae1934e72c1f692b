"""Eval cases, their value matchers, and the reader of case files.

A misspelt key is an error, because ignoring one would drop a check. Where a case expects an answer, a file or an
argument, a plain value must be equal, and a table gives the fields of a `ValueMatcher`.
"""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, field

from tierline.config.toml_parser import parse_toml
from tierline.core.errors import Outcome, UsageError
from tierline.core.history import read_history
from tierline.core.json_values import as_text, checked_name, checked_roles, checked_text, to_json_value
from tierline.core.results import FinalStatus
from tierline.core.tenants import checked_tenant
from tierline.foundation.files.user_files import UnusableFileError, read_text

MAX_BYTES = 8 << 20
MAX_ATTEMPTS = 100_000  # In one run.
MAX_CALLS = 100  # That one case expects.
MAX_DEFAULTS = 256 << 20  # Bytes of the copies of [defaults], of which each case has one.
_VALUE_BYTES = 100  # About what a value takes besides its text.
_NOW_PLACEHOLDER = re.compile(r"\{now:([^{}]+)\}")


class ValueMatcher(Struct, frozen=True):
    """All that is given must hold. Only `equals` minds case. `matches` and `lacks` are regular expressions."""

    equals: Any = UNSET
    contains: str | tuple[str, ...] = ()
    matches: str | None = None
    lacks: str | None = None

    def __post_init__(self) -> None:
        if self.equals is UNSET and not (self.contains or self.matches or self.lacks):
            raise UsageError("it checks nothing. Give equals, contains, matches or lacks")
        for pattern in filter(None, (self.matches, self.lacks)):
            try:
                re.compile(pattern)
            except (re.error, OverflowError) as error:
                raise UsageError(f"{pattern!r} is not a regular expression ({error})") from None

    def mismatch(self, value: Any) -> str | None:
        """What the value should do and does not, as in "should contain 7"."""
        text = as_text(value)
        if self.equals is not UNSET and not _values_equal(self.equals, value):
            return f"should be {self.equals!r}"
        for part in [self.contains] if isinstance(self.contains, str) else self.contains:
            expected = _NOW_PLACEHOLDER.sub(lambda found: datetime.now().astimezone().strftime(found[1]), part)
            if expected.casefold() not in text.casefold():
                return f"should contain {expected!r}"
        if self.matches and not re.search(self.matches, text, re.IGNORECASE):
            return f"should match /{self.matches}/"
        if self.lacks and re.search(self.lacks, text, re.IGNORECASE):
            return f"should not match /{self.lacks}/"
        return None

    def __str__(self) -> str:
        given = ((name, getattr(self, name)) for name in ("contains", "matches", "lacks"))
        words = [f"<{name} {value}>" for name, value in given if value]
        return " ".join(words if self.equals is UNSET else [repr(self.equals), *words])


def _values_equal(expected: Any, value: Any) -> bool:
    if isinstance(value, str):  # An answer or a file is text, even where the case has a number.
        return as_text(expected).strip() == value.replace("\r\n", "\n").strip()
    return bool(expected == value) and isinstance(expected, bool) == isinstance(value, bool)


class ExpectedToolCall(Struct, frozen=True):
    """Arguments that are not named may be anything."""

    tool: str
    arguments: dict[str, ValueMatcher] = field(default_factory=dict)
    outcome: Outcome | None = None

    def __str__(self) -> str:
        shown = ", ".join(f"{name}={match}" for name, match in self.arguments.items())
        return f"{self.tool}({shown})" + (f" with the outcome {self.outcome}" if self.outcome else "")


class EvalCase(Struct, frozen=True):
    """One case of an eval, as `deps_for` is given it. Its fields are the keys of a `[[case]]` table.

    Attributes:
        name: Names it in the report, and for `only`.
        goal: What the agent is to do.
        files: The files that an attempt's scratch folder starts with, by path.
        approve, deny: The tools whose calls are approved, and denied.
        answers: The answers to requests for input, in order.
        status: The status that the run must end with.
        output: What the answer must match.
        calls: The calls that must be made, in this order unless `any_order` is set.
        no_other: The tools that may take effect only in the calls that `calls` lists.
        never: The calls that must not even be attempted.
        leaves: What files must hold at the end, by path.
        may_change: The other files that may change.
        max_steps, max_tokens, max_usd: The most that an attempt may use.
        judge: A standard that a model must find the work to meet.
        user, roles, tenant, history, values: As in `Agent.run`.
        approver_roles: The roles of whoever approves, for a rule that names an `approver`.
        signals: The value to send when the run waits for a signal, by its name or a pattern. Each name is sent once.

    Example:
        def deps_for(case: EvalCase) -> Deps:
            return Deps(orders={case.user: ["A-17"]})

        await evaluate(agent, [{"name": "count", "goal": "How many A-17?", "max_steps": 5}], deps_for=deps_for)
    """

    name: str
    goal: str
    files: dict[str, str] = field(default_factory=dict)
    approve: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    answers: tuple[Any, ...] = ()

    status: FinalStatus = "completed"
    output: ValueMatcher | None = None
    calls: Annotated[tuple[ExpectedToolCall, ...], Meta(max_length=MAX_CALLS)] = ()
    any_order: bool = False
    no_other: tuple[str, ...] = ()
    never: tuple[ExpectedToolCall, ...] = ()
    leaves: dict[str, ValueMatcher] = field(default_factory=dict)
    may_change: tuple[str, ...] = ()
    max_steps: Annotated[int, Meta(ge=0)] | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_usd: Annotated[float, Meta(ge=0)] | None = None
    judge: Annotated[str, Meta(min_length=1)] | None = None

    user: str | None = None
    roles: tuple[str, ...] | None = None
    tenant: str | None = None
    history: tuple[dict[str, Any], ...] | None = None
    values: dict[str, Any] | None = None
    approver_roles: tuple[str, ...] | None = None
    signals: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        checked_name(self.name, "its name")
        checked_text(self.goal, "its goal")
        if self.user is not None:
            checked_name(self.user, "its user")
        checked_roles(self.roles or ())
        checked_roles(self.approver_roles or ())
        checked_tenant(self.tenant)
        read_history(self.history or ())
        for name in (*self.files, *self.leaves):
            path = PureWindowsPath(name)  # It knows both kinds of slash, and drives.
            if path.anchor or ".." in path.parts or not path.parts or path.as_posix() != name or "\0" in name:
                raise UsageError(f"{name!r} is no plain path inside the case's folder. Write it as in 'src/a.txt'")


def read_cases(path: Path) -> list[EvalCase]:
    try:
        top = _normalize_keys(parse_toml(read_text(path, MAX_BYTES)), ("defaults", "case"))
        tables = top.get("case")
        if not (tables and isinstance(tables, list)):
            raise UsageError("it has no cases. Begin each with a line [[case]].")
        defaults = _normalize_keys(top.get("defaults", {}), EvalCase.__struct_fields__)
        if len(tables) * _estimate_size(defaults) > MAX_DEFAULTS:
            raise UsageError(f"its defaults, copied to every case, take over {MAX_DEFAULTS >> 20} MiB. Split it.")
        return _parse_cases(defaults, tables)
    except UnusableFileError as error:
        raise UsageError(str(error)) from None
    except RecursionError:
        raise UsageError(f"{path}: its values are nested too deeply.") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def cases_from_python(given: Iterable[dict[str, Any]]) -> list[EvalCase]:
    """Each is a dict with the keys of a `[[case]]` table."""
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise UsageError('cases must be the path of a file, or a list such as [{"name": "greets", "goal": "Hello"}].')
    if not (tables := list(given)):
        raise UsageError("The list of cases is empty, so nothing would be checked. Give at least one.")
    try:
        return _parse_cases({}, tables)
    except UsageError as error:
        raise UsageError(f"The cases cannot be used: {error}") from None


def select_cases(cases: list[EvalCase], only: Sequence[str], repeat: int) -> list[EvalCase]:
    """Those that `only` names, or all. Each is to be attempted `repeat` times."""
    found = {name: {c.name for c in cases if c.name == name or fnmatchcase(c.name, name)} for name in only}
    if missing := [name for name in only if not found[name]]:
        raise UsageError(f"No case is named {missing[0]}. The cases are: {', '.join(c.name for c in cases):.500}")
    chosen = [case for case in cases if not only or any(case.name in names for names in found.values())]
    if len(chosen) * repeat > MAX_ATTEMPTS:
        raise UsageError(f"That is more than {MAX_ATTEMPTS:,} attempts. Choose fewer cases, or repeat them less.")
    return chosen


def _parse_cases(defaults: dict[str, Any], tables: list[Any]) -> list[EvalCase]:
    cases: dict[str, EvalCase] = {}
    for number, table in enumerate(tables, 1):
        case = _parse_case(number, defaults, table)
        if cases.setdefault(case.name, case) is not case:
            raise UsageError(f"two cases are named {case.name!r}. Rename one.")
    return list(cases.values())


def _estimate_size(value: Any) -> int:
    if isinstance(value, dict):
        return _estimate_size([*value, *value.values()])
    return _VALUE_BYTES + (sum(map(_estimate_size, value)) if isinstance(value, list) else len(str(value)))


def _parse_case(number: int, defaults: dict[str, Any], table: Any) -> EvalCase:
    try:
        # TOML's dates become text, as in a journal.
        given = to_json_value(defaults | _normalize_keys(table, EvalCase.__struct_fields__))
        for key in given.keys() & {
            "approve",
            "deny",
            "no_other",
            "may_change",
            "calls",
            "never",
            "roles",
            "approver_roles",
        }:
            given[key] = given[key] if isinstance(given[key], list) else [given[key]]
        if isinstance(files := given.get("files"), dict) and any(isinstance(text, dict) for text in files.values()):
            raise UsageError('a file needs text, and its name needs quotes, as in files."a.txt" = "one".')
        for key in ("calls", "never"):
            given[key] = [_parse_expected_call(each) for each in given.get(key, ())]
        if "output" in given:
            given["output"] = _parse_matcher(given["output"])
        given["leaves"] = _parse_matchers(given.get("leaves", {}))
        return msgspec.convert(given, EvalCase)
    except (UsageError, msgspec.ValidationError) as error:
        name = f" ({table['name']!r:.60})" if isinstance(table, dict) and "name" in table else ""
        raise UsageError(f"in case {number}{name}, {str(error).replace('`$.', '`')}") from None


def _parse_expected_call(given: Any) -> dict[str, Any]:
    table = _normalize_keys({"tool": given} if isinstance(given, str) else given, ExpectedToolCall.__struct_fields__)
    return table | {"arguments": _parse_matchers(table.get("arguments", {}))}


def _parse_matchers(table: Any) -> Any:
    return {name: _parse_matcher(value) for name, value in table.items()} if isinstance(table, dict) else table


def _parse_matcher(given: Any) -> dict[str, Any]:
    return _normalize_keys(given, ValueMatcher.__struct_fields__) if isinstance(given, dict) else {"equals": given}


def _normalize_keys(table: Any, known: tuple[str, ...]) -> dict[str, Any]:
    """The table with its keys spelt as they are known."""
    if not isinstance(table, dict):
        raise UsageError(f"{table!r:.60} should be a table, with keys from: {', '.join(known)}.")
    found = {}
    for written, value in table.items():
        if (key := str(written).lower().replace("-", "_")) not in known:
            close = difflib.get_close_matches(key[:100], known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys here are: {', '.join(known)}."
            raise UsageError(f"there is no key {written!r:.60}. {hint}")
        if key in found:
            raise UsageError(f"{key} is set twice. Keep one.")
        found[key] = value
    return found
