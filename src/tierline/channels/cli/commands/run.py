"""`tierline run` and `tierline resume`, and the loop that shows a run and asks its questions.

With no terminal they never wait for a person: they print how to answer, and exit.
"""

import asyncio
import os
import sys
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, redirect_stdout, suppress
from typing import Any

import click

from tierline.channels.cli.options import CommandFlags, fleet_options, role_option, run_options, strategy_option
from tierline.channels.cli.output.renderer import CLIRenderer, print_run_summary
from tierline.channels.common.format import exceeded_limit, format_wake_time
from tierline.channels.common.questions import prompt_for_answer, show_question
from tierline.channels.common.screen import ConsoleScreen
from tierline.coding.agent_setup import AgentSetup, read_origin
from tierline.coding.session import CodingSession
from tierline.core.errors import UsageError
from tierline.core.events import Event, RunFinished
from tierline.core.json_values import as_text, checked_name, checked_text
from tierline.core.limits import MAX_TEXT
from tierline.core.results import Result
from tierline.foundation.models.model import Model
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.governance.budget import Budget
from tierline.orchestration.journal import read_state
from tierline.orchestration.session_client import RECEIPT_SECONDS, SessionClient, new_session_id
from tierline.orchestration.sync import block_on

EXIT_CODES = {"completed": 0, "waiting": 3, "limit": 4, "cancelled": 130}


@click.command()
@click.argument("goal")
@click.option("--session", metavar="ID", help="Go on with this conversation, or start it under this id.")
@strategy_option
@click.option("--file", "files", metavar="PATH", multiple=True, help="An image or PDF to go with the goal. Repeatable.")
@click.option("--user", metavar="NAME", help="Whom the run is for: for the record, memory and the daily cap.")
@role_option
@fleet_options
@run_options
def run(
    goal: str, session: str | None, files: tuple[str, ...], user: str | None, roles: tuple[str, ...], **given: Any
) -> int:
    """Work on one GOAL. A GOAL of - is read from standard input."""
    flags = CommandFlags(**given)
    screen = ConsoleScreen()
    goal = checked_text(_read_stdin() if goal == "-" else goal, "The goal")
    id = new_session_id() if session is None else checked_name(session, "A session id")
    origin = block_on(read_origin(flags.journals, id)) if block_on(flags.journals.read(id)) else {}
    with redirect_stdout(sys.stderr):
        setup = flags.project(screen).start(flags.journals, origin)
    bench = _build_session(screen, flags, setup, id, flags.budget(setup.budget))
    events = bench.stream(goal, files=files, user=user, roles=roles)
    model = bench.model
    why = f" (because {model.chosen_by} is set)" if isinstance(model, Model) and model.chosen_by else ""
    unusual = f" · mode {bench.mode}" if bench.mode != "ask" else ""
    unusual += " · no sandbox" if bench.sandbox == "off" else ""
    how = f"workers at {flags.temporal}" if flags.temporal else f"{model.name}{why}{unusual}"
    screen.line((f"session {id} · {how}", "dim"))
    return drive_run(screen, flags, bench, events)


@click.command()
@click.argument("session")
@fleet_options
@run_options
def resume(session: str, **given: Any) -> int:
    """Go on with a SESSION after a question, a limit, a failure or a crash."""
    flags = CommandFlags(**given)
    screen = ConsoleScreen()
    bench, budget = reopen_session(screen, flags, session)
    return drive_run(screen, flags, bench, bench.resume_stream(budget=budget))


def reopen_session(screen: ConsoleScreen, flags: CommandFlags, id: str) -> tuple[CodingSession, Budget | None]:
    """Build a session's agent again, in its folder. Also returns the new budget, if the flags give one."""
    store = flags.existing_journals()
    project = flags.project(screen)
    origin = block_on(read_origin(store, checked_name(id, "A session id")))
    # The user's own tools open files by relative paths. A folder that is gone is reported next.
    with suppress(OSError):
        os.chdir(project.folder if project.agent or flags.temporal else origin.get("folder", project.folder))
    with redirect_stdout(sys.stderr):
        setup = project.start(store, {}) if flags.temporal else project.resume(store, id, origin)
    limits = block_on(read_state(store, id)).budget
    return _build_session(screen, flags, setup, id, None), flags.budget(Budget(**limits) if limits else setup.budget)


def _build_session(
    screen: ConsoleScreen, flags: CommandFlags, setup: AgentSetup, id: str, budget: Budget | None
) -> CodingSession:
    if not flags.temporal:
        return CodingSession(setup, id, budget=budget, yes=flags.yes)
    from tierline.channels.cli.temporal_session import TemporalCodingSession

    for name in ("model", "base_url", "fallback", "strategy", "mode", "sandbox", "wire_log"):
        if getattr(flags, name):
            screen.problem("warning", f"The workers go by their own --{name.replace('_', '-')}, and not by this one.")
    return TemporalCodingSession(setup, id, flags.temporal, flags.queue, budget=budget, yes=flags.yes)


