import csv
import json
import os

import pytest

from tests.support.audited_sessions import KEY, command, completed, manager, sql, waiting
from tests.support.installed_command import tierline
from tierline import Agent, Context, ModelError, Plugin, Policy, Reply, workflow
from tierline.core.messages import Usage
from tierline.foundation.stores import open_store
from tierline.testing import Scripted, call


@pytest.fixture(autouse=True)
def store(folder, own_environment, monkeypatch):
    monkeypatch.setenv("TIERLINE_STORE", str(folder / "runs.db"))
    return folder / "runs.db"


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


async def test_each_call_at_any_depth_is_a_row_with_its_decision_approver_and_times(store):
    session = await completed(store, "s", arguments={"sku": "A-17", "units": 2})

    rows = command("audit", "export").rows

    assert columns(rows, "path", "user", "tool", "decision", "question", "answer", "approver", "automatic") == [
        ("run1/turn1/call0", "clerk", "stock", "allow", None, None, None, None),
        ("run1/turn2/call0", "clerk", "buyer", "allow", None, None, None, None),
        ("run1/turn2/call0/buyer/turn1/call0", "clerk", "order", "ask", "q1", "approved", "approver", False),
    ]
    order, events = rows[2], [event for event in await session.events() if event.path == rows[2]["path"]]
    assert columns([order], "arguments", "changed_arguments", "rule", "effect", "outcome") == [
        ({"sku": "A-17", "units": 43}, {"sku": "A-17", "units": 2}, events[1].rule, "write", "ok")
    ]
    assert [order[name] for name in order if name.endswith("_at")] == [event.to_dict()["at"] for event in events]
    assert [step["seq"] for step in order["trail"]] == [event.seq for event in events[1:-1]]


async def test_calls_that_never_ran_and_questions_of_workflows_are_rows_too(store, shop):
    @workflow
    async def confirm(ctx: Context) -> str:
        return await ctx.ask("depot", "Which depot?")

    calls = [call("stock", sku="A"), call("missing", x=1), call("order", sku="B"), call("order", sku="C")]
    policy = Policy(deny=["stock"], ask=["order"])
    agent = Agent(
        Scripted([call("confirm"), *calls]), tools=[shop.stock, shop.order, confirm], policy=policy, store=store
    )
    questions = {one.arguments.get("sku"): one.id for one in (await agent.run("Go", session="s")).questions}
    await agent.session("s").answer(questions["B"], approve=True, automatic=True, by="robot")
    await agent.session("s").answer(questions[None], value="North", by="clerk")
    await agent.session("s").cancel()

    rows = sorted(command("audit", "export", "s").rows, key=lambda row: row["path"])

    assert columns(rows, "tool", "arguments", "decision", "answer", "automatic", "outcome") == [
        ("confirm", {}, "allow", None, None, "cancelled"),
        ("confirm", None, None, "approved", False, None),
        ("stock", {"sku": "A"}, "deny", None, None, "denied"),
        ("missing", {"x": 1}, None, None, None, "error"),
        ("order", {"sku": "B"}, "ask", "approved", True, "cancelled"),
        ("order", {"sku": "C"}, "ask", "withdrawn", False, "cancelled"),
    ]


