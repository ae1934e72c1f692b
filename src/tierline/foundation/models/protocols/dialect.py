"""A protocol as it is spoken to one model. Each message is encoded once, and what is opaque goes only to its origin."""

import base64
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, cast

from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace

from tierline.core.errors import ModelError, UsageError
from tierline.core.messages import (
    Attachment,
    Encodable,
    Message,
    Reply,
    Request,
    ToolCall,
    ToolMessage,
    ToolSpec,
    UserMessage,
)
from tierline.core.tools import LEGAL_NAME
from tierline.core.values import digest
from tierline.foundation.models.catalogue import Entry
from tierline.foundation.models.protocols.schemas import strict
from tierline.foundation.models.reading.draft import Draft
from tierline.foundation.models.settings import Settings

Json = dict[str, Any]
_kept = cast(Callable[[Encodable], dict[object, Any]], vars)  # Its bytes, by dialect.
_NO_REPLY = Reply()
_SHORT_ID, _ID = re.compile(r"[A-Za-z0-9]{9}"), re.compile(r"[A-Za-z0-9_-]{1,40}")


class Reader(Protocol):
    def take(self, data: bytes) -> bool:
        """Add one event, or a whole reply, to the draft. Returns whether nothing more is to come."""

    def close(self) -> None:
        """Add what had to wait for the end."""


class Piece(NamedTuple):
    """A stretch of a reply's text, one of its calls, or neither, with the fields that its provider wants there."""

    text: str | None
    call: ToolCall | None
    fields: Json


@dataclass(eq=False)
class Dialect(ABC):
    # Fields that we can do without, each with the words in which a server refuses it. Then it joins `refused`.
    OPTIONAL: ClassVar[Mapping[str, str]] = {}

    model: str
    entry: Entry
    settings: Settings
    origin: str
    refused: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self.body(Request([UserMessage("?")]))  # A setting that the protocol lacks is refused now.

    @property
    @abstractmethod
    def path(self) -> str: ...

    @property
    def headers(self) -> dict[str, str]:
        return {}

    @abstractmethod
    def reader(self, draft: Draft) -> Reader: ...

    @abstractmethod
    def request(self, request: Request) -> Json:
        """The body. None and empty objects are left out of it."""

    @abstractmethod
    def tool(self, tool: ToolSpec) -> Json: ...

    @abstractmethod
    def user(self, message: UserMessage) -> list[Json]: ...

    @abstractmethod
    def assistant(self, reply: Reply) -> list[Json]: ...

    @abstractmethod
    def result(self, message: ToolMessage, reply: Reply) -> list[Json]: ...

    def body(self, request: Request) -> bytes:
        return encode(_merged(self.request(request), self.settings.extra_body))

    def tools(self, request: Request) -> list[Raw] | None:
        for tool in request.tools:
            if self not in _kept(tool):
                _kept(tool)[self] = Raw(encode(self.tool(tool)))
        return [_kept(tool)[self] for tool in request.tools] or None

    def history(self, messages: Sequence[Message]) -> list[Raw]:
        """For each message, its items with commas between."""
        if not (messages := tuple(messages)):
            return []
        # The first message keeps the last history that it began, which as a rule this one extends.
        rest, earlier = _kept(messages[0]).get((self,), ((), []))
        earlier = earlier if messages[1 : len(earlier)] == rest else []
        encoded: list[Any] = earlier + [_kept(message).get(self) for message in messages[len(earlier) :]]
        reply, ids = _NO_REPLY, _Ids(messages, self.origin, short=self.entry.short_call_ids)
        first = len(earlier)
        while first < len(encoded) and encoded[first] is not None:
            first += 1
        while 0 < first < len(messages) and isinstance(messages[first], ToolMessage):
            first -= 1
        for at in range(first, len(messages)):
            match message := messages[at]:
                case Reply():
                    reply, renamed = message, ids.renamed(at)
                    items = None if encoded[at] else self.assistant(_sendable(message, renamed))
                case ToolMessage():
                    id = renamed.get(message.call_id, message.call_id) if reply.tool_calls else message.call_id
                    items = self.result(replace(message, call_id=id, name=_legal(message.name)), reply)
                    items += self._after_results(messages, at)
                case UserMessage():
                    items = (self._bridge() if at and type(messages[at - 1]) is ToolMessage else []) + self.user(
                        message
                    )
            if encoded[at] is None:
                encoded[at] = _kept(message)[self] = Raw(encode(items)[1:-1])
        _kept(messages[0])[self,] = messages[1:], encoded.copy()
        return encoded

    def _bridge(self) -> list[Json]:
        """What stands between results and a user's message, for a server that insists on a reply there."""
        return self.assistant(Reply("I have the results.")) if self.entry.reply_after_results else []

    def _after_results(self, messages: Sequence[Message], at: int) -> list[Json]:
        """Files follow the last result of their turn, as from the user, since not every protocol's result holds any."""
        if at + 1 < len(messages) and isinstance(messages[at + 1], ToolMessage):
            return []
        files: list[Attachment] = []
        while isinstance(result := messages[at], ToolMessage):
            files[:0], at = result.files, at - 1
        if not files:
            return []
        if self.refused & {"image_url", "file"}:
            return self._bridge() + self.user(UserMessage("[The results have files that this model cannot be shown.]"))
        return self._bridge() + self.user(UserMessage("[These are the files of the results.]", tuple(files)))

    def owns(self, reply: Reply) -> bool:
        """Whether this model made the reply, and no secret has been redacted from what it signed."""
        return reply.origin == self.origin and (not reply.parts or reply.seal == digest(reply.parts))

    def pieces(self, reply: Reply) -> Iterator[Piece]:
        """The reply in the order in which it came. Its text and calls are today's: a plugin may have changed them."""
        parts = reply.parts if self.owns(reply) else ()
        texts = sum(part.kind == "text" for part in parts)
        text, calls = reply.text, list(reply.tool_calls)
        for part in parts:
            if part.kind == "text":
                texts -= 1
                length = part.length if texts else len(text)
                yield Piece(text[:length], None, part.fields)
                text = text[length:]
            elif part.kind == "opaque":
                yield Piece(None, None, part.fields)
            elif calls:
                yield Piece(None, calls.pop(0), part.fields)
        if text:
            yield Piece(text, None, {})
        yield from (Piece(None, call, {}) for call in calls)

    def choice(self, request: Request) -> str | None:
        """The tool choice. One that forces a call lapses once the results are in, or no run could ever end."""
        choice = self.settings.tool_choice
        if not request.tools or (choice != "none" and isinstance(request.messages[-1], ToolMessage)):
            return None
        if choice not in (None, "auto", "none", "required") and all(tool.name != choice for tool in request.tools):
            raise ModelError(f"tool_choice names {choice!r}, and there is no such tool. Correct the name.")
        return choice

    def schema(self, request: Request, field: str) -> Raw | None:
        """The schema of the answer, if the server can be asked to enforce it under this field."""
        wanted = request.output and self.entry.structured == "schema" and field not in self.refused
        return strict(request.output) if wanted and request.output else None

    def lacks(self, setting: str) -> UsageError:
        value = getattr(self.settings, setting)
        return UsageError(
            f"The {self.entry.protocol} protocol has no {setting}={value!r}. If your server has a field for it, "
            "put that in extra_body."
        )


