import asyncio
import json
import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import msgspec
import pytest
from click.testing import CliRunner

from tests.support.shop import Stall
from tests.support.strategy_cases import GOAL, WAYS, brain
from tierline import Agent, Context, Policy, Rule, TierlineError, workflow
from tierline.channels.cli import cli
from tierline.testing import Scripted, call


def agent(*turns, **options):
    return Agent(Scripted(*turns), store="s.db", **options)


def log(*words, session="s"):
    """What it prints, with each length of time as T."""
    done = CliRunner().invoke(cli, ["log", session, "--store", "s.db", *words], catch_exceptions=False)
    return re.sub(r"[\d.]+ (ms|s)\b", "T", done.stdout).splitlines()


async def test_the_tree_has_runs_turns_calls_and_subagents_and_says_what_waits(shop):
    helper = agent(call("stock", sku="A"), "Seven.", name="helper", tools=[shop.stock])
    turns = call("helper", task="Count"), call("order", sku="A", units=1), "Ordered."
    session = agent(*turns, tools=[helper, shop.order], policy=Policy(ask=["order"])).session("s")
    await session.run("Top up")

    assert log()[1:] == [
        "run 1: Top up  waiting · T · 40 in, 40 out",
        "├─ turn 1 · T · 30 in, 30 out",
        "│  ├─ request 1 to scripted  ok · T · 10 in, 10 out",
        '│  └─ helper(task="Count")  ok · T · 20 in, 20 out · Seven.',
        "│     └─ agent helper: Count  ok · T · 20 in, 20 out · Seven.",
        "│        ├─ turn 1 · T · 10 in, 10 out",
        "│        │  ├─ request 2 to scripted  ok · T · 10 in, 10 out",
        '│        │  └─ stock(sku="A")  ok · T · 7',
        "│        └─ turn 2 · T · 10 in, 10 out",
        "│           └─ request 3 to scripted  ok · T · 10 in, 10 out · Seven.",
        "└─ turn 2 · T · 10 in, 10 out",
        "   ├─ request 4 to scripted  ok · T · 10 in, 10 out",
        '   └─ order(sku="A", units=1)  paused',
        "      └─ q1 Policy asks before this call (ask order).  waiting for a person for T",
        "",
        "Waiting for a person for T: q1 Policy asks before this call (ask order). at run1/turn2/call0",
    ]
    await session.answer("q1", approve=True, by="reviewer")
    assert log()[-1] == 'Not running: order(sku="A", units=1) at run1/turn2/call0'
    await session.resume()
    assert [line.lstrip("│├└─ ") for line in log()[-5:-2]] == [
        'order(sku="A", units=1)  ok · T · ordered 1 of A',
        "q1 Policy asks before this call (ask order).  ok · T · approved by reviewer",
        "resumed (waiting)",
    ]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
async def test_the_tree_of_any_strategy_is_right_after_every_event(shop, way):
    buyer = agent(brain(way), tools=[shop.stock, shop.order], strategy=WAYS[way], policy=Policy(ask=["order"]))
    session = buyer.session("s")
    (question,) = (await session.run(GOAL)).questions
    assert log()[-1].endswith(f"(ask order). at {question.path}")
    await session.answer(question.id, approve=True)
    await session.resume()
    assert not re.search("running|paused|waiting for|interrupted|cancelled", "".join(log()))

    events = await session.events()
    for event in events[2::3]:
        await session.fork(event.seq, id=f"at{event.seq}")
        started = sum(earlier.type == "model.started" for earlier in events[: event.seq])
        assert "".join(log(session=f"at{event.seq}")).count("─ request ") == started


async def test_a_call_that_hangs_is_named_and_a_dead_process_is_told_from_a_live_one():
    stall = Stall()
    running = asyncio.create_task(agent(call("stall"), "Done.", tools=[stall.tool]).run("Go", session="s"))
    await stall.entered.wait()
    assert log()[-2:] == ["", "Running for T: stall() at run1/turn1/call0"]

    with closing(sqlite3.connect("s.db")) as live, closing(sqlite3.connect("left.db")) as left:
        live.backup(left)  # All that a killed process would leave.
    assert log("--store", "left.db")[-2:] == [
        "Its process died. The last event was T ago.",
        "Interrupted: stall() at run1/turn1/call0",
    ]
    stall.release.set()
    await running


async def test_an_erased_session_shows_its_envelopes():
    await agent("private").run("private", session="s")
    before = [json.loads(line) for line in log("--json")]
    erase = ["erase", "s", "--store", "s.db", "--reason", "asked", "--by", "clerk"]
    assert CliRunner().invoke(cli, erase, catch_exceptions=False).exit_code == 0

    envelopes = [{name: event[name] for name in ("type", "seq", "at", "path", "actor")} for event in before]
    assert [json.loads(line) for line in log("--json")][:-1] == [one | {"erased": True} for one in envelopes]
    assert (len(log()), "private" in "".join(log()), log()[-1].endswith("by clerk: asked")) == (
        len(before) + 1,
        False,
        True,
    )


async def test_a_workflow_shows_its_steps_and_its_sleep():
    @workflow
    async def errand(ctx: Context, goal: str) -> None:
        await ctx.record("pick", lambda: 4)
        await ctx.sleep("rest", 3600)

    await agent(strategy=errand).run("Go", session="s")
    assert log()[2:4] == ["└─ workflow errand  paused", "   ├─ pick  ok · 4"]
    assert re.fullmatch(r"Asleep for T: rest: sleep until [\d :-]+ at run1/turn1/rest", log()[-1])


async def test_a_request_is_shown_whole_and_text_stays_text(shop):
    nasty = "\x1b[2J[bold]two\nlines"
    buyer = agent([call("stock", sku=nasty), call(nasty)], nasty, tools=[shop.stock], instructions="Be brief.")
    await buyer.run(nasty, session="s")

    (printed,) = log("--request", "2", "--json")
    sent = json.loads(msgspec.json.encode(buyer.spec.model.requests[1]))
    assert json.loads(printed) == {"model": "scripted", "path": "run1/turn2", **sent}
    shown = "\n".join(log("--request", "2"))
    assert "── instructions\nBe brief.\n" in shown
    assert "── user\n\\x1b[2J[bold]two\nlines\n" in shown
    assert "── result of stock (call_0_0)\n7\n" in shown
    assert "\x1b" not in "".join([shown, *log(), *log("--flat")])
    assert not any(line.startswith("lines") for line in log())
    with pytest.raises(TierlineError, match="no request 3: this session has made 2"):
        log("--request", "3")


@pytest.mark.parametrize(
    ("terms", "said"),
    [
        ({"approver": "finance"}, "Waiting for a person with the role finance for T"),
        ({"expires": 1}, "Expired 2 h ago"),
    ],
)
async def test_a_question_says_who_must_answer_it_or_that_nobody_can_any_more(shop, terms, said, monkeypatch):
    policy = Policy(rules=[Rule("ask", tool="order", **terms)])
    await agent(call("order", sku="A", units=1), tools=[shop.order], policy=policy).run("Go", session="s")
    later = datetime.now(UTC) + timedelta(hours=2.1 if "expires" in terms else 0)
    monkeypatch.setattr("tierline.channels.cli.commands.log.datetime", SimpleNamespace(now=lambda _: later))

    assert log()[-1].startswith(f"{said}: q1")
