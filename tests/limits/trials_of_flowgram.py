"""Trials of the limits of FlowGram."""

import json
from itertools import combinations, islice, pairwise

from tests.limits.trial import costly, filled, http_server, json_reply, redirects, trial, write
from tests.support.flowgram.documents import code, document, end, http, loop, ref, start, text, variable
from tierline import Agent, Policy
from tierline.testing import Scripted


async def run(drawn, inputs=None, hosts=()):
    from tierline import FlowGram

    agent = Agent(Scripted(), strategy=FlowGram(drawn, hosts=hosts), policy=Policy(allow=["*"], taint="off"))
    result = await agent.run(json.dumps(inputs or {}))
    return result.status if result.status == "completed" else f"error: {result.error}"


def row(*nodes, **types):
    return document([start(**types), *nodes, end()])


def steps(count):
    return [variable(f"n{at}", {"a": 1}) for at in range(count)]


def edges(count):
    drawn = row(*steps(990))
    ids = [node["id"] for node in drawn["nodes"]]
    direct = set(pairwise(ids))
    shortcuts = (pair for pair in combinations(ids, 2) if pair not in direct)
    drawn["edges"] += [{"sourceNodeID": a, "targetNodeID": b} for a, b in islice(shortcuts, count - len(direct))]
    return run(drawn)


def loops(levels):
    body = []
    for level in range(levels):
        body = [loop(f"l{level}", "start.items", body)]
    return run(row(*body, items=["integer"]), {"items": [1]})


def node_runs(count):
    """Each pass runs the two ends of the loop's body."""
    passes, odd = divmod(count - 3, 2)
    return run(row(*steps(odd), loop("l", "start.items", []), items=["integer"]), {"items": [0] * passes})


def doubling(size):
    nodes = [variable("n0", {"a": "x"})]
    nodes += [variable(f"n{at + 1}", {"a": text(f"{{{{n{at}.a}}}}" * 1000)}) for at in range(size.bit_length())]
    return run(row(*nodes))


async def request(respond, **options):
    with http_server(respond) as url:
        return await run(row(http("get", "GET", url, **options)), hosts=[url.removeprefix("http://")])


DOCUMENT = "FlowGram: A document"
SCRIPT = "FlowGram: A script"
HTTP = "FlowGram: An http"
trial("flowgram file", DOCUMENT, 0, "larger than", lambda n: run(write("a.json", json.dumps(row()), n)), times=1000)
trial("flowgram nodes", DOCUMENT, 1, "nodes and", lambda n: run(row(*steps(n - 2))), times=10)
trial("flowgram edges", DOCUMENT, 2, "edges at most", edges, times=10)
trial("flowgram loops", DOCUMENT, 3, "nested", loops)
trial("flowgram id", DOCUMENT, 4, "another id", lambda n: run(row(variable("a" * n, {"a": 1}))))
costly("flowgram nested", DOCUMENT, 0, lambda n: run(write("a.json", filled(n, "["))))
costly("flowgram of lists", DOCUMENT, 0, lambda n: run(write("a.json", filled(n, "[],", '{"nodes":[', "0]}"))))
costly("flowgram open braces", DOCUMENT, 0, lambda n: run(row(variable("a", {"a": text("{" * (n - 999))}))))
costly(
    "flowgram long reference",
    DOCUMENT,
    0,
    lambda n: run(row(variable("a", {"b": 1}), variable("c", {"a.b" + ".c" * (n // 5): ref("a.b")}))),
)
trial("flowgram node runs", "FlowGram: One run", 0, "error: .*20,000", node_runs, times=10)
costly("flowgram doubling", "FlowGram: One run", 1, doubling)
costly("flowgram script memory", SCRIPT, 2, lambda n: run(row(code("a", f"new Array({n}).fill(1).length", "integer"))))
trial(
    "flowgram script result",
    SCRIPT,
    4,
    "error: .*10,000,000",
    lambda n: run(row(code("a", f"'x'.repeat({n})"))),
    times=3,
    slack=100,
)
trial(
    "flowgram response",
    "FlowGram: A response",
    0,
    "more than 4,000,000",
    lambda n: request(lambda *_: json_reply(1, n)),
    times=1000,
)
trial("flowgram redirects", "FlowGram: A response", 1, "redirects more", lambda n: request(redirects(n)))
trial("flowgram timeout", HTTP, 0, "<= 600000", lambda n: request(redirects(0), timeout=1000 * n))
trial("flowgram retries", HTTP, 1, "<= 10", lambda n: request(redirects(0), retries=n))
