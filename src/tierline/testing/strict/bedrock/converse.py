"""The mock of Bedrock's Converse API. A request is converted to Anthropic's Messages, so Claude's rules apply."""

import json
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from tierline.core.errors import ModelError
from tierline.core.messages import Reply, Request, ToolSpec, Usage
from tierline.testing.strict import rules
from tierline.testing.strict.anthropic import messages_api, models
from tierline.testing.strict.bedrock import request_rules, request_schema
from tierline.testing.strict.prompt_cache import MockPrompt
from tierline.testing.strict.protocol import (
    Json,
    StrictErrorResponse,
    StrictRequest,
    StrictStopReason,
    split_for_streaming,
)
from tierline.testing.strict.rules import RequestRejectedError
from tierline.testing.strict.services import MockedService

_STRING_HEADER_TYPE = 7
_FRAME_OVERHEAD_BYTES = 16  # The two lengths and the two CRCs.


def event_frame(type: str, payload: dict[str, Any]) -> bytes:
    return _encode_frame({":event-type": type, ":content-type": "application/json", ":message-type": "event"}, payload)


def exception_frame(type: str, message: str) -> bytes:
    headers = {":exception-type": type, ":content-type": "application/json", ":message-type": "exception"}
    return _encode_frame(headers, {"message": message})


def _encode_frame(headers: dict[str, str], payload: dict[str, Any]) -> bytes:
    head = b"".join(_encode_header(name.encode(), value.encode()) for name, value in headers.items())
    body = json.dumps(payload, ensure_ascii=False).encode()
    lengths = struct.pack(">II", _FRAME_OVERHEAD_BYTES + len(head) + len(body), len(head))
    return _with_crc(_with_crc(lengths) + head + body)


def _encode_header(name: bytes, value: bytes) -> bytes:
    return bytes([len(name)]) + name + struct.pack(">BH", _STRING_HEADER_TYPE, len(value)) + value


def _with_crc(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))


ROUTE = re.compile(r"/model/(?P<model>[^/?]+)/converse(?P<stream>-stream)?(?:\?.*)?")
STREAM_CONTENT_TYPE = "application/vnd.amazon.eventstream"

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_STOP_REASONS = {"end": "end_turn", "calls": "tool_use", "length": "max_tokens", "refusal": "content_filtered"}
_MESSAGES_SETTING_NAMES = {
    "maxTokens": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "stopSequences": "stop_sequences",
}
_ERRORS = {
    "auth": (403, "AccessDeniedException"),
    "quota": (400, "ServiceQuotaExceededException"),
    "rate": (429, "ThrottlingException"),
    "transport": (503, "ServiceUnavailableException"),
}
_STREAM_EXCEPTIONS = {"rate": "throttlingException", "transport": "serviceUnavailableException"}
_TOO_LONG_MESSAGE = "Input is too long for requested model."
_NAMESPACE = "http://internal.amazon.com/coral/com.amazon.bedrock/"  # It follows the code in the header.
_PADDING = {"p": "abcdefghijklmnop"}  # Bedrock adds such a field to every event.


def encode_error(error: ModelError, service: MockedService) -> StrictErrorResponse:
    status, code = _ERRORS.get(error.kind, (400, "ValidationException"))
    message = str(error)
    if isinstance(error, RequestRejectedError):
        if error.code and error.code.endswith("Exception"):
            status = error.status or status
            code = error.code
    elif error.kind == "overflow":
        message = f"{_TOO_LONG_MESSAGE} {error}"
    headers = {"x-amzn-ErrorType": f"{code}:{_NAMESPACE}"}
    return StrictErrorResponse(status, {"message": message}, error.retry_after, headers)


def encode_stream_error(error: ModelError) -> list[bytes]:
    """The frames of a stream that fails after it began, if it can fail so. A wait can be named only in a header."""
    if error.kind not in _STREAM_EXCEPTIONS or error.retry_after is not None:
        return []
    start = event_frame("messageStart", {"role": "assistant"} | _PADDING)
    return [start, exception_frame(_STREAM_EXCEPTIONS[error.kind], str(error))]


