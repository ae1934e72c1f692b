import os
import subprocess
import sys

import pytest

from tests.support.installed_command import tierline, using
from tests.test_docs import ROOT, blocks
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

AGENT = """
from tierline import Agent

def order(sku: str) -> str:
    open("ordered", "a").write(sku)
    return "Ordered."

agent = Agent("anthropic:claude-sonnet-4-5", tools=[order])
"""


def test_the_folders_agent_replays_in_another_checkout_and_touches_no_file(folder, tmp_path):
    write = call("write_file", path="copy.txt", content="milk\n")
    with StrictProvider(call("read_file", path="notes.txt"), write, "Copied.") as server:
        tierline("run", "Copy", "--session", "s", "--yes", *using(server))
    tierline("export", "s", "--output", file := tmp_path / "s.jsonl")
    assert (folder / "copy.txt").exists()
    (other := tmp_path / "checkout").mkdir()

    same = tierline("replay", file, cwd=other)
    assert (same.returncode, same.stdout.split()[0], list(other.iterdir())) == (0, "same", [])

    (other / "tierline.toml").write_text('instructions = "Copy \\u001b[2J nothing."')
    changed = tierline("replay", file, cwd=other)
    assert changed.returncode == 1
    assert '+instructions: "Copy \\u001b[2J nothing."' in changed.stdout.splitlines()


def test_an_agent_in_python_needs_no_key_and_is_held_to_the_command_lines_approvals(folder):
    (folder / "shop.py").write_text(AGENT)
    with StrictProvider(call("order", sku="A"), "Done.", protocol="anthropic") as server:
        account = os.environ | {"ANTHROPIC_BASE_URL": server.base_url, "ANTHROPIC_API_KEY": "only-for-the-run"}
        tierline("run", "Buy", "--session", "s", "--yes", "--agent", "shop:agent", env=account)
    (folder / "tests").mkdir()
    tierline("export", "s", "--output", "tests/restock.jsonl")
    (example,) = blocks(ROOT / "docs/replay.md", "py")
    (folder / "test_restock.py").write_text(example)

    assert tierline("replay", "tests/restock.jsonl", "--agent", "shop:agent").returncode == 0
    assert subprocess.run([sys.executable, "-m", "pytest", "test_restock.py"]).returncode == 0

    assert (folder / "ordered").read_text() == "A"
    both = tierline("replay", "notes.txt", "tests/restock.jsonl", "--agent", "shop:agent")
    assert (both.returncode, "notes.txt is not an exported" in both.stderr, both.stdout[:4]) == (2, True, "same")
    unnamed = tierline("replay", "tests/restock.jsonl")
    assert (unnamed.returncode, "Name it with --agent" in unnamed.stderr) == (2, True)
