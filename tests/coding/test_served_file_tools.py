"""The coding agent's file tools, as `tierline mcp` serves them to a program."""

import pytest

from tests.support.installed_command import TIERLINE
from tests.support.mcp_server.clients import over_stdio, text
from tests.support.workspace_tools import fill

pytestmark = pytest.mark.slow


async def test_a_client_gets_the_plain_results_and_may_overwrite_an_unread_file(folder):
    fill(folder, {"a.py": "one\n", "b.py": "unread\n", "tierline.toml": 'model = "anthropic:any"'})
    calls = [
        ("read_file", {"path": "a.py"}),
        ("edit_file", {"path": "a.py", "old": "one", "new": "two"}),
        ("write_file", {"path": "b.py", "content": "new"}),
    ]

    async with over_stdio(TIERLINE, "mcp", "--config", "tierline.toml", "--mode", "auto-edit") as client:
        results = [text(await client.call_tool(*made)) for made in calls]

    assert results == ["one\n", "Edited and saved a.py.", "Wrote b.py (3 bytes)."]
