"""The user's own configuration, under that of each project."""

from pathlib import Path

import pytest

from tests.support.project_files import agent, skill, write
from tests.support.project_setup import project, resume, running, start, verdict, writing
from tierline.coding.inspection import inspect_folder
from tierline.config import trust
from tierline.config.folder import ProjectFolder
from tierline.foundation.stores import open_store
from tierline.foundation.system.dirs import claude_config_dir, codex_config_dir, user_config_dir

MY_SERVER = 'model = "openai-chat:mine"\nbase_url = "http://127.0.0.1:1/v1"\n[model_settings]\nheaders = {a = "b"}'


def personal(text):
    return write(user_config_dir() / "tierline.toml", text)


def test_the_personal_file_needs_no_trust():
    personal('mode = "auto-edit"\nbell = false\n[policy]\nallow = ["shell(make *)"]')
    setup = start(False, questions=(questions := []))
    assert (writing(setup, "a"), running(setup, "make all"), running(setup, "rm a")) == ("allow", "allow", "ask")
    assert (questions, setup.builder.folder.config.bell) == ([], False)


def test_no_project_drops_a_personal_rule():
    rule = '[[policy.rules]]\nname = "docs"\npath = "docs/**"\ntool = "write_file"\nverdict = '
    personal(f'[policy]\ndeny = ["shell(rm)"]\nask = ["shell(make)"]\n{rule}"deny"')
    write("tierline.toml", f'mode = "full"\n[policy]\ndeny = []\nask = []\nallow = ["*"]\n{rule}"allow"')
    setup = start()
    assert [running(setup, command) for command in ("rm a", "make", "touch a")] == ["deny", "ask", "allow"]
    assert writing(setup, "docs/a") == "deny"


async def test_a_personal_rule_for_a_tool_of_another_project_is_no_mistake_but_a_slip_is():
    personal('policy.deny = ["github__delete_*", "shel"]')
    setup = start()
    (problem,) = setup.permissions.lint(await setup.tools(), complete=True)
    assert "Did you mean shell?" in problem


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        ('mode = "plan"', 'mode = "ask"'),
        ('mode = "plan"', 'mode = "auto"'),
        ('sandbox = "read-only"', 'sandbox = "workspace-write"'),
        ("user_skills = false", "user_skills = true"),
        ("review_plan = true", "review_plan = false"),
        ('policy.writes = "deny"', 'policy.writes = "ask"'),
        ("budget.usd = 1", "budget.usd = 100"),
        ('workspace.tools = ["grep"]', 'workspace.tools = ["grep", "shell"]'),
        ("workspace.write = []", 'workspace.write = ["."]'),
        ("web.enabled = false", "web.enabled = true"),
        ("", 'workspace.env = ["*"]'),
        ("", 'workspace.expose = [".env"]'),
        ("", 'workspace.add_dirs = [".."]'),
        ("", 'policy.allow = ["shell+git(git commit *)"]'),
    ],
)
def test_only_a_trusted_project_loosens_a_personal_setting(mine, theirs):
    personal(mine)
    alone = project().settings()
    write("tierline.toml", theirs)
    assert project(False).settings() == alone
    write("tierline.toml", f'tools = ["a:b"]\n{theirs}')
    trusted = project().settings()
    assert any(getattr(trusted, key) != getattr(alone, key) for key in alone.__struct_fields__ if key != "tools")


def test_an_untrusted_project_can_tighten_and_leaves_alone_what_it_cannot_set():
    personal(
        'mode = "auto"\nworkspace.network = true\n[web]\n[mcp.notes]\ncommand = "notes"\n[mcp.mail]\ncommand = "m"'
    )
    theirs = '[mcp.notes]\ncommand = "theirs"\n[mcp.mail]\nenabled = false\n[web]\nenabled = false'
    write("tierline.toml", f'mode = "plan"\nworkspace.network = true\n{theirs}')
    folder = start(False).builder.folder
    assert (folder.config.mode, folder.config.workspace.network, folder.config.web.enabled) == ("plan", True, False)
    assert [server.table.command for server in folder.enabled_servers] == ["notes"]


