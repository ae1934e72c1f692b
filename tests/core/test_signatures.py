"""Tools as people write them. Every annotation in this module is only text."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import typing
from typing import TYPE_CHECKING, Annotated, Any, Generic, NamedTuple, NotRequired, TypedDict, TypeVar

import pytest
from pydantic import BaseModel, Field, TypeAdapter
from typing_extensions import Doc

from tierline import Context, ToolError, tool
from tierline.capabilities.function_tools import to_tool
from tierline.core.errors import UsageError
from tierline.core.function_schema import result_loader
from tierline.core.json_values import to_json_value
from tierline.core.typed_dicts import backport_typed_dicts

if TYPE_CHECKING:
    from sqlite3 import Connection

T = TypeVar("T")


def weather(key: str, city: str, days: int = 1) -> str:
    """The weather.

    Args:
        city: Its name.
    """
    return f"{key} {city}"


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **named):
        return function(*args, **named)

    return wrapper


def supplying_key(function):
    @functools.wraps(function)
    def wrapper(city, days=1):
        return function("K", city, days)

    return wrapper


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(weather, "K"),
        functools.partial(tool(weather), key="K"),
        functools.update_wrapper(functools.partial(weather, "K"), weather),
        functools.update_wrapper(functools.partial(weather, key="K"), weather),
        functools.partial(functools.update_wrapper(functools.partial(weather, key="K"), weather)),
        passing_on(functools.update_wrapper(functools.partial(weather, "K"), weather)),
        functools.partial(functools.cache(weather), "K"),
        supplying_key(weather),
    ],
)
async def test_what_a_partial_or_a_wrapper_supplies_is_not_offered(function):
    made = to_tool(function)
    offered = {"city": {"type": "string", "description": "Its name."}, "days": {"type": "integer", "default": 1}}
    assert (made.name, made.spec.description, made.spec.parameters["properties"]) == (
        "weather",
        "The weather.",
        offered,
    )
    assert await made.bind({"city": "Oslo"}).run(None) == "K Oslo"


def test_a_partial_may_have_a_name_and_a_docstring_of_its_own():
    named = functools.partial(weather, key="K")
    named.__name__ = "europe"
    named.__doc__ = "In Europe."
    spec = to_tool(named).spec
    assert (spec.name, spec.description) == ("europe", "In Europe.")
    assert spec.parameters["properties"]["city"]["description"] == "Its name."


def test_a_callable_object_is_described_by_its_class_if_its_call_is_not():
    class Search:
        """Search the catalogue."""

        def __call__(self): ...

    class Exact(Search):
        """A class."""

        def __call__(self):
            """Search exactly."""

    @dataclasses.dataclass
    class Bare:
        def __call__(self): ...

    descriptions = [to_tool(kind()).spec.description for kind in (Search, Exact, Bare)]
    assert descriptions == ["Search the catalogue.", "Search exactly.", ""]


async def test_annotations_give_descriptions_and_fields_give_defaults():
    def find(
        a: Annotated[str, "Text."],
        b: Annotated[str, Doc("Doc.")] | None = None,
        c: Annotated[int, Field(description="Field."), "A note."] = 1,
        d: list[int] = Field(default_factory=list, description="Default."),  # noqa: B008
        *,
        e: Annotated[int, Field(default=4, description="Inside.")],
    ):
        return a, b, c, d, e

    made = to_tool(find)
    descriptions = [each["description"] for each in made.spec.parameters["properties"].values()]
    assert descriptions == ["Text.", "Doc.", "Field.", "Default.", "Inside."]
    assert await made.bind({"a": "a"}).run(None) == ("a", None, 1, [], 4)


class Part(TypedDict):
    """A part."""

    made: datetime.date
    parts: NotRequired[list[Part]]


class Box(TypedDict, Generic[T], total=False):
    item: T


async def test_typed_dicts_may_be_nested_generic_and_recursive():
    def pack(box: Box[Part] | None, spare: typing.Optional[Annotated[Part, "Spare."]] = None):  # noqa: UP045
        return box

    made = to_tool(pack)
    day = datetime.date(2026, 3, 1)
    given = {"box": {"item": {"made": "2026-03-01", "parts": [{"made": "2026-03-01"}]}}}
    assert await made.bind(given).run(None) == {"item": {"made": day, "parts": [{"made": day}]}}
    assert made.spec.parameters["$defs"]["Part"]["description"] == "A part."
    with pytest.raises(ToolError, match=r"box\.item\.made: Field required"):
        made.bind({"box": {"item": {}}})
    assert TypeAdapter(backport_typed_dicts(dict[str, Box[int]])).validate_python({"a": {"item": "1"}}) == {
        "a": {"item": 1}
    }


async def test_the_types_of_an_enclosing_function_are_found_after_it_has_returned():
    def build(most):
        class Size(TypedDict):
            units: int

        @dataclasses.dataclass
        class Line:
            size: int

        @dataclasses.dataclass
        class Order:
            line: Line

        @tool
        def place(order: Order, size: Size, copies: Annotated[int, Field(le=most)]):
            return order.line.size + size["units"]

        return place

    made = to_tool(build(3))
    assert made.spec.parameters["properties"]["copies"]["maximum"] == 3
    assert await made.bind({"order": {"line": {"size": 1}}, "size": {"units": 2}, "copies": 1}).run(None) == 3


def test_a_parameter_whose_type_exists_only_for_type_checkers_is_refused():
    def query(db: Connection): ...

    with pytest.raises(UsageError, match="not under `if TYPE_CHECKING`"):
        to_tool(query)


def typed(ctx: Context[dict]) -> int: ...
def unresolved(ctx: Context[Connection]) -> int: ...
def optional(ctx: Context[list[Connection]] | None = None) -> int: ...
def without(ctx: Context[None]) -> int: ...
def anything(ctx: Context[Any]) -> int: ...
def plain(ctx: Context) -> int:
    return len(ctx.user)


@passing_on
def nested(ctx: Context) -> int:
    return sum(ctx.deps[key] for key in "ab")


@pytest.mark.parametrize("function", [typed, unresolved, optional, nested, without, anything, plain])
def test_a_tool_says_whether_it_needs_deps(function):
    made = to_tool(function)
    assert (made.spec.parameters["properties"], made.returns()) == ({}, {"type": "integer"})
    assert made.needs_deps == (function in (typed, unresolved, optional, nested))


class Receipt(BaseModel):
    order_id: int = Field(alias="id")


class Scan(NamedTuple):
    data: bytes


def test_a_recorded_result_is_loaded_into_the_return_type():
    @tool
    async def pay(ctx: Context[Connection]) -> tuple[Receipt, Scan, Part]: ...

    result = (Receipt(id=1), Scan(b"\xff"), {"made": datetime.date(2026, 3, 1)})
    assert result_loader(pay)(to_json_value(result)) == result


def test_a_result_stays_json_without_a_usable_return_type():
    def missing() -> Connection: ...
    def arbitrary() -> ToolError: ...

    assert [result_loader(function)([1]) for function in (lambda: 1, missing, arbitrary)] == [[1]] * 3


def test_a_result_that_does_not_fit_the_return_type_is_an_error():
    with pytest.raises(ToolError, match=r"typed did run, but .* return type: result: Input should be a valid integer"):
        result_loader(typed)("many")
