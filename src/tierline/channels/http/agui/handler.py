"""Handles one AG-UI request and its stream. A repeated request changes nothing, and follows the session again.

Only what is new in the input is read. The client's history is never trusted, and no URL in it is fetched.
"""

import base64
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from itertools import chain, takewhile
from typing import Self

from ag_ui import core as ui
from ag_ui.encoder import EventEncoder

from tierline.channels.http.agui import interrupts
from tierline.channels.http.agui.renderer import AGUIRenderer, warning_event
from tierline.channels.http.sse import split_into_chunks
from tierline.channels.hub import Caller, Hub
from tierline.channels.hub.auth import TokenCheck, while_authorized
from tierline.channels.hub.hosted_session import scoped_idempotency_key
from tierline.channels.hub.journal_reader import JournalReader
from tierline.channels.limits.memory_quota import MemoryClaim
from tierline.core.errors import ConflictError, ForbiddenError, NotFoundError, TierlineError, UsageError
from tierline.core.events import Event
from tierline.core.files import File
from tierline.core.json_values import digest
from tierline.core.results import Answer, Question, Result
from tierline.orchestration.views.session_view import SessionView

MAX_NEW = 20  # Messages in one run.
JOURNAL_ID_PREFIX = "input#"  # Of a `MessageView`'s id, which a user's message has if this client did not name it.


def check_serializable(body: ui.RunAgentInput) -> None:
    """Parts of the input are sent back, and by then it would be too late to refuse it."""
    try:
        body.model_dump_json()
    except ValueError:
        raise UsageError("The input is nested too deeply, or has text that is not valid Unicode.") from None


def idempotency_key(message: ui.Message) -> str:
    return digest(["ag-ui", message.id])


def unanswered_messages(body: ui.RunAgentInput) -> list[ui.UserMessage]:
    """The person's messages since the agent's last."""
    tail = takewhile(lambda message: message.role not in ("assistant", "tool"), reversed(body.messages))
    return [message for message in tail if isinstance(message, ui.UserMessage)][::-1]


def text_and_files(message: ui.UserMessage) -> tuple[str, list[File]]:
    if isinstance(message.content, str):
        return message.content, []
    texts = []
    files = []
    for part in message.content:
        if isinstance(part, ui.TextPart):
            texts.append(part.text)
        elif isinstance(part.source, ui.DataSource):
            try:
                data = base64.b64decode("".join(part.source.value.split()), validate=True)
            except ValueError:
                raise UsageError(f"A file of message {message.id!r:.60} is not in base64.") from None
            name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
            files.append(File(data, name if isinstance(name, str) else None, part.source.mime_type))
        else:
            raise UsageError('A file must be in the message itself, as a source of the type "data". None is fetched.')
    text = "\n".join(texts).strip()
    if files and not text:
        return "See the attached.", files
    return text, files


def ignored_parts(body: ui.RunAgentInput) -> list[str]:
    has_instructions = any(message.role in ("system", "developer") for message in body.messages)
    parts = {"tools": body.tools, "context": body.context, "system messages": has_instructions}
    return [name for name, is_present in parts.items() if is_present]


_ENCODER = EventEncoder()
_COPIES = 2  # The messages, and a snapshot of them on its way out.


