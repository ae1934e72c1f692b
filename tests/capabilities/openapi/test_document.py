"""The tools that a document gives, and the documents and settings that are refused."""

import json

import pytest
from aiohttp import web

from tests.support.openapi_services import body, document, parameter, recording_server
from tests.support.tool_runs import run_calls
from tierline import Agent, OpenAPI, Policy, ToolError
from tierline.errors import UsageError
from tierline.testing import Scripted, call

YAML = """\
openapi: 3.0
servers: [{url: "http://127.0.0.1:{port}/v1", variables: {port: {default: 1}}}]
paths:
  /items:
    parameters:
      - {name: on, in: query, schema: &choice {enum: [no, 12:30, 2026-01-01, 010, 1e3, true]}}
      - {name: off, in: query, schema: {<<: *choice}}
    get: {operationId: op, responses: {200: {description: Fine.}}}
"""


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


async def tools_of(spec, **options):
    return {tool.name: tool for tool in await OpenAPI(spec, **options).tools(None)}


def with_methods():
    methods = ("get", "head", "options", "put", "delete", "post", "patch")
    return document() | {"paths": {"/items/{id}": {method: {} for method in methods}}}


async def test_effects_come_from_the_method_unless_they_are_given():
    tools = await tools_of(with_methods(), exclude=["OPTIONS *"], effects={"p[ua]t*": "read", "PUT /items/*": "write"})

    assert {name.removesuffix("_items_id"): tool.effect for name, tool in tools.items()} == {
        "get": "read",
        "head": "read",
        "delete": "idempotent",
        "post": "write",
        "put": "write",
        "patch": "read",
    }


async def test_names_are_legal_and_distinct():
    ids = {"/a": "repos/get", "/b": "same", "/c": "same", "/d": "1" * 80}
    spec = document() | {"paths": {path: {"get": {"operationId": id}} for path, id in ids.items()}}

    tools = await tools_of(spec, name="git", untrusted=True)

    assert (len(tools), tools["git__repos_get"].labels) == (4, {"untrusted", "sends"})


async def test_a_rule_can_name_an_operation_by_its_id():
    api = OpenAPI(document(operationId="repos/get"), name="git")

    assert (await run_calls([api], call("git__repos_get"), policy=Policy(deny=["repos/get"])))[0][0] == "denied"


async def test_a_body_is_merged_without_its_read_only_fields_and_may_hold_itself():
    base = {"properties": {"id": ref("Id"), "name": {"type": "string", "example": "x"}}}
    parent = {"allOf": [ref("Node")], "nullable": True}
    node = {"allOf": [ref("Base"), {"required": ["id", "name"], "properties": {"parent": parent}}]}
    schemas = {"Id": {"type": "integer", "readOnly": True}, "Base": base, "Node": node, "Unused": {}}
    spec = document("POST /nodes", requestBody=body(ref("Node")), top={"components": {"schemas": schemas}})

    tool = (await tools_of(spec))["op"]

    properties = {
        "name": {"type": "string"},
        "parent": {"anyOf": [{"allOf": [{"$ref": "#/$defs/Node"}]}, {"type": "null"}]},
    }
    fields = {"properties": properties, "required": ["name"]}
    assert tool.spec.parameters == fields | {"type": "object", "additionalProperties": False, "$defs": {"Node": fields}}
    tool.bind({"name": "a", "parent": {"name": "b", "parent": None}})
    with pytest.raises(ToolError, match="do not fit"):
        tool.bind({"name": "a", "parent": {"name": 1}})


