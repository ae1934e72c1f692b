"""Adds the program's headers and key to a request. They replace what a model wrote, and never reach the journal."""

import base64
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tierline.capabilities.function_tools import call_sync_or_async
from tierline.capabilities.mcp.headers import HeadersFunction, MCPRunHeaders
from tierline.capabilities.openapi.document import dereference
from tierline.capabilities.openapi.requests import OpenAPIRequest
from tierline.capabilities.openapi.styles import percent_encode
from tierline.capabilities.web.http_request import check_headers
from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.json_schema import Json
from tierline.foundation.text.redaction import register_secrets, secret_values

AuthFunction = Callable[[Context], str | Awaitable[str]]
_KEY_ENTRY = "tierline-auth"  # Holds the key among the headers, until its scheme says where it goes.


class OpenAPISecurityScheme(NamedTuple):
    location: str = "header"
    name: str = "Authorization"
    prefix: str = "Bearer "


def security_schemes(document: Json, security: Any) -> list[OpenAPISecurityScheme]:
    """The ways in which an operation takes a key. A document that names none is taken to want a bearer token."""
    if security == []:
        return []
    defined = (document.get("components") or {}).get("securitySchemes") or {}
    schemes = []
    for name in [name for requirement in security or [defined] for name in requirement if name in defined]:
        match dereference(document, defined[name]):
            case {"type": "apiKey", "in": "header" | "query" | "cookie" as location, "name": str(parameter)}:
                schemes.append(OpenAPISecurityScheme(location, parameter, ""))
            case {"type": "http", "scheme": str(scheme)}:
                schemes.append(OpenAPISecurityScheme(prefix=f"{scheme.capitalize()} "))
            case _:
                schemes.append(OpenAPISecurityScheme())
    return schemes or [OpenAPISecurityScheme()]


class OpenAPICredentials:
    def __init__(
        self, title: str, headers: Mapping[str, str] | HeadersFunction, auth: str | AuthFunction | None, timeout: float
    ) -> None:
        self._headers = headers
        self._auth = auth
        self._for_run = MCPRunHeaders(title, self._produce, None, timeout)
        self.functions = [given for given in (headers, auth) if callable(given)]
        self.fixed = {} if callable(headers) else _checked_headers(headers)
        if not (auth is None or callable(auth)):
            self.fixed[_KEY_ENTRY] = _checked_key(auth)
        self.secrets = secret_values(self.fixed.items())

    def supplied(self, schemes: list[OpenAPISecurityScheme]) -> set[tuple[str, str]]:
        """The parameters that a model need not be asked for."""
        keys = {(scheme.location, scheme.name.lower()) for scheme in schemes}
        return keys | {("header", name) for name in self.fixed}

    async def for_run(self, ctx: Context) -> dict[str, str]:
        """Raises ToolError if this run has none. Nothing is then sent."""
        return dict((await self._for_run.identity(ctx)).headers)

    async def _produce(self, ctx: Context) -> dict[str, str]:
        produced = dict(self.fixed)
        if callable(self._headers):
            produced |= _checked_headers(await call_sync_or_async(self._headers, ctx))
        if callable(self._auth):
            produced[_KEY_ENTRY] = _checked_key(await call_sync_or_async(self._auth, ctx))
        return produced


def with_credentials(
    request: OpenAPIRequest, credentials: Mapping[str, str], schemes: list[OpenAPISecurityScheme]
) -> OpenAPIRequest:
    headers = request.headers | dict(credentials)
    key = headers.pop(_KEY_ENTRY, None)
    if not (key and schemes):
        return replace(request, headers=headers)
    scheme = next((scheme for scheme in schemes if (scheme.prefix == "Basic ") == (":" in key)), schemes[0])
    if scheme.prefix and key.lower().startswith(scheme.prefix.lower()):
        key = key[len(scheme.prefix) :]
    elif scheme.prefix == "Basic ":
        register_secrets([key.partition(":")[2]])
        key = base64.b64encode((key if ":" in key else f"{key}:").encode()).decode()
    register_secrets([key, percent_encode(key)])
    if scheme.location == "header":
        return replace(request, headers=headers | {scheme.name.lower(): scheme.prefix + key})
    name = percent_encode(scheme.name)
    if scheme.location == "query":
        query = [pair for pair in request.query if pair[0] != name]
        return replace(request, headers=headers, query=[*query, (name, percent_encode(key))])
    cookies = [pair for pair in request.cookies if pair[0] != name]
    return replace(request, headers=headers, cookies=[*cookies, (name, key)])


def _checked_headers(headers: object) -> dict[str, str]:
    if not (isinstance(headers, Mapping) and all(isinstance(text, str) for pair in headers.items() for text in pair)):
        raise UsageError("The headers of an OpenAPI service must be a mapping of text to text.")
    trimmed = {name.lower(): value.strip() for name, value in headers.items()}
    try:
        check_headers(trimmed)
    except ToolError as error:
        raise UsageError(str(error)) from None
    return trimmed


def _checked_key(key: object) -> str:
    if not (isinstance(key, str) and key.strip() and key.strip().isprintable()):
        raise UsageError('The auth of an OpenAPI service must be one line of text: a key, a token or "user:password".')
    return key.strip()
