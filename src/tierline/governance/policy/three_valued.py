"""Three-valued logic for rules: true, false or undecidable, which never turns into either of the others."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class UndecidableMatch:
    reason: str  # It quotes the rule and never the call, as it goes into the journal and to the model.


MatchResult = bool | UndecidableMatch


def all_match(results: Iterable[MatchResult]) -> MatchResult:
    return _short_circuit(False, results)


def any_match(results: Iterable[MatchResult]) -> MatchResult:
    return _short_circuit(True, results)


def negate_match(result: MatchResult) -> MatchResult:
    return result if isinstance(result, UndecidableMatch) else not result


def _short_circuit(decisive: bool, results: Iterable[MatchResult]) -> MatchResult:
    undecidable = None
    for result in results:
        if result is decisive:
            return decisive
        if isinstance(result, UndecidableMatch):
            undecidable = undecidable or result
    return undecidable or not decisive
