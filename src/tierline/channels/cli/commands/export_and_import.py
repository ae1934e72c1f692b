"""`tierline export` and `tierline import`: move a session by way of a file. Neither overwrites anything."""

from pathlib import Path

import click

from tierline.channels.cli.options import CommandFlags, by_option, store_option
from tierline.channels.cli.output.files import open_output, output_option
from tierline.channels.common.format import format_count
from tierline.channels.common.screen import ConsoleScreen
from tierline.foundation.stores import archive
from tierline.governance.audit.verification import check_journals
from tierline.orchestration.admin import retention
from tierline.orchestration.session_client import login_name
from tierline.orchestration.sync import block_on


@click.command()
@click.argument("session")
@output_option
@store_option
def export(session: str, output: str | None, store: str | None) -> int:
    """Write a SESSION as one JSON Lines file, to import, replay or keep."""
    flags = CommandFlags(store)
    session = flags.session_id(session)

    async def write() -> int:
        async for _, records, failure in check_journals(flags.existing_store(), [session]):
            if failure:
                ConsoleScreen().problem("error", f"{failure} An export of it would not verify.")
                return 1
            with open_output(output) as file:
                archive.write_archive(session, records, file)
        return 0

    return block_on(write())


@click.command("import")
@click.argument("file", type=Path)
@click.option("--session", "id", metavar="ID", help="Another id for it.")
@click.option("--trust", is_flag=True, help="Let it go on, with the server, folder and calls that the file names.")
@by_option
@store_option
def import_(file: Path, id: str | None, trust: bool, by: str | None, store: str | None) -> None:
    """Verify an exported FILE, add its session to the store to be read, and print its id."""
    screen = ConsoleScreen()
    flags = CommandFlags(store)
    session, records = archive.read_archive(file)
    id = session if id is None else id
    added = block_on(retention.import_session(flags.session_store, id, records, by=by or login_name(), trusted=trust))
    screen.row(added.session)
    note = {
        "imported": "It can be read. Only with --trust could it go on.",
        "erased": "Its content was erased.",
    }.get(added.status, "What was approved and has not run is asked again.")
    tenant = f" for the tenant {added.tenant}" if added.tenant else ""
    screen.line(f"Imported {format_count(len(records), 'event')}{tenant}. {note}")
