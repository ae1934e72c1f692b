"""The strict provider as each default model and each cloud. Nothing here can reach another machine.

A cloud gets no key: its own credential library asks a stand-in token server.
"""

import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from evals.live.brain import answer_request
from evals.live.trial import Target
from tests.support import clouds
from tierline import Reply
from tierline.core.messages import Message
from tierline.foundation.models.providers.catalogue import ProviderCatalogue
from tierline.testing import StrictProvider

# A cloud has no default model, so these stand for its models.
CLOUD_TARGETS = (
    Target("bedrock:openai.gpt-oss-120b"),
    Target("bedrock-openai:openai.gpt-5.5"),
    Target("bedrock-anthropic:anthropic.claude-sonnet-5-5"),
    Target("bedrock-converse:us.anthropic.claude-sonnet-5-5"),
    Target("bedrock-runtime-openai:us.openai.gpt-5.5"),
    Target("bedrock-runtime-anthropic:us.anthropic.claude-sonnet-5-5"),
    Target("vertex:gemini-4-hydrogen"),
    Target("vertex-anthropic:claude-sonnet-5-5"),
    Target("azure:gpt-6.2-sol"),
    Target("azure-chat:gpt-5.4-mini"),
    Target("azure-anthropic:claude-sonnet-5-5"),
)

Answer = Callable[[Sequence[Message], Any], Reply]  # From the history, and the body of the request.


def all_targets() -> list[Target]:
    entries = ProviderCatalogue().entries.items()
    return [
        *(Target(f"{name}:{entry.default_model}") for name, entry in entries if entry.default_model),
        *CLOUD_TARGETS,
    ]


class StrictServers:
    """Starts a strict provider for each target, and the token servers that those need. `stack` stops them."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._aws_secret_key = secrets.token_urlsafe(30)
        stack.enter_context(clouds.loopback_only())
        stack.enter_context(patch.dict(os.environ))
        clouds.go_offline()
        for entry in ProviderCatalogue().entries.values():
            for name in entry.key_names:
                os.environ.pop(name, None)
        # Each resets the variables of the others' look-ups, which only Entra's stand-in has to change.
        self.token_servers = {
            "aws": stack.enter_context(_aws_role(self._aws_secret_key)),
            "google": stack.enter_context(clouds.google_service_account()),
            "azure": stack.enter_context(clouds.entra_application()),
        }

    def serve(self, target: Target, answer: Answer = answer_request) -> tuple[Target, StrictProvider]:
        """Return the target as it is reached on its server, and that server."""
        provider, entry, model = ProviderCatalogue().find(target.spec)
        key = None if entry.cloud else secrets.token_urlsafe(24)
        server = StrictProvider(
            lambda history: answer(history, server.requests[-1]),
            provider=provider,
            count_tokens=True,
            **({"token": key} if key else self._cloud_credential(provider, entry.cloud)),
        )
        self._stack.enter_context(server)
        # As the entry's own address, since Tierline treats a user's server differently from a provider's.
        options = {"base_url": server.base_url, "providers": {provider: {"base_url": server.base_url}}, "api_key": key}
        return Target(f"{provider}:{model}", {**target.options, **options}), server

    def _cloud_credential(self, provider: str, cloud: str) -> dict[str, Any]:
        if cloud == "aws":
            return {"aws_secret_key": self._aws_secret_key}
        tokens = self.token_servers[cloud]
        scope = {"google": "/auth/cloud-platform", "azure": "https://cognitiveservices.azure.com/.default"}[cloud]
        if provider == "azure-anthropic":
            scope = "https://ai.azure.com/.default"

        def latest() -> str:
            issued = [token for token, asked in zip(tokens.issued, tokens.asked, strict=False) if scope in asked]
            return issued[-1] if issued else "none was issued"

        return {"token": latest}


@contextmanager
def _aws_role(secret_key: str) -> Iterator[clouds.TokenServer]:
    """A container's role whose secret key is known beforehand, so that the strict provider can check signatures."""
    server = clouds.TokenServer(lifetime=None)

    def answer(path: str, form: dict[str, str]) -> tuple[int, dict[str, str]]:
        keys = {"AccessKeyId": "ASIASTRICT", "SecretAccessKey": secret_key, "Token": server.issue("IQoJ", path)}
        return 200, keys | {"Expiration": "2999-01-01T00:00:00Z"}

    with server.serving(answer), server.setting(AWS_CONTAINER_CREDENTIALS_FULL_URI=server.url, AWS_REGION="us-east-1"):
        yield server
