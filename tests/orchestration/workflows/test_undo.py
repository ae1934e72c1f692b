"""`session.undo`, and workflows that undo themselves."""

import asyncio

import pytest
from pydantic import BaseModel

from tests.support.shop import results, texts
from tierline import Agent, Code, Context, Policy, Rule, ToolError, tool, workflow
from tierline.errors import UsageError
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.testing import Scripted, call, check_deploy


class Charge(BaseModel):
    id: str


class Depot:
    """`faults` has the error that a tool raises at its next call, after its effect if that is a timeout."""

    def __init__(self):
        self.log = []
        self.faults = {}
        self.store = InMemoryStore()

    def act(self, name, detail):
        fault = self.faults.pop(name, None)
        if not fault or isinstance(fault, TimeoutError):
            self.log.append(f"{name} {detail}")
        if fault:
            raise fault

    def release(self, sku: str, units):
        self.act("release", f"{units} {sku}")

    @tool(undo=release)
    def reserve(self, sku: str, units: int = 2):
        self.act("reserve", sku)

    async def refund(self, ctx: Context, result):
        self.act("refund", result and result.id)

    @tool(undo=refund)
    def charge(self, cents: int) -> Charge:
        self.act("charge", cents)
        return Charge(id="c1")

    def ship(self):
        self.act("ship", "it")

    def chat(self, *turns, **options):
        self.model = Scripted(
            *turns or [[call("reserve", sku="A"), call("charge", cents=5)], call("ship"), "Ok.", "Hi."]
        )
        tools = options.pop("tools", [self.reserve, self.charge, self.ship])
        return Agent(self.model, tools=tools, store=self.store, **options).session("s")

    def sale(self, **options):
        async def sell(ctx: Context, sku: str):
            await ctx.call("reserve", self.reserve, sku=sku)
            await ctx.run_child("pay", lambda ctx: ctx.call("charge", self.charge, cents=5))
            await ctx.call("ship", self.ship)

        return workflow(sell, **options)


@pytest.fixture
def depot():
    return Depot()


def statuses(items):
    return [(item.tool, item.status) for item in items]


SOLD = ["reserve A", "charge 5", "ship it"]
UNDONE = ["refund c1", "release 2 A"]


async def test_writes_are_undone_last_first_and_once(depot):
    await depot.chat().run("Sell")

    plan = await depot.chat().undo_plan()
    first = await depot.chat().undo()
    second = await depot.chat().undo()

    assert statuses(plan) == [("ship", "irreversible"), ("charge", "pending"), ("reserve", "pending")]
    assert (
        statuses(first.undo)
        == statuses(second.undo)
        == [("ship", "irreversible"), ("charge", "undone"), ("reserve", "undone")]
    )
    assert (first.status, depot.log) == ("completed", SOLD + UNDONE)


async def test_the_model_is_told_what_was_undone_and_is_not_asked_before_the_next_goal(depot):
    await depot.chat().run("Sell")
    await (session := depot.chat()).undo()
    await session.resume()
    assert depot.model.requests == []

    await session.run("Hello")

    told, goal = texts(depot.model)[-2:]
    assert ('were undone: charge {"cents":5} (by refund); reserve' in told, "cannot be undone: ship" in told, goal) == (
        True,
        True,
        "Hello",
    )


async def test_an_earlier_run_is_undone_by_its_number(depot):
    await (session := depot.chat()).run("Sell")
    await session.run("Thanks")

    assert (await session.undo()).undo == ()
    await session.undo(run=1)
    assert depot.log == SOLD + UNDONE
    with pytest.raises(UsageError, match="no run 9"):
        await session.undo(run=9)


