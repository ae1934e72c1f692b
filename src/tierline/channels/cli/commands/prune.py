"""`tierline prune`: removes sessions from the store."""

import re
from datetime import UTC, datetime, timedelta

import click
import msgspec

from tierline.channels.cli.options import CommandFlags, json_option, sessions_argument, store_option, tenant_option
from tierline.channels.common.format import format_count
from tierline.channels.common.screen import ConsoleScreen
from tierline.coding.session_names import SessionNames
from tierline.core.errors import UsageError
from tierline.orchestration.admin import retention
from tierline.orchestration.sync import block_on

_HOURS_PER_UNIT = {"h": 1, "d": 24, "w": 24 * 7}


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
@tenant_option
@store_option
@json_option
def prune(
    session: tuple[str, ...],
    older_than: str | None,
    status: tuple[str, ...],
    dry_run: bool,
    tenant: str | None,
    store: str | None,
    as_json: bool,
) -> None:
    """Remove old sessions that have ended, or these SESSIONs, and give the space back."""
    if older_than is None and not session:
        raise UsageError("Say what to remove: name the sessions, or give an age, such as --older-than 90d.")
    screen = ConsoleScreen()
    before = None if older_than is None else datetime.now(UTC) - _parse_age(older_than)
    flags = CommandFlags(store)
    session_store = flags.existing_store()
    session = flags.session_ids(session)

    async def prune_and_list() -> int:
        count = 0
        pruned = retention.prune_sessions(session_store, session, status, before, dry_run=dry_run, tenant=tenant)
        async for one in pruned:
            count += 1
            if not dry_run:
                SessionNames(session_store).forget(one.session)
            if as_json:
                fields = one._asdict()
                if not one.tenant:
                    del fields["tenant"]
                screen.json(msgspec.to_builtins(fields))
            else:
                when = f"{one.updated.astimezone():%Y-%m-%d %H:%M}" if one.updated else ""
                screen.row(
                    f"{one.status:11}  {when:16}  {one.session}", f"  (tenant {one.tenant})" if one.tenant else ""
                )
        return count

    count = block_on(prune_and_list())
    screen.line(f"{'Would remove' if dry_run else 'Removed'} {format_count(count, 'session')}.")
    if session and (kept := len(set(session)) - count):
        screen.line(f"Kept {kept} of those named, for their age or status. --status names others, such as waiting.")


def _parse_age(text: str) -> timedelta:
    if not (found := re.fullmatch(r"([0-9]{1,4}) ?([hdw])", text.strip().lower())):
        raise UsageError(f"{text!r:.40} is no age. Give up to 9999 hours, days or weeks, such as 12h, 90d or 4w.")
    return timedelta(hours=int(found[1]) * _HOURS_PER_UNIT[found[2]])
