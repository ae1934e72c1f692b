import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.project_files import skill, write
from tierline import Agent, Policy, Skills
from tierline.testing import Scripted, call

CLEAN = "---\nname: restock\ndescription: How to restock.\n---\nTop up to 50.\n"


async def used(*calls):
    """The first request, and what each call gave."""
    model = Scripted(list(calls), "Done.")
    await Agent(model, tools=[Skills("skills")], store=":memory:").run("Go")
    return model.requests[0], [message.text for message in model.requests[-1].messages[2:]]


async def test_the_model_sees_a_line_first_then_the_text_then_the_file_that_it_asks_for():
    skill("restock")
    write("skills/restock/references/levels.md", "Bolts: 80")

    first, results = await used(
        call("load_skill", name="restock"), call("read_skill_file", name="restock", path="references/levels.md")
    )

    assert first.tools[0].description.endswith("\n- restock: How to restock.")
    assert "Top up" not in repr(first)
    assert results == ["Top up to 50.\n\n[This skill's files, for read_skill_file: references/levels.md]", "Bolts: 80"]


def test_tools_are_offered_only_where_they_have_a_use(folder):
    assert Skills(folder).offered == ()
    skill("restock")
    assert [(tool.name, tool.pinned) for tool in Skills("skills/restock").offered] == [("load_skill", True)]
    with pytest.raises(ValueError, match="skils is not a folder"):
        Skills("skils")


@pytest.mark.parametrize("path", ["../../secret.txt", "link.txt", ".env", "../other/SKILL.md", "{folder}/secret.txt"])
async def test_no_path_leaves_the_skills_folder(folder, path):
    skill("restock"), skill("other", "hidden"), write("skills/restock/a.txt", "a")
    write("skills/restock/.env", "hidden")
    (folder / "skills/restock/link.txt").symlink_to(write("secret.txt", "hidden"))

    _, (text, refusal) = await used(
        call("load_skill", name="restock"), call("read_skill_file", name="restock", path=path.format(folder=folder))
    )

    assert text.endswith("read_skill_file: a.txt]")
    assert ("Cannot read" in refusal, "hidden" in refusal) == (True, False)


async def test_a_wrong_name_is_answered_with_the_right_ones():
    skill("restock"), write("skills/restock/a.txt", "a")
    _, results = await used(call("load_skill", name="stock"), call("read_skill_file", name="Restock", path="b.txt"))
    assert ["include: restock." in results[0], "files are: a.txt." in results[1]] == [True, True]


async def test_allowed_tools_approves_nothing():
    def order():
        """Order."""

    write("skills/restock/SKILL.md", CLEAN.replace("name:", "allowed-tools: order\nname:"))
    model = Scripted(call("load_skill", name="restock"), call("order"))
    agent = Agent(model, tools=[Skills("skills"), order], policy=Policy(writes="ask"), store=":memory:")
    assert (await agent.run("Go")).status == "waiting"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("---\n", "--- \n"),
        CLEAN.replace("name: restock\n", ""),
        CLEAN.replace("description: How", "Description: >\n  How\n "),
        CLEAN.replace("description: How", "description:How"),
        CLEAN.replace("name:", "argument-hint: [dir] [shelf: top]\nname:"),
        CLEAN.replace("name:", "metadata:\n\tteam: stores\nname:"),
        CLEAN.replace("name:", "deep: " + "[" * 20_000 + "\nname:"),
        CLEAN.replace("name:", "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(99)) + "name:").replace(
            "a1:", "a0: &a0 x\na1:", 1
        ),
    ],
    ids=["Windows", "spaces", "no name", "folded", "no space", "hint", "tab", "nesting", "aliases"],
)
def test_a_skill_reads_the_same_however_it_was_written(text):
    write("skills/restock/SKILL.md", text)
    skills = Skills("skills")
    assert [(one.name, one.description) for one in skills.skills] == [("restock", "How to restock.")]
    assert (skills.load("restock"), [problem for problem in skills.problems if not problem.minor]) == (
        "Top up to 50.",
        [],
    )


@pytest.mark.parametrize("description", ["Make it ready: errors, logs", "[Beta]", "no", "1.10", "*Always* use it"])
def test_a_description_is_the_text_that_was_written(description):
    write("skills/restock/SKILL.md", f"---\nname: restock\ndescription: {description}\n---")
    assert Skills("skills").skills[0].description == description


@pytest.mark.parametrize(
    ("content", "line", "fix"),
    [
        ("# Restock", 1, "no front matter"),
        ("---\nname: bad\n\x1b[32mdescription: d\n---", 3, "control character"),
        ("---\nname: bad\n", 1, "never ends"),
        ("---\nname: bad\ndescription:\n---", 3, "no description"),
        (f"---\ndescription: d\nname: {'n' * 65}\n---", 3, "at most 64"),
        ("---\ndescription: café\n---".encode("latin-1"), 2, "Save it as UTF-8"),
        (CLEAN.encode("utf-16-le"), None, "Save it as UTF-8"),
        (CLEAN + "x" * (1 << 20), None, "larger than 1,024 KiB"),
        (f"---\ndescription: {'x' * 70_000}\n---", 2, "65,536 characters"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_broken_skill_is_reported_and_the_others_load(caplog, content, line, fix):
    skill("restock")
    file = write("skills/bad/SKILL.md", content)
    skills = Skills("skills")
    assert [one.name for one in skills.skills] == ["restock"]
    assert [(problem.file, problem.line, fix in problem.message) for problem in skills.problems] == [(file, line, True)]
    assert fix in caplog.text


def test_nested_and_linked_skills_are_found_once_and_a_pipe_is_not_opened(folder):
    skill("restock"), skill("count", under="skills/restock/more")
    (folder / "skills/again").symlink_to(folder / "skills")
    (folder / "skills/pipe").mkdir()
    os.mkfifo(folder / "skills/pipe/SKILL.md")
    skills = Skills("skills")
    assert ([one.name for one in skills.skills], len(skills.problems)) == (["restock", "count"], 1)


def test_a_skill_that_only_a_person_may_invoke_is_kept_from_the_model():
    write("skills/restock/SKILL.md", CLEAN.replace("name:", "disable-model-invocation: true\nname:"))
    assert Skills("skills").offered == ()


def test_many_skills_share_the_space_and_too_many_are_reported():
    for number in range(501):
        skill(f"s{number}", description="x" * 1000)
    skills = Skills("skills")
    assert (len(skills.skills), "Only 500" in skills.problems[0].message) == (500, True)
    assert len(skills.offered[0].spec.description) < 46_000


PIECES = [
    "name",
    "description",
    ": ",
    "\n",
    "  ",
    "\t",
    "- ",
    "[",
    "]",
    "{",
    "&a ",
    "*a",
    "'",
    '"',
    "|",
    "!!",
    "é",
    "?",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_header_gives_a_skill_or_a_problem(header):
    write("skills/any/SKILL.md", f"---\n{header}\n---\n")
    skills = Skills("skills")
    assert skills.skills or skills.problems
