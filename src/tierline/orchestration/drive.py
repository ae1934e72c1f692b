"""`drive`: runs a session against a person, who sees its events and answers its questions."""

import asyncio
import inspect
import signal
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, Protocol, TypeVar

from tierline.core.errors import UsageError
from tierline.core.events import AnyEvent, Event, RunFinished
from tierline.core.messages import ModelBackend
from tierline.core.results import Answer, Question, Result
from tierline.core.type_variables import OutputT, OutputT_co
from tierline.foundation.files.attachments import AttachmentSources
from tierline.governance.budget import Budget
from tierline.orchestration.run_settings import given_settings

T = TypeVar("T")


class DrivableSession(Protocol[OutputT_co]):
    """The part of a `Session` that `drive` uses."""

    def stream(
        self, goal: str, *, user: str | None, roles: Sequence[str], deps: Any, files: AttachmentSources
    ) -> AsyncGenerator[Event, None]: ...
    def resume_stream(self, *, budget: Budget | None, deps: Any) -> AsyncGenerator[Event, None]: ...
    async def events(self, after: int) -> Sequence[Event]: ...
    async def result(self) -> Result[OutputT_co]: ...
    async def questions(self) -> list[Question]: ...
    async def answer(self, question: str, approve: Answer, /, *, by: str | None) -> None: ...


async def drive(
    session: DrivableSession[OutputT],
    goal: str | None = None,
    *,
    on_question: Callable[[Question], Awaitable[Answer | None] | Answer | None],
    on_event: Callable[[AnyEvent[OutputT]], object] | None = None,
    on_refusal: Callable[[Question, UsageError], object] | None = None,
    select: Callable[[list[Question]], Sequence[Question]] = list,
    by: str | None = None,
    user: str | None = None,
    roles: Sequence[str] = (),
    deps: Any = None,
    files: AttachmentSources = (),
    budget: Budget | None = None,
    tenant: str | None = None,
    model: ModelBackend | str | None = None,
) -> Result[OutputT]:
    """Run a session, put each of its questions to `on_question`, and go on until it ends or no answer comes.

    Each callback may be sync or async. The run is paused while a question is out, so `input()` will do.

    Args:
        session: From `Agent.session`.
        goal: What to do. Without one, the session's last run is resumed.
        on_question: Returns an `Answer`, or None to leave the question for later.
        on_event: Is given each event as it happens, and those that were recorded during a pause, such as answers.
        on_refusal: Is told why an answer did not count. If the question is still open, it is then asked again.
            Without this, such an answer raises `UsageError`.
        select: Of the questions at a pause, those to ask before the run goes on. By default all.
        by: Who answers, for the record. By default the user that this process runs as.
        user: With a goal, as in `Session.run`. So too `tenant`, `roles` and `files`.
        deps: Given to the run each time that it goes on. So too `model`.
        budget: As in `Session.run` or, without a goal, in `Session.resume`.

    Example:
        result = await drive(agent.session(), "Refund order 12", on_question=lambda question: Answer(approve=True))
    """
    if not hasattr(session, "resume_stream"):
        raise TypeError(f"drive takes a session, such as agent.session(), not {session!r:.60}.")
    if goal is None:
        if user or tenant or roles or files:
            raise UsageError("user, tenant, roles and files go with a goal. A resumed run keeps those that it had.")
        events = session.resume_stream(budget=budget, deps=deps, **given_settings(model=model))
    else:
        settings = given_settings(tenant=tenant, model=model, budget=budget)
        events = session.stream(goal, user=user, roles=roles, deps=deps, files=files, **settings)
    return await drive_from(
        session,
        events,
        on_question=on_question,
        on_event=on_event,
        on_refusal=on_refusal,
        select=select,
        by=by,
        deps=deps,
        model=model,
    )


async def drive_from(
    session: DrivableSession[OutputT],
    events: AsyncGenerator[Event, None],
    *,
    on_question: Callable[[Question], Awaitable[Answer | None] | Answer | None],
    on_event: Callable[[AnyEvent[OutputT]], object] | None = None,
    on_refusal: Callable[[Question, UsageError], object] | None = None,
    select: Callable[[list[Question]], Sequence[Question]] = list,
    by: str | None = None,
    deps: Any = None,
    model: ModelBackend | str | None = None,
) -> Result[OutputT]:
    """As `drive`, given the stream of the first attempt."""
    seen = 0
    while True:
        last = await _follow(session, events, on_event, seen)
        result = last.result
        assert result
        if result.status != "waiting":
            return result
        # With nothing left to wait for, an answer or a signal came just as the run paused.
        can_go_on = not (result.questions or result.wake_at or result.waiting_for)
        for position, question in enumerate(select(result.questions)):
            is_closed = position > 0 and not await _is_open(session, question)
            if is_closed or await _settle(session, question, on_question, on_refusal, by):
                can_go_on = True
        if not can_go_on:
            return result
        during_pause = await session.events(last.seq) if last.seq else []
        await _show(during_pause, on_event)
        if any(isinstance(event, RunFinished) and event.status == "cancelled" for event in during_pause):
            return await session.result()  # Someone stopped it meanwhile, and a resume would revive it.
        seen = last.seq + len(during_pause)
        events = session.resume_stream(budget=None, deps=deps, **given_settings(model=model))


async def _follow(
    session: DrivableSession, events: AsyncGenerator[Event, None], on_event: Callable[[Any], object] | None, seen: int
) -> RunFinished:
    """Read one attempt of the run. If it goes on from the event `seen`, whatever came in between is shown first."""
    async with aclosing(events):
        async for event in events:
            if seen and event.seq:
                if event.seq > seen + 1:
                    await _show((await session.events(seen))[: event.seq - seen - 1], on_event)
                seen = 0
            await _show([event], on_event)
    assert isinstance(event, RunFinished)
    return event


async def _show(events: Sequence[Event], on_event: Callable[[Any], object] | None) -> None:
    if on_event:
        for event in events:
            await _resolve(on_event(event))


async def _settle(
    session: DrivableSession,
    question: Question,
    on_question: Callable[[Question], Awaitable[Answer | None] | Answer | None],
    on_refusal: Callable[[Question, UsageError], object] | None,
    by: str | None,
) -> bool:
    """Returns whether the question is settled: by this answer, by another that came first, or by its expiry."""
    while (answer := await _resolve(_call_interruptibly(on_question, question))) is not None:
        if not isinstance(answer, Answer):
            raise TypeError(f"on_question must return None or an Answer, as Answer(approve=True), not {answer!r:.60}.")
        try:
            await session.answer(question.id, answer, by=by)
        except UsageError as error:
            is_open = not question.expired and await _is_open(session, question)
            if on_refusal:
                await _resolve(on_refusal(question, error))
            elif is_open:
                raise
            if is_open:
                continue
        return True
    return False


def _call_interruptibly(ask: Callable[[Question], T], question: Question) -> T:
    """`asyncio.run` turns Ctrl-C into a cancellation, which would not reach a callback that is blocked in `input()`."""
    handler = signal.getsignal(signal.SIGINT)
    is_asyncios = isinstance(getattr(getattr(handler, "func", None), "__self__", None), asyncio.Runner)
    if not is_asyncios or threading.current_thread() is not threading.main_thread():
        return ask(question)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return ask(question)
    finally:
        signal.signal(signal.SIGINT, handler)


async def _is_open(session: DrivableSession, question: Question) -> bool:
    return any(other.id == question.id for other in await session.questions())


async def _resolve(value: T | Awaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value
