"""`Budget`: the limits of one run, which cover its subagents, its retries and all its attempts."""

from dataclasses import dataclass

from tierline.core.errors import UsageError
from tierline.core.results import BudgetLimit

LARGER_BUDGET_ADVICE = "Resume it with a larger budget."


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits for one run. None lifts a limit.

    Args:
        steps: Model requests.
        tokens: Input and output together. Checked before each request, so the last one may pass it.
        usd: Dollars. The most that a request could cost is reserved before it, so the cap is not passed.
        seconds: Time spent running, which leaves out time spent paused.
        usd_per_day: Dollars for all the runs of one `user` in one store that have this limit, from midnight UTC.
    """

    steps: int | None = 50
    tokens: int | None = None
    usd: float | None = None
    seconds: float | None = None
    usd_per_day: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            kinds = (int,) if name in ("steps", "tokens") else (int, float)
            if limit is not None and not (type(limit) in kinds and 0 < limit < 2**63):
                number = "number" if float in kinds else "whole number"
                raise UsageError(f"A budget's {name} must be a {number} above 0, not {limit!r}.")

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
        return f"The run met its limit of {amount} {limit}. {LARGER_BUDGET_ADVICE}"

    # The names under which these were first released.
    refuses = exceeded_limit
    met = limit_message
