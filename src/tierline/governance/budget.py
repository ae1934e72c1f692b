"""`Budget`: the limits of one run, which cover its subagents, its retries and all its attempts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple, cast

from tierline.core.errors import UsageError
from tierline.core.results import BudgetLimit, SharedLimit
from tierline.core.tenants import scoped_name

LARGER_BUDGET_ADVICE = "Resume it with a larger budget."
DAY = 86_400
_TENANT_CAPS = ("tenant_usd_per_day", "tenant_usd_per_month")


def tenant_caps_of(limits: Mapping[str, Any]) -> dict[str, float]:
    return {name: limits[name] for name in _TENANT_CAPS if limits.get(name) is not None}


class SharedCap(NamedTuple):
    """A cap on the spending of many runs, which is counted in an account of the ledger."""

    limit: SharedLimit
    account: str
    usd: float

    def period_start(self, now: float) -> float:
        midnight = now - now % DAY
        days_into_month = datetime.fromtimestamp(now, UTC).day - 1
        return midnight - days_into_month * DAY if self.limit == "tenant_usd_per_month" else midnight


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits for one run. None lifts a limit.

    The last three outlast a run. A budget given to `run` keeps those of its agent, unless it names others. One given to
    `resume` keeps only the tenant's.

    Args:
        steps: Model requests.
        tokens: Input and output together. Checked before each request, so the last one may pass it.
        usd: Dollars. The most that a request could cost is reserved before it, so the cap is not passed.
        seconds: Time spent running, which leaves out time spent paused.
        usd_per_day: Dollars for all the runs of one `user` in one store that have this limit, from midnight UTC.
        tenant_usd_per_day: The same for all the runs of one tenant. It may be 0, for one with no credit left.
        tenant_usd_per_month: The same from the first of the month.

    Example:
        Agent(model, budget=Budget(steps=20, usd=0.50, tenant_usd_per_month=100))
    """

    steps: int | None = 50
    tokens: int | None = None
    usd: float | None = None
    seconds: float | None = None
    usd_per_day: float | None = None
    tenant_usd_per_day: float | None = None
    tenant_usd_per_month: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            kinds = (int,) if name in ("steps", "tokens") else (int, float)
            is_no_credit = name in _TENANT_CAPS and type(limit) in kinds and limit == 0
            if limit is not None and not is_no_credit and not (type(limit) in kinds and 0 < limit < 2**63):
                number = "number" if float in kinds else "whole number"
                raise UsageError(f"A budget's {name} must be a {number} above 0, not {limit!r}.")

    @property
    def tenant_caps(self) -> dict[str, float]:
        """Those that it sets."""
        return tenant_caps_of(vars(self))

    def as_record(self) -> dict[str, Any]:
        """As a journal has it, which is without the caps on tenants that it does not set."""
        return {
            name: limit for name, limit in asdict(self).items() if name in self.tenant_caps or name not in _TENANT_CAPS
        }

    def with_tenant_caps(self, fallback: "Budget") -> "Budget":
        """This budget, with the other's caps on tenants where it has none."""
        return replace(self, **cast(dict[str, Any], fallback.tenant_caps | self.tenant_caps))

    def with_user_cap(self, fallback: "Budget") -> "Budget":
        return replace(self, usd_per_day=self.usd_per_day or fallback.usd_per_day)

    def within(self, fallback: "Budget") -> "Budget":
        """This budget, with the other's limits where it names none. Its default of steps raises no lower limit."""
        named = {name: limit for name, limit in vars(self).items() if limit is not None or name == "steps"}
        if self.steps == Budget.steps:
            named["steps"] = min(filter(None, [self.steps, fallback.steps]))
        return replace(fallback, **named)

    def shared_caps(self, tenant: str | None, user: str | None) -> list[SharedCap]:
        """Always in this order, so that no two requests each hold what the other waits for."""
        caps: list[tuple[SharedLimit, str, float | None]] = [
            ("usd_per_day", f"usd {scoped_name(tenant, user)!r}", self.usd_per_day),
            ("tenant_usd_per_day", f"tenant's daily usd {tenant!r}", self.tenant_usd_per_day),
            ("tenant_usd_per_month", f"tenant's monthly usd {tenant!r}", self.tenant_usd_per_month),
        ]
        return [SharedCap(limit, account, usd) for limit, account, usd in caps if usd is not None]

    def share(self, fraction: float, spare_steps: int) -> "Budget":
        return Budget(
            steps=self.steps and max(1, self.steps - spare_steps),
            tokens=self.tokens and max(1, int(self.tokens * fraction)),
            usd=self.usd and self.usd * fraction,
            seconds=self.seconds and self.seconds * fraction,
        )

    def exceeded_limit(self, steps: int, tokens: int) -> BudgetLimit | None:
        """The limit that lets no further request start, given what has been spent."""
        if self.steps is not None and steps >= self.steps:
            return "steps"
        if self.tokens is not None and tokens >= self.tokens:
            return "tokens"
        return None

    def limit_message(self, limit: BudgetLimit) -> str:
        amount = f"{getattr(self, limit):,.15g}"
        if limit == "usd_per_day":
            return f"The user's limit of {amount} usd a day is met. Resume after midnight UTC."
        if limit == "tenant_usd_per_day":
            return f"The tenant's limit of {amount} usd a day is met. Resume after midnight UTC."
        if limit == "tenant_usd_per_month":
            return f"The tenant's limit of {amount} usd a month is met. Resume on the first of next month, in UTC."
        return f"The run met its limit of {amount} {limit}. {LARGER_BUDGET_ADVICE}"

    # The names under which these were first released.
    refuses = exceeded_limit
    met = limit_message
