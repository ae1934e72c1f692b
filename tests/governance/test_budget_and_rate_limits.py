import asyncio
import json
import time
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.support.crashes import CrashingStore
from tests.support.shop import of_type
from tierline import Agent, Budget, Model, ModelError, Plugin, Reply
from tierline.core.messages import Usage
from tierline.governance import rate_limits
from tierline.testing import Scripted, StrictProvider, call

PRICE = {"input": 1, "output": 100}
LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")


def allowed(body):
    return next(
        value for part in (body, body.get("generationConfig", {})) for key, value in part.items() if key in LIMITS
    )


def spendthrift(server):
    """Each reply is as long as its request allows, and none is the last."""

    def brain(history):
        if history[0].text == "Lead":
            calls = tuple(call("worker", task=f"Part {number}") for number in range(5))
            return Reply(tool_calls=calls, usage=Usage(100, 10))
        return Reply(tool_calls=(call("tick", at=len(history)),), usage=Usage(100, allowed(server().requests[-1])))

    return brain


async def tick(at: int):
    return at


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic", "gemini"])
async def test_five_parallel_subagents_under_one_cap_come_near_it_and_do_not_pass_it(protocol):
    with StrictProvider(spendthrift(lambda: server), protocol=protocol) as server:
        model = server.model(price=PRICE, max_tokens=1000)
        lead = Agent(model, tools=[Agent(model, name="worker", tools=[tick])], budget=Budget(usd=0.76))
        result = await lead.run("Lead")

    assert (result.status, result.error) == (
        "limit",
        "The run met its limit of 0.76 usd. Resume it with a larger budget.",
    )
    assert 0.73 < result.usage.usd <= 0.76
    assert [allowed(body) == 1000 for body in server.requests] == [True] * 8 + [False]


async def test_under_a_cap_a_reply_has_a_limit_even_if_the_model_has_none_and_a_larger_cap_lets_the_run_go_on():
    with StrictProvider(spendthrift(lambda: server)) as server:
        session = Agent(server.model(price=PRICE), tools=[tick], budget=Budget(usd=1)).session()
        first, second = await session.run("Work"), await session.resume(budget=Budget(usd=2))
    assert (allowed(server.requests[0]), first.usage.usd <= 1 < second.usage.usd <= 2) == (8192, True)


async def test_a_cap_with_an_unknown_price_is_an_error_before_any_request_that_says_how_to_set_one():
    with StrictProvider("Hi.") as server:
        result = await Agent(server.model(), budget=Budget(usd=1)).run("Hi")
    assert (result.status, server.requests, 'price={"input": 3, "output": 15}' in result.error) == ("failed", [], True)


async def test_a_fallback_is_reserved_at_its_own_price():
    with StrictProvider(ModelError("Down.", kind="transport")) as cheap, StrictProvider("Hi.") as dear:
        model = cheap.model(price=PRICE, fallback=dear.model(name="dear", price={"input": 1e4, "output": 1e4}))
        result = await Agent(model, budget=Budget(usd=1)).run("Hi")
    assert (result.status, len(cheap.requests), dear.requests) == ("limit", 1, [])


async def test_a_request_that_a_crash_cut_off_counts_as_spent():
    store = CrashingStore()
    with StrictProvider("Hi.") as server:
        session = Agent(server.model(price=PRICE, max_tokens=1000), budget=Budget(usd=0.11), store=store).session()
        store.crash_at(lambda record: record.type == "model.finished")
        await session.run("Hi")
        store.restart()
        assert ((await session.resume()).status, len(server.requests)) == ("limit", 1)


