import asyncio
import json
import re

import pytest

from tests.support.shop import of_type
from tierline import Agent, Plan, Policy, Todos
from tierline.testing import Scripted, call


def steps(*written):
    """Each is an id, a task, and the ids that it needs."""
    return [{"id": id, "task": task, "needs": needs} for id, task, *needs in written]


class Crew:
    """Gives its plans in turn. A worker orders the SKU that its task names, and fails if that starts with an x."""

    def __init__(self, *plans, answer="Finished."):
        self.plans, self.answer, self.prompts = list(plans), answer, {"plan": [], "answer": []}

    def __call__(self, history):
        asked = history[0].text
        if step := re.search(r"Your step is \d+: (.*)", asked):
            self.prompts[step[1]] = asked
            if len(history) == 1:
                return call("order", sku=step[1])
            failed = step[1].startswith("x")
            return json.dumps({"result": "no stock" if failed else history[-1].text, "succeeded": not failed})
        if "Plan the work" in asked:
            self.prompts["plan"].append(history[-1].text)
            return json.dumps({"steps": self.plans.pop(0)})
        self.prompts["answer"].append(asked)
        return self.answer


def session(crew, shop, strategy="plan", **options):
    return Agent(Scripted(crew), strategy=strategy, **{"tools": [shop.order]} | options).session()


async def test_independent_steps_run_at_once_and_a_step_sees_the_results_that_it_needs(shop):
    both = asyncio.Barrier(2)

    async def order(sku: str):
        if sku != "C":
            await both.wait()
        return f"receipt {sku}"

    crew = Crew(steps((1, "A"), (2, "B"), (3, "C", 2)), answer="3")
    planned = session(crew, shop, tools=[order, Todos()], output=int)

    assert (await planned.run("Restock")).output == 3
    assert ("receipt B" in crew.prompts["C"], "receipt A" in crew.prompts["C"]) == (True, False)
    assert all(f"receipt {sku}" in crew.prompts["answer"][0] for sku in "ABC")
    assert ("- order" in crew.prompts["plan"][0], "write_todos" in crew.prompts["plan"][0]) == (True, False)
    lists = [event.value for event in await of_type(planned, "value.recorded") if event.name == "todos"]
    assert [[todo["status"] for todo in todos] for todos in (lists[0], lists[2], lists[-1])] == [
        ["pending"] * 3,
        ["doing", "doing", "pending"],
        ["done"] * 3,
    ]


async def test_after_a_failure_its_dependants_wait_and_the_new_plan_is_told_what_was_really_done(shop):
    crew = Crew(steps((1, "xA"), (2, "B"), (3, "C", 1)), steps((4, "D", 2)))

    assert (await session(crew, shop).run("Restock")).output == "Finished."
    assert sorted(sku for sku, _ in shop.orders) == ["B", "D", "xA"]
    assert 'failed: no stock\nIts actions, and how each ended:\n- order {"sku":"xA"}: ok' in crew.prompts["plan"][1]
    assert "Step 2 (B) is done" in crew.prompts["plan"][1]


async def test_replanning_ends_with_a_warning_and_an_answer_that_knows_of_the_failures(shop):
    crew = Crew(steps((1, "x1")), steps((1, "x2")), steps((1, "never")))
    events = [event async for event in session(crew, shop, Plan(replans=1)).stream("Restock")]

    assert (events[-1].result.status, len(shop.orders), "Step 1 (x2) failed" in crew.prompts["answer"][0]) == (
        "completed",
        2,
        True,
    )
    assert ["not complete after 2 plans" in event.text for event in events if event.type == "warning"] == [True]


@pytest.mark.parametrize("options", [{"strategy": Plan(review=True)}, {"policy": Policy(ask=["adopt_plan"])}])
async def test_a_person_can_deny_a_plan_with_a_reason_and_edit_the_next(shop, options):
    crew = Crew(steps((1, "A")), steps((1, "B")))
    planned = session(crew, shop, **options)

    (question,) = (await planned.run("Restock")).questions
    assert (question.tool, question.arguments) == ("adopt_plan", {"steps": steps((1, "A"))})
    await planned.answer(question.id, approve=False, reason="Not A")
    (question,) = (await planned.resume()).questions
    await planned.answer(question.id, approve=True, arguments={"steps": steps((1, "C", 2), (2, "D"))})

    assert ((await planned.resume()).status, shop.orders) == ("completed", [("D", 1), ("C", 1)])
    assert "Not A" in crew.prompts["plan"][1]


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (steps((1, "A", 2), (2, "B", 1)), "wait for each other"),
        (steps((1, "A", 9)), "no step 9"),
        (steps((1, "A"), (1, "B")), "an id of its own"),
        (steps(*((id, "A") for id in range(31))), "30 steps at most"),
    ],
)
async def test_a_plan_that_cannot_be_carried_out_goes_back_to_the_model(shop, bad, problem):
    crew = Crew(bad, steps((1, "Z")))
    await session(crew, shop).run("Restock")
    assert (problem in crew.prompts["plan"][1], shop.orders) == (True, [("Z", 1)])


async def test_a_message_from_the_user_stops_the_steps_that_have_not_begun_and_reaches_the_next_plan(shop):
    crew = Crew(steps((1, "A"), (2, "B", 1)), steps((3, "C")))
    planned = session(crew, shop, policy=Policy(ask=["order"]))
    await planned.run("Restock")
    await planned.send("Take C in place of B")
    await planned.answer("q1", approve=True)
    await planned.resume()
    await planned.answer("q2", approve=True)

    assert ((await planned.resume()).output, shop.orders) == ("Finished.", [("A", 1), ("C", 1)])
    assert ("Take C in place of B" in crew.prompts["plan"][1], len(crew.prompts["answer"])) == (True, 1)


async def test_a_later_request_is_planned_with_the_earlier_conversation(shop):
    planned = session(crew := Crew([], []), shop)
    await planned.run("My depot is Basel")
    await planned.run("Where is it?")
    assert "User: My depot is Basel\nAgent: Finished.\n</earlier_conversation>" in crew.prompts["plan"][1]


async def test_a_request_that_replaces_a_paused_plan_is_told_of_the_writes_that_it_made(shop):
    crew = Crew(steps((1, "A"), (2, "B", 1)), [])
    planned = session(crew, shop, policy=Policy(ask=["order"]))
    await planned.run("Restock")
    await planned.answer("q1", approve=True)
    await planned.resume()

    await planned.run("Use the other supplier")

    assert 'do not repeat them: order {"sku":"A"}.' in crew.prompts["plan"][1]
