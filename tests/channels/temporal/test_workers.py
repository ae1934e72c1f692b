"""Workers on a real Temporal and a real Postgres. They run in the test's own process, unless it kills them."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from pathlib import Path

import httpx2
import pytest
import trustme
from temporalio.client import WorkflowExecutionStatus

from tests.support import long_runs, temporal
from tests.support.deploys import Warehouse, confirm, reserve
from tests.support.http_service import CALLERS, serving_http
from tests.support.installed_command import TIERLINE, tierline
from tests.support.payments import PAYMENTS, seller
from tests.support.postgres import CACHE
from tests.support.shop import Stall, results
from tierline import Agent, Caller, Context, Hub, Policy, workflow
from tierline.channels.cli.run_driver import cancel_and_wait
from tierline.channels.hub import signal_router
from tierline.channels.hub.hosted_session import HostedSession
from tierline.channels.temporal import client as client_module
from tierline.channels.temporal import create_temporal_engine, workflows
from tierline.channels.temporal.client import NotHereError, TemporalUnavailableError
from tierline.channels.temporal_worker import worker
from tierline.channels.temporal_worker.schedules import TemporalScheduleClient, create_scheduled_session
from tierline.core.errors import UsageError
from tierline.core.events import InputReceived
from tierline.core.json_values import digest
from tierline.orchestration.admin import retention
from tierline.orchestration.kernel import supervisor
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow
CLERK, _, MANAGER, ROOT = CALLERS.values()
ROOT_FOLDER = Path(__file__).parents[3]


@pytest.fixture
def place():
    """Each test has a queue of its own."""
    return {"temporal": temporal.server().address, "queue": f"test-{os.urandom(4).hex()}"}


@pytest.fixture
def buyer(shop, postgres_url):
    model = Scripted(call("order", sku="hush-hush"), "Ordered the hush-hush.")
    return Agent(model, tools=[shop.order], policy=Policy(ask=["order"]), store=postgres_url)


@asynccontextmanager
async def working(agent, place, *, slots=10, drain=5.0):
    hub, ready, stop = Hub(agent, drain=drain), asyncio.Event(), asyncio.Event()
    fleet = create_temporal_engine(place["temporal"], place["queue"], hub.store)
    task = asyncio.create_task(worker.run_workers(hub, fleet, slots, ready.set, stop))
    await ready.wait()
    try:
        yield stop
    finally:
        stop.set()
        await task


async def settled(hub, session="s", until="pause"):
    _ = [event async for event in hub.follow(ROOT, session, until=until)]
    return await hub.result(ROOT, session)


async def histories(hub):
    client = await hub.engine.client()
    found = client.list_workflows(f"WorkflowId STARTS_WITH '{hub.engine.queue}'")
    return [(one, await client.get_workflow_handle(one.id, run_id=one.run_id).fetch_history()) async for one in found]


async def test_any_replica_serves_any_session_and_only_ids_cross_temporal(buyer, shop, place):
    async with (
        working(buyer, place),
        serving_http(Hub(buyer, **place)) as one,
        serving_http(Hub(buyer, **place)) as other,
    ):
        await one.post("/v1/sessions/s/messages", {"text": "Order the hush-hush"})
        assert (await other.settled("s"))["status"] == "waiting"
        await other.post("/v1/sessions/s/questions/q1", {"approve": True}, by="manager")
        assert ((await one.settled("s"))["status"], len(shop.orders)) == ("completed", 1)

        sent = b"".join(event.SerializeToString() for _, past in await histories(one.hub) for event in past.events)
        assert (b'"s"' in sent, b"hush" in sent, b"clerk" in sent) == (True, False, False)


async def test_sessions_that_wait_hold_no_slot_and_an_answer_with_no_signal_is_swept_up(buyer, shop, place):
    async with working(buyer, place, slots=1), Hub(buyer, **place) as hub:
        for id in "abcd":
            await hub.send(CLERK, id, "Order")
        assert [(await settled(hub, id)).status for id in "abcd"] == ["waiting"] * 4

        await buyer.session("c").answer("q1", approve=True)

        assert ((await settled(hub, "c")).status, len(shop.orders)) == ("completed", 1)


async def test_a_signal_wakes_a_session_through_temporal_and_its_value_does_not_cross(postgres_url, place, monkeypatch):
    monkeypatch.setattr(worker, "SWEEP_SECONDS", 3600)
    agent = seller(postgres_url)
    async with working(agent, place, slots=1), Hub(agent, **place) as hub:
        await hub.signal(PAYMENTS, "paid:B-2", {"cents": 2})
        await hub.send(CLERK, "s", "A-17")
        await hub.send(CLERK, "early", "B-2")
        assert [(await settled(hub, id)).status for id in ("s", "early")] == ["waiting", "completed"]

        await hub.signal(PAYMENTS, "paid:A-17", {"cents": 500, "note": "hush-hush"})

        assert (await settled(hub)).output == "Paid 500."
        sent = b"".join(event.SerializeToString() for _, past in await histories(hub) for event in past.events)
        assert (b"hush" in sent, b"paid" in sent) == (False, False)


async def test_with_no_hub_a_worker_sweeps_up_signals_and_a_timeout_fires(postgres_url, place, monkeypatch):
    async def die(*_):
        raise asyncio.CancelledError

    monkeypatch.setattr(signal_router, "SENDER_SECONDS", 0)
    monkeypatch.setattr(supervisor, "IN_PROCESS_SLEEP_SECONDS", 0.01)
    agent = seller(postgres_url)
    hasty = seller(postgres_url, timedelta(seconds=1), name="hasty")
    async with working([agent, hasty], place):
        async with Hub([agent, hasty], **place) as hub:
            await hub.send(CLERK, "unpaid", "C-3", agent="hasty")
            for id in ("crashed", "named"):
                await hub.send(CLERK, id, id)
                await settled(hub, id)
        monkeypatch.setattr(HostedSession, "check_signal", die)

        with pytest.raises(asyncio.CancelledError):
            await hub.signal(PAYMENTS, "paid:crashed", {"cents": 1})
        await agent.session("named").signal("paid:named", {"cents": 2})

        outputs = [(await settled(hub, id, "end")).output for id in ("crashed", "named", "unpaid")]
        assert outputs == ["Paid 1.", "Paid 2.", "Unpaid."]


async def test_a_worker_with_mended_code_resumes_what_an_earlier_one_failed(postgres_url, place):
    def shop_with(key, **options):
        return Warehouse().agent([reserve(key), confirm()], postgres_url, **options)

    async with Hub(shop_with("reserve"), **place) as hub:
        async with working(shop_with("reserve"), place):
            await hub.send(CLERK, "s", "A-17")
            await settled(hub)
        async with working(shop_with("hold"), place):
            await hub.answer(ROOT, "s", "q1", approve=True)
            assert (await settled(hub)).cause == "code"

        async with working(shop_with("hold", renamed={"reserve": "hold"}), place), asyncio.timeout(60):
            while (await hub.result(ROOT, "s")).status != "completed":
                await asyncio.sleep(0.05)


async def test_a_workflow_that_sleeps_again_and_again_is_woken_by_timers_and_continues_as_new(
    postgres_url, place, monkeypatch
):
    monkeypatch.setattr(supervisor, "IN_PROCESS_SLEEP_SECONDS", 0.01)
    monkeypatch.setattr(workflows, "ROUNDS_PER_EXECUTION", 2)
    monkeypatch.setattr(worker, "SWEEP_SECONDS", 3600)

    @workflow
    async def naps(ctx: Context, goal: str) -> str:
        for number in range(2):
            await ctx.sleep(f"nap{number}", timedelta(seconds=1))
        return "Awake."

    agent = Agent(Scripted(), strategy=naps, store=postgres_url)
    async with working(agent, place), Hub(agent, **place) as hub:
        await hub.send(CLERK, "s", "Sleep")
        assert (await settled(hub, until="end")).output == "Awake."
        while WorkflowExecutionStatus.CONTINUED_AS_NEW not in [one.status for one, _ in await histories(hub)]:
            await asyncio.sleep(0.1)


async def test_a_worker_that_drains_finishes_its_write_and_another_goes_on(postgres_url, place):
    write, read = Stall("write", "write"), Stall("read", "read")
    agent = Agent(Scripted(call("write"), call("read"), "Done."), tools=[write.tool, read.tool], store=postgres_url)
    async with Hub(agent, **place) as hub:
        async with working(agent, place, drain=4) as stop:
            await hub.send(CLERK, "s", "Go")
            await write.entered.wait()
            stop.set()
            await asyncio.sleep(1.5)
            write.release.set()
        read.release.set()
        async with working(agent, place):
            assert ((await settled(hub)).output, write.runs) == ("Done.", 1)
    assert results(agent.spec.model) == ["released"] * 2


async def test_a_schedule_gives_its_goal_to_new_sessions_of_its_user_until_it_is_removed(postgres_url, place):
    agent = Agent(Scripted(lambda history: f"Did: {history[0].text}"), store=postgres_url)
    async with working(agent, place), Hub(agent, **place) as hub:
        schedules, goal = TemporalScheduleClient(hub.engine, hub.store), InputReceived("the hush-hush")
        for cron, zone in [("61 * * * *", "UTC"), ("* * * * *", "Mars/Olympus")]:
            with pytest.raises(UsageError):
                await schedules.add("often", cron, zone, "agent", goal, "clerk")
        assert await hub.store.sessions(1) == []
        await schedules.add("often", "@every 1s", "UTC", "agent", goal, "clerk")
        with pytest.raises(UsageError, match="already"):
            await schedules.add("often", "* * * * *", "UTC", "agent", goal, "clerk")

        while len(done := [one for one in await hub.sessions(CLERK) if one.status == "completed"]) < 2:
            await asyncio.sleep(0.1)
        assert [(one.name, one.goal) for one in await schedules.all()] == [("often", "the hush-hush")]
        await schedules.remove("often")

        assert [(await hub.result(CLERK, one.session)).output for one in done[:2]] == ["Did: the hush-hush"] * 2
        assert await schedules.all() == []
        assert not any(
            b"hush" in event.SerializeToString() for _, past in await histories(hub) for event in past.events
        )


async def closed(hub):
    """The statuses of the fleet's workflows, once none is open."""
    while not (found := [one.status for one, _ in await histories(hub)]) or WorkflowExecutionStatus.RUNNING in found:
        await asyncio.sleep(0.1)
    return found


