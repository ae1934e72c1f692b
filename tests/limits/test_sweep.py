"""The quick part of `make limits`."""

import pytest

from tests.limits.sweep import reason_not_tried, run_capped
from tests.limits.trial import LIMITS, TRIALS

QUICK = [
    "script arguments",
    "script results",
    "files read",
    "config dotted key",
    "evals defaults",
    "knowledge md of empty lines",
    "knowledge csv of rows",
    "knowledge json of lists",
    "knowledge html of tags",
    "knowledge word of elements",
    "flowgram doubling",
    "web compressed",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_a_limit_holds_in_a_process_with_little_memory(name):
    passed, report = run_capped(name)

    assert passed, report


def test_every_row_has_a_trial_or_a_reason_to_have_none():
    tried = {trial.row for trial in TRIALS.values()}

    assert [row for row in LIMITS if row not in tried and not reason_not_tried(row)] == []
