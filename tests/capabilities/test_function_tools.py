import asyncio
import contextvars
import datetime
import functools
import threading
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field

from tierline import Context, ToolError, tool
from tierline.capabilities.function_tools import to_tool
from tierline.core.function_schema import read_docstring


class Line(BaseModel):
    sku: str
    units: int = Field(1, gt=0)


def order(ctx: "Context", lines: "list[Line]", by: datetime.date, speed: Literal["slow", "fast"] = "slow"):
    """Place an order.

    Args:
        lines: What to
            order.
    """
    return ctx, lines, by, speed


def test_the_schema_comes_from_the_signature_and_the_docstring():
    made = to_tool(order)
    assert (made.name, made.spec.description, made.effect) == ("order", "Place an order.", "write")
    line = {"sku": {"type": "string"}, "units": {"default": 1, "exclusiveMinimum": 0, "type": "integer"}}
    assert made.spec.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["lines", "by"],
        "properties": {
            "lines": {"type": "array", "items": {"$ref": "#/$defs/Line"}, "description": "What to order."},
            "by": {"type": "string", "format": "date"},
            "speed": {"type": "string", "enum": ["slow", "fast"], "default": "slow"},
        },
        "$defs": {"Line": {"type": "object", "properties": line, "required": ["sku"]}},
    }


async def test_arguments_are_shown_in_their_normal_form_and_arrive_as_their_types():
    invocation = to_tool(order).bind({"lines": [{"sku": "A", "units": "3"}], "by": "2026-03-01"})
    assert invocation.arguments == {"lines": [{"sku": "A", "units": 3}], "by": "2026-03-01"}
    assert await invocation.run("ctx") == ("ctx", [Line(sku="A", units=3)], datetime.date(2026, 3, 1), "slow")


def test_a_model_cannot_supply_the_context_or_break_a_constraint():
    with pytest.raises(ToolError, match=r"lines\.0\.units: Input should be greater than 0; ctx: Extra inputs"):
        to_tool(order).bind({"ctx": 1, "lines": [{"sku": "A", "units": 0}], "by": "2026-03-01"})


async def test_validation_is_applied_once():
    def pay(cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]):
        return cents

    invocation = to_tool(pay).bind({"cents": 3})
    assert (invocation.arguments, await invocation.run(None)) == ({"cents": 300}, 300)


async def test_any_parameter_name_and_kind_works():
    def odd(json: str, /, model_config, *, _private: int = Field(4, description="Hidden.", le=5), p0: int = 0):
        return json, model_config, _private, p0

    made = to_tool(odd)
    assert made.spec.parameters["properties"]["_private"]["description"] == "Hidden."
    assert await made.bind({"json": "j", "model_config": [1], "p0": 2}).run(None) == ("j", [1], 4, 2)


async def test_methods_partials_callable_objects_and_wrapped_functions_are_tools():
    class Account:
        balance = 5

        def check(self):
            return f"checked {self.balance}"

        @tool(reconcile=check)
        def add(self, n: int):
            return self.balance + n

        async def __call__(self, n: int):
            return n

    async def send(to: str, n: int):
        return to

    @functools.wraps(send)
    def logged(*args, **named):
        return send(*args, **named)

    added = to_tool(Account().add).bind({"n": 1})
    fixed = to_tool(functools.partial(send, to="me"))
    assert (await added.run(None), await added.reconcile(None), Account().add(2)) == (6, "checked 5", 7)
    assert (list(fixed.spec.parameters["properties"]), await fixed.bind({"n": 1}).run(None)) == (["n"], "me")
    assert await to_tool(Account()).bind({"n": 1}).run(None) == 1
    assert await to_tool(logged).bind({"to": "you", "n": 1}).run(None) == "you"


async def test_sync_tools_run_side_by_side_with_the_callers_context_variables():
    meeting, tenant = threading.Barrier(40), contextvars.ContextVar("tenant")

    def wait():
        meeting.wait(30)
        return tenant.get()

    tenant.set("t1")
    assert await asyncio.gather(*(to_tool(wait).bind({}).run(None) for _ in range(40))) == ["t1"] * 40


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    sku (str): The code: see\n        the label.\n\n    units: How many.\n    other: No parameter.",
        "Parameters\n----------\nsku : str\n    The code: see\n    the label.\nunits : int, optional\n    How many.",
        ":param str sku: The code: see\n    the label.\n:param units: How many.\n:type units: int",
    ],
    ids=["google", "numpy", "sphinx"],
)
@pytest.mark.parametrize("ending", ["", "\n\nReturns\n-------\nA receipt."])
def test_docstring_styles(section, ending):
    assert read_docstring(f"Order.\n\n{section}{ending}", ["sku", "units"]) == (
        f"Order.{ending}",
        {"sku": "The code: see the label.", "units": "How many."},
    )


def spread(*items): ...
def connect(lock: threading.Event): ...
def later(item: "Missing"): ...  # noqa: F821
def lines():
    yield 1


@pytest.mark.parametrize(
    ("function", "options", "complaint"),
    [
        (spread, {}, "each parameter by name"),
        (connect, {}, "Pass such objects in `deps`"),
        (later, {}, "cannot be found"),
        (lines, {}, "is a generator"),
        (order, {"effect": "reads"}, "must be one of"),
        (order, {"effect": "composite"}, "must be an async function"),
        (order, {"timeout": 0}, "more than 0 seconds"),
        (order, {"name": "place order"}, "cannot be the name"),
        (order, {"attempts": 3}, "no option 'attempts'"),
        (order, {"reconcile": lambda id: None}, "takes id, which order does not"),
        (order, {"effect": "read", "reconcile": lambda: None}, "Only a write"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_refused_with_the_reason(function, options, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        to_tool(tool(function, **options))
