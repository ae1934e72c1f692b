"""Headers that depend on the run, and the identity that keeps one user's connection apart from another's."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote

from tierline.capabilities.mcp.address import check_headers
from tierline.core.context import Context
from tierline.core.errors import ToolError, describe
from tierline.foundation.redaction import keep_secret
from tierline.foundation.threads import in_thread

HeadersFunction = Callable[[Context], Mapping[str, str] | Awaitable[Mapping[str, str]]]

MAX_HEADERS = 64 << 10  # Characters in the names and values that a function returns.
_PUBLIC = ("accept", "content-", "user-agent")  # Their values are ordinary words, which must stay readable.
_SCHEMES = ("bearer", "basic", "token")


@dataclass(frozen=True)
class Identity:
    """Whom a connection is for. Runs share one only if all of this is equal."""

    tenant: str | None = None
    user: str | None = None
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class RunHeaders:
    title: str
    function: HeadersFunction | None
    user_header: str | None
    timeout: float

    @property
    def depend_on_run(self) -> bool:
        return bool(self.function or self.user_header)

    async def identity(self, ctx: Context) -> Identity:
        """Raises ToolError if there are no headers for this run. It must then not reach the server at all."""
        if not self.depend_on_run:
            return Identity()
        tenant = getattr(ctx, "tenant", None)
        headers = await self._call(self.function, ctx) if self.function else {}
        keep_secret(_secrets(headers, public=(ctx.user, tenant, ctx.session)))
        if self.user_header:
            if not ctx.user:
                raise ToolError(f"{self.title} needs the run's user for {self.user_header}, and this run has none")
            headers[self.user_header.lower()] = quote(ctx.user, safe="@:+|/=")
        return Identity(tenant, ctx.user, tuple(sorted(headers.items())))

    async def _call(self, function: HeadersFunction, ctx: Context) -> dict[str, str]:
        try:
            async with asyncio.timeout(self.timeout):
                is_async = inspect.iscoroutinefunction(function)
                returned = function(ctx) if is_async else await in_thread(lambda: function(ctx))
                headers = await returned if inspect.isawaitable(returned) else returned
            check_headers(headers)
        except Exception as error:
            raise ToolError(f"{self.title} has no headers for this run ({describe(error):.200})") from None
        if sum(len(name) + len(value) for name, value in headers.items()) > MAX_HEADERS:
            raise ToolError(f"{self.title} has headers of more than {MAX_HEADERS:,} characters for this run")
        return {name.lower(): value.strip() for name, value in headers.items()}


def _secrets(headers: Mapping[str, str], public: tuple[str | None, ...]) -> list[str]:
    """Every value counts, whatever its header is named, but for the names that the journal itself needs."""
    values = []
    for name, value in headers.items():
        scheme, _, credentials = value.partition(" ")
        if name == "cookie":
            values += [cookie.partition("=")[2] for cookie in value.split(";")]
        elif credentials and (name == "authorization" or scheme.lower() in _SCHEMES):
            values.append(credentials)
        elif not name.startswith(_PUBLIC):
            values.append(value)
    return [value for value in values if value not in public]
