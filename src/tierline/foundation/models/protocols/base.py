"""`ProtocolAdapter`, the base class that speaks one wire protocol to one model.

The opaque parts of a reply are sent back only to the model that produced them.
"""

import base64
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import msgspec
from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace

from tierline.core.errors import ModelError
from tierline.core.messages import (
    Attachment,
    Message,
    Reply,
    ReplyPart,
    Request,
    ToolCall,
    ToolMessage,
    ToolSpec,
    UserMessage,
    cache_of,
)
from tierline.foundation.models.adaptation.adapted_settings import AdaptedSettings
from tierline.foundation.models.adaptation.profiles import ModelProfile
from tierline.foundation.models.parsing.reply_builder import ReplyBuilder
from tierline.foundation.models.protocols.schema_subsets import count_unions, to_strict_schema
from tierline.foundation.models.protocols.tool_schemas import PortableToolSchema
from tierline.foundation.models.providers.catalogue import ProviderConfig
from tierline.foundation.models.settings import ModelSettings

Json = dict[str, Any]
MAX_SERVER_TOOL_USES = 5  # In one request, unless the tool's options say otherwise.
CACHE_LOOKBACK = 18  # Content blocks. A provider looks for a cached prompt only about 20 back from a breakpoint.
OMITTED_PART = ReplyPart("opaque")  # Holds the place of a part that is not sent.
FILLER_REPLY = Reply("I have the results.")  # For a server that wants a reply between results and a user's message.


class ResponseReader(Protocol):
    def feed(self, data: bytes) -> bool:
        """Add one event, or a whole reply, to the builder. Returns whether nothing more is to come."""

    def close(self) -> None:
        """Add what had to wait for the end."""


class ReplySegment(NamedTuple):
    """A span of a reply's text, one of its calls, or neither, with the fields that its provider wants there."""

    text: str | None
    call: ToolCall | None
    fields: Json


class OfferedTool(NamedTuple):
    """A tool as one model sees it."""

    schema: PortableToolSchema
    encoded: Raw


@dataclass(slots=True)
class WireRequest:
    """A request on its way to the server. Its tools are as the model sees them, and `history` is its messages."""

    request: Request
    state: Mapping[str, Any]  # The `provider_state` of the model's last reply.
    tools: list[Raw]
    history: list[Raw]  # For each message, its items with commas between.
    prefix: str  # A digest of the prompt, if the model binds its thinking to that.
    changes: dict[str, str]  # To the settings, as `AdaptedSettings` has them.
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""


@dataclass(eq=False)
class ProtocolAdapter(ABC):
    # Fields that we can do without, each with a pattern for the error that rejects it. It then joins `rejected_fields`.
    OPTIONAL_FIELDS: ClassVar[Mapping[str, str]] = {}
    SERVER_TOOLS: ClassVar[Mapping[str, Json]] = {}

    model: str
    config: ProviderConfig
    requested_settings: ModelSettings
    origin: str
    profile: ModelProfile = field(default_factory=ModelProfile)
    rejected_fields: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self.adapted = AdaptedSettings(self.requested_settings, self.profile)
        self.settings = self.adapted.settings

    @property
    @abstractmethod
    def path(self) -> str: ...

    @abstractmethod
    def create_reader(self, builder: ReplyBuilder) -> ResponseReader: ...

    @abstractmethod
    def build_body(self, wire: WireRequest) -> Json:
        """None and empty objects are left out of it. This also sets the request's headers."""

    @abstractmethod
    def encode_tool(self, tool: ToolSpec) -> Json: ...

    @abstractmethod
    def encode_user_message(self, message: UserMessage) -> list[Json]: ...

    @abstractmethod
    def encode_reply(self, reply: Reply) -> list[Json]: ...

    @abstractmethod
    def encode_tool_result(self, message: ToolMessage, reply: Reply) -> list[Json]: ...

    def to_model(self, call: ToolCall, tools: Sequence[ToolSpec]) -> ToolCall:
        """The call with its arguments under the names that the model knows."""
        tool = next((tool for tool in tools if tool.name == call.name), None)
        return replace(call, arguments=self.offered_tool(tool).schema.to_model(call.arguments)) if tool else call

    def from_model(self, call: ToolCall, tools: Sequence[ToolSpec]) -> ToolCall:
        """The call with its arguments under their real names."""
        tool = next((tool for tool in tools if tool.name == call.name), None)
        return replace(call, arguments=self.offered_tool(tool).schema.from_model(call.arguments)) if tool else call

    def offered_tool(self, tool: ToolSpec) -> OfferedTool:
        cache = cache_of(tool)
        if self not in cache:
            schema = PortableToolSchema(tool, self.profile.property_name)
            cache[self] = OfferedTool(schema, Raw(encode(self.encode_tool(schema.spec))))
        offered: OfferedTool = cache[self]
        return offered

    def owns(self, reply: Reply) -> bool:
        """Whether this model made the reply, and no secret has been redacted from what it signed."""
        return reply.origin == self.origin and reply.is_sealed

    def can_continue(self, reply: Reply, state: Mapping[str, Any]) -> bool:
        """Whether the server goes on with this paused reply of its own, with no word from the user."""
        return False

    def without_thinking(self, reply: Reply) -> Reply:
        """One of the model's own replies, without what the server would check against a signature."""
        return replace(reply, origin="", parts=())

    def unpaired_parts(self, messages: Sequence[Message], index: int) -> tuple[int, ...]:
        """The parts of a reply of its own that the server would refuse, as their other half is missing."""
        return ()

    def max_tokens(self, wire: WireRequest) -> int | None:
        """The most tokens that the request allows its reply."""
        wanted = wire.request.max_tokens or self.settings.max_tokens
        return wanted and min(wanted, self.profile.max_output_tokens or wanted)

    def tool_choice(self, request: Request) -> str | None:
        """A choice that forces a call lapses once the results are in, or no run could ever end."""
        choice = self.settings.tool_choice
        if not request.tools or (choice != "none" and type(request.messages[-1]) is not UserMessage):
            return None
        if names_a_tool(choice) and all(tool.name != choice for tool in request.tools):
            raise ModelError(f"tool_choice names {choice!r}, and there is no such tool. Correct the name.")
        return None if choice == "auto" and not self.profile.tool_choice_none else choice

    def output_schema(self, request: Request, field: str) -> Raw | None:
        """The schema of the answer, if the server can be asked to enforce it under this field."""
        is_supported = self.config.structured == "schema" and self.profile.structured_output
        if not (request.output and is_supported) or field in self.rejected_fields:
            return None
        schema = to_strict_schema(request.output)
        return Raw(encode(schema)) if schema and count_unions(schema) <= self.profile.max_unions else None

    def server_tools(self, wire: WireRequest) -> dict[str, Json]:
        """The provider's own tools that the request can have, each with the user's options for it."""
        assert isinstance(self.settings.server_tools, dict)
        usable: dict[str, Json] = {}
        for name, options in self.settings.server_tools.items():
            if any(tool.name == name for tool in wire.request.tools):
                wire.changes[f"the server tool {name} beside a tool of that name"] = "it is left out"
            elif wire.tools and not self.profile.server_tools_with_functions:
                wire.changes[f"the server tool {name} beside other tools"] = "it is left out"
            else:
                usable[name] = options
        return usable