def drive_run(
    screen: ConsoleScreen, flags: CommandFlags, bench: CodingSession, events: AsyncGenerator[Event, None]
) -> int:
    """Show a run to its end, answering what can be answered here. Returns the exit code."""
    progress = CLIRenderer(screen, stream_answer=not flags.as_json)
    session = bench.session
    shown: set[str] = set()
    for notice in bench.notices:
        screen.problem("warning", notice)
    try:
        with redirect_stdout(sys.stderr):  # What a tool prints is no part of the answer.
            result = block_on(_render_events(progress, events))
            while result.status == "waiting" and _answer_questions(screen, bench, result, shown):
                result = block_on(_render_events(progress, bench.resume_stream()))
    except KeyboardInterrupt:
        screen.line()
        if not block_on(session.events()):  # It had not begun.
            return EXIT_CODES["cancelled"]
        result = block_on(cancel_and_wait(session))
    if flags.as_json:
        screen.json(result.to_dict())
    elif result.status == "completed" and not _was_streamed("".join(progress.streamed), result.to_dict()["output"]):
        screen.end_line()
        screen.answer(as_text(result.to_dict()["output"]))
    print_run_summary(screen, result, block_on(session.events()))
    _print_next_steps(screen, flags, bench, result, shown)
    return EXIT_CODES.get(result.status, 1)


async def cancel_and_wait(session: SessionClient) -> Result:
    """The run may be at a prompt, or on a worker, which takes the command a moment before it stops."""
    await session.cancel()
    deadline = time.monotonic() + RECEIPT_SECONDS
    while (result := await session.result()).status == "running" and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return result


def _was_streamed(streamed: str, output: object) -> bool:
    """A plugin may have rewritten the answer since. A typed one was streamed in the model's own spelling."""
    return streamed == output if isinstance(output, str) else bool(streamed)


async def _render_events(progress: CLIRenderer, events: AsyncGenerator[Event, None]) -> Result:
    async with aclosing(events):
        async for event in events:
            progress.show(event)
    assert isinstance(event, RunFinished)
    assert event.result
    return event.result


def _answer_questions(screen: ConsoleScreen, bench: CodingSession, result: Result, shown: set[str]) -> bool:
    """Answer the open questions that can be answered here. Returns whether the run has reason to go on."""
    answered = not (result.questions or result.wake_at)
    for question in result.questions:
        if bench.allows(question):  # By what was said of the one before.
            answered = True
        elif screen.interactive and question.id not in shown and not question.roles:
            shown.add(question.id)
            if answer := prompt_for_answer(screen, question, bench.preview(question), bench.always_rules(question)):
                answered = True
                try:
                    block_on(bench.answer(question.id, answer))
                except UsageError as error:  # Someone else was quicker.
                    screen.problem("warning", str(error))
    return answered


def _print_next_steps(
    screen: ConsoleScreen, flags: CommandFlags, bench: CodingSession, result: Result, shown: set[str]
) -> None:
    if result.error and result.status != "cancelled":
        screen.problem("error" if result.status == "failed" else "stopped", result.error)
    if result.status != "completed" and isinstance(flags.journals, InMemoryStore):
        screen.line("  The store was in memory, so this run cannot go on. Name a file with --store.")
        return
    for question in result.questions:
        if question.id not in shown:
            show_question(screen, question, bench.preview(question))
        ids = (result.session, question.id)
        if question.kind == "input":
            screen.line("  To answer:  ", flags.command("answer", *ids, "VALUE", "--resume"))
        else:
            roles = [word for role in question.roles for word in ("--role", role)]
            screen.line("  To approve: ", flags.command("approve", *ids, *roles, "--resume"))
            screen.line("  To deny:    ", flags.command("approve", *ids, "--deny", "--resume"))
    if result.wake_at:
        screen.line(f"  {format_wake_time(result.wake_at)}.")
    if result.status not in ("completed", "waiting") or result.wake_at:
        limit = exceeded_limit(result)
        screen.line("  To go on: ", flags.command("resume", result.session, *([f"--{limit}", "N"] if limit else [])))


def _read_stdin() -> str:
    try:
        data = sys.stdin.buffer.read(4 * MAX_TEXT + 4)
        if len(data) > 4 * MAX_TEXT + 3:
            raise UsageError(f"The goal has more than {MAX_TEXT:,} characters. Put it in a file.")
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise UsageError("Standard input is not UTF-8 text. Convert it to UTF-8.") from None


COMMANDS = (run, resume)
