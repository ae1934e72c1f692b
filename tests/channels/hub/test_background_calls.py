import pytest

from tests.support.http_service import CALLERS, serving_http
from tests.support.payments import PAYMENTS
from tests.support.shop import Stall, until
from tierline import Agent, Context, Hub, Policy, tool, workflow
from tierline.channels.hub import notifier
from tierline.testing import Scripted, call

CLERK, _, MANAGER, _ = CALLERS.values()


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def desk(refunds):
    @tool(background=True)
    async def refund(order: str) -> str:
        """Refund an order."""
        refunds.append(order)
        return "Refunded."

    model = Scripted(call("refund", order="A-17"), "I have asked.", "Not yet.", "It is done.")
    return Agent(model, tools=[refund], policy=Policy(ask=["refund"]), store=":memory:")


async def followed(hub, after):
    """Each stop up to the next rest, and the result then."""
    events = [event async for event in hub.follow(CLERK, "s", after)]
    stops = [(event.path, event.status, event.output) for event in events if event.type == "run.finished"]
    return stops, await hub.result(CLERK, "s")


async def test_a_message_while_a_refund_waits_is_answered_at_once_and_the_approval_stands(desk, refunds, monkeypatch):
    monkeypatch.setattr(notifier, "SCAN_SECONDS", 0.01)
    notified = []
    async with Hub(desk, on_question=notified.append) as hub:
        stops, first = await followed(hub, await hub.send(CLERK, "s", "Refund A-17"))
        assert stops == [("run1", "waiting", "I have asked.")]
        await until(lambda: notified)

        after = await hub.send(CLERK, "s", "Any news?")
        about_to_run = await hub.result(CLERK, "s")
        stops, second = await followed(hub, after)

        assert (about_to_run.status, about_to_run.output) == ("running", None)
        assert (stops, second.output) == ([("run2", "waiting", "Not yet.")], "Not yet.")
        assert second.questions == first.questions == [question for _, question in await hub.inbox(MANAGER)]

        stops, _ = await followed(hub, await hub.answer(MANAGER, "s", first.questions[0], approve=True))

        assert (stops, refunds, await hub.inbox(MANAGER)) == ([("run2", "completed", "It is done.")], ["A-17"], [])
    assert [one.question.id for one in notified] == ["q1"]


async def test_one_stream_follows_both_runs_to_the_end(desk):
    async with serving_http(desk) as service:
        await service.post("/v1/sessions/s/messages", {"text": "Refund A-17"})
        replies = []
        async for event in service.stream("s"):
            if event["type"] == "run.finished":
                replies.append(event["output"])
                if len(replies) == 1:
                    await service.post("/v1/sessions/s/messages", {"text": "Any news?"})
                elif len(replies) == 2:
                    await service.post("/v1/sessions/s/questions/q1", {"approve": True}, by="manager")

    assert replies == ["I have asked.", "Not yet.", "It is done."]


async def test_a_cancel_straight_after_a_message_ends_the_background_call(desk, refunds):
    async with Hub(desk) as hub:
        await followed(hub, await hub.send(CLERK, "s", "Refund A-17"))
        after = await hub.send(CLERK, "s", "Any news?")

        await hub.cancel(CLERK, "s")

        _, result = await followed(hub, after)
        assert (result.status, result.questions, refunds) == ("cancelled", [], [])


async def test_a_message_is_answered_while_a_background_call_works():
    export = Stall("read", "export")

    @workflow(background=True)
    async def report(ctx: Context) -> str:
        """Make the report."""
        return await ctx.call("export", export.tool)

    model = Scripted(call("report"), "Started.", "Not yet.", "It is done.")
    async with Hub(Agent(model, tools=[report], store=":memory:")) as hub:
        await hub.send(CLERK, "s", "Report")
        async for event in hub.follow(CLERK, "s"):
            if event.type == "model.finished" and event.reply.text == "Started.":
                await hub.send(CLERK, "s", "Any news?")
            if event.type == "model.finished" and event.reply.text == "Not yet.":
                export.release.set()

        assert ((await hub.result(CLERK, "s")).output, export.runs) == ("It is done.", 1)


async def test_a_signal_reaches_a_background_wait_that_an_earlier_run_began():
    @workflow(background=True)
    async def await_payment(ctx: Context) -> int:
        """Wait for the payment."""
        return await ctx.wait("payment", "paid:A-17", output=int)

    model = Scripted(call("await_payment"), "Please pay.", "Not yet.", lambda history: history[-1].text)
    async with Hub(Agent(model, tools=[await_payment], store=":memory:")) as hub:
        for text in ("Buy", "Any news?"):
            _, result = await followed(hub, await hub.send(CLERK, "s", text))
        assert (result.output, result.waiting_for) == ("Not yet.", ("paid:A-17",))
        with pytest.raises(ValueError, match="not stored"):
            await hub.signal(PAYMENTS, "paid:A-17", "many")

        assert (await hub.signal(PAYMENTS, "paid:A-17", 512)).session == "s"

        assert "512" in (await followed(hub, 0))[1].output
