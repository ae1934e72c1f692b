"""Handles one AG-UI request and its stream. A repeated request changes nothing, and follows the session again."""

from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from itertools import chain
from typing import Any, Self

from ag_ui import core as ui
from ag_ui.encoder import EventEncoder

from tierline.channels.http.agui import interrupts, run_input
from tierline.channels.http.agui.renderer import INPUT_ID_PREFIX, AGUIRenderer, warning_event
from tierline.channels.http.sse import split_into_chunks
from tierline.channels.hub import Caller, ConflictError, ForbiddenError, Hub, NotFoundError
from tierline.channels.hub.auth import TokenCheck, while_authorized
from tierline.channels.hub.hosted_session import scoped_idempotency_key
from tierline.channels.hub.journal_reader import JournalReader
from tierline.channels.limits.memory_quota import MemoryClaim
from tierline.core.errors import TierlineError, UsageError
from tierline.core.events import Event
from tierline.core.results import Question, Result

_ENCODER = EventEncoder()
_COPIES = 2  # The messages, and a snapshot of them on its way out.


class AGUIRequestHandler:
    def __init__(self, hub: Hub, caller: Caller, given: ui.RunAgentInput, claim: MemoryClaim) -> None:
        self._hub = hub
        self._caller = caller
        self._given = given
        self._claim = claim
        self._session = given.thread_id
        names = {
            scoped_idempotency_key(caller, run_input.idempotency_key(one)): one.id
            for one in given.messages
            if one.role == "user"
        }
        self._transcript = AGUIRenderer(given, names)
        self._journal: JournalReader | None = None
        self._pauses = interrupts.AGUIPauseHistory()
        self._sent: list[ui.UserMessage] = []
        self._warnings = [f"The client's {part} never reach the agent." for part in run_input.ignored_parts(given)]
        self._refusal: ui.RunErrorEvent | None = None

    @classmethod
    async def open(cls, hub: Hub, caller: Caller, agent: str, given: ui.RunAgentInput, claim: MemoryClaim) -> Self:
        """Gives the hub what is new. The protocol has a wrong answer refused in the stream, and the rest raises."""
        caller.require("user", "run a thread")
        run_input.check_serializable(given)
        exchange = cls(hub, caller, given, claim)
        await exchange._take(agent, await exchange._recall(agent))
        if exchange._sent and not exchange._journal:
            exchange._journal = await hub.reader(caller, given.thread_id, claim)
        return exchange

    async def frames(self, still: TokenCheck) -> AsyncGenerator[bytes, None]:
        for piece in _encode_events(chain(self._transcript.begin(self._sent), map(warning_event, self._warnings))):
            yield piece
        try:
            if self._refusal:
                ending: Iterable[ui.BaseEvent] = [self._refusal]
            elif not (journal := self._journal):
                ending = self._transcript.end(Result(self._session, "new"))
            else:
                while True:
                    batches = while_authorized(
                        self._hub.batches(self._caller, journal, self._transcript.seq, "pause"), still
                    )
                    async with aclosing(batches):
                        async for batch in batches:
                            for piece in _encode_events(
                                told for event in batch for told in self._transcript.follow(event)
                            ):
                                yield piece
                            await self._claim_transcript()
                    result = await self._hub.result(self._caller, self._session)
                    # Another channel may have stirred the session since, and the ending must be that of what was told.
                    if not await journal.has_more(self._transcript.seq):
                        break
                ending = self._transcript.end(result)
        except TierlineError as error:
            ending = [ui.RunErrorEvent(message=str(error), code="unfinished")]
        for piece in _encode_events(ending):
            yield piece

    async def _recall(self, agent: str) -> Sequence[Question]:
        """Fold what the thread has so far, if there is one. Returns its open questions."""
        try:
            self._journal = await self._hub.reader(self._caller, self._session, self._claim)
        except NotFoundError:
            if self._given.resume:
                raise
            return []
        if (found := await self._hub.summary(self._caller, self._session)).agent != agent:
            raise ConflictError(f"Thread {found.session} belongs to the agent {found.agent}. Start another.")
        questions = (await self._hub.result(self._caller, self._session)).questions
        await self._journal.replay(self._recall_event, self._claim_transcript)
        return questions

    def _recall_event(self, event: Event) -> None:
        self._transcript.recall(event)
        self._pauses.apply(event)

    async def _claim_transcript(self) -> None:
        """The protocol corrects a client only by a snapshot of all messages, so they stay for the whole stream."""
        await self._claim.hold("transcript", _COPIES * self._transcript.messages.weight)

    async def _take(self, agent: str, questions: Sequence[Question]) -> None:
        held = self._transcript.messages.held
        tail = run_input.unanswered_messages(self._given)
        new = [message for message in tail if message.id not in held]
        if len(new) > run_input.MAX_NEW:
            raise UsageError(f"A run may bring {run_input.MAX_NEW} new messages, and this one has {len(new):,}.")
        try:
            answers = self._answers(questions, bool(new))
        except UsageError as error:
            return self._refuse(error)
        # The last is sent even if it is known, so that the hub can object to an id that is used for another text.
        sending = new or [message for message in tail[-1:] if not message.id.startswith(INPUT_ID_PREFIX)]
        for message, (text, files) in [(message, run_input.text_and_files(message)) for message in sending]:
            await self._hub.send(
                self._caller, self._session, text, agent=agent, key=run_input.idempotency_key(message), files=files
            )
        self._sent = new
        try:
            for question, answer in answers.items():
                await self._answer(question, answer)
        except UsageError as error:
            self._refuse(error)
        return None

    def _answers(self, questions: Sequence[Question], speaks: bool) -> dict[str, dict[str, Any]]:
        entries = {entry.interrupt_id: entry for entry in self._given.resume or ()}
        if len(entries) < len(self._given.resume or ()):
            raise UsageError("An interrupt is answered twice. Give each one entry.")
        if entries or speaks:
            self._pauses.check_covered(questions, entries.keys())
        still_open = {question.id: question for question in questions if question.id in entries}
        for id, fate in self._pauses.fates.items():
            if id in entries and id not in still_open:
                self._warnings.append(f"Question {id} was already {fate}.")
        return {id: interrupts.parse_answer(entries[id], question) for id, question in still_open.items()}

    async def _answer(self, question: str, answer: dict[str, Any]) -> None:
        try:
            await self._hub.answer(self._caller, self._session, question, **answer)
        except ConflictError as error:  # Someone was quicker, and the run goes on with their answer.
            self._warnings.append(str(error))

    def _refuse(self, error: UsageError) -> None:
        code = "forbidden" if isinstance(error, ForbiddenError) else "bad_resume"
        self._refusal = ui.RunErrorEvent(message=str(error), code=code)


def _encode_events(events: Iterable[ui.BaseEvent]) -> Iterator[bytes]:
    """Each at once, because a snapshot shares its messages with those that go on changing."""
    return split_into_chunks(b"".join(_ENCODER.encode(event).encode() for event in events))
