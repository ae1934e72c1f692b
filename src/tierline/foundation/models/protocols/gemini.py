"""The Gemini generateContent protocol: its request writer and its response reader.

A thought signature is sent back on the part that carried it.
"""

from collections.abc import Mapping
from itertools import groupby
from typing import Any, ClassVar

from msgspec import Raw, Struct
from msgspec.json import encode
from msgspec.structs import replace

from tierline.core.messages import Citation, Reply, ReplyPart, ServerToolCall, ToolMessage, ToolSpec, UserMessage
from tierline.foundation.models.parsing.json_decoder import ResponseDecoder, repair_surrogates
from tierline.foundation.models.parsing.reply_builder import PartialToolCall, ReplyBuilder
from tierline.foundation.models.parsing.tool_arguments import to_json_text
from tierline.foundation.models.protocols.base import (
    Json,
    ProtocolAdapter,
    ResponseReader,
    WireRequest,
    names_a_tool,
    reply_segments,
)
from tierline.foundation.models.protocols.schema_subsets import to_gemini_schema
from tierline.foundation.models.transport.failures import ProviderFailure, parse_provider_error

# Stands for the signature of a call that another model made.
PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"


class GeminiAdapter(ProtocolAdapter):
    OPTIONAL_FIELDS: ClassVar[Mapping[str, str]] = {"responseJsonSchema": "response_?(json_?)?schema|json mode"}
    SERVER_TOOLS: ClassVar[Mapping[str, Json]] = {
        "web_search": {"googleSearch": {}},
        "web_fetch": {"urlContext": {}},
        "code_execution": {"codeExecution": {}},
    }

    @property
    def path(self) -> str:
        name = self.model if self.model.startswith(("models/", "tunedModels/")) else f"models/{self.model}"
        root = "publishers/google" if self.config.cloud == "google" else "v1beta"
        return f"{root}/{name.replace('?', '')}:streamGenerateContent?alt=sse"

    def create_reader(self, builder: ReplyBuilder) -> ResponseReader:
        return _GeminiReader(builder, fee_per_search=self.profile.fee_per_search)

    def build_body(self, wire: WireRequest) -> Json:
        request = wire.request
        choice = self.tool_choice(request)
        server_tools = self.server_tools(wire)
        # Gemini has no limit on their uses.
        options = {name: {key: own[key] for key in own if key != "max_uses"} for name, own in server_tools.items()}
        tools: list[Json] = [dict.fromkeys(self.SERVER_TOOLS[name], own) for name, own in options.items()]
        if wire.tools:
            tools.append({"functionDeclarations": wire.tools})
        is_mixed = bool(server_tools and wire.tools) and self.config.cloud != "google"  # Vertex AI lacks the field.
        # Models before Gemini 3 refuse a schema beside tools.
        typed = request.output and not tools and "responseJsonSchema" not in self.rejected_fields
        mode = {None: None, "auto": None if is_mixed else "AUTO", "none": "NONE"}.get(choice, "ANY")
        names = [choice] if names_a_tool(choice) else None
        # The results of one turn's calls have to be in one content, and text in another.
        encoded = list(zip(request.messages, wire.history, strict=True))
        token = None
        if encoded and isinstance(request.messages[-1], Reply):  # A paused reply goes on from its token alone.
            token = wire.state.get("continuation")
            encoded.pop()
        turns = groupby(encoded, lambda pair: type(pair[0]))
        return {
            "continuationToken": token,
            "generationConfig": {
                "maxOutputTokens": self.max_tokens(wire),
                "temperature": self.settings.temperature,
                "topP": self.settings.top_p,
                "stopSequences": self.settings.stop,
                "thinkingConfig": self._thinking(),
                "responseMimeType": "application/json" if typed else None,
                "responseJsonSchema": Raw(encode(to_gemini_schema(request.output))) if typed else None,
            },
            "toolConfig": {
                "functionCallingConfig": {"mode": mode, "allowedFunctionNames": names},
                "includeServerSideToolInvocations": is_mixed or None,
            },
            "tools": tools or None,
            "systemInstruction": {"parts": [{"text": request.instructions}] if request.instructions else None},
            "contents": [
                {"role": "model" if kind is Reply else "user", "parts": [parts for _, parts in turn]}
                for kind, turn in turns
            ],
        }

    def _thinking(self) -> Json:
        match self.settings.reasoning:
            case None:
                return {}
            case "none":
                return {"thinkingBudget": 0}
            case int(budget):
                return {"includeThoughts": True, "thinkingBudget": budget}
            case level:
                return {"includeThoughts": True, "thinkingLevel": level.upper()}

    def can_continue(self, reply: Reply, state: Mapping[str, Any]) -> bool:
        return bool(state.get("continuation"))

    def encode_tool(self, tool: ToolSpec) -> Json:
        return {
            "name": tool.name,
            "description": tool.description,
            "parametersJsonSchema": to_gemini_schema(tool.parameters),
        }

    def encode_user_message(self, message: UserMessage) -> list[Json]:
        files = [{"inlineData": {"mimeType": file.media_type, "data": file.data}} for file in message.files]
        return [*files, {"text": message.text}]

    def encode_reply(self, reply: Reply) -> list[Json]:
        parts = []
        placeholder = {} if reply.origin else {"thoughtSignature": PLACEHOLDER_SIGNATURE}
        for text, call, fields in reply_segments(reply):
            if call:
                id = {"id": call.id} if "functionCall" in fields else {}  # Only an id that it gave is sent back.
                parts.append(placeholder | fields | {"functionCall": id | {"name": call.name, "args": call.arguments}})
                placeholder = {}
            elif text or fields:
                parts.append(fields if text is None else fields | {"text": text})
        return parts

    def encode_tool_result(self, message: ToolMessage, reply: Reply) -> list[Json]:
        with_ids = any("functionCall" in part.fields for part in reply.parts)
        response = {"name": message.name, "response": {"error" if message.failed else "output": message.text}}
        return [{"functionResponse": response | {"id": message.call_id} if with_ids else response}]


