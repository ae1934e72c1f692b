"""One Tierline agent with another as its tool."""

import asyncio

import pytest

from tests.support.http_service import serving_http, token
from tests.support.shop import Stall, of_type
from tierline import Agent, AskUser, Policy, RemoteAgent
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow
ORDER = call("order", sku="A-17", units=3)


def echo(messages):
    return messages[-1].text


def warehouse(shop, store=":memory:"):
    buyer = Agent(Scripted(ORDER, echo), name="buyer", tools=[shop.order], policy=Policy(ask=["order"]))
    return Agent(Scripted(call("buyer", task="Order"), echo), name="warehouse", tools=[buyer], store=store)


def planner(url, by="root", store=":memory:"):
    remote = RemoteAgent(url, name="warehouse", token=token(by))
    return Agent(Scripted(call("warehouse", task="Top up"), echo), tools=[remote], store=store)


async def test_an_approval_in_a_remote_subagent_is_asked_here_and_outlasts_both_restarts(shop, tmp_path):
    here, there = tmp_path / "here.db", tmp_path / "there.db"
    async with serving_http(warehouse(shop, there)) as service:
        (question,) = (await planner(service.url, store=here).run("Plan", session="s")).questions
    assert (question.kind, question.cause, shop.orders) == ("approval", "tool", [])
    assert 'Approve order with the arguments {"sku": "A-17", "units": 3}?' in question.prompt

    async with serving_http(warehouse(shop, there)) as service:
        session = planner(service.url, store=here).session("s")
        fork = await session.fork()
        for each in (session, fork):
            await each.answer(question.id, approve=True)
            assert (await each.resume()).output == "ordered 3 of A-17"
    assert shop.orders == [("A-17", 3)]


async def test_a_denial_reaches_the_remote_model(shop):
    async with serving_http(warehouse(shop)) as service:
        await (agent := planner(service.url, "clerk")).run("Plan", session="s")
        await agent.session("s").answer("q1", approve=False)
        result = await agent.session("s").resume()
    assert ("A person denied this call" in result.output, shop.orders) == (True, [])


async def test_a_token_that_may_not_approve_leaves_that_to_an_approver_over_there(shop):
    async with serving_http(warehouse(shop)) as service:
        await (agent := planner(service.url, "clerk")).run("Plan", session="s")
        await agent.session("s").answer("q1", approve=True)
        (again,) = (await agent.session("s").resume()).questions
        assert ("takes the role approver" in again.prompt, shop.orders) == (True, [])

        (waiting,) = (await service.get("/v1/questions", by="manager"))[1]["questions"]
        await service.post(f"/v1/sessions/{waiting['session']}/questions/q1", {"approve": True}, by="manager")
        await agent.session("s").answer(again.id, approve=True)
        assert ((await agent.session("s").resume()).output, shop.orders) == ("ordered 3 of A-17", [("A-17", 3)])


async def test_a_request_for_input_is_answered_in_words():
    remote = Agent(Scripted(call("ask_user", question="Which?", options=["A", "B"]), echo), tools=[AskUser()])
    async with serving_http(remote) as service:
        (question,) = (await (agent := planner(service.url, "clerk")).run("Plan", session="s")).questions
        await agent.session("s").answer(question.id, value="B")
        assert (question.kind, (await agent.session("s").resume()).output) == ("input", "B")
    assert question.prompt.endswith("Which?\nLikely answers: A, B")


async def test_a_cancel_here_cancels_the_run_there():
    stall = Stall("read")
    remote = Agent(Scripted(call("stall"), call("stall")), tools=[stall.tool], store=":memory:")
    async with serving_http(remote) as service:
        agent = planner(service.url, "clerk")
        running = asyncio.create_task(agent.run("Plan", session="s"))
        await stall.entered.wait()
        (listed,) = (await service.get("/v1/sessions"))[1]["sessions"]
        await agent.session("s").cancel()
        assert (await running).status == "cancelled"
        assert (await service.settled(listed["session"]))["status"] == "cancelled"
    assert [event.actor for event in await of_type(remote.session(listed["session"]), "cancel.requested")] == ["clerk"]
