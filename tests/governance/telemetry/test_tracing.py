import asyncio
import json
from contextlib import aclosing

import pytest
from opentelemetry import trace

from tests.support.shop import Stall, until
from tests.support.strategy_cases import GOAL, WAYS, brain
from tierline import Agent, Budget, Context, Model, ModelError, Plugin, Policy, Reply, tool, workflow
from tierline.core.messages import Usage
from tierline.testing import Scripted, StrictProvider, call

CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
KEY = "sk-0123456789abcdefghij"


def agent(*turns, **options):
    return Agent(Scripted(*turns), store=":memory:", **options)


async def test_a_run_has_a_span_for_each_step_attempt_and_call_and_only_a_failure_is_an_error(seen, shop):
    calls = [call("stock", sku="A"), call("order", sku="A"), call("made_up")]
    buyer = agent(calls, "Done.", name="buyer", tools=[shop.stock, shop.order], policy=Policy(deny=["order"]))

    await buyer.run("Go", session="s", user="u7")

    assert seen.tree() == [
        "invoke_agent buyer (completed)",
        "  step",
        "    chat scripted",
        "    execute_tool stock",
        "    execute_tool order (denied)",
        "    execute_tool made_up (error)!",
        "  step",
        "    chat scripted",
    ]
    assert dict(seen.named("execute_tool stock")[0].attributes) == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.conversation.id": "s",
        "gen_ai.agent.name": "buyer",
        "gen_ai.tool.name": "stock",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": "call_0_0",
        "tierline.path": "run1/turn1/call0",
        "tierline.verdict": "allow",
        "tierline.effect": "read",
        "tierline.outcome": "ok",
    }
    assert seen.named("invoke_agent buyer")[0].attributes["user.id"] == "u7"
    tools = {
        (point.attributes["gen_ai.tool.name"], point.attributes["tierline.outcome"])
        for point in seen.points("gen_ai.execute_tool.duration")
    }
    assert tools == {("stock", "ok"), ("order", "denied"), ("_OTHER", "error")}
    assert [point.sum for point in seen.points("tierline.agent.rounds")] == [2]
    assert [point.count for point in seen.points("gen_ai.invoke_agent.duration")] == [1]


async def test_an_attempt_has_its_tokens_and_they_are_measured(seen):
    await agent(Reply("Hi", usage=Usage(100, 7, 0.5, 60, 0, 3))).run("Go", session="s")

    (chat,) = seen.named("chat scripted")
    assert (chat.kind, chat.attributes["gen_ai.response.finish_reasons"]) == (trace.SpanKind.CLIENT, ("stop",))
    assert {name: value for name, value in chat.attributes.items() if ".usage." in name} == {
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 7,
        "gen_ai.usage.cache_read.input_tokens": 60,
        "gen_ai.usage.reasoning.output_tokens": 3,
        "tierline.usage.usd": 0.5,
    }
    counted = {point.attributes["gen_ai.token.type"]: point.sum for point in seen.points("gen_ai.client.token.usage")}
    assert counted == {"input": 100, "output": 7}


async def test_each_attempt_at_a_request_is_a_span_under_its_step(seen):
    with StrictProvider(ModelError("Refused.")) as down, StrictProvider("Hi") as up:
        fallback = Model("openai-chat:second", base_url=up.base_url)
        model = Model("openai-chat:first", base_url=down.base_url, retries=0, fallback=fallback)
        await Agent(model, store=":memory:").run("Go")

    assert seen.tree() == ["invoke_agent agent (completed)", "  step", "    chat first (error)!", "    chat second"]
    points = [dict(point.attributes) for point in seen.points("gen_ai.client.operation.duration")]
    assert [(point["gen_ai.provider.name"], point.get("error.type")) for point in points] == [
        ("openai", "error"),
        ("openai", None),
    ]


async def test_subagents_at_work_together_keep_their_own_parents_and_so_do_the_spans_of_their_tools(seen):
    together = asyncio.Barrier(3)

    @tool(effect="read")
    async def look(ctx: Context) -> None:
        await together.wait()
        with trace.get_tracer("mine").start_as_current_span(f"query of {ctx.agent}"):
            await together.wait()

    team = [agent(call("look"), "Seen.", name=name, tools=[look]) for name in "abc"]
    with trace.get_tracer("mine").start_as_current_span("request"):
        await agent([call(name, task="Look") for name in "abc"], "Done.", tools=team).run("Go")

    branch = ["execute_tool {}", "  invoke_agent {}", "    step", "      chat scripted", "      execute_tool look"]
    branch += ["        query of {}", "    step", "      chat scripted"]
    assert seen.tree() == [
        "request",
        "  invoke_agent agent (completed)",
        "    step",
        "      chat scripted",
        *(f"      {line.format(name)}" for name in "abc" for line in branch),
        "    step",
        "      chat scripted",
    ]


