"""Judges a crash trial, against the runs that had no fault."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise
from operator import or_
from typing import NamedTuple

from tierline.core.json_values import as_text
from tierline.core.results import UndoItem
from tierline.orchestration.state.session_state import SessionState
from tierline.testing.crashes.report import CrashFailureKind
from tierline.testing.crashes.trial import CrashTrialOutcome

_DECLARE_WRITE_ADVICE = "Declare the tool that does it a write, or have it use ctx.idempotency_key."
_MOVE_TO_STEP_ADVICE = "Move that into a tool, and call it with ctx.call."


class TrialFinding(NamedTuple):
    kind: CrashFailureKind
    subject: str  # What tells it from others of its kind.
    message: str


def find_failures(outcome: CrashTrialOutcome, baselines: Sequence[CrashTrialOutcome]) -> Iterator[TrialFinding]:
    """There is a baseline for each version of the agent that the trial has run."""
    observation = outcome.observation
    yield from _repeated_writes(outcome, baselines)
    yield from _repeated_effects(outcome, baselines)
    for message, kind in observation.wrong_hooks.items():
        yield TrialFinding(kind, message, message)
    for effect in observation.effects:
        yield TrialFinding("effect_outside_step", effect, f"{effect} {_MOVE_TO_STEP_ADVICE}")
    for workflow, reason in observation.mismatches.items():
        advice = "Put whatever varies, such as the time or a random id, into ctx.record."
        yield TrialFinding("no_replay", workflow, f"{workflow} does not replay: {reason}. {advice}")
    yield from _wrong_undos(outcome, baselines)
    yield from _wrong_ending(outcome, baselines)


def undo_results(state: SessionState) -> list[UndoItem]:
    """What last became of each write that any undo has dealt with."""
    ends = sorted((undo.end for undos in state.undos.values() for undo in undos if undo.end), key=lambda end: end.seq)
    return list({item.path: item for end in ends for item in end.items}.values())


def _repeated_writes(outcome: CrashTrialOutcome, baselines: Sequence[CrashTrialOutcome]) -> Iterator[TrialFinding]:
    for call, paths in outcome.observation.writes.items():
        expected = max(1, *(len(baseline.observation.writes.get(call, ())) for baseline in baselines))
        if len(paths) > expected:
            times = f"{len(paths)} times and not {expected}, at {' and '.join(paths)}"
            advice = "Check its reconcile hook, and whatever calls it again."
            yield TrialFinding("repeated_write", call, f"The write {call} ran {times}. {advice}")


def _repeated_effects(outcome: CrashTrialOutcome, baselines: Sequence[CrashTrialOutcome]) -> Iterator[TrialFinding]:
    before_undo = reduce(or_, (baseline.effects_before_undo for baseline in baselines))
    at_end = reduce(or_, (baseline.effects for baseline in baselines))
    for effect, count in (outcome.effects_before_undo | outcome.effects).items():
        if count > (expected := max(1, before_undo[effect], at_end[effect])):
            message = f"{effect:.300} happened {count} times and not {expected}. {_DECLARE_WRITE_ADVICE}"
            yield TrialFinding("repeated_write", effect, message)
    # Rows with ids all differ, so only their number shows a repeat. An undo adds rows or removes them.
    if any(_undone_tools(outcome) == _undone_tools(baseline) for baseline in baselines):
        for effects, usual in ((outcome.effects_before_undo, before_undo), (outcome.effects, at_end)):
            if effects.total() > usual.total() and max(effects.values()) == 1:
                counts = f"{effects.total()} effects and not {usual.total()}"
                message = f"There were {counts}: {', '.join(effects):.500}. {_DECLARE_WRITE_ADVICE}"
                yield TrialFinding("repeated_write", "", message)


def _undone_tools(outcome: CrashTrialOutcome) -> tuple[bool, Counter[str]]:
    """With whether a workflow undid itself."""
    undone = Counter(item.tool for item in undo_results(outcome.state) if item.status == "undone")
    return outcome.result.undo is not None, undone


def _wrong_undos(outcome: CrashTrialOutcome, baselines: Sequence[CrashTrialOutcome]) -> Iterator[TrialFinding]:
    observation = outcome.observation
    reversible = {item.tool for baseline in baselines for item in undo_results(baseline.state) if item.undo_tool}
    for item in undo_results(outcome.state):
        has_failed = item.status == "failed" and item.path not in observation.interrupted_undos
        if has_failed or (item.status == "irreversible" and item.tool in reversible):
            message = f"The write {item.tool} {as_text(item.arguments):.300} was not undone. {item.reason}"
            yield TrialFinding("wrong_undo", item.tool, message)
    for paths in observation.undos.values():
        for first, second in pairwise(outcome.state.acting_calls[path] for path in paths):
            if first.result and second.request and first.result.seq < second.request.seq:
                message = f"The write at {first.path} was undone before the later one at {second.path}."
                yield TrialFinding("wrong_undo", "", message)


def _wrong_ending(outcome: CrashTrialOutcome, baselines: Sequence[CrashTrialOutcome]) -> Iterator[TrialFinding]:
    ending = outcome.state.ending
    if outcome.observation.is_deployed and ending and ending.cause == "code":
        message = f"The run does not go on after the deploy. {ending.error}"
        yield TrialFinding("incompatible_deploy", ending.remedy or message, message)
        return
    is_usual = outcome.has_undone_itself and any(baseline.has_undone_itself for baseline in baselines)
    # A run may well stop over a write whose outcome is unknown, or that was not made.
    is_excused = outcome.observation.mismatches or outcome.has_interrupted_write
    if outcome.result.status != "completed" and not (is_usual or is_excused):
        yield TrialFinding("no_recovery", outcome.problem, f"The run {outcome.problem}")
