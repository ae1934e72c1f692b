"""`SessionClient`: reads, answers, cancels and forks a session from any process, without its agent.

A command is stored before it returns, whether or not the session is running.
"""

import asyncio
import getpass
import os
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, cast

import msgspec

from tierline.core.errors import NotFoundError, SessionBusyError, StoreError, UsageError
from tierline.core.events import (
    RUNTIME,
    AnyEvent,
    CancelRequested,
    Event,
    InputReceived,
    QuestionAnswered,
    SessionCreated,
    SignalReceived,
    WaitStarted,
)
from tierline.core.forms import validate_form
from tierline.core.history import HistoryMessage
from tierline.core.json_values import checked_name, checked_roles, checked_text, to_json_value
from tierline.core.limits import MAX_INBOX, MAX_QUEUED_SIGNALS
from tierline.core.records import StoredRecord, resumable_records, with_envelope
from tierline.core.results import Answer, Question, Result, as_answer
from tierline.core.store import Store, inbox_full_error, mailbox_of
from tierline.foundation.text.redaction import SecretRedactor
from tierline.orchestration.journal import Journal, encode_event, read_state, to_inbox_message, verified_events
from tierline.orchestration.kernel.recovery import cancel_replaced_run
from tierline.orchestration.runner import no_session_error, record_interruption, take_commands
from tierline.orchestration.signals import leave_mailbox, new_signal
from tierline.orchestration.state.session_state import (
    SessionState,
    ToolCallState,
    session_full_message,
    why_answer_is_refused,
)
from tierline.orchestration.views.history import conversation_history

# How long to wait for a session's holder to take a command, which is longer than a frozen one keeps its lease.
RECEIPT_SECONDS = 8.0  # The command stays in the inbox after that.
_DROPPED = "The session did not take the answer, or has been removed since. Look at its open questions."


