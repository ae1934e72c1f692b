"""`tierline sessions`: lists sessions. It only reads the store, and needs no model or configuration."""

import click

from tierline.channels.cli.options import CommandFlags, json_option, store_option
from tierline.channels.common.screen import ConsoleScreen, abbreviate
from tierline.coding.session import with_current_status
from tierline.core.store import SessionSummary, Store
from tierline.orchestration.sync import block_on


@click.command()
@click.option("--limit", type=click.IntRange(1, 10**9), default=30, show_default=True, help="How many to list.")
@store_option
@json_option
def sessions(limit: int, store: str | None, as_json: bool) -> None:
    """List the latest sessions."""
    screen = ConsoleScreen()
    found = block_on(_list_summaries(CommandFlags(store).existing_store(), limit))
    if as_json:
        screen.json([summary._asdict() | {"updated": summary.updated.isoformat()} for summary in found])
    elif not found:
        screen.line('There are no sessions here yet. Start one with: tierline run "your goal"')
    else:
        width = max(len("SESSION"), *(len(summary.session) for summary in found))
        screen.row((f"{'SESSION':{width}}  {'STATUS':11}  {'UPDATED':16}  GOAL", "bold"))
        for one in found:
            when = f"{one.updated.astimezone():%Y-%m-%d %H:%M}"
            screen.row(f"{one.session:{width}}  {one.status:11}  {when}  {abbreviate(one.goal, 60)}")


async def _list_summaries(store: Store, limit: int) -> list[SessionSummary]:
    return [await with_current_status(store, found) for found in await store.sessions(limit)]
