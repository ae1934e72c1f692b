import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import mcp_types as types
import pytest
from aiohttp import web

from tests.support.mcp_client.harness import PLAIN, SERVER, MCPServerProcess, agent, lines, offered, values
from tests.support.nodejs import node, npm_package
from tests.support.shop import of_type, until
from tierline import MCP, Agent, Policy
from tierline.capabilities.mcp.protocol.content import convert_call_result
from tierline.core.tools import LEGAL_NAME
from tierline.testing import Scripted, StrictProvider, call

pytestmark = pytest.mark.slow


def plain(label="one", **options):
    return MCP(command=[sys.executable, PLAIN, label], **options)


@pytest.fixture(scope="module")
def effects(tmp_path_factory):
    return tmp_path_factory.mktemp("shop") / "effects"


@pytest.fixture(scope="module")
def stdio(effects):
    return MCP(command=[sys.executable, SERVER, "modern"], env={"EFFECTS": str(effects)})


async def test_every_page_of_tools_is_offered_under_legal_names_and_a_bad_schema_costs_one_tool(capfd):
    specs, warnings = await offered([server := plain(name="Azure MCP Server")])
    assert (len(specs), all(map(LEGAL_NAME.fullmatch, specs))) == (8, True)
    assert warnings == ['MCP server "Azure MCP Server" lists tools that cannot be read, so they are left out: broken.']
    reached = await values([server], [call(name) for name in specs])
    assert reached == [
        f"one ran {name}" for name in ("create_issue", "gmail.send", "a.b", "a_b", "n" * 67, "none", "open", "refs")
    ]
    assert capfd.readouterr() == ("", "")


async def test_schemas_are_objects_with_no_reference_that_leads_nowhere_and_arguments_are_checked():
    specs, _ = await offered([server := plain(tools=["none", "re*"])])
    assert (list(specs), specs["none"].parameters) == (["none", "refs"], {"type": "object", "properties": {}})
    schema = specs["refs"].parameters
    fields, target = schema["properties"], lambda node: schema["$defs"][node["$ref"].removeprefix("#/$defs/")]
    assert (target(fields["same"]), fields["lost"], fields["tags"]["items"]) == ({"type": "integer"}, {}, {})
    assert target(fields["who"])["properties"]["boss"] == fields["who"]
    assert "same: 'x' is not of type 'integer'" in (await values([server], call("refs", same="x")))[0]


@pytest.mark.parametrize("named", [True, False])
async def test_two_servers_with_one_tool_name_are_each_reached_and_a_rule_that_names_the_tool_binds_both(named):
    servers = [plain(label, name=label if named else None, tools=["create_issue"]) for label in ("one", "two")]
    calls = [call(name) for name in (await offered(servers))[0]]
    assert await values(servers, calls) == ["one ran create_issue", "two ran create_issue"]
    assert len((await agent(servers, calls, policy=Policy(ask=["create_issue"])).run("go")).questions) == 2
    loose = Policy(allow=["create_issue"], writes="ask")
    assert (await agent(servers, calls, policy=loose).run("go")).status == "waiting"


async def test_a_dead_server_costs_only_its_own_tools_unless_it_is_required():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/mcp"
        crashing = MCP(command=[sys.executable, "-c", "raise SystemExit('No licence.')"])
        specs, warnings = await offered(
            [MCP(f"{url}?key=k", name="ops"), crashing, MCP(command=["nowhere"]), plain(tools=["none"])]
        )
        result = await agent([MCP(url, required=True)]).run("go")
    said = "\n".join(warnings)
    assert (list(specs), result.status, "It is required" in result.error) == (["none"], "failed", True)
    assert [words in said for words in (f'"ops" did not answer at {url} (', "No licence.", "nowhere: No such")] == [
        True
    ] * 3


async def test_servers_start_side_by_side(tmp_path):
    """Each waits for the other's file."""
    script = 'touch "$0"; until [ -e "$1" ]; do sleep 0.05; done; exec "$2" "$3" x'
    pairs = [("a", "b"), ("b", "a")]
    servers = [
        MCP(command=["sh", "-c", script, *pair, sys.executable, PLAIN], cwd=tmp_path, name=pair[0], tools=["none"])
        for pair in pairs
    ]
    assert list((await offered(servers))[0]) == ["a__none", "b__none"]