class SessionClient:
    def __init__(self, store: Store, id: str) -> None:
        self.id: str = checked_session_id(id)
        self._store = store

    async def result(self) -> Result:
        """Where the session stands, without running it."""
        held = await self._store.held(self.id)  # First: a run may end, and let go, between the two reads.
        result = (await self._existing()).result()
        if result.status == "running" and not (held or await self._store.held(self.id)):
            return msgspec.structs.replace(result, status="interrupted")
        return result

    async def questions(self) -> list[Question]:
        """The questions that wait for an answer.

        Example:
            for question in await session.questions():
                print(question.id, question.tool, question.arguments)
        """
        return list((await self._state()).questions.values())

    async def events(self, after: int = 0) -> list[AnyEvent]:
        """The journal's events whose `seq` is greater than `after`.

        Example:
            calls = [event.tool for event in await session.events() if event.type == "tool.requested"]
        """
        return [cast(AnyEvent, event) for event in verified_events(await self._read()) if event.seq > after]

    async def messages(self, *, tools: bool = False) -> list[HistoryMessage]:
        """The whole conversation, oldest first, to show it or to give it to another session as its `history`.

        Args:
            tools: Whether the agent's tool calls and their results are in it too. Given as `history`, such results
                may count as untrusted, so that a later write waits for approval.

        Example:
            await agent.run("Go on.", history=await session.messages())
        """
        return conversation_history(await self.events(), tools=tools)

    async def values(self) -> dict[str, Any]:
        """The session's values: those that it was given, and those that tools have kept with `ctx.set`.

        Example:
            print(await session.values())
        """
        return deepcopy((await self._state()).values)

    async def get(self, name: str, default: Any = None) -> Any:
        """One of the session's `values`, as JSON, or `default` if it has none of that name.

        Example:
            language = await session.get("language", "en")
        """
        return deepcopy((await self._state()).values.get(name, default))

    async def send(self, text: str, *, by: str | None = None) -> None:
        """Queue a message. A running agent reads it before its next step; any other, when it next runs."""
        message = InputReceived(checked_text(text, "The message"))
        state = await self._existing()
        check_accepts_messages(state, going_on=state.unfinished)
        await self._post(state, message, by or "user", wait=False)

    async def answer(
        self,
        question: str | Question,
        approve: bool | Answer | None = None,
        *,
        arguments: dict[str, Any] | None = None,
        reason: str | None = None,
        value: Any = None,
        by: str | None = None,
        roles: Sequence[str] = (),
        automatic: bool = False,
        key: str | None = None,
    ) -> None:
        """Answer a question. This does not resume the run, but one that is still going carries on at once.

        It returns only if this answer counts. `SessionBusyError` means that this is not known yet.

        Args:
            question: The question or its id. The question itself is refused if its id has since passed to another,
                as when its session was pruned and a new one has the same name.
            approve: Whether the call may run. False also declines a request for input. An `Answer` stands for this
                and the next three.
            arguments: With an approval, the arguments to run with in place of those asked about.
            reason: With a denial, what to tell the model.
            value: The answer to a request for input. For a form, an object, or the value of its one field.
            by: Who answered, for the record. By default the user that this process runs as.
            roles: Theirs, if the question demands some. The program that calls this vouches for them.
            automatic: That no person looked. Only a question whose cause is "policy" can be answered so.
            key: Recorded, so that a channel whose answers do not name their question can tell a repeat.

        Example:
            await session.answer(question.id, approve=True, by="manager")
            result = await session.resume()
        """
        shown = question if isinstance(question, Question) else None
        question = question_id(question)
        given = as_answer(approve, arguments, reason, value)
        approve = given.approve
        value = given.value
        state = await self._existing()
        if not (asked := state.questions.get(question)):
            raise _closed_question_error(self.id, question, await self.events())
        if shown and shown != asked:
            raise UsageError(
                f"Question {question} of session {self.id} is another one now. Look at its open questions."
            )
        if (asked.kind == "input" or asked.schema is not None) and approve is None and value is not None:
            approve = True
        if approve and asked.schema is not None:
            value = validate_form(asked.schema, to_json_value(value))
        answer = QuestionAnswered(
            question,
            bool(approve),
            to_json_value(given.arguments),
            to_json_value(given.reason),
            to_json_value(value),
            automatic=automatic,
            roles=checked_roles(roles),
            key=key,
        )
        _check_answer(asked, answer, approve)
        if answer.arguments is not None:
            if asked.path not in state.calls:
                raise UsageError(f"Question {question} is about a call that was made, so its arguments cannot change.")
            _check_names(state.calls[asked.path], answer.arguments)
        actor = by or login_name()
        before = state.seq
        was_read = await self._post(state, answer, actor, wait=True)
        events = await self.events(after=before)
        if not (taken := _answer_to(question, events)):
            raise (
                UsageError(why_answer_is_refused(asked, answer) or _DROPPED)
                if was_read
                else _unconfirmed_error(self.id, question)
            )
        if taken != with_envelope(
            encode_event(answer, self._redactor(state))[0], taken.seq, taken.at, taken.path, actor
        ):
            raise _closed_question_error(self.id, question, events)

    async def signal(self, name: str, value: object = True, *, key: str | None = None, by: str | None = None) -> None:
        """Send a signal to the session's `Context.wait` of that name. If there is none yet, it is kept for 30 days.

        It is stored before this returns. As `answer`, it does not resume the run, but a hosted one wakes by itself.

        Args:
            name: The signal's name.
            value: JSON, or a pydantic model or dataclass. It is refused if it does not fit the type of an open wait.
            key: An idempotency key, such as the id of a webhook's event. Of the signals with one name and key, only
                the first counts.
            by: Who sent it, for the record. By default the user that this process runs as.

        Example:
            await session.signal("paid:A-17", {"cents": 500}, key="event-81")
        """
        await self._send_signal(new_signal(name, value, key), by or login_name())

    async def _send_signal(self, signal: SignalReceived, actor: str) -> bool:
        """Returns False for a repeat."""
        state = await self._existing()
        if signal.key in state.signals.keys:
            return False
        if state.is_full:
            raise UsageError(session_full_message(self.id))
        if wait := state.signals.wait_for(signal):
            await self._check_signal(state, wait, signal)
        elif state.signals.count_queued(signal.sent) >= MAX_QUEUED_SIGNALS:
            raise UsageError(f"Session {self.id} has {MAX_QUEUED_SIGNALS:,} signals that nothing has waited for.")
        if not await self._post(state, signal, actor, wait=True):
            await self._store.sync()
        elif wait and (mailbox := mailbox_of(self._store)):
            with suppress(StoreError, NotFoundError):  # A waiter that stays is passed over.
                now = await self._existing()
                if now.nonce == state.nonce and (step := now.step_record(wait.path)) and step.last:
                    await leave_mailbox(mailbox, now, wait, step.last)
        return True

    async def _check_signal(self, state: SessionState, wait: WaitStarted, signal: SignalReceived) -> None:
        """Raise if the value does not fit the wait's type, which only a client that has the agent can know."""

    async def cancel(self, *, by: str | None = None) -> None:
        """Stop the run, if there is one. Its questions are withdrawn, and the conversation can go on afterwards.

        Example:
            await session.cancel(by="clerk")
        """
        state = await self._existing()
        await self._post(state, CancelRequested(state.run), by or login_name(), wait=True)

    async def fork(self, at: int | None = None, *, id: str | None = None) -> "SessionClient":
        """Copy the session up to the event `at` (by default, all of it) into a new one, which goes its own way."""
        return SessionClient(self._store, await self._fork(at, id))

    async def _fork(self, at: int | None, id: str | None, *, by: str = RUNTIME, reapproved: bool = False) -> str:
        records = list(resumable_records(await self._read()))
        if not records:
            raise no_session_error(self.id)
        if at is not None and not 1 <= at <= len(records):
            raise UsageError(f"Session {self.id} has events 1 to {len(records)}, so it cannot be forked at {at}.")
        id = new_session_id() if id is None else checked_session_id(id)
        async with Journal.open(self._store, id) as journal:
            if journal.state.seq:
                raise UsageError(f"There is already a session {id}. Give the fork another id.")
            journal.fork(records[:at], by, reapproved=reapproved)
            await journal.flush()
        return id

    async def _read(self) -> Sequence[StoredRecord]:
        """The journal. Access is checked on these very records, since the id may have passed to another session."""
        records = await self._store.read(self.id)
        if records and records[0].payload is not None:
            first = next(verified_events(records[:1]))
            if isinstance(first, SessionCreated):
                self._check_access(first)
        return records

    def _check_access(self, created: SessionCreated) -> None:
        """Raise unless this client is for that session."""

    async def _state(self) -> SessionState:
        return await read_state(self._store, self.id)

    async def _existing(self) -> SessionState:
        if not (state := await self._state()).seq:
            raise no_session_error(self.id)
        return state

    async def _create(
        self,
        agent: str,
        owner: str | None,
        *,
        hosted: bool = False,
        tenant: str | None = None,
        seed: Sequence[Event] = (),
    ) -> None:
        """Make the session, unless someone else has been quicker."""
        while not await self._store.summary(self.id):
            with suppress(SessionBusyError):
                async with Journal.open(self._store, self.id) as journal:
                    if not journal.state.seq:
                        journal.create(agent, owner, hosted=hosted, tenant=tenant)
                        for event in seed:
                            journal.record(event, actor=owner or "user")
                        await journal.flush()
                return
            await asyncio.sleep(0.005)

    def _redactor(self, state: SessionState) -> SecretRedactor:
        return SecretRedactor(state.tenant)

    async def _post(self, state: SessionState, event: Event, actor: str, *, wait: bool) -> bool:
        """Leave a command in the inbox. If nobody holds the session, hold it for a moment and journal the command.

        Returns whether it has left the inbox.
        """
        number = await self._store.post(
            self.id, to_inbox_message(event, checked_name(actor, "by"), self._redactor(state), state.nonce)
        )
        loop = asyncio.get_running_loop()
        deadline = loop.time() + RECEIPT_SECONDS
        while number in await self._store.inbox(self.id):
            with suppress(SessionBusyError):
                async with Journal.open(self._store, self.id) as journal:
                    await take_commands(journal)
                return True
            if not wait or loop.time() > deadline:
                return False
            await asyncio.sleep(0.005)
        return True