@pytest.mark.parametrize("way", WAYS)
async def test_under_any_strategy_a_pause_is_no_error_and_the_resumed_run_joins_its_trace(seen, shop, way):
    buyer = agent(brain(way), tools=[shop.stock, shop.order], strategy=WAYS[way], policy=Policy(ask=["order"]))
    session = buyer.session()
    (question,) = (await session.run(GOAL)).questions
    await session.answer(question.id, approve=True)

    assert (await session.resume()).status == "completed"

    lines = [line.strip() for line in seen.tree()]
    assert [line for line in lines if "order" in line or "!" in line or "cancelled" in line] == [
        "execute_tool order (waiting)",
        "execute_tool order",
    ]
    first, second = (span for span in seen.spans if span.attributes["tierline.path"] == "run1")
    assert [second.parent.span_id, *(link.context.span_id for link in second.links)] == [first.context.span_id] * 2
    assert len({span.context.trace_id for span in seen.spans}) == 1
    assert [span.attributes["tierline.path"] for span in seen.named("execute_tool order")] == [question.path] * 2


async def test_a_run_resumed_under_a_callers_span_is_linked_and_a_new_run_is_not(seen):
    @workflow
    async def errand(ctx: Context, goal: str) -> bool:
        await ctx.sleep("nap", 0)
        return await ctx.confirm("sure", "Sure?")

    session = agent(strategy=errand).session()
    await session.answer((await session.run("Go")).questions[0].id, approve=True)
    with trace.get_tracer("mine").start_as_current_span("request"):
        await session.resume()

    assert seen.tree() == [
        "invoke_agent agent (waiting)",
        "  invoke_workflow errand (waiting)",
        "    sleep",
        "    ask (waiting)",
        "request",
        "  invoke_agent agent (completed)",
        "    invoke_workflow errand",
    ]
    await session.run("Again")
    first, second, third = seen.named("invoke_agent agent")
    assert ([link.context.span_id for link in second.links], third.links, third.parent) == (
        [first.context.span_id],
        (),
        None,
    )


async def test_a_run_joins_the_trace_that_its_process_was_started_in(seen, monkeypatch):
    monkeypatch.setenv("TRACEPARENT", f"00-{'a' * 32}-{'b' * 16}-01")
    await agent("Hi").run("Go")
    assert {span.context.trace_id for span in seen.spans} == {int("a" * 32, 16)}


async def test_leaving_a_stream_at_any_event_ends_every_span_and_leaves_none_current(seen, shop):
    helper = agent(call("stock", sku="A"), "Seven.", name="helper", tools=[shop.stock])
    boss = agent(call("helper", task="Count"), "Done.", tools=[helper])
    for stop in range(len([event async for event in boss.stream("Go")])):
        async with aclosing(boss.stream("Go")) as events:
            for _ in range(stop + 1):
                await anext(events)
                assert not trace.get_current_span().get_span_context().is_valid
        assert [line for line in seen.tree() if "!" in line] == []


async def test_a_bare_break_and_a_cancellation_end_every_span(seen):
    async for event in agent(call("stall"), tools=[Stall("read").tool]).stream("Go"):
        if event.type == "tool.started":
            break
    await until(lambda: len(seen.spans) == seen.started)
    stall = Stall()
    task = asyncio.create_task(agent(call("stall"), tools=[stall.tool]).run("Go"))
    await stall.entered.wait()
    task.cancel()
    await asyncio.wait([task])

    above = ["invoke_agent agent (cancelled)", "  step", "    chat scripted"]
    assert seen.tree() == [*above, "    execute_tool stall (cancelled)", *above, "    execute_tool stall (unknown)!"]


async def test_a_limit_is_no_error_and_a_failure_is_one(seen, shop):
    await agent(call("stock", sku="A"), tools=[shop.stock], budget=Budget(steps=1)).run("Go")
    await agent(ModelError("Broken.")).run("Go")
    assert [line for line in seen.tree() if "(" in line] == [
        "invoke_agent agent (limit)",
        "invoke_agent agent (failed)!",
        "  step (error)!",
        "    chat scripted (error)!",
    ]


async def leaky_run():
    class Adviser(Plugin):
        async def instructions(self, ctx):
            return f"private advice {KEY}"

    def fetch(query: str) -> str:
        raise RuntimeError(f"private failure {KEY}")

    turns = call("fetch", query=f"private query {KEY}"), f"private answer {KEY}"
    await agent(*turns, tools=[fetch], plugins=[Adviser()]).run(f"private goal {KEY} {'long ' * 3000}")


async def test_content_is_left_out_unless_it_is_asked_for(seen, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", KEY)
    await leaky_run()
    assert (len(seen.tree()), "private" in seen.everything(), KEY in seen.everything()) == (6, False, False)


async def test_content_that_is_asked_for_is_redacted_and_bounded(seen, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", KEY)
    monkeypatch.setenv(CONTENT, "SPAN_ONLY")
    await leaky_run()

    for what in ("advice", "failure", "query", "answer", "goal"):
        assert f"private {what} [redacted]" in seen.everything()
    assert KEY not in seen.everything()
    sent = json.loads(seen.named("chat scripted")[1].attributes["gen_ai.input.messages"])
    assert [(message["role"], message["parts"][0]["type"]) for message in sent] == [
        ("user", "text"),
        ("assistant", "tool_call"),
        ("tool", "tool_call_response"),
    ]
    assert len(sent[0]["parts"][0]["content"]) == 8000


async def test_otel_sdk_disabled_wins_over_a_provider(seen, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", " TRUE ")
    assert ((await agent("Hi").run("Go")).output, seen.started) == ("Hi", 0)
