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
    """The tokens and dollars that one or more model requests used. Two can be added with `+`.

    Attributes:
        input_tokens: All input, including what was read from the cache or written to it.
        output_tokens: All output, including reasoning.
        usd: The cost in dollars, or None if a price is unknown.
        cache_read_tokens: The part of the input that was read from the provider's cache.
        cache_write_tokens: The part that was written to it.
        reasoning_tokens: The part of the output that was reasoning.
        web_searches: The searches that the provider ran itself, and charges a fee for.
        containers: The containers that it charges a fee for, to run code.

    Example:
        usage = (await agent.run("How many A-17?")).usage
        print(usage.input_tokens, usage.output_tokens, usage.usd)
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

    Attributes:
        data: Its content.
        media_type: Its format, such as "image/png".

    Example:
        for message in await session.messages():
            print([file.data.decode() for file in message.files if file.is_text])
    """

    data: bytes
    media_type: str
    name: str
    is_named: bool = False

    @property
    def is_text(self) -> bool:
        """Whether `data` is text in UTF-8, as opposed to an image or a PDF."""
        return self.media_type.startswith("text/") or self.media_type == "application/json"


class ToolCall(Struct, frozen=True, omit_defaults=True, gc=False):
    """A call of a tool, as a model asked for it.

    Attributes:
        name: The tool's name.
        arguments: The arguments, as JSON.
        id: The provider's id, which goes back to it with the result. The runtime knows a call by its path.
        problem: Why the arguments could not be read. Such a call never runs.

    Example:
        reply = Reply(tool_calls=(ToolCall("stock", {"sku": "A-17"}, id="call_1"),))
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    problem: str | None = None


class ServerToolCall(Struct, frozen=True, omit_defaults=True):
    """A use of a tool that the provider ran itself, as `Model(server_tools=...)` allows.

    Attributes:
        name: "web_search", "web_fetch", "code_execution", or the provider's name for any other.
        arguments: What the model gave it.
        result: As far as the provider shows it: the addresses that it found, or what the code printed.
        position: How many characters of the reply's text came before it.

    Example:
        for used in (await model.complete("What is new in shipping?")).server_tool_calls:
            print(used.name, used.arguments, used.result)
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    result: str = ""
    position: int = 0


class Citation(Struct, frozen=True, omit_defaults=True):
    """A source that the provider gave for a part of a reply.

    Attributes:
        url: The source's address.
        title: Its title.
        quote: Its own wording, if the provider gives it.
        start, end: The part of the reply that it supports, which is `text[start:end]`.

    Example:
        for citation in (await agent.run("What is new in shipping?")).citations:
            print(citation.title, citation.url)
    """

    url: str = ""
    title: str = ""
    quote: str = ""
    start: int = 0
    end: int = 0


class UserMessage(Encodable, frozen=True, tag="user", tag_field="role"):
    """A message to the model in the user's role.

    Attributes:
        text: What it says.
        files: The files that go with it.
        kind: "input", unless a compaction wrote it: a "summary" of what it left out, or what it has "pinned" word for
            word.

    Example:
        request = Request([UserMessage("How many A-17?")])
    """

    text: str
    files: tuple[Attachment, ...] = ()
    kind: Literal["input", "summary", "pinned"] = "input"


class ReplyPart(Struct, frozen=True, omit_defaults=True):
    """A place in a reply: `length` characters of its text, its next call, or something of the provider's own."""

    kind: Literal["text", "call", "opaque"]
    fields: dict[str, Any] = field(default_factory=dict)  # What the provider wants back there, such as a signature.
    length: int = 0


