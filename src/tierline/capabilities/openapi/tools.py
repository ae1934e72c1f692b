"""Builds a tool from each chosen operation of an OpenAPI document. All their requests go to one origin."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from yarl import URL

from tierline.capabilities.openapi.client import OpenAPIExchange
from tierline.capabilities.openapi.credentials import OpenAPICredentials, security_schemes, with_credentials
from tierline.capabilities.openapi.document import UnusableOperationError
from tierline.capabilities.openapi.operations import (
    PATH_VARIABLE,
    ListedOperation,
    OpenAPIOperationReader,
    list_operations,
)
from tierline.capabilities.openapi.requests import build_request
from tierline.capabilities.web.download import parse_web_url
from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.json_schema import Json, argument_validator
from tierline.core.json_values import digest
from tierline.core.messages import ToolSpec
from tierline.core.schema_tools import asks_for_deps
from tierline.core.tools import BoundCall, Effect, Tool, qualified_name
from tierline.governance.policy.lint import did_you_mean

_EFFECTS: dict[str, Effect] = {
    **dict.fromkeys(("GET", "HEAD", "OPTIONS"), "read"),
    **dict.fromkeys(("PUT", "DELETE"), "idempotent"),
}
EFFECTS_BY_CAUTION: tuple[Effect, ...] = ("write", "idempotent", "read")


@dataclass(frozen=True)
class OpenAPISettings:
    title: str
    name: str
    base_url: URL | None
    document_url: URL | None
    credentials: OpenAPICredentials
    include: Sequence[str]
    exclude: Sequence[str]
    effects: Mapping[str, Effect]
    labels: frozenset[str]
    timeout: float
    allow_slashes: bool


class OpenAPITools:
    """`left_out` has the reason for each operation that was chosen and cannot be offered."""

    def __init__(self, document: Json, settings: OpenAPISettings) -> None:
        self._document = document
        self._settings = settings
        self._reader = OpenAPIOperationReader(document)
        self._source = settings.name or f"api_{digest(sorted(document['paths']))[:4]}"
        self._needs_deps = any(map(asks_for_deps, settings.credentials.functions))
        self.left_out: dict[str, str] = {}
        self.tools: list[Tool] = []
        listed = list(list_operations(document, self.left_out))
        self._routes = {operation.route for operation in listed}
        self._names = _tool_names(listed)
        self._check_patterns(listed)
        chosen = [
            one for one in listed if self._matches(one, settings.include) and not self._matches(one, settings.exclude)
        ]
        self._origin = self._choose_origin(chosen[0]) if chosen else None
        for operation in chosen:
            try:
                self.tools.append(self._build_tool(operation))
            except UnusableOperationError as error:
                self.left_out[operation.route] = str(error)
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                self.left_out[operation.route] = f"it is not valid OpenAPI ({error!s:.100})"

    def _matches(self, operation: ListedOperation, patterns: Sequence[str]) -> bool:
        name = self._names[operation.route]
        spellings = (operation.id, operation.route, name, qualified_name(self._settings.name, name))
        return any(fnmatchcase(spelling.lower(), pattern.lower()) for pattern in patterns for spelling in spellings)

    def _check_patterns(self, listed: list[ListedOperation]) -> None:
        """A misspelt pattern would leave an operation on offer, or with the wrong effect."""
        settings = self._settings
        for pattern in (*settings.include, *settings.exclude, *settings.effects):
            if pattern != "*" and not any(self._matches(operation, [pattern]) for operation in listed):
                hint = did_you_mean(pattern, [*self._names.values(), *self._routes])
                advice = hint or ' Give an operationId, or a method and a path, as in "GET /orders/*".'
                raise UsageError(f"{settings.title} has no operation that matches {pattern!r}.{advice}")

    def _choose_origin(self, first: ListedOperation) -> URL:
        """A document that was downloaded does not get to say where else the program's keys and requests go."""
        settings = self._settings
        try:
            origin = _origin(
                settings.base_url or self._server_url(self._document.get("servers") or first.fields["servers"])
            )
        except UnusableOperationError:
            raise UsageError(f"{settings.title} has no full URL in its document's servers. Give base_url=.") from None
        if not settings.base_url and settings.document_url and origin != _origin(settings.document_url):
            raise UsageError(
                f"{settings.title} is at {origin}, says its document, which comes from another origin. "
                "If that is right, give it as base_url=."
            )
        return origin

    def _server_url(self, servers: Any) -> URL:
        try:
            match servers or [{"url": "/"}]:
                case [{"url": str(template)} as server, *_]:
                    text = PATH_VARIABLE.sub(lambda name: str(server["variables"][name[1]]["default"]), template)
                    return parse_web_url(text, self._settings.document_url)
        except (ToolError, LookupError, TypeError):
            pass
        raise UnusableOperationError("its server has no full URL")

    def _build_tool(self, listed: ListedOperation) -> Tool:
        settings = self._settings
        base = settings.base_url or self._server_url(listed.fields["servers"])
        if _origin(base) != self._origin:
            raise UnusableOperationError(f"it is served by {_origin(base)}, which needs an OpenAPI with that base_url")
        schemes = security_schemes(self._document, listed.fields["security"])
        supplied = settings.credentials.supplied(schemes) | {("query", name.lower()) for name in base.query}
        operation = self._reader.read(listed, supplied)
        own_name = self._names[listed.route]
        name = qualified_name(settings.name, own_name)
        overrides = [effect for pattern, effect in settings.effects.items() if self._matches(listed, [pattern])]
        effect = min(overrides, key=EFFECTS_BY_CAUTION.index, default=_EFFECTS.get(listed.method, "write"))
        check = argument_validator(name, operation.schema)

        def bind(arguments: Json) -> BoundCall:
            if unknown := arguments.keys() - operation.arguments.keys():
                expected = ", ".join(operation.arguments) or "none"
                raise ToolError(f"{name} has no parameter {min(unknown)!r:.100}. Its parameters are: {expected}.")
            arguments = check(arguments)
            request = build_request(operation, arguments, self._routes, allow_slashes=settings.allow_slashes)

            async def run(ctx: Context) -> object:
                keys = dict.fromkeys(operation.idempotency_headers, ctx.idempotency_key)
                complete = with_credentials(request, await settings.credentials.for_run(ctx) | keys, schemes)
                return await OpenAPIExchange(base, complete, settings.timeout).result(is_read=effect == "read")

            return BoundCall(arguments, run)

        return Tool(
            ToolSpec(name, listed.description, operation.schema),
            bind,
            effect,
            None,  # The exchange keeps the time, since it knows whether the request has left.
            labels=settings.labels,
            source=self._source,
            alias=listed.id if own_name == _legal_characters(listed.id) else own_name,
            needs_deps=self._needs_deps,
        )


def _origin(url: URL) -> URL:
    return URL(str(url.origin()))  # Its text has no default port.


def _legal_characters(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)


def _tool_names(listed: list[ListedOperation]) -> dict[str, str]:
    """By route. A name does not depend on which operations were chosen."""
    names = {one.route: _legal_characters(one.id if one.id.isascii() else one.route_name) for one in listed}
    uses = Counter(names.values())
    return {route: name if uses[name] == 1 else f"{name}_{digest(route)[:6]}" for route, name in names.items()}