async def test_the_calls_that_a_fork_copied_are_marked(store):
    fork = await (await waiting(store, "s")).fork(id="f")
    await fork.answer("q1", approve=False)
    await fork.resume()
    assert columns(command("audit", "export", "f").rows, "tool", "copied", "answer") == [
        ("stock", True, None),
        ("buyer", False, None),
        ("order", False, "denied"),
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\tnote", "007", "12e3"])
@pytest.mark.slow
async def test_text_stays_text_in_a_spreadsheet(store, folder, text):
    await completed(store, "0123", sku='Zürich, "\n\x1b[2J\u202e', approve=False, reason=text)

    assert command("audit", "export", "-o", "calls.CSV").code == 0

    with (folder / "calls.CSV").open(encoding="utf-8-sig", newline="") as file:
        *_, order = csv.DictReader(file)
    assert columns([order], "session", "reason", "automatic", "started_at") == [("'0123", f"'{text}", "false", "")]
    assert json.loads(order["arguments"])["sku"] == 'Zürich, "\n\x1b[2J\u202e'
    assert not {"\x1b", "\u202e"} & set(command("audit", "export", "--format", "csv").out)


async def test_a_damaged_journal_is_named_and_left_out_of_every_kind_of_evidence(store, monkeypatch):
    monkeypatch.setenv("TIERLINE_AUDIT_KEY", KEY)
    await completed(store, "bad")
    await completed(store, "good")
    sql(store, "UPDATE events SET actor = 'boss' WHERE seq = 2 AND session = 1")

    for words in (["audit", "export"], ["audit", "head"], ["cost"]):
        code, out, err = command(*words)
        assert (code, "good" in out, '"bad"' in out or "bad " in out) == (1, True, False)
        assert "Session bad: Event 2 was changed." in err
    assert command("export", "bad")[:2] == (1, "")
    assert command("audit", "verify")[:2] == (1, "FAILED Session bad: Event 2 was changed.\n")
    assert columns(command("audit", "verify", "--json").rows[0]["faults"], "session", "seq") == [("bad", 2)]
    assert (command("audit", "verify", "good").code, command("audit", "verify", "other").code) == (0, 2)


async def test_a_store_whose_pages_are_damaged_fails_without_a_traceback(store, folder):
    await completed(store, "s")
    sql(store, "VACUUM INTO 'whole.db'")
    ((page,),) = sql("whole.db", "SELECT rootpage FROM sqlite_master WHERE name = 'events'")
    whole = (folder / "whole.db").read_bytes()
    damaged = (whole[: (page - 1) * 4096] + b"\xff" * 4096 + whole[page * 4096 :], whole[:5000], b"junk" + whole[4:])

    for number, data in enumerate(damaged):
        (folder / f"{number}.db").write_bytes(data)
        code, out, _ = command("audit", "verify", "--store", f"{number}.db")
        assert (code, out[:6]) == (1, "FAILED")


@pytest.mark.slow
async def test_the_installed_command_keeps_heads_and_finds_a_cut_chain_by_them(store, folder):
    events = await (await completed(store, "s")).events()
    (folder / "key").write_text(f"{KEY}\n")
    assert "TIERLINE_AUDIT_KEY" in command("audit", "head").err

    heads = tierline("audit", "head", env=os.environ | {"TIERLINE_AUDIT_KEY": KEY}).stdout
    (folder / "heads").write_text(heads)
    verify = ("audit", "verify", "--heads", "heads", "--key-file", "key")
    assert (KEY in heads, command(*verify).code, command(*verify, "s").code) == (False, 0, 0)
    sql(store, "DELETE FROM events WHERE seq > 20")

    done = tierline(*verify)
    assert (done.returncode, done.stdout) == (1, f"FAILED Session s: It ends at event 20, and had {len(events)}.\n")
    store.rename("gone.db")
    assert "removed whole" in command(*verify, "s").out


async def test_all_sessions_means_all(store, monkeypatch):
    monkeypatch.setattr("tierline.core.store.IDS_PAGE", 7)
    agent = Agent(Scripted("Hello."), store=store)
    for _ in range(35):
        await agent.run("Hi")
    assert command("audit", "verify", "--json").rows[0]["sessions"] == 35
    assert command("cost", "--json").rows[0]["total"]["requests"] == 35


def priced(store, name, *turns):
    model = Scripted(*(Reply("Done.", usage=Usage(1000, 100, one)) if isinstance(one, float) else one for one in turns))
    model.name = name
    return Agent(model, store=store)


async def test_cost_is_summed_by_session_model_user_and_day_and_a_fork_pays_only_for_its_own(store):
    large = priced(store, "large", 0.1, 0.2)
    await large.run("One", session="a", user="clerk")
    await (await large.session("a").fork(id="f")).run("Two", user="buyer")
    await priced(store, "small", 0.00001).run("One", session="b", user="clerk")
    await priced(store, "down", ModelError("Bad key", kind="auth")).run("One", session="c")
    day = (await open_store(store).read("a"))[-1].time.date().isoformat()

    def by(name, *words):
        return columns(command("cost", "--json", "--by", name, *words).rows[0]["rows"], name, "requests", "usd")

    assert by("session") == [("a", 1, 0.1), ("b", 1, 0.00001), ("c", 1, 0), ("f", 1, 0.2)]
    assert by("user") == [(None, 1, 0), ("buyer", 1, 0.2), ("clerk", 2, 0.10001)]
    assert (by("model", "a", "f", "a"), by("day", "a", "--since", day)) == ([("large", 2, 0.3)], [(day, 1, 0.1)])
    assert by("day", "--until", "2020-01-01") == []
    assert command("cost", "--by", "model", "--by", "user", "a", "b").out.splitlines() == [
        "MODEL  USER   REQUESTS  TOKENS IN  TOKENS OUT      COST",
        "large  clerk         1      1,000         100   $0.1000",
        "small  clerk         1      1,000         100  <$0.0001",
        "Total                2      2,000         200   $0.1000",
    ]
    before = command("cost", "--json", "--by", "day", "--by", "user", "--by", "model", "--by", "session")
    assert [command("erase", id, "--reason", "Asked").code for id in "af"] == [0, 0]
    assert command("cost", "--json", "--by", "day", "--by", "user", "--by", "model", "--by", "session") == before


async def test_an_unknown_price_is_never_shown_as_zero(store):
    await priced(store, "large", 0.1).run("One", session="a")
    await manager(store).run("Top up", session="b")
    await priced(store, "large", 0.1).run("One", session="cut")
    sql(
        store,
        "DELETE FROM events WHERE session = 3 AND seq > (SELECT min(seq) FROM events WHERE type = 'model.started')",
    )

    (report,), table = command("cost", "--json").rows, command("cost")

    assert columns([*report["rows"], report["total"]], "requests", "unpriced", "usd", "known_usd") == [
        (1, 0, 0.1, 0.1),
        (3, 3, None, None),
        (1, 1, None, None),
        (5, 4, None, 0.1),
    ]
    assert [line.split("  ")[-1] for line in table.out.splitlines()[2:]] == ["unknown", "unknown", "$0.1000 + unknown"]
    assert "4 requests is not known" in table.err


async def test_a_reply_that_a_plugin_set_aside_is_paid_for_too(store):
    class SecondOpinion(Plugin):
        async def around_model(self, ctx, request, proceed):
            await proceed(request)
            return await proceed(request)

    model = Scripted(Reply("Done.", usage=Usage(1000, 100, 0.25)))
    result = await Agent(model, plugins=[SecondOpinion()], store=store).run("One")

    total = command("cost", "--json").rows[0]["total"]
    assert (columns([total], "requests", "input_tokens", "usd"), result.usage.usd) == ([(2, 2000, 0.5)], 0.5)


@pytest.mark.parametrize(
    ("kind", "usage", "usd", "known"),
    [
        ("rate", None, 0, 0),
        ("transport", None, None, None),
        ("malformed", None, None, None),
        ("malformed", Usage(1000, 100, 0.1), 0.1, 0.1),
        ("transport", Usage(1000, 1, 0.1), None, 0.1),
    ],
)
async def test_a_failed_request_is_free_only_if_it_was_turned_down(store, kind, usage, usd, known):
    (error := ModelError("It failed.", kind=kind)).usage = usage
    await priced(store, "large", error).run("One")

    assert columns([command("cost", "--json").rows[0]["total"]], "usd", "known_usd") == [(usd, known)]


def test_a_store_that_is_gone_does_not_verify_and_its_empty_export_says_why():
    verified, exported = command("audit", "verify"), command("audit", "export")

    assert (verified.code, "no sessions in this store" in verified.out) == (1, True)
    assert (exported.out, "no sessions in this store" in exported.err) == ("", True)
