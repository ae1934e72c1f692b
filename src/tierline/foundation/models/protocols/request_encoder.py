"""Encodes a request with a protocol adapter. Each message is encoded once, and a request extends the last.

Some models bind their thinking to the prompt that led to it, and reject it after any other. For those, a digest runs
over the exact bytes that are sent, each reply keeps the digest that it came after, and thinking is sent back only
where the two still agree.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace

from tierline.core.files import plain_file_name
from tierline.core.json_values import digest
from tierline.core.messages import Attachment, Message, Reply, Request, ToolMessage, ToolSpec, UserMessage, cache_of
from tierline.core.tools import LEGAL_NAME
from tierline.foundation.models.protocols.base import (
    FILLER_REPLY,
    OMITTED_PART,
    Json,
    ProtocolAdapter,
    WireRequest,
    encode_items,
    merge_fields,
)

_CONTINUE_MESSAGE = UserMessage("[Your last message was interrupted. Go on from exactly where it ends.]")
_SHORT_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")
_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


class _EncodedHistory(NamedTuple):
    seed: bytes | None = None
    rest: tuple[Message, ...] = ()  # The messages after the first, which holds this.
    items: Sequence[Raw] = ()
    digests: Sequence[str] = ()  # Of all that comes before each message, and of the whole.
    settled: int = 0  # Where the last reply is. From there on, what follows a message can still change it.


def encode_request(adapter: ProtocolAdapter, request: Request, state: Mapping[str, Any]) -> WireRequest:
    """`state` is the `provider_state` of the model's last reply."""
    tools = () if adapter.settings.tool_choice == "none" and not adapter.profile.tool_choice_none else request.tools
    offered = [adapter.offered_tool(tool) for tool in tools]
    encoded_tools = [tool.encoded for tool in offered]
    messages = request.messages
    last = messages[-1] if messages else None
    if isinstance(last, Reply) and not (adapter.owns(last) and adapter.can_continue(last, state)):
        messages = (*messages, _CONTINUE_MESSAGE)
    seed = None
    if adapter.profile.binds_thinking or "salt" in state:
        seed = encode([state.get("salt"), request.instructions, encoded_tools, adapter.settings.server_tools])
    history, prefix = _encode_history(adapter, messages, tools, seed)
    specs = [tool.schema.spec for tool in offered]
    shown = Request(messages, request.instructions, specs, request.output, request.max_tokens)
    wire = WireRequest(shown, state, encoded_tools, history, prefix, dict(adapter.adapted.changes))
    wire.body = encode(merge_fields(adapter.build_body(wire), adapter.settings.extra_body))
    return wire


def _encode_history(
    adapter: ProtocolAdapter, messages: Sequence[Message], tools: Sequence[ToolSpec], seed: bytes | None
) -> tuple[list[Raw], str]:
    """Each message's items, and the digest that the next reply comes after. `seed` is what precedes the messages."""
    if not (messages := tuple(messages)):
        return [], ""
    # The first message keeps the last history that it began, which as a rule this one extends.
    previous: _EncodedHistory = cache_of(messages[0]).get((adapter,), _EncodedHistory())
    is_extended = previous.seed == seed and messages[1 : len(previous.items)] == previous.rest
    settled = previous.settled if is_extended else 0
    items = list(previous.items[:settled])
    digests: list[str] = []
    if seed is not None:
        digests = list(previous.digests[: settled + 1]) if settled else [_chain_digest("", seed)]
    encoder = _HistoryMessageEncoder(adapter, messages, tools)
    for index in range(settled, len(messages)):
        if type(messages[index]) is Reply:
            settled = index
        items.append(encoder.encode(index, digests[-1] if digests else None))
        if digests:
            digests.append(_chain_digest(digests[-1], items[-1]))
    cache_of(messages[0])[adapter,] = _EncodedHistory(seed, messages[1:], items, digests, settled)
    if not digests:
        return items.copy(), ""
    is_continued = type(messages[-1]) is Reply
    return items.copy(), digests[-2] if is_continued else digests[-1]


def _chain_digest(before: str, data: bytes | Raw) -> str:
    hasher = hashlib.sha256(before.encode())
    hasher.update(data)
    return hasher.hexdigest()[:16]


