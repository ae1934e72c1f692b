"""Each test is one sitting at a real pseudo-terminal, since starting the command is most of its time."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from PIL import Image

from tests.support import long_runs
from tests.support.installed_command import tierline, using
from tests.support.terminal import ARMED, DOWN, ENTER, ESC, IDLE, TAB, UP, Terminal
from tierline.core.errors import ModelError
from tierline.core.messages import Reply, Usage, UserMessage
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

CTRL_C, CTRL_D, CTRL_V, SHIFT_TAB = "\x03", "\x04", "\x16", "\x1b[Z"


def by_goal(**scripts):
    """A model with one script for each first word of a goal. To anything else it says how many messages it has."""

    def brain(past):
        asked = [at for at, message in enumerate(past) if isinstance(message, UserMessage)]
        for at in reversed(asked):
            if script := scripts.get(past[at].text.split()[0]):
                if (done := sum(isinstance(message, Reply) for message in past[at:])) < len(script):
                    return script[done](past) if callable(script[done]) else script[done]
                break
        return f"Heard {len(asked)}."

    return brain


def when(gate, turn):
    async def held(past):
        await asyncio.to_thread(gate.wait, 60)
        return turn

    return held


def said(server, role="user"):
    return [message["content"] for message in server.requests[-1]["messages"] if message["role"] == role]


def test_a_person_approves_edits_refuses_and_rewinds_but_never_by_typing_ahead(folder):
    subprocess.run(["git", "init", "-q"], check=True)
    gate, edit = threading.Event(), call("edit_file", path="notes.txt", old="milk", new="oat milk")
    long = "".join(f"row {number}\n" for number in range(60))
    commands = [call("shell", command=f"echo {word} >> log") for word in ("one", "two")]
    writes = [call("write_file", path=name, content=long) for name in "ab"]
    script = [when(gate, edit), commands, writes, "**Done.**"]
    with StrictProvider(by_goal(Shop=script)) as server, Terminal(*using(server)) as terminal:
        terminal.sees("> Ask anything")
        terminal.say("Shop", "> Type to steer")
        terminal.type("y")
        terminal.sees("> y\n")
        gate.set()
        terminal.sees(
            r"notes.txt  \+1 -1", "1 - milk", r"1 \+ oat milk", "Allow edit_file", "Send or clear your message"
        )
        assert (terminal.colour_of("- milk"), terminal.colour_of("+ oat")) == ("red", "green")
        terminal.type(ENTER, ENTER, DOWN, ENTER, "1", ENTER, ENTER)
        terminal.sees("↳ y\n↳ 1", ARMED)
        terminal.type(ENTER)
        terminal.say("/cost", "Requests +1", ARMED)
        assert (folder / "notes.txt").read_text() == "milk\n"

        terminal.say("y", r"\$ echo one >> log", ARMED)
        terminal.say("e", "> echo one >> log")
        terminal.say("2", r"\$ echo one >> log2", ARMED)
        terminal.say(DOWN, r"\$ echo two >> log", ARMED)
        terminal.say("n", "Why not")
        terminal.say("Too loud.", r"a  new file  \+60", *(rf"\+ row {number}\n" for number in (0, 30, 59)), ARMED)
        terminal.say("a", "✓ write_file a", "✓ write_file b", "… 44 more lines", "● Done.", IDLE)
        assert sorted(path.name for path in folder.iterdir()) == [".git", "a", "b", "log2", "notes.txt"]
        assert (said(server), said(server, "tool")[2][-9:]) == (["Shop", "y", "1"], "Too loud.")

        (folder / "a").write_text("mine")
        terminal.say("/rewind", "before which message", "1. Shop")
        terminal.say("1", "Take back what", "2. Only the files")
        terminal.say("1", "have changed since the agent wrote them: a", IDLE)
        terminal.say("/rewind 1 force", "Rewound to before turn 1", "> Shop\n─")
        assert [(path.name, path.read_text()) for path in folder.glob("[!.]*")] == [("notes.txt", "milk\n")]
    assert server.rejections == []


def test_escape_stops_a_command_and_keeps_the_draft_the_queue_and_the_results():
    script = [[call("read_file", path="notes.txt"), call("shell", command="echo be''gun; sleep 60")]]
    with StrictProvider(by_goal(Wait=script)) as server, Terminal(*using(server), "--mode", "full") as terminal:
        terminal.sees(IDLE)
        terminal.say("Wait", "✓ read_file notes.txt", "│ begun")
        terminal.say("/clear", "has to wait for the run")
        terminal.type("\x15")
        terminal.say("Be quick", "↳ Be quick")
        terminal.type("half a tho", ESC)
        terminal.sees("⊘ shell", "Interrupted", "↳ Be quick", "> half a tho\n")
        terminal.say("ught", "> Be quick", "> half a thought", "Heard 3", IDLE)
        terminal.type(CTRL_C, CTRL_C)
        assert terminal.finish() == 0

    assert said(server) == ["Wait", "Be quick", "half a thought"]
    assert [("milk" in text, "begun" in text) for text in said(server, "tool")] == [(True, False), (False, True)]


def test_a_message_may_have_lines_pastes_and_files_and_is_remembered_without_keys(folder):
    (folder / "my list.txt").write_bytes(b"\xef\xbb\xbfeggs\r\n")
    (folder / ".env").write_text("PIN=1234")
    (folder / "list\x1b]0;named\x07.txt").touch()
    pasted, key = "\r".join(f"line {number}" for number in range(30)), "sk-0123456789abcdef"
    with StrictProvider(by_goal()) as server, Terminal(*using(server), MY_API_KEY=key) as terminal:
        terminal.sees(IDLE)
        terminal.type("one\\", ENTER, "two", ESC + ENTER, f"\x1b[200~{pasted}\x1b[201~ @lis")
        terminal.sees(r"> one\n  two\n  \[paste 1: 30 lines\] @lis\n─+\n my list.txt$")
        terminal.say(f"{TAB}and @.env", "Only the name of .env is sent", "Heard 1", IDLE)
        terminal.say(f"/usr/bin has {key}", "Heard 2", IDLE)
        terminal.type(UP)
        terminal.sees("Heard 2", f"> /usr/bin has {key}\n─")

    message = f'one\ntwo\n{pasted} @"my list.txt" and @.env'.replace("\r", "\n")
    assert said(server)[0].startswith(message)
    assert said(server)[0].endswith('<file path="my list.txt">\neggs\n</file>')
    assert ("PIN=" in str(server.requests), "\x1b]" in terminal.raw) == (False, False)
    (history,) = Path(os.environ["XDG_DATA_HOME"], "tierline/history").iterdir()
    assert (history.stat().st_mode & 0o77, history.read_text().splitlines()[-1]) == (0, "+/usr/bin has [redacted]")


def test_the_usual_keys_start_a_new_line_and_an_enter_typed_before_the_prompt_still_sends():
    with StrictProvider(by_goal()) as server, Terminal(*using(server)) as terminal:
        terminal.say("Early", "Heard 1", IDLE)
        terminal.hears_bell()
        terminal.type("a\n", "b\x1b[13;2u", "c\x1b[27;2;13~", "d\x1b[57358u\x1b[49;5u")
        terminal.sees("> a\n  b\n  c\n  d\n─")
        terminal.type("\x1b[13u")
        terminal.sees("Heard 2", IDLE)
        terminal.type("!ls -l")
        terminal.sees("> !ls -l\n─+\n  Shell command")
        assert terminal.colour_of("ls -l") == "magenta"
        terminal.type("\x1b[99;5u", CTRL_D)
        assert terminal.finish() == 0

    assert said(server) == ["Early", "a\nb\nc\nd"]
    assert re.findall(r"\x1b\[>4(.*?)m", terminal.raw) == [";1", ""]


def test_an_image_is_attached_from_a_dropped_path_and_from_the_clipboard(tmp_path):
    shot, programs = tmp_path / "my shot.png", tmp_path / "bin"
    Image.new("RGB", (5000, 10)).save(shot)
    programs.mkdir()
    (xclip := programs / "xclip").write_text("#!/bin/sh\necho some text")
    xclip.chmod(0o755)
    variables = {"PATH": f"{programs}:{os.environ['PATH']}", "DISPLAY": "unused", "WAYLAND_DISPLAY": ""}
    with StrictProvider(by_goal()) as server, Terminal(*using(server), **variables) as terminal:
        terminal.sees(IDLE)
        terminal.type(f"Compare\x1b[200~'{shot}' \x1b[201~with", CTRL_V)
        terminal.sees(r"> Compare \[image 1\] with\n", "The clipboard holds no image")
        xclip.write_text(f"#!/bin/sh\ncat '{shot}'")
        terminal.type(CTRL_V)
        terminal.sees(r"with \[image 2\]")
        terminal.say("", "Attached my shot.png", "Attached image-", "Heard 1", IDLE)
        terminal.type(CTRL_D)
        assert terminal.finish() == 0

    (parts,) = said(server)
    assert sum(part["type"] == "image_url" for part in parts) == 2
    assert not Path(re.search(r"@(\S+image-\d.png)", str(parts))[1]).exists()


def test_every_command_works_in_a_narrow_window_without_colour(folder):
    (folder / "tierline.toml").write_text(
        "bell = false\n[model_settings]\nwindow = 100000\nprice = {input = 10, output = 10}\n"
    )
    hostile = "Hi \x1b]0;named\x07 \x1b[31m<http://a/%1b]0;named%07> " + "and more " * 500
    scripts = {"Hello": [Reply(hostile, usage=Usage(24_000, 1000))], "Fail": [ModelError("No key.", kind="auth")]}
    flags = ("--yes", "--session", "first", "--config", "tierline.toml")
    model = by_goal(**scripts, Serve=[call("shell", command="sleep 60", background=True)])
    with (
        StrictProvider(model) as server,
        Terminal(*using(server), *flags, NO_COLOR="1") as terminal,
    ):
        terminal.sees("strict · ask · 0% of context")
        terminal.say("Hello", r"Hi \\x1b\]0;named\\x07", IDLE + r"ask · 25% of context · \$0.25")
        terminal.resize(50)
        terminal.type(SHIFT_TAB, "/cont")
        terminal.sees(r"\n /context +Show what fills")
        for typed, *answer in [
            (TAB, "25,000 of 100,000 tokens", "Replies", "auto-edit · 25% of context"),
            ("/help", "/rewind", "Ctrl-D"),
            ("/cost", r"24,000 in, 1,000 out\n +Cost +\$0.2500"),
            ("/tools", "read_file +runs", "shell +asks"),
            ("/mode ask", "The mode is ask"),
            ("/skills", "There are no skills"),
            ("/agents", "explore"),
            ("/mcp", "There are no MCP servers"),
            ("Serve", "Heard 2"),
            ("/processes", "1 +running +sleep 60"),
            ("/processes stop 1", "Stopped 1"),
            ("/fork", "a copy. /resume"),
            ("/compact", "Context compacted", "context compacted"),
            ("/clear", "a new conversation", "0% of context"),
            ("/model openai-chat:other", "The model is openai-chat:other"),
            ("Fail", "✗ ", "No key"),
            ("/sessions", "failed", "first · completed"),
            ("/resume", "Resume which session", "2. Hello"),
            ("2", "Resumed session first", "> Serve", "Heard 2"),
            ("/resume nowhere", "There is no session nowhere"),
            ("/hlep", r"Did you mean /help\?"),
        ]:
            terminal.screen.scrollback.clear()
            terminal.say(typed, *answer)
        terminal.say("\x15/exit")
        assert (terminal.finish(), server.requests[-1]["model"]) == (0, "other")

    assert "<conversation>" not in terminal.raw
    assert "To go on: tierline --session first" in terminal.text
    assert not re.search(r"\x1b\]|\x07|\x1b\[([0-9;]*;)?([349][0-8])(;[0-9;]*)?m", terminal.raw)


def test_a_session_is_taken_up_after_a_pause_a_kill_and_a_limit(folder):
    gate, look = threading.Event(), call("read_file", path="notes.txt")
    script = [["Writing.", call("write_file", path="a", content="x")], when(gate, look), "Written."]
    with StrictProvider(by_goal(Write=script)) as server:
        assert tierline("run", "Write", "--session", "s", "--steps", 3, *using(server)).returncode == 3
        with Terminal("--continue") as terminal:
            terminal.sees("> Write", "● Writing.", "Allow write_file a", ARMED)
            terminal.say("y", "✓ write_file a")
            while len(server.requests) < 2:
                terminal.sees("Working")
            terminal.process.kill(signal.SIGKILL)
        gate.set()
        with Terminal("--session", "s") as terminal:
            terminal.sees("✓ write_file a", "cut short. Enter goes on")
            terminal.say("", "limit of 3 steps", "twice the budget")
            terminal.say("", "● Written.", IDLE)
            terminal.type(CTRL_D)
            assert terminal.finish() == 0

    assert ((folder / "a").read_text(), len(said(server, "tool")), len(server.requests)) == ("x", 2, 4)


TOOLS = '''
from tierline import Context, tool

@tool(effect="composite")
async def deliver(ctx: Context):
    """Deliver."""
    print("packing \\x1b[2J")
    colour = await ctx.ask("colour", "Which colour?", options=["Red", "Blue"])
    fields = {"units": {"type": "integer", "minimum": 1}, "speed": {"enum": ["slow", "fast"], "default": "slow"}}
    return [colour, await ctx.ask("how", "How?", schema={"properties": fields, "required": ["units"]})]
'''


def test_a_person_trusts_the_folder_picks_an_option_and_fills_in_a_form(folder):
    (folder / "shipping.py").write_text(TOOLS)
    (folder / "tierline.toml").write_text('tools = ["shipping:deliver"]')
    with StrictProvider(by_goal(Send=[call("deliver")])) as server, Terminal(*using(server)) as terminal:
        terminal.sees("shipping:deliver", "> Type your answer")
        terminal.hears_bell()
        terminal.say("y", IDLE)
        terminal.say("Send", r"packing \\x1b\[2J", r"Which colour\?", "2. Blue", ARMED)
        terminal.say("2", r"\? Fill it in", "> Type your answer")
        terminal.say("y", r"\? units \(integer\)")
        terminal.say("0", "does not fit", r"\? units")
        terminal.say("3", r"\? speed")
        terminal.say("", "Heard 1", IDLE)
        assert said(server, "tool") == ['["Blue",{"speed":"slow","units":3}]']

        terminal.say("Send again", "Send again", r"Which colour\?", ARMED)
        terminal.type(ESC)
        terminal.sees("Interrupted", IDLE)
        terminal.say("/sessions", " · cancelled · ")


NAPPER = """
from tierline import Agent, Context, workflow
from tierline.testing import Scripted

