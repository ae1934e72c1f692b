import asyncio
import itertools
from typing import Annotated

import pytest
from pydantic import AfterValidator, SecretStr

from tests.support.shop import Stall, of_type, results, texts, until
from tierline import Agent, Plugin, Policy, Question, ToolCall, tool
from tierline.testing import Scripted, call

ASK = Policy(ask=["order"])


async def test_an_approval_waits_in_the_store_and_the_call_then_runs_once(shop, tmp_path):
    def session():
        model = Scripted([call("stock", sku="A"), call("order", sku="A", units="3")], "Ordered.")
        return Agent(model, tools=[shop.stock, shop.order], policy=ASK, store=tmp_path / "s.db").session("s")

    result = await session().run("Top up")
    prompt = "Policy asks before this call (ask order)."
    asked = Question("q1", "approval", "policy", "run1/turn1/call1", "order", {"sku": "A", "units": 3}, prompt)
    assert (result.status, result.questions, await session().questions()) == ("waiting", [asked], [asked])
    assert ((await session().resume()).questions, shop.orders) == ([asked], [])

    await session().answer("q1", approve=True, by="buyer")
    assert shop.orders == []

    assert (await session().resume()).output == "Ordered."
    assert (shop.lookups, shop.orders) == (["A"], [("A", 3)])
    assert [(e.actor, e.approve, e.automatic) for e in await of_type(session(), "question.answered")] == [
        ("buyer", True, False)
    ]


async def test_a_denied_tool_never_runs_and_the_strictest_rule_wins(shop):
    policy = Policy(allow=["order"], ask=["*"], deny=["ORD*"])
    session = Agent(model := Scripted(call("order", sku="A"), "No."), tools=[shop.order], policy=policy).session("s")

    assert ((await session.run("go")).status, shop.orders) == ("completed", [])
    assert results(model)[0].startswith("Error: Policy denied this call (deny ORD*)")
    assert [(event.verdict, event.rule) for event in await of_type(session, "tool.decided")] == [("deny", "deny ORD*")]


async def test_a_turns_questions_are_asked_together_and_answers_bind_by_id(shop):
    model = Scripted([call("order", sku=sku) for sku in "ABC"], "ok")
    session = Agent(model, tools=[shop.order], policy=ASK).session("s")
    ids = {question.arguments["sku"]: question.id for question in (await session.run("go")).questions}

    await session.answer(ids["C"], approve=True)
    await session.answer(ids["B"], approve=False, reason="Too dear.")
    assert ([question.id for question in (await session.resume()).questions], shop.orders) == ([ids["A"]], [])
    await session.answer(ids["A"], approve=True)
    await session.resume()

    assert shop.orders == [("A", 1), ("C", 1)]
    assert (
        results(model)[1]
        == "Error: A person denied this call, so it was not run. Do not repeat it. Their reason: Too dear."
    )


async def test_edited_arguments_run_and_the_model_is_told(shop):
    session = Agent(model := Scripted(call("order", sku="A", units=90), "ok"), tools=[shop.order], policy=ASK).session()
    await session.run("go")
    await session.answer("q1", approve=True, arguments={"sku": "A", "units": 9})
    await session.resume()

    assert shop.orders == [("A", 9)]
    assert results(model) == [
        '[A person changed the arguments to {"sku":"A","units":9}. Do not try the original ones.]\nordered 9 of A'
    ]


async def test_edited_arguments_are_validated(shop):
    session = Agent(model := Scripted(call("order", sku="A"), "ok"), tools=[shop.order], policy=ASK).session()
    await session.run("go")
    await session.answer("q1", approve=True, arguments={"sku": "A", "units": "many"})
    await session.resume()
    assert shop.orders == []
    assert "A person changed the arguments" in results(model)[0]
    assert "units: Input should be a valid integer" in results(model)[0]


@pytest.mark.parametrize("answered", [True, False])
async def test_policy_is_checked_again_on_waking(shop, answered):
    def session(policy):
        return Agent(Scripted(call("order", sku="A"), "ok"), tools=[shop.order], policy=policy).session("s")

    await session(ASK).run("go")
    if answered:
        await session(ASK).answer("q1", approve=True)
    result = await session(Policy(deny=["order"])).resume()
    assert (result.status, result.questions, shop.orders) == ("completed", [], [])


async def test_an_approval_covers_one_call_and_not_the_next_one_like_it(shop):
    session = Agent(
        Scripted(call("order", sku="A"), call("order", sku="A"), "ok"), tools=[shop.order], policy=ASK
    ).session()
    await session.run("go")
    await session.answer("q1", approve=True)
    assert ([question.id for question in (await session.resume()).questions], len(shop.orders)) == (["q2"], 1)


async def test_what_runs_is_what_the_person_saw_even_if_validation_now_reads_it_otherwise():
    days, booked = itertools.count(1), []
    day_type = Annotated[str, AfterValidator(lambda day: f"day {next(days)}" if day == "tomorrow" else day)]

    def book(day: day_type, cents: Annotated[int, AfterValidator(abs)] = 0):
        booked.append(day)

    session = Agent(Scripted(call("book", day="tomorrow"), "ok"), tools=[book], policy=Policy(ask=["book"])).session()
    assert (await session.run("go")).questions[0].arguments == {"day": "day 1"}
    await session.answer("q1", approve=True)
    assert ((await session.resume()).status, booked) == ("completed", ["day 1"])


