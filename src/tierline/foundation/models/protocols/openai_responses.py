"""The OpenAI Responses protocol: its request writer and its response reader.

Nothing is stored on the server, so the items of each reply are sent back in their order.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct

from tierline.core.json_values import as_text
from tierline.core.messages import (
    Attachment,
    Citation,
    Reply,
    ReplyPart,
    ServerToolCall,
    ToolMessage,
    ToolSpec,
    UserMessage,
)
from tierline.foundation.models.parsing.json_decoder import ResponseDecoder
from tierline.foundation.models.parsing.reply_builder import PartialToolCall, ReplyBuilder
from tierline.foundation.models.parsing.tool_arguments import TRUNCATED_CALL_MESSAGE, to_json_text
from tierline.foundation.models.protocols.base import (
    MAX_SERVER_TOOL_USES,
    Json,
    ProtocolAdapter,
    ResponseReader,
    WireRequest,
    data_url,
    merge_fields,
    names_a_tool,
    pdf_file_name,
    reply_segments,
)
from tierline.foundation.models.transport.failures import ProviderFailure, parse_provider_error

_SERVER_RESULT_INCLUDES = {
    "web_search": "web_search_call.action.sources",
    "code_execution": "code_interpreter_call.outputs",
}


class OpenAIResponsesAdapter(ProtocolAdapter):
    OPTIONAL_FIELDS: ClassVar[Mapping[str, str]] = {
        "include": r"encrypted.content is not supported|\binclude\b",
        "max_tool_calls": "max_tool_calls",
        "summary": r"reasoning.summar",
        "format": r"text\.format|response_format|json_schema|grammar",
    }
    SERVER_TOOLS: ClassVar[Mapping[str, Json]] = {
        "web_search": {"type": "web_search"},
        "code_execution": {"type": "code_interpreter", "container": {"type": "auto"}},
    }
    path = "responses"

    def create_reader(self, builder: ReplyBuilder) -> ResponseReader:
        return _OpenAIResponsesReader(builder)

    def build_body(self, wire: WireRequest) -> Json:
        request = wire.request
        choice = self.tool_choice(request)
        schema = self.output_schema(request, "format")
        server_tools = self.server_tools(wire)
        # The limit on uses is the request's here, and not each tool's.
        uses = [options.get("max_uses") or MAX_SERVER_TOOL_USES for options in server_tools.values()]
        declared = [
            merge_fields(self.SERVER_TOOLS[name], own | {"max_uses": None}) for name, own in server_tools.items()
        ]
        included = ["reasoning.encrypted_content", *(_SERVER_RESULT_INCLUDES[name] for name in server_tools)]
        as_input = self.profile.instructions_as_input and request.instructions
        developer_messages = [{"role": "developer", "content": request.instructions}] if as_input else []
        summary = self.settings.reasoning not in (None, "none") and "summary" not in self.rejected_fields
        return {
            "model": self.model,
            "stream": True,
            "store": False,
            "include": None if "include" in self.rejected_fields else included,
            "max_output_tokens": self.max_tokens(wire),
            "max_tool_calls": None if "max_tool_calls" in self.rejected_fields else max(uses, default=None),
            "temperature": self.settings.temperature,
            "top_p": self.settings.top_p,
            "reasoning": {"effort": self.settings.reasoning, "summary": "auto" if summary else None},
            "text": {"format": schema and {"type": "json_schema", "name": "answer", "strict": True, "schema": schema}},
            "tool_choice": {"type": "function", "name": choice} if names_a_tool(choice) else choice,
            "tools": [*declared, *wire.tools] or None,
            "instructions": None if as_input else request.instructions or None,
            "input": [*developer_messages, *wire.history],
        }

    def encode_tool(self, tool: ToolSpec) -> Json:
        # Left unsaid, it is strict, and the model then fills in every optional parameter.
        described = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        return {"type": "function", **described, "strict": False}

    def encode_user_message(self, message: UserMessage) -> list[Json]:
        parts = [*map(_file_part, message.files), {"type": "input_text", "text": message.text}]
        return [{"role": "user", "content": parts if message.files else message.text}]

    def encode_reply(self, reply: Reply) -> list[Json]:
        items = []
        for text, call, fields in reply_segments(reply):
            if call:
                sent = {"call_id": call.id, "name": call.name, "arguments": as_text(call.arguments)}
                items.append({"type": "function_call", **fields, **sent})
            elif text is None:
                items.append(fields)
            elif "id" in fields:
                content = [{"type": "output_text", "text": text, "annotations": []}]
                message = {"type": "message", "role": "assistant", "status": "completed", "content": content}
                items.append(message | fields)
            elif text:
                items.append({"type": "message", "role": "assistant", "content": text} | fields)
        while items[1:] and items[-1].get("type") == "reasoning":  # It is refused without the item that it led to.
            items.pop()
        return items

    def encode_tool_result(self, message: ToolMessage, reply: Reply) -> list[Json]:
        return [{"type": "function_call_output", "call_id": message.call_id, "output": message.text}]


def _file_part(file: Attachment) -> Json:
    if file.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}
    return {"type": "input_file", "filename": pdf_file_name(file), "file_data": data_url(file)}


class _ResponsesAnnotation(Struct):
    type: str = ""
    url: str | None = None
    title: str | None = None
    start_index: int | None = None
    end_index: int | None = None


class _ResponsesText(Struct):
    text: str | None = None
    refusal: str | None = None
    annotations: list[_ResponsesAnnotation] | None = None


class _ResponsesItem(Struct):
    type: str = ""
    status: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    encrypted_content: str | None = None
    content: list[_ResponsesText] | None = None
    summary: list[_ResponsesText] | None = None


class _ResponsesDetails(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    reason: str | None = None


class _ResponsesUsage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _ResponsesDetails | None = None
    output_tokens_details: _ResponsesDetails | None = None


class _ResponsesEvent(Struct):
    """An event, or the response that some events hold. A server that does not stream sends only that."""

    type: str = ""
    delta: Any = None
    item: Json | None = None
    item_id: str | None = None
    arguments: Any = None
    response: "_ResponsesEvent | None" = None
    status: Any = None
    output: list[Json] | None = None
    usage: _ResponsesUsage | None = None
    incomplete_details: _ResponsesDetails | None = None
    error: Any = None


_EVENT_DECODER = ResponseDecoder(_ResponsesEvent, "Responses")
_ITEM_DECODER = ResponseDecoder(_ResponsesItem, "Responses")
_MESSAGE_SEPARATOR = "\n\n"  # Between the messages of one reply.


class _OpenAIResponsesReader:
    def __init__(self, builder: ReplyBuilder) -> None:
        self._builder = builder
        self._added: dict[Any, tuple[Json, list[str]]] = {}  # With the pieces of their arguments.
        self._done: list[Json] = []
        self._output: list[Json] = []
        self._streamed_text = False
        self._streamed_reasoning = False
        self._has_text = False
        self._in_commentary = False
        self._orphaned = False  # Whether the latest reasoning item cannot be sent back.

    def _is_commentary(self, item: Json) -> bool:
        """Commentary counts as reasoning where it would spoil the JSON of the answer."""
        return self._builder.expects_json and item.get("phase") == "commentary"

    def _begin_message(self, item: Json) -> None:
        self._in_commentary = self._is_commentary(item)
        self._add_text(_MESSAGE_SEPARATOR if self._has_text else "")

    def _add_text(self, text: str) -> None:
        if self._in_commentary:
            self._builder.add_reasoning(text)
        else:
            self._has_text = self._has_text or bool(text)
            self._builder.add_text(text)

    def feed(self, data: bytes) -> bool:
        if data == b"[DONE]":
            return True
        event = _EVENT_DECODER.decode(data)
        delta = event.delta if isinstance(event.delta, str) else ""
        match event.type.removeprefix("response."):
            case "output_text.delta":
                self._streamed_text = True
                self._add_text(delta)
            case "reasoning_summary_text.delta" | "reasoning_text.delta":
                self._streamed_reasoning = True
                self._builder.add_reasoning(delta)
            case "reasoning_summary_part.added" if self._streamed_reasoning:
                self._builder.add_reasoning("\n\n")
            case "output_item.added" if event.item:
                if event.item.get("type") == "message":
                    self._begin_message(event.item)
                self._added[str(event.item.get("id") or len(self._added))] = event.item, []
            case "function_call_arguments.delta" | "function_call_arguments.done" if self._added:
                pieces = self._added.get(event.item_id, next(reversed(self._added.values())))[1]
                if event.arguments is not None:  # They are whole, and replace their pieces.
                    pieces.clear()
                pieces.append(to_json_text(event.arguments) or delta)
            case "output_item.done" if event.item:
                self._done.append(event.item)
            case "completed" | "incomplete" | "failed" as status:
                return self._finish(event.response or _ResponsesEvent(), status)
            case "" if event.output is not None:
                return self._finish(event, event.status or "completed")
            case _ if event.error or event.type == "error":
                raise parse_provider_error(data)
        return False

    def close(self) -> None:
        if not self._builder.stop:
            return
        added = [item | {"arguments": "".join(pieces)} if pieces else item for item, pieces in self._added.values()]
        # Only a finished item has all of its encrypted content. The others serve where a server left those out.
        for raw in max(self._done, self._output, added, key=len):
            if raw.get("type") in ("message", "function_call", "reasoning"):
                self._add_item(_ITEM_DECODER.convert(raw), raw)
            else:  # A tool that the server ran itself.
                self._builder.parts.append(ReplyPart("opaque", raw))
                self._add_server_call(raw)

    def _add_server_call(self, item: Json) -> None:
        position = sum(part.length for part in self._builder.parts)
        match item:
            case {"type": "web_search_call"}:
                action = item["action"] if isinstance(item.get("action"), dict) else {}
                arguments = {name: value for name, value in action.items() if name not in ("type", "sources")}
                is_search = action.get("type", "search") == "search"  # It also opens pages, for no fee.
                if is_search:
                    self._builder.web_searches += 1
                name = "web_search" if is_search else "web_fetch"
                call = ServerToolCall(name, arguments, _join_field_lines(action.get("sources"), "url"), position)
            case {"type": "code_interpreter_call"}:
                self._builder.use_container(str(item.get("container_id") or ""))
                arguments = {"code": item.get("code") or ""}
                logs = _join_field_lines(item.get("outputs"), "logs")
                call = ServerToolCall("code_execution", arguments, logs, position)
            case {"type": str(kind)} if kind.endswith(("_call", "_results")):
                call = ServerToolCall(kind.removesuffix("_call"), position=position)
            case _:
                return
        self._builder.server_tool_calls.append(call)

    def _add_citations(self, contents: list[_ResponsesText], start: int) -> None:
        for content in contents:
            for annotation in content.annotations or ():
                if annotation.url:
                    span = start + (annotation.start_index or 0), start + (annotation.end_index or 0)
                    self._builder.citations.append(Citation(annotation.url, annotation.title or "", "", *span))
            start += len(content.text or "")

    def _add_item(self, item: _ResponsesItem, raw: Json) -> None:
        builder = self._builder
        text = "".join(part.text or "" for part in item.content or ())
        echoed = ("phase",) if self._orphaned else ("phase", "id")
        fields = {key: raw[key] for key in echoed if raw.get(key)}
        if refusal := "".join(part.refusal or "" for part in item.content or ()):
            raise ProviderFailure("refusal", f"refused: {refusal}")
        if item.type == "message":
            if not self._streamed_text:
                self._begin_message(raw)
                self._add_text(text)
            gap = len(_MESSAGE_SEPARATOR) if any(part.length for part in builder.parts) else 0
            if self._is_commentary(raw):
                builder.parts.append(ReplyPart("opaque", raw))
            else:
                self._add_citations(item.content or [], gap + sum(part.length for part in builder.parts))
                builder.parts.append(ReplyPart("text", fields, gap + len(text)))
        elif item.type == "function_call":
            closed = item.status != "in_progress" and max(len(self._done), len(self._output)) >= len(self._added)
            problem = TRUNCATED_CALL_MESSAGE if item.status == "incomplete" else None
            call = PartialToolCall(item.call_id or "", item.name or "", [to_json_text(item.arguments)], problem, closed)
            builder.calls.append(call)
            builder.parts.append(ReplyPart("call", fields))
        else:
            summary = "\n\n".join(part.text or "" for part in item.summary or ())
            if not self._streamed_reasoning:
                builder.add_reasoning(summary or text)
            # An id alone names what the server has not kept, and the ids of the items after it would ask for that.
            self._orphaned = not (item.encrypted_content or text)
            if not self._orphaned:
                stored = {key: value for key, value in raw.items() if value is not None}
                builder.parts.append(ReplyPart("opaque", stored))

    def _finish(self, response: _ResponsesEvent, status: object) -> bool:
        if usage := response.usage:
            input_details = usage.input_tokens_details or _ResponsesDetails()
            output_details = usage.output_tokens_details or _ResponsesDetails()
            self._builder.set_usage(
                input=usage.input_tokens or 0,
                output=usage.output_tokens or 0,
                cache_read=input_details.cached_tokens or 0,
                cache_write=input_details.cache_write_tokens or 0,
                reasoning=output_details.reasoning_tokens or 0,
            )
        if response.error or status not in ("completed", "incomplete"):
            raise parse_provider_error(to_json_text({"error": response.error or f"the response is {status}"}).encode())
        if response.incomplete_details and response.incomplete_details.reason == "content_filter":
            raise ProviderFailure("refusal", "withheld its reply (content filter)")
        self._builder.stop = "length" if "incomplete" in (status, response.status) else "end"
        self._output = response.output or []
        return True


def _join_field_lines(items: Any, key: str) -> str:
    listed = items if isinstance(items, list) else []
    return "\n".join(str(item[key]) for item in listed if isinstance(item, dict) and item.get(key))
