"""`crash_test` with signals, background calls, retries, undo and deploys."""

import asyncio
from datetime import timedelta

import pytest

from tierline import Agent, Context, Policy, ToolError, tool, workflow
from tierline.core.errors import UsageError
from tierline.orchestration.state.signals import SignalState
from tierline.orchestration.workflows import undo
from tierline.testing import Scripted, call, crash_test

DAY = timedelta(days=1)


class Depot:
    """Each `reset` begins a new log."""

    def __init__(self):
        self.logs = []

    def reset(self, agent):
        def make_agent():
            self.logs.append([])
            return agent

        return make_agent

    def log(self):
        return self.logs[-1]

    async def reserve(self, sku: str) -> str:
        self.log().append(f"reserve {sku}")
        return f"hold-{sku}"

    async def release(self, sku: str) -> None:
        self.log().append(f"release {sku}")


@pytest.fixture
def depot():
    return Depot()


def agent_of(function, **settings):
    return Agent(Scripted(), strategy=workflow(function, name="flow", **settings))


def kinds(report):
    return [failure.kind for failure in report.failures]


@pytest.mark.slow
@pytest.mark.parametrize("signals", [{"paid:*": 5, "paid:B": None}, lambda name: 5 if name == "paid:A" else None])
async def test_a_signal_ends_its_wait_however_short_and_a_wait_without_one_times_out(signals):
    seen = set()

    async def flow(ctx: Context, goal: str):
        missed = await ctx.wait("long", "paid:B", timeout=3 * DAY)
        paid = await ctx.wait("short", "paid:A", timeout=4, output=int)
        await ctx.record("seen", lambda: seen.add((missed, paid)))

    report = await crash_test(lambda: agent_of(flow), "Go", signals=signals, user="clerk", tenant="north")

    assert (report.failures, seen) == ([], {(None, 5)})


async def test_a_workflow_that_breaks_when_its_signal_comes_early_is_reported_and_that_trial_can_be_run_alone():
    async def flow(ctx: Context, goal: str):
        paid = asyncio.ensure_future(ctx.wait("payment", "paid", timeout=DAY))
        await ctx.sleep("packing", 0.01)
        if paid.done() and not await ctx.record("packed", lambda: False):
            raise ToolError("It was paid before it was packed.")
        await paid

    trial = "no fault, with early signals"
    (failure,) = (await crash_test(lambda: agent_of(flow), "Go", signals={"paid": 5}, only=trial)).failures

    assert (failure.kind, failure.trial) == ("no_recovery", trial)


@pytest.mark.parametrize(("keeps_keys", "second"), [(True, None), (False, 1)])
async def test_each_signal_is_sent_twice_so_a_repeat_that_counted_would_show(keeps_keys, second, monkeypatch):
    values, seen, receive = iter([1, None]), [], SignalState.receive

    def forgetful(self, signal):
        receive(self, signal)
        self.keys.clear()

    async def flow(ctx: Context, goal: str):
        paid = [await ctx.wait(key, "paid", timeout=DAY) for key in ("first", "second")]
        await ctx.record("seen", lambda: seen.extend(paid))

    monkeypatch.setattr(SignalState, "receive", receive if keeps_keys else forgetful)
    await crash_test(lambda: agent_of(flow), "Go", signals=lambda name: next(values), only="no fault")

    assert seen == [1, second]


async def test_a_wait_with_no_signal_and_no_timeout_says_what_to_pass():
    async def flow(ctx: Context, goal: str):
        await ctx.wait("payment", "paid:A-17", output=int)

    with pytest.raises(UsageError, match=r'signals=\{"paid:A-17": True\}'):
        await crash_test(lambda: agent_of(flow), "Go")
    with pytest.raises(UsageError, match="The signal paid:A-17 was not stored"):
        await crash_test(lambda: agent_of(flow), "Go", signals={"paid:*": "much"})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"signals": ["paid"]}, "signals= takes a function, or a dict"),
        ({"deploy": "shop:agent"}, "deploy= takes a function"),
        ({"deploy": lambda: None}, "deploy must return an Agent"),
        ({"deploy": lambda: Agent(Scripted())}, "a run of the agent that deploy= builds ends as 'failed'"),
        ({"undo": True}, "no write of the run can be undone"),
        ({"message": "Any news?"}, "the agent makes none"),
        ({"only": "crash after run.started at run1, then deploy"}, "needs the options"),
    ],
)
async def test_an_option_that_would_test_nothing_is_an_error(options, words):
    with pytest.raises(UsageError, match=words):
        await crash_test(lambda: Agent(Scripted("Done.")), "Go", **options)


def desk(depot, *, asks, is_impatient):
    def brain(history):
        if len(history) == 1:
            return call("reserve", sku="A")
        return call("reserve", sku="a") if is_impatient and history[-1].text == "Any news?" else "Noted."

    policy = Policy(ask=["reserve"] if asks else [])
    return depot.reset(Agent(Scripted(brain), tools=[tool(depot.reserve, background=True)], policy=policy))


@pytest.mark.slow
async def test_a_background_call_is_made_once_wherever_it_is_stopped_and_whenever_a_message_comes(depot):
    make_agent = desk(depot, asks=True, is_impatient=False)

    report = await crash_test(make_agent, "Go", message="Any news?", effects=depot.log, user="clerk")

    assert (report.failures, report.trials > 50, max(map(len, depot.logs))) == ([], True, 1)


