import asyncio
import json
import os
import re
import subprocess
from contextlib import asynccontextmanager

import aiohttp
import pytest

from tests.support import tenants
from tests.support.flowgram.documents import document, end, http, llm, loop, ref, start, use
from tests.support.http_service import RunningHTTPService, serving_http, token
from tests.support.installed_command import TIERLINE
from tierline import Agent, Budget, Caller, Hub, Policy, Rule, add_flowgram
from tierline.channels.flowgram import tasks
from tierline.testing import Scripted

pytestmark = pytest.mark.slow
KEY = "sk-of-the-document-0123"
BUY = use("buy", "order", sku=ref("l_locals.item"), units=1)
ORDERS = document([start(skus=["string"]), loop("l", "start.skus", [BUY]), end(done=True)])


def serving(hosts=(), **options):
    hub = Hub(Agent(Scripted("Ours."), **{"store": ":memory:"} | options), drain=0.3)
    add_flowgram(hub, hosts)
    return serving_http(hub)


def task(drawn, **inputs):
    return {"schema": json.dumps(drawn), "inputs": inputs}


async def begin(service, drawn, **inputs):
    id = (await service.post("/api/task/run", task(drawn, **inputs)))[1]["taskID"]
    await service.settled(id)
    return id


async def report(service, id):
    found = (await service.get(f"/api/task/report?taskID={id}"))[1]
    nodes = {node: it["status"] for node, it in found["reports"].items()}
    return found["workflowStatus"]["status"], nodes, found


async def test_there_are_no_tasks_unless_they_are_asked_for():
    async with serving_http(Agent(Scripted(), store=":memory:")) as service:
        assert [(await service.get("/api/info"))[0], (await service.post("/api/task/run", task(ORDERS)))[0]] == [
            404,
            404,
        ]


async def test_a_tasks_approval_is_in_the_ordinary_inbox_and_its_report_says_so(shop):
    async with serving(tools=[shop.order], policy=Policy(ask=["order"])) as service:
        id = await begin(service, ORDERS, skus=["A-17"])
        status, nodes, found = await report(service, id)
        assert (status, nodes) == (
            "processing",
            {"start": "succeeded", "l": "processing", "l_in": "succeeded", "buy": "processing"},
        )
        assert found["reports"]["buy"]["snapshots"][0]["inputs"] == {"sku": "A-17", "units": 1}
        assert [message["nodeID"] for message in found["messages"]["warning"]] == ["buy"]
        assert await service.get(f"/api/task/result?taskID={id}") == (200, {})

        (question,) = (await service.get("/v1/questions", by="manager"))[1]["questions"]
        await service.post(f"/v1/sessions/{id}/questions/{question['id']}", {"approve": True}, by="manager")
        await service.settled(id)
        assert (await service.get(f"/api/task/result?taskID={id}"), len(shop.orders)) == ((200, {"done": True}), 1)


async def test_only_its_owner_finds_a_task_and_cancelling_it_withdraws_its_question(shop):
    async with serving(tools=[shop.order], policy=Policy(ask=["order"])) as service:
        id = await begin(service, ORDERS, skus=["A-17"])
        asked = [("GET", f"/api/task/{name}?taskID={id}") for name in ("report", "result")]
        for request in [*asked, ("PUT", "/api/task/cancel", {"taskID": id})]:
            status, body = await service.ask(*request, by="other")
            assert (status, body["code"], (await service.ask(*request, by=None))[0]) == (404, "NOT_FOUND", 401)
        status, body = await service.post("/api/task/run", task(ORDERS), by="manager")
        assert (status, body["code"]) == (403, "FORBIDDEN")

        assert await service.ask("PUT", "/api/task/cancel", {"taskID": id}) == (200, {"success": True})
        await service.settled(id)
        status, nodes, _ = await report(service, id)
        assert (status, nodes["buy"], (await service.get("/v1/questions"))[1]) == (
            "canceled",
            "canceled",
            {"questions": []},
        )


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ({"schema": "{", "inputs": {}}, "The document is not JSON"),
        (task(ORDERS, skus=[1]), "Node start (start): The input skus[0] must be of the type string, not 1."),
        (
            task(document([start(), http("h", "GET", "http://127.0.0.1:1"), end()])),
            "Node h (http): The host 127.0.0.1:1",
        ),
    ],
    ids=["json", "inputs", "host"],
)
async def test_what_does_not_validate_does_not_become_a_session(body, error):
    async with serving() as service:
        judged, refused = await service.post("/api/task/validate", body), await service.post("/api/task/run", body)
        assert (judged[1]["valid"], judged[1]["errors"][0].startswith(error)) == (False, True)
        assert (refused[0], refused[1]["message"]) == (400, judged[1]["errors"][0])
        assert (await service.get("/v1/sessions"))[1]["sessions"] == []


