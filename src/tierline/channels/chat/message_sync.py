"""Keeps a chat's messages in line with its posts, one request at a time. Rapid changes never queue up."""

import logging
from collections.abc import Awaitable, Callable

from tierline.channels.chat.api import ChatAddress, ChatAPI, ChatPage, ChatRefusedError
from tierline.channels.chat.renderer import ChatPost

log = logging.getLogger("tierline.warnings")


class ChatMessageSync:
    """`messages` has the ids of each post's messages, and `save` stores them whenever they change."""

    def __init__(
        self, api: ChatAPI, address: ChatAddress, messages: dict[str, list[int]], save: Callable[[], Awaitable[None]]
    ) -> None:
        self._api = api
        self._address = address
        self._messages = messages
        self._save = save
        self._pages: dict[int, ChatPage] = {}  # What each message shows. After a restart, that is not known.
        self._refused: set[str] = set()

    async def sync_one(self, posts: dict[str, ChatPost]) -> bool:
        """Mend the first message that differs, so that buttons come after all their text. False if none does."""
        for key, post in posts.items():
            if key in self._refused:
                continue
            ids = self._messages.get(key, [])
            pages = post.pages(self._api.limits)
            for position, page in enumerate(pages):
                if position >= len(ids) or self._pages.get(ids[position]) != page:
                    await self._write(key, position, page)
                    return True
            if len(ids) > len(pages):
                await self._write(key, len(ids) - 1, None)
                return True
        return False

    def rename(self, key: str, new: str) -> None:
        self._refused.discard(key)
        self._messages[new] = self._messages.pop(key, [])

    def forget(self, key: str) -> None:
        self._refused.discard(key)
        for id in self._messages.pop(key, ()):
            self._pages.pop(id, None)

    async def _write(self, key: str, position: int, page: ChatPage | None) -> None:
        """Without a page, delete the message."""
        ids = self._messages.setdefault(key, [])
        old = ids[position] if position < len(ids) else None
        try:
            if page is None:
                await self._api.delete(self._address, ids[position])
                self._pages.pop(ids.pop(), None)
            else:
                new = await self._api.show(self._address, page, old)
                ids[position : position + 1] = [new]
                self._pages[new] = page
                if new == old:
                    return
        except ChatRefusedError as error:
            app = self._api.platform.title()
            log.warning("%s refused a message for chat %s (%s), so it is left out.", app, self._address.chat, error)
            self._refused.update(name for name, its in self._messages.items() if its is ids)  # It may be renamed.
            return
        await self._save()
