import asyncio
import re
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from tests.support.shop import Stall, of_type, results, texts
from tierline import Agent, Budget, Context, ModelError, Reply, ToolCall, ToolError, tool
from tierline.core.limits import MAX_CALLS, MAX_RESULT_CHARS, MAX_TEXT
from tierline.orchestration.state.session_state import SessionState
from tierline.testing import Scripted, StrictProvider, call


async def test_a_run_is_journalled_from_its_goal_to_its_answer(shop):
    agent = Agent(Scripted(call("stock", sku="A-17"), "There are 7."), tools=[shop.stock])

    result = await agent.run("  How many?\n", session="s", user="u1")

    assert (result.status, result.output, result.error, result.steps) == ("completed", "There are 7.", None, 2)
    assert (result.usage.input_tokens, result.usage.output_tokens, result.usage.usd) == (20, 20, None)
    events = await agent.session("s").events()
    assert [(event.type, event.path, event.actor) for event in events] == [
        ("session.created", "", "runtime"),
        ("input.received", "", "u1"),
        ("run.started", "run1", "runtime"),
        ("input.delivered", "run1", "runtime"),
        ("context.changed", "run1", "runtime"),
        ("model.started", "run1/turn1", "runtime"),
        ("model.finished", "run1/turn1", "model"),
        ("tool.requested", "run1/turn1/call0", "model"),
        ("tool.decided", "run1/turn1/call0", "runtime"),
        ("tool.started", "run1/turn1/call0", "runtime"),
        ("tool.finished", "run1/turn1/call0", "runtime"),
        ("model.started", "run1/turn2", "runtime"),
        ("model.finished", "run1/turn2", "model"),
        ("run.finished", "run1", "runtime"),
    ]
    assert events[1].text == "How many?"
    assert await agent.session("s").events(after=12) == events[12:]
    assert await agent.session("s").result() == result


async def test_a_stream_has_the_journals_events_with_the_deltas_between_and_the_result_last(shop):
    agent = Agent(Scripted(call("stock", sku="A"), Reply("Seven left.", "Count.")), tools=[shop.stock])

    events = [event async for event in agent.stream("How many?", session="s")]

    live = [(event.type, event.text, event.path) for event in events if not event.seq]
    assert live == [
        ("reasoning.delta", "Count.", "run1/turn2"),
        ("text.delta", "Seven", "run1/turn2"),
        ("text.delta", " left.", "run1/turn2"),
    ]
    assert [event for event in events if event.seq][:-1] == (await agent.session("s").events())[:-1]
    assert (events[-1].type, events[-1].result.output) == ("run.finished", "Seven left.")


@pytest.mark.parametrize("goal", ["", " \n\t", None, "x" * (MAX_TEXT + 1)], ids=["empty", "blank", "none", "huge"])
async def test_an_unusable_goal_is_refused_before_any_model_call(goal):
    agent = Agent(model := Scripted("never"))
    with pytest.raises(ValueError, match="The goal"):
        await agent.run(goal, session="s")
    with pytest.raises(ValueError, match="The goal"):
        agent.stream(goal)
    assert (model.requests, await agent.session("s").events()) == ([], [])


