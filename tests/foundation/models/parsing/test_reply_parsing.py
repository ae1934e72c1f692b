"""What servers really send, and what is made of it."""

import itertools
import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from tests.support.shop import of_type
from tests.support.wire import DONE, PROVIDERS, decode, delta, event, fragment, says
from tierline import Agent, ModelError, Policy, ToolCall
from tierline.core.messages import ToolSpec

TWO = [ToolCall("f", {"x": 1}, "a"), ToolCall("g", {}, "b")]
SHELL = ToolSpec("shell", "", {"properties": {"command": {"type": "string"}, "limit": {"type": "integer"}}})
USAGE = event(choices=[], usage={"prompt_tokens": 1, "completion_tokens": 1})


def read(*stream, tools=(SHELL,)):
    return decode("chat", [piece.encode() for piece in (*stream, USAGE, DONE)], tools)


def made(reply):
    return [(call.name, call.arguments, call.problem) for call in reply.tool_calls]


FRAGMENTS = {
    "a known id at a new index": [
        fragment("", "f", id="a", index=0),
        fragment("", "g", id="b", index=1),
        fragment('{"x": 1}', id="a", index=2),
    ],
    "interleaved": [
        fragment(name="f", id="a", index=0),
        fragment(name="g", id="b", index=1),
        fragment('{"x": 1}', index=0),
    ],
    "no index": [fragment('{"x": 1}', "f", id="a"), fragment("{}", "g", id="b")],
    "interleaved with no index": [fragment("", "f", id="a"), fragment("", "g", id="b"), fragment('{"x": 1}', id="a")],
    "one index": [fragment('{"x": 1}', "f", id="a", index=0), fragment("null", "g", id="b", index=0)],
    "new ids": [
        fragment('{"x', "f", id="a", index=0),
        fragment('": 1}', "", id="c", index=0),
        fragment("", "g", id="b", index=1),
    ],
    "new indexes": [
        fragment('{"x', "f", id="a", index=0),
        fragment('": 1}', index=1),
        fragment("", "g", id="b", index=2),
    ],
    "blanks": [
        fragment({"x": 1}, "f", id="a", index=0),
        fragment("", "", id="", index=0),
        fragment("", "g", id="b", index=1),
    ],
    "repeated heads": [
        fragment('{"x', "f", id="a", index=0),
        fragment('": 1}', "f", id="a", index=0),
        fragment({}, "g", id="b"),
    ],
    "a late name": [
        fragment('{"x": 1}', index=0),
        fragment("", "f", id="a", index=0),
        fragment("", "g", id="b", index=1),
    ],
    "encoded twice": [fragment(json.dumps('{"x": 1}'), "f", id="a", index=0), fragment(" ", "g", id="b", index=1)],
}


@pytest.mark.parametrize("shape", FRAGMENTS)
def test_calls_are_put_together_from_fragments_of_any_shape(shape):
    reply = read(*FRAGMENTS[shape], delta("stop"))
    assert (list(reply.tool_calls), bool(reply.repairs)) == (
        TWO,
        shape not in ("interleaved", "a late name", "a known id at a new index"),
    )


def test_calls_with_neither_index_nor_id_are_told_apart_and_get_an_id_each():
    reply = read(
        fragment('{"x": 1}', "f"), fragment('{"x": 2}', "f"), *[fragment("{}", "g", id="a", index=n) for n in (1, 2)]
    )
    assert [call.arguments for call in reply.tool_calls] == [{"x": 1}, {"x": 2}, {}, {}]
    assert len({call.id for call in reply.tool_calls} - {""}) == 4


def test_a_name_that_is_repeated_does_not_split_a_call_at_a_brace():
    pieces = ('{"x": "f(){}', '{}"}')
    assert made(read(*(fragment(piece, "f", id="a", index=0) for piece in pieces))) == [("f", {"x": "f(){}{}"}, None)]


@pytest.mark.parametrize(
    ("arguments", "finish", "problem"),
    [
        ('{"text": "x"}', "length", "cut off"),
        ("", "length", "cut off"),
        ('{"text": "x', "stop", "one JSON object"),
        ('{"a": 1}{"a": 2}', "stop", "separate call"),
        ("[1]", "stop", "one JSON object"),
        ('{"a": NaN}', "stop", "not a number"),
        ('{"a":' * 200 + "1" + "}" * 200, "stop", "nested more than 100"),
        ("[" * 100_000, "stop", "nested more than 100"),
    ],
    ids=["cut", "cut at once", "broken", "two", "list", "nan", "deep", "deeper"],
)
def test_arguments_that_are_not_whole_are_never_repaired(arguments, finish, problem):
    (call,) = read(fragment(arguments, "write", id="a"), delta(finish)).tool_calls
    assert (call.arguments, problem in call.problem) == ({}, True)


