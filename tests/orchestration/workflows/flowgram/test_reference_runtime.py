"""The same documents go to our task API and to @flowgram.ai/runtime-js. They name no host but the test's own site."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.support import nodejs as npm
from tests.support.flowgram.documents import (
    code,
    condition,
    document,
    end,
    given,
    http,
    llm,
    loop,
    node,
    ref,
    script,
    shape,
    start,
    text,
)
from tests.support.http_service import bearer, serving_http
from tierline import Agent, Hub, Policy, add_flowgram
from tierline.testing import Scripted

VERSION = "1.0.9"
NOON = "2026-01-02T12:00:00Z"
COMPARISONS = [
    *(
        ("string", "stock", name, right)
        for name in ("eq", "neq", "contains", "not_contains")
        for right in ("stock", "x")
    ),
    *(("number", 2.5, name, right) for name in ("eq", "neq", "gt", "gte", "lt", "lte") for right in (2.5, 3)),
    *(("integer", 1, name, right) for name in ("in", "nin") for right in ("[1, 2]", [True])),
    *(("boolean", False, name) for name in ("is_true", "is_false", "is_empty")),
    *((type, left, "is_empty") for type, left in [("array", []), ("object", {}), ("number", None)]),
    ("number", None, "is_not_empty"),
    ("date-time", NOON, "eq", "2026-01-02T13:00:00+01:00"),
    ("date-time", NOON, "gt", "2026-01-02T12:30:00+01:00"),
]


def comparison(type, left, *test):
    declared = start(left={"type": type} | ({} if left is None else {"default": left}))
    nodes = [declared, condition("if", yes=("start.left", *test)), condition("no"), end()]
    return document(nodes, "start if:yes end", "if:else no:else end")


def branches():
    nodes = [
        start(n="integer"),
        condition("if", large=("start.n", "gt", 10), some=("start.n", "gt", 0)),
        *(code(name, f"'{name}'") for name in "abcd"),
        end(said=text("{{a.result}}-{{b.result}}-{{c.result}}-{{d.result}}"), a=ref("a.result")),
    ]
    return document(nodes, "start if:large a b end", "if:some b", "if:else c end", "start d end")


def loops():
    inner = [
        condition("if", stop=("inner_locals.item", "gt", 50), skip=("inner_locals.item", "lt", 0)),
        node("stop", "break"),
        node("skip", "continue"),
        code("c", "n * i", "number", n=ref("inner_locals.item", "number"), i=ref("outer_locals.index", "number")),
    ]
    ways = "inner_in if:else c inner_out", "if:stop stop", "if:skip skip"
    outer = loop(
        "outer", "start.rows", [loop("inner", "outer_locals.item.cells", inner, *ways, all="c.result")], all="inner.all"
    )
    return document([start(rows=["object"]), outer, end(all=ref("outer.all", "array"))])


def values():
    types = {"shop": "object", "tags": ["string"], "price": {"type": "number", "default": 2.0}, "open": "boolean"}
    said = text("{{ start.shop.owner.role }} {{start.tags}} {{start.tags.length}} {{start.price}} {{start.open}}")
    listed = {"type": "constant", "content": '[1, "a"]', "as": "array"}
    shared = shape(unit={"type": "string", "default": "千克"})
    return document(
        [start(**types), end(said=said, unit=ref("global.unit"), first=ref("start.tags.0"), listed=listed)],
        globalVariable=shared,
    )


def scripts():
    nodes = [
        script(
            "a",
            "async function main({params}) { return {n: params.n / 2} }",
            {"n": "number", "more": {"type": "string", "default": "none"}},
            n=3,
        ),
        script("b", "const main = async () => [1, null]", {"result": "array"}),
        end(n=ref("a.n", "number"), more=ref("a.more"), all=ref("b.result", "array")),
    ]
    return document([start(), *nodes])


def requests(url):
    fields = {"name": ref("start.name"), "n": 2}
    calls = [
        http("get", "GET", url + "/missing/{{start.name}}?a=1", headers={"X-Note": "hi"}, params=fields | {"none": ""}),
        http("away", "GET", f"{url}/away?to=/there"),
        http("json", "POST", url, {"bodyType": "JSON", "json": text('{"name": "{{start.name}}"}')}),
        http("raw", "PUT", url, {"bodyType": "raw-text", "json": text("{{start.name}}!")}),
        http("form", "POST", url, {"bodyType": "form-data", **given(fields, "formData")}),
        http("coded", "PATCH", url, {"bodyType": "x-www-form-urlencoded", **given(fields, "xWwwFormUrlencoded")}),
    ]
    told = {
        one["id"]: text("{{ID.statusCode}} {{ID.headers.x-site}} {{ID.body}}".replace("ID", one["id"])) for one in calls
    }
    return document([start(name="string"), *calls, end(**told)])


def tasks(url):
    settings = {"modelName": "m", "apiKey": "sk-none", "apiHost": f"{url}/v1", "temperature": 0.5}
    model = llm("a", "Hi {{start.name}}", systemPrompt=text("Be brief."), **settings)
    return {
        **{str(it): (comparison(*it), {}) for it in COMPARISONS},
        **{f"branches {n}": (branches(), {"n": n}) for n in (11, 1, 0)},
        "loops": (loops(), {"rows": [{"cells": [1]}, {"cells": []}, {"cells": [1.5, -1, 2, 99, 3]}]}),
        "values": (values(), {"shop": {"owner": {"role": "manager"}}, "tags": ["a", "b"], "open": False}),
        "scripts": (scripts(), {}),
        "requests": (requests(url), {"name": "a b é"}),
        "model": (document([start(name="string"), model, end(said=ref("a.result"))]), {"name": "clerk"}),
        "throws": (document([start(), code("c", "null.x"), end()]), {}),
        "wrong input": (branches(), {"n": "1"}),
        "cycle": (document([start(), code("c", "1"), end()], "start c c end"), {}),
    }


def gist(task):
    """Without the times, the wording of errors, and the headers that a site adds."""

    def visit(snapshot):
        outputs = {name: it for name, it in snapshot.get("outputs", {}).items() if name != "headers"}
        return outputs if snapshot["nodeID"] != "start" else None, snapshot.get("branch"), "error" in snapshot

    report = task.pop("report", None)
    return task | (
        {
            "status": report["workflowStatus"]["status"],
            "io": (report["inputs"], report["outputs"]),
            "nodes": {id: (it["status"], [*map(visit, it["snapshots"])]) for id, it in report["reports"].items()},
            "errors": [message.get("nodeID") for message in report["messages"]["error"]],
        }
        if report
        else {}
    )


@pytest.mark.slow
@pytest.mark.timeout(600)  # The first run installs the packages.
async def test_our_replies_fit_the_interface_and_agree_with_flowgrams_own_runtime(site):
    packages = [npm.npm_package(f"@flowgram.ai/runtime-{name}@{VERSION}") for name in ("js", "interface")]
    hub = Hub(Agent(Scripted(), store=":memory:", policy=Policy(taint="off")))
    add_flowgram(hub, [site.host])
    sent = {name: {"schema": json.dumps(drawn), "inputs": inputs} for name, (drawn, inputs) in tasks(site.url).items()}
    async with serving_http(hub, requests_per_minute=100_000) as service:
        pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
        program = Path(__file__).with_name("reference.mjs")
        process = await asyncio.create_subprocess_exec(
            npm.node(), "--max-old-space-size=256", program, *packages, env={}, **pipes
        )
        output, _ = await process.communicate(
            json.dumps({"url": service.url, "headers": bearer("clerk"), "tasks": sent}).encode()
        )

    results = {name: [*map(gist, both)] for name, both in json.loads(output).items()}
    for name, (ours, theirs) in results.items():
        assert (name, ours) == (name, theirs)
    assert [name for name, (ours, _) in results.items() if ours.get("status") != "succeeded"] == [
        "throws",
        "wrong input",
        "cycle",
    ]
    assert results["loops"][0]["result"] == {"all": [[0], [], [3, 4]]}
