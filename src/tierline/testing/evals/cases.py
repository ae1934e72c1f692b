"""Reads a file of cases. A key that is misspelt is an error, because ignoring one would drop a check."""

import difflib
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from tierline.config.toml_text import parse_toml
from tierline.core.errors import Outcome, UsageError
from tierline.core.results import Ending
from tierline.core.values import checked_name, checked_text, plain
from tierline.foundation.user_files import UnusableError, read_text
from tierline.testing.evals.matching import Match

MAX_BYTES = 8 << 20
MAX_CALLS = 100  # That one case expects.
MAX_DEFAULTS = 256 << 20  # Bytes of the copies of [defaults], of which each case has one.
_VALUE_BYTES = 100  # About what a value takes besides its text.


class Call(Struct, frozen=True):
    """Arguments that are not named may be anything."""

    tool: str
    arguments: dict[str, Match] = field(default_factory=dict)
    outcome: Outcome | None = None

    def __str__(self) -> str:
        shown = ", ".join(f"{name}={match}" for name, match in self.arguments.items())
        return f"{self.tool}({shown})" + (f" with the outcome {self.outcome}" if self.outcome else "")


class Case(Struct, frozen=True):
    name: str
    goal: str
    files: dict[str, str] = field(default_factory=dict)
    approve: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    answers: tuple[Any, ...] = ()

    status: Ending = "completed"
    output: Match | None = None
    calls: Annotated[tuple[Call, ...], Meta(max_length=MAX_CALLS)] = ()
    any_order: bool = False
    no_other: tuple[str, ...] = ()
    never: tuple[Call, ...] = ()
    leaves: dict[str, Match] = field(default_factory=dict)
    may_change: tuple[str, ...] = ()
    max_steps: Annotated[int, Meta(ge=0)] | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_usd: Annotated[float, Meta(ge=0)] | None = None
    judge: Annotated[str, Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        checked_name(self.name, "its name")
        checked_text(self.goal, "its goal")
        for name in (*self.files, *self.leaves):
            path = PureWindowsPath(name)  # It knows both kinds of slash, and drives.
            if path.anchor or ".." in path.parts or not path.parts or path.as_posix() != name or "\0" in name:
                raise UsageError(f"{name!r} is no plain path inside the case's folder. Write it as in 'src/a.txt'")


def read_cases(path: Path) -> list[Case]:
    try:
        top = _keys(parse_toml(read_text(path, MAX_BYTES)), ("defaults", "case"))
        tables = top.get("case")
        if not (tables and isinstance(tables, list)):
            raise UsageError("it has no cases. Begin each with a line [[case]].")
        defaults = _keys(top.get("defaults", {}), Case.__struct_fields__)
        if len(tables) * _size(defaults) > MAX_DEFAULTS:
            raise UsageError(f"its defaults, copied to every case, take over {MAX_DEFAULTS >> 20} MiB. Split it.")
        cases: dict[str, Case] = {}
        for number, table in enumerate(tables, 1):
            case = _case(number, defaults, table)
            if cases.setdefault(case.name, case) is not case:
                raise UsageError(f"two cases are named {case.name!r}. Rename one.")
        return list(cases.values())
    except UnusableError as error:
        raise UsageError(str(error)) from None
    except RecursionError:
        raise UsageError(f"{path}: its values are nested too deeply.") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return _size([*value, *value.values()])
    return _VALUE_BYTES + (sum(map(_size, value)) if isinstance(value, list) else len(str(value)))


def _case(number: int, defaults: dict[str, Any], table: Any) -> Case:
    try:
        given = plain(defaults | _keys(table, Case.__struct_fields__))  # TOML's dates become text, as in a journal.
        for key in given.keys() & {"approve", "deny", "no_other", "may_change", "calls", "never"}:
            given[key] = given[key] if isinstance(given[key], list) else [given[key]]
        if isinstance(files := given.get("files"), dict) and any(isinstance(text, dict) for text in files.values()):
            raise UsageError('a file needs text, and its name needs quotes, as in files."a.txt" = "one".')
        given |= {key: [_call(each) for each in given[key]] for key in ("calls", "never") if key in given}
        given |= {"output": _match(given["output"])} if "output" in given else {}
        return msgspec.convert(given | {"leaves": _matches(given.get("leaves", {}))}, Case)
    except (UsageError, msgspec.ValidationError) as error:
        name = f" ({table['name']!r:.60})" if isinstance(table, dict) and "name" in table else ""
        raise UsageError(f"in case {number}{name}, {str(error).replace('`$.', '`')}") from None


def _call(given: Any) -> dict[str, Any]:
    table = _keys({"tool": given} if isinstance(given, str) else given, Call.__struct_fields__)
    return table | {"arguments": _matches(table.get("arguments", {}))}


def _matches(table: Any) -> Any:
    return {name: _match(value) for name, value in table.items()} if isinstance(table, dict) else table


def _match(given: Any) -> dict[str, Any]:
    return _keys(given, Match.__struct_fields__) if isinstance(given, dict) else {"equals": given}


def _keys(table: Any, known: tuple[str, ...]) -> dict[str, Any]:
    """The table with its keys spelt as they are known."""
    if not isinstance(table, dict):
        raise UsageError(f"{table!r:.60} should be a table, with keys from: {', '.join(known)}.")
    found = {}
    for written, value in table.items():
        if (key := written.lower().replace("-", "_")) not in known:
            near = difflib.get_close_matches(key[:100], known, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"The keys here are: {', '.join(known)}."
            raise UsageError(f"there is no key {written!r:.60}. {hint}")
        if key in found:
            raise UsageError(f"{key} is set twice. Keep one.")
        found[key] = value
    return found
