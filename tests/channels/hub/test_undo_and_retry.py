import pytest

from tests.support.http_service import CALLERS, serving_http
from tests.support.shop import Stall
from tierline import Agent, Context, Hub, Policy, ToolError, tool, workflow
from tierline.core.errors import ConflictError, ForbiddenError, TierlineError, UsageError
from tierline.testing import Scripted, call

CLERK, _, MANAGER, ROOT = CALLERS.values()


@pytest.fixture
def released():
    return []


@pytest.fixture
def reserve(released):
    async def release(ctx: Context, sku: str) -> None:
        released.append((sku, ctx.user, ctx.deps))

    @tool(undo=release)
    async def reserve(sku: str) -> str:
        """Reserve an item."""
        return "Reserved."

    return reserve


def storekeeper(reserve, **options):
    return Agent(Scripted(call("reserve", sku="A-17"), "Done.", "Hello."), tools=[reserve], store=":memory:", **options)


async def settled(hub):
    _ = [event async for event in hub.follow(ROOT, "s")]
    return await hub.result(ROOT, "s")


async def test_an_admin_sees_the_plan_and_undoes_once_with_the_sessions_user_and_deps(reserve, released):
    async with Hub(storekeeper(reserve), deps_for=lambda session: f"deps of {session.user}") as hub:
        await hub.send(CLERK, "s", "Reserve")
        await settled(hub)
        assert [(item.tool, item.status) for item in await hub.undo_plan(ROOT, "s")] == [("reserve", "pending")]

        after = await hub.undo(ROOT, "s", key="k")
        result = await settled(hub)

        assert (result.status, [item.status for item in result.undo]) == ("completed", ["undone"])
        assert await hub.undo(ROOT, "s", key="k") == after
        assert [one.actor for one in await hub.events(ROOT, "s") if one.type == "undo.requested"] == ["root"]
        assert released == [("A-17", "clerk", "deps of clerk")]


async def test_a_user_may_not_undo_their_own_session(reserve):
    async with Hub(storekeeper(reserve)) as hub:
        await hub.send(CLERK, "s", "Reserve")
        for command in (hub.undo, hub.undo_plan):
            with pytest.raises(ForbiddenError, match="role admin"):
                await command(CLERK, "s")


async def test_a_user_may_not_resume_an_undo_that_was_cancelled(reserve):
    async with Hub(storekeeper(reserve, policy=Policy(ask=["release"]))) as hub:
        await hub.send(CLERK, "s", "Reserve")
        await settled(hub)
        await hub.undo(ROOT, "s")
        await settled(hub)
        await hub.cancel(ROOT, "s")

        with pytest.raises(ForbiddenError, match="resume an undo"):
            await hub.resume(CLERK, "s")


async def test_an_undo_of_no_such_run_or_with_a_used_key_is_refused(reserve, released):
    async with Hub(storekeeper(reserve)) as hub:
        await hub.send(ROOT, "s", "Reserve", key="k")
        await settled(hub)
        with pytest.raises(UsageError, match="no run 2"):
            await hub.undo(ROOT, "s", run=2)
        with pytest.raises(ConflictError, match="another request"):
            await hub.undo(ROOT, "s", key="k")
        assert ((await settled(hub)).output, released) == ("Done.", [])


async def test_a_session_that_is_running_is_neither_undone_nor_retried():
    write = Stall("write", "write")
    async with Hub(Agent(Scripted(call("write"), "Done."), tools=[write.tool], store=":memory:")) as hub:
        await hub.send(CLERK, "s", "Go")
        await write.entered.wait()
        with pytest.raises(ConflictError, match="middle of a run"):
            await hub.undo(ROOT, "s")
        with pytest.raises(ConflictError, match="middle of a run"):
            await hub.resume(CLERK, "s", retry_failed=True)
        write.release.set()
        assert (await settled(hub)).output == "Done."


async def test_a_session_that_a_program_ran_becomes_hosted_by_an_undo(reserve, released):
    agent = storekeeper(reserve)
    await agent.session("s").run("Reserve")
    async with Hub(agent) as hub:
        await hub.undo(ROOT, "s")
        assert ((await settled(hub)).status, len(released)) == ("completed", 1)


