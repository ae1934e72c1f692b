import functools
import threading

import pytest

from tests.support.tool_runs import run_calls
from tierline import Context, Policy, Rule, Tool
from tierline.errors import UsageError
from tierline.testing import call

ORDER = {
    "type": "object",
    "properties": {"sku": {"type": "string"}, "units": {"type": "integer", "minimum": 1, "default": 1}},
    "required": ["sku"],
}


def order_tool(function, schema=ORDER, **options):
    return Tool.from_schema("order", "Order stock.", schema, function, **options)


async def test_a_sync_function_runs_on_a_thread_with_defaults_and_a_context():
    def order(ctx: "Context[dict]", sku, units: "Unknown"):  # noqa: F821
        return [ctx.deps["shop"], sku, units, threading.current_thread() is threading.main_thread()]

    made = order_tool(order)

    assert (made.effect, made.needs_deps, made.spec.parameters) == ("write", True, ORDER)
    assert await run_calls([made], call("order", sku="A"), deps={"shop": "north"}) == [("ok", ["north", "A", 1, False])]


async def test_an_async_function_gets_nested_defaults_that_it_cannot_spoil():
    line = {"type": "object", "properties": {"tags": {"type": "array", "default": []}}}
    schema = {"properties": {"lines": {"type": "array", "items": {"$ref": "#/$defs/Line"}}}, "$defs": {"Line": line}}

    async def order(**arguments):
        arguments["lines"][0]["tags"].append("seen")
        return arguments

    ended = await run_calls([order_tool(order, schema)], *[call("order", lines=[{}])] * 2)

    assert ended == [("ok", {"lines": [{"tags": ["seen"]}]})] * 2


async def test_bad_arguments_go_back_to_the_model_before_anyone_is_asked():
    ended = await run_calls([order_tool(dict)], call("order", sku="A", units=0), policy=Policy(ask=["order"]))

    assert ended == [("error", "The arguments do not fit order: units: 0 is less than the minimum of 1.")]


async def test_policy_sees_the_default_that_the_function_gets():
    policy = Policy(rules=[Rule("deny", tool="order", when="units == 1")])

    ended = await run_calls([order_tool(dict)], call("order", sku="A"), call("order", sku="A", units=2), policy=policy)

    assert [outcome for outcome, _ in ended] == ["denied", "ok"]


@pytest.mark.parametrize(
    ("function", "schema"),
    [
        (lambda sku, units, admin=False: admin, ORDER),
        (lambda **arguments: arguments, ORDER),
        (lambda admin=False, **arguments: admin, ORDER | {"additionalProperties": True}),
        (functools.partial(lambda **arguments: arguments, admin=False), ORDER | {"additionalProperties": True}),
    ],
)
async def test_a_model_cannot_set_what_the_schema_does_not_offer(function, schema):
    ended = await run_calls([order_tool(function, schema)], call("order", sku="A", admin=True))

    assert ended == [("error", "order has no parameter 'admin'. Its parameters are: sku, units.")]


async def test_an_open_schema_passes_on_any_argument():
    assert await run_calls([order_tool(dict, {"type": "object"})], call("order", a=1)) == [("ok", {"a": 1})]


async def test_a_schema_that_cannot_be_applied_lets_nothing_through():
    looping = {"type": "object", "properties": {"sku": {"$ref": "#/properties/sku"}}}

    ((outcome, message),) = await run_calls([order_tool(dict, looping)], call("order", sku="A"))

    assert (outcome, "cannot be applied" in message) == ("error", True)


def test_the_options_of_tool_apply():
    made = order_tool(dict, effect="read", timeout=5, concurrent=True, private=True)

    assert (made.effect, made.timeout, made.concurrent, made.labels) == ("read", 5, True, {"private"})
    with pytest.raises(TypeError, match="no option 'efect'"):
        order_tool(dict, efect="read")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda args: args, r"write \*\*args"),
        (lambda ctx, sku, units: 1, "annotate the parameter with Context"),
        (lambda sku: 1, "has units, which its function does not take"),
        (lambda *args: 1, "has sku, which its function does not take"),
        (functools.partial(lambda sku, units: 1, units=2), "has units, which its function gets otherwise"),
        ("order", "must be callable"),
    ],
)
def test_a_function_that_does_not_fit_is_refused_at_definition(function, message):
    with pytest.raises(UsageError, match=message):
        order_tool(function)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"sku": {"type": "string"}}}, "needs sku, which the schema lets a model leave out"),
        ({"properties": {"sku": {"type": "strng"}}}, r"not valid at \$.properties.sku.type"),
        ({"properties": {"sku": {"pattern": "("}}}, "has the pattern"),
        ({"properties": {"sku": {"$ref": "http://127.0.0.1:1/sku.json"}}}, "Nothing is fetched"),
        ({"properties": {"sku": {"$ref": "#/$defs/Gone"}}}, "not a part of it"),
        ({"sku": {"type": "string"}}, "must describe an object"),
        ({"type": "string"}, "must describe an object"),
        ("{}", "as a dict"),
    ],
)
def test_a_bad_schema_is_refused_at_definition(schema, message):
    with pytest.raises(UsageError, match=message):
        order_tool(lambda sku: sku, schema)
