import pytest

from tierline.core.messages import Reply, Request, ToolCall, ToolMessage, ToolSpec, UserMessage
from tierline.foundation.models.local.call_format import TOOL_CHOICE_PHRASE
from tierline.foundation.models.local.grammar import thought_prefix
from tierline.foundation.models.local.prompt import LocalPromptBuilder

NOW = ToolSpec("now", "Get the time.", {})
THOUGHT = "First, I need to get the time. I will use the now tool."
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


def replayed(reply, tools=(NOW,)):
    return LocalPromptBuilder("", ()).build_messages(Request([UserMessage("Time?"), reply], tools=tools))[-1]["content"]


def test_a_thought_is_replayed_as_it_was_written():
    assert replayed(Reply(reasoning=THOUGHT, tool_calls=(ToolCall("now"),))) == f"{THOUGHT}\n{CALL}"


@pytest.mark.parametrize("reasoning", ["", "The user wants the time.", f"Let me see.\n{THOUGHT}"])
def test_the_reasoning_of_another_provider_is_left_out(reasoning):
    assert replayed(Reply(reasoning=reasoning, tool_calls=(ToolCall("now"),))) == CALL


def test_without_tools_an_answer_is_plain_text():
    assert replayed(Reply("Noon.", THOUGHT), tools=()) == "Noon."


def test_a_thought_opens_one_way_after_the_user_and_another_after_a_result():
    asked = [UserMessage("Time?")]

    assert (thought_prefix(asked), thought_prefix([*asked, ToolMessage("1", "now", "Noon")])) == (
        "First, I need to ",
        "Now ",
    )


def test_the_example_shows_thoughts_as_the_grammar_has_them_and_ends_in_the_answer():
    tools = [ToolSpec("final_answer", "", {})]
    asked, told = [UserMessage("Time?")], [ToolMessage("1", "now", "Noon")]

    system = LocalPromptBuilder("", ()).build_messages(Request(asked, tools=tools))[0]["content"]

    first, *later = [line for line in system.splitlines() if TOOL_CHOICE_PHRASE in line]
    assert first.startswith(thought_prefix(asked))
    assert all(line.startswith(thought_prefix(told)) for line in later)
    assert later[-1].endswith(f"{TOOL_CHOICE_PHRASE} final_answer_ tool.")
