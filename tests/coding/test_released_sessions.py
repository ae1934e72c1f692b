"""The coding agent's sessions as the release at 06fc7a2 exported them."""

import json
from pathlib import Path

import pytest

from tests.support.images import commit_all
from tests.support.installed_command import tierline
from tests.support.project_files import write
from tierline.coding.project import CodingProject
from tierline.coding.session import CodingSession
from tierline.core.results import Answer
from tierline.foundation.stores import archive, open_store
from tierline.testing import StrictProvider

pytestmark = pytest.mark.slow

EXPORTS = Path(__file__).parents[1] / "fixtures/coding-06fc7a2"


@pytest.fixture(autouse=True)
def project(folder):
    write("AGENTS.md", "Prices are in cents.\n")
    write("prices.py", "TAX = 2\n")
    write("CLAUDE.md", "The release never read this.\n")
    write(".claude/settings.json", json.dumps({"permissions": {"deny": ["Read(./prices.py)"]}}))
    commit_all(folder)


def test_they_replay():
    done = tierline("replay", *sorted(EXPORTS.iterdir()))

    assert [line.split()[0] for line in done.stdout.splitlines()] == ["same"] * 3, done.stdout + done.stderr


async def test_a_write_that_waited_is_made_once_it_is_approved(folder):
    (folder / ".claude/settings.json").unlink()
    store = open_store(":memory:")
    id, records = archive.read_archive(EXPORTS / "waiting.jsonl")
    await store.append(lease := await store.acquire(id, lambda: None), records)
    await store.release(lease)

    with StrictProvider(lambda messages: "Done.") as server:
        project = CodingProject(lambda *_: False, "openai-chat:strict", server.base_url)
        coding = CodingSession(project.start(store, {}), id)
        await coding.answer("q1", Answer(approve=True))
        events = [event async for event in coding.resume_stream()]

    assert (events[-1].status, (folder / "prices.py").read_text()) == ("completed", "TAX = 3\n")
