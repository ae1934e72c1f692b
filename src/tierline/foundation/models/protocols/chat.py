"""OpenAI Chat Completions, as a hundred servers speak it."""

from collections.abc import Mapping
from typing import ClassVar

from tierline.core.messages import Attachment, Reply, Request, ToolMessage, ToolSpec, UserMessage
from tierline.core.values import as_text
from tierline.foundation.models.protocols.chat_reader import ECHO, ChatReader
from tierline.foundation.models.protocols.dialect import Dialect, Json, Reader, data_url
from tierline.foundation.models.reading.draft import Draft

_UNWANTED = r"(?=.*\b{}\b)(?=.*(unsupported|not (supported|permitted|allowed)|unknown|unrecognized|extra))"


class ChatCompletions(Dialect):
    OPTIONAL: ClassVar[Mapping[str, str]] = {
        "stream_options": "stream_options|include_usage",
        "response_format": "response_format|json_schema|grammar",
        "image_url": r"image|multimodal|vision|content must be a string",
        "file": r"\bfile\b|\bpdf\b|content must be a string",
        "max_completion_tokens": _UNWANTED.format("max_completion_tokens"),
        "reasoning_content": _UNWANTED.format("reasoning_content"),
        "reasoning": _UNWANTED.format("reasoning"),
    }
    path = "chat/completions"

    def reader(self, draft: Draft) -> Reader:
        return ChatReader(draft)

    def request(self, request: Request) -> Json:
        settings, entry, choice = self.settings, self.entry, self.choice(request)
        if isinstance(settings.reasoning, int):
            raise self.lacks("reasoning")
        system = [{"role": "system", "content": request.instructions}] if request.instructions else []
        usage = entry.stream_usage and "stream_options" not in self.refused
        limit_field = "max_tokens" if entry.max_tokens_field in self.refused else entry.max_tokens_field
        named = choice not in (None, "auto", "none", "required")
        return {
            "model": self.model,
            "stream": True,
            "stream_options": {"include_usage": True} if usage else None,
            limit_field: request.max_tokens or settings.max_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "stop": settings.stop,
            "reasoning_effort": settings.reasoning,
            "cache_control": {"type": "ephemeral"} if entry.cache_control and settings.cache else None,
            # Some servers apply a format to every turn, and then no tool is ever called.
            "response_format": None if request.tools else self._format(request),
            "tool_choice": {"type": "function", "function": {"name": choice}} if named else choice,
            "tools": self.tools(request),
            "messages": [*system, *self.history(request.messages)],
        }

    def _format(self, request: Request) -> Json | None:
        if schema := self.schema(request, "response_format"):
            return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
        is_object = request.output and request.output.get("type") == "object"
        wanted = self.entry.structured == "object" and "response_format" not in self.refused
        return {"type": "json_object"} if is_object and wanted else None

    def tool(self, tool: ToolSpec) -> Json:
        return {"type": "function", "function": tool}

    def user(self, message: UserMessage) -> list[Json]:
        parts = [*map(_file, message.files), {"type": "text", "text": message.text}]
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
        thought = reply.reasoning if self.owns(reply) else ""
        if name and name not in self.refused and (thought or reply.tool_calls):
            message[name] = thought
        return [message]

    def result(self, message: ToolMessage, reply: Reply) -> list[Json]:
        return [{"role": "tool", "tool_call_id": message.call_id, "content": message.text}]


def _file(file: Attachment) -> Json:
    if file.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": data_url(file)}}
    return {"type": "file", "file": {"filename": file.name, "file_data": data_url(file)}}
