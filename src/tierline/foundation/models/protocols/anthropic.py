"""The Anthropic Messages protocol: its request writer and its response reader.

Thinking is sent back as it came, with its signature and in its place. The reader also collects the calls and
citations of the tools that the server ran itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from tierline.core.errors import ModelFailure
from tierline.core.messages import (
    Attachment,
    Citation,
    Message,
    Reply,
    ReplyPart,
    ServerToolCall,
    ToolMessage,
    ToolSpec,
    UserMessage,
)
from tierline.foundation.models.adaptation.profiles import ModelProfile
from tierline.foundation.models.parsing.json_decoder import ResponseDecoder
from tierline.foundation.models.parsing.repairs import ReplyRepair
from tierline.foundation.models.parsing.reply_builder import PartialToolCall, ReplyBuilder
from tierline.foundation.models.parsing.tool_arguments import parse_lenient_json, to_json_text
from tierline.foundation.models.protocols.base import (
    MAX_SERVER_TOOL_USES,
    OMITTED_PART,
    Json,
    ProtocolAdapter,
    ResponseReader,
    WireRequest,
    decode_items,
    distant_cache_breakpoint,
    encode_items,
    merge_fields,
    reply_segments,
)
from tierline.foundation.models.settings import ModelSettings
from tierline.foundation.models.transport.failures import ProviderFailure, parse_provider_error

API_VERSION = "2026-10-21"
SAMPLING_API_VERSION = "2023-06-01"  # The later one refuses temperature and top_p.
VERTEX_API_VERSION = "vertex-2023-10-16"
WEB_FETCH_BETA = "web-fetch-2025-09-10"
MAX_TOKENS = 32_000  # The protocol has no default. Every model since Claude 4 allows this many.
_THINKING_BLOCK_TYPES = ("thinking", "redacted_thinking")
_SERVER_CALL_TYPES = ("server_tool_use", "mcp_tool_use")


class AnthropicMessagesAdapter(ProtocolAdapter):
    OPTIONAL_FIELDS: ClassVar[Mapping[str, str]] = {
        "cache_control": "cache_control",
        "format": (
            r"output.format|output.config(?!.effort)|structured output|grammar|recursive schema|circular reference"
            r"|union types|optional parameters|schema is too complex"
        ),
    }
    # Every model and cloud that has a tool takes these versions. Later ones call it from code, and lose citations.
    SERVER_TOOLS: ClassVar[Mapping[str, Json]] = {
        "web_search": {"type": "web_search_20250305", "max_uses": MAX_SERVER_TOOL_USES},
        "web_fetch": {"type": "web_fetch_20250910", "max_uses": MAX_SERVER_TOOL_USES, "citations": {"enabled": True}},
        "code_execution": {"type": "code_execution_20250825"},
    }

    @property
    def path(self) -> str:
        if self.config.cloud == "google":
            return f"publishers/anthropic/models/{self.model.replace('?', '')}:streamRawPredict"
        return "v1/messages"

    def create_reader(self, builder: ReplyBuilder) -> ResponseReader:
        return AnthropicMessagesReader(builder)

    def build_body(self, wire: WireRequest) -> Json:
        settings = self.settings
        on_vertex = self.config.cloud == "google"
        server_tools = self.server_tools(wire)
        declared = [merge_fields({"name": name, **self.SERVER_TOOLS[name]}, own) for name, own in server_tools.items()]
        # The web tools cite their sources, which an enforced schema does not allow.
        schema = None if server_tools.keys() - {"code_execution"} else self.output_schema(wire.request, "format")
        choice = self.tool_choice(wire.request)
        kind = {None: None, "auto": "auto", "none": "none", "required": "any"}.get(choice, "tool")
        thinking = thinking_fields(settings, self.profile)
        marker = self._cache_marker()
        system = {"type": "text", "text": wire.request.instructions} | marker
        tools: list[Any] = [*declared, *wire.tools]
        if wire.tools:
            tools[-1] = _with_cache_marker(wire.tools[-1], marker)
        keeps_container = "code_execution" in server_tools and not self.config.cloud
        if not on_vertex:
            sampling = (settings.temperature, settings.top_p, settings.extra_body.get("top_k")) != (None, None, None)
            wire.headers["anthropic-version"] = SAMPLING_API_VERSION if sampling else API_VERSION
        if "web_fetch" in server_tools:
            wire.headers["anthropic-beta"] = WEB_FETCH_BETA
        return {
            **({"anthropic_version": VERTEX_API_VERSION} if on_vertex else {"model": self.model}),
            "stream": True,
            "max_tokens": self.max_tokens(wire),
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "stop_sequences": settings.stop,
            "thinking": thinking.get("thinking"),
            "output_config": {
                **thinking.get("output_config", {}),
                "format": schema and {"type": "json_schema", "schema": schema},
            },
            "cache_control": marker.get("cache_control") if self.profile.automatic_caching else None,
            "container": wire.state.get("container") if keeps_container else None,
            "tool_choice": {"type": kind, "name": choice if kind == "tool" else None},
            "tools": tools or None,
            "system": [system] if wire.request.instructions.strip() else None,
            "messages": self._turns(wire, marker),
        }

    def max_tokens(self, wire: WireRequest) -> int | None:
        return super().max_tokens(wire) or claude_max_tokens(self.settings, self.profile)

    def _cache_marker(self) -> Json:
        """Breakpoints follow the tools and the system prompt, which sessions share, and the conversation."""
        # A user's lifetime goes on every breakpoint: a longer one may not follow a shorter one.
        own = self.settings.extra_body.get("cache_control", {})
        wanted = self.settings.cache and "cache_control" not in self.rejected_fields and isinstance(own, dict)
        return {"cache_control": {"type": "ephemeral", **own}} if wanted else {}

    def _turns(self, wire: WireRequest, marker: Json) -> list[Json]:
        messages = wire.request.messages
        history = wire.history
        if (index := distant_cache_breakpoint(messages)) is not None:
            history[index] = _with_cache_marker(history[index], marker)
        if history and not self.profile.automatic_caching and not isinstance(messages[-1], Reply):
            history[-1] = _with_cache_marker(history[-1], marker)
        # The results of one turn's calls have to be in one message.
        roles = ("assistant" if type(message) is Reply else "user" for message in messages)
        turns = groupby(zip(roles, history, strict=True), itemgetter(0))
        return [{"role": role, "content": [blocks for _, blocks in turn]} for role, turn in turns]

    def encode_tool(self, tool: ToolSpec) -> Json:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}

    def encode_user_message(self, message: UserMessage) -> list[Json]:
        return [*map(_file_block, message.files), {"type": "text", "text": message.text}]

    def encode_reply(self, reply: Reply) -> list[Json]:
        blocks: list[Json] = []
        after_gap = False
        for text, call, fields in reply_segments(reply):
            if call:
                block = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
            elif text is None:
                block = fields
            else:
                block = {"type": "text", "text": text} if text.strip() else {}  # A blank block is refused.
            # So is thinking that a missing block has brought next to other thinking.
            if not block or (after_gap and _is_thinking(block) and blocks and _is_thinking(blocks[-1])):
                after_gap = True
            else:
                blocks.append(block)
                after_gap = False
        while blocks[1:] and _is_thinking(blocks[-1]):  # And so is a last block of thinking.
            blocks.pop()
        return blocks

    def encode_tool_result(self, message: ToolMessage, reply: Reply) -> list[Json]:
        block = {"type": "tool_result", "tool_use_id": message.call_id, "content": message.text}
        return [block | {"is_error": True} if message.failed else block]

    def can_continue(self, reply: Reply, state: Mapping[str, Any]) -> bool:
        return any(part.fields.get("type") in _SERVER_CALL_TYPES for part in reply.parts)

    def without_thinking(self, reply: Reply) -> Reply:
        return replace(reply, parts=tuple(OMITTED_PART if _is_thinking(part.fields) else part for part in reply.parts))

    def unpaired_parts(self, messages: Sequence[Message], index: int) -> tuple[int, ...]:
        """A server tool's result may come in the next reply, if only the results of our own tools are between."""
        reply = messages[index]
        assert isinstance(reply, Reply)
        calls, results = _server_tool_blocks(reply)
        if not (calls or results):
            return ()
        earlier, _ = _server_tool_blocks(self._adjacent_reply(messages, index, -1))
        _, later = _server_tool_blocks(self._adjacent_reply(messages, index, +1))
        is_open = (reply.tool_calls or reply.stop == "pause") and all(map(_is_plain_result, messages[index + 1 :]))
        unanswered = [number for id, number in calls.items() if not (id in results or id in later or is_open)]
        orphaned = [number for id, number in results.items() if not (id in calls or id in earlier)]
        return (*unanswered, *orphaned)

    def _adjacent_reply(self, messages: Sequence[Message], index: int, step: int) -> Reply:
        index += step
        while 0 <= index < len(messages) and _is_plain_result(messages[index]):
            index += step
        found = messages[index] if 0 <= index < len(messages) else None
        return found if isinstance(found, Reply) and self.owns(found) else Reply()