async def test_annotations_loosen_nothing_unless_the_server_is_trusted(stdio, effects):
    trusted = MCP(command=[sys.executable, SERVER, "modern"], trusted=True)
    runs = [
        await agent([server], call("stock", sku="A"), policy=Policy(writes="ask")).run("go")
        for server in (stdio, trusted)
    ]
    assert [run.status for run in runs] == ["waiting", "completed"]


async def test_an_open_world_is_labelled_whoever_says_so():
    tools = [
        await server.tools(None) for server in (plain(tools=["open", "none"]), plain(tools=["none"], untrusted=True))
    ]
    assert [sorted(tool.labels) for listed in tools for tool in listed] == [
        [],
        ["sends", "untrusted"],
        ["sends", "untrusted"],
    ]


async def test_results_resources_and_prompts(stdio):
    calls = [
        call("stock", sku="A"),
        call("list_resources"),
        call("read_resource", uri="shop://hours"),
        call("big", size=2_000_000),
    ]
    stock, listed, hours, big = await values([stdio], *calls)
    assert (stock, listed[0]["uri"], hours, len(big)) == (
        {"units": 7, "speed": "slow"},
        "shop://hours",
        "9 to 5",
        2_000_000,
    )
    assert await values([stdio], call("get_prompt", name="greet", arguments={"name": "all"})) == ["Greet all."]
    assert await stdio.prompt("greet", name="you") == "Greet you."


async def test_errors_and_a_reply_past_the_limit_fail_only_their_own_call(stdio):
    *failed, last = await values([stdio], call("fail"), call("big", size=10_000_001), call("big", size=1))
    assert ("Error executing tool" in failed[0], "cannot be kept" in failed[1], last) == (True, True, "x")


@pytest.mark.parametrize(
    ("texts", "data", "value"),
    [
        ([], {"units": 7}, {"units": 7}),
        (['{\n  "units": 7\n}'], {"units": 7}, {"units": 7}),
        (["Found one."], {"units": 7}, 'Found one.\n{"units":7}'),
        (["a", "b"], {"result": ["a", "b"]}, ["a", "b"]),
        (["two\nlines"], {"content": "two\nlines"}, "two\nlines"),
    ],
)
def test_structured_data_reaches_the_model_once(texts, data, value):
    content = [types.TextContent(text=text) for text in texts]
    assert convert_call_result(types.CallToolResult(content=content, structured_content=data)) == value


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic", "gemini"])
async def test_an_image_reaches_the_model_as_an_image(stdio, protocol):
    with StrictProvider([call("picture"), call("big", size=1)], "A dot.", protocol=protocol) as server:
        session = Agent(server.model(), tools=[stdio]).session()
        assert (await session.run("go")).output == "A dot."
    assert (await of_type(session, "tool.finished"))[0].value.startswith("[Attached: image/png]\n[Left out")
    assert json.dumps(server.requests[-1]).count("iVBORw0KGgo") == 1


async def test_progress_is_streamed_and_a_timeout_is_an_unknown_outcome(stdio):
    events = [event async for event in agent([stdio], call("slow", seconds=0.2)).stream("go")]
    assert [(event.text, event.done, event.total) for event in events if event.type == "tool.progress"] == [
        ("Halfway", 1, 2)
    ]
    hasty = MCP(command=[sys.executable, SERVER, "modern"], timeout=0.5)
    assert "Outcome unknown: slow timed out" in (await values([hasty], call("slow", seconds=60)))[0]


async def test_a_server_that_dies_in_a_write_is_started_again_and_the_write_is_not_repeated(stdio, effects):
    before, died, after = await values([stdio], call("slow", seconds=0), call("die"), call("slow", seconds=0))
    assert (before != after, "Outcome unknown" in died, lines(effects)) == (True, True, ["died"])
    os.kill(after, signal.SIGKILL)
    (client,) = stdio._router.pool._clients.values()
    await until(client.calls.connection._closing.is_set)
    assert isinstance((await values([stdio], call("slow", seconds=0)))[0], int)


