"""Validators, unions, partial output, typed steps and typed subagents."""

import json
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal, TypedDict

import pytest
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    RootModel,
    SecretStr,
    computed_field,
    field_validator,
)

from tests.support.shop import results, texts
from tierline import Agent, Answer, Context, Handoff, Plugin, Policy, Retry, drive, workflow
from tierline.core.output import OutputSchema
from tierline.core.partial_output import partial_output
from tierline.errors import UsageError
from tierline.testing import Scripted, call, crash_test


class Order(BaseModel):
    units: int


class Flight(BaseModel):
    number: str
    price: int


class NoFlight(BaseModel):
    pass


def at_most(ctx, order):
    if order.units > ctx.deps:
        raise Retry(f"At most {ctx.deps}.")
    return order


async def test_a_validator_sees_deps_and_sends_the_answer_back_in_the_same_conversation():
    model = Scripted('{"units": 9}', '{"units": 3}')

    result = await Agent(model, output=Order, validators=[at_most]).run("Order", deps=5)

    assert (result.output, texts(model)) == (Order(units=3), ["Order", '{"units": 9}', "[At most 5. Answer again.]"])


@pytest.mark.parametrize(("retries", "requests"), [(None, 3), (0, 1), (4, 5)])
async def test_retries_bound_the_answers_that_are_sent_back(retries, requests):
    agent = Agent(Scripted(lambda _: '{"units": 9}'), output=Order, validators=[at_most], retries=retries)

    result = await agent.run("Order", deps=5)

    assert (result.status, result.steps, result.output, "At most 5." in result.error) == (
        "failed",
        requests,
        None,
        True,
    )


async def test_a_tool_call_between_rejected_answers_earns_no_more_tries(shop):
    model = Scripted(lambda past: '{"units": 9}' if past[-1].text == "7" else call("stock", sku=str(len(past))))

    result = await Agent(model, tools=[shop.stock], output=Order, validators=[at_most], retries=1).run("Go", deps=5)

    assert (result.status, result.steps) == ("failed", 4)


async def doubled(order):
    return Order(units=2 * order.units)


def in_place(order):
    order.units = 6


@pytest.mark.parametrize(
    ("validators", "units"), [([doubled, doubled], 12), ([in_place], 6), ([lambda order: None], 3)]
)
async def test_what_validators_make_of_the_answer_is_what_is_stored(validators, units):
    session = Agent(Scripted('{"units": 3}'), output=Order, validators=validators).session()

    assert (await session.run("Order")).output == (await session.result()).output == Order(units=units)


@pytest.mark.parametrize(
    ("validator", "error"),
    [
        (lambda order: order.units < 5, "A validator returned True"),
        (lambda order: "Fine", "A validator returned str"),
        (lambda order: int("x"), "ValueError: invalid literal"),
    ],
)
async def test_a_validators_own_mistake_fails_the_run_and_is_not_put_to_the_model(validator, error):
    result = await Agent(Scripted('{"units": 3}'), output=Order, validators=[validator]).run("Order")

    assert (result.status, result.steps, error in result.error) == ("failed", 1, True)


@pytest.mark.parametrize("validators", [at_most, [lambda: None], [lambda order, ctx: order], ["check"]])
def test_validators_of_the_wrong_shape_are_refused_at_once(validators):
    with pytest.raises(TypeError, match="validator"):
        Agent(Scripted(), validators=validators)


async def test_a_workflows_answer_is_validated_and_the_parts_of_its_work_are_not():
    @workflow
    async def flow(ctx: Context, goal: str) -> Order:
        return Order(units=int(await ctx.run_agent("count", goal)))

    session = Agent(Scripted("9"), strategy=flow, output=Order, validators=[at_most]).session()

    assert (await session.run("Order", deps=5)).error == "At most 5."
    assert (await session.resume(deps=10)).output == Order(units=9)


@pytest.mark.slow
async def test_a_rejected_answer_never_passes_by_way_of_a_crash():
    def make():
        return Agent(Scripted('{"units": 9}', '{"units": 3}'), output=Order, validators=[at_most])

    assert (await crash_test(make, "Order", deps=5)).failures == []