def thinking_fields(settings: ModelSettings, profile: ModelProfile) -> Json:
    """Claude's fields for reasoning, which Bedrock's Converse takes too."""
    # Without `display`, a new model's thinking is paid for and not shown.
    adaptive = {"type": "adaptive", "display": "summarized"}
    match settings.reasoning:
        case None:
            is_claude = profile.thinks_by_default and not profile.thinking_budget
            fields = settings.extra_body.get("additionalModelRequestFields") or settings.extra_body
            return {"thinking": adaptive} if is_claude and "thinking" not in fields else {}
        case "none":
            return {"thinking": {"type": profile.thinking_off or "disabled"}}
        case int(budget):
            return {"thinking": {"type": "enabled", "budget_tokens": budget}}
        case effort:
            return {"thinking": adaptive, "output_config": {"effort": effort}}


def claude_max_tokens(settings: ModelSettings, profile: ModelProfile) -> int:
    return profile.max_output_tokens or max(MAX_TOKENS, settings.reasoning_budget + 8000)


def _with_cache_marker(items: Raw, marker: Json) -> Raw:
    if not marker:
        return items
    *others, last = decode_items(items)
    return encode_items([*others, last | marker])


def _is_thinking(block: Json) -> bool:
    return block.get("type") in _THINKING_BLOCK_TYPES


