from datetime import timedelta

import pytest

from tierline import Agent, Answer, Context, Policy, Rule, drive, tool
from tierline.errors import UsageError
from tierline.testing import Scripted, call


def buyer(shop, *skus):
    orders = [call("order", sku=sku, units=3) for sku in skus]
    return Agent(Scripted(orders, "Done."), tools=[shop.order], policy=Policy(ask=["order"]), store=":memory:")


async def test_it_asks_each_question_and_runs_to_the_end(shop):
    answers = {"A": Answer(approve=True, arguments={"sku": "A", "units": 1}), "B": Answer(approve=False)}
    events = []

    result = await drive(
        buyer(shop, "A", "B").session(),
        "Order",
        on_question=lambda question: answers[question.arguments["sku"]],
        on_event=events.append,
    )

    assert (result.output, shop.orders) == ("Done.", [("A", 1)])
    assert [event.status for event in events if event.type == "run.finished"] == ["waiting", "completed"]


async def test_a_question_that_is_left_for_later_is_asked_by_the_next_drive(shop):
    async def approve(question):
        return Answer(approve=True)

    session = buyer(shop, "A").session()

    left = await drive(session, "Order", on_question=lambda question: None)
    assert (left.status, shop.orders) == ("waiting", [])

    assert ((await drive(session, on_question=approve)).status, shop.orders) == ("completed", [("A", 3)])


async def test_with_select_a_call_runs_before_the_next_is_asked_about(shop):
    seen = []

    def approve(question):
        seen.append(list(shop.orders))
        return Answer(approve=True)

    await drive(buyer(shop, "A", "B").session(), "Order", on_question=approve, select=lambda questions: questions[:1])

    assert seen == [[], [("A", 3)]]


async def test_an_answer_that_does_not_fit_is_raised_or_else_asked_for_again(shop):
    session = buyer(shop, "A").session()
    with pytest.raises(UsageError, match="approve=True or approve=False"):
        await drive(session, "Order", on_question=lambda question: Answer(value="yes"))
    answers, refusals = [Answer(value="yes"), Answer(approve=True)], []

    result = await drive(
        session, on_question=lambda question: answers.pop(0), on_refusal=lambda question, error: refusals.append(error)
    )

    assert (result.status, len(refusals), shop.orders) == ("completed", 1, [("A", 3)])


async def test_questions_that_someone_else_has_answered_meanwhile_are_passed_over(shop):
    session, asked = buyer(shop, "A", "B").session(), []

    async def too_late(question):
        asked.append(question.id)
        for other in await session.questions():
            await session.answer(other.id, approve=False)
        return Answer(approve=True)

    result = await drive(session, "Order", on_question=too_late)

    assert (result.status, asked, shop.orders) == ("completed", ["q1"], [])


@pytest.mark.parametrize("given", [True, False, "no"])
async def test_a_bare_value_is_not_taken_for_an_answer(shop, given):
    with pytest.raises(TypeError, match=r"Answer\(approve=True\)"):
        await drive(buyer(shop, "A").session(), "Order", on_question=lambda question: given)

    assert shop.orders == []


async def test_deps_reach_the_run_after_each_pause():
    @tool
    def note(ctx: Context) -> None:
        ctx.deps.append(ctx.user)

    agent = Agent(Scripted(call("note"), "Done."), tools=[note], policy=Policy(ask=["note"]), store=":memory:")

    await drive(
        agent.session(), "Go", on_question=lambda question: Answer(approve=True), user="clerk", deps=(seen := [])
    )

    assert seen == ["clerk"]


@pytest.mark.parametrize("options", [{"user": "clerk"}, {"tenant": "north"}])
async def test_an_option_that_would_be_ignored_is_refused(shop, options):
    with pytest.raises(UsageError, match="resumed"):
        await drive(buyer(shop, "A").session(), on_question=lambda question: None, **options)


async def test_an_approval_that_comes_too_late_is_not_asked_for_again(shop, time_machine):
    def late(question):
        time_machine.move_to(question.expires + timedelta(seconds=1))
        return Answer(approve=True)

    policy = Policy(rules=[Rule("ask", tool="order", expires=60)])
    agent = Agent(Scripted(call("order", sku="A"), "Too late."), tools=[shop.order], policy=policy, store=":memory:")

    assert ((await drive(agent.session(), "Order", on_question=late)).output, shop.orders) == ("Too late.", [])


async def test_a_run_that_is_cancelled_while_a_question_is_out_stays_cancelled(shop):
    session, events = buyer(shop, "A").session(), []

    async def too_late(question):
        await session.cancel(by="admin")
        return Answer(approve=True)

    result = await drive(session, "Order", on_question=too_late, on_event=events.append)

    assert (result.status, (await session.result()).status, events[-1].status) == ("cancelled",) * 3


async def test_each_stored_event_is_shown_once_and_in_order(shop):
    session, events = buyer(shop, "A", "B").session(), []

    async def send_at_the_last_moment(event):
        events.append(event)
        if event.type == "question.answered" and event.id == "q2":
            await session.send("And hurry")

    await drive(session, "Order", on_question=lambda question: Answer(approve=True), on_event=send_at_the_last_moment)

    assert [event.seq for event in events if event.seq] == [event.seq for event in await session.events()]
