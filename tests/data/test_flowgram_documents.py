"""Real exports of the FlowGram editor. They are only read: none is run."""

from pathlib import Path

import pytest

from tierline import FlowGram, TierlineError


@pytest.fixture
def folder(pytestconfig):
    return Path(pytestconfig.getoption("data")) / "user-files/flowgram"


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("condition-branch.json", ["query"]),
        ("loop-workflow.json", ["query", "enable", "array_obj"]),
        ("only_start_end.json", ["a", "b", "c", "d"]),
    ],
)
def test_a_finished_document_is_valid(folder, name, inputs):
    assert list(FlowGram(folder / name).as_tool().spec.parameters["properties"]) == inputs


def test_the_editors_first_canvas_is_refused_for_the_fields_that_it_leaves_empty(folder):
    with pytest.raises(TierlineError) as refusal:
        FlowGram(folder / "editor-default.json")
    assert str(refusal.value).splitlines() == [
        "Node http_rDGIH (http): Its url is empty. Fill that in.",
        "Node llm_6aSyo (llm): Its prompt is empty. Fill that in.",
        "Node llm_ZqKlP (llm): Its prompt is empty. Fill that in.",
    ]
