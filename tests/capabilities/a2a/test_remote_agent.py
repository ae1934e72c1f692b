import asyncio
import gzip
import os
import sys
from pathlib import Path

import pytest
from opentelemetry import trace
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from tests.support.a2a_sdk_server import bound, listening, supplying
from tests.support.faulty_servers import faulty_url
from tests.support.shop import of_type, results, until
from tierline import Agent, Policy, RemoteAgent
from tierline.capabilities import remote_json_limits
from tierline.capabilities.a2a import client, toolset
from tierline.coding.inspection import inspect_folder
from tierline.coding.project import CodingProject
from tierline.config.folder import read_folder
from tierline.config.tierline_toml import read_config
from tierline.config.trust import restrict_to_untrusted
from tierline.core.errors import UsageError
from tierline.foundation.stores import archive
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.testing import Scripted, call, replay

pytestmark = pytest.mark.slow
TOKEN = "supplier-token-0123456789"


@pytest.fixture
async def supplier():
    async with supplying() as supplier:
        yield supplier


def buyer(url, task, store=":memory:", **options):
    model = Scripted(call("supplier", task=task), lambda messages: messages[-1].text)
    return Agent(model, tools=[RemoteAgent(url, name="supplier", **options)], store=store)


async def outcomes(agent, session="s"):
    return [event.outcome for event in await of_type(agent.session(session), "tool.finished")]


@pytest.mark.parametrize(
    "server", [{}, {"streaming": False}, {"binding": "HTTP+JSON"}, {"version": "0.3"}], ids=lambda server: str(server)
)
async def test_its_questions_become_ours_and_outlast_a_restart(server, tmp_path):
    async with supplying(**server) as supplier:

        def restarted():
            return buyer(supplier.url, "ask", tmp_path / "runs.db")

        result, prompts = await restarted().run("Buy", session="s"), []
        for answer in ("red", "three"):
            (question,) = result.questions
            prompts.append((question.kind, question.prompt.removeprefix("The remote agent supplier asks:\n")))
            await restarted().session("s").answer(question.id, value=answer)
            result = await restarted().session("s").resume()

    assert prompts == [("input", "Which colour?"), ("input", "How many?")]
    assert (result.output, supplier.heard) == ("Got three", ["ask", "red", "three"])
    assert len({message.task_id for message in supplier.messages}) == 1
    assert len({message.message_id for message in supplier.messages}) == 3


@pytest.mark.parametrize(
    ("task", "outcome", "value"),
    [
        ("chat", "ok", "Hello."),
        ("count", "ok", {"units": 3}),
        ("fail", "error", "The task of supplier ended as failed, and a part of it may be done. No stock."),
        ("ramble", "error", "supplier asked a question of over 100,000 characters, so it was cancelled."),
        (" ", "error", "The task is empty. Say what the agent should do."),
    ],
)
async def test_each_way_that_a_task_ends_is_a_result(supplier, task, outcome, value):
    await (agent := buyer(supplier.url, task)).run("Buy", session="s")
    (finished,) = await of_type(agent.session("s"), "tool.finished")
    assert (finished.outcome, finished.value) == (outcome, value)


async def test_it_is_an_untrusted_write_that_sends_and_its_card_describes_it(supplier):
    model = Scripted(call("supplier", task="one"), call("supplier", task="two"), "Done.")
    agent = Agent(model, tools=[RemoteAgent(supplier.url, name="supplier")], policy=Policy(taint="ask"))

    events = [event async for event in agent.stream("Buy", session="s")]

    assert model.requests[0].tools[0].description == "Sells parts.\n- quote: Gives a price."
    assert [event.effect for event in events if event.type == "tool.started"] == ["write"]
    assert [event.text for event in events if event.type == "tool.progress"] == ["Looking."]
    assert ([question.cause for question in events[-1].result.questions], supplier.heard) == (["taint"], ["one"])


async def test_an_answer_in_a_fork_does_not_answer_a_later_question(supplier):
    session = (agent := buyer(supplier.url, "ask")).session("s")
    await agent.run("Buy", session="s")
    fork = await session.fork()
    for each, answer in ((session, "red"), (fork, "blue")):
        await each.answer("q1", value=answer)
        result = await each.resume()

    assert (supplier.heard, result.questions[0].prompt.splitlines()[-1]) == (["ask", "red"], "How many?")


async def test_an_answer_that_cannot_be_delivered_is_asked_for_again(supplier):
    await (agent := buyer(supplier.url, "ask")).run("Buy", session="s")
    supplier.down = True
    await agent.session("s").answer("q1", value="blue")
    (again,) = (await agent.session("s").resume()).questions
    supplier.down = False
    await agent.session("s").answer(again.id, value="green")

    assert again.prompt.startswith("Your answer was not sent")
    assert ((await agent.session("s").resume()).output, supplier.heard) == ("Got green", ["ask", "green"])


