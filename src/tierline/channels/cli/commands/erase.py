"""`tierline erase`: erases a session's content, and keeps the record of who acted."""

import click

from tierline.channels.cli.options import CommandFlags, by_option, store_option, tenant_option
from tierline.channels.common.screen import ConsoleScreen
from tierline.coding.session_names import SessionNames
from tierline.foundation.text.escaping import escape_controls
from tierline.orchestration.admin.admin import Admin
from tierline.orchestration.sync import block_on


@click.command()
@click.argument("session")
@click.option("--reason", metavar="TEXT", required=True, help="Why, for the record. It is kept for good.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first, at a terminal.")
@by_option
@tenant_option
@store_option
def erase(session: str, reason: str, yes: bool, by: str | None, tenant: str | None, store: str | None) -> None:
    """Erase the content of a SESSION for good. Who acted and when, and what it cost, are kept."""
    screen = ConsoleScreen()
    flags = CommandFlags(store)
    session_store = flags.existing_store()
    session = flags.session_id(session)
    if screen.interactive and not yes:
        prompt = f"Erase the content of session {escape_controls(session)}? It cannot be undone."
        click.confirm(prompt, abort=True, err=True)
    erasure = block_on(Admin(session_store, tenant).erase(session, reason=reason, by=by))
    SessionNames(session_store).forget(session)
    screen.line(f"Session {session} was erased by {erasure.by} at {erasure.at:%Y-%m-%d %H:%M} UTC ({erasure.reason}).")
    screen.line(("That does not reach its notes, checkpoints, exports or backups.", "dim"))
    for fork in erasure.forks:
        screen.problem("warning", f"Session {fork} was forked from it, and still has a copy. Erase that too.")