async def test_the_first_agents_rules_and_budget_hold_for_tasks(shop):
    policy = Policy(rules=[Rule("deny", tool="order", agent="buyer")])
    async with serving(name="buyer", tools=[shop.order], policy=policy, budget=Budget(steps=1)) as service:
        status, nodes, found = await report(service, await begin(service, ORDERS, skus=["A-17"]))
        assert (status, nodes["l"], nodes["buy"], shop.orders) == ("failed", "failed", "failed", [])
        assert [(it["nodeID"], it["message"][:13]) for it in found["messages"]["error"]] == [("buy", "Policy denied")]

        status, nodes, found = await report(
            service, await begin(service, document([start(), llm("a", "?"), llm("b", "?"), end()]))
        )
        assert (status, nodes["a"], "step" in found["messages"]["error"][0]["message"]) == ("failed", "succeeded", True)


async def test_a_retried_request_with_one_idempotency_key_is_one_task(shop):
    async with serving(tools=[shop.order]) as service:
        replies = [
            await service.post("/api/task/run", task(ORDERS, skus=["A-17"]), headers={"Idempotency-Key": "k"})
            for _ in "ab"
        ]
        await service.settled(replies[0][1]["taskID"])
        assert (replies[0], len(shop.orders)) == (replies[1], 1)


async def test_a_documents_key_is_never_stored_so_after_a_restart_its_owner_sends_it_again(shop, site, tmp_path):
    ask = llm("a", "hi", modelName="theirs", apiHost=f"{site.url}/v1", apiKey=KEY)
    ask["data"]["inputs"]["properties"]["apiKey"]["default"] = KEY
    nodes = [
        start(),
        use("buy", "order", sku="A-17", units=1),
        ask,
        end(said=ref("a.result")),
        llm("loose", "", apiKey=KEY),
    ]
    drawn = document(nodes, "start buy a end")
    options = {"hosts": [site.host], "tools": [shop.order], "store": tmp_path / "runs.db"}
    async with serving(**options, policy=Policy(ask=["order"])) as service:
        id = await begin(service, drawn)

    async with serving(**options) as service:
        await service.post("/api/task/validate", task(drawn), by="other")
        await service.post(f"/v1/sessions/{id}/questions/q1", {"approve": True}, by="manager")
        assert "Node a needs a key from its document" in (await service.settled(id))["error"]

        await service.post("/api/task/validate", task(drawn))
        await service.post(f"/v1/sessions/{id}/resume")
        assert (await service.settled(id))["output"] == {"said": "theirs None hi"}
    assert ([headers["Authorization"] for headers in site.headers], len(shop.orders)) == ([f"Bearer {KEY}"], 1)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []


async def test_a_waiting_task_keeps_its_own_key_whatever_is_sent_after_it(site, monkeypatch):
    def keyed(key):
        return document([start(), http("h", "POST", site.url, headers={"Authorization": key}), end()])

    monkeypatch.setattr(tasks, "MAX_KEPT", 4)
    async with serving([site.host], policy=Policy(ask=["http_send"])) as service:
        id = await begin(service, keyed("the-key-for-tests"))
        await service.post("/api/task/validate", task(keyed("the-key-for-real")))
        for number in range(5):
            await service.post("/api/task/validate", task(keyed(f"another-key-{number}")), by="other")
        await service.post(f"/v1/sessions/{id}/questions/q1", {"approve": True}, by="manager")
        await service.settled(id)
    assert [headers["Authorization"] for headers in site.headers] == ["the-key-for-tests"]


