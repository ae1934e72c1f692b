"""One request and its stream. Sent twice, a request changes nothing more, and only follows the session again."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import Any, Self

from ag_ui import core as ui
from ag_ui.encoder import EventEncoder

from tierline.channels.http.agui import interrupts, reading
from tierline.channels.http.agui.transcript import INPUT, Transcript, warning
from tierline.channels.hub import Caller, ConflictError, ForbiddenError, Hub, NotFoundError
from tierline.channels.hub.rechecking import Still, rechecked
from tierline.channels.hub.steering import scoped
from tierline.core.errors import TierlineError, UsageError
from tierline.core.events import Event, QuestionAnswered
from tierline.core.results import Result

_ENCODER = EventEncoder()


class Exchange:
    def __init__(self, hub: Hub, caller: Caller, given: ui.RunAgentInput, journal: Sequence[Event]) -> None:
        self._hub, self._caller, self._given, self._session = hub, caller, given, given.thread_id
        names = {scoped(caller, reading.key(one)): one.id for one in given.messages if one.role == "user"}
        self._transcript = Transcript(given, names, journal)
        self._sent: list[ui.UserMessage] = []
        self._warnings = [f"The client's {part} never reach the agent." for part in reading.ignored(given)]
        self._refusal: ui.RunErrorEvent | None = None

    @classmethod
    async def open(cls, hub: Hub, caller: Caller, agent: str, given: ui.RunAgentInput) -> Self:
        """Gives the hub what is new. The protocol has a wrong answer refused in the stream, and the rest raises."""
        caller.require("user", "run a thread")
        reading.check(given)
        journal, result = [], Result(given.thread_id, "new")
        try:
            found = await hub.summary(caller, given.thread_id)
        except NotFoundError:
            if given.resume:
                raise
        else:
            if found.agent != agent:
                raise ConflictError(f"Thread {found.session} belongs to the agent {found.agent}. Start another.")
            result, journal = await hub.result(caller, found.session), await hub.events(caller, found.session)
        exchange = cls(hub, caller, given, journal)
        await exchange._take(agent, journal, result)
        return exchange

    async def frames(self, still: Still) -> AsyncGenerator[bytes, None]:
        transcript = self._transcript
        yield _encode([*transcript.begin(self._sent), *map(warning, self._warnings)])
        if self._refusal:
            yield _encode([self._refusal])
            return
        result = Result(self._session, "new")
        try:
            while transcript.seq or self._sent:
                batches = rechecked(self._hub.batches(self._caller, self._session, transcript.seq, "pause"), still)
                async with aclosing(batches):
                    async for batch in batches:
                        yield _encode(told for event in batch for told in transcript.follow(event)) or b":\n\n"
                result = await self._hub.result(self._caller, self._session)
                # Another channel may have stirred the session since, and the ending must be that of what was told.
                if not await self._hub.events(self._caller, self._session, transcript.seq):
                    break
            yield _encode(transcript.end(result))
        except TierlineError as error:
            yield _encode([ui.RunErrorEvent(message=str(error), code="unfinished")])

    async def _take(self, agent: str, journal: Sequence[Event], result: Result) -> None:
        held, tail = self._transcript.messages.held, reading.unanswered(self._given)
        new = [message for message in tail if message.id not in held]
        if len(new) > reading.MAX_NEW:
            raise UsageError(f"A run may bring {reading.MAX_NEW} new messages, and this one has {len(new):,}.")
        try:
            answers = self._answers(journal, result, bool(new))
        except UsageError as error:
            return self._refuse(error)
        # The last is sent even if it is known, so that the hub can object to an id that is used for another text.
        sending = new or [message for message in tail[-1:] if not message.id.startswith(INPUT)]
        for message, (text, files) in [(message, reading.content(message)) for message in sending]:
            await self._hub.send(self._caller, self._session, text, agent=agent, key=reading.key(message), files=files)
        self._sent = new
        try:
            for question, answer in answers.items():
                await self._answer(question, answer)
        except UsageError as error:
            self._refuse(error)
        return None

    def _answers(self, journal: Sequence[Event], result: Result, speaks: bool) -> dict[str, dict[str, Any]]:
        entries = {entry.interrupt_id: entry for entry in self._given.resume or ()}
        if len(entries) < len(self._given.resume or ()):
            raise UsageError("An interrupt is answered twice. Give each one entry.")
        if entries or speaks:
            interrupts.check_covered(journal, result.questions, entries.keys())
        still_open = {question.id: question for question in result.questions if question.id in entries}
        for event in journal:
            if isinstance(event, QuestionAnswered) and event.id in entries and event.id not in still_open:
                fate = f"withdrawn, because {event.reason}" if event.withdrawn else f"answered by {event.actor}"
                self._warnings.append(f"Question {event.id} was already {fate}.")
        return {id: interrupts.answer(entries[id], question) for id, question in still_open.items()}

    async def _answer(self, question: str, answer: dict[str, Any]) -> None:
        try:
            await self._hub.answer(self._caller, self._session, question, **answer)
        except ConflictError as error:  # Someone was quicker, and the run goes on with their answer.
            self._warnings.append(str(error))

    def _refuse(self, error: UsageError) -> None:
        code = "forbidden" if isinstance(error, ForbiddenError) else "bad_resume"
        self._refusal = ui.RunErrorEvent(message=str(error), code=code)


def _encode(events: Iterable[ui.BaseEvent]) -> bytes:
    """Each at once, because a snapshot shares its messages with those that go on changing."""
    return "".join(map(_ENCODER.encode, events)).encode()