def data_url(file: Attachment) -> str:
    return f"data:{file.media_type};base64,{base64.b64encode(file.data).decode()}"


class _Ids:
    """A model gets its own call ids back as they were. Another's are replaced where they are illegal or repeated."""

    def __init__(self, messages: Sequence[Message], origin: str, *, short: bool) -> None:
        self._messages, self._origin = messages, origin
        self._legal = (_SHORT_ID if short else _ID).fullmatch
        self._first_use: dict[str, int] = {}

    def renamed(self, at: int) -> dict[str, str]:
        reply = self._messages[at]
        if not isinstance(reply, Reply) or reply.origin == self._origin or not reply.tool_calls:
            return {}
        self._first_use = self._first_use or {
            call.id: place
            for place, message in reversed(list(enumerate(self._messages)))
            if isinstance(message, Reply)
            for call in message.tool_calls
        }
        ids = (call.id for call in reply.tool_calls)
        return {id: digest((at, id))[:9] for id in ids if not self._legal(id) or self._first_use[id] != at}


def _sendable(reply: Reply, ids: Mapping[str, str]) -> Reply:
    calls = (replace(call, id=ids.get(call.id, call.id), name=_legal(call.name)) for call in reply.tool_calls)
    return replace(reply, tool_calls=tuple(calls))


def _legal(name: str) -> str:
    """A model may invent a name that its own server then refuses to take back."""
    return name if LEGAL_NAME.fullmatch(name) else re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_-]", "_", name)[:64]


def _merged(ours: Json, extra: Mapping[str, Any]) -> Json:
    """The user's fields join ours: objects are merged, lists are extended, and None takes a field away."""
    merged = {}
    for name, value in {**ours, **extra}.items():
        own = ours.get(name)
        if isinstance(value, dict) and isinstance(own, dict):
            value = _merged(own, extra.get(name, {})) or None
        elif isinstance(value, list) and isinstance(own, list) and name in extra:
            value = own + value
        if value is not None:
            merged[name] = value
    return merged