async def test_a_request_to_sign_in_asks_for_no_secret_and_declining_cancels_the_task(supplier):
    (question,) = (await (agent := buyer(supplier.url, "sign")).run("Buy", session="s")).questions
    await agent.session("s").answer(question.id, approve=False)
    result = await agent.session("s").resume()

    assert (question.kind, len(supplier.cancelled), supplier.heard) == ("approval", 1, ["sign"])
    assert "A person declined" in result.output


async def test_a_cancel_is_passed_on(supplier):
    agent = buyer(supplier.url, "stall")
    async for event in agent.stream("Buy", session="s"):
        if event.type == "tool.progress":
            cancelling = asyncio.create_task(agent.session("s").cancel())
    await cancelling

    assert (event.result.status, len(supplier.cancelled), await outcomes(agent)) == ("cancelled", 1, ["unknown"])


async def test_a_task_is_waited_for_through_an_outage():
    async with supplying(streaming=False) as supplier:
        running = asyncio.create_task(buyer(supplier.url, "stall").run("Buy"))
        await until(lambda: len(supplier.headers) >= 3)
        supplier.down, requests = True, len(supplier.headers)
        await until(lambda: len(supplier.headers) > requests)
        supplier.down = False
        supplier.release.set()
        assert ((await running).output, supplier.heard) == ("Released.", ["stall"])


async def test_a_timeout_is_passed_on_as_a_cancel(supplier):
    await (agent := buyer(supplier.url, "stall", timeout=1)).run("Buy", session="s")
    await until(lambda: supplier.cancelled)
    assert await outcomes(agent) == ["unknown"]


async def test_the_token_goes_only_to_the_named_origin_and_stays_out_of_the_journal():
    async with supplying() as other, supplying(origin=other.url) as named:
        result = await (agent := buyer(named.url, f"echo {TOKEN}", token=TOKEN)).run("Buy", session="s")

    assert (result.output.startswith("Got echo"), other.headers) == (True, [])
    assert {headers["authorization"] for headers in named.headers} == {f"Bearer {TOKEN}"}
    assert TOKEN not in repr([await agent.session("s").events(), agent.spec.toolsets])


async def test_the_trace_goes_with_the_call(supplier):
    span = trace.NonRecordingSpan(trace.SpanContext(0xA2A, 1, is_remote=False, trace_flags=trace.TraceFlags(1)))
    with trace.use_span(span):
        await buyer(supplier.url, "one").run("Buy")
    assert {headers["traceparent"].split("-")[1] for headers in supplier.headers} == {f"{0xA2A:032x}"}


@pytest.mark.parametrize(
    ("answer", "outcome", "said"),
    [
        (lambda other: RedirectResponse(f"{other}/rpc"), "error", "it redirects"),
        (lambda _: Response(status_code=401), "error", "HTTP 401. Check its token"),
        (lambda _: Response(status_code=500), "unknown", "HTTP 500"),
        (lambda _: Response("<html>"), "unknown", "JSON"),
        (lambda _: Response(" " * (2 << 20)), "unknown", "larger than 1 MiB"),
        (lambda _: Response(gzip.compress(b"{}"), headers={"content-encoding": "gzip"}), "unknown", "compressed"),
    ],
)
async def test_a_faulty_server_leaves_doubt_only_if_it_may_have_taken_the_task(
    supplier, monkeypatch, answer, outcome, said
):
    monkeypatch.setattr(client, "MAX_RESPONSE", 1 << 20)
    card = {"supportedInterfaces": [{"url": "/rpc", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}]}
    routes = [Route("/card.json", lambda _: JSONResponse(card))]
    routes.append(Route("/rpc", lambda _: answer(supplier.url), methods=["POST"]))
    async with listening(Starlette(routes=routes)) as url:
        result = await (agent := buyer(f"{url}/card.json", "one")).run("Buy", session="s")

    assert (await outcomes(agent), said in result.output, supplier.headers) == ([outcome], True, [])


async def test_one_that_is_away_costs_only_its_own_call(caplog):
    with bound() as sock:
        url = f"http://127.0.0.1:{sock.getsockname()[1]}"
    result = await (agent := buyer(url, "one")).run("Buy", session="s")

    assert (result.status, await outcomes(agent)) == ("completed", ["error"])
    assert "has no usable card" in results(agent.spec.model)[0]
    assert "A call of it will try again" in caplog.text