async def test_a_message_during_an_undo_that_waits_is_read_after_it(reserve, released):
    async with Hub(storekeeper(reserve, policy=Policy(ask=["release"]))) as hub:
        await hub.send(CLERK, "s", "Reserve")
        await settled(hub)
        await hub.undo(ROOT, "s")
        (asked,) = (await settled(hub)).questions
        await hub.send(CLERK, "s", "Hello?")
        assert (await settled(hub)).questions == [asked]

        await hub.answer(MANAGER, "s", asked, approve=True)

        assert ((await settled(hub)).output, len(released)) == ("Hello.", 1)


async def test_a_plan_whose_deps_cannot_be_loaded_does_not_quote_the_applications_error(reserve):
    agent = storekeeper(reserve)
    await agent.session("s").run("Reserve")
    async with Hub(agent, deps_for=lambda session: {}["db.internal"]) as hub:
        with pytest.raises(TierlineError, match=r"^The session's deps could not be loaded\. Try again shortly\.$"):
            await hub.undo_plan(ROOT, "s")


async def test_the_routes_plan_and_undo(reserve):
    item = {"path": "run1/turn1/call0", "tool": "reserve", "arguments": {"sku": "A-17"}, "undo_tool": "release"}
    async with serving_http(storekeeper(reserve)) as service:
        await service.post("/v1/sessions/s/messages", {"text": "Reserve"})
        await service.settled("s")
        assert (await service.post("/v1/sessions/s/undo"))[0] == 403
        assert await service.get("/v1/sessions/s/undo?run=1", by="root") == (
            200,
            {"undo": [item | {"status": "pending"}]},
        )

        assert (await service.post("/v1/sessions/s/undo", {"run": 1}, by="root"))[0] == 202

        assert (await service.settled("s"))["undo"] == [item | {"status": "undone"}]


async def test_a_resume_tries_a_failed_step_again_only_if_asked():
    attempts = []

    @tool(effect="read")
    async def quote() -> int:
        """Get a quote."""
        attempts.append(None)
        if len(attempts) == 1:
            raise ToolError("The carrier is down.")
        return 7

    @workflow
    async def ship(ctx: Context, goal: str) -> int:
        return await ctx.call("quote", quote)

    async with serving_http(Agent(Scripted(), strategy=ship, store=":memory:")) as service:
        await service.post("/v1/sessions/s/messages", {"text": "Ship"})
        statuses = [(await service.settled("s"))["status"]]
        for body in (None, {"retry_failed": True}):
            await service.post("/v1/sessions/s/resume", body)
            statuses.append((await service.settled("s"))["status"])

    assert (statuses, len(attempts)) == (["failed", "failed", "completed"], 2)


async def test_a_workflow_that_failed_by_its_code_refuses_a_message():
    @workflow
    async def sell(ctx: Context, goal: str) -> str:
        await ctx.confirm("ok", "Sell?")
        return goal.misspelt

    async with Hub(Agent(Scripted(), strategy=sell, store=":memory:")) as hub:
        await hub.send(CLERK, "s", "Sell")
        await settled(hub)
        await hub.answer(MANAGER, "s", "q1", approve=True)
        assert (await settled(hub)).cause == "code"
        with pytest.raises(ConflictError, match="takes no messages"):
            await hub.send(CLERK, "s", "Any news?")


async def test_an_agent_that_failed_by_its_code_keeps_a_message_until_it_is_mended(shop, tmp_path):
    def buyer(*tools):
        model = Scripted(call("order", sku="A-17"), lambda history: f"Ordered. {history[-1].text}")
        return Agent(model, tools=tools, policy=Policy(ask=["order"]), store=tmp_path / "runs.db")

    async with Hub(buyer(shop.order)) as hub:
        await hub.send(CLERK, "s", "Order")
        await settled(hub)
    async with Hub(buyer(shop.stock)) as hub:
        await hub.answer(MANAGER, "s", "q1", approve=True)
        assert (await settled(hub)).cause == "code"
        await hub.send(CLERK, "s", "Any news?")
        assert (await settled(hub)).cause == "code"

    async with Hub(buyer(shop.order)) as hub:
        await hub.resume(CLERK, "s")
        assert ((await settled(hub)).output, len(shop.orders)) == ("Ordered. Any news?", 1)
