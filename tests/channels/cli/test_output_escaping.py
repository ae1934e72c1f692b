"""What the commands print at a real terminal."""

import json

import pytest

from tests.support.audited_sessions import completed
from tests.support.installed_command import at_terminal, tierline

pytestmark = pytest.mark.slow

CONTROLS = "\x1b\x7f\x85\x9b\u202e\u2066"
TEXT = f"Zürich {CONTROLS} \\u009b \\\x9b"


def shown(*words):
    terminal = at_terminal(*words)
    text = terminal.read()
    terminal.close()
    assert terminal.exitstatus == 0, text
    return text.replace("\r\n", "\n")


@pytest.mark.parametrize("words", [["export", "s"], ["audit", "export"], ["log", "s", "--json"]], ids=" ".join)
async def test_json_at_a_terminal_has_no_control_code_and_the_same_value(folder, words):
    await completed(folder / "s.db", "s", sku=TEXT)

    printed = shown(*words, "--store", "s.db")

    piped = tierline(*words, "--store", "s.db").stdout
    assert not set(CONTROLS) & set(printed)
    assert list(map(json.loads, printed.split("\n")[:-1])) == list(map(json.loads, piped.split("\n")[:-1]))


async def test_an_export_that_is_copied_from_a_terminal_verifies(folder):
    await completed(folder / "s.db", "s", sku=TEXT)

    (folder / "copy.jsonl").write_text(shown("export", "s", "--store", "s.db"), encoding="utf-8")

    assert tierline("import", "copy.jsonl", "--store", "other.db").stdout == "s\n"
