"""One ACP session and its turns. They never overlap: a new prompt stops the one before, and waits for its end."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path

from acp import RequestError, schema

from tierline.channels.acp import questions
from tierline.channels.acp.editor import ACPEditor, CancelledByUserError, warning_notice
from tierline.channels.acp.renderer import ACPRenderer
from tierline.channels.acp.request_parser import EditorMCPServer
from tierline.channels.acp.tool_calls import ACPToolCall
from tierline.channels.common.format import format_wake_time
from tierline.coding.session import AlwaysAllow, CodingSession
from tierline.core.errors import TierlineError, UsageError
from tierline.core.events import Event, ModelFinished, RunFinished
from tierline.core.results import Answer, Question, Result
from tierline.foundation.system.concurrency import run_in_thread


class ACPSession:
    def __init__(
        self, bench: CodingSession, editor: ACPEditor, folder: Path, servers: list[EditorMCPServer], warnings: list[str]
    ) -> None:
        self.bench = bench
        self.folder = folder
        self.servers = servers
        self._editor = editor
        self._warnings = warnings  # Kept for the first turn: an editor drops updates for a session that it awaits.
        self._warnings += bench.notices
        self._transcript = ACPRenderer(folder, bench.model.window)
        self._turn = asyncio.Lock()
        self._stop = asyncio.Event()  # The latest turn's.
        self._awaited: Question | None = None  # The question that the next prompt answers.
        self._picking_up: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return self._turn.locked()

    async def prompt(self, text: str, files: Sequence[bytes]) -> schema.PromptResponse:
        return await self._take(partial(self._reply, text, files), self._supersede())

    def cancel(self) -> None:
        self._stop.set()

    async def replay(self) -> None:
        """Show the whole session, and then ask again whatever it was left asking."""
        transcript = ACPRenderer(self.folder, self.bench.model.window)
        events = await self.bench.session.events()
        for event in events:
            await self._editor.show(transcript.replay(event))
        if self.busy or not events:
            return
        self._transcript = transcript
        self._awaited = None
        result = await self.bench.session.result()
        if result.status == "running":
            await self._editor.show(
                [warning_notice("Another process is running this session. Load it again afterwards.")]
            )
        elif result.questions and not self.busy:
            self._picking_up = asyncio.create_task(self._pick_up(result, asyncio.current_task(), self._supersede()))
        elif result.status == "interrupted":
            await self._editor.show(card.finished("Interrupted.", ok=False) for card in transcript.cards.values())
            await self._editor.show([warning_notice("The last turn was interrupted. Send a message to go on.")])

    async def close(self) -> None:
        """End its turn, its background processes and its servers."""
        self.cancel()
        async with self._turn:
            await self.bench.close()

    async def leave(self) -> None:
        """Stop working without withdrawing a question."""
        if self._picking_up and self._picking_up.cancel():
            await asyncio.wait([self._picking_up])

    def _supersede(self) -> asyncio.Event:
        self.cancel()
        self._stop = asyncio.Event()
        return self._stop

    async def _pick_up(self, result: Result, loading: asyncio.Task[object] | None, stop: asyncio.Event) -> None:
        """A turn that no prompt waits for, so its errors have to be shown."""
        await asyncio.wait(filter(None, [loading]))
        with suppress(ConnectionError):
            try:
                await self._take(partial(self._settle, result), stop)
            except (TierlineError, RequestError) as error:
                await self._editor.show([warning_notice(str(error))])

    async def _take(self, work: Callable[[], Awaitable[Result]], stop: asyncio.Event) -> schema.PromptResponse:
        async with self._turn:
            if stop.is_set():
                return schema.PromptResponse(stop_reason="cancelled")
            task = asyncio.ensure_future(work())
            stopped = asyncio.create_task(stop.wait())
            try:
                await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
            finally:
                stopped.cancel()
                if task.cancel():
                    await asyncio.wait([task])
                error = None if task.cancelled() else task.exception()
            if stop.is_set() or isinstance(error, CancelledByUserError):
                await self._withdraw()
                return schema.PromptResponse(stop_reason="cancelled")
            return await self._ending(task.result())

    async def _withdraw(self) -> None:
        """End a run that was stopped while it waited, and show how the stop left each call."""
        session = self.bench.session
        self._awaited = None
        with suppress(UsageError):  # It was stopped before anything was recorded.
            if (await session.result()).status in ("waiting", "interrupted"):
                await session.cancel()
        for event in await session.events(after=self._transcript.seq):
            await self._editor.show(self._transcript.follow(event))

    async def _reply(self, text: str, files: Sequence[bytes]) -> Result:
        await self._show_warnings()
        if not (self._awaited and self._awaited in await self.bench.session.questions()):
            self._awaited = None
            return await self._settle(await self._follow(self.bench.stream(text, files=files)))
        if files:
            raise UsageError("This message answers a question, which takes only text. Send it without attachments.")
        question = self._awaited
        self._awaited = None
        if not await self._inquire(question, Answer(value=text)):
            return await self.bench.session.result()
        return await self._settle(await self._follow(self.bench.resume_stream()))

    async def _settle(self, result: Result) -> Result:
        """Ask and go on until the run has ended, or the person has to type."""
        await self._show_warnings()
        while result.status in ("waiting", "interrupted") and result.questions:
            # One for each agent. Its next is asked once this call has run, against the files as they are then.
            firsts = {question.path.rpartition("/")[0]: question for question in reversed(result.questions)}
            for question in reversed(firsts.values()):
                if question.kind == "input":
                    if not await self._inquire(question):
                        return result
                elif await self._approve(question):
                    break  # The new rule may cover the others.
            result = await self._follow(self.bench.resume_stream())
        return result

    async def _approve(self, question: Question) -> bool:
        """Returns whether the answer was "always"."""
        card = self._card(question)
        card.arguments, card.changes = question.arguments, await run_in_thread(partial(self.bench.preview, question))
        answer = await questions.ask_for_approval(self._editor, question, card, self.bench.always_rules(question))
        if problem := await self._answer(question, answer):
            raise TierlineError(problem)
        return isinstance(answer, AlwaysAllow)

    async def _inquire(self, question: Question, answer: Answer | None = None) -> bool:
        """Returns whether the question is settled. If it is not, the next prompt is its answer."""
        problem = ""
        while answer := answer or await questions.ask_for_input(self._editor, question, self._card(question), problem):
            if not (problem := await self._answer(question, answer)):
                return True
            answer = None
        self._awaited = question
        return False

    async def _answer(self, question: Question, answer: Answer) -> str:
        """Returns why the question is still open, if it is. Someone else may have settled it in the meantime."""
        try:
            await self.bench.answer(question.id, answer)
        except UsageError as error:
            if question in await self.bench.session.questions():
                return str(error)
            await self._editor.show([warning_notice(str(error))])
        return ""

    def _card(self, question: Question) -> ACPToolCall:
        known = self._transcript.card_of(question.path)
        return known or ACPToolCall(question.path, question.tool, question.arguments, self.folder)

    async def _follow(self, events: AsyncGenerator[Event, None]) -> Result:
        async with aclosing(events):
            async for event in events:
                await self._editor.show(self._transcript.follow(event))
                if isinstance(event, ModelFinished):
                    await self._preview(event)
        assert isinstance(event, RunFinished)
        assert event.result
        return event.result

    async def _preview(self, event: ModelFinished) -> None:
        """A run waits for its reader after each reply, so the files are still as its calls will find them."""
        if workspace := self.bench.workspace:
            for number, call in enumerate(event.reply.tool_calls):
                if changes := await run_in_thread(partial(workspace.preview, call.name, call.arguments)):
                    self._transcript.previews[f"{event.path}/call{number}"] = changes

    async def _show_warnings(self) -> None:
        texts = list(dict.fromkeys(self._warnings))
        self._warnings.clear()
        await self._editor.show(map(warning_notice, texts))

    async def _ending(self, result: Result) -> schema.PromptResponse:
        error = result.error or ""
        usage = result.usage
        reason: schema.StopReason = "cancelled" if result.status == "cancelled" else "end_turn"
        if result.status == "limit":
            reason = "max_tokens" if result.cause == "tokens" else "max_turn_requests"
            await self._editor.show([warning_notice(f"{error.partition(' Resume it')[0]} Send a message to go on.")])
        elif result.status == "waiting" and result.wake_at and not result.questions:
            advice = f"{format_wake_time(result.wake_at)}. Then run `tierline resume {result.session}`."
            await self._editor.show([warning_notice(advice)])
        elif result.status == "failed":
            if not (result.cause == "refusal" or self._transcript.reply.stop == "length"):
                raise TierlineError(error)
            reason = "refusal" if result.cause == "refusal" else "max_tokens"
            await self._editor.show([warning_notice(error)])
        spent = schema.Usage(
            total_tokens=usage.input_tokens + usage.output_tokens,
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            thought_tokens=usage.reasoning_tokens,
            cached_read_tokens=usage.cache_read_tokens,
            cached_write_tokens=usage.cache_write_tokens,
        )
        return schema.PromptResponse(stop_reason=reason, usage=spent)
