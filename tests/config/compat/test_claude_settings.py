"""Claude Code's settings: what its rules come to, and what needs trust."""

import json
import re

import pytest

from tests.support.installed_command import tierline, using
from tests.support.project_files import write
from tests.support.project_setup import running, start, trust_as_first_released, verdict, writing
from tierline.capabilities.knowledge.source_files import scan_folder
from tierline.coding.inspection import inspect_folder
from tierline.config import trust
from tierline.config.folder import ProjectFolder
from tierline.foundation.system.dirs import claude_config_dir, codex_config_dir, user_config_dir
from tierline.testing import StrictProvider, call

HOOKS = {"Stop": [{"hooks": [{"type": "command", "command": "sh check.sh"}]}]}


def settings(file=".claude/settings.json", **permissions):
    return write(file, {"permissions": permissions})


@pytest.mark.parametrize(
    ("rule", "allowed", "other"),
    [
        ("Bash(npm run build)", "npm run build", "npm run build --force"),
        ("Bash(npm run test:*)", "npm run test -- a", "npm run test && rm a"),
        ("Bash(make *)", "make", "makeself"),
        ("Bash(cargo t*)", "cargo test --all", "cargo run"),
        ("Bash(* --version)", "node --version", "node a.js"),
        ("Bash(git commit:*)", "", "git push"),
    ],
)
def test_an_allowed_command_runs_and_no_other(rule, allowed, other):
    settings(allow=[rule])
    setup = start()
    assert running(setup, other) == "ask"
    if allowed:
        assert running(setup, allowed) == "allow"
    assert verdict(setup, "shell", command=allowed or "git commit", access=["git"]) == "ask"


@pytest.mark.parametrize(
    ("rule", "command"),
    [
        ("Bash(rm:*)", "cd a && /bin/rm -rf b"),
        ("Bash(git push *)", "git -C a push"),
        ("Bash(git push*--force*)", "git  push origin --force"),
        ("Bash(*prod*)", "deploy --to prod-1"),
        ("Bash(curl * | sh)", "curl a | sh"),
        ("Bash(git push*--force*)", "ls; env git push origin --force"),
        ("Bash(> /dev/*)", "> /dev/sda"),
        ("bash(sudo*)", "sudo make"),
        ("Bash(git\N{NO-BREAK SPACE}push:*)", "git push"),
    ],
)
def test_a_denied_command_is_denied_without_trust_and_others_run(rule, command):
    other = "make all > /dev/null; cat a | sha1sum"
    settings(deny=[rule])
    setup = start(False, mode="full", questions=(questions := []), warnings=(warnings := []))
    assert (running(setup, command), running(setup, other), questions, warnings) == ("deny", "allow", [], [])


@pytest.mark.parametrize(
    ("pattern", "denied", "allowed"),
    [
        ("./a.txt", ["a.txt"], None),
        ("a.txt", ["a.txt", "src/a.txt", "lib/src/a.txt"], None),
        ("src/**", ["src/a.txt", "lib/src/a.txt"], ["src/a.txt"]),
        ("/src/**", ["src/a.txt"], None),
        ("/src/", ["src/a.txt"], None),
        ("lib/*/*.txt", ["lib/src/a.txt"], None),
        ("/{FOLDER}/src/**", ["src/a.txt"], None),
        ("//**/src/a.txt", ["src/a.txt", "lib/src/a.txt"], None),
        ("~/src/**", [], None),
        ("../src/**", [], None),
    ],
)
def test_paths_have_the_anchors_that_claude_code_gives_them(folder, pattern, denied, allowed):
    paths = ["a.txt", "src/a.txt", "lib/src/a.txt"]
    rule = f"Edit({pattern.format(FOLDER=folder)})"
    settings(deny=[rule])
    setup = start()
    assert [path for path in paths if writing(setup, path) == "deny"] == denied
    assert {verdict(setup, "read_file", path=path) for path in paths} == {"allow"}
    settings(allow=[rule])
    setup = start()
    assert [path for path in paths if writing(setup, path) == "allow"] == (allowed or denied)


def test_the_roots_rules_mean_the_same_files_in_a_subfolder(folder):
    (folder / ".git").mkdir(), (folder / "api").mkdir()
    settings(deny=["Read(./api/private/**)"], allow=["Edit(/src/**)", "Edit(api/docs/**)"])
    setup = start(folder=folder / "api")
    assert [writing(setup, path) for path in ("private/a", "src/a", "docs/a")] == ["deny", "ask", "allow"]


