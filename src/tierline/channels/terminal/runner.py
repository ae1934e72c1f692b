"""Drives a run to its next stop, and asks its questions. However it ends, the renderer gets every event."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from functools import partial
from typing import Any

from tierline.channels.cli.output.renderer import exceeded_limit
from tierline.channels.terminal.input.mentions import ExpandedMessage, expand_mentions
from tierline.channels.terminal.questions import ask_question
from tierline.channels.terminal.ui.redirect import WindowScreen
from tierline.channels.terminal.ui.window import TerminalWindow
from tierline.coding.session import CodingSession
from tierline.core.errors import UsageError
from tierline.core.events import Event, RunFinished
from tierline.core.results import Result
from tierline.core.store import Store
from tierline.foundation.system.concurrency import run_in_thread
from tierline.governance.budget import Budget
from tierline.orchestration.journal import read_state


class TerminalRunner:
    def __init__(self, window: TerminalWindow, bench: CodingSession, store: Store) -> None:
        self._window = window
        self._transcript = window.transcript
        self._bench = bench
        self._store = store
        self.steerable = False  # Whether a message that is sent now is sure to be read by this run.
        self._streaming = False
        self._sending = asyncio.Lock()

    async def begin(self, text: str) -> None:
        message = await self._read(text)
        await self._follow(self._bench.stream(message.text, files=message.files))

    async def go_on(self) -> None:
        await self._follow(self._bench.resume_stream(budget=await self._larger_budget()))

    async def steer(self, text: str) -> bool:
        """False if the run has ended meanwhile, so that the text has to begin the next."""
        async with self._sending:
            if not self.steerable:
                return False
            message = await self._read(text)
            for file in message.files:
                self._transcript.problem("warning", f"Only the name of {file.name} is sent, as a run is going on.")
            await self._bench.session.send(message.text)
            if not self._streaming:
                await self.catch_up()
            return True

    async def catch_up(self, before: int | None = None) -> None:
        """Show what was recorded while no stream was open."""
        for event in await self._bench.session.events(self._transcript.seq):
            if before is None or event.seq < before:
                self._transcript.show(event)

    async def _read(self, text: str) -> ExpandedMessage:
        warn = partial(WindowScreen(self._window).problem, "warning")
        return await run_in_thread(partial(expand_mentions, text, self._bench.workspace, warn))

    async def _follow(self, events: AsyncGenerator[Event, None]) -> None:
        try:
            while await self._has_more(await self._watch(events)):
                events = self._bench.resume_stream()
        finally:
            self.steerable = False

    async def _watch(self, events: AsyncGenerator[Event, None]) -> Result:
        first = True
        self._streaming = True
        try:
            async with aclosing(events):
                async for event in events:
                    if first and event.seq > self._transcript.seq + 1:
                        await self.catch_up(event.seq)
                    first = first and not event.seq
                    self.steerable = True
                    self._transcript.show(event)
                    self._window.app.invalidate()
        finally:
            self._streaming = False
        assert isinstance(event, RunFinished)
        assert event.result
        return event.result

    async def _has_more(self, result: Result) -> bool:
        if result.questions and result.status == "waiting":
            # One at a time, so that each diff is of the file as the calls before it have left it.
            question = result.questions[0]
            if answer := await ask_question(self._window, self._bench, question):
                try:
                    await self._bench.answer(question.id, answer)
                except UsageError as error:  # Someone else was quicker, or the answer does not fit.
                    self._transcript.problem("warning", str(error))
            return bool(answer)
        async with self._sending:
            await self.catch_up()
            self.steerable = result.status == "completed" and bool(self._transcript.queued)
            return self.steerable

    async def _larger_budget(self) -> Budget | None:
        """After a limit, twice that limit. One that outlasts the run, as a day's does, stays."""
        state = await read_state(self._store, self._bench.session.id)
        if state.status != "limit" or not (name := exceeded_limit(state.result())):
            return None
        limits: dict[str, Any] = state.budget or asdict(self._bench.budget)
        used = state.usage.input_tokens + state.usage.output_tokens if name == "tokens" else 0  # It may be well past.
        return Budget(**limits | {name: limits[name] and 2 * max(limits[name], used)})
