"""Three-valued logic for rules: true, false or undecidable, which never turns into either of the others."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class UndecidableMatch:
    why: str  # It quotes the rule and never the call, as it goes into the journal and to the model.


MatchResult = bool | UndecidableMatch


def all_match(truths: Iterable[MatchResult]) -> MatchResult:
    return _short_circuit(False, truths)


def any_match(truths: Iterable[MatchResult]) -> MatchResult:
    return _short_circuit(True, truths)


def negate_match(truth: MatchResult) -> MatchResult:
    return truth if isinstance(truth, UndecidableMatch) else not truth


def _short_circuit(decisive: bool, truths: Iterable[MatchResult]) -> MatchResult:
    doubt = None
    for truth in truths:
        if truth is decisive:
            return decisive
        if isinstance(truth, UndecidableMatch):
            doubt = doubt or truth
    return doubt or not decisive
