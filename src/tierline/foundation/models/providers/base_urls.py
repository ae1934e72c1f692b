"""Base URLs that have to be computed: AWS regions, Ollama-style host variables and Vertex AI locations."""

import os
import re
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from tierline.core.errors import UsageError
from tierline.foundation.models.credentials import aws
from tierline.foundation.models.providers.catalogue import ProviderConfig, expand_env_vars

_AWS_REGION_PLACEHOLDER = "${AWS_REGION}"
_PROJECT_VARIABLES = ("GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")
_LOCATION_VARIABLES = ("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION")
_VERTEX_GLOBAL_URL = "https://aiplatform.googleapis.com"
_VERTEX_HOST = re.compile(r"(?:([a-z0-9-]+)-)?aiplatform\.(?:(\w+)\.rep\.)?googleapis\.com")
_VERTEX_PATH = re.compile(r"(.*?)(/v\d\w*)?(?:/projects/([^/]+)(?:/locations/([^/]+))?)?")


def default_base_url(provider: str, config: ProviderConfig) -> str:
    template = config.base_url
    if config.host_env and (host := os.environ.get(config.host_env, "").strip("\"' \t\r\n")):
        return _url_for_host(template, host, config.host_env)
    if config.cloud == "aws" and _AWS_REGION_PLACEHOLDER in template:
        if not (region := aws.default_region()):
            raise UsageError(f"The provider {provider} needs a region. {aws.REGION_ADVICE}")
        template = template.replace(_AWS_REGION_PLACEHOLDER, region)
    return expand_env_vars(template, provider)


def _url_for_host(default: str, value: str, variable: str) -> str:
    """Read a host as Ollama's client does: any part may be missing, and a scheme brings its own usual port."""
    default_parts = urlsplit(default)
    scheme, _, rest = value.rpartition("://")
    authority, _, path = rest.partition("/")
    if authority.count(":") > 1 and not authority.startswith("["):
        authority = f"[{authority}]"
    try:
        parts = urlsplit(f"//{authority}")
        port = parts.port or (None if scheme else default_parts.port)
    except ValueError:
        raise UsageError(f"{variable} is not a host. Write it as HOST, HOST:PORT or http://HOST:PORT.") from None
    # The server reads the same variable, and for it these mean every address of this machine.
    host = default_parts.hostname if parts.hostname in (None, "0.0.0.0", "::") else parts.hostname
    authority = f"[{host}]" if ":" in (host or "") else f"{host}"
    if port:
        authority += f":{port}"
    path = f"/{path}".rstrip("/").removesuffix(default_parts.path)
    return f"{scheme or default_parts.scheme}://{authority}{path}{default_parts.path}"


class VertexAddress(NamedTuple):
    url: str  # Down to the location if the project is known, and else down to the version.
    location: str
    has_project: bool

    def path_prefix(self, project: str) -> str:
        """What the URL still lacks, given the project of the credentials."""
        return "" if self.has_project or not project else _vertex_resource_path(project, self.location)


def resolve_vertex_address(url: str, config: ProviderConfig, *, given: bool) -> VertexAddress:
    """Complete a URL that ends at the host, the version, the project or the location."""
    url, mark, query = url.partition("?")
    parts = _VERTEX_PATH.fullmatch(url.rstrip("/"))
    root, version, project, location = parts.groups() if parts else (url, None, None, None)
    project = project or _first_env_value(_PROJECT_VARIABLES, config)
    host = _VERTEX_HOST.fullmatch(root.partition("://")[2])
    location = location or (host and (host[1] or host[2])) or _first_env_value(_LOCATION_VARIABLES, config) or "global"
    if not re.fullmatch(r"[a-z0-9-]+", location):  # It becomes part of a host's name.
        raise UsageError(f"{location!r:.60} is not a location. Set GOOGLE_CLOUD_LOCATION to one such as us-east5.")
    if root == _VERTEX_GLOBAL_URL and not given:
        root = _vertex_host(location)
    url = root + (version or ("/v1" if config.protocol == "anthropic" else "/v1beta1"))
    if project:
        url += f"/{_vertex_resource_path(project, location)}".rstrip("/")
    return VertexAddress(url + mark + query, location, bool(project))


def _vertex_host(location: str) -> str:
    if location == "global":
        return _VERTEX_GLOBAL_URL
    if location in ("us", "eu"):
        return f"https://aiplatform.{location}.rep.googleapis.com"
    return f"https://{location}-aiplatform.googleapis.com"


def _vertex_resource_path(project: str, location: str) -> str:
    return f"projects/{quote(project, safe=':%')}/locations/{location}/"


def _first_env_value(names: tuple[str, ...], config: ProviderConfig) -> str:
    """The last name is that of Anthropic's SDK, and for Claude it comes first."""
    ordered = (names[-1], *names) if config.protocol == "anthropic" else names
    return next(filter(None, (os.environ.get(name, "").strip() for name in ordered)), "")
