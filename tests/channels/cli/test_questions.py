import re

import pexpect
import pytest

from tests.support.installed_command import at_terminal, tierline, using
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

PROMPT = r"\[l\]ater: "
WRITES = [call("write_file", path=name, content="one\ntwo\n") for name in "abc"]


def finish(terminal):
    terminal.expect(pexpect.EOF)
    return terminal.wait()


def test_a_person_approves_denies_and_edits(folder):
    with StrictProvider(WRITES, "Done.") as server, at_terminal("run", "go", *using(server)) as terminal:
        terminal.expect(r"(?s)Approve write_file\?.*new file.*\+ one.*\+ two.*" + PROMPT)
        for typed, then in [
            ("", PROMPT),
            ("Y", PROMPT),
            ("n", "Reason"),
            ("Too many.", PROMPT),
            ("e", "JSON"),
            ("path=d", r"(?s)must be a JSON object.*" + PROMPT),
            ("e", "JSON"),
            ('{"pth": "d"}', r"(?s)has no parameter 'pth'.*" + PROMPT),
            ("e", "JSON"),
            ('{"path": "d"}', r'(?s)changed to .*path="d".*Done\.'),
        ]:
            terminal.sendline(typed)
            terminal.expect(then)
        assert finish(terminal) == 0

    assert sorted(path.name for path in folder.iterdir()) == ["a", "d", "notes.txt"]
    assert server.requests[-1]["messages"][-2]["content"].endswith("Too many.")


@pytest.mark.parametrize(
    ("keys", "code", "status"), [("l\n", 3, "waiting"), ("\x04", 3, "waiting"), ("\x03", 130, "cancelled")]
)
def test_leaving_the_prompt_writes_nothing(folder, keys, code, status):
    with StrictProvider(WRITES[0]) as server, at_terminal("run", "go", *using(server)) as terminal:
        terminal.expect(PROMPT)
        terminal.send(keys)
        assert finish(terminal) == code
    assert (status in tierline("sessions").stdout, (folder / "a").exists()) == (True, False)


ASKER = """
from tierline import Agent, AskUser, Context, Todos, tool
from tierline.testing import Scripted, call

@tool(effect="composite")
async def deliver(ctx: Context):
    fields = {"units": {"type": "integer", "minimum": 1}, "speed": {"enum": ["slow", "fast"], "default": "slow"}}
    return await ctx.ask("how", "How?", schema={"properties": fields, "required": ["units"]})

plan = call("write_todos", todos=[{"text": "Ask", "status": "doing"}, {"text": "Send", "status": "pending"}])
colour = call("ask_user", question="Which?", options=["Red", "Blue"])
model = Scripted(plan, colour, call("deliver"), lambda past: f"{past[-3].text} {past[-1].text}")
agent = Agent(model, tools=[Todos(), AskUser(), deliver])
"""


def test_a_person_sees_the_plan_picks_an_option_and_fills_in_a_form(folder):
    (folder / "asker.py").write_text(ASKER)
    with at_terminal("run", "go", "--agent", "asker:agent") as terminal:
        terminal.expect(r"(?s)\[>\] Ask.*\[ \] Send.*Which\?.*2\. .*Blue.*Your answer")
        for typed, then in [
            ("2", PROMPT),
            ("y", r"units \(integer\)"),
            ("0", r"(?s)does not fit.*units \("),
            ("3", "speed"),
        ]:
            terminal.sendline(typed)
            terminal.expect(then)
        terminal.sendline("")
        assert finish(terminal) == 0
    assert 'Blue {"speed":"slow","units":3}' in re.sub(r"\x1b\[[0-9;]*[mK]", "", terminal.before)
