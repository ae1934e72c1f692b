"""`tierline cost`: adds up the tokens and dollars of sessions.

A sum that leaves out a request whose price is not known says so, and is never shown as the cost.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import click
from rich.cells import cell_len

from tierline.channels.cli.options import CommandFlags, json_option, sessions_argument, store_option, tenant_option
from tierline.channels.common.format import format_count
from tierline.channels.common.screen import ConsoleScreen, abbreviate
from tierline.core.errors import UsageError
from tierline.governance.audit.cost import CostTotals
from tierline.governance.audit.cost_report import COST_GROUPS, CostReport, CostRow, report_costs
from tierline.governance.audit.verification import EMPTY_STORE_MESSAGE, check_journals
from tierline.orchestration.sync import block_on

DATE_TYPE = click.DateTime(["%Y-%m-%d"])


@click.command()
@sessions_argument
@click.option(
    "--by",
    type=click.Choice(COST_GROUPS, case_sensitive=False),
    multiple=True,
    default=["session"],
    help="What a row is for. Repeatable. By default session.",
)
@click.option("--since", type=DATE_TYPE, metavar="YYYY-MM-DD", help="The first day to count, in UTC.")
@click.option("--until", type=DATE_TYPE, metavar="YYYY-MM-DD", help="The last day to count.")
@click.option("--user", metavar="NAME", help="Count only the runs that were for this user.")
@tenant_option
@store_option
@json_option
def cost(
    session: tuple[str, ...],
    by: Sequence[str],
    since: datetime | None,
    until: datetime | None,
    user: str | None,
    tenant: str | None,
    store: str | None,
    as_json: bool,
) -> int:
    """Add up the tokens and dollars of the SESSIONs, or of all."""
    first = since.date() if since else None
    last = until.date() if until else None
    if first and last and first > last:
        raise UsageError(f"--since {first} is after --until {last}, so no day would count.")
    flags = CommandFlags(store)
    session_store = flags.existing_store()
    session = flags.session_ids(session)
    journals = check_journals(session_store, session, tenant)
    report = block_on(report_costs(journals, by, since=first, until=last, user=user))
    screen = ConsoleScreen()
    for failure in report.left_out:
        screen.problem("error", f"{failure} It is left out.")
    if not block_on(session_store.ids("", 1)):
        screen.problem("warning", EMPTY_STORE_MESSAGE)
    total = report.total
    if as_json:
        listed = [_labels(report, row) | _totals_to_json(row) for row in report.rows]
        screen.json({"rows": listed, "total": _totals_to_json(total)})
    elif not report.rows:
        screen.line("There are no model requests to count.")
    else:
        rows = [(tuple(_labels(report, row).values()), row) for row in report.rows]
        total_labels = ("Total", *("" for _ in report.by[1:]))
        _print_table(screen, report.by, [*rows, (total_labels, total)])
        if total.unpriced:
            screen.line(
                f"The cost of {format_count(total.unpriced, 'request')} is not known: the model had no price, or the "
                "request broke off. To price later ones, set price in [model_settings] or Model(price=...)."
            )
    return int(bool(report.left_out))


def _labels(report: CostReport, row: CostRow) -> dict[str, str | None]:
    return {group: None if (label := getattr(row, group)) is None else str(label) for group in report.by}


def _totals_to_json(totals: CostTotals) -> dict[str, Any]:
    known = round(totals.known_usd, 12)  # Without the rounding error of adding floats.
    return {name: getattr(totals, name) for name in CostTotals.__struct_fields__} | {
        "known_usd": None if totals.requests and totals.unpriced == totals.requests and not known else known,
        "usd": totals.usd,
    }


def _format_dollars(totals: CostTotals) -> str:
    known = "<$0.0001" if 0 < totals.known_usd < 0.0001 else f"${totals.known_usd:,.4f}"
    if not totals.unpriced:
        return known
    return f"{known} + unknown" if totals.known_usd else "unknown"


def _print_table(
    screen: ConsoleScreen, by: Sequence[str], rows: list[tuple[tuple[str | None, ...], CostTotals]]
) -> None:
    lines = [[*(name.upper() for name in by), "REQUESTS", "TOKENS IN", "TOKENS OUT", "COST"]]
    for names, totals in rows:
        counts = (f"{count:,}" for count in (totals.requests, totals.input_tokens, totals.output_tokens))
        labels = ("(none)" if name is None else abbreviate(name, 200) for name in names)
        lines.append([*labels, *counts, _format_dollars(totals)])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = (cell + gaps[at] if at < len(by) else gaps[at] + cell for at, cell in enumerate(line))
        screen.row(("  ".join(cells), "bold" if number in (0, len(rows)) else ""))