async def test_a_workflow_that_no_worker_takes_does_not_stall_another_agents_session_of_that_id(buyer, place):
    async with working(buyer, place), Hub(buyer, **place) as hub:
        await hub.engine.signal("s", "misspelt")
        await hub.send(CLERK, "s", "Order")
        assert (await settled(hub)).status == "waiting"


async def test_a_session_that_was_erased_before_its_wake_up_is_not_tried_for_ever(buyer, place):
    async with Hub(buyer, **place) as hub:
        await hub.send(CLERK, "s", "Order")
        await retention.erase_session(hub.store, "s", by="clerk", reason="Asked")
        async with working(buyer, place):
            assert await closed(hub) == [WorkflowExecutionStatus.COMPLETED]


async def test_a_worker_on_another_store_says_so_and_gives_the_session_back(
    buyer, place, monkeypatch, caplog, tmp_path
):
    monkeypatch.setattr(worker, "MISSING_SESSION_ATTEMPTS", 2)
    async with working(Agent(Scripted(), store=tmp_path / "other.db"), place), Hub(buyer, **place) as hub:
        await hub.send(CLERK, "s", "Order")
        assert await closed(hub) == [WorkflowExecutionStatus.FAILED]
    assert caplog.text.count("give each store its own --queue") == 2


async def test_a_schedule_with_no_worker_says_so_and_refuses_a_turn_that_would_be_skipped(postgres_url, place):
    flags = ("--store", postgres_url, "--temporal", place["temporal"], "--queue", place["queue"])
    added = await asyncio.to_thread(tierline, "schedule", "add", "rare", "0 9 30 2 *", "Order", *flags)
    assert f"No worker of {place['queue']}/agent" in added.stderr

    hub = Hub(Agent(Scripted(), store=postgres_url), **place)
    await (schedules := TemporalScheduleClient(hub.engine, hub.store)).fire("rare")
    while not await histories(hub):
        await asyncio.sleep(0.1)
    with pytest.raises(UsageError, match="still runs"):
        await schedules.fire("rare")
    assert (await schedules.describe("rare"))[-2:] == (None, False)


