"""The rules that Bedrock applies to a well-formed Converse request, for all models and for each vendor's.

Sources: the documentation in botocore 1.45.8's service model, and pydantic-ai 2.84.0 (providers/bedrock.py).
"""

import re
from dataclasses import dataclass, replace
from itertools import pairwise

from tierline.testing.strict import images, rules
from tierline.testing.strict.openai import models
from tierline.testing.strict.protocol import Json, StrictRequest
from tierline.testing.strict.rules import RequestRejectedError, require

_FILE_KINDS = ("image", "document")
_FILE_LIMITS = {"image": (20, 3.75), "document": (5, 4.5)}  # How many one message may have, and the MB of each.
_DOCUMENT_NAME = re.compile(r"(?:[A-Za-z0-9()\[\]-]|\s(?!\s))+")


@dataclass(frozen=True)
class StrictBedrockVendor:
    cache_points: tuple[str, ...] = ()  # Where they may stand.
    beside_results: tuple[str, ...] = ("text", *_FILE_KINDS)
    inside_results: tuple[str, ...] = ("image",)
    refused_fields: tuple[str, ...] = ()
    assistant_first: bool = False


_ALL_CACHE_POINT_SECTIONS = ("tools", "system", "messages")
_SAMPLING_FIELDS = ("temperature", "topP", "stopSequences")
_MISTRAL = StrictBedrockVendor(beside_results=(), inside_results=("document",))
_VENDORS = {
    "anthropic.": StrictBedrockVendor(_ALL_CACHE_POINT_SECTIONS, ("text", "image"), _FILE_KINDS, assistant_first=True),
    "amazon.nova": StrictBedrockVendor(("system", "messages")),
    "meta.": StrictBedrockVendor(
        beside_results=(), inside_results=_FILE_KINDS, refused_fields=("toolChoice.any", "toolChoice.tool")
    ),
    "mistral.": _MISTRAL,
    "mistral.mistral-large-3": replace(
        _MISTRAL, beside_results=("text", "image"), refused_fields=("stopSequences",), assistant_first=True
    ),
    "writer.": StrictBedrockVendor(beside_results=(), refused_fields=("status",)),
    "openai.": StrictBedrockVendor(inside_results=(), refused_fields=_SAMPLING_FIELDS),
    "openai.gpt-oss": StrictBedrockVendor(),
    "xai.": StrictBedrockVendor(refused_fields=_SAMPLING_FIELDS),
    "qwen.": StrictBedrockVendor(inside_results=()),
    "moonshot": StrictBedrockVendor(inside_results=()),
    "deepseek.": StrictBedrockVendor(),
}
_UNKNOWN_VENDOR = StrictBedrockVendor(_ALL_CACHE_POINT_SECTIONS, inside_results=_FILE_KINDS)


def find_vendor(model: str) -> StrictBedrockVendor | None:
    """By an id, or an ARN, that may have a region's prefix."""
    id = model.rpartition("/")[2]
    return rules.lookup_by_prefix(_VENDORS, id) or rules.lookup_by_prefix(_VENDORS, id.partition(".")[2])


def check_request(exchange: StrictRequest) -> None:
    body = exchange.body
    vendor = find_vendor(exchange.model) or _UNKNOWN_VENDOR
    messages = body.get("messages", [])
    roles = [message["role"] for message in messages if message["role"] != "system"]
    require(roles and (vendor.assistant_first or roles[0] == "user"), "A conversation must start with a user message.")
    require(
        all(first != second for first, second in pairwise(roles)),
        "A conversation must alternate between user and assistant roles.",
    )
    for number, message in enumerate(messages):
        _check_message(message, f"messages.{number}", vendor)
    blocks = [block for message in messages for block in message["content"]]
    require(
        "toolConfig" in body or not any("toolUse" in block or "toolResult" in block for block in blocks),
        "The toolConfig field must be defined when using toolUse and toolResult content blocks.",
    )
    _check_files([*blocks, *(inner for block in blocks for inner in block.get("toolResult", {}).get("content", ()))])
    _check_cache_points(body, vendor)
    _check_fields(exchange, blocks, vendor)


