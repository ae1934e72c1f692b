"""Rule conditions such as `quantity > 100`. They use Python's syntax but are never run, and convert no value."""

import ast
import math
import operator
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from tierline.core.errors import UsageError
from tierline.governance.policy.three_valued import MatchResult, UndecidableMatch, all_match, any_match, negate_match

MAX_LENGTH = 2000  # Characters.
MAX_DEPTH = 40
JSON_LITERALS = {"true": True, "false": False, "null": None}  # As TOML and JSON spell them.

ArgumentPath = tuple[str | int, ...]  # From an argument's name down to a value inside it.
_ValueGetter = Callable[[dict[str, Any]], Any]
_Predicate = Callable[[dict[str, Any]], MatchResult]
_ORDER_OPERATORS = {ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Lt: operator.lt, ast.LtE: operator.le}
_ARITHMETIC_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_TEXT_TESTS: dict[str, Callable[[str, str], bool]] = {
    "glob": fnmatchcase,
    "startswith": str.startswith,
    "endswith": str.endswith,
}
_SYNTAX_HINT = "Use comparisons, in, and, or, not, + - *, len(), glob(), .startswith(), .endswith(), any() and all()."


class RuleCondition:
    def __init__(self, text: str) -> None:
        self.text = text.strip()
        self.routes: list[ArgumentPath] = []  # The values that it reads.
        self._item: tuple[str, ArgumentPath] | None = (
            None  # Inside any() or all(), the variable and what it stands for.
        )
        if len(text) > MAX_LENGTH:
            raise UsageError(f"A condition may have {MAX_LENGTH:,} characters. Split it into several rules.")
        if not self.text:
            raise UsageError("A condition is empty. Write one, such as quantity > 100, or leave out `when`.")
        try:
            tree = ast.parse(f"({self.text}\n)", mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._wrong('it cannot be read. Write it as in Python: quantity > 100 and unit == "kg".') from None
        level: list[ast.AST] = [tree]
        for _ in range(MAX_DEPTH):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
        if level:
            raise self._wrong("it is nested too deeply. Split it into several rules.")
        self.holds = self._test(tree)
        if not self.routes:
            raise self._wrong("it names no argument. Write an argument's name without quotes.")

    def _test(self, node: ast.expr) -> _Predicate:
        match node:
            case ast.BoolOp(op, values):
                join = all_match if isinstance(op, ast.And) else any_match
                tests = [self._test(value) for value in values]
                return lambda given: join(test(given) for test in tests)
            case ast.UnaryOp(ast.Not(), operand):
                test = self._test(operand)
                return lambda given: negate_match(test(given))
            case ast.Compare(left, ops, rights):
                tests = list(map(self._comparison, [left, *rights], ops, rights))
                return lambda given: all_match(test(given) for test in tests)
            case ast.Call(ast.Name("any" | "all" as name), [ast.GeneratorExp(test_of_item, [loop])], []):
                return self._for_each(any_match if name == "any" else all_match, test_of_item, loop)
            case ast.Call(ast.Name("glob" as name), [value, pattern], []) | ast.Call(
                ast.Attribute(value, "startswith" | "endswith" as name), [pattern], []
            ):
                return self._text_test(_TEXT_TESTS[name], value, pattern)
        read = self._reader(node)
        doubt = UndecidableMatch(f"{ast.unparse(node)} is neither true nor false")
        if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            raise self._wrong(f"{ast.unparse(node)} is no test. Compare it with something.")
        return lambda given: flag if isinstance(flag := read(given), bool) else doubt

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> _Predicate:
        one = self._reader(left)
        other = self._reader(right)
        fixed = [literal_value(left), literal_value(right)]
        doubt = UndecidableMatch(
            f"{ast.unparse(ast.Compare(left, [op], [right]))} cannot be told from the values given"
        )
        if isinstance(op, ast.In | ast.NotIn):
            if not isinstance(fixed[1], list | UndecidableMatch):
                raise self._wrong(f"`in` needs a list. Write [{ast.unparse(right)}].")
            compare: Callable[[Any, Any], bool | None] = _is_member
        elif order := _ORDER_OPERATORS.get(type(op)):
            if not all(_is_number(value) or isinstance(value, UndecidableMatch) for value in fixed):
                raise self._wrong("only numbers can be larger or smaller. Write a number without quotes.")
            compare = lambda a, b: order(a, b) if _is_number(a) and _is_number(b) else None  # noqa: E731
        else:
            compare = _is_null if None in fixed else _equal
        flipped = isinstance(op, ast.NotIn | ast.NotEq | ast.IsNot)
        return lambda given: doubt if (found := compare(one(given), other(given))) is None else found != flipped

    def _text_test(self, fits: Callable[[str, str], bool], value: ast.expr, pattern: ast.expr) -> _Predicate:
        read = self._reader(value)
        written = literal_value(pattern)
        patterns = written if isinstance(written, list) else [written]
        if not (patterns and all(isinstance(each, str) for each in patterns)):
            raise self._wrong(f"{ast.unparse(pattern)} must be text in quotes, or a list of such.")
        doubt = UndecidableMatch(f"{ast.unparse(value)} is not text, or differs only in case or spacing")

        def test(given: dict[str, Any]) -> MatchResult:
            if not isinstance(text := read(given), str):
                return doubt
            loosely = (doubt for each in patterns if fits(_normalize_text(text), _normalize_text(each)))
            return any(fits(text, each) for each in patterns) or next(loosely, False)

        return test

    def _for_each(self, join: Callable[[Any], MatchResult], inner: ast.expr, loop: ast.comprehension) -> _Predicate:
        if self._item or loop.ifs or loop.is_async or not isinstance(loop.target, ast.Name):
            raise self._wrong("any() and all() take one plain loop, as in all(n > 0 for n in counts).")
        read = self._reader(loop.iter)
        name = loop.target.id
        self._item = (name, (*self._route(loop.iter), 0))
        test = self._test(inner)
        self._item = None
        doubt = UndecidableMatch(f"{ast.unparse(loop.iter)} is not a list")
        return lambda given: (
            join(test(given | {name: item}) for item in items) if isinstance(items := read(given), list) else doubt
        )

    def _reader(self, node: ast.expr) -> _ValueGetter:
        """A value that is missing reads as None, and one that cannot be had as NaN, which compares with nothing."""
        if not isinstance(fixed := literal_value(node), UndecidableMatch):
            return lambda given: fixed
        match node:
            case ast.Call(ast.Name("len"), [inner], []):
                read = self._reader(inner)
                return lambda given: len(value) if isinstance(value := read(given), str | list | dict) else math.nan
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC_OPERATORS:
                one = self._reader(left)
                other = self._reader(right)
                work = _ARITHMETIC_OPERATORS[type(op)]
                return lambda given: _apply_arithmetic(work, one(given), other(given))
        route = self._route(node)
        self.routes.append((*self._item[1], *route[1:]) if self._item and route[0] == self._item[0] else route)
        return lambda given: _value_at_path(given, route)

    def _route(self, node: ast.expr) -> ArgumentPath:
        match node:
            case ast.Subscript(ast.Name("arguments"), ast.Constant(str(name))) | ast.Name(name):
                return (name,)
            case ast.Attribute(value, key):
                return (*self._route(value), key)
            case ast.Subscript(value, index) if type(place := literal_value(index)) in (str, int):
                return (*self._route(value), place)
        raise self._wrong(f"{ast.unparse(node):.80} is not allowed. {_SYNTAX_HINT}")

    def _wrong(self, why: str) -> UsageError:
        return UsageError(f"The condition {self.text!r:.200} is wrong: {why}")


def literal_value(node: ast.expr) -> Any:
    """The JSON value that is written there, or else a Doubt."""
    match node:
        case ast.Constant(str() | int() | float() | None as value):
            return value
        case ast.Name(name) if name in JSON_LITERALS:
            return JSON_LITERALS[name]
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            values = list(map(literal_value, items))
            return next((value for value in values if isinstance(value, UndecidableMatch)), values)
        case ast.Dict(keys, items):
            names = [key and literal_value(key) for key in keys]
            values = literal_value(ast.List(items))
            if isinstance(values, list) and all(isinstance(name, str) for name in names):
                return dict(zip(names, values, strict=True))
    return UndecidableMatch("it is not a plain value")


def _value_at_path(value: Any, route: ArgumentPath) -> Any:
    for key in route:
        if isinstance(value, dict) and isinstance(key, str):
            value = value.get(key)
        elif isinstance(value, list) and isinstance(key, int):
            value = value[key] if -len(value) <= key < len(value) else None
        elif value is not None:
            return math.nan
    return value


def _apply_arithmetic(work: Callable[[Any, Any], Any], one: Any, other: Any) -> Any:
    try:
        return work(one, other) if _is_number(one) and _is_number(other) else math.nan
    except OverflowError:
        return math.nan


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and not math.isnan(value))


