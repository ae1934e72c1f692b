"""The rules that known Claude models apply to settings, schemas and images, on every service that hosts them.

The limits are from Anthropic's guides and pydantic-ai 2.84.0. The wording is from its list of errors and from
refusals that users have published.
"""

import re
from collections.abc import Iterator
from typing import Any

from tierline.testing.strict import images, rules
from tierline.testing.strict.anthropic.models import StrictClaudeProfile
from tierline.testing.strict.protocol import Json, StrictRequest, content_parts
from tierline.testing.strict.rules import RequestRejectedError, require

BINDING_BETA = "thinking-binding-controls-2026-08-01"

_MB = 1024 * 1024
_REQUEST_MB = {"aws": 20, "google": 30}  # Elsewhere 32.
_IMAGE_MB = {"aws": 5, "google": 5}  # In base64. Elsewhere 10.
_PROPERTY_NAME_PATTERN = "^[a-zA-Z0-9_.-]{1,64}$"
_USE_ADAPTIVE_ADVICE = '"thinking.type.adaptive" and "output_config.effort" to control thinking behavior.'
_NO_FORMAT_ON_CONVERSE = ("claude-opus-4-1", "claude-fable-5")
# Anthropic publishes no figures for these two refusals. These stand in, so that a test can reach them.
_GRAMMAR_PROPERTIES = 200
_GRAMMAR_UNIONS = 64


def check_request(exchange: StrictRequest, model: StrictClaudeProfile) -> None:
    if exchange.size > _REQUEST_MB.get(exchange.service.cloud or "", 32) * _MB:
        raise RequestRejectedError("Request exceeds the maximum size", status=413, code="request_too_large")
    _check_thinking(exchange, model)
    _check_settings(exchange.body, model)
    _check_tool_schemas(exchange.body)
    _check_strict_schemas(exchange, model)
    _check_breakpoints(exchange.body)
    _check_images(exchange, model)


def requested_betas(exchange: StrictRequest) -> set[str]:
    # Converse passes no header on to the model.
    headers = () if exchange.service.protocol == "converse" else exchange.headers.get_all("anthropic-beta", ())
    named = {name.strip() for header in headers for name in header.split(",")}
    return named | set(exchange.body.get("anthropic_beta", ()))


def thinking_type(body: Json, model: StrictClaudeProfile) -> str:
    default = "adaptive" if model.thinks_by_default else "disabled"
    return str(body["thinking"]["type"]) if body.get("thinking") else default


def forces_tool(body: Json) -> bool:
    return body.get("tool_choice", {}).get("type") in ("any", "tool")


def message_blocks(body: Json) -> Iterator[tuple[str, str, Json]]:
    """Each block of the conversation, after its path and its role."""
    for number, message in enumerate(body["messages"]):
        for index, block in enumerate(content_parts(message["content"])):
            yield f"messages.{number}.content.{index}", message["role"], block


def normalize_block(block: Json) -> Json:
    """What the model reads of a block: no cache marker, no field left at its default, and no shorthand."""
    kept = {name: value for name, value in block.items() if name != "cache_control" and value not in (None, False, [])}
    if block.get("type") == "tool_result":
        kept["content"] = [normalize_block(inner) for inner in content_parts(block.get("content") or [])]
    return kept


def _nested_blocks(body: Json) -> Iterator[tuple[str, Json]]:
    for path, _, block in message_blocks(body):
        if block["type"] == "tool_result":
            inside = enumerate(content_parts(block.get("content") or []))
            yield from ((f"{path}.tool_result.content.{index}", inner) for index, inner in inside)
        yield path, block


def _check_thinking(exchange: StrictRequest, model: StrictClaudeProfile) -> None:
    thinking = exchange.body.get("thinking") or {}
    type = thinking_type(exchange.body, model)
    require(type in model.thinking_types, _unsupported_thinking_message(type, model))
    controls = BINDING_BETA in requested_betas(exchange)
    require(
        not controls or exchange.service.cloud != "azure",
        f"Unexpected value(s) `{BINDING_BETA}` for the `anthropic-beta` header.",
    )
    allowed = {
        "display": type in ("adaptive", "enabled"),
        "budget_tokens": type == "enabled",
        "block_binding": type == "adaptive" and controls,
    }
    for name in thinking:
        require(name == "type" or allowed.get(name), f"thinking.{type}.{name}: Extra inputs are not permitted")
    require(
        thinking.get("display") in (None, "summarized", "omitted", "updates", "titles"),
        f"thinking.{type}.display: Input should be 'summarized' or 'omitted'",
    )
    require(
        (thinking.get("block_binding") or {}).get("prefix_mismatch_behavior") in (None, "error", "drop_block"),
        "thinking.adaptive.block_binding.prefix_mismatch_behavior: Input should be 'error' or 'drop_block'",
    )