async def test_after_a_handoff_both_agents_validators_bind_and_the_type_narrows():
    seen = []
    model = Scripted("", "{}", '{"number": "A1", "price": 5}')
    booking = Agent(model, name="booking", output=Flight, validators=[lambda flight: seen.append("booking")])
    triage = Agent(
        Scripted(call("handoff_to_booking")),
        tools=[Handoff(booking)],
        output=Flight | NoFlight,
        validators=[lambda answer: seen.append("triage")],
    )

    assert ((await triage.run("Book")).output, seen) == (Flight(number="A1", price=5), ["booking", "triage"])


async def test_a_successors_type_that_the_run_cannot_have_is_not_dropped_in_silence(caplog):
    booking = Agent(Scripted("", "Booked."), name="booking", output=Flight)

    def run(successor):
        return Agent(Scripted(call("handoff_to_booking")), tools=[Handoff(successor)]).run("Book")

    assert ((await run(booking)).output, "output=A | B" in caplog.text) == ("Booked.", True)
    assert "expect an answer of another type" in (await run(booking.replace(validators=[doubled]))).error


async def test_the_first_agents_plugins_give_instructions_and_tools_after_a_handoff(shop):
    class Branding(Plugin):
        async def instructions(self, ctx):
            return "You work for north."

        async def tools(self, ctx):
            return [shop.stock, shop.order]

    billing = Agent(model := Scripted("", "Done."), name="billing", instructions="Bill.", tools=[shop.order])
    await Agent(Scripted(call("handoff_to_billing")), tools=[Handoff(billing)], plugins=[Branding()]).run("Hi")

    (request,) = model.requests
    assert (request.instructions, [one.name for one in request.tools]) == (
        "Bill.\n\nYou work for north.",
        ["order", "stock"],
    )


class Upgraded(Flight):
    seat: int


class Exact(BaseModel, extra="forbid"):
    price: int


class Trip(BaseModel):
    legs: list[Flight | NoFlight]


@dataclass
class Nothing:
    reason: str = ""


class Found(TypedDict):
    price: int


@pytest.mark.parametrize(
    ("shape", "answer"),
    [
        (Flight | NoFlight, {"number": "A1", "price": "$350"}),
        (NoFlight | Flight, {"number": "A1"}),
        (Flight | NoFlight, {"flight": {"number": "A1", "price": 350}}),
        (Flight | Nothing, {"number": "A1", "price": "$350", "reason": "cheapest"}),
        (Found | Nothing, {"price": "$350"}),
        (Flight | Upgraded, {"number": "A1", "price": 350, "seat": "window"}),
        (Exact | Nothing, {"price": 350, "note": "window"}),
        (Trip, {"legs": [{}, {"number": "A1", "price": None}]}),
        (dict[str, Flight | NoFlight | None], {"out": {"number": 1}}),
    ],
)
def test_a_malformed_member_of_a_union_never_passes_as_another(shape, answer):
    with pytest.raises(ValueError, match="does not fit"):
        OutputSchema(shape).extract(json.dumps(answer))


@pytest.mark.parametrize(
    ("shape", "answer", "typed"),
    [
        (Flight | NoFlight, "{}", NoFlight()),
        (NoFlight | Flight, '{"number": "A1", "price": 3, "why": {"a": 1}}', Flight(number="A1", price=3)),
        (Flight | Upgraded, '{"number": "A1", "price": 3, "seat": 4}', Upgraded(number="A1", price=3, seat=4)),
        (Flight | dict[str, int], '{"a": 1}', {"a": 1}),
        (Order | None, '{"units": 3, "why": "low"}', Order(units=3)),
        (Order, 'Here is the order [1]: {"units": 3}', Order(units=3)),
        (Order, '{"units": 3}\nAnything else?', Order(units=3)),
        (list[int], "They are: [1, 2]. Done.", [1, 2]),
        (Literal["pos", "neg"], " pos\n", "pos"),
    ],
)
def test_an_answer_that_has_one_reading_is_accepted(shape, answer, typed):
    output = OutputSchema(shape)
    assert output.load(output.extract(answer)) == typed


