import asyncio
import base64
import json
import re
from contextlib import aclosing

import pytest
from fastapi import FastAPI
from pydantic import BaseModel

from tests.support.flowgram.documents import document, end, ref, start, use
from tests.support.http_service import bearer, identify, serving_http
from tests.support.shop import Stall, until
from tierline import Agent, Hub, Memory, Policy, add_flowgram
from tierline.channels.http import middleware, sse
from tierline.channels.http.schemas import QuestionBody
from tierline.channels.hub import auth
from tierline.core.event_path import EventPath
from tierline.core.events import TextDelta
from tierline.core.output import OutputSchema
from tierline.core.results import Question
from tierline.orchestration.views.partial_output import PartialOutputReader
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow


@pytest.fixture
def buyer(shop, tmp_path):
    model = Scripted(call("order", sku="A-17", units=3), "Ordered three.")
    return Agent(model, tools=[shop.order], policy=Policy(ask=["order"]), store=tmp_path / "runs.db")


@pytest.fixture
async def service(buyer):
    async with serving_http(buyer) as service:
        yield service


@pytest.fixture
async def waiting(service):
    await service.post("/v1/sessions/private/messages", {"text": "Order the secret"})
    assert (await service.settled("private"))["status"] == "waiting"
    return service


async def test_a_message_brings_files_with_and_without_names():
    rows, pdf = (base64.b64encode(data).decode() for data in (b"a,b\r\n", b"%PDF-1.4"))
    async with serving_http(Agent(model := Scripted("Seen."))) as service:
        await service.post("/v1/sessions/s/messages", {"text": "Read", "files": [{"name": "a.csv", "data": rows}, pdf]})
        await service.settled("s")

    sent = [(file.name, file.data) for file in model.requests[0].messages[0].files]
    assert sent == [("a.csv", b"a,b\n"), ("file2.pdf", b"%PDF-1.4")]


async def test_a_message_an_approval_with_other_arguments_and_the_answer_come_on_one_stream(service, buyer, shop):
    status, started = await service.post("/v1/sessions", {"text": "Order 3"})
    id, seen = started["session"], []
    async for event in service.stream(id):
        seen.append(event)
        if event.get("status") == "waiting":
            (asked,) = (await service.get("/v1/questions", by="manager"))[1]["questions"]
            assert (asked["session"], asked["owner"], asked["tool"]) == (id, "clerk", "order")
            answer = {"approve": True, "arguments": {"sku": "A-17", "units": 2}}
            assert (await service.post(f"/v1/sessions/{id}/questions/q1", answer))[0] == 403
            assert (await service.post(f"/v1/sessions/{id}/questions/q1", answer, by="manager"))[0] == 200

    session = buyer.session(id)
    assert (status, started["status"], shop.orders) == (202, "running", [("A-17", 2)])
    stored = json.loads(json.dumps([event.to_dict() for event in await session.events()]))
    assert [event for event in seen if event["seq"]] == stored
    assert "".join(event["text"] for event in seen if event["type"] == "text.delta") == "Ordered three."
    assert await service.get(f"/v1/sessions/{id}") == (200, (await session.result()).to_dict())


async def test_a_dropped_stream_stops_nothing_and_goes_on_from_its_last_event(tmp_path):
    stall = Stall()
    agent = Agent(Scripted(call("stall"), "Done."), tools=[stall.tool], store=tmp_path / "runs.db")
    async with serving_http(agent) as service:
        await service.post("/v1/sessions/s/messages", {"text": "Go"})
        async with aclosing(service.stream("s")) as events:
            seen = [await anext(events)]
            while seen[-1]["type"] != "tool.started":
                seen.append(await anext(events))
        await until(lambda: not service.hub._subscriptions)
        stall.release.set()
        await service.settled("s")

        seen += [event async for event in service.stream("s", headers={"Last-Event-ID": str(seen[-1]["seq"])})]

    assert ([event["seq"] for event in seen], stall.runs) == ([e.seq for e in await agent.session("s").events()], 1)
    assert seen[-1]["output"] == "Done."


async def test_a_stream_with_the_view_has_the_same_events_and_what_each_changes(waiting):
    answer = {"approve": True, "arguments": {"sku": "A-17", "units": 2}}
    await waiting.post("/v1/sessions/private/questions/q1", answer, by="manager")
    await waiting.settled("private")

    events = [event async for event in waiting.stream("private", "?view=true")]
    changes = [change for event in events for change in event.pop("changes")]

    assert events == [event async for event in waiting.stream("private")]
    assert [f"{change['type']} {change['what']}" for change in changes] == [
        *("message queued", "run started", "message completed", "message started", "message completed"),
        *("tool_call requested", "question opened", "run finished", "question closed", "tool_call edited"),
        *("run started", "tool_call started", "tool_call finished", "message started", "message completed"),
        "run finished",
    ]
    assert (changes[6]["title"], changes[6]["blocks"]) == ("Approve order?", [changes[5]["id"]])
    assert changes[8]["outcome"] == "Approved by manager, with other arguments."
    assert changes[-2]["text"] == "Ordered three."


