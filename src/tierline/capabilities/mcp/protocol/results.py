"""Normalizes the result of each MCP request, so that the SDK's validation passes whatever can be read.

A result is rebuilt from the fields that we use. A field that we do not use can then never spoil it.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, OLDEST_SUPPORTED_VERSION

from tierline.capabilities.mcp.protocol.jsonrpc import BARE_RESULT, Json
from tierline.capabilities.mcp.protocol.schemas import OUTPUT_SCHEMA_KEY
from tierline.capabilities.mcp.taint import LABELS_KEY, shared_labels
from tierline.core.errors import ToolError
from tierline.core.json_schema import input_schema
from tierline.core.json_values import map_text

LEFT_OUT_KEY = "tierline/leftOut"  # Where a listed tool keeps the reason why it cannot be offered.
UNREADABLE_REASON = "cannot be read"
NEEDS_TASKS_REASON = "run only as MCP tasks"
# From 2026-07-28 on. We cache nothing.
_REQUIRED_FIELDS = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
_FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "none": False, "": False}
_BASE64 = re.compile(r"[A-Za-z0-9+/=]{1000,}")


def normalize_result(method: str, result: Json) -> Json:
    """Raises ToolError, with an unknown outcome, if the result does not say how the request ended."""
    if method not in _NORMALIZERS:
        return result
    asks_for_input = result.get("inputRequests") or result.get("requestState") is not None
    if result.get("resultType") == "input_required" and asks_for_input:
        return result
    return _NORMALIZERS[method](result) | _REQUIRED_FIELDS


def _initialize_result(result: Json) -> Json:
    declared = _as_text(_get_field(result, "protocolVersion")) or ""
    known = [version for version in HANDSHAKE_PROTOCOL_VERSIONS if version <= declared]
    version = known[-1] if known else OLDEST_SUPPORTED_VERSION
    return _server_fields(result) | {"protocolVersion": version, "serverInfo": {"name": "", "version": ""}}


def _discover_result(result: Json) -> Json:
    versions = [version for version in _as_list(_get_field(result, "supportedVersions")) if isinstance(version, str)]
    return _server_fields(result) | {"supportedVersions": versions}


def _server_fields(result: Json) -> Json:
    declared = _as_object(result.get("capabilities"))
    capabilities = {
        kind: {"listChanged": _as_flag(_get_field(declared[kind], "listChanged")) is True}
        for kind in ("tools", "prompts", "resources")
        if declared.get(kind) not in (None, False)
    }
    instructions = result.get("instructions")
    if isinstance(instructions, list):
        instructions = "\n".join(filter(None, map(_as_text, instructions)))
    return {"capabilities": capabilities, "instructions": instructions if isinstance(instructions, str) else None}


def _call_result(result: Json) -> Json:
    content = [_content_block(item) for item in _as_list(result.get("content"))]
    data = _get_field(result, "structuredContent")
    flag = _get_field(result, "isError")
    if not content and data is None:
        is_pending = result.get("resultType") not in (None, "complete") or "taskId" in _as_object(result.get("task"))
        if is_pending or _as_flag(flag) is None:
            raise ToolError("The server's answer does not say how the call ended", outcome="unknown")
        if flag is None and result.get("error"):  # The server put its error where the result belongs.
            flag = True
        data = _stray_data(result)
    if content and data in ({}, []):  # Some serializers write every field.
        data = None
    return {
        "content": content,
        "structuredContent": data if data is None or isinstance(data, dict) else {"result": data},
        "isError": _as_flag(flag) is not False,
        "_meta": _as_object(result.get("_meta")),
    }


def _stray_data(result: Json) -> Any:
    """What a server returned outside the fields for it. Before 2024-11-05 that was `toolResult`."""
    if BARE_RESULT in result or "toolResult" in result:
        return result.get(BARE_RESULT, result.get("toolResult"))
    usual = {"content", "structuredContent", "structured_content", "isError", "is_error", "_meta", *_REQUIRED_FIELDS}
    return {key: value for key, value in result.items() if key not in usual and value is not None} or None


def _content_block(item: object) -> Json:
    """A block of a kind that we do not know is shown as its JSON."""
    match item:
        case {"type": "image" | "audio" as kind, "data": str(data)}:
            mime_type = _as_text(_get_field(item, "mimeType")) or ""
            return {"type": kind, "data": _without_data_url(data), "mimeType": mime_type}
        case {"type": "resource_link", "uri": str(uri)}:
            return {"type": "resource_link", "uri": uri, "name": _as_text(_get_field(item, "name")) or ""}
        case {"type": "resource", "resource": dict(resource)}:
            return {"type": "resource", "resource": _resource_contents(resource)}
        case {"type": "text", "text": text}:
            return {"type": "text", "text": _as_text(text) or ""}
        case {"type": "text", **rest} if not rest:
            return {"type": "text", "text": ""}
        case {"text": str(text), **rest} if not any(rest.values()):
            return {"type": "text", "text": text}
    return {"type": "text", "text": _json_without_base64(item)}


def _resource_contents(item: object) -> Json:
    head = {"uri": _as_text(_get_field(item, "uri")) or "", "mimeType": _as_text(_get_field(item, "mimeType"))}
    text = _as_text(_get_field(item, "text"))
    if not text and isinstance(blob := _get_field(item, "blob"), str):
        return head | {"blob": _without_data_url(blob)}
    return head | {"text": _json_without_base64(item) if text is None else text}


def _read_result(result: Json) -> Json:
    contents = result.get("contents", result.get("content", _stray_data(result)))
    return {"contents": [_resource_contents(item) for item in _as_list(contents)]}


def _prompt_result(result: Json) -> Json:
    messages = _as_list(result.get("messages", _stray_data(result)))
    parts = [part for message in messages for part in _as_list(_as_object(message).get("content", message))]
    return {"messages": [{"role": "user", "content": _content_block(part)} for part in parts]}


def _tool_entry(item: Json) -> Json:
    schema = input_schema(_get_field(item, "inputSchema") or item.get("parameters"))
    left_out = None
    if schema is None:
        left_out = UNREADABLE_REASON
    elif _get_field(item.get("execution"), "taskSupport") == "required":
        left_out = NEEDS_TASKS_REASON
    hints = item.get("annotations")
    labels = _as_object(item.get("_meta")).get(LABELS_KEY)
    return {
        "description": _as_text(item.get("description")) or _as_text(item.get("title")),
        "inputSchema": schema or {"type": "object"},
        # A hint that is neither true nor false counts as the stricter of the two.
        "annotations": {
            "readOnlyHint": _as_flag(_as_object(hints).get("readOnlyHint")) is True,
            "idempotentHint": _as_flag(_as_object(hints).get("idempotentHint")) is True,
            "openWorldHint": _as_flag(_get_field(hints, "openWorldHint")) is not False,
        },
        # The output schema is kept from the SDK, which would refuse a result that does not fit it.
        "_meta": {
            LABELS_KEY: shared_labels(labels) if labels is not None else None,
            OUTPUT_SCHEMA_KEY: _get_field(item, "outputSchema"),
            LEFT_OUT_KEY: left_out,
        },
    }


def _prompt_entry(item: Json) -> Json:
    arguments = item.get("arguments")
    listed = list(arguments) if isinstance(arguments, dict) else _as_list(arguments)
    names = [_as_text(part.get("name") if isinstance(part, dict) else part) for part in listed]
    return _name_and_description(item) | {"arguments": [{"name": name} for name in names if name]}


def _name_and_description(item: Json) -> Json:
    return {"name": _as_text(item.get("name")) or "", "description": _as_text(item.get("description"))}


def _page_normalizer(kind: str, key: str, entry: Callable[[Json], Json]) -> Callable[[Json], Json]:
    """An entry without its `key` cannot be referred to, and is skipped."""

    def normalize(result: Json) -> Json:
        items = _as_list(result.get(BARE_RESULT, _get_field(result, kind)))
        entries = [entry(item) | {key: value} for item in items if (value := _as_text(_get_field(item, key)))]
        return {kind: entries, "nextCursor": _as_text(_get_field(result, "nextCursor"))}

    return normalize


def _get_field(owner: object, name: str) -> Any:
    """Python servers that dump a model without its aliases write the name in snake case."""
    fields = _as_object(owner)
    return fields[name] if name in fields else fields.get(re.sub("[A-Z]", r"_\g<0>", name).lower())


def _as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _as_list(value: object) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if item not in (None, {})]


def _as_text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_flag(value: object) -> bool | None:
    """None if it reads as neither true nor false. A missing one is false."""
    return _FLAGS.get(str(value).lower())


def _json_without_base64(value: object) -> str:
    return _as_text(map_text(value, lambda text: _BASE64.sub("[base64 left out]", text), depth=-1)) or ""


def _without_data_url(data: str) -> str:
    return data.partition(",")[2] if data.startswith("data:") else data


_NORMALIZERS: dict[str, Callable[[Json], Json]] = {
    "initialize": _initialize_result,
    "server/discover": _discover_result,
    "tools/call": _call_result,
    "resources/read": _read_result,
    "prompts/get": _prompt_result,
    "tools/list": _page_normalizer("tools", "name", _tool_entry),
    "prompts/list": _page_normalizer("prompts", "name", _prompt_entry),
    "resources/list": _page_normalizer("resources", "uri", _name_and_description),
    "resources/templates/list": _page_normalizer("resourceTemplates", "uriTemplate", _name_and_description),
}
