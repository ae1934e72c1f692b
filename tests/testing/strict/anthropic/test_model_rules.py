"""A known Claude model refuses the settings, schemas and images that the real one does."""

import pytest

from tests.support.strict_requests import KEYS, PNG, USER, assert_refusal, encoded, object_of, png, send_to_claude
from tierline.testing import StrictProvider

SONNET = "claude-sonnet-5-5"
HAIKU = "claude-haiku-4-5-20251001"
OBJECT = {"type": "object"}
STRING = {"type": "string"}
NULLABLE = {"anyOf": [STRING, {"type": "null"}]}
MARK = {"cache_control": {"type": "ephemeral"}}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
TEXT = {"type": "text", "text": "x"}
BUDGET = {"type": "enabled", "budget_tokens": 2000}
DROP = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
BETA = KEYS | {"anthropic-beta": "other-beta, thinking-binding-controls-2026-08-01"}


def tools(schema=OBJECT, count=1, **fields):
    return {"tools": [{"name": f"t{number}", "input_schema": schema} | fields for number in range(count)]}


def answer(schema):
    return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


def effort(level):
    return {"output_config": {"effort": level}}


def thinking(type, **fields):
    return {"thinking": {"type": type} | fields}


def image(data, media_type="image/png"):
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": encoded(data)}}


def said(*blocks):
    return {"messages": [USER | {"content": list(blocks)}]}


def returned(*blocks):
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "t0", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": list(blocks)}
    return {"messages": [USER, use, USER | {"content": [result]}]}


def defined(schema):
    return object_of(1, {"$ref": "#/$defs/A"}) | {"$defs": {"A": schema}}


CASES = [
    (SONNET, {"temperature": 0.5}, "`temperature` is deprecated"),
    ("claude-opus-4-7", {"top_p": 0.99}, "`top_p` is deprecated"),
    (HAIKU, {"temperature": 0.5}, None),
    (HAIKU, {"temperature": 0.5, "top_p": 0.5}, "cannot both be specified"),
    ("claude-sonnet-4-20250514", {"temperature": 0.5, "top_p": 0.5}, None),
    (HAIKU, {"top_k": 5, "thinking": BUDGET}, "`top_k` must be unset"),
    (SONNET, thinking("disabled"), 'Use "thinking.type.between_tools"'),
    (SONNET, thinking("between_tools"), None),
    (SONNET, thinking("between_tools", display="summarized"), "display: Extra inputs"),
    (SONNET, thinking("between_tools") | effort("xhigh"), "when thinking is disabled"),
    ("claude-opus-4-8", thinking("disabled") | effort("xhigh"), None),
    ("claude-sonnet-5-6", thinking("between_tools"), '"thinking.type.between_tools" is not supported'),
    ("claude-opus-5-5", thinking("disabled"), '"thinking.type.disabled" is not supported'),
    ("claude-haiku-5-5", thinking("disabled"), None),
    (SONNET, {"thinking": BUDGET}, '"thinking.type.enabled" is not supported'),
    ("claude-sonnet-4-6", {"thinking": BUDGET}, None),
    (HAIKU, thinking("adaptive"), "adaptive thinking is not supported"),
    (HAIKU, effort("high"), "does not support the effort parameter"),
    ("claude-opus-4-5", effort("max"), "effort level 'max'"),
    ("claude-sonnet-4-6", effort("xhigh"), "effort level 'xhigh'"),
    (SONNET, effort("minimal"), "effort level 'minimal'"),
    (SONNET, thinking("adaptive", display="summarized") | effort("max"), None),
    (SONNET, thinking("adaptive", **DROP), "block_binding: Extra inputs"),
    (SONNET, thinking("adaptive", **DROP) | {"headers": BETA}, None),
    (SONNET, thinking("between_tools", **DROP) | {"headers": BETA}, "block_binding: Extra inputs"),
    (SONNET, tools() | {"tool_choice": {"type": "any"}}, 'type "tool" and "any" are not supported'),
    ("claude-sonnet-5", tools() | {"tool_choice": {"type": "tool", "name": "t0"}}, None),
    (SONNET, {"max_tokens": 128_000}, None),
    (SONNET, {"max_tokens": 128_001}, "128001 > 128000"),
    (HAIKU, {"max_tokens": 64_001}, "64001 > 64000"),
    ("us.anthropic.claude-haiku-4-5-20251001-v1:0", thinking("adaptive"), "adaptive thinking is not supported"),
    ("claude-haiku-4-5@20251001", thinking("adaptive"), "adaptive thinking is not supported"),
    (SONNET, tools(OBJECT | {"properties": {"filter[id]": STRING}}), "Property keys should match pattern"),
    (SONNET, tools(OBJECT | {"properties": {"a" * 65: STRING}}), "Property keys should match pattern"),
    (SONNET, tools(OBJECT | {"properties": {"filter.id-2": NULLABLE}}), None),
    (SONNET, tools(OBJECT | {"anyOf": [OBJECT]}), "does not support oneOf, allOf, or anyOf at the top level"),
    (SONNET, answer(object_of(16, NULLABLE)), None),
    (SONNET, answer(object_of(17, NULLABLE)), "too many parameters with union types (17"),
    (SONNET, answer(object_of(9, NULLABLE)) | tools(object_of(9, NULLABLE), strict=True), "union types (18"),
    (SONNET, answer(defined(object_of(17, NULLABLE))), None),
    ("claude-sonnet-5-6", answer(object_of(17, NULLABLE)), None),
    (SONNET, answer(object_of(24, STRING, required=False)), None),
    (SONNET, answer(object_of(25, STRING, required=False)), "too many optional parameters (25)"),
    (SONNET, tools(object_of(1, STRING), count=21, strict=True), "Too many strict tools (21)"),
    (SONNET, answer(defined(object_of(65, NULLABLE))), "Schema is too complex for compilation"),
    (SONNET, answer(object_of(201, STRING)), "The compiled grammar is too large"),
    (SONNET, answer(defined(object_of(1, {"$ref": "#/$defs/A"}))), "Circular reference"),
    ("claude-sonnet-4-0", answer(object_of(1, STRING)), "does not support output format"),
    (SONNET, tools(count=3, **MARK) | MARK, None),
    (SONNET, tools(count=3, **MARK) | returned(TEXT | MARK) | MARK, "A maximum of 4 blocks with cache_control"),
    (SONNET, tools(**HOUR) | MARK, None),
    (SONNET, tools(**MARK) | HOUR, "must not come after"),
    (SONNET, said(image(png(8000))), None),
    (SONNET, said(image(png(8001))), "exceed max allowed size: 8000 pixels"),
    (SONNET, returned(image(png(1, 8001))), "messages.2.content.0.tool_result.content.0.image.source.base64.data"),
    (SONNET, said(image(png(2001)), *[image(PNG)] * 19), None),
    (SONNET, said(image(png(2001)), *[image(PNG)] * 20), "many-image requests: 2000 pixels"),
    (HAIKU, said(*[image(PNG)] * 101), "101 images > 100"),
    (SONNET, said(*[image(PNG)] * 101), None),
    (SONNET, said(*[image(PNG)] * 601), "601 images > 600"),
    (SONNET, returned(image(PNG[:20])), "Could not process image"),
    (SONNET, returned(image(PNG, "image/jpeg")), "does not match the provided media type"),
    (SONNET, returned(image(PNG, "image/bmp")), "media_type: Input should be"),
]


