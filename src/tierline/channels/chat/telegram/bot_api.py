"""A rate-limited client of Telegram's Bot API, which implements `ChatAPI`.

The token is in no URL that the library sees, nor in anything that comes back.
"""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import aiohttp
import msgspec
import telegram
from telegram import error as errors
from telegram.request import BaseRequest, RequestData
from yarl import URL

from tierline.channels.chat.api import (
    ChatAddress,
    ChatButtonPress,
    ChatId,
    ChatLimits,
    ChatPage,
    ChatRefusedError,
    ChatUpdate,
    IncomingChatMessage,
)
from tierline.core.errors import UsageError
from tierline.foundation.models.transport.network import default_ssl_context, proxy_for
from tierline.foundation.text.redaction import REDACTION_MARK

log = logging.getLogger("tierline.warnings")
T = TypeVar("T")
POLL_SECONDS = 30
MAX_BACKOFF = 30.0
MAX_TOAST = 200
_NO_PREVIEW = telegram.LinkPreviewOptions(is_disabled=True)  # Telegram would fetch any address that a model wrote.


class TelegramRateLimits(NamedTuple):
    """Seconds between two messages or edits. Telegram allows one a second in a chat, 20 a minute in a group."""

    chat: float = 1.0
    group: float = 3.0
    overall: float = 1 / 30


def _truncate_utf16(text: str, units: int) -> str:
    """Telegram counts text in UTF-16, where an emoji may be two units."""
    return text.encode("utf-16-le", "replace")[: 2 * units].decode("utf-16-le", "ignore")


class TelegramBotAPI:
    platform = "telegram"
    # Telegram shows "typing" for five seconds.
    limits = ChatLimits(message_length=4096, button_label_length=40, typing_seconds=4.5, truncate=_truncate_utf16)

    def __init__(self, token: str, url: str, rates: TelegramRateLimits) -> None:
        if not re.fullmatch(r"[0-9]{1,20}:[A-Za-z0-9_-]{20,100}", token):
            raise UsageError("The bot's token should be digits, a colon and letters, as @BotFather gives it.")
        self._transport = _TelegramTransport(token, url)
        self._rates = rates
        self._bot = telegram.Bot("token", request=self._transport, get_updates_request=self._transport)
        self._chat_locks: dict[ChatId, asyncio.Lock] = {}
        self._writable_at: dict[ChatId | None, float] = {}  # By chat, and under None for the bot as a whole.
        self.bot_id: ChatId = int(token.partition(":")[0])
        self.name = ""

    async def __aenter__(self) -> "TelegramBotAPI":
        try:
            await self._bot.initialize()
        except BaseException as error:
            await self._transport.shutdown()
            if isinstance(error, errors.TelegramError):
                raise self._fatal_error(error) from None
            raise
        self.name = self._bot.username
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._bot.shutdown()

    async def updates(self, offset: int) -> list[tuple[int, ChatUpdate | None]]:
        """Wait for updates. Asking from an offset tells Telegram that all before it are dealt with."""
        kinds = ("message", "callback_query")
        try:
            updates = await _with_retries(lambda: self._bot.get_updates(offset, 100, POLL_SECONDS, kinds))
        except errors.TelegramError as error:
            raise self._fatal_error(error) from None
        return [(update.update_id, _parse_update(update)) for update in updates]

    async def wait_until_writable(self, chat: ChatId) -> None:
        await asyncio.sleep(max(0.0, self._writable_at.get(chat, 0) - time.monotonic()))

    async def show(self, address: ChatAddress, page: ChatPage, message: int | None) -> int:
        rows = [[telegram.InlineKeyboardButton(label, callback_data=data)] for label, data in page.buttons]
        options: dict[str, Any] = {"link_preview_options": _NO_PREVIEW}
        options["reply_markup"] = telegram.InlineKeyboardMarkup(rows) if rows else None
        if message is not None:
            try:
                await self._write(
                    address, lambda: self._bot.edit_message_text(page.text, address.chat, message, **options)
                )
            except ChatRefusedError as error:
                if re.search("not found|can't be edited|message_id_invalid", str(error), re.IGNORECASE):
                    return await self.show(address, page, None)
                if "not modified" not in str(error):
                    raise
            return message
        options["message_thread_id"] = address.topic
        sent = await self._write(address, lambda: self._bot.send_message(address.chat, page.text, **options))
        return sent.message_id

    async def delete(self, address: ChatAddress, message: int) -> None:
        with suppress(ChatRefusedError):  # It is gone, or more than two days old.
            await self._write(address, lambda: self._bot.delete_message(address.chat, message))

    async def show_typing(self, address: ChatAddress) -> None:
        topic = None if address.topic is None else int(address.topic)
        with suppress(errors.TelegramError):
            await self._bot.send_chat_action(address.chat, "typing", message_thread_id=topic)

    async def acknowledge(self, press: ChatButtonPress, note: str) -> None:
        text = _truncate_utf16(note, MAX_TOAST)
        with suppress(errors.TelegramError):  # A press that waited for a restart is too old for this.
            await self._bot.answer_callback_query(press.id, text or None, show_alert=bool(text))

    async def _write(self, address: ChatAddress, request: Callable[[], Awaitable[T]]) -> T:
        async def rate_limited() -> T:
            await self.wait_until_writable(address.chat)
            now = time.monotonic()
            slot = max(now, self._writable_at.get(None, 0))
            self._writable_at[None] = slot + self._rates.overall
            await asyncio.sleep(slot - now)
            try:
                return await request()
            finally:
                interval = self._rates.group if int(address.chat) < 0 else self._rates.chat
                self._writable_at[address.chat] = time.monotonic() + interval

        try:
            async with self._chat_locks.setdefault(address.chat, asyncio.Lock()):
                return await _with_retries(rate_limited)
        except errors.InvalidToken as error:
            raise self._fatal_error(error) from None
        except errors.TelegramError as error:
            raise ChatRefusedError(error.message) from None

    def _fatal_error(self, error: errors.TelegramError) -> UsageError:
        host = self._transport.host
        match error:
            case errors.InvalidToken():
                return UsageError(f"{host} does not know the bot's token. Check it with @BotFather.")
            case errors.Conflict():
                return UsageError(f"Another program, or a webhook, takes this bot's updates. Stop it. ({error})")
            case _:
                return UsageError(f"The Bot API at {host} failed ({error}). Check its URL and the network.")


