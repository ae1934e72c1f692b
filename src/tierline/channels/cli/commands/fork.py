"""`tierline fork`: copies a session. It needs no agent."""

import click

from tierline.channels.cli.options import (
    CommandFlags,
    store_option,
)
from tierline.channels.common.screen import ConsoleScreen
from tierline.coding.session_names import SessionNames
from tierline.orchestration.session_client import SessionClient
from tierline.orchestration.sync import block_on


@click.command()
@click.argument("session")
@click.option("--at", type=int, metavar="SEQ", help="The last event to keep, as `log` numbers them.")
@click.option("--session", "id", metavar="ID", help="The new session's id.")
@store_option
def fork(session: str, at: int | None, id: str | None, store: str | None) -> None:
    """Copy a SESSION into a new one, and print its id."""
    flags = CommandFlags(store)
    session_store = flags.existing_store()
    session = flags.session_id(session)
    forked = block_on(SessionClient(session_store, session).fork(at, id=id))
    SessionNames(session_store).mark_copy(forked.id, session, "fork")
    ConsoleScreen().row(forked.id)