async def test_a_replay_asks_no_server(supplier, tmp_path):
    await (agent := buyer(supplier.url, "ask")).run("Buy", session="s")
    await agent.session("s").answer("q1", value="blue")
    await agent.session("s").resume()
    with (path := tmp_path / "s.jsonl").open("wb") as file:
        archive.write_archive("s", await agent.store.read("s"), file)
    supplier.headers.clear()

    replay(path, buyer(supplier.url, "ask"))

    assert supplier.headers == []


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("127.0.0.1:9", {}),
        ("http://127.0.0.1:port", {}),
        ("http://clerk:secret@127.0.0.1:9", {}),
        ("http://127.0.0.1:9", {"token": "a\nsecret"}),
        ("http://127.0.0.1:9", {"token": " "}),
        ("http://127.0.0.1:9", {"token": "secret", "headers": {"authorization": "secret"}}),
        ("http://127.0.0.1:9", {"name": "the supplier"}),
    ],
)
def test_a_wrong_setting_is_refused_at_once_and_no_key_is_shown(url, options):
    with pytest.raises(UsageError) as refusal:
        RemoteAgent(url, **options)
    assert "secret" not in str(refusal.value)


def test_a_folder_declares_one_and_needs_trust_for_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "tierline.toml"
    file.write_text('model = "ollama:any"\n[a2a.supplier]\nurl = "http://127.0.0.1:9"\ntoken_env = "SUPPLIER"\n')

    (unset,) = inspect_folder(file, named=False).problems
    monkeypatch.setenv("SUPPLIER", TOKEN)
    found = inspect_folder(file, named=False)
    agent = CodingProject(lambda *_: True).start(InMemoryStore(), {}).agent

    assert (unset.line, "token_env" in unset.message, found.tools[-1]) == (2, True, "supplier")
    assert found.awaiting_trust == ["remote agent supplier (calls http://127.0.0.1:9, with SUPPLIER)"]
    assert restrict_to_untrusted(read_folder(tmp_path, file, read_config(file))).config.a2a == {}
    assert TOKEN in agent.secrets


@pytest.mark.parametrize("how", ["cancel", "new goal", "answered", "fork"])
async def test_giving_up_a_call_that_waits_cancels_its_remote_task_unless_that_is_the_parents(supplier, how):
    inner = buyer(supplier.url, "ask")
    session = Agent(
        Scripted(call("agent", task="Buy"), "Done."), name="lead", tools=[inner], store=":memory:"
    ).session()
    await session.run("Buy")
    if how == "answered":
        await session.answer("q1", value="red")
    session = await session.fork() if how == "fork" else session

    await (session.run("Never mind") if how == "new goal" else session.cancel())

    assert len(supplier.cancelled) == (0 if how == "fork" else 1)


async def test_the_cancel_command_ends_the_remote_task(supplier, tmp_path):
    source = (
        f"from tests.capabilities.a2a.test_remote_agent import buyer\nagent = buyer({supplier.url!r}, 'ask', 'runs.db')"
    )
    (tmp_path / "app.py").write_text(source)
    await buyer(supplier.url, "ask", tmp_path / "runs.db").run("Buy", session="s")
    command = [sys.executable, "-m", "tierline", "cancel", "s", "--agent", "app:agent"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}

    process = await asyncio.create_subprocess_exec(*command, cwd=tmp_path, env=environment)

    assert (await process.wait(), len(supplier.cancelled)) == (0, 1)


@pytest.mark.parametrize("fault", ["hang", "reset", "short body", 200, 502])
async def test_a_card_that_cannot_be_read_is_a_plain_failure(fault, monkeypatch):
    monkeypatch.setattr(toolset, "CARD_SECONDS", 0.2)

    with faulty_url(fault) as url:
        await (agent := buyer(url, "one", description="Sells.")).run("Buy", session="s")

    assert await outcomes(agent) == ["error"]


async def test_a_refusal_that_cannot_be_passed_on_is_a_plain_failure(supplier):
    session = (agent := buyer(supplier.url, "ask")).session("s")
    (question,) = (await session.run("Buy")).questions
    supplier.down = True

    await session.answer(question.id, approve=False)
    await session.resume()

    assert await outcomes(agent) == ["error"]


@pytest.mark.parametrize("streaming", [True, False])
async def test_an_answer_of_too_many_values_leaves_the_outcome_unknown(streaming, monkeypatch):
    async with supplying(streaming=streaming) as supplier:
        agent = buyer(supplier.url, "one")
        await agent.run("Buy", session="reads the card")
        monkeypatch.setattr(remote_json_limits, "MAX_VALUES", 3)

        result = await agent.run("Buy", session="s")

    assert await outcomes(agent) == ["unknown"]
    assert "more than 3 JSON values" in result.output
