"""Request validation that all hosted providers share. A rule of a single service is in that service's module."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from tierline.core.errors import ModelError, ModelFailure
from tierline.core.messages import Attachment, Message, Reply, ToolMessage, ToolSpec, UserMessage

IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF",
}
PDF_MEDIA_TYPE = "application/pdf"

_Row = TypeVar("_Row")
HistoryPosition = tuple[int, str]


class RequestRejectedError(ModelError):
    """A request that a real provider would refuse. The keywords replace what the protocol reports for its kind."""

    def __init__(
        self,
        message: str,
        kind: ModelFailure = "request",
        *,
        status: int | None = None,
        code: str | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(message, kind=kind, status=status, code=code)
        self.param = param


def require(condition: object, message: str, kind: ModelFailure = "request") -> None:
    if not condition:
        raise RequestRejectedError(message, kind)


def lookup_by_prefix(table: Mapping[str, _Row], name: str) -> _Row | None:
    """The row whose key is the longest start of a model's name."""
    key = max((key for key in table if name.startswith(key)), key=len, default=None)
    return None if key is None else table[key]


def history_position(history: Sequence[Message]) -> HistoryPosition:
    """Recognise the point after these messages in a later request."""
    return len(history), history[-1].text if history else ""


class StrictHistoryBuilder:
    """A conversation as it is read from a request. Each call has one result, before anything else is said."""

    def __init__(self, names: re.Pattern[str], pauses: Mapping[HistoryPosition, Reply] | None = None) -> None:
        self.messages: list[Message] = []
        self.waiting: dict[str, str] = {}  # Names of calls, by id.
        self._names = names
        self._pauses = pauses or {}

    def user(self, texts: Sequence[str], files: Sequence[Attachment] = ()) -> None:
        text = "\n".join(texts)
        require(text.strip() or files, "A user's message is empty.")
        self._add(UserMessage(text, files=tuple(files)))

    def reply(self, reply: Reply) -> None:
        # A client joins a paused reply to its continuation. To the script they are two turns.
        while paused := self._pauses.get(history_position(self.messages)):
            if not (rest := _continuation_of(paused, reply)):
                break
            self._add(paused)
            reply = rest
            if not (reply.text or reply.tool_calls or reply.server_tool_calls):
                return
        calls = {call.id: call.name for call in reply.tool_calls}
        require(calls or reply.text.strip() or reply.server_tool_calls, "An assistant's message is empty.")
        require(all(calls) and len(calls) == len(reply.tool_calls), "The calls of a message need an id each.")
        for call in reply.tool_calls:
            require(self._names.fullmatch(call.name), f"A message calls the illegal name {call.name!r}.")
            require(isinstance(call.arguments, dict), f"A call of {call.name} has arguments that are no object.")
        self._add(reply)
        self.waiting = calls

    def result(self, id: str, text: str, failed: bool | None = None) -> None:
        """`failed` is None where the protocol has no flag for it."""
        require(id in self.waiting, f"There is a result without a call: {id!r}.")
        failed = text.startswith("Error: ") if failed is None else failed
        self.messages.append(ToolMessage(id, self.waiting.pop(id), text, failed=failed))

    def finish(self) -> list[Message]:
        self._require_results()
        last = self.messages[-1] if self.messages else Reply()
        awaits_reply = not isinstance(last, Reply) or last.stop == "pause"
        require(awaits_reply, "The last message must be a user's or a tool's.")
        return self.messages

    def _add(self, message: Message) -> None:
        self._require_results()
        self.messages.append(message)

    def _require_results(self) -> None:
        require(not self.waiting, f"There is a call without a result: {sorted(self.waiting)}.")


def _continuation_of(paused: Reply, joined: Reply) -> Reply | None:
    """What was added to a paused reply, or None if the other does not begin with it."""
    calls = len(paused.server_tool_calls)
    if not joined.text.startswith(paused.text) or len(joined.server_tool_calls) < calls:
        return None
    return replace(
        joined,
        text=joined.text.removeprefix(paused.text),
        reasoning=joined.reasoning.removeprefix(paused.reasoning),
        server_tool_calls=joined.server_tool_calls[calls:],
    )


def check_tools(tools: Sequence[ToolSpec], names: re.Pattern[str], chosen: Sequence[str] = ()) -> None:
    for tool in tools:
        require(names.fullmatch(tool.name), f"The tool name {tool.name!r} is illegal.")
        require(tool.parameters.get("type") in ("object", "OBJECT"), f"The schema of {tool.name} is no object.")
    offered = {tool.name for tool in tools}
    require(len(offered) == len(tools), "Two tools have one name.")
    require(offered.issuperset(chosen), f"The tool choice {list(chosen)} is not among the tools.")


def check_range(settings: dict[str, Any], name: str, least: float, most: float = float("inf")) -> None:
    value = settings.get(name)
    require(value is None or least <= value <= most, f"{name} must be from {least} to {most}.")


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """A JSON Schema and all those inside it."""
    if isinstance(schema, dict):
        yield schema
        named = (inner for key in ("properties", "$defs", "definitions") for inner in schema.get(key, {}).values())
        listed = (inner for key in ("anyOf", "oneOf", "allOf", "prefixItems") for inner in schema.get(key, ()))
        for inner in (*named, *listed, schema.get("items")):
            yield from subschemas(inner)


def check_keywords(schema: Any, unsupported: set[str]) -> None:
    for part in subschemas(schema):
        require(unsupported.isdisjoint(part), f"The schema may not use {json.dumps(sorted(unsupported & set(part)))}.")


def check_no_additional_properties(schema: Any) -> None:
    for part in subschemas(schema):
        closed = part.get("type") != "object" or part.get("additionalProperties") is False
        require(closed, "In a strict schema, each object needs additionalProperties: false.")


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def from_base64(text: str) -> bytes:
    """Either alphabet will do: Google's SDK sends the one for URLs."""
    return base64.b64decode(text.replace("-", "+").replace("_", "/"), validate=True)


def decode_attachment(encoded: str, media_type: str, name: str = "") -> Attachment:
    """A file, which must begin as its kind does."""
    data = from_base64(encoded)
    require(data, "A file is empty.")
    if media_type in IMAGE_SIGNATURES:
        require(re.match(b"|".join(IMAGE_SIGNATURES.values()), data), f"A file sent as {media_type} is no image.")
    require(media_type != PDF_MEDIA_TYPE or b"%PDF" in data[:1024], f"A file sent as {PDF_MEDIA_TYPE} is no PDF.")
    return Attachment(data, media_type, name)
