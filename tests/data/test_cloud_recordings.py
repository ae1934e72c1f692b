"""Real exchanges with Bedrock, Vertex AI and providers' own tools, against what the official SDKs make of them."""

import base64
import json
from pathlib import Path

import pytest
from aiohttp import web

from tierline import ModelError
from tierline.core.messages import ModelStreamHandler, Request, UserMessage

SPECS = {"converse": "bedrock-converse:m", "anthropic": "anthropic:m", "gemini": "gemini:m", "openai": "openai:m"}


def load(config):
    path = Path(config.getoption("data")) / "recordings" / "clouds-and-server-tools.jsonl"
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def pytest_generate_tests(metafunc):
    """A test takes the recordings of the protocol that its parameter is named after."""
    for protocol in SPECS.keys() & set(metafunc.fixturenames):
        cases = [case for case in load(metafunc.config) if case["protocol"] == protocol]
        assert cases
        metafunc.parametrize(protocol, cases, ids=[f"{Path(c['source']).stem}-{c['exchange']}" for c in cases])


def body_of(case):
    return base64.b64decode(case["base64"]) if case.get("base64") else case["text"].encode()


def response(case):
    headers = {"Content-Type": case["content_type"]} | ({"x-amzn-errortype": t} if (t := case["error_type"]) else {})
    return web.Response(body=body_of(case), status=case["status"], headers=headers)


async def read(wire, case):
    model = wire(response(case), spec=SPECS[case["protocol"]])
    return await model.reply(Request([UserMessage("go")]), ModelStreamHandler())


def events(case):
    text = case["text"]
    lines = [line[5:] for line in text.splitlines() if line.startswith("data:") and "[DONE]" not in line]
    return [json.loads(line) for line in lines or [text]]


def botocore_events(case):
    """The stream as botocore parses it. A reply that is not streamed is put in the same form."""
    import botocore.session
    from botocore.eventstream import EventStream
    from botocore.parsers import EventStreamJSONParser, RestJSONParser

    service = botocore.session.get_session().get_service_model("bedrock-runtime")
    if "eventstream" in case["content_type"]:
        shape = service.operation_model("ConverseStream").output_shape.members["stream"]
        raw = type("Raw", (), {"stream": lambda self: [body_of(case)]})()
        return list(EventStream(raw, shape, EventStreamJSONParser(), "ConverseStream"))
    raw = {"body": body_of(case), "headers": {}, "status_code": 200}
    whole = RestJSONParser().parse(raw, service.operation_model("Converse").output_shape)
    parsed = []
    for block in whole["output"]["message"]["content"]:
        if use := block.get("toolUse"):
            parsed.append({"contentBlockStart": {"start": block}})
            block = {"toolUse": {"input": json.dumps(use["input"])}}
        if signed := block.get("reasoningContent", {}).get("reasoningText"):
            block = {"reasoningContent": signed}
        parsed.append({"contentBlockDelta": {"delta": block}})
    return [*parsed, {"messageStop": whole}, {"metadata": whole}]


async def test_converse_is_read_as_botocore_reads_it(wire, converse):
    if converse["status"] != 200:
        with pytest.raises(ModelError, match="model identifier is invalid") as raised:
            await read(wire, converse)
        assert (raised.value.kind, raised.value.status) == ("request", 400)
        return
    parsed = botocore_events(converse)
    stop, metadata = (next(event[name] for event in parsed if name in event) for name in ("messageStop", "metadata"))
    reply = await read(wire, converse)

    deltas = [event["contentBlockDelta"]["delta"] for event in parsed if "contentBlockDelta" in event]
    thoughts = [delta["reasoningContent"] for delta in deltas if "reasoningContent" in delta]
    uses = [event["contentBlockStart"]["start"]["toolUse"] for event in parsed if "contentBlockStart" in event]
    arguments = "".join(delta["toolUse"]["input"] for delta in deltas if "toolUse" in delta)
    text = "".join(delta.get("text", "") for delta in deltas)
    reasoning = "".join(thought.get("text", "") for thought in thoughts)
    if text.lstrip().startswith("<thinking>"):  # Nova writes its thinking in the text, and we move it.
        reasoning, _, text = text.replace("<thinking>", "").partition("</thinking>")
    assert (reply.text.strip(), reply.reasoning.strip()) == (text.strip(), reasoning.strip())
    assert [(made.id, made.name) for made in reply.tool_calls] == [(use["toolUseId"], use["name"]) for use in uses]
    assert [made.arguments for made in reply.tool_calls] == ([json.loads(arguments)] if uses else [])
    assert reply.stop == ("length" if stop["stopReason"] == "max_tokens" else "end")
    assert reply.usage.input_tokens + reply.usage.output_tokens == metadata["usage"]["totalTokens"]
    assert reply.usage.cache_read_tokens == metadata["usage"].get("cacheReadInputTokens", 0)
    kept = json.dumps([part.fields for part in reply.parts])
    opaque = [t.get("signature") or base64.b64encode(t.get("redactedContent", b"")).decode() for t in thoughts]
    assert [token for token in opaque if token not in kept] == []


