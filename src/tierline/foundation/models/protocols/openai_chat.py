"""The OpenAI Chat Completions protocol, as compatible servers speak it: request writer and response reader.

The fragments of a tool call may arrive in any shape. One call is never split in two, and two are never joined.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Raw, Struct
from msgspec.json import encode

from tierline.core.json_values import as_text
from tierline.core.messages import Attachment, Reply, ReplyPart, Request, ToolMessage, ToolSpec, UserMessage
from tierline.foundation.models.parsing.json_decoder import ResponseDecoder
from tierline.foundation.models.parsing.repairs import ReplyRepair
from tierline.foundation.models.parsing.reply_builder import PartialToolCall, ReplyBuilder
from tierline.foundation.models.parsing.tool_arguments import to_json_text
from tierline.foundation.models.protocols.base import (
    Json,
    ProtocolAdapter,
    ResponseReader,
    WireRequest,
    data_url,
    decode_items,
    distant_cache_breakpoint,
    encode_items,
    names_a_tool,
    pdf_file_name,
    reply_segments,
)
from tierline.foundation.models.transport.failures import ProviderFailure, parse_provider_error

REASONING_FIELD_KEY = "$echo"  # Among a reply's fields, this names the one that its reasoning came in.
THINKING_CHUNK = "content"  # Mistral's comes among the chunks of the text.
_UNSUPPORTED_FIELD_ERROR = (
    r"(?=.*\b{}\b)(?=.*(unsupported|not (supported|permitted|allowed)|unknown|unrecognized|extra))"
)


class OpenAIChatAdapter(ProtocolAdapter):
    OPTIONAL_FIELDS: ClassVar[Mapping[str, str]] = {
        "stream_options": "stream_options|include_usage",
        "response_format": "response_format|json_schema|grammar",
        "cache_control": "cache_control",
        "max_completion_tokens": _UNSUPPORTED_FIELD_ERROR.format("max_completion_tokens"),
        "reasoning_content": _UNSUPPORTED_FIELD_ERROR.format("reasoning_content"),
        "reasoning": _UNSUPPORTED_FIELD_ERROR.format("reasoning"),
    }
    path = "chat/completions"

    def create_reader(self, builder: ReplyBuilder) -> ResponseReader:
        return OpenAIChatReader(builder)

    def build_body(self, wire: WireRequest) -> Json:
        config = self.config
        choice = self.tool_choice(wire.request)
        effort = self._effort(wire)
        is_switched_off = effort == "none" and self.profile.thinking_off == "disabled"
        caches = config.cache_control and self.settings.cache and "cache_control" not in self.rejected_fields
        usage = config.stream_usage and "stream_options" not in self.rejected_fields
        limit_field = "max_tokens" if config.max_tokens_field in self.rejected_fields else config.max_tokens_field
        return {
            "model": self.model,
            "stream": True,
            "stream_options": {"include_usage": True} if usage else None,
            limit_field: self.max_tokens(wire),
            "temperature": self.settings.temperature,
            "top_p": self.settings.top_p,
            "stop": self.settings.stop,
            "reasoning_effort": None if is_switched_off else effort,
            "thinking": {"type": "disabled"} if is_switched_off else None,
            "cache_control": {"type": "ephemeral"} if caches else None,
            # Some servers apply a format to every turn, and then no tool is ever called.
            "response_format": None if wire.request.tools else self._response_format(wire.request),
            "tool_choice": {"type": "function", "function": {"name": choice}} if names_a_tool(choice) else choice,
            "tools": wire.tools or None,
            "messages": self._messages(wire, breakpoints=caches and bool(self.profile.cache_breakpoints)),
        }

    def _effort(self, wire: WireRequest) -> object:
        """OpenAI's newer models take no tools here while they reason."""
        effort = self.settings.reasoning
        rule = self.profile.tools_with_reasoning
        if rule == "never":
            is_refused = self.adapted.is_reasoning
        else:
            is_refused = rule == "at_default_effort" and effort not in (None, "none")
        if not (wire.tools and is_refused and "none" in self.profile.efforts):
            return effort
        wire.changes["tools over Chat Completions while it reasons"] = "reasoning is off. Responses takes both"
        return "none"

    def _messages(self, wire: WireRequest, *, breakpoints: bool) -> list[Raw]:
        """Cache breakpoints go after the system prompt, which sessions share, and where the last one was."""
        instructions = wire.request.instructions
        system = [Raw(encode({"role": "system", "content": instructions}))] if instructions else []
        if breakpoints:
            system = [self._with_breakpoint(message) for message in system]
            if (index := distant_cache_breakpoint(wire.request.messages)) is not None:
                wire.history[index] = self._with_breakpoint(wire.history[index])
        return system + wire.history

    def _with_breakpoint(self, messages: Raw) -> Raw:
        *others, last = decode_items(messages)
        if isinstance(last["content"], str):
            last["content"] = [{"type": "text", "text": last["content"]}]
        last["content"][-1]["cache_control"] = self.settings.extra_body.get("cache_control") or {"type": "ephemeral"}
        return encode_items([*others, last])

    def _response_format(self, request: Request) -> Json | None:
        if schema := self.output_schema(request, "response_format"):
            return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
        is_object = request.output and request.output.get("type") == "object"
        wanted = self.config.structured == "object" and "response_format" not in self.rejected_fields
        return {"type": "json_object"} if is_object and wanted else None

    def encode_tool(self, tool: ToolSpec) -> Json:
        return {"type": "function", "function": tool}

    def encode_user_message(self, message: UserMessage) -> list[Json]:
        parts = [*map(self._file_part, message.files), {"type": "text", "text": message.text}]
        return [{"role": "user", "content": parts if message.files else message.text}]

    def encode_reply(self, reply: Reply) -> list[Json]:
        message: Json = {"role": "assistant", "content": reply.text or None}
        for _, call, fields in reply_segments(reply):
            if call:
                function = {"name": call.name, "arguments": as_text(call.arguments)}
                sent = {"id": call.id, "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(fields | sent)
            else:
                message |= fields
        # Unless the catalogue says, reasoning goes back with its calls, in the field that it came in.
        name = message.pop(REASONING_FIELD_KEY, None)
        if self.config.reasoning_field is not None:
            name = self.config.reasoning_field
        reasoning_text = reply.reasoning if reply.origin else ""
        if name == THINKING_CHUNK:
            chunks: list[Json] = [{"type": "thinking", "thinking": [{"type": "text", "text": reasoning_text}]}]
            if reply.text:
                chunks.append({"type": "text", "text": reply.text})
            message["content"] = chunks
        elif name and name not in self.rejected_fields and (reasoning_text or reply.tool_calls):
            message[name] = reasoning_text
        return [message]

    def encode_tool_result(self, message: ToolMessage, reply: Reply) -> list[Json]:
        return [{"role": "tool", "tool_call_id": message.call_id, "content": message.text}]

    def _file_part(self, file: Attachment) -> Json:
        if file.media_type.startswith("image/"):
            return {"type": "image_url", "image_url": {"url": data_url(file)}}
        if self.profile.document_field == "document_url":
            return {"type": "document_url", "document_url": data_url(file), "document_name": file.name}
        return {"type": "file", "file": {"filename": pdf_file_name(file), "file_data": data_url(file)}}


class _OpenAIChatFunction(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _OpenAIChatCallFragment(Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: _OpenAIChatFunction | None = None


class _OpenAIChatContent(Struct, gc=False):
    text: str | None = None
    thinking: "str | list[_OpenAIChatContent] | None" = None


class _OpenAIChatDelta(Struct, gc=False):
    content: str | list[_OpenAIChatContent] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    extra_content: Any = None
    tool_calls: list[dict[str, Any]] | None = None


class _OpenAIChatUsageDetails(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _OpenAIChatUsage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    prompt_tokens_details: _OpenAIChatUsageDetails | None = None
    completion_tokens_details: _OpenAIChatUsageDetails | None = None


class _OpenAIChatChoice(Struct, gc=False):
    delta: _OpenAIChatDelta | None = None
    message: _OpenAIChatDelta | None = None  # In a reply that is not streamed.
    finish_reason: str | None = None
    usage: _OpenAIChatUsage | None = None
    error: Any = None


class _OpenAIChatChunk(Struct, gc=False):
    choices: list[_OpenAIChatChoice] | None = None
    usage: _OpenAIChatUsage | None = None
    x_groq: "_OpenAIChatChunk | None" = None
    error: Any = None
    object: Any = None
    type: Any = None
    message: Any = None
    detail: Any = None


_CHUNK_DECODER = ResponseDecoder(_OpenAIChatChunk, "Chat Completions")
_FRAGMENT_DECODER = ResponseDecoder(_OpenAIChatCallFragment, "Chat Completions")
_KNOWN_FRAGMENT_FIELDS = frozenset({"index", "id", "type", "function"})  # Any other is sent back as it came.
_EMPTY_DELTAS = (None, _OpenAIChatDelta(), _OpenAIChatDelta(""))
_ERROR_FINISH_REASONS = ("error", "network_error", "insufficient_system_resource", "abort")


class OpenAIChatReader:
    def __init__(self, builder: ReplyBuilder) -> None:
        self._builder = builder
        self._by_index: dict[int | None, PartialToolCall] = {}
        self._by_id: dict[str, PartialToolCall] = {}
        self._extras: dict[PartialToolCall, dict[str, Any]] = {}
        self._fields: dict[str, Any] = {}
        self._details: list[list[dict[str, Any]]] = []  # The fragments of each.
        self._refusal: list[str] = []
        self._streamed = False

    def feed(self, data: bytes) -> bool:
        if len(data) < 10 and data.strip() == b"[DONE]":
            if self._builder.calls and not self._builder.stop:
                self._builder.calls[-1].closed = False
            self._builder.stop = self._builder.stop or "end"
            return True
        chunk = _CHUNK_DECODER.decode(data)
        choice = chunk.choices[0] if chunk.choices else None
        if usage := chunk.usage or (choice and choice.usage) or (chunk.x_groq and chunk.x_groq.usage):
            self._set_usage(usage)
        if chunk.error or (choice and choice.error):
            raise parse_provider_error(data)
        if choice is None:
            if "error" in (chunk.object, chunk.type) or isinstance(chunk.message, str) or chunk.detail:
                raise parse_provider_error(data)
            return False
        self._streamed = self._streamed or choice.delta not in _EMPTY_DELTAS
        message = None if self._streamed else choice.message  # Some repeat it all at the end.
        if delta := message or choice.delta:
            self._add_delta(delta, is_complete=bool(message))
        if choice.finish_reason or (message and not choice.delta):
            self._finish((choice.finish_reason or "stop").lower())
        return bool(message and self._builder.stop)

    def close(self) -> None:
        builder = self._builder
        if self._refusal:
            raise ProviderFailure("refusal", f"refused: {''.join(self._refusal)}")
        calls: list[PartialToolCall] = []
        for call in builder.calls:
            if call.name or (not calls and any(call.arguments)):
                calls.append(call)
            elif calls:
                calls[-1].arguments += call.arguments
                builder.note_repair(ReplyRepair.CALL_FRAGMENTS_UNNAMED)
        builder.calls = calls
        if self._details:
            self._fields["reasoning_details"] = [_join_reasoning_detail(fragments) for fragments in self._details]
        if self._details or not (calls or self._fields.get(REASONING_FIELD_KEY) == THINKING_CHUNK):
            self._fields.pop(REASONING_FIELD_KEY, None)
        builder.parts = [ReplyPart("opaque", self._fields), *(ReplyPart("call", self._extras[call]) for call in calls)]

    def _add_delta(self, delta: _OpenAIChatDelta, *, is_complete: bool) -> None:
        if reasoning_text := delta.reasoning_content or delta.reasoning:
            self._fields[REASONING_FIELD_KEY] = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._builder.add_reasoning(reasoning_text)
        if type(content := delta.content) is str:
            self._builder.add_text(content)
        elif isinstance(content, list):
            for part in content:
                if thinking := part.thinking:
                    self._fields[REASONING_FIELD_KEY] = THINKING_CHUNK
                    if isinstance(thinking, list):
                        thinking = "".join(item.text or "" for item in thinking)
                    self._builder.add_reasoning(thinking)
                self._builder.add_text(part.text or "")
        if delta.refusal:
            self._refusal.append(delta.refusal)
        if delta.extra_content:
            self._fields["extra_content"] = delta.extra_content
        for detail in delta.reasoning_details or ():
            self._add_detail(detail, already_emitted=bool(reasoning_text))
        for fragment in delta.tool_calls or ():
            self._add_fragment(fragment, is_complete=is_complete)

    def _add_detail(self, detail: dict[str, Any], *, already_emitted: bool) -> None:
        """A signature covers the whole text, so the fragments of one detail have to be joined again."""
        last = self._details[-1][-1] if self._details else {}
        if "data" in detail or not last or any(last.get(key) != detail.get(key) for key in ("type", "index")):
            self._details.append([])
        self._details[-1].append(detail)
        if not already_emitted and isinstance(text := detail.get("text") or detail.get("summary"), str):
            self._builder.add_reasoning(text)

    def _add_fragment(self, raw: dict[str, Any], *, is_complete: bool) -> None:
        fragment = _FRAGMENT_DECODER.convert(raw)
        function = fragment.function or _OpenAIChatFunction()
        id = str(fragment.id or "")
        name = function.name or ""
        arguments = to_json_text(function.arguments)
        if not isinstance(function.arguments, str | None):
            self._builder.note_repair(ReplyRepair.CALL_ARGUMENTS_AS_OBJECT)
        call = None if is_complete else self._continued_call(fragment.index, id, name, arguments)
        if call is None:
            call = PartialToolCall(id)
            self._builder.calls.append(call)
            self._extras[call] = {}
        self._by_index[fragment.index] = self._by_index[None] = call
        call.id = call.id or id
        self._by_id[call.id] = call
        if longer := self._longer_name(call.name, name):
            call.name = longer
        elif name != call.name:
            call.name += name
        if arguments:
            call.arguments.append(arguments)
        if not raw.keys() <= _KNOWN_FRAGMENT_FIELDS:
            self._extras[call] |= {
                key: value for key, value in raw.items() if key not in _KNOWN_FRAGMENT_FIELDS and value is not None
            }

    def _continued_call(self, index: int | None, id: str, name: str, arguments: str) -> PartialToolCall | None:
        """The call that a fragment belongs to, or None if it opens one."""
        call = self._by_index.get(index)
        known = self._by_id.get(id) if id else None
        if known and not name and (call is None or index is None):
            return known
        if call is None:
            return None
        if not name:
            if id and call.id and id != call.id:
                self._builder.note_repair(ReplyRepair.CALL_FRAGMENT_IDS_DIFFER)
            return call
        is_unfinished = not self._builder.has_tool(call.name)
        is_same_call = not call.arguments and id in ("", call.id)
        if self._longer_name(call.name, name) and (is_unfinished or is_same_call):
            return call
        # Some servers number every call 0, or none at all. With no id either, only a finished call is followed by one.
        finished = not id and bool(call.arguments) and call.arguments[-1].endswith("}") and arguments.startswith("{")
        renamed = name != call.name and (call.arguments or self._builder.has_tool(call.name))
        if (id and call.id and id != call.id) or (call.name and (renamed or finished)):
            self._builder.note_repair(ReplyRepair.CALL_INDEXES_MISSING)
            return None
        return call

    def _longer_name(self, start: str, piece: str) -> str | None:
        """A name may come in pieces, or again each time that it has grown. Either leads towards a tool's name."""
        if not (start and piece) or (piece == start and self._builder.has_tool(start)):
            return None
        grown = [piece] if piece.startswith(start) and piece != start else []
        return next(filter(self._builder.is_tool_name_prefix, [start + piece, *grown]), None)

    def _set_usage(self, usage: _OpenAIChatUsage) -> None:
        input_details = usage.prompt_tokens_details or _OpenAIChatUsageDetails()
        output_details = usage.completion_tokens_details or _OpenAIChatUsageDetails()
        prompt = usage.prompt_tokens or 0
        if prompt or usage.completion_tokens or self._builder.usage is None:
            self._builder.set_usage(
                input=prompt,
                output=max(usage.completion_tokens or 0, (usage.total_tokens or 0) - prompt),  # Some omit reasoning.
                cache_read=input_details.cached_tokens or usage.prompt_cache_hit_tokens or 0,
                cache_write=input_details.cache_write_tokens or 0,
                reasoning=output_details.reasoning_tokens or 0,
            )

    def _finish(self, reason: str) -> None:
        if reason in _ERROR_FINISH_REASONS:
            raise ProviderFailure("transport", f"stopped before the end of its reply ({reason})")
        if reason in ("content_filter", "sensitive"):
            raise ProviderFailure("refusal", "withheld its reply (content filter)")
        is_truncated = reason in ("length", "max_tokens", "model_length", "model_context_window_exceeded")
        self._builder.stop = "length" if is_truncated or self._builder.stop == "length" else "end"


def _join_reasoning_detail(fragments: list[dict[str, Any]]) -> dict[str, Any]:
    detail: dict[str, Any] = {}
    for fragment in fragments:
        detail |= {key: value for key, value in fragment.items() if value or key not in detail}
    for key in detail.keys() & {"text", "summary"}:
        detail[key] = "".join(text for fragment in fragments if isinstance(text := fragment.get(key), str))
    return detail
