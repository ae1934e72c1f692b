"""Instructions further down, and skills, as they reach the coding agent's model."""

import pytest

from tests.support.project_files import skill, write
from tests.support.scripted_coding import ScriptedCoding, task

pytestmark = pytest.mark.slow

READ = ("read_file", {"path": "lib/a.py"})
RULE = "Use tabs."


@pytest.fixture
def scripted():
    scripted = ScriptedCoding()
    with scripted.server:
        yield scripted


@pytest.fixture(autouse=True)
def library(folder):
    write("lib/AGENTS.md", RULE)
    write("lib/a.py", "a = 1\n")
    write("top.py", "top = 1\n")


def counts(results):
    return [result.count(RULE) for result in results]


async def test_they_come_once_even_over_a_resume_and_leave_the_prompt_and_a_replay_alone(scripted, tmp_path):
    coding = await scripted.open()
    assert counts(await scripted.call(("read_file", {"path": "top.py"}), ("grep", {"pattern": "= 1"}))) == [0, 0]
    prompt = scripted.system_prompt

    assert sorted(counts(await scripted.call(READ, READ))) == [0, 1]
    await scripted.open(coding.session.id)
    assert counts(await scripted.call(READ)) == [0]

    assert scripted.system_prompt == prompt
    write("lib/AGENTS.md", "Changed since.")
    assert await scripted.replay(tmp_path / "export.jsonl") is None


async def test_they_come_again_to_a_subagent_and_after_a_compaction(scripted):
    coding = await scripted.open()
    write("lib/a.py", "a = 1\n" * 2000)
    await scripted.call(READ)
    assert counts(await scripted.call(task("explore", READ))) == [1]

    await coding.compact()

    assert counts(await scripted.call(READ)) == [1]


async def test_a_patch_brings_those_of_each_of_its_files(scripted):
    write(".claude/rules/sql.md", "---\npaths: ['**/*.sql']\n---\nNo stars.")
    await scripted.open()
    patch = "*** Begin Patch\n*** Add File: lib/new/b.py\n+b\n*** Add File: c.sql\n+c\n*** End Patch"

    (result,) = await scripted.call(("apply_patch", {"patch": patch}))

    assert (RULE in result, "No stars." in result, "No stars." in scripted.system_prompt) == (True, True, False)


@pytest.mark.parametrize(("size", "is_whole"), [(15_000, True), (40_000, False)])
async def test_long_ones_beside_a_long_result_are_shown_whole_or_else_named(scripted, size, is_whole):
    text = write("lib/AGENTS.md", "r" * size).read_text()
    write("lib/a.py", "a = 1  # A long line of code.\n" * 3000)
    await scripted.open()

    await scripted.call(READ)

    shown = scripted.server.requests[-1]["messages"][-1]["content"]
    assert (text in shown, "Read that file before you go on" in shown) == (is_whole, not is_whole)
    assert "lib/AGENTS.md" not in (await scripted.call(READ))[0]


async def test_a_loaded_skill_names_its_folder(scripted, folder):
    skill("restock", "Run ${CLAUDE_SKILL_DIR}/count.sh")
    await scripted.open()

    (result,) = await scripted.call(("load_skill", {"name": "restock"}))

    own = folder / "skills/restock"
    assert result == f"Run {own}/count.sh\n\n[This skill's folder is {own}]"
