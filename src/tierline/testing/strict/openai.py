"""What OpenAI's two protocols have in common: names, strict schemas, files and errors."""

import re

from tierline.core.errors import ModelError
from tierline.core.messages import Attachment, ToolSpec
from tierline.testing.strict import images, openai_models, rules
from tierline.testing.strict.caching import Block, Prompt
from tierline.testing.strict.rules import RejectedError, require
from tierline.testing.strict.services import Service
from tierline.testing.strict.wire import Exchange, Failure, Json

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")

_DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.DOTALL)
_ERRORS = {
    "auth": (401, "invalid_request_error", "invalid_api_key"),
    "quota": (429, "insufficient_quota", "insufficient_quota"),
    "rate": (429, "requests", "rate_limit_exceeded"),
    "transport": (503, "server_error", None),
    "overflow": (400, "invalid_request_error", "context_length_exceeded"),
}


def failure(error: ModelError, service: Service) -> Failure:
    status, type, code = _ERRORS.get(error.kind, (400, "invalid_request_error", None))
    fields: Json = {"message": str(error), "type": type, "param": None, "code": code}
    if isinstance(error, RejectedError):
        status = error.status or status
        fields |= {"param": error.param, "code": error.code or code}
    if service.name != "mistral":
        return Failure(status, {"error": fields}, error.retry_after)
    if status == 422:  # Mistral lists the fields that fail validation.
        fields["message"] = {"detail": [{"loc": ["body", *fields["param"].split(".")], "msg": str(error)}]}
    return Failure(status, {"object": "error"} | fields, error.retry_after)


def prompt(exchange: Exchange, items: list[Json], instructions: str = "") -> Prompt:
    """Some models read the field `instructions` after the input, and so never cache it."""
    model = openai_models.find(exchange)
    last = model is not None and not model.caches_instructions
    blocks = [Block(content) for content in (exchange.body.get("tools"), "" if last else instructions, *items)]
    writes = model is not None and model.reports_cache_writes
    return Prompt(blocks, automatic=True, reports_writes=writes, uncached=instructions if last else "")


def check_sampling(body: Json) -> None:
    rules.check_range(body, "temperature", 0, 2)
    rules.check_range(body, "top_p", 0, 1)


def tool(function: Json) -> ToolSpec:
    parameters = function.get("parameters") or {"type": "object"}
    if function.get("strict"):
        _check_strict(parameters)
    return ToolSpec(function["name"], function.get("description") or "", parameters)


def output(format: Json) -> Json:
    """The schema in a format of the type `json_schema`."""
    require(NAME.fullmatch(format["name"]), f"The format's name {format['name']!r} is illegal.")
    schema: Json = format["schema"]
    require(schema.get("type") == "object", "The schema of the answer is no object.")
    if format.get("strict"):
        _check_strict(schema)
    return schema


def image(exchange: Exchange, url: str) -> Attachment:
    if url.startswith(("http://", "https://")):
        return Attachment(b"", "image/*", url)  # It is never fetched.
    found = inline(url, "")
    require(found.media_type in rules.IMAGES, f"{found.media_type} is not a supported type of image.")
    if openai_models.find(exchange) and not images.longest_side(found.data):
        raise RejectedError("You uploaded an unsupported image.", code="image_parse_error")
    return found


def file(part: Json) -> Attachment:
    require(part.get("filename"), "A file that is sent as data needs a filename.")
    return inline(part["file_data"], part["filename"])


def inline(url: str, name: str) -> Attachment:
    found = _DATA_URL.fullmatch(url)
    if not found:
        raise RejectedError("A file must be sent as a data URL in base64.")
    return rules.attachment(found[2], found[1], name)


def _check_strict(schema: Json) -> None:
    rules.check_closed(schema)
    rules.check_keywords(schema, {"oneOf", "allOf"})
    for part in rules.subschemas(schema):
        optional = set(part.get("properties", ())) - set(part.get("required", ()))
        require(not optional, f"In a strict schema, every property is required: {sorted(optional)}.")
        require("$ref" not in part or len(part) == 1, "In a strict schema, $ref stands alone.")
