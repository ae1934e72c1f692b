"""A waiting run goes on under changed code, and never makes a write twice."""

import asyncio

import pytest
from pydantic import BaseModel

from tests.support import released_strategies
from tests.support.shop import results
from tests.test_stored_formats import FIXTURES
from tierline import Agent, Caller, Context, Graph, Hub, Plugin, Policy, Rule, tool, workflow
from tierline.foundation.stores import archive
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.orchestration.strategies import plan
from tierline.orchestration.strategies.research import workflow as research
from tierline.orchestration.workflows import replay
from tierline.testing import Scripted, call


@pytest.fixture
def release(shop):
    """Builds a session of one store on some code. A workflow is given as its steps, each a function of the context."""
    store = InMemoryStore()

    def build(*steps, policy=None, **options):
        async def flow(ctx: Context, goal: str):
            return [await step(ctx) for step in steps]

        strategy = workflow(flow, **options)
        model = Scripted(lambda history: f"Re: {history[0].text}")
        return Agent(model, strategy=strategy, tools=[shop.order, shop.stock], policy=policy, store=store).session("s")

    return build


def buy(key="buy", sku="A"):
    return lambda ctx: ctx.call(key, "order", sku=sku)


def look(key="look", sku="A"):
    return lambda ctx: ctx.call(key, "stock", sku=sku)


def note(prompt="Summarise"):
    return lambda ctx: ctx.complete("note", prompt)


def wait(key="wait"):
    return lambda ctx: ctx.wait(key, "go", trusted=True)


async def remedy(session):
    """The options that its last failure names."""
    return eval(f"dict({(await session.events())[-1].remedy})")


async def waiting(session):
    assert (await session.run("go")).status == "waiting"
    await session.signal("go")


BOUGHT = "ordered 1 of A"


@pytest.mark.parametrize(
    ("steps", "output"),
    [
        ([look(), note("Summarize"), buy(), wait()], [7, "Re: Summarise", BOUGHT, True]),
        ([look("new"), look(), note(), buy(), wait()], [7, 7, "Re: Summarise", BOUGHT, True]),
        ([buy(), wait()], [BOUGHT, True]),
        ([buy(), note(), look(), wait()], [BOUGHT, "Re: Summarise", 7, True]),
        ([look("renamed"), buy(), wait()], [7, BOUGHT, True]),
        ([look(sku="B"), buy(), wait()], [7, BOUGHT, True]),
        ([lambda ctx: ctx.record("look", lambda: 1), buy()], [1, BOUGHT]),
        ([lambda ctx: ctx.run_agent("new", "Think"), buy(), wait()], ["Re: Think", BOUGHT, True]),
    ],
    ids=["reworded", "added", "removed", "reordered", "renamed", "arguments", "kind", "subagent"],
)
async def test_steps_without_effects_may_change(release, shop, steps, output):
    await waiting(release(look(), note(), buy(), wait()))

    paused = await release(*steps, lambda ctx: ctx.confirm("ok", "Done?")).resume()
    lookups = len(shop.lookups)
    await (new := release(*steps, lambda ctx: ctx.confirm("ok", "Done?"))).answer("q1", approve=True)

    assert (paused.status, (await new.resume()).output) == ("waiting", [*output, True])
    assert (shop.orders, len(shop.lookups)) == ([("A", 1)], lookups)


@pytest.mark.parametrize(
    ("steps", "options", "orders"),
    [
        ([buy("purchase"), wait()], {"renamed": {"buy": "purchase"}}, ["A"]),
        ([look("new"), buy("purchase"), wait()], {"renamed": {"buy": "purchase"}}, ["A"]),
        ([wait()], {"retired": ["buy"]}, ["A"]),
        ([buy(sku="B"), wait()], {"changed": ["buy"]}, ["A"]),
        ([buy(), wait("payment")], {"renamed": {"wait": "payment"}}, ["A"]),
    ],
)
async def test_a_changed_write_stops_the_run_and_names_the_line_that_mends_it(release, shop, steps, options, orders):
    await waiting(release(buy(), wait()))

    failed = await (new := release(*steps)).resume()

    assert (failed.status, failed.cause, await remedy(new)) == ("failed", "code", options)
    assert (await new.events())[-1].remedy in failed.error
    assert (await release(*steps, **options).resume()).status == "completed"
    assert [sku for sku, _ in shop.orders] == orders