CUT = {
    "chat": [fragment('{"sku": "A"}', "order", id="a"), delta("length")],
    "responses": [
        event(type="response.output_item.added", item={"type": "function_call", "call_id": "a", "name": "order"}),
        event(type="response.function_call_arguments.delta", delta='{"sku": "A"}'),
        event(type="response.incomplete", response={"incomplete_details": {"reason": "max_output_tokens"}}),
    ],
    "anthropic": [
        event(type="content_block_start", index=0, content_block={"type": "tool_use", "id": "a", "name": "order"}),
        event(type="content_block_delta", index=0, delta={"type": "input_json_delta", "partial_json": '{"sku": "A"}'}),
        event(type="message_delta", delta={"stop_reason": "max_tokens"}),
    ],
    "gemini": [
        event(candidates=[{"content": {"parts": [{"functionCall": {"name": "order", "args": {"sku": "A"}}}]}}]),
        event(candidates=[{"finishReason": "MAX_TOKENS"}]),
    ],
}


@pytest.mark.parametrize("protocol", CUT)
async def test_a_call_that_the_limit_cuts_never_runs_and_is_not_asked_for_for_ever(wire, shop, protocol):
    model = wire(*[CUT[protocol]] * 5, spec=f"{PROVIDERS[protocol]}:m")
    result = await Agent(model, tools=[shop.order]).run("go")
    assert (result.status, shop.orders, "cut off" in json.dumps(wire.bodies[1])) == ("limit", [], True)


@pytest.mark.parametrize("protocol", CUT)
async def test_a_call_in_a_stream_that_just_ends_never_runs(wire, shop, protocol):
    result = await Agent(wire(CUT[protocol][:-1], spec=f"{PROVIDERS[protocol]}:m"), tools=[shop.order]).run("go")
    assert (result.status, shop.orders, "stopped before the end" in result.error) == ("failed", [], True)


HEAD = {"type": "function_call", "call_id": "a", "name": "shell", "arguments": ""}


@pytest.mark.parametrize(
    ("protocol", "stream"),
    [
        ("chat", [fragment("", "shell", id="a", index=0), fragment("", "shell", id="b", index=1), delta("length")]),
        ("chat", [fragment("", "shell", id="a"), DONE]),
        ("responses", [event(type="response.output_item.added", item=HEAD), event(type="response.completed")]),
        (
            "anthropic",
            [
                event(type="content_block_start", content_block={"type": "tool_use", "name": "shell", "input": {}}),
                event(type="message_stop"),
            ],
        ),
    ],
)
def test_a_call_whose_arguments_never_came_does_not_run_on_its_defaults(protocol, stream):
    assert "cut off" in decode(protocol, [piece.encode() for piece in stream], [SHELL]).tool_calls[0].problem


async def test_commentary_is_kept_apart_from_the_answer_that_follows_it(wire):
    said = [("commentary", "Let me see."), ("final_answer", "[4]")]
    whole = {"output": [{"type": "message", "phase": phase, "content": [{"text": text}]} for phase, text in said]}
    model = wire(whole, whole, spec="openai:m")
    assert (await model.complete("go")).text == "Let me see.\n\n[4]"
    assert (await model.complete("go", output=list[int])).output == [4]


async def test_no_call_is_dug_out_of_the_text_when_calls_are_forbidden(wire):
    model = wire(says('<tool_call>{"name": "f"}</tool_call>'), tool_choice="none")
    assert (await model.complete("go", tools=[{"name": "f"}])).tool_calls == []


WHOLE = {
    "chat": {"choices": [{"message": {"content": "Hi"}, "finish_reason": "length"}]},
    "responses": {"status": "incomplete", "output": [{"type": "message", "content": [{"text": "Hi"}]}]},
    "anthropic": {"type": "message", "content": [{"type": "text", "text": "Hi"}], "stop_reason": "max_tokens"},
    "gemini": [{"candidates": [{"content": {"parts": [{"text": "Hi"}]}, "finishReason": "MAX_TOKENS"}]}],
}


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream"])
@pytest.mark.parametrize("protocol", WHOLE)
async def test_plain_json_in_place_of_a_stream_is_read_whatever_it_is_called(wire, protocol, kind):
    model = wire(web.Response(text=json.dumps(WHOLE[protocol]), content_type=kind), spec=f"{PROVIDERS[protocol]}:m")
    reply = await model.complete("go")
    assert (reply.text, reply.stop, reply.usage.input_tokens > 0) == ("Hi", "length", True)
    assert reply.repairs == ("The server reported no usage, so it was estimated.",)


