"""`tierline cost`. A sum that leaves out a request whose price is not known says so, and is never shown as the cost."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date, datetime
from typing import Any

import click
import msgspec
from rich.cells import cell_len

from tierline.channels.cli.auditing import each_sound, sessions_argument
from tierline.channels.cli.options import Flags, json_option, store_option
from tierline.channels.cli.screen import Screen, brief
from tierline.channels.cli.wording import counted
from tierline.core.errors import UsageError
from tierline.core.records import Record
from tierline.governance.audit.checking import journals
from tierline.governance.audit.spending import Spend, spending
from tierline.orchestration.blocking import block_on

DAY = click.DateTime(["%Y-%m-%d"])


@click.command()
@sessions_argument
@click.option(
    "--by",
    type=click.Choice(["session", "model", "user", "day"], case_sensitive=False),
    multiple=True,
    default=["session"],
    help="What a row is for. Repeatable. By default session.",
)
@click.option("--since", type=DAY, metavar="YYYY-MM-DD", help="The first day to count, in UTC.")
@click.option("--until", type=DAY, metavar="YYYY-MM-DD", help="The last day to count.")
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
    by, first, last = list(dict.fromkeys(by)), since.date() if since else date.min, until.date() if until else date.max
    if first > last:
        raise UsageError(f"--since {first} is after --until {last}, so no day would count.")
    sums: defaultdict[tuple[str | None, ...], Spend] = defaultdict(Spend)

    def add(id: str, records: Sequence[Record]) -> None:
        for (day, model, user), spend in spending(records).items():
            if first <= day <= last:
                names = {"session": id, "model": model, "user": user, "day": day.isoformat()}
                sums[tuple(names[name] for name in by)] += spend

    code = block_on(each_sound(journals(Flags(store).existing_journals(), session), add))
    screen, total = Screen(), sum(sums.values(), Spend())
    rows = sorted(sums.items(), key=lambda row: [name or "" for name in row[0]])
    if as_json:
        listed = [dict(zip(by, names, strict=True)) | _fields(spend) for names, spend in rows]
        screen.json({"rows": listed, "total": _fields(total)})
    elif not rows:
        screen.line("There are no model requests to count.")
    else:
        _table(screen, by, [*rows, (("Total", *[""] * (len(by) - 1)), total)])
        if total.unpriced:
            screen.line(
                f"The cost of {counted(total.unpriced, 'request')} is not known: the model had no price, or the "
                "request broke off. To price later ones, set price in [model_settings] or Model(price=...)."
            )
    return code


def _fields(spend: Spend) -> dict[str, Any]:
    known = round(spend.known_usd, 12)  # Without the dust of adding floats.
    return msgspec.structs.asdict(spend) | {
        "known_usd": None if spend.requests and spend.unpriced == spend.requests and not known else known,
        "usd": None if spend.unpriced else known,
    }


def _dollars(spend: Spend) -> str:
    known = "<$0.0001" if 0 < spend.known_usd < 0.0001 else f"${spend.known_usd:,.4f}"
    return known if not spend.unpriced else f"{known} + unknown" if spend.known_usd else "unknown"


def _table(screen: Screen, by: Sequence[str], rows: list[tuple[tuple[str | None, ...], Spend]]) -> None:
    lines = [[*(name.upper() for name in by), "REQUESTS", "TOKENS IN", "TOKENS OUT", "COST"]]
    for names, spend in rows:
        counts = (f"{count:,}" for count in (spend.requests, spend.input_tokens, spend.output_tokens))
        lines.append([*("(none)" if name is None else brief(name, 200) for name in names), *counts, _dollars(spend)])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = (cell + gaps[at] if at < len(by) else gaps[at] + cell for at, cell in enumerate(line))
        screen.row(("  ".join(cells), "bold" if number in (0, len(rows)) else ""))


COMMANDS = (cost,)