class AGUIRequestHandler:
    def __init__(self, hub: Hub, caller: Caller, body: ui.RunAgentInput, claim: MemoryClaim) -> None:
        self._hub = hub
        self._caller = caller
        self._body = body
        self._claim = claim
        self._session = body.thread_id
        client_ids = {
            scoped_idempotency_key(caller, idempotency_key(one)): one.id for one in body.messages if one.role == "user"
        }
        self._view = SessionView(keep_finished=False)
        self._renderer = AGUIRenderer(body, client_ids, self._view)
        self._journal: JournalReader | None = None
        self._pauses = interrupts.AGUIPauseHistory()
        self._sent: list[ui.UserMessage] = []
        self._warnings = [f"The client's {part} never reach the agent." for part in ignored_parts(body)]
        self._refusal: ui.RunErrorEvent | None = None

    @classmethod
    async def open(cls, hub: Hub, caller: Caller, agent: str, body: ui.RunAgentInput, claim: MemoryClaim) -> Self:
        """Gives the hub what is new. The protocol has a wrong answer refused in the stream, and the rest raises."""
        caller.require("user", "run a thread")
        check_serializable(body)
        handler = cls(hub, caller, body, claim)
        questions = await handler._load_history(agent)
        await handler._submit(agent, questions)
        if handler._sent and not handler._journal:
            handler._journal = await hub.reader(caller, body.thread_id, claim)
        return handler

    async def frames(self, is_token_valid: TokenCheck) -> AsyncGenerator[bytes, None]:
        for chunk in _encode_events(chain(self._renderer.begin(self._sent), map(warning_event, self._warnings))):
            yield chunk
        error_event = self._refusal
        result = Result(self._session, "new")
        try:
            while self._journal and not error_event:
                batches = self._hub.batches(self._caller, self._journal, self._view.seq, "pause")
                async with aclosing(while_authorized(batches, is_token_valid)) as authorized:
                    async for batch in authorized:
                        for chunk in _encode_events(self._render(batch)):
                            yield chunk
                        await self._claim_messages()
                result = await self._hub.result(self._caller, self._session)
                # Another channel may have added events since, and the ending must be that of those that were sent.
                if not await self._journal.has_more(self._view.seq):
                    break
        except TierlineError as error:
            error_event = ui.RunErrorEvent(message=str(error), code="unfinished")
        for chunk in _encode_events([error_event] if error_event else self._renderer.end(result)):
            yield chunk

    def _render(self, events: Iterable[Event]) -> Iterator[ui.BaseEvent]:
        for event in events:
            for change in self._view.apply(event):
                yield from self._renderer.render(change)

    async def _load_history(self, agent: str) -> Sequence[Question]:
        """Fold what the thread has so far, if there is one. Returns its open questions."""
        try:
            self._journal = await self._hub.reader(self._caller, self._session, self._claim)
        except NotFoundError:
            if self._body.resume:
                raise
            return []
        if (found := await self._hub.summary(self._caller, self._session)).agent != agent:
            raise ConflictError(f"Thread {found.session} belongs to the agent {found.agent}. Start another.")
        questions = (await self._hub.result(self._caller, self._session)).questions
        await self._journal.replay(self._apply_past_event, self._claim_messages)
        return questions

    def _apply_past_event(self, event: Event) -> None:
        for change in self._view.apply(event):
            self._pauses.apply(change)
            deque(self._renderer.render(change), maxlen=0)

    async def _claim_messages(self) -> None:
        """The protocol corrects a client only by a snapshot of all messages, so they stay for the whole stream."""
        await self._claim.hold("transcript", _COPIES * self._renderer.messages.size)

    async def _submit(self, agent: str, questions: Sequence[Question]) -> None:
        tail = unanswered_messages(self._body)
        new = [message for message in tail if message.id not in self._renderer.messages.by_id]
        if len(new) > MAX_NEW:
            raise UsageError(f"A run may bring {MAX_NEW} new messages, and this one has {len(new):,}.")
        try:
            answers = self._parse_answers(questions, bool(new))
        except UsageError as error:
            self._refuse(error)
            return
        # The last is sent even if it is known, so that the hub can object to an id that is used for another text.
        sending = new or [message for message in tail[-1:] if not message.id.startswith(JOURNAL_ID_PREFIX)]
        contents = [text_and_files(message) for message in sending]  # One that is wrong refuses them all.
        for message, (text, files) in zip(sending, contents, strict=True):
            key = idempotency_key(message)
            await self._hub.send(self._caller, self._session, text, agent=agent, key=key, files=files)
        self._sent = new
        try:
            for question, answer in answers.items():
                await self._answer(question, answer)
        except UsageError as error:
            self._refuse(error)

    def _parse_answers(self, questions: Sequence[Question], has_new_message: bool) -> dict[str, Answer]:
        entries = {entry.interrupt_id: entry for entry in self._body.resume or ()}
        if len(entries) < len(self._body.resume or ()):
            raise UsageError("An interrupt is answered twice. Give each one entry.")
        if entries or has_new_message:
            blocking = [question for question in questions if not self._view.is_in_background(question.path)]
            self._pauses.check_covered(blocking, entries.keys())
        still_open = {question.id: question for question in questions if question.id in entries}
        for id, outcome in self._pauses.outcomes.items():
            if id in entries and id not in still_open:
                self._warnings.append(f"Question {id} was already closed. {outcome}")
        return {id: interrupts.parse_answer(entries[id], question) for id, question in still_open.items()}

    async def _answer(self, question: str, answer: Answer) -> None:
        try:
            await self._hub.answer(self._caller, self._session, question, answer)
        except ConflictError as error:  # Someone was quicker, and the run goes on with their answer.
            self._warnings.append(str(error))

    def _refuse(self, error: UsageError) -> None:
        code = "forbidden" if isinstance(error, ForbiddenError) else "bad_resume"
        self._refusal = ui.RunErrorEvent(message=str(error), code=code)


def _encode_events(events: Iterable[ui.BaseEvent]) -> Iterator[bytes]:
    """Each at once, because a snapshot shares its messages with those that go on changing."""
    return split_into_chunks(b"".join(_ENCODER.encode(event).encode() for event in events))