@workflow
async def nap(ctx: Context, goal: str):
    await ctx.confirm("sure", "Shall I?")
    await ctx.sleep("nap", 3600)

agent = Agent(Scripted(), strategy=nap)
"""


def test_a_workflow_hands_back_a_message_and_says_until_when_it_sleeps(folder):
    (folder / "napper.py").write_text(NAPPER)
    with Terminal("--agent", "napper:agent") as terminal:
        terminal.sees(IDLE)
        terminal.say("Go", r"Shall I\?", r"\? Approve nap\?", ARMED)
        terminal.say("Hurry", "takes no messages", "> Hurry\n─")
        terminal.type("\x15")
        terminal.sees("takes no messages", ARMED)
        terminal.say("y", "Answered: yes", "> It sleeps until .* A message ends it")


def test_a_model_that_cannot_be_used_ends_in_one_message():
    with Terminal("--model", "nobody:x") as terminal:
        assert terminal.finish() == 2
    assert re.search("error: .*nobody", terminal.text)


def test_a_person_puts_off_a_background_calls_question_talks_and_approves_it_later(folder):
    shutil.copy(long_runs.__file__, folder)
    pending = "> Ask anything. Enter takes up"
    with Terminal("--agent", "long_runs:desk") as terminal:
        terminal.sees(IDLE)
        terminal.say("Refund", "goes on in the background", "It is pending.", "Later, and go on talking", ARMED)
        terminal.say("News?", "Not yet.", "… refund A-17  pending", pending)
        terminal.say("Stall", "> Stall", " stall", "> Type to steer")
        terminal.type(ESC)
        terminal.sees("Interrupted.", "… refund A-17  pending", IDLE)
        terminal.say("News?", "Interrupted.", "Not yet.", pending)
        terminal.say("Release", "> Release", "release", ARMED)
        terminal.type(ESC)
        terminal.sees("> Release", "… refund A-17  pending", IDLE)
        terminal.say("News?", "> Release", "Not yet.", pending)
        terminal.say("", "Not yet.", ARMED)
        terminal.type(ESC)
        terminal.sees(pending)
        terminal.say("", ARMED)
        terminal.say("y", "✓ refund A-17", "Result: refunded", IDLE)
        terminal.say("Sell", "> It waits for the signal paid:A-17")

    assert (terminal.text.count("It is pending."), (folder / "effects").read_text()) == (1, "refund\n")
