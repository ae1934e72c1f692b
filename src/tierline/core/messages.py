"""Provider-neutral messages, requests and replies, and the protocol of a model backend.

All of it is frozen, so it is encoded once.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, Protocol, cast

from msgspec import Struct, field
from msgspec.structs import replace

from tierline.core.errors import ModelError
from tierline.core.json_values import digest

FILE_TOKENS = 1500  # About what providers charge for an image, or for a page of a PDF.


class Encodable(Struct, frozen=True, dict=True, omit_defaults=True):
    """Part of a request. It is sent again at every step, so each encoder keeps its bytes in `cache_of` it."""


cache_of = cast(Callable[[Encodable], dict[object, Any]], vars)


class Usage(Struct, frozen=True, omit_defaults=True):
    """Tokens spent. Input includes the cache's, and output includes reasoning. `usd` is None if a price is unknown.

    `web_searches` and `containers` count what a provider charges a fee for when it runs its own tools.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    web_searches: int = 0
    containers: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        if self == _NO_USAGE or other == _NO_USAGE:
            return other if self == _NO_USAGE else self
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.usd is None or other.usd is None else self.usd + other.usd,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.web_searches + other.web_searches,
            self.containers + other.containers,
        )


_NO_USAGE = Usage()


class Attachment(Struct, frozen=True, omit_defaults=True):
    """A file of a message: an image, a PDF, or text in UTF-8. To attach one, give its path or a `File`.

    The model is told the name only if the file `is_named`. One that came without a name has one such as "file1.png".

    Example:
        ```python
        texts = [file.data.decode() for file in message.files if file.is_text]
        ```
    """

    data: bytes
    media_type: str
    name: str
    is_named: bool = False

    @property
    def is_text(self) -> bool:
        return self.media_type.startswith("text/") or self.media_type == "application/json"


class ToolCall(Struct, frozen=True, omit_defaults=True, gc=False):
    """A call as it was asked for. `id` is the provider's and goes back to it; the runtime keys calls by path."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    problem: str | None = None  # Why the arguments could not be read. Such a call never runs.


class ServerToolCall(Struct, frozen=True, omit_defaults=True):
    """A use of a tool that the provider ran itself, after `position` characters of the reply's text."""

    name: str  # "web_search", "web_fetch", "code_execution", or the provider's name for any other.
    arguments: dict[str, Any] = field(default_factory=dict)
    result: str = ""  # As far as the provider shows it: the addresses that it found, or what the code printed.
    position: int = 0


class Citation(Struct, frozen=True, omit_defaults=True):
    """A source for `text[start:end]` of a reply. `quote` is the source's own wording, if the provider gives it."""

    url: str = ""
    title: str = ""
    quote: str = ""
    start: int = 0
    end: int = 0


class UserMessage(Encodable, frozen=True, tag="user", tag_field="role"):
    """A compaction also writes these: a "summary" of what it left out, and what it has "pinned" word for word."""

    text: str
    files: tuple[Attachment, ...] = ()
    kind: Literal["input", "summary", "pinned"] = "input"


class ReplyPart(Struct, frozen=True, omit_defaults=True):
    """A place in a reply: `length` characters of its text, its next call, or something of the provider's own."""

    kind: Literal["text", "call", "opaque"]
    fields: dict[str, Any] = field(default_factory=dict)  # What the provider wants back there, such as a signature.
    length: int = 0


