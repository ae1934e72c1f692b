import re
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tierline import Agent, Context, Graph, Todos, Workspace, tool, workflow
from tierline.capabilities.workspace.coding_toolset import CodingWorkspace
from tierline.capabilities.workspace.edit.write_plan import FileChange
from tierline.channels.cli.output.renderer import CLIRenderer
from tierline.channels.common import diffs, layout
from tierline.channels.common.questions import describe_untrusted, show_question
from tierline.channels.common.screen import ConsoleScreen
from tierline.channels.terminal.output import markdown
from tierline.channels.terminal.output.renderer import TerminalRenderer
from tierline.channels.terminal.output.scrollback import ScrollbackBuffer
from tierline.channels.terminal.output.usage import format_context
from tierline.coding.partial_reply import PartialReply
from tierline.core import events as e
from tierline.core.messages import Reply
from tierline.core.results import Question
from tierline.orchestration.session_client import model_note
from tierline.testing import Scripted, call

ANSWER = """# Title

Use `List<String>` and <b>tags</b>,
and [the docs](https://example.org/a).

1. one
2. two

```python
def f():

    return 1
```

| a | b |
|---|---|
| 1 | 2 |

[ref]: https://example.org/b"""
DRAWN = """
● Title

  Use List<String> and <b>tags</b>,
  and the docs (https://example.org/a).

   1 one
   2 two

    def f():

        return 1

  a   b
  ─────
  1   2
  [ref]: https://example.org/b"""
COLOURS = re.compile(r"\x1b\[[0-9;]*m")
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")


def streamed(text, size, width=60):
    prose, lines = markdown.StreamingMarkdown(), []
    for start in range(0, len(text), size):
        prose.add(text[start : start + size])
        lines += prose.take_final_lines(width)
    return lines + prose.take_final_lines(width, last=True)


def printed(events, width=60):
    renderer = TerminalRenderer(ScrollbackBuffer(lambda: width))
    for event in events:
        renderer.show(event)
    return "\n".join(layout.to_plain_lines(renderer.take_final_lines())).strip("\n")


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_markdown_is_drawn_the_same_however_it_is_split(size, ending):
    assert "\n".join(layout.to_plain_lines(streamed(ANSWER.replace("\n", ending), size))) == DRAWN


LONG = {
    "paragraphs": lambda words: "\n\n".join(words),
    "one line": " ".join,
    "one word": "".join,
    "list": lambda words: "".join(f"- {word}\n" for word in words),
    "code": lambda words: "```\n" + "".join(f"# {word}\n" for word in words) + "```",
    "code in a list": lambda words: "- a\n  ```\n" + "".join(f"  # {word}\n" for word in words) + "  ```",
    "table": lambda words: "| a |\n|---|\n" + "".join(f"| {word} |\n" for word in words),
}


@pytest.mark.parametrize("shape", LONG)
@pytest.mark.slow
def test_a_long_block_is_drawn_whole_from_parts_of_bounded_size(shape, monkeypatch):
    words, sizes, parse = [f"w{number:04}{'x' * 35}" for number in range(250)], [], markdown._TerminalMarkdown.__init__
    monkeypatch.setattr(
        markdown._TerminalMarkdown, "__init__", lambda page, text: sizes.append(len(text)) or parse(page, text)
    )

    lines = layout.to_plain_lines(streamed(f"{LONG[shape](words)}\n\n**End**", 500))

    drawn = "".join("".join(lines).split())
    assert (re.findall(r"w\d{4}x{35}", drawn), lines[-1]) == (words, "  End")
    assert drawn.count("#") == (250 if "code" in shape else 0)
    assert max(sizes) <= 2 * markdown.OPEN_BLOCK_CHARS


PIECES = ["\x1b]0;title\x07", "\x1b", "[2J", "\x9b", "\r", "\n", "&#27;", "&#13;", "&#x202e;", "\u202e", "\x01", "`"]
PIECES += [
    "<http://a/%1b%5b2J%07>",
    "[a](http://b/\x1b\\)",
    "![a](&#27;)",
    "</kbd>",
    "```\n",
    "| a |\n|-|\n",
    "> ",
    "- ",
]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join), st.integers(1, 9))
@pytest.mark.slow
def test_no_control_code_comes_through_text_a_call_or_a_diff(text, size):
    renderer = TerminalRenderer(ScrollbackBuffer(lambda: 40))
    renderer.show(e.ToolRequested(text, {text: text, "path": text, "content": text}, path="run1/turn1/call0"))
    renderer.show(e.ToolProgress(text, path="run1/turn1/call0"))
    renderer.show(e.ModelStarted("model", path="run1/turn2"))
    renderer.show(e.ReasoningDelta(text, "agent", path="run1/turn2"))
    lines = renderer.draw_live("*")
    renderer.show(e.ToolFinished(text, "ok", text, path="run1/turn1/call0"))
    lines += [
        *renderer.take_final_lines(),
        *streamed(text, size),
        *diffs.draw_change(FileChange(text, "a\n", text), 40),
    ]

    encoded = layout.to_ansi(lines, colour=True)

    assert not UNSAFE.search(COLOURS.sub("", encoded))
    assert encoded.count("\n") == len(lines)


