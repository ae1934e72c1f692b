"""Retries of a tool, of a workflow's failed steps, and of a whole job."""

import asyncio

import httpx
import pytest

from tests.support.shop import Stall, of_type, results
from tierline import Agent, Context, ModelError, Policy, ToolError, tool, workflow
from tierline.core import limits
from tierline.errors import UsageError
from tierline.testing import Scripted, call


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(limits, "RETRY_DELAY", 0.001)


def flaky(errors, name="fetch", **options):
    """A tool that raises these in turn, and the idempotency keys of its calls."""
    keys = []

    async def fetch(ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        if errors:
            raise errors.pop(0)
        return "ok"

    return tool(fetch, name=name, **options), keys


def session(function, model=None, **options):
    return Agent(model or Scripted(), strategy=workflow(function), **options).session("s")


@pytest.mark.parametrize(
    ("effect", "error", "calls", "outcome"),
    [
        ("read", ConnectionError(), 5, "ok"),
        ("read", TimeoutError(), 5, "ok"),
        ("read", ToolError("No such order."), 1, "error"),
        ("idempotent", httpx.ReadTimeout("slow"), 5, "ok"),
        ("write", httpx.ConnectError("refused"), 1, "error"),
        ("write", httpx.ReadTimeout("slow"), 1, "unknown"),
        ("write", ConnectionResetError(), 1, "unknown"),
        ("write", ValueError("half done"), 1, "error"),
    ],
)
async def test_only_what_is_safe_is_tried_again(effect, error, calls, outcome):
    fetch, keys = flaky([error] * 4, effect=effect, retries=4)
    await (chat := Agent(Scripted(call("fetch"), "Done."), tools=[fetch]).session()).run("go")

    assert (len(keys), len(set(keys)), (await of_type(chat, "tool.finished"))[0].outcome) == (calls, 1, outcome)


async def test_the_last_error_reaches_the_model_and_the_waits_grow(monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(limits, "RETRY_DELAY", 4)
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(waits.append(seconds) or 0))
    fetch, _ = flaky([OSError(number) for number in range(9)], effect="read", retries=5)

    await Agent(model := Scripted(call("fetch"), "Failed."), tools=[fetch]).run("go")

    assert results(model) == ["Error: OSError: 5"]
    assert all(most / 2 <= wait <= most for wait, most in zip(filter(None, waits), [4, 8, 16, 30, 30], strict=True))


async def test_a_resume_tries_a_failed_step_again_only_if_asked(shop):
    fetch, _ = flaky([ConnectionError()], effect="read")

    async def flow(ctx: Context, goal: str):
        await ctx.call("buy", shop.order, sku="A")
        return await ctx.call("fetch", fetch)

    await (job := session(flow)).run("go")

    assert (await job.resume()).status == "failed"
    assert ((await job.resume(retry_failed=True)).output, len(shop.orders)) == ("ok", 1)


async def test_the_failures_that_a_map_collected_can_be_tried_again_after_it_completed(shop):
    refused = set(range(0, 20, 2))

    def model(history):
        return ModelError("400") if int(history[0].text) in refused else history[0].text

    async def row(ctx, number):
        return await ctx.call("save", shop.order, sku=await ctx.complete("read", str(number)))

    async def flow(ctx: Context, goal: str):
        rows = await ctx.map("rows", row, range(20), limit=3, return_exceptions=True)
        return sum(isinstance(found, ToolError) for found in rows)

    first = await (job := session(flow, Scripted(model))).run("go")
    refused.intersection_update([4])
    second = await job.resume(retry_failed=True)

    assert (first.output, second.output, len(shop.orders), len(set(shop.orders))) == (10, 1, 19, 19)


async def test_a_failed_inner_workflow_goes_on_without_repeating_its_writes(shop):
    fetch, _ = flaky([ConnectionError()], effect="read")

    @workflow
    async def inner(ctx: Context):
        await ctx.call("buy", shop.order, sku="A")
        return await ctx.call("fetch", fetch)

    async def flow(ctx: Context, goal: str):
        return await ctx.call("inner", inner)

    await (job := session(flow)).run("go")

    assert ((await job.resume(retry_failed=True)).output, len(shop.orders)) == ("ok", 1)


async def test_a_failure_that_led_to_another_write_stands(shop, caplog):
    first_choice, keys = flaky([ValueError("Declined.")])

    async def flow(ctx: Context, goal: str):
        try:
            return await ctx.call("first", first_choice)
        except ToolError:
            return await ctx.call("second", shop.order, sku="A")

    await (job := session(flow)).run("go")
    await job.resume(retry_failed=True)

    assert (len(keys), len(shop.orders), "so it stands: first" in caplog.text) == (1, 1, True)


async def test_an_unknown_write_is_not_tried_again_and_a_failed_one_needs_a_new_approval():
    unknown, unknown_keys = flaky([TimeoutError()], name="pay")
    refused, _ = flaky([ValueError("Declined.")])

    async def flow(ctx: Context, goal: str):
        await ctx.map("all", lambda ctx, one: ctx.call("call", one), [unknown, refused])

    await (job := session(flow, policy=Policy(ask=["fetch"]))).run("go")
    await job.answer("q1", approve=True)
    await job.resume()
    result = await job.resume(retry_failed=True)

    assert (len(unknown_keys), [question.tool for question in result.questions]) == (1, ["fetch"])


async def test_one_call_starts_a_job_goes_on_with_it_or_returns_its_result(shop):
    stall = Stall("read")

    async def flow(ctx: Context, goal: str):
        await ctx.call("buy", shop.order, sku=goal)
        return await ctx.call("stall", stall.tool)

    await (job := session(flow))._create("agent", None)  # A kill can leave a session without its goal.
    interrupted = asyncio.create_task(job.run_or_resume("A"))
    await stall.entered.wait()
    interrupted.cancel()
    await asyncio.wait([interrupted])
    stall.release.set()

    assert [(await job.run_or_resume("A")).output for _ in range(2)] == ["released"] * 2
    assert (len(shop.orders), stall.runs) == (1, 2)
    with pytest.raises(UsageError, match="another goal"):
        await job.run_or_resume("B")


async def test_a_job_that_a_person_cancelled_stays_so():
    async def flow(ctx: Context, goal: str):
        await ctx.wait("go", "go")

    await (job := session(flow)).run_or_resume("go")
    await job.cancel(by="clerk")

    assert (await job.run_or_resume("go")).status == "cancelled"


async def test_a_failure_stands_while_a_person_is_asked_about_the_write_after_it(shop):
    first_choice, keys = flaky([ValueError("Declined.")])

    async def flow(ctx: Context, goal: str):
        try:
            return await ctx.call("first", first_choice)
        except ToolError:
            return await ctx.call("second", shop.order, sku="A")

    await (job := session(flow, policy=Policy(ask=["order"]))).run("go")

    assert ((await job.resume(retry_failed=True)).status, len(keys)) == ("waiting", 1)


async def test_what_was_made_of_a_failure_is_made_again_and_other_items_keep_their_answers():
    fetch, _ = flaky([ConnectionError()], effect="read")
    wording = ["Sort"]

    async def row(ctx, name):
        return await ctx.call("fetch", fetch), await ctx.complete("label", f"{wording[0]} {name}")

    async def flow(ctx: Context, goal: str):
        rows = await ctx.map("rows", row, "AB", limit=1, return_exceptions=True)
        failed = await ctx.record("count", lambda: sum(isinstance(one, ToolError) for one in rows))
        return [await ctx.complete("report", f"{failed} failed"), rows[1][1]]

    await (job := session(flow, Scripted(lambda history: history[0].text))).run("go")
    wording[0] = "Label"

    assert (await job.resume(retry_failed=True)).output == ["0 failed", "Sort B"]


async def test_a_failure_in_a_child_stands_if_its_parent_then_wrote(shop):
    first_choice, keys = flaky([ValueError("Declined.")])

    async def flow(ctx: Context, goal: str):
        try:
            return await ctx.run_child("first", lambda ctx: ctx.call("pay", first_choice))
        except ToolError:
            return await ctx.call("second", shop.order, sku="A")

    await (job := session(flow)).run("go")

    assert ((await job.resume(retry_failed=True)).status, len(keys)) == ("completed", 1)


async def test_a_failed_write_is_tried_again_with_its_mended_arguments(shop):
    units = ["many"]

    async def flow(ctx: Context, goal: str):
        return await ctx.call("buy", shop.order, sku="A", units=units[0])

    await (job := session(flow)).run("go")
    units[0] = 3
    await job.resume(retry_failed=True)

    assert shop.orders == [("A", 3)]


async def test_a_fork_does_not_spend_its_parents_approval_on_a_retry():
    pay, keys = flaky([ValueError("Declined.")])

    async def flow(ctx: Context, goal: str):
        if await ctx.confirm("ok", "Pay?"):
            await asyncio.gather(ctx.call("pay", pay), return_exceptions=True)

    await (job := session(flow)).run("go")
    await job.answer("q1", approve=True)
    await job.resume()
    result = await (await job.fork()).resume(retry_failed=True)

    assert ([question.cause for question in result.questions], len(keys)) == (["fork"], 1)


async def test_a_question_that_an_interrupt_withdrew_is_asked_again():
    stall = Stall("read")

    async def flow(ctx: Context, goal: str):
        return await asyncio.gather(ctx.confirm("ok", "Go?"), ctx.call("stall", stall.tool))

    interrupted = asyncio.create_task((job := session(flow)).run_or_resume("go"))
    await stall.entered.wait()
    interrupted.cancel()
    await asyncio.wait([interrupted])
    stall.release.set()

    assert [question.prompt for question in (await job.run_or_resume("go")).questions] == ["Go?"]


async def test_a_job_does_not_return_the_result_of_a_later_goal():
    await (chat := Agent(Scripted("A.", "B.")).session()).run_or_resume("A")
    await chat.run("B")

    with pytest.raises(UsageError, match="since this job"):
        await chat.run_or_resume("A")


async def test_the_loser_of_a_race_is_not_brought_back_by_an_interrupt(shop):
    stall = Stall("read")

    async def flow(ctx: Context, goal: str):
        order = asyncio.create_task(ctx.call("buy", shop.order, sku="A"))
        await ctx.sleep("deadline", 0.05)
        order.cancel()
        return await ctx.call("stall", stall.tool)

    interrupted = asyncio.create_task((job := session(flow, policy=Policy(ask=["order"]))).run_or_resume("go"))
    await stall.entered.wait()
    interrupted.cancel()
    await asyncio.wait([interrupted])
    stall.release.set()

    assert (await job.run_or_resume("go")).output == "released"
