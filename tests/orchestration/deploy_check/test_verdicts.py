"""The verdict of a check agrees with a real resume, and the line that it prints mends the run."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

import pytest

from tests.support.deploys import SALE, STOP, Receipt, Warehouse, confirm, payment, reserve, run_to_end, step
from tests.support.shop import Shop, Stall
from tierline import Agent, Budget, Context, Graph, Plan, Plugin, Policy, ToolError, tool, workflow
from tierline.stores import InMemoryStore
from tierline.testing import Scripted, call, check_deploy

SHIP = step("ship")


@pytest.fixture
def store():
    return InMemoryStore()


def options_of(remedy):
    return eval(f"dict({remedy})")


def verdict_of(report):
    (verdict,) = [verdict for verdict, count in report.verdicts.items() if count]
    return verdict


async def nap(ctx, shop):
    await ctx.sleep("nap", 0.001)


async def draft(ctx, shop):
    await ctx.complete("draft", "Draft a note.")


async def note(ctx, shop):
    await ctx.record("note", lambda: shop.log.append("note"))


async def clock(ctx, shop):
    (await ctx.now("now")).isoformat()


async def two_items(ctx, shop, key="save"):
    await ctx.map("rows", lambda item, sku: item.call(key, shop.reserve, sku=sku), ["A", "B"])


async def bug(ctx, shop):
    return {}["missing"]


async def needs_price(ctx, shop):
    (await ctx.call("prices", shop.prices))["A-17"]


async def reserves_best(ctx, shop):
    await ctx.call("reserve", shop.reserve, sku=await ctx.call("best", shop.best_sku))


async def stops_if_closed(ctx, shop):
    return None if await ctx.call("open", shop.is_open) else STOP


async def typed_result(ctx, shop):
    async def reserve(sku: str) -> Receipt: ...

    await ctx.run_tool("reserve", reserve, sku="A-17")


# The code before and after, the verdict, and the remedy.
CHANGES = {
    "nothing": (SALE, SALE, "goes_on", None),
    "later steps": (SALE, [reserve(), payment(), step("audit")], "goes_on", None),
    "a new read": (SALE, [step("best_sku"), *SALE], "goes_on", None),
    "new steps of each kind": (SALE, [draft, note, nap, clock, confirm(), *SALE], "goes_on", None),
    "a removed read": ([step("best_sku"), *SALE], SALE, "goes_on", None),
    "a write moved behind the wait": (SALE, [payment(), reserve(), SHIP], "goes_on", None),
    "a renamed write": (SALE, [reserve("hold"), payment(), SHIP], "blocked", 'renamed={"reserve":"hold"}'),
    "a renamed wait": (SALE, [reserve(), payment("pay"), SHIP], "blocked", 'renamed={"payment":"pay"}'),
    "a rename behind new steps": (
        SALE,
        [step("best_sku"), draft, note, reserve("hold"), payment(), SHIP],
        "blocked",
        'renamed={"reserve":"hold"}',
    ),
    "a rename in a map": (
        [two_items, payment()],
        [lambda ctx, shop: two_items(ctx, shop, "keep"), payment()],
        "blocked",
        'renamed={"save":"keep"}',
    ),
    "a removed write, with one to come": (SALE, [payment(), SHIP], "blocked", 'retired=["reserve"]'),
    "a removed write, with none to come": (SALE, [payment()], "blocked", 'retired=["reserve"]'),
    "a removed write before a question": ([reserve(), confirm()], [confirm()], "blocked", 'retired=["reserve"]'),
    "an added write": (SALE, [step("audit"), *SALE], "blocked", 'added=["audit"]'),
    "other arguments": (SALE, [reserve(sku="B-2"), payment(), SHIP], "blocked", 'changed=["reserve"]'),
    "a bug": (SALE, [reserve(), bug, payment()], "blocked", None),
    "a result that no longer fits": (SALE, [typed_result, payment()], "blocked", None),
    "a placeholder that makes it raise": (SALE, [needs_price, *SALE], "unknown", None),
    "a placeholder in a write": (SALE, [reserves_best, payment(), SHIP], "unknown", 'changed=["reserve"]'),
    "a placeholder that picks the way": (SALE, [stops_if_closed, *SALE], "unknown", 'retired=["reserve"]'),
}


@pytest.mark.parametrize(("before", "after", "verdict", "remedy"), CHANGES.values(), ids=CHANGES)
async def test_the_verdict_is_that_of_a_real_resume(store, before, after, verdict, remedy):
    await Warehouse().agent(before, store).session("s").run("A-17")
    shop = Warehouse()

    report = await check_deploy(shop.agent(after, store))

    assert (verdict_of(report), shop.log, report.ok) == (verdict, [], verdict != "blocked"), report
    assert [found.remedy for found in report.findings if found.kind == verdict] == [remedy] * (verdict != "goes_on")
    real = await run_to_end(shop.agent(after, store), "s")
    assert (real.status, real.cause) == (("failed", "code") if verdict == "blocked" else ("completed", None))


MENDABLE = {name: row for name, row in CHANGES.items() if row[2] == "blocked" and row[3]}


@pytest.mark.parametrize(("before", "after"), [row[:2] for row in MENDABLE.values()], ids=MENDABLE)
async def test_the_printed_line_mends_the_run(store, before, after):
    shop = Warehouse()
    await shop.agent(before, store).session("s").run("A-17")
    reserved = list(shop.log)
    printed = str(await check_deploy(shop.agent(after, store))).partition("To mend it: ")[2].splitlines()[0]

    mended = shop.agent(after, store, **options_of(printed))

    assert verdict_of(await check_deploy(mended)) == "goes_on"
    assert (await run_to_end(mended, "s")).status == "completed"
    assert [entry for entry in shop.log if entry.startswith("reserve")] == reserved


async def test_a_write_that_was_removed_before_one_that_awaits_approval_is_to_be_retired(store):
    policy = Policy(ask=["ship"])
    await Warehouse().agent([reserve(), SHIP], store, policy).session("s").run("A-17")

    (finding,) = (await check_deploy(Warehouse().agent([SHIP], store, policy))).findings

    assert (finding.kind, finding.remedy) == ("blocked", 'retired=["reserve"]')
    mended = Warehouse().agent([SHIP], store, policy, **options_of(finding.remedy))
    assert (await run_to_end(mended, "s")).status == "completed"


@pytest.mark.parametrize(
    ("after", "words"),
    [
        ([confirm(prompt="Really?")], "The question 'ok' has changed, so it would be asked again."),
        ([step("best_sku"), confirm(prompt="Really?")], "The question 'ok' has changed, so it would be asked again."),
        ([confirm("fine")], 'If they are the same: renamed={"ok":"fine"}'),
    ],
)
async def test_a_question_that_would_be_asked_again_is_listed(store, after, words):
    await Warehouse().agent([confirm()], store).session("s").run("A-17")

    report = await check_deploy(Warehouse().agent(after, store))

    assert (verdict_of(report), report.findings[0].kind) == ("goes_on", "asks_again")
    assert words in report.findings[0].message


@pytest.mark.parametrize(("has_gone_on", "kind"), [(False, "asks_again"), (True, "blocked")])
async def test_a_signal_that_no_longer_fits_its_type(store, has_gone_on, kind):
    session = Warehouse().agent([payment(), confirm()], store).session("s")
    await session.run("A-17")
    await session.signal("paid", {"cents": 5})
    if has_gone_on:
        await session.resume()

    report = await check_deploy(Warehouse().agent([payment(output=Receipt), confirm()], store))

    assert report.findings[0].kind == kind
    assert "no longer fits" in report.findings[0].message


async def test_a_loop_that_never_comes_to_its_recorded_write_ends_without_a_verdict(store):
    async def poll(ctx, shop):
        for number in range(10**9):
            await ctx.sleep(f"nap{number}", timedelta(days=1))

    await Warehouse().agent(SALE, store).session("s").run("A-17")

    assert verdict_of(await check_deploy(Warehouse().agent([poll], store))) == "unknown"


async def test_code_that_reads_deps_has_a_verdict_only_with_them(store):
    async def reserve_from_deps(ctx, shop):
        await ctx.call("reserve", shop.reserve, sku=ctx.deps["sku"])

    agent = Warehouse().agent([reserve_from_deps, payment()], store)
    await agent.session("s").run("A-17", deps={"sku": "A-17"})

    assert verdict_of(await check_deploy(agent)) == "unknown"
    assert verdict_of(await check_deploy(agent, deps={"sku": "A-17"})) == "goes_on"


async def test_a_run_that_failed_on_purpose_does_not_hold_up_a_deploy(store):
    async def refuse(ctx, shop):
        raise ToolError("Sold out.")

    agent = Warehouse().agent([reserve(), refuse], store)
    await agent.session("s").run("A-17")

    report = await check_deploy(agent)

    assert (verdict_of(report), report.ok, report.findings[0].message) == ("fails", True, "Sold out.")


async def test_a_write_that_a_live_process_is_making_is_left_to_it(store):
    stall = Stall(reconcile=lambda: pytest.fail("No hook may run."))
    agent = Warehouse().agent([lambda ctx, shop: ctx.call("stall", stall.tool)], store)
    running = asyncio.create_task(agent.session("s").run("A-17"))
    await stall.entered.wait()

    report = await check_deploy(agent)

    stall.release.set()
    assert (verdict_of(report), (await running).status, stall.runs) == ("goes_on", "completed", 1)


async def test_another_strategy_is_blocked_and_a_renamed_one_is_mended_by_an_alias(store):
    await Warehouse().agent(SALE, store).session("s").run("A-17")

    (plain,) = (await check_deploy(Agent(Scripted(), name="shop", store=store))).findings
    (renamed,) = (await check_deploy(Warehouse().agent(SALE, store, name="sale"))).findings

    assert [(one.kind, one.remedy) for one in (plain, renamed)] == [("blocked", None), ("blocked", 'aliases=["sell"]')]
    assert (await check_deploy(Warehouse().agent(SALE, store, name="sale", **options_of(renamed.remedy)))).ok


def buyer(store, tools, *script, **options):
    return Agent(Scripted(*script), name="buyer", tools=tools, policy=Policy(ask=["order"]), store=store, **options)


async def order(sku: str) -> str:
    return "ordered"


async def order_with_units(sku: str, units: int) -> str:
    return "ordered"


@pytest.mark.parametrize("is_approved", [False, True])
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("tools", "verdict", "remedy"),
    [
        ([tool(order)], "goes_on", None),
        ([], "blocked", 'aliases=["order"]'),
        ([tool(order, name="buy", aliases=["order"])], "goes_on", None),
        ([tool(order_with_units, name="order")], "blocked", None),
    ],
)
async def test_a_call_that_waits_for_approval_or_has_it(store, tools, verdict, remedy, background, is_approved):
    session = buyer(store, [tool(order, background=background)], call("order", sku="A"), "Asked.").session("s")
    (question,) = (await session.run("Buy")).questions
    if is_approved:
        await session.answer(question.id, approve=True)
    agent = buyer(store, tools, lambda messages: "Done.")

    report = await check_deploy(agent)

    assert (verdict_of(report), [finding.remedy for finding in report.findings if finding.remedy]) == (
        verdict,
        [remedy] if remedy else [],
    )
    await run_to_end(agent, "s")
    has_run = any(event.type == "tool.finished" and event.outcome == "ok" for event in await session.events())
    assert has_run == (verdict == "goes_on")


async def test_the_tool_of_a_subagent_is_missed(store):
    def manager(tools):
        helper = buyer(store, tools, call("order", sku="A"))
        return Agent(Scripted(call("buyer", task="Buy")), tools=[helper], store=store)

    await manager([order]).run("Buy")

    assert verdict_of(await check_deploy(manager([order]))) == "goes_on"
    assert [finding.remedy for finding in (await check_deploy(manager([]))).findings] == ['aliases=["order"]']


async def test_a_bug_in_a_workflow_that_is_a_tool_would_lose_its_progress(store):
    def agent(has_bug):
        @workflow
        async def sell(ctx: Context) -> None:
            await ctx.wait("payment", "paid")
            return {}["missing"] if has_bug else None

        return Agent(Scripted(call("sell")), tools=[sell], store=store)

    await agent(False).session("s").run("Sell")
    await agent(False).session("s").signal("paid")

    assert [verdict_of(await check_deploy(agent(has_bug))) for has_bug in (False, True)] == ["goes_on", "blocked"]


@dataclass
class Parcel:
    weight: int = 0


async def test_a_graph_is_checked_without_running_its_nodes(store):
    ran = []

    def weigh(state: Parcel) -> dict:
        ran.append("weigh")
        return {"weight": 3}

    async def send(ctx: Context, state: Parcel) -> None:
        await ctx.wait("payment", "paid")

    def agent(first, **options):
        edges = {"start": first, first: "send", "send": "end"}
        graph = Graph(Parcel, nodes={first: weigh, "send": send}, edges=edges, **options)
        return Agent(Scripted(), strategy=graph, store=store)

    await agent("weigh").session("s").run("{}")

    (finding,) = (await check_deploy(agent("scale"))).findings
    mended = agent("scale", **options_of(finding.remedy))

    assert verdict_of(await check_deploy(agent("weigh"))) == verdict_of(await check_deploy(mended)) == "goes_on"
    assert verdict_of(await check_deploy(agent("scale", added=["scale"], retired=["weigh"]))) == "goes_on"
    assert ((await run_to_end(mended, "s")).status, ran) == ("completed", ["weigh"])


async def test_a_plan_whose_step_waits_for_approval(store):
    plan = '{"steps": [{"id": 1, "task": "Order A."}]}'
    await buyer(store, [order], plan, call("order", sku="A"), strategy=Plan()).run("Buy")

    verdicts = [verdict_of(await check_deploy(buyer(store, tools, strategy=Plan()))) for tools in ([order], [])]

    assert verdicts == ["goes_on", "blocked"]


async def test_research_whose_reader_waits_for_approval(store):
    def agent(tools, *script):
        return Agent(Scripted(*script), tools=tools, policy=Policy(ask=["stock"]), strategy="research", store=store)

    def script(messages):
        return call("stock", sku="A") if "Your question is" in messages[0].text else '{"questions": ["How many?"]}'

    stock = Shop().stock
    assert (await agent([stock], script).run("Count")).questions

    assert [verdict_of(await check_deploy(agent(tools))) for tools in ([stock], [])] == ["goes_on", "blocked"]


async def test_a_bug_in_a_node_that_the_check_does_not_run_is_not_said_to_be_mended(store):
    def weigh(state: Parcel) -> dict:
        return {}["missing"]

    graph = Graph(Parcel, nodes=[weigh], edges={"start": "weigh", "weigh": "end"})
    agent = Agent(Scripted(), strategy=graph, store=store)
    assert (await agent.run("{}")).cause == "code"

    assert verdict_of(await check_deploy(agent)) == "unknown"


@pytest.mark.parametrize("strategy", ["react", "plan"])
async def test_a_run_at_its_limit_would_go_on_and_no_model_is_asked(store, strategy):
    shop = Shop()
    model = Scripted(lambda messages: call("stock", sku=str(len(messages))))
    agent = Agent(model, tools=[shop.stock], strategy=strategy, budget=Budget(steps=1), store=store)
    assert (await agent.run("Count")).status == "limit"

    assert (verdict_of(await check_deploy(agent)), len(model.requests)) == ("goes_on", 1)


class Spy(Plugin):
    def __init__(self, tools=()):
        self.heard = []
        self._tools = tools

    async def tools(self, ctx):
        return self._tools

    async def instructions(self, ctx):
        self.heard.append("instructions")

    async def prepare_input(self, ctx, text):
        self.heard.append("prepare_input")

    async def prepare_call(self, ctx, call):
        self.heard.append("prepare_call")

    async def around_run(self, ctx, proceed):
        self.heard.append("around_run")
        return await proceed()

    async def around_model(self, ctx, request, proceed):
        self.heard.append("around_model")
        return await proceed(request)

    async def around_tool(self, ctx, call, proceed):
        self.heard.append("around_tool")
        return await proceed(call)

    async def on_event(self, event):
        self.heard.append("on_event")


@pytest.mark.parametrize("is_approved", [False, True])
async def test_a_plugin_gives_its_tools_and_hears_nothing(store, is_approved):
    spy = Spy([order])
    agent = buyer(store, [], call("order", sku="A"), plugins=[spy])
    (question,) = (await agent.session("s").run("Buy")).questions
    await agent.session("s").answer(question.id, approve=is_approved)
    await agent.session("s").send("Any news?")
    spy.heard.clear()

    assert (verdict_of(await check_deploy(agent)), spy.heard) == ("goes_on", [])


async def test_an_undo_under_way_needs_its_hook_and_does_not_run_it(store):
    spy = Spy()

    def release(sku: str) -> None:
        spy.heard.append("release")

    def manager(**options):
        model = Scripted(call("order", sku="A"), "Ordered.")
        helper = Agent(model, name="buyer", tools=[tool(order, **options)], plugins=[spy])
        script = Scripted(call("buyer", task="Buy"), "Done.")
        return Agent(script, tools=[helper], policy=Policy(ask=["release"]), store=store)

    session = manager(undo=release).session("s")
    await session.run("Buy")
    (question,) = (await session.undo()).questions
    await session.answer(question.id, approve=True)
    spy.heard.clear()

    verdicts = [verdict_of(await check_deploy(agent)) for agent in (manager(undo=release), manager())]

    assert (verdicts, spy.heard) == (["goes_on", "blocked"], [])
