"""Builds the HTTP request of an operation from valid arguments. No argument can reach another operation."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from tierline.capabilities.openapi.operations import (
    FORM,
    MULTIPART,
    PATH_VARIABLE,
    OpenAPIArgument,
    OpenAPIEncoding,
    OpenAPIOperation,
)
from tierline.capabilities.openapi.styles import form_pairs, header_text, path_text, percent_encode
from tierline.capabilities.web.http_request import check_headers
from tierline.core.errors import ToolError
from tierline.core.json_schema import Json

Pairs = list[tuple[str, str]]


@dataclass
class OpenAPIRequest:
    """All but the body and the headers is percent-encoded. The names of headers are in lower case."""

    method: str
    path: str
    query: Pairs = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)
    cookies: Pairs = field(default_factory=list)
    body: bytes | None = None
    parts: Pairs | None = None  # Of a multipart form, in the body's place.


def build_request(
    operation: OpenAPIOperation, arguments: Json, routes: Collection[str], *, allow_slashes: bool
) -> OpenAPIRequest:
    """`routes` are those of all the document's operations, as in `GET /orders`."""
    given = [(operation.arguments[name], value) for name, value in arguments.items()]
    listed = operation.listed
    request = OpenAPIRequest(listed.method, _fill_path(listed.path, given, allow_slashes))
    request.query += [(percent_encode(name), percent_encode(value)) for name, value in listed.fixed_query]
    route = f"{listed.method} {unquote(request.path)}"
    if "{" in listed.path and route != listed.route and route in routes:
        raise ToolError(f"{route} is another operation, so this one cannot take that value.")
    declared = {(one.location, percent_encode(one.name)) for one in operation.arguments.values()}
    for argument, value in given:
        if value is not None and argument.location == "header":
            request.headers[argument.name.lower()] = header_text(_styled(argument, value), argument.explode)
        elif value is not None and argument.location in ("query", "cookie"):
            pairs = form_pairs(argument.name, _styled(argument, value), argument.style, argument.explode)
            for name, _ in pairs:  # The keys of an exploded object stand beside the parameters.
                if (argument.location, name) in declared and unquote(name) != argument.name:
                    raise ToolError(f"{unquote(name)} is a parameter of its own, so {argument.name} cannot hold it.")
            (request.query if argument.location == "query" else request.cookies).extend(pairs)
    check_headers(request.headers)
    _add_body(request, operation, given)
    return request


def join_pairs(pairs: Pairs, separator: str = "&") -> str:
    return separator.join(f"{name}={value}" for name, value in pairs)


def _styled(argument: OpenAPIArgument, value: Any) -> Any:
    return value if argument.style else msgspec.json.encode(value).decode()


def _fill_path(template: str, given: list[tuple[OpenAPIArgument, Any]], allow_slashes: bool) -> str:
    texts = {
        one.name: path_text(one.name, _styled(one, value), one.style, one.explode)
        for one, value in given
        if one.location == "path"
    }
    segments = []
    for segment in re.split("[?#]", template)[0].split("/"):
        pieces = PATH_VARIABLE.split(segment)  # Every second one is a variable's name.
        filled = "".join(texts[one] if at % 2 else quote(one, safe="%:@!$&'()*+,;=") for at, one in enumerate(pieces))
        if names := " and ".join(pieces[1::2]):
            # Many servers decode a path before they route it, so an encoded slash would end the segment too.
            steps = re.split(r"[/\\]", unquote(filled))
            if len(steps) > 1 and not allow_slashes:
                raise ToolError(f"{names} cannot hold a slash, since it is one segment of a path.")
            if any(step in ("", ".", "..") for step in steps):
                raise ToolError(f'{names} cannot be empty, "." or "..", since it is a part of a path.')
        segments.append(filled)
    return "/".join(segments)


def _add_body(request: OpenAPIRequest, operation: OpenAPIOperation, given: list[tuple[OpenAPIArgument, Any]]) -> None:
    whole = [value for argument, value in given if argument.location == "body"]
    fields = {argument.name: value for argument, value in given if argument.location == "field"}
    media_type = operation.media_type
    if not (media_type and (whole or fields or operation.requires_body)):
        return
    body: Any = whole[0] if whole else fields
    if media_type == MULTIPART:
        request.parts = [(unquote(name), unquote(text)) for name, text in _form_fields(body, {})]
        if not all(name.isprintable() for name, _ in request.parts):
            raise ToolError("The name of a form's field holds a control character. Remove that.")
        return
    request.headers["content-type"] = media_type
    if media_type == FORM:
        request.body = join_pairs(_form_fields(body, operation.encodings)).encode()
    elif media_type.endswith("json"):
        request.body = msgspec.json.encode(body)
    else:
        request.headers["content-type"] += "; charset=utf-8"
        request.body = body.encode()


def _form_fields(body: Json, encodings: dict[str, OpenAPIEncoding]) -> Pairs:
    pairs = []
    for name, value in body.items():
        encoding = encodings.get(name, OpenAPIEncoding())
        if encoding == OpenAPIEncoding() and isinstance(value, dict):  # With no style, an object is written as JSON.
            value = [value]
        style = encoding.style or "form"
        pairs += form_pairs(name, value, style, style == "form" if encoding.explode is None else encoding.explode)
    return pairs
