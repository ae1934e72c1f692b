"""`tierline sessions`: lists sessions. It only reads the store, and needs no model or configuration."""

from contextlib import suppress
from typing import Any

import click
from rich.cells import cell_len, set_cell_size

from tierline.channels.cli.options import CommandFlags, json_option, store_option, tenant_option
from tierline.channels.common.format import format_signals
from tierline.channels.common.screen import ConsoleScreen
from tierline.coding.automatic_answers import access_of
from tierline.coding.session_names import SessionNames
from tierline.core.errors import TierlineError
from tierline.core.store import SessionSummary, Store
from tierline.orchestration.admin.admin import MAX_LISTED_SESSIONS, Admin
from tierline.orchestration.journal import read_state
from tierline.orchestration.sync import block_on


@click.command()
@click.option(
    "--limit", type=click.IntRange(1, MAX_LISTED_SESSIONS), default=30, show_default=True, help="How many to list."
)
@tenant_option
@store_option
@json_option
def sessions(limit: int, tenant: str | None, store: str | None, as_json: bool) -> None:
    """List the latest sessions."""
    screen = ConsoleScreen()
    session_store = CommandFlags(store).existing_store()
    found = block_on(Admin(session_store, tenant).sessions(limit=limit))
    names = SessionNames(session_store)
    if as_json:
        screen.json([_summary_to_json(summary, names) for summary in found])
    elif found:
        _print_table(screen, found, names, block_on(_describe_waits(session_store, found)))
    elif tenant:
        screen.line(f"The tenant {tenant} has no sessions here.")
    else:
        screen.line('There are no sessions here yet. Start one with: tierline run "your goal"')


def _summary_to_json(summary: SessionSummary, names: SessionNames) -> dict[str, Any]:
    fields = summary._asdict() | {"updated": summary.updated.isoformat()}
    if summary.status != "erased" and (name := names.name(summary.session)):
        fields["name"] = name
    return fields | {"tenant": summary.tenant} if summary.tenant else fields


async def _describe_waits(store: Store, found: list[SessionSummary]) -> dict[str, str]:
    """By session. One that cannot be read is still listed."""
    waits = {}
    for summary in found:
        if summary.status == "waiting":
            with suppress(TierlineError):
                state = await read_state(store, summary.session)
                parts = [format_signals(names)] if (names := state.signals.awaited_names) else []
                parts += [
                    f"approval of {question.id}, with access to {' and '.join(access.items)}"
                    for question in state.result().questions
                    if (access := access_of(question))
                ]
                waits[summary.session] = "; ".join(parts)
    return waits


def _print_table(
    screen: ConsoleScreen, found: list[SessionSummary], titles: SessionNames, waits: dict[str, str]
) -> None:
    width = max(len("SESSION"), *(len(summary.session) for summary in found))
    tenant_width = max((cell_len(summary.tenant) for summary in found if summary.tenant), default=0)

    def line(session: str, tenant: str, status: str, updated: str, goal: str) -> str:
        tenant_cell = set_cell_size(tenant, max(tenant_width, len("TENANT")) + 2) if tenant_width else ""
        return f"{session:{width}}  {tenant_cell}{status:11}  {updated:16}  {goal}"

    screen.row((line("SESSION", "TENANT", "STATUS", "UPDATED", "GOAL"), "bold"))
    for one in found:
        updated = f"{one.updated.astimezone():%Y-%m-%d %H:%M}"
        wait = f"  (waits for {awaited})" if (awaited := waits.get(one.session)) else ""
        screen.row(line(one.session, one.tenant or "", one.status, updated, titles.title(one)), (wait, "dim"))
