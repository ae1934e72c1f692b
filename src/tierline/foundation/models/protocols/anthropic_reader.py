"""Reads Anthropic Messages, with the calls and citations of the tools that the server ran itself."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from tierline.core.errors import ModelFailure
from tierline.core.messages import Citation, Part, ServerToolCall
from tierline.foundation.models.reading.arguments import as_json, loads
from tierline.foundation.models.reading.decoding import Shape
from tierline.foundation.models.reading.draft import Draft, OpenCall
from tierline.foundation.models.transport.faults import Fault, reported

Json = dict[str, Any]
SERVER_CALLS = ("server_tool_use", "mcp_tool_use")


class _Citation(Struct):
    url: str | None = None
    title: str | None = None
    document_title: str | None = None
    cited_text: str | None = None


class _Container(Struct):
    id: str | None = None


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
    citation: _Citation | None = None
    citations: list[_Citation] | None = None
    container: _Container | None = None


class _Details(Struct):
    thinking_tokens: int | None = None
    web_search_requests: int | None = None


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _Details | None = None
    server_tool_use: _Details | None = None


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
    container: _Container | None = None
    error: Any = None


_EVENT, _CONTENT = Shape(_Event, "Anthropic Messages"), Shape(_Content, "Anthropic Messages")
_FAULTS: dict[str | None, tuple[ModelFailure, str]] = {
    "refusal": ("refusal", "refused the request"),
    "model_context_window_exceeded": ("overflow", "ran out of context while it answered"),
    "schema_enforcement_failed": ("malformed", "could not fit its answer to the schema"),
}


@dataclass
class _Block:
    start: _Content
    raw: Json
    pieces: list[str] = field(default_factory=list)  # Of its text, thinking or input.
    signature: list[str] = field(default_factory=list)
    citations: list[_Citation] = field(default_factory=list)
    closed: bool = False


class MessagesReader:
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
                if event.delta and event.delta.container:
                    self._draft.use_container(event.delta.container.id)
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
        position = 0
        for block in self._blocks:
            start, text, signature = block.start, "".join(block.pieces), "".join(block.signature)
            if start.type == "text":
                draft.parts.append(Part("text", length=len(text)))
                draft.citations += [self._cited(source, position, position + len(text)) for source in block.citations]
                position += len(text)
            elif start.type == "tool_use":
                arguments = text or as_json(block.raw.get("input") or None)
                draft.calls.append(OpenCall(start.id or "", start.name or "", [arguments], closed=block.closed))
                draft.parts.append(Part("call"))
            elif start.type == "thinking":
                if signature or draft.stop != "length":  # Compatible servers sign nothing, and still want it back.
                    draft.parts.append(Part("opaque", block.raw | {"thinking": text, "signature": signature}))
            else:  # Redacted thinking, or a tool that the server ran itself. Those are never ours to run.
                try:
                    draft.parts.append(Part("opaque", block.raw | {"input": loads(text)} if text else block.raw))
                except ValueError:
                    draft.repaired("A block of the server's own was not whole, and was dropped.")
                if "tool_use_id" in block.raw:
                    draft.server_tool_calls.append(self._server_call(block.raw, position))

    def _server_call(self, result: Json, position: int) -> ServerToolCall:
        """A use counts once its result has come, which may be in the reply after the one that has the call."""
        blocks = (part.fields for part in reversed([*self._draft.earlier.parts, *self._draft.parts]))
        call = next((block for block in blocks if block.get("id") == result["tool_use_id"]), {})
        name = str(call.get("name") or result.get("type")).removesuffix("_tool_result")
        arguments = call.get("input")
        return ServerToolCall(
            "code_execution" if name.endswith("code_execution") else name,
            arguments if isinstance(arguments, dict) else {},
            _summary(result.get("content")),
            position,
        )

    def _cited(self, source: _Citation, start: int, end: int) -> Citation:
        title = source.title or source.document_title or ""
        return Citation(source.url or self._fetched(title), title, source.cited_text or "", start, end)

    def _fetched(self, title: str) -> str:
        """The address of a fetched page, which a citation names only by its title."""
        for part in reversed([*self._draft.earlier.parts, *self._draft.parts]):
            match part.fields:
                case {"content": {"url": str(url), "content": dict(page)}} if (page.get("title") or "") == title:
                    return url
        return ""

    def _message(self, message: _Event) -> None:
        self._count(message.usage)
        if message.container:
            self._draft.use_container(message.container.id)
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
        if change.citation or change.citations:
            block.citations += [change.citation] if change.citation else change.citations or []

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
        self._draft.web_searches = (usage.server_tool_use or _Details()).web_search_requests or 0

    def _finish(self, reason: str | None) -> None:
        if reason in _FAULTS:
            raise Fault(*_FAULTS[reason])
        if reason:
            self._draft.stop = "length" if reason == "max_tokens" else "pause" if reason == "pause_turn" else "end"


def _summary(content: Any) -> str:
    """What a person can read of a server tool's result. The rest is encrypted, or as long as a page."""
    match content:
        case list():
            return "\n".join(filter(None, map(_summary, content)))
        case {"error_code": code}:
            return f"Error: {code}"
        case {"url": str(text)} | {"text": str(text)} | str(text):
            return text
        case {"stdout": str(output)}:
            return output + str(content.get("stderr") or "")
    return ""