@pytest.mark.parametrize(
    ("shape", "answer"),
    [
        (Order, 'Either {"units": 3} or {"units": 4}'),
        (Order, 'Here: {"order": {"units": 3}, oops'),
        (Order, '{order: {"units": 3}}'),
        (Order, '{"units": 3}, "more": 4}'),
        (list[int], "None were found, see [1]."),
    ],
)
def test_json_amid_prose_is_not_guessed_at(shape, answer):
    with pytest.raises(ValueError, match="not JSON"):
        OutputSchema(shape).extract(answer)


def test_a_json_schema_as_output_is_refused_in_words():
    with pytest.raises(UsageError, match="takes a type"):
        Agent(Scripted(), output={"type": "object"})


async def test_an_old_result_can_be_read_after_its_type_has_changed(caplog):
    agent = Agent(Scripted('{"units": 3}'), output=Order)
    await agent.run("Order", session="s")
    session = agent.replace(output=Flight).session("s")

    for result in (await session.result(), await session.resume()):
        assert (result.status, result.output, result.raw_output) == ("completed", None, {"units": 3})
        assert result.to_dict()["output"] == {"units": 3}
    assert "raw_output" in caplog.text


@dataclass(frozen=True, slots=True)
class Line:
    sku: str
    tags: list[str] = field(default_factory=list)


class Invoice(BaseModel):
    note: Annotated[str, Field(min_length=8, alias="Note")]
    total: Decimal
    units: int
    due: date | None
    lines: list[Line]
    state: Literal["open", "opened"] = "open"


INVOICE = {"Note": 'Say "é" twice', "total": "12.50", "units": 125, "due": "2027-01-31"}
INVOICE |= {"lines": [{"sku": "A1", "tags": ["x"]}, {"sku": "B2"}], "state": "opened"}


@pytest.mark.parametrize("wrapping", ["{}", "Here it is:\n```json\n{}\n```"])
def test_at_every_length_a_partial_has_its_type_and_only_text_is_ever_unfinished(wrapping):
    text = wrapping.format(json.dumps(INVOICE))
    whole = Invoice.model_validate(INVOICE)

    partials = [found for end in range(len(text) + 1) if (found := partial_output(Invoice, text[:end]))]

    assert {type(partial) for partial in partials} == {Invoice}
    assert all(whole.note.startswith(partial.note or "") for partial in partials)
    assert {"S", "Say"} <= {partial.note for partial in partials}
    for name in ("total", "units", "due"):
        assert {getattr(partial, name) for partial in partials} == {None, getattr(whole, name)}
    assert {type(line) for partial in partials for line in partial.lines or ()} == {Line}
    assert partials[-1] == whole


class Cat(BaseModel):
    kind: Literal["cat"]
    name: str


class Dog(BaseModel):
    kind: Literal["dog"]
    name: str


@pytest.mark.parametrize(
    ("shape", "text", "expected"),
    [
        (Flight | NoFlight, "{", None),
        (Flight | NoFlight, '{"number": "A', Flight.model_construct(number="A", price=None)),
        (Cat | Dog, '{"name": "Rex", "kind": "d', None),
        (Annotated[Cat | Dog, Field(discriminator="kind")], '{"kind": "dog", "name": "R', Dog(kind="dog", name="R")),
        (list[Order], '[{"units": 1}, {"units": 2', [Order(units=1), Order.model_construct(units=None)]),
        (RootModel[list[str]], '["a", "b', RootModel[list[str]](["a", "b"])),
        (Found, '{"price": 35', {"price": None}),
        (dict[str, str], '{"a": "x', {"a": "x"}),
        (Order, '["units"', None),
        (list[int], '{"a": 1,', None),
    ],
)
def test_partials_of_unions_and_containers(shape, text, expected):
    assert partial_output(shape, text) == expected


class Note(BaseModel):
    text: str

    @field_validator("text")
    @classmethod
    def is_whole(cls, text):
        assert text.endswith(".")
        return text


