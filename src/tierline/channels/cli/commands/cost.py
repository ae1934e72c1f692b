"""`tierline cost`: adds up the tokens and dollars of sessions.

A sum that leaves out a request whose price is not known says so, and is never shown as the cost.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date, datetime
from typing import Any

import click
import msgspec
from rich.cells import cell_len

from tierline.channels.cli.commands.audit import for_each_verified_journal
from tierline.channels.cli.options import CommandFlags, json_option, sessions_argument, store_option
from tierline.channels.common.format import format_count
from tierline.channels.common.screen import ConsoleScreen, abbreviate
from tierline.core.errors import UsageError
from tierline.core.records import StoredRecord
from tierline.governance.audit.cost import CostTotals, journal_costs
from tierline.governance.audit.verification import check_journals
from tierline.orchestration.sync import block_on

DATE_TYPE = click.DateTime(["%Y-%m-%d"])


@click.command()
@sessions_argument
@click.option(
    "--by",
    type=click.Choice(["session", "model", "user", "day"], case_sensitive=False),
    multiple=True,
    default=["session"],
    help="What a row is for. Repeatable. By default session.",
)
@click.option("--since", type=DATE_TYPE, metavar="YYYY-MM-DD", help="The first day to count, in UTC.")
@click.option("--until", type=DATE_TYPE, metavar="YYYY-MM-DD", help="The last day to count.")
@store_option
@json_option
def cost(
    session: tuple[str, ...],
    by: Sequence[str],
    since: datetime | None,
    until: datetime | None,
    store: str | None,
    as_json: bool,
) -> int:
    """Add up the tokens and dollars of the SESSIONs, or of all."""
    by = list(dict.fromkeys(by))
    first = since.date() if since else date.min
    last = until.date() if until else date.max
    if first > last:
        raise UsageError(f"--since {first} is after --until {last}, so no day would count.")
    sums: defaultdict[tuple[str | None, ...], CostTotals] = defaultdict(CostTotals)

    def add(id: str, records: Sequence[StoredRecord]) -> None:
        for (day, model, user), totals in journal_costs(records).items():
            if first <= day <= last:
                names = {"session": id, "model": model, "user": user, "day": day.isoformat()}
                sums[tuple(names[name] for name in by)] += totals

    code = block_on(for_each_verified_journal(check_journals(CommandFlags(store).existing_store(), session), add))
    screen = ConsoleScreen()
    total = sum(sums.values(), CostTotals())
    rows = sorted(sums.items(), key=lambda row: [name or "" for name in row[0]])
    if as_json:
        listed = [dict(zip(by, names, strict=True)) | _totals_to_json(totals) for names, totals in rows]
        screen.json({"rows": listed, "total": _totals_to_json(total)})
    elif not rows:
        screen.line("There are no model requests to count.")
    else:
        total_labels = ("Total", *("" for _ in by[1:]))
        _print_table(screen, by, [*rows, (total_labels, total)])
        if total.unpriced:
            screen.line(
                f"The cost of {format_count(total.unpriced, 'request')} is not known: the model had no price, or the "
                "request broke off. To price later ones, set price in [model_settings] or Model(price=...)."
            )
    return code


def _totals_to_json(totals: CostTotals) -> dict[str, Any]:
    known = round(totals.known_usd, 12)  # Without the rounding error of adding floats.
    return msgspec.structs.asdict(totals) | {
        "known_usd": None if totals.requests and totals.unpriced == totals.requests and not known else known,
        "usd": None if totals.unpriced else known,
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
