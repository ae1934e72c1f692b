"""Bedrock's Converse. A request is restated as Anthropic's Messages, so that Claude's rules hold here too."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from tierline.core.errors import ModelError
from tierline.core.messages import Reply, Request, ToolSpec, Usage
from tierline.testing.strict import anthropic, claude_models, converse_rules, converse_shapes, eventstream, rules
from tierline.testing.strict.caching import Prompt
from tierline.testing.strict.rules import RejectedError
from tierline.testing.strict.services import Service
from tierline.testing.strict.wire import Exchange, Failure, Json, Stop, pieces

ROUTE = re.compile(r"/model/(?P<model>[^/?]+)/converse(?P<stream>-stream)?(?:\?.*)?")
STREAM_TYPE = "application/vnd.amazon.eventstream"

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_STOP = {"end": "end_turn", "calls": "tool_use", "length": "max_tokens", "refusal": "content_filtered"}
_SETTINGS = {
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
_IN_STREAM = {"rate": "throttlingException", "transport": "serviceUnavailableException"}
_TOO_LONG = "Input is too long for requested model."
_NAMESPACE = "http://internal.amazon.com/coral/com.amazon.bedrock/"  # It follows the code in the header.
_PADDING = {"p": "abcdefghijklmnop"}  # Bedrock adds such a field to every event.


def failure(error: ModelError, service: Service) -> Failure:
    status, code = _ERRORS.get(error.kind, (400, "ValidationException"))
    message = str(error)
    if not isinstance(error, RejectedError):
        message = f"{_TOO_LONG} {error}" if error.kind == "overflow" else message
    elif error.code and error.code.endswith("Exception"):
        status = error.status or status
        code = error.code
    return Failure(status, {"message": message}, error.retry_after, {"x-amzn-ErrorType": f"{code}:{_NAMESPACE}"})


def failure_in_stream(error: ModelError) -> list[bytes]:
    """The frames of a stream that fails after it began, if it can fail so. A wait can be named only in a header."""
    if error.kind not in _IN_STREAM or error.retry_after is not None:
        return []
    start = eventstream.event("messageStart", {"role": "assistant"} | _PADDING)
    return [start, eventstream.exception(_IN_STREAM[error.kind], str(error))]


def too_long(tokens: int, window: int) -> str:
    return _TOO_LONG


def read(exchange: Exchange) -> Request:
    converse_shapes.check(exchange.body)
    converse_rules.check(exchange)
    restated = _restated(exchange)
    body = restated.body
    if claude_models.find(exchange.name):
        try:
            return anthropic.read_body(restated)
        except RejectedError as error:
            raise RejectedError(f"The model returned the following errors: {error}") from None
    history = anthropic.read_history(restated)
    if _signs(exchange):
        exchange.thoughts.require_returned(history)
    tools = [ToolSpec(tool["name"], tool["description"], tool["input_schema"]) for tool in body["tools"]]
    choice = body.get("tool_choice", {})
    rules.check_tools(tools, _NAME, [choice["name"]] if "name" in choice else [])
    instructions = "".join(block["text"] for block in body["system"])
    return Request(history, instructions, tools, body["output_config"].get("format", {}).get("schema"))


def prompt(exchange: Exchange) -> Prompt:
    return anthropic.prompt(_restated(exchange))


def _signs(exchange: Exchange) -> bool:
    """Other vendors' reasoning has no signature."""
    return "anthropic." in exchange.model or not converse_rules.vendor(exchange.model)


def _restated(exchange: Exchange) -> Exchange:
    body = exchange.body
    extra = body.get("additionalModelRequestFields") or {}
    config = body.get("toolConfig", {})
    model = claude_models.find(exchange.name)
    restated: Json = {"max_tokens": model.max_tokens if model else 4096} | extra
    restated |= {_SETTINGS[name]: value for name, value in body.get("inferenceConfig", {}).items()}
    restated["system"] = _marked(body.get("system", []), lambda block: _block(exchange, block))
    restated["tools"] = [*_marked(config.get("tools", []), _tool), *extra.get("tools", ())]
    restated["messages"] = [
        {"role": message["role"], "content": _marked(message["content"], lambda block: _block(exchange, block))}
        for message in body["messages"]
    ]
    for type, fields in config.get("toolChoice", {}).items():
        restated["tool_choice"] = {"type": type} | fields
    output = body.get("outputConfig", {})
    restated["output_config"] = dict(extra.get("output_config", {}))
    if "effort" in output:
        restated["output_config"]["effort"] = output["effort"]
    if "textFormat" in output:
        schema = json.loads(output["textFormat"]["structure"]["jsonSchema"]["schema"])
        restated["output_config"]["format"] = {"type": "json_schema", "schema": schema}
    return replace(exchange, body=restated)


