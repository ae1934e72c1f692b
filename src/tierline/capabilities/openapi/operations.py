"""Reads the operations of an OpenAPI document, and gives each its arguments as one flat JSON Schema."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qsl

import msgspec
from msgspec import Struct, field

from tierline.capabilities.openapi.document import UnusableOperationError, dereference
from tierline.capabilities.openapi.schemas import RequestSchemaConverter, is_plain_object
from tierline.capabilities.openapi.styles import STYLES
from tierline.core.json_schema import Json

MAX_DESCRIPTION = 10_000  # Characters.
METHODS = ("get", "head", "options", "put", "delete", "post", "patch", "trace")
PATH_VARIABLE = re.compile(r"\{([^{}]+)\}")
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
_IDEMPOTENCY_HEADERS = ("idempotency-key", "x-idempotency-key")
# OpenAPI says to ignore the first three. The others would change where a request goes, or what it does.
_RESERVED_HEADERS = {
    *("accept", "content-type", "authorization"),
    *("host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "expect", "cookie"),
    *("accept-encoding", "x-http-method", "x-http-method-override", "x-method-override"),
}


class OpenAPIEncoding(Struct):
    style: str | None = None
    explode: bool | None = None


class _OpenAPIMediaType(Struct):
    schema: Any = None
    encoding: dict[str, OpenAPIEncoding] = {}


class _OpenAPIParameter(OpenAPIEncoding, kw_only=True):
    name: str
    location: Literal["path", "query", "header", "cookie"] = field(name="in")
    description: str | None = None
    required: bool = False
    schema: Any = None
    content: dict[str, _OpenAPIMediaType] = {}


class _OpenAPIRequestBody(Struct):
    content: dict[str, _OpenAPIMediaType | None] = {}
    description: str | None = None
    required: bool = False


class ListedOperation(NamedTuple):
    """An operation as the document has it. `fields` include those that it inherits from its path and the document."""

    method: str
    path: str
    fields: Json

    @property
    def route(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def fixed_query(self) -> list[tuple[str, str]]:
        """Some documents tell operations apart by a query or a fragment in the path, as in `/files?beta=true`."""
        return parse_qsl(self.path.partition("#")[0].partition("?")[2], keep_blank_values=True)

    @property
    def id(self) -> str:
        return str(self.fields.get("operationId") or self.route_name)

    @property
    def route_name(self) -> str:
        return re.sub(r"\W+", "_", self.route.lower()).strip("_")

    @property
    def description(self) -> str:
        texts = dict.fromkeys(str(self.fields.get(key) or "").strip() for key in ("summary", "description"))
        text = "\n\n".join(filter(None, texts)) or self.route
        return (f"Deprecated. {text}" if self.fields.get("deprecated") else text)[:MAX_DESCRIPTION]


class OpenAPIArgument(NamedTuple):
    name: str  # In the request.
    location: str  # That of a parameter, "field" for a property of the body, or "body" for all of it.
    schema: Json
    required: bool
    style: str = ""  # Empty for a value that is written as JSON.
    explode: bool = False


@dataclass(frozen=True)
class OpenAPIOperation:
    listed: ListedOperation
    arguments: dict[str, OpenAPIArgument]  # By the name that the model uses.
    schema: Json
    idempotency_headers: list[str]
    media_type: str  # Of the body, if it has one.
    requires_body: bool
    encodings: dict[str, OpenAPIEncoding]


def list_operations(document: Json, left_out: dict[str, str]) -> Iterator[ListedOperation]:
    for path, item in document["paths"].items():
        if path.startswith("x-"):
            continue
        try:
            item = msgspec.convert(dereference(document, item) or {}, Json)
            for method in (method for method in item if method.lower() in METHODS):
                own = msgspec.convert(dereference(document, item[method]), Json)
                parameters = [
                    one for owner in (item, own) for one in msgspec.convert(owner.get("parameters") or [], list)
                ]
                servers = own.get("servers") or item.get("servers") or document.get("servers")
                fields = {"security": document.get("security")} | own | {"parameters": parameters, "servers": servers}
                yield ListedOperation(method.upper(), path, fields)
        except (UnusableOperationError, msgspec.ValidationError) as error:
            left_out[path] = str(error)


class OpenAPIOperationReader:
    def __init__(self, document: Json) -> None:
        self._document = document
        self._schemas = RequestSchemaConverter(document)

    def read(self, listed: ListedOperation, supplied: Collection[tuple[str, str]]) -> OpenAPIOperation:
        """`supplied` has the locations and lower-case names of the parameters that the program sets."""
        if listed.method == "TRACE":
            raise UnusableOperationError("TRACE would send the request's credentials back")
        if not listed.path.startswith("/") or "{" in listed.path.partition("?")[2]:
            raise UnusableOperationError("its path must begin with / and have no variable in a query")
        supplied = {*supplied, *(("query", name.lower()) for name, _ in listed.fixed_query)}
        references: list[str] = []
        arguments = []
        idempotency_headers = []
        for parameter in self._parameters(listed):
            name = parameter.name.lower()
            if parameter.location == "header" and name in _IDEMPOTENCY_HEADERS:
                idempotency_headers.append(name)
            elif (parameter.location, name) not in supplied and not (
                parameter.location == "header" and name in _RESERVED_HEADERS
            ):
                arguments.append(self._parameter_argument(parameter, references))
        body = msgspec.convert(dereference(self._document, listed.fields.get("requestBody") or {}), _OpenAPIRequestBody)
        media_type, content = _choose_media_type(body)
        if media_type:
            arguments += self._body_arguments(body, media_type, content, references)
        named = _name_arguments(arguments)
        schema = {
            "type": "object",
            "properties": {name: argument.schema for name, argument in named.items()},
            "required": [name for name, argument in named.items() if argument.required],
            "additionalProperties": False,
        }
        schema = self._schemas.with_definitions(schema, references)
        return OpenAPIOperation(listed, named, schema, idempotency_headers, media_type, body.required, content.encoding)

    def _parameters(self, listed: ListedOperation) -> list[_OpenAPIParameter]:
        variables = PATH_VARIABLE.findall(listed.path)
        found = {("path", name): _OpenAPIParameter(name=name, location="path") for name in variables}
        for node in listed.fields["parameters"]:  # An operation's own come last, and replace those of its path.
            one = msgspec.convert(dereference(self._document, node), _OpenAPIParameter, strict=False)
            if one.location != "path" or one.name in variables:
                found[one.location, one.name.lower() if one.location == "header" else one.name] = one
        return list(found.values())

    def _parameter_argument(self, parameter: _OpenAPIParameter, references: list[str]) -> OpenAPIArgument:
        location = parameter.location
        style = parameter.style or STYLES[location][0]
        if style not in STYLES[location]:
            raise UnusableOperationError(f"a parameter in the {location} cannot have the style {style:.40}")
        explode = style == "form" if parameter.explode is None else parameter.explode
        source = parameter.schema
        for media_type, content in parameter.content.items():
            source = content.schema
            style = "" if _is_json(media_type) else style
        schema = self._schemas.convert_merged(source or {"type": "string"}, references)
        if parameter.description:
            schema["description"] = parameter.description
        return OpenAPIArgument(
            parameter.name, location, schema, parameter.required or location == "path", style, explode
        )

    def _body_arguments(
        self, body: _OpenAPIRequestBody, media_type: str, content: _OpenAPIMediaType, references: list[str]
    ) -> list[OpenAPIArgument]:
        source = content.schema
        match source:
            case {"anyOf": [inner, {"type": "null"}]}:  # A body that may be left out.
                source = inner
        is_form = media_type in (FORM, MULTIPART)
        schema = self._schemas.convert_merged({"type": "string"} if _is_text(media_type) else source, references)
        required = schema.get("required", [])
        if media_type == MULTIPART:
            files = [name for name, part in schema.get("properties", {}).items() if _is_file(part)]
            if files and (set(files) & set(required) or len(files) == len(schema["properties"])):
                raise UnusableOperationError("it uploads a file")
            for name in files:
                del schema["properties"][name]
        properties = schema.get("properties", {})
        has_only_those = schema.get("additionalProperties", not properties) is False
        if is_plain_object(schema) and has_only_those and (body.required or not required):
            fields = {name: {} for name in required} | properties
            return [OpenAPIArgument(name, "field", part, name in required) for name, part in fields.items()]
        if is_form:
            schema["type"] = "object"
        if body.description:
            schema["description"] = body.description
        return [OpenAPIArgument("body", "body", schema, body.required)]


def _choose_media_type(body: _OpenAPIRequestBody) -> tuple[str, _OpenAPIMediaType]:
    offered = {name.partition(";")[0].strip().lower(): content for name, content in body.content.items()}
    for fits in ("application/json".__eq__, _is_json, FORM.__eq__, MULTIPART.__eq__, _is_text):
        for name in filter(fits, offered):
            concrete = "text/plain" if _is_text(name) else "application/json"
            return concrete if "*" in name else name, offered[name] or _OpenAPIMediaType()
    if offered:
        raise UnusableOperationError(f"its body is {', '.join(offered):.100}, and not JSON, a form or text")
    return "", _OpenAPIMediaType()


def _is_json(media_type: str) -> bool:
    return media_type in ("*/*", "application/*") or media_type.partition(";")[0].endswith(("/json", "+json"))


def _is_text(media_type: str) -> bool:
    return media_type.startswith("text/") and not _is_json(media_type)


def _is_file(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    inner = [schema.get("items"), *schema.get("anyOf", ())]
    return schema.get("format") == "binary" or "contentMediaType" in schema or any(map(_is_file, inner))


def _name_arguments(arguments: list[OpenAPIArgument]) -> dict[str, OpenAPIArgument]:
    """Names that a rule can spell. Those that would clash get their location first, as `path_id` and `body_id`."""
    wanted = [re.sub(r"\W+", "_", re.sub(r"^\W+|\W+$", "", one.name))[:50] or "value" for one in arguments]
    uses = Counter(wanted)
    taken = set(wanted)
    named = {}
    for number, (name, argument) in enumerate(zip(wanted, arguments, strict=True), 1):
        if uses[name] > 1 and argument.location != "body":
            name = f"{'body' if argument.location == 'field' else argument.location}_{name}"
            while name in taken:
                name = f"{name}_{number}"
            taken.add(name)
        named[name] = argument
    return named
