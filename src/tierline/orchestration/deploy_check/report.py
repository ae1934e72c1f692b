"""`DeployReport`, which says what a deploy would do to stored sessions. Equal causes are listed once."""

from dataclasses import dataclass, field
from typing import Literal

DeployFindingKind = Literal["blocked", "unknown", "fails", "asks_again", "changed"]
SAMPLE_SESSIONS = 5  # Named in the text of each finding.

_HEADINGS: dict[DeployFindingKind, str] = {
    "blocked": "Would not go on",
    "unknown": "Could not tell",
    "fails": "Would end in an error that does not come from a change of steps",
    "asks_again": "Would go on, but ask or wait again",
    "changed": "Would go on, with these differences",
}
_VERDICT_WORDS = {"allow": "run unasked", "ask": "ask", "deny": "be denied"}


@dataclass
class DeployFinding:
    """One cause that `check_deploy` has found, with the sessions that share it.

    Attributes:
        kind: "blocked" if they would not go on, "unknown" if the check could not tell, and "fails" if they would end in
            an error of their own. Those of the kinds "asks_again" and "changed" would go on.
        agent: The name of their agent.
        message: What happens to the first of them.
        remedy: The option that would mend it, such as `renamed={"old":"new"}`, if there is one.
        count: How many sessions it concerns.
        sessions: The ids of up to 1,000 of them.

    Example:
        for finding in (await check_deploy(agent)).findings:
            print(finding.kind, finding.count, finding.remedy or finding.message)
    """

    kind: DeployFindingKind
    agent: str
    message: str
    remedy: str | None
    count: int = 0
    sessions: list[str] = field(default_factory=list)


@dataclass
class PolicyChange:
    """Recorded calls of one tool on which today's policy decides otherwise, by one rule.

    Attributes:
        is_waiting: Whether the calls have yet to finish. Otherwise they are past calls.
        tool: The name that the calls were recorded under.
        was: The recorded verdict: "allow", "ask" or "deny".
        now: Today's.
        rule: The rule that gives today's verdict.
        count: How many calls it concerns.
        sessions: The ids of up to 1,000 sessions that have one.

    Example:
        loosened = [change for change in (await check_deploy(agent)).policy_changes if change.now == "allow"]
        assert not loosened
    """

    is_waiting: bool
    tool: str
    was: str
    now: str
    rule: str
    count: int = 0
    sessions: list[str] = field(default_factory=list)


@dataclass
class DeployReport:
    """What `check_deploy` returns. As text, it is what `tierline check` prints.

    Attributes:
        verdicts: How many unfinished sessions have each verdict: "goes_on", "blocked", "unknown" and "fails".
        findings: The causes, the gravest first.
        policy_changes: The calls on which policy now decides otherwise, the waiting ones first.
        past_calls: How many finished calls the policy was tried on.
        untried_calls: How many more today's code does not come to.
        other_agents: By the name of each agent that was not given, how many unfinished sessions it has.

    Example:
        report = await check_deploy(agent)
        assert report.ok, report
    """

    verdicts: dict[str, int]
    findings: list[DeployFinding]
    policy_changes: list[PolicyChange]
    past_calls: int
    untried_calls: int
    other_agents: dict[str, int]

    @property
    def ok(self) -> bool:
        """Whether no session is known to be blocked. Those of which the check could not tell do not count."""
        return not self.verdicts["blocked"]

    @property
    def is_conclusive(self) -> bool:
        """Whether the check could tell for every unfinished session of the store, so that none is another agent's."""
        return not (self.verdicts["unknown"] or self.other_agents)

    def __str__(self) -> str:
        lines = []
        for kind, heading in _HEADINGS.items():
            if findings := [finding for finding in self.findings if finding.kind == kind]:
                lines += [f"{heading}:", *(line for finding in findings for line in _finding_lines(finding)), ""]
        for is_waiting, heading in ((True, "Policy, on calls that are waiting:"), (False, "Policy, on past calls:")):
            if changes := [change for change in self.policy_changes if change.is_waiting is is_waiting]:
                lines += [heading, *(line for change in changes for line in _policy_lines(change)), ""]
        return "\n".join([*lines, *self._summary_lines()])

    __repr__ = __str__

    def _summary_lines(self) -> list[str]:
        counts = self.verdicts
        parts = [f"{counts['goes_on']:,} would go on", f"{counts['blocked']:,} would not"]
        parts += [f"{counts['fails']:,} would end in another error"] if counts["fails"] else []
        parts += [f"of {counts['unknown']:,} the check could not tell"] if counts["unknown"] else []
        policy = f"The policy was tried on {_counted(self.past_calls, 'past call')}."
        if self.untried_calls:
            policy += f" Today's code does not make {self.untried_calls:,} more."
        lines = [f"{_counted(sum(counts.values()), 'unfinished session')}: {', '.join(parts)}.", policy]
        if self.other_agents:
            others = ", ".join(f"{count:,} of {name}" for name, count in self.other_agents.items())
            lines.append(
                f"The unfinished sessions of other agents were not checked: {others}. Each needs an agent of that name."
            )
        return lines


def _finding_lines(finding: DeployFinding) -> list[str]:
    sessions = _samples(finding.sessions, has_more=finding.count > SAMPLE_SESSIONS)
    lines = [f"  {_counted(finding.count, 'session')} of {finding.agent}: {sessions}"]
    lines.append(f"    {' '.join(finding.message.split())}")
    if finding.remedy:
        lines.append(f"    {'To mend it' if finding.kind == 'blocked' else 'It may need'}: {finding.remedy}")
    return lines


def _policy_lines(change: PolicyChange) -> list[str]:
    calls = f"{_counted(change.count, 'call')} of {change.tool}"
    sessions = _samples(change.sessions, has_more=len(change.sessions) > SAMPLE_SESSIONS)
    rule = " ".join(change.rule.split())
    return [f"  {calls} would now {_VERDICT_WORDS[change.now]} ({rule}), and had {change.was}: {sessions}"]


def _samples(sessions: list[str], *, has_more: bool) -> str:
    return ", ".join(sessions[:SAMPLE_SESSIONS]) + (" and others" if has_more else "")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
