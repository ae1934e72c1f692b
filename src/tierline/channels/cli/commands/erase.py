"""`tierline erase`: erases a session's content, and keeps the record of who acted."""

import click

from tierline.channels.cli.options import CommandFlags, by_option, store_option
from tierline.channels.common.screen import ConsoleScreen
from tierline.foundation.text.escaping import escape_controls
from tierline.governance.audit.verification import find_session_copies
from tierline.orchestration.admin import retention
from tierline.orchestration.session_client import login_name
from tierline.orchestration.sync import block_on


@click.command()
@click.argument("session")
@click.option("--reason", metavar="TEXT", required=True, help="Why, for the record. It is kept for good.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first, at a terminal.")
@by_option
@store_option
def erase(session: str, reason: str, yes: bool, by: str | None, store: str | None) -> None:
    """Erase the content of a SESSION for good. Who acted and when, and what it cost, are kept."""
    screen = ConsoleScreen()
    if screen.interactive and not yes:
        prompt = f"Erase the content of session {escape_controls(session)}? It cannot be undone."
        click.confirm(prompt, abort=True, err=True)
    session_store = CommandFlags(store).existing_store()
    event = block_on(retention.erase_session(session_store, session, by=by or login_name(), reason=reason))
    screen.line(f"Session {session} was erased by {event.actor} at {event.at:%Y-%m-%d %H:%M} UTC ({event.reason}).")
    screen.line(("That does not reach its notes, checkpoints, exports or backups.", "dim"))

    async def warn_of_forks() -> None:
        async for fork in find_session_copies(session_store, session):
            screen.problem("warning", f"Session {fork} was forked from it, and still has a copy. Erase that too.")

    block_on(warn_of_forks())
