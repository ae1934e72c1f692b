"""`make fuzz`: whatever a server sends, in whatever pieces, reading it ends in a reply or in a typed failure.

Half of the inputs are raw bytes. The others choose among the protocols' own words, to get past the JSON parser.
"""

import itertools
import json
import sys

import atheris
import msgspec

with atheris.instrument_imports(include=["tierline.foundation.models"]):
    from tierline.core.messages import ModelStreamHandler, Reply, Request, ToolMessage, ToolSpec, UserMessage
    from tierline.foundation.models.parsing.reply_builder import ReplyBuilder
    from tierline.foundation.models.protocols import PROTOCOL_ADAPTERS
    from tierline.foundation.models.protocols.request_encoder import encode_request
    from tierline.foundation.models.providers.catalogue import ProviderConfig
    from tierline.foundation.models.settings import ModelSettings
    from tierline.foundation.models.transport.failures import ProviderFailure, parse_provider_error
    from tierline.foundation.models.transport.response_body import ResponseBodyParser

TOOL = ToolSpec("f", "", {"properties": {"a": {"type": "array", "items": {"type": "object"}}, "b": {"type": "string"}}})
TEXT = [
    *("", " ", "\n", "f", "g", "{", "}", "[", "]", '"', "`", "```", "\ud83d", "\ude00", "é", "1e999", "9" * 30),
    *('{"a": "[{}]"}', '{"name": "f", "arguments": ', "<think>", "</think>", "<tool_call>", "</tool_call>", "<"),
    *("<function=f>", "<parameter=a>", "</parameter>", "</function>", "[TOOL_CALLS]", "<tool_response>"),
]
ANY = ("<any>",)
CALL = {"id": str, "index": int, "extra": ANY, "function": {"name": str, "arguments": str}}
DELTA = {"content": str, "reasoning": str, "tool_calls": [CALL], "reasoning_details": [{"text": str, "index": int}]}
ITEM = {"type": ("message", "function_call", "reasoning", "web_search_call", "code_interpreter_call"), "id": str}
ITEM |= {"call_id": str, "name": str, "arguments": str, "action": {"type": str, "sources": ANY}, "container_id": str}
ITEM |= {"content": [{"text": str, "annotations": [{"url": str, "start_index": int}]}], "encrypted_content": str}
BLOCK = {"type": ("text", "thinking", "tool_use", "server_tool_use"), "id": str, "name": str, "input": ANY}
BLOCK |= {"tool_use_id": str, "content": {"url": str, "content": {"title": str}}, "citations": [{"url": str}]}
CHANGE = {"text": str, "toolUse": {"toolUseId": str, "name": str, "input": str}}
CHANGE |= {"reasoningContent": {"text": str, "signature": str, "redactedContent": str}}
SUPPORT = {"segment": {"startIndex": int, "text": str}, "groundingChunkIndices": [int]}
GROUNDING = {"webSearchQueries": [str], "groundingChunks": [{"web": {"uri": str}}], "groundingSupports": [SUPPORT]}
PART = {"text": str, "thought": ANY, "thoughtSignature": str, "functionCall": {"id": str, "name": str, "args": ANY}}
EVENTS = {
    "chat": {
        "choices": [{"delta": DELTA, "message": DELTA, "finish_reason": (None, "stop", "length")}],
        "usage": {"prompt_tokens": int, "total_tokens": int},
    },
    "responses": {
        "type": tuple(
            f"response.{name}"
            for name in (
                *("output_text.delta", "output_item.added", "output_item.done", "function_call_arguments.delta"),
                *("reasoning_text.delta", "completed", "incomplete", "failed"),
            )
        ),
        "delta": str,
        "item": ITEM,
        "item_id": str,
        "response": {"output": [ITEM], "usage": {"input_tokens": int}},
    },
    "anthropic": {
        "type": ("message_start", "content_block_start", "content_block_delta", "message_delta", "message_stop"),
        "index": int,
        "content_block": BLOCK,
        "message": {"content": [BLOCK], "usage": {"input_tokens": int}},
        "delta": {
            **dict.fromkeys(("text", "thinking", "signature", "partial_json"), str),
            "stop_reason": ("max_tokens", "pause_turn"),
            "container": {"id": str},
        },
    },
    "gemini": {
        "candidates": [
            {
                "content": {"parts": [PART]},
                "finishReason": (None, "STOP", "MAX_TOKENS", "CONTINUATION"),
                "continuationToken": str,
                "groundingMetadata": GROUNDING,
            }
        ],
        "usageMetadata": {"promptTokenCount": int},
    },
    "converse": {
        "contentBlockDelta": {"contentBlockIndex": int, "delta": CHANGE},
        "contentBlockStop": {"contentBlockIndex": int},
        "messageStop": {"stopReason": ("end_turn", "max_tokens", "content_filtered")},
        "metadata": {"usage": {"inputTokens": int}},
    },
}


def value(choices: atheris.FuzzedDataProvider, shape: object) -> object:
    """A value of this shape or, now and then, of another."""
    if shape is ANY or choices.ConsumeIntInRange(0, 63) == 63:
        other = choices.PickValueInList([(None, True, -1, 1e300, 2**70), str, [str], {"a": str, "error": str}])
        return value(choices, other)
    if isinstance(shape, dict):
        return {key: value(choices, inner) for key, inner in shape.items() if choices.ConsumeIntInRange(0, 2) < 2}
    if isinstance(shape, list):
        return [value(choices, shape[0]) for _ in range(choices.ConsumeIntInRange(0, 2))]
    if shape is str:
        return "".join(choices.PickValueInList(TEXT) for _ in range(choices.ConsumeIntInRange(0, 4)))
    return choices.ConsumeIntInRange(0, 2) if shape is int else choices.PickValueInList(list(shape))


def read(protocol: str, body: bytes, size: int) -> Reply | str:
    adapter = PROTOCOL_ADAPTERS[protocol]("m", ProviderConfig("", protocol), ModelSettings(), "")
    builder = ReplyBuilder(Request((), tools=[TOOL]), ModelStreamHandler())
    reader = adapter.create_reader(builder)
    stream = ResponseBodyParser(reader.feed)
    try:
        for at in itertools.takewhile(lambda _: not stream.done, range(0, len(body), size)):
            stream.feed(body[at : at + size])
        if not stream.done:
            stream.end()
        reader.close()
        reply = builder.build(0)
    except ProviderFailure as failure:
        return failure.kind
    # What was read can be journalled, and can be sent back.
    assert msgspec.json.decode(msgspec.json.encode(reply), type=Reply) == reply
    if reply.text.strip() or reply.tool_calls:
        results = [ToolMessage(call.id, call.name, "ok") for call in reply.tool_calls]
        request = Request([UserMessage("go"), reply, *results])
        json.loads(encode_request(adapter, request, reply.provider_state).body)
    return msgspec.structs.replace(reply, tool_calls=[(call.name, call.arguments) for call in reply.tool_calls])


def one_input(data: bytes) -> None:
    choices = atheris.FuzzedDataProvider(data)
    protocol = choices.PickValueInList(list(EVENTS))
    size = choices.ConsumeIntInRange(1, 64)
    if choices.ConsumeBool():
        body = choices.ConsumeBytes(len(data))
        parse_provider_error(body, 400)
    else:
        events = [value(choices, EVENTS[protocol]) for _ in range(choices.ConsumeIntInRange(1, 6))]
        body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode() + b"data: [DONE]\n\n"
    assert read(protocol, body, size) == read(protocol, body, len(body) or 1)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
