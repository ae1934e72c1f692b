import asyncio
import logging
import socket
import uuid
from datetime import timedelta
from unittest.mock import Mock

import pytest

from tierline import Agent, Context, Policy, ToolError, tool, workflow
from tierline.testing import Scripted, call, crash_test


class Bank:
    def __init__(self):
        self.refunds = []

    def refund(self, ctx: Context, order: int) -> str:
        self.refunds.append((order, ctx.idempotency_key))
        return "Refunded."

    def find(self, ctx: Context):
        return "Refunded." if any(key == ctx.idempotency_key for _, key in self.refunds) else None


def retrying(history):
    if len(history) == 1 or (history[-1].failed and "denied" not in history[-1].text):
        return call("refund", order=12)
    return "Done."


def flow_agent(function, *tools, **options):
    return lambda: Agent(Scripted(), strategy=workflow(function, name="flow"), tools=tools, **options)


def kinds(report):
    return [failure.kind for failure in report.failures]


@pytest.mark.parametrize("reconciles", [False, True])
async def test_an_agent_that_is_sound_passes_though_its_model_retries(reconciles):
    banks = []

    def make_agent():
        banks.append(bank := Bank())
        refund = tool(bank.refund, reconcile=bank.find) if reconciles else bank.refund
        return Agent(Scripted(retrying), tools=[refund], policy=Policy(ask=["refund"]))

    report = await crash_test(make_agent, "Refund order 12")

    assert (report.failures, report.trials) == ([], len(banks) - 1)
    assert report.trials > 15
    assert {len(bank.refunds) for bank in banks} == ({1} if reconciles else {0, 1})


async def test_a_reconcile_hook_that_misses_the_write_repeats_it_and_that_trial_can_be_run_alone():
    def make_agent():
        return Agent(Scripted(retrying), tools=[tool(Bank().refund, reconcile=lambda: None)])

    failure, missed = failures = (await crash_test(make_agent, "Refund order 12")).failures
    alone = await crash_test(make_agent, "Refund order 12", only=failure.trial)

    assert (failure.kind, failure.trial) == ("repeated_write", "crash before tool.finished at run1/turn1/call0")
    assert 'refund {"order":12} ran 2 times' in str(failure)
    assert f"only={failure.trial!r}" in str(failure)
    assert (alone.trials, alone.failures) == (1, failures)
    assert "finds no trace of a write that was made" in missed.message


@pytest.mark.parametrize(
    ("hook", "words"), [(lambda: 1 / 0, "raises ZeroDivisionError"), (lambda: False, "returns False")]
)
async def test_a_reconcile_hook_that_raises_or_invents_a_write_is_reported(hook, words):
    model = Scripted(call("refund", order=12), "Done.")

    report = await crash_test(lambda: Agent(model, tools=[tool(Bank().refund, reconcile=hook)]), "Refund")

    assert (kinds(report), words in str(report)) == (["no_recovery"], True)


@pytest.mark.parametrize("has_ids", [False, True])
async def test_a_write_that_is_declared_idempotent_is_found_by_its_effects(has_ids):
    bank = Bank()

    def make_agent():
        return Agent(Scripted(retrying), tools=[tool(bank.refund, effect="idempotent")])

    async def effects():
        return [(id, order) if has_ids else order for id, (order, _) in enumerate(bank.refunds)]

    report = await crash_test(make_agent, "Refund", effects=effects)

    assert kinds(report) == ["repeated_write"]
    assert ("2 effects and not 1" if has_ids else "12 happened 2 times") in str(report)


async def test_a_workflow_that_falls_back_to_another_tool_after_a_lost_reply_is_found_by_its_effects():
    bank = Bank()

    async def flow(ctx: Context, goal: str):
        try:
            await ctx.call("card", "refund", order=12)
        except ToolError:
            await ctx.call("transfer", tool(bank.refund, name="transfer"), order=12)

    options = {
        "effects": lambda: [order for order, _ in bank.refunds],
        "only": "lose the reply of refund at run1/turn1/card",
    }
    assert kinds(await crash_test(flow_agent(flow, bank.refund), "Refund", **options)) == ["repeated_write"]


