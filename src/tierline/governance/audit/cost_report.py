"""Cost reports: the cost of many journals, in rows by session, tenant, user, model or day."""

from collections import defaultdict
from collections.abc import AsyncIterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any, Literal, cast, get_args

import msgspec

from tierline.core.errors import StoreError, UsageError
from tierline.governance.audit.cost import CostTotals, journal_costs
from tierline.governance.audit.verification import AuditFailure, CheckedJournal, tenant_of

CostGroup = Literal["session", "model", "user", "day", "tenant"]
COST_GROUPS: tuple[CostGroup, ...] = get_args(CostGroup)


class CostRow(CostTotals, frozen=True):
    """The `CostTotals` of one group in a `CostReport`.

    Attributes:
        session, model, user, day, tenant: The group's labels. One is None if the report is not by it, or if the group
            has no user or tenant.

    Example:
        for row in (await admin.cost(by="user")).rows:
            print(row.tenant, row.user, row.requests, row.usd)
    """

    session: str | None = None
    model: str | None = None
    user: str | None = None
    day: date | None = None
    tenant: str | None = None


@dataclass(frozen=True)
class CostReport:
    """What `Admin.cost` returns.

    Attributes:
        by: The labels that the rows have. "tenant" comes with "user" if any of the users has a tenant.
        rows: One for each group, in the order of those labels.
        total: The sum of the rows.
        left_out: The journals that do not verify, and so are not counted. Each has a `session` and a `message`.

    Example:
        dollars = {row.tenant: row.usd for row in (await admin.cost(by="tenant")).rows}
    """

    by: list[CostGroup]
    rows: list[CostRow]
    total: CostTotals
    left_out: list[AuditFailure]


async def report_costs(
    journals: AsyncIterable[CheckedJournal],
    by: str | Sequence[str],
    *,
    since: date | None = None,
    until: date | None = None,
    user: str | None = None,
) -> CostReport:
    asked = _checked_groups(by)
    first = _checked_day(since, "since") or date.min
    last = _checked_day(until, "until") or date.max
    if first > last:
        raise UsageError(f"since ({first}) is after until ({last}), so no day would count.")
    groups = asked
    if "tenant" not in asked and ("user" in asked or user is not None):  # A name means one person only in one tenant.
        groups = ["tenant", *asked]
    sums: defaultdict[tuple[Any, ...], CostTotals] = defaultdict(CostTotals)
    left_out = []
    async for session, records, failure in journals:
        if failure:
            left_out.append(failure)
            continue
        try:
            tenant = tenant_of(records)
            costs = journal_costs(records)
        except StoreError as error:  # Such as an event of a later release.
            left_out.append(AuditFailure(session, None, str(error)))
            continue
        for key, totals in costs.items():
            if first <= key.day <= last and user in (None, key.user):
                labels = key._asdict() | {"session": session, "tenant": tenant}
                sums[tuple(labels[group] for group in groups)] += totals
    rows = [
        CostRow(**msgspec.structs.asdict(sums[labels]), **dict(zip(map(str, groups), labels, strict=True)))
        for labels in sorted(sums, key=lambda labels: [label or "" for label in labels])
    ]
    has_tenants = any(row.tenant for row in rows)
    return CostReport(groups if has_tenants else asked, rows, sum(sums.values(), CostTotals()), left_out)


def _checked_groups(by: object) -> list[CostGroup]:
    groups = list(by) if isinstance(by, list | tuple) else [by]
    if not groups or any(group not in COST_GROUPS for group in groups):
        raise UsageError(f"by must be one of {', '.join(COST_GROUPS)}, or a list of those, not {by!r:.60}.")
    return cast(list[CostGroup], list(dict.fromkeys(groups)))


def _checked_day(day: object, name: str) -> date | None:
    if isinstance(day, datetime) or not isinstance(day, date | None):
        raise UsageError(f"Cost is counted by whole days in UTC, so {name} must be a datetime.date, not {day!r:.60}.")
    return day
