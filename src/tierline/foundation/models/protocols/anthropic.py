"""Anthropic Messages. Thinking goes back as it came, with its signature and in its place."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from tierline.core.errors import ModelFailure, UsageError
from tierline.core.messages import Attachment, Part, Reply, Request, ToolMessage, ToolSpec, UserMessage
from tierline.foundation.models.protocols.dialect import Dialect, Json, Reader
from tierline.foundation.models.reading.arguments import as_json, loads
from tierline.foundation.models.reading.decoding import Shape
from tierline.foundation.models.reading.draft import Draft, OpenCall
from tierline.foundation.models.transport.faults import Fault, reported

VERSION = "2026-10-21"
SAMPLING_VERSION = "2023-06-01"  # The later one refuses temperature and top_p.
MAX_TOKENS = 32_000  # The protocol has no default. Every model since Claude 4 allows this many.


class Messages(Dialect):
    OPTIONAL: ClassVar[Mapping[str, str]] = {
        "cache_control": "cache_control",
        "format": r"output.(config|format)|structured output|grammar|recursive schema|circular reference",
    }
    path = "v1/messages"

    @property
    def headers(self) -> dict[str, str]:
        settings = self.settings
        sampling = (settings.temperature, settings.top_p, settings.extra_body.get("top_k")) != (None, None, None)
        return {"anthropic-version": SAMPLING_VERSION if sampling else VERSION}

    def reader(self, draft: Draft) -> Reader:
        return _Reader(draft)

    def request(self, request: Request) -> Json:
        settings, choice, schema = self.settings, self.choice(request), self.schema(request, "format")
        budget = settings.reasoning if isinstance(settings.reasoning, int) else 0
        thinking = self._thinking()
        kind = {None: None, "auto": "auto", "none": "none", "required": "any"}.get(choice, "tool")
        # The results of one turn's calls have to be in one message.
        sides = zip(request.messages, self.history(request.messages), strict=True)
        turns = groupby(sides, lambda side: "assistant" if type(side[0]) is Reply else "user")
        return {
            "model": self.model,
            "stream": True,
            "max_tokens": request.max_tokens or settings.max_tokens or max(MAX_TOKENS, budget + 8000),
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "stop_sequences": settings.stop,
            "thinking": thinking,
            "output_config": {
                "effort": settings.reasoning if thinking.get("type") == "adaptive" else None,
                "format": schema and {"type": "json_schema", "schema": schema},
            },
            "cache_control": {"type": "ephemeral"} if settings.cache and "cache_control" not in self.refused else None,
            "tool_choice": {"type": kind, "name": choice if kind == "tool" else None},
            "tools": self.tools(request),
            "system": request.instructions or None,
            "messages": [{"role": role, "content": [blocks for _, blocks in turn]} for role, turn in turns],
        }

    def _thinking(self) -> Json:
        settings = self.settings
        match settings.reasoning:
            case None:
                return {}
            case "none":
                return {"type": "disabled"}
            case _ if settings.temperature not in (None, 1) or (settings.top_p is not None and settings.top_p < 0.95):
                raise UsageError("With reasoning, Anthropic takes no temperature and no top_p below 0.95. Drop one.")
            case int(budget) if settings.max_tokens and budget >= settings.max_tokens:
                raise UsageError(
                    "A budget for reasoning is part of max_tokens, so it has to be less. Raise max_tokens."
                )
            case int() if settings.tool_choice not in (None, "auto", "none"):
                raise UsageError("With a budget for reasoning, Anthropic cannot force a call. Drop one of the two.")
            case int(budget) if budget >= 1024:
                return {"type": "enabled", "budget_tokens": budget}
            case "minimal" | int():
                raise self.lacks("reasoning")
            case _:
                return {"type": "adaptive", "display": "summarized"}

    def tool(self, tool: ToolSpec) -> Json:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}

    def user(self, message: UserMessage) -> list[Json]:
        return [*map(_file, message.files), {"type": "text", "text": message.text}]

    def assistant(self, reply: Reply) -> list[Json]:
        blocks = []
        for text, call, fields in self.pieces(reply):
            if call:
                blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
            elif text is None:
                blocks.append(fields)
            elif text.strip():  # A blank block is refused.
                blocks.append({"type": "text", "text": text})
        while blocks[1:] and blocks[-1].get("type") in ("thinking", "redacted_thinking"):  # So is a last one of these.
            blocks.pop()
        return blocks

    def result(self, message: ToolMessage, reply: Reply) -> list[Json]:
        block = {"type": "tool_result", "tool_use_id": message.call_id, "content": message.text}
        return [block | {"is_error": True} if message.failed else block]


def _file(file: Attachment) -> Json:
    kind = "image" if file.media_type.startswith("image/") else "document"
    return {"type": kind, "source": {"type": "base64", "media_type": file.media_type, "data": file.data}}


class _Content(Struct):
    """A block, or a change to one or to the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    id: str | None = None
    name: str | None = None
    stop_reason: str | None = None


