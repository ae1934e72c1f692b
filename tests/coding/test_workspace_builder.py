"""The settings of `[workspace]` bind the file tools and commands alike."""

import pytest

from tests.support.workspace_tools import failure, fill, use
from tierline import Workspace
from tierline.capabilities.workspace.coding_toolset import CodingWorkspace
from tierline.coding.workspace_builder import build_workspace
from tierline.config.folder import read_folder, with_user_skills
from tierline.config.tierline_toml import ProjectConfig, WorkspaceTable
from tierline.core.errors import UsageError

pytestmark = pytest.mark.slow


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home/project").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home/.config"))
    return tmp_path / "home"


def build(home, **table):
    folder = read_folder(home / "project", None, ProjectConfig(workspace=WorkspaceTable(**table)))
    return build_workspace(CodingWorkspace, folder, folder.root, tools=None, sandbox="workspace-write", runtime_data=())


async def output(workspace, command):
    return (await use(workspace, "shell", command=f"({command}) 2>/dev/null")).splitlines()[:-1]


async def test_variables_are_passed_by_name_by_glob_and_with_a_value(home, monkeypatch):
    for name in ("ONE", "APP_TWO", "OTHER"):
        monkeypatch.setenv(name, name.lower())
    workspace = build(home, env=("ONE", "APP_*", "SET=a=b"))
    assert await output(workspace, "echo $ONE $APP_TWO $SET $OTHER") == ["one app_two a=b"]


async def test_globs_protect_at_any_depth_or_where_they_are_anchored(home):
    hidden = ["a/b/x.CSV", "private/deep/file", "a/secrets/file", "[id]/note", "v1.txt"]
    fill(home / "project", {**dict.fromkeys(hidden, "key\n"), "a/private/file": "key, public\n", "a/x.lock": "old"})
    protect = ("*.csv", "./private/**", "/**/secrets/**", "./[id]/note", "./v?.txt", f"{home}/absent/**")
    workspace = build(home, protect=protect, read_only=("*.lock",))

    assert await output(workspace, "grep -r key .; echo new > a/x.lock") == ["./a/private/file:key, public"]
    assert await use(workspace, "grep", pattern="key") == "a/private/file:1:key, public"
    assert await use(workspace, "glob", pattern="*") == "a/private/file\na/x.lock"
    for name in hidden:
        assert "protected" in await failure(use(workspace, "read_file", path=name))
    assert "only a person" in await failure(use(workspace, "write_file", path="b/new.lock", content=""))
    assert (home / "project/a/x.lock").read_text() == "old"


async def test_claude_codes_settings_are_read_only_in_subfolders_and_added_folders(home):
    fill(home, {"project/a/.claude/settings.json": "{}", "other/file": ""})
    workspace = build(home, add_dirs=(f"{home}/other",))
    assert await output(workspace, "echo x > a/.claude/settings.json; cat a/.claude/settings.json") == ["{}"]
    for name in ("../other/.claude/settings.local.json", "b/.claude/hooks/check"):
        assert "only a person" in await failure(use(workspace, "write_file", path=name, content=""))


async def test_what_is_exposed_can_be_read_and_beyond_the_workspace_not_written(home):
    fill(home, {"project/a/.env.test": "a\n", "project/.env": "key\n", ".m2/settings.xml": "b\n", ".netrc": "c\n"})
    workspace = build(home, expose=(".env.test", "~/.m2", "~/.netrc", "~"))

    assert await output(workspace, "cat a/.env.test .env ~/.m2/* ~/.netrc; touch ~/.m2/new") == ["a", "b", "c"]
    assert await use(workspace, "read_file", path="~/.m2/settings.xml") == "b\n"
    assert "outside" in await failure(use(workspace, "write_file", path="../.m2/new", content=""))
    assert not (home / ".m2/new").exists()
    assert not Workspace(home / "project", expose=[home / ".m2"]).readable_path("../.m2/settings.xml")


async def test_an_added_folder_is_worked_in_with_the_same_guards(home):
    other = home / ".config"
    fill(other, {"lib/a.py": "word\n", "lib/.env": "word", "tierline/keys": "word", "gh/token": "word"})
    workspace = build(home, add_dirs=(str(other),))

    await use(workspace, "edit_file", path="../.config/lib/a.py", old="word", new="word two")
    assert await use(workspace, "grep", pattern="word", path=str(other)) == f"{other}/lib/a.py:1:word two"
    assert await use(workspace, "glob", pattern="lib/*", path="../.config") == f"{other}/lib/a.py"
    command = "cd ~/.config; grep -r word .; touch made tierline/tierline.toml"
    assert await output(workspace, command) == ["./lib/a.py:word two"]
    assert [(other / name).exists() for name in ("made", "tierline/tierline.toml")] == [True, False]
    for name in ("lib/.env", "tierline/AGENTS.md", "gh/token", "lib/tierline.toml", "../elsewhere"):
        await failure(use(workspace, "write_file", path=f"{other}/{name}", content=""))
    read_file = workspace.offered[0]
    assert read_file.touches({"path": "../.config/lib/a.py"})[1] == [f"{other}/lib/a.py"]


async def test_a_folder_can_be_added_later_unless_it_is_wide_or_private(home):
    fill(home, {"other/file": "text\n", ".ssh/id": "key"})
    workspace = Workspace(home / "project")
    assert await output(workspace, "cat ../other/file") == []

    assert [workspace.add_dir("../other")] == workspace.added_dirs == [home / "other"]

    assert await output(workspace, "cat ../other/file") == ["text"]
    for name in ("~", "/", "~/.ssh", "../other/file", "../absent"):
        with pytest.raises(UsageError):
            workspace.add_dir(name)


async def test_code_in_a_folder_named_skills_can_be_moved(home):
    fill(home / "project", {"skills/a/code.py": "text\n", "skills/b.py": ""})
    assert await output(build(home), "mv skills/a skills/c && rm skills/b.py && cat skills/c/code.py") == ["text"]


async def test_a_personal_skills_scripts_can_be_read_and_not_changed(home):
    skill = "---\nname: notes\ndescription: Takes notes.\n---\nRun the script."
    fill(home / ".agents/skills/notes", {"SKILL.md": skill, "script": "text\n", ".env": "key\n"})
    folder = with_user_skills(read_folder(home / "project", None, ProjectConfig()))
    workspace = build_workspace(
        CodingWorkspace, folder, folder.root, tools=None, sandbox="workspace-write", runtime_data=()
    )
    assert await output(workspace, "cd ~/.agents/skills/notes; echo more >> script; cat script .env") == ["text"]
