"""The mock of Gemini's generateContent API.

Calls need no ids, so results are counted. A model that signs its reasoning requires the signature to be sent back.
"""

import base64
import json
import re
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from tierline.core.errors import ModelError
from tierline.core.messages import Reply, Request, ServerToolCall, ToolCall, ToolSpec, Usage
from tierline.testing.strict import images, rules, server_tool_calls
from tierline.testing.strict.gemini import models, server_tools
from tierline.testing.strict.prompt_cache import MockPrompt, MockPromptBlock
from tierline.testing.strict.protocol import (
    Json,
    StrictErrorResponse,
    StrictRequest,
    StrictStopReason,
    split_for_streaming,
)
from tierline.testing.strict.reasoning import MockReasoningState
from tierline.testing.strict.rules import RequestRejectedError, StrictHistoryBuilder, require
from tierline.testing.strict.services import MockedService

ROUTE = re.compile(
    r"/v1(?:beta)?/models/(?P<model>[^/:]+):(?:(?P<stream>streamGenerateContent\?(?:.*&)?alt=sse.*)|generateContent.*)"
)

_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.:-]{0,127}")
_GENERATED_CALL_ID = re.compile(r"call_\d+_\d+")  # The id of a call that the script gave none.
_SKIP_SIGNATURE_WORDS = (b"skip_thought_signature_validator", b"context_engineering_is_the_way_to_go")
_PLACEHOLDER_SIGNATURES = {
    form.decode() for words in _SKIP_SIGNATURE_WORDS for form in (words, base64.b64encode(words))
}
_NON_OPENAPI_KEYWORDS = {"$schema", "$ref", "$defs", "const", "examples", "exclusiveMinimum", "exclusiveMaximum"}
_FINISH_REASONS = {"end": "STOP", "calls": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY", "pause": "CONTINUATION"}
_RPC_TYPE_PREFIX = "type.googleapis.com/google.rpc."


def encode_error(error: ModelError, service: MockedService) -> StrictErrorResponse:
    code = 400
    status = "INVALID_ARGUMENT"
    message = str(error)
    details: list[Json] = []
    match error.kind:
        case "auth" if service.cloud == "google":
            code = 401
            status = "UNAUTHENTICATED"
            message = f"Request had invalid authentication credentials. {error}"
        case "auth":
            message = f"API key not valid. {error}"
            details.append(
                {"@type": f"{_RPC_TYPE_PREFIX}ErrorInfo", "reason": "API_KEY_INVALID", "domain": "googleapis.com"}
            )
        case "quota" | "rate":  # Only the name of the quota tells them apart.
            code = 429
            status = "RESOURCE_EXHAUSTED"
            message = f"You exceeded your current quota, please check your plan and billing details. {error}"
            quota = f"GenerateRequestsPer{'Day' if error.kind == 'quota' else 'Minute'}PerProjectPerModel"
            details.append({"@type": f"{_RPC_TYPE_PREFIX}QuotaFailure", "violations": [{"quotaId": quota}]})
        case "transport":
            code = 503
            status = "UNAVAILABLE"
        case "overflow" if not isinstance(error, RequestRejectedError):
            message = f"The input token count exceeds the maximum number of tokens allowed. {error}"
    if error.retry_after is not None:
        details.append({"@type": f"{_RPC_TYPE_PREFIX}RetryInfo", "retryDelay": f"{error.retry_after:g}s"})
    body = {"error": {"code": code, "message": message, "status": status, "details": details}}
    return StrictErrorResponse(code, body)


def overflow_message(tokens: int, window: int) -> str:
    return f"The input token count ({tokens}) exceeds the maximum number of tokens allowed ({window})."


def build_prompt(exchange: StrictRequest) -> MockPrompt:
    body = _camel_case_keys(exchange.body)
    contents = (body.get("systemInstruction"), body.get("tools"), *body["contents"])
    return MockPrompt([MockPromptBlock(content) for content in contents], automatic=True, reports_writes=False)


def read_request(exchange: StrictRequest) -> Request:
    body = _camel_case_keys(exchange.body)
    reasoning_state = exchange.reasoning_state
    # A search comes back only in some requests, so a paused reply is known by its text.
    pauses = {
        position: replace(paused, server_tool_calls=()) for position, paused in list(reasoning_state.pauses.items())
    }
    history = StrictHistoryBuilder(_TOOL_NAME, pauses)
    model = models.find_gemini_model(exchange.name)
    if model and model.since_gemini_3:
        reasoning_state.signing = True
    require(exchange.headers["x-goog-api-key"] or exchange.headers["Authorization"], "There is no API key.", "auth")
    turns = [(content.get("role", "user"), _read_parts(content)) for content in body["contents"]]
    signed = set()
    for role, group in groupby(turns, lambda turn: turn[0]):
        if role == "model":  # A streamed reply may come back as one content for each chunk.
            parts = [part for _, parts in group for part in parts]
            history.reply(_read_reply(parts, reasoning_state))
            if next((part for part in parts if "functionCall" in part), {}).get("thoughtSignature"):
                signed.add(len(history.messages) - 1)
            continue
        require(role == "user", f"A content has the unknown role {role!r}.")
        for _, parts in group:
            _read_user(parts, history, decode_images=model is not None)
    history.messages += [Reply(text, stop="pause") for text in _continuation_texts(exchange)]
    for index, reply, recorded in reasoning_state.open_calls(history.finish()):
        require(
            index in signed or not reasoning_state.signing or None in recorded,
            f"The call of {reply.tool_calls[0].name} lacks a thought_signature, which must be passed back with it.",
        )
    system = _read_parts(body["systemInstruction"]) if "systemInstruction" in body else []
    settings = _camel_case_keys(body.get("generationConfig", {}))
    output = _read_settings(settings)
    if model:
        models.check_thinking(exchange, model, _camel_case_keys(settings.get("thinkingConfig", {})))
    return Request(history.messages, "".join(part["text"] for part in system), _read_tools(exchange, body), output)


def _continuation_texts(exchange: StrictRequest) -> list[str]:
    """The texts so far of a reply that goes on. Its request is sent again unchanged, with the token added."""
    if not (token := _camel_case_keys(exchange.body).get("continuationToken")):
        return []
    try:
        digest, *texts = json.loads(exchange.reasoning_state.unseal(token))
    except (RequestRejectedError, ValueError):
        raise RequestRejectedError("The continuation token is invalid.") from None
    require(digest == rules.json_digest(exchange.body["contents"]), "The continuation token belongs to other contents.")
    return list(texts)


def _camel_case_keys(message: Json) -> Json:
    """A field may be spelt in either case, and Google's SDK uses both."""
    return {re.sub(r"_(.)", lambda found: found[1].upper(), name): value for name, value in message.items()}


def _read_parts(content: Json) -> list[Json]:
    require(content.get("parts"), "The list of parts is empty.")
    return [_camel_case_keys(part) for part in content["parts"]]


def _read_settings(settings: Json) -> Json | None:
    """Return the schema of the answer, if there is one."""
    rules.check_range(settings, "temperature", 0, 2)
    rules.check_range(settings, "topP", 0, 1)
    require(len(settings.get("stopSequences", ())) <= 5, "There may be 5 stop sequences at most.")
    thinking = _camel_case_keys(settings.get("thinkingConfig", {}))
    require(not {"thinkingLevel", "thinkingBudget"} <= set(thinking), "Set a thinking level or a budget, not both.")
    rules.check_keywords(settings.get("responseSchema"), _NON_OPENAPI_KEYWORDS)
    schema: Json | None = settings.get("responseJsonSchema") or settings.get("responseSchema")
    require(not schema or settings.get("responseMimeType") == "application/json", "A schema needs its MIME type.")
    return schema


def _read_tools(exchange: StrictRequest, body: Json) -> list[ToolSpec]:
    declared = [_camel_case_keys(tool) for tool in body.get("tools", ())]
    config = _camel_case_keys(body.get("toolConfig", {}))
    server_tools.declare_tools(exchange, declared, config)
    tools = []
    for tool in declared:
        for function in map(_camel_case_keys, tool.get("functionDeclarations", ())):
            if models.find_gemini_model(exchange.name):
                models.check_parameter_names(function)
            rules.check_keywords(function.get("parameters"), _NON_OPENAPI_KEYWORDS | {"additionalProperties"})
            schema = function.get("parametersJsonSchema") or function.get("parameters") or {"type": "object"}
            tools.append(ToolSpec(function["name"], function.get("description", ""), schema))
    choice = _camel_case_keys(config.get("functionCallingConfig", {}))
    require(tools or choice.get("mode") != "ANY", "There is a tool choice without tools.")
    chosen = choice.get("allowedFunctionNames", ())
    require(not chosen or choice.get("mode") in ("ANY", "VALIDATED"), "allowedFunctionNames needs the mode ANY.")
    rules.check_tools(tools, _TOOL_NAME, chosen)
    return tools


def _read_user(parts: list[Json], history: StrictHistoryBuilder, decode_images: bool) -> None:
    results = [part["functionResponse"] for part in parts if "functionResponse" in part]
    require(
        not results or not history.waiting or len(results) == len(history.waiting),
        "The number of function response parts must equal the number of function call parts.",
    )
    for result in results:
        response = result["response"]
        require(isinstance(response, dict), "A function's response is no object.")
        value = response.get("error", response.get("output", response))
        text = value if isinstance(value, str) else json.dumps(value)
        history.result(_matching_call_key(result, history.waiting), text, "error" in response)
    rest = [part for part in parts if "functionResponse" not in part]
    require(all("text" in part or "inlineData" in part for part in rest), "A user's part is of an unknown kind.")
    if rest:
        blobs = [_camel_case_keys(part["inlineData"]) for part in rest if "inlineData" in part]
        files = [rules.decode_attachment(blob["data"], blob["mimeType"]) for blob in blobs]
        for file in files:
            decodable = decode_images and file.media_type in rules.IMAGE_SIGNATURES
            require(not decodable or images.longest_side(file.data), "Unable to process input image.")
        history.user([part["text"] for part in rest if "text" in part], files)


def _matching_call_key(result: Json, waiting: dict[str, str]) -> str:
    """The first open call of this name. Ids count only where both sides have one."""
    for key, name in waiting.items():
        id = key.rpartition("#")[0]
        if name == result["name"] and (not id or result.get("id") in (id, None)):
            return key
    return str(result["name"])


def _read_reply(parts: list[Json], reasoning_state: MockReasoningState) -> Reply:
    signatures = [part["thoughtSignature"] for part in parts if part.get("thoughtSignature")]
    reasoning = "".join(
        reasoning_state.unseal(signature) for signature in signatures if signature not in _PLACEHOLDER_SIGNATURES
    )
    functions = [part["functionCall"] for part in parts if "functionCall" in part]
    # Ids may be missing or repeated, so each gets its position.
    calls = (
        ToolCall(call["name"], call.get("args", {}), f"{call.get('id', '')}#{number}")
        for number, call in enumerate(functions)
    )
    text = "".join(part.get("text", "") for part in parts if not part.get("thought"))
    return Reply(text, reasoning, tuple(calls), server_tool_calls=server_tools.read_calls(parts))


def encode_reply(exchange: StrictRequest, reply: Reply, stop: StrictStopReason) -> Json:
    parts = _encode_parts(exchange, reply, lambda text: [text] if text else [])
    return _encode_response(exchange, parts, _encode_usage(reply.usage), **_finish_fields(exchange, reply, stop))


def encode_stream(exchange: StrictRequest, reply: Reply, stop: StrictStopReason) -> Iterator[str]:
    so_far = {"promptTokenCount": reply.usage.input_tokens, "totalTokenCount": reply.usage.input_tokens}
    last = [] if stop == "refusal" else [{"text": ""}]
    parts = _encode_parts(exchange, reply, split_for_streaming)
    chunks = [_encode_response(exchange, [part], so_far) for part in parts]
    chunks.append(_encode_response(exchange, last, _encode_usage(reply.usage), **_finish_fields(exchange, reply, stop)))
    return (f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks)


def _finish_fields(exchange: StrictRequest, reply: Reply, stop: StrictStopReason) -> Json:
    fields = {"finishReason": _FINISH_REASONS[stop]} | server_tools.grounding_metadata(exchange, reply)
    if stop == "pause":
        so_far = [rules.json_digest(exchange.body["contents"]), *_continuation_texts(exchange), reply.text]
        fields["continuationToken"] = exchange.reasoning_state.seal(json.dumps(so_far))
    return fields


def _encode_parts(exchange: StrictRequest, reply: Reply, split: Callable[[str], list[str]]) -> list[Json]:
    calls = [_encode_call(call) for call in reply.tool_calls]
    content: list[Json] = []
    for step in server_tool_calls.interleave_text_and_calls(reply):
        if isinstance(step, ServerToolCall):
            content += server_tools.call_parts(exchange, step)
        else:
            content += [{"text": text} for text in split(reply.text[step])]
    if reply.reasoning or (calls and exchange.reasoning_state.signing):
        if not (content or calls):
            content.append({"text": ""})
        first = (calls or content)[0]  # Of parallel calls, only one is signed.
        first["thoughtSignature"] = exchange.reasoning_state.seal(reply.reasoning)
    return [*({"text": piece, "thought": True} for piece in split(reply.reasoning)), *content, *calls]


def _encode_call(call: ToolCall) -> Json:
    function: Json = {"name": call.name, "args": call.arguments}
    if not _GENERATED_CALL_ID.fullmatch(call.id):
        function["id"] = call.id
    return {"functionCall": function}


def _encode_response(exchange: StrictRequest, parts: list[Json], usage: Json, **fields: Any) -> Json:
    content = {"content": {"role": "model", "parts": parts}} if parts else {}
    return {"candidates": [content | {"index": 0} | fields], "usageMetadata": usage, "modelVersion": exchange.model}


def _encode_usage(usage: Usage) -> Json:
    """Writes to the cache are not reported, and neither is any count of zero."""
    counts = {
        "promptTokenCount": usage.input_tokens,
        "cachedContentTokenCount": usage.cache_read_tokens,
        "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
        "thoughtsTokenCount": usage.reasoning_tokens,
        "totalTokenCount": usage.input_tokens + usage.output_tokens,
    }
    return {name: count for name, count in counts.items() if count}
