"""A provider's address and authentication, taken from arguments, the environment, stored keys and the catalogue."""

import math
import os
import re
from urllib.parse import parse_qsl

from msgspec import UNSET

from tierline.core.errors import ModelError, UsageError
from tierline.core.json_values import digest
from tierline.foundation.models.credentials import key_function, stored_keys
from tierline.foundation.models.pricing.prices import ModelPricing
from tierline.foundation.models.providers.base_urls import VertexAddress, default_base_url, resolve_vertex_address
from tierline.foundation.models.providers.catalogue import ProviderConfig, expand_env_vars, stored_key_owner
from tierline.foundation.models.providers.cloud_credentials import CloudCredentials
from tierline.foundation.models.settings import ApiKey, ModelSettings
from tierline.foundation.models.transport.endpoint import ModelEndpoint, validate_headers
from tierline.foundation.models.transport.failures import ProviderFailure
from tierline.foundation.models.transport.request_credential import RequestCredential
from tierline.foundation.system.extras import require_extra
from tierline.foundation.text.redaction import secret_values

CREDENTIAL_TIMEOUT = 60.0  # Seconds for a key function or a cloud's library, unless the model's timeout is shorter.
_KEY_HEADERS = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}
_AUTH_HEADERS = ("authorization", "api-key", "x-api-key", "x-goog-api-key")
_GOOGLE_API_KEY = re.compile(r"AIza|AQ\.")
_JWT = re.compile(r"eyJ[\w-]*\.[\w-]+\.")


