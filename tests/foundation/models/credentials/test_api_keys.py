"""Keys, key functions and headers. The clouds' own credentials are in test_clouds.py."""

import asyncio
import itertools
import threading

import pytest

from tests.support.wire import DONE, KEY, delta, fragment, refuses, says
from tierline import Agent, Model, ModelError, tool
from tierline.foundation.models.providers.account import ProviderAccount
from tierline.foundation.models.providers.catalogue import ProviderCatalogue
from tierline.foundation.models.settings import ModelSettings

JWT = "eyJhbGciOiJSUzI1NiJ9.e30.c2lnbmF0dXJl"


def account(provider, base_url=None, api_key=None, **settings):
    return ProviderAccount(
        provider, ProviderCatalogue().entries[provider], ModelSettings(**settings), base_url, api_key
    )


async def failure(model):
    with pytest.raises(ModelError) as raised:
        await model.complete("go")
    return raised.value


def raising(error):
    def key():
        raise error

    return key


@pytest.mark.parametrize("kind", ["sync", "async", "awaitable"])
async def test_a_key_function_is_asked_before_each_attempt(wire, kind):
    keys = (f" key-{number}\n" for number in itertools.count())

    async def fetch():
        return next(keys)

    function = {"sync": lambda: next(keys), "async": fetch, "awaitable": lambda: fetch()}[kind]
    await wire(refuses(503, headers={"Retry-After": "0"}), says("Hi"), api_key=function, retries=1).complete("go")
    assert [headers["Authorization"] for headers in wire.headers] == ["Bearer key-0", "Bearer key-1"]


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (raising(KeyError("vault")), "auth", "failed (KeyError: 'vault')"),
        (raising(ValueError("Bad: sk-9aB8cD7eF6gH5iJ4kL3mN2oP")), "auth", "Bad: [redacted]"),
        (raising(ConnectionRefusedError("No vault")), "transport", "No vault"),
        (raising(TimeoutError("Slow vault")), "transport", "Slow vault"),
        (lambda: None, "auth", "returned NoneType"),
        (lambda: " ", "auth", "empty"),
        (lambda: "a\r\nX: y", "auth", "HTTP forbids"),
    ],
)
async def test_a_key_function_that_fails_costs_no_request(wire, function, kind, words):
    error = await failure(wire(api_key=function))
    assert (error.kind, words in str(error), "api_key" in str(error), wire.bodies) == (kind, True, True, [])


async def test_a_key_function_that_blocks_holds_up_neither_the_loop_nor_the_run(wire):
    released = threading.Event()
    error = await failure(wire(api_key=released.wait, timeout=0.05))
    released.set()
    assert (error.kind, "did not return in 0.05 seconds" in str(error)) == ("transport", True)


def test_a_key_that_is_neither_text_nor_a_function_is_refused():
    with pytest.raises(ValueError, match="api_key must be text, or a function"):
        Model("openai:m", api_key=b"key")


async def test_a_functions_key_stays_out_of_the_error_and_the_wire_log_even_if_it_is_short(wire, tmp_path):
    error = await failure(wire(refuses(401, "Not short-key."), api_key=lambda: "short-key", wire_log=tmp_path / "log"))
    assert str(error).endswith("Not [redacted]. Check the key that the api_key function returns.")
    assert "short-key" not in (tmp_path / "log").read_text()


async def test_a_key_that_a_function_returns_during_a_run_stays_out_of_its_journal(wire):
    @tool(effect="read")
    def debug() -> str:
        """Show the last request's headers."""
        return wire.headers[-1]["Authorization"]

    calls = [fragment("{}", "debug", id="a", index=0), delta("tool_calls"), DONE]
    session = Agent(wire(calls, says("Done."), api_key=lambda: "first-seen-in-the-run"), tools=[debug]).session()
    await session.run("go")
    assert ("Bearer [redacted]" in (journal := repr(await session.events())), "first-seen" in journal) == (True, False)


async def test_whose_rate_limit_it_is_goes_by_the_server_and_the_key():
    accounts = [account("groq", None, KEY), account("groq", None, lambda: KEY), account("groq", None, "other")]
    accounts.append(account("groq", "https://b.test", KEY))
    credentials = await asyncio.gather(*(one.credential() for one in accounts))
    identities = [credential.identity for credential in credentials]
    assert ([identities.index(identity) for identity in identities], KEY in repr(credentials)) == ([0, 0, 2, 3], False)


@pytest.mark.parametrize(("key", "headers"), [(JWT, {"authorization": f"Bearer {JWT}"}), (KEY, {"api-key": KEY})])
async def test_azure_gets_a_functions_entra_token_as_a_bearer_token_and_its_key_as_a_key(key, headers):
    assert (await account("azure", "https://a.test", lambda: key).credential()).headers == headers


async def test_the_users_headers_win_over_the_protocols_but_betas_are_joined(wire):
    wire.responses.append({})
    endpoint = account("anthropic", wire.url, headers={"Anthropic-Beta": "b, c", "Anthropic-Version": "1"}).endpoint("")
    await endpoint.post(b"{}", lambda data: True, headers={"anthropic-beta": "a,b", "anthropic-version": "2", "X": "y"})
    sent = wire.headers[0]
    assert (sent.getall("anthropic-beta"), sent.getall("anthropic-version"), sent["x"]) == (["a,b,c"], ["1"], "y")


async def test_a_gateway_that_is_set_up_for_anthropics_sdk_gets_its_token_and_headers(wire, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", wire.url)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Team: a: b\nnothing\nX-Gateway-Key: gate-0123456789\nX-Own: 1")
    options = {"spec": "anthropic:m", "api_key": None, "headers": {"x-own": "2"}}
    error = await failure(wire(refuses(401, f"{KEY} gate-0123456789"), **options))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "k")
    await failure(wire(refuses(401), **options))

    sent = [[sent.get(name) for name in ("Authorization", "x-api-key", "X-Team", "X-Own")] for sent in wire.headers]
    assert sent == [[f"Bearer {KEY}", None, "a: b", "2"], [None, "k", "a: b", "2"]]
    assert str(error).endswith("[redacted] [redacted]. Check the API key (ANTHROPIC_AUTH_TOKEN).")


@pytest.mark.parametrize(("options", "seconds"), [({}, "1200"), ({"timeout": 30}, "1200"), ({"timeout": 3000}, "3000")])
async def test_gemini_is_told_how_long_it_may_take(wire, options, seconds):
    await failure(wire(refuses(404), spec="gemini:m", **options))
    assert wire.headers[0]["X-Server-Timeout"] == seconds


async def test_a_providers_timeout_holds_unless_the_user_gives_one(wire):
    hasty = {"providers": {"openai-chat": {"timeout": 0.01}}}
    assert "did not answer in time" in str(await failure(wire([None], **hasty)))
    wire.responses.clear()
    assert (await wire([0.05, *says("Hi")], timeout=300, **hasty).complete("go")).text == "Hi"


async def test_the_environments_headers_reach_no_other_server_and_replace_no_given_key(wire, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Team: a\nX-Api-Key: gate-0123456789")
    for url in ("https://gateway.test", wire.url):
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        await failure(wire(refuses(401), spec="anthropic:m"))
    assert [(sent.get("X-Team"), sent["x-api-key"]) for sent in wire.headers] == [(None, KEY), ("a", KEY)]