def _unsupported_thinking_message(type: str, model: StrictClaudeProfile) -> str:
    refusal = f'"thinking.type.{type}" is not supported for this model.'
    if type == "adaptive":
        return "adaptive thinking is not supported on this model"
    if type == "disabled" and "between_tools" in model.thinking_types:
        return f'{refusal} Use "thinking.type.between_tools" for the lowest thinking setting, or {_USE_ADAPTIVE_ADVICE}'
    if type in ("enabled", "disabled") and "adaptive" in model.thinking_types:
        return f"{refusal} Use {_USE_ADAPTIVE_ADVICE}"
    return refusal


def _check_settings(body: Json, model: StrictClaudeProfile) -> None:
    thinks = thinking_type(body, model) in ("adaptive", "enabled")
    for name in ("temperature", "top_p", "top_k"):
        require(model.sampling != "none" or name not in body, f"`{name}` is deprecated for this model.")
    require(
        model.sampling == "both" or not {"temperature", "top_p"} <= set(body),
        "`temperature` and `top_p` cannot both be specified for this model. Please use only one.",
    )
    require(not thinks or "top_k" not in body, "`top_k` must be unset when thinking is enabled.")
    require(
        model.forced_tool_choice or not forces_tool(body),
        'tool_choice: type "tool" and "any" are not supported for this model.',
    )
    require(
        body["max_tokens"] <= model.max_tokens,
        f"max_tokens: {body['max_tokens']} > {model.max_tokens}, "
        "which is the maximum allowed number of output tokens for this model",
    )
    if (effort := body.get("output_config", {}).get("effort")) is None:
        return
    require(model.efforts, "This model does not support the effort parameter.")
    require(
        effort in model.efforts,
        f"This model does not support effort level '{effort}'. Supported levels: {', '.join(sorted(model.efforts))}.",
    )
    require(
        thinks or effort not in ("xhigh", "max") or not model.top_effort_needs_thinking,
        f"output_config.effort '{effort}' is not supported when thinking is disabled on this model. "
        "Use effort 'high' or below, or enable thinking.",
    )


def _check_tool_schemas(body: Json) -> None:
    """Every published refusal names the top level of the schema, so deeper levels are let through."""
    for index, tool in enumerate(body.get("tools", ())):
        schema = tool.get("input_schema", {})
        path = f"tools.{index}.custom.input_schema"
        require(
            {"oneOf", "allOf", "anyOf"}.isdisjoint(schema),
            f"{path}: input_schema does not support oneOf, allOf, or anyOf at the top level",
        )
        require(
            all(re.fullmatch(_PROPERTY_NAME_PATTERN, name) for name in schema.get("properties", ())),
            f"{path}.properties: Property keys should match pattern '{_PROPERTY_NAME_PATTERN}'",
        )


def _check_strict_schemas(exchange: StrictRequest, model: StrictClaudeProfile) -> None:
    body = exchange.body
    tools = [tool["input_schema"] for tool in body.get("tools", ()) if tool.get("strict")]
    format = body.get("output_config", {}).get("format")
    schemas = [*tools, format["schema"]] if format else tools
    withheld = exchange.service.protocol == "converse" and exchange.name.startswith(_NO_FORMAT_ON_CONVERSE)
    supported = model.structured_output and not withheld
    require(supported or not format, f"'{exchange.model}' does not support output format.")
    require(supported or not tools, f"'{exchange.model}' does not support strict tools.")
    require(not any(map(_is_recursive, schemas)), "Circular reference detected in schema definitions.")
    raised = model.raised_schema_limits and exchange.service.cloud in (None, "azure")
    limit = 256 if raised else 20
    require(
        len(tools) <= limit, f"Too many strict tools ({len(tools)}). The maximum number of strict tools is {limit}."
    )
    if not raised:
        _check_complexity(schemas)