@pytest.mark.parametrize(("listens", "why"), [(False, "Connection refused"), (True, "no answer")])
async def test_a_wrong_address_is_refused_in_plain_words(buyer, monkeypatch, listens, why):
    monkeypatch.setattr(client_module, "CONNECT_SECONDS", 0.2 if listens else 60)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listens:
            held.listen()
        with pytest.raises(TemporalUnavailableError, match=rf"cannot be used \({why}\)"):
            await create_temporal_engine(f"127.0.0.1:{held.getsockname()[1]}", "any", buyer.store).client()


async def test_ctrl_c_reports_a_workers_run_only_once_it_has_stopped(postgres_url, place):
    entered = asyncio.Event()

    async def linger() -> None:
        """Take a while to stop."""
        entered.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.3)

    agent = Agent(Scripted(call("linger")), tools=[linger], policy=Policy(allow=["linger"]), store=postgres_url)
    async with working(agent, place), Hub(agent, **place) as hub:
        await hub.send(CLERK, "s", "Go")
        await entered.wait()
        assert (await cancel_and_wait(hub.store, "s")).status == "cancelled"


def test_ctrl_c_before_temporal_has_answered_is_no_error(tmp_path):
    (tmp_path / "agents.py").write_text(AGENTS)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        flags = ["--agent", "agents:buyer", "--store", "runs.db", "--temporal", f"127.0.0.1:{mute.getsockname()[1]}"]
        words = [TIERLINE, "run", "Order", *flags]
        with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE) as command, mute.accept()[0]:
            command.send_signal(signal.SIGINT)
            said = command.communicate()[1]
    assert (command.returncode, b"error" in said) == (130, False), said