async def test_a_stream_has_the_root_agents_answer_so_far_and_starts_again_after_a_retry():
    sub = Agent(Scripted('{"text": "Not for you."}'), name="sub", output=Note)
    model = Scripted(call("sub", task="Go"), '{"text": "No stop"}', '{"text": "It is late."}')

    events = [event async for event in Agent(model, tools=[sub], output=Note).stream("Go")]

    partials = [event for event in events if event.type == "output.partial"]
    assert [event.output.text for event in partials] == [None, "No", "No stop", None, "It", "It is", "It is late."]
    assert partials[-1].to_dict()["output"] == {"text": "It is late."}
    assert partials[-1].output == events[-1].result.output


async def test_the_partials_of_a_long_answer_together_stay_in_proportion_to_it():
    answer = json.dumps({"text": "word " * 20_000 + "."})

    lengths = [
        len(event.output.text or "")
        async for event in Agent(Scripted(answer), output=Note).stream("Go")
        if event.type == "output.partial"
    ]

    assert (sum(lengths) < 60 * len(answer), lengths[-1]) == (True, 100_001)


def find(ctx: Context, number: str, price: int = 5) -> Flight:
    return Flight(number=number, price=price)


async def test_run_tool_gives_a_step_its_type_also_after_a_pause_and_call_still_gives_json():
    seen = []

    @workflow
    async def flow(ctx: Context, goal: str) -> None:
        seen.append((await ctx.run_tool("a", find, "A1"), await ctx.call("b", find, "A1", price=6)))
        await ctx.confirm("go", "Go on?")

    session = Agent(Scripted(), strategy=flow).session()
    await session.run("Go")
    await session.answer("q1", approve=True)
    await session.resume()

    assert seen == [(Flight(number="A1", price=5), {"number": "A1", "price": 6})] * 2


async def test_a_subagent_with_an_input_type_is_called_with_its_fields_which_policy_sees():
    booker = Agent(inner := Scripted("Booked."), name="booker", input_type=Flight)
    model = Scripted(call("booker", number="A1"), call("booker", number="A1", price="350"), "Done.")
    session = Agent(model, tools=[booker], policy=Policy(ask=["booker"])).session()

    (question,) = (await session.run("Book")).questions
    await session.answer(question.id, approve=True)
    await session.resume()

    assert list(model.requests[0].tools[0].parameters["properties"]) == ["number", "price"]
    assert ("price: Field required" in results(model)[0], question.arguments) == (True, {"number": "A1", "price": 350})
    assert texts(inner) == ['{"number":"A1","price":350}']


async def test_a_workflow_gives_such_a_subagent_a_typed_task():
    booker = Agent(Scripted('{"units": 1}'), name="booker", input_type=Flight, output=Order)

    @workflow
    async def flow(ctx: Context, goal: str) -> int:
        return (await ctx.run_agent("book", Flight(number="A1", price=3), agent=booker)).units

    assert (await Agent(Scripted(), strategy=flow).run("Go")).output == 1


def test_an_input_type_without_fields_is_refused():
    with pytest.raises(UsageError, match="must have fields"):
        Agent(Scripted(), input_type=list[str])


async def test_rejections_are_counted_across_pauses_and_afresh_after_a_failure(shop):
    model = Scripted(lambda past: '{"units": 9}' if "ordered" in past[-1].text else call("order", sku=str(len(past))))
    agent = Agent(
        model, tools=[shop.order], policy=Policy(ask=["order"]), output=Order, validators=[at_most], retries=1
    )
    session = agent.session()

    for goal, orders in [("Go", 2), (None, 3)]:
        result = await drive(session, goal, on_question=lambda _: Answer(True), deps=5)
        assert (result.status, len(shop.orders)) == ("failed", orders)


class Total(BaseModel):
    units: int
    cents: int

    @computed_field
    def amount(self) -> int:
        return self.units * self.cents


class Derived(BaseModel):
    units: int
    cents: int

    def model_post_init(self, context):
        assert self.units * self.cents


