"""The interface that each wire protocol implements for the strict server, with shared types and helpers.

Each implementation is one module, and knows nothing of the script or the socket.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from email.message import Message as Headers
from typing import Any, Literal, NamedTuple, Protocol

from tierline.core.errors import ModelError
from tierline.core.messages import Reply, Request
from tierline.testing.strict import services
from tierline.testing.strict.prompt_cache import MockPrompt
from tierline.testing.strict.reasoning import MockReasoningState
from tierline.testing.strict.services import MockedService

Json = dict[str, Any]
StrictStopReason = Literal["end", "calls", "length", "refusal", "pause"]


@dataclass(frozen=True)
class StrictRequest:
    """One request as it came, with the reasoning state of the model that it names."""

    service: MockedService
    model: str
    streaming: bool
    headers: Headers
    body: Json
    size: int  # Of the body, in bytes.
    reasoning_state: MockReasoningState
    server_tools: dict[str, Json] = field(default_factory=dict)  # Filled as it is read, by the script's names.

    @property
    def name(self) -> str:
        """The model's name as its maker spells it."""
        return services.bare_model_name(self.model)

    @property
    def host(self) -> str:
        return services.hosting_company(self.service, self.model)


class StrictErrorResponse(NamedTuple):
    status: int
    body: Json
    retry_after: float | None = None  # For the header.
    headers: Mapping[str, str] = {}


class StrictProtocolHandler(Protocol):
    ROUTE: re.Pattern[str]  # The path after the service's root.

    def read_request(self, exchange: StrictRequest) -> Request:
        """Translate the request for the script, or raise `RequestRejectedError`."""

    def build_prompt(self, exchange: StrictRequest) -> MockPrompt:
        """The request in the order in which the service counts and caches it."""

    def overflow_message(self, tokens: int, window: int) -> str:
        """The service's words for a request that does not fit the context window."""

    def encode_stream(
        self, exchange: StrictRequest, reply: Reply, stop: StrictStopReason
    ) -> Iterator[str] | Iterator[bytes]:
        """The reply as server-sent events, or as binary frames."""

    def encode_reply(self, exchange: StrictRequest, reply: Reply, stop: StrictStopReason) -> Json:
        """The reply as one body."""

    def encode_error(self, error: ModelError, service: MockedService) -> StrictErrorResponse:
        """The error as this service reports it."""


def content_parts(content: str | list[Json], type: str = "text") -> list[Json]:
    """A string is short for one part of text."""
    return [{"type": type, "text": content}] if isinstance(content, str) else content


def split_for_streaming(text: str) -> list[str]:
    """Cut text up, as real servers do."""
    size = max(8, len(text) // 100)
    return [text[start : start + size] for start in range(0, len(text), size)]


def named_sse_event(data: Json) -> str:
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"
