"""One budget covers a whole run: its subagents, its retries, and every stretch between its pauses."""

from dataclasses import dataclass

from tierline.core.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits for one run. None lifts a limit.

    Args:
        steps: Model requests.
        tokens: Input and output together. Checked before each request, so those under way may pass it.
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

    def refuses(self, steps: int, tokens: int) -> str | None:
        """Why no further request may start, given what has been spent."""
        if self.steps is not None and steps >= self.steps:
            return _met(f"{self.steps:,} steps")
        if self.tokens is not None and tokens >= self.tokens:
            return _met(f"{self.tokens:,} tokens")
        return None

    @property
    def out_of_money(self) -> str:
        return _met(f"{self.usd:g} usd")

    @property
    def out_of_time(self) -> str:
        return _met(f"{self.seconds:g} seconds")


def _met(limit: str) -> str:
    return f"The run met its limit of {limit}. Resume it with a larger budget."
