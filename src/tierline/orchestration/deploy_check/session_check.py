"""Says from a dry run whether one session would go on. A failure that a placeholder may have caused is no verdict."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tierline.core import events as e
from tierline.core.context import AgentSpec
from tierline.core.errors import describe_error
from tierline.core.event_path import EventPath
from tierline.core.json_values import as_text
from tierline.core.records import StoredRecord
from tierline.core.store import Store
from tierline.orchestration.deploy_check.dry_run import CheckSupervisor, ScratchJournal
from tierline.orchestration.deploy_check.policy_check import DecisionChange, changed_decision
from tierline.orchestration.kernel.tool_registry import would_lose_work
from tierline.orchestration.workflows.code_changes import missing_step

DRY_RUN_SECONDS = 30.0
DeployVerdict = Literal["goes_on", "blocked", "unknown", "fails"]


@dataclass(frozen=True)
class SessionVerdict:
    verdict: DeployVerdict
    reason: str = ""
    remedy: str | None = None
    changes: Sequence[str] = ()  # The differences that it goes on with.
    questions: Sequence[str] = ()  # Those of them that make it ask or wait again.
    decisions: Sequence[DecisionChange] = ()


async def check_session(
    store: Store, session: str, records: Sequence[StoredRecord], agent: AgentSpec, deps: Any
) -> SessionVerdict:
    """For an unfinished session. If a placeholder was a boolean, the other value has to give the same verdict."""
    trial = _ResumeTrial(ScratchJournal(store, session, records), deps, truth=True)
    first = await trial.run(agent)
    if not trial.supervisor.placeholders.has_chosen:
        return first
    second = await _ResumeTrial(ScratchJournal(store, session, records), deps, truth=False).run(agent)
    if first.verdict == second.verdict or first.verdict == "unknown":
        return first
    worse = second if first.verdict == "goes_on" else first
    reason = worse.reason if worse.verdict == "unknown" else trial.after_guess(worse.reason)
    return replace(first, verdict="unknown", reason=reason, remedy=worse.remedy)


class _ResumeTrial:
    def __init__(self, journal: ScratchJournal, deps: Any, *, truth: bool) -> None:
        self.supervisor = CheckSupervisor(journal, deps, truth=truth)
        self._journal = journal
        self._state = journal.state
        ending = journal.state.ending
        self._earlier_bug = ending.error if ending and ending.cause == "code" and not ending.remedy else None
        calls = journal.state.open_calls()
        self._at_stake = [call for call in calls if would_lose_work(call)]
        self._decided = {call.path: call.decision for call in calls if call.decision}
        self._asked = {call.path for call in calls if call.asked}

    async def run(self, agent: AgentSpec) -> SessionVerdict:
        try:
            async with asyncio.timeout(DRY_RUN_SECONDS):
                found = self._verdict(await self.supervisor.resume(agent))
        except TimeoutError:
            found = SessionVerdict("unknown", f"Its code had not come to a stop after {DRY_RUN_SECONDS:g} seconds.")
        redact = self._journal.redactor.redact
        return replace(
            found,
            reason=redact(found.reason),
            changes=[redact(change) for change in self._changes()],
            questions=list(self._repeated_questions()),
            decisions=list(self._changed_decisions()),
        )

    def after_guess(self, reason: str) -> str:
        key = self.supervisor.guessed[0] if self.supervisor.guessed else "?"
        return f"The check cannot run the step {key!r}, so it made up a result. With that one: {reason}"

    def _verdict(self, ending: e.RunFinished) -> SessionVerdict:
        supervisor = self.supervisor
        found = self._outcome(ending)
        skipped = self._skipped_step()
        if found.verdict == "goes_on":
            if supervisor.has_given_up:
                reason = self.after_guess("Its workflow went on and on, and did not come to all its recorded steps.")
                return SessionVerdict("unknown", reason, skipped.remedy if skipped else None)
            if self._earlier_bug and supervisor.has_left_out_code:
                reason = "Its last failure may be in a node, a validator or a plugin, which the check does not run"
                return SessionVerdict("unknown", f"{reason}: {self._earlier_bug:.500}")
            return found
        if supervisor.has_read_missing_deps:
            return SessionVerdict("unknown", f"Its code reads the run's deps, and the check has none. {found.reason}")
        if ending.cause == "server":
            return replace(found, verdict="unknown")
        option = (found.remedy or "").partition("=")[0]
        if skipped and option in ("added", "retired"):
            return SessionVerdict("blocked", skipped.error or "", skipped.remedy)
        if not supervisor.guessed or option in ("renamed", "aliases"):
            return found
        return SessionVerdict("unknown", self.after_guess(found.reason), skipped.remedy if skipped else found.remedy)

    def _outcome(self, ending: e.RunFinished) -> SessionVerdict:
        """What the dry run came to, as if no value had been made up."""
        if ending.cause == "code":
            return SessionVerdict("blocked", ending.error or "", ending.remedy)
        for call in reversed(self._at_stake):
            if bug := self.supervisor.bugs.get(call.path):
                return SessionVerdict("blocked", f"The workflow {call.tool} would fail: {describe_error(bug):.500}")
            if call.result and call.result.outcome == "error" and call.path not in self.supervisor.started:
                reason = f"A call of {call.tool} is waiting, approved or under way, and would now fail: "
                advice = " Let the tool take the arguments that were recorded."
                return SessionVerdict("blocked", f"{reason}{as_text(call.result.value):.500}{advice}")
        if ending.status == "failed":
            return SessionVerdict("fails", ending.error or "")
        return SessionVerdict("goes_on")

    def _skipped_step(self) -> e.RunFinished | None:
        """The failure that awaits a workflow which has come to its latest step without an earlier one."""
        skipped = self.supervisor.skipped
        if not skipped or EventPath(skipped.path).first_version not in skipped.workflow.missing:
            return None
        what = f"it no longer makes its step {EventPath(skipped.path).key!r}"
        return missing_step(skipped.path, what).failure(skipped.workflow.path)

    def _changes(self) -> Iterator[str]:
        for workflow in self.supervisor.workflows.values():
            for change in workflow.replay.changes:
                yield f"The workflow at {workflow.path} goes on, although {change}."
        if guessed := self.supervisor.guessed:
            yield f"The check cannot run the step {guessed[0]!r}, so it went on with a result that it made up."

    def _repeated_questions(self) -> Iterator[str]:
        for event in self._journal.added:
            path = EventPath(event.path)
            if isinstance(event, e.QuestionAsked) and path in self._asked:
                yield f"A person would be asked again about a call of {event.tool}. {event.prompt:.300}"
            elif isinstance(event, e.QuestionAsked | e.WaitStarted) and path not in self._state.calls:
                yield from self._repeated_step(event)

    def _repeated_step(self, event: e.QuestionAsked | e.WaitStarted) -> Iterator[str]:
        path = EventPath(event.path)
        if not (workflow := self.supervisor.workflows.get(path.parent)):
            return
        own = workflow.recorded.get(path.first_version)
        if isinstance(event, e.WaitStarted):
            if own and isinstance(own.last, e.SignalReceived):
                yield f"The signal that the step {path.key!r} took no longer fits it, so it would wait for another."
        elif own:
            yield f"The question {path.key!r} has changed, so it would be asked again."
        elif gone := [at for at, step in workflow.missing.items() if isinstance(step.first, e.QuestionAsked)]:
            old = EventPath(gone[0]).key
            renamed = f"renamed={as_text({old: path.key})}"
            yield f"The question {path.key!r} would be asked, and {old!r} is gone. If they are the same: {renamed}"

    def _changed_decisions(self) -> Iterator[DecisionChange]:
        for path, before in self._decided.items():
            call = self._state.calls[path]
            if call.decision and (change := changed_decision(call, before, call.decision, is_waiting=True)):
                yield change
