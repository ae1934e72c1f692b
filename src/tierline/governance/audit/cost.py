"""The cost of a journal's model requests. A request with no known price is counted apart, and never as free."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

import msgspec

from tierline.core import events as e
from tierline.core.errors import StoreError
from tierline.core.records import StoredRecord, count_copied_events, erasure_event, to_event

_COST_EVENTS = (e.RunStarted.type, e.ModelStarted.type, e.ModelFinished.type)
# Failures that come before a model does any work.
_UNBILLED_FAILURES = ("auth", "quota", "rate", "overflow", "request")


class CostKey(NamedTuple):
    day: date  # In UTC, when the request began.
    model: str
    user: str | None


class CostTotals(msgspec.Struct, frozen=True):
    """What some model requests used.

    Attributes:
        requests: How many there were.
        input_tokens, output_tokens: Their tokens, as in `Usage`.
        known_usd: The dollars of those whose price is known.
        unpriced: The requests that `known_usd` leaves out, in whole or in part.

    Example:
        totals = (await admin.cost()).total
        print(totals.requests, totals.input_tokens, totals.output_tokens, totals.usd)
    """

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    known_usd: float = 0.0
    unpriced: int = 0

    @property
    def usd(self) -> float | None:
        """The cost in dollars, or None if that of any request is not known."""
        return None if self.unpriced else round(self.known_usd, 12)  # Without the rounding error of adding floats.

    def __add__(self, other: "CostTotals") -> "CostTotals":
        return CostTotals(*(getattr(self, name) + getattr(other, name) for name in CostTotals.__struct_fields__))


class _RetainedCost(CostTotals, frozen=True, kw_only=True):
    day: date
    model: str
    user: str | None


def journal_costs(records: Sequence[StoredRecord]) -> dict[CostKey, CostTotals]:
    """What a verified journal's own requests used. Those that a fork copied belong to the session that made them."""
    if erased := erasure_event(records):
        try:
            retained = msgspec.convert(erased.spent, list[_RetainedCost])
        except msgspec.ValidationError as error:
            raise StoreError(
                f"Session {erased.session} has an erasure that Tierline did not write ({error})."
            ) from None
        return {
            CostKey(cost.day, cost.model, cost.user): msgspec.convert(cost, CostTotals, from_attributes=True)
            for cost in retained
        }
    spent: defaultdict[CostKey, CostTotals] = defaultdict(CostTotals)
    users: dict[int, str | None] = {}
    # By path. A plugin may ask again before one is recorded.
    in_flight: defaultdict[str, list[CostKey]] = defaultdict(list)
    copied_events = count_copied_events(records)
    user = None
    for event in (to_event(record) for record in records if record.type in _COST_EVENTS):
        match event:
            case e.RunStarted():
                user = users.setdefault(event.run, event.user)
                in_flight.clear()
            case e.ModelStarted() if event.seq > copied_events:
                # One that was cut off may have been charged for, so it stays unpriced unless it finishes.
                key = CostKey(event.at.date(), event.model, user)
                in_flight[event.path].append(key)
                spent[key] += CostTotals(requests=1, unpriced=1)
            case e.ModelFinished() if in_flight.get(event.path):
                usage = event.reply.usage
                key = in_flight[event.path].pop(-1 if event.failure else 0)
                unpriced = -1 if _is_priced(event) else 0
                spent[key] += CostTotals(0, usage.input_tokens, usage.output_tokens, usage.usd or 0, unpriced)
    return spent


def _is_priced(event: e.ModelFinished) -> bool:
    """A provider may charge for all of a reply that timed out or broke off, whatever it had counted by then."""
    usage = event.reply.usage
    if event.failure in _UNBILLED_FAILURES and not (usage.input_tokens or usage.output_tokens):
        return True
    return usage.usd is not None and event.failure != "transport"


def costs_to_retain(records: Sequence[StoredRecord]) -> tuple[dict[str, object], ...]:
    """A journal's spending, as the event that erases it records it."""
    return tuple(
        msgspec.to_builtins(key._asdict()) | msgspec.to_builtins(totals)
        for key, totals in journal_costs(records).items()
    )