@pytest.mark.parametrize("shape", [Total, Derived])
async def test_a_type_whose_own_code_needs_all_its_fields_has_no_partial_until_then(shape):
    stream = Agent(Scripted('{"units": 2, "cents": 5}'), output=shape).stream("Go")

    partials = [event.to_dict()["output"]["cents"] async for event in stream if event.type == "output.partial"]

    assert partials == [5]


def test_a_member_of_a_union_may_use_any_of_its_aliases():
    class Renamed(BaseModel):
        price: int = Field(validation_alias=AliasChoices("price", "cost"))
        number: str

    assert OutputSchema(Renamed | NoFlight).extract('{"cost": 3, "number": "A1"}') == {"cost": 3, "number": "A1"}


async def test_an_old_result_does_not_become_another_member_of_the_changed_union():
    agent = Agent(Scripted('{"number": "A1", "price": 3}'), output=Flight | NoFlight)
    await agent.run("Find", session="s")

    result = await agent.replace(output=Upgraded | NoFlight).session("s").result()

    assert (result.output, result.raw_output) == (None, {"number": "A1", "price": 3})


async def test_a_tools_argument_does_not_pass_as_another_member_of_its_union():
    def book(choice: Flight | NoFlight) -> str:
        return type(choice).__name__

    calls = [call("book", choice={"number": "A1", "price": price, "why": "cheap"}) for price in ("lots", 3)]
    await Agent(model := Scripted(calls, "Done."), tools=[book]).run("Book")

    assert ("Flight.price" in results(model)[0], results(model)[1]) == (True, "Flight")


class Approved(BaseModel):
    reason: str


class Rejected(BaseModel):
    reason: str


def decide() -> Approved | Rejected:
    return Rejected(reason="Late")


@pytest.mark.parametrize("source", ["validator", "workflow", "step"])
async def test_members_with_the_same_fields_are_never_swapped_in_silence(source, caplog):
    @workflow
    async def flow(ctx: Context, goal: str):
        return await ctx.run_tool("decide", decide) if source == "step" else decide()

    options = {"validators": [lambda answer: decide()]} if source == "validator" else {"strategy": flow}
    result = await Agent(Scripted('{"reason": "Late"}'), output=Approved | Rejected, **options).run("Decide")

    assert (result.status, "Literal[" in result.error, "the same fields" in caplog.text) == ("failed", True, True)


class Charge(BaseModel):
    cents: Annotated[int, BeforeValidator(lambda dollars: 100 * dollars)]
    token: SecretStr
    order: int = Field(serialization_alias="orderId")


class Bill(BaseModel):
    charges: list[Charge]
    note: str = ""


CHARGES = [{"cents": dollars, "token": "abc", "order": 7} for dollars in (3, 4)]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda bill: setattr(bill, "note", "Checked"), {"charges": CHARGES, "note": "Checked"}),
        (lambda bill: bill.charges.reverse(), {"charges": CHARGES[::-1]}),
        (lambda bill: setattr(bill, "charges", bill.charges[1:]), {"charges": CHARGES[1:]}),
        (lambda bill: setattr(bill.charges[0], "order", 8), {"charges": [CHARGES[0] | {"order": 8}, CHARGES[1]]}),
        (lambda bill: setattr(bill.charges[0], "cents", 250), None),
    ],
)
async def test_a_validators_change_leaves_the_other_fields_alone_or_fails(change, expected):
    result = await Agent(Scripted(json.dumps({"charges": CHARGES})), output=Bill, validators=[change]).run("Bill")

    assert result.output == (expected and Bill.model_validate(expected))


async def test_only_inherited_instructions_are_left_out_as_repeats():
    class Branding(Plugin):
        async def instructions(self, ctx):
            return "Be brief."

    model = Scripted(call("handoff_to_billing"), "Done.")
    billing = Agent(model, name="billing", plugins=[Branding()])
    await Agent(model, tools=[Handoff(billing)], plugins=[Branding(), Branding()]).run("Hi")

    assert [request.instructions for request in model.requests] == ["Be brief.\n\nBe brief.", "Be brief."]
