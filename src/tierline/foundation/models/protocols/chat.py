"""OpenAI Chat Completions, as a hundred servers speak it."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import Raw
from msgspec.json import encode

from tierline.core.messages import Attachment, Reply, Request, ToolMessage, ToolSpec, UserMessage
from tierline.core.values import as_text
from tierline.foundation.models.protocols.chat_reader import ECHO, THINKING_CHUNK, ChatReader
from tierline.foundation.models.protocols.dialect import (
    Dialect,
    Json,
    Reader,
    WireRequest,
    data_url,
    decoded,
    distant_cache_end,
)
from tierline.foundation.models.reading.draft import Draft

_UNWANTED = r"(?=.*\b{}\b)(?=.*(unsupported|not (supported|permitted|allowed)|unknown|unrecognized|extra))"


class ChatCompletions(Dialect):
    OPTIONAL: ClassVar[Mapping[str, str]] = {
        "stream_options": "stream_options|include_usage",
        "response_format": "response_format|json_schema|grammar",
        "cache_control": "cache_control",
        "max_completion_tokens": _UNWANTED.format("max_completion_tokens"),
        "reasoning_content": _UNWANTED.format("reasoning_content"),
        "reasoning": _UNWANTED.format("reasoning"),
    }
    path = "chat/completions"

    def reader(self, draft: Draft) -> Reader:
        return ChatReader(draft)

    def body(self, wire: WireRequest) -> Json:
        request, settings, entry = wire.request, self.settings, self.entry
        choice = self.choice(request)
        effort = self._effort(wire)
        is_switched_off = effort == "none" and self.profile.thinking_off == "disabled"
        caches = entry.cache_control and settings.cache and "cache_control" not in self.refused
        usage = entry.stream_usage and "stream_options" not in self.refused
        limit_field = "max_tokens" if entry.max_tokens_field in self.refused else entry.max_tokens_field
        named = choice not in (None, "auto", "none", "required")
        return {
            "model": self.model,
            "stream": True,
            "stream_options": {"include_usage": True} if usage else None,
            limit_field: self.limit(wire),
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "stop": settings.stop,
            "reasoning_effort": None if is_switched_off else effort,
            "thinking": {"type": "disabled"} if is_switched_off else None,
            "cache_control": {"type": "ephemeral"} if caches else None,
            # Some servers apply a format to every turn, and then no tool is ever called.
            "response_format": None if request.tools else self._format(request),
            "tool_choice": {"type": "function", "function": {"name": choice}} if named else choice,
            "tools": wire.tools or None,
            "messages": self._messages(wire, marked=caches and bool(self.profile.cache_breakpoints)),
        }

    def _effort(self, wire: WireRequest) -> object:
        """OpenAI's newer models take no tools here while they reason."""
        effort, rule = self.settings.reasoning, self.profile.tools_with_reasoning
        is_refused = self.adapted.reasons if rule == "never" else rule != "always" and effort not in (None, "none")
        if not (wire.tools and is_refused and "none" in self.profile.efforts):
            return effort
        wire.changes["tools over Chat Completions while it reasons"] = "reasoning is off. Responses takes both"
        return "none"

    def _messages(self, wire: WireRequest, *, marked: bool) -> list[Raw]:
        """Cache breakpoints are `marked` after the system prompt, which sessions share, and where the last one was."""
        instructions = wire.request.instructions
        system = [Raw(encode({"role": "system", "content": instructions}))] if instructions else []
        if marked:
            system = [self._marked(message) for message in system]
            if (at := distant_cache_end(wire.request.messages)) is not None:
                wire.history[at] = self._marked(wire.history[at])
        return system + wire.history

    def _marked(self, messages: Raw) -> Raw:
        *others, last = decoded(messages)
        if isinstance(last["content"], str):
            last["content"] = [{"type": "text", "text": last["content"]}]
        last["content"][-1]["cache_control"] = self.settings.extra_body.get("cache_control") or {"type": "ephemeral"}
        return Raw(encode([*others, last])[1:-1])

    def _format(self, request: Request) -> Json | None:
        if schema := self.schema(request, "response_format"):
            return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
        is_object = request.output and request.output.get("type") == "object"
        wanted = self.entry.structured == "object" and "response_format" not in self.refused
        return {"type": "json_object"} if is_object and wanted else None

    def tool(self, tool: ToolSpec) -> Json:
        return {"type": "function", "function": tool}

    def user(self, message: UserMessage) -> list[Json]:
        parts = [*map(self._file, message.files), {"type": "text", "text": message.text}]
        return [{"role": "user", "content": parts if message.files else message.text}]

    def assistant(self, reply: Reply) -> list[Json]:
        message: Json = {"role": "assistant", "content": reply.text or None}
        for _, call, fields in self.pieces(reply):
            if call:
                function = {"name": call.name, "arguments": as_text(call.arguments)}
                sent = {"id": call.id, "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(fields | sent)
            else:
                message |= fields
        # Unless the catalogue says, reasoning goes back with its calls, in the field that it came in.
        name, came_in = self.entry.reasoning_field, message.pop(ECHO, None)
        name = came_in if name is None else name
        thought = reply.reasoning if reply.origin else ""
        if name == THINKING_CHUNK:
            chunks = [{"type": "thinking", "thinking": [{"type": "text", "text": thought}]}]
            message["content"] = chunks + ([{"type": "text", "text": reply.text}] if reply.text else [])
        elif name and name not in self.refused and (thought or reply.tool_calls):
            message[name] = thought
        return [message]

    def result(self, message: ToolMessage, reply: Reply) -> list[Json]:
        return [{"role": "tool", "tool_call_id": message.call_id, "content": message.text}]

    def _file(self, file: Attachment) -> Json:
        if file.media_type.startswith("image/"):
            return {"type": "image_url", "image_url": {"url": data_url(file)}}
        if self.profile.document_field == "document_url":
            return {"type": "document_url", "document_url": data_url(file), "document_name": file.name}
        return {"type": "file", "file": {"filename": file.name, "file_data": data_url(file)}}
