"""A Telegram bot on a hub, against the mock of the Bot API."""

import asyncio
from contextlib import asynccontextmanager, suppress

from tests.support.telegram_mock import TOKEN
from tierline.channels.chat.telegram.bot import TelegramBot
from tierline.channels.chat.telegram.bot_api import TelegramBotAPI, TelegramRateLimits

RATES = TelegramRateLimits(0.005, 0.015, 0)


@asynccontextmanager
async def bot_on(hub, telegram, users):
    async with TelegramBotAPI(TOKEN, telegram.url, RATES) as api:
        running = asyncio.create_task(TelegramBot(hub, api, users).run())
        try:
            yield
            await settled(telegram)
        finally:
            running.cancel()
            with suppress(asyncio.CancelledError):
                await running


async def settled(telegram):
    """Until the bot has taken every update, and has made no request for several of its own pauses."""
    await telegram.taken()
    count = None
    while count != (count := len(telegram.requests)):
        for _ in range(8):
            await asyncio.sleep(RATES.chat)
