"""The report of `make live`: a row for each check, a column for each model, and the reasons below."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from evals.live.trial import Outcome, Verdict
from tierline.foundation.models.model import provider_of

COLUMNS = 6  # Models in one table.
WIDTH = 120
MEANINGS = {
    Outcome.REFUSED: "The provider refused our request. That is Tierline's fault.",
    Outcome.WRONG: "Tierline got something else wrong.",
    Outcome.MODEL: "The request was accepted, but the model did not do as asked.",
    Outcome.ERROR: "The account, the network, the setup or the cap was in the way.",
    Outcome.UNSUPPORTED: "The model or its protocol does not support this.",
    Outcome.NOT_RUN: "Not run.",
    Outcome.OK: "Passed, with a note.",
}


@dataclass(frozen=True)
class Column:
    model: str
    verdicts: Mapping[str, Verdict]
    usd: float
    heading: str = ""


def report(columns: Sequence[Column]) -> str:
    providers = Counter(provider_of(column.model) for column in columns)
    columns = [
        replace(
            column, heading=provider_of(column.model) if providers[provider_of(column.model)] == 1 else column.model
        )
        for column in columns
    ]
    tables = [_table(columns[start : start + COLUMNS]) for start in range(0, len(columns), COLUMNS)]
    sections = [*tables, *(_reasons(columns, outcome) for outcome in MEANINGS), _totals(columns)]
    return "\n\n".join(filter(None, ("\n".join(lines) for lines in sections)))


def _table(columns: Sequence[Column]) -> Iterator[str]:
    rows = [["", *(column.heading for column in columns)]]
    rows += [[name, *(column.verdicts[name].outcome for column in columns)] for name in columns[0].verdicts]
    rows += [["cost", *(f"${column.usd:.4f}" for column in columns)]]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _reasons(columns: Sequence[Column], outcome: Outcome) -> Iterator[str]:
    """A reason is given once, for all the models and checks that share it."""
    models: dict[tuple[str, str], list[str]] = {}  # By the checks and their reason.
    for column in columns:
        checks: dict[str, list[str]] = {}  # By reason.
        for name, verdict in column.verdicts.items():
            if verdict.outcome is outcome and verdict.reason:
                checks.setdefault(verdict.reason.replace(column.model, "The model"), []).append(name)
        for reason, names in checks.items():
            which = "; ".join(names) if len(names) <= 4 else f"{len(names)} checks"
            models.setdefault((which, reason), []).append(column.heading)
    if models:
        yield f"{outcome}  {MEANINGS[outcome]}"
    for (which, reason), headings in models.items():
        line = f"{which} ({', '.join(headings)}): {reason}"
        yield textwrap.fill(line, WIDTH, initial_indent="  ", subsequent_indent="      ", break_on_hyphens=False)


def _totals(columns: Sequence[Column]) -> Iterator[str]:
    for column in columns:
        yield f"{column.model}: {_summary([column])}"
    if len(columns) > 1:
        yield f"In all: {_summary(columns)}"


def _summary(columns: Sequence[Column]) -> str:
    counts = Counter(verdict.outcome for column in columns for verdict in column.verdicts.values())
    names = {Outcome.NOT_RUN: "not run"}
    tally = ", ".join(f"{counts[outcome]} {names.get(outcome, outcome)}" for outcome in Outcome if counts[outcome])
    return f"{tally}; ${sum(column.usd for column in columns):.4f}"