async def test_only_the_first_of_two_answers_counts(shop):
    session = Agent(Scripted(call("order", sku="A"), "ok"), tools=[shop.order], policy=ASK).session()
    await session.run("go")

    answers = session.answer("q1", approve=False, by="one"), session.answer("q1", approve=True, by="two")
    first, second = await asyncio.gather(*answers, return_exceptions=True)

    assert (first, str(second)) == (None, "Question q1 was already answered by one.")
    assert ((await session.resume()).status, shop.orders) == ("completed", [])


@pytest.mark.parametrize(
    ("id", "answer", "complaint"),
    [
        ("q9", {"approve": True}, "has no question 'q9'"),
        ("q1", {}, "needs approve=True or approve=False"),
        ("q1", {"approve": "no"}, "needs approve=True or approve=False"),
        ("q1", {"approve": True, "value": 3}, "not a value"),
        ("q1", {"approve": False, "arguments": {"sku": "B"}}, "go with the approval"),
        ("q1", {"approve": True, "arguments": ["B"]}, "as an object"),
        ("q1", {"approve": True, "by": "a\nb"}, "printable"),
    ],
)
async def test_a_malformed_answer_is_refused_and_the_question_stays_open(shop, id, answer, complaint):
    session = Agent(Scripted(call("order", sku="A")), tools=[shop.order], policy=ASK).session()
    await session.run("go")
    with pytest.raises(ValueError, match=complaint):
        await session.answer(id, **answer)
    assert len(await session.questions()) == 1


async def test_a_new_goal_withdraws_open_questions_and_a_late_answer_is_refused(shop):
    session = Agent(model := Scripted(call("order", sku="A"), "Fine."), tools=[shop.order], policy=ASK).session()
    await session.run("Order A")

    result = await session.run("Never mind")

    assert (result.status, result.questions, shop.orders) == ("completed", [], [])
    assert texts(model)[2:] == ["Error: Cancelled and not run, because a new request replaced the run.", "Never mind"]
    with pytest.raises(ValueError, match="q1 was withdrawn"):
        await session.answer("q1", approve=True)


async def test_a_message_to_a_waiting_session_leaves_its_question_open(shop):
    session = Agent(model := Scripted(call("order", sku="A"), "ok"), tools=[shop.order], policy=ASK).session()
    await session.run("go")
    await session.send("Hurry")
    assert (await session.resume()).status == "waiting"
    await session.answer("q1", approve=True)
    await session.resume()
    assert texts(model)[2:] == ["ordered 1 of A", "Hurry"]


async def test_an_answer_given_while_reading_the_stream_lets_the_run_go_straight_on(shop):
    agent = Agent(Scripted(call("order", sku="A"), "Ordered."), tools=[shop.order], policy=ASK)
    async for event in agent.stream("go", session="s"):
        if event.type == "question.asked":
            await agent.session("s").answer(event.id, approve=True)
    assert (event.result.output, shop.orders) == ("Ordered.", [("A", 1)])


async def test_an_answer_is_acted_on_while_a_sibling_is_still_busy(shop):
    stall = Stall("read")
    order = tool(shop.order, concurrent=True)
    session = Agent(
        Scripted([call("order", sku="A"), call("stall")], "ok"), tools=[order, stall.tool], policy=ASK
    ).session()
    running = asyncio.create_task(session.run("go"))
    await stall.entered.wait()

    await session.answer("q1", approve=True)
    await until(lambda: shop.orders)

    assert (await session.result()).status == "running"
    stall.release.set()
    assert (await running).status == "completed"


@pytest.mark.parametrize("editor", ["person", "plugin"])
async def test_an_edit_leaves_the_other_arguments_as_they_were(editor):
    paid = []

    def pay(amount: Annotated[int, AfterValidator(lambda dollars: dollars * 100)], pin: SecretStr, memo: str):
        paid.append((amount, pin.get_secret_value(), memo))

    class Stamp(Plugin):
        async def prepare_call(self, ctx, call):
            return ToolCall(call.name, call.arguments | {"memo": "new"}) if editor == "plugin" else None

    model = Scripted(call("pay", amount=5, pin="1234", memo="old"), "Paid.")
    session = Agent(model, tools=[pay], plugins=[Stamp()], policy=Policy(ask=["pay"])).session()
    (question,) = (await session.run("Pay")).questions
    await session.answer(question.id, approve=True, arguments=question.arguments | {"memo": "new"})
    await session.resume()

    assert (question.arguments["amount"], paid) == (500, [(500, "1234", "new")])


async def test_a_question_names_the_defaults_and_outlasts_a_misspelt_edit(shop):
    session = Agent(Scripted(call("order", sku="A")), tools=[shop.order], policy=Policy(ask=["order"])).session()
    (question,) = (await session.run("Order")).questions

    with pytest.raises(ValueError, match=r"order has no parameter 'unit'\. It has: sku, units"):
        await session.answer(question.id, approve=True, arguments={"sku": "A", "unit": 2})

    assert (await session.questions(), question.prompt.endswith('defaults: {"units":1}')) == ([question], True)


async def test_of_two_different_approvals_at_once_one_is_refused(shop):
    stall = Stall("read")
    model = Scripted([call("stall"), call("order", sku="A", units=430)], "Done.")
    session = Agent(model, tools=[stall.tool, shop.order], policy=Policy(ask=["order"])).session()
    running = asyncio.create_task(session.run("Order"))
    await stall.entered.wait()

    edits = [None, {"sku": "A", "units": 43}]
    answers = await asyncio.gather(
        *(session.answer("q1", True, arguments=edit) for edit in edits), return_exceptions=True
    )
    stall.release.set()
    await running

    assert (answers[0], "already answered" in str(answers[1]), shop.orders) == (None, True, [("A", 430)])
