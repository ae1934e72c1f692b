"""The terminal UI, as the lines that it prints into the scrollback."""

import re

from tests.support.view_contract.scenario import Shown
from tierline.channels.common.layout import to_plain_lines
from tierline.channels.terminal.output.renderer import TerminalRenderer
from tierline.channels.terminal.output.scrollback import ScrollbackBuffer

# A question is a dialog, which leaves no line. A subagent is drawn as the call that it answers.
SHOWS = {"user_messages", "replies", "calls", "units_ordered", "subagents", "compactions"}


async def show(scenario, events, folder):
    renderer = TerminalRenderer(ScrollbackBuffer(lambda: 100))
    lines = []
    for event in events:
        renderer.show(event)
        lines += to_plain_lines(renderer.take_final_lines())
    text = "\n".join(lines)
    calls = re.findall(r"(?m)^(?:  │ )*([◆✓✗?⊘]) ([a-z]\w*)", text)
    return Shown(
        user_messages=re.findall(r"(?m)^> (.*)", text),
        replies=re.findall(r"(?m)^● (.*)", text),
        calls=[(tool, "ok" if mark in "◆✓" else "not ok") for mark, tool in calls],
        units_ordered=next(map(int, re.findall(r"✓ order .*units=(\d+)", text)), None),
        subagents=[tool for mark, tool in calls if mark == "◆"],
        compactions=text.count("Context compacted."),
        text=text,
    )