def _check_message(message: Json, path: str, vendor: StrictBedrockVendor) -> None:
    content = message["content"]
    kinds = [next(iter(block)) for block in content]
    require(content, f"The content field in the Message object at {path} is empty.")
    require(
        message["role"] == "user" or set(kinds).isdisjoint(_FILE_KINDS),
        "Only a user message can have images or documents.",
    )
    require(message["role"] != "user" or "reasoningContent" not in kinds, "User messages cannot contain reasoning.")
    require("document" not in kinds or "text" in kinds, "A text block must be included when using documents.")
    for kind, (limit, _) in _FILE_LIMITS.items():
        require(kinds.count(kind) <= limit, f"You can't include more than {limit} {kind}s in a message.")
    require(
        "toolResult" not in kinds or set(kinds) <= {"toolResult", "cachePoint", *vendor.beside_results},
        "Conversation blocks and tool result blocks cannot be provided in the same turn.",
    )
    for index, block in enumerate(content):
        where = f"{path}.content.{index}"
        require(block.get("text", ".").strip(), f"The text field in the ContentBlock object at {where} is blank.")
        if "toolResult" not in block:
            continue
        result = block["toolResult"]["content"]
        require(result, f"The content field at {where}.toolResult is empty.")
        for inner in result:
            kind = next(iter(inner))
            require(
                kind not in _FILE_KINDS or kind in vendor.inside_results,
                f"This model doesn't support the {kind} field in a toolResult.",
            )
            require(
                isinstance(inner.get("json", {}), dict | None),
                f"The format of the value at {where}.toolResult is invalid. Provide a json object for the field.",
            )


def _check_files(blocks: list[Json]) -> None:
    names = [block["document"]["name"] for block in blocks if "document" in block]
    require(
        all(map(_DOCUMENT_NAME.fullmatch, names)),
        "The document file name can only contain alphanumeric characters, whitespace characters, hyphens, "
        "parentheses, and square brackets. The name can't contain more than one consecutive whitespace character.",
    )
    require(len(set(names)) == len(names), "Messages can't contain duplicate document names.")
    for kind, (_, megabytes) in _FILE_LIMITS.items():
        for source in (block[kind]["source"] for block in blocks if kind in block):
            data = rules.from_base64(source.get("bytes", ""))
            require(len(data) <= megabytes * 1024 * 1024, f"The {kind} exceeds {megabytes} MB maximum.")
            if kind == "image" and data:
                side = images.longest_side(data)
                require(side, "Could not process image")
                require(
                    (side or 0) <= 8000, "At least one of the image dimensions exceed max allowed size: 8000 pixels"
                )


def _check_cache_points(body: Json, vendor: StrictBedrockVendor) -> None:
    lists = [("tools", body.get("toolConfig", {}).get("tools", [])), ("system", body.get("system", []))]
    lists += [("messages", message["content"]) for message in body["messages"]]
    start: Json = {}
    pairs = [(where, *pair) for where, blocks in lists for pair in pairwise([start, *blocks])]
    points = [(where, before) for where, before, block in pairs if "cachePoint" in block]
    if points and not vendor.cache_points:
        message = "You invoked an unsupported model or your request did not allow prompt caching."
        raise RequestRejectedError(message, status=403, code="AccessDeniedException")
    require(len(points) <= 4, f"A maximum of 4 blocks with cache_control may be provided. Found {len(points)}.")
    for where, before in points:
        require(where in vendor.cache_points, f"Malformed input request: extraneous key [cachePoint] in {where}.")
        require(before and "cachePoint" not in before, "There is nothing available to cache.")
        require("reasoningContent" not in before, "Cache point cannot be inserted after reasoning block.")
        document = before.get("document")
        require(
            not document or document.get("format") == "pdf" or document.get("citations", {}).get("enabled"),
            "Cache point cannot be inserted after this document block.",
        )


def _check_fields(exchange: StrictRequest, blocks: list[Json], vendor: StrictBedrockVendor) -> None:
    body = exchange.body
    choice = body.get("toolConfig", {}).get("toolChoice", {})
    used = {*body.get("inferenceConfig", ()), *(f"toolChoice.{kind}" for kind in choice)}
    used.update(name for block in blocks for name in block.get("toolResult", ()))
    for name in vendor.refused_fields:
        require(name not in used, f"This model doesn't support the {name} field. Remove {name} and try again.")
    extra = body.get("additionalModelRequestFields") or {}
    require(
        not (choice and "tool_choice" in extra),
        "The additional field tool_choice conflicts with the existing field toolConfig.toolChoice.",
    )
    if models.find_gpt_model(exchange):
        require("reasoning_effort" not in extra, "Unknown parameter: 'reasoning_effort'.")
    models.check_effort(exchange, extra.get("reasoning_effort") or extra.get("reasoning", {}).get("effort"))
