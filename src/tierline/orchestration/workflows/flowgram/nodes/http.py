"""The http node, a call of `http_get` or `http_send`. Its arguments are the whole request, except for API keys."""

import re
from typing import Annotated, Any, Literal, cast, get_args
from urllib.parse import quote, quote_plus, urlencode

import msgspec
from msgspec import Meta, Struct

from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.json_values import map_text
from tierline.core.messages import ToolSpec
from tierline.core.tools import BoundCall, Tool
from tierline.foundation.text.redaction import REDACTION_MARK, is_secret_name
from tierline.orchestration.workflows.flowgram.nodes.base import (
    ACTION_STEP_KEY,
    FlowGramNode,
    FlowGramNodeData,
    NodeSecrets,
    is_blank,
)
from tierline.orchestration.workflows.flowgram.schemas import Json
from tierline.orchestration.workflows.flowgram.values import (
    FlowGramConstant,
    FlowGramTemplate,
    FlowGramValue,
    read_value,
    stringify,
)

HTTPMethodName = Literal["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD"]
MAX_SECONDS = 600
DEFAULT_SECONDS = 10
MAX_RETRIES = 10
SHORTEST_KEY = 8  # Shorter values are settings or placeholders.
_URLENCODED = "x-www-form-urlencoded"
_MEDIA_TYPES = {
    "JSON": "application/json",
    "raw-text": "text/plain",
    "binary": "application/octet-stream",
    _URLENCODED: f"application/{_URLENCODED}",
}
_FORM_BODY_PATHS = {"form-data": "body.formData", _URLENCODED: "body.xWwwFormUrlencoded"}
_ORIGIN = re.compile(r"\s*\w+://[^/?#]+(?=[/?#])")


class _FlowGramTimeoutSettings(Struct, rename="camel"):
    timeout: Annotated[float, Meta(gt=0, le=MAX_SECONDS * 1000)] = DEFAULT_SECONDS * 1000  # Milliseconds.
    retry_times: Annotated[int, Meta(ge=0, le=MAX_RETRIES)] = 0


class _Arguments(Struct, forbid_unknown_fields=True):
    method: HTTPMethodName
    url: str
    headers: dict[str, str] | None = None
    body: str | None = None
    form: dict[str, str] | None = None


_PARAMETERS = msgspec.json.schema_components([_Arguments])[1]["_Arguments"]