async def test_the_model_is_not_asked_for_what_the_program_sends():
    names = ("Idempotency-Key", "Authorization", "X-Org", "X-HTTP-Method-Override", "X-Note")
    spec = document(parameters=[*(parameter(name, "header") for name in names), parameter("$top", "query")])

    tool = (await tools_of(spec, headers={"x-org": "north"}))["op"]

    assert list(tool.spec.parameters["properties"]) == ["X_Note", "top"]


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        ({"requestBody": body({}, "application/xml")}, "its body is application/xml"),
        (
            {"requestBody": body({"properties": {"f": {"format": "binary"}}}, "multipart/form-data")},
            "it uploads a file",
        ),
        ({"requestBody": body({"$ref": "other.yaml#/A"})}, "it refers to another file"),
        ({"requestBody": body({"items": ref("Gone")})}, "it refers to #/components/schemas/Gone"),
        ({"requestBody": body({"description": "x" * 200_000})}, "its schema has more than"),
        ({"parameters": [{"$ref": "#/paths/~1items/post/parameters/0"}]}, "its references go round"),
        ({"parameters": [{"name": "a", "in": "body"}]}, "it is not valid OpenAPI"),
        ({"servers": [{"url": "http://127.0.0.1:2"}]}, "it is served by http://127.0.0.1:2"),
    ],
)
async def test_an_operation_that_cannot_be_offered_is_warned_of(operation, reason, caplog):
    await run_calls([OpenAPI(document("POST /items", **operation))])

    assert f"POST /items: {reason}" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_yaml_is_read_as_version_1_2(tmp_path, encoding):
    (tmp_path / "api.yaml").write_text(YAML, encoding, newline="\r\n")

    tool = (await tools_of(tmp_path / "api.yaml"))["op"]

    choice = {"enum": ["no", "12:30", "2026-01-01", "010", 1000, True]}
    assert tool.spec.parameters["properties"] == {"on": choice, "off": choice}


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"swagger": "2.0"}', "is Swagger 2"),
        ("<html></html>", "is not OpenAPI 3.0 or 3.1"),
        ("openapi: 3.1.0", "has no paths"),
        ("a: [\nb: }", "neither JSON nor YAML.* line 2"),
        ("[" * 100_000, "nested more than"),
        ("a: " + "[" * 200 + "]" * 200, "nested more than"),
        (ALIASES, "larger than 50 MB"),
        ("openapi: 3.1.0\npaths: &p {/a: *p}", "is not plain JSON"),
        (json.dumps(document() | {"servers": [{"url": "/v1"}]}), "Give base_url="),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_document_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "api").write_text(text)

    with pytest.raises(UsageError, match=message):
        OpenAPI(tmp_path / "api")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["delete_item_id"]}, "Did you mean delete_items_id?"),
        ({"include": "GET *"}, "are lists"),
        ({"effects": {"*": "safe"}}, "Each of effects"),
        ({"base_url": "127.0.0.1:1"}, "must start with http"),
        ({"headers": {"X-Org": None}}, "text to text"),
        ({"auth": ("user", "password")}, "one line of text"),
    ],
)
def test_a_bad_setting_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        OpenAPI(with_methods(), **options)


async def test_a_downloaded_document_cannot_send_keys_to_another_origin():
    async with recording_server() as service:

        async def publish(request):
            return web.json_response(document() | {"servers": [{"url": service.url}]})

        async with recording_server(publish) as site:
            refused = await Agent(Scripted(call("op")), tools=[OpenAPI(site.url, auth="k")], store=":memory:").run("Go")
            await run_calls([OpenAPI(site.url, base_url=service.url, auth="k")], call("op"))

    assert (refused.status, "give it as base_url" in refused.error) == ("failed", True)
    assert [one.headers.get("Authorization") for one in (site.requests[1], *service.requests)] == [None, "Bearer k"]


async def test_a_run_whose_document_is_away_can_be_resumed():
    statuses = [200, 503]

    async def publish(request):
        return web.json_response(document() | {"servers": []}, status=statuses.pop())

    async with recording_server(publish) as site:
        agent = Agent(Scripted("Done."), tools=[OpenAPI(f"{site.url}/openapi.json")], store=":memory:")
        first = await agent.run("Go")
        second = await agent.session(first.session).resume()

    assert (first.status, "answered 503" in first.error, second.status) == ("failed", True, "completed")