async def test_a_users_sessions_share_a_daily_cap_which_is_theirs_alone_and_ends_at_midnight(tmp_path, monkeypatch):
    with StrictProvider(spendthrift(lambda: server)) as server:

        def agent():
            model = server.model(price=PRICE, max_tokens=256)
            return Agent(model, tools=[tick], budget=Budget(usd_per_day=0.1), store=tmp_path / "runs.db")

        results = await asyncio.gather(*(agent().run("Work", user="clerk") for _ in range(3)))
        assert {result.error for result in results} == {
            "The user's limit of 0.1 usd a day is met. Resume after midnight UTC."
        }
        assert 0.07 < sum(result.usage.usd or 0 for result in results) <= 0.1
        assert ((await agent().run("Work", user="clerk")).steps, (await agent().run("Work", user="buyer")).steps) == (
            0,
            3,
        )

        monkeypatch.setattr(
            "tierline.orchestration.kernel.budget_reservation.time", SimpleNamespace(time=lambda: time.time() + 86_400)
        )
        assert (await agent().run("Work", user="clerk")).steps == 3


async def test_parallel_requests_do_not_all_start_on_the_last_of_the_tokens():
    worker = Agent(Scripted(Reply("Done.", usage=Usage(1000, 0))), name="worker")
    lead = Scripted([call("worker", task="x" * 4000)] * 5)
    result = await Agent(lead, tools=[worker], budget=Budget(tokens=1500)).run("go")
    assert (result.status, result.steps) == ("limit", 3)


@pytest.mark.parametrize("rate", [{"requests_per_minute": 2}, {"tokens_per_minute": 2500, "max_tokens": 1000}])
async def test_requests_past_a_models_rate_wait_for_the_minute_across_sessions(rate, tmp_path, monkeypatch):
    clock = SimpleNamespace(time=lambda: now)
    monkeypatch.setattr(rate_limits, "time", clock)
    monkeypatch.setattr(rate_limits, "POLL_SECONDS", 0.001)
    now = 0.0
    with StrictProvider(Reply("Hi.", usage=Usage(10, 999))) as server:
        sessions = [Agent(server.model(**rate), store=tmp_path / "runs.db").session() for _ in range(3)]
        await asyncio.gather(*(session.run("Hi") for session in sessions[:2]))
        third = asyncio.create_task(sessions[2].run("Hi"))
        await asyncio.wait([third], timeout=0.1)
        assert (len(server.requests), await of_type(sessions[2], "model.started")) == (2, [])
        now = 61.0
        assert (await third).output == "Hi."


async def test_reservations_of_other_runs_are_waited_for_and_not_taken_for_money_spent():
    with StrictProvider("Hi.") as server:
        agent = Agent(server.model(price=PRICE, max_tokens=1000), budget=Budget(usd_per_day=0.25))
        results = await asyncio.gather(*(agent.run("Hi", user="clerk") for _ in range(4)))
    assert ([result.status for result in results], list(map(allowed, server.requests))) == (
        ["completed"] * 4,
        [1000] * 4,
    )


async def test_so_is_that_of_a_reply_which_a_plugin_still_holds():
    class Slow(Plugin):
        async def around_model(self, ctx, request, proceed):
            reply = await proceed(request)
            await asyncio.sleep(0.02)
            return reply

    with StrictProvider("Hi.") as server:
        worker = Agent(server.model(price=PRICE, max_tokens=256), name="worker")
        lead = Agent(
            Scripted([call("worker", task="Go")] * 3, "Done."),
            tools=[worker],
            plugins=[Slow()],
            budget=Budget(usd=0.04),
        )
        assert (await lead.run("go")).status == "completed"


def thinker(server, needs):
    """A model that thinks for so many tokens before it says anything."""

    def brain(history):
        if (most := allowed(server().requests[-1])) < needs:
            return Reply(reasoning="Hmm", stop="length", usage=Usage(100, most))
        return Reply("Solved.", "Hmm", usage=Usage(100, needs))

    return brain