class Reply(Encodable, frozen=True, tag="assistant", tag_field="role"):
    """What a model answered to one `Request`. A backend returns it, and `Plugin.around_model` can replace it.

    Attributes:
        text: The answer.
        reasoning: The model's thinking, as far as the provider shows it.
        tool_calls: The calls that it asks for.
        usage: What the request used.
        stop: "end", or "length" if it was cut off. With "pause" it is unfinished, and the provider goes on with it when
            it is sent back as it stands.
        origin: The model and server that it came from.
        parts: The provider's own form of it. They are sent back only to `origin`, and only while `seal` is their
            digest.
        repairs: What had to be put right in order to read it.
        warnings: What the user should put right.
        server_tool_calls: The uses of tools that the provider ran itself.
        citations: The sources that the provider gave.

    Example:
        model = Scripted(Reply("We have 7.", usage=Usage(input_tokens=120, output_tokens=5)))
    """

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    usage: Usage = Usage()
    stop: Literal["end", "length", "pause"] = "end"
    origin: str = ""
    parts: tuple[ReplyPart, ...] = ()
    seal: str = ""
    repairs: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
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
    """A tool's result, as the model is sent it.

    Attributes:
        call_id: The `id` of the `ToolCall` that it answers.
        name: The tool's name.
        text: The result, or the reason that there is none.
        failed: Whether the call did not succeed.
        files: The files that go with it.
        seq: The event that holds the whole result. It is not sent.

    Example:
        message = ToolMessage(call_id="call_1", name="stock", text="7")
    """

    call_id: str
    name: str
    text: str
    failed: bool = False
    files: tuple[Attachment, ...] = ()
    seq: int = 0


Message = UserMessage | Reply | ToolMessage
"""One message of a conversation, as a model is sent it: the user's, the model's own or a tool's result."""


def never_blank(text: str) -> str:
    """Providers refuse a message or a result that has no text."""
    return text if text.strip() else "(no output)"


class ToolSpec(Encodable, frozen=True):
    """What the model sees of a tool.

    Attributes:
        name: What the model calls it by.
        description: What it does, and when to use it.
        parameters: The JSON Schema of its arguments, which is that of an object.

    Example:
        schema = {"type": "object", "properties": {"sku": {"type": "string"}}}
        spec = ToolSpec("stock", "Count the units on hand.", schema)
    """

    name: str
    description: str
    parameters: dict[str, Any]


class Request(Struct, frozen=True):
    """One request to a model, in no provider's format. A backend answers it, and `Plugin.around_model` can change it.

    Attributes:
        messages: The conversation, oldest first.
        instructions: The system prompt.
        tools: The tools that the model may call.
        output: The JSON Schema of the final answer, which `instructions` already asks for.
        max_tokens: In place of the model's own setting, when the budget can pay for no more.

    Example:
        request = Request([UserMessage("How many A-17?")], instructions="You keep the stock.")
        without_tools = request.replace(tools=())
    """

    messages: Sequence[Message]
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    output: dict[str, Any] | None = None
    max_tokens: int | None = None

    def replace(self, **changes: Any) -> "Request":
        """A copy with some fields changed."""
        return Request(**{name: getattr(self, name) for name in self.__struct_fields__} | changes)


class ModelLimits(Struct, frozen=True):
    """What a request to a model costs, and how many it may be sent. A backend gives it to `ModelStreamHandler.attempt`.

    Attributes:
        usd: A function from a `Usage` to its price in dollars, or to None if that is unknown.
        max_tokens: The model's own setting for the most tokens of a reply.
        min_tokens: The fewest tokens that a reply must be allowed, to be of any use.
        requests_per_minute, tokens_per_minute: The rates that a request waits for.
        account: Whose rates those are: a digest of the server and the key.
        output_limit: The tokens that a reply may take without `max_tokens`, if that is known.
        server_tools: What is set aside for the provider's own tools.

    Example:
        limits = ModelLimits(usd=lambda usage: usage.output_tokens * 2e-6, requests_per_minute=60)
    """

    usd: Callable[[Usage], float | None] = lambda usage: None
    max_tokens: int | None = None
    min_tokens: int = 256
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    account: str = ""
    output_limit: int | None = None
    server_tools: Usage = Usage()


NO_LIMITS = ModelLimits()
FREE = ModelLimits(lambda usage: 0.0)


class ModelStreamHandler:
    """Hears a reply as it arrives. A backend reports each attempt to it, so that the caller can count the cost.

    Example:
        reply = await model.reply(Request([UserMessage("Hello")]), ModelStreamHandler())
    """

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

    Example:
        class Echo(ModelBackend):
            name, window, secrets = "echo", None, ()
            async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
                await listener.attempt(self.name)
                return Reply(request.messages[-1].text)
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