def test_text_that_is_nested_too_deep_to_parse_is_shown_as_it_is():
    assert layout.to_plain_lines(streamed(f"{'>' * 30} deep", 100)) == ["", f"● {'>' * 30} deep"]


def test_a_colour_code_from_a_model_is_spelt_out():
    assert layout.to_ansi(streamed("a \x1b[31m b", 3), colour=True) == "\n● a \\x1b[31m b\n"


def test_a_diff_has_numbers_and_context_and_wraps_long_lines():
    before = "".join(f"line {number}\n" for number in range(1, 31))
    after = before.replace("line 2\n", f"{'x' * 30}\n").replace("line 30\n", "line 30 ")

    assert layout.to_plain_lines(diffs.draw_change(FileChange("a.txt", before, after), 31)) == [
        "a.txt  +2 -2",
        " 1   line 1",
        " 2 - line 2",
        f" 2 + {'x' * 26}",
        "     xxxx",
        *(f" {number}   line {number}" for number in (3, 4, 5)),
        " ⋮",
        *(f"{number}   line {number}" for number in (27, 28, 29)),
        "30 - line 30",
        "30 + line 30·  (no line break)",
    ]


@given(*[st.lists(st.sampled_from(["a\n", "b\n", "c\r\n", "\n", "d"]), max_size=25).map("".join)] * 2)
def test_a_diff_shows_enough_to_make_the_new_file_from_the_old(before, after):
    rows, lines = list(diffs.diff_rows(before, after)), re.findall(r".*\n|.+", before)

    for sign, number, line in reversed(rows):
        if sign == "-":
            assert lines.pop(number - 1) == line
    for sign, number, line in rows:
        if sign == "+":
            lines.insert(number - 1, line)

    assert "".join(lines) == after


@tool(effect="read")
def look(path: str) -> str:
    """Look."""
    return "one\ntwo"


@tool
def build(command: str) -> str:
    """Build."""
    return "\n".join(f"log {number}" for number in range(20))


@tool(effect="composite")
async def review(ctx: Context) -> str:
    """Review."""
    await ctx.call("first look", look, path="c")
    return await ctx.complete("sum/up", "Sum it up")


async def test_calls_subagents_and_steps_are_printed_as_a_tree_live_and_from_the_store():
    def helper(name):
        return Agent(
            Scripted(call("look", path=name), call("look", path="b"), f"{name} is fine"), name=name, tools=[look]
        )

    turns = [
        call("write_todos", todos=[{"text": "Look", "status": "doing"}, {"text": "Build", "status": "pending"}]),
        ["Looking.", call("left", task="Go left"), call("right", task="Go right")],
        [call("review"), call("build", command="make")],
        "**Done**",
    ]

    def brain(past):
        return "All well" if past[0].text == "Sum it up" else turns[sum(isinstance(one, Reply) for one in past)]

    agent = Agent(Scripted(brain), tools=[Todos(), helper("left"), helper("right"), review, build], store=":memory:")

    live = printed([event async for event in agent.stream("Check it", session="s")])

    assert re.sub(r"  [\d.]+ s", "", live).split("\n") == [
        *("> Check it", "", "☰ Plan", "  ▸ Look", "  ○ Build", "", "● Looking.", ""),
        *("◆ left Go left", "  │ ✓ look left  2 lines", "  │ ✓ look b  2 lines", "  └ left is fine", ""),
        *("◆ right Go right", "  │ ✓ look right  2 lines", "  │ ✓ look b  2 lines", "  └ right is fine", ""),
        *("◆ review", "  │ ✓ look c  2 lines", "  │ ✓ sum/up Sum it up  All well", "  └ All well", ""),
        *("✓ build make", "  └ log 0", "    log 1", "    … 15 more lines", "    log 17", "    log 18", "    log 19"),
        *("", "● Done"),
    ]
    assert printed(await agent.session("s").events()) == live


