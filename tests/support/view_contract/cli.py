"""`tierline run`, read from the lines that it prints. It does not repeat the user's messages."""

import io
import re
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout

from tests.support.view_contract.scenario import Shown
from tierline.channels.cli.output.renderer import CLIRenderer
from tierline.channels.common.screen import ConsoleScreen

SHOWS = {"replies", "calls", "units_ordered", "subagents", "compactions"}


class _Stdout(io.StringIO):
    """Also writes to the terminal that it shares with standard error."""

    def __init__(self, terminal):
        super().__init__()
        self._terminal = terminal

    def write(self, text):
        self._terminal.write(text)
        return super().write(text)


async def show(scenario, events, folder):
    terminal = io.StringIO()
    with redirect_stdout(_Stdout(terminal)) as stdout, redirect_stderr(terminal):
        renderer = CLIRenderer(ConsoleScreen(), stream_answer=True)
        for event in events:
            renderer.show(event)
    text = re.sub(r"\x1b\[[0-9;]*[mK]", "", terminal.getvalue())
    taken_back = re.findall(r"(.*)\n\(the text above is taken back\)", text)
    marks = defaultdict(list)
    for mark, tool in re.findall(r"([✓✗]) (\w+)", text):
        marks[tool].append(mark)
    return Shown(
        replies=[line for line in stdout.getvalue().splitlines() if line not in taken_back],
        calls=[(tool, "ok" if marks[tool].pop(0) == "✓" else "not ok") for tool in re.findall(r"→ (\w+)\(", text)],
        units_ordered=next(map(int, reversed(re.findall(r"order\(.*units=(\d+)", text))), None),
        subagents=re.findall(r"^  (\w+): ", text, re.MULTILINE),
        compactions=text.count("(the conversation was shortened"),
        text=text,
    )
