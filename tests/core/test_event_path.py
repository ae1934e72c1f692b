import pytest

from tierline.events import EventPath

CALL = "run1/turn3/call0"


def test_paths_are_spelt_as_stored_journals_have_them():
    run = EventPath(EventPath.of_run(1))

    assert EventPath(run.turn(3)).call(0) == CALL
    assert EventPath(CALL).step("a/b 50%") == f"{CALL}/a%2Fb 50%25"
    assert run.summary(3, "5d41fa0099") == "run1/summary3-5d41fa"


def test_a_step_gives_back_its_key():
    assert EventPath(EventPath(CALL).step("a/b %2F")).key == "a/b %2F"


def test_the_paths_that_it_returns_are_plain_text():
    run, call = EventPath("run1"), EventPath(CALL)
    paths = [run.run, run.name, run.calling_conversation, run.without_digests, call.parent, *call.ancestors()]

    assert {type(path) for path in paths} == {str}


@pytest.mark.parametrize(
    ("path", "other", "within", "below"),
    [(CALL, CALL, True, False), (CALL, "run1", True, True), (CALL, "", True, True), ("run10", "run1", False, False)],
)
def test_only_whole_segments_count_as_being_within(path, other, within, below):
    assert (EventPath(path).is_within(other), EventPath(path).is_below(other)) == (within, below)


@pytest.mark.parametrize(
    ("path", "facts"),
    [
        ("", (True, False, False)),
        ("run2", (True, False, False)),
        ("run2/turn1", (False, True, False)),
        (f"{CALL}/buyer/turn1", (False, False, False)),
        (f"{CALL}/summary/turn1", (False, False, False)),
        ("run1/summary3-5d41fa/model/turn1", (False, False, True)),
    ],
)
def test_the_root_conversation_is_told_from_subagents_and_summaries(path, facts):
    path = EventPath(path)

    assert (path.is_root, path.is_root_turn, path.is_in_summary) == facts
