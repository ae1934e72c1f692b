"""`tierline cancel`: stops a run from any process."""

from typing import Any

import click

from tierline.capabilities.a2a.toolset import is_remote_task
from tierline.channels.cli.options import (
    CommandFlags,
    by_option,
    config_option,
    store_option,
)
from tierline.channels.cli.run_driver import reopen_session
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import UsageError
from tierline.orchestration.journal import read_state
from tierline.orchestration.session_client import SessionClient
from tierline.orchestration.sync import block_on


@click.command()
@click.argument("session")
@by_option
@config_option
@click.option("--agent", metavar="MODULE:NAME", help="Its Agent, if that is written in Python and has remote agents.")
@store_option
def cancel(session: str, by: str | None, **given: Any) -> None:
    """Stop the run of a SESSION, and withdraw its questions."""
    flags = CommandFlags(**given)
    session = flags.session_id(session)
    screen = ConsoleScreen()
    client = SessionClient(flags.existing_store(), session)
    status = block_on(client.result()).status
    state = block_on(read_state(flags.existing_store(), session))
    if status in ("new", "completed", "cancelled") and not state.background:
        raise UsageError(f"Session {session} is {status}, so there is nothing to cancel.")
    calls = state.open_calls("")
    if remote := [call.tool for call in calls if call.elicitation and is_remote_task(call.elicitation.state)]:
        try:  # Only the agent has the remote one's address and token.
            client = reopen_session(screen, flags, session)[0].session
        except UsageError as error:
            screen.problem("warning", f"The task of the remote agent {remote[0]} is left waiting. {error}")
    block_on(client.cancel(by=by))
    screen.line(f"Cancelled session {session}.")
