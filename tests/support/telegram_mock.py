"""The part of Telegram's Bot API that a text bot uses, on loopback, as its documentation describes it.

Text is 1 to 4,096 UTF-16 units and is trimmed. A button's data is 1 to 64 bytes. An update is given again until a later
offset confirms it. Writing to a chat too soon gets a 429. The rates are scaled down, so that tests need not wait.
"""

import asyncio
import itertools
import json
import time
from contextlib import suppress

from aiohttp import web

from tests.support.shop import until

TOKEN = "7000000001:AAH-loopback_only_0123456789abcdefgh"
BOT = {"id": 7000000001, "is_bot": True, "first_name": "Shop", "username": "shop_bot"}


class RefusalError(Exception):
    def __init__(self, status, description, **parameters):
        self.status = status
        self.body = {"ok": False, "error_code": status, "description": description}
        self.body |= {"parameters": parameters} if parameters else {}


def units(text):
    return len(text.encode("utf-16-le")) // 2


def person(id):
    return {"id": id, "is_bot": False, "first_name": "Someone", "username": "manager"}


class MockTelegram:
    def __init__(self, chat_seconds=0.005, group_seconds=0.015):
        self.seconds = {"private": chat_seconds, "supergroup": group_seconds}
        self.messages = {}  # The bot's, by chat and id.
        self.requests, self.refusals, self.toasts = [], [], {}
        self.faults = {}  # By method, the refusals to give first.
        self.updates, self.offset = [], 0
        self._ids, self._update_ids = itertools.count(1), itertools.count(100)
        self._free, self._news = {}, asyncio.Event()

    async def __aenter__(self):
        app = web.Application()
        app.router.add_post("/bot{token}/{method}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        self._news.set()
        await self._runner.cleanup()

    def say(self, user, text, chat=None, **more):
        message = self._message(chat or user, person(user)) | ({"text": text} if text else {}) | more
        return self.deliver({"message": message})

    def press(self, user, message, label=None, data=None):
        data = data or next(button["callback_data"] for button in buttons(message) if button["text"] == label)
        query = {"id": str(next(self._ids)), "from": person(user), "chat_instance": "1", "data": data}
        self.deliver({"callback_query": query | {"message": message}})
        return query["id"]

    async def toast(self, press):
        await until(lambda: press in self.toasts)
        return self.toasts[press]

    def deliver(self, update):
        self.updates.append(json.loads(json.dumps(update | {"update_id": next(self._update_ids)})))
        self._news.set()
        return update

    async def taken(self):
        await until(lambda: not self.updates or self.offset > self.updates[-1]["update_id"])

    def texts(self, chat):
        return [message["text"] for (where, _), message in self.messages.items() if where == chat]

    async def shows(self, chat, text):
        """Wait for a message that has the text, and return it as it is now."""

        def found():
            return [m for (where, _), m in self.messages.items() if where == chat and text in m["text"]]

        try:
            await until(found)
        except TimeoutError:
            raise AssertionError(f"{text!r} is not among {self.texts(chat)!r:.2000}") from None
        return dict(found()[-1])

    def _message(self, chat, sender):
        kind = "private" if chat > 0 else "supergroup"
        return {"message_id": next(self._ids), "date": int(time.time()), "chat": {"id": chat, "type": kind}} | {
            "from": sender
        }

    async def _handle(self, request):
        method, given = request.match_info["method"], dict(await request.post())
        self.requests.append((method, given))
        try:
            if request.match_info["token"] != TOKEN:
                raise RefusalError(401, "Unauthorized")
            if self.faults.get(method):
                raise self._flood(given, self.faults[method].pop(0))
            result = await getattr(self, f"_{method}")(given)
        except RefusalError as refusal:
            self.refusals.append(refusal.body["description"])
            return web.json_response(refusal.body, status=refusal.status)
        return web.json_response({"ok": True, "result": result})

    def _flood(self, given, refusal):
        if refusal.status == 429:
            self._free[int(given["chat_id"])] = time.monotonic() + refusal.body["parameters"]["retry_after"]
        return refusal

    def _spend(self, given):
        chat = int(given["chat_id"])
        if time.monotonic() < self._free.get(chat, 0):
            raise RefusalError(429, "Too Many Requests: retry after 1", retry_after=1)
        self._free[chat] = time.monotonic() + self.seconds["private" if chat > 0 else "supergroup"]
        return chat

    def _content(self, given):
        content = {"text": given.get("text", "").strip()}
        if not content["text"]:
            raise RefusalError(400, "Bad Request: message text is empty")
        if units(content["text"]) > 4096:
            raise RefusalError(400, "Bad Request: message is too long")
        if "reply_markup" in given:
            content["reply_markup"] = json.loads(given["reply_markup"])
            if not all(1 <= len(button["callback_data"].encode()) <= 64 for button in buttons(content)):
                raise RefusalError(400, "Bad Request: BUTTON_DATA_INVALID")
        return content

    async def _getMe(self, given):
        return BOT

    async def _getUpdates(self, given):
        self.offset = max(self.offset, int(given.get("offset", 0)))
        self.updates = [update for update in self.updates if update["update_id"] >= self.offset]
        if not self.updates:
            self._news.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), int(given.get("timeout", 0)))
        return self.updates[: int(given.get("limit", 100))]

    async def _sendMessage(self, given):
        content, chat = self._content(given), self._spend(given)
        message = self._message(chat, BOT) | content
        message |= {"message_thread_id": int(given["message_thread_id"])} if "message_thread_id" in given else {}
        self.messages[chat, message["message_id"]] = message
        return message

    async def _editMessageText(self, given):
        content, chat = self._content(given), self._spend(given)
        if not (message := self.messages.get((chat, int(given["message_id"])))):
            raise RefusalError(400, "Bad Request: message to edit not found")
        if content == {name: message[name] for name in ("text", "reply_markup") if name in message}:
            raise RefusalError(400, "Bad Request: message is not modified: specified new message content is the same")
        message.pop("reply_markup", None)
        message.update(content)
        return message

    async def _deleteMessage(self, given):
        if not self.messages.pop((self._spend(given), int(given["message_id"])), None):
            raise RefusalError(400, "Bad Request: message to delete not found")
        return True

    async def _sendChatAction(self, given):
        return True

    async def _answerCallbackQuery(self, given):
        if units(given.get("text", "")) > 200:
            raise RefusalError(400, "Bad Request: MESSAGE_TOO_LONG")
        self.toasts[given["callback_query_id"]] = given.get("text", "")
        return True


def buttons(message):
    return [button for row in message.get("reply_markup", {}).get("inline_keyboard", ()) for button in row]


def labels(message):
    return [button["text"] for button in buttons(message)]