async def test_a_firing_cannot_run_the_goal_of_an_ordinary_session_again(buyer):
    await buyer.run("Order", session="s")
    with pytest.raises(NotHereError):
        await create_scheduled_session(buyer.store, "s", "queue:firing")


@asynccontextmanager
async def tls_before(address, authority):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["h2"])
    authority.issue_cert("127.0.0.1").configure_cert(context)
    writers = []

    async def copy(reader, writer):
        writers.append(writer)
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def relay(reader, writer):
        inner = await asyncio.open_connection(*address.split(":"))
        await asyncio.gather(copy(reader, inner[1]), copy(inner[0], writer))

    server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
    yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    server.close()
    for writer in writers:
        writer.transport.abort()
    await asyncio.sleep(0.01)


async def test_tls_the_key_and_the_namespace_come_from_temporals_own_variables(buyer, place, monkeypatch):
    authority = trustme.CA()
    async with tls_before(place["temporal"], authority) as address:
        monkeypatch.setenv("TEMPORAL_API_KEY", "the-key-of-the-fleet")
        monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_DATA", authority.cert_pem.bytes().decode())
        fleet = create_temporal_engine(address, place["queue"], buyer.store)
        await fleet.signal("s", "agent")
        assert (await fleet.client()).api_key == "the-key-of-the-fleet"

        monkeypatch.setenv("TEMPORAL_NAMESPACE", "misspelt")
        with pytest.raises(TemporalUnavailableError, match="misspelt"):
            await worker.run_workers(
                Hub(buyer), create_temporal_engine(address, "any", buyer.store), 1, print, asyncio.Event()
            )


async def test_the_commands_signal_retry_and_talk_past_a_background_call_on_workers(postgres_url, place, tmp_path):
    effects, mends = [], []
    desk = long_runs.desk_agent(effects.append, store=postgres_url)
    batch = long_runs.batch_agent(lambda: mends, store=postgres_url)
    shutil.copy(long_runs.__file__, tmp_path)

    async def command(*words, agent="desk"):
        flags = ("--store", postgres_url, "--temporal", place["temporal"], "--queue", place["queue"], "--json")
        done = await asyncio.to_thread(tierline, *words, *flags, "--agent", f"long_runs:{agent}", cwd=tmp_path)
        return json.loads(done.stdout)

    async with working([desk, batch], place):
        await command("run", "Refund", "--session", "s")
        await command("run", "Sell", "--session", "s")
        replaced = await command("run", "Sell", "--session", "s")
        signalled = await command("signal", "s", "paid:A-17", "500", "--resume")
        await command("run", "Go", "--session", "b", agent="batch")
        mends.append("site")
        retried = await command("resume", "b", "--retry-failed", agent="batch")

    assert [question["tool"] for question in replaced["questions"]] == ["refund"]
    assert (signalled["output"], retried["output"], effects) == ("Result: 500", "Got the page.", [])


