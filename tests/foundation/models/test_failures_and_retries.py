import json
import socket
import ssl
from email.utils import formatdate

import pytest
import trustme
from aiohttp import web
from yarl import URL

from tests.support.shop import of_type
from tests.support.wire import DONE, KEY, Wire, delta, event, refuses, says
from tierline import Agent, Budget, Model, ModelError
from tierline.foundation.models import retry
from tierline.foundation.models.transport.network import proxy_for

NOW = {"Retry-After": "0"}


@pytest.fixture
def waits(monkeypatch):
    """The pauses between attempts, which are not made."""

    class Clock:
        @staticmethod
        async def sleep(seconds):
            asked.append(seconds)

    asked = []
    monkeypatch.setattr(retry, "asyncio", Clock)
    return asked


async def failure(model):
    with pytest.raises(ModelError) as raised:
        await model.complete("go")
    return raised.value


@pytest.mark.parametrize(
    ("provider", "response", "kind", "words"),
    [
        ("groq", (401, f"Wrong key: {KEY}"), "auth", "401: Wrong key: [redacted]. Check the API key (GROQ_API_KEY)."),
        ("gemini", (400, "API key not valid. Please pass a valid one."), "auth", "GEMINI_API_KEY"),
        ("openai", (429, "insufficient_quota"), "quota", "credit"),
        ("anthropic", (400, "Your credit balance is too low"), "quota", "credit"),
        ("openai", (429, "Tokens per minute: reduce the length of the messages"), "rate", "fallback"),
        ("openai", (400, "This model's maximum context length is 8"), "overflow", "too long"),
        ("anthropic", (400, "prompt is too long: 9 tokens > 8"), "overflow", "too long"),
        ("gemini", (400, "The input token count exceeds the maximum number of tokens"), "overflow", "too long"),
        ("llamacpp", (500, "the request exceeds the available context size"), "overflow", "too long"),
        ("anthropic", (529, "Overloaded"), "transport", "Try again"),
        ("openai", (404, "No such model"), "request", "Check the model's name"),
        ("openai", (307, "Moved"), "request", "307"),
        ("groq", [event(choices=[], error={"code": 502, "message": "Upstream"}), DONE], "transport", "Upstream"),
        (
            "groq",
            [event(choices=[{"finish_reason": "error", "error": {"message": "Upstream"}}])],
            "transport",
            "Upstream",
        ),
        ("groq", [delta("error"), DONE], "transport", "stopped before the end"),
        ("groq", ["event: error\ndata: Out of memory\n\n"], "transport", "Out of memory"),
        ("groq", {"error": "Model is not loaded"}, "transport", "Model is not loaded"),
        ("vllm", [event(object="error", message="Bad", code=400)], "request", "Bad"),
        ("groq", ["data: <html>\n\n"], "transport", "not Chat Completions"),
        ("groq", ["<!doctype html>"], "request", "web page"),
        ("groq", [delta("content_filter")], "refusal", "content filter"),
        ("groq", [delta(refusal="I won't."), DONE], "refusal", "I won't"),
        (
            "anthropic",
            [event(type="error", error={"type": "overloaded_error", "message": "Busy"})],
            "transport",
            "Busy",
        ),
        ("anthropic", [event(type="error", error={"type": "rate_limit_error", "message": "Slow"})], "rate", "Slow"),
        ("anthropic", [event(type="message_delta", delta={"stop_reason": "refusal"})], "refusal", "Reword"),
        ("openai", [event(type="error", code="rate_limit_exceeded", message="Slow")], "rate", "Slow"),
        (
            "openai",
            [event(type="response.failed", response={"error": {"code": "server_error", "message": "Oh"}})],
            "transport",
            "Oh",
        ),
        ("gemini", [event(error={"code": 429, "message": "Slow", "status": "RESOURCE_EXHAUSTED"})], "rate", "Slow"),
        ("gemini", [event(promptFeedback={"blockReason": "SAFETY"})], "refusal", "SAFETY"),
        ("gemini", [event(candidates=[{"finishReason": "RECITATION"}])], "refusal", "RECITATION"),
        ("gemini", [event(candidates=[{"finishReason": "MALFORMED_FUNCTION_CALL"}])], "malformed", "Try again"),
    ],
)
async def test_a_failure_is_typed_and_says_what_to_do(wire, provider, response, kind, words):
    error = await failure(wire(refuses(*response) if isinstance(response, tuple) else response, spec=f"{provider}:m"))
    assert (error.kind, words in str(error)) == (kind, True)


