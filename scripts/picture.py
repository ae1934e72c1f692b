"""Makes docs/terminal.svg, the screen of a real run. The model is scripted, and the tools and the sandbox are real.

Run it from the top of the checkout: .venv/bin/python scripts/picture.py
"""

import os
import subprocess
import sys
import tempfile
from html import escape
from itertools import groupby
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.support.terminal import ARMED, Terminal  # noqa: E402
from tierline.core.messages import Reply, Usage  # noqa: E402
from tierline.testing import StrictProvider, call  # noqa: E402

COLUMNS, CELL, LINE, MARGIN = 84, 8.4, 19, 18
BACKGROUND = "#16181d"
COLOURS = {"red": "#f47d7d", "green": "#8fd18b", "brown": "#e8c574", "blue": "#7fb0f5", "cyan": "#6cc7d4"}
FILES = {
    "prices.py": "def total(prices, discount=0):\n    subtotal = sum(prices)\n    return subtotal - discount / 100\n",
    "test_prices.py": (
        "from prices import total\n\n\ndef test_no_discount():\n    assert total([20, 30]) == 50\n\n\n"
        "def test_discount():\n    assert total([20, 30], discount=10) == 45\n"
    ),
    ".gitignore": "__pycache__/\n.pytest_cache/\n",
    "pytest.ini": "[pytest]\naddopts = --disable-plugin-autoload -rN\n",
    "tierline.toml": (
        'model = "openai-chat:scripted"\n[policy]\nallow = ["shell(pytest *)"]\n'
        "[model_settings]\nwindow = 128000\nprice = {input = 3, output = 15}\n"
    ),
}
TURNS = [
    ("", call("shell", command="pytest -q --tb=no")),
    ("", call("task", agent="explore", task="Find how the discount is applied")),
    ("", call("grep", pattern="discount")),
    ("", call("read_file", path="prices.py")),
    ("total() in prices.py subtracts discount / 100.",),
    (
        "The discount is a **percentage**, but `total` takes it off as an amount.",
        call("edit_file", path="prices.py", old="subtotal - discount / 100", new="subtotal * (1 - discount / 100)"),
    ),
]


def photograph(home: Path) -> list[list]:
    shop = home / "shop"
    subprocess.run(["git", "init", "-q", shop], check=True)
    for name, text in FILES.items():
        (shop / name).write_text(text)
    replies = (
        Reply(text, tool_calls=tuple(calls), usage=Usage(1900 + 300 * number, 60))
        for number, (text, *calls) in enumerate(TURNS)
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    place = {"cwd": shop, "HOME": str(home), "XDG_DATA_HOME": str(home / "data"), "PATH": path}
    with (
        StrictProvider(lambda _: next(replies)) as server,
        Terminal("--config", "tierline.toml", "--base-url", server.base_url, columns=COLUMNS, **place) as terminal,
    ):
        terminal.sees("of context")
        terminal.say(
            "The discount test fails. Find out why, and fix it.", "1 failed, 1 passed", "Allow edit_file", ARMED
        )
        terminal.type("\x1b[B")
        terminal.sees("▸ 1")
        assert sys.prefix not in terminal.text, "The picture would show a path of this machine."
        return terminal.rows[1 : terminal.text.count("\n") + 1]


def as_svg(rows: list[list]) -> str:
    """Each word has a place of its own, so the columns line up in whichever monospace font the reader has."""
    width, height, shapes = round(COLUMNS * CELL + 2 * MARGIN), len(rows) * LINE + 2 * MARGIN, []
    for number, row in enumerate(rows):
        column, top = 0, MARGIN + number * LINE
        for (kind, colour, bold, faint), cells in groupby(row, lambda c: (_kind(c.data), c.fg, c.bold, c.blink)):
            text, left = "".join(cell.data for cell in cells), MARGIN + column * CELL
            paint = f'fill="{COLOURS.get(colour, "#dcdfe4")}"' + ' opacity=".6"' * faint
            if kind == "─":
                shapes.append(f'<rect x="{left:.1f}" y="{top + 9}" width="{len(text) * CELL:.1f}" height="1" {paint}/>')
            elif kind in "│┃":
                thick = 1 if kind == "│" else 2
                shapes.append(f'<rect x="{left + 3.5:.1f}" y="{top}" width="{thick}" height="{LINE}" {paint}/>')
            elif kind != " ":
                paint += ' font-weight="bold"' * bold
                shapes.append(f'<text x="{left:.1f}" y="{top + 14}" {paint}>{escape(text)}</text>')
            column += len(text)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            'font-family="Menlo, \'DejaVu Sans Mono\', Consolas, monospace" font-size="14" role="img">',
            "<title>Tierline runs a failing test, finds its cause and asks before it edits the file</title>",
            f'<rect width="{width}" height="{height}" rx="10" fill="{BACKGROUND}"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _kind(character: str) -> str:
    return character if character in " ─│┃" else "text"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        picture = as_svg(photograph(Path(scratch).resolve()))
    (ROOT / "docs" / "terminal.svg").write_text(picture, encoding="utf-8")