class _TelegramFloodError(errors.TelegramError):
    """In place of the library's `RetryAfter`, which cannot be made without a deprecation warning."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"too many requests, for {seconds} s")
        self.seconds = seconds


async def _with_retries(request: Callable[[], Awaitable[T]]) -> T:
    """Outlasts a flood limit and a broken network. A message whose receipt was lost is sent twice."""
    backoff = 0.25
    while True:
        try:
            return await request()
        except _TelegramFloodError as flood:
            await asyncio.sleep(flood.seconds)
        except errors.NetworkError as error:
            if isinstance(error, errors.BadRequest):
                raise
            log.warning("The Bot API failed (%.200s). Trying again in %g s.", error, backoff)
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, MAX_BACKOFF)


class _TelegramTransport(BaseRequest):
    """The library and httpx both log URLs, and the token is part of each. So it is added here, out of their sight."""

    read_timeout = 15.0

    def __init__(self, token: str, url: str) -> None:
        try:
            base = URL(url)
        except ValueError:
            base = URL()
        if base.scheme not in ("http", "https") or not base.host or base.query_string or token in url:
            raise UsageError("The Bot API's URL should look like https://api.telegram.org, without the token.")
        self.host = base.host
        self._secret = token.partition(":")[2]
        self._url = base / f"bot{token}"
        self._proxy = proxy_for(base)

    async def initialize(self) -> None:
        if not hasattr(self, "_http"):
            self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=default_ssl_context()))

    async def shutdown(self) -> None:
        if hasattr(self, "_http"):
            await self._http.close()

    async def do_request(
        self, url: str, method: str, request_data: RequestData | None = None, *timeouts: Any, **options: Any
    ) -> tuple[int, bytes]:
        name = url.rpartition("/")[2]
        seconds = self.read_timeout + (POLL_SECONDS if name == "getUpdates" else 0)
        try:
            async with self._http.post(
                self._url / name,
                data=request_data.json_parameters if request_data else None,
                proxy=self._proxy,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(seconds),
            ) as response:
                # A proxy's error page may quote the URL, and a person may paste the token into the chat.
                body = (await response.read()).replace(self._secret.encode(), REDACTION_MARK.encode())
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = str(error) or "no answer in time"
            raise errors.NetworkError(reason.replace(self._secret, REDACTION_MARK)) from None
        if response.status == 429:
            with suppress(msgspec.DecodeError, LookupError, TypeError, ValueError):
                raise _TelegramFloodError(float(msgspec.json.decode(body)["parameters"]["retry_after"]))
        return response.status, body


def _parse_update(update: telegram.Update) -> ChatUpdate | None:
    if (query := update.callback_query) and query.message and query.data:
        return ChatButtonPress(query.message.chat.id, query.from_user.id, query.id, query.data)
    if not (message := update.message) or not message.from_user or message.sender_chat:
        return None
    if not (message.text or message.effective_attachment):  # Someone joined, or the like.
        return None
    keyboard = message.reply_to_message and message.reply_to_message.reply_markup
    buttons = [button for row in keyboard.inline_keyboard for button in row] if keyboard else []
    return IncomingChatMessage(
        ChatAddress(message.chat.id, message.message_thread_id if message.is_topic_message else None),
        message.from_user.id,
        message.message_id,
        message.text,
        is_private=message.chat.id == message.from_user.id,
        is_forwarded=message.forward_origin is not None,
        replied_buttons=tuple(str(button.callback_data) for button in buttons),
    )