async def test_a_session_remembers_its_tool_traffic_and_each_request_extends_the_last(shop, tmp_path):
    with StrictProvider(
        call("stock", sku="A"), "Seven.", [call("stock", sku="B"), call("order", sku="B")], "Done."
    ) as server:
        for goal in ("First", "Second"):
            agent = Agent(
                server.model(), instructions="Be brief.", tools=[shop.stock, shop.order], store=tmp_path / "s.db"
            )
            result = await agent.run(goal, session="s")

    assert (result.output, result.steps, server.rejections) == ("Done.", 2, [])
    roles = [message["role"] for message in server.requests[-1]["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "assistant", "user", "assistant", "tool", "tool"]
    for earlier, later in zip(server.requests, server.requests[1:], strict=False):
        assert later | {"messages": later["messages"][: len(earlier["messages"])]} == earlier
    assert len(await of_type(agent.session("s"), "context.changed")) == 1


async def test_every_request_can_be_rebuilt_from_the_journal(shop):
    model = Scripted(call("stock", sku="A"), call("nothing"), "Done.")
    agent = Agent(model, instructions="Be brief.", tools=[shop.stock])
    await agent.run("x" * (MAX_RESULT_CHARS + 1), session="s")

    state, rebuilt = SessionState(), []
    for event in await agent.session("s").events():
        state.apply(event)
        if event.type == "model.started":
            rebuilt.append(state.root.request)
    assert rebuilt == model.requests


async def test_reads_run_together_and_a_write_runs_alone_in_its_place():
    log, meeting = [], asyncio.Barrier(2)

    @tool(effect="read")
    async def read(n: int):
        await meeting.wait()
        await asyncio.sleep(0.01 * (n % 2 == 0))
        log.append(f"read {n}")
        return n

    async def write():
        await asyncio.sleep(0.01)
        log.append("write")

    model = Scripted([call("read", n=0), call("read", n=1), call("write"), call("read", n=2), call("read", n=3)], "ok")
    await Agent(model, tools=[read, write]).run("go")

    assert log == ["read 1", "read 0", "write", "read 3", "read 2"]
    assert results(model) == ["0", "1", "(no output)", "2", "3"]


async def test_writes_that_opt_in_run_together():
    meeting = asyncio.Barrier(2)

    @tool(concurrent=True, timeout=20)
    async def write():
        return await meeting.wait() >= 0

    await Agent(model := Scripted([call("write"), call("write")], "ok"), tools=[write]).run("go")
    assert results(model) == ["true", "true"]


async def test_every_failure_of_a_call_goes_back_to_the_model(shop):
    def crash():
        raise KeyError("price")

    def refuse():
        raise ToolError("Closed on Sundays. Try tomorrow.")

    def leave():
        raise SystemExit(3)

    async def drop():
        raise asyncio.CancelledError

    calls = [call("stok"), call("stock", sku=1, size=2), *map(call, ("crash", "refuse", "leave", "drop"))]
    model = Scripted([*calls, ToolCall("stock", problem="It was cut off.")], "I need a tool.")
    reads = [tool(function, effect="read") for function in (crash, refuse, leave, drop)]
    result = await Agent(model, tools=[shop.stock, *reads]).run("go")

    missing, invalid, *rest = results(model)
    assert missing.startswith("Error: There is no tool named 'stok'. The tools that you have include: stock, ")
    assert missing.endswith("stop and say what you need.")
    assert re.fullmatch(
        r"Error: The arguments do not fit stock: .*sku: Input should be a valid string.*: sku\.", invalid
    )
    assert rest == [
        "Error: KeyError: 'price'",
        "Error: Closed on Sundays. Try tomorrow.",
        "Error: SystemExit: 3",
        "Error: CancelledError",
        "Error: Not run. It was cut off.",
    ]
    assert (result.status, shop.lookups) == ("completed", [])


async def test_an_invented_name_and_an_empty_result_leave_the_history_valid():
    def blank():
        return " "

    with StrictProvider([call('fetch report" />'), call("blank")], "Sorry.") as server:
        result = await Agent(server.model(), tools=[blank]).run("go")
    assert (result.status, server.rejections) == ("completed", [])


async def test_a_reused_call_id_is_still_two_calls(shop):
    model = Scripted(ToolCall("order", {"sku": "A"}, "same"), ToolCall("order", {"sku": "B"}, "same"), "ok")
    await Agent(model, tools=[shop.order]).run("go")
    assert shop.orders == [("A", 1), ("B", 1)]


async def test_calls_past_the_limit_of_one_reply_are_refused(shop):
    model = Scripted([call("stock", sku=str(n)) for n in range(MAX_CALLS + 1)], "ok")
    await Agent(model, tools=[shop.stock], store=":memory:").run("go")
    assert (len(shop.lookups), "at most" in results(model)[-1]) == (MAX_CALLS, True)


def pager(history):
    """Reads on until the end, then answers with all that it has been shown."""
    if not history[-1].text.endswith("[End.]"):
        marks = " ".join(message.text for message in history)
        if cut := re.search(r"id=(\d+)", marks):
            return call("read_more", id=int(cut[1]), offset=int(re.findall(r"offset=(\d+)", marks)[-1]))
        return call("dump")
    shown = [message.text.split("\n\n[")[0] for message in history if "offset=" in message.text]
    return "".join([*shown, history[-1].text.removesuffix("\n\n[End.]")])


@pytest.mark.parametrize("source", ["goal", "result"])
async def test_a_long_text_is_cut_visibly_and_can_be_paged_to_its_end(source):
    long = ",".join(map(str, range(25_000)))

    def dump():
        return long

    agent = Agent(model := Scripted(pager), tools=[dump])
    result = await agent.run(long if source == "goal" else "Dump it")

    assert result.output == long
    assert max(len(text) for text in texts(model)) < MAX_RESULT_CHARS + 200
    assert f"of {len(long):,} characters are left out" in texts(model)[0 if source == "goal" else 2]
    assert ("read_more" in [spec.name for spec in model.requests[0].tools]) == (source == "goal")


async def test_a_result_past_the_hard_limit_is_refused_without_hiding_that_the_tool_ran():
    def flood():
        return "x" * (MAX_TEXT + 1)

    await Agent(model := Scripted(call("flood"), "ok"), tools=[flood]).run("go")
    assert results(model)[0].startswith("Error: flood did run, but its result is lost: The result cannot be kept")


async def test_results_of_any_type_are_recorded_as_json():
    @dataclass
    class Point:
        x: float

    class Box(BaseModel):
        at: Point

    loop = []
    loop.append(loop)
    values = [Box(at=Point(1.5)), {1: float("nan")}, "caf\udce9", ["caf\udce9"], 10**30, range(2), loop]

    @tool(effect="read")
    def give(n: int):
        return values[n]

    model = Scripted([call("give", n=n) for n in range(len(values))], "ok")
    await Agent(model, tools=[give]).run("go")
    *kept, circular = results(model)
    assert kept == ['{"at":{"x":1.5}}', '{"1":null}', "caf?", '["caf?"]', str(10**30), "[0,1]"]
    assert "cannot be stored as JSON" in circular


async def test_a_message_sent_during_a_run_is_read_before_the_next_step():
    stall = Stall()
    agent = Agent(model := Scripted(call("stall"), "Skipped."), tools=[stall.tool])
    running = asyncio.create_task(agent.run("Order all", session="s"))
    await stall.entered.wait()

    await agent.session("s").send(" Skip B-2 ")
    stall.release.set()

    assert (await running).output == "Skipped."
    assert texts(model) == ["Order all", "", "released", "Skip B-2"]


async def test_a_message_sent_while_the_answer_is_written_gets_an_answer_too():
    async def first(history):
        await agent.session("s").send("And B?")
        return "A is 7."

    agent = Agent(Scripted(first, "B is 2."))
    assert (await agent.run("A?", session="s")).output == "B is 2."


async def test_a_message_sent_to_an_idle_session_only_waits():
    session = Agent(model := Scripted("One.", "Two.")).session("s")
    await session.send("first")
    assert (model.requests, (await session.result()).status) == ([], "new")
    assert (await session.resume()).output == "One."

    await session.send("second")
    assert (await session.run("third")).output == "Two."
    assert texts(model) == ["first", "One.", "second", "third"]


async def test_resuming_a_completed_run_does_nothing():
    session = Agent(Scripted("Done.")).session("s")
    first, events = await session.run("go"), await session.events()
    assert (await session.resume(), await session.events()) == (first, events)


class Order(BaseModel):
    sku: str
    units: int


async def test_a_typed_answer_is_checked_corrected_and_returned_as_its_type(shop):
    model = Scripted(call("stock", sku="A"), "Three!", '{"sku": "A"}', 'Here:\n```json\n{"sku": "A", "units": 3}\n```')
    agent = Agent(model, tools=[shop.stock], output=Order)

    result = await agent.run("go", session="s")

    assert result.output == (await agent.session("s").result()).output == Order(sku="A", units=3)
    assert result.to_dict()["output"] == {"sku": "A", "units": 3}
    assert '"required":["sku","units"]' in model.requests[0].instructions
    assert "units: Field required" in texts(model)[-1]


async def test_an_answer_that_never_fits_fails_the_run():
    result = await Agent(Scripted(lambda history: "no"), output=list[int]).run("go")
    assert (result.status, result.steps, "not JSON" in result.error) == ("failed", 3, True)


@pytest.mark.parametrize("useless", ["", " \n", Reply("The first half of", stop="length")])
async def test_an_empty_or_cut_answer_is_asked_for_again_and_no_empty_turn_is_sent(useless):
    with StrictProvider(lambda history: "Done." if "Answer again" in history[-1].text else useless) as server:
        result = await Agent(server.model()).run("go")
    assert (result.output, result.steps, server.rejections) == ("Done.", 2, [])


async def test_a_provider_that_is_down_stops_the_run_where_it_can_go_on(shop):
    down = True
    model = Scripted(call("order", sku="A"), lambda history: ModelError("Down.", kind="transport") if down else "Done.")
    session = Agent(model, tools=[shop.order]).session("s")

    result = await session.run("go")
    assert (result.status, result.error) == ("failed", "Down.")

    down = False
    assert ((await session.resume()).output, shop.orders) == ("Done.", [("A", 1)])


async def test_a_repeated_call_is_warned_about_and_then_stopped(shop):
    model = Scripted(lambda history: call("stock", sku="A"))
    session = Agent(model, tools=[shop.stock]).session("s")

    result = await session.run("go")

    assert (result.status, len(shop.lookups)) == ("limit", 5)
    assert "repeated the same call 5 times" in result.error
    assert ["You have repeated" in request.messages[-1].text for request in model.requests] == [False] * 3 + [True] * 2
    assert ((await session.resume()).status, len(shop.lookups)) == ("limit", 10)


async def test_a_cycle_of_calls_is_a_loop_too(shop):
    def cycle(history):
        return call("stock", sku="AB"[sum(isinstance(message, Reply) for message in history) % 2])

    result = await Agent(Scripted(cycle), tools=[shop.stock]).run("go")
    assert (result.status, result.steps) == ("limit", 10)


async def test_polling_that_changes_and_a_check_between_edits_are_not_loops(shop):
    ticks = iter(range(100))

    def poll():
        return next(ticks)

    edits = [turn for n in range(8) for turn in (call("order", sku=str(n)), call("stock", sku="A"))]
    model = Scripted(*[call("poll")] * 8, *edits, [call("stock", sku="Z")] * 8, "Done.")
    result = await Agent(model, tools=[poll, shop.stock, shop.order]).run("go")
    assert (result.status, any("repeated" in text for text in texts(model))) == ("completed", False)


async def test_two_sessions_of_one_agent_share_nothing():
    meeting = asyncio.Barrier(20)

    @tool(effect="read")
    async def whoami(ctx: Context):
        ctx.set("mine", ctx.session)
        await meeting.wait()
        return f"{ctx.get('mine')} {ctx.user} {ctx.deps}"

    model = Scripted(call("whoami"), lambda history: f"{history[0].text} {history[-1].text}")
    agent = Agent(model, tools=[whoami], budget=Budget(steps=2))
    done = await asyncio.gather(*(agent.run(f"g{n}", session=f"s{n}", user=f"u{n}", deps=n) for n in range(20)))
    assert [result.output for result in done] == [f"g{n} s{n} u{n} {n}" for n in range(20)]


async def test_a_sync_tool_keeps_a_value_for_later_runs_and_deps_are_never_journalled():
    def count(ctx: Context):
        ctx.set("count", ctx.get("count", 0) + 1)
        return ctx.get("count")

    session = Agent(model := Scripted(call("count"), "a", call("count"), "b"), tools=[count]).session("s")
    await session.run("once", deps="a-private-object")
    await session.run("twice")
    assert results(model) == ["1", "2"]
    assert "a-private-object" not in repr(await session.events())
