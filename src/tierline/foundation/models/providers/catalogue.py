"""The provider catalogue: `providers.toml`, plus the user's own tables of the same shape.

Providers are data, so no code names one.
"""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from tierline.core.errors import UsageError
from tierline.foundation.models.credentials import stored_keys

CloudName = Literal["aws", "google", "azure"]
CLOUD_CREDENTIAL_LABELS = {"aws": "AWS credentials", "google": "Google credentials", "azure": "Microsoft Entra"}
_ENV_VAR_REFERENCE = re.compile(r"\$\{(\w+)\}")


class ProviderConfig(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One provider. docs/providers.md explains each field."""

    base_url: str
    protocol: Literal["chat", "responses", "anthropic", "gemini", "converse"] = "chat"
    base_url_env: str | None = None
    key_env: tuple[str, ...] | str = ()
    key_optional: bool = False
    key_header: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    default_model: str | None = None
    prices: str | None = None
    own_models: str = ""
    source: str = ""
    reasoning_field: str | None = None
    max_tokens_field: str = "max_tokens"
    stream_usage: bool = True
    structured: Literal["schema", "object", "none"] = "schema"
    short_call_ids: bool = False
    reply_after_results: bool = False
    cache_control: bool = False
    cloud: CloudName | None = None
    scope: str = ""
    host_env: str | None = None
    token_env: str | None = None
    headers_env: str | None = None
    timeout: Annotated[float, Meta(gt=0, lt=2**31)] = 300.0
    timeout_header: str | None = None

    def __post_init__(self) -> None:
        try:
            re.compile(self.own_models)
        except re.error as error:
            raise ValueError(f"own_models is not a regular expression ({error})") from None

    @property
    def key_names(self) -> tuple[str, ...]:
        return (self.key_env,) if isinstance(self.key_env, str) else self.key_env

    @property
    def key(self) -> str:
        return next(filter(None, (os.environ.get(name, "").strip() for name in self.key_names)), "")

    @property
    def token(self) -> str:
        return os.environ.get(self.token_env or "", "").strip()


class ProviderCatalogue:
    """The built-in providers, after the user's own. One of those that has a built-in name changes that entry."""

    def __init__(self, own: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self.entries: dict[str, ProviderConfig] = {}
        for written, table in (own or {}).items():
            name = written.lower()
            if not re.fullmatch(r"[a-z0-9_.-]{1,64}", name) or name == "local":
                raise UsageError(f"{written!r} cannot name a provider. Use letters, digits and hyphens, and not local.")
            try:
                self.entries[name] = _apply_overrides(_builtin_providers().get(name), table)
            except (msgspec.ValidationError, TypeError) as error:
                raise UsageError(f"The provider {name} is wrong: {str(error).replace('`$.', '`')}.") from None
        self.entries |= {name: entry for name, entry in _builtin_providers().items() if name not in self.entries}

    def find(self, spec: str) -> tuple[str, ProviderConfig, str]:
        """Return the provider's name, its entry and the model's name."""
        provider, _, model = spec.partition(":")
        provider = provider.strip().lower()
        if not (entry := self.entries.get(provider)):
            names = [name for name, entry in self.entries.items() if entry.prices == provider]
            near = names or difflib.get_close_matches(re.split("[/ ]", provider)[0], self.entries, n=1)
            example = f", such as {near[0]}:NAME" if near else ""
            raise UsageError(
                f"{spec!r:.100} is not a model that Tierline can run. Name it as provider:model{example}. "
                "`tierline models` lists the providers. Any compatible server is openai-chat:NAME with a base URL."
            )
        model = model.strip() or entry.default_model or ""
        if not (model and model.isprintable()):
            raise UsageError(f"Name one of {provider}'s models, as {provider}:NAME.")
        return provider, entry, model

    def default(self) -> tuple[str, str | None]:
        """The model to use when none is named, and the variable or stored key that chose it."""
        if named := os.environ.get("TIERLINE_MODEL", "").strip():
            return named, "TIERLINE_MODEL"
        for name, entry in self.entries.items():
            # Only the first: a provider's other variables also serve services that are not models.
            if entry.default_model and entry.key_names and os.environ.get(entry.key_names[0], "").strip():
                return f"{name}:{entry.default_model}", entry.key_names[0]
        stored = stored_keys.providers()
        for name, entry in self.entries.items():
            if entry.default_model and name in stored:
                return f"{name}:{entry.default_model}", f"a key for {name}"
        return "local", None


def stored_key_owner(provider: str, config: ProviderConfig, *, at_own_server: bool = True) -> str | None:
    """Whose stored key a provider would use: its own, or at its own server that of one with the same variable."""
    stored = stored_keys.providers()
    if provider in stored:
        return provider
    if not (at_own_server and config.key_names):
        return None
    known = _builtin_providers()
    return next((name for name in stored if name in known and known[name].key_names[:1] == config.key_names[:1]), None)


def expand_env_vars(template: str, provider: str) -> str:
    """Fill in each `${VARIABLE}`."""

    def value(found: re.Match[str]) -> str:
        if not (text := os.environ.get(found[1], "").strip()):
            raise UsageError(f"The provider {provider} needs the variable {found[1]}. Set it.")
        rest = template[found.end() :]
        return _strip_path_overlap(text.rstrip("/"), rest) if rest.startswith("/") else text

    return _ENV_VAR_REFERENCE.sub(value, template)


def _strip_path_overlap(url: str, path: str) -> str:
    """Consoles show an endpoint with or without the path that follows it, or the start of that path."""
    while path:
        if url.endswith(path) and not url.endswith(f"/{path}"):
            return url.removesuffix(path)
        path = path.rpartition("/")[0]
    return url


def _apply_overrides(known: ProviderConfig | None, table: Mapping[str, Any]) -> ProviderConfig:
    fields = msgspec.to_builtins(known or {})
    if known and "base_url" in table:
        fields.pop("host_env", None)  # The table names the server.
        if known.cloud:
            fields["key_optional"] = True  # It may be a gateway that takes no credentials.
    return msgspec.convert(fields | table, ProviderConfig)


@cache
def _builtin_providers() -> dict[str, ProviderConfig]:
    tables = tomllib.loads(Path(__file__).with_name("providers.toml").read_text("utf-8"))
    return msgspec.convert(tables, dict[str, ProviderConfig])