@pytest.mark.parametrize("varies", ["key", "argument"])
async def test_a_workflow_that_does_not_replay_is_reported(varies):
    async def flow(ctx: Context, goal: str):
        chance = uuid.uuid4().int % 10**12
        await ctx.call(str(chance) if varies == "key" else "refund", "refund", order=1 if varies == "key" else chance)
        return await ctx.record("done", lambda: True)

    (failure,) = (await crash_test(flow_agent(flow, Bank().refund), "Refund")).failures

    assert (failure.kind, "The workflow flow at run1/turn1 does not replay" in failure.message) == ("no_replay", True)


SENT, COUNT = [], 0


def count():
    global COUNT
    COUNT += 1


@pytest.mark.parametrize("effect", ["file", "thread", "socket", "list", "attribute", "number", "task", "tool", "mock"])
async def test_an_effect_outside_a_step_is_reported(effect, tmp_path):
    bank = Bank()

    mail, mock = tool(lambda: SENT.append("mail"), name="mail"), Mock()

    async def send():
        SENT.append("mail")

    async def flow(ctx: Context, goal: str):
        match effect:
            case "file":
                (tmp_path / "sent").write_text("mail")
            case "thread":
                await asyncio.to_thread((tmp_path / "sent").write_text, "mail")
            case "socket":
                socket.create_connection(server.getsockname()).close()
            case "list":
                await send()
            case "attribute":
                bank.refund(ctx, 12)
            case "number":
                count()
            case "tool":
                mail()
            case "mock":
                mock.send("mail")
            case "task":
                await asyncio.gather(send())
        return await ctx.record("done", lambda: True)

    with socket.create_server(("127.0.0.1", 0), backlog=100) as server:
        report = await crash_test(flow_agent(flow), "Send")

    named = {"list": "`SENT`", "task": "`SENT`", "attribute": "`bank.refunds`", "number": "`COUNT`"}
    named |= {"tool": "`SENT`", "mock": "`mock`"}
    assert kinds(report) == ["effect_outside_step"]
    assert named.get(effect, "thread" if effect == "thread" else __file__) in str(report)


async def test_logging_reading_a_cache_and_effects_inside_steps_are_no_failures(tmp_path):
    (tmp_path / "prices").write_text("5")
    log, cache, bank = logging.getLogger("shop"), {}, Bank()

    def note(text: str) -> None:
        (tmp_path / "notes").write_text(text)

    async def flow(ctx: Context, goal: str):
        log.warning("Starting")
        results = [cache.setdefault("price", (tmp_path / "prices").read_text())]

        async def one(ctx, order):
            results.append(await ctx.call("refund", "refund", order=order))

        await ctx.map("all", one, [1, 2])
        await ctx.sleep("cooling off", timedelta(days=3))
        await ctx.call("note", note, text=await ctx.ask("why", "Why?"))

    report = await crash_test(
        flow_agent(flow, bank.refund), "Refund", answer=lambda question: question.kind == "approval" or "Late"
    )

    assert (report.failures, (tmp_path / "notes").read_text()) == ([], "Late")


async def test_a_workflow_that_depends_on_the_memory_of_its_process_does_not_recover():
    def make_agent():
        tickets = iter([1])

        async def flow(ctx: Context, goal: str):
            return await ctx.record("ticket", lambda: next(tickets))

        return flow_agent(flow)()

    assert kinds(await crash_test(make_agent, "Go")) == ["no_recovery"]


async def test_what_cannot_be_tried_is_an_error_and_no_empty_report():
    async def asking(ctx: Context, goal: str):
        await ctx.ask("who", "Who?")

    with pytest.raises(ValueError, match="Without any fault, the run ends as 'failed'"):
        await crash_test(lambda: Agent(Scripted()), "Go")
    with pytest.raises(ValueError, match="answer= function"):
        await crash_test(flow_agent(asking), "Go")
    with pytest.raises(ValueError, match="a function that builds the agent"):
        await crash_test(Agent(Scripted("Done.")), "Go")
    with pytest.raises(ValueError, match="never comes to the place"):
        await crash_test(lambda: Agent(Scripted("Done.")), "Go", only="crash after tool.started at run1/turn1/call0")