async def test_a_new_write_in_front_runs_once_it_is_declared(release, shop):
    logged = []
    steps = [lambda ctx: ctx.call("log", tool(lambda: logged.append(1), name="log")), buy(), wait()]
    await waiting(release(buy(), wait()))

    await (new := release(*steps)).resume()

    assert (await remedy(new), logged) == ({"added": ["log"]}, [])
    assert (await release(*steps, added=["log"]).resume()).status == "completed"
    assert (logged, shop.orders) == ([1], [("A", 1)])


async def test_a_write_cannot_be_repeated_from_inside_a_new_step(release, shop):
    await waiting(release(buy(), wait()))

    result = await release(lambda ctx: ctx.run_child("wrapped", buy()), wait()).resume()

    assert (result.cause, shop.orders) == ("code", [("A", 1)])


@pytest.mark.parametrize(("outer", "inner"), [("rows", "save"), ("items", "buy")])
async def test_one_rename_serves_every_item_of_a_map(release, shop, outer, inner):
    def each(outer, inner):
        return lambda ctx: ctx.map(outer, lambda ctx, sku: buy(inner, sku)(ctx), "ABCDE", limit=2)

    await waiting(release(each("rows", "buy"), wait()))
    await (new := release(each(outer, inner), wait())).resume()

    assert (await release(each(outer, inner), wait(), **await remedy(new)).resume()).status == "completed"
    assert len(shop.orders) == 5


async def test_renames_can_follow_each_other(release, shop):
    await waiting(release(buy("a"), wait()))

    result = await release(buy("c"), wait(), renamed={"a": "b", "b": "c"}).resume()

    assert (result.status, len(shop.orders)) == ("completed", 1)


async def test_a_renamed_write_keeps_its_question(release, shop):
    asking = Policy(ask=["order"])
    await release(buy(), policy=asking).run("go")

    unmended = await release(buy("purchase"), policy=asking).resume()
    await (new := release(buy("purchase"), policy=asking, renamed={"buy": "purchase"})).answer("q1", approve=True)

    assert (unmended.cause, [question.id for question in unmended.questions]) == ("code", ["q1"])
    assert ((await new.resume()).output, shop.orders) == ([BOUGHT], [("A", 1)])


async def test_a_yes_does_not_count_for_another_question(release):
    await (old := release(lambda ctx: ctx.confirm("ok", "Refund 5?"))).run("go")
    await old.answer("q1", approve=True)

    result = await release(lambda ctx: ctx.confirm("ok", "Refund 500?")).resume()

    assert [question.prompt for question in result.questions] == ["Refund 500?"]


async def test_a_step_that_differs_at_every_resume_ends_in_a_failure(release):
    await release(lambda ctx: ctx.confirm("ok", "First?")).run("go")
    prompts = iter("abcdef")

    statuses = [(await release(lambda ctx: ctx.confirm("ok", next(prompts))).resume()).status for _ in range(6)]

    assert statuses == ["waiting"] * 5 + ["failed"]


async def test_the_question_and_the_wait_of_removed_steps_are_closed(release):
    await release(lambda ctx: asyncio.gather(ctx.confirm("ok", "Sure?"), wait()(ctx))).run("go")

    result = await release(look()).resume()

    assert (result.status, result.questions, result.waiting_for) == ("completed", [], ())


async def test_a_race_keeps_its_winner_behind_a_new_step(release):
    async def race(ctx):
        waits = [asyncio.create_task(ctx.wait(name, name)) for name in "ab"]
        return [await next_done for next_done in asyncio.as_completed(waits)]

    await (old := release(race, wait())).run("go")
    await old.signal("b", "b")
    await old.signal("a", "a")
    await old.resume()
    await release(look("new"), race, wait()).resume()
    await old.signal("go")

    assert (await release(look("new"), race, wait()).resume()).output == [7, ["b", "a"], True]


