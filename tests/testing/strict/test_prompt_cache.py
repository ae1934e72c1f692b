"""With `count_tokens`, usage follows the size of a request and each service's prompt cache."""

import pytest

from tests.support.strict_requests import PNG, USER, encoded, send, send_to_claude
from tests.testing.strict.bedrock.test_converse import POINT, SONNET, converse, said
from tests.testing.strict.test_rules import anthropic, chat, gemini, responses
from tierline.core.messages import FILE_TOKENS, Reply, Usage
from tierline.testing import StrictProvider

LONG = "word " * 1600  # 2,000 tokens.
MARK = {"cache_control": {"type": "ephemeral"}}


def counting(provider):
    return StrictProvider(lambda history: "ok", provider=provider, count_tokens=True)


def thousands(*counts):
    return tuple(round(count / 1000) for count in counts)


def claude_cache(server, model="claude-sonnet-5-5", **fields):
    """The thousands of tokens that were read and written."""
    usage = send_to_claude(server, model, **fields).body["usage"]
    return thousands(usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"])


def test_usage_is_counted_only_when_asked_for_and_not_scripted():
    def input_tokens(turn, **options):
        with StrictProvider(turn, protocol="anthropic", **options) as server:
            return send_to_claude(server, "strict", system=LONG).body["usage"]["input_tokens"]

    assert (input_tokens("ok"), input_tokens(Reply("ok", usage=Usage(7, 1)), count_tokens=True)) == (10, 7)
    assert 2000 <= input_tokens("ok", count_tokens=True) < 2050


def test_a_file_counts_the_same_whatever_its_size():
    source = {"type": "base64", "media_type": "image/png", "data": encoded(PNG + bytes(100_000))}
    with counting("anthropic") as server:
        usage = send_to_claude(server, "m", [USER | {"content": [{"type": "image", "source": source}]}]).body["usage"]
    assert FILE_TOKENS <= usage["input_tokens"] < FILE_TOKENS + 50


@pytest.mark.parametrize(
    ("fields", "caches"),
    [
        ({"system": LONG}, [(0, 0), (0, 0)]),
        ({"system": LONG} | MARK, [(0, 2), (0, 2)]),
        ({"system": [{"type": "text", "text": LONG} | MARK]} | MARK, [(0, 2), (2, 0)]),
        ({"system": [{"type": "text", "text": LONG} | MARK], "model": "claude-haiku-4-5"}, [(0, 0), (0, 0)]),
    ],
)
def test_conversations_with_claude_share_only_a_long_enough_prefix_that_ends_at_a_breakpoint(fields, caches):
    with counting("anthropic") as server:
        assert [claude_cache(server, messages=[USER | {"content": goal}], **fields) for goal in "ab"] == caches


@pytest.mark.parametrize(
    ("changes", "cache"),
    [({}, (4, 0)), ({"output_config": {"effort": "low"}}, (2, 2)), ({"tools": anthropic.tools("a")}, (0, 4))],
)
def test_a_change_loses_the_cache_from_its_place_on(changes, cache):
    fields = {"system": [{"type": "text", "text": LONG} | MARK], "messages": [USER | {"content": LONG}]} | MARK
    with counting("anthropic") as server:
        claude_cache(server, **fields)
        assert claude_cache(server, **fields | changes) == cache


@pytest.mark.parametrize(
    ("provider", "calls", "read"), [("bedrock-anthropic", 9, 2), ("bedrock-anthropic", 10, 0), ("anthropic", 30, 2)]
)
def test_a_breakpoint_looks_back_twenty_positions_and_only_bedrock_counts_each_call(provider, calls, read):
    ids = [f"c{number}" for number in range(calls)]
    later = [USER, *anthropic.calls(*ids), *anthropic.results(*ids)]
    with counting(provider) as server:
        claude_cache(server, system=LONG, **MARK)
        assert claude_cache(server, system=LONG, messages=later, **MARK)[0] == read


def test_converse_caches_up_to_a_cache_point():
    with counting("bedrock-converse") as server:
        answers = [converse(server, SONNET, system=[{"text": LONG}, POINT], **said({"text": goal})) for goal in "ab"]
    usages = [answer.body["usage"] for answer in answers]
    assert [thousands(one["cacheReadInputTokens"], one["cacheWriteInputTokens"]) for one in usages] == [(0, 2), (2, 0)]


@pytest.mark.parametrize(
    ("model", "as_message", "cached"),
    [("gpt-6.2-sol", False, 0), ("gpt-6.2-sol", True, 1920), ("gpt-5.5", False, 1920)],
)
def test_openai_caches_any_prefix_but_not_the_instructions_field_of_its_newest_models(model, as_message, cached):
    def cached_tokens(goal):
        leading = [{"role": "developer", "content": LONG}] if as_message else []
        body = {"model": model, "input": [*leading, USER | {"content": goal}]}
        usage = send(server, "/responses", body if as_message else body | {"instructions": LONG}).body["usage"]
        assert usage["input_tokens"] >= 2000
        return usage["input_tokens_details"]["cached_tokens"]

    with counting("openai") as server:
        assert [cached_tokens(goal) for goal in "ab"] == [0, cached]


@pytest.mark.parametrize(
    ("protocol", "wire", "words"),
    [
        ("chat", chat, "maximum context length is 100 tokens"),
        ("responses", responses, "exceeds the context window"),
        ("anthropic", anthropic, "tokens > 100 maximum"),
        ("gemini", gemini, "exceeds the maximum number of tokens allowed (100)"),
    ],
)
def test_a_request_longer_than_the_window_is_refused_in_the_services_words(protocol, wire, words):
    with StrictProvider("ok", protocol=protocol, window=100) as server:
        short, long = (send(server, wire.path.format("m"), wire.body([wire.user] * count, "m")) for count in (1, 50))
    assert (short.status, long.status, server.rejections) == (200, 400, [long.body["error"]["message"]])
    assert words in server.rejections[0]


def test_converse_refuses_a_request_longer_than_the_window():
    with StrictProvider("ok", protocol="converse", window=100) as server:
        assert converse(server, SONNET, system=[{"text": LONG}]).body == {
            "message": "Input is too long for requested model."
        }
