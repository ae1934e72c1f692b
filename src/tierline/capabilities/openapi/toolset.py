"""`OpenAPI`: an HTTP service as a toolset, with a tool for each operation of its document."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tierline.core.context import Context
from tierline.core.errors import UsageError
from tierline.core.json_values import checked_name
from tierline.core.tools import Tool
from tierline.foundation.system.concurrency import LoopLocalLock
from tierline.foundation.text.redaction import secret_values

if TYPE_CHECKING:
    from tierline.capabilities.mcp.headers import HeadersFunction
    from tierline.capabilities.openapi.credentials import AuthFunction
    from tierline.capabilities.openapi.tools import OpenAPITools

DEFAULT_SECONDS = 60.0
_NAMED_IN_A_WARNING = 20  # Operations.


class OpenAPI:
    """The operations of an HTTP service as tools, from its OpenAPI 3.0 or 3.1 document.

    GET, HEAD and OPTIONS are reads, PUT and DELETE are idempotent, and POST and PATCH are writes. A write whose reply
    is lost has an unknown outcome, and is not sent again until a person says so.

    Args:
        spec: The document as a dict, or the path or URL of one in JSON or YAML. A URL is read once, at the first use.
        base_url: Where requests go. By default the document's first server.
        name: Goes before each tool's own name, as in `NAME__tool`.
        auth: A key, a token or "user:password", which is sent as the document's security scheme says. A function of
            the run's `Context`, sync or async, is asked at each call.
        headers: Headers for every request, or such a function that gives them.
        include: Patterns for the operations to offer, by operationId or as in "GET /orders/*". By default all.
        exclude: Patterns for those to leave out.
        effects: Other effects than the methods', by pattern, as in `{"search_*": "read"}`.
        untrusted: Label all its tools `untrusted` and `sends`, as for a service that strangers write to.
        private: Label all its tools `private`.
        timeout: Seconds for a request.
        allow_slashes: Let a path parameter hold slashes, which are sent as %2F.

    Example:
        billing = OpenAPI("https://billing.example.com/openapi.json", auth=lambda ctx: ctx.deps.key, include=["GET *"])
        agent = Agent(model, tools=[billing])
    """

    def __init__(
        self,
        spec: Mapping[str, Any] | str | os.PathLike[str],
        *,
        base_url: str | None = None,
        name: str | None = None,
        auth: "str | AuthFunction | None" = None,
        headers: "Mapping[str, str] | HeadersFunction | None" = None,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] = (),
        effects: Mapping[str, Literal["read", "idempotent", "write"]] | None = None,
        untrusted: bool = False,
        private: bool = False,
        timeout: float = DEFAULT_SECONDS,
        allow_slashes: bool = False,
    ) -> None:
        # aiohttp and PyYAML are slow to import.
        from tierline.capabilities.openapi.credentials import OpenAPICredentials
        from tierline.capabilities.openapi.document import read_document
        from tierline.capabilities.openapi.loading import checked_url
        from tierline.capabilities.openapi.tools import EFFECTS_BY_CAUTION, OpenAPISettings, OpenAPITools

        if not isinstance(spec, Mapping | str | os.PathLike):
            raise UsageError(f"An OpenAPI document is a dict, a path or a URL, not {type(spec).__name__}.")
        if isinstance(include, str) or isinstance(exclude, str):
            raise UsageError('include and exclude are lists, such as include=["GET *"].')
        if not 0 < (timeout or 0) < math.inf:
            raise UsageError("The timeout of an OpenAPI service must be a number of seconds, more than 0.")
        if any(effect not in EFFECTS_BY_CAUTION for effect in (effects or {}).values()):
            raise UsageError('Each of effects must be "read", "idempotent" or "write".')
        self.name: str = "" if name is None else checked_name(name, "An OpenAPI service's name")
        title = f'The OpenAPI service "{name}"' if name else "The OpenAPI service"
        is_url = isinstance(spec, str) and re.match(r"\s*https?://", spec, re.IGNORECASE)
        labels = {"untrusted": untrusted, "sends": untrusted, "private": private}
        self._settings = settings = OpenAPISettings(
            title=title,
            name=self.name,
            base_url=None if base_url is None else checked_url(base_url, "base_url"),
            document_url=checked_url(spec, "The document's URL") if is_url else None,
            credentials=OpenAPICredentials(title, headers or {}, auth, timeout),
            include=("*",) if include is None else tuple(include),
            exclude=tuple(exclude),
            effects=dict(effects or {}),
            labels=frozenset(label for label, is_set in labels.items() if is_set),
            timeout=timeout,
            allow_slashes=allow_slashes,
        )
        queries = [pair for url in (settings.base_url, settings.document_url) if url for pair in url.query.items()]
        self.secrets: list[str] = [*settings.credentials.secrets, *secret_values(queries)]
        self._download_lock = LoopLocalLock()
        self._built: OpenAPITools | None = None
        if not is_url:
            self._built = OpenAPITools(read_document(spec if isinstance(spec, Mapping) else Path(spec)), settings)

    def __repr__(self) -> str:
        return f"OpenAPI(name={self.name!r})"

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        """The tools. It warns of each operation that was chosen and cannot be offered."""
        built = self._built or await self._download()
        if built.left_out:
            lines = [f"{route}: {reason}." for route, reason in built.left_out.items()]
            if (more := len(lines) - _NAMED_IN_A_WARNING) > 0:
                lines[_NAMED_IN_A_WARNING:] = [f"There are {more} more."]
            opening = f"{self._settings.title} has operations that are left out. Exclude them to end this warning."
            ctx.warn("\n".join([opening, *lines]))
        return built.tools

    async def _download(self) -> "OpenAPITools":
        from tierline.capabilities.openapi.loading import download_tools

        async with self._download_lock.for_running_loop():
            self._built = self._built or await download_tools(self._settings)
        return self._built
