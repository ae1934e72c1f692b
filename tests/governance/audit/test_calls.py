"""Audit rows and cost for signals, background calls, retries and undo."""

from tests.support.audited_sessions import command
from tierline import Agent, Context, Policy, tool, workflow
from tierline.core import limits
from tierline.governance.audit.calls import audit_rows
from tierline.testing import Scripted, call


async def rows_of(session, *names):
    rows = audit_rows(session.id, await session._store.read(session.id))
    return [tuple(getattr(row, name) for name in names) for row in rows]


async def test_rows_say_who_sent_each_signal_and_which_write_each_undo_took_back(shop):
    def cancel(sku: str) -> None: ...

    async def flow(ctx: Context, goal: str):
        await ctx.wait("packing", "packed", trusted=True)
        await ctx.call("buy", tool(shop.order, undo=cancel), sku="A")
        await ctx.wait("payment", "paid")

    session = Agent(Scripted(), strategy=workflow(flow), store=":memory:").session()
    await session.signal("packed", "private", by="depot")
    await session.run("Go", user="clerk")
    await session.signal("paid", "private", by="bank")
    await session.resume()
    await session.undo(by="manager")

    assert await rows_of(session, "path", "user", "tool", "signal", "actor", "undoes") == [
        ("", None, None, "packed", "depot", None),
        ("run1/turn1/buy", "clerk", "order", None, None, None),
        ("run1/turn1/payment", "clerk", None, "paid", "bank", None),
        ("run2/%undo1/1.1", "clerk", "cancel", None, "manager", "run1/turn1/buy"),
    ]
    await session.erase(reason="Request 114")
    assert await rows_of(session, "signal", "actor", "erased") == [
        (None, "depot", True),
        (None, None, True),
        (None, "bank", True),
        (None, None, True),
    ]


async def test_a_call_that_is_tried_again_shows_neither_its_old_approval_nor_its_old_outcome(monkeypatch):
    monkeypatch.setattr(limits, "RETRY_DELAY", 0)

    @tool(effect="idempotent", retries=1)
    async def save() -> None:
        raise ValueError("It is locked.")

    async def flow(ctx: Context, goal: str):
        await ctx.call("save", save)

    session = Agent(Scripted(), strategy=workflow(flow), policy=Policy(ask=["save"]), store=":memory:").session()
    await session.run("Go")
    await session.answer("q1", True, by="manager")
    await session.resume()
    await session.resume(retry_failed=True)

    ((*columns, trail),) = await rows_of(
        session, "question", "approver", "outcome", "started_at", "finished_at", "trail"
    )
    assert columns == ["q2", None, None, None, None]
    assert [(entry["type"], entry.get("outcome")) for entry in trail[3:7]] == [
        ("tool.started", None),
        ("tool.retrying", None),
        ("tool.started", None),
        ("step.reopened", "error"),
    ]


async def test_a_background_subagent_that_outlasts_its_run_is_counted_once(shop, tmp_path):
    store = tmp_path / "runs.db"
    buyer = Agent(Scripted(call("order", sku="A"), "Ordered."), name="buyer", tools=[shop.order])
    model = Scripted(call("buyer", task="Buy"), "Asked.", "Not yet.", "Done.")
    session = Agent(model, tools=[buyer.as_tool(background=True)], policy=Policy(ask=["order"]), store=store).session()
    await session.run("Go", user="clerk")
    await session.run("Any news?", user="clerk")
    assert await rows_of(session, "tool", "outcome") == [("buyer", None), ("order", None)]
    await session.answer("q1", True, by="manager")
    await session.resume()

    rows = command("audit", "export", "--store", store).rows
    (cost,) = command("cost", "--by", "user", "--json", "--store", store).rows[0]["rows"]

    assert [(row["tool"], row["user"], row["outcome"]) for row in rows] == [
        ("buyer", "clerk", "ok"),
        ("order", "clerk", "ok"),
    ]
    assert (cost["user"], cost["requests"], command("audit", "verify", "--store", store).code) == ("clerk", 6, 0)