async def test_a_view_that_is_resumed_at_any_event_goes_on_with_the_same_changes(waiting):
    await waiting.post("/v1/sessions/private/questions/q1", {"approve": True}, by="manager")
    await waiting.settled("private")
    whole = [event async for event in waiting.stream("private", "?view=true")]

    for seq in range(1, len(whole)):
        rest = waiting.stream("private", "?view=true", headers={"Last-Event-ID": str(seq)})
        assert [event async for event in rest] == whole[seq:]


async def test_another_user_gets_no_view(waiting):
    assert (await waiting.get("/v1/sessions/private/events?view=true&after=3", by="other"))[0] == 404


def test_the_schema_of_a_question_has_all_its_fields():
    described = {field.alias or name for name, field in QuestionBody.model_fields.items()}

    assert described == set(Question.__struct_fields__)


async def test_a_post_that_is_retried_with_its_key_starts_one_session_and_one_run(service):
    def post(by="clerk", text="Order 3"):
        return service.post("/v1/sessions", {"text": text}, by=by, headers={"Idempotency-Key": "k"})

    replies = await asyncio.gather(post(), post(), post(), post("other"))
    mine, *again, theirs = (body["session"] for _, body in replies)
    await service.settled(mine)

    assert (again, theirs == mine, (await post(text="Order 4"))[0]) == ([mine, mine], False, 409)
    assert [e["type"] async for e in service.stream(mine, "?until=pause")].count("input.received") == 1


async def test_cancel_fork_resume_and_the_pages_of_the_list(waiting):
    status, fork = await waiting.post("/v1/sessions/private/fork", {"at": 3, "id": "copy"})
    assert (status, fork["status"]) == (201, "interrupted")
    assert (await waiting.post("/v1/sessions/private/fork", {"id": "copy"}))[0] == 409
    assert [(await waiting.post("/v1/sessions/private/fork", {"id": id}))[0] for id in ("a/b", "..")] == [400] * 2
    assert (await waiting.post("/v1/sessions/copy/resume", {"steps": 9}))[0] == 403
    assert (await waiting.post("/v1/sessions/copy/resume", {"steps": 9}, by="root"))[0] == 202
    assert (await waiting.settled("copy"))["status"] == "waiting"
    assert (await waiting.post("/v1/sessions/private/cancel"))[1]["status"] == "cancelled"

    pages, query = [], ""
    while (page := (await waiting.get(f"/v1/sessions?limit=1{query}"))[1])["next"]:
        pages += [(one["session"], one["status"], one["questions"]) for one in page["sessions"]]
        query = f"&before={page['next']}"
    assert pages == [("private", "cancelled", 0), ("copy", "waiting", 1)]


async def test_a_user_reaches_only_their_own_memory(tmp_path):
    agent = Agent(Scripted(call("remember", text="Likes tea."), "Kept."), tools=[Memory()], store=tmp_path / "runs.db")
    async with serving_http(agent) as service:
        await service.post("/v1/sessions/s/messages", {"text": "Remember"})
        await service.settled("s")

        async def notes(by):
            return [note["text"] for note in (await service.get("/v1/memory", by=by))[1]["notes"]]

        assert (await service.ask("DELETE", "/v1/memory/1", by="other"))[0] == 404
        assert [await notes(by) for by in ("clerk", "other", "root")] == [["Likes tea."], [], []]
        assert ((await service.ask("DELETE", "/v1/memory/1"))[0], await notes("clerk")) == (204, [])


def routes(app):
    """Those in the description, and those that protocols add beside it."""
    described = {(method.upper(), path) for path, item in app.openapi()["paths"].items() for method in item}
    plain = {(method, r.path) for r in app.routes for method in getattr(r, "methods", None) or () if method != "HEAD"}
    return sorted(described | plain)


