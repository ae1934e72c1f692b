"""A remote agent's URL and headers, validated before anything is sent.

The user names the origin, and no agent card can change it.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from tierline.core.errors import UsageError
from tierline.foundation.text.redaction import is_secret_name

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True, repr=False)
class A2AAddress:
    url: str
    headers: Mapping[str, str]

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or not self.url.isprintable():
            raise UsageError("A remote agent's URL must begin with http:// or https://, and name a host.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise UsageError("A remote agent's URL has no password, query or fragment. Give a key as its token.")
        if not all(isinstance(value, str) for value in self.headers.values()):
            raise UsageError("The values of a remote agent's headers must be text.")
        for name, value in self.headers.items():
            if not (_HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()):
                raise UsageError("A remote agent's token or header has a character that HTTP forbids. Copy it again.")

    @property
    def origin(self) -> str:
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc}"

    @property
    def card_url(self) -> str:
        return self.url if self.url.endswith(".json") else f"{self.url.rstrip('/')}/.well-known/agent-card.json"

    @property
    def secrets(self) -> list[str]:
        return [value.strip().rpartition(" ")[2] for name, value in self.headers.items() if is_secret_name(name)]

    def at_origin(self, url: str) -> str:
        """The path of a card's URL, at the user's origin. Behind a proxy, a card often has the wrong host."""
        parts = urlsplit(url)
        query = f"?{parts.query}" if parts.query else ""
        return f"{self.origin}/{parts.path.lstrip('/')}{query}"
