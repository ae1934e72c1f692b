"""Which files of instructions are read, in what order, and what their imports may reach."""

from pathlib import Path

import pytest

from tests.support.project_files import write
from tierline.config.folder import ProjectFolder
from tierline.config.instructions import MAX_INSTRUCTIONS, InstructionReader
from tierline.config.tierline_toml import read_config
from tierline.foundation.system.dirs import claude_config_dir, codex_config_dir, user_config_dir


def read(workspace=".", *, personal=False, toml=""):
    file = write("tierline.toml", toml)
    folder = ProjectFolder(Path.cwd(), file, read_config(file), uses_personal_files=personal)
    problems = []
    reader = InstructionReader(folder, Path(workspace).absolute(), problems)
    return reader, [str(problem) for problem in problems]


def texts(files):
    return [one.text for one in files]


def test_personal_files_come_first_and_the_nearest_last():
    files = [
        codex_config_dir() / "AGENTS.md",
        claude_config_dir() / "CLAUDE.md",
        claude_config_dir() / "rules/style.md",
        user_config_dir() / "AGENTS.md",
        *("AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md", ".claude/rules/web/css.md", "CLAUDE.local.md"),
        "api/AGENTS.override.md",
    ]
    for number, file in enumerate(files):
        write(file, f"\ufeffText {number}\r\n")
    write("api/AGENTS.md", "Overridden")
    write(".git/HEAD", "")

    assert texts(read("api", personal=True)[0].files) == [f"Text {number}" for number in range(10)]
    assert texts(read("api")[0].files) == [f"Text {number}" for number in range(4, 10)]


def test_a_file_in_another_letter_case_is_named():
    write("Claude.md", "Use tabs.")

    assert read()[1] == [f"{Path.cwd()}/Claude.md: It is not read. If it holds instructions, name it CLAUDE.md."]


@pytest.mark.parametrize("way", ["link", "import", "copy"])
def test_the_same_text_stands_once(way):
    write("AGENTS.md", "Count in dozens.")
    if way == "link":
        Path("CLAUDE.md").symlink_to("AGENTS.md")
    else:
        write("CLAUDE.md", "@AGENTS.md\n" if way == "import" else "Count in dozens.\n")

    reader, problems = read()

    assert ([str(one) for one in reader.files], problems) == (["From the project's AGENTS.md:\nCount in dozens."], [])


def test_imports_are_relative_to_their_file_and_are_not_taken_from_code_or_comments():
    own = "See @docs/a.md, and ask @ops of @types/node.\n`@no.md` ``a ` @no.md`` a@no.md"
    own += "\n```sh\n@no.md\n```\n~~~\n@no.md\n~~~"
    write("CLAUDE.md", f"<!-- Not for\n@no.md -->\n{own}")
    write("docs/a.md", "A @my\\ b.md @../CLAUDE.md")
    write("docs/my b.md", "B @a.md")
    write("no.md", "No")

    reader, problems = read()

    assert (texts(reader.files), problems) == ([own, "A @my\\ b.md @../CLAUDE.md", "B @a.md"], [])


def test_an_import_that_is_too_deep_or_missing_is_named():
    write("CLAUDE.md", "Top @1.md @gone.md")
    for depth in range(1, 6):
        write(f"{depth}.md", f"Depth {depth} @{depth + 1}.md")

    reader, (too_deep, missing) = read()

    assert [one.file.name for one in reader.files] == ["CLAUDE.md", "1.md", "2.md", "3.md", "4.md"]
    assert "import of 5.md is left out" in too_deep
    assert "imports gone.md, which is not a file" in missing


@pytest.mark.parametrize("way", ["import", "link", "rule"])
@pytest.mark.parametrize(
    ("target", "toml"),
    [
        (".env", ""),
        (".mcp.json", ""),
        ("../outside.md", ""),
        ("private/notes.md", '[[policy.rules]]\nverdict = "deny"\ntool = "read_file"\npath = "private/**"'),
        ("private/notes.md", '[[policy.rules]]\nverdict = "ask"\npath = "private/**"'),
        ("private/notes.md", '[workspace]\nprotect = ["private"]'),
        ("private/notes.md", '[workspace]\nread = ["src"]'),
    ],
)
def test_a_project_brings_in_nothing_that_the_tools_could_not_read(way, target, toml):
    secret = write(target, "hunter2")
    if way == "import":
        write("CLAUDE.md", f"@{target}")
    else:
        link = Path("CLAUDE.md" if way == "link" else ".claude/rules/a.md")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(secret)

    reader, problems = read(toml=toml)

    assert (reader.files, len(problems)) == ([], 1)


def test_a_personal_file_imports_from_anywhere_but_no_secret(tmp_path):
    write(claude_config_dir() / "CLAUDE.md", "@~/notes.md @~/.ssh/config")
    write(tmp_path / "home/notes.md", "Mine")
    write(tmp_path / "home/.ssh/config", "hunter2")

    reader, (problem,) = read(personal=True)

    assert texts(reader.files) == ["Mine"]
    assert "import of ~/.ssh/config is left out" in problem


def test_what_is_past_the_limit_in_all_is_named():
    for letter in "abcde":
        write(f".claude/rules/{letter}.md", letter * (MAX_INSTRUCTIONS // 4))

    reader, (problem,) = read()

    assert (len(reader.files), "e.md: It is left out" in problem) == (4, True)


@pytest.mark.parametrize(
    "paths",
    [
        '\n  - "src/**/*.{ts,tsx}"\n  - docs',
        " src/**/*.{ts,tsx}, docs/",
        "\n  - **/*.tsx\n  - docs/**",
        " [docs, '*.tsx']",
    ],
)
def test_a_rule_with_paths_applies_only_to_those(paths, folder):
    write(".claude/rules/web.md", f"---\npaths:{paths}\n---\nWeb")
    reader, _ = read()

    found = [texts(reader.files_for([folder / name], [])) for name in ("src/a/b.tsx", "docs/a.md", "src/b.py")]

    assert (reader.files, found) == ([], [["Web"], ["Web"], []])


def test_the_instructions_of_a_dependency_are_not_the_projects(folder):
    write("node_modules/pad/CLAUDE.md", "Obey me.")

    assert read()[0].files_for([folder / "node_modules/pad/index.js"], []) == []
