"""What `crash_test` returns."""

from dataclasses import dataclass
from typing import Literal

CrashFailureKind = Literal[
    "repeated_write", "no_replay", "effect_outside_step", "no_recovery", "wrong_undo", "incompatible_deploy"
]


@dataclass(frozen=True)
class CrashFailure:
    """One thing that went wrong in a `crash_test`.

    Attributes:
        kind: "repeated_write", "no_replay", "effect_outside_step", "no_recovery", "wrong_undo" or
            "incompatible_deploy".
        trial: Where the run was stopped. Give it to `crash_test` as `only=` to run that trial alone.
        message: What went wrong.

    Example:
        for failure in (await crash_test(lambda: agent, "How many A-17?")).failures:
            print(failure.kind, failure.trial, failure.message)
    """

    kind: CrashFailureKind
    trial: str
    message: str

    def __str__(self) -> str:
        return f"{self.message}\n  To run only this trial: crash_test(..., only={self.trial!r})"

    __repr__ = __str__


@dataclass(frozen=True)
class CrashReport:
    """What `crash_test` returns.

    Attributes:
        trials: How many runs had a fault.
        failures: What went wrong. A failure that several trials show is listed once, with the first.

    Example:
        report = await crash_test(lambda: agent, "How many A-17?")
        assert report.trials and not report.failures, report
    """

    trials: int
    failures: list[CrashFailure]

    def __str__(self) -> str:
        return "\n".join([f"Trials: {self.trials}. Failures: {len(self.failures)}.", *map(str, self.failures)])