async def test_changed_code_that_waits_for_its_own_lock_goes_on(release, monkeypatch):
    async def in_turn(ctx):
        lock = asyncio.Lock()

        async def one(key):
            async with lock:
                return await look(key)(ctx)

        return await asyncio.gather(one("new"), one("look"))

    monkeypatch.setattr(replay, "LOCK_WAIT_SECONDS", 0.05)
    await waiting(release(look(), wait()))

    assert (await release(in_turn, wait()).resume()).output == [[7, 7], True]


async def test_a_bug_is_a_failure_of_the_code_and_a_deliberate_error_is_not(release):
    async def refuse(ctx):
        raise ValueError("No such order.")

    assert (await release(lambda ctx: {}["typo"]).run("go")).cause == "code"
    assert (await release(refuse).run("go")).cause is None


async def test_a_renamed_workflow_goes_on_under_an_alias(release):
    await waiting(release(wait(), name="sell"))
    await (new := release(wait(), name="sale")).resume()

    assert (await release(wait(), name="sale", **await remedy(new)).resume()).output == [True]


async def test_a_finished_node_never_runs_again_under_a_new_name():
    store, sent = InMemoryStore(), []

    def build(name, **options):
        nodes = {name: lambda state: sent.append(name), "hold": lambda ctx, state: hold(ctx)}
        graph = Graph(Empty, nodes, {"start": name, name: "hold", "hold": "end"}, **options)
        return Agent(Scripted(), strategy=graph, store=store).session("s")

    async def hold(ctx):
        await ctx.wait("wait", "go")

    await waiting(build("send"))
    await (new := build("mail")).resume()

    assert ((await build("mail", **await remedy(new)).resume()).status, sent) == ("completed", ["send"])


class Empty(BaseModel):
    text: str = ""


def desk(store, made, name, *turns, plugins=(), **options):
    def refund(cents: int) -> str:
        made.append(cents)
        if cents < 0:
            raise TimeoutError
        return "Refunded."

    model = Scripted(*turns or [call("refund", cents=5), "Done."])
    tools = [tool(refund, name=name, **options)]
    policy = None if turns else Policy(ask=["refund"])
    return Agent(model, tools=tools, policy=policy, plugins=plugins, store=store).session("s"), model


async def test_a_question_survives_its_tools_absence_and_reaches_its_new_name():
    store, made = InMemoryStore(), []
    await desk(store, made, "refund")[0].run("go")

    absent = await (without := desk(store, made, "pay_back")[0]).resume()
    renamed, _ = desk(store, made, "pay_back", **await remedy(without))
    await renamed.answer("q1", approve=True)

    assert (absent.cause, [question.id for question in absent.questions]) == ("code", ["q1"])
    assert ((await renamed.resume()).output, made) == ("Done.", [5])


async def test_a_rule_on_the_old_name_still_asks_and_a_plugin_sees_the_new_one():
    class Watch(Plugin):
        async def prepare_call(self, ctx, call):
            seen.add(call.name)

    seen = set()
    session, _ = desk(InMemoryStore(), [], "pay_back", aliases=["refund"], plugins=[Watch()])

    assert (len((await session.run("go")).questions), seen) == (1, {"pay_back"})


async def test_a_new_name_does_not_lift_the_hold_after_an_unknown_outcome():
    store, made = InMemoryStore(), []
    turns = [call("refund", cents=-1), "Unsure.", call("pay_back", cents=-1), "Done."]
    await desk(store, made, "refund", *turns)[0].run("go")

    result = await desk(store, made, "pay_back", *turns, aliases=["refund"])[0].run("again")

    assert ([question.cause for question in result.questions], made) == (["unknown_outcome"], [-1])


async def test_a_renamed_subagent_goes_on_under_an_alias(shop):
    store = InMemoryStore()

    def build(name, **options):
        buyer = Agent(Scripted(call("order", sku="A"), "Bought."), name=name, tools=[shop.order])
        model = Scripted(call("buyer", task="Buy"), "Done.")
        return Agent(model, tools=[buyer.as_tool(**options)], policy=Policy(ask=["order"]), store=store), model

    await build("buyer")[0].run("go", session="s")
    agent, model = build("purchaser", aliases=["buyer"])
    await agent.session("s").answer("q1", approve=True)
    await agent.session("s").resume()

    assert (results(model), shop.orders) == (["Bought."], [("A", 1)])


