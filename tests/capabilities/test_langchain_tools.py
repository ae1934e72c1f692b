import threading
from typing import Annotated

import pytest
from langchain_core import tools as lc
from pydantic import BaseModel

from tests.support.tool_runs import run_calls
from tierline import Context
from tierline.errors import UsageError
from tierline.testing import call
from tierline.tools import from_langchain


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


class Line(BaseModel):
    sku: str


@lc.tool
def order(line: Line, note: str = None) -> dict:  # noqa: RUF013
    """Order stock."""
    return {"sku": line.sku, "note": note, "thread": threading.current_thread().name}


@lc.tool
async def stock(sku: str) -> int:
    """Count the units."""
    return 7


class SyncOnly(lc.BaseTool):
    name: str = "stock"
    description: str = "Count the units."

    def _run(self, sku: str, run_manager=None):
        return 7

    async def _arun(self, sku: str):
        raise NotImplementedError


class AsyncOnly(SyncOnly):
    def _run(self, sku: str):
        raise NotImplementedError

    async def _arun(self, sku: str):
        return 7


SCHEMA = {"type": "object", "properties": {"sku": {"type": "string"}, "units": {"default": 7}}, "required": ["sku"]}
WITH_DICT = lc.StructuredTool(name="stock", description="Count.", args_schema=SCHEMA, func=lambda sku, units: units)
WITH_ARTIFACT = lc.tool("stock", description="Count.", response_format="content_and_artifact")(
    lambda sku: (7, object())
)


async def test_a_decorated_function_is_a_write_that_gets_typed_arguments_on_a_thread():
    made = from_langchain(order)

    ended = await run_calls([made], call("order", line={"sku": "A"}), call("order", line={}))

    assert (made.effect, made.spec.description) == ("write", "Order stock.")
    assert ended == [
        ("ok", {"sku": "A", "note": None, "thread": "tierline"}),
        ("error", "The arguments do not fit order: line: 'sku' is a required property."),
    ]


@pytest.mark.parametrize("tool", [stock, SyncOnly(), AsyncOnly(), WITH_DICT, WITH_ARTIFACT])
async def test_each_kind_of_tool_runs(tool):
    assert await run_calls([from_langchain(tool, effect="read")], call("stock", sku="A")) == [("ok", 7)]


async def test_a_tool_with_a_single_input_and_a_name_with_spaces_runs():
    made = from_langchain(lc.Tool("Shout it", lambda text: text.upper(), "Shout."))

    assert await run_calls([made], call(made.name, tool_input="hi")) == [("ok", "HI")]


@lc.tool
def orders(type: str, customer: Annotated[str, lc.InjectedToolArg], key: Annotated[str, lc.InjectedToolCallId]) -> str:
    """List orders."""
    return f"{type} {customer} {len(key)}"


async def test_injected_arguments_come_from_the_context_and_never_from_the_model():
    def customer(ctx: Context[str]):
        return ctx.deps

    made = from_langchain(orders, injected={"customer": customer})

    ended = await run_calls(
        [made], call("orders", type="tool_call"), call("orders", type="a", customer="x"), deps="north"
    )

    assert (list(made.spec.parameters["properties"]), made.needs_deps) == (["type"], True)
    assert ended == [
        ("ok", "tool_call north 32"),
        ("error", "orders has no parameter 'customer'. Its parameters are: type."),
    ]


@pytest.mark.parametrize(
    ("tool", "injected", "message"),
    [
        (orders, {}, "has the injected argument customer"),
        (orders, {"customer": "north"}, "must be a function"),
        (stock, {"sku": str}, "has no injected argument sku"),
        ([stock], {}, "call it with each tool"),
        (SyncOnly, {}, "takes an instance"),
    ],
)
def test_a_mistake_is_named_at_definition(tool, injected, message):
    with pytest.raises(UsageError, match=message):
        from_langchain(tool, injected=injected)


def failing(handler, cause):
    def pay() -> str:
        """Pay."""
        raise lc.ToolException("No money.") from cause

    return from_langchain(lc.StructuredTool.from_function(pay, handle_tool_error=handler))


@pytest.mark.parametrize(
    ("handler", "message"),
    [(False, "No money."), (True, "No money."), ("Later.", "Later."), (lambda error: f"{error}!", "No money.!")],
)
async def test_a_tool_exception_is_an_error_in_its_handlers_words(handler, message):
    assert await run_calls([failing(handler, None)], call("pay")) == [("error", message)]


async def test_a_handler_does_not_hide_a_lost_reply():
    ended = await run_calls([failing("Try again.", ConnectionResetError())], call("pay"), call("pay"))

    assert [outcome for outcome, _ in ended] == ["unknown"]


async def test_a_tool_that_is_listed_as_it_is_runs():
    assert await run_calls([stock], call("stock", sku="A")) == [("ok", 7)]