class _GeminiFunctionCall(Struct):
    id: str | None = None
    name: str | None = None
    args: Any = None


class _GeminiPart(Struct, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _GeminiFunctionCall | None = None
    executable_code: Json | None = None
    code_execution_result: Json | None = None
    tool_response: Json | None = None


class _GeminiWebSource(Struct, rename="camel"):
    uri: str | None = None
    title: str | None = None
    retrieved_url: str | None = None


class _GeminiGroundingChunk(Struct):
    web: _GeminiWebSource | None = None


class _GeminiSegment(Struct, rename="camel"):
    start_index: int | None = None  # In bytes.
    end_index: int | None = None
    text: str | None = None


class _GeminiGroundingSupport(Struct, rename="camel"):
    segment: _GeminiSegment | None = None
    grounding_chunk_indices: list[int] | None = None


class _GeminiGroundingMetadata(Struct, rename="camel"):
    web_search_queries: list[str] | None = None
    grounding_chunks: list[_GeminiGroundingChunk] | None = None
    grounding_supports: list[_GeminiGroundingSupport] | None = None


class _GeminiURLContext(Struct, rename="camel"):
    url_metadata: list[_GeminiWebSource] | None = None


class _GeminiContent(Struct):
    parts: list[Json] | None = None


class _GeminiCandidate(Struct, rename="camel"):
    content: _GeminiContent | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    continuation_token: str | None = None
    grounding_metadata: _GeminiGroundingMetadata | None = None
    url_context_metadata: _GeminiURLContext | None = None


class _GeminiUsage(Struct, rename="camel"):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None


class _GeminiPromptFeedback(Struct, rename="camel"):
    block_reason: str | None = None


class _GeminiChunk(Struct, rename="camel"):
    candidates: list[_GeminiCandidate] | None = None
    usage_metadata: _GeminiUsage | None = None
    prompt_feedback: _GeminiPromptFeedback | None = None
    error: Any = None


_CHUNK_DECODER = ResponseDecoder(_GeminiChunk, "Gemini")
_CHUNK_LIST_DECODER = ResponseDecoder(list[_GeminiChunk], "Gemini")
_PART_DECODER = ResponseDecoder(_GeminiPart, "Gemini")
_MALFORMED_FINISH_REASONS = (
    "MALFORMED_FUNCTION_CALL",
    "MALFORMED_RESPONSE",
    "UNEXPECTED_TOOL_CALL",
    "TOO_MANY_TOOL_CALLS",
    "OTHER",
)


class _GeminiReader:
    def __init__(self, builder: ReplyBuilder, *, fee_per_search: bool) -> None:
        self._builder = builder
        self._fee_per_search = fee_per_search
        self._text: list[str] = []
        self._code: Json = {}  # The latest that the server ran.
        self._continuation_token: str | None = None
        self._has_tool_response = False
        # What the server read, without repeats.
        self._queries: dict[str, None] = {}
        self._fetched_urls: dict[str, None] = {}
        self._sources: list[_GeminiWebSource] = []
        self._supports: list[_GeminiGroundingSupport] = []

    def feed(self, data: bytes) -> bool:
        if data == b"[DONE]":
            return True
        # A proxy that drops the query gets the stream as one array.
        chunks = _CHUNK_LIST_DECODER.decode(data) if data.startswith(b"[") else [_CHUNK_DECODER.decode(data)]
        for chunk in chunks:
            if chunk.error:
                raise parse_provider_error(to_json_text({"error": chunk.error}).encode())
            if (usage := chunk.usage_metadata) and usage != _GeminiUsage():
                self._builder.set_usage(
                    input=(usage.prompt_token_count or 0) + (usage.tool_use_prompt_token_count or 0),
                    output=(usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0),
                    cache_read=usage.cached_content_token_count or 0,
                    reasoning=usage.thoughts_token_count or 0,
                )
            if chunk.prompt_feedback and chunk.prompt_feedback.block_reason:
                raise ProviderFailure("refusal", f"blocked the prompt ({chunk.prompt_feedback.block_reason})")
            for candidate in (chunk.candidates or ())[:1]:
                for part in (candidate.content and candidate.content.parts) or ():
                    self._add_part(_PART_DECODER.convert(part), part)
                self._add_grounding(candidate)
                self._finish(candidate)
        return False  # There is no last event, and usage may follow the finish reason.

    def close(self) -> None:
        urls = "\n".join(dict.fromkeys(source.uri for source in self._sources if source.uri))
        calls = [ServerToolCall("web_fetch", {"url": url}) for url in self._fetched_urls]
        if self._queries or ((urls or self._has_tool_response) and not calls):
            calls.insert(0, ServerToolCall("web_search", {"queries": list(self._queries)}, urls))
        self._builder.server_tool_calls[:0] = calls
        self._builder.web_searches = len(self._queries) if self._fee_per_search else min(1, len(self._queries))
        text = "".join(self._text)
        for support in self._supports:
            span = _segment_span(text, support.segment or _GeminiSegment())
            cited = (self._sources[n] for n in support.grounding_chunk_indices or () if 0 <= n < len(self._sources))
            self._builder.citations += [Citation(source.uri or "", source.title or "", "", *span) for source in cited]

    def _add_grounding(self, candidate: _GeminiCandidate) -> None:
        if grounding := candidate.grounding_metadata:
            self._queries |= dict.fromkeys(filter(None, grounding.web_search_queries or ()))
            # A support numbers the sources of all the chunks so far.
            self._sources += [source.web or _GeminiWebSource() for source in grounding.grounding_chunks or ()]
            self._supports += grounding.grounding_supports or ()
        if pages := candidate.url_context_metadata:
            self._fetched_urls |= dict.fromkeys(page.retrieved_url or "" for page in pages.url_metadata or ())

    def _add_part(self, part: _GeminiPart, raw: Json) -> None:
        parts = self._builder.parts
        fields: Json = {"thoughtSignature": part.thought_signature} if part.thought_signature else {}
        if call := part.function_call:
            self._builder.calls.append(PartialToolCall(call.id or "", call.name or "", [to_json_text(call.args)]))
            parts.append(ReplyPart("call", fields | {"functionCall": {}} if call.id else fields))
        elif part.thought or part.text is None:
            self._builder.add_reasoning(part.text or "")
            self._code = part.executable_code or self._code
            self._has_tool_response = self._has_tool_response or part.tool_response is not None
            if part.code_execution_result is not None:
                output = str(part.code_execution_result.get("output") or "")
                position = sum(map(len, self._text))
                self._builder.server_tool_calls.append(ServerToolCall("code_execution", self._code, output, position))
            if fields or (raw and not part.thought):
                parts.append(ReplyPart("opaque", raw))
        else:
            self._builder.add_text(part.text)
            self._text.append(part.text)
            if not fields and parts and parts[-1].kind == "text" and not parts[-1].fields:
                parts[-1] = replace(parts[-1], length=parts[-1].length + len(part.text))
            else:
                parts.append(ReplyPart("text", fields, len(part.text)))

    def _finish(self, candidate: _GeminiCandidate) -> None:
        reason = candidate.finish_reason
        self._continuation_token = candidate.continuation_token or self._continuation_token
        description = f"stopped with {reason}: {candidate.finish_message or ''}"
        match reason:
            case None | "" | "FINISH_REASON_UNSPECIFIED":
                pass
            case "STOP":
                self._builder.stop = "end"
            case "CONTINUATION" if self._continuation_token:
                self._builder.state["continuation"] = repair_surrogates(self._continuation_token)
                self._builder.stop = "pause"
            case "MAX_TOKENS" | "CONTINUATION":
                self._builder.stop = "length"
            case "MISSING_THOUGHT_SIGNATURE":
                advice = "Check that no proxy drops fields, or start a new session."
                raise ProviderFailure("request", description, advice)
            case _:
                raise ProviderFailure("malformed" if reason in _MALFORMED_FINISH_REASONS else "refusal", description)


def _segment_span(text: str, segment: _GeminiSegment) -> tuple[int, int]:
    """A segment's span in characters. Its offsets count bytes, and from the start of its own part."""
    data = text.encode(errors="replace")
    start = len(data[: segment.start_index or 0].decode(errors="ignore"))
    if segment.text and (found := text.find(segment.text, max(0, start - len(segment.text) + 1))) >= 0:
        return found, found + len(segment.text)
    return start, len(data[: segment.end_index or 0].decode(errors="ignore"))
