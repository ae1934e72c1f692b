"""Opens a session for a command, shows its run and asks its questions.

With no terminal it never waits for a person: it prints how to answer, and exits.
"""

import asyncio
import os
import shlex
import sys
import time
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import Future
from contextlib import redirect_stdout, suppress
from datetime import UTC, datetime
from queue import Empty, SimpleQueue
from typing import Any

from msgspec.structs import replace

from tierline.channels.cli.command_session import CommandSession
from tierline.channels.cli.options import CommandFlags
from tierline.channels.cli.output.renderer import CLIRenderer, print_run_summary
from tierline.channels.common.access_warning import access_warning
from tierline.channels.common.format import exceeded_limit, format_wait
from tierline.channels.common.questions import prompt_for_answer, show_question
from tierline.channels.common.screen import ConsoleScreen
from tierline.coding.agent_setup import AgentSetup, read_origin
from tierline.coding.output_schema import ORIGIN_KEY, with_output_schema
from tierline.coding.session import CodingSession, list_project_sessions
from tierline.core.errors import UsageError
from tierline.core.events import Event, ToolDeferred
from tierline.core.json_values import as_text, checked_name
from tierline.core.results import Answer, Question, Result
from tierline.core.store import Store
from tierline.foundation.files.attachments import AttachmentSources
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.governance.budget import Budget
from tierline.orchestration.drive import drive, drive_from
from tierline.orchestration.journal import read_state
from tierline.orchestration.session_client import RECEIPT_SECONDS, SessionClient, checked_session_id, interrupt_run
from tierline.orchestration.sync import block_on

EXIT_CODES = {"completed": 0, "waiting": 3, "limit": 4, "cancelled": 130}


def find_session(screen: ConsoleScreen, flags: CommandFlags, named: str | None, *, latest: bool) -> str | None:
    """The id that --session or --continue stands for. None if a session with a new id is to begin."""
    if named is not None and latest:
        raise UsageError("Give --session or --continue, but not both.")
    if named is not None:
        return flags.session_id(checked_session_id(named))
    if not latest:
        return None
    if found := block_on(list_project_sessions(flags.session_store, flags.project(screen), 1)):
        return found[0].session
    screen.problem("warning", "This folder has no session to continue, so this is a new one.")
    return None


def reopen_session(
    screen: ConsoleScreen, flags: CommandFlags, id: str, *, for_chat: bool = False
) -> tuple[CommandSession, Budget | None]:
    """Build a session's agent again, in its folder. Also returns the new budget, if the flags give one.

    The schema of its last run's answer holds for the rest of that run, but not for a chat.
    """
    store = flags.existing_store()
    project = flags.project(screen, attended=screen.interactive)
    origin = block_on(read_origin(store, checked_name(id, "A session id")))
    # The user's own tools open files by relative paths. A folder that is gone is reported next.
    with suppress(OSError):
        os.chdir(project.folder if project.agent or flags.temporal else origin.get("folder", project.folder))
    with redirect_stdout(sys.stderr):
        setup = project.start(store, {}) if flags.temporal else project.resume(store, id, origin)
    if ORIGIN_KEY in origin and not for_chat:
        setup.origin[ORIGIN_KEY] = origin[ORIGIN_KEY]
        setup.agent = with_output_schema(setup.agent, origin)
    limits = block_on(read_state(store, id)).budget
    return build_session(screen, flags, setup, id, None), flags.budget(Budget(**limits) if limits else setup.budget)


def build_session(
    screen: ConsoleScreen, flags: CommandFlags, setup: AgentSetup, id: str, budget: Budget | None
) -> CommandSession:
    if not flags.temporal:
        return CommandSession(setup, id, budget=budget, yes=flags.yes, tenant=flags.tenant)
    from tierline.channels.cli.temporal_session import TemporalCodingSession

    for name in (
        "model",
        "base_url",
        "fallback",
        "strategy",
        "mode",
        "sandbox",
        "allow",
        "add_dirs",
        "effort",
        "wire_log",
    ):
        if getattr(flags, name):
            flag = "add-dir" if name == "add_dirs" else name.replace("_", "-")
            screen.problem("warning", f"The workers go by their own --{flag}, and not by this one.")
    return TemporalCodingSession(
        setup, id, flags.temporal, flags.queue, budget=budget, yes=flags.yes, tenant=flags.tenant
    )


