"""Bookmarks of how much of a session each chat has been shown.

They are kept in the journal's own store, and hold ids but none of what was said.
"""

import os
from datetime import UTC, datetime

import msgspec
from msgspec import Struct, field

from tierline.channels.chat.api import ChatId
from tierline.core.errors import UsageError
from tierline.core.memory import MAX_NOTES, MemoryStore


class ChatBinding(Struct, frozen=True, array_like=True):
    """One person in one chat, or in one topic of it."""

    chat: ChatId
    topic: ChatId | None
    user: ChatId


class ChatBookmark(Struct, rename={"tag": "number", "last_handled": "heard"}):
    session: str = ""
    tag: int = 0  # The id of the session's first message, which stands for it in buttons. 0 while there is none.
    last_handled: int = 0  # The id of a message.
    start: int = 0  # Nothing that may still change began before this event.
    shown: int = 0  # The chat shows the journal up to this event.
    messages: dict[str, list[int]] = field(default_factory=dict)  # Of each post that is not done with.


class ChatBookmarkStore:
    """They are notes, of owners that no user can be, because a user's name has no tab."""

    def __init__(self, notes: MemoryStore, platform: str, bot: ChatId) -> None:
        self._notes = notes
        self._owner = f"{platform}\t{bot}"

    async def bindings(self) -> list[ChatBinding]:
        return [msgspec.json.decode(note.text, type=ChatBinding) for note in await self._notes.read(self._owner)]

    async def add(self, binding: ChatBinding) -> None:
        try:
            await self._notes.add(self._owner, _to_json(binding), _to_json(binding), datetime.now(UTC))
        except UsageError:
            raise UsageError(f"This bot is in {MAX_NOTES:,} conversations, which is the limit.") from None

    async def read(self, binding: ChatBinding) -> ChatBookmark:
        notes = await self._notes.read(self._owner_of(binding))
        return msgspec.json.decode(notes[0].text, type=ChatBookmark) if notes else ChatBookmark()

    async def write(self, binding: ChatBinding, bookmark: ChatBookmark) -> None:
        owner = self._owner_of(binding)
        latest = await self._notes.add(owner, os.urandom(8).hex(), _to_json(bookmark), datetime.now(UTC))
        for note in await self._notes.read(owner):
            if note.number != latest:
                await self._notes.remove(owner, note.number)

    def _owner_of(self, binding: ChatBinding) -> str:
        return f"{self._owner}\t{_to_json(binding)}"


def _to_json(value: Struct) -> str:
    return msgspec.json.encode(value).decode()
