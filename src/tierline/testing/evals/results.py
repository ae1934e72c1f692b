"""Eval result types and the results file.

Each attempt is appended as one line of JSON when it ends, so an interruption loses only those in progress.
"""

import codecs
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from tierline.core.errors import UsageError
from tierline.foundation.text.escaping import escape_controls

MAX_BYTES = 256 << 20


class EvalAttempt(Struct, frozen=True, tag="attempt"):
    """With the verdict "error", the model or the judge could not be had, so nothing is known of the agent."""

    case: str
    number: int
    digest: str  # Of the case, and of the flags that it ran under.
    verdict: Literal["passed", "failed", "error"]
    failures: tuple[str, ...]
    session: str
    model: str
    status: str
    output: str
    steps: int
    tokens: int
    usd: float | None
    seconds: float


class CaseScore(Struct, frozen=True):
    case: str
    passed: int
    attempts: int

    @property
    def rate(self) -> float:
        return self.passed / self.attempts


class BaselineComparison(Struct, frozen=True):
    """`passed` and `attempts` are the baseline's, on the cases that both have. `p` is that of a two-sided sign test."""

    passed: int
    attempts: int
    better: list[str]
    worse: list[str]
    new: list[str]
    not_run: list[str]
    p: float


class EvalReport(Struct, frozen=True, tag="report"):
    """What `evaluate` returns. It is true if every attempt passed, and as text it says why each other one did not.

    Attributes:
        passed: How many attempts passed.
        cases: The count for each case.
        attempts: Each attempt in full.
        baseline: The comparison with earlier results, if `tierline eval` was given some.

    Example:
        report = await evaluate(agent, [{"name": "count", "goal": "How many A-17?", "max_steps": 5}], repeat=3)
        assert report.score >= 0.9, str(report)
    """

    passed: int
    cases: list[CaseScore]
    attempts: list[EvalAttempt]
    baseline: BaselineComparison | None = None

    @property
    def failed(self) -> int:
        """The attempts that did not pass, with those whose model or judge could not be had."""
        return len(self.attempts) - self.passed

    @property
    def score(self) -> float:
        """The share of the attempts that passed, from 0 to 1."""
        return self.passed / len(self.attempts)

    @property
    def usd(self) -> float | None:
        """The cost of all attempts, without the judge's. None if a price is unknown."""
        costs = [attempt.usd for attempt in self.attempts if attempt.usd is not None]
        return sum(costs) if len(costs) == len(self.attempts) else None

    def __bool__(self) -> bool:
        return not self.failed

    def __str__(self) -> str:
        cost = "" if self.usd is None else f", for ${self.usd:.4f}"
        lines = [f"{self.passed} of {len(self.attempts)} attempts passed{cost}."]
        last_failures = {attempt.case: attempt.failures for attempt in self.attempts if attempt.failures}
        for score in self.cases:
            if failures := last_failures.get(score.case):
                lines.append(f"{score.case} passed {score.passed} of {score.attempts}:")
                lines += [f"  {' '.join(failure.split()):.800}" for failure in failures]
        return escape_controls("\n".join(lines))

    def __repr__(self) -> str:
        return str(self)


def scores_by_case(attempts: Iterable[EvalAttempt]) -> dict[str, CaseScore]:
    verdicts: dict[str, list[str]] = {}
    for attempt in attempts:
        verdicts.setdefault(attempt.case, []).append(attempt.verdict)
    return {case: CaseScore(case, each.count("passed"), len(each)) for case, each in verdicts.items()}


def read_results(path: Path) -> list[EvalAttempt]:
    """From a file of results, or a saved report. Of an attempt that was made again, the last counts."""
    return _decode_results(path, _read_results_bytes(path))


def reopen_results(path: Path) -> list[EvalAttempt]:
    """The attempts so far. A line that a crash cut short is removed, so that the next can follow."""
    if not path.exists():
        return []
    complete, newline, rest = _read_results_bytes(path).rpartition(b"\n")
    if not rest.startswith(b'{"type":"attempt"'[: len(rest)]):
        raise _unreadable_error(path, "its last line is no result")
    attempts = _decode_results(path, complete)
    os.truncate(path, len(complete + newline))
    return attempts


def append_result(path: Path, attempt: EvalAttempt) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.encode(attempt) + b"\n")


def _read_results_bytes(path: Path) -> bytes:
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise _unreadable_error(path, f"it must be a file of at most {MAX_BYTES >> 20} MiB")
    return path.read_bytes()


def _decode_results(path: Path, data: bytes) -> list[EvalAttempt]:
    try:
        lines = msgspec.json.Decoder(EvalAttempt | EvalReport).decode_lines(data.removeprefix(codecs.BOM_UTF8))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise _unreadable_error(path, str(error)) from None
    every = (each for line in lines for each in (line.attempts if isinstance(line, EvalReport) else [line]))
    return list({(attempt.case, attempt.number): attempt for attempt in every}.values())


def _unreadable_error(path: Path, reason: str) -> UsageError:
    return UsageError(
        f"{path} cannot be read as results: {reason}. Name a file that --results or --json wrote, in UTF-8."
    )