async def test_a_workflow_in_the_models_place_shows_its_steps_and_its_answer_once():
    async def twice(ctx: Context, goal: str) -> str:
        return f"{await ctx.complete('draft', goal)}, *twice*"

    agent = Agent(Scripted("Hello"), strategy=workflow(twice), store=":memory:")

    live = printed([event async for event in agent.stream("Greet", session="s")])

    assert live == printed(await agent.session("s").events()) == "> Greet\n\n✓ draft Greet\n  └ Hello\n\n● Hello, twice"


async def test_a_plan_shows_its_list_once_its_steps_without_their_prompts_and_the_context_of_the_last():
    def brain(past):
        if "Plan the work" in past[0].text:
            return "Hmm" if len(past) == 1 else '{"steps": [{"id": 1, "task": "Count"}]}'
        return '{"result": "Three", "succeeded": true}' if "Your step is" in past[0].text else "It is 3"

    renderer = TerminalRenderer(ScrollbackBuffer(lambda: 60))
    async for event in Agent(Scripted(brain), strategy="plan", store=":memory:").stream("How many?"):
        renderer.show(event)
    lines = [
        re.sub(r"( · | {2})[\d.]+ s$", "", line) for line in layout.to_plain_lines(renderer.take_final_lines()) if line
    ]

    assert (lines[1], lines[2].startswith("  │ Told the model")) == ("◆ plan1.draft", True)
    assert lines[-5:] == ["☰ Plan", "  ○ Count", "✓ plan1.step1.work Count  Three", "✓ answer  It is 3", "● It is 3"]
    assert format_context(renderer.view.context_tokens, 100) == "20% of context"


async def test_a_graph_shows_its_nodes_the_answers_to_its_questions_and_when_it_wakes():
    @dataclass
    class Order:
        item: str

    async def count(ctx: Context, state: Order):
        return {"item": await ctx.ask("units", "How many?")}

    async def wait(ctx: Context, state: Order):
        await ctx.sleep("a day", 86400)

    graph = Graph(Order, nodes=[count, wait], edges={"start": "count", "count": "wait", "wait": "end"})
    session = Agent(Scripted(), strategy=graph, store=":memory:").session()
    await session.answer((await session.run("tea")).questions[0].id, value="3")
    wake_at = (await session.resume()).wake_at

    assert printed(await session.events()).split("\n\n")[1:] == [
        "◆ count\n  │ Answered: 3\n  └ Done",
        f"  It sleeps until {wake_at.astimezone():%Y-%m-%d %H:%M:%S}.",
    ]


def test_a_warning_that_every_run_repeats_is_printed_once(capsys):
    events = [e.WarningIssued("No server."), e.WarningIssued("No key."), e.WarningIssued("No server.")]
    progress = CLIRenderer(ConsoleScreen(), stream_answer=True)
    for event in events:
        progress.show(event)

    assert printed(events) == "! No server.\n\n! No key."
    assert capsys.readouterr().err.count("No server.") == 1


def test_a_question_on_plain_lines_shows_a_changed_line_end_a_mode_and_where_untrusted_text_came_from(capsys):
    question = Question("q1", "approval", "taint", "run1", "apply_patch", {"patch": "new mode 100755"}, "From the web.")

    show_question(ConsoleScreen(), question, [FileChange("a", "x\n", "x\r\n")])

    assert re.search(r"(?s)1 \+ x\\r.*new mode 100755.*From the web", capsys.readouterr().err)


def test_text_that_an_interruption_cuts_short_stays_on_screen():
    at = {"path": "run1/turn1"}
    events = [e.ModelStarted("model", **at), e.TextDelta("Once upon", "agent", **at), e.RunFinished("cancelled")]

    assert printed(events) == "● Once upon\n\n⊘ Interrupted."


def test_a_session_that_is_opened_again_prints_the_interrupted_text():
    reply = PartialReply()
    reply.follow(e.TextDelta("Once [upon]", "agent", path="run1/turn1"))
    scrollback = ScrollbackBuffer(lambda: 80)
    events = [e.ModelStarted("model", path="run1/turn1"), e.RunFinished("cancelled"), model_note(reply.note)]

    TerminalRenderer(scrollback).replay(events, 3)

    assert "\n".join(layout.to_plain_lines(scrollback.lines)).strip() == "● Once [upon]\n\n⊘ Interrupted."


