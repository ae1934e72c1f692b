import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierline.core.messages import ToolSpec
from tierline.foundation.models.local.call_format import AnswerStreamParser, ThoughtStreamParser, answer_tool_name


def written(answer: str, name: str = "final_answer") -> str:
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"answer": {answer}}}}}\n</tool_call>'


def heard(pieces, *, typed=False) -> str:
    stream = AnswerStreamParser("final_answer", typed=typed)
    return "".join(map(stream.feed, pieces))


@pytest.mark.parametrize("ascii_only", [True, False])
@pytest.mark.parametrize("text", ["plain", 'a "quote"\nand\ta \\ slash\\', "é 😀 \x01 \\u0041", '"}}\n</tool_call>'])
def test_an_answer_is_decoded_wherever_it_is_split(text, ascii_only):
    call = written(json.dumps(text, ensure_ascii=ascii_only))

    assert {heard([call[:at], call[at:]]) for at in range(len(call) + 1)} == {text}


@given(st.text(), st.booleans())
def test_any_answer_is_decoded_one_character_at_a_time(text, ascii_only):
    assert heard(written(json.dumps(text, ensure_ascii=ascii_only))) == text


@pytest.mark.parametrize("value", [7, None, "a }} b\n", [], {"a": {"b": [1, {}]}}])
def test_a_typed_answer_stays_json_wherever_it_is_split(value):
    call = written(json.dumps(value))

    assert {heard([call[:at], call[at:]], typed=True) for at in range(len(call) + 1)} == {json.dumps(value)}
    assert heard(call, typed=True) == json.dumps(value)


def test_an_answer_is_heard_before_its_call_ends():
    assert heard([written('"Hello there"').partition(" there")[0]]) == "Hello"


def test_half_a_surrogate_pair_does_not_hold_up_the_rest():
    assert heard(written(r'"a\ud83d b"')) == "a\ud83d b"


def test_a_call_to_a_real_tool_says_nothing():
    assert heard(written('"secret"', name="final_answer_2")) == ""


def test_a_thought_is_parted_from_its_call_wherever_it_is_split():
    thought, call = "Now I know. I will use the final_answer tool.", written('"Yes"')
    turn = f"{thought}\n{call}"

    for at in range(len(turn) + 1):
        stream = ThoughtStreamParser((pieces := []).append)
        rest = stream.feed(turn[:at]) + stream.feed(turn[at:])
        assert ("".join(pieces), stream.text, rest) == (thought, thought, call)


def test_the_answer_gives_way_to_a_tool_of_its_name():
    assert answer_tool_name([ToolSpec("final_answer", "", {}), ToolSpec("final_answer_", "", {})]) == "final_answer__"
