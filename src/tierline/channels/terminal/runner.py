"""Drives a run to its next stop, and asks its questions. However it ends, the renderer gets every event."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tierline.channels.common.format import exceeded_limit
from tierline.channels.common.mentions import ExpandedMessage
from tierline.channels.slash.dispatch import prepare_message
from tierline.channels.terminal.questions import ask_question
from tierline.channels.terminal.ui.redirect import WindowScreen
from tierline.channels.terminal.ui.window import TerminalWindow
from tierline.coding.session import CodingSession
from tierline.core.events import Event
from tierline.core.results import Answer, Question, Result
from tierline.core.store import Store
from tierline.foundation.system.concurrency import run_in_thread
from tierline.governance.budget import Budget
from tierline.orchestration.drive import drive
from tierline.orchestration.journal import read_state


class TerminalRunner:
    def __init__(self, window: TerminalWindow, coding: CodingSession, store: Store) -> None:
        self._window = window
        self._renderer = window.renderer
        self._coding = coding
        self._store = store
        self.is_steerable = False  # Whether a message that is sent at this moment is sure to be read by this run.
        self._is_asking = False
        self._may_be_behind = False  # Until a stream's first stored event shows whether others came before it.
        self._sending = asyncio.Lock()
        self._put_off: set[str] = set()  # The paths of the questions that wait until the person presses Enter.
        self._times_put_off: Counter[str] = Counter()

    async def start(self, text: str) -> None:
        self._put_off &= {one.question.path for one in self._renderer.view.questions.values()}
        message = await self._expand(text)
        await self._run(message.text, message.files)

    async def resume(self) -> None:
        self._put_off.clear()
        await self._run(budget=await self._larger_budget())

    async def steer(self, text: str) -> bool:
        """False if the run has ended meanwhile, so that the text has to begin the next."""
        async with self._sending:
            if not self.is_steerable:
                return False
            message = await self._expand(text)
            for file in message.files:
                self._warn(f"Only the name of {file.name} is sent, as a run is going on.")
            await self._coding.session.send(message.text)
            if self._is_asking:
                await self.catch_up()
            return True

    async def catch_up(self, before: int | None = None) -> None:
        """Show what was recorded while no stream was open."""
        for event in await self._coding.events(self._renderer.view.seq):
            if before is None or event.seq < before:
                self._renderer.show(event)

    async def _expand(self, text: str) -> ExpandedMessage:
        warn = partial(WindowScreen(self._window).problem, "warning")
        return await run_in_thread(partial(prepare_message, text, self._coding, warn))

    async def _run(self, goal: str | None = None, files: Sequence[Path] = (), budget: Budget | None = None) -> None:
        try:
            result = await self._drive(goal, files, budget)
            while await self._has_late_message(result):
                result = await self._drive(None, (), None)
        finally:
            self.is_steerable = False

    async def _drive(self, goal: str | None, files: Sequence[Path], budget: Budget | None) -> Result:
        self._may_be_behind = True
        return await drive(
            self._coding,
            goal,
            files=files,
            budget=budget,
            on_event=self._show,
            on_question=self._ask,
            on_refusal=lambda _, error: self._warn(str(error)),
            select=self._select,
        )

    def _select(self, questions: list[Question]) -> list[Question]:
        """One at a time, so that each diff is of the file as the calls before it have left it."""
        is_in_background = self._renderer.view.is_in_background
        blocking = [one for one in questions if not is_in_background(one.path)]
        others = [one for one in questions if one.path not in self._put_off]
        return (blocking or sorted(others, key=lambda one: self._times_put_off[one.path]))[:1]

    async def _show(self, event: Event) -> None:
        if self._may_be_behind and event.seq:
            self._may_be_behind = False
            if event.seq > self._renderer.view.seq + 1:
                await self.catch_up(before=event.seq)
        self.is_steerable = True
        self._renderer.show(event)
        self._window.app.invalidate()

    async def _ask(self, question: Question) -> Answer | None:
        self._is_asking = True
        try:
            answer = await ask_question(self._window, self._coding, question)
        finally:
            self._is_asking = False
        if answer is None:
            self._put_off.update(one.question.path for one in self._renderer.view.questions.values())
            self._times_put_off[question.path] += 1
        return answer

    async def _has_late_message(self, result: Result) -> bool:
        """Whether one was sent just as the run completed, or after it had replied."""
        async with self._sending:
            await self.catch_up()
            view = self._renderer.view
            self.is_steerable = (result.status == "completed" or view.has_replied) and bool(view.queued)
            return self.is_steerable

    async def _larger_budget(self) -> Budget | None:
        """After a limit, twice that limit. One that outlasts the run, as a day's does, stays."""
        state = await read_state(self._store, self._coding.session.id)
        if state.status != "limit" or not (name := exceeded_limit(state.result())):
            return None
        limits: dict[str, Any] = state.budget or asdict(self._coding.budget)
        used = state.usage.input_tokens + state.usage.output_tokens if name == "tokens" else 0  # It may be well past.
        return Budget(**limits | {name: limits[name] and 2 * max(limits[name], used)})

    def _warn(self, text: str) -> None:
        self._window.scrollback.problem("warning", text)