async def test_a_reworded_task_of_another_agent_returns_its_record(release):
    def task(text):
        return lambda ctx: ctx.run_agent("ask", text, agent=Agent(Scripted(lambda history: history[0].text)))

    await waiting(release(task("Summarise"), wait()))

    assert (await release(task("Summarize"), wait()).resume()).output == ["Summarise", True]


@pytest.mark.parametrize("name", ["plan", "research"])
async def test_a_released_run_of_our_strategies_goes_on_with_other_prompts_and_a_new_step(name, monkeypatch):
    module, executor = (plan, plan._PlanExecutor) if name == "plan" else (research, research._ResearchExecutor)
    for prompt in [known for known in vars(module) if known.endswith("_PROMPT")]:
        monkeypatch.setattr(module, prompt, getattr(module, prompt) + " Be brief.")

    async def with_new_step(self, run=executor.run):
        await self.ctx.now("new in this release")
        return await run(self)

    monkeypatch.setattr(executor, "run", with_new_step)
    agent = released_strategies.agents()[name]
    id, records = archive.read_archive(FIXTURES / f"strategies-06fc7a2/{name}.stopped.jsonl")
    await agent.store.append(lease := await agent.store.acquire(id, lambda: None), records)
    await agent.store.release(lease)

    assert (await released_strategies.finish(agent.session(id))).status == "completed"


@pytest.mark.parametrize("options", [{"retired": "buy"}, {"renamed": ["a"]}, {"added": [1]}])
def test_a_careless_option_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        workflow(**options)


@pytest.mark.parametrize("by_agent", [False, True])
async def test_a_map_never_gives_one_item_the_answer_for_another(release, by_agent):
    def label(verb, rows):
        def one(ctx, row):
            agent = Agent(Scripted(lambda history: f"Re: {history[0].text}")) if by_agent else None
            return ctx.run_agent("label", f"{verb} {row['name']}", agent=agent)

        return lambda ctx: ctx.map("rows", one, [{"name": name} for name in rows])

    await waiting(release(label("Sort", "AB"), wait()))

    assert (await release(label("Label", "AC"), wait()).resume()).output[0] == ["Re: Sort A", "Re: Label C"]


async def test_a_write_that_was_removed_before_a_waiting_one_is_to_be_retired(release):
    asking = Policy(rules=[Rule("ask", tool="order", when="sku == 'B'")])
    await release(buy("a"), buy("b", "B"), policy=asking).run("go")

    await (new := release(buy("b", "B"), policy=asking)).resume()

    assert await remedy(new) == {"retired": ["a"]}


@pytest.mark.parametrize("names", [["new", "A", "B"], ["B", "skip"]])
async def test_a_map_whose_list_has_shifted_repeats_no_write(release, shop, names):
    async def pay(ctx, name):
        await look(sku=name)(ctx)
        if name != "skip":
            await buy(sku=name)(ctx)

    before = ["A", "B"] if "new" in names else ["skip", "B"]
    await waiting(release(lambda ctx: ctx.map("rows", pay, before), wait()))
    made = list(shop.orders)

    result = await release(lambda ctx: ctx.map("rows", pay, names), wait()).resume()

    assert (result.cause, shop.orders) == ("code", made)


async def test_an_approval_does_not_count_for_a_call_that_was_declared_as_changed(release, shop):
    asking = Policy(ask=["order"])
    await (old := release(buy(), policy=asking)).run("go")
    await old.answer("q1", approve=True)

    result = await release(buy(sku="B"), policy=asking, changed=["buy"]).resume()

    assert ([question.arguments for question in result.questions], shop.orders) == ([{"sku": "B"}], [])


@workflow
async def payment(ctx: Context, note: str = ""):
    return await wait()(ctx)


