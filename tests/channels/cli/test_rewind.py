"""Rewinding, modes and remembered approvals, through the installed command."""

import pexpect
import pytest

from tests.support.installed_command import at_terminal, tierline, using
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow


def test_a_session_is_rewound_from_elsewhere_refused_forced_and_taken_on(folder, tmp_path):
    notes, store = folder / "notes.txt", ("--store", tmp_path / "s.db")

    def brain(messages):
        return call("shell", command="echo eggs >> notes.txt") if messages[-1].text == "Add eggs" else "Done."

    with StrictProvider(brain) as server:
        tierline("run", "Add eggs", *using(server), "--mode", "full", "--session", "s", *store)
        notes.write_text("milk\neggs\nmine\n")
        listed, refused, forced = (
            tierline("rewind", "s", *words, *store, cwd=tmp_path) for words in ([], [1], [1, "--force"])
        )
        restored = notes.read_text()
        again = tierline("run", "Add eggs", "--session", forced.stdout.strip(), *store)

    assert (listed.stdout.split()[0], listed.stdout.endswith("Add eggs\n")) == ("1", True)
    assert (refused.returncode, "notes.txt" in refused.stderr, "rewind s 1 --force" in refused.stderr) == (
        1,
        True,
        True,
    )
    assert (restored, "are kept in" in forced.stderr) == ("milk\n", True)
    assert (again.returncode, "mode full" in again.stderr, notes.read_text()) == (0, True, "milk\neggs\n")


def test_the_prompt_shows_a_diff_and_always_is_remembered_until_it_is_forgotten(folder):
    edit = call("edit_file", path="notes.txt", old="milk", new="oat milk")
    with StrictProvider(edit, "Done.") as server:
        with at_terminal("run", "go", *using(server)) as terminal:
            terminal.expect(r"(?s)notes\.txt.*- milk.*\+ oat milk.*in this project: edit_file.*\[a\]lways")
            terminal.sendline("a")
            terminal.expect(pexpect.EOF)
        assert (tierline("run", "go", *using(server)).returncode, tierline("allowed").stdout) == (0, "edit_file\n")
        tierline("allowed", "--forget", "edit_file")
        asked = tierline("run", "go", *using(server))

    assert (asked.returncode, "+ oat oat oat milk" in asked.stderr) == (3, True)


def test_serving_with_yes_is_refused_where_commands_would_have_no_sandbox(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = tierline("mcp", "--yes", "--model", "openai-chat:m", "--base-url", "http://127.0.0.1:9")
    assert (done.returncode, "give --sandbox off" in done.stderr) == (2, True)
