"""A write that may have happened is never made again without a person, however its tool was written."""

import asyncio
import threading
import time

import httpx
import pytest

from tests.support.crashes import CrashingStore
from tests.support.shop import Stall, of_type, until
from tierline import Agent, Caller, Context, Hub, Policy, Rule, ToolError, tool
from tierline.core.errors import StoreError
from tierline.foundation.stores import archive, open_store
from tierline.testing import Scripted, call, replay


class Bank:
    def __init__(self, *failures):
        self.failures = list(failures)
        self.requests = []

    async def pay(self, ctx: Context, cents: int, express: bool = False) -> str:
        self.requests.append((cents, ctx.idempotency_key))
        if self.failures and (failure := self.failures.pop(0)):
            raise failure
        return "Paid."


def paying(bank, *calls, **options):
    model = Scripted(*(call("pay", **arguments) for arguments in calls), "Done.")
    return Agent(model, tools=[bank.pay], store=":memory:", **options).session("s")


async def approve_all(session, result):
    causes = []
    while result.questions:
        causes.append(result.questions[0].cause)
        await session.answer(result.questions[0].id, True)
        result = await session.resume()
    return causes


def wrapped(error):
    wrapper = ToolError("The payment failed.")
    wrapper.__cause__ = error
    return wrapper


@pytest.mark.parametrize(
    ("failure", "outcome"),
    [
        (httpx.ReadTimeout("late"), "unknown"),
        (wrapped(httpx.ReadError("reset")), "unknown"),
        (ExceptionGroup("", [ValueError(), ToolError("lost", outcome="unknown")]), "unknown"),
        (ToolError("lost", outcome="unkown"), "unknown"),
        (httpx.ConnectError("refused"), "error"),
        (ValueError("no such order"), "error"),
    ],
)
async def test_only_a_write_that_surely_failed_is_made_again_unasked(failure, outcome):
    session = paying(bank := Bank(failure), {"cents": 5}, {"cents": 5})

    await session.run("Pay")

    first = (await of_type(session, "tool.finished"))[0]
    assert (first.outcome, len(bank.requests)) == (outcome, 1 if outcome == "unknown" else 2)


@pytest.mark.parametrize("again", [{"cents": 5}, {"cents": "5"}, {"cents": 5, "express": False}])
async def test_an_approved_repeat_has_the_first_key_and_a_later_call_its_own(again, tmp_path):
    session = paying(bank := Bank(httpx.ReadTimeout("late")), {"cents": 5}, again, {"cents": 5})

    assert await approve_all(session, await session.run("Pay")) == ["unknown_outcome"]

    first, repeat, later = (key for _, key in bank.requests)
    assert first == repeat != later
    with (tmp_path / "s.jsonl").open("wb") as file:
        archive.write_archive("s", await session._store.read("s"), file)
    replay(tmp_path / "s.jsonl", Agent(Scripted(), tools=[bank.pay], store=":memory:"))


async def test_a_repeat_that_never_left_does_not_use_up_the_first_key():
    session = paying(bank := Bank(httpx.ReadTimeout("late"), httpx.ConnectError("down")), *[{"cents": 5}] * 3)

    assert await approve_all(session, await session.run("Pay")) == ["unknown_outcome"] * 2
    assert len({key for _, key in bank.requests}) == 1


async def test_approving_another_call_does_not_let_the_unknown_one_through():
    session = paying(bank := Bank(httpx.ReadTimeout("late")), {"cents": 5}, {"cents": 7}, {"cents": 9}, {"cents": 5})

    assert await approve_all(session, await session.run("Pay")) == ["unknown_outcome"] * 2
    keys = [key for _, key in bank.requests]
    assert (keys[0] == keys[3], len(set(keys))) == (True, 3)


@pytest.mark.parametrize("checks", [False, True])
async def test_a_write_that_waits_its_turn_asks_once_an_earlier_one_ends_unknown(checks):
    bank = Bank(httpx.ReadTimeout("late"))
    options = {"reconcile": lambda: time.sleep(0.05)} if checks else {}
    model = Scripted([call("pay", cents=cents) for cents in (1, 2, 3)], "Done.")
    policy = Policy(rules=[Rule("limit", tool="pay", at_once=1)])

    result = await Agent(model, tools=[tool(bank.pay, concurrent=True, **options)], policy=policy).run("Pay")

    assert (len(bank.requests), [question.cause for question in result.questions]) == (1, ["unknown_outcome"] * 2)


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    return open_store(":memory:" if request.param == "memory" else tmp_path / "runs.db")


async def first_outcome(session):
    return (await of_type(session, "tool.finished"))[0].outcome


async def test_no_trace_of_a_write_proves_nothing_in_a_fork(store):
    stall = Stall(reconcile=lambda: None)
    session = Agent(Scripted(call("stall"), "Done."), tools=[stall.tool], store=store).session("s")
    parent = asyncio.create_task(session.run("Go"))
    await stall.entered.wait()

    await (fork := await session.fork()).resume()

    stall.release.set()
    assert (await first_outcome(fork), (await parent).status) == ("unknown", "completed")


async def test_no_trace_of_a_write_proves_nothing_after_a_drain(store):
    entered, release = threading.Event(), threading.Event()
    pay = tool(lambda: entered.set() or release.wait(30), name="pay", reconcile=lambda: None)
    agent = Agent(Scripted(call("pay"), "Done."), tools=[pay], store=CrashingStore(store))
    async with Hub(agent, drain=0.01) as hub:
        await hub.send(Caller("clerk"), "s", "Pay")
        await until(entered.is_set)

    await agent.session("s").resume()

    release.set()
    assert await first_outcome(agent.session("s")) == "unknown"


async def test_no_trace_of_a_write_proves_nothing_after_a_failed_append(store, monkeypatch):
    async def full(*args, **options):
        raise StoreError("The disk is full.")

    pay = tool(lambda: monkeypatch.setattr(store, "append", full), name="pay", reconcile=lambda: None)
    session = Agent(Scripted(call("pay"), "Done."), tools=[pay], store=store).session("s")
    assert (await session.run("Pay")).status == "failed"
    monkeypatch.delattr(store, "append")

    await session.resume()

    assert await first_outcome(session) == "unknown"


@pytest.mark.parametrize(("failure", "keys"), [(httpx.ReadTimeout("late"), 2), (ValueError("declined"), 3)])
async def test_the_repeat_of_an_idempotent_call_that_may_have_arrived_has_its_key_and_asks_nobody(failure, keys):
    bank = Bank(failure)
    model = Scripted(*[call("pay", cents=5)] * 3, "Done.")

    result = await Agent(model, tools=[tool(bank.pay, effect="idempotent")], store=":memory:").run("Pay")

    assert (result.status, len({key for _, key in bank.requests})) == ("completed", keys)
    assert bank.requests[1] != bank.requests[2]


async def test_a_write_that_times_out_is_unknown_whatever_its_clean_up_raises():
    async def pay():
        try:
            await asyncio.sleep(60)
        finally:
            raise ToolError("The payment failed.")

    session = Agent(Scripted(call("pay"), "Done."), tools=[tool(pay, timeout=0.01)], store=":memory:").session()
    await session.run("Pay")

    assert await first_outcome(session) == "unknown"
