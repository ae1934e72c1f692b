"""The condition node's operators. A comparison that has no meaning is an error, and never merely false."""

import operator
from collections.abc import Callable
from typing import Any

from tierline.core.errors import ToolError
from tierline.orchestration.flowgram.schemas import is_number, moment, same, shown

ELSE = "else"
UNARY: dict[str, Callable[[Any], bool]] = {
    "is_empty": lambda left: left is None,  # So in FlowGram's own runtime, where "" and [] are not empty.
    "is_not_empty": lambda left: left is not None,
    "is_true": lambda left: left is True,
    "is_false": lambda left: left is False,
}
_ORDERS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_OPPOSITES = {"neq": "eq", "nin": "in", "not_contains": "contains"}
OPERATORS = (*_OPPOSITES.values(), *_OPPOSITES, *_ORDERS, *UNARY)


def holds(left: Any, name: str, right: Any) -> bool:
    if name in UNARY:
        return UNARY[name](left)
    if (result := _compare(left, _OPPOSITES.get(name, name), right)) is None:
        raise ToolError(f"{name} cannot compare {shown(left)} with {shown(right)}. Give it values of fitting types.")
    return result != (name in _OPPOSITES)


def _compare(left: Any, name: str, right: Any) -> bool | None:
    if name == "eq":
        return same(moment(left) or left, moment(right) or right)
    if left is None or right is None:
        return False
    if name == "in":
        return any(same(left, item) for item in right) if isinstance(right, list) else None
    if name == "contains" and isinstance(left, list):
        return any(same(item, right) for item in left)
    if name == "contains":
        return right in left if isinstance(left, str) and isinstance(right, str) else None
    if is_number(left) and is_number(right):
        return bool(_ORDERS[name](left, right))
    first, second = moment(left), moment(right)
    return bool(_ORDERS[name](first, second)) if first and second else None
