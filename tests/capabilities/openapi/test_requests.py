"""What an operation's tool puts on the wire."""

import base64
import json

import pytest
from aiohttp import web

from tests.support.openapi_services import body, document, parameter, recording_server
from tests.support.tool_runs import run_calls
from tierline import OpenAPI
from tierline.testing import call

LIST = ["a", "b,c"]
OBJECT = {"R": 1, "G": 2}
KEY = "key/of+the-north-123456"


async def sent(spec, arguments, **options):
    """The one request that a call makes, or its error."""
    async with recording_server() as server:
        ((_, value),) = await run_calls([OpenAPI(spec, base_url=server.url, **options)], call("op", **arguments))
    return server.requests[0] if server.requests else value


@pytest.mark.parametrize(
    ("style", "explode", "value", "target"),
    [
        ("simple", False, "a b?#%", "/a%20b%3F%23%25"),
        ("simple", False, LIST, "/a,b%2Cc"),
        ("simple", False, OBJECT, "/R,1,G,2"),
        ("simple", True, OBJECT, "/R=1,G=2"),
        ("label", False, LIST, "/.a,b%2Cc"),
        ("label", True, OBJECT, "/.R=1.G=2"),
        ("matrix", False, LIST, "/;v=a,b%2Cc"),
        ("matrix", True, LIST, "/;v=a;v=b%2Cc"),
        ("form", None, LIST, "/?v=a&v=b%2Cc"),
        ("form", None, OBJECT, "/?R=1&G=2"),
        ("form", None, [True, 3.0, "&=+"], "/?v=true&v=3&v=%26%3D%2B"),
        ("form", None, None, "/"),
        ("form", False, OBJECT, "/?v=R,1,G,2"),
        ("spaceDelimited", False, LIST, "/?v=a%20b%2Cc"),
        ("pipeDelimited", False, LIST, "/?v=a%7Cb%2Cc"),
        ("deepObject", True, {"a": [{"b": 1}]}, "/?v%5Ba%5D%5B0%5D%5Bb%5D=1"),
    ],
)
async def test_a_parameter_is_written_in_its_style(style, explode, value, target):
    route, location = ("GET /{v}", "path") if style in ("simple", "label", "matrix") else ("GET /", "query")
    spec = document(route, parameters=[parameter("v", location, style=style, explode=explode)])

    assert (await sent(spec, {"v": value})).target == target


@pytest.mark.parametrize("value", ["", ".", "..", "a/cancel", "../x", "a\\b", "export", None, []])
async def test_a_path_parameter_cannot_reach_another_path(value):
    spec = document("POST /items/{id}", parameters=[parameter("id", "path")])
    spec["paths"]["/items/export"] = {"post": {}}

    assert "cannot" in await sent(spec, {"id": value}, include=["op"])


async def test_slashes_can_be_allowed_but_not_dot_segments():
    spec = document("GET /files/{path}")

    assert (await sent(spec, {"path": "a/b"}, allow_slashes=True)).target == "/files/a%2Fb"
    assert "cannot" in await sent(spec, {"path": "a/../../b"}, allow_slashes=True)


async def test_a_query_in_a_documents_path_is_kept():
    spec = document("GET /items?beta=true", parameters=[parameter("limit", "query")])

    assert (await sent(spec, {"limit": 1})).target == "/items?beta=true&limit=1"


async def test_an_object_cannot_set_another_parameter():
    spec = document(parameters=[parameter("filter", "query"), parameter("limit", "query")])

    assert await sent(spec, {"filter": {"limit": 9}}) == "limit is a parameter of its own, so filter cannot hold it."


async def test_headers_and_cookies_stay_text():
    spec = document(parameters=[parameter("X-Note", "header"), parameter("theme", "cookie")])

    request = await sent(spec, {"X_Note": [1, "b"], "theme": "a; admin=1"})

    assert (request.headers["X-Note"], request.headers["Cookie"]) == ("1,b", "theme=a%3B%20admin%3D1")
    assert "line break" in await sent(spec, {"X_Note": "a\r\nX-Admin: 1"})


