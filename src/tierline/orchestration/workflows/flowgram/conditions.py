"""The condition node's operators. A comparison that has no meaning is an error, and never merely false."""

import operator
from collections.abc import Callable
from typing import Any

from tierline.core.errors import ToolError
from tierline.orchestration.workflows.flowgram.schemas import is_number, parse_datetime, preview_json, strictly_equal

ELSE_PORT = "else"
UNARY_OPERATORS: dict[str, Callable[[Any], bool]] = {
    "is_empty": lambda left: left is None,  # So in FlowGram's own runtime, where "" and [] are not empty.
    "is_not_empty": lambda left: left is not None,
    "is_true": lambda left: left is True,
    "is_false": lambda left: left is False,
}
_ORDERING_OPERATORS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_NEGATED_OPERATORS = {"neq": "eq", "nin": "in", "not_contains": "contains"}
OPERATORS = (*_NEGATED_OPERATORS.values(), *_NEGATED_OPERATORS, *_ORDERING_OPERATORS, *UNARY_OPERATORS)


def evaluate_condition(left: Any, name: str, right: Any) -> bool:
    if name in UNARY_OPERATORS:
        return UNARY_OPERATORS[name](left)
    if (result := _compare(left, _NEGATED_OPERATORS.get(name, name), right)) is None:
        raise ToolError(
            f"{name} cannot compare {preview_json(left)} with {preview_json(right)}. Give it values of fitting types."
        )
    return result != (name in _NEGATED_OPERATORS)


def _compare(left: Any, name: str, right: Any) -> bool | None:
    if name == "eq":
        return strictly_equal(parse_datetime(left) or left, parse_datetime(right) or right)
    if left is None or right is None:
        return False
    if name == "in":
        return any(strictly_equal(left, item) for item in right) if isinstance(right, list) else None
    if name == "contains" and isinstance(left, list):
        return any(strictly_equal(item, right) for item in left)
    if name == "contains":
        return right in left if isinstance(left, str) and isinstance(right, str) else None
    if is_number(left) and is_number(right):
        return bool(_ORDERING_OPERATORS[name](left, right))
    first = parse_datetime(left)
    second = parse_datetime(right)
    return bool(_ORDERING_OPERATORS[name](first, second)) if first and second else None
