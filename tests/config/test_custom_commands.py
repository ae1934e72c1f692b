"""The user's own slash commands, as they are found and expanded."""

from pathlib import Path

import pytest

from tests.support.project_files import skill, write
from tierline.capabilities.skills.discovery import find_skills
from tierline.config.custom_commands import find_custom_commands
from tierline.config.folder import ProjectFolder
from tierline.foundation.system.dirs import codex_config_dir


def find():
    here = Path.cwd()
    folders = [here / "commands", here / "personal", codex_config_dir() / "prompts"]
    problems = []
    found = find_custom_commands(
        ProjectFolder(here, skills=find_skills([here / "skills"], []), command_folders=folders), problems
    )
    return {command.name: command for command in found}, problems


@pytest.mark.parametrize(
    ("text", "arguments", "expected"),
    [
        ("Fix $ARGUMENTS.", '12 "and 13"', 'Fix 12 "and 13".'),
        ("$1 to $ARGUMENTS[0], not $2", '"a b" c', "c to a b, not $2"),
        ("Fix $1 on $2.", "12 main", "Fix 12 on main."),
        ("$0", "it's late", "it's"),
        ("Review.", "a.py", "Review.\n\nARGUMENTS: a.py"),
        ("Review.", "", "Review."),
        ("$ARGUMENTS $0", r"'$1 \1' b", r"'$1 \1' b $1 \1"),
        (r"\$1.00 \\$1 \$HOME $HOME \$5", "a b", r"$1.00 \\a \$HOME $HOME $5"),
        ("---\narguments: [issue, branch]\n---\n$issue on $branch; $issues", "7", "7 on ; $issues"),
        ("\ufeff---\r\ndescription: D\r\n---\r\nA\r\n$0", "b", "A\nb"),
    ],
)
def test_arguments_are_filled_in_as_claude_code_does(text, arguments, expected):
    write("commands/fix.md", text)

    assert find()[0]["fix"].expand(arguments) == expected


def test_arguments_too_long_to_split_also_reach_the_model_whole():
    write("commands/fix.md", "Fix $0")
    pasted = f"7 {'log ' * 6000}end"

    assert find()[0]["fix"].expand(pasted) == f"Fix 7\n\nARGUMENTS: {pasted}"


def test_a_prompt_of_codex_counts_from_one_and_takes_names():
    write(codex_config_dir() / "prompts/pr.md", "$1 as $TITLE for $$1")

    assert find()[0]["pr"].expand('draft TITLE="A fix"') == "draft as A fix for $$1"


def test_an_inline_command_is_left_for_the_model_to_run():
    write("commands/status.md", "Status: !`touch ran`")

    text = find()[0]["status"].expand("")

    assert text.startswith("Status: !`touch ran`")
    assert "Run them with the shell first" in text
    assert not Path("ran").exists()


def test_names_descriptions_and_hints_and_what_is_not_used():
    write(
        "commands/git/pr.md",
        "---\nargument-hint: [title] [base]\nallowed-tools: Bash\nmodel: haiku\n---\n# Open it\nNow.",
    )
    write("commands/one.md", "---\ndescription: The first.\nargument-hint: [file]\n---\nOne")
    write("personal/ONE.md", "Hidden")
    write("commands/empty.md", "")

    commands, problems = find()

    assert {name: (one.description, one.argument_hint) for name, one in commands.items()} == {
        "one": ("The first.", "[file]"),
        "git:pr": ("Open it", "[title] [base]"),
    }
    assert [(problem.message.split()[0], problem.minor) for problem in problems] == [
        ("It", False),
        ("allowed-tools", True),
        ("model", True),
        ("/ONE", True),
    ]


def test_a_skill_is_a_command_unless_it_says_otherwise(folder):
    header = "---\ndescription: D\n{}\n---\nRun ${{CLAUDE_SKILL_DIR}}/go.sh $0"
    write("skills/deploy/SKILL.md", header.format("disable-model-invocation: true"))
    write("skills/lore/SKILL.md", header.format("user-invocable: false"))
    skill("restock")
    write("commands/restock.md", "Hidden")

    commands, _ = find()

    own = folder / "skills/deploy"
    assert {name: one.file.name for name, one in commands.items()} == {"deploy": "SKILL.md", "restock": "SKILL.md"}
    assert commands["deploy"].expand("prod") == f"Run {own}/go.sh prod\n\n[This skill's folder is {own}]"