async def test_an_undo_waits_for_approval_and_a_denial_keeps_that_write(depot):
    policy = Policy(ask=["refund"], rules=[Rule("ask", tool="release", when="units > 1")])
    await (session := depot.chat(policy=policy)).run("Sell")

    (refund,) = (await session.undo()).questions
    await session.answer(refund, approve=False)
    (release,) = (await depot.chat(policy=policy).undo()).questions
    await session.answer(release, approve=True)
    result = await session.resume()

    assert (refund.tool, refund.arguments) == ("refund", {"cents": 5, "result": {"id": "c1"}})
    assert (statuses(result.undo)[1:], depot.log) == (
        [("charge", "kept"), ("reserve", "undone")],
        [*SOLD, "release 2 A"],
    )


async def test_writes_at_any_depth_are_found_anew_and_keep_their_agents_policy(depot):
    def build():
        seller = Agent(
            Scripted(call("sell", sku="A"), "Sold."),
            name="seller",
            tools=[depot.sale()],
            policy=Policy(deny=["release"]),
        )
        return depot.chat(call("seller", task="Sell"), "Ok.", tools=[seller])

    await build().run("Sell")
    result = await build().undo()

    assert (statuses(result.undo)[1:], depot.log) == ([("charge", "undone"), ("reserve", "kept")], [*SOLD, "refund c1"])


async def test_the_writes_of_a_script_are_undone(depot):
    session = depot.chat(call("run_code", code="await reserve(sku='A')"), "Ok.", strategy=Code())
    await session.run("Sell")
    await session.undo()

    assert depot.log == ["reserve A", "release 2 A"]


async def test_the_writes_of_a_plan_are_undone(depot):
    def model(history):
        if "Plan the work" in history[0].text:
            return '{"steps": [{"id": 1, "task": "Reserve"}]}'
        if "Your step" not in history[0].text:
            return "Ok."
        return '{"result": "Done", "succeeded": true}' if history[1:] else call("reserve", sku="A")

    await depot.chat(model, strategy="plan").run("Sell")
    await depot.chat(model, strategy="plan").undo()

    assert depot.log == ["reserve A", "release 2 A"]


async def test_a_waiting_run_is_cancelled_and_undone(depot):
    await (session := depot.chat(strategy=depot.sale(), tools=[], policy=Policy(ask=["ship"]))).run("A")

    result = await session.undo()

    assert (result.status, result.questions, depot.log) == ("completed", [], SOLD[:2] + UNDONE)


async def test_a_failed_hook_fails_the_undo_and_a_resume_tries_only_that_again(depot):
    await (session := depot.chat()).run("Sell")
    depot.faults["refund"] = ValueError("The bank is closed.")

    failed = await session.undo()
    mended = await session.resume()

    assert (failed.status, "The bank is closed." in failed.error, mended.status) == ("failed", True, "completed")
    assert depot.log == [*SOLD, "release 2 A", "refund c1"]


@pytest.mark.parametrize(("approve", "status", "refunds"), [(True, "undone", 2), (False, "unknown", 1)])
async def test_an_undo_whose_outcome_is_unknown_is_repeated_only_by_a_person(depot, approve, status, refunds):
    await (session := depot.chat()).run("Sell")
    depot.faults["refund"] = TimeoutError()

    (question,) = (await session.undo()).questions
    await session.answer(question, approve=approve)
    result = await session.resume()

    assert (question.cause, result.undo[1].status, depot.log.count("refund c1")) == ("unknown_outcome", status, refunds)


@pytest.mark.parametrize(("approve", "refunds"), [(True, ["refund None"]), (False, [])])
async def test_a_person_says_whether_to_undo_a_write_whose_outcome_is_unknown(depot, approve, refunds):
    depot.faults["charge"] = TimeoutError()
    await (session := depot.chat()).run("Sell")

    (question,) = (await session.undo()).questions
    await session.answer(question, approve=approve)
    await session.resume()

    assert (question.cause, question.tool, depot.log) == ("unknown_outcome", "charge", [*SOLD, *refunds, "release 2 A"])


