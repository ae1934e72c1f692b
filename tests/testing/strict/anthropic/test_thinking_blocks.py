"""Claude's newest models think unasked, and bind that thinking to all that came before it."""

import pytest

from tests.support.strict_requests import KEYS, USER, assert_refusal, send_to_claude
from tierline.core.messages import Reply
from tierline.testing import StrictProvider, call

SONNET = "claude-sonnet-5-5"
BOUND = "The block is bound to a different conversation"
BETA = "thinking-binding-controls-2026-08-01"
TOOL = {"name": "stock", "input_schema": {"type": "object"}}
MARK = {"cache_control": {"type": "ephemeral"}}
SETTINGS = {"system": "Be brief.", "tools": [TOOL]}
DROP = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}


def calling():
    return StrictProvider(lambda history: call("stock"), provider="anthropic")


def after_rounds(server, count, model=SONNET, messages=(USER,), **fields):
    """The conversation after so many more calls and their results."""
    messages = list(messages)
    for _ in range(count):
        content = send_to_claude(server, model, messages, **SETTINGS | fields).body["content"]
        result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": "7"}
        messages += [{"role": "assistant", "content": content}, USER | {"content": [result]}]
    return messages


@pytest.mark.parametrize(
    ("model", "thinking", "reasoning", "shown"),
    [
        (SONNET, None, "", [""]),
        (SONNET, None, "Hm.", [""]),
        (SONNET, {"type": "adaptive", "display": "summarized"}, "Hm.", ["Hm."]),
        (SONNET, {"type": "between_tools"}, "", []),
        ("claude-opus-4-8", None, "Hm.", []),
        ("claude-sonnet-4-6", {"type": "adaptive"}, "Hm.", ["Hm."]),
        ("claude-sonnet-4-6", {"type": "adaptive", "display": "omitted"}, "Hm.", [""]),
        ("strict", None, "", []),
    ],
)
def test_a_model_thinks_and_shows_it_as_the_real_one_does(model, thinking, reasoning, shown):
    with StrictProvider(Reply("Hi", reasoning), provider="anthropic") as server:
        content = send_to_claude(server, model, **({"thinking": thinking} if thinking else {})).body["content"]
    assert [block["thinking"] for block in content if block.get("signature")] == shown


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({"system": "Be long."}, "The `system` prompt differs"),
        ({"tools": [TOOL, TOOL | {"name": "read_more"}]}, "The `tools` list differs"),
        ({"tools": [TOOL | {"description": "Counts."}]}, "The `tools` list differs"),
        ({"tools": [TOOL, TOOL | {"name": "later", "defer_loading": True}]}, None),
        ({"system": [{"type": "text", "text": "Be brief."} | MARK], "tools": [TOOL | MARK]} | MARK, None),
        ({"max_tokens": 99, "output_config": {"effort": "low"}, "tool_choice": {"type": "none"}}, None),
    ],
)
def test_thinking_is_bound_to_the_system_prompt_and_the_tools(changes, refusal):
    with calling() as server:
        send_to_claude(server, SONNET, after_rounds(server, 1), **SETTINGS | changes)
    assert_refusal(server, refusal)


@pytest.mark.parametrize(
    ("result", "change", "refusal"),
    [(2, {"content": "8"}, "messages.3.content.0"), (4, {"content": "8"}, None), (2, MARK, None)],
)
def test_thinking_is_bound_to_the_messages_before_it(result, change, refusal):
    with calling() as server:
        messages = after_rounds(server, 2)
        messages[result]["content"][0] |= change
        send_to_claude(server, SONNET, messages, **SETTINGS)
    assert_refusal(server, refusal)


@pytest.mark.parametrize(("left_out", "refusal"), [([1], None), ([5], None), ([1, 3, 5], None), ([3], "is missing")])
def test_the_oldest_the_newest_or_all_thinking_may_be_left_out_but_none_in_between(left_out, refusal):
    with calling() as server:
        messages = after_rounds(server, 3)
        for index in left_out:
            del messages[index]["content"][0]
        send_to_claude(server, SONNET, messages, **SETTINGS)
    assert_refusal(server, refusal)


def test_a_model_with_a_budget_needs_its_turn_to_begin_with_thinking():
    budget = {"thinking": {"type": "enabled", "budget_tokens": 2000}}
    with calling() as server:
        messages = after_rounds(server, 2, "claude-haiku-4-5", **budget)
        del messages[1]["content"][0]
        send_to_claude(server, "claude-haiku-4-5", messages, **SETTINGS | budget)
    assert_refusal(server, "Expected `thinking` or `redacted_thinking`, but found `tool_use`")


def test_an_older_model_does_not_bind_its_thinking():
    with calling() as server:
        messages = after_rounds(server, 1, "claude-sonnet-5")
        assert send_to_claude(server, "claude-sonnet-5", messages, system="Be long.").status == 200


def test_dropping_must_be_asked_for_again_and_spares_the_thinking_made_after_the_change():
    dropping = {"system": "Be long.", "thinking": DROP, "headers": KEYS | {"anthropic-beta": BETA}}
    with calling() as server:
        messages = after_rounds(server, 2, messages=after_rounds(server, 1), **dropping)
        dropped = send_to_claude(server, SONNET, messages, **SETTINGS | dropping).body["input_transformations"]
        send_to_claude(server, SONNET, messages, **SETTINGS | {"system": "Be long."})
    assert dropped == [
        {"type": "thinking_dropped", "path": "messages.1.content.0", "reason": "prefix_binding_mismatch"}
    ]
    assert_refusal(server, BOUND)


@pytest.mark.parametrize("field", ["thinking", "signature"])
def test_altered_thinking_is_refused_even_when_stale_thinking_is_dropped(field):
    dropping = {"thinking": DROP | {"display": "summarized"}, "headers": KEYS | {"anthropic-beta": BETA}}
    with calling() as server:
        messages = after_rounds(server, 1, **dropping)
        messages[1]["content"][0][field] += "AAAA"
        send_to_claude(server, SONNET, messages, **SETTINGS | dropping)
    assert server.rejections == ["messages.1.content.0: Invalid `signature` in `thinking` block"]


@pytest.mark.slow
def test_the_sdk_sees_the_refusal_and_recovers_by_dropping():
    import anthropic

    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    with calling() as server, anthropic.Anthropic(base_url=server.base_url, **options) as client:
        request = {"model": SONNET, "max_tokens": 99, "messages": after_rounds(server, 1), "tools": [TOOL]}
        with pytest.raises(anthropic.BadRequestError, match=BOUND):
            client.messages.create(**request)
        with client.beta.messages.stream(**request, thinking=DROP, betas=[BETA]) as stream:
            reply = stream.get_final_message()
    assert [change.type for change in reply.input_transformations] == ["thinking_dropped"]
    assert [block.type for block in reply.content] == ["thinking", "tool_use"]