class Reply(Encodable, frozen=True, tag="assistant", tag_field="role"):
    """`parts` are sent back only to the model and server of `origin`, and only while `seal` is their digest.

    A reply that stops with "pause" is unfinished. The provider goes on with it when it is sent back as it stands.
    """

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    usage: Usage = Usage()
    stop: Literal["end", "length", "pause"] = "end"
    origin: str = ""
    parts: tuple[ReplyPart, ...] = ()
    seal: str = ""
    repairs: tuple[str, ...] = ()  # What had to be put right in order to read it.
    warnings: tuple[str, ...] = ()  # What the user should put right.
    server_tool_calls: tuple[ServerToolCall, ...] = ()
    citations: tuple[Citation, ...] = ()
    provider_state: dict[str, Any] = field(default_factory=dict)  # What the next request to `origin` has to know.

    files: ClassVar[tuple[Attachment, ...]] = ()

    @property
    def final_text(self) -> str:
        """The text after the last use of a server tool. What came before that only announces the work."""
        return self.text[self.server_tool_calls[-1].position :] if self.server_tool_calls else self.text

    @property
    def is_sealed(self) -> bool:
        """Whether its parts are as the provider sent them. They are not if a secret was redacted from them."""
        return not self.parts or self.seal == digest(self.parts)

    def continued_by(self, rest: "Reply") -> "Reply":
        """A paused reply and its continuation, as the one turn that they are to the provider."""
        shift = len(self.text)
        calls = (replace(call, position=call.position + shift) for call in rest.server_tool_calls)
        citations = (replace(cited, start=cited.start + shift, end=cited.end + shift) for cited in rest.citations)
        if self.origin == rest.origin and self.parts and self.is_sealed and rest.is_sealed:
            parts = (*self.parts, *(rest.parts or [ReplyPart("text", length=len(rest.text))]))
            rest = replace(rest, parts=parts, seal=digest(parts))
        return replace(
            rest,
            text=self.text + rest.text,
            reasoning=self.reasoning + rest.reasoning,
            usage=self.usage + rest.usage,
            warnings=self.warnings + rest.warnings,
            server_tool_calls=(*self.server_tool_calls, *calls),
            citations=(*self.citations, *citations),
        )


class ToolMessage(Encodable, frozen=True, tag="tool", tag_field="role"):
    call_id: str
    name: str
    text: str
    failed: bool = False
    files: tuple[Attachment, ...] = ()
    seq: int = 0  # The event that holds the whole result. It is not sent.


Message = UserMessage | Reply | ToolMessage


def never_blank(text: str) -> str:
    """Providers refuse a message or a result that has no text."""
    return text if text.strip() else "(no output)"


class ToolSpec(Encodable, frozen=True):
    """What the model sees of a tool. `parameters` is a JSON Schema of an object."""

    name: str
    description: str
    parameters: dict[str, Any]


class Request(Struct, frozen=True):
    """One request. `output` is the JSON Schema of the final answer, which `instructions` already asks for."""

    messages: Sequence[Message]
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    output: dict[str, Any] | None = None
    max_tokens: int | None = None  # In place of the model's own setting, when the budget can pay for no more.

    def replace(self, **changes: Any) -> "Request":
        """A copy with some fields changed."""
        return Request(**{name: getattr(self, name) for name in self.__struct_fields__} | changes)


class ModelLimits(Struct, frozen=True):
    """What a request to a model costs, and how many it may be sent."""

    usd: Callable[[Usage], float | None] = lambda usage: None
    max_tokens: int | None = None
    min_tokens: int = 256  # A reply that is allowed less would be of no use.
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    account: str = ""  # Whose rates those are: a digest of the server and the key.
    output_limit: int | None = None  # The tokens that a reply may take without `max_tokens`, if that is known.
    server_tools: Usage = Usage()  # What is set aside for the provider's own tools.


NO_LIMITS = ModelLimits()
FREE = ModelLimits(lambda usage: 0.0)


class ModelStreamHandler:
    """Hears a reply as it arrives. A provider reports each attempt, so that its caller can count the cost."""

    def text(self, text: str) -> None:
        """The next piece of the answer."""

    def reasoning(self, text: str) -> None:
        """The next piece of the model's thinking."""

    def reset(self) -> None:
        """The text so far is taken back."""

    async def failed(self, error: ModelError) -> None:
        """An attempt failed, and another will follow."""

    async def attempt(self, model: str, terms: ModelLimits = NO_LIMITS) -> int | None:
        """An attempt is about to start. Returns the most tokens that its reply may have, if there is such a limit.

        This waits while the model's rate is used up, and does not return when the budget is spent.
        """


class ModelBackend(Protocol):
    """Anything that answers requests: a model, or a script in a test.

    Each reply counts as a step of the budget. One that asks no model at all may have `is_metered = False`.
    """

    @property
    def name(self) -> str:
        """The model's name for the journal."""

    @property
    def window(self) -> int | None:
        """The context size in tokens, if it is known."""

    @property
    def secrets(self) -> Sequence[str]:
        """The keys that it holds, so that they can be kept out of the journal."""

    async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
        """Answer the request, or raise `ModelError`."""


# The names under which these were first released.
Part = ReplyPart
Terms = ModelLimits
NO_TERMS = NO_LIMITS
Listener = ModelStreamHandler
Provider = ModelBackend