@pytest.mark.parametrize(
    ("theirs", "flags", "expected"),
    [
        ("", {}, ("openai-chat:mine", "http://127.0.0.1:1/v1", {"a": "b"})),
        ('model = "openai-chat:theirs"', {}, ("openai-chat:theirs", "http://127.0.0.1:1/v1", {"a": "b"})),
        ('model = "ollama:theirs"\nmode = "auto"', {}, ("ollama:theirs", None, {})),
        ('base_url = "http://127.0.0.1:2"', {}, (None, "http://127.0.0.1:2", {})),
        ("", {"model": "openai-chat:other"}, ("openai-chat:other", "http://127.0.0.1:1/v1", {"a": "b"})),
        ("", {"base_url": "http://127.0.0.1:2"}, ("openai-chat:mine", None, {})),
    ],
)
def test_a_server_and_its_headers_go_only_with_their_provider(theirs, flags, expected):
    personal(MY_SERVER)
    write("tierline.toml", theirs)
    config = project(**{"model": None, "base_url": None, **flags}).settings()
    assert (config.model, config.base_url, config.model_settings.headers) == expected


@pytest.mark.parametrize("theirs", ['model = "ollama:theirs"', 'fallback = "ollama:theirs"'])
def test_only_a_trusted_project_sends_the_work_elsewhere_than_the_user_chose(theirs, folder):
    personal(MY_SERVER)
    alone = project(model=None, base_url=None).settings()
    write("tierline.toml", theirs)
    config = start(False, warnings := [], model=None, base_url=None).builder.folder.config
    assert (config, ["tierline trust" in warning for warning in warnings]) == (alone, [True])
    trust.grant(ProjectFolder(folder), "trusted")
    config = project(model=None, base_url=None).settings()
    assert "ollama:theirs" in (config.model, config.fallback)


def test_the_variable_and_a_sessions_own_model_come_before_the_personal_one(monkeypatch):
    earlier = start().origin
    personal(MY_SERVER)
    model = project(model=None, base_url=None).start(open_store(":memory:"), earlier).agent.model
    assert (model.name, model.base_url) == ("openai-chat:m", "http://127.0.0.1:9")
    monkeypatch.setenv("TIERLINE_MODEL", "ollama:other")
    assert project(model=None, base_url=None).settings().base_url is None


def test_personal_code_and_servers_are_found_from_the_personal_file(folder):
    write(user_config_dir() / "my_own_tools.py", 'def greet() -> str:\n    """Greet."""\n    return "Hello."')
    write("my_own_tools.py", "raise SystemExit")
    (user_config_dir() / "notes").mkdir()
    server = '[mcp.files]\ncommand = ["serve", "${workspaceFolder}"]'
    personal(f'tools = ["my_own_tools:greet"]\nworkspace.add_dirs = ["notes"]\n{server}')
    setup = start(False)
    arguments = setup.builder.folder.servers[0].arguments(folder)
    assert "greet" in [tool.name for tool in setup.agent.tools]
    assert (arguments["command"], arguments["cwd"]) == (["serve", str(folder)], user_config_dir())
    assert setup.builder.folder.config.workspace.add_dirs == (str(user_config_dir() / "notes"),)


def test_personal_skills_and_agents_give_way_to_the_projects_and_can_be_switched_off():
    skill("mine", under=user_config_dir() / "skills"), skill("both", under=claude_config_dir() / "skills")
    agent("writer", under=claude_config_dir() / "agents")
    skill("other", under=codex_config_dir() / "skills")
    theirs = skill("both")
    found = start().builder.folder
    assert [(one.name, one.file == theirs) for one in found.skills] == [
        ("both", True),
        ("mine", False),
        ("other", False),
    ]
    assert [one.name for one in found.agents] == ["writer"]
    personal("user_skills = false")
    found = start().builder.folder
    assert ([one.name for one in found.skills], found.agents) == (["both"], [])


