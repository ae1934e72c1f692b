"""`tierline export`, `import`, `erase` and `prune`: move sessions between stores, or remove them from one.

None of them overwrites anything.
"""

import re
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click
import msgspec

from tierline.channels.cli.commands.audit import sessions_argument
from tierline.channels.cli.options import CommandFlags, by_option, json_option, store_option
from tierline.channels.cli.output.files import open_output, output_option
from tierline.channels.common.format import format_count
from tierline.channels.common.screen import ConsoleScreen, escape_text
from tierline.core.errors import UsageError
from tierline.foundation.stores import archive
from tierline.governance.audit.verification import check_journals, find_session_copies
from tierline.orchestration.admin import retention
from tierline.orchestration.session_client import login_name
from tierline.orchestration.sync import block_on

_HOURS_PER_UNIT = {"h": 1, "d": 24, "w": 24 * 7}


@click.command()
@click.argument("session")
@output_option
@store_option
def export(session: str, output: str | None, store: str | None) -> int:
    """Write a SESSION as one JSON Lines file, to import, replay or keep."""

    async def write() -> int:
        async for _, records, fault in check_journals(CommandFlags(store).existing_journals(), [session]):
            if fault:
                ConsoleScreen().problem("error", f"{fault} An export of it would not verify.")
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
    (session, records) = archive.read_archive(file)
    adding = retention.import_session(
        flags.journals, session if id is None else id, records, by=by or login_name(), trusted=trust
    )
    added = block_on(adding)
    screen.row(added.session)
    fate = {
        "imported": "It can be read. Only with --trust could it go on.",
        "erased": "Its content was erased.",
    }.get(added.status, "What was approved and has not run is asked again.")
    screen.line(f"Imported {format_count(len(records), 'event')}. {fate}")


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
        click.confirm(
            f"Erase the content of session {escape_text(session)}? It cannot be undone.", abort=True, err=True
        )
    kept = CommandFlags(store).existing_journals()
    event = block_on(retention.erase_session(kept, session, by=by or login_name(), reason=reason))
    screen.line(f"Session {session} was erased by {event.actor} at {event.at:%Y-%m-%d %H:%M} UTC ({event.reason}).")
    screen.line(("That does not reach its notes, checkpoints, exports or backups.", "dim"))

    async def name_forks() -> None:
        async for fork in find_session_copies(kept, session):
            screen.problem("warning", f"Session {fork} was forked from it, and still has a copy. Erase that too.")

    block_on(name_forks())


@click.command()
@sessions_argument
@click.option("--older-than", metavar="AGE", help="The time since the last event, such as 12h, 90d or 4w.")
@click.option(
    "--status",
    type=click.Choice(retention.FINISHED_STATUSES + retention.UNFINISHED_STATUSES),
    metavar="STATUS",
    multiple=True,
    default=retention.FINISHED_STATUSES,
    help=(
        f"Repeatable. By default {', '.join(retention.FINISHED_STATUSES)}. The others: "
        f"{', '.join(retention.UNFINISHED_STATUSES)}."
    ),
)
@click.option("--dry-run", is_flag=True, help="List them, and remove nothing.")
@store_option
@json_option
def prune(
    session: tuple[str, ...],
    older_than: str | None,
    status: tuple[str, ...],
    dry_run: bool,
    store: str | None,
    as_json: bool,
) -> None:
    """Remove old sessions that have ended, or these SESSIONs, and give the space back."""
    if older_than is None and not session:
        raise UsageError("Say what to remove: name the sessions, or give an age, such as --older-than 90d.")
    screen = ConsoleScreen()
    before = None if older_than is None else datetime.now(UTC) - _parse_age(older_than)

    async def show(pruned: AsyncIterator[retention.PruneResult]) -> int:
        count = 0
        async for one in pruned:
            count += 1
            if as_json:
                screen.json(msgspec.to_builtins(one._asdict()))
            else:
                when = f"{one.updated.astimezone():%Y-%m-%d %H:%M}" if one.updated else ""
                screen.row(f"{one.status:11}  {when:16}  {one.session}")
        return count

    count = block_on(
        show(
            retention.prune_sessions(CommandFlags(store).existing_journals(), session, status, before, dry_run=dry_run)
        )
    )
    screen.line(f"{'Would remove' if dry_run else 'Removed'} {format_count(count, 'session')}.")
    if session and (kept := len(set(session)) - count):
        screen.line(f"Kept {kept} of those named, for their age or status. --status names others, such as waiting.")


def _parse_age(text: str) -> timedelta:
    if not (found := re.fullmatch(r"([0-9]{1,4}) ?([hdw])", text.strip().lower())):
        raise UsageError(f"{text!r:.40} is no age. Give up to 9999 hours, days or weeks, such as 12h, 90d or 4w.")
    return timedelta(hours=int(found[1]) * _HOURS_PER_UNIT[found[2]])


COMMANDS = (export, import_, erase, prune)
