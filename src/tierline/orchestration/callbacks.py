"""Adapts the functions that an `Agent` is given, sync or async and with or without a context, to one shape."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

from tierline.capabilities.function_tools import call_sync_or_async
from tierline.core.context import Context, InstructionsFunction, OutputValidator
from tierline.core.errors import UsageError
from tierline.core.type_variables import DepsT, OutputT

T = TypeVar("T")
MaybeAwaitable: TypeAlias = Awaitable[T] | T
Instructions = str | Callable[[Context[DepsT]], MaybeAwaitable[str | None]] | Callable[[], MaybeAwaitable[str | None]]
Validator = (
    Callable[[Context[DepsT], OutputT], MaybeAwaitable[OutputT | None]]
    | Callable[[OutputT], MaybeAwaitable[OutputT | None]]
)


def as_instructions_function(function: Callable[..., Any]) -> InstructionsFunction:
    parameters = _required_parameters(function, "instructions")
    if len(parameters) > 1:
        raise TypeError("A function that gives instructions takes a Context, or nothing.")

    async def instructions(ctx: Context) -> str:
        text = await call_sync_or_async(function if parameters else lambda _: function(), ctx)
        if not isinstance(text, str | None):
            raise UsageError(f"The function that gives the instructions must return text, not {text!r:.60}.")
        return (text or "").strip()

    return instructions


def as_validator(function: Callable[..., Any]) -> OutputValidator:
    parameters = _required_parameters(function, "Each validator")
    if len(parameters) not in (1, 2) or parameters[-1] in ("ctx", "context"):
        raise TypeError("A validator takes the answer, or a Context and then the answer.")

    async def validate(ctx: Context, answer: Any) -> Any:
        returned = await call_sync_or_async(partial(function, ctx) if len(parameters) == 2 else function, answer)
        if isinstance(returned, bool) and not isinstance(answer, bool):
            raise UsageError(f"A validator returned {returned}. It must return the answer, or raise Retry.")
        return answer if returned is None else returned

    return validate


def _required_parameters(function: object, what: str) -> list[str]:
    if not callable(function):
        raise TypeError(f"{what} must be a function, not {function!r:.60}.")
    parameters = inspect.signature(function).parameters.values()
    by_position = (one for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD))
    return [one.name for one in by_position if one.default is one.empty]
