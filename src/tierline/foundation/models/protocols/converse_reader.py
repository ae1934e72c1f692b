"""Reads Amazon Bedrock's Converse. The transport gives each event of its binary stream as `{"name": payload}`."""

from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from tierline.core.errors import ModelFailure
from tierline.core.messages import Part
from tierline.foundation.models.reading.arguments import as_json
from tierline.foundation.models.reading.decoding import Shape
from tierline.foundation.models.reading.draft import Draft, OpenCall
from tierline.foundation.models.transport.faults import Fault, reported


class _ToolUse(Struct, rename="camel"):
    tool_use_id: str | None = None
    name: str | None = None
    input: Any = None
    type: str | None = None


class _Reasoning(Struct, rename="camel"):
    text: str | None = None
    signature: str | None = None
    redacted_content: str | None = None
    reasoning_text: "_Reasoning | None" = None  # In a reply that is not streamed.


class _Content(Struct, rename="camel"):
    """A block, its start, or a change to it."""

    text: str | None = None
    tool_use: _ToolUse | None = None
    reasoning_content: _Reasoning | None = None


class _BlockEvent(Struct, rename="camel"):
    content_block_index: int = 0
    start: _Content | None = None
    delta: _Content | None = None


class _Usage(Struct, rename="camel"):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_write_input_tokens: int | None = None


class _Event(Struct, rename="camel"):
    """An event, the payload of one, or a whole reply."""

    content_block_start: _BlockEvent | None = None
    content_block_delta: _BlockEvent | None = None
    content_block_stop: _BlockEvent | None = None
    message_stop: "_Event | None" = None
    metadata: "_Event | None" = None
    output: "_Event | None" = None
    message: "_Event | str | None" = None
    content: list[_Content] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


_EVENT = Shape(_Event, "Bedrock Converse")
_FAULTS: dict[str, tuple[ModelFailure, str]] = {
    "guardrail_intervened": ("refusal", "withheld its reply (a guardrail intervened)"),
    "content_filtered": ("refusal", "withheld its reply (content filter)"),
    "malformed_model_output": ("malformed", "could not read what its model wrote"),
    "malformed_tool_use": ("malformed", "could not read its model's call of a tool"),
    "model_context_window_exceeded": ("overflow", "ran out of context while it answered"),
}


@dataclass
class _Block:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    signature: list[str] = field(default_factory=list)
    redacted: list[str] = field(default_factory=list)
    call: OpenCall | None = None
    is_the_servers: bool = False  # A tool that the server runs itself is never ours to run.


class ConverseReader:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._blocks: dict[int, _Block] = {}
        self._stop_reason = ""

    def take(self, data: bytes) -> bool:
        event = _EVENT.decode(data)
        if change := event.content_block_delta or event.content_block_start:
            self._add(change.content_block_index, change.delta or change.start or _Content())
        elif event.content_block_stop:
            self._close_block(event.content_block_stop.content_block_index)
        elif event.message_stop:
            self._finish(event.message_stop.stop_reason)
        elif event.metadata:
            self._count(event.metadata.usage)
            return self._draft.stop is not None
        elif event.output and isinstance(event.output.message, _Event):
            for index, content in enumerate(event.output.message.content or ()):
                self._add(index, content)
                self._close_block(index)
            self._count(event.usage)
            self._finish(event.stop_reason)
            return True
        elif isinstance(event.message, str):
            raise reported(data)
        return False

    def close(self) -> None:
        draft = self._draft
        if self._stop_reason in _FAULTS:  # Only now, since the usage that has to be paid for follows the reason.
            raise Fault(*_FAULTS[self._stop_reason])
        for block in self._blocks.values():
            if block.redacted:
                draft.parts.append(Part("opaque", {"reasoningContent": {"redactedContent": "".join(block.redacted)}}))
            elif block.signature:  # Reasoning without one is refused.
                signed = {"text": "".join(block.reasoning), "signature": "".join(block.signature)}
                draft.parts.append(Part("opaque", {"reasoningContent": {"reasoningText": signed}}))
            if block.text:
                draft.parts.append(Part("text", length=sum(map(len, block.text))))
            if block.call and not block.is_the_servers:
                draft.calls.append(block.call)
                draft.parts.append(Part("call"))

    def _add(self, index: int, content: _Content) -> None:
        if (block := self._blocks.get(index)) is None:
            block = self._blocks[index] = _Block()
        if content.text:
            self._draft.write(content.text)
            block.text.append(content.text)
        if use := content.tool_use:
            block.call = block.call or OpenCall(use.tool_use_id or "", use.name or "", closed=False)
            block.call.arguments.append(as_json(use.input))
            block.is_the_servers = block.is_the_servers or use.type == "server_tool_use"
        if reasoning := content.reasoning_content:
            reasoning = reasoning.reasoning_text or reasoning
            if reasoning.text:
                self._draft.reason(reasoning.text)
                block.reasoning.append(reasoning.text)
            block.signature += filter(None, [reasoning.signature])
            block.redacted += filter(None, [reasoning.redacted_content])

    def _close_block(self, index: int) -> None:
        if (block := self._blocks.get(index)) and block.call:
            block.call.closed = True

    def _count(self, usage: _Usage | None) -> None:
        if usage:
            read = usage.cache_read_input_tokens or 0
            written = usage.cache_write_input_tokens or 0
            self._draft.count(
                input=(usage.input_tokens or 0) + read + written,  # Its input leaves out the cache's.
                output=usage.output_tokens or 0,
                cache_read=read,
                cache_write=written,
            )

    def _finish(self, reason: str | None) -> None:
        self._stop_reason = reason or ""
        self._draft.stop = "length" if reason == "max_tokens" else "end"
