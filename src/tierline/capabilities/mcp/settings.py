"""An MCP server's settings: how to reach it, which of its tools to offer, and how far to trust it.

The address is validated before anything starts, and its keys appear in no message.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from tierline.core.errors import UsageError
from tierline.core.json_values import digest
from tierline.foundation.text.redaction import secret_values

GATEWAYS_VARIABLE = "TIERLINE_GATEWAYS"  # The variable that tells a server which gateways it was started under.
_PATH_TOKEN = re.compile(r"(?<=/)(?=[^/]*\d)[^/]{16,}")  # Some services put the key in the path.


@dataclass(frozen=True, repr=False)
class MCPAddress:
    url: str
    command: tuple[str, ...]
    env: Mapping[str, str]
    cwd: Path
    headers: Mapping[str, str]
    transport: str | None
    oauth: Any
    startup_timeout: float

    def __post_init__(self) -> None:
        if bool(self.url) == bool(self.command):
            raise UsageError('An MCP server needs a URL or a command, such as command=["npx", "server"], but not both.')
        if self.url and not re.match(r"https?://[^/\s]", self.url, re.IGNORECASE):
            raise UsageError("An MCP server's URL starts with http:// or https://. To start a program, use command=.")
        transports = ("http", "sse") if self.url else ("stdio",)
        if self.transport not in (None, *transports):
            raise UsageError(
                f'The transport is "http" or "sse" for a URL, and unset for a command: {self.transport!r}.'
            )
        if self.command and (self.headers or self.oauth):
            raise UsageError("headers and oauth are for a URL. A command gets its keys in env.")
        if not all(isinstance(value, str) for value in self.env.values()):
            raise UsageError("The values of an MCP server's env and headers must be text.")
        check_headers(self.headers)
        if not 0 < self.startup_timeout < math.inf:
            raise UsageError("An MCP server's startup_timeout must be a number of seconds, more than 0.")
        if isinstance(self.oauth, Mapping) and self.oauth.get("client_secret") and not self.oauth.get("client_id"):
            raise UsageError("oauth has a client_secret, so it needs the client_id too.")

    @property
    def location(self) -> str:
        if self.command:
            return f"the command {Path(self.command[0]).name}"
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{_PATH_TOKEN.sub('…', parts.path)}"

    @property
    def label(self) -> str:
        """Stands for the name of a server that was given none."""
        return f"server_{digest((self.location, self.command))[:4]}"

    @property
    def secrets(self) -> list[str]:
        parts = urlsplit(self.url)
        grant = self.oauth if isinstance(self.oauth, Mapping) else {}
        named = [*self.env.items(), *self.headers.items(), *parse_qsl(parts.query), *grant.items()]
        words = [part for word in self.command for part in word.split("=", 1)]
        named += [(flag, value) for flag, value in pairwise(words) if flag.startswith("-") or flag.isupper()]
        # The path of a key is not the key.
        found = secret_values((name, str(value)) for name, value in named if "/" not in str(value)[:2])
        return [*found, *_PATH_TOKEN.findall(parts.path), *filter(None, [parts.password])]


def check_headers(headers: object) -> None:
    if not isinstance(headers, Mapping):
        raise UsageError(f"An MCP server's headers must be a mapping, not {type(headers).__name__}.")
    if not all(isinstance(value, str) for value in headers.values()):
        raise UsageError("The values of an MCP server's env and headers must be text.")
    if not all(f"{name}{value}".isprintable() for name, value in headers.items()):
        raise UsageError("A header of an MCP server has a character that HTTP forbids. Copy it again.")


def uses_client_credentials(oauth: Mapping[str, Any]) -> bool:
    """Whether these settings sign in with no browser."""
    has_proof = oauth.get("client_secret") or oauth.get("assertion_provider")
    has_callback = oauth.get("callback_port") or oauth.get("redirect_uri")
    return bool(oauth.get("issuer") and has_proof and not has_callback)


@dataclass(frozen=True)
class MCPToolSettings:
    name: str
    label: str  # The name, or what stands for it.
    include: Sequence[str]
    exclude: Sequence[str]
    trusted: bool
    untrusted: bool
    instructions: bool
    timeout: float | None

    @property
    def shows_instructions(self) -> bool:
        """An untrusted server's text taints a run when a tool returns it. In the system prompt it would not."""
        return self.instructions and not self.untrusted

    def includes(self, tool: str) -> bool:
        return _matches_any(tool, self.include) and not _matches_any(tool, self.exclude)


def _matches_any(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)
