"""Encodes a conversation for one protocol adapter. Each message is encoded once, and a request extends the last.

Some models bind their thinking to the prompt that led to it, and reject it after any other. For those, a digest runs
over the exact bytes that are sent, each reply keeps the digest that it came after, and thinking is sent back only
where the two still agree.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace

from tierline.core.json_values import digest
from tierline.core.messages import Attachment, Message, Reply, ReplyPart, ToolMessage, ToolSpec, UserMessage, cache_of
from tierline.core.tools import LEGAL_NAME

if TYPE_CHECKING:
    from tierline.foundation.models.protocols.base import ProtocolAdapter

OMITTED_PART = ReplyPart("opaque")  # Holds the place of a part that is not sent.
FILLER_REPLY = Reply("I have the results.")
_SHORT_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")
_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


class _EncodedHistory(NamedTuple):
    seed: bytes | None = None
    rest: tuple[Message, ...] = ()  # The messages after the first, which holds this.
    items: Sequence[Raw] = ()
    digests: Sequence[str] = ()  # Of all that comes before each message, and of the whole.
    settled: int = 0  # Where the last reply is. From there on, what follows a message can still change it.


def encode_history(
    dialect: ProtocolAdapter, messages: Sequence[Message], tools: Sequence[ToolSpec], seed: bytes | None
) -> tuple[list[Raw], str]:
    """Each message's items, and the digest that the next reply comes after. `seed` is what precedes the messages."""
    if not (messages := tuple(messages)):
        return [], ""
    # The first message keeps the last history that it began, which as a rule this one extends.
    earlier: _EncodedHistory = cache_of(messages[0]).get((dialect,), _EncodedHistory())
    is_extended = earlier.seed == seed and messages[1 : len(earlier.items)] == earlier.rest
    settled = earlier.settled if is_extended else 0
    items = list(earlier.items[:settled])
    digests = [] if seed is None else list(earlier.digests[: settled + 1] if settled else [_chain_digest("", seed)])
    encoder = _HistoryMessageEncoder(dialect, messages, tools)
    for at in range(settled, len(messages)):
        if type(messages[at]) is Reply:
            settled = at
        items.append(encoder.encode(at, digests[-1] if digests else None))
        if digests:
            digests.append(_chain_digest(digests[-1], items[-1]))
    cache_of(messages[0])[dialect,] = _EncodedHistory(seed, messages[1:], items, digests, settled)
    is_continued = type(messages[-1]) is Reply
    return items.copy(), digests[-2 if is_continued else -1] if digests else ""


def _chain_digest(before: str, data: bytes | Raw) -> str:
    hasher = hashlib.sha256(before.encode())
    hasher.update(data)
    return hasher.hexdigest()[:16]