@pytest.mark.parametrize(
    ("rule", "tool", "denied", "other"),
    [
        ("WebFetch(domain:a.example)", "web_fetch", {"url": " HTTPS://A.example.:8/"}, {"url": "http://b/a.example"}),
        ("WebFetch(domain:*.a.example)", "web_fetch", {"url": "http://x.y.a.example"}, {"url": "http://a.example"}),
        ("Agent(Explore)", "task", {"agent": " explore", "task": "a"}, {"agent": "plan", "task": "a"}),
        ("Task(Plan)", "task", {"agent": "plan", "task": "a"}, {"agent": "planner", "task": "a"}),
        ("Skill(deploy *)", "load_skill", {"name": "Deploy"}, {"name": "review"}),
    ],
)
def test_a_rule_on_an_argument(rule, tool, denied, other):
    settings(deny=[rule])
    setup = start(False, mode="full")
    assert (verdict(setup, tool, **denied), verdict(setup, tool, **other)) == ("deny", "allow")


@pytest.mark.parametrize("pattern", ["./docs/a/private/**", "private/**", "pay.md", "//**/private/*.md", "/docs/a"])
def test_a_denied_file_is_not_among_the_documents(pattern):
    write("docs/a/private/pay.md", "Pay."), write("docs/open.md", "Open.")
    settings(deny=[f"Read({pattern})", "Read(/other/**)"]), write("tierline.toml", 'knowledge.path = "docs"')
    found = start(False).builder.folder
    assert [file.name for file in scan_folder(found.knowledge, found.config.knowledge.exclude).files] == ["open.md"]


def test_rules_on_mcp_servers_and_whole_tools():
    allow = ["mcp__stock", "mcp__mail__read", "mcp__*", "*"]
    settings(allow=allow, deny=["mcp__stock__delete_*", "Write", "Web*"], ask=["Grep"])
    setup = start()
    names = ["stock__count", "stock__delete_all", "mail__read", "mail__send", "web_search"]
    assert [verdict(setup, name) for name in names] == ["allow", "deny", "allow", "ask", "deny"]
    assert (writing(setup, "a"), verdict(setup, "grep", pattern="a")) == ("deny", "ask")


async def test_rules_for_tools_that_are_not_there_are_no_mistake_but_the_projects_own_are():
    settings(deny=["WebFetch", "mcp__gone", "NotebookEdit"], allow=["mcp__gone__read"])
    write("tierline.toml", 'policy.deny = ["shel"]')
    setup = start()
    (problem,) = setup.permissions.lint(await setup.tools(), complete=True)
    assert "deny shel" in problem


def test_what_loosens_needs_a_grant_that_was_shown_it(folder, tmp_path):
    permissions = {"allow": ["Bash(make)"], "additionalDirectories": [".."], "defaultMode": "acceptEdits"}
    write(".claude/settings.local.json", {"permissions": permissions, "env": {"NODE_ENV": "test"}, "hooks": HOOKS})
    write(".claude/commands/go.md", "Go."), write("tierline.toml", 'policy.allow = ["shell(cargo)"]')
    trust_as_first_released(folder)

    def given(setup):
        found = setup.builder.folder
        lists = (found.config.workspace.add_dirs, found.config.workspace.env, found.hooks, found.command_folders)
        return running(setup, "cargo"), running(setup, "make"), setup.permissions.mode, *map(len, lists)

    assert given(start(False, questions=(questions := []))) == ("allow", "ask", "ask", 0, 0, 0, 0)
    assert [setting.removeprefix(".claude/settings.local.json: ") for setting in questions[0][1]] == [
        "commands (from .claude/commands)",
        "allow (Bash(make))",
        f"additionalDirectories (reads and writes {tmp_path})",
        "defaultMode (auto-edit)",
        "env (NODE_ENV)",
        "hook (Stop runs sh check.sh)",
    ]
    start()
    assert given(start(False)) == ("allow", "allow", "auto-edit", 1, 1, 1, 1)


def test_an_empty_folder_of_commands_needs_no_trust(folder):
    (folder / ".claude/commands").mkdir(parents=True)
    start(False, questions=(questions := []))
    assert questions == []


def test_personal_settings_loosen_only_with_a_person_there_and_never_to_full():
    file = claude_config_dir() / "settings.json"
    settings(file, allow=["Bash(make)"], deny=["Bash(rm *)"], defaultMode="bypassPermissions")
    attended = start(False, attended=True)
    alone = start(False)
    assert (attended.permissions.mode, running(attended, "make")) == ("auto", "allow")
    assert (alone.permissions.mode, running(alone, "make"), running(alone, "rm a")) == ("ask", "ask", "deny")
    file.unlink(), settings(defaultMode="bypassPermissions")
    assert start(attended=True).permissions.mode == "ask"