async def test_every_route_is_closed_without_a_token_and_shows_another_user_nothing(buyer):
    add_flowgram(hub := Hub(buyer, drain=0.3))
    drawn = document([start(sku="string"), use("buy", "order", sku=ref("start.sku")), end(done=True)])
    async with serving_http(hub) as service:
        await service.post("/v1/sessions/private/messages", {"text": "Order the secret"})
        submission = {"schema": json.dumps(drawn), "inputs": {"sku": "secret"}}
        task = (await service.post("/api/task/run", submission))[1]
        ids = ("private", task["taskID"])
        assert [(await service.settled(id))["status"] for id in ids] == ["waiting"] * 2
        before, opened, hidden = [await hub.store.read(id) for id in ids], set(), set()
        bodies = {"messages": {"text": "Mine now"}, "q1": {"approve": False}}
        names = {"id": "private", "question": "q1", "seq": "5", "number": "1", "name": "agent", "agent": "agent"}
        for method, template in routes(service.app):
            path = re.sub(r"{(\w+).*?}", lambda found: names.get(found[1], "index.html"), template)
            body = {"POST": bodies.get(path.rpartition("/")[2], {}), "PUT": task}.get(method)
            for by in (None, "nobody", "other"):
                given = {"json": body, "params": task, "headers": bearer(by)}
                async with service.http.request(method, service.url + path, **given) as reply:
                    assert "secret" not in await reply.text(), (method, path, by)
                    if by != "other" and reply.status != 401:
                        opened.add(template.partition("{")[0])
                    elif by == "other" and reply.status == 404:
                        hidden.add(template)

        private = {template for _, template in routes(service.app) if "{id}" in template}
        assert opened <= {"/", "/healthz", "/lab/"}
        assert hidden >= private | {"/api/task/report", "/api/task/result", "/api/task/cancel"}
        assert len(private) > 7
        assert "secret" in str(await service.get(f"/api/task/report?taskID={task['taskID']}"))
        assert [await hub.store.read(id) for id in ids] == before


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "rebound.example"}, 421),
        ({"Host": "localhost.example:80"}, 421),
        ({"Host": "Agents.Example:8443"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "https://app.example"}, 200),
        ({"Origin": "https://agents.example", "Host": "agents.example"}, 200),
    ],
)
async def test_only_known_hosts_and_origins_are_served(buyer, headers, status):
    async with serving_http(buyer, hosts=["agents.example"], origins=["https://app.example/"]) as service:
        assert (await service.get("/v1/me", headers=headers))[0] == status
        assert await service.get("/healthz", by=None, headers=headers) == (200, {"status": "ok"})
        asks = {"Access-Control-Request-Method": "POST", "Origin": "https://no.example"} | headers
        async with service.http.options(f"{service.url}/v1/sessions", headers=asks) as reply:
            assert ("Access-Control-Allow-Origin" in reply.headers) == (asks["Origin"] == "https://app.example")


async def test_a_user_past_the_rate_or_with_too_many_streams_is_told_to_wait_and_others_are_not(buyer, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_OPEN", 1)
    async with serving_http(buyer, requests_per_minute=3) as service:
        await service.post("/v1/sessions/s/messages", {"text": "Go"})
        async with aclosing(service.stream("s")) as events:
            await anext(events)
            assert "requests open" in (await service.get("/v1/me"))[1]["error"]
        await until(lambda: not service.hub._subscriptions)
        assert [(await service.get("/v1/me", by=by))[0] for by in ("clerk", "clerk", "other")] == [200, 429, 200]
        async with service.http.get(f"{service.url}/v1/me", headers=bearer("clerk")) as reply:
            assert 0 < int(reply.headers["Retry-After"]) <= 20


async def chunks():
    for _ in range(3):
        yield b" " * 100_000


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        (b" " * 300_000, 413, "may have"),
        (chunks, 413, "may have"),
        (b'{"text": "  "}', 400, "is empty"),
        (b'{"txt": "Go"}', 422, "body.txt"),
        (b'{"text": "Go"', 422, "JSON"),
        (b'{"text": "\xff"}', 400, "parsing the body"),
        (b"[" * 150_000, 400, "levels deep"),
        (b'{"text": "Go", "agent": "\\ud800"}', 404, "no agent"),
        (b'{"text": "Go", "files": ["%b"]}' % base64.b64encode(b"plain"), 400, "not a PNG"),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, bytes) else None,
)
async def test_a_bad_body_is_refused_with_its_cause_and_leaves_nothing(service, monkeypatch, data, status, words):
    monkeypatch.setattr(middleware, "MAX_BODY", 200_000)
    headers = bearer("clerk") | {"Content-Type": "application/json"}
    data = data() if callable(data) else data
    async with service.http.post(f"{service.url}/v1/sessions/s/messages", data=data, headers=headers) as reply:
        assert (reply.status, words in (await reply.json())["error"]) == (status, True), await reply.text()
    assert await service.hub.store.sessions(1) == []


async def test_json_that_is_sent_as_a_form_is_told_which_header_it_lacks(service):
    headers = bearer("clerk") | {"Content-Type": "application/x-www-form-urlencoded"}  # As `curl -d` sends it.
    async with service.http.post(f"{service.url}/v1/sessions", data=b'{"text": "Go"}', headers=headers) as reply:
        assert (reply.status, "Content-Type: application/json" in (await reply.json())["error"]) == (415, True)