class FlowGramHTTPNode(FlowGramNode):
    builtin_outputs = ("statusCode", "headers", "body")
    is_action = True

    def __init__(self, data: FlowGramNodeData) -> None:
        super().__init__(data)
        self._hosts = data.hosts
        self._timeout_settings = data.get("timeout", _FlowGramTimeoutSettings, _FlowGramTimeoutSettings())
        self._method = data.get("api.method", str, "GET").upper()
        if self._method not in get_args(HTTPMethodName):
            raise UsageError(f"Its method is {self._method!r:.40}. Choose from: {', '.join(get_args(HTTPMethodName))}.")
        self._body_type = "none" if self._method in ("GET", "HEAD") else data.get("body.bodyType", str, "none")
        self.values = {
            "method": FlowGramConstant(self._method),
            "url": read_value(data.raw("api.url"), "url", context="url"),
            "headers": _extract_keys(data, "headers"),
            "params": _extract_keys(data, "params"),
            "body": _read_body(data, self._body_type),
        }
        self.require("url")
        self._has_literal_host = True
        match self.values["url"]:
            case FlowGramConstant(url):
                self._check_host(str(url))
            case FlowGramTemplate([str(start), *_]) if origin := _ORIGIN.match(start):
                self._check_host(origin[0])
            case _:
                self._has_literal_host = False

    async def act(self, ctx: Context, inputs: Json, keys: NodeSecrets) -> Json:
        from tierline.capabilities.web.download import parse_web_url  # aiohttp is slow to import.

        params = {name: text for name, text in _stringify_fields(inputs["params"]).items() if text}
        url = parse_web_url(stringify(inputs.get("url"))).update_query(params)
        headers = _stringify_fields(inputs["headers"])
        if keys and not (self._has_literal_host or self._hosts.is_listed(url)):
            raise ToolError(
                f"A value chose the host {url.host}, so its keys are not sent there. Have it listed by name."
            )
        if self._body_type in _MEDIA_TYPES and "content-type" not in map(str.lower, headers):
            headers["Content-Type"] = _MEDIA_TYPES[self._body_type]
        arguments: Json = {"method": self._method, "url": str(url)}
        if headers:
            arguments["headers"] = headers
        if self._body_type == "form-data":
            arguments["form"] = _stringify_fields(inputs["body"])
        elif self._body_type == _URLENCODED:
            arguments["body"] = urlencode(_stringify_fields(inputs["body"]))
        elif self._body_type != "none":
            arguments["body"] = stringify(inputs.get("body"))
        return cast(Json, await ctx.call(ACTION_STEP_KEY, self._tool(keys, str(url.origin())), **arguments))

    def _check_host(self, url: str) -> None:
        from tierline.capabilities.web.download import parse_web_url

        if refusal := self._hosts.refusal(parse_web_url(url)):
            raise ToolError(refusal)

    def _tool(self, keys: NodeSecrets, origin: str) -> Tool:
        from tierline.capabilities.web.download import parse_web_url
        from tierline.capabilities.web.http_request import OutgoingHTTPRequest, check_headers, send_request

        reads = self._method == "GET"

        def bind(arguments: Json) -> BoundCall:
            given = msgspec.convert(arguments, _Arguments)
            if (given.method == "GET") != reads:
                raise ToolError("A GET and a write cannot be changed into each other.")
            self._check_host(given.url)
            url = parse_web_url(given.url)
            sendable = keys if str(url.origin()) == origin else {}  # An approver may have changed the URL.
            headers = (given.headers or {}) | _restore_keys(given.headers or {}, "headers", sendable)
            check_headers(headers)
            url = url.update_query(_restore_keys(dict(url.query), "params", sendable))
            seconds = self._timeout_settings.timeout / 1000
            request = OutgoingHTTPRequest(given.method, url, headers, given.body, given.form, seconds)

            async def run(ctx: Context) -> Any:
                try:
                    response = await send_request(request, self._hosts, self._timeout_settings.retry_times)
                except ToolError as error:
                    raise ToolError(_redact_keys(str(error), keys), outcome=error.outcome) from None
                return map_text(response, lambda text: _redact_keys(text, keys))

            return BoundCall(arguments, run)

        spec = ToolSpec("http_get" if reads else "http_send", "Make an HTTP request.", _PARAMETERS)
        labels = frozenset({"untrusted", "sends"})
        return Tool(spec, bind, "read" if reads else "write", timeout=None, labels=labels)


def _read_body(data: FlowGramNodeData, body_type: str) -> FlowGramValue:
    if body_type in _FORM_BODY_PATHS:
        return data.fields(f"{_FORM_BODY_PATHS[body_type]}Values", _FORM_BODY_PATHS[body_type])
    if body_type not in ("none", *_MEDIA_TYPES):
        raise UsageError(
            f"Its bodyType is {body_type!r:.40}. Choose from: none, {', '.join(_MEDIA_TYPES | _FORM_BODY_PATHS)}."
        )
    # The interface has raw text in `rawText`, and FlowGram's own runtime looks for it in `json`.
    fields = {"none": [], "JSON": ["json"], "raw-text": ["rawText", "json"], "binary": ["binary"]}[body_type]
    raw = next(filter(None, (data.raw(f"body.{field}") for field in fields)), None)
    body = read_value(raw, "body", context="json" if body_type == "JSON" else "text")
    if body_type == "JSON" and is_blank(body):
        raise UsageError('Its JSON body is empty. Fill that in, or choose the bodyType "none".')
    return body


def _extract_keys(data: FlowGramNodeData, group: str) -> dict[str, FlowGramValue]:
    values = data.fields(f"{group}Values", group)
    for name, value in values.items():
        named = name.lower().endswith("authorization") or is_secret_name(name, ambient=True)
        if named and isinstance(value, FlowGramConstant) and len(key := stringify(value.value)) >= SHORTEST_KEY:
            values[name] = data.extract_secret(f"{group}Values", name, key)
    return values


def _restore_keys(given: dict[str, str], group: str, keys: NodeSecrets) -> dict[str, str]:
    return {
        name: key
        for name, text in given.items()
        if text == REDACTION_MARK and (key := keys.get(f"{group}Values.{name}"))
    }


def _redact_keys(text: str, keys: NodeSecrets) -> str:
    """Servers quote the keys that they are sent, with or without the scheme."""
    for key in keys.values():
        for form in (key, key.rpartition(" ")[2], quote_plus(key), quote(key), quote_plus(key, safe="/:@?")):
            if len(form) >= SHORTEST_KEY:
                text = text.replace(form, REDACTION_MARK)
    return text


def _stringify_fields(fields: Json) -> dict[str, str]:
    return {name: stringify(value) for name, value in fields.items()}
