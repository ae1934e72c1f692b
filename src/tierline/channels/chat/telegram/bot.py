"""`TelegramBot`: polls Telegram for updates, and gives them to a `ChatBot`."""

import asyncio
import logging
from collections.abc import Mapping

from tierline.channels.chat.api import ChatId
from tierline.channels.chat.bot import ChatBot
from tierline.channels.chat.conversation import RETRY_SECONDS
from tierline.channels.chat.telegram.bot_api import TelegramBotAPI
from tierline.channels.hub import Caller, Hub
from tierline.core.errors import StoreError

log = logging.getLogger("tierline.warnings")
MAX_STRANGERS = 100  # That are named in the log.


class TelegramBot:
    def __init__(self, hub: Hub, api: TelegramBotAPI, users: Mapping[int, Caller]) -> None:
        self._api = api
        self._users = users
        self._bot = ChatBot(hub, api, dict(users.items()))
        self._strangers: set[ChatId] = set()

    async def run(self) -> None:
        """Serve until cancelled."""
        offset = 0
        async with self._bot.running():
            while True:
                try:
                    for id, update in await self._api.updates(offset):
                        if update:
                            self._warn_if_unlisted(update.user)
                            await self._bot.handle(update)
                        offset = id + 1
                except StoreError as error:  # The update is not confirmed, so Telegram gives it again.
                    log.warning("An update has to wait: %s", error)
                    await asyncio.sleep(RETRY_SECONDS)

    def _warn_if_unlisted(self, user: ChatId) -> None:
        if user not in self._users and user not in self._strangers and len(self._strangers) < MAX_STRANGERS:
            self._strangers.add(user)
            log.warning("Telegram user %s is not listed, and is ignored. To hear them, add: --user %s", user, user)