def aws(status, name, message):
    headers = {"x-amzn-ErrorType": f"{name}:http://internal.amazon.com/coral/"}
    return web.json_response({"message": message}, status=status, headers=headers)


def google(code, status, message, reason=""):
    return web.json_response(
        [{"error": {"code": code, "status": status, "message": message, "details": [{"reason": reason}]}}], status=code
    )


TOO_LARGE = "Request too large for gpt-4o in organization org-a on tokens per min (TPM): Limit 30000, Requested 35000."


@pytest.mark.parametrize(
    ("response", "kind", "advice"),
    [
        (refuses(429, TOO_LARGE, code="rate_limit_exceeded"), "overflow", "in a minute"),
        (refuses(429, "Rate limit reached on tokens per min (TPM): Limit 30000, Used 29000."), "rate", "Wait"),
        (refuses(429, code="credit_balance_exhausted"), "quota", "credit"),
        (refuses(429, code="organization_spend_limit_exceeded"), "quota", "spend or usage limit"),
        (refuses(429, code="project_spend_limit_exceeded"), "quota", "spend or usage limit"),
        (refuses(429, code="organization_usage_limit_exceeded"), "quota", "spend or usage limit"),
        (
            refuses(429, headers={"x-should-retry": "true"}, details={"error_code": "enforced_spend_limit_reached"}),
            "quota",
            "until it resets",
        ),
        (refuses(400, "You have reached your specified workspace API usage limits."), "quota", "usage limit"),
        (refuses(500, "image input is not supported - hint"), "request", "vision"),
        (refuses(429, code="1113"), "quota", "balance"),
        (refuses(429, code=1321), "quota", "plan"),
        (refuses(429, code="1302"), "rate", "Wait"),
        (refuses(429, type="exceeded_current_quota_error"), "quota", "credit"),
        (google(400, "FAILED_PRECONDITION", "Please enable billing on your project."), "quota", "Enable billing"),
        (google(400, "FAILED_PRECONDITION", "User location is not supported."), "request", "Check"),
        (google(403, "PERMISSION_DENIED", "No.", "BILLING_DISABLED"), "quota", "Enable billing"),
        (google(403, "PERMISSION_DENIED", "No.", "SERVICE_DISABLED"), "auth", "Enable this API"),
        (google(404, "NOT_FOUND", "Publisher Model `projects/p/m` was not found."), "request", "Model Garden"),
        (google(429, "RESOURCE_EXHAUSTED", "Quota exceeded for aiplatform.googleapis.com/x"), "rate", "more quota"),
        (aws(400, "ValidationException", "Input Tokens Exceeded"), "overflow", "too long"),
        (
            aws(400, "ValidationException", "With on-demand throughput isn\u2019t supported."),
            "request",
            "inference profile",
        ),
        (aws(400, "ServiceQuotaExceededException", "No."), "quota", "Service Quotas"),
        (aws(429, "ThrottlingException", "Too many tokens, please wait."), "rate", "Wait"),
        (aws(429, "ThrottlingException", "Too many tokens per day, please wait."), "quota", "daily"),
        (aws(424, "ModelErrorException", "No."), "transport", "Try again"),
        (aws(408, "ModelTimeoutException", "No."), "transport", "Try again"),
        (aws(403, "ExpiredTokenException", "No."), "auth", "Renew"),
        (aws(403, "InvalidSignatureException", "Signature expired: 20260101T000000Z"), "auth", "clock"),
        (refuses(404, code="DeploymentNotFound"), "request", "name of a deployment"),
        (refuses(403, code="AuthenticationTypeDisabled"), "auth", "Microsoft Entra"),
        (
            refuses(400, "Token tenant differs.", code="Tenant provided in token does not match resource token"),
            "auth",
            "tenant",
        ),
        (refuses(400, code="content_filter"), "refusal", "Reword"),
        *(
            ([event(type="response.failed", response={"error": {"code": code, "message": "No."}})], kind, "")
            for code, kind in {
                "image_too_large": "request",
                "image_parse_error": "request",
                "data_residency_mismatch": "request",
                "image_content_policy_violation": "refusal",
            }.items()
        ),
    ],
)
async def test_an_error_whose_status_misleads_is_sorted_by_its_code_and_names_its_remedy(wire, response, kind, advice):
    error = await failure(wire(response, spec="openai:m"))
    assert (error.kind, error.transient) == (kind, kind in ("rate", "transport"))
    assert advice in str(error).rpartition(". ")[2]


