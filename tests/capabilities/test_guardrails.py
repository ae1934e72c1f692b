import json

import pytest
from pydantic import BaseModel

from tests.support.shop import texts
from tierline import Agent, Context, Guardrails, Policy, workflow
from tierline.core.errors import UsageError
from tierline.orchestration.kernel.loop import REFUSED
from tierline.testing import Scripted, call

NOTES = "Goal: a. Constraints: b.\nDone: c.\nNext: d."


def polite(text):
    if "RUDE" in text:
        raise ValueError("Be polite.")


async def mask(text):
    return text.replace("4111", "####")


@workflow
async def relay(ctx: Context, goal: str) -> str:
    return await ctx.complete("ask", goal)


def brain(messages):
    prompt = messages[-1].text
    if "under these headings" in prompt:
        return NOTES
    if "Your step is" in prompt:
        return json.dumps({"result": "Did it.", "succeeded": True})
    return "Fine 4111."


def guarded(model=None, **options):
    model = model or Scripted(brain)
    return model, Agent(model, plugins=[Guardrails(input=[polite, mask])], store=":memory:", **options)


def heard(model):
    return "\n".join(m.text for request in model.requests for m in request.messages if not hasattr(m, "tool_calls"))


@pytest.mark.parametrize("strategy", ["react", "codeact", "plan", "research", pytest.param(relay, id="workflow")])
async def test_a_refused_goal_reaches_no_model_then_or_later(strategy, shop):
    model, agent = guarded(strategy=strategy, tools=[shop.stock])
    session = agent.session("s")

    for result in (await session.run("RUDE words"), await session.resume()):
        assert result.status == "failed"
        assert result.error == "The guardrail polite refused the message: ValueError: Be polite."
    assert model.requests == []
    await session.run("Charge card 4111-2")
    await session.run("And again")

    assert "Charge card ####-2" in heard(model)
    assert "RUDE" not in heard(model)
    assert "4111-2" not in heard(model)


async def test_neither_a_window_nor_a_summary_nor_paging_brings_the_original_back(shop):
    looks = iter([call("read_more", id=2, offset=0), *(call("stock", sku=f"{n}" * 900) for n in range(4))])
    model = Scripted(lambda messages: NOTES if "these headings" in messages[-1].text else next(looks, "Done."))
    _, agent = guarded(model, tools=[shop.stock], keep_last=2)
    session = agent.session("s")
    await session.run("RUDE " * 20_000)
    assert (await session.run("Card 4111-2")).status == "completed"
    assert texts(model)[:2] == [REFUSED, "Card ####-2"]
    assert "RUDE" not in heard(model)

    model, agent = guarded(Scripted(lambda messages: "word " * 2000))
    session = agent.session("s")
    for goal in ("One", "RUDE", "Card 4111-2"):
        await session.run(goal)
    await session.compact()
    await session.run("Go on")
    assert "Notes on the earlier part" in heard(model)
    assert ("RUDE" in heard(model), "4111" in heard(model)) == (False, False)


@pytest.mark.parametrize(
    ("strategy", "text", "status"),
    [
        ("react", "RUDE", "failed"),
        ("react", "4111", "completed"),
        ("plan", "RUDE", "failed"),
        ("plan", "4111", "completed"),
    ],
)
async def test_a_message_that_is_sent_during_the_run_is_checked_too(strategy, text, status):
    async def interrupted(messages):
        if len(model.requests) > 1:
            return "Done."
        await agent.session("s").send(f"Also {text}-2")
        return json.dumps({"steps": [{"id": 1, "task": "Look."}]})

    model, agent = guarded(Scripted(interrupted), strategy=strategy)
    assert (await agent.run("Go", session="s")).status == status
    assert (await agent.session("s").resume()).status == status
    await agent.run("Go on", session="s")
    assert f"{text}-2" not in heard(model)


async def test_a_message_is_checked_once_however_often_the_run_pauses(shop):
    seen = []
    model = Scripted(call("order", sku="A"), "Done.")
    rails = Guardrails(input=[lambda text: seen.append(text) or f"{text}!"])
    agent = Agent(model, tools=[shop.order], policy=Policy(ask=["order"]), plugins=[rails], store=":memory:")
    await agent.run("Go", session="s")
    await agent.session("s").answer("q1", approve=True)
    await agent.session("s").resume()
    assert (seen, texts(model)[0]) == (["Go"], "Go!")


async def test_a_subagents_own_guardrails_check_its_task():
    inner = Scripted("Never.")
    clerk = Agent(inner, name="clerk", plugins=[Guardrails(input=[polite])])
    model = Scripted(call("clerk", task="RUDE"), lambda messages: messages[-1].text)
    result = await Agent(model, tools=[clerk], plugins=[Guardrails(input=[mask])], store=":memory:").run("Go")
    assert "polite refused the message" in result.output
    assert inner.requests == []


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize("check", [lambda value: False, lambda value: True, lambda value: 1 / 0])
async def test_a_check_that_breaks_or_returns_a_truth_value_refuses(side, check):
    result = await Agent(Scripted("Hi."), plugins=[Guardrails(**{side: [check]})], store=":memory:").run("Go")
    assert (result.status, result.output) == ("failed", None)
    assert result.error.startswith("The guardrail <lambda> refused")


@pytest.mark.parametrize("strategy", ["react", "plan", pytest.param(relay, id="workflow")])
async def test_an_answer_is_rewritten(strategy):
    agent = Agent(Scripted(brain), strategy=strategy, plugins=[Guardrails(output=[polite, mask])], store=":memory:")
    assert (await agent.run("Go", session="s")).output == "Fine ####."
    assert (await agent.session("s").result()).output == "Fine ####."


async def test_a_typed_answer_must_still_fit_its_type():
    class Count(BaseModel):
        n: int

    async def run(check):
        rails = Guardrails(output=[check])
        return await Agent(Scripted('{"n": 500}'), output=Count, plugins=[rails], store=":memory:").run("Go")

    assert (await run(lambda value: {"n": min(value["n"], 9)})).output == Count(n=9)
    assert "does not fit" in (await run(lambda value: "Withheld.")).error


async def test_mistakes_in_setting_it_up_are_named():
    with pytest.raises(UsageError, match=r"input=\[check\]"):
        Guardrails(input=polite)