def _marked(blocks: list[Json], restate: Callable[[Json], Json | None]) -> list[Json]:
    """A cache point becomes a marker on the block before it."""
    restated: list[Json] = []
    for block in blocks:
        if "cachePoint" in block:
            restated[-1]["cache_control"] = block["cachePoint"] | {"type": "ephemeral"}
        elif found := restate(block):
            restated.append(found)
    return restated


def _tool(tool: Json) -> Json | None:
    if not (spec := tool.get("toolSpec")):
        return None
    schema = spec["inputSchema"]["json"]
    described = {"name": spec["name"], "description": spec.get("description", "")}
    return described | {"input_schema": schema, "strict": spec.get("strict", False)}


def _block(exchange: Exchange, block: Json) -> Json:
    ((kind, value),) = block.items()
    match kind:
        case "text":
            return {"type": "text", "text": value}
        case "json":
            return {"type": "text", "text": json.dumps(value)}
        case "guardContent":
            return {"type": "text", "text": value["text"]["text"]}
        case "image" | "document":
            return {"type": kind, "title": value.get("name"), "source": _source(kind, value)}
        case "toolUse":
            return {"type": "tool_use", "id": value["toolUseId"], "name": value["name"], "input": value["input"]}
        case "toolResult":
            content = [_block(exchange, inner) for inner in value["content"]]
            failed = value.get("status") == "error"
            return {"type": "tool_result", "tool_use_id": value["toolUseId"], "content": content, "is_error": failed}
        case "reasoningContent" if "redactedContent" in value:
            return {"type": "redacted_thinking", "data": value["redactedContent"]}
        case "reasoningContent":
            text = value["reasoningText"]["text"]
            signature = (
                value["reasoningText"].get("signature", "") if _signs(exchange) else exchange.thoughts.seal(text)
            )
            return {"type": "thinking", "thinking": text, "signature": signature}
    raise RejectedError(f"This model doesn't support the {kind} content block.")


def _source(kind: str, file: Json) -> Json:
    source = file["source"]
    if "s3Location" in source:
        return {"type": "url", "url": source["s3Location"]["uri"]}
    if kind == "image" or (file.get("format") == "pdf" and "bytes" in source):
        media_type = f"image/{file['format']}" if kind == "image" else rules.PDF
        return {"type": "base64", "media_type": media_type, "data": source["bytes"]}
    text = rules.from_base64(source["bytes"]).decode(errors="replace") if "bytes" in source else source.get("text", "")
    return {"type": "text", "media_type": "text/plain", "data": text}


def whole(exchange: Exchange, reply: Reply, stop: Stop) -> Json:
    content = [_written(exchange, block) for block in anthropic.whole(_restated(exchange), reply, stop)["content"]]
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": _STOP[stop],
        "usage": _usage(reply.usage),
        "metrics": {"latencyMs": 1},
    }


def _written(exchange: Exchange, block: Json) -> Json:
    match block["type"]:
        case "thinking":
            signature = {"signature": block["signature"]} if _signs(exchange) else {}
            return {"reasoningContent": {"reasoningText": {"text": block["thinking"]} | signature}}
        case "text":
            return {"text": block["text"]}
        case _:
            return {"toolUse": {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}}


def _usage(usage: Usage) -> Json:
    """`inputTokens` leaves out the cache's, and `totalTokens` has them."""
    return {
        "inputTokens": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
        "outputTokens": usage.output_tokens,
        "totalTokens": usage.input_tokens + usage.output_tokens,
        "cacheReadInputTokens": usage.cache_read_tokens,
        "cacheWriteInputTokens": usage.cache_write_tokens,
    }


def stream(exchange: Exchange, reply: Reply, stop: Stop) -> Iterator[bytes]:
    return (eventstream.event(type, fields | _PADDING) for type, fields in _events(whole(exchange, reply, stop)))


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    yield "messageStart", {"role": "assistant"}
    for index, block in enumerate(response["output"]["message"]["content"]):
        where = {"contentBlockIndex": index}
        if call := block.get("toolUse"):  # No other block has a start.
            start = {"toolUse": {"toolUseId": call["toolUseId"], "name": call["name"]}}
            yield "contentBlockStart", where | {"start": start}
        yield from (("contentBlockDelta", where | {"delta": delta}) for delta in _deltas(block))
        yield "contentBlockStop", where
    yield "messageStop", {"stopReason": response["stopReason"]}
    yield "metadata", {"usage": response["usage"], "metrics": response["metrics"]}


def _deltas(block: Json) -> list[Json]:
    if "text" in block:
        return [{"text": piece} for piece in pieces(block["text"])]
    if call := block.get("toolUse"):
        arguments = pieces(json.dumps(call["input"])) if call["input"] else [""]
        return [{"toolUse": {"input": piece}} for piece in arguments]
    thought = block["reasoningContent"]["reasoningText"]
    deltas = [{"text": piece} for piece in pieces(thought["text"])]
    if "signature" in thought:
        deltas.append({"signature": thought["signature"]})
    return [{"reasoningContent": delta} for delta in deltas]
