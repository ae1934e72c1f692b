"""Where a provider is and how to be let in: from arguments first, then the environment, then the catalogue."""

import os
import re
from collections.abc import Mapping
from urllib.parse import parse_qsl

from tierline.core.errors import ModelError, UsageError
from tierline.foundation.models.catalogue import Entry, expand
from tierline.foundation.models.prices import Prices
from tierline.foundation.models.settings import Settings
from tierline.foundation.models.transport.faults import Fault
from tierline.foundation.models.transport.http import Endpoint
from tierline.foundation.redaction import secrets_among

_KEY_HEADERS = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}


class Account:
    def __init__(
        self,
        provider: str,
        entry: Entry,
        settings: Settings,
        base_url: str | None = None,
        api_key: str | None = None,
        wire_log: str | None = None,
    ) -> None:
        self.provider, self.entry, self.settings, self._wire_log = provider, entry, settings, wire_log
        base_url = base_url or os.environ.get(entry.base_url_env or "")
        self._url = (base_url or expand(entry.base_url, provider)).strip()
        self.base_url = self._url.partition("?")[0].rstrip("/")  # The query may hold a key.
        self._at_home = not base_url or self.base_url == entry.base_url.rstrip("/")
        self._key = entry.key if api_key is None else api_key.strip()
        self._headers = {name: expand(value, provider) for name, value in entry.headers.items()} | settings.headers
        named = [*self._headers.items(), *parse_qsl(self._url.partition("?")[2])]
        hidden = secrets_among(named)
        self.secrets = (self._key, *hidden)
        if self._at_home and entry.key_names and not (self._key or hidden or entry.key_optional):
            raise UsageError(
                f"{provider} needs a key. Set {entry.key_names[0]}, or give the base URL of a server that needs none."
            )

    @property
    def first_party(self) -> bool:
        """Whether this is a model's own maker, whose replies need nothing dug out of their text."""
        return self._at_home and bool(self.entry.own_models)

    def endpoint(self, path: str, headers: Mapping[str, str] | None = None) -> Endpoint:
        name = self.entry.key_header or _KEY_HEADERS.get(self.entry.protocol, "authorization")
        key = {name: f"Bearer {self._key}" if name.lower() == "authorization" else self._key} if self._key else {}
        return Endpoint(
            self._url,
            path,
            headers={**key, **(headers or {}), **self._headers},
            secrets=self.secrets,
            timeout=self.settings.timeout,
            wire_log=self._wire_log or os.environ.get("TIERLINE_WIRE_LOG"),
        )

    def prices(self, model: str) -> Prices:
        """Another server may be a gateway to the provider, but may also serve a model that the provider never had."""
        listed = self._at_home or re.match(self.entry.own_models, model)
        return Prices(self.entry.prices if listed else None, model, self.settings)

    def explain(self, endpoint: Endpoint, fault: Fault) -> ModelError:
        if fault.kind == "auth" and self.entry.key_names:
            name = self.entry.key_names[0]
            fault.advice = f"Check the API key ({name})." if self._key else f"No API key was sent: set {name}."
        return endpoint.explain(fault)
