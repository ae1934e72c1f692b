"""Arguments that are text in JSON and something else to the tool: a Decimal, a date, a UUID or an enum's member.

A rule gets such a value in a form that is both. Against text it is the text, and against all else the tool's value.
"""

import operator
from collections.abc import Callable, Iterator
from decimal import Decimal
from enum import IntEnum, StrEnum
from typing import Any

from tierline.core.typed_arguments import TypedValue

_COMPARISONS = ("lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")


class TypedOperand:
    """The behaviour of such a value. A subclass is also `str` or `int`."""

    json_value: Any
    tool_value: Any
    # A set or a dict finds it by one hash only, so a function whose look-up found nothing is asked again.
    hashes_as_tool_value = False
    was_hashed = False
    was_found = False

    def __eq__(self, other: object) -> bool:
        is_equal = bool(operator.eq(*self.operands(other)))
        self.was_found |= is_equal and self.was_hashed
        return is_equal

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        self.was_hashed = True
        return hash(self.tool_value if self.hashes_as_tool_value else self.json_value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "tool_value":
            raise AttributeError(name)
        return getattr(self.tool_value, name)

    def __abs__(self) -> Any:
        return abs(self.tool_value)

    def __neg__(self) -> Any:
        return -self.tool_value

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.tool_value, digits)

    def operands(self, other: Any) -> tuple[Any, Any]:
        if isinstance(other, TypedOperand):
            is_alike = type(other.tool_value) is type(self.tool_value) and not isinstance(self, int)
            return (self.tool_value, other.tool_value) if is_alike else (self.json_value, other.json_value)
        if isinstance(other, str) or (isinstance(self, int) and isinstance(other, int | float)):
            return self.json_value, other
        if isinstance(other, float) and isinstance(self.tool_value, Decimal):
            return self.tool_value, exact_decimal(other)
        return self.tool_value, other


def _operator_method(name: str, *, reflected: bool = False) -> Callable[[TypedOperand, Any], Any]:
    operation = getattr(operator, name)

    def method(self: TypedOperand, other: Any) -> Any:
        mine, theirs = self.operands(other)
        return operation(theirs, mine) if reflected else operation(mine, theirs)

    return method


for _name in (*_COMPARISONS, *_ARITHMETIC):
    setattr(TypedOperand, f"__{_name}__", _operator_method(_name))
for _name in _ARITHMETIC:
    setattr(TypedOperand, f"__r{_name}__", _operator_method(_name, reflected=True))


class TypedText(TypedOperand, str):
    """Text in JSON."""


class TypedInteger(TypedOperand, int):  # type: ignore[misc]
    """The member of an enum whose values are numbers."""


def exact_decimal(number: int | float | Decimal) -> Decimal:
    """A float as it was written: 100.01, and not the binary fraction that is nearest to that."""
    return Decimal(repr(number) if isinstance(number, float) else number)


def with_types(value: Any, typed: Any, kinds: type = object) -> Any:
    """A copy of JSON arguments, in which each that the tool gets as one of `kinds` can be used as such."""
    if isinstance(typed, TypedValue):
        is_same = type(value) is type(typed.json) and value == typed.json  # A serialiser may have changed it.
        return _typed_operand(value, typed.python) if is_same and isinstance(typed.python, kinds) else value
    if typed and isinstance(value, dict):
        return {name: with_types(item, typed.get(name), kinds) for name, item in value.items()}
    if typed and isinstance(value, list):
        return [with_types(item, typed.get(index), kinds) for index, item in enumerate(value)]
    return value


def call_with_types(predicate: Callable[[Any], object], arguments: dict[str, Any], typed: Any) -> object:
    """Ask a rule's function. `x in {"5"}` and `x in {5}` need different hashes, so that may take two calls."""
    arguments = with_types(arguments, typed)
    operands = list(_typed_operands(arguments)) if typed else []

    def switch_hashes() -> bool:
        missed = [operand for operand in operands if operand.was_hashed and not operand.was_found]
        for operand in missed:
            operand.hashes_as_tool_value = True
        return bool(missed)

    try:
        result = predicate(arguments)
    except KeyError:
        if not switch_hashes():
            raise
    else:
        if not switch_hashes():
            return result
    return predicate(arguments)


def _typed_operand(json_value: Any, tool_value: Any) -> Any:
    if isinstance(tool_value, StrEnum | IntEnum):  # These are both already.
        return tool_value
    if type(json_value) not in (str, int):
        return json_value
    operand = TypedText(json_value) if isinstance(json_value, str) else TypedInteger(json_value)
    operand.json_value = json_value
    operand.tool_value = tool_value
    return operand


def _typed_operands(value: Any) -> Iterator[TypedOperand]:
    if isinstance(value, TypedOperand):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _typed_operands(item)