class _HistoryMessageEncoder:
    """Takes the messages in their order. A message's bytes are kept under all else that they depend on."""

    def __init__(self, dialect: ProtocolAdapter, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> None:
        self._dialect = dialect
        self._messages = messages
        self._tools = tools
        self._first_use: dict[str, int] = {}  # Of each call's id.
        # The latest reply, whether its thinking is still valid, and its calls' new ids.
        self._reply = Reply()
        self._is_stale = False
        self._ids: dict[str, str] = {}

    def encode(self, at: int, prefix: str | None) -> Raw:
        message = self._messages[at]
        variant: tuple[Any, ...]
        match message:
            case Reply():
                self._reply = message
                self._is_stale = prefix is not None and message.provider_state.get("prefix") != prefix
                self._ids = self._new_ids(message, at)
                unpaired = self._dialect.unpaired_parts(self._messages, at)
                variant = (self._is_stale, unpaired, at == len(self._messages) - 1, *self._ids.values())
            case ToolMessage():
                variant = (self._is_stale, self._ids.get(message.call_id), *self._files_after(at))
            case UserMessage():
                variant = (self._follows_result(at),)
        cache = cache_of(message)
        key = (self._dialect, *variant)
        if key not in cache:
            cache[key] = Raw(encode(self._items(message, at))[1:-1])
        encoded: Raw = cache[key]
        return encoded

    def _items(self, message: Message, at: int) -> list[dict[str, Any]]:
        dialect = self._dialect
        match message:
            case Reply():
                return dialect.assistant(self._sendable(self._own_part(message), at))
            case ToolMessage():
                id = self._ids.get(message.call_id, message.call_id)
                result = replace(message, call_id=id, name=_sanitize_tool_name(message.name))
                items = dialect.result(result, self._own_part(self._reply))
                if files := self._files_after(at):
                    items += self._bridge() + dialect.user(UserMessage("[These are the files of the results.]", files))
                return items
            case UserMessage():
                return (self._bridge() if self._follows_result(at) else []) + dialect.user(message)

    def _follows_result(self, at: int) -> bool:
        return at > 0 and type(self._messages[at - 1]) is ToolMessage and not self._files_after(at - 1)

    def _own_part(self, reply: Reply) -> Reply:
        """The reply with only the parts that this server may have back. It has an origin only if those are its own."""
        if not self._dialect.owns(reply):
            return replace(reply, origin="", parts=())
        return self._dialect.without_thinking(reply) if self._is_stale else reply

    def _sendable(self, reply: Reply, at: int) -> Reply:
        unpaired = self._dialect.unpaired_parts(self._messages, at)
        parts = tuple(OMITTED_PART if number in unpaired else part for number, part in enumerate(reply.parts))
        calls = (self._dialect.to_model(call, self._tools) for call in reply.tool_calls)
        legal = tuple(
            replace(call, id=self._ids.get(call.id, call.id), name=_sanitize_tool_name(call.name)) for call in calls
        )
        is_continued = at == len(self._messages) - 1
        # A reply that was paused may have said nothing yet, and providers refuse an empty turn.
        text = reply.text if reply.text.strip() or legal or is_continued else "[…]"
        return replace(reply, text=text, tool_calls=legal, parts=parts)

    def _bridge(self) -> list[dict[str, Any]]:
        """What stands between results and a user's message, for a server that insists on a reply there."""
        dialect = self._dialect
        insists = dialect.entry.reply_after_results or dialect.profile.reply_after_results
        return dialect.assistant(FILLER_REPLY) if insists else []

    def _files_after(self, at: int) -> tuple[Attachment, ...]:
        """Files follow the last result of their turn, as from the user, since not every protocol's result holds any."""
        messages = self._messages
        if at + 1 < len(messages) and type(messages[at + 1]) is ToolMessage:
            return ()
        files: tuple[Attachment, ...] = ()
        while at >= 0 and type(messages[at]) is ToolMessage:
            files = messages[at].files + files
            at -= 1
        return files

    def _new_ids(self, reply: Reply, at: int) -> dict[str, str]:
        """A model gets its own call ids back as they were. Another's are replaced if illegal or repeated."""
        dialect = self._dialect
        is_own = reply.origin == dialect.origin
        if not reply.tool_calls or (is_own and not dialect.profile.unique_call_ids):
            return {}
        self._first_use = self._first_use or _first_call_id_positions(self._messages)
        legal = _SHORT_CALL_ID if dialect.entry.short_call_ids else _CALL_ID
        ids = (call.id for call in reply.tool_calls)
        unfit = (id for id in ids if self._first_use[id] != at or not (is_own or legal.fullmatch(id)))
        return {id: digest((at, id))[:9] for id in unfit}


def _first_call_id_positions(messages: Sequence[Message]) -> dict[str, int]:
    replies = ((at, message) for at, message in enumerate(messages) if isinstance(message, Reply))
    return {call.id: at for at, reply in reversed(list(replies)) for call in reply.tool_calls}


def _sanitize_tool_name(name: str) -> str:
    """A model may invent a name that its own server then refuses to take back."""
    return name if LEGAL_NAME.fullmatch(name) else re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_-]", "_", name)[:64]
