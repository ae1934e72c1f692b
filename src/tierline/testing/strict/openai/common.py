"""What the mocks of Chat Completions and Responses share: names, strict schemas, files and errors."""

import re

from tierline.core.errors import ModelError
from tierline.core.messages import Attachment, ToolSpec
from tierline.testing.strict import images, rules
from tierline.testing.strict.openai import models
from tierline.testing.strict.prompt_cache import MockPrompt, MockPromptBlock
from tierline.testing.strict.protocol import Json, StrictErrorResponse, StrictRequest
from tierline.testing.strict.rules import RequestRejectedError, require
from tierline.testing.strict.services import MockedService

NAME_PATTERN = re.compile(r"[A-Za-z0-9_-]{1,64}")

_DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.DOTALL)
_ERRORS = {
    "auth": (401, "invalid_request_error", "invalid_api_key"),
    "quota": (429, "insufficient_quota", "insufficient_quota"),
    "rate": (429, "requests", "rate_limit_exceeded"),
    "transport": (503, "server_error", None),
    "overflow": (400, "invalid_request_error", "context_length_exceeded"),
}


def encode_error(error: ModelError, service: MockedService) -> StrictErrorResponse:
    status, type, code = _ERRORS.get(error.kind, (400, "invalid_request_error", None))
    fields: Json = {"message": str(error), "type": type, "param": None, "code": code}
    if isinstance(error, RequestRejectedError):
        status = error.status or status
        fields |= {"param": error.param, "code": error.code or code}
    if service.name != "mistral":
        return StrictErrorResponse(status, {"error": fields}, error.retry_after)
    if status == 422:  # Mistral lists the fields that fail validation.
        fields["message"] = {"detail": [{"loc": ["body", *fields["param"].split(".")], "msg": str(error)}]}
    return StrictErrorResponse(status, {"object": "error"} | fields, error.retry_after)


def automatic_cache_prompt(exchange: StrictRequest, items: list[Json], instructions: str = "") -> MockPrompt:
    """Some models read the field `instructions` after the input, and so never cache it."""
    model = models.find_gpt_model(exchange)
    uncached = ""
    if model and not model.caches_instructions:
        uncached = instructions
        instructions = ""
    blocks = [MockPromptBlock(content) for content in (exchange.body.get("tools"), instructions, *items)]
    writes = model is not None and model.reports_cache_writes
    return MockPrompt(blocks, automatic=True, reports_writes=writes, uncached=uncached)


def check_sampling(body: Json) -> None:
    rules.check_range(body, "temperature", 0, 2)
    rules.check_range(body, "top_p", 0, 1)


def read_tool(function: Json) -> ToolSpec:
    parameters = function.get("parameters") or {"type": "object"}
    if function.get("strict"):
        _check_strict_schema(parameters)
    return ToolSpec(function["name"], function.get("description") or "", parameters)


def read_output_schema(format: Json) -> Json:
    """The schema in a format of the type `json_schema`."""
    require(NAME_PATTERN.fullmatch(format["name"]), f"The format's name {format['name']!r} is illegal.")
    schema: Json = format["schema"]
    require(schema.get("type") == "object", "The schema of the answer is no object.")
    if format.get("strict"):
        _check_strict_schema(schema)
    return schema


def read_image(exchange: StrictRequest, url: str) -> Attachment:
    if url.startswith(("http://", "https://")):
        return Attachment(b"", "image/*", url)  # It is never fetched.
    found = read_data_url(url, "")
    require(found.media_type in rules.IMAGE_SIGNATURES, f"{found.media_type} is not a supported type of image.")
    if models.find_gpt_model(exchange) and not images.longest_side(found.data):
        raise RequestRejectedError("You uploaded an unsupported image.", code="image_parse_error")
    return found


def read_file(part: Json) -> Attachment:
    require(part.get("filename"), "A file that is sent as data needs a filename.")
    return read_data_url(part["file_data"], part["filename"])


def read_data_url(url: str, name: str) -> Attachment:
    found = _DATA_URL.fullmatch(url)
    if not found:
        raise RequestRejectedError("A file must be sent as a data URL in base64.")
    return rules.decode_attachment(found[2], found[1], name)


def _check_strict_schema(schema: Json) -> None:
    rules.check_no_additional_properties(schema)
    rules.check_keywords(schema, {"oneOf", "allOf"})
    for part in rules.subschemas(schema):
        optional = set(part.get("properties", ())) - set(part.get("required", ()))
        require(not optional, f"In a strict schema, every property is required: {sorted(optional)}.")
        require("$ref" not in part or len(part) == 1, "In a strict schema, $ref stands alone.")
