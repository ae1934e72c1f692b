"""Gemini's generateContent. A signature goes back on the part that carried it."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any, ClassVar

from msgspec import Raw, Struct
from msgspec.json import encode
from msgspec.structs import replace

from tierline.core.messages import Part, Reply, Request, ToolMessage, ToolSpec, UserMessage
from tierline.foundation.models.protocols.dialect import Dialect, Json, Reader
from tierline.foundation.models.protocols.schemas import for_gemini
from tierline.foundation.models.reading.arguments import as_json
from tierline.foundation.models.reading.decoding import Shape
from tierline.foundation.models.reading.draft import Draft, OpenCall
from tierline.foundation.models.transport.faults import Fault, reported

UNSIGNED = "skip_thought_signature_validator"  # Stands for the signature of a call that another model made.


class Gemini(Dialect):
    OPTIONAL: ClassVar[Mapping[str, str]] = {"responseJsonSchema": "response_?(json_?)?schema|json mode"}

    @property
    def path(self) -> str:
        name = self.model if self.model.startswith(("models/", "tunedModels/")) else f"models/{self.model}"
        return f"v1beta/{name.replace('?', '')}:streamGenerateContent?alt=sse"

    def reader(self, draft: Draft) -> Reader:
        return _Reader(draft)

    def request(self, request: Request) -> Json:
        settings, choice, tools = self.settings, self.choice(request), self.tools(request)
        # Models before Gemini 3 refuse a schema beside tools.
        typed = request.output and not tools and "responseJsonSchema" not in self.refused
        mode = {None: None, "auto": "AUTO", "none": "NONE"}.get(choice, "ANY")
        names = [choice] if mode == "ANY" and choice != "required" else None
        # The results of one turn's calls have to be in one content, and text in another.
        turns = groupby(zip(request.messages, self.history(request.messages), strict=True), lambda side: type(side[0]))
        return {
            "generationConfig": {
                "maxOutputTokens": request.max_tokens or settings.max_tokens,
                "temperature": settings.temperature,
                "topP": settings.top_p,
                "stopSequences": settings.stop,
                "thinkingConfig": self._thinking(),
                "responseMimeType": "application/json" if typed else None,
                "responseJsonSchema": Raw(encode(for_gemini(request.output))) if typed else None,
            },
            "toolConfig": {"functionCallingConfig": {"mode": mode, "allowedFunctionNames": names}},
            "tools": tools and [{"functionDeclarations": tools}],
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
            case "max":
                raise self.lacks("reasoning")
            case int(budget):
                return {"includeThoughts": True, "thinkingBudget": budget}
            case level:
                return {"includeThoughts": True, "thinkingLevel": level.upper()}

    def tool(self, tool: ToolSpec) -> Json:
        return {"name": tool.name, "description": tool.description, "parametersJsonSchema": for_gemini(tool.parameters)}

    def user(self, message: UserMessage) -> list[Json]:
        files = [{"inlineData": {"mimeType": file.media_type, "data": file.data}} for file in message.files]
        return [*files, {"text": message.text}]

    def assistant(self, reply: Reply) -> list[Json]:
        parts = []
        stand_in = {} if self.owns(reply) else {"thoughtSignature": UNSIGNED}
        for text, call, fields in self.pieces(reply):
            if call:
                id = {"id": call.id} if "functionCall" in fields else {}  # Only an id that it gave is sent back.
                parts.append(stand_in | fields | {"functionCall": id | {"name": call.name, "args": call.arguments}})
                stand_in = {}
            elif text or fields:
                parts.append(fields if text is None else fields | {"text": text})
        return parts

    def result(self, message: ToolMessage, reply: Reply) -> list[Json]:
        with_ids = self.owns(reply) and any("functionCall" in part.fields for part in reply.parts)
        response = {"name": message.name, "response": {"error" if message.failed else "output": message.text}}
        return [{"functionResponse": response | {"id": message.call_id} if with_ids else response}]


class _Call(Struct):
    id: str | None = None
    name: str | None = None
    args: Any = None


class _Part(Struct, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _Call | None = None


class _Content(Struct):
    parts: list[Json] | None = None


class _Candidate(Struct, rename="camel"):
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None


class _Usage(Struct, rename="camel"):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None


class _Feedback(Struct, rename="camel"):
    block_reason: str | None = None


class _Chunk(Struct, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: _Feedback | None = None
    error: Any = None


_CHUNK, _CHUNKS, _PART = Shape(_Chunk, "Gemini"), Shape(list[_Chunk], "Gemini"), Shape(_Part, "Gemini")
_MALFORMED = ("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS", "OTHER")


class _Reader:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    def take(self, data: bytes) -> bool:
        if data == b"[DONE]":
            return True
        # A proxy that drops the query gets the stream as one array.
        for chunk in _CHUNKS.decode(data) if data.startswith(b"[") else [_CHUNK.decode(data)]:
            if chunk.error:
                raise reported(as_json({"error": chunk.error}).encode())
            if (usage := chunk.usage_metadata) and usage != _Usage():
                self._draft.count(
                    input=(usage.prompt_token_count or 0) + (usage.tool_use_prompt_token_count or 0),
                    output=(usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0),
                    cache_read=usage.cached_content_token_count or 0,
                    reasoning=usage.thoughts_token_count or 0,
                )
            if chunk.prompt_feedback and chunk.prompt_feedback.block_reason:
                raise Fault("refusal", f"blocked the prompt ({chunk.prompt_feedback.block_reason})")
            for candidate in (chunk.candidates or ())[:1]:
                for part in (candidate.content and candidate.content.parts) or ():
                    self._add(_PART.convert(part), part)
                self._finish(candidate)
        return False  # There is no last event, and usage may follow the finish reason.

    def close(self) -> None:
        """Nothing waits for the end."""

    def _add(self, part: _Part, raw: Json) -> None:
        draft, parts = self._draft, self._draft.parts
        fields: Json = {"thoughtSignature": part.thought_signature} if part.thought_signature else {}
        if call := part.function_call:
            draft.calls.append(OpenCall(call.id or "", call.name or "", [as_json(call.args)]))
            parts.append(Part("call", fields | {"functionCall": {}} if call.id else fields))
        elif part.thought or part.text is None:
            draft.reason(part.text or "")
            if fields or (raw and not part.thought):
                parts.append(Part("opaque", raw))
        else:
            draft.write(part.text)
            if not fields and parts and parts[-1].kind == "text" and not parts[-1].fields:
                parts[-1] = replace(parts[-1], length=parts[-1].length + len(part.text))
            else:
                parts.append(Part("text", fields, len(part.text)))

    def _finish(self, candidate: _Candidate) -> None:
        reason = candidate.finish_reason
        what = f"stopped with {reason}: {candidate.finish_message or ''}"
        match reason:
            case None | "" | "FINISH_REASON_UNSPECIFIED":
                pass
            case "STOP":
                self._draft.stop = "end"
            case "MAX_TOKENS" | "CONTINUATION":
                self._draft.stop = "length"
            case "MISSING_THOUGHT_SIGNATURE":
                raise Fault("request", what, "Check that no proxy drops fields, or start a new session.")
            case _:
                raise Fault("malformed" if reason in _MALFORMED else "refusal", what)