@pytest.mark.parametrize(
    ("era", "transport"), [("modern", "streamable-http"), ("legacy", "streamable-http"), ("legacy", "sse")]
)
async def test_a_list_that_changes_is_read_again_and_a_server_that_restarts_is_found_again(era, transport, tmp_path):
    served = MCPServerProcess(era, transport, tmp_path / "effects")
    server = MCP(served.url)
    with served:
        assert (await values([server], call("grow"), call("grown")))[1] == "here"
    with served:
        assert await values([server], call("slow", seconds=0)) == [served.process.pid]
        await server.close()


def test_connections_outlast_event_loops_and_close_in_any_order():
    first, second = plain("one", tools=["none"]), plain("two", name="b", tools=["none"])
    built = agent([first, second], call("none"))
    assert [built.run_sync("go").output, asyncio.run(built.run("go")).output] == ["one ran none"] * 2
    for server in (first, second):
        asyncio.run(server.close())
    assert built.run_sync("go").output == "one ran none"


def running(pid):
    stat = Path(f"/proc/{pid}/stat")
    try:
        return stat.read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
async def test_no_descendant_of_a_server_outlives_us(ending):
    script = f"""if True:
        import os, sys
        from tierline import MCP, Agent
        from tierline.testing import Scripted, call
        server = MCP(command=["sh", "-c", '"$0" "$1" modern; sleep 300', sys.executable, {SERVER!r}])
        model = Scripted([call("spawn"), call("slow", seconds=0)], lambda past: f"{{past[-2].text}} {{past[-1].text}}")
        print(Agent(model, tools=[server]).run_sync("go").output, flush=True)
        {ending}"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True)
    pids = list(map(int, done.stdout.split()))
    assert (len(pids), done.stderr) == (2, "")
    await until(lambda: not any(map(running, pids)))


async def test_headers_are_sent_and_their_keys_are_kept_out_of_the_journal(wire):

    wire.responses += [web.Response(status=401) for _ in range(2)]
    server = MCP(wire.url, headers={"Authorization": "Bearer team-0123456789"})
    events = [event async for event in Agent(Scripted("Hi."), tools=[server]).stream("Use team-0123456789")]
    assert wire.headers[0]["Authorization"] == "Bearer team-0123456789"
    assert ("it answered 401" in repr(events), "team-0123" in repr(events)) == (True, False)


async def test_a_key_in_a_path_or_a_flag_reaches_no_message(wire):
    wire.responses.append(web.Response(status=500))
    key = "key-0123456789abcdef"
    servers = [MCP(f"{wire.url}/s/{key}-a/mcp"), MCP(command=["sh", "-c", 'echo "$1" >&2', "--api-key", f"{key}-b"])]
    _, warnings = await offered(servers)
    assert (len(warnings), key in "".join(warnings)) == (2, False)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"url": "npx server"},
        {"command": "npx server"},
        {"url": "http://a", "command": ["a"]},
        {"command": ["a"], "headers": {"a": "b"}},
    ],
)
def test_a_server_that_cannot_work_is_refused_at_once(options):
    with pytest.raises(ValueError, match=r"URL|lists"):
        MCP(**options)


def reference(kind, *words, **options):
    folder = npm_package(f"@modelcontextprotocol/server-{kind}@2026.8.31")
    return MCP(command=[node(), folder / "dist/index.js", *words], **options)


@pytest.mark.timeout(600)
async def test_the_reference_servers_work(tmp_path):
    servers = [reference("everything"), reference("filesystem", tmp_path, name="fs")]
    path = str(tmp_path / "a.txt")
    calls = [
        call("echo", message="hi"),
        call("fs__write_file", path=path, content="é\n"),
        call("fs__read_text_file", path=path),
        call("get-tiny-image"),
    ]
    with StrictProvider(
        *calls, call("trigger-elicitation-request"), lambda past: past[-1].text, protocol="anthropic"
    ) as model:
        session = Agent(model.model(), tools=servers, search_past=None).session()
        (question,) = (await session.run("go")).questions
        await session.answer(question.id, value={"name": "the buyer"})
        assert "the buyer" in (await session.resume()).output
    echo, _, read, image, _ = await of_type(session, "tool.finished")
    assert (echo.value, read.value, image.files[0].media_type) == ("Echo: hi", "é\n", "image/png")
