"""Adds up the verdicts of any number of sessions in a bounded space."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import get_args

from tierline.orchestration.deploy_check.policy_check import DecisionChange
from tierline.orchestration.deploy_check.report import DeployFinding, DeployFindingKind, DeployReport, PolicyChange
from tierline.orchestration.deploy_check.session_check import DeployVerdict, SessionVerdict

MAX_CAUSES = 100  # Of each kind. The rest are counted together.
MAX_NAMED_SESSIONS = 1000  # For each cause.
_OTHER_CAUSES = f"They have other causes than the {MAX_CAUSES} that are listed. Name a session to see its own."
_PARTICULARS = re.compile(r"\(it was .*|\{.*\}|\d+", re.DOTALL)  # Arguments, and the numbers of runs and items.


class DeployReportBuilder:
    def __init__(self) -> None:
        self.past_calls = 0
        self.untried_calls = 0
        self.other_agents = Counter[str]()
        self._verdicts: dict[str, int] = dict.fromkeys(get_args(DeployVerdict), 0)
        self._findings: dict[DeployFindingKind, dict[object, DeployFinding]] = {
            kind: {} for kind in get_args(DeployFindingKind)
        }
        self._policy_changes: dict[DecisionChange, PolicyChange] = {}

    def add_session(self, session: str, agent: str, found: SessionVerdict) -> None:
        self._verdicts[found.verdict] += 1
        self.add_decisions(session, found.decisions)
        if found.verdict != "goes_on":
            self._add(session, DeployFinding(found.verdict, agent, found.reason, found.remedy))
            return
        for question in found.questions:
            self._add(session, DeployFinding("asks_again", agent, question, None))
        for change in found.changes:
            self._add(session, DeployFinding("changed", agent, change, None))

    def add_decisions(self, session: str, decisions: Iterable[DecisionChange]) -> None:
        for decision in decisions:
            key = decision
            if key not in self._policy_changes and len(self._policy_changes) >= MAX_CAUSES:
                key = decision._replace(rule="by other rules")
            change = self._policy_changes.setdefault(key, PolicyChange(*key))
            change.count += 1
            if session not in change.sessions[-1:] and len(change.sessions) < MAX_NAMED_SESSIONS:
                change.sessions.append(session)

    def report(self) -> DeployReport:
        findings = [
            finding
            for of_kind in self._findings.values()
            for finding in sorted(of_kind.values(), key=lambda finding: -finding.count)
        ]
        changes = sorted(self._policy_changes.values(), key=lambda one: (not one.is_waiting, one.now, one.tool))
        for sessions in [finding.sessions for finding in findings] + [change.sessions for change in changes]:
            sessions.sort()
        others = dict(self.other_agents)
        return DeployReport(self._verdicts, findings, changes, self.past_calls, self.untried_calls, others)

    def _add(self, session: str, finding: DeployFinding) -> None:
        """The findings of one session are added together, so it is counted once for each cause."""
        known = self._findings[finding.kind]
        key = (finding.agent, finding.remedy or _PARTICULARS.sub("", finding.message))
        if key not in known and len(known) >= MAX_CAUSES:
            key = (finding.agent, _OTHER_CAUSES)
            finding = DeployFinding(finding.kind, finding.agent, _OTHER_CAUSES, None)
        finding = known.setdefault(key, finding)
        if finding.sessions[-1:] == [session]:
            return
        finding.count += 1
        finding.sessions[MAX_NAMED_SESSIONS - 1 :] = [session]
