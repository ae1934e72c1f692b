"""Calls a hub's `on_question` at least once for each question that waits.

The store says what waits, and a mark is made only after the callback has returned. So it does not matter which process
asked, and a crash at any point costs no more than a repeat.
"""

import asyncio
import contextvars
import inspect
import itertools
import logging
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tierline.channels.hub.notification import (
    QuestionCallback,
    QuestionNotification,
    build_notification,
    notification_id,
)
from tierline.channels.hub.notification_marks import NotificationMarks
from tierline.channels.hub.state_cache import SessionStateCache
from tierline.core.errors import SessionBusyError, TierlineError, UsageError, describe_error
from tierline.core.store import SessionSummary, Store
from tierline.foundation.system.concurrency import run_in_thread
from tierline.foundation.text.redaction import SecretRedactor
from tierline.orchestration.state.session_state import SessionState

SCAN_SECONDS = 0.25
FULL_SCAN_EVERY = 120  # Scans. That one also finds what a machine with a slow clock asked, far down the list.
FIRST_PAGE = 20  # Sessions. An idle hub reads no more than these between full scans.
PAGE = 500
CALLBACK_SECONDS = 30.0
FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 300.0
CLOSE_SECONDS = 5.0
SLOTS = 10  # Attempts at once for a tenant's new questions, and as many for its backlog.
SLOT_SECONDS = 1.0  # An attempt that takes longer goes on without its slot, so one that hangs keeps no other waiting.
READS_AT_ONCE = 4  # Runs need the store's connections too.
log = logging.getLogger("tierline.warnings")
_jitter = random.SystemRandom()  # It leaves the application's seeded generator alone.


class NotificationError(TierlineError):
    """A notification was not delivered."""


@dataclass
class _AskingSession:
    summary: SessionSummary  # The journal is read again only when this changes.
    is_served: bool = False
    started: set[str] = field(default_factory=set)  # The notifications that are delivered, or have a task.
    sent: set[str] = field(default_factory=set)  # Those for which the callback has returned in this process.


