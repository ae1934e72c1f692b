"""Keeps a chat's messages in line with its posts, one request at a time. Rapid changes never queue up."""

import logging
from collections.abc import Awaitable, Callable

from tierline.channels.chat.renderer import ChatPost
from tierline.channels.chat.telegram.bot_api import ChatAddress, TelegramBotAPI, TelegramRefusedError
from tierline.channels.chat.telegram.pages import ChatPage

log = logging.getLogger("tierline.warnings")


class ChatMessageSync:
    """`messages` has the ids of each post's messages, and `keep` stores them whenever they change."""

    def __init__(
        self,
        api: TelegramBotAPI,
        place: ChatAddress,
        messages: dict[str, list[int]],
        keep: Callable[[], Awaitable[None]],
    ) -> None:
        self._api = api
        self._place = place
        self._keep = keep
        self.messages = messages
        self._pages: dict[int, ChatPage] = {}  # What each message shows. After a restart, that is not known.
        self._refused: set[str] = set()

    def behind(self, posts: dict[str, ChatPost]) -> tuple[str, int, ChatPage | None] | None:
        """The first page that differs, or with None, a message too many. So buttons come after all their text."""
        for key, post in posts.items():
            if key in self._refused:
                continue
            ids = self.messages.get(key, [])
            pages = post.pages()
            for at, page in enumerate(pages):
                if at >= len(ids) or self._pages.get(ids[at]) != page:
                    return key, at, page
            if len(ids) > len(pages):
                return key, len(ids) - 1, None
        return None

    async def change(self, key: str, at: int, page: ChatPage | None) -> None:
        ids = self.messages.setdefault(key, [])
        old = ids[at] if at < len(ids) else None
        try:
            if page is None:
                await self._api.delete(self._place, ids[at])
                self._pages.pop(ids.pop(), None)
            else:
                new = await self._api.show(self._place, page, old)
                ids[at : at + 1] = [new]
                self._pages[new] = page
                if new == old:
                    return
        except TelegramRefusedError as error:
            log.warning("Telegram refused a message for chat %s (%s), so it is left out.", self._place.chat, error)
            self._refused.update(name for name, its in self.messages.items() if its is ids)  # It may be renamed.
            return
        await self._keep()

    def rename(self, key: str, new: str) -> None:
        self._refused.discard(key)
        self.messages[new] = self.messages.pop(key, [])

    def forget(self, key: str) -> None:
        self._refused.discard(key)
        for id in self.messages.pop(key, ()):
            self._pages.pop(id, None)
