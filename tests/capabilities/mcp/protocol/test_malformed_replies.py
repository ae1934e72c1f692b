import base64
import json

import pytest

from tests.support.mcp_client.harness import agent, lines, offered, values
from tests.support.mcp_client.raw_server import INFO
from tests.support.mcp_client.raw_transports import connected, on_stdio
from tests.support.shop import of_type
from tierline.capabilities.mcp.transports import http_client, stdio
from tierline.testing import call

pytestmark = pytest.mark.slow

KINDS = ["stdio", "json", "events", "text", "sse"]
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(20)).decode()


def reply(result):
    return f'{{"jsonrpc": "2.0", "id": ID, "result": {result if isinstance(result, str) else json.dumps(result)}}}'


def text(literal):
    return reply(f'{{"content": [{{"type": "text", "text": "{literal}"}}]}}')


def say(*replies):
    return [call("say", reply=each) for each in replies]


RESULTS = [
    ({}, ""),
    ("null", ""),
    ('"Done."', "Done."),
    ([1, None], [1, None]),
    ({"content": None, "structuredContent": {"name": None}}, {"name": None}),
    ({"structuredContent": [1, 2]}, [1, 2]),
    ({"structured_content": {"units": 7}, "is_error": False}, {"units": 7}),
    ({"toolResult": {"units": 7}}, {"units": 7}),
    ({"units": 7}, {"units": 7}),
    ({"content": "Done.", "isError": None, "_meta": [], "structuredContent": {}}, "Done."),
    ({"content": {"type": "text", "text": "Done."}, "isError": "false"}, "Done."),
    ({"content": [None, "a", {"text": "b"}, {"type": "text", "text": 5, "annotations": 1}]}, "a\nb\n5"),
    ({"content": [{"type": "text"}, {"type": "text", "text": None}]}, "\n"),
    ({"content": [{"type": "video", "data": "A" * 2000}]}, '{"type": "video", "data": "[base64 left out]"}'),
    ({"content": [{"type": "image", "data": PNG.rstrip("=")}]}, "[Attached: image/png]"),
    ({"content": [{"type": "image", "data": f"data:image/png;base64,{PNG}"}]}, "[Attached: image/png]"),
    (
        {"content": [{"type": "image", "data": "!é", "mimeType": "image/png"}, {"type": "text", "text": "A chart."}]},
        "[Left out, as it cannot be shown: image/png, 0 bytes]\nA chart.",
    ),
    ({"content": [{"type": "resource", "resource": {"text": "Hours."}}]}, "Hours."),
    ({"content": [{"type": "resource_link", "uri": "a b", "size": "big"}]}, "[Resource : a b]"),
    ('{"structuredContent": {"a": NaN, "b": -Infinity, "c": 1e999}}', {"a": None, "b": None, "c": None}),
]
MESSAGES = [
    (text("cut \\ud83d"), "cut \ufffd"),
    (text("whole \\ud83d\\ude00"), "whole 😀"),
    (text("a\tb\x1b[0m\x00"), "a\tb\x1b[0m\x00"),
    (text("two\nlines {\n}"), "two\nlines {\n}"),
    (text("caf\xe9"), "caf\ufffd"),
    (text("a\xe2\x80\xa8b"), "a\u2028b"),
    ("\xef\xbb\xbf" + text("After a BOM."), "After a BOM."),
    ('Working {\n{"level": "info", "id": ID, "result": "no"}\n' + text("After logs."), "After logs."),
    ("Working... " + text("On a line of the log."), "On a line of the log."),
    ('Got {"jsonrpc": "2.0", "id": ID, "result": {"action": "accept"}}\n' + text("No echo."), "No echo."),
    ('{"jsonrpc": "2.0", "method": "notifications/message", "params": []}' + text("Glued."), "Glued."),
    (f"[{text('In a batch.')}]", "In a batch."),
    (text("String id.").replace("ID", '"ID"'), "String id."),
    (text("Float id.").replace("ID", "ID.0"), "Float id."),
    ('{"jsonrpc": "2.0", "id": ID, "error": null, "result": {"content": "Null error."}}', "Null error."),
    (
        json.dumps({"jsonrpc": "2.0", "id": 0, "result": {"content": ["Indented."]}}, indent=1).replace(" 0", " ID"),
        "Indented.",
    ),
]


