"""Lenient decoding of JSON-RPC messages, before the SDK's strict parser sees them.

What comes out is valid JSON-RPC. A reply that cannot be read becomes a parse error, and never a refusal.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import mcp_types as types

from tierline.capabilities.remote_json_limits import reply_size_problem

Json = dict[str, Any]

MAX_MESSAGE = 64 << 20  # Bytes of one message, on any transport.
BARE_RESULT = "tierline/value"  # The key of a result that was not an object.
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)  # NaN is null, as JavaScript writes it.
_VALUE_START = re.compile(r'(?:\[\s*)?\{\s*(?:"|$)')
_REPLY_HEAD = re.compile(r'\s*\{\s*"jsonrpc"\s*:\s*"2\.0"\s*,\s*"id"\s*:\s*"?(\d{1,18})"?\s*,\s*"(?:result|error)"')
_RESULT_FIRST = re.compile(r'\s*\{\s*"result"\s*:')  # As the TypeScript SDK writes it, with the id last.
_REPLY_TAIL = re.compile(r'"jsonrpc"\s*:\s*"2\.0"\s*,\s*"id"\s*:\s*"?(\d{1,18})"?\s*\}\s*$')
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_FALSE_STARTS = 8  # Of one line of log output, each of which may cost a parse of the whole line.


@dataclass
class JsonRPCScan:
    """What a line, an event or a body holds. Nothing inside another JSON value counts, even if that is cut short."""

    messages: list[Json] = field(default_factory=list)
    has_version: bool = False  # Whether any of `messages` came with its `jsonrpc` member.
    after_log: Json | None = None  # A complete JSON-RPC response that follows log text, and ends the text.
    unfinished: int | None = None  # Where a value starts that more text could complete.
    size_problem: str | None = None  # What it has too much of to be parsed.


def scan_messages(text: str) -> JsonRPCScan:
    if size_problem := _size_problem(text):
        return JsonRPCScan(size_problem=size_problem)
    found = JsonRPCScan()
    is_measured_as_log = False
    position = 0
    false_starts = 0
    has_log = False
    while false_starts < _MAX_FALSE_STARTS and (start := _VALUE_START.search(text, position)):
        has_log = has_log or bool(text[position : start.start()].lstrip("\ufeff").strip())
        found.after_log = None
        if has_log and not is_measured_as_log:  # One quote in a log would hide all that follows it from the count.
            found.size_problem = _size_problem(text[start.start() :], only_json=False)
            is_measured_as_log = True
            if found.size_problem:
                break
        try:
            value, position = _DECODER.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            if _is_truncated(error):
                found.unfinished = start.start()
                break
            position = error.pos
            false_starts += 1
            has_log = True
            continue
        except (ValueError, RecursionError):
            break
        for item in value if isinstance(value, list) else [value]:
            if not (message := _normalize_message(item)):
                has_log = True
            elif not has_log:
                found.messages.append(message)
                found.has_version |= "jsonrpc" in item
            elif item.get("jsonrpc") == "2.0" and "method" not in item and item.keys() & {"result", "error"}:
                found.after_log = message
    if text[position:].strip():
        found.after_log = None
    return found


def _size_problem(text: str, *, only_json: bool = True) -> str | None:
    return reply_size_problem(text.encode(errors="replace"), only_json=only_json)


def decode_messages(text: str, id: object) -> list[Json]:
    """The messages in an event or a body, which belongs to the request with this `id` if that is known."""
    found = scan_messages(text)
    if found.size_problem and not found.messages:
        return unreadable_reply(text, found.size_problem) if id is None else [parse_error(id, found.size_problem)]
    return [*found.messages, found.after_log] if found.after_log else found.messages


def is_incomplete(text: str) -> bool:
    """Whether it is the beginning of a JSON value that more text could complete."""
    if _size_problem(text):
        return False
    try:
        _DECODER.raw_decode(text)
    except (ValueError, RecursionError) as error:
        return isinstance(error, json.JSONDecodeError) and _is_truncated(error)
    return False


def _is_truncated(error: json.JSONDecodeError) -> bool:
    return error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated string")


def unreadable_reply(text: str, reason: str) -> list[Json]:
    """A parse error for the request that the text began to answer, if its id can be told."""
    id = _REPLY_TAIL.search(text[-200:]) if _RESULT_FIRST.match(text) else _REPLY_HEAD.match(text)
    return [parse_error(int(id[1]), reason)] if id else []


def parse_error(id: object, reason: str) -> Json:
    return {"jsonrpc": "2.0", "id": id, "error": {"code": types.PARSE_ERROR, "message": f"its reply {reason}"}}


def encode_message(message: Json) -> str:
    """One line that the SDK can parse."""
    try:
        line = _SURROGATE.sub("\ufffd", json.dumps(message, ensure_ascii=False))
        types.jsonrpc_message_adapter.validate_json(line, by_name=False)
    except (ValueError, RecursionError):
        return json.dumps(parse_error(None if "method" in message else message["id"], "cannot be parsed"))
    return line


def _normalize_message(value: object) -> Json | None:
    # Without `jsonrpc`, any other key marks it as a line of a structured log.
    if not isinstance(value, dict) or not ("jsonrpc" in value or value.keys() <= {"id", "result", "error"}):
        return None
    id = _normalize_id(value.get("id"))
    if value.get("error"):
        return {"jsonrpc": "2.0", "id": id, "error": _normalize_error(value["error"])}
    if "result" in value:
        result = {} if value["result"] is None else value["result"]
        return {"jsonrpc": "2.0", "id": id, "result": result if isinstance(result, dict) else {BARE_RESULT: result}}
    if isinstance(value.get("method"), str):
        message = {"jsonrpc": "2.0", "method": value["method"]}
        if isinstance(value.get("params"), dict):
            message["params"] = value["params"]
        return message if id is None else message | {"id": id}
    return parse_error(id, "has neither a result nor an error") if "jsonrpc" in value and id is not None else None


def _normalize_id(id: object) -> int | str | None:
    if isinstance(id, float) and id.is_integer():
        return int(id)
    return id if isinstance(id, int | str) and not isinstance(id, bool) else None


def _normalize_error(error: object) -> Json:
    fields = error if isinstance(error, dict) else {"message": error}
    code = fields.get("code")
    message = fields.get("message")
    return {
        "code": code if type(code) is int else types.INTERNAL_ERROR,
        "message": message if isinstance(message, str) else json.dumps(error, ensure_ascii=False),
        "data": fields.get("data"),
    }