def drive_run(
    screen: ConsoleScreen,
    flags: CommandFlags,
    session: CodingSession,
    goal: str | None = None,
    *,
    user: str | None = None,
    roles: Sequence[str] = (),
    files: AttachmentSources = (),
    budget: Budget | None = None,
    first_attempt: AsyncGenerator[Event, None] | None = None,
    answer_only: bool = False,
) -> int:
    """Work on a goal, or resume without one, asking what can be asked here. Returns the exit code.

    `first_attempt` takes the place of that resume, as an undo does. With `answer_only`, standard output does not get
    what the model says on the way.
    """
    history = block_on(session.events())
    if goal is not None and not any(isinstance(event, ToolDeferred) for event in history):
        history = []  # Only a background call outlasts its run.
    has_schema = isinstance(session, CommandSession) and session.has_output_schema
    renderer = CLIRenderer(screen, stream_answer=not (flags.as_json or answer_only or has_schema), history=history)

    def show(event: Event) -> None:
        if flags.output_format == "stream-json":
            timed = event if event.seq else replace(event, at=datetime.now(UTC))  # A live event comes with no time.
            screen.json(timed.to_dict())
        renderer.show(event)

    prompter = _LinePrompter(screen, session)
    for notice in session.notices:
        screen.problem("warning", notice)
    callbacks: dict[str, Any] = {
        "on_event": show,
        "on_question": prompter.ask,
        "on_refusal": lambda _, error: screen.problem("warning", str(error)),
    }
    if first_attempt:
        run = drive_from(session, first_attempt, **callbacks)
    else:
        run = drive(session, goal, user=user, roles=roles, files=files, budget=budget, **callbacks)
    try:
        with redirect_stdout(sys.stderr):  # What a tool prints is no part of the answer.
            result = block_on(run, prompter.prompt_until)
    except KeyboardInterrupt:
        screen.line()
        if not block_on(session.events()):  # It had not begun.
            return EXIT_CODES["cancelled"]
        result = block_on(cancel_and_wait(flags.session_store, session.session.id))
    has_answer = result.status == "completed" and (result.undo is None or result.output is not None)
    if flags.as_json:
        flags.print_json_result(screen, result)
    elif has_answer and not renderer.has_printed_answer:  # An earlier process got the answer.
        screen.end_line()
        screen.answer(as_text(result.to_dict()["output"]))
    print_run_summary(screen, result, block_on(session.events()))
    _print_next_steps(screen, flags, session, result, prompter.deferred)
    return EXIT_CODES.get(result.status, 1)


class _LinePrompter:
    """Hands questions from the event loop's thread to the main one, since only there does Ctrl-C interrupt a read."""

    def __init__(self, screen: ConsoleScreen, session: CodingSession) -> None:
        self._screen = screen
        self._session = session
        self._requests: SimpleQueue[tuple[Question, Future[Answer | None]] | None] = SimpleQueue()
        self.deferred: set[str] = set()  # The ids of the questions that the person left for later.

    async def ask(self, question: Question) -> Answer | None:
        if not self._screen.interactive or question.roles or question.id in self.deferred:
            return None
        reply: Future[Answer | None] = Future()
        self._requests.put((question, reply))
        if (answer := await asyncio.wrap_future(reply)) is None:
            self.deferred.add(question.id)
        return answer

    def prompt_until(self, done: Future[Result]) -> None:
        session = self._session
        done.add_done_callback(lambda _: self._requests.put(None))
        while not done.done():
            with suppress(Empty):  # An endless wait cannot be interrupted on every platform.
                if request := self._requests.get(timeout=0.2):
                    question, reply = request
                    offer = session.rule_offer(question)
                    reply.set_result(prompt_for_answer(self._screen, question, session.preview(question), offer))


async def cancel_and_wait(store: Store, id: str) -> Result:
    """The run may be at a prompt, or on a worker, which takes the command a moment before it stops."""
    await interrupt_run(store, id)
    session = SessionClient(store, id)
    deadline = time.monotonic() + RECEIPT_SECONDS
    while (result := await session.result()).status == "running" and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return result


def describe_next_step(flags: CommandFlags, result: Result) -> str:
    """For a command that has given a session something to go on with."""
    summary = block_on(flags.session_store.summary(result.session))
    if summary and summary.due:
        return "Its server or a worker goes on with the run."
    if result.status == "running":
        return "The run is going on."
    return f"To go on: {flags.command('resume', result.session)}"


def _print_next_steps(
    screen: ConsoleScreen, flags: CommandFlags, session: CodingSession, result: Result, already_shown: set[str]
) -> None:
    if result.error and result.status != "cancelled":
        screen.problem("error" if result.status == "failed" else "stopped", result.error)
    if result.status != "completed" and isinstance(flags.session_store, InMemoryStore):
        screen.line("  The store was in memory, so this run cannot go on. Name a file with --store.")
        return
    for question in result.questions:
        if question.id not in already_shown:
            show_question(screen, question, session.preview(question))
        ids = (result.session, question.id)
        if question.kind == "input":
            screen.line("  To answer:  ", flags.command("answer", *ids, "VALUE", "--resume"))
        else:
            roles = [word for role in question.roles for word in ("--role", role)]
            screen.line("  To approve: ", flags.command("approve", *ids, *roles, "--resume"))
            screen.line("  To deny:    ", flags.command("approve", *ids, "--deny", "--resume"))
            if access_warning(question) and (rules := session.rule_offer(question).project):
                screen.line("  To allow it from the start: ", " ".join(f"--allow {shlex.quote(one)}" for one in rules))
    if wait := format_wait(result.waiting_for, result.wake_at):
        screen.line(f"  {wait}.")
    if result.waiting_for:
        screen.line("  To send it: ", flags.command("signal", result.session, result.waiting_for[0], "--resume"))
    if result.status not in ("completed", "waiting") or result.wake_at:
        limit = exceeded_limit(result)
        higher_limit = [f"--{limit}", "N"] if limit else []
        screen.line("  To go on: ", flags.command("resume", result.session, *higher_limit))