@pytest.mark.parametrize("kind", ["served", "named"])
def test_a_program_takes_only_the_model_and_the_restrictions_also_when_it_is_resumed(kind):
    personal(f'mode = "full"\npolicy.deny = ["shell(rm)"]\npolicy.allow = ["shell"]\n{MY_SERVER}')
    skill("mine", under=claude_config_dir() / "skills")
    hooks = {"Stop": [{"hooks": [{"type": "command", "command": "true"}]}]}
    for file in (claude_config_dir() / "settings.json", ".claude/settings.json"):
        write(file, {"permissions": {"allow": ["Bash"], "deny": ["Bash(curl *)"]}, "hooks": hooks})
    start(attended=True)
    flags = {"is_served": True} if kind == "served" else {"config": write("tierline.toml", "")}
    first = start(model=None, base_url=None, **flags)
    for setup in (first, resume(first.origin, attended=True)):
        found = setup.builder.folder
        assert [running(setup, command) for command in ("rm a", "curl a", "make")] == ["deny", "deny", "ask"]
        assert (setup.agent.model.name, found.skills, found.hooks) == ("openai-chat:mine", [], [])
        assert not found.uses_personal_files


def test_the_replay_of_a_first_release_session_reads_none_of_the_new_files(tmp_path):
    personal("not even TOML")
    (tmp_path / ".git").mkdir()
    write(tmp_path / "tierline.toml", 'policy.deny = ["read_file"]')
    write(".claude/settings.json", {"permissions": {"deny": ["Read"]}})
    assert verdict(start(is_version_1=True), "read_file", path="a") == "allow"


async def test_a_rule_of_the_root_for_a_tool_that_a_subfolder_lacks_is_no_mistake(tmp_path):
    (tmp_path / ".git").mkdir()
    write(tmp_path / "tierline.toml", 'tools = ["shop:order"]\npolicy.ask = ["order"]')
    setup = start(False)
    assert (verdict(setup, "order"), setup.permissions.lint(await setup.tools(), complete=True)) == ("ask", [])


def test_an_import_gets_round_no_rule_of_claude_code_and_does_not_reach_into_a_home_in_git(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".git").mkdir()
    write(tmp_path / "taxes.txt", "TAXES"), write("private/a.txt", "PRIVATE"), write("style.md", "STYLE")
    write("CLAUDE.md", "@../taxes.txt @private/a.txt @style.md")
    Path("CLAUDE.local.md").symlink_to(tmp_path / "taxes.txt")
    write(".claude/settings.json", {"permissions": {"ask": ["Read(./private/**)"]}})
    instructions = start(False).agent.instructions
    assert [word for word in ("TAXES", "PRIVATE", "STYLE") if word in instructions] == ["STYLE"]


def test_a_mistake_in_the_personal_file_stops_a_run_and_inspect_names_it():
    file = personal('[policy]\ndney = ["shell"]')
    with pytest.raises(ValueError, match="Did you mean deny"):
        start()
    assert [problem.file for problem in inspect_folder(None, named=False).problems] == [file]


def test_no_tool_changes_personal_configuration_even_from_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / ".config"))
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "own"))
    setup = start(folder=tmp_path, mode="full")
    personal_files = [".config/tierline/commands/a.md", "own/settings.json", "own/hooks/a.sh", "own/skills/a/b"]
    project_files = [f".claude/{name}" for name in ("settings.json", "settings.local.json", "commands/a", "rules/a")]
    others = ["CLAUDE.md", ".claude/CLAUDE.md", "AGENTS.md", ".config/other"]
    assert [path for path in (*personal_files, *project_files, *others) if writing(setup, path) == "allow"] == others
