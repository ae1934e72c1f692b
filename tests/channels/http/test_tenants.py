"""Every route of the app, tried with the ids of a neighbour who has the same user name."""

import json
from datetime import UTC, datetime

import pytest
from fastapi.routing import iter_route_contexts

from tests.support.flowgram.documents import document, end, start, use
from tests.support.http_service import bearer, serving_http, token
from tests.support.tenants import CALLERS, NEIGHBOURS, NORTH, SECRET, buyer, identify, settled, stored
from tierline import Agent, Budget, Hub, add_flowgram
from tierline.channels.http.auth.authenticator import hash_token
from tierline.core.messages import Reply, Usage
from tierline.core.tenants import scoped_notes
from tierline.testing import Scripted, call

KEY = {"Idempotency-Key": "the same for all"}
HEADERS = KEY | {"A2A-Version": "1.0"}
DOCUMENT = {"schema": json.dumps(document([start(), use("buy", "order", sku=SECRET), end()]))}
OWN_DOCUMENT = {"schema": json.dumps(document([start(), end()]))}
THREAD = {"threadId": "s", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "Mine"}]}
GET_TASK = {"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": "s:2"}}
# For each route: the body, the status that a neighbour gets, and that of one who is only an approver.
ROUTES = {
    "GET /v1/me": (None, 200, 200),
    "GET /v1/sessions": (None, 200, 200),
    "POST /v1/sessions": ({"text": "Mine"}, 202, 403),
    "GET /v1/sessions/{id}": (None, 404, 404),
    "POST /v1/sessions/{id}/messages": ({"text": "Mine"}, 404, 403),
    "GET /v1/sessions/{id}/messages": (None, 404, 404),
    "GET /v1/sessions/{id}/events": (None, 404, 404),
    "GET /v1/sessions/{id}/requests/{seq}": (None, 404, 404),
    "POST /v1/sessions/{id}/questions/{question}": ({"approve": False}, 404, 404),
    "POST /v1/sessions/{id}/cancel": (None, 404, 404),
    "POST /v1/sessions/{id}/resume": ({"steps": 9}, 404, 404),
    "GET /v1/sessions/{id}/undo": (None, 404, 404),
    "POST /v1/sessions/{id}/undo": (None, 404, 404),
    "POST /v1/signals/{name:path}": (None, 403, 403),
    "POST /v1/sessions/{id}/fork": ({"id": "copy"}, 404, 404),
    "GET /v1/questions": (None, 200, 200),
    "GET /v1/memory": (None, 200, 200),
    "DELETE /v1/memory/{number}": (None, 404, 404),
    "GET /v1/agents": (None, 200, 200),
    "GET /v1/agents/{name:path}": (None, 404, 404),
    "POST /ag-ui": (THREAD, 404, 403),
    "POST /ag-ui/{agent}": (THREAD, 404, 403),
    "GET /.well-known/agent-card.json": (None, 200, 200),
    "GET /a2a/{agent}/.well-known/agent-card.json": (None, 200, 200),
    "POST /a2a/{agent}": (GET_TASK, 200, 200),
    "POST /api/task/validate": (OWN_DOCUMENT, 200, 403),
    "POST /api/task/run": (OWN_DOCUMENT, 200, 403),
    "GET /api/task/report": (None, 404, 404),
    "GET /api/task/result": (None, 404, 404),
    "PUT /api/task/cancel": ({"taskID": "TASK"}, 404, 404),
    "GET /api/info": (None, 200, 200),
    "GET /healthz": (None, 200, 200),
    "GET /openapi.json": (None, 200, 200),
    "GET /": (None, 200, 200),
    "GET /lab/{name}": (None, 404, 404),
}


