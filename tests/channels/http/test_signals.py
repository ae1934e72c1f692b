import pytest

from tests.support.http_service import bearer, serving_http
from tests.support.payments import seller
from tests.support.tenants import identify
from tierline.core import limits, signals

CENTS = b'{"cents": 500}'


@pytest.fixture
async def service():
    async with serving_http(seller(":memory:"), identify) as service:
        await service.post("/v1/sessions/s/messages", {"text": "2026/A 17"}, by="north-user")
        assert (await service.settled("s", by="north-user"))["waiting_for"] == ["paid:2026/A 17"]
        yield service


async def send(service, path, body=b"", by="north-signaller", **headers):
    async with service.http.post(f"{service.url}/v1/signals/{path}", data=body, headers=bearer(by) | headers) as reply:
        return reply.status, await reply.json()


@pytest.mark.parametrize("path", ["paid:2026/A%2017?", "paid%3A2026%2FA%2017?", "paid:2026/A%2017?session=s&"])
async def test_the_body_is_the_value_and_a_key_may_be_in_the_header_or_the_query(service, path):
    first = await send(service, path, CENTS, **{"Idempotency-Key": "e1"})
    second = await send(service, f"{path}key=e1", CENTS)

    assert first == (202, {"status": "delivered", "session": "s"})
    assert second == (202, {"status": "repeat", "session": None})
    assert (await service.settled("s", by="north-user"))["output"] == "Paid 500."


async def test_an_empty_body_is_true(service):
    assert await send(service, "shipped?session=s") == (202, {"status": "kept", "session": "s"})
    assert (await service.hub.store.read("s"))[-1].payload.count(b'"value":true') == 1


@pytest.mark.parametrize(
    ("path", "body", "options", "status", "words"),
    [
        ("paid", CENTS, {"by": None}, 401, "token"),
        ("paid", CENTS, {"by": "north-user"}, 403, "role signaller"),
        ("paid?session=missing", CENTS, {}, 404, "no session missing"),
        ("paid?session=", CENTS, {}, 400, "session id"),
        ("paid:2026/A%2017", b'{"cents": "many"}', {}, 400, "cents"),
        ("paid", b"cents=500", {}, 400, "as JSON"),
        ("paid", b'"\xff"', {}, 400, "as JSON"),
        ("paid", b"NaN", {}, 400, "as JSON"),
        ("paid", b"[" * 200 + b"]" * 200, {}, 400, "nested"),
        ("paid", b'"%b"' % (b"x" * (limits.MAX_SIGNAL_CHARS + 1)), {}, 400, "1,000,000 characters"),
        ("", CENTS, {}, 400, "name must be"),
        ("paid%0Aline", CENTS, {}, 404, "Not Found"),
        ("paid?key=", CENTS, {}, 400, "key must be"),
        ("paid?key=e1", CENTS, {"Idempotency-Key": "e2"}, 400, "differ"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_request_that_is_refused_says_why_and_stores_nothing(service, path, body, options, status, words):
    found, reply = await send(service, path, body, **options)

    assert (found, words in reply["error"]) == (status, True), reply
    assert await service.hub.store.signals.entries() == []


async def test_a_full_mailbox_is_a_conflict(service, monkeypatch):
    monkeypatch.setattr(signals, "MAX_MAILBOX_SIGNALS", 1)
    assert [(await send(service, "paid"))[0] for _ in range(2)] == [202, 409]


async def test_the_openapi_document_describes_it(service):
    operation = (await service.get("/openapi.json", by="north-signaller"))[1]["paths"]["/v1/signals/{name}"]["post"]

    assert {one["name"] for one in operation["parameters"]} == {"name", "key", "session", "Idempotency-Key"}
    assert list(operation["requestBody"]["content"]) == ["application/json"]
