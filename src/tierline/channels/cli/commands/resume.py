"""`tierline resume`: goes on with the last run of a session."""

from typing import Any

import click

from tierline.channels.cli.options import CommandFlags, run_options, temporal_options
from tierline.channels.cli.run_driver import drive_run, reopen_session
from tierline.channels.common.screen import ConsoleScreen


@click.command()
@click.argument("session")
@click.option("--retry-failed", is_flag=True, help="Try a workflow's failed steps again, also if it has completed.")
@temporal_options
@run_options
def resume(session: str, retry_failed: bool, **given: Any) -> int:
    """Go on with a SESSION, by its id or name, after a question, a limit, a failure or a crash."""
    flags = CommandFlags(**given)
    screen = ConsoleScreen()
    coding_session, budget = reopen_session(screen, flags, flags.session_id(session))
    first_attempt = coding_session.retry_stream(budget) if retry_failed else None
    return drive_run(screen, flags, coding_session, budget=budget, first_attempt=first_attempt)
