"""The Amazon Bedrock Converse protocol: its request writer and its response reader.

Signed reasoning is sent back as it came. The transport gives each event of the binary stream as `{"name": payload}`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, ClassVar
from urllib.parse import quote

from msgspec import Raw, Struct
from msgspec.json import encode

from tierline.core.errors import ModelFailure
from tierline.core.json_values import digest
from tierline.core.messages import Attachment, Reply, ReplyPart, ToolMessage, ToolSpec, UserMessage
from tierline.foundation.models.parsing.json_decoder import ResponseDecoder
from tierline.foundation.models.parsing.reply_builder import PartialToolCall, ReplyBuilder
from tierline.foundation.models.parsing.tool_arguments import to_json_text
from tierline.foundation.models.protocols.anthropic import claude_max_tokens, thinking_fields
from tierline.foundation.models.protocols.base import (
    FILLER_REPLY,
    Json,
    ProtocolAdapter,
    ResponseReader,
    WireRequest,
    distant_cache_breakpoint,
    reply_segments,
)
from tierline.foundation.models.transport.failures import ProviderFailure, parse_provider_error

_CACHE_POINT = {"cachePoint": {"type": "default"}}
# A history that has calls is refused without a tool.
_PLACEHOLDER_TOOL = ToolSpec("no_tool", "Does nothing. Do not call it.", {"type": "object", "properties": {}})
_ENCODED_FILLER = encode({"text": FILLER_REPLY.text})


class BedrockConverseAdapter(ProtocolAdapter):
    OPTIONAL_FIELDS: ClassVar[Mapping[str, str]] = {
        "cachePoint": r"cache.?point|prompt caching",
        "status": r"\bstatus\b",
        "reasoningContent": r"reasoning.?content",
    }

    @property
    def path(self) -> str:
        return f"model/{quote(self.model, safe='')}/converse-stream"

    def create_reader(self, builder: ReplyBuilder) -> ResponseReader:
        return BedrockConverseReader(builder)

    def build_body(self, wire: WireRequest) -> Json:
        choice = self.tool_choice(wire.request)
        tools: list[Any] = [*wire.tools, *self._cache_point("tools")] if wire.tools else []
        if not tools and ToolMessage in map(type, wire.request.messages):
            tools = [self.encode_tool(_PLACEHOLDER_TOOL)]
        forced = {"any": Raw(b"{}")} if choice == "required" else {"tool": {"name": choice}}
        system = [{"text": wire.request.instructions}, *self._cache_point("system")]
        return {
            "inferenceConfig": {
                "maxTokens": self.max_tokens(wire),
                "temperature": self.settings.temperature,
                "topP": self.settings.top_p,
                "stopSequences": self.settings.stop,
            },
            # Converse itself cannot forbid calls, but it passes Claude's own field on.
            "additionalModelRequestFields": {
                **self._reasoning(),
                "tool_choice": {"type": "none"} if choice == "none" else None,
            },
            "toolConfig": {"tools": tools or None, "toolChoice": None if choice in (None, "auto", "none") else forced},
            "system": system if wire.request.instructions.strip() else None,
            "messages": self._turns(wire),
        }

    def max_tokens(self, wire: WireRequest) -> int | None:
        is_claude = self.profile.thinking_format == "anthropic"  # Bedrock's default would leave it no room to think.
        return super().max_tokens(wire) or (claude_max_tokens(self.settings, self.profile) if is_claude else None)

    def _reasoning(self) -> Json:
        match self.profile.thinking_format:
            case "anthropic":
                return thinking_fields(self.settings, self.profile)
            case "reasoning":
                return {"reasoning": {"effort": self.settings.reasoning}}
            case "reasoning_effort":
                return {"reasoning_effort": self.settings.reasoning}

    def _cache_point(self, after: str) -> list[Json]:
        is_supported = after in self.profile.cache_breakpoints and "cachePoint" not in self.rejected_fields
        return [_CACHE_POINT] if self.settings.cache and is_supported else []

    def _turns(self, wire: WireRequest) -> list[Json]:
        """The roles have to alternate, so neighbours of one role share a message."""
        messages = wire.request.messages
        breakpoints = (distant_cache_breakpoint(messages), len(messages) - 1)
        entries: list[tuple[str, Any]] = []
        for index, (message, blocks) in enumerate(zip(messages, wire.history, strict=True)):
            role = "assistant" if type(message) is Reply else "user"
            if self.profile.reply_after_results and role == "user":
                # Such a model takes results only in a message of their own, so the filler among the blocks is a turn.
                before, filler, after = bytes(blocks).partition(_ENCODED_FILLER)
                turns = (("user", before), ("assistant", filler), ("user", after))
                entries += [(speaker, Raw(part.strip(b","))) for speaker, part in turns if part]
            else:
                entries.append((role, blocks))
            if index in breakpoints:
                entries += [(role, point) for point in self._cache_point("messages")]
        if entries and entries[0][0] == "assistant":
            entries.insert(0, ("user", {"text": "[The conversation begins.]"}))
        turns_by_role = groupby(entries, lambda item: item[0])
        return [{"role": role, "content": [blocks for _, blocks in turn]} for role, turn in turns_by_role]

    def encode_tool(self, tool: ToolSpec) -> Json:
        description = tool.description.strip() or tool.name  # An empty one is refused.
        return {"toolSpec": {"name": tool.name, "description": description, "inputSchema": {"json": tool.parameters}}}

    def encode_user_message(self, message: UserMessage) -> list[Json]:
        return [*map(_file_block, message.files), {"text": message.text}]

    def encode_reply(self, reply: Reply) -> list[Json]:
        blocks: list[Json] = []
        for text, call, fields in reply_segments(reply):
            if call:
                blocks.append({"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.arguments}})
            elif text is None:
                if "reasoningContent" not in self.rejected_fields:
                    blocks.append(fields)
            elif text.strip():  # A blank block is refused.
                blocks.append({"text": text})
        while blocks[1:] and "reasoningContent" in blocks[-1]:  # So is a last block of reasoning.
            blocks.pop()
        return blocks

    def encode_tool_result(self, message: ToolMessage, reply: Reply) -> list[Json]:
        status = {"status": "error"} if message.failed and "status" not in self.rejected_fields else {}
        return [{"toolResult": {"toolUseId": message.call_id, "content": [{"text": message.text}], **status}}]


def _file_block(file: Attachment) -> Json:
    kind, _, format = file.media_type.partition("/")
    source = {"bytes": file.data}
    if kind == "image":
        return {"image": {"format": format, "source": source}}
    # A name may have few kinds of character, and has to differ from every other document's.
    words = re.findall(r"[A-Za-z0-9()\[\]-]+", file.name[:150])
    return {"document": {"format": format, "name": " ".join([*words, digest(file.name)[:6]]), "source": source}}


class _ConverseToolUse(Struct, rename="camel"):
    tool_use_id: str | None = None
    name: str | None = None
    input: Any = None
    type: str | None = None


class _ConverseReasoning(Struct, rename="camel"):
    text: str | None = None
    signature: str | None = None
    redacted_content: str | None = None
    reasoning_text: "_ConverseReasoning | None" = None  # In a reply that is not streamed.


class _ConverseContent(Struct, rename="camel"):
    """A block, its start, or a change to it."""

    text: str | None = None
    tool_use: _ConverseToolUse | None = None
    reasoning_content: _ConverseReasoning | None = None


class _ConverseBlockEvent(Struct, rename="camel"):
    content_block_index: int = 0
    start: _ConverseContent | None = None
    delta: _ConverseContent | None = None


class _ConverseUsage(Struct, rename="camel"):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_write_input_tokens: int | None = None


class _ConverseEvent(Struct, rename="camel"):
    """An event, the payload of one, or a whole reply."""

    content_block_start: _ConverseBlockEvent | None = None
    content_block_delta: _ConverseBlockEvent | None = None
    content_block_stop: _ConverseBlockEvent | None = None
    message_stop: "_ConverseEvent | None" = None
    metadata: "_ConverseEvent | None" = None
    output: "_ConverseEvent | None" = None
    message: "_ConverseEvent | str | None" = None
    content: list[_ConverseContent] | None = None
    stop_reason: str | None = None
    usage: _ConverseUsage | None = None


_EVENT_DECODER = ResponseDecoder(_ConverseEvent, "Bedrock Converse")
_STOP_REASON_FAILURES: dict[str, tuple[ModelFailure, str]] = {
    "guardrail_intervened": ("refusal", "withheld its reply (a guardrail intervened)"),
    "content_filtered": ("refusal", "withheld its reply (content filter)"),
    "malformed_model_output": ("malformed", "could not read what its model wrote"),
    "malformed_tool_use": ("malformed", "could not read its model's call of a tool"),
    "model_context_window_exceeded": ("overflow", "ran out of context while it answered"),
}


@dataclass
class _ConverseBlock:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    signature: list[str] = field(default_factory=list)
    redacted: list[str] = field(default_factory=list)
    call: PartialToolCall | None = None
    is_server_tool: bool = False  # A tool that the server runs itself is never ours to run.


class BedrockConverseReader:
    def __init__(self, builder: ReplyBuilder) -> None:
        self._builder = builder
        self._blocks: dict[int, _ConverseBlock] = {}
        self._stop_reason = ""

    def feed(self, data: bytes) -> bool:
        event = _EVENT_DECODER.decode(data)
        if change := event.content_block_delta or event.content_block_start:
            self._add_content(change.content_block_index, change.delta or change.start or _ConverseContent())
        elif event.content_block_stop:
            self._close_block(event.content_block_stop.content_block_index)
        elif event.message_stop:
            self._finish(event.message_stop.stop_reason)
        elif event.metadata:
            self._set_usage(event.metadata.usage)
            return self._builder.stop is not None
        elif event.output and isinstance(event.output.message, _ConverseEvent):
            for index, content in enumerate(event.output.message.content or ()):
                self._add_content(index, content)
                self._close_block(index)
            self._set_usage(event.usage)
            self._finish(event.stop_reason)
            return True
        elif isinstance(event.message, str):
            raise parse_provider_error(data)
        return False

    def close(self) -> None:
        builder = self._builder
        # It is raised this late because the usage that has to be paid for follows the stop reason.
        if self._stop_reason in _STOP_REASON_FAILURES:
            raise ProviderFailure(*_STOP_REASON_FAILURES[self._stop_reason])
        for block in self._blocks.values():
            if block.redacted:
                redacted = "".join(block.redacted)
                builder.parts.append(ReplyPart("opaque", {"reasoningContent": {"redactedContent": redacted}}))
            elif block.signature:  # Reasoning without one is refused.
                signed = {"text": "".join(block.reasoning), "signature": "".join(block.signature)}
                builder.parts.append(ReplyPart("opaque", {"reasoningContent": {"reasoningText": signed}}))
            if block.text:
                builder.parts.append(ReplyPart("text", length=sum(map(len, block.text))))
            if block.call and not block.is_server_tool:
                builder.calls.append(block.call)
                builder.parts.append(ReplyPart("call"))

    def _add_content(self, index: int, content: _ConverseContent) -> None:
        if (block := self._blocks.get(index)) is None:
            block = self._blocks[index] = _ConverseBlock()
        if content.text:
            self._builder.add_text(content.text)
            block.text.append(content.text)
        if use := content.tool_use:
            block.call = block.call or PartialToolCall(use.tool_use_id or "", use.name or "", closed=False)
            block.call.arguments.append(to_json_text(use.input))
            block.is_server_tool = block.is_server_tool or use.type == "server_tool_use"
        if reasoning := content.reasoning_content:
            reasoning = reasoning.reasoning_text or reasoning
            if reasoning.text:
                self._builder.add_reasoning(reasoning.text)
                block.reasoning.append(reasoning.text)
            if reasoning.signature:
                block.signature.append(reasoning.signature)
            if reasoning.redacted_content:
                block.redacted.append(reasoning.redacted_content)

    def _close_block(self, index: int) -> None:
        if (block := self._blocks.get(index)) and block.call:
            block.call.closed = True

    def _set_usage(self, usage: _ConverseUsage | None) -> None:
        if usage:
            read = usage.cache_read_input_tokens or 0
            written = usage.cache_write_input_tokens or 0
            self._builder.set_usage(
                input=(usage.input_tokens or 0) + read + written,  # Its input leaves out the cache's.
                output=usage.output_tokens or 0,
                cache_read=read,
                cache_write=written,
            )

    def _finish(self, reason: str | None) -> None:
        self._stop_reason = reason or ""
        self._builder.stop = "length" if reason == "max_tokens" else "end"
