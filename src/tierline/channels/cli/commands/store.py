"""`tierline store copy`: copies one store to another. What it cannot copy is named, and the exit code is 1."""

from collections import Counter

import click

from tierline.channels.common.format import format_count
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import UsageError
from tierline.foundation.stores import open_store
from tierline.foundation.stores.sqlite.store import SqliteStore
from tierline.orchestration.admin import store_copy
from tierline.orchestration.sync import block_on


@click.group()
def store() -> None:
    """Move the journals to another store."""


@store.command()
@click.argument("origin", metavar="FROM")
@click.argument("destination", metavar="TO")
def copy(origin: str, destination: str) -> int:
    """Copy all sessions, signals, notes and spending. FROM and TO are each a file or a postgresql:// URL.

    An empty FROM, "", is the store that this folder uses. Run it again to finish a copy, or to bring one up to date.
    """
    if ":memory:" in (origin, destination) or not destination:
        raise UsageError("Name a file or a postgresql:// URL on each side.")
    source = open_store(origin)
    target = open_store(destination)
    if isinstance(source, SqliteStore) and not source.path.exists():
        raise UsageError(f"There is no store at {source.path}. Check FROM.")
    if source is target:
        raise UsageError("FROM and TO are the same store. Name another to copy to.")
    screen = ConsoleScreen()
    counts = Counter[str]()

    async def copy_all() -> tuple[int, int, int]:
        async for one in store_copy.copy_sessions(source, target):
            counts[one.outcome] += 1
            if one.reason:
                screen.problem("error", f"Session {one.session} was not copied. {one.reason}")
        signals = await store_copy.copy_signals(source, target)
        return signals, await store_copy.copy_notes(source, target), await store_copy.copy_ledger(source, target)

    signals, notes, ledger_entries = block_on(copy_all())
    earlier = f" {counts['there']:,} had been copied before." if counts["there"] else ""
    screen.line(f"Copied {format_count(counts['copied'], 'session')}.{earlier}")
    others = f"{format_count(notes, 'note')} and {format_count(ledger_entries, 'booking')}"
    screen.line(f"The copy also has the {others} of the ledger.")
    if signals:
        screen.line(f"It has the {format_count(signals, 'signal')} that no session has taken yet.")
    if counts["refused"]:
        screen.line(f"Left behind: {format_count(counts['refused'], 'session')}.")
        return 1
    screen.line("Use only the copy from now on: a session that goes on in both stores does its work twice.")
    return 0
