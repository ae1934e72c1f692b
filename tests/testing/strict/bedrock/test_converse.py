"""The strict provider speaks Bedrock's Converse: botocore reads what it sends, and it refuses what Bedrock refuses."""

import json
from contextlib import closing
from urllib.parse import quote

import pytest

from tests.support.strict_requests import PDF, PNG, assert_refusal, encoded, object_of, png, send
from tierline.core.errors import ModelError
from tierline.core.messages import Reply, Usage
from tierline.testing import StrictProvider, call

SONNET = "us.anthropic.claude-sonnet-5-5"
NOVA = "us.amazon.nova-micro-v1:0"
LLAMA = "us.meta.llama4-maverick-17b-instruct-v1:0"
TEXT = {"text": "go"}
POINT = {"cachePoint": {"type": "default"}}
BETA = "thinking-binding-controls-2026-08-01"


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def said(*blocks):
    return {"messages": [user(*blocks)]}


def tool(**fields):
    return {"toolSpec": {"name": "stock", "inputSchema": {"json": {"type": "object"}}} | fields}


def tools(*tools, **fields):
    return {"toolConfig": {"tools": list(tools)} | fields}


def returned(*content, id="a", beside=(), **fields):
    use = {"toolUse": {"toolUseId": id, "name": "stock", "input": {}}}
    result = {"toolResult": {"toolUseId": id, "content": list(content)} | fields}
    return {"messages": [user(TEXT), assistant(use), user(result, *beside)]}


def image(data=PNG):
    return {"image": {"format": "png", "source": {"bytes": encoded(data)}}}


def document(name="Report (1)", format="pdf"):
    return {"document": {"format": format, "name": name, "source": {"bytes": encoded(PDF)}}}


def extra(**fields):
    return {"additionalModelRequestFields": fields}


def answer(schema):
    structure = {"jsonSchema": {"schema": json.dumps(schema)}}
    return {"outputConfig": {"textFormat": {"type": "json_schema", "structure": structure}}}


def converse(server, model, **fields):
    return send(server, f"/model/{quote(model, safe='')}/converse", said(TEXT) | fields)