class NorthService:
    """A service in which north has a session that waits, a FlowGram task, a note and an agent of its own."""

    def __init__(self, service):
        self.service = service
        self.notes = scoped_notes(service.hub.store.notes, "north")

    async def fill(self):
        service = self.service
        await service.post("/v1/sessions/s/messages", {"text": SECRET}, by="north-user")
        self.first = (await service.post("/v1/sessions", {"text": SECRET}, by="north-user", headers=KEY))[1]["session"]
        task_key = {"Idempotency-Key": "for a task"}
        self.task = (await service.post("/api/task/run", DOCUMENT, by="north-user", headers=task_key))[1]["taskID"]
        for session in ("s", self.first, self.task):
            assert (await settled(service.hub, NORTH, session)).status == "waiting"
        self.note = await self.notes.add("clerk", "key", SECRET, datetime.now(UTC))
        self.seq = next(one.seq for one in await service.hub.events(NORTH, "s") if one.type == "model.started")

    async def everything(self):
        return await stored(self.service.hub.store, "s", self.first, self.task, "copy"), await self.notes.read("clerk")

    def routes(self):
        found = iter_route_contexts(self.service.app.routes)
        return [f"{method} {route.path}" for route in found for method in route.methods - {"HEAD"}]

    async def request(self, route, by, agent="agent"):
        method, path = route.replace(":path", "").split()
        path = path.format(id="s", question="q1", seq=self.seq, number=self.note, agent=agent, name="private")
        body = json.loads(json.dumps(ROUTES[route][0]).replace("TASK", self.task))
        url = f"{self.service.url}{path}?taskID={self.task}&until=pause&session=s"
        headers = bearer(by) | HEADERS | ({"Idempotency-Key": "for a task"} if "/api/" in route else {})
        async with self.service.http.request(method, url, json=body, headers=headers) as reply:
            return reply.status, await reply.text()


@pytest.fixture
async def north(shop):
    hub = Hub([buyer(shop), buyer(shop, name="private", description=SECRET, tenants=["north"])], drain=0)
    add_flowgram(hub)
    async with serving_http(hub, identify) as service:
        await (north := NorthService(service)).fill()
        yield north


@pytest.mark.slow
@pytest.mark.parametrize("neighbour", [*NEIGHBOURS, "south-signaller"])
async def test_no_route_shows_or_changes_anything_of_a_neighbour(north, neighbour):
    assert sorted(north.routes()) == sorted(ROUTES), "A new route needs a row in ROUTES."
    before = await north.everything()

    replies = {route: await north.request(route, neighbour) for route in north.routes()}

    column = 1 if "user" in CALLERS[neighbour].roles else 2
    expected = {route: row[column] for route, row in ROUTES.items()}
    if {"admin", "signaller"} & set(CALLERS[neighbour].roles):
        expected["POST /v1/signals/{name:path}"] = 404
    if neighbour == "south-signaller":
        expected |= {"GET /v1/agents": 403, "GET /v1/agents/{name:path}": 403}
    assert {route: status for route, (status, _) in replies.items()} == expected
    for word in (SECRET, "north", north.first):
        assert [route for route, (_, text) in replies.items() if word in text] == []
    assert north.task not in replies["POST /api/task/run"][1]
    assert "private" not in replies["GET /v1/agents"][1]
    assert "You have no task" in replies["POST /a2a/{agent}"][1]
    assert await north.everything() == before


@pytest.mark.slow
async def test_the_ids_that_a_neighbour_is_refused_are_real(north):
    assert (await north.request("POST /v1/signals/{name:path}", "north-admin"))[0] == 202
    for route in [route for route, row in ROUTES.items() if row[1] == 404 and route != "GET /lab/{name}"]:
        status, text = await north.request(route, "north-admin")
        assert status in (200, 201, 202, 204, 409), (route, text)
    assert SECRET in (await north.request("POST /a2a/{agent}", "north-admin"))[1]


@pytest.mark.slow
async def test_no_route_tells_an_agent_of_other_tenants_from_a_misspelt_one(north):
    for route in [route for route in north.routes() if "{agent}" in route]:
        status, text = await north.request(route, "south-admin", "private")
        assert (status, text.replace("private", "typo")) == await north.request(route, "south-admin", "typo")
        assert (status, "There is: agent, flowgram." in text) == (404, True)


