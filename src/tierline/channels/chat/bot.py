"""`ChatBot`: handles the messages and button presses of listed users. The hub decides what each may do."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

from tierline.channels.chat.api import ChatAPI, ChatButtonPress, ChatId, ChatUpdate, IncomingChatMessage
from tierline.channels.chat.bookmarks import ChatBinding, ChatBookmarkStore
from tierline.channels.chat.conversation import ChatConversation
from tierline.channels.chat.questions import INBOX_PREFIX, inbox_card, session_tag
from tierline.channels.common.format import format_signals
from tierline.channels.hub import Caller, Hub
from tierline.core.errors import TierlineError, UsageError
from tierline.core.results import Answer, Question
from tierline.core.store import notes_of
from tierline.core.tenants import scoped_notes

log = logging.getLogger("tierline.warnings")
MAX_INBOX = 10  # Questions that /inbox shows at once.
HELP_TEXT = (
    "Say what you want done.\n/new starts a new conversation.\n/cancel stops the work.\n/inbox shows open questions."
)
ANSWER_ACCEPTED_TEXT = "Your answer was taken."  # A question from /inbox has no other way to show that.
_COMMAND = re.compile(r"/(?P<name>\w+)(?:@(?P<bot>\w+))?(?:\s+|$)")


class _AddressedAnswer(NamedTuple):
    session: str
    question: Question
    answer: Answer


class ChatBot:
    """Inside `async with bot.running()`, give `handle` each of the app's updates, in order."""

    def __init__(self, hub: Hub, api: ChatAPI, users: Mapping[ChatId, Caller]) -> None:
        self._hub = hub
        self._api = api
        self._users = users
        self._notes = notes_of(hub.store)
        self._conversations: dict[ChatBinding, ChatConversation] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep every chat up to date, also those from before a restart. It ends only by a cancellation or an error."""
        try:
            async with asyncio.TaskGroup() as self._tasks:
                for tenant in dict.fromkeys(caller.tenant for caller in self._users.values()):
                    for binding in await self._bookmarks_of(tenant).bindings():
                        if binding.user in self._users and self._users[binding.user].tenant == tenant:
                            await self._open(binding)
                yield
        except* TierlineError as errors:
            raise errors.exceptions[0] from None

    async def handle(self, update: ChatUpdate) -> None:
        """After a `StoreError`, give it the update again. A message that is delivered twice runs once."""
        if update.user not in self._users:
            return
        if isinstance(update, IncomingChatMessage):
            await self._handle_message(update)
        else:
            await self._handle_press(update)

    def _bookmarks_of(self, tenant: str | None) -> ChatBookmarkStore:
        return ChatBookmarkStore(scoped_notes(self._notes, tenant), self._api.platform, self._api.bot_id)

    async def _open(self, binding: ChatBinding) -> ChatConversation:
        caller = self._users[binding.user]
        bookmarks = self._bookmarks_of(caller.tenant)
        bookmark = await bookmarks.read(binding)
        conversation = ChatConversation(self._hub, self._api, bookmarks, binding, caller, bookmark)
        await conversation.start(self._tasks)
        return self._conversations.setdefault(binding, conversation)

    async def _handle_message(self, message: IncomingChatMessage) -> None:
        binding = ChatBinding(*message.address, message.user)
        if not (conversation := self._conversations.get(binding)):
            try:
                await self._bookmarks_of(self._users[message.user].tenant).add(binding)
            except UsageError as error:
                log.warning("Chat %s is ignored. %s", binding.chat, error)
                return
            conversation = await self._open(binding)
        if message.id <= conversation.bookmark.last_handled:
            return
        try:
            await self._dispatch(conversation, message)
        except UsageError as error:
            conversation.notify(str(error))
        conversation.bookmark.last_handled = message.id
        await conversation.save()

    async def _dispatch(self, conversation: ChatConversation, message: IncomingChatMessage) -> None:
        if message.text is None:
            raise UsageError("Only text can be read here.")
        command = None if message.is_forwarded else _COMMAND.match(message.text)
        if command and command["bot"] and command["bot"].lower() != self._api.name.lower():
            return
        match command and command["name"].lower():
            case "start" | "help":
                conversation.notify(HELP_TEXT)
            case "cancel":
                if not await conversation.cancel():
                    conversation.notify("There is nothing to cancel.")
            case "inbox":
                if not message.is_private:
                    raise UsageError("Everyone here would read your inbox. Ask for it in a private chat.")
                await self._show_inbox(conversation)
            case "new":
                await conversation.leave()
                conversation.notify("This is a new conversation.")
                if command and (goal := message.text[command.end() :]):
                    await conversation.send(goal, message.id, starts_session=True)
            case _:
                await self._handle_text(conversation, message, message.text)

    async def _show_inbox(self, conversation: ChatConversation) -> None:
        waiting = await self._hub.inbox(conversation.caller)
        for session, question in waiting[:MAX_INBOX]:
            conversation.notify(inbox_card(session, question, self._api.limits).pages)
        if (more := len(waiting) - MAX_INBOX) > 0:
            conversation.notify(f"And {more:,} more. Answer these, and send /inbox again.")
        elif not waiting:
            conversation.notify("No question waits for you.")

    async def _handle_text(self, conversation: ChatConversation, message: IncomingChatMessage, text: str) -> None:
        """Text answers the request for input that it replies to, or the only one that its writer has been shown."""
        result = await conversation.result()
        questions = conversation.blocking_questions(result) if result else []
        signals = result.waiting_for if result and conversation.is_blocked_by_signal(result) else ()
        session = conversation.session
        question = None
        if message.replied_buttons:
            if found := await self._find_button(conversation.caller, message.address.chat, message.replied_buttons[0]):
                session, question, _ = found
        elif not message.is_forwarded and len(questions) == 1 and conversation.was_shown(questions[0], message.id):
            question = questions[0]
        if question and question.kind == "input":
            # An answer has no idempotency key. Delivered again, it would pass for a message.
            conversation.bookmark.last_handled = message.id
            await conversation.save()
            await self._hub.answer(conversation.caller, session, question.id, Answer(value=text))
            if session != conversation.session:
                conversation.notify(ANSWER_ACCEPTED_TEXT)
            return
        await conversation.send(text, message.id, starts_session=result is None)
        if questions:
            conversation.notify("The agent will read that once its question is answered. Or send /cancel.")
        elif signals:
            conversation.notify(f"The agent will read that once it has {format_signals(signals)}. Or send /cancel.")

    async def _handle_press(self, press: ChatButtonPress) -> None:
        caller = self._users[press.user]
        note = ANSWER_ACCEPTED_TEXT if press.data.startswith(INBOX_PREFIX) else ""
        try:
            if not (found := await self._find_button(caller, press.chat, press.data)):
                raise UsageError("This question is no longer open.")
            await self._hub.answer(caller, found.session, found.question.id, found.answer)
        except UsageError as error:
            note = str(error)
        await self._api.acknowledge(press, note)

    async def _find_button(self, caller: Caller, chat: ChatId, data: str) -> _AddressedAnswer | None:
        """A client can send any data. It counts only if an open question of this chat or inbox has a button with it."""
        if data.startswith(INBOX_PREFIX):
            for session, question in await self._hub.inbox(caller):
                if answer := inbox_card(session, question, self._api.limits).answers.get(data):
                    return _AddressedAnswer(session.session, question, answer)
        for conversation in self._conversations.values():
            if conversation.caller.tenant != caller.tenant and not caller.is_operator:
                continue
            if conversation.binding.chat == chat and str(conversation.bookmark.tag) == session_tag(data):
                result = await conversation.result()
                for question in result.questions if result else ():
                    if answer := conversation.card(question).answers.get(data):
                        return _AddressedAnswer(conversation.session, question, answer)
        return None
