"""Eval reports: totals, comparison with a baseline, and JUnit XML. Model output stays text in every format."""

import math
import re
from collections.abc import Sequence
from xml.etree import ElementTree

from tierline.testing.evals.results import BaselineComparison, CaseScore, EvalAttempt, EvalReport, scores_by_case

_ILLEGAL_XML_CHARS = re.compile("[^\t\n\r\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def build_report(attempts: Sequence[EvalAttempt], baseline: Sequence[EvalAttempt] | None = None) -> EvalReport:
    """An error in the baseline is left out. As a failure, it would excuse every later one."""
    current = scores_by_case(attempts)
    previous = scores_by_case(attempt for attempt in baseline or () if attempt.verdict != "error")
    comparison = None if baseline is None else _compare_with_baseline(current, previous)
    passed = sum(score.passed for score in current.values())
    return EvalReport(passed, list(current.values()), list(attempts), comparison)


def is_acceptable(report: EvalReport) -> bool:
    """Whether all passed or, beside a baseline, nothing is worse, nothing new fails and nothing is unknown."""
    failing = {score.case for score in report.cases if score.passed < score.attempts}
    if not report.baseline:
        return not failing
    unknown = any(attempt.verdict == "error" for attempt in report.attempts)
    return not (unknown or report.baseline.worse or failing.intersection(report.baseline.new))


def to_junit_xml(suite: str, attempts: Sequence[EvalAttempt]) -> bytes:
    verdicts = [attempt.verdict for attempt in attempts]
    repeated = any(attempt.number > 1 for attempt in attempts)
    counts = {"tests": len(verdicts), "failures": verdicts.count("failed"), "errors": verdicts.count("error")}
    root = ElementTree.Element("testsuites")
    parent = _add_element(root, "testsuite", name=suite, time=f"{sum(each.seconds for each in attempts):.3f}", **counts)
    for attempt in attempts:
        name = f"{attempt.case} [{attempt.number}]" if repeated else attempt.case
        case = _add_element(parent, "testcase", classname=suite, name=name, time=f"{attempt.seconds:.3f}")
        if attempt.failures:
            kind = "error" if attempt.verdict == "error" else "failure"
            _add_element(case, kind, "\n".join(attempt.failures), message=attempt.failures[0])
        _add_element(case, "system-out", f"session {attempt.session}\n{attempt.output}")
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def _add_element(parent: ElementTree.Element, tag: str, text: str = "", /, **attributes: object) -> ElementTree.Element:
    escaped = {name: _escape_illegal_xml(str(value)) for name, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, escaped)
    element.text = _escape_illegal_xml(text)
    return element


def _escape_illegal_xml(text: str) -> str:
    """XML has no way to write most control codes, and ElementTree writes them all the same."""
    return _ILLEGAL_XML_CHARS.sub(lambda found: ascii(found[0])[1:-1], text)


def _compare_with_baseline(current: dict[str, CaseScore], previous: dict[str, CaseScore]) -> BaselineComparison:
    both = [name for name in current if name in previous]
    better = [name for name in both if current[name].rate > previous[name].rate]
    worse = [name for name in both if current[name].rate < previous[name].rate]
    changed = len(better) + len(worse)
    tail = sum(math.comb(changed, count) for count in range(min(len(better), len(worse)) + 1))
    return BaselineComparison(
        passed=sum(previous[name].passed for name in both),
        attempts=sum(previous[name].attempts for name in both),
        better=better,
        worse=worse,
        new=[name for name in current if name not in previous],
        not_run=[name for name in previous if name not in current],
        p=min(1.0, 2 * tail / 2**changed),
    )
