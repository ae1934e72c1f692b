"""Reads Chat Completions. A call's fragments come in any shape, and one call never becomes two, nor two one."""

from typing import Any

from msgspec import Struct

from tierline.core.messages import Part
from tierline.foundation.models.reading.arguments import as_json
from tierline.foundation.models.reading.decoding import Shape
from tierline.foundation.models.reading.draft import Draft, OpenCall
from tierline.foundation.models.transport.faults import Fault, reported

ECHO = "$echo"  # Among a reply's fields, this names the one that its reasoning came in.
THINKING_CHUNK = "content"  # Mistral's comes among the chunks of the text.


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _Fragment(Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None


class _Content(Struct, gc=False):
    text: str | None = None
    thinking: "str | list[_Content] | None" = None


class _Delta(Struct, gc=False):
    content: str | list[_Content] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    extra_content: Any = None
    tool_calls: list[dict[str, Any]] | None = None


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None  # In a reply that is not streamed.
    finish_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: "_Chunk | None" = None
    error: Any = None
    object: Any = None
    type: Any = None
    message: Any = None
    detail: Any = None


_CHUNK, _FRAGMENT = Shape(_Chunk, "Chat Completions"), Shape(_Fragment, "Chat Completions")
_KNOWN = frozenset({"index", "id", "type", "function"})  # The fields of a fragment. Any other goes back as it came.
_EMPTY = (None, _Delta(), _Delta(""))
_BROKEN = ("error", "network_error", "insufficient_system_resource", "abort")


class ChatReader:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._by_index: dict[int | None, OpenCall] = {}
        self._by_id: dict[str, OpenCall] = {}
        self._extras: dict[OpenCall, dict[str, Any]] = {}
        self._fields: dict[str, Any] = {}
        self._details: list[list[dict[str, Any]]] = []  # The fragments of each.
        self._refusal: list[str] = []
        self._streamed = False

    def take(self, data: bytes) -> bool:
        if len(data) < 10 and data.strip() == b"[DONE]":
            if self._draft.calls and not self._draft.stop:
                self._draft.calls[-1].closed = False
            self._draft.stop = self._draft.stop or "end"
            return True
        chunk = _CHUNK.decode(data)
        choice = chunk.choices[0] if chunk.choices else None
        if usage := chunk.usage or (choice and choice.usage) or (chunk.x_groq and chunk.x_groq.usage):
            self._count(usage)
        if chunk.error or (choice and choice.error):
            raise reported(data)
        if choice is None:
            if "error" in (chunk.object, chunk.type) or isinstance(chunk.message, str) or chunk.detail:
                raise reported(data)
            return False
        self._streamed = self._streamed or choice.delta not in _EMPTY
        whole = None if self._streamed else choice.message  # Some repeat it all at the end.
        if delta := whole or choice.delta:
            self._add(delta, whole=bool(whole))
        if choice.finish_reason or (whole and not choice.delta):
            self._finish((choice.finish_reason or "stop").lower())
        return bool(whole and self._draft.stop)

    def close(self) -> None:
        draft = self._draft
        if self._refusal:
            raise Fault("refusal", f"refused: {''.join(self._refusal)}")
        calls: list[OpenCall] = []
        for call in draft.calls:
            if call.name or (not calls and any(call.arguments)):
                calls.append(call)
            elif calls:
                calls[-1].arguments += call.arguments
                draft.repaired("Fragments with no name were joined to the call before them.")
        draft.calls = calls
        if self._details:
            self._fields["reasoning_details"] = [_joined(fragments) for fragments in self._details]
        if self._details or not (calls or self._fields.get(ECHO) == THINKING_CHUNK):
            self._fields.pop(ECHO, None)
        draft.parts = [Part("opaque", self._fields), *(Part("call", self._extras[call]) for call in calls)]

    def _add(self, delta: _Delta, *, whole: bool) -> None:
        draft = self._draft
        if thought := delta.reasoning_content or delta.reasoning:
            self._fields[ECHO] = "reasoning_content" if delta.reasoning_content else "reasoning"
            draft.reason(thought)
        if type(content := delta.content) is str:
            draft.write(content)
        elif isinstance(content, list):
            for part in content:
                if inner := part.thinking:
                    self._fields[ECHO] = THINKING_CHUNK
                draft.reason("".join(item.text or "" for item in inner) if isinstance(inner, list) else inner or "")
                draft.write(part.text or "")
        if delta.refusal:
            self._refusal.append(delta.refusal)
        if delta.extra_content:
            self._fields["extra_content"] = delta.extra_content
        for detail in delta.reasoning_details or ():
            self._add_detail(detail, heard=bool(thought))
        for fragment in delta.tool_calls or ():
            self._add_fragment(fragment, whole=whole)

    def _add_detail(self, detail: dict[str, Any], *, heard: bool) -> None:
        """A signature covers the whole text, so the fragments of one detail have to be joined again."""
        last = self._details[-1][-1] if self._details else {}
        if "data" in detail or not last or any(last.get(key) != detail.get(key) for key in ("type", "index")):
            self._details.append([])
        self._details[-1].append(detail)
        if not heard and isinstance(text := detail.get("text") or detail.get("summary"), str):
            self._draft.reason(text)

    def _add_fragment(self, raw: dict[str, Any], *, whole: bool) -> None:
        fragment = _FRAGMENT.convert(raw)
        function, id = fragment.function or _Function(), str(fragment.id or "")
        name, arguments = function.name or "", as_json(function.arguments)
        if not isinstance(function.arguments, str | None):
            self._draft.repaired("Arguments came as an object, and not as a string.")
        call = None if whole else self._continued(fragment.index, id, name, arguments)
        if call is None:
            self._draft.calls.append(call := OpenCall(id))
            self._extras[call] = {}
        self._by_index[fragment.index] = self._by_index[None] = call
        call.id = call.id or id
        self._by_id[call.id] = call
        call.name = self._longer_name(call.name, name) or call.name + ("" if name == call.name else name)
        if arguments:
            call.arguments.append(arguments)
        if not raw.keys() <= _KNOWN:
            self._extras[call] |= {key: value for key, value in raw.items() if key not in _KNOWN and value is not None}

    def _continued(self, index: int | None, id: str, name: str, arguments: str) -> OpenCall | None:
        """The call that a fragment belongs to, or None if it opens one."""
        call, known = self._by_index.get(index), self._by_id.get(id) if id else None
        if known and not name and (call is None or index is None):
            return known
        if call is None:
            return None
        if not name:
            if id and call.id and id != call.id:
                self._draft.repaired("The fragments of a call had different ids, and were joined.")
            return call
        is_unfinished = not self._draft.offers(call.name)
        is_same_call = not call.arguments and id in ("", call.id)
        if self._longer_name(call.name, name) and (is_unfinished or is_same_call):
            return call
        # Some servers number every call 0, or none at all. With no id either, only a finished call is followed by one.
        finished = not id and bool(call.arguments) and call.arguments[-1].endswith("}") and arguments.startswith("{")
        renamed = name != call.name and (call.arguments or self._draft.offers(call.name))
        if (id and call.id and id != call.id) or (call.name and (renamed or finished)):
            self._draft.repaired("Calls came without indexes of their own, and were told apart.")
            return None
        return call

    def _longer_name(self, start: str, piece: str) -> str | None:
        """A name may come in pieces, or again each time that it has grown. Either leads towards a tool's name."""
        if not (start and piece) or (piece == start and self._draft.offers(start)):
            return None
        grown = [piece] if piece.startswith(start) and piece != start else []
        return next(filter(self._draft.begins_a_name, [start + piece, *grown]), None)

    def _count(self, usage: _Usage) -> None:
        read, written = usage.prompt_tokens_details or _Details(), usage.completion_tokens_details or _Details()
        prompt = usage.prompt_tokens or 0
        if prompt or usage.completion_tokens or self._draft.usage is None:
            self._draft.count(
                input=prompt,
                output=max(usage.completion_tokens or 0, (usage.total_tokens or 0) - prompt),  # Some omit reasoning.
                cache_read=read.cached_tokens or usage.prompt_cache_hit_tokens or 0,
                cache_write=read.cache_write_tokens or 0,
                reasoning=written.reasoning_tokens or 0,
            )

    def _finish(self, reason: str) -> None:
        if reason in _BROKEN:
            raise Fault("transport", f"stopped before the end of its reply ({reason})")
        if reason in ("content_filter", "sensitive"):
            raise Fault("refusal", "withheld its reply (content filter)")
        cut = reason in ("length", "max_tokens", "model_length", "model_context_window_exceeded")
        self._draft.stop = "length" if cut or self._draft.stop == "length" else "end"


def _joined(fragments: list[dict[str, Any]]) -> dict[str, Any]:
    detail: dict[str, Any] = {}
    for fragment in fragments:
        detail |= {key: value for key, value in fragment.items() if value or key not in detail}
    for key in detail.keys() & {"text", "summary"}:
        detail[key] = "".join(text for fragment in fragments if isinstance(text := fragment.get(key), str))
    return detail