@pytest.mark.parametrize("kind", KINDS)
async def test_whatever_can_be_read_is_the_result(kind):
    replies, expected = zip(*[(reply(result), value) for result, value in RESULTS], *MESSAGES, strict=True)

    async with connected(kind, timeout=20) as server:
        assert await values([server], say(*replies)) == list(expected)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_loose_error_is_an_error_in_the_servers_words(kind):
    replies = [
        '{"jsonrpc": "2.0", "id": ID, "error": "No stock."}',
        '{"jsonrpc": "2.0", "id": ID, "result": null, "error": {"code": "E1", "message": "No stock."}}',
        reply({"content": "No stock.", "isError": 1}),
        reply({"structuredContent": {"why": "No stock."}, "isError": "true"}),
        reply({"error": "No stock."}),
    ]

    async with connected(kind, timeout=20) as server:
        await (session := agent([server], say(*replies)).session()).run("go")

    finished = await of_type(session, "tool.finished")
    assert [(event.outcome, "No stock." in event.value) for event in finished] == [("error", True)] * 5


@pytest.mark.parametrize(
    ("kind", "unreadable"),
    [
        ("stdio", reply({"content": [], "isError": "perhaps"})),
        ("stdio", reply({"resultType": "input_required"})),
        ("stdio", reply({"task": {"taskId": "1", "status": "working"}})),
        ("stdio", reply("{content}")),
        ("stdio", reply("[" * 500 + "]" * 500)),
        ("stdio", text("x" * 3000)),
        ("stdio", '{"jsonrpc": "2.0", "id": ID}'),
        ("json", text("x" * 3000)),
        ("text", "<html>Thank you.</html>"),
        ("events", "Thank you."),
        ("sse", reply("{content}")),
    ],
    ids=lambda value: value[-40:],
)
async def test_a_write_whose_reply_cannot_be_read_is_unknown_is_not_repeated_and_spoils_no_other_call(
    kind, unreadable, tmp_path, monkeypatch
):
    for module in (stdio, http_client):
        monkeypatch.setattr(module, "MAX_MESSAGE", 2000)
    effects = tmp_path / "effects"

    async with connected(kind, {"effects": str(effects)}) as server:
        session = agent([server], *say(unreadable, text("Fine."))).session()
        waiting = await session.run("go")

        (finished,) = await of_type(session, "tool.finished")
        assert (finished.outcome, lines(effects)) == ("unknown", ["called"])
        assert [question.cause for question in waiting.questions] == ["unknown_outcome"]
        assert await values([server], say(text("Fine."))) == ["Fine."]


async def test_a_result_need_not_fit_its_output_schema():
    schema = {"type": "object", "properties": {"units": {"type": "integer"}}, "required": ["units"]}
    server = on_stdio({"tools/list": {"tools": [{"name": "say", "outputSchema": schema}]}})

    assert await values([server], say(text("7"), reply({"structuredContent": {"units": "x"}}))) == ["7", {"units": "x"}]


async def test_a_loose_list_of_tools_is_offered_with_schemas_of_the_latest_draft():
    properties = {
        "old": {"type": "number", "minimum": 0, "exclusiveMinimum": True, "required": True, "description": None},
        "pair": {"type": "array", "items": [{"type": "int"}], "additionalItems": False},
        "word": {"type": "String", "pattern": r"^\p{L}+$"},
        "posix": {"pattern": "^[[:alpha:]]+$"},
        "maybe": {"type": "string", "nullable": True, "default": None},
        "short": "string",
        "empty": None,
        "any": {"type": "any", "maximum": "9"},
    }
    draft4 = {"$schema": "http://json-schema.org/draft-04/schema#", "properties": properties, "required": None}
    tools = [
        None,
        {"description": "It has no name."},
        {"name": "nulls", "description": None, "title": 5, "annotations": [], "icons": "x", "outputSchema": 1},
        {"name": "php", "inputSchema": {"type": ["object", "null"], "properties": []}},
        {"name": "quoted", "input_schema": '{"type": "object"}'},
        {"name": "draft4", "inputSchema": draft4},
    ]
    server = on_stdio({"tools/list": {"tools": tools, "nextCursor": None}})

    specs, warnings = await offered([server])

    assert (list(specs), warnings) == (["nulls", "php", "quoted", "draft4"], [])
    assert specs["draft4"].parameters == {
        "type": "object",
        "required": ["old"],
        "properties": {
            "old": {"type": "number", "exclusiveMinimum": 0},
            "pair": {"type": "array", "prefixItems": [{"type": "integer"}], "items": False},
            "word": {"type": "string", "description": r"(pattern: ^\p{L}+$)"},
            "posix": {"description": "(pattern: ^[[:alpha:]]+$)"},
            "maybe": {"type": ["string", "null"], "default": None},
            "short": {"type": "string"},
            "empty": {},
            "any": {},
        },
    }
    fitting = {"old": 0.5, "word": "é", "posix": "abc", "maybe": None}
    sent, refused = await values([server], call("draft4", **fitting), call("draft4", old=0, word="é"))
    assert (json.loads(sent), "old: 0 is less than or equal" in refused) == (fitting, True)


