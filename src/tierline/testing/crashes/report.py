"""What `crash_test` returns."""

from dataclasses import dataclass
from typing import Literal

CrashFailureKind = Literal["repeated_write", "no_replay", "effect_outside_step", "no_recovery"]


@dataclass(frozen=True)
class CrashFailure:
    """`trial` says where the run was stopped. Give it to `crash_test` as `only=` to run that trial alone."""

    kind: CrashFailureKind
    trial: str
    message: str

    def __str__(self) -> str:
        return f"{self.message}\n  To run only this trial: crash_test(..., only={self.trial!r})"

    __repr__ = __str__


@dataclass(frozen=True)
class CrashReport:
    """`trials` counts the runs with a fault. A failure that several of them show is listed once, with the first."""

    trials: int
    failures: list[CrashFailure]

    def __str__(self) -> str:
        return "\n".join([f"Trials: {self.trials}. Failures: {len(self.failures)}.", *map(str, self.failures)])