AGENTS = '''
from pathlib import Path
from tierline import Agent
from tierline.testing import Scripted, call

def order(sku: str) -> str:
    """Order more."""
    with Path("orders").open("a") as file:
        print(sku, file=file)
    return "ordered"

buyer = Agent(Scripted(call("order", sku="A-17"), "Ordered."), name="buyer", tools=[order])
'''


def test_one_command_starts_a_cluster_whose_workers_take_runs_and_schedules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE.parent))
    Path("agents.py").write_text(AGENTS)
    named, said = ("--agent", "agents:buyer"), Path("said")
    with tempfile.TemporaryDirectory() as data, said.open("w") as log:
        Path(data).chmod(0o711)
        command = [TIERLINE, "cluster", "--workers", "1", "--port", "0", "--data", data, *named]
        with subprocess.Popen(command, stderr=log) as cluster:
            try:
                while not (link := re.search(r"Open (\S+)/#token=(\S+)", said.read_text())):
                    with pytest.raises(subprocess.TimeoutExpired):
                        cluster.wait(0.1)
                for line in Path(data, "temporal/environment").read_text().splitlines():
                    monkeypatch.setenv(*line.removeprefix("export ").split("=", 1))

                waiting = tierline("run", "Order", "--session", "s", "--steps", "1", "--json", *named)
                limited = tierline("approve", "s", "q1", "--resume", *named)
                ended = tierline("resume", "s", "--steps", "5", *named)
                assert [done.returncode for done in (waiting, limited, ended)] == [3, 4, 0]
                assert (json.loads(waiting.stdout)["questions"][0]["tool"], ended.stdout) == ("order", "Ordered.\n")
                assert tierline("run", "Order", "--yes", "--tenant", "north", *named).stdout == "Ordered.\n"
                assert len(json.loads(tierline("sessions", "--tenant", "north", "--json").stdout)) == 1
                tierline("run", "Order", "--session", "c", *named)
                tierline("cancel", "c")
                assert tierline("resume", "c", *named).returncode in (0, 3)  # And not 130: the run goes on.
                assert "first runs" in tierline("schedule", "add", "daily", "0 9 * * *", "Order", *named).stderr
                reply = httpx2.get(f"{link[1]}/v1/sessions/s", headers={"Authorization": f"Bearer {link[2]}"})
                assert (reply.json()["output"], Path("orders").read_text()) == ("Ordered.", "A-17\n" * 2)
            finally:
                cluster.send_signal(signal.SIGHUP)  # As when its terminal closes.
        assert (cluster.returncode, Path(data, "postgres/data/postmaster.pid").exists()) == (0, False)
    assert "Traceback" not in said.read_text()


@pytest.mark.timeout(400)
def test_no_write_runs_twice_while_workers_are_killed_and_frozen_and_both_servers_restart(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE.parent))
    flags = ["--sessions", "20", "--waiting", "0", "--faults", "kill", "freeze", "postgres", "temporal", "--untimed"]
    done = subprocess.run([sys.executable, ROOT_FOLDER / "evals/chaos.py", *flags], capture_output=True, text=True)
    assert (done.returncode, "freeze:" in done.stdout, "kill:" in done.stdout) == (0, True, True), done


async def test_a_schedule_runs_for_its_tenant_and_temporal_gets_a_fairness_key_in_place_of_the_name(
    postgres_url, place
):
    flags = ("--store", postgres_url, "--temporal", place["temporal"], "--queue", place["queue"])
    north, agent = Caller("clerk", tenant="north"), Agent(Scripted("Done."), store=postgres_url)
    whose = ("--user", "clerk", "--tenant", "north")
    await asyncio.to_thread(tierline, "schedule", "add", "rare", "0 9 30 2 *", "Order", *whose, *flags)
    async with working(agent, place), Hub(agent, **place) as hub:
        await (schedules := TemporalScheduleClient(hub.engine, hub.store)).fire("rare")
        await hub.send(north, "s", "Order")
        while len([one for one in await hub.sessions(north) if one.status == "completed"]) < 2:
            await asyncio.sleep(0.1)
        await closed(hub)

        assert ((await schedules.describe("rare")).tenant, await hub.sessions(CLERK)) == ("north", [])
        events = [event for _, past in await histories(hub) for event in past.events]
    starts = [event.workflow_execution_started_event_attributes for event in events if event.event_id == 1]
    assert {start.priority.fairness_key for start in starts} - {""} == {digest("north")}
    assert not any(b"north" in event.SerializeToString() for event in events)