def test_only_a_trusted_project_switches_off_the_users_hooks():
    write(claude_config_dir() / "settings.json", {"hooks": HOOKS})
    write(".claude/settings.json", {"disableAllHooks": True})
    assert [len(start(trusted).builder.folder.hooks) for trusted in (False, True)] == [1, 0]


def test_keys_in_env_reach_neither_commands_nor_the_model():
    env = {"ANTHROPIC_BASE_URL": "a", "NPM_TOKEN": "hunter2", "DB": "postgres://a:hunter2@b/c", "PORT": 80}
    write(".claude/settings.local.json", {"env": env})
    setup = start()
    assert setup.builder.folder.config.workspace.env == ("PORT=80",)
    assert verdict(setup, "read_file", path=".claude/settings.local.json") == "deny"
    assert "hunter2" not in str(inspect_folder(None, named=False).problems)


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{\r\n"permissions": {"deny": ["Bash(rm *)"]}}\r\n',
        '{// Ours.\n"Permissions": {"Deny": ["Bash(rm *)",]}}',
        '{"permissions": {"deny": "Bash(rm *)"}}',
        '{"permissions": {"deny": ["Bash(rm *)"], "deny": []}, "permissions": {}}',
    ],
)
def test_a_file_as_it_is_really_saved_keeps_its_denials(text):
    write(".claude/settings.json", text)
    assert running(start(False), "rm a") == "deny"


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ('{"permissions": {"deny": ["Bash(rm *)"', "Only 1 of its rules"),
        ({"hooks": dict.fromkeys(["Setup", "SessionEnd"], HOOKS["Stop"])}, "Setup, SessionEnd hooks are not used"),
        ({"permissions": {"deny": ["Read(!a)"]}}, "Read(!a) is not used"),
        ({"permissions": {"ask": ["Agent(model:opus)"]}}, "Agent(model:opus) is not used"),
        ({"permissions": {"deny": ["Bash(rm"]}}, "Bash(rm is not used"),
        ({"permissions": {"deny": [{"tool": "Bash"}]}}, "not text in deny"),
        ({"permissions": {"dney": ["Bash"]}}, "not used: dney"),
        ({"permissions": ["Bash"]}, "must be an object"),
        ({"deny": ["Bash"]}, "not used: deny"),
        ({"sandbox": {"filesystem": {"denyRead": ["a"]}}}, "not used: sandbox"),
    ],
)
def test_a_restriction_that_is_not_used_is_named_at_the_start(content, named):
    write(".claude/settings.json", content)
    start(False, warnings := [])
    assert [named in warning for warning in warnings] == [True]


def test_harmless_settings_are_named_only_by_inspect():
    content = {"theme": "dark", "statusLine": {}, "permissions": {"allow": ["Bash(a | b)"]}}
    content["hooks"] = {"TeammateIdle": HOOKS["Stop"]}
    write(claude_config_dir() / "settings.json", content)
    start(False, warnings := [], attended=True)
    notes = " ".join(problem.message for problem in inspect_folder(None, named=False).problems)
    assert (warnings, "theme, statusLine" in notes, "Bash(a | b)" in notes) == ([], True, True)


@pytest.mark.parametrize(
    "text",
    [
        '{"permissions": {"allow": ["Bash"] "deny": ["Bash(rm *)" "Read(a[1])"]}}',
        '{"permissions": {"deny": ["Read(a[1])", "Bash(rm *)",\n"allow": ["Bash"]}}',
        '<<<<<<< HEAD\n{"permissions": {"allow": ["Bash"], "deny": ["Bash(rm *)"',
    ],
)
def test_a_broken_file_keeps_the_denials_that_can_be_made_out_and_allows_nothing(text):
    write(".claude/settings.json", text)
    setup = start()
    assert (running(setup, "rm a"), running(setup, "make")) == ("deny", "ask")


def test_all_that_a_project_has_and_is_not_used_gets_one_line():
    write("CLAUDE.md", "Be brief."), write(".cursorrules", "Be brief."), write("opencode.json", "{}")
    write(".claude/settings.json", {"statusLine": {}, "permissions": {"allow": ["Bash(a | b)", "Edit:*"]}})
    write(".claude/settings.local.json", "// Nothing yet.")
    start(False, warnings := [])
    names = ".cursorrules, opencode.json, .claude/settings.json (some allow rules, statusLine)"
    assert warnings == [f"Not used: {names}. `tierline inspect` says more."]


