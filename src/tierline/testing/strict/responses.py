"""OpenAI's Responses. Nothing is stored here, so each request brings the whole conversation as items."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any
from uuid import uuid4

from tierline.core.messages import Reply, Request, ServerToolCall, ToolCall, ToolSpec, Usage
from tierline.testing.strict import openai, openai_models, responses_tools, rules, server_tools
from tierline.testing.strict.caching import Prompt
from tierline.testing.strict.rules import History, RejectedError, require
from tierline.testing.strict.thoughts import Thoughts
from tierline.testing.strict.wire import Exchange, Json, Stop, named_event, parts, pieces

ROUTE = re.compile(r"/responses(?:\?.*)?")

_PREFIXES = {
    "reasoning": "rs",
    "function_call": "fc",
    "message": "msg",
    "web_search_call": "ws",
    "code_interpreter_call": "ci",
}
_INCOMPLETE = {"length": "max_output_tokens", "refusal": "content_filter"}

failure = openai.failure


def too_long(tokens: int, window: int) -> str:
    return "Your input exceeds the context window of this model. Please adjust your input and try again."


def prompt(exchange: Exchange) -> Prompt:
    return openai.prompt(exchange, _input(exchange.body), exchange.body.get("instructions") or "")


def read(exchange: Exchange) -> Request:
    body, history = exchange.body, History(openai.NAME)
    require(exchange.headers["Authorization"] or exchange.headers["api-key"], "There is no API key.", "auth")
    require("stop" not in body, "Unknown parameter: 'stop'.")
    openai.check_sampling(body)
    rules.check_range(body, "max_output_tokens", 16)
    functions = [tool for tool in body.get("tools", ()) if tool["type"] == "function"]
    openai_models.check(exchange, (body.get("reasoning") or {}).get("effort"), functions)
    items = _input(body)
    _check_ids(items)
    instructions = [body.get("instructions") or ""]
    for by_model, group in groupby(items, _by_model):
        if by_model:
            history.reply(_reply(list(group), exchange.thoughts))
            continue
        for item in group:
            if item["type"] == "function_call_output":
                history.result(item["call_id"], _text(item["output"], "input_text"))
            elif item["role"] in ("system", "developer"):
                instructions.append(_text(item["content"], "input_text"))
            else:
                _read_user(exchange, item, history)
    exchange.thoughts.require_returned(history.finish())
    format = body.get("text", {}).get("format", {})
    output = openai.output(format) if format.get("type") == "json_schema" else None
    return Request(history.messages, "\n".join(filter(None, instructions)), _tools(exchange), output)


def _input(body: Json) -> list[Json]:
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    return [{"type": "message"} | item for item in items]


def _by_model(item: Json) -> bool:
    return item["type"] in ("reasoning", "function_call", *responses_tools.CALLS) or item.get("role") == "assistant"


def _check_ids(items: list[Json]) -> None:
    named = [item for item in items if item.get("id")]
    require(len({item["id"] for item in named}) == len(named), "Duplicate item found: two items have one id.")
    for item in named:
        prefix = _PREFIXES.get(item["type"], "")
        require(item["id"].startswith(prefix), f"The id {item['id']!r} is illegal: it must begin with {prefix!r}.")
    require(all(len(item.get("call_id", "")) <= 64 for item in items), "A call_id may have 64 characters at most.")


def _tools(exchange: Exchange) -> list[ToolSpec]:
    body = exchange.body
    for index, tool in enumerate(body.get("tools", ())):
        if tool["type"] != "function":
            responses_tools.declare(exchange, tool, f"tools[{index}]")
    tools = [openai.tool(tool) for tool in body.get("tools", ()) if tool["type"] == "function"]
    choice = body.get("tool_choice")
    require(body.get("tools") or choice != "required", "There is a tool choice without tools.")
    named = isinstance(choice, dict) and choice.get("type", "function") == "function"
    rules.check_tools(tools, openai.NAME, [body["tool_choice"]["name"]] if named else [])
    return tools


def _text(content: Any, type: str) -> str:
    found = parts(content, type)
    require(all(part["type"] == type for part in found), f"The parts of this item must have the type {type!r}.")
    return "".join(part["text"] for part in found)


def _read_user(exchange: Exchange, item: Json, history: History) -> None:
    require(item["role"] == "user", f"An item has the unknown role {item['role']!r}.")
    texts, files = [], []
    for part in parts(item["content"], "input_text"):
        match part["type"]:
            case "input_text":
                texts.append(part["text"])
            case "input_image":
                files.append(openai.image(exchange, part["image_url"]))
            case "input_file":
                files.append(openai.file(part))
            case type:
                raise RejectedError(f"A user's message has a part of the unknown type {type!r}.")
    history.user(texts, files)


def _reply(items: list[Json], thoughts: Thoughts) -> Reply:
    require(
        items[-1]["type"] != "reasoning",
        f"Item {items[-1].get('id')!r} of type 'reasoning' was provided without its required following item.",
    )
    text = ""
    reasoning = ""
    calls = []
    server_calls = []
    for item in items:
        match item["type"]:
            case "reasoning":
                require(isinstance(item.get("summary"), list), "A reasoning item needs its summary, even if empty.")
                require(item.get("encrypted_content"), "Reasoning is not stored: it needs its encrypted_content.")
                reasoning += thoughts.unseal(item["encrypted_content"])
            case "function_call":
                calls.append(ToolCall(item["name"], json.loads(item["arguments"]), item["call_id"]))
            case type if type in responses_tools.CALLS:
                server_calls.append(responses_tools.script_call(item, len(text)))
            case _:
                text += _text(item["content"], "output_text")
    return Reply(text, reasoning, tuple(calls), server_tool_calls=tuple(server_calls))


def whole(exchange: Exchange, reply: Reply, stop: Stop) -> Json:
    reason = _INCOMPLETE.get(stop)
    return {
        "id": f"resp_{uuid4().hex}",
        "object": "response",
        "created_at": 1,
        "model": exchange.model,
        "status": "incomplete" if reason else "completed",
        "error": None,
        "incomplete_details": {"reason": reason} if reason else None,
        "output": list(_items(exchange, reply)),
        "parallel_tool_calls": True,
        "tool_choice": exchange.body.get("tool_choice", "auto"),
        "tools": exchange.body.get("tools", []),
        "usage": _usage(reply.usage),
    }


def _items(exchange: Exchange, reply: Reply) -> Iterator[Json]:
    def item(type: str, **fields: Any) -> Json:
        return {"id": f"{_PREFIXES[type]}_{uuid4().hex}", "type": type} | fields

    if reply.reasoning:
        summary = [{"type": "summary_text", "text": reply.reasoning}]
        yield item("reasoning", summary=summary, encrypted_content=exchange.thoughts.seal(reply.reasoning))
    for step in server_tools.in_order(reply):
        if isinstance(step, ServerToolCall):
            yield item(status="completed", **responses_tools.item(exchange, step, reply))
            continue
        annotations = responses_tools.annotations(reply, step)
        content = [{"type": "output_text", "text": reply.text[step], "annotations": annotations, "logprobs": []}]
        phase = "commentary" if reply.tool_calls or step.stop < len(reply.text) else "final_answer"
        yield item("message", role="assistant", status="completed", phase=phase, content=content)
    for call in reply.tool_calls:
        arguments = json.dumps(call.arguments)
        yield item("function_call", status="completed", call_id=call.id, name=call.name, arguments=arguments)


def _usage(usage: Usage) -> Json:
    cache = {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": cache,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }


def stream(exchange: Exchange, reply: Reply, stop: Stop) -> Iterator[str]:
    for number, (type, fields) in enumerate(_events(whole(exchange, reply, stop))):
        yield named_event({"type": f"response.{type}", "sequence_number": number} | fields)


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        yield "output_item.added", {"output_index": index, "item": item | _unfinished(item)}
        for type, fields in _growth(item):
            yield type, {"output_index": index, "item_id": item["id"]} | fields
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _unfinished(item: Json) -> Json:
    if item["type"] == "reasoning":  # As with the real service, this first copy of the content is of no use.
        return {"summary": [], "encrypted_content": item["encrypted_content"][:16]}
    if item["type"] == "message":
        return {"status": "in_progress", "content": []}
    if item["type"] == "function_call":
        return {"status": "in_progress", "arguments": ""}
    return {"status": "in_progress"} | ({"code": "", "outputs": None} if "code" in item else {})


def _growth(item: Json) -> Iterator[tuple[str, Json]]:
    if item["type"] == "function_call":
        yield from (("function_call_arguments.delta", {"delta": piece}) for piece in pieces(item["arguments"]))
        yield "function_call_arguments.done", {"arguments": item["arguments"]}
        return
    if item["type"] in responses_tools.CALLS:
        yield from responses_tools.progress(item)
        return
    where: Json
    if item["type"] == "reasoning":
        part, where = item["summary"][0], {"summary_index": 0}
        outer, inner = "reasoning_summary_part", "reasoning_summary_text"
    else:
        part, where = item["content"][0], {"content_index": 0}
        outer, inner = "content_part", "output_text"
    within: Json = where | ({"logprobs": []} if "logprobs" in part else {})
    yield (
        f"{outer}.added",
        where | {"part": part | {"text": ""} | ({"annotations": []} if "annotations" in part else {})},
    )
    yield from ((f"{inner}.delta", within | {"delta": piece}) for piece in pieces(part["text"]))
    for index, annotation in enumerate(part.get("annotations", ())):
        yield "output_text.annotation.added", where | {"annotation_index": index, "annotation": annotation}
    yield f"{inner}.done", within | {"text": part["text"]}
    yield f"{outer}.done", where | {"part": part}
