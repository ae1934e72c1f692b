"""The hosted services that the strict server can simulate, each with its protocol, paths and cloud."""

import re
from dataclasses import dataclass
from typing import Literal

from tierline.core.errors import UsageError
from tierline.foundation.models.providers.catalogue import ProviderCatalogue

StrictProtocolName = Literal["chat", "responses", "anthropic", "gemini", "converse"]


@dataclass(frozen=True)
class MockedService:
    name: str  # As in a model's spec.
    protocol: StrictProtocolName
    root: str = ""  # The part of the path that the official SDK takes with its base URL.
    cloud: Literal["aws", "azure", "google"] | None = None
    signing_name: str = ""  # The service's name in an AWS signature.
    route: re.Pattern[str] | None = None  # In place of the protocol's own.


_PUBLISHERS = r"/projects/[^/]+/locations/[^/]+/publishers"
_VERTEX_GEMINI = re.compile(
    rf"/v1(?:beta1)?(?:{_PUBLISHERS}|/publishers)/google/models/(?P<model>[^/:]+)"
    r":(?:(?P<stream>streamGenerateContent\?(?:.*&)?alt=sse.*)|generateContent.*)"
)
_VERTEX_CLAUDE = re.compile(
    rf"/v1{_PUBLISHERS}/anthropic/models/(?P<model>[^/:]+):(?:streamRawPredict|rawPredict)(?:\?.*)?"
)

_SERVICES_BY_PROTOCOL = {
    "chat": MockedService("openai-chat", "chat", "/v1"),
    "responses": MockedService("openai", "responses", "/v1"),
    "anthropic": MockedService("anthropic", "anthropic"),
    "gemini": MockedService("gemini", "gemini"),
    "converse": MockedService("bedrock-converse", "converse", cloud="aws", signing_name="bedrock"),
}
# From the cloud clients of anthropic 2.25.0, openai 3.76.1, google-genai 3.12.0 and botocore 1.45.8.
_CLOUD_SERVICES = (
    _SERVICES_BY_PROTOCOL["converse"],
    MockedService("bedrock", "chat", "/v1", "aws", "bedrock-mantle"),
    MockedService("bedrock-openai", "responses", "/openai/v1", "aws", "bedrock-mantle"),
    MockedService("bedrock-anthropic", "anthropic", "/anthropic", "aws", "bedrock-mantle"),
    MockedService("bedrock-runtime-openai", "responses", "/openai/v1", "aws", "bedrock"),
    MockedService("bedrock-runtime-anthropic", "anthropic", "/anthropic", "aws", "bedrock"),
    MockedService("vertex", "gemini", cloud="google", route=_VERTEX_GEMINI),
    MockedService("vertex-anthropic", "anthropic", cloud="google", route=_VERTEX_CLAUDE),
    MockedService("azure", "responses", "/openai/v1", "azure"),
    MockedService("azure-chat", "chat", "/openai/v1", "azure"),
    MockedService("azure-anthropic", "anthropic", "/anthropic", "azure"),
)
# Whose rules hold when only a protocol is given, by the start of the model's name.
_MODEL_PATTERNS_BY_HOST = {
    "openai": r"(chat)?gpt-(?!oss)|o\d",
    "groq": r"gpt-oss",
    "mistral": r"(mistral|magistral)-(large|medium|small)",
    "moonshot": r"kimi-",
    "deepseek": r"deepseek-",
    "meta": r"muse-",
}


def find_service(protocol: str | None, provider: str | None) -> MockedService:
    if protocol is not None and protocol not in _SERVICES_BY_PROTOCOL:
        raise UsageError(f"{protocol!r} is not a protocol. Use one of {', '.join(_SERVICES_BY_PROTOCOL)}.")
    if provider is None:
        return _SERVICES_BY_PROTOCOL[protocol or "chat"]
    cloud_service = next((cloud for cloud in _CLOUD_SERVICES if cloud.name == provider), None)
    service = cloud_service or _service_from_catalogue(provider)
    if protocol not in (None, service.protocol):
        raise UsageError(f"The provider {provider} speaks {service.protocol}, not {protocol}. Leave out the protocol.")
    return service


def _service_from_catalogue(provider: str) -> MockedService:
    entry = ProviderCatalogue().entries.get(provider)
    if entry is None:
        raise UsageError(f"{provider!r} is not a provider. `tierline models` lists them.")
    default = _SERVICES_BY_PROTOCOL[entry.protocol]
    return MockedService(provider, default.protocol, default.root)


def bare_model_name(model: str) -> str:
    """A model's name without the path, region and vendor that a cloud or a gateway puts before it."""
    return re.sub(r"^([a-z-]+\.)?(anthropic|openai)\.", "", model.lower().rpartition("/")[2])


def hosting_company(service: MockedService, model: str) -> str:
    """The company whose servers the request is meant for, or "" if that is unknown."""
    if service not in _SERVICES_BY_PROTOCOL.values() or service.cloud:
        return service.name.partition("-")[0]
    name = bare_model_name(model)
    return next((host for host, pattern in _MODEL_PATTERNS_BY_HOST.items() if re.match(pattern, name)), "")
