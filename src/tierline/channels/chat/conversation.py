"""One person's session in one chat. The chat shows its journal, whichever channel or process wrote that."""

import asyncio
import logging
from contextlib import aclosing, suppress

from tierline.channels.chat import questions
from tierline.channels.chat.bookmarks import ChatBinding, ChatBookmark, ChatBookmarkStore
from tierline.channels.chat.message_sync import ChatMessageSync
from tierline.channels.chat.renderer import ChatPost, ChatRenderer
from tierline.channels.chat.telegram.bot_api import ChatAddress, TelegramBotAPI
from tierline.channels.chat.telegram.pages import ChatPage
from tierline.channels.hub import Caller, Hub, NotFoundError
from tierline.core.errors import StoreError, UsageError
from tierline.core.results import Question, Result

log = logging.getLogger("tierline.warnings")
TYPING_SECONDS = 4.5  # Telegram shows "typing" for five.
RETRY_SECONDS = 2.0
MAX_NOTICES = 20  # That wait to be shown.


class ChatConversation:
    def __init__(
        self,
        hub: Hub,
        api: TelegramBotAPI,
        bookmarks: ChatBookmarkStore,
        seat: ChatBinding,
        caller: Caller,
        mark: ChatBookmark,
    ) -> None:
        self._hub = hub
        self._api = api
        self._bookmarks = bookmarks
        self.seat = seat
        self.caller = caller
        self.mark = mark
        self._place = ChatAddress(seat.chat, seat.topic)
        self._posts = ChatRenderer(mark.number, mark.start)
        self._board = ChatMessageSync(api, self._place, mark.messages, self.keep)
        self._notices: dict[str, ChatPost] = {}
        self._changed = asyncio.Event()
        self._keeping = asyncio.Lock()
        self._reader: asyncio.Task[None] | None = None

    @property
    def session(self) -> str:
        return self.mark.session

    async def start(self, tasks: asyncio.TaskGroup) -> None:
        """Go on from the bookmark. What the chat has seen the last of is not shown again."""
        self._tasks = tasks
        if self.mark.number:
            with suppress(UsageError):  # The session is gone, or its first message will be delivered again.
                await self._catch_up()
                self._read()
        for key, post in list(self._posts.posts.items()):
            if post.final and post.seq <= self.mark.shown and key not in self.mark.messages:
                del self._posts.posts[key]
        for key in self.mark.messages.keys() - self._posts.posts.keys():
            self._board.forget(key)
        tasks.create_task(self._show())

    async def result(self) -> Result | None:
        with suppress(NotFoundError):
            return await self._hub.result(self.caller, self.session) if self.mark.number else None
        return None

    async def send(self, text: str, message: int, result: Result | None) -> None:
        if result is None:
            await self._turn_to(message)
        await self._hub.send(self.caller, self.session, text, key=f"telegram:{message}")
        self._read()

    async def cancel(self) -> bool:
        """Returns whether there was anything to cancel."""
        result = await self.result()
        if unfinished := bool(result and result.status not in ("new", "completed", "cancelled")):
            await self._hub.cancel(self.caller, self.session)
        return unfinished

    async def leave(self) -> None:
        """End the session. The next message starts another."""
        with suppress(UsageError):  # A session that can no longer be steered must still be possible to leave.
            if await self.cancel():
                await self._catch_up()
        await self._turn_to(0)

    def was_shown(self, question: Question, before: int) -> bool:
        ids = self.mark.messages.get(question.id, [])
        return len(ids) == len(questions.question_card(question, self.mark.number).pages) and ids[-1] < before

    def notice(self, content: str | tuple[ChatPage, ...]) -> None:
        if len(self._notices) < MAX_NOTICES:
            self._notices.setdefault(f"notice {self.mark.heard} {len(self._notices)}", ChatPost(content, final=True))
            self._changed.set()

    async def keep(self) -> None:
        async with self._keeping:
            await self._bookmarks.write(self.seat, self.mark)

    async def _turn_to(self, number: int) -> None:
        """What the chat still lacks of the old session is shown as notices are: once, unless the bot stops first."""
        self._stop_reading()
        self._posts.withdraw("the conversation was left")  # A cancel may still be on its way into the journal.
        for key, post in self._posts.posts.items():
            self._notices[left := f"{self.mark.number} {key}"] = post
            self._board.rename(key, left)
        self.mark.number = number
        self.mark.start = 0
        self.mark.shown = 0
        self.mark.session = f"telegram-{self._hub.new_id(self.caller)}"  # Nobody can guess it, and take it first.
        self._posts = ChatRenderer(number, 0)
        self._changed.set()
        await self.keep()

    async def _catch_up(self) -> None:
        self._stop_reading()
        for event in await self._hub.events(self.caller, self.session, after=self._posts.seq):
            self._posts.follow(event)

    def _read(self) -> None:
        if self._reader is None or self._reader.done():
            self._reader = self._tasks.create_task(self._follow(self.session, self._posts))

    def _stop_reading(self) -> None:
        if self._reader:
            self._reader.cancel()
        self._reader = None

    async def _follow(self, session: str, posts: ChatRenderer) -> None:
        while True:
            try:
                async with aclosing(self._hub.follow(self.caller, session, after=posts.seq, until="never")) as events:
                    async for event in events:
                        posts.follow(event)
                        self._changed.set()
                return None
            except StoreError as error:
                log.warning("Session %s cannot be read just now: %s", session, error)
                await asyncio.sleep(RETRY_SECONDS)
            except UsageError as error:
                return self.notice(f"{error} Send /new to start again.")

    async def _show(self) -> None:
        loop = asyncio.get_running_loop()
        typed = -TYPING_SECONDS
        while True:
            await self._api.ready(self.seat.chat)  # First, so that what is sent is the latest.
            self._changed.clear()
            try:
                if await self._show_one():
                    continue
            except StoreError as error:
                log.warning("The bookmark of session %s cannot be stored just now: %s", self.session, error)
                await asyncio.sleep(RETRY_SECONDS)
                continue
            if self._posts.running and loop.time() >= typed + TYPING_SECONDS:
                typed = loop.time()
                await self._api.typing(self._place)
            with suppress(TimeoutError):
                async with asyncio.timeout(TYPING_SECONDS if self._posts.running else None):
                    await self._changed.wait()

    async def _show_one(self) -> bool:
        """Returns False if the chat was up to date."""
        posts = self._posts
        if change := self._board.behind(self._notices | posts.posts):
            await self._board.change(*change)
            return True
        done = [*self._notices, *(key for key, post in posts.posts.items() if post.final)]
        self._notices.clear()
        for key in done:
            posts.posts.pop(key, None)
            self._board.forget(key)
        if done:
            self.mark.start = posts.start
            self.mark.shown = posts.seq
            await self.keep()
        return False