async def test_a_cancel_after_a_limit_leaves_the_reason_in_the_report():
    async with serving(budget=Budget(steps=1)) as service:
        id = await begin(service, document([start(), llm("a", "?"), llm("b", "?"), end()]))
        await service.ask("PUT", "/api/task/cancel", {"taskID": id})
        await service.settled(id)
        status, _, found = await report(service, id)
    assert (status, "step" in found["messages"]["error"][0]["message"]) == ("failed", True)


@asynccontextmanager
async def command(folder, *words):
    words = (TIERLINE, "serve", "--port", "0", "--agent", "served:agent", "--store", "runs.db", *words)
    env = os.environ | {"TIERLINE_TOKEN": token("of-the-test")}
    with subprocess.Popen(words, cwd=folder, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            found = await asyncio.to_thread(
                next, filter(None, map(re.compile(r"http\S+").search, process.stderr)), None
            )
            async with aiohttp.ClientSession() as session:
                yield RunningHTTPService(found[0], None, None, session)
        finally:
            process.kill()


async def test_a_task_goes_on_by_itself_after_its_server_is_killed_and_repeats_no_finished_node(site, tmp_path):
    (tmp_path / "served.py").write_text(
        "from tierline import Agent, Policy\nfrom tierline.testing import Scripted\n"
        "agent = Agent(Scripted(), policy=Policy(allow=['http_send'], taint='off'))\n"
    )
    calls = [http("a", "POST", f"{site.url}/once"), http("b", "GET", f"{site.url}/silent", timeout=100_000)]
    flags, by = ("--flowgram", "--flowgram-host", site.host), "of-the-test"
    async with command(tmp_path, *flags) as service:
        _, started = await service.post(
            "/api/task/run", task(document([start(), *calls, end(n=ref("b.statusCode"))])), by=by
        )
        while len(site.requests) < 2:
            await asyncio.sleep(0.02)
    site.over.set()

    async with command(tmp_path, *flags) as service:
        while (reply := await service.get(f"/api/task/result?taskID={started['taskID']}", by=by)) == (200, {}):
            await asyncio.sleep(0.2)
    assert (reply[1], [seen["path"] for seen in site.requests]) == ({"n": 200}, ["/once", "/silent", "/silent"])


async def test_a_documents_key_is_kept_for_its_tenant_and_another_does_not_push_it_out(site, monkeypatch):
    def keyed(key):
        return task(document([start(), http("h", "POST", site.url, headers={"Authorization": key}), end()]))

    monkeypatch.setattr(tasks, "MAX_KEPT", 2)
    hub = Hub(Agent(Scripted(), policy=Policy(ask=["http_send"]), store=":memory:"), drain=0)
    add_flowgram(hub, [site.host])
    async with serving_http(hub, tenants.identify) as service:
        id = (await service.post("/api/task/run", keyed("the-key-of-north"), by="north-user"))[1]["taskID"]
        await service.settled(id, by="north-user")
        for user in ("clerk", "buyer", "manager"):
            await hub.agents["flowgram"].service.accept(Caller(user, tenant="south"), **keyed("the-key-of-south"))
        goal = next(one.text for one in await hub.events(tenants.NORTH, id) if one.type == "input.received")
        await service.post("/v1/sessions/copy/messages", {"text": goal, "agent": "flowgram"}, by="south-user")
        assert "needs a key from its document" in (await service.settled("copy", by="south-user"))["error"]

        await service.post(f"/v1/sessions/{id}/questions/q1", {"approve": True}, by="north-approver")
        await service.settled(id, by="north-user")
    assert [headers["Authorization"] for headers in site.headers] == ["the-key-of-north"]
