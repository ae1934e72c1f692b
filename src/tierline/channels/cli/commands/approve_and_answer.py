"""`tierline approve` and `tierline answer`: answer a question from any process. Only --resume needs the agent."""

from typing import Any

import click

from tierline.channels.cli.options import (
    CommandFlags,
    by_option,
    role_option,
    run_options,
    temporal_options,
)
from tierline.channels.cli.run_driver import describe_next_step, drive_run, reopen_session
from tierline.channels.common.questions import parse_arguments
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import SessionBusyError
from tierline.core.results import Answer
from tierline.orchestration.session_client import SessionClient, checked_session_id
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
@temporal_options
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
    session = flags.session_id(session)
    edited = None
    if arguments is not None:
        open_questions = block_on(SessionClient(flags.existing_store(), session).questions())
        asked = next((item.arguments for item in open_questions if item.id == question), {})
        edited = asked | parse_arguments(arguments)
    reply = Answer(approve=not deny, arguments=edited, reason=reason)
    return _submit_answer(flags, session, question, reply, by, roles, resuming)


@click.command()
@click.argument("session")
@click.argument("question")
@click.argument("value")
@click.option("--resume", "resuming", is_flag=True, help="Then go on with the run.")
@by_option
@temporal_options
@run_options
def answer(session: str, question: str, value: str, resuming: bool, by: str | None, **given: Any) -> int:
    """Give the VALUE that a QUESTION of a SESSION asks for."""
    reply = Answer(approve=True, value=value)
    flags = CommandFlags(**given)
    return _submit_answer(flags, flags.session_id(session), question, reply, by, (), resuming)


def _submit_answer(
    flags: CommandFlags, id: str, question: str, reply: Answer, by: str | None, roles: tuple[str, ...], resuming: bool
) -> int:
    screen = ConsoleScreen()
    verb = "Approved" if reply.approve else "Denied"
    if reply.value is not None:
        verb = "Answered"
    summary = block_on(flags.existing_store().summary(checked_session_id(id)))
    done = (
        f"{verb} {question} for the tenant {summary.tenant}." if summary and summary.tenant else f"{verb} {question}."
    )
    if not resuming:
        client = SessionClient(flags.existing_store(), id)
        block_on(client.answer(question, reply, by=by, roles=roles))
        result = block_on(client.result())
        if flags.as_json:
            flags.print_json_result(screen, result)
        screen.line(f"{done} {describe_next_step(flags, result)}")
        return 0
    # First, so that a mistake in the flags leaves the question open.
    coding_session, budget = reopen_session(screen, flags, id)
    block_on(coding_session.session.answer(question, reply, by=by, roles=roles))
    screen.line((done, "dim"))
    try:
        return drive_run(screen, flags, coding_session, budget=budget)
    except SessionBusyError:
        screen.line("The run is going on in another process.")
        return 0
