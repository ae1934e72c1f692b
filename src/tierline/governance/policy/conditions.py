"""Rule conditions such as `quantity > 100`. They use Python's syntax but are never run, and read no text as a number.

An argument that the tool gets as a `Decimal` is a number, and all that touches it is computed exactly.
"""

import ast
import decimal
import math
import operator
from collections.abc import Callable
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any

from tierline.core.errors import UsageError
from tierline.governance.policy.three_valued import MatchResult, UndecidableMatch, all_match, any_match, negate_match
from tierline.governance.policy.typed_values import TypedText, exact_decimal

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
_EXACT = decimal.Context(prec=1000, traps=[decimal.Inexact, decimal.InvalidOperation, decimal.Overflow])
_INCOMPARABLE = UndecidableMatch("the values cannot be compared")
_SYNTAX_HINT = "Use comparisons, in, and, or, not, + - *, len(), glob(), .startswith(), .endswith(), any() and all()."


class RuleCondition:
    def __init__(self, text: str) -> None:
        self.text = text.strip()
        self.argument_paths: list[ArgumentPath] = []  # The values that it reads.
        self._loop_variable: tuple[str, ArgumentPath] | None = None  # Inside any() or all(): its name and its path.
        if len(text) > MAX_LENGTH:
            raise UsageError(f"A condition may have {MAX_LENGTH:,} characters. Split it into several rules.")
        if not self.text:
            raise UsageError("A condition is empty. Write one, such as quantity > 100, or leave out `when`.")
        try:
            tree = ast.parse(f"({self.text}\n)", mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._error('it cannot be read. Write it as in Python: quantity > 100 and unit == "kg".') from None
        level: list[ast.AST] = [tree]
        for _ in range(MAX_DEPTH):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
        if level:
            raise self._error("it is nested too deeply. Split it into several rules.")
        self.evaluate = self._compile_test(tree)
        if not self.argument_paths:
            raise self._error("it names no argument. Write an argument's name without quotes.")

    def _compile_test(self, node: ast.expr) -> _Predicate:
        match node:
            case ast.BoolOp(op, values):
                join = all_match if isinstance(op, ast.And) else any_match
                tests = [self._compile_test(value) for value in values]
                return lambda arguments: join(test(arguments) for test in tests)
            case ast.UnaryOp(ast.Not(), operand):
                test = self._compile_test(operand)
                return lambda arguments: negate_match(test(arguments))
            case ast.Compare(left, ops, rights):
                tests = list(map(self._compile_comparison, [left, *rights], ops, rights))
                return lambda arguments: all_match(test(arguments) for test in tests)
            case ast.Call(ast.Name("any" | "all" as name), [ast.GeneratorExp(test_of_item, [loop])], []):
                return self._compile_loop(any_match if name == "any" else all_match, test_of_item, loop)
            case ast.Call(ast.Name("glob" as name), [value, pattern], []) | ast.Call(
                ast.Attribute(value, "startswith" | "endswith" as name), [pattern], []
            ):
                return self._compile_text_test(_TEXT_TESTS[name], value, pattern)
        read = self._compile_value(node)
        undecidable = UndecidableMatch(f"{ast.unparse(node)} is neither true nor false")
        if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            raise self._error(f"{ast.unparse(node)} is no test. Compare it with something.")
        return lambda arguments: flag if isinstance(flag := read(arguments), bool) else undecidable

    def _compile_comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> _Predicate:
        read_left = self._compile_value(left)
        read_right = self._compile_value(right)
        fixed = [literal_value(left), literal_value(right)]
        source = ast.unparse(ast.Compare(left, [op], [right]))
        undecidable = UndecidableMatch(f"{source} cannot be told from the values given")
        if isinstance(op, ast.In | ast.NotIn):
            if not isinstance(fixed[1], list | UndecidableMatch):
                raise self._error(f"`in` needs a list. Write [{ast.unparse(right)}].")
            compare: Callable[[Any, Any], MatchResult] = _is_member
        elif order := _ORDER_OPERATORS.get(type(op)):
            if not all(_is_number(value) or isinstance(value, UndecidableMatch) for value in fixed):
                raise self._error("only numbers can be larger or smaller. Write a number without quotes.")
            compare = lambda a, b: order(*pair) if (pair := _as_numbers(a, b)) else _INCOMPARABLE  # noqa: E731
        else:
            compare = _is_null if None in fixed else _equal
        negated = isinstance(op, ast.NotIn | ast.NotEq | ast.IsNot)

        def test(arguments: dict[str, Any]) -> MatchResult:
            result = compare(read_left(arguments), read_right(arguments))
            return undecidable if result is _INCOMPARABLE else result != negated

        return test

    def _compile_text_test(self, matches: Callable[[str, str], bool], value: ast.expr, pattern: ast.expr) -> _Predicate:
        read = self._compile_value(value)
        literal = literal_value(pattern)
        patterns = literal if isinstance(literal, list) else [literal]
        if not (patterns and all(isinstance(each, str) for each in patterns)):
            raise self._error(f"{ast.unparse(pattern)} must be text in quotes, or a list of such.")
        undecidable = UndecidableMatch(f"{ast.unparse(value)} is not text, or differs only in case or spacing")

        def test(arguments: dict[str, Any]) -> MatchResult:
            if not isinstance(text := read(arguments), str):
                return undecidable
            if any(matches(text, each) for each in patterns):
                return True
            is_close = any(matches(_normalize_text(text), _normalize_text(each)) for each in patterns)
            return undecidable if is_close else False

        return test

    def _compile_loop(self, join: Callable[[Any], MatchResult], inner: ast.expr, loop: ast.comprehension) -> _Predicate:
        if self._loop_variable or loop.ifs or loop.is_async or not isinstance(loop.target, ast.Name):
            raise self._error("any() and all() take one plain loop, as in all(n > 0 for n in counts).")
        read = self._compile_value(loop.iter)
        name = loop.target.id
        self._loop_variable = (name, (*self._argument_path(loop.iter), 0))
        test = self._compile_test(inner)
        self._loop_variable = None
        undecidable = UndecidableMatch(f"{ast.unparse(loop.iter)} is not a list")

        def test_items(arguments: dict[str, Any]) -> MatchResult:
            items = read(arguments)
            return join(test(arguments | {name: item}) for item in items) if isinstance(items, list) else undecidable

        return test_items

    def _compile_value(self, node: ast.expr) -> _ValueGetter:
        """A value that is missing reads as None, and one that cannot be had as NaN, which compares with nothing."""
        if not isinstance(fixed := literal_value(node), UndecidableMatch):
            return lambda arguments: fixed
        match node:
            case ast.Call(ast.Name("len"), [inner], []):
                read = self._compile_value(inner)
                return lambda arguments: _length(read(arguments))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC_OPERATORS:
                read_left = self._compile_value(left)
                read_right = self._compile_value(right)
                operation = _ARITHMETIC_OPERATORS[type(op)]
                return lambda arguments: _apply_arithmetic(operation, read_left(arguments), read_right(arguments))
        path = self._argument_path(node)
        if self._loop_variable and path[0] == self._loop_variable[0]:
            self.argument_paths.append((*self._loop_variable[1], *path[1:]))
        else:
            self.argument_paths.append(path)
        return lambda arguments: _value_at_path(arguments, path)

    def _argument_path(self, node: ast.expr) -> ArgumentPath:
        match node:
            case ast.Subscript(ast.Name("arguments"), ast.Constant(str(name))) | ast.Name(name):
                return (name,)
            case ast.Attribute(value, key):
                return (*self._argument_path(value), key)
            case ast.Subscript(value, index) if type(subscript := literal_value(index)) in (str, int):
                return (*self._argument_path(value), subscript)
        raise self._error(f"{ast.unparse(node):.80} is not allowed. {_SYNTAX_HINT}")

    def _error(self, reason: str) -> UsageError:
        return UsageError(f"The condition {self.text!r:.200} is wrong: {reason}")


def literal_value(node: ast.expr) -> Any:
    """The JSON value that is written there, or else an `UndecidableMatch`."""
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


def _value_at_path(value: Any, path: ArgumentPath) -> Any:
    for key in path:
        if isinstance(value, dict) and isinstance(key, str):
            value = value.get(key)
        elif isinstance(value, list) and isinstance(key, int):
            value = value[key] if -len(value) <= key < len(value) else None
        elif value is not None:
            return math.nan
    return value


def _length(value: Any) -> float:
    return len(value) if isinstance(value, str | list | dict) else math.nan


def _apply_arithmetic(operation: Callable[[Any, Any], Any], one: Any, other: Any) -> Any:
    try:
        with decimal.localcontext(_EXACT):
            return operation(*pair) if (pair := _as_numbers(one, other)) else math.nan
    except ArithmeticError:
        return math.nan


def _as_numbers(one: Any, other: Any) -> tuple[Any, Any] | None:
    """Both as numbers, if they are. Beside a Decimal, a float counts as it was written."""
    one = one.tool_value if isinstance(one, TypedText) else one
    other = other.tool_value if isinstance(other, TypedText) else other
    if not (_is_number(one) and _is_number(other)):
        return None
    if isinstance(one, Decimal) or isinstance(other, Decimal):
        return exact_decimal(one), exact_decimal(other)
    return one, other


def _is_number(value: Any) -> bool:
    if isinstance(value, Decimal):
        return not value.is_nan()
    return type(value) is int or (type(value) is float and not math.isnan(value))


def _normalize_text(text: str) -> str:
    return text.strip().casefold()


def _is_null(one: Any, other: Any) -> MatchResult:
    return _INCOMPARABLE if math.nan in (one, other) else one is other


def _equal(one: Any, other: Any) -> MatchResult:
    if pair := _as_numbers(one, other):
        return bool(pair[0] == pair[1])
    if isinstance(one, str) and isinstance(other, str):  # The tool may well take "Prod " for "prod".
        return one == other or (_INCOMPARABLE if _normalize_text(one) == _normalize_text(other) else False)
    if type(one) is not type(other) or one is None or isinstance(one, float | Decimal):
        return _INCOMPARABLE
    if isinstance(one, list) and len(one) == len(other):
        return all_match(map(_equal, one, other))
    if isinstance(one, dict) and one.keys() == other.keys():
        return all_match(_equal(one[key], other[key]) for key in one)
    return bool(one == other)


def _is_member(part: Any, whole: Any) -> MatchResult:
    if isinstance(whole, str) and isinstance(part, str):
        return part in whole or (_INCOMPARABLE if part.casefold() in whole.casefold() else False)
    if not isinstance(whole, list | dict):
        return _INCOMPARABLE
    return any_match(_is_null(part, item) if item is None else _equal(part, item) for item in whole)