class _Details(Struct):
    thinking_tokens: int | None = None


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _Details | None = None


class _Event(Struct):
    """An event, or the message that the first one holds. A server that does not stream sends only that."""

    type: str = ""
    index: int = 0
    delta: _Content | None = None
    content_block: Json | None = None
    message: "_Event | str | None" = None
    content: list[Json] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


_EVENT, _CONTENT = Shape(_Event, "Anthropic Messages"), Shape(_Content, "Anthropic Messages")
_FAULTS: dict[str | None, tuple[ModelFailure, str]] = {
    "refusal": ("refusal", "refused the request"),
    "model_context_window_exceeded": ("overflow", "ran out of context while it answered"),
    "schema_enforcement_failed": ("malformed", "could not fit its answer to the schema"),
    "pause_turn": ("request", "paused in a tool of its own, and such a turn cannot be continued"),
}


@dataclass
class _Block:
    start: _Content
    raw: Json
    pieces: list[str] = field(default_factory=list)  # Of its text, thinking or input.
    signature: list[str] = field(default_factory=list)
    closed: bool = False


class _Reader:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._blocks: list[_Block] = []
        self._open: dict[int, _Block] = {}
        self._counts: Json = {}

    def take(self, data: bytes) -> bool:
        if data == b"[DONE]":
            return True
        event = _EVENT.decode(data)
        match event.type:
            case "content_block_delta" if event.delta:
                if event.index not in self._open:
                    self._start(event.index, {"type": event.delta.type.removesuffix("_delta")})
                self._add(self._open[event.index], event.delta)
            case "content_block_start" if event.content_block:
                self._start(event.index, event.content_block)
            case "content_block_stop" if event.index in self._open:
                self._open[event.index].closed = True
            case "message_start" if isinstance(event.message, _Event):
                self._message(event.message)
            case "message_delta":
                self._count(event.usage)
                self._finish(event.delta.stop_reason if event.delta else None)
            case "message_stop":
                self._draft.stop = self._draft.stop or "end"
                return True
            case _ if event.error or event.type == "error":
                raise reported(data)
            case "message" | "" if event.content is not None:
                self._message(event)
                self._finish(event.stop_reason or "end_turn")
                return True
        return False

    def close(self) -> None:
        draft = self._draft
        for block in self._blocks:
            start, text, signature = block.start, "".join(block.pieces), "".join(block.signature)
            if start.type == "text":
                draft.parts.append(Part("text", length=len(text)))
            elif start.type == "tool_use":
                arguments = text or as_json(block.raw.get("input") or None)
                draft.calls.append(OpenCall(start.id or "", start.name or "", [arguments], closed=block.closed))
                draft.parts.append(Part("call"))
            elif start.type == "thinking":
                if signature or draft.stop == "end":  # Compatible servers sign nothing, and still want it back.
                    draft.parts.append(Part("opaque", block.raw | {"thinking": text, "signature": signature}))
            else:  # Redacted thinking, or a tool that the server ran itself. Those are never ours to run.
                try:
                    draft.parts.append(Part("opaque", block.raw | {"input": loads(text)} if text else block.raw))
                except ValueError:
                    draft.repaired("A block of the server's own was not whole, and was dropped.")

    def _message(self, message: _Event) -> None:
        self._count(message.usage)
        for index, block in enumerate(message.content or ()):
            self._start(index, block)
            self._open[index].closed = True

    def _start(self, index: int, raw: Json) -> None:
        known = raw.get("type") in ("text", "thinking", "tool_use")
        block = self._open[index] = _Block(_CONTENT.convert(raw) if known else _Content(), raw)
        self._blocks.append(block)
        self._add(block, block.start)

    def _add(self, block: _Block, change: _Content) -> None:
        if change.text:
            self._draft.write(change.text)
        elif change.thinking:
            self._draft.reason(change.thinking)
        block.pieces.append(change.text or change.thinking or change.partial_json or "")
        if change.signature:
            block.signature.append(change.signature)

    def _count(self, report: _Usage | None) -> None:
        if report is None:
            return
        self._counts |= {name: count for name, count in msgspec.structs.asdict(report).items() if count}
        usage = _Usage(**self._counts)
        read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
        self._draft.count(
            input=(usage.input_tokens or 0) + read + written,  # Here alone, input leaves out the cache's.
            output=usage.output_tokens or 0,
            cache_read=read,
            cache_write=written,
            reasoning=(usage.output_tokens_details or _Details()).thinking_tokens or 0,
        )

    def _finish(self, reason: str | None) -> None:
        if reason in _FAULTS:
            raise Fault(*_FAULTS[reason])
        if reason:
            self._draft.stop = "length" if reason == "max_tokens" else "end"