@pytest.mark.parametrize(
    ("before", "after", "options"),
    [
        (lambda ctx: ctx.call("a", payment), lambda ctx: ctx.call("b", payment), {"renamed": {"a": "b"}}),
        (lambda ctx: ctx.call("a", payment), lambda ctx: ctx.call("a", payment, note="x"), {"changed": ["a"]}),
        (wait(), lambda ctx: ctx.wait("wait", "went"), {"changed": ["wait"]}),
    ],
)
async def test_a_signal_that_was_taken_is_never_waited_for_again(release, before, after, options):
    await waiting(release(before))
    await (new := release(after)).resume()

    assert (await remedy(new), (await release(after, **options).resume()).output) == (options, [True])


async def test_a_wait_that_has_moved_leaves_none_behind_to_take_its_signal(release):
    def moved(ctx):
        return ctx.run_child("child", wait("inner"))

    await release(wait()).run("go")
    await (new := release(moved)).resume()
    await (mended := release(moved, **await remedy(new))).resume()
    await mended.signal("go")

    assert (await mended.resume()).output == [True]


async def test_a_goal_that_raises_a_key_error_does_not_lock_a_hosted_session():
    @workflow
    async def price(ctx: Context, goal: str):
        return {"apple": 3}[goal]

    async with Hub(Agent(Scripted(), strategy=price)) as hub:
        for goal in ("aple", "apple"):
            after = await hub.send(Caller("clerk"), "s", goal)
            events = [event async for event in hub.follow(Caller("clerk"), "s", after)]

    assert events[-1].output == 3


async def test_a_waiting_call_goes_on_after_the_rename_of_its_tool_is_rolled_back():
    store, made = InMemoryStore(), []
    renamed = tool(lambda cents: None, name="pay_back", aliases=["refund"])
    new = Agent(
        Scripted(call("pay_back", cents=5)), tools=[renamed], policy=Policy(ask=["refund"]), store=store
    ).session("s")
    await new.run("go")
    await new.answer("q1", approve=True)

    assert ((await desk(store, made, "refund")[0].resume()).output, made) == ("Done.", [5])


@pytest.mark.parametrize("unpaid", [buy(), look()], ids=["write", "read"])
async def test_a_renamed_wait_does_not_lose_the_race_that_it_had_won(release, shop, unpaid):
    def sell(key):
        async def race(ctx):
            steps = [asyncio.create_task(wait(key)(ctx)), asyncio.create_task(ctx.sleep(f"{key} limit", 0.05))]
            _, (lost,) = await asyncio.wait(steps, return_when=asyncio.FIRST_COMPLETED)
            lost.cancel()
            return await (ctx.confirm("ok", "Ship?") if lost is steps[1] else unpaid(ctx))

        return release(race)

    await sell("old").signal("go")
    await sell("old").run("go")
    result = await (new := sell("new")).resume()

    assert (await remedy(new), len(result.questions), shop.orders) == ({"renamed": {"old": "new"}}, 1, [])


async def test_a_late_rename_withdraws_the_question_that_was_asked_under_the_new_key(release):
    @workflow
    async def inner(ctx: Context):
        return await buy()(ctx)

    def sell(key, **options):
        return release(lambda ctx: ctx.call(key, inner), wait(), policy=Policy(ask=["inner"]), **options)

    await sell("a").run("go")
    await sell("a").answer("q1", approve=True)
    await sell("a").resume()
    await sell("b").resume()

    result = await sell("b", renamed={"a": "b"}).resume()

    assert (result.status, result.questions, result.waiting_for) == ("waiting", [], ("go",))


async def test_a_yes_counts_after_its_question_was_asked_twice_by_a_careless_rename(release, shop):
    def sell(key, **options):
        async def guarded(ctx):
            return await ctx.confirm(key, "Buy?") and await buy()(ctx)

        return release(guarded, **options)

    await sell("old").run("go")
    await sell("new").resume()
    await (mended := sell("new", renamed={"old": "new"})).resume()
    await mended.answer("q1", approve=True)

    assert (await mended.resume()).output == [BOUGHT]


async def test_a_question_that_was_retired_is_asked_again_after_a_rollback(release):
    def confirm(ctx):
        return ctx.confirm("ok", "Sure?")

    await release(confirm).run("go")
    await release(wait(), retired=["ok"]).resume()

    assert [question.prompt for question in (await release(confirm).resume()).questions] == ["Sure?"]