async def test_a_request_larger_than_a_minutes_tokens_leads_to_compaction(wire):
    session = Agent(wire(says("word " * 4000), refuses(429, TOO_LARGE), says("Summary."), says("Done."))).session()
    await session.run("One")
    assert (await session.run("Two")).status == "completed"
    assert len(json.dumps(wire.bodies[-1])) < len(json.dumps(wire.bodies[1])) / 2


async def test_a_server_that_is_not_listening():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        error = await failure(Model("vllm:m", base_url=f"http://127.0.0.1:{reserved.getsockname()[1]}/v1", retries=0))
    assert (error.kind, "Start the server" in str(error)) == ("transport", True)


@pytest.mark.slow
async def test_silence_is_retried_and_a_stream_that_is_slow_but_alive_is_not(wire, waits):
    slow = [piece for letter in "slowly" for piece in (0.25, delta(content=letter))]
    model = wire([delta(content="Ha"), None], [*slow, DONE], timeout=1, retries=1)
    assert ((await model.complete("go")).text, len(wire.bodies)) == ("slowly", 2)


async def test_a_retry_takes_back_the_text_of_the_failed_attempt_and_counts_its_tokens(wire, waits):
    broken = [*says("Half", input=7)[1::-1], event(error={"code": 502})]
    events = [event async for event in Agent(wire(broken, refuses(429), says("Whole"), retries=2)).stream("go")]
    assert [getattr(event, "text", "<reset>") for event in events if not event.seq] == ["Half", "<reset>", "Whole"]
    result = events[-1].result
    assert (result.output, result.steps, result.usage.input_tokens) == ("Whole", 3, 8)


async def test_waits_grow_with_jitter_up_to_a_cap(wire, waits):
    await failure(wire(*(refuses(503) for _ in range(8)), retries=7))
    assert all(0.75 * most <= wait < most for wait, most in zip(waits, [0.5, 1, 2, 4, 8, 8, 8], strict=True))


@pytest.mark.parametrize(
    ("headers", "error", "seconds"),
    [
        ({"Retry-After": "7"}, {}, 7),
        ({"Retry-After": "7", "retry-after-ms": "1500"}, {}, 1.5),
        ({"Retry-After": formatdate(0, usegmt=True)}, {}, 0),
        ({"Retry-After": "soon"}, {"details": [{"retryDelay": "34.4s"}]}, 34.4),
    ],
)
async def test_the_wait_that_a_server_asks_for_is_kept(wire, waits, headers, error, seconds):
    await wire(refuses(429, headers=headers, **error), says("Hi"), retries=1).complete("go")
    assert seconds <= waits[0] <= seconds * 1.1


@pytest.mark.parametrize(
    ("status", "headers"), [(401, {}), (429, {"retry-after-ms": "274579000"}), (500, {"x-should-retry": "false"})]
)
async def test_what_will_not_pass_soon_stops_the_run_at_once_and_it_can_go_on(wire, status, headers):
    session = Agent(wire(refuses(status, headers=headers), says("Back."), retries=2)).session()
    result = await session.run("go")
    assert (result.status, len(wire.bodies), "274,579 seconds" in result.error) == ("failed", 1, status == 429)
    assert (await session.resume()).output == "Back."


@pytest.mark.parametrize(("status", "tries"), [(429, 1), (401, 1), (503, 2)])
async def test_the_fallback_answers_and_a_model_that_is_down_is_left_alone_for_a_while(wire, waits, status, tries):
    spare = wire(*(refuses(status) for _ in range(tries)), says("One."), says("Two."), spec="groq:spare")
    session = Agent(wire(retries=1, fallback=spare)).session()

    assert [(await session.run("go")).output for _ in range(2)] == ["One.", "Two."]
    models = [event.model for event in await of_type(session, "model.started")]
    assert models == ["openai-chat:m"] * tries + ["groq:spare"] * 2


