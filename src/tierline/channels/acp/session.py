"""One ACP session and its turns. They never overlap: a new prompt stops the one before, and waits for its end."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from acp import RequestError, schema

from tierline.channels.acp.commands import ACPCommandHost
from tierline.channels.acp.editor import ACPEditor, CancelledByUserError, message_chunk
from tierline.channels.acp.questions import QuestionPutOffError, ask_for_approval, ask_for_input
from tierline.channels.acp.renderer import ACPRenderer
from tierline.channels.acp.request_parser import EditorMCPServer
from tierline.channels.common.format import exceeded_limit, format_wait
from tierline.channels.common.markdown_text import escape_markdown
from tierline.channels.slash.dispatch import ParsedCommand, is_prompt_command, parse_command, prepare_message
from tierline.channels.slash.plan_approval import is_plan_ready
from tierline.coding.partial_reply import with_partial_replies
from tierline.coding.session import CodingSession
from tierline.core.errors import TierlineError, UsageError
from tierline.core.event_path import EventPath
from tierline.core.events import Event, ModelFinished, RunFinished
from tierline.core.files import File
from tierline.core.results import Answer, Question, Result
from tierline.core.store import Store
from tierline.foundation.system.concurrency import run_in_thread
from tierline.orchestration.drive import drive
from tierline.orchestration.journal import read_state
from tierline.orchestration.views.question_view import QuestionView


class ACPSession:
    def __init__(
        self,
        coding: CodingSession,
        store: Store,
        editor: ACPEditor,
        folder: Path,
        servers: list[EditorMCPServer],
        warnings: list[str],
    ) -> None:
        self.coding = coding
        self.folder = folder
        self.servers = servers
        self._store = store
        self._editor = editor
        self._warnings = warnings  # Kept for the first turn: an editor drops updates for a session that it awaits.
        self._warnings += coding.notices
        self._renderer = ACPRenderer(folder, coding.model.window)
        self._commands = ACPCommandHost(coding, store, editor)
        self._turn = asyncio.Lock()
        self._stop = asyncio.Event()  # The latest turn's.
        self._awaited: Question | None = None  # The question that the next prompt answers.
        self._refusals: dict[str, str] = {}  # By question, why its last answer did not count.
        self._background_turn: asyncio.Task[None] | None = None
        self._announcement: asyncio.Task[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._turn.locked()

    async def prompt(self, text: str, files: Sequence[File]) -> schema.PromptResponse:
        return await self._run_turn(partial(self._handle_prompt, text, files), self._supersede())

    def announce_commands(self) -> None:
        """Once the current request has been answered, since an editor drops updates for a session that it awaits."""

        async def announce(request: asyncio.Task[object] | None) -> None:
            await asyncio.wait(filter(None, [request]))
            with suppress(ConnectionError):
                await self._commands.announce(self._warnings.append)

        self._announcement = asyncio.create_task(announce(asyncio.current_task()))

    def cancel(self) -> None:
        self._stop.set()

    async def replay(self) -> None:
        """Show the whole session, and then ask again whatever it was left asking."""
        renderer = ACPRenderer(self.folder, self.coding.model.window)
        events = await self.coding.events()
        for event in with_partial_replies(events):
            await self._editor.show(renderer.render(event, replay=True))
        if self.is_busy or not events:
            return
        self._renderer = renderer
        self._awaited = None
        result = await self.coding.session.result()
        if result.status == "running":
            await self._editor.warn("Another process is running this session. Load it again afterwards.")
        elif result.questions and not self.is_busy:
            turn = self._run_background_turn(result, asyncio.current_task(), self._supersede())
            self._background_turn = asyncio.create_task(turn)
        elif result.status == "interrupted":
            await self._editor.show(call.finished("Interrupted.", ok=False) for call in renderer.open_calls.values())
            await self._editor.warn("The last turn was interrupted. Send a message to go on.")

    async def close(self) -> None:
        """End its turn, its background processes and its servers."""
        self.cancel()
        async with self._turn:
            await self.coding.close()

    async def detach(self) -> None:
        """Stop working without withdrawing a question."""
        if self._background_turn and self._background_turn.cancel():
            await asyncio.wait([self._background_turn])

    def _supersede(self) -> asyncio.Event:
        self.cancel()
        self._stop = asyncio.Event()
        return self._stop

    async def _run_background_turn(
        self, result: Result, loading: asyncio.Task[object] | None, stop: asyncio.Event
    ) -> None:
        """No prompt waits for this turn, so its errors have to be shown."""
        await asyncio.wait(filter(None, [loading]))
        with suppress(ConnectionError):
            try:
                await self._run_turn(partial(self._ask_again, result), stop)
            except (TierlineError, RequestError) as error:
                await self._editor.warn(str(error))

    async def _run_turn(
        self, work: Callable[[], Awaitable[Result | None]], stop: asyncio.Event
    ) -> schema.PromptResponse:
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
                await self._cancel_run()
                return schema.PromptResponse(stop_reason="cancelled")
            result = task.result()
            return await self._respond(result) if result else schema.PromptResponse(stop_reason="end_turn")

    async def _cancel_run(self) -> None:
        """End a run that was stopped while it waited, unless it has replied. Show how the stop left each call."""
        session = self.coding.session
        self._awaited = None
        with suppress(UsageError):  # It was stopped before anything was recorded.
            is_stopped = (await session.result()).status in ("waiting", "interrupted")
            if is_stopped and not (await read_state(self._store, session.id)).has_replied:
                await self.coding.interrupt()
        for event in await session.events(after=self._renderer.view.seq):
            await self._editor.show(self._renderer.render(event))

    async def _handle_prompt(self, text: str, files: Sequence[File]) -> Result | None:
        try:
            parsed = parse_command(text, self.coding)
        except UsageError as error:
            if self._awaited:  # An answer may begin with a slash.
                return await self._handle_message(text, files)
            if len(text.split()) == 1 and not files:
                await self._editor.show([message_chunk(escape_markdown(str(error)))])
                return None
            # An editor cannot hand a message back, and this may be one, such as "/users returns a 500".
            await self._editor.warn(f"{error} The message is sent as it is.")
            return await self._handle_message(text, files)
        return await (self._handle_command(parsed) if parsed else self._handle_message(text, files))

    async def _handle_command(self, parsed: ParsedCommand) -> Result | None:
        await self._show_warnings()
        goal = await self._commands.run(parsed)
        self._renderer.context_window = self.coding.model.window  # It may be another model now.
        for event in await self.coding.events(self._renderer.view.seq):
            self._renderer.render(event)  # A compaction's own words are not for the person.
        if not goal:
            return None
        self._awaited = None
        return await self._drive(goal)

    async def _handle_message(self, text: str, files: Sequence[File]) -> Result:
        await self._show_warnings()
        question = self._awaited
        if not (question and question in await self.coding.questions()):
            self._awaited = None
            if not is_prompt_command(text, self.coding):  # The editor attaches what its own user mentions.
                return await self._drive(text, files)
            message = await run_in_thread(partial(prepare_message, text, self.coding, self._warnings.append))
            return await self._drive(message.text, [*files, *message.files])
        if files:
            raise UsageError("This message answers a question, which takes only text. Send it without attachments.")
        self._awaited = None
        return await self._answer_and_resume(question, Answer(value=text))

    async def _ask_again(self, result: Result) -> Result:
        """Loading a session runs nothing until the person has answered."""
        await self._show_warnings()
        question = result.questions[0]
        if result.status in ("waiting", "interrupted") and (answer := await self._ask(question)):
            return await self._answer_and_resume(question, answer)
        return result

    async def _answer_and_resume(self, question: Question, answer: Answer) -> Result:
        try:
            await self.coding.answer(question.id, answer)
        except UsageError as error:
            await self._on_refusal(question, error)
        return await self._drive()

    async def _drive(self, goal: str | None = None, files: Sequence[File | Path] = ()) -> Result:
        """Run until the end, or until the person has to type an answer. A plan that they approve is carried out."""
        result = await self._drive_run(goal, files)
        if is_plan_ready(self.coding, result) and (
            approval := await self._commands.offer_plan(self._renderer.view.seq)
        ):
            return await self._drive_run(approval, ())
        return result

    async def _drive_run(self, goal: str | None, files: Sequence[File | Path]) -> Result:
        return await drive(
            self.coding,
            goal,
            files=files,
            on_event=self._show,
            on_question=self._ask,
            on_refusal=self._on_refusal,
            select=_first_of_each_turn,
        )

    async def _show(self, event: Event) -> None:
        await self._editor.show(self._renderer.render(event))
        if isinstance(event, ModelFinished):
            await self._preview_calls(event)
        elif isinstance(event, RunFinished):
            await self._show_warnings()

    async def _ask(self, question: Question) -> Answer | None:
        if self._awaited:
            return None
        with suppress(QuestionPutOffError):
            return await self._ask_editor(question, self._renderer.view.is_in_background(question.path))
        return None

    async def _ask_editor(self, question: Question, can_wait: bool) -> Answer | None:
        view = QuestionView(question)
        call = self._renderer.call_for(question)
        if question.kind == "approval":
            call.arguments = question.arguments
            call.changes = await run_in_thread(partial(self.coding.preview, question))
            return await ask_for_approval(self._editor, view, call, self.coding.rule_offer(question), can_wait=can_wait)
        answer = await ask_for_input(self._editor, view, call, self._refusals.pop(question.id, ""), can_wait=can_wait)
        if not answer:
            self._awaited = question
        return answer

    async def _on_refusal(self, question: Question, error: UsageError) -> None:
        if question not in await self.coding.questions():  # Someone else has settled it.
            await self._editor.warn(str(error))
        elif question.kind == "approval":
            raise TierlineError(str(error))
        else:
            self._refusals[question.id] = str(error)

    async def _preview_calls(self, event: ModelFinished) -> None:
        """A run waits for its reader after each reply, so the files are still as its calls will find them."""
        if workspace := self.coding.workspace:
            for position, call in enumerate(event.reply.tool_calls):
                if changes := await run_in_thread(partial(workspace.preview, call.name, call.arguments)):
                    self._renderer.previews[EventPath(event.path).call(position)] = changes

    async def _show_warnings(self) -> None:
        texts = list(dict.fromkeys(self._warnings))
        self._warnings.clear()
        for text in texts:
            await self._editor.warn(text)

    async def _respond(self, result: Result) -> schema.PromptResponse:
        reason: schema.StopReason = "cancelled" if result.status == "cancelled" else "end_turn"
        if result.status == "limit":
            reason = "max_tokens" if result.cause == "tokens" else "max_turn_requests"
            await self._editor.warn(f"{await self._describe_limit(result)} Send a message to go on.")
        elif result.status == "waiting" and (result.waiting_for or (result.wake_at and not result.questions)):
            wait = format_wait(result.waiting_for, result.wake_at)
            await self._editor.warn(f"{wait}. Then run `tierline resume {result.session}`.")
        elif result.status == "failed":
            if not (result.cause == "refusal" or self._renderer.is_reply_truncated):
                raise TierlineError(result.error or "")
            reason = "refusal" if result.cause == "refusal" else "max_tokens"
            await self._editor.warn(result.error or "")
        usage = schema.Usage(
            total_tokens=result.usage.input_tokens + result.usage.output_tokens,
            input_tokens=result.usage.input_tokens,
            output_tokens=result.usage.output_tokens,
            thought_tokens=result.usage.reasoning_tokens,
            cached_read_tokens=result.usage.cache_read_tokens,
            cached_write_tokens=result.usage.cache_write_tokens,
        )
        return schema.PromptResponse(stop_reason=reason, usage=usage)

    async def _describe_limit(self, result: Result) -> str:
        """The run's own error advises a larger budget, which an editor cannot give."""
        limits = (await read_state(self._store, result.session)).budget or asdict(self.coding.budget)
        if (name := exceeded_limit(result)) and limits.get(name):
            return f"The run met its limit of {limits[name]:,.15g} {name}."
        return result.error or ""


def _first_of_each_turn(questions: list[Question]) -> list[Question]:
    """A turn's next question is asked once this call has run, against the files as they are then."""
    firsts: dict[str, Question] = {}
    for question in questions:
        firsts.setdefault(EventPath(question.path).parent, question)
    return list(firsts.values())