async def test_the_default_agent_is_the_first_that_serves_the_tenant_and_flowgram_is_limited_with_the_first(shop):
    hub = Hub([buyer(shop, name="private", tenants=["north"]), Agent(Scripted("Hello."), name="public")], drain=0)
    add_flowgram(hub)
    async with serving_http(hub, identify) as service:
        cards = [await service.get("/.well-known/agent-card.json", by=by) for by in ("north-user", "south-user")]
        assert [card["name"] for _, card in cards] == ["private", "public"]
        async with service.http.post(f"{service.url}/ag-ui", json=THREAD, headers=bearer("south-user")) as reply:
            assert "Hello." in await reply.text()
        for route in ("validate", "run"):
            assert (await service.post(f"/api/task/{route}", OWN_DOCUMENT, by="south-user"))[0] == 404


async def test_replies_name_the_tenant_only_where_there_is_one(shop):
    async with serving_http(buyer(shop), identify) as service:
        for by, reader, tenant in [("none-user", "none-user", "absent"), ("north-user", "root", "north")]:
            sent = (await service.post(f"/v1/sessions/{by}/messages", {"text": "Go"}, by=by))[1]
            bodies = [
                (await service.get("/v1/me", by=by))[1],
                sent,
                await service.settled(by, by=reader),
                (await service.get("/v1/sessions", by=reader))[1]["sessions"][0],
                (await service.get("/v1/questions", by=reader))[1]["questions"][0],
                (await service.post(f"/v1/sessions/{by}/fork", by=reader))[1],
            ]
            assert [body.get("tenant", "absent") for body in bodies] == [tenant] * 6


async def test_a_namesake_has_a_rate_of_their_own_and_a_tenants_admin_no_higher_one():
    async with serving_http(Agent(Scripted(), store=":memory:"), identify, requests_per_minute=1) as service:
        callers = ["north-admin", "south-user", "none-user", "root"]
        statuses = [[(await service.get("/v1/me", by=by))[0] for _ in range(2)] for by in callers]
    assert statuses == [[200, 429], [200, 429], [200, 429], [200, 200]]


async def test_an_agents_tools_are_listed_for_the_callers_tenant():
    class RecordingToolset:
        async def tools(self, ctx):
            listed_for.append((ctx.tenant, ctx.user))
            return []

    listed_for = []
    async with serving_http(Agent(Scripted(), tools=[RecordingToolset()], store=":memory:"), identify) as service:
        await service.get("/v1/agents/agent", by="south-user")
    assert listed_for == [("south", "clerk")]


async def test_a_tenants_admin_changes_one_limit_and_leaves_the_tenants_others(shop):
    plan = Budget(steps=1, tokens=5000, tenant_usd_per_month=100)
    model = Scripted(Reply(tool_calls=(call("stock", sku="A-17"),), usage=Usage(1, 1, usd=0.01)), "Done.")
    hub = Hub(Agent(model, tools=[shop.stock], store=":memory:"), budget_for=lambda session: plan, drain=0)
    async with serving_http(hub, identify) as service:
        await service.post("/v1/sessions/s/messages", {"text": "Go"}, by="north-user")
        assert (await settled(hub, NORTH, "s")).status == "limit"
        tries = [("user", {"steps": 9}), ("admin", {"tenant_usd_per_month": 999}), ("admin", {"steps": 9})]
        replies = [await service.post("/v1/sessions/s/resume", body, by=f"north-{role}") for role, body in tries]
        (asked,) = [event for event in await hub.events(NORTH, "s") if event.type == "resume.requested"]

    assert [status for status, _ in replies] == [403, 422, 202]
    assert Budget(**asked.budget) == Budget(steps=9, tokens=5000)


async def test_a_run_is_held_to_the_roles_of_its_own_tenants_token(shop, tmp_path):
    def grant(**roles):
        entry = '[[token]]\nname = "clerk"\ntenant = "{}"\nroles = ["{}"]\nsha256 = "{}"\n'
        entries = (entry.format(tenant, role, hash_token(token(tenant))) for tenant, role in roles.items())
        (tmp_path / "access.toml").write_text("".join(entries))

    grant(north="user", south="user")
    async with serving_http(buyer(shop), tmp_path / "access.toml") as service:
        await service.post("/v1/sessions/s/messages", {"text": "Go"}, by="north")
        await settled(service.hub, NORTH, "s")
        grant(south="admin")
        await service.hub.answer(CALLERS["root"], "s", "q1", approve=True)

        assert "no longer has the role user" in (await settled(service.hub, NORTH, "s")).error
    assert shop.orders == []