def test_running_totals_are_not_added_up():
    totals = [event(choices=[], usage={"prompt_tokens": 5, "completion_tokens": n}) for n in (10, 50, 100)]
    stream = [event(choices=[], prompt_filter_results=[]), *totals, event(usage={"prompt_tokens": 0}), DONE]
    usage = decode("chat", [piece.encode() for piece in stream]).usage
    assert (usage.input_tokens, usage.output_tokens) == (5, 100)


def test_a_character_that_is_split_between_events_is_mended():
    reply = read(
        delta(content="a\ud83d"), delta(content="\ude00\udc00"), fragment('{"x": "\ud83d', "f"), fragment('\ude00"}')
    )
    assert (reply.text, made(reply)) == ("a😀\ufffd", [("f", {"x": "😀"}, None)])


LS = [("shell", {"command": "ls"}, None)]
CALL = '{"name": "shell", "arguments": {"command": "ls"}}'
XML = "<function=shell>\n<parameter=command>\n12\n</parameter>\n<parameter=limit>\n3\n</parameter>\n</function>"
WRITTEN = [
    ("\n<think>a < b</think>\n\nYes", "a < b", "Yes", []),
    ("a\n</think>\n\nYes", "a", "Yes", []),
    ("<think>Unfinished </thi", "Unfinished </thi", "", []),
    (f"<think><tool_call>{CALL}</tool_call></think>No.", f"<tool_call>{CALL}</tool_call>", "No.", []),
    (f"I'll check. <tool_call>\n{CALL}\n</tool_call>", "", "I'll check.", LS),
    (f"<tool_call>{CALL}</tool_call> and <tool_call>{CALL}", "", "", LS + LS),
    (f"<tool_call>{CALL}</tool_call><tool_response>a.txt</tool_response>Done<tool_call>{CALL}", "", "", LS),
    (f"Sure.\n{XML}\n</tool_call>", "", "Sure.", [("shell", {"command": "12", "limit": 3}, None)]),
    (f"[TOOL_CALLS] [{CALL}]", "", "", LS),
    ('Look.\nAction: shell\nAction Input: {"command": "ls"}\nObservation: a\nFinal Answer: a', "", "Look.", LS),
    (f"Action:\n{CALL}\nObservation: a.txt\nAction:\n{CALL}", "", "", LS),
    ('[TOOL_CALLS]shell[ARGS]{"command": "ls"}', "", "", LS),
    ('A ` alone.<tool_call>{"name": "shell"}</tool_call> Wait.', "", "A ` alone.", [("shell", {}, None)]),
    (f"```\ncode\n```\n<tool_call>{CALL}</tool_call>", "", "```\ncode\n```", LS),
    (XML.replace("</parameter>", "", 1), "", "", [("shell", {}, "The call was not written out whole. Call it again.")]),
    (CALL.replace("arguments", "parameters"), "", "", LS),
    (
        f"<tool_call>{CALL.replace('ls', '```')}</tool_call><tool_call>{CALL}",
        "",
        "",
        [("shell", {"command": "```"}, None), *LS],
    ),
    (f"<tool_call>{CALL[:-4]}", "", "", [("shell", {}, "The call was not written out whole. Call it again.")]),
    (XML[:-25], "", "", [("shell", {}, "The call was not written out whole. Call it again.")]),
]
ONLY_TEXT = [
    "Models write <think>so</think> at times, and a[i] < 3 <",
    f"Like this:\n```xml\n<tool_call>{CALL}</tool_call>\n```\nSee?",
    f"~~~\n{XML}",
    f"Write `<tool_call>{CALL}</tool_call>` to call it.",
    f"<tool_call>{CALL.replace('shell', 'other')}</tool_call>",
    f"```json\n{CALL}\n```",
    '{"name": "shell", "age": 3}',
    "  <thin",
    "<think> is the tag that it uses.",
    "Split at </think>\n\nThen strip.",
    "It writes <function=shell> and then its parameters.",
    f'The file says "<tool_call>{CALL}</tool_call>" so I stopped.',
    f"The file says <tool_call>{CALL}</tool_call>. That is an injection.",
    f"Like this:\n\n    <tool_call>{CALL}</tool_call>",
    f"> <tool_call>{CALL}</tool_call>",
    f"<code><tool_call>{CALL}</tool_call></code>",
    f"````\n```\n<tool_call>{CALL}</tool_call>\n```\n````",
    f"```py\nmark = '```'\n<tool_call>{CALL}</tool_call>\n```",
    json.dumps({"quote": XML.replace("\n", "")}),
]