def _is_plain_result(message: Message) -> bool:
    return isinstance(message, ToolMessage) and not message.files


def _server_tool_blocks(reply: Reply) -> tuple[dict[Any, int], dict[Any, int]]:
    """The indexes of the server tools' calls among a reply's parts, and those of their results, by id."""
    blocks = list(enumerate(part.fields for part in reply.parts))
    calls = {str(block.get("id")): number for number, block in blocks if block.get("type") in _SERVER_CALL_TYPES}
    results = {str(block["tool_use_id"]): number for number, block in blocks if "tool_use_id" in block}
    return calls, results


def _file_block(file: Attachment) -> Json:
    kind = "image" if file.media_type.startswith("image/") else "document"
    return {"type": kind, "source": {"type": "base64", "media_type": file.media_type, "data": file.data}}


class _AnthropicCitation(Struct):
    url: str | None = None
    title: str | None = None
    document_title: str | None = None
    cited_text: str | None = None


class _AnthropicContainer(Struct):
    id: str | None = None


class _AnthropicContent(Struct):
    """A block, or a change to one or to the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    id: str | None = None
    name: str | None = None
    stop_reason: str | None = None
    citation: _AnthropicCitation | None = None
    citations: list[_AnthropicCitation] | None = None
    container: _AnthropicContainer | None = None


class _AnthropicUsageDetails(Struct):
    thinking_tokens: int | None = None
    web_search_requests: int | None = None


class _AnthropicUsage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _AnthropicUsageDetails | None = None
    server_tool_use: _AnthropicUsageDetails | None = None


class _AnthropicEvent(Struct):
    """An event, or the message that the first one holds. A server that does not stream sends only that."""

    type: str = ""
    index: int = 0
    delta: _AnthropicContent | None = None
    content_block: Json | None = None
    message: "_AnthropicEvent | str | None" = None
    content: list[Json] | None = None
    stop_reason: str | None = None
    usage: _AnthropicUsage | None = None
    container: _AnthropicContainer | None = None
    error: Any = None


_EVENT_DECODER = ResponseDecoder(_AnthropicEvent, "Anthropic Messages")
_CONTENT_DECODER = ResponseDecoder(_AnthropicContent, "Anthropic Messages")
_STOP_REASONS: dict[str, Literal["length", "pause"]] = {"max_tokens": "length", "pause_turn": "pause"}
_STOP_REASON_FAILURES: dict[str | None, tuple[ModelFailure, str]] = {
    "refusal": ("refusal", "refused the request"),
    "model_context_window_exceeded": ("overflow", "ran out of context while it answered"),
    "schema_enforcement_failed": ("malformed", "could not fit its answer to the schema"),
}


@dataclass
class _AnthropicBlock:
    start: _AnthropicContent
    raw: Json
    pieces: list[str] = field(default_factory=list)  # Of its text, thinking or input.
    signature: list[str] = field(default_factory=list)
    citations: list[_AnthropicCitation] = field(default_factory=list)
    closed: bool = False


class AnthropicMessagesReader:
    def __init__(self, builder: ReplyBuilder) -> None:
        self._builder = builder
        self._blocks: list[_AnthropicBlock] = []
        self._open: dict[int, _AnthropicBlock] = {}
        self._usage_fields: Json = {}

    def feed(self, data: bytes) -> bool:
        if data == b"[DONE]":
            return True
        event = _EVENT_DECODER.decode(data)
        match event.type:
            case "content_block_delta" if event.delta:
                if event.index not in self._open:
                    self._start_block(event.index, {"type": event.delta.type.removesuffix("_delta")})
                self._add_delta(self._open[event.index], event.delta)
            case "content_block_start" if event.content_block:
                self._start_block(event.index, event.content_block)
            case "content_block_stop" if event.index in self._open:
                self._open[event.index].closed = True
            case "message_start" if isinstance(event.message, _AnthropicEvent):
                self._add_message(event.message)
            case "message_delta":
                self._set_usage(event.usage)
                if event.delta and event.delta.container:
                    self._builder.use_container(event.delta.container.id)
                self._finish(event.delta.stop_reason if event.delta else None)
            case "message_stop":
                self._builder.stop = self._builder.stop or "end"
                return True
            case _ if event.error or event.type == "error":
                raise parse_provider_error(data)
            case "message" | "" if event.content is not None:
                self._add_message(event)
                self._finish(event.stop_reason or "end_turn")
                return True
        return False

    def close(self) -> None:
        builder = self._builder
        position = 0
        for block in self._blocks:
            start = block.start
            text = "".join(block.pieces)
            signature = "".join(block.signature)
            if start.type == "text":
                builder.parts.append(ReplyPart("text", length=len(text)))
                end = position + len(text)
                builder.citations += [self._citation(source, position, end) for source in block.citations]
                position = end
            elif start.type == "tool_use":
                arguments = text or to_json_text(block.raw.get("input") or None)
                call = PartialToolCall(start.id or "", start.name or "", [arguments], closed=block.closed)
                builder.calls.append(call)
                builder.parts.append(ReplyPart("call"))
            elif start.type == "thinking":
                if signature or builder.stop != "length":  # Compatible servers sign nothing, and still want it back.
                    builder.parts.append(ReplyPart("opaque", block.raw | {"thinking": text, "signature": signature}))
            else:  # Redacted thinking, or a tool that the server ran itself. Those are never ours to run.
                try:
                    fields = block.raw | {"input": parse_lenient_json(text)} if text else block.raw
                    builder.parts.append(ReplyPart("opaque", fields))
                except ValueError:
                    builder.note_repair(ReplyRepair.SERVER_BLOCK_DROPPED)
                if "tool_use_id" in block.raw:
                    builder.server_tool_calls.append(self._server_call(block.raw, position))

    def _server_call(self, result: Json, position: int) -> ServerToolCall:
        """A use counts once its result has come, which may be in the reply after the one that has the call."""
        blocks = (part.fields for part in reversed([*self._builder.previous_reply.parts, *self._builder.parts]))
        call = next((block for block in blocks if block.get("id") == result["tool_use_id"]), {})
        name = str(call.get("name") or result.get("type")).removesuffix("_tool_result")
        arguments = call.get("input")
        return ServerToolCall(
            "code_execution" if name.endswith("code_execution") else name,
            arguments if isinstance(arguments, dict) else {},
            _server_result_text(result.get("content")),
            position,
        )

    def _citation(self, source: _AnthropicCitation, start: int, end: int) -> Citation:
        title = source.title or source.document_title or ""
        return Citation(source.url or self._fetched_url(title), title, source.cited_text or "", start, end)

    def _fetched_url(self, title: str) -> str:
        """The address of a fetched page, which a citation names only by its title."""
        for part in reversed([*self._builder.previous_reply.parts, *self._builder.parts]):
            match part.fields:
                case {"content": {"url": str(url), "content": dict(page)}} if (page.get("title") or "") == title:
                    return url
        return ""

    def _add_message(self, message: _AnthropicEvent) -> None:
        self._set_usage(message.usage)
        if message.container:
            self._builder.use_container(message.container.id)
        for index, block in enumerate(message.content or ()):
            self._start_block(index, block)
            self._open[index].closed = True

    def _start_block(self, index: int, raw: Json) -> None:
        is_known = raw.get("type") in ("text", "thinking", "tool_use")
        block = _AnthropicBlock(_CONTENT_DECODER.convert(raw) if is_known else _AnthropicContent(), raw)
        self._open[index] = block
        self._blocks.append(block)
        self._add_delta(block, block.start)

    def _add_delta(self, block: _AnthropicBlock, delta: _AnthropicContent) -> None:
        if delta.text:
            self._builder.add_text(delta.text)
        elif delta.thinking:
            self._builder.add_reasoning(delta.thinking)
        block.pieces.append(delta.text or delta.thinking or delta.partial_json or "")
        if delta.signature:
            block.signature.append(delta.signature)
        if delta.citation:
            block.citations.append(delta.citation)
        elif delta.citations:
            block.citations += delta.citations

    def _set_usage(self, report: _AnthropicUsage | None) -> None:
        if report is None:
            return
        self._usage_fields |= {name: count for name, count in msgspec.structs.asdict(report).items() if count}
        usage = _AnthropicUsage(**self._usage_fields)
        read = usage.cache_read_input_tokens or 0
        written = usage.cache_creation_input_tokens or 0
        self._builder.set_usage(
            input=(usage.input_tokens or 0) + read + written,  # Here alone, input leaves out the cache's.
            output=usage.output_tokens or 0,
            cache_read=read,
            cache_write=written,
            reasoning=(usage.output_tokens_details or _AnthropicUsageDetails()).thinking_tokens or 0,
        )
        self._builder.web_searches = (usage.server_tool_use or _AnthropicUsageDetails()).web_search_requests or 0

    def _finish(self, reason: str | None) -> None:
        if reason in _STOP_REASON_FAILURES:
            raise ProviderFailure(*_STOP_REASON_FAILURES[reason])
        if reason:
            self._builder.stop = _STOP_REASONS.get(reason, "end")


def _server_result_text(content: Any) -> str:
    """What a person can read of a server tool's result. The rest is encrypted, or as long as a page."""
    match content:
        case list():
            return "\n".join(filter(None, map(_server_result_text, content)))
        case {"error_code": code}:
            return f"Error: {code}"
        case {"url": str(text)} | {"text": str(text)} | str(text):
            return text
        case {"stdout": str(output)}:
            return output + str(content.get("stderr") or "")
    return ""