def overflow_message(tokens: int, window: int) -> str:
    return _TOO_LONG_MESSAGE


def read_request(exchange: StrictRequest) -> Request:
    request_schema.check_body(exchange.body)
    request_rules.check_request(exchange)
    converted = _to_messages_request(exchange)
    body = converted.body
    if models.find_claude_model(exchange.name):
        try:
            return messages_api.read_body(converted)
        except RequestRejectedError as error:
            raise RequestRejectedError(f"The model returned the following errors: {error}") from None
    history = messages_api.read_history(converted)
    if _signs_reasoning(exchange):
        exchange.reasoning_state.require_returned(history)
    tools = [ToolSpec(tool["name"], tool["description"], tool["input_schema"]) for tool in body["tools"]]
    choice = body.get("tool_choice", {})
    rules.check_tools(tools, _TOOL_NAME, [choice["name"]] if "name" in choice else [])
    instructions = "".join(block["text"] for block in body["system"])
    return Request(history, instructions, tools, body["output_config"].get("format", {}).get("schema"))


def build_prompt(exchange: StrictRequest) -> MockPrompt:
    return messages_api.build_prompt(_to_messages_request(exchange))


def _signs_reasoning(exchange: StrictRequest) -> bool:
    """Other vendors' reasoning has no signature."""
    return "anthropic." in exchange.model or not request_rules.find_vendor(exchange.model)


def _to_messages_request(exchange: StrictRequest) -> StrictRequest:
    body = exchange.body
    extra = body.get("additionalModelRequestFields") or {}
    config = body.get("toolConfig", {})
    model = models.find_claude_model(exchange.name)
    converted: Json = {"max_tokens": model.max_tokens if model else 4096} | extra
    converted |= {_MESSAGES_SETTING_NAMES[name]: value for name, value in body.get("inferenceConfig", {}).items()}
    convert_block = partial(_convert_block, exchange)
    converted["system"] = _convert_with_cache_points(body.get("system", []), convert_block)
    converted["tools"] = [*_convert_with_cache_points(config.get("tools", []), _convert_tool), *extra.get("tools", ())]
    converted["messages"] = [
        {"role": message["role"], "content": _convert_with_cache_points(message["content"], convert_block)}
        for message in body["messages"]
    ]
    for type, fields in config.get("toolChoice", {}).items():
        converted["tool_choice"] = {"type": type} | fields
    output = body.get("outputConfig", {})
    converted["output_config"] = dict(extra.get("output_config", {}))
    if "effort" in output:
        converted["output_config"]["effort"] = output["effort"]
    if "textFormat" in output:
        schema = json.loads(output["textFormat"]["structure"]["jsonSchema"]["schema"])
        converted["output_config"]["format"] = {"type": "json_schema", "schema": schema}
    return replace(exchange, body=converted)


def _convert_with_cache_points(blocks: list[Json], convert: Callable[[Json], Json | None]) -> list[Json]:
    """A cache point becomes a marker on the block before it."""
    converted: list[Json] = []
    for block in blocks:
        if "cachePoint" in block:
            converted[-1]["cache_control"] = block["cachePoint"] | {"type": "ephemeral"}
        elif found := convert(block):
            converted.append(found)
    return converted


def _convert_tool(tool: Json) -> Json | None:
    if not (spec := tool.get("toolSpec")):
        return None
    schema = spec["inputSchema"]["json"]
    described = {"name": spec["name"], "description": spec.get("description", "")}
    return described | {"input_schema": schema, "strict": spec.get("strict", False)}


