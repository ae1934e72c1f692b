"""Headers that depend on the run, and the identity that keeps one user's connection apart from another's."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote

from tierline.capabilities.function_tools import call_sync_or_async
from tierline.capabilities.mcp.settings import check_headers
from tierline.core.context import Context
from tierline.core.errors import ToolError, describe_error
from tierline.foundation.models.credentials.error_text import redacted_error_summary
from tierline.foundation.text.redaction import register_secrets, secret_values

HeadersFunction = Callable[[Context], Mapping[str, str] | Awaitable[Mapping[str, str]]]

MAX_HEADERS = 64 << 10  # Characters in the names and values that a function returns.
_SCHEMES = ("bearer", "basic", "token")
_TOKEN_CHARACTERS = re.compile(r"[\w+/=.~-]+")
_LONG_WORD = re.compile(r"[A-Za-z0-9]{16,}")


@dataclass(frozen=True)
class MCPIdentity:
    """Whom a connection is for. Runs share one only if all of this is equal."""

    tenant: str | None = None
    user: str | None = None
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class MCPRunHeaders:
    title: str
    function: HeadersFunction | None
    user_header: str | None
    timeout: float

    @property
    def depend_on_run(self) -> bool:
        return bool(self.function or self.user_header)

    async def identity(self, ctx: Context) -> MCPIdentity:
        """Raises ToolError if there are no headers for this run. It must then not reach the server at all."""
        if not self.depend_on_run:
            return MCPIdentity()
        tenant = getattr(ctx, "tenant", None)
        headers = await self._call(self.function, ctx) if self.function else {}
        register_secrets(_secret_values(headers, public=(ctx.user, tenant, ctx.session)))
        if self.user_header:
            if not ctx.user:
                raise ToolError(f"{self.title} needs the run's user for {self.user_header}, and this run has none")
            headers[self.user_header.lower()] = quote(ctx.user, safe="@:+|/=")
        return MCPIdentity(tenant, ctx.user, tuple(sorted(headers.items())))

    async def _call(self, function: HeadersFunction, ctx: Context) -> dict[str, str]:
        try:
            async with asyncio.timeout(self.timeout):
                headers = await call_sync_or_async(function, ctx)
            check_headers(headers)
        except Exception as error:
            problem = f"{self.title} has no headers for this run ({redacted_error_summary(describe_error(error))})"
        else:
            if sum(len(name) + len(value) for name, value in headers.items()) <= MAX_HEADERS:
                return {name.lower(): value.strip() for name, value in headers.items()}
            problem = f"{self.title} has headers of more than {MAX_HEADERS:,} characters for this run"
        raise ToolError(problem)  # Outside the handler, since the gateway looks for a lost reply in its context.


def _secret_values(headers: Mapping[str, str], public: tuple[str | None, ...]) -> list[str]:
    """These are redacted from every user's runs, so an ordinary value, such as a tenant's name, must not be one."""
    values = []
    for name, value in headers.items():
        scheme, _, credentials = value.partition(" ")
        if name == "cookie":
            values += [cookie.partition("=")[2] for cookie in value.split(";")]
        elif credentials and (name == "authorization" or scheme.lower() in _SCHEMES):
            values.append(credentials)
        elif _looks_like_token(value):
            values.append(value)
        else:
            values += secret_values([(name, value)])
    return [value for value in values if value not in public]


def _looks_like_token(value: str) -> bool:
    """Whether it has a long run of both letters and digits, which names and UUIDs do not."""
    words = _LONG_WORD.findall(value) if _TOKEN_CHARACTERS.fullmatch(value) else []
    return any(not (word.isalpha() or word.isdigit()) for word in words)