@pytest.mark.parametrize(("model", "fields", "refusal"), CASES)
def test_each_rule_refuses_what_breaks_it_and_no_more(model, fields, refusal):
    with StrictProvider(lambda history: "ok", provider="anthropic") as server:
        status = send_to_claude(server, model, **fields).status
    assert_refusal(server, refusal)
    assert status == (400 if refusal else 200)


def test_an_unknown_model_is_held_to_none_of_these_rules():
    fields = tools(OBJECT | {"properties": {"filter[id]": STRING}}) | said(image(PNG[:20])) | effort("minimal")
    with StrictProvider("ok", protocol="anthropic") as server:
        assert send_to_claude(server, "strict", temperature=0.5, top_p=0.5, **fields).status == 200


@pytest.mark.parametrize(
    ("provider", "megabytes", "refusal"),
    [("anthropic", 4, None), ("anthropic", 8, "exceeds 10 MB"), ("bedrock-anthropic", 4, "exceeds 5 MB")],
)
def test_an_image_is_measured_in_base64_against_the_limit_of_its_host(provider, megabytes, refusal):
    with StrictProvider("ok", provider=provider) as server:
        send_to_claude(server, SONNET, **said(image(PNG + bytes(megabytes * 2**20))))
    assert_refusal(server, refusal)


def test_a_request_that_is_too_large_gets_413():
    with StrictProvider("ok", provider="anthropic") as server:
        refused = send_to_claude(server, SONNET, system="x" * 32 * 2**20)
    assert (refused.status, refused.body["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    ("provider", "model", "fields", "refusal"),
    [
        ("azure-anthropic", SONNET, {"headers": BETA}, "for the `anthropic-beta` header"),
        ("bedrock-anthropic", f"anthropic.{SONNET}", thinking("adaptive", **DROP) | {"headers": BETA}, None),
        ("bedrock-anthropic", "anthropic.claude-opus-5-6", answer(object_of(17, NULLABLE)), "union types"),
    ],
)
def test_a_cloud_has_rules_of_its_own(provider, model, fields, refusal):
    with StrictProvider("ok", provider=provider) as server:
        send_to_claude(server, model, **fields)
    assert_refusal(server, refusal)