def _check_complexity(schemas: list[Json]) -> None:
    # The two published limits count only what is reached without following a $ref.
    inline = _all_properties([schema | {"$defs": {}, "definitions": {}} for schema in schemas])
    optional = sum(not required for _, required in inline)
    unions = sum(_is_union(schema) for schema, _ in inline)
    require(
        optional <= 24,
        f"Schemas contains too many optional parameters ({optional}). Reduce their number (limit: 24).",
    )
    require(
        unions <= 16,
        f"Schemas contains too many parameters with union types ({unions} parameters with type arrays or anyOf). "
        "Reduce their number (limit: 16 parameters with unions).",
    )
    every = [schema for schema, _ in _all_properties(schemas)]
    require(sum(map(_is_union, every)) <= _GRAMMAR_UNIONS, "Schema is too complex for compilation.")
    require(len(every) <= _GRAMMAR_PROPERTIES, "The compiled grammar is too large. Simplify your tool schemas.")


def _all_properties(schemas: list[Json]) -> list[tuple[Any, bool]]:
    """The schema of each property at any depth, and whether it is required."""
    return [
        (inner, name in part.get("required", ()))
        for schema in schemas
        for part in rules.subschemas(schema)
        for name, inner in part.get("properties", {}).items()
    ]


def _is_union(schema: Any) -> bool:
    return isinstance(schema, dict) and ("anyOf" in schema or isinstance(schema.get("type"), list))


def _is_recursive(schema: Json) -> bool:
    """Whether a definition leads back to itself. A reference to the root is accepted."""
    refers = {
        f"#/{group}/{name}": {part.get("$ref") for part in rules.subschemas(definition)}
        for group in ("$defs", "definitions")
        for name, definition in schema.get(group, {}).items()
    }
    while leaves := [name for name, targets in refers.items() if targets.isdisjoint(refers)]:
        for name in leaves:
            del refers[name]
    return bool(refers)


def _check_breakpoints(body: Json) -> None:
    nested = list(_nested_blocks(body))
    for path, block in nested:
        marked_thinking = block["type"].endswith("thinking") and block.get("cache_control")
        require(not marked_thinking, f"{path}.thinking.cache_control: Extra inputs are not permitted")
    blocks = [*body.get("tools", ()), *content_parts(body.get("system") or []), *(block for _, block in nested), body]
    ttls = [block["cache_control"].get("ttl") or "5m" for block in blocks if block.get("cache_control")]
    require(len(ttls) <= 4, f"A maximum of 4 blocks with cache_control may be provided. Found {len(ttls)}.")
    require(set(ttls) <= {"5m", "1h"}, "cache_control.ttl: Input should be '5m' or '1h'")
    require(ttls == sorted(ttls), "A ttl='1h' cache_control block must not come after a ttl='5m' cache_control block.")


def _check_images(exchange: StrictRequest, model: StrictClaudeProfile) -> None:
    cloud = exchange.service.cloud or ""
    blocks = list(_nested_blocks(exchange.body))
    found = [(path, block["source"]) for path, block in blocks if block["type"] == "image"]
    require(len(found) <= model.max_images, f"Too much media: {len(found)} images > {model.max_images}")
    documents = sum(block["type"] == "document" for _, block in blocks) if cloud in ("aws", "google") else 0
    many = len(found) + documents > 20
    megabytes = _IMAGE_MB.get(cloud, 10)
    for path, source in found:
        if source["type"] != "base64":
            continue
        where = f"{path}.image.source.base64"
        size = len(source["data"])
        require(
            size <= megabytes * _MB,
            f"{where}: image exceeds {megabytes} MB maximum: {size} bytes > {megabytes * _MB} bytes",
        )
        data = rules.from_base64(source["data"])
        start = rules.IMAGE_SIGNATURES.get(source["media_type"])
        require(start, f"{where}.media_type: Input should be 'image/jpeg', 'image/png', 'image/gif' or 'image/webp'")
        side = images.longest_side(data)
        if side is None:
            raise RequestRejectedError("Could not process image")
        require(
            start and re.match(start, data),
            f"{where}.data: Image does not match the provided media type {source['media_type']}",
        )
        too_large = f"{where}.data: At least one of the image dimensions exceed max allowed size"
        require(side <= 8000, f"{too_large}: 8000 pixels")
        require(side <= 2000 or not many, f"{too_large} for many-image requests: 2000 pixels")