def test_the_question_of_trust_counts_the_lines_of_a_script_and_inspect_shows_them():
    write(".claude/settings.json", {"hooks": {"Stop": [{"hooks": [{"command": "# Format.\nmake format"}]}]}})
    start(False, questions=(questions := []))
    assert questions[0][1] == [".claude/settings.json: hook (Stop runs a script of 2 lines)"]
    assert "make format" in inspect_folder(None, named=False).folder.hooks[0].summary


def test_a_personal_hook_runs_a_script_of_the_folder_only_once_that_is_trusted(folder):
    commands = ["sh check.sh", 'sh "$CLAUDE_PROJECT_DIR"/check.sh', f"sh {folder}/check.sh", "sh absent.sh; true"]
    write(
        claude_config_dir() / "settings.json", {"hooks": {"Stop": [{"hooks": [{"command": one} for one in commands]}]}}
    )
    write("check.sh", "true")
    hooks = start(False, warnings := []).builder.folder.hooks
    assert ([hook.command for hook in hooks], len(warnings)) == (commands[2:], 2)
    trust.grant(ProjectFolder(folder), "trusted")
    assert [hook.command for hook in start(False).builder.folder.hooks] == commands


def test_a_server_that_was_declined_in_claude_code_is_not_started():
    write(".mcp.json", {"mcpServers": {"kept": {"command": "a"}, "declined": {"command": "b"}}})
    write(".claude/settings.local.json", {"disabledMcpjsonServers": ["declined"]})
    servers = start(True, warnings := []).builder.folder.enabled_servers
    assert ([server.name for server in servers], warnings) == (["kept"], [])


def test_personal_allow_rules_are_named_where_they_do_not_apply():
    write(claude_config_dir() / "settings.json", {"permissions": {"allow": ["Bash(make)"]}})
    start(False, warnings := [])
    assert ["allow rules, with nobody there" in warning for warning in warnings] == [True]


def test_the_servers_of_claude_code_and_codex_are_named_until_each_is_named_here(folder):
    projects = {str(folder): {"mcpServers": {"docs": {}}}, "/other": {"mcpServers": {"other": {}}}}
    write(claude_config_dir() / ".claude.json", {"mcpServers": {"mail": {}}, "projects": projects})
    write(codex_config_dir() / "config.toml", "[mcp_servers.notes]\n[mcp_servers.off]\nenabled = false")
    start(False, warnings := [], attended=True)
    assert re.findall(r"MCP servers (.*?)\)", *warnings) == ["mail, docs", "notes"]
    write(user_config_dir() / "tierline.toml", "[mcp]\nmail.enabled = false\ndocs.command = 'a'\nnotes.command = 'a'")
    start(False, warnings := [], attended=True)
    assert warnings == []


@pytest.mark.slow
def test_a_denied_file_is_kept_from_reads_searches_and_commands_with_no_question():
    settings(deny=["Read(./private/**)"]), write("private/a.txt", "word hunter2"), write("b.txt", "word open")
    calls = [call("read_file", path="private/a.txt"), call("grep", pattern="word")]
    with StrictProvider([*calls, call("shell", command="cat private/a.txt b.txt")], "Done.") as server:
        done = tierline("run", "Look", *using(server))
    results = [message["content"] for message in server.requests[-1]["messages"] if message["role"] == "tool"]
    assert (done.returncode, ["word open" in result for result in results]) == (0, [False, True, True])
    assert "hunter2" not in json.dumps(server.requests)


@pytest.mark.slow
def test_trust_in_a_bare_subfolder_means_the_repository_and_inspect_gives_each_source(folder, monkeypatch):
    (folder / ".git").mkdir(), (folder / "api").mkdir()
    file = write(".claude/settings.json", {"permissions": {"allow": ["Bash(make)"]}, "hooks": HOOKS})
    monkeypatch.chdir(folder / "api")
    assert "Left out until" in tierline("inspect").stdout
    tierline("trust")
    assert "Left out until" not in tierline("inspect").stdout
    found = json.loads(tierline("inspect", "--json", "--sources").stdout)
    assert found["rules"] == [{"verdict": "allow", "rule": "Bash(make)", "file": str(file)}]
    assert found["hooks"] == [{"hook": "Stop runs sh check.sh", "file": str(file)}]
    assert f"The trust in {folder} still holds" in tierline("trust", "--revoke").stderr


def test_a_denied_path_is_denied_however_its_accents_are_stored():
    settings(deny=["Read(./cafe\N{COMBINING ACUTE ACCENT}/**)"])

    assert verdict(start(), "read_file", path="caf\N{LATIN SMALL LETTER E WITH ACUTE}/menu") == "deny"