@pytest.mark.parametrize("budget", [Budget(usd=50), Budget(usd_per_day=50)], ids=["run", "day"])
@pytest.mark.parametrize(
    "spec",
    ["anthropic:claude-sonnet-5-5", "openai:gpt-6.2-sol", "gemini:gemini-4-hydrogen", "deepseek:deepseek-v4-pro"],
)
async def test_a_cap_leaves_a_model_room_to_think(spec, budget):
    provider, _, name = spec.partition(":")
    with StrictProvider(thinker(lambda: server, 100_000), provider=provider) as server:
        model = server.model(name=name, price={"input": 3, "output": 15})
        result = await Agent(model, budget=budget).run("Prove it")
    assert (result.output, result.steps) == ("Solved.", 1)


async def test_most_of_a_small_cap_is_held_back_until_a_reply_is_cut_off():
    with StrictProvider(thinker(lambda: server, 10**6), provider="anthropic") as server:
        model = server.model(name="claude-sonnet-5-5", price={"input": 0, "output": 10})
        result = await Agent(model, budget=Budget(usd=1)).run("Prove it")
    assert [round(allowed(body), -2) for body in server.requests] == [10_000, 90_000]
    assert (result.status, result.usage.usd <= 1) == ("limit", True)


async def test_an_unknown_model_gets_more_room_after_a_reply_that_was_cut_off():
    with StrictProvider(thinker(lambda: server, 20_000)) as server:
        result = await Agent(server.model(price=PRICE), budget=Budget(usd=50)).run("Prove it")
    assert (result.output, [allowed(body) for body in server.requests]) == ("Solved.", [8192, 32_768])


async def test_a_model_that_is_always_cut_off_fails_with_the_remedy():
    with StrictProvider(thinker(lambda: server, 20_000)) as server:
        result = await Agent(server.model(max_tokens=1000)).run("Prove it")
    assert (result.status, "raise max_tokens" in result.error) == ("failed", True)


@pytest.mark.parametrize("limit", [{"requests_per_minute": 1}, {"tokens_per_minute": 1}], ids=str)
async def test_each_key_has_a_rate_of_its_own(limit, monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)
        raise asyncio.CancelledError

    monkeypatch.setattr(rate_limits, "asyncio", SimpleNamespace(sleep=sleep))
    keys = iter(["key-of-acme", "key-of-bolt", "key-of-acme"])
    with StrictProvider("Hi.") as server:
        agent = Agent(server.model(api_key=lambda: next(keys), **limit))
        assert ([(await agent.run("Hi")).status for _ in range(2)], waits) == (["completed"] * 2, [])
        await asyncio.gather(asyncio.create_task(agent.run("Hi")), return_exceptions=True)
    assert (len(server.requests), len(waits)) == (2, 1)


async def test_five_parallel_subagents_pass_a_cap_on_tokens_by_one_request_at_most():
    with StrictProvider(spendthrift(lambda: server)) as server:
        model = server.model(max_tokens=1000)
        lead = Agent(model, tools=[Agent(model, name="worker", tools=[tick])], budget=Budget(tokens=2000))
        result = await lead.run("Lead")

    assert (result.cause, result.usage.input_tokens + result.usage.output_tokens) == ("tokens", 110 + 2 * 1100)


@pytest.mark.parametrize("cap", [{"usd": 0.25}, {"usd_per_day": 0.25}, {"tokens": 2000}], ids=str)
async def test_a_stream_that_breaks_before_its_usage_counts_towards_every_cap(cap):
    async def reply(request):
        generated.append(allowed(await request.json()))
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        chunk = {"choices": [{"index": 0, "delta": {"content": "word" * generated[-1]}}]}
        await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        return response

    generated = []
    async with RawTestServer(reply) as server:
        model = Model("openai-chat:m", base_url=str(server.make_url("/v1")), price=PRICE, max_tokens=1000, retries=0)
        session = Agent(model, budget=Budget(**cap), store=":memory:").session()
        results = [await session.run("Write", user="clerk"), *[await session.resume() for _ in range(4)]]

    assert (results[0].cause, results[-1].cause, 2000 <= sum(generated) <= 2500) == ("transport", *cap, True)