class ProviderAccount:
    def __init__(
        self,
        provider: str,
        config: ProviderConfig,
        settings: ModelSettings,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        wire_log: str | None = None,
    ) -> None:
        if not (api_key is None or isinstance(api_key, str) or callable(api_key)):
            raise UsageError(f"api_key must be text, or a function that returns it, not {type(api_key).__name__}.")
        if config.protocol == "converse":
            require_extra("bedrock", provider, "botocore")  # It reads the stream, so it is needed even with an API key.
        self.provider = provider
        self.config = config
        self.settings = settings
        self._wire_log = wire_log
        self._timeout = config.timeout if settings.timeout is UNSET else settings.timeout
        self._credential_timeout = min(self._timeout or CREDENTIAL_TIMEOUT, CREDENTIAL_TIMEOUT)

        environment_url = os.environ.get(config.base_url_env or "")
        base_url = base_url or environment_url
        self._url = (base_url or default_base_url(provider, config)).strip()
        self._is_default_url = not base_url or _without_query(self._url) == config.base_url.rstrip("/")
        self._vertex: VertexAddress | None = None
        if config.cloud == "google":
            self._vertex = resolve_vertex_address(self._url, config, given=bool(base_url))
            self._url = self._vertex.url
        self.base_url = _without_query(self._url)

        # The environment's headers may hold a gateway's key, so they go only to the environment's server.
        is_environment_server = _without_query((environment_url or config.base_url).strip()) == self.base_url
        self._headers = _environment_headers(config, with_key=api_key is None) if is_environment_server else {}
        self._headers |= _configured_headers(provider, config, settings, self._timeout)
        self._other_secrets = secret_values([*self._headers.items(), *parse_qsl(self._url.partition("?")[2])])
        self._key_function = api_key if callable(api_key) else None
        key = api_key.strip() if isinstance(api_key, str) else ""
        token = ""
        self._stored_key_owner: str | None = None
        if api_key is None:
            key = config.key
            token = "" if key else config.token
            if not (key or token):
                key = self._stored_key(at_own_server=self._is_default_url or is_environment_server)
        self._key = key or token
        self._key_variable = config.token_env if token else next(iter(config.key_names), None)
        self.secrets = (self._key, *self._other_secrets)
        self._static_credential = self._key_credential(self._key, "authorization" if token else self._key_header(key))
        self._cloud = None if self._key or self._key_function else self._cloud_credentials(declined=api_key == "")

    @property
    def first_party(self) -> bool:
        """Whether this is a model's own maker, whose replies have no thinking or calls in their text."""
        return self._is_default_url and bool(self.config.own_models)

    async def credential(self) -> RequestCredential:
        """The credential for one attempt. Raises `ProviderFailure`."""
        if self._key_function:
            key = await key_function.call_key_function(self._key_function, self._credential_timeout)
            is_entra_token = self.config.cloud == "azure" and _JWT.match(key)
            credential = self._key_credential(key, "authorization" if is_entra_token else self._key_header(key))
        else:
            credential = await self._cloud.get() if self._cloud else self._static_credential
        if self._vertex and self._is_default_url and not self._vertex.has_project:
            is_api_key = "x-goog-api-key" in credential.headers  # It stands for its project.
            if not (credential.path_prefix or is_api_key):
                advice = "Set GOOGLE_CLOUD_PROJECT."
                raise ProviderFailure("auth", "needs a project, and the credentials name none", advice)
        return credential

    def endpoint(self, path: str) -> ModelEndpoint:
        return ModelEndpoint(
            self._url,
            path,
            credential=self.credential,
            headers=self._headers,
            secrets=self.secrets,
            timeout=self._timeout,
            wire_log=self._wire_log or os.environ.get("TIERLINE_WIRE_LOG"),
        )

    def prices(self, model: str) -> ModelPricing:
        """Another server may be a gateway to the provider, but may also serve a model that the provider never had."""
        listed = self._is_default_url or re.match(self.config.own_models, model.removeprefix("models/"))
        return ModelPricing(self.config.prices, model, self.settings, listed=bool(listed))

    def explain(self, endpoint: ModelEndpoint, failure: ProviderFailure) -> ModelError:
        if failure.kind == "auth" and not failure.advice:
            name = self._key_variable
            if self._key_function:
                failure.advice = "Check the key that the api_key function returns."
            elif self._stored_key_owner and self._key:
                failure.advice = f"Check the stored key, which `tierline login {self._stored_key_owner}` replaces."
            elif self._stored_key_owner:
                failure.advice = (
                    "No API key was sent: a stored one goes only to a server that you name with --base-url."
                )
            elif name and self._key:
                failure.advice = f"Check the API key ({name})."
            elif name:
                failure.advice = f"No API key was sent: set {name}.{self._login_advice()}"
        return endpoint.explain(failure)

    def _stored_key(self, *, at_own_server: bool) -> str:
        self._stored_key_owner = stored_key_owner(self.provider, self.config, at_own_server=at_own_server)
        if self._stored_key_owner and (at_own_server or stored_keys.is_server_allowed(self._url)):
            return stored_keys.read(self._stored_key_owner)
        return ""

    def _login_advice(self) -> str:
        return f" To store a key, run `tierline login {self.provider}`." if stored_keys.is_enabled() else ""

    def _key_header(self, key: str) -> str:
        if self.config.key_header:
            return self.config.key_header.lower()
        if self.config.cloud == "google":  # Vertex AI takes an access token, or for Gemini an API key.
            return "x-goog-api-key" if _GOOGLE_API_KEY.match(key) else "authorization"
        return _KEY_HEADERS.get(self.config.protocol, "authorization")

    def _key_credential(self, key: str, header: str) -> RequestCredential:
        value = f"Bearer {key}" if header == "authorization" else key
        headers = validate_headers({header: value}) if key else {}
        return RequestCredential(digest(ascii((self.base_url, key, self._other_secrets)))[:16], headers, (key,))

    def _cloud_credentials(self, *, declined: bool) -> CloudCredentials | None:
        config = self.config
        required = self._is_default_url and not (self._other_secrets or config.key_optional)
        if not config.cloud:
            if required and config.key_names:
                advice = f"Set {config.key_names[0]}, or give the base URL of a server that needs none."
                raise UsageError(f"{self.provider} needs a key. {advice}{self._login_advice()}")
            return None
        if declined:  # An empty key says that the server is to get nothing.
            return None
        if self._headers.keys() & {*_AUTH_HEADERS, self._key_header("")}:
            return None  # The user's own header authenticates.
        return CloudCredentials(
            self.provider,
            config.cloud,
            config,
            self.base_url,
            optional=not required,
            timeout=self._credential_timeout,
            path_prefix=self._vertex.path_prefix if self._vertex else lambda project: "",
        )


def _without_query(url: str) -> str:
    """The query may hold a key."""
    return url.partition("?")[0].rstrip("/")


def _environment_headers(config: ProviderConfig, *, with_key: bool) -> dict[str, str]:
    lines = (line.partition(":") for line in os.environ.get(config.headers_env or "", "").splitlines())
    headers = validate_headers({name.strip(): value.strip() for name, colon, value in lines if colon})
    return {name: value for name, value in headers.items() if with_key or name not in _AUTH_HEADERS}


def _configured_headers(
    provider: str, config: ProviderConfig, settings: ModelSettings, timeout: float | None
) -> dict[str, str]:
    headers = {}
    if config.timeout_header:
        # The server's limit is on the whole reply and ours is on silence, so a short timeout must not lower it.
        headers[config.timeout_header] = str(math.ceil(max(config.timeout, timeout or 0)))
    headers |= {name: expand_env_vars(value, provider) for name, value in config.headers.items()}
    return validate_headers(headers) | validate_headers(settings.headers)