async def answer_automatically(store: Store, session: str, question: str, answer: Answer) -> None:
    """Answer for a caller that is reading the run's stream, which then has no need to pause or to be read again."""
    event = QuestionAnswered(question, bool(answer.approve), reason=answer.reason, automatic=True)
    await store.post(session, to_inbox_message(event, login_name(), SecretRedactor()))


def model_note(text: str) -> InputReceived:
    """A message of the runtime's for the model, which no channel shows."""
    return InputReceived(f"[{text}]", nudge=True, title="")


async def post_note(client: SessionClient, text: str) -> None:
    """The model reads it when the session next runs."""
    await client._post(await client._existing(), model_note(text), RUNTIME, wait=False)


async def interrupt_run(store: Store, session: str, *, for_new_goal: bool = False) -> None:
    """Cancel a run for a person who has pressed Escape or Ctrl-C. Earlier runs' background calls stay open.

    With `for_new_goal`, so do its own. A run that another process holds is cancelled with all of them.
    """
    client = SessionClient(store, session)
    state = await client._existing()
    if state.background:
        with suppress(SessionBusyError):
            async with Journal.open(store, session) as journal:
                await take_commands(journal)
                if journal.state.unfinished and for_new_goal:
                    cancel_replaced_run(journal)
                elif journal.state.unfinished:
                    record_interruption(journal, login_name())
                await journal.flush()
            return
    await client.cancel()


