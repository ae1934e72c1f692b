"""The services that the strict provider can stand for: each one's protocol, paths and cloud."""

import re
from dataclasses import dataclass
from typing import Literal

from tierline.core.errors import UsageError
from tierline.foundation.models.catalogue import Catalogue

WireProtocol = Literal["chat", "responses", "anthropic", "gemini", "converse"]


@dataclass(frozen=True)
class Service:
    name: str  # As in a model's spec.
    protocol: WireProtocol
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

_BY_PROTOCOL = {
    "chat": Service("openai-chat", "chat", "/v1"),
    "responses": Service("openai", "responses", "/v1"),
    "anthropic": Service("anthropic", "anthropic"),
    "gemini": Service("gemini", "gemini"),
    "converse": Service("bedrock-converse", "converse", cloud="aws", signing_name="bedrock"),
}
# From the cloud clients of anthropic 2.25.0, openai 3.76.1, google-genai 3.12.0 and botocore 1.45.8.
_CLOUDS = (
    _BY_PROTOCOL["converse"],
    Service("bedrock", "chat", "/v1", "aws", "bedrock-mantle"),
    Service("bedrock-openai", "responses", "/openai/v1", "aws", "bedrock-mantle"),
    Service("bedrock-anthropic", "anthropic", "/anthropic", "aws", "bedrock-mantle"),
    Service("bedrock-runtime-openai", "responses", "/openai/v1", "aws", "bedrock"),
    Service("bedrock-runtime-anthropic", "anthropic", "/anthropic", "aws", "bedrock"),
    Service("vertex", "gemini", cloud="google", route=_VERTEX_GEMINI),
    Service("vertex-anthropic", "anthropic", cloud="google", route=_VERTEX_CLAUDE),
    Service("azure", "responses", "/openai/v1", "azure"),
    Service("azure-chat", "chat", "/openai/v1", "azure"),
    Service("azure-anthropic", "anthropic", "/anthropic", "azure"),
)
# Whose rules hold when only a protocol is given, by the start of the model's name.
_HOSTS = {
    "openai": r"(chat)?gpt-(?!oss)|o\d",
    "groq": r"gpt-oss",
    "mistral": r"(mistral|magistral)-(large|medium|small)",
    "moonshot": r"kimi-",
    "deepseek": r"deepseek-",
    "meta": r"muse-",
}


def find(protocol: str | None, provider: str | None) -> Service:
    if protocol is not None and protocol not in _BY_PROTOCOL:
        raise UsageError(f"{protocol!r} is not a protocol. Use one of {', '.join(_BY_PROTOCOL)}.")
    if provider is None:
        return _BY_PROTOCOL[protocol or "chat"]
    service = next((cloud for cloud in _CLOUDS if cloud.name == provider), None) or _from_catalogue(provider)
    if protocol not in (None, service.protocol):
        raise UsageError(f"The provider {provider} speaks {service.protocol}, not {protocol}. Leave out the protocol.")
    return service


def _from_catalogue(provider: str) -> Service:
    entry = Catalogue().entries.get(provider)
    if entry is None:
        raise UsageError(f"{provider!r} is not a provider. `tierline models` lists them.")
    usual = _BY_PROTOCOL[entry.protocol]
    return Service(provider, usual.protocol, usual.root)


def bare_name(model: str) -> str:
    """A model's name without the path, region and vendor that a cloud or a gateway puts before it."""
    return re.sub(r"^([a-z-]+\.)?(anthropic|openai)\.", "", model.lower().rpartition("/")[2])


def host(service: Service, model: str) -> str:
    """The company whose servers the request is meant for, or "" if that is unknown."""
    if service not in _BY_PROTOCOL.values() or service.cloud:
        return service.name.partition("-")[0]
    return next((name for name, start in _HOSTS.items() if re.match(start, bare_name(model))), "")