TOOLS = tools(tool())
MISSHAPEN = [
    {"stream": True},
    {"system": [{"text": ""}]},
    {"inferenceConfig": {"maxTokens": 0}},
    {"inferenceConfig": {"max_tokens": 9}},
    {"messages": [{"role": "user", "content": "go"}]},
    said(TEXT | POINT),
    said({"type": "text"}),
    said({"image": {"format": "png"}}),
    tools(),
    tools(tool(description="")),
    tools(tool(), toolChoice={"none": {}}),
]
CASES = [
    (NOVA, TOOLS | returned(TEXT, id="search:1", beside=[TEXT], status="error"), None),
    (NOVA, returned(TEXT), "The toolConfig field must be defined"),
    (NOVA, TOOLS | returned(), "toolResult is empty"),
    (NOVA, TOOLS | returned({"json": [1]}), "Provide a json object"),
    (NOVA, TOOLS | returned(TEXT, id="a" * 65), "length less than or equal to 64"),
    (NOVA, tools(tool(name="a" * 65)), "length less than or equal to 64"),
    (NOVA, tools(tool(name="gmail.send")), "regular expression pattern"),
    (NOVA, tools(tool(), toolChoice={"tool": {"name": "other"}}), "not among the tools"),
    (NOVA, {"inferenceConfig": {"temperature": 1.5}}, "less than or equal to 1"),
    (NOVA, said({"text": " "}), "is blank"),
    (NOVA, {"messages": [user(TEXT), user(TEXT)]}, "must alternate"),
    (NOVA, {"messages": [assistant(TEXT), user(TEXT)]}, "must start with a user message"),
    (SONNET, {"messages": [assistant(TEXT), user(TEXT)]}, None),
    (NOVA, {"messages": [user(TEXT), assistant(image()), user(TEXT)]}, "Only a user message"),
    (NOVA, said(document()), "A text block must be included"),
    (NOVA, said(TEXT, document("a.pdf")), "The document file name can only contain"),
    (NOVA, said(TEXT, document(), document()), "duplicate document names"),
    (NOVA, said(TEXT, *(document(name) for name in "abcdef")), "more than 5 documents"),
    (NOVA, said(*[image()] * 21), "more than 20 images"),
    (NOVA, said(image(png(8001))), "8000 pixels"),
    (NOVA, said(image(PNG[:20])), "Could not process image"),
    (SONNET, TOOLS | returned(TEXT, beside=[TEXT, document()]), "cannot be provided in the same turn"),
    (LLAMA, TOOLS | returned(TEXT, beside=[TEXT]), "cannot be provided in the same turn"),
    (LLAMA, tools(tool(), toolChoice={"any": {}}), "doesn't support the toolChoice.any field"),
    ("qwen.qwen3-vl-235b-a22b", TOOLS | returned(image()), "doesn't support the image field"),
    ("writer.palmyra-x5-v1:0", TOOLS | returned(TEXT, status="error"), "doesn't support the status field"),
    ("us.openai.gpt-6.2-sol", {"inferenceConfig": {"topP": 0.5}}, "doesn't support the topP field"),
    ("us.openai.gpt-6.2-sol", extra(reasoning={"effort": "none"}), "Unsupported value: 'none'"),
    ("openai.gpt-oss-120b-1:0", extra(reasoning_effort="none"), "must be one of"),
    (SONNET, tools(tool(), POINT) | said(TEXT, document(), POINT) | {"system": [TEXT, POINT]}, None),
    (SONNET, said(*[TEXT, POINT] * 5), "A maximum of 4 blocks"),
    (SONNET, said(POINT, TEXT), "nothing available to cache"),
    (SONNET, said(TEXT, document(format="txt"), POINT), "after this document block"),
    (NOVA, tools(tool(), POINT), "extraneous key [cachePoint]"),
    (LLAMA, said(TEXT, POINT), "did not allow prompt caching"),
    (SONNET, {"inferenceConfig": {"temperature": 0.5}}, "The model returned the following errors: `temperature`"),
    (SONNET, {"inferenceConfig": {"maxTokens": 128_001}}, "128001 > 128000"),
    (SONNET, extra(thinking={"type": "enabled", "budget_tokens": 2000}), '"thinking.type.enabled" is not supported'),
    (SONNET, extra(thinking={"type": "adaptive"}, output_config={"effort": "max"}), None),
    (SONNET, {"outputConfig": {"effort": "minimal"}}, "effort level 'minimal'"),
    (SONNET, tools(tool(), toolChoice={"any": {}}), '"any" are not supported'),
    (SONNET, tools(tool(), toolChoice={"auto": {}}) | extra(tool_choice={"type": "none"}), "conflicts"),
    (SONNET, TOOLS | returned(TEXT, id="search:1"), "is illegal"),
    (SONNET, answer(object_of(17, {"type": ["string", "null"]})), "union types"),
    (SONNET, extra(tools=[{"type": "web_search_20250305", "name": "web_search"}]), "is not supported for this model"),
    (f"arn:aws:bedrock:us-east-1:123456789012:inference-profile/{SONNET}", extra(top_k=5), "`top_k` is deprecated"),
]


def bedrock(server):
    import botocore.session
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": 1}, proxies={})
    keys = {"aws_access_key_id": "AKIDEXAMPLE", "aws_secret_access_key": "secret"}
    session = botocore.session.get_session()
    return closing(
        session.create_client("bedrock-runtime", "us-east-1", endpoint_url=server.base_url, config=config, **keys)
    )


@pytest.mark.parametrize(("model", "fields", "refusal"), CASES)
def test_each_rule_refuses_what_breaks_it_and_no_more(model, fields, refusal):
    with StrictProvider(lambda history: "ok", protocol="converse") as server:
        converse(server, model, **fields)
    assert_refusal(server, refusal)


@pytest.mark.slow
def test_it_refuses_the_shapes_that_botocore_refuses():
    from botocore.exceptions import ParamValidationError

    with StrictProvider("ok", protocol="converse") as server, bedrock(server) as client:
        for fields in MISSHAPEN:
            with pytest.raises(ParamValidationError):
                client.converse(modelId=NOVA, **said(TEXT) | fields)
            assert "failed to satisfy constraint" in converse(server, NOVA, **fields).body["message"]