async def test_a_fork_asks_before_it_undoes_what_its_parent_did(depot):
    await (session := depot.chat()).run("Sell")

    result = await (await session.fork()).undo()

    assert ([question.cause for question in result.questions], depot.log) == (["fork"], SOLD)


async def test_a_workflow_undoes_itself_and_stays_failed(depot):
    depot.faults["ship"] = ToolError("No carrier.")
    session = depot.chat(strategy=depot.sale(undo_on_failure=True), tools=[], policy=Policy(ask=["release"]))

    await session.answer((await session.run("A")).questions[0], approve=True)
    result = await session.resume()
    again = await session.resume(retry_failed=True)

    assert (result.status, statuses(result.undo)) == ("failed", [("charge", "undone"), ("reserve", "undone")])
    assert (again.error, depot.log) == (result.error, SOLD[:2] + UNDONE)
    assert result.error.startswith("No carrier.\nThese writes were undone: charge")


async def test_the_model_learns_that_its_workflow_undid_itself(depot):
    depot.faults["ship"] = ToolError("No carrier.")

    await depot.chat(call("sell", sku="A"), "Sorry.", tools=[depot.sale(undo_on_failure=True)]).run("Sell")

    (told,) = results(depot.model)
    assert (told.count("were undone"), "do not repeat" in told, depot.log) == (1, False, SOLD[:2] + UNDONE)


async def test_nothing_is_undone_past_a_shipment_that_may_have_left_unless_a_person_says_so(depot):
    depot.faults["ship"] = TimeoutError()
    session = depot.chat(strategy=depot.sale(undo_on_failure=True), tools=[])

    await session.answer((await session.run("A")).questions[0], approve=False)
    result = await session.resume()

    assert ([status for _, status in statuses(result.undo)], depot.log) == (["irreversible", "kept", "kept"], SOLD)


async def test_a_bug_undoes_nothing_and_the_mended_code_goes_on(depot):
    def release(prices):
        async def sell(ctx: Context, sku: str):
            await ctx.call("reserve", depot.reserve, sku=sku)
            return prices[sku]

        return depot.chat(call("sell", sku="A"), "Ok.", tools=[workflow(sell, undo_on_failure=True)])

    assert (await release({}).run("Sell")).cause == "code"
    assert ((await release({"A": 5}).resume()).output, depot.log) == ("Ok.", ["reserve A"])


async def test_a_write_that_is_still_going_when_its_workflow_fails_is_undone_too(depot):
    @tool(undo=lambda: depot.log.append("undone"))
    async def slow():
        await asyncio.sleep(0.05)
        depot.log.append("made")

    @workflow(undo_on_failure=True)
    async def both(ctx: Context, goal: str):
        await asyncio.gather(ctx.call("slow", slow), ctx.call("ship", depot.ship))

    depot.faults["ship"] = ToolError("No carrier.")
    result = await depot.chat(strategy=both).run("go")

    assert (depot.log, result.undo[0].undo_tool) == (["made", "undone"], "undo_slow")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"undo": lambda order_id: None}, "takes order_id"),
        ({"undo": "release"}, "must be a function"),
        ({"undo": lambda: None, "effect": "read"}, "must have the effect"),
    ],
)
def test_a_hook_that_cannot_work_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Agent(Scripted(), tools=[tool(lambda sku: None, name="reserve", **options)])


async def test_a_hook_can_find_an_unknown_write_by_its_key(depot):
    payments = {}

    @tool(undo=lambda original_key: payments.pop(original_key))
    def pay(ctx: Context, cents: int):
        payments[ctx.idempotency_key] = cents
        raise TimeoutError

    await (session := depot.chat(call("pay", cents=5), "Unsure.", tools=[pay])).run("Pay")
    await session.answer((await session.undo()).questions[0], approve=True)

    assert ((await session.resume()).undo[0].result, payments) == (5, {})