def anthropic_message(case):
    import httpx2
    from anthropic import Anthropic

    served = httpx2.Response(200, content=body_of(case), headers={"content-type": case["content_type"]})
    client = Anthropic(api_key="none", http_client=httpx2.Client(transport=httpx2.MockTransport(lambda _: served)))
    asked = {"model": "m", "max_tokens": 1, "messages": []}
    with client:
        if "json" in case["content_type"]:
            return client.messages.create(**asked)
        with client.messages.stream(**asked) as stream:
            return stream.get_final_message()


async def test_anthropics_server_tools_are_read_as_its_sdk_reads_them(wire, anthropic):
    message, reply = anthropic_message(anthropic), await read(wire, anthropic)
    texts = [block for block in message.content if block.type == "text"]
    inputs = {block.id: block.input for block in message.content if block.type == "server_tool_use"}
    results = [block.tool_use_id for block in message.content if block.type.endswith("_tool_result")]
    assert (reply.text, reply.tool_calls) == ("".join(block.text for block in texts), ())
    assert [use.arguments for use in reply.server_tool_calls] == [inputs.get(id, {}) for id in results] != []
    assert all(
        use.result and use.name in ("web_search", "web_fetch", "code_execution") for use in reply.server_tool_calls
    )
    assert [(cited.url, cited.quote, reply.text[cited.start : cited.end]) for cited in reply.citations] == [
        (cited.url, cited.cited_text, block.text) for block in texts for cited in block.citations or ()
    ]
    assert reply.usage.web_searches == message.usage.server_tool_use.web_search_requests
    assert reply.provider_state.get("container") == (message.container and message.container.id)
    assert (reply.stop == "pause") == (message.stop_reason == "pause_turn")


async def test_a_real_paused_turn_is_sent_back_whole_and_joined_with_its_continuation(wire, request):
    paused, rest = [case for case in load(request.config) if "pause_turn" in case["source"]]
    reply = await wire(response(paused), response(rest), spec="anthropic:m", server_tools=["web_search"]).complete("go")
    first, second = anthropic_message(paused), anthropic_message(rest)
    assert wire.bodies[1]["messages"][1]["content"] == [block.to_dict(warnings=False) for block in first.content]
    assert reply.text == "".join(block.text for block in (*first.content, *second.content) if block.type == "text")
    assert (reply.usage.web_searches, [bool(use.arguments) for use in reply.server_tool_calls]) == (15, [True] * 15)


async def test_geminis_grounding_is_read_as_its_sdk_reads_it(wire, gemini):
    from google.genai import types

    chunks = [types.GenerateContentResponse._from_response(response=event, kwargs={}) for event in events(gemini)]
    candidates = [chunk.candidates[0] for chunk in chunks]
    parts = [part for candidate in candidates for part in candidate.content.parts or () if not part.thought]
    grounding = candidates[-1].grounding_metadata or types.GroundingMetadata()
    reply = await read(wire, gemini)
    assert reply.text == "".join(part.text or "" for part in parts)
    assert [made.name for made in reply.tool_calls] == [part.function_call.name for part in parts if part.function_call]
    assert [(cited.url, reply.text[cited.start : cited.end]) for cited in reply.citations] == [
        (grounding.grounding_chunks[index].web.uri, support.segment.text)
        for support in grounding.grounding_supports or ()
        for index in support.grounding_chunk_indices
    ]
    queries = grounding.web_search_queries or []
    assert (reply.usage.web_searches, len(reply.server_tool_calls)) == (len(queries), bool(queries))
    assert reply.usage.input_tokens + reply.usage.output_tokens == chunks[-1].usage_metadata.total_token_count


async def test_responses_with_searches_and_from_bedrock_are_read_as_the_sdk_reads_them(wire, openai):
    from openai.types.responses import Response

    last = events(openai)[-1]
    whole, reply = Response.construct(**last.get("response", last)), await read(wire, openai)
    calls = [(item.call_id, json.loads(item.arguments)) for item in whole.output if item.type == "function_call"]
    queries = [item.action.query for item in whole.output if item.type == "web_search_call"]
    assert (reply.text, [(made.id, made.arguments) for made in reply.tool_calls]) == (whole.output_text, calls)
    assert ([use.arguments["query"] for use in reply.server_tool_calls], reply.usage.web_searches) == (
        queries,
        len(queries),
    )
    assert reply.usage.input_tokens == whole.usage.input_tokens
