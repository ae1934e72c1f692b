"""What a rule says of a call: yes, no, or that it cannot tell. Doubt never turns into either of the others."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Doubt:
    why: str  # It quotes the rule and never the call, as it goes into the journal and to the model.


Truth = bool | Doubt


def every(truths: Iterable[Truth]) -> Truth:
    return _settled_by(False, truths)


def some(truths: Iterable[Truth]) -> Truth:
    return _settled_by(True, truths)


def negated(truth: Truth) -> Truth:
    return truth if isinstance(truth, Doubt) else not truth


def _settled_by(decisive: bool, truths: Iterable[Truth]) -> Truth:
    doubt = None
    for truth in truths:
        if truth is decisive:
            return decisive
        if isinstance(truth, Doubt):
            doubt = doubt or truth
    return doubt or not decisive
