"""`tierline approve`, `answer`, `cancel` and `fork`: control a session from any process.

They need no agent unless they are told to resume the session.
"""

from typing import Any

import click

from tierline.capabilities.a2a.toolset import is_remote_task
from tierline.channels.cli.commands.run import drive_run, reopen_session
from tierline.channels.cli.options import (
    CommandFlags,
    by_option,
    config_option,
    fleet_options,
    role_option,
    run_options,
    store_option,
)
from tierline.channels.common.questions import parse_arguments
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import SessionBusyError, UsageError
from tierline.orchestration.journal import read_state
from tierline.orchestration.session_client import SessionClient
from tierline.orchestration.sync import block_on


@click.command()
@click.argument("session")
@click.argument("question")
@click.option("--deny", is_flag=True, help="Refuse the call, or decline to answer.")
@click.option("--reason", metavar="TEXT", help="Tell the model why.")
@click.option("--arguments", metavar="JSON", help="Change these arguments, and approve the call so.")
@click.option("--resume", "resuming", is_flag=True, help="Then go on with the run.")
@by_option
@role_option
@fleet_options
@run_options
def approve(
    session: str,
    question: str,
    deny: bool,
    reason: str | None,
    arguments: str | None,
    resuming: bool,
    by: str | None,
    roles: tuple[str, ...],
    **given: Any,
) -> int:
    """Approve or deny the call that a QUESTION of a SESSION asks about."""
    flags = CommandFlags(**given)
    edited = None
    if arguments is not None:
        open_questions = block_on(SessionClient(flags.existing_journals(), session).questions())
        asked = next((item.arguments for item in open_questions if item.id == question), {})
        edited = asked | parse_arguments(arguments)
    reply = {"approve": not deny, "reason": reason, "arguments": edited, "by": by, "roles": roles}
    return _submit_answer(flags, session, question, reply, "Denied" if deny else "Approved", resuming)


@click.command()
@click.argument("session")
@click.argument("question")
@click.argument("value")
@click.option("--resume", "resuming", is_flag=True, help="Then go on with the run.")
@by_option
@fleet_options
@run_options
def answer(session: str, question: str, value: str, resuming: bool, by: str | None, **given: Any) -> int:
    """Give the VALUE that a QUESTION of a SESSION asks for."""
    return _submit_answer(
        CommandFlags(**given), session, question, {"approve": True, "value": value, "by": by}, "Answered", resuming
    )


def _submit_answer(
    flags: CommandFlags, id: str, question: str, reply: dict[str, Any], done: str, resuming: bool
) -> int:
    screen = ConsoleScreen()
    if not resuming:
        commands = SessionClient(flags.existing_journals(), id)
        block_on(commands.answer(question, **reply))
        result = block_on(commands.result())
        if flags.as_json:
            screen.json(result.to_dict())
        hosted = (found := block_on(flags.journals.summary(id))) and found.due
        going_on = f"To go on: {flags.command('resume', id)}"
        if hosted or result.status == "running":
            going_on = "Its server or a worker goes on with the run." if hosted else "The run is going on."
        screen.line(f"{done} {question}. {going_on}")
        return 0
    bench, budget = reopen_session(screen, flags, id)  # First, so that a mistake in the flags leaves the question open.
    block_on(bench.session.answer(question, **reply))
    screen.line((f"{done} {question}.", "dim"))
    try:
        return drive_run(screen, flags, bench, bench.resume_stream(budget=budget))
    except SessionBusyError:
        screen.line("The run is going on in another process.")
        return 0


@click.command()
@click.argument("session")
@by_option
@config_option
@click.option("--agent", metavar="MODULE:NAME", help="Its Agent, if that is written in Python and has remote agents.")
@store_option
def cancel(session: str, by: str | None, **given: Any) -> None:
    """Stop the run of a SESSION, and withdraw its questions."""
    flags = CommandFlags(**given)
    screen = ConsoleScreen()
    commands = SessionClient(flags.existing_journals(), session)
    status = block_on(commands.result()).status
    if status in ("new", "completed", "cancelled"):
        raise UsageError(f"Session {session} is {status}, so there is nothing to cancel.")
    calls = block_on(read_state(flags.existing_journals(), session)).open_calls("")
    if remote := [call.tool for call in calls if call.elicitation and is_remote_task(call.elicitation.state)]:
        try:  # Only the agent has the remote one's address and token.
            commands = reopen_session(screen, flags, session)[0].session
        except UsageError as error:
            screen.problem("warning", f"The task of the remote agent {remote[0]} is left waiting. {error}")
    block_on(commands.cancel(by=by))
    screen.line(f"Cancelled session {session}.")


@click.command()
@click.argument("session")
@click.option("--at", type=int, metavar="SEQ", help="The last event to keep, as `log` numbers them.")
@click.option("--session", "id", metavar="ID", help="The new session's id.")
@store_option
def fork(session: str, at: int | None, id: str | None, store: str | None) -> None:
    """Copy a SESSION into a new one, and print its id."""
    ConsoleScreen().row(block_on(SessionClient(CommandFlags(store).existing_journals(), session).fork(at, id=id)).id)


COMMANDS = (approve, answer, cancel, fork)