def test_thinking_a_retry_and_a_compaction_each_leave_a_quiet_line():
    at = {"path": "run1/turn1"}

    assert printed(
        [
            e.ModelStarted("model", **at),
            e.ReasoningDelta("Let me\nsee.", "agent", **at),
            e.TextDelta("Wrong", "agent", **at),
            e.TextReset("agent", **at),
            e.ModelFinished(Reply(), "Overloaded.", "transport", **at),
            e.ContextCompacted(0, 0, (), path="run1"),
            e.ModelStarted("model", **at),
            e.TextDelta("Right", "agent", **at),
            e.ModelFinished(Reply("Right"), **at),
        ]
    ).split("\n\n") == ["∴ Let me see.", "  The model failed: Overloaded.", "  Context compacted.", "● Right"]


def finished(tool, arguments, value, outcome="ok", number=0):
    at = {"path": f"run1/turn1/call{number}"}
    effect = "read" if tool == "read_file" else "write"
    return [
        e.ToolRequested(tool, arguments, **at),
        e.ToolStarted(tool, effect, **at),
        e.ToolFinished(tool, outcome, value, **at),
    ]


def test_an_overflow_that_a_compaction_mends_is_no_failure():
    at = {"path": "run1/turn1"}
    overflow = [e.ModelStarted("model", **at), e.ModelFinished(Reply(), "Too long.", "overflow", **at)]

    assert printed([*overflow, e.ContextCompacted(0, 0, (), path="run1")]) == "  Context compacted."


def test_a_command_is_shown_with_what_it_gets_beyond_the_sandbox_however_long_it_is():
    commands = [{"command": f"git push {'x' * 80}", "access": ["git", "network"]}, {"command": "ls", "access": ["all"]}]
    events = [event for at, one in enumerate(commands) for event in finished("shell", one, "", number=at)]

    assert printed(events, 40).split("\n") == ["✓ shell git push xxxxxxx…  +git +network", "✓ shell ls  no sandbox"]


def test_the_reason_for_a_denial_is_printed_once():
    events = [
        event
        for at, name in enumerate("abc")
        for event in finished("shell", {"command": f"rm {name}"}, "Plan mode is on.", "denied", at)
    ]

    assert (
        printed(events)
        == "⊘ shell rm a\n  └ Plan mode is on.\n\n⊘ shell rm b  denied again\n⊘ shell rm c  denied again"
    )


PATCH = "--- a/a.py\n+++ b/a.py\n@@ -2 +2 @@\n-b\n+B\n--- /dev/null\n+++ b/new.py\n@@ -0,0 +1 @@\n+n\n"


async def printed_calls(workspace, *calls):
    (workspace.root / "a.py").write_text("a\nb\n\n")
    agent = Agent(Scripted(*calls, "Done"), tools=[workspace], store=":memory:")
    text = printed([event async for event in agent.stream("Go")], 80)
    return re.sub(r"( · | {2})[\d.]+ s", "", text).split("\n")[2:-2]


async def test_a_patch_is_drawn_as_the_diff_of_each_file_without_its_headers(folder):
    lines = await printed_calls(Workspace(folder), call("apply_patch", patch=PATCH))

    assert lines[2:] == ["    a.py", "    - b", "    + B", "    new.py", "    1 + n"]


async def test_the_coding_agents_reads_give_their_range_and_its_edits_have_numbers_and_context(folder):
    reads = [call("read_file", path="a.py"), call("read_file", path="a.py", limit=2)]
    edits = [call("apply_patch", patch=PATCH), call("edit_file", path="a.py", old="B", new="c")]

    assert await printed_calls(CodingWorkspace(folder), *reads, *edits) == [
        *("✓ read_file a.py  3 lines", "✓ read_file a.py · limit=2  lines 1-2 of 3", ""),
        *("✓ apply_patch", "  └ Applied the patch: changed a.py, added new.py."),
        *("    a.py", "    1   a", "    2 - b", "    2 + B", "    3", "    new.py", "    1 + n", ""),
        *("✓ edit_file a.py", "  └ Edited a.py.", "    1   a", "    2 - B", "    2 + c", "    3"),
    ]


def test_text_that_was_not_printed_is_not_taken_back(capsys):
    renderer = CLIRenderer(ConsoleScreen(), stream_answer=False)
    at = {"path": "run1/turn1"}
    for event in (e.ModelStarted("model", **at), e.TextDelta("Wrong", "agent", **at), e.TextReset("agent", **at)):
        renderer.show(event)

    assert capsys.readouterr() == ("", "")


def test_the_warning_about_trust_stays_short():
    warning = describe_untrusted("app", [f"hook {number}: {'echo; ' * 500}" for number in range(20)])

    assert (len(warning) < 800, warning.endswith("and 14 more.")) == (True, True)
