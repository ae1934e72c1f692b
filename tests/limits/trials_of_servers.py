"""Trials of the limits on what other servers send: the web, MCP, A2A and models."""

import json
import sys
import zlib
from pathlib import Path

from tests.limits.trial import CUT, costly, cut, filled, http_server, json_reply, padded, redirects, trial, use
from tierline import Agent, Model, ModelError
from tierline.testing import Scripted


async def fetch(respond, url_length=0):
    from tierline import Web

    with http_server(respond) as url:
        web = Web(allow_private=["127.0.0.1"])
        return await use(web, "web_fetch", url=f"{url}/".ljust(url_length, "a"))


def page(content, media_type="text/html"):
    return fetch(lambda *_: (200, {"Content-Type": media_type}, [content]))


def compressed(size):
    def pieces():
        packer = zlib.compressobj(1, wbits=31)
        yield from map(packer.compress, padded(b"a", size))
        yield packer.flush()

    return fetch(lambda *_: (200, {"Content-Type": "text/plain", "Content-Encoding": "gzip"}, pieces()))


async def search(respond, query="a"):
    from tierline import Web

    with http_server(respond) as url:
        return await use(Web(url), "web_search", query=query)


async def search_results(count):
    results = [{"url": f"http://found.invalid/{at}"} for at in range(count)]
    return cut((await search(lambda *_: json_reply({"results": results}))).count("found.invalid"), count)


RESPONSE = "Web: A response"
trial("web redirects", "Web: A call", 1, "redirects more", lambda n: fetch(redirects(n)))
trial("web response", RESPONSE, 0, "which is the limit", lambda n: fetch(lambda *_: json_reply(1, n)), times=1000)
trial("web compressed", RESPONSE, 0, "which is the limit", compressed, times=1000)
costly("web page of tags", RESPONSE, 0, lambda n: page(filled(n, "<p>a</p>")))
costly(
    "web search of lists",
    RESPONSE,
    0,
    lambda n: search(lambda *_: (200, {}, [filled(n, "{},", '{"results":[', "{}]}")])),
)
trial("web text", "Web: A page", 0, "Cut at", lambda n: page("x" * n, "text/plain"), times=10)
trial("web url", "Web: A URL", 0, "URL is longer", lambda n: fetch(lambda *_: json_reply(1), n))
trial("web query", "Web: A URL", 1, "Give a query", lambda n: search(lambda *_: json_reply({"results": []}), "a" * n))
trial("web results", "Web: Search", 0, CUT, search_results, times=10_000)


def mcp(kind, size):
    from tierline import MCP

    return MCP(command=[sys.executable, str(Path(__file__).with_name("mcp_server.py")), kind, str(size)], timeout=50)


async def offered(toolset):
    model = Scripted("Done.")
    await Agent(model, tools=[toolset], search_past=10**6).run("Go.")
    return model.requests[0].tools


async def mcp_tools(count):
    return cut(sum(spec.name[1:].isdigit() for spec in await offered(mcp("tools", count))), count)


async def mcp_description(size):
    return cut((await offered(mcp("description", size)))[0].description.count("Z"), size)


MESSAGE = "MCP client: One message"
trial("mcp tools", "MCP client: Tools,", 0, CUT, mcp_tools, times=1000)
trial("mcp description", "MCP client: A description", 0, CUT, mcp_description, times=5000)
trial("mcp message", MESSAGE, 0, "error: unknown.*too large", lambda n: use(mcp("bytes", n), "t0"), times=30)
trial("mcp lines", MESSAGE, 1, "error: unknown.*too large", lambda n: use(mcp("lines", n), "t0"), slack=1)
costly("mcp message of lists", MESSAGE, 0, lambda n: use(mcp("values", n), "t0"))
REPLY_JSON = "Tools: JSON in a reply"
TOO_MANY = "error: unknown.*has more than"
trial("mcp numbers", REPLY_JSON, 0, TOO_MANY, lambda n: use(mcp("numbers", n), "t0"), times=4, slack=100)
trial("mcp objects", REPLY_JSON, 1, TOO_MANY, lambda n: use(mcp("objects", n), "t0"), times=5, slack=100)


async def remote(work, answer=None, card_size=0, description="An agent."):
    from tierline import RemoteAgent

    def respond(path, body):
        if body:
            return answer({"jsonrpc": "2.0", "id": json.loads(body)["id"]})
        interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        return json_reply({"name": "a", "description": description, "supportedInterfaces": [interface]}, card_size)

    with http_server(respond) as url:
        return await work(RemoteAgent(url))


def message(*parts):
    return {"messageId": "m", "role": "ROLE_AGENT", "parts": parts}


def delegate(result, size=0, **options):
    return delegate_raw(lambda envelope: json_reply(envelope | {"result": result}, size), **options)


def delegate_raw(answer, **options):
    return remote(lambda agent: use(agent, "remote_agent", task="Go."), answer, **options)


def remote_data(items):
    def answer(envelope):
        start, end = json.dumps(envelope | {"result": {"message": message({"data": ["@"]})}}).split('"@"')
        return 200, {"Content-Type": "application/json"}, [items(start, f"0{end}")]

    return delegate_raw(answer)


def remote_lists(size):
    return remote_data(lambda start, end: filled(size, "[],", start, end))


def remote_items(unit, count):
    return remote_data(lambda start, end: start + unit * count + end)


async def remote_description(size):
    return cut((await remote(offered, description="Z" * size))[0].description.count("Z"), size)


def remote_question(size):
    async def ask(agent):
        from tierline import Policy
        from tierline.testing import call

        model = Scripted(call("remote_agent", task="Go."), lambda history: history[-1].text)
        result = await Agent(model, tools=[agent], policy=Policy(allow=["*"])).run("Go.")
        return result.output or result.status

    status = {"state": "TASK_STATE_INPUT_REQUIRED", "message": message({"text": "x" * size})}
    return remote(
        ask,
        lambda envelope: json_reply(envelope | {"result": {"task": {"id": "t", "contextId": "c", "status": status}}}),
    )


DONE = {"message": message({"text": "done"})}
trial("a2a card", "A2A: A remote card", 0, "larger than 1 MiB", lambda n: delegate(DONE, card_size=n), times=10_000)
trial("a2a description", "A2A: A remote card", 2, CUT, remote_description)
trial("a2a response", "A2A: A remote response", 0, "error: unknown.*larger than", lambda n: delegate(DONE, n))
costly("a2a response of lists", "A2A: A remote response", 0, remote_lists)
costly("a2a numbers", REPLY_JSON, 0, lambda n: remote_items("0.5,", n - 100))
costly("a2a objects", REPLY_JSON, 1, lambda n: remote_items('{"a":"bc"},', n - 100))
trial("a2a question", "A2A: A remote question", 0, "a question of over", remote_question, slack=1000)


async def model_response(respond):
    with http_server(respond) as url:
        try:
            return (await Model("openai-chat:any", base_url=url, api_key="none", retries=0).complete("Go.")).text
        except ModelError as error:
            return f"error: {error}"


REPLY = {"choices": [{"message": {"role": "assistant", "content": "done"}, "finish_reason": "stop"}]}
trial(
    "models response", "Models: A response", 0, "error: .*64", lambda n: model_response(lambda *_: json_reply(REPLY, n))
)
LISTS = (json.dumps(REPLY)[:-1] + ', "more": [', "0]}")
costly(
    "models response of lists",
    "Models: A response",
    0,
    lambda n: model_response(lambda *_: (200, {"Content-Type": "application/json"}, [filled(n, "[],", *LISTS)])),
)
