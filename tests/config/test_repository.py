"""The configuration of a repository's root in its subfolders and worktrees, and in a session that goes on."""

import shutil
import subprocess

import pytest

from tests.support.project_files import agent, skill, write
from tests.support.project_setup import project, resume, running, start, trust_as_first_released, writing
from tierline.foundation.system.dirs import user_config_dir

ROOT_RULES = '[policy]\ndeny = ["shell(rm)"]\nallow = ["shell(make)"]'


def git(*words):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run(["git", *identity, *words], check=True, capture_output=True)


@pytest.fixture
def api(folder):
    git("init")
    (folder / "packages/api").mkdir(parents=True)
    return folder / "packages/api"


def verdicts(setup):
    return running(setup, "rm a"), running(setup, "make")


def test_the_roots_files_hold_in_a_subfolder_and_its_trust_covers_them(folder, api):
    write("tierline.toml", ROOT_RULES), skill("restock"), agent("writer"), write(".claude/commands/a.md", "Go.")
    write(".mcp.json", {"stock": {"command": "./serve", "args": ["${workspaceFolder}"]}})
    assert verdicts(start(False, folder=api)) == ("deny", "ask")
    start()
    setup = start(False, folder=api, questions=(questions := []))
    found = setup.builder.folder
    server = found.servers[0].arguments(found.root)
    assert (verdicts(setup), questions) == (("deny", "allow"), [])
    assert [one.name for one in (*found.skills, *found.agents)] == ["restock", "writer"]
    assert (server["command"], server["cwd"]) == (["./serve", str(folder)], folder)
    assert found.command_folders == [folder / ".claude/commands"]


def test_trust_in_the_root_does_not_cover_files_that_appear_in_a_subfolder(api):
    write("tierline.toml", ROOT_RULES)
    start()
    write(api / ".mcp.json", {"stock": {"command": "serve"}})
    assert start(False, folder=api, questions=(questions := [])).builder.folder.enabled_servers == []
    assert questions == [(api, ["MCP server stock (runs serve)"])]


def test_a_grant_of_the_first_release_loosens_no_subfolder_until_it_is_given_again(folder, api):
    write("tierline.toml", ROOT_RULES)
    trust_as_first_released(folder)
    assert verdicts(start(False)) == ("deny", "allow")
    assert verdicts(start(False, folder=api, questions=(questions := []))) == ("deny", "ask")
    assert questions == [(folder, ["policy.allow (shell(make))"])]
    start(folder=api)
    assert verdicts(start(False, folder=api)) == ("deny", "allow")


def test_a_subfolder_with_its_own_file_gets_no_looser_unless_it_inherits(api):
    write("tierline.toml", f'mode = "auto-edit"\nkeep_last = 5\n{ROOT_RULES}\n[mcp.stock]\ncommand = "serve"')
    write(api / "tierline.toml", 'instructions = "Mine."')
    start()
    setup = start(folder=api, attended=True, warnings=(warnings := []))
    assert (verdicts(setup), writing(setup, "a"), setup.builder.folder.enabled_servers) == (("deny", "ask"), "ask", [])
    assert (setup.builder.folder.config.keep_last, "inherit = true" in warnings[0]) == (5, True)
    write(api / "tierline.toml", "inherit = true\nkeep_last = 7")
    setup = start(False, folder=api)
    assert (verdicts(setup), writing(setup, "a")) == (("deny", "allow"), "allow")
    assert setup.builder.folder.config.keep_last == 7


@pytest.mark.parametrize("file", ["root", "personal"])
@pytest.mark.parametrize(
    ("pattern", "denied"),
    [
        ("packages/api/gen", ["gen/a.py"]),
        ("/packages/*/gen/", ["gen/a.py"]),
        ("*.md", ["docs/a.md"]),
        ("packages", ["gen/a.py", "docs/a.md"]),
    ],
)
def test_a_path_rule_means_the_same_files_in_a_subfolder(api, file, pattern, denied):
    rule = f'[[policy.rules]]\nverdict = "deny"\ntool = "write_file"\npath = "{pattern}"'
    write("tierline.toml" if file == "root" else user_config_dir() / "tierline.toml", rule)
    setup = start(False, folder=api)
    assert [path for path in ("gen/a.py", "docs/a.md") if writing(setup, path) == "deny"] == denied


def test_the_roots_allowed_paths_and_folders_are_not_moved_into_a_subfolder(api):
    rule = '[[policy.rules]]\nverdict = "allow"\npath = ["docs/**", "packages/api/src/a/**"]'
    examples = "match = \"write_file(path='docs/a')\""
    write("tierline.toml", f'workspace.write = ["web", "packages/api/src", "packages/api/docs"]\n{rule}\n{examples}')
    setup = start(folder=api)
    assert [writing(setup, path) for path in ("docs/a", "src/a/b", "web/a")] == ["ask", "allow", "deny"]


def test_an_untrusted_root_does_not_name_the_model_without_its_server(api):
    write("tierline.toml", 'model = "openai-chat:private"\nbase_url = "http://127.0.0.1:1"')
    assert project(False, folder=api, model=None, base_url=None).settings().model is None


def test_a_worktree_is_trusted_with_its_checkout_while_its_settings_are_the_same(api, tmp_path):
    write("tierline.toml", ROOT_RULES)
    git("add", "."), git("commit", "-m", "Rules"), git("worktree", "add", str(tree := tmp_path / "tree"))
    write(".claude/settings.local.json", {"permissions": {"allow": ["Bash(npm test)"]}})
    assert verdicts(start(False, folder=tree)) == ("deny", "ask")
    start()
    setup = start(False, folder=tree)
    assert (verdicts(setup), running(setup, "npm test")) == (("deny", "allow"), "allow")
    assert verdicts(start(False, folder=shutil.copytree(tree, tmp_path / "copy"))) == ("deny", "ask")
    write(tree / "tierline.toml", ROOT_RULES + '\nwrites = "allow"')
    assert verdicts(start(False, folder=tree)) == ("deny", "ask")


@pytest.mark.parametrize("name", ["tierline.toml", "packages/api/tierline.toml", "personal"])
def test_a_file_that_is_new_holds_in_a_session_that_goes_on(api, name):
    origin = start(folder=api).origin
    before = project().fingerprint(origin)
    write(api / "main.py", "")
    assert project().fingerprint(origin) == before
    write(user_config_dir() / "tierline.toml" if name == "personal" else name, ROOT_RULES)
    assert project().fingerprint(origin) != before
    assert verdicts(resume(origin)) == ("deny", "allow")


def test_a_session_keeps_its_effort_and_only_the_folders_that_the_user_added(tmp_path):
    (other := tmp_path / "other").mkdir()
    origin = start(effort="high", add_dirs=(other,)).origin
    setup = resume(origin)
    assert (setup.origin["effort"], setup.builder.folder.config.workspace.add_dirs) == ("high", (str(other),))
    forged = resume(origin | {"add_dirs": f'["{tmp_path}"]'}, warnings=(warnings := []))
    assert (forged.builder.folder.config.workspace.add_dirs, "never added" in warnings[0]) == ((), True)


def test_the_effort_is_kept_with_a_model_of_another_provider(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-for-no-server")
    setup = resume(start(effort="high").origin)
    assert setup.agent.model._arguments["reasoning"] == "high"
    setup.set_model("anthropic:any")
    assert setup.agent.model._arguments["reasoning"] == "high"