def _convert_block(exchange: StrictRequest, block: Json) -> Json:
    ((kind, value),) = block.items()
    match kind:
        case "text":
            return {"type": "text", "text": value}
        case "json":
            return {"type": "text", "text": json.dumps(value)}
        case "guardContent":
            return {"type": "text", "text": value["text"]["text"]}
        case "image" | "document":
            return {"type": kind, "title": value.get("name"), "source": _convert_source(kind, value)}
        case "toolUse":
            return {"type": "tool_use", "id": value["toolUseId"], "name": value["name"], "input": value["input"]}
        case "toolResult":
            content = [_convert_block(exchange, inner) for inner in value["content"]]
            failed = value.get("status") == "error"
            return {"type": "tool_result", "tool_use_id": value["toolUseId"], "content": content, "is_error": failed}
        case "reasoningContent" if "redactedContent" in value:
            return {"type": "redacted_thinking", "data": value["redactedContent"]}
        case "reasoningContent":
            text = value["reasoningText"]["text"]
            signature = value["reasoningText"].get("signature", "")
            if not _signs_reasoning(exchange):
                signature = exchange.reasoning_state.seal(text)
            return {"type": "thinking", "thinking": text, "signature": signature}
    raise RequestRejectedError(f"This model doesn't support the {kind} content block.")


def _convert_source(kind: str, file: Json) -> Json:
    source = file["source"]
    if "s3Location" in source:
        return {"type": "url", "url": source["s3Location"]["uri"]}
    if kind == "image" or (file.get("format") == "pdf" and "bytes" in source):
        media_type = f"image/{file['format']}" if kind == "image" else rules.PDF_MEDIA_TYPE
        return {"type": "base64", "media_type": media_type, "data": source["bytes"]}
    text = rules.from_base64(source["bytes"]).decode(errors="replace") if "bytes" in source else source.get("text", "")
    return {"type": "text", "media_type": "text/plain", "data": text}


def encode_reply(exchange: StrictRequest, reply: Reply, stop: StrictStopReason) -> Json:
    message = messages_api.encode_reply(_to_messages_request(exchange), reply, stop)
    content = [_encode_block(exchange, block) for block in message["content"]]
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": _STOP_REASONS[stop],
        "usage": _encode_usage(reply.usage),
        "metrics": {"latencyMs": 1},
    }


def _encode_block(exchange: StrictRequest, block: Json) -> Json:
    match block["type"]:
        case "thinking":
            signature = {"signature": block["signature"]} if _signs_reasoning(exchange) else {}
            return {"reasoningContent": {"reasoningText": {"text": block["thinking"]} | signature}}
        case "text":
            return {"text": block["text"]}
        case _:
            return {"toolUse": {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}}


def _encode_usage(usage: Usage) -> Json:
    """`inputTokens` leaves out the cache's, and `totalTokens` has them."""
    return {
        "inputTokens": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
        "outputTokens": usage.output_tokens,
        "totalTokens": usage.input_tokens + usage.output_tokens,
        "cacheReadInputTokens": usage.cache_read_tokens,
        "cacheWriteInputTokens": usage.cache_write_tokens,
    }


def encode_stream(exchange: StrictRequest, reply: Reply, stop: StrictStopReason) -> Iterator[bytes]:
    events = _stream_events(encode_reply(exchange, reply, stop))
    return (event_frame(type, fields | _PADDING) for type, fields in events)


def _stream_events(response: Json) -> Iterator[tuple[str, Json]]:
    yield "messageStart", {"role": "assistant"}
    for index, block in enumerate(response["output"]["message"]["content"]):
        where = {"contentBlockIndex": index}
        if call := block.get("toolUse"):  # No other block has a start.
            start = {"toolUse": {"toolUseId": call["toolUseId"], "name": call["name"]}}
            yield "contentBlockStart", where | {"start": start}
        yield from (("contentBlockDelta", where | {"delta": delta}) for delta in _block_deltas(block))
        yield "contentBlockStop", where
    yield "messageStop", {"stopReason": response["stopReason"]}
    yield "metadata", {"usage": response["usage"], "metrics": response["metrics"]}


def _block_deltas(block: Json) -> list[Json]:
    if "text" in block:
        return [{"text": piece} for piece in split_for_streaming(block["text"])]
    if call := block.get("toolUse"):
        arguments = split_for_streaming(json.dumps(call["input"])) if call["input"] else [""]
        return [{"toolUse": {"input": piece}} for piece in arguments]
    reasoning = block["reasoningContent"]["reasoningText"]
    deltas = [{"text": piece} for piece in split_for_streaming(reasoning["text"])]
    if "signature" in reasoning:
        deltas.append({"signature": reasoning["signature"]})
    return [{"reasoningContent": delta} for delta in deltas]
