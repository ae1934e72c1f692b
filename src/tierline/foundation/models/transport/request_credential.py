"""`RequestCredential`: the headers, signature and path prefix that authenticate one request."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from yarl import URL

from tierline.foundation.models.transport.failures import ProviderFailure

# Takes a request's URL, headers and body, and returns the headers to send in their place.
RequestSigner = Callable[[URL, Mapping[str, str], bytes], Mapping[str, str]]


@dataclass(frozen=True, slots=True)
class RequestCredential:
    identity: str  # A digest that says whose rate limit this is. It holds no secret.
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # Their names are in lower case.
    secrets: tuple[str, ...] = field(default=(), repr=False)
    sign: RequestSigner | None = field(default=None, repr=False)
    path_prefix: str = ""  # Goes between the base URL and the protocol's path, as Vertex AI's project does.
    on_rejected: Callable[[ProviderFailure], None] | None = field(default=None, repr=False)  # May amend the failure.