@pytest.mark.parametrize("way", ["a message in a pause", "an early message"])
async def test_a_model_that_orders_again_when_it_is_asked_for_news_is_reported(depot, way):
    make_agent = desk(depot, asks=True, is_impatient=True)

    report = await crash_test(make_agent, "Go", message="Any news?", effects=depot.log, only=f"no fault, with {way}")

    assert [(failure.kind, failure.trial) for failure in report.failures] == [
        ("repeated_write", f"no fault, with {way}")
    ]


async def test_retries_are_not_waited_for_and_a_lost_reply_shows_a_tool_that_is_not_idempotent(depot, monkeypatch):
    monkeypatch.setattr("tierline.core.limits.RETRY_DELAY", 1000)
    monkeypatch.setattr("tierline.core.limits.RETRY_DELAY_CAP", 1000)
    reserve = tool(depot.reserve, effect="idempotent", retries=2)
    agent = Agent(Scripted(call("reserve", sku="A"), "Done."), tools=[reserve])
    trial = "lose the reply of reserve at run1/turn1/call0"

    report = await crash_test(depot.reset(agent), "Go", effects=depot.log, only=trial)

    assert (kinds(report), depot.log()) == (["repeated_write"], ["reserve A", "reserve A"])


def reserving(reserve, *, fails=False):
    async def flow(ctx: Context, goal: str):
        await ctx.call("first", reserve, sku="A")
        await ctx.call("second", reserve, sku="B")
        if fails:
            raise ToolError("The carrier refused.")

    return agent_of(flow, undo_on_failure=fails)


@pytest.mark.slow
@pytest.mark.parametrize("by_itself", [False, True])
async def test_wherever_an_undo_is_stopped_each_write_is_undone_at_most_once_and_last_first(depot, by_itself):
    agent = reserving(tool(depot.reserve, undo=depot.release), fails=by_itself)

    report = await crash_test(depot.reset(agent), "Go", undo=not by_itself, effects=depot.log)

    assert report.failures == []
    assert {" ".join(entry[2] + entry[-1] for entry in log) for log in depot.logs} == {
        "sA sB lB lA",
        "sA sB lA",  # The process died just before a hook, and nobody can tell that it did not run.
        "sA sB lB",
        "sA lA",
        "",
    }


@pytest.mark.parametrize("by_itself", [False, True])
async def test_a_hook_that_cannot_do_without_the_result_is_reported(depot, by_itself):
    async def release(result: str | None) -> None:
        depot.log().append(result.upper())

    agent = reserving(tool(depot.reserve, undo=release), fails=by_itself)
    trial = "lose the reply of reserve at run1/turn1/second"

    (failure,) = (await crash_test(depot.reset(agent), "Go", undo=not by_itself, only=trial)).failures

    assert (failure.kind, 'reserve {"sku":"B"} was not undone. AttributeError' in failure.message) == (
        "wrong_undo",
        True,
    )


async def test_a_hook_that_runs_twice_after_a_lost_reply_is_reported(depot):
    release = tool(depot.release, effect="idempotent")
    agent = reserving(tool(depot.reserve, undo=release))
    trial = "lose the reply of release at run2/%undo1/1.1"

    report = await crash_test(depot.reset(agent), "Go", undo=True, effects=depot.log, only=trial)

    assert (kinds(report), "'release B' happened 2 times" in str(report)) == (["repeated_write"], True)


async def test_writes_that_are_undone_in_the_wrong_order_are_reported(depot, monkeypatch):
    undoable = undo._undoable
    monkeypatch.setattr(undo, "_undoable", lambda calls: undoable(calls)[::-1])
    agent = reserving(tool(depot.reserve, undo=depot.release))

    report = await crash_test(depot.reset(agent), "Go", undo=True, only="no fault")

    assert (kinds(report), "was undone before the later one" in str(report)) == (["wrong_undo"], True)


def version(depot, key, note, **settings):
    async def flow(ctx: Context, goal: str):
        await ctx.record(note, lambda: 1)
        await ctx.call(key, depot.reserve, sku="A")
        await ctx.sleep("delivery", DAY)

    return agent_of(flow, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "found", "words"),
    [
        ({"renamed": {"reserve": "hold"}}, [], ""),
        ({}, ["incompatible_deploy"], 'renamed={"reserve":"hold"}'),
        ({"added": ["hold"], "retired": ["reserve"]}, ["repeated_write"], "ran 2 times"),
    ],
)
async def test_every_state_of_one_version_is_resumed_on_the_next(depot, settings, found, words):
    make_agent = depot.reset(version(depot, "reserve", "old note"))

    report = await crash_test(make_agent, "Go", deploy=lambda: version(depot, "hold", "new note", **settings))

    assert (kinds(report), words in str(report)) == (found, True)
    assert all(failure.trial.endswith(", then deploy") for failure in report.failures)


async def test_a_change_that_a_deploy_may_make_is_still_a_failure_on_the_same_code(depot):
    keys = (f"note {number}" for number in range(1000))

    async def flow(ctx: Context, goal: str):
        await ctx.record(next(keys), lambda: 1)
        await ctx.sleep("delivery", DAY)

    report = await crash_test(lambda: agent_of(flow), "Go", deploy=lambda: agent_of(flow), only="no fault")

    assert kinds(report) == ["no_replay"]