async def test_names_that_clash_each_reach_their_own_place():
    fields = body({"properties": {"id": {}, "note": {"type": "string", "nullable": True}, "size": {"default": 1}}})
    spec = document("PATCH /items/{id}", parameters=[parameter("id", "query")], requestBody=fields)

    request = await sent(spec, {"path_id": "p", "query_id": "q", "body_id": "b", "note": None})

    assert (request.target, json.loads(request.body)) == ("/items/p?id=q", {"id": "b", "note": None})


FIELDS = {"properties": {"a": {}, "b": {}}}
FORM = "application/x-www-form-urlencoded"


@pytest.mark.parametrize(
    ("declared", "arguments", "content_type", "text"),
    [
        (body({"type": "array"}), {"body": [1]}, "application/json", "[1]"),
        (body(FIELDS, "application/merge-patch+json"), {}, "application/merge-patch+json", "{}"),
        (body(FIELDS, required=False), {}, "application/octet-stream", ""),
        (body(FIELDS, FORM), {"a": [1, "&"], "b": {"c": 1}}, FORM, "a=1&a=%26&b=%7B%22c%22%3A1%7D"),
        (body(FIELDS, FORM, encoding={"b": {"style": "deepObject"}}), {"b": {"c": 1}}, FORM, "b%5Bc%5D=1"),
        (body({}, "text/csv"), {"body": "é,1"}, "text/csv; charset=utf-8", "é,1"),
    ],
)
async def test_a_body_is_written_in_its_media_type(declared, arguments, content_type, text):
    request = await sent(document("POST /items", requestBody=declared), arguments)

    assert (request.headers.get("Content-Type", content_type), request.body) == (content_type, text)


async def test_a_multipart_form_has_a_part_for_each_field():
    request = await sent(document("POST /items", requestBody=body(FIELDS, "multipart/form-data")), {"a": "x y"})

    assert 'name="a"\r\n\r\nx y\r\n' in request.body


@pytest.mark.parametrize(
    ("scheme", "key", "header", "value"),
    [
        ({"type": "http", "scheme": "bearer"}, KEY, "Authorization", f"Bearer {KEY}"),
        ({"type": "oauth2"}, f"Bearer {KEY}", "Authorization", f"Bearer {KEY}"),
        ({"type": "http", "scheme": "basic"}, "a:b", "Authorization", f"Basic {base64.b64encode(b'a:b').decode()}"),
        ({"type": "apiKey", "in": "header", "name": "X-Key"}, KEY, "X-Key", KEY),
        ({"type": "apiKey", "in": "cookie", "name": "sid"}, KEY, "Cookie", f"sid={KEY}"),
    ],
)
async def test_a_key_goes_where_the_security_scheme_says(scheme, key, header, value):
    spec = document(top={"security": [{"s": []}], "components": {"securitySchemes": {"s": scheme}}})

    headers = (await sent(spec, {}, auth=key)).headers

    assert (headers[header], "tierline-auth" in headers) == (value, False)


async def test_each_tenant_sends_its_own_key_and_none_reaches_the_journal():
    async def quote_it(request):
        return web.Response(status=401, text=f"{request.raw_path} {request.query['key']} {request.headers['X-Org']}")

    schemes = {"securitySchemes": {"s": {"type": "apiKey", "in": "query", "name": "key"}}}
    spec = document(parameters=[parameter("X-Org", "header")], top={"components": schemes})
    async with recording_server(quote_it) as server:
        api = OpenAPI(
            spec,
            base_url=server.url,
            auth=lambda ctx: f"{ctx.tenant}/0123456789",
            headers=lambda ctx: {"X-Org": ctx.tenant},
        )
        ended = [await run_calls([api], call("op", X_Org="other"), tenant=tenant) for tenant in ("north", "south")]

    assert [one.target for one in server.requests] == ["/items?key=north%2F0123456789", "/items?key=south%2F0123456789"]
    assert [value.partition("401. ")[2] for ((_, value),) in ended] == [
        "/items?key=[redacted] [redacted] north",
        "/items?key=[redacted] [redacted] south",
    ]


@pytest.mark.parametrize("auth", [lambda ctx: {}["north"], lambda ctx: None])
async def test_a_run_without_its_key_sends_nothing(auth):
    assert "has no headers for this run" in await sent(document("POST /items"), {}, auth=auth)