def _normalize_text(text: str) -> str:
    return text.strip().casefold()


# Each of these gives None where it cannot tell.


def _is_null(one: Any, other: Any) -> bool | None:
    return None if math.nan in (one, other) else one is other


def _equal(one: Any, other: Any) -> bool | None:
    if _is_number(one) and _is_number(other):
        return bool(one == other)
    if type(one) is not type(other) or one is None or isinstance(one, float):
        return None
    if isinstance(one, str):  # The tool may well take "Prod " for "prod".
        return one == other or (None if _normalize_text(one) == _normalize_text(other) else False)
    if isinstance(one, list) and len(one) == len(other):
        return _all_or_unknown(list(map(_equal, one, other)))
    if isinstance(one, dict) and one.keys() == other.keys():
        return _all_or_unknown([_equal(one[key], other[key]) for key in one])
    return bool(one == other)


def _all_or_unknown(found: list[bool | None]) -> bool | None:
    return False if False in found else None if None in found else True


def _is_member(part: Any, whole: Any) -> bool | None:
    if isinstance(whole, str) and isinstance(part, str):
        return part in whole or (None if part.casefold() in whole.casefold() else False)
    if not isinstance(whole, list | dict):
        return None
    found = [(_is_null if item is None else _equal)(part, item) for item in whole]
    return True if True in found else None if None in found else False