def check_accepts_messages(state: SessionState, *, going_on: bool) -> None:
    """Whether a session can take a message. With `going_on`, its last run is the one that would read it."""
    if going_on and (task := state.root.workflow) and not task.converses:
        raise UsageError(f"The workflow {task.name} takes no messages. Answer its questions, or cancel it.")
    if state.is_full:
        raise UsageError(session_full_message(state.session))
    if len(state.root.inbox) >= MAX_INBOX:
        raise inbox_full_error(state.session)


def new_session_id() -> str:
    return os.urandom(5).hex()


def question_id(question: object) -> str:
    if isinstance(question, Question):
        return question.id
    if not isinstance(question, str):
        raise UsageError(f"Give the Question or its id, and not a {type(question).__name__}.")
    return question


def checked_session_id(id: str) -> str:
    if checked_name(id, "A session id").startswith("-"):
        raise UsageError(f"A session id cannot start with -, as {id!r} does: commands would take it for a flag.")
    return id


def _check_answer(question: Question, answer: QuestionAnswered, approve: object) -> None:
    if not isinstance(approve, bool):
        wanted = "approve=True or approve=False" if question.kind == "approval" else "a value, or approve=False"
        raise UsageError(f"Question {question.id} needs {wanted}.")
    if reason := why_answer_is_refused(question, answer):
        raise UsageError(reason)
    if question.kind == "input" and answer.approve and answer.value is None:
        raise UsageError(f"Question {question.id} asks for a value, not an approval: {question.prompt}")
    if question.kind == "approval" and question.schema is None and answer.value is not None:
        raise UsageError(f"Question {question.id} asks for an approval, not a value.")
    editable = question.cause != "tool" and answer.approve and isinstance(answer.arguments, dict)
    if answer.arguments is not None and not editable:
        raise UsageError("Arguments go with the approval of a call that has not started, as an object of all of them.")
    if not isinstance(answer.reason, str | None):
        raise UsageError("A reason must be text.")


def _check_names(call: ToolCallState, arguments: dict[str, Any]) -> None:
    """Catch a misspelt or missing name while the question is still open. The values are for the tool to judge."""
    schema = next(
        (tool.parameters for tool in (call.conversation.tools if call.conversation else ()) if tool.name == call.tool),
        {},
    )
    names = list(schema.get("properties", ()))
    if schema.get("additionalProperties") is False and (strange := arguments.keys() - set(names)):
        raise UsageError(f"{call.tool} has no parameter {min(strange)!r:.60}. It has: {', '.join(names) or 'none'}.")
    if missing := [name for name in schema.get("required", ()) if name not in arguments]:
        raise UsageError(f"{call.tool} needs {missing[0]!r:.60}. Give all the arguments, and not only those to change.")


def _answer_to(question: str, events: Sequence[Event]) -> QuestionAnswered | None:
    return next((e for e in reversed(events) if isinstance(e, QuestionAnswered) and e.id == question), None)


def _unconfirmed_error(session: str, question: str) -> SessionBusyError:
    return SessionBusyError(
        f"The process that runs session {session} does not respond, so your answer to {question} is not confirmed. "
        "It is queued, and will count only if no other came first. Look at the session's events before you rely on it."
    )


def _closed_question_error(session: str, question: str, events: Sequence[Event]) -> UsageError:
    if not (answer := _answer_to(question, events)):
        return UsageError(f"Session {session} has no question {question!r:.60}. Look at its open questions.")
    fate = f"withdrawn, because {answer.reason}" if answer.withdrawn else f"already answered by {answer.actor}"
    return UsageError(f"Question {question} was {fate}.")


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError, ImportError):  # A container may run as a user that has no name.
        return "user"