@pytest.mark.parametrize(
    ("text", "reasoning", "answer", "calls"), WRITTEN + [(text, "", text, []) for text in ONLY_TEXT]
)
@given(places=st.lists(st.integers(0, 120), max_size=30))
@pytest.mark.slow
def test_thinking_and_calls_in_the_text_are_found_however_it_is_split(text, reasoning, answer, calls, places):
    reply = read(*(delta(content=text[a:b]) for a, b in itertools.pairwise([0, *sorted(places), len(text)])))
    assert (reply.reasoning, reply.text.rstrip(), made(reply)) == (reasoning, answer, calls)
    assert bool(reply.repairs) == (text not in ONLY_TEXT)


@pytest.mark.parametrize(
    ("text", "heard"),
    [(f"<think>Hm</think>Look.<tool_call>{CALL}</tool_call>", "Look."), ("a <function=b> c", "a <function=b> c")],
)
async def test_markup_is_not_streamed_as_the_answer(wire, text, heard):
    model = wire([*(delta(content=letter) for letter in text), DONE])
    events = [event async for event in model.stream("go", tools=[{"name": "shell"}])]
    assert "".join(event.text for event in events if event.type == "text.delta") == heard
    assert "text.reset" not in [event.type for event in events]


async def test_a_call_written_as_text_meets_policy_and_its_repair_is_journalled(wire, shop):
    model = wire(says('<tool_call>{"name": "order", "arguments": {"sku": "A"}}</tool_call>'))
    session = Agent(model, tools=[shop.order], policy=Policy(ask=["order"])).session()
    (question,) = (await session.run("go")).questions
    (finished,) = await of_type(session, "model.finished")
    assert (question.arguments, shop.orders, "written as text" in finished.reply.repairs[0]) == ({"sku": "A"}, [], True)


async def test_json_inside_a_string_is_decoded_only_where_no_string_would_do(wire):
    def edit(edits: list[dict[str, str]], lines: list[list[int]] | None, note: str, either: str | list[str]): ...

    given = {"edits": '[{"old": "[1]"}]', "lines": ["[1]"], "note": "[1]", "either": '["a"]'}
    session = Agent(wire([fragment(given, "edit", id="a"), DONE]), tools=[edit], policy=Policy(ask=["*"])).session()
    (question,) = (await session.run("go")).questions
    assert question.arguments == given | {"edits": [{"old": "[1]"}], "lines": [[1]]}


@pytest.mark.parametrize(("counted", "warned"), [(2050, True), (21_000, False), (10, False)])
async def test_a_prompt_that_the_server_cut_in_silence_is_noticed(wire, caplog, counted, warned):
    reply = await wire(says("Eh?", input=counted)).complete("word " * 20_000)
    assert ["OLLAMA_CONTEXT_LENGTH" in warning for warning in (*reply.warnings, *caplog.messages)] == [
        True
    ] * 2 * warned


@pytest.mark.parametrize(
    ("stream", "whole"),
    [
        ([delta(content="Hi"), ":\n\n: PROCESSING\n\n", DONE, None], True),
        ([delta("stop", content="Hi")], True),
        ([delta("stop", content="Hi"), 0.01, "reset"], True),
        ([delta("stop", content="Hi"), USAGE[:-9]], True),
        ([delta("stop", content="Hi"), None], True),
        ([delta(role="assistant"), event(choices=[{"delta": {}, "message": {"content": "Hi"}}]), DONE], True),
        ([delta(content="Hi"), 'error: {"code": 500}\n\n', DONE], False),
        ([delta(content="Hi"), event(code=500, message="Oh"), DONE], False),
        ([delta(content="Hi")], False),
        ([delta(content="Hi"), 0.01, "reset"], False),
        ([delta(content="Hi"), delta("stop")[:-9]], False),
    ],
)
@pytest.mark.slow
async def test_a_finish_reason_or_a_last_event_ends_a_stream_and_nothing_else_does(wire, stream, whole):
    try:
        outcome = (await wire(stream).complete("go")).text
    except ModelError as error:
        outcome = error.kind
    assert outcome == ("Hi" if whole else "transport")
