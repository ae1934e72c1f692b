"""One person's session in one chat. The chat shows its journal, whichever channel or process wrote that.

Its messages are brought up to date one request at a time, so rapid changes never queue up.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

from tierline.channels.chat.api import ChatAddress, ChatAPI, ChatPage, ChatRefusedError
from tierline.channels.chat.bookmarks import ChatBinding, ChatBookmark, ChatBookmarkStore
from tierline.channels.chat.questions import ChatQuestionCard, question_card
from tierline.channels.chat.renderer import ChatPost, ChatRenderer
from tierline.channels.hub import Caller, Hub
from tierline.core.errors import NotFoundError, StoreError, UsageError
from tierline.core.results import Question, Result
from tierline.orchestration.views.question_view import QuestionView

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


RETRY_SECONDS = 2.0
MAX_NOTICES = 20  # That wait to be shown.


class ChatConversation:
    def __init__(
        self,
        hub: Hub,
        api: ChatAPI,
        bookmarks: ChatBookmarkStore,
        binding: ChatBinding,
        caller: Caller,
        bookmark: ChatBookmark,
    ) -> None:
        self._hub = hub
        self._api = api
        self._bookmarks = bookmarks
        self.binding = binding
        self.caller = caller
        self.bookmark = bookmark
        self._address = ChatAddress(binding.chat, binding.topic)
        self._renderer = ChatRenderer(api.limits, bookmark.tag, bookmark.start)
        self._sync = ChatMessageSync(api, self._address, bookmark.messages, self.save)
        self._notices: dict[str, ChatPost] = {}
        self._changed = asyncio.Event()
        self._save_lock = asyncio.Lock()
        self._reader: asyncio.Task[None] | None = None

    @property
    def session(self) -> str:
        return self.bookmark.session

    async def start(self, tasks: asyncio.TaskGroup) -> None:
        """Go on from the bookmark. What the chat has seen the last of is not shown again."""
        self._tasks = tasks
        if self.bookmark.tag:
            with suppress(UsageError):  # The session is gone, or its first message will be delivered again.
                await self._catch_up()
                self._start_reading()
        posts = self._renderer.posts
        for key, post in list(posts.items()):
            if post.is_final and post.seq <= self.bookmark.shown and key not in self.bookmark.messages:
                del posts[key]
        for key in self.bookmark.messages.keys() - posts.keys():
            self._sync.forget(key)
        tasks.create_task(self._write_to_chat())

    async def result(self) -> Result | None:
        """None while there is no session."""
        with suppress(NotFoundError):
            return await self._hub.result(self.caller, self.session) if self.bookmark.tag else None
        return None

    async def send(self, text: str, message_id: int, *, starts_session: bool) -> None:
        if starts_session:
            await self._switch_session(message_id)
        await self._hub.send(self.caller, self.session, text, key=f"{self._api.platform}:{message_id}")
        self._start_reading()

    async def cancel(self) -> bool:
        """Returns whether there was anything to cancel."""
        result = await self.result()
        if not result:
            return False
        has_background_calls = result.questions or result.waiting_for  # They can outlast a cancelled run.
        if result.status in ("new", "completed", "cancelled") and not has_background_calls:
            return False
        await self._hub.cancel(self.caller, self.session)
        return True

    async def leave(self) -> None:
        """End the session. The next message starts another."""
        with suppress(UsageError):  # A session that takes no more commands must still be possible to leave.
            if await self.cancel():
                await self._catch_up()
        await self._switch_session(0)

    def blocking_questions(self, result: Result) -> list[Question]:
        """Those that keep the agent from reading a message. A background call's do not."""
        return [question for question in result.questions if not self._renderer.is_in_background(question)]

    def is_blocked_by_signal(self, result: Result) -> bool:
        return result.status == "waiting" and bool(result.waiting_for) and not self._renderer.has_replied

    def card(self, question: Question) -> ChatQuestionCard:
        return question_card(QuestionView(question), self._api.limits, self.bookmark.tag)

    def was_shown(self, question: Question, before: int) -> bool:
        ids = self.bookmark.messages.get(question.id, [])
        return len(ids) == len(self.card(question).pages) and ids[-1] < before

    def notify(self, content: str | tuple[ChatPage, ...]) -> None:
        if len(self._notices) < MAX_NOTICES:
            key = f"notice {self.bookmark.last_handled} {len(self._notices)}"
            self._notices.setdefault(key, ChatPost(content, is_final=True))
            self._changed.set()

    async def save(self) -> None:
        async with self._save_lock:
            await self._bookmarks.write(self.binding, self.bookmark)

    async def _switch_session(self, tag: int) -> None:
        """What the chat still lacks of the old session is shown as notices are: once, unless the bot stops first."""
        self._stop_reading()
        # A cancel may still be on its way into the journal.
        self._renderer.withdraw_questions("the conversation was left")
        for key, post in self._renderer.posts.items():
            notice_key = f"{self.bookmark.tag} {key}"
            self._notices[notice_key] = post
            self._sync.rename(key, notice_key)
        self.bookmark.tag = tag
        self.bookmark.start = 0
        self.bookmark.shown = 0
        # Random, so that nobody can guess it and take it first.
        self.bookmark.session = f"{self._api.platform}-{self._hub.new_id(self.caller)}"
        self._renderer = ChatRenderer(self._api.limits, tag)
        self._changed.set()
        await self.save()

    async def _catch_up(self) -> None:
        self._stop_reading()
        for event in await self._hub.events(self.caller, self.session, after=self._renderer.seq):
            self._renderer.apply(event)

    def _start_reading(self) -> None:
        if self._reader is None or self._reader.done():
            self._reader = self._tasks.create_task(self._read_session(self.session, self._renderer))

    def _stop_reading(self) -> None:
        if self._reader:
            self._reader.cancel()
        self._reader = None

    async def _read_session(self, session: str, renderer: ChatRenderer) -> None:
        while True:
            try:
                async with aclosing(self._hub.follow(self.caller, session, renderer.seq, until="never")) as events:
                    async for event in events:
                        renderer.apply(event)
                        self._changed.set()
                return
            except StoreError as error:
                log.warning("Session %s cannot be read just now: %s", session, error)
                await asyncio.sleep(RETRY_SECONDS)
            except UsageError as error:
                self.notify(f"{error} Send /new to start again.")
                return

    async def _write_to_chat(self) -> None:
        loop = asyncio.get_running_loop()
        typing_seconds = self._api.limits.typing_seconds
        typing_until = 0.0
        while True:
            await self._api.wait_until_writable(self.binding.chat)  # First, so that what is sent is the latest.
            self._changed.clear()
            try:
                if await self._sync.sync_one(self._notices | self._renderer.posts):
                    continue
                await self._forget_final_posts()
            except StoreError as error:
                log.warning("The bookmark of session %s cannot be stored just now: %s", self.session, error)
                await asyncio.sleep(RETRY_SECONDS)
                continue
            if self._renderer.is_running and loop.time() >= typing_until:
                typing_until = loop.time() + typing_seconds
                await self._api.show_typing(self._address)
            with suppress(TimeoutError):
                async with asyncio.timeout(typing_seconds if self._renderer.is_running else None):
                    await self._changed.wait()

    async def _forget_final_posts(self) -> None:
        """For when the chat is up to date."""
        renderer = self._renderer
        final = [*self._notices, *(key for key, post in renderer.posts.items() if post.is_final)]
        self._notices.clear()
        for key in final:
            renderer.posts.pop(key, None)
            self._sync.forget(key)
        if final:
            self.bookmark.start = renderer.start
            self.bookmark.shown = renderer.seq
            await self.save()