async def test_a_plan_can_be_made_of_a_run_whose_sleep_is_over(depot, monkeypatch):
    @workflow
    async def flow(ctx: Context, goal: str):
        await ctx.call("reserve", depot.reserve, sku="A")
        await asyncio.gather(ctx.sleep("nap", 0.3), ctx.confirm("ok", "Go?"))

    monkeypatch.setattr("tierline.orchestration.kernel.supervisor.IN_PROCESS_SLEEP_SECONDS", 0)
    await (session := depot.chat(strategy=flow, tools=[])).run("go")
    await asyncio.sleep(0.3)

    assert statuses(await session.undo_plan()) == [("reserve", "pending")]


async def test_a_hook_whose_result_cannot_be_kept_is_not_called_again(depot):
    book = tool(lambda: None, name="book", undo=lambda: depot.log.append("undone") or object())
    await (session := depot.chat(call("book"), "Ok.", tools=[book])).run("Book")

    assert ([(await session.undo()).status for _ in range(2)], depot.log) == (["completed"] * 2, ["undone"])


async def test_a_fork_in_the_middle_of_an_undo_asks_before_it_repeats_its_parents(depot):
    await (session := depot.chat()).run("Sell")
    await session.undo()
    requested = next(
        event for event in await session.events() if getattr(event, "undoes", None) and event.path != "run2"
    )

    result = await (await session.fork(at=requested.seq)).resume()

    assert ([question.cause for question in result.questions], depot.log) == (["fork"], SOLD + UNDONE)


async def test_a_background_order_is_undone_after_the_customer_has_talked_on(depot):
    def build():
        turns = (call("sell", sku="A"), "Ordered.", "Not yet.")
        return depot.chat(*turns, tools=[depot.sale(background=True)], policy=Policy(ask=["ship"]))

    await build().run("Sell")
    await build().run("Any news?")
    await build().undo()

    assert depot.log == SOLD[:2] + UNDONE


def misspelt(sku: str):
    return sku.lenght


@pytest.mark.parametrize(
    "step",
    [
        lambda ctx: ctx.call("ship", misspelt, order="A"),
        lambda ctx: ctx.call("ship", misspelt, sku="A"),
        lambda ctx: ctx.call("ship", "shipp"),
        lambda ctx: ctx.call("reserve", "ship"),
        lambda ctx: ctx.run_child("child", lambda ctx: ctx.call("ship", misspelt, sku="A")),
    ],
    ids=["keyword", "body", "name", "key", "nested"],
)
async def test_a_bug_in_a_step_undoes_nothing(depot, step):
    @workflow(undo_on_failure=True)
    async def sell(ctx: Context, sku: str):
        await ctx.call("reserve", depot.reserve, sku=sku)
        await step(ctx)

    session = depot.chat(strategy=sell)

    assert ([(await session.run("A")).cause, (await session.resume()).cause], depot.log) == (
        ["code"] * 2,
        ["reserve A"],
    )


async def test_hooks_are_found_behind_new_steps_and_new_parameters(depot):
    @tool(effect="read")
    def price(sku: str) -> int:
        depot.log.append("price")

    @tool(name="reserve", undo=depot.release)
    def reserve(sku: str, depot: str, units: int = 2): ...

    @workflow
    async def sell(ctx: Context, sku: str):
        await ctx.now("start")
        await ctx.call("reserve", reserve, sku=sku, depot="north")
        cents = await ctx.call("price", price, sku=sku)
        await ctx.run_child("pay", lambda ctx: ctx.call("charge", depot.charge, cents=cents))

    await depot.chat(strategy=depot.sale(), tools=[]).run("A")
    await depot.chat(strategy=sell, tools=[]).undo()

    assert depot.log == SOLD + UNDONE


async def test_a_check_leaves_out_a_workflow_that_has_undone_itself(depot):
    depot.faults["ship"] = ToolError("No carrier.")
    agent = Agent(Scripted(), strategy=depot.sale(undo_on_failure=True))
    await agent.run("A")

    assert sum((await check_deploy(agent)).verdicts.values()) == 0
