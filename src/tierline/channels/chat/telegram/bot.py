"""The Telegram bot. It handles updates in order, only from listed users, and the hub decides what each may do."""

import asyncio
import logging
import re
from collections.abc import Mapping
from typing import Any

from tierline.channels.chat import questions as cards
from tierline.channels.chat.bookmarks import ChatBinding, ChatBookmarkStore
from tierline.channels.chat.conversation import RETRY_SECONDS, ChatConversation
from tierline.channels.chat.telegram.bot_api import ChatButtonPress, IncomingChatMessage, TelegramBotAPI
from tierline.channels.hub import Caller, Hub
from tierline.core.errors import StoreError, TierlineError, UsageError
from tierline.core.results import Question

log = logging.getLogger("tierline.warnings")
MAX_STRANGERS = 100  # That are named in the log.
MAX_INBOX = 10  # Questions that /inbox shows at once.
HELP_TEXT = (
    "Say what you want done.\n/new starts a new conversation.\n/cancel stops the work.\n/inbox shows open questions."
)
ANSWER_ACCEPTED_TEXT = "Your answer was taken."  # A question from /inbox has no other way to show that.
_COMMAND = re.compile(r"/(\w+)(?:@(\w+))?(?:\s+|$)")


class TelegramBot:
    def __init__(self, hub: Hub, api: TelegramBotAPI, users: Mapping[int, Caller]) -> None:
        self._hub = hub
        self._api = api
        self._users = users
        self._bookmarks = ChatBookmarkStore(hub.store.notes, api.id)
        self._conversations: dict[ChatBinding, ChatConversation] = {}
        self._strangers: set[int] = set()

    async def run(self) -> None:
        """Serve until cancelled."""
        try:
            async with asyncio.TaskGroup() as self._tasks:
                for seat in await self._bookmarks.seats():
                    if seat.user in self._users:
                        await self._open(seat)
                await self._poll()
        except* TierlineError as errors:
            raise errors.exceptions[0] from None

    async def _poll(self) -> None:
        offset = 0
        while True:
            try:
                for id, update in await self._api.updates(offset):
                    if update and (caller := self._listed(update.user)):
                        await (
                            self._hear(update)
                            if isinstance(update, IncomingChatMessage)
                            else self._press(update, caller)
                        )
                    offset = id + 1
            except StoreError as error:  # The update is not confirmed, so Telegram gives it again.
                log.warning("An update has to wait: %s", error)
                await asyncio.sleep(RETRY_SECONDS)

    def _listed(self, user: int) -> Caller | None:
        if user not in self._users and user not in self._strangers and len(self._strangers) < MAX_STRANGERS:
            self._strangers.add(user)
            log.warning("Telegram user %d is not listed, and is ignored. To hear them, add: --user %d", user, user)
        return self._users.get(user)

    async def _open(self, seat: ChatBinding) -> ChatConversation:
        mark = await self._bookmarks.read(seat)
        conversation = ChatConversation(self._hub, self._api, self._bookmarks, seat, self._users[seat.user], mark)
        await conversation.start(self._tasks)
        return self._conversations.setdefault(seat, conversation)

    async def _hear(self, said: IncomingChatMessage) -> None:
        seat = ChatBinding(*said.place, said.user)
        if not (conversation := self._conversations.get(seat)):
            try:
                await self._bookmarks.add(seat)
            except UsageError as error:
                return log.warning("Chat %d is ignored. %s", seat.chat, error)
            conversation = await self._open(seat)
        if said.id <= conversation.mark.heard:
            return None
        try:
            await self._obey(conversation, said)
        except UsageError as error:
            conversation.notice(str(error))
        conversation.mark.heard = said.id
        return await conversation.keep()

    async def _obey(self, conversation: ChatConversation, said: IncomingChatMessage) -> None:
        if said.text is None:
            raise UsageError("Only text can be read here.")
        command = None if said.forwarded else _COMMAND.match(said.text)
        if command and command[2] and command[2].lower() != self._api.name.lower():
            return
        match command and command[1].lower():
            case "start" | "help":
                conversation.notice(HELP_TEXT)
            case "cancel":
                if not await conversation.cancel():
                    conversation.notice("There is nothing to cancel.")
            case "inbox":
                await self._show_inbox(conversation)
            case "new":
                await conversation.leave()
                conversation.notice("This is a new conversation.")
                if command and (goal := said.text[command.end() :]):
                    await conversation.send(goal, said.id, None)
            case _:
                await self._take(conversation, said, said.text)

    async def _show_inbox(self, conversation: ChatConversation) -> None:
        if conversation.seat.chat != conversation.seat.user:
            raise UsageError("Everyone here would read your inbox. Ask for it in a private chat.")
        waiting = await self._hub.inbox(conversation.caller)
        for session, question in waiting[:MAX_INBOX]:
            conversation.notice(cards.inbox_card(session, question).pages)
        if (more := len(waiting) - MAX_INBOX) > 0:
            conversation.notice(f"And {more:,} more. Answer these, and send /inbox again.")
        elif not waiting:
            conversation.notice("No question waits for you.")

    async def _take(self, conversation: ChatConversation, said: IncomingChatMessage, text: str) -> None:
        """Text answers the request for input that it replies to, or the only one that its writer has been shown."""
        result = await conversation.result()
        questions = result.questions if result else []
        asked = await self._find(conversation.caller, said.place.chat, said.about[0]) if said.about else None
        if not (said.about or said.forwarded) and len(questions) == 1 and conversation.was_shown(questions[0], said.id):
            asked = conversation.session, questions[0], {}
        if asked and asked[1].kind == "input":
            conversation.mark.heard = said.id  # An answer has no key. Delivered again, it would pass for a message.
            await conversation.keep()
            await self._hub.answer(conversation.caller, asked[0], asked[1].id, value=text)
            if asked[0] != conversation.session:
                conversation.notice(ANSWER_ACCEPTED_TEXT)
            return
        await conversation.send(text, said.id, result)
        if questions:
            conversation.notice("The agent will read that once its question is answered. Or send /cancel.")

    async def _press(self, pressed: ChatButtonPress, caller: Caller) -> None:
        try:
            if not (found := await self._find(caller, pressed.chat, pressed.data)):
                raise UsageError("This question is no longer open.")
            session, question, answer = found
            await self._hub.answer(caller, session, question.id, **answer)
        except UsageError as error:
            await self._api.acknowledge(pressed, str(error))
        else:
            await self._api.acknowledge(pressed, ANSWER_ACCEPTED_TEXT * pressed.data.startswith(cards.INBOX_PREFIX))

    async def _find(self, caller: Caller, chat: int, data: str) -> tuple[str, Question, dict[str, Any]] | None:
        """A client can send any data. It counts only if an open question of this chat or inbox has a button with it."""
        for session, question in await self._hub.inbox(caller) if data.startswith(cards.INBOX_PREFIX) else ():
            if answer := cards.inbox_card(session, question).answers.get(data):
                return session.session, question, answer
        for conversation in self._conversations.values():
            if (conversation.seat.chat, str(conversation.mark.number)) == (chat, cards.session_number(data)):
                result = await conversation.result()
                for question in result.questions if result else ():
                    if answer := cards.question_card(question, conversation.mark.number).answers.get(data):
                        return conversation.session, question, answer
        return None
