"""The type variables of the public API. Each has a default, so that a bare `Agent` or `Context` needs no arguments."""

from typing import Any

from typing_extensions import TypeVar

DepsT = TypeVar("DepsT", default=Any)
DepsT_co = TypeVar("DepsT_co", covariant=True, default=Any)
OutputT = TypeVar("OutputT", default=Any)
OutputT_co = TypeVar("OutputT_co", covariant=True, default=Any)
AnswerT = TypeVar("AnswerT", default=str)  # Of an `output=` argument. Without one, the answer is text.
# The types that come back from the journal as they went in.
JsonT = TypeVar(
    "JsonT",
    bound=str | float | list[str] | list[int] | list[float] | dict[str, str] | dict[str, int] | dict[str, float] | None,
)