async def test_a_hint_that_is_neither_true_nor_false_loosens_nothing():
    hints = {"readOnlyHint": "perhaps", "idempotentHint": {}, "openWorldHint": "perhaps"}
    server = on_stdio({"tools/list": {"tools": [{"name": "say", "annotations": hints}]}}, trusted=True)

    (tool,) = await server.tools(None)

    assert (tool.effect, sorted(tool.labels)) == ("write", ["sends", "untrusted"])


async def test_a_multiple_is_judged_in_decimal():
    cases = [(0.01, 19.99), (0.1, 0.3), (1e-8, 12345678.12345678), (1 / 3, 1), (5, 10**30), (0.01, 19.995), (5, 7)]
    properties = {f"n{at}": {"items": {"multipleOf": step}} for at, (step, _) in enumerate(cases)}
    server = on_stdio({"tools/list": {"tools": [{"name": "pay", "inputSchema": {"properties": properties}}]}})

    results = await values([server], *(call("pay", **{f"n{at}": [number]}) for at, (_, number) in enumerate(cases)))

    assert ["not a multiple" in result for result in results] == [False] * 5 + [True] * 2


async def test_a_tool_that_runs_only_as_a_task_is_left_out_with_a_warning():
    tools = [{"name": support, "execution": {"taskSupport": support}} for support in ("required", "optional")]

    specs, warnings = await offered([on_stdio({"tools/list": {"tools": tools}}, name="lab")])

    assert list(specs) == ["lab__optional"]
    assert warnings == ['MCP server "lab" lists tools that run only as MCP tasks, so they are left out: required.']


@pytest.mark.parametrize(
    ("after_empty", "names"),
    [
        ({"tools/list ": {"tools": [{"name": "b"}]}}, ["a", "b"]),
        ({"tools/list ": {"tools": [{"name": "a"}], "nextCursor": ""}}, ["a"]),
        ({}, ["a"]),
    ],
)
async def test_an_empty_cursor_is_followed_and_does_no_harm_where_it_means_the_end(after_empty, names):
    server = on_stdio({"tools/list": {"tools": [{"name": "a"}], "nextCursor": ""}} | after_empty)

    assert list((await offered([server]))[0]) == names


async def test_loose_resources_and_prompts_are_read():
    server = on_stdio(
        {
            "initialize": INFO | {"capabilities": {"resources": True, "prompts": [], "tools": None}},
            "resources/list": {"resources": [{"uri": "hours", "size": "big"}, {"name": "It has no URI."}]},
            "resources/read": {"contents": [{"text": "9 to 5"}, {"uri": "hours", "text": {"open": True}}]},
            "prompts/list": {"prompts": [{"name": "greet", "description": None, "arguments": ["who"]}]},
            "prompts/get": {"messages": [{"role": "system", "content": "Be kind."}, {"content": [{"text": "Hi."}]}]},
        }
    )
    calls = [call("list_resources"), call("read_resource", uri="hours"), call("get_prompt", name="greet")]

    assert await values([server], *calls) == [[{"name": "", "uri": "hours"}], '9 to 5\n{"open": true}', "Be kind.\nHi."]