async def test_when_every_model_fails_the_error_names_them_all(wire):
    error = await failure(wire(refuses(401), refuses(503, "Down"), fallback=[wire(spec="groq:spare")]))
    assert str(error).endswith("Down. Try again in a moment. openai-chat:m failed too (auth).")


async def test_a_busy_model_gets_its_retries_once_the_fallback_has_failed(wire, waits):
    model = wire(
        refuses(429, headers={"Retry-After": "9"}), refuses(401), says("Hi"), retries=1, fallback=wire(spec="groq:x")
    )
    assert ((await model.complete("go")).model, len(waits)) == ("openai-chat:m", 1)


async def test_a_server_that_does_not_read_the_request_is_not_waited_for():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        model = Model("vllm:m", base_url=f"http://127.0.0.1:{deaf.getsockname()[1]}", retries=0, timeout=0.3)
        with pytest.raises(ModelError, match="did not answer in time"):
            await model.complete("go", files=[b"%PDF-" + bytes(20_000_000)])


async def test_a_key_is_hidden_wherever_it_was_given_and_however_it_is_quoted(wire):
    error = await failure(wire(refuses(401, f"Bearer%20{KEY} query-key-1"), base_url=f"{wire.url}?key=query-key-1"))
    assert "401: Bearer%20[redacted] [redacted]." in str(error)


async def test_a_field_is_not_given_up_for_an_error_that_only_mentions_it(wire):
    model = wire(*(refuses(400, "Bad: stream_options, messages") for _ in range(2)), says("Hi"))
    await failure(model)
    await model.complete("go")
    assert "stream_options" in wire.bodies[-1]


async def test_a_refusal_is_not_taken_to_another_model(wire):
    error = await failure(wire([delta("content_filter")], fallback=wire(spec="groq:spare")))
    assert (error.kind, len(wire.bodies)) == ("refusal", 1)


async def test_attempts_stop_at_the_budget(wire):
    model = wire(*(refuses(503, headers=NOW) for _ in range(9)), retries=8)
    assert ((await Agent(model, budget=Budget(steps=3)).run("go")).status, len(wire.bodies)) == ("limit", 3)


async def test_a_field_that_we_can_do_without_is_dropped_once_the_server_refuses_it(wire):
    model = wire(refuses(422, "stream_options: Extra inputs are not permitted"), says("One."), says("Two."))
    first, second = await Agent(model).run("go"), await model.complete("go")
    assert (first.steps, second.repairs) == (2, ("The server refuses stream_options, so it was left out.",))
    assert ["stream_options" in body for body in wire.bodies] == [True, False, False]


async def test_the_proxy_of_the_environment_is_used_unless_the_host_is_exempt(wire, monkeypatch):
    monkeypatch.setenv("http_proxy", wire.url.removeprefix("http://"))
    monkeypatch.setenv("no_proxy", "direct.test")
    await wire(says("Hi"), base_url="http://models.test/v1").complete("go")
    assert (wire.headers[0]["Host"], proxy_for(URL("http://direct.test"))) == ("models.test", None)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
async def test_a_private_certificate_authority_is_trusted_only_when_it_is_named(tmp_path, monkeypatch, variable):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    wire = await Wire().start(ssl_context=context)
    try:
        assert "SSL_CERT_FILE" in str(await failure(wire()))
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
        assert (await wire(says("Hi")).complete("go")).text == "Hi"
    finally:
        await wire.stop()


async def test_the_wire_log_has_the_raw_exchange_and_no_key(wire, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "shop-0123456789")
    denied = web.Response(status=500, text=f"Who is {KEY}?", headers=NOW | {"Set-Cookie": "id=crumb"})
    log = tmp_path / "wire.jsonl"
    model = wire(
        denied, says("Hi"), base_url=f"{wire.url}?key=query", headers={"X-Team": "blue"}, wire_log=log, retries=1
    )

    await model.complete("Use shop-0123456789")

    entries = [json.loads(line) for line in log.read_text().splitlines()]
    assert [entry.get("status") for entry in entries] == [None, 500, None, 200]
    assert json.loads(entries[0]["body"])["messages"] == [{"role": "user", "content": "Use [redacted]"}]
    assert (entries[3]["body"], log.stat().st_mode & 0o777) == ("".join(says("Hi")), 0o600)
    assert [word for word in (KEY, "query", "blue", "crumb") if word in log.read_text()] == []