class _HistoryMessageEncoder:
    """Takes the messages in their order. A message's bytes are kept under all else that they depend on."""

    def __init__(self, adapter: ProtocolAdapter, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> None:
        self._adapter = adapter
        self._messages = messages
        self._tools = tools
        self._first_use: dict[str, int] = {}  # Of each call's id.
        # The latest reply, whether its thinking is still valid, and its calls' new ids.
        self._reply = Reply()
        self._is_stale = False
        self._ids: dict[str, str] = {}

    def encode(self, index: int, prefix: str | None) -> Raw:
        message = self._messages[index]
        variant: tuple[Any, ...]
        match message:
            case Reply():
                self._reply = message
                self._is_stale = prefix is not None and message.provider_state.get("prefix") != prefix
                self._ids = self._new_ids(message, index)
                unpaired = self._adapter.unpaired_parts(self._messages, index)
                variant = (self._is_stale, unpaired, index == len(self._messages) - 1, *self._ids.values())
            case ToolMessage():
                variant = (self._is_stale, self._ids.get(message.call_id), *self._files_after(index))
            case UserMessage():
                variant = (self._follows_result(index),)
        cache = cache_of(message)
        key = (self._adapter, *variant)
        if key not in cache:
            cache[key] = encode_items(self._items(message, index))
        encoded: Raw = cache[key]
        return encoded

    def _items(self, message: Message, index: int) -> list[Json]:
        adapter = self._adapter
        match message:
            case Reply():
                return adapter.encode_reply(self._sendable(self._without_foreign_parts(message), index))
            case ToolMessage():
                id = self._ids.get(message.call_id, message.call_id)
                result = replace(message, call_id=id, name=_sanitize_tool_name(message.name))
                items = adapter.encode_tool_result(result, self._without_foreign_parts(self._reply))
                if files := self._files_after(index):
                    items += self._filler()
                    carrier = UserMessage("[These are the files of the results.]", files)
                    items += adapter.encode_user_message(_with_file_names(carrier))
                return items
            case UserMessage():
                filler = self._filler() if self._follows_result(index) else []
                return filler + adapter.encode_user_message(_with_file_names(message))

    def _follows_result(self, index: int) -> bool:
        return index > 0 and type(self._messages[index - 1]) is ToolMessage and not self._files_after(index - 1)

    def _without_foreign_parts(self, reply: Reply) -> Reply:
        """The reply with only the parts that this server may have back. It has an origin only if those are its own."""
        if not self._adapter.owns(reply):
            return replace(reply, origin="", parts=())
        return self._adapter.without_thinking(reply) if self._is_stale else reply

    def _sendable(self, reply: Reply, index: int) -> Reply:
        unpaired = self._adapter.unpaired_parts(self._messages, index)
        parts = tuple(OMITTED_PART if number in unpaired else part for number, part in enumerate(reply.parts))
        calls = (self._adapter.to_model(call, self._tools) for call in reply.tool_calls)
        legal = tuple(
            replace(call, id=self._ids.get(call.id, call.id), name=_sanitize_tool_name(call.name)) for call in calls
        )
        is_continued = index == len(self._messages) - 1
        # A reply that was paused may have said nothing yet, and providers refuse an empty turn.
        text = reply.text if reply.text.strip() or legal or is_continued else "[…]"
        return replace(reply, text=text, tool_calls=legal, parts=parts)

    def _filler(self) -> list[Json]:
        """What stands between results and a user's message, for a server that insists on a reply there."""
        is_required = self._adapter.config.reply_after_results or self._adapter.profile.reply_after_results
        return self._adapter.encode_reply(FILLER_REPLY) if is_required else []

    def _files_after(self, index: int) -> tuple[Attachment, ...]:
        """Files follow the last result of their turn, as from the user, since not every protocol's result holds any."""
        if index + 1 < len(self._messages) and type(self._messages[index + 1]) is ToolMessage:
            return ()
        files: tuple[Attachment, ...] = ()
        while index >= 0 and type(self._messages[index]) is ToolMessage:
            files = self._messages[index].files + files
            index -= 1
        return files

    def _new_ids(self, reply: Reply, index: int) -> dict[str, str]:
        """A model gets its own call ids back as they were. Another's are replaced if illegal or repeated."""
        is_own = reply.origin == self._adapter.origin
        if not reply.tool_calls or (is_own and not self._adapter.profile.unique_call_ids):
            return {}
        self._first_use = self._first_use or _first_call_id_positions(self._messages)
        legal = _SHORT_CALL_ID if self._adapter.config.short_call_ids else _CALL_ID
        ids = (call.id for call in reply.tool_calls)
        replaced = (id for id in ids if self._first_use[id] != index or not (is_own or legal.fullmatch(id)))
        return {id: digest((index, id))[:9] for id in replaced}


def _with_file_names(message: UserMessage) -> UserMessage:
    """No protocol has a field for the name of an image, and that of a PDF is missing or restricted in most."""
    if not any(file.is_named for file in message.files):
        return message
    names = (f'"{plain_file_name(file.name)}"' if file.is_named else "one with no name" for file in message.files)
    return replace(message, text=f"[The files above, in order: {', '.join(names)}]\n\n{message.text}")


def _first_call_id_positions(messages: Sequence[Message]) -> dict[str, int]:
    replies = ((index, message) for index, message in enumerate(messages) if isinstance(message, Reply))
    return {call.id: index for index, reply in reversed(list(replies)) for call in reply.tool_calls}


def _sanitize_tool_name(name: str) -> str:
    """A model may invent a name that its own server then refuses to take back."""
    return name if LEGAL_NAME.fullmatch(name) else re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_-]", "_", name)[:64]
