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
from tierline.foundation.models.protocols.history import encode_history
from tierline.foundation.models.protocols.schema_subsets import count_unions, to_strict_schema
from tierline.foundation.models.protocols.tool_schemas import PortableToolSchema
from tierline.foundation.models.providers.catalogue import ProviderConfig
from tierline.foundation.models.settings import ModelSettings

Json = dict[str, Any]
MAX_SERVER_TOOL_USES = 5  # In one request, unless the tool's options say otherwise.
CACHE_LOOKBACK = 18  # Content blocks. A provider looks for a cached prompt only about 20 back from a breakpoint.
_CONTINUE_MESSAGE = UserMessage("[Your last message was interrupted. Go on from exactly where it ends.]")


class ResponseReader(Protocol):
    def take(self, data: bytes) -> bool:
        """Add one event, or a whole reply, to the draft. Returns whether nothing more is to come."""

    def close(self) -> None:
        """Add what had to wait for the end."""


class ReplySegment(NamedTuple):
    """A stretch of a reply's text, one of its calls, or neither, with the fields that its provider wants there."""

    text: str | None
    call: ToolCall | None
    fields: Json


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
    # Fields that we can do without, each with the words in which a server refuses it. Then it joins `refused`.
    OPTIONAL: ClassVar[Mapping[str, str]] = {}
    SERVER_TOOLS: ClassVar[Mapping[str, Json]] = {}

    model: str
    entry: ProviderConfig
    given: ModelSettings
    origin: str
    profile: ModelProfile = field(default_factory=ModelProfile)
    refused: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self.adapted = AdaptedSettings(self.given, self.profile)
        self.settings = self.adapted.settings

    @property
    @abstractmethod
    def path(self) -> str: ...

    @abstractmethod
    def reader(self, draft: ReplyBuilder) -> ResponseReader: ...

    @abstractmethod
    def body(self, wire: WireRequest) -> Json:
        """None and empty objects are left out of it. This also sets the request's headers."""

    @abstractmethod
    def tool(self, tool: ToolSpec) -> Json: ...

    @abstractmethod
    def user(self, message: UserMessage) -> list[Json]: ...

    @abstractmethod
    def assistant(self, reply: Reply) -> list[Json]: ...

    @abstractmethod
    def result(self, message: ToolMessage, reply: Reply) -> list[Json]: ...

    def write(self, request: Request, state: Mapping[str, Any]) -> WireRequest:
        offered = () if self.settings.tool_choice == "none" and not self.profile.tool_choice_none else request.tools
        portable = [self._portable(tool) for tool in offered]
        tools = [encoded for _, encoded in portable]
        messages = request.messages
        last = messages[-1] if messages else None
        if isinstance(last, Reply) and not (self.owns(last) and self.can_continue(last, state)):
            messages = (*messages, _CONTINUE_MESSAGE)
        seed = None
        if self.profile.binds_thinking or "salt" in state:
            seed = encode([state.get("salt"), request.instructions, tools, self.settings.server_tools])
        history, prefix = encode_history(self, messages, offered, seed)
        shown = Request(
            messages, request.instructions, [tool.spec for tool, _ in portable], request.output, request.max_tokens
        )
        wire = WireRequest(shown, state, tools, history, prefix, dict(self.adapted.changes))
        wire.body = encode(merge_fields(self.body(wire), self.settings.extra_body))
        return wire

    def to_model(self, call: ToolCall, tools: Sequence[ToolSpec]) -> ToolCall:
        """The call with its arguments under the names that the model knows."""
        tool = next((tool for tool in tools if tool.name == call.name), None)
        return replace(call, arguments=self._portable(tool)[0].to_model(call.arguments)) if tool else call

    def from_model(self, call: ToolCall, tools: Sequence[ToolSpec]) -> ToolCall:
        """The call with its arguments under their real names."""
        tool = next((tool for tool in tools if tool.name == call.name), None)
        return replace(call, arguments=self._portable(tool)[0].from_model(call.arguments)) if tool else call

    def _portable(self, tool: ToolSpec) -> tuple[PortableToolSchema, Raw]:
        cache = cache_of(tool)
        if self not in cache:
            portable = PortableToolSchema(tool, self.profile.property_name)
            cache[self] = portable, Raw(encode(self.tool(portable.spec)))
        found: tuple[PortableToolSchema, Raw] = cache[self]
        return found

    def owns(self, reply: Reply) -> bool:
        """Whether this model made the reply, and no secret has been redacted from what it signed."""
        return reply.origin == self.origin and reply.is_sealed

    def can_continue(self, reply: Reply, state: Mapping[str, Any]) -> bool:
        """Whether the server goes on with this paused reply of its own, with no word from the user."""
        return False

    def without_thinking(self, reply: Reply) -> Reply:
        """One of the model's own replies, without what the server would check against a signature."""
        return replace(reply, origin="", parts=())

    def unpaired_parts(self, messages: Sequence[Message], at: int) -> tuple[int, ...]:
        """The parts of a reply of its own that the server would refuse, as their other half is missing."""
        return ()

    def pieces(self, reply: Reply) -> Iterator[ReplySegment]:
        """The reply in the order in which it came. Its text and calls are today's: a plugin may have changed them."""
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

    def limit(self, wire: WireRequest) -> int | None:
        """The most tokens that the request allows its reply."""
        wanted = wire.request.max_tokens or self.settings.max_tokens
        return wanted and min(wanted, self.profile.max_output_tokens or wanted)

    def choice(self, request: Request) -> str | None:
        """The tool choice. One that forces a call lapses once the results are in, or no run could ever end."""
        choice = self.settings.tool_choice
        if not request.tools or (choice != "none" and type(request.messages[-1]) is not UserMessage):
            return None
        if choice not in (None, "auto", "none", "required") and all(tool.name != choice for tool in request.tools):
            raise ModelError(f"tool_choice names {choice!r}, and there is no such tool. Correct the name.")
        return None if choice == "auto" and not self.profile.tool_choice_none else choice

    def schema(self, request: Request, field: str) -> Raw | None:
        """The schema of the answer, if the server can be asked to enforce it under this field."""
        enforces = self.entry.structured == "schema" and self.profile.structured_output and field not in self.refused
        schema = to_strict_schema(request.output) if enforces and request.output else None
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


def data_url(file: Attachment) -> str:
    return f"data:{file.media_type};base64,{base64.b64encode(file.data).decode()}"


def decode_items(items: Raw) -> list[Json]:
    """An encoded message or tool again, so that a cache breakpoint can be set in a copy of it."""
    return msgspec.json.decode(b"[" + bytes(items) + b"]", type=list[Json])


def distant_cache_breakpoint(messages: Sequence[Message]) -> int | None:
    """The message that ended the last request, if so much has been added that the provider would not find it."""
    blocks = 0
    for at in reversed(range(1, len(messages))):
        message = messages[at]
        if isinstance(message, Reply):
            blocks += max(len(message.parts), 1 + len(message.tool_calls))
            return at - 1 if blocks > CACHE_LOOKBACK and not isinstance(messages[at - 1], Reply) else None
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