def test_claudes_thinking_is_bound_here_too_and_the_beta_goes_in_the_body():
    thinking = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    with StrictProvider("One.", "Two.", protocol="converse") as server:
        reply = converse(server, SONNET).body["output"]["message"]
        later = {"messages": [user(TEXT, POINT), reply, user(TEXT)]}
        converse(server, SONNET, **later)
        converse(server, SONNET, **later, system=[TEXT], **extra(thinking=thinking, anthropic_beta=[BETA]))
        converse(server, SONNET, **later, system=[TEXT])
    assert_refusal(server, "bound to a different conversation")


def test_other_vendors_reasoning_has_no_signature():
    with StrictProvider(Reply("One.", "Hm."), "Two.", protocol="converse") as server:
        reply = converse(server, "us.deepseek.r1-v1:0").body["output"]["message"]
        converse(server, "us.deepseek.r1-v1:0", messages=[user(TEXT), reply, user(TEXT)])
    assert (reply["content"][0], server.rejections) == ({"reasoningContent": {"reasoningText": {"text": "Hm."}}}, [])


@pytest.mark.slow
def test_botocore_holds_a_signed_conversation_with_it():
    seen = []
    first = Reply("Looking.", "Count.", (call("stock", sku="Ä-17"),), Usage(100, 40, None, 60, 10))
    script = (first, lambda history: seen.extend(history) or "Seven.")
    picture = {"image": {"format": "png", "source": {"bytes": PNG}}}
    with StrictProvider(*script, protocol="converse", aws_secret_key="secret") as server, bedrock(server) as client:
        request = {"modelId": f"{SONNET}-v1:0", "messages": [user(TEXT, picture)]} | TOOLS
        whole = client.converse(**request)
        result = {"toolResult": {"toolUseId": "call_0_0", "content": [{"text": "7"}]}}
        request["messages"] += [whole["output"]["message"], user(result)]
        client.converse(**request)

    asked, reply, answered = seen
    assert (asked.files[0].data, reply.reasoning, reply.tool_calls[0].arguments) == (PNG, "Count.", {"sku": "Ä-17"})
    assert (answered.text, whole["stopReason"], server.paths[0]) == (
        "7",
        "tool_use",
        f"/model/{SONNET}-v1%3A0/converse",
    )
    assert whole["usage"] == {
        "inputTokens": 30,
        "outputTokens": 40,
        "totalTokens": 140,
        "cacheReadInputTokens": 60,
        "cacheWriteInputTokens": 10,
    }


@pytest.mark.slow
def test_botocore_reads_its_stream():
    first = Reply("Looking.", "Count.", (call("stock", a=1),))
    with StrictProvider(first, protocol="converse") as server, bedrock(server) as client:
        events = list(client.converse_stream(modelId="strict", **said(TEXT))["stream"])

    deltas = [event["contentBlockDelta"]["delta"] for event in events if "contentBlockDelta" in event]
    assert deltas[1]["reasoningContent"].pop("signature")
    assert deltas == [
        {"reasoningContent": {"text": "Count."}},
        {"reasoningContent": {}},
        {"text": "Looking."},
        {"toolUse": {"input": '{"a": 1}'}},
    ]
    others = [name for event in events for name in event if name not in ("contentBlockDelta", "contentBlockStop")]
    assert others == ["messageStart", "contentBlockStart", "messageStop", "metadata"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "raised", "code"),
    [
        (ModelError("Not now.", kind="rate"), "EventStreamError", "throttlingException"),
        (ModelError("Not now.", kind="transport"), "EventStreamError", "serviceUnavailableException"),
        (ModelError("Not now.", kind="rate", retry_after=1), "ThrottlingException", "ThrottlingException"),
        (ModelError("Not now.", kind="auth"), "AccessDeniedException", "AccessDeniedException"),
        (ModelError("Not now.", kind="overflow"), "ValidationException", "ValidationException"),
    ],
)
def test_botocore_reads_its_errors_from_a_frame_or_a_header(error, raised, code):
    def read():
        with closing(client.converse_stream(modelId=NOVA, **said(TEXT))["stream"]) as stream:
            list(stream)

    server = StrictProvider(error, protocol="converse")
    with server, bedrock(server) as client, pytest.raises(Exception, match="Not now") as caught:
        read()
    assert (type(caught.value).__name__, caught.value.response["Error"]["Code"]) == (raised, code)