def reply_segments(reply: Reply) -> Iterator[ReplySegment]:
    """The reply in the order in which it came, with its current text and calls, which a plugin may have changed."""
    texts = sum(part.kind == "text" for part in reply.parts)
    text = reply.text
    calls = list(reply.tool_calls)
    for part in reply.parts:
        if part.kind == "text":
            texts -= 1
            length = part.length if texts else len(text)
            yield ReplySegment(text[:length], None, part.fields)
            text = text[length:]
        elif part.kind == "opaque":
            yield ReplySegment(None, None, part.fields)
        elif calls:
            yield ReplySegment(None, calls.pop(0), part.fields)
    if text:
        yield ReplySegment(text, None, {})
    yield from (ReplySegment(None, call, {}) for call in calls)


def names_a_tool(tool_choice: str | None) -> bool:
    return tool_choice not in (None, "auto", "none", "required")


def data_url(file: Attachment) -> str:
    return f"data:{file.media_type};base64,{base64.b64encode(file.data).decode()}"


def pdf_file_name(file: Attachment) -> str:
    """An upload may have any name, and a server may go by its extension."""
    return f"{file.name}.pdf" if file.is_named and not file.name.lower().endswith(".pdf") else file.name


def encode_items(items: list[Json]) -> Raw:
    """The items with commas between, to be spliced into a JSON array."""
    return Raw(encode(items)[1:-1])


def decode_items(items: Raw) -> list[Json]:
    """The reverse of `encode_items`, so that a cache breakpoint can be set in a copy of a message or tool."""
    return msgspec.json.decode(b"[" + bytes(items) + b"]", type=list[Json])


def distant_cache_breakpoint(messages: Sequence[Message]) -> int | None:
    """The message that ended the last request, if so much has been added that the provider would not find it."""
    blocks = 0
    for index in reversed(range(1, len(messages))):
        message = messages[index]
        if isinstance(message, Reply):
            blocks += max(len(message.parts), 1 + len(message.tool_calls))
            return index - 1 if blocks > CACHE_LOOKBACK and not isinstance(messages[index - 1], Reply) else None
        blocks += 1 + len(message.files)
    return None


def merge_fields(ours: Json, extra: Mapping[str, Any]) -> Json:
    """The user's fields join ours: objects are merged, lists are extended, and None takes a field away."""
    result = {}
    for name, value in {**ours, **extra}.items():
        own = ours.get(name)
        if isinstance(value, dict) and isinstance(own, dict):
            value = merge_fields(own, extra.get(name, {})) or None
        elif isinstance(value, list) and isinstance(own, list) and name in extra:
            value = own + value
        if value is not None:
            result[name] = value
    return result