class QuestionNotifier:
    def __init__(self, store: Store, agents: Collection[str], callback: QuestionCallback) -> None:
        if not callable(callback):
            raise UsageError(f"on_question must be a function of one notification, not a {type(callback).__name__}.")
        self._store = store
        self._agents = agents
        self._callback = callback
        self._marks = NotificationMarks(store)
        self._state_cache = SessionStateCache(store)
        self._scanner: asyncio.Task[None] | None = None
        self._reset()

    def _reset(self) -> None:
        self._sessions: dict[str, _AskingSession] = {}
        self._tasks: dict[asyncio.Task[None], None] = {}  # In order, so that a closing always takes one course.
        self._slots: defaultdict[tuple[str | None, bool], asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, SLOTS)
        )
        self._reads = asyncio.Semaphore(READS_AT_ONCE)
        self._closing = asyncio.Event()

    def start(self) -> None:
        if not self._scanner or self._scanner.done():
            self._reset()
            self._scanner = asyncio.create_task(self._scan_until_closed(), context=contextvars.Context())

    async def close(self, seconds: float) -> None:
        """Give a moment to what is under way or was just asked. The rest is left for the next start."""
        if not (scanner := self._scanner):
            return
        self._closing.set()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(seconds, CLOSE_SECONDS)):
                    await asyncio.wait([scanner])
                    while self._tasks:
                        await asyncio.wait(self._tasks)
        finally:
            tasks = [scanner, *self._tasks]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._scanner = None

    async def _scan_until_closed(self) -> None:
        logged_error = None
        scans = 0
        while True:
            is_last = self._closing.is_set()
            try:
                await self._scan(is_full=scans % FULL_SCAN_EVERY == 0, is_backlog=scans == 0)
            except Exception as error:  # Whatever is wrong with the store, the scans must go on once it is put right.
                if logged_error != describe_error(error):
                    logged_error = describe_error(error)
                    log.warning("The questions that wait cannot be listed: %s", logged_error)
            else:
                logged_error = None
                scans += 1
            if is_last:
                return
            await self._sleep(SCAN_SECONDS)

    async def _scan(self, *, is_full: bool, is_backlog: bool) -> None:
        """The latest come first. Unless it is a full scan, it ends at a page in which nothing has changed."""
        unlisted = set(self._sessions) if is_full else set()
        before = None
        limit = FIRST_PAGE
        while page := await self._store.sessions(limit, asking=True, before=before):
            changes = [self._note_summary(summary, is_backlog) for summary in page]
            unlisted.difference_update(summary.session for summary in page)
            if len(page) < limit or not (is_full or any(changes)):
                break
            before = (page[-1].updated, page[-1].session)
            limit = PAGE
            await asyncio.sleep(0)  # SQLite never yields to the event loop.
        for session in unlisted:
            del self._sessions[session]

    def _note_summary(self, summary: SessionSummary, is_backlog: bool) -> bool:
        """Returns whether it is news."""
        session = self._sessions.get(summary.session)
        is_served = summary.agent in self._agents  # An agent can be added to a hub that runs.
        if session and session.summary == summary and session.is_served == is_served:
            return False
        session = self._sessions.setdefault(summary.session, _AskingSession(summary))
        session.summary = summary
        session.is_served = is_served
        if is_served:
            find = partial(self._find_undelivered, session, summary, is_backlog)
            self._spawn(self._retry(find, summary, is_backlog, f"The questions of session {summary.session}"))
        return True

    async def _find_undelivered(self, session: _AskingSession, summary: SessionSummary, is_backlog: bool) -> None:
        if session.summary is not summary:  # A later task has taken over.
            return
        state = await self._read_state(summary.session)
        waiting = {notification_id(state, question): question.id for question in state.questions.values()}
        for id, question in waiting.items():
            if id in session.started:
                continue
            async with self._reads:
                is_delivered = await self._marks.is_delivered(id)
            if not (is_delivered or id in session.started):
                deliver = partial(self._deliver, session, question, id)
                subject = f"Question {question} of session {summary.session}"
                self._spawn(self._retry(deliver, summary, is_backlog, subject))
            session.started.add(id)

    async def _deliver(self, session: _AskingSession, question_id: str, id: str) -> None:
        async with self._marks.claim(id):
            if id not in session.sent:
                if await self._marks.is_delivered(id):
                    return
                # Since it was found, the question may have been answered, or its session erased.
                state = await self._read_state(session.summary.session)
                question = state.questions.get(question_id)
                if question is None or question.expired or notification_id(state, question) != id:
                    return
                notification = build_notification(state, question)
                del state  # A callback may take long, and a state may be large.
                await self._call_with_timeout(notification)
                session.sent.add(id)
            await self._marks.mark_delivered(id)

    async def _read_state(self, session: str) -> SessionState:
        """An empty one, unless the session has questions and its agent is served."""
        async with self._reads:
            await asyncio.sleep(0)  # SQLite never yields to the event loop, and there may be thousands to fold.
            summary = await self._store.summary(session)
            if summary and summary.questions and summary.agent in self._agents:
                return await self._state_cache.state(session)
            return SessionState()

    async def _call_with_timeout(self, notification: QuestionNotification) -> None:
        """In a task of its own, since a callback may ignore a cancellation, or raise one."""
        call = asyncio.create_task(_run_callback(self._callback, notification))
        try:
            await asyncio.wait([call], timeout=CALLBACK_SECONDS)
            if not call.done():
                raise NotificationError(f"on_question did not return within {CALLBACK_SECONDS:g} seconds.")
        finally:
            call.cancel()
        if call.cancelled():
            raise NotificationError("on_question was cancelled.")
        if failure := call.result():
            raise NotificationError(describe_error(failure))

    async def _retry(
        self, attempt: Callable[[], Awaitable[None]], summary: SessionSummary, is_backlog: bool, subject: str
    ) -> None:
        delay = FIRST_RETRY_SECONDS
        for failures in itertools.count():
            try:
                async with _brief_slot(self._slots[summary.tenant, is_backlog or failures > 0]):
                    await attempt()
                return
            except SessionBusyError:  # Another hub is delivering it, and may yet fail or be killed.
                wait = min(delay, CALLBACK_SECONDS)
            except Exception as error:
                wait = delay
                reason = SecretRedactor(summary.tenant).redact(describe_error(error))
                log.warning("%s could not be notified. The next try is within %g s. %s", subject, wait, reason)
            await self._sleep(wait * _jitter.uniform(0.5, 1))  # Or all that failed together would come back together.
            if self._closing.is_set():
                return
            delay = min(2 * delay, LONGEST_RETRY_SECONDS)

    async def _sleep(self, seconds: float) -> None:
        """It ends early if the hub closes."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._closing.wait()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)


async def _run_callback(callback: QuestionCallback, notification: QuestionNotification) -> BaseException | None:
    """Returns what it raised. A task that raised `SystemExit` would stop the event loop."""
    call = partial(callback, notification)
    try:
        result = call() if inspect.iscoroutinefunction(callback) else await run_in_thread(call)
        if inspect.isawaitable(result):
            await result
    except (Exception, SystemExit) as error:
        return error
    return None


@asynccontextmanager
async def _brief_slot(slots: asyncio.Semaphore) -> AsyncIterator[None]:
    """Hold one of the slots, for `SLOT_SECONDS` at most."""
    await slots.acquire()
    is_held = True

    def release() -> None:
        nonlocal is_held
        if is_held:
            is_held = False
            slots.release()

    timer = asyncio.get_running_loop().call_later(SLOT_SECONDS, release)
    try:
        yield
    finally:
        timer.cancel()
        release()