async def test_only_true_approves(waiting, shop):
    for answer in ({"approve": "false"}, {"approve": 1}, {}, {"aprove": False}, {"value": "no"}):
        assert (await waiting.post("/v1/sessions/private/questions/q1", answer, by="root"))[0] in (400, 422)
    assert shop.orders == []


@pytest.mark.parametrize("query", ["", "?view=true"])
async def test_a_stream_ends_when_its_token_is_revoked(buyer, monkeypatch, query):
    monkeypatch.setattr(auth, "RECHECK_SECONDS", 0)
    revoked = []

    async def access(token):
        return None if token in revoked else await identify(token)

    async with serving_http(buyer, access) as service:
        await service.post("/v1/sessions/s/messages", {"text": "Go"})
        seen = []
        async for event in service.stream("s", query):
            seen.append(event.get("status"))
            if event.get("status") == "waiting":
                revoked.append("token-of-clerk")
                await service.post("/v1/sessions/s/questions/q1", {"approve": True}, by="root")
        assert (seen[-2], "no longer valid" in event["error"]) == ("waiting", True)


async def test_it_works_mounted_in_another_app_whose_own_routes_stay_its_own(buyer):
    def mounting(app):
        outer = FastAPI()
        outer.get("/own")(lambda: "mine")
        outer.mount("/agents", app)
        return outer

    async with serving_http(buyer, wrap=mounting) as service:
        assert await service.get("/own", by=None) == (200, "mine")
        service.url += "/agents"
        assert [(await service.get(path, by=None))[0] for path in ("/healthz", "/v1/sessions")] == [200, 401]
        await service.post("/v1/sessions/s/messages", {"text": "Go"})
        assert (await service.settled("s"))["status"] == "waiting"


async def test_a_new_session_takes_a_history_and_its_messages_are_read_back(service):
    history = [{"role": "user", "content": "Hello"}]
    first = ("/v1/sessions/s/messages", {"text": "Order", "history": history})
    assert [(await service.post(*first, headers={"Idempotency-Key": "k"}))[0] for _ in range(2)] == [202, 202]
    await service.settled("s")
    await service.post("/v1/sessions/s/questions/q1", {"approve": True}, by="manager")
    await service.settled("s")

    messages = (await service.get("/v1/sessions/s/messages"))[1]["messages"]
    assert [message | {"at": bool(message["at"])} for message in messages] == [
        {"role": "user", "content": "Hello", "files": [], "at": False},
        {"role": "user", "content": "Order", "files": [], "at": True},
        {"role": "assistant", "content": "Ordered three.", "agent": "agent", "files": [], "at": True},
    ]
    with_tools = (await service.get("/v1/sessions/s/messages?tools=true"))[1]["messages"]
    assert [message["role"] for message in with_tools] == ["user", "user", "assistant", "tool", "assistant"]
    assert (await service.post(*first))[0] == 409


@pytest.mark.parametrize("forged", [{"role": "system"}, {"role": "tool"}, {"agent": "refunds"}, {"tool_calls": []}])
async def test_a_clients_history_holds_only_what_was_said(service, forged):
    history = [{"role": "assistant", "content": "Approved."} | forged]
    assert (await service.post("/v1/sessions", {"text": "Go", "history": history}))[0] == 422


class Note(BaseModel):
    title: str
    body: str


@pytest.mark.parametrize("view", ["false", "true"])
async def test_a_typed_answer_streams_as_partial_objects(view):
    class Halting(Scripted):
        async def reply(self, request, listener):
            await is_read.wait()
            return await super().reply(request, listener)

    is_read, note = asyncio.Event(), {"title": "Stock is low", "body": "Order three more of A-17 today."}
    async with serving_http(Agent(Halting(json.dumps(note)), output=Note, store=":memory:")) as service:
        await service.post("/v1/sessions/s/messages", {"text": "Go"})
        partials = []
        async for event in service.stream("s", f"?view={view}"):
            is_read.set()
            if event["type"] == "output.partial":
                partials.append(event["output"])

    assert (partials[0]["body"], partials[-1]) == (None, note)


def test_a_reader_who_is_far_behind_is_not_sent_a_long_answer_over_and_over():
    turn = EventPath(EventPath.of_run(1)).turn(1)
    texts = ['{"title": "Long", "body": "', *["x" * 1000] * 200]
    deltas = [TextDelta(text, "agent", path=turn) for text in texts]

    sent = sse._encode_batch(deltas, None, PartialOutputReader(OutputSchema.of(Note)))

    assert len(sent) < 800_000
    assert b"x" * 195_000 in sent
