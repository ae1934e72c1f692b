from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.project_files import write
from tierline.coding.inspection import inspect_folder
from tierline.config.mcp_variables import read_env_file
from tierline.config.trust import restrict_to_untrusted

URL = "http://127.0.0.1:9/mcp"


def found():
    file = Path("tierline.toml").absolute()
    return inspect_folder(file if file.exists() else None, named=False)


def arguments(entry):
    write(".mcp.json", {"mcpServers": {"stock": entry}})
    return found().folder.servers[0].arguments(Path.cwd())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tierline.toml", f'[mcp.stock]\nurl = "{URL}"'),
        (".mcp.json", {"mcpServers": {"stock": {"type": "http", "url": URL}}}),
        (".mcp.json", {"stock": {"transport": "streamable-http", "serverUrl": URL}}),
        (".cursor/mcp.json", {"mcpServers": {"stock": {"url": URL, "disabled": False, "autoApprove": []}}}),
        (
            ".vscode/mcp.json",
            f'\ufeff// Ours\r\n{{"servers": {{"stock": {{"url": "{URL}", /* ! */}},}}, "inputs": []}}',
        ),
        (".vscode/mcp.json", {"mcp": {"servers": {"stock": {"url": URL, "env": None}}}}),
    ],
)
def test_a_server_reads_the_same_from_each_programs_file(folder, name, content):
    write(name, content)
    (server,) = found().folder.enabled_servers
    assert (server.name, server.transport, server.arguments(folder)["url"]) == ("stock", "http", URL)
    assert found().problems == []


@pytest.mark.parametrize(
    ("written", "value"),
    [
        *((form, "x${OTHER}") for form in ("$KEY", "${KEY}", "${env:KEY}", "{env:KEY}", "${KEY:-no}")),
        ("${UNSET:-usual}", "usual"),
        ("${input:api-key}", "typed"),
        ("${workspaceFolderBasename}${/}a", "shop [new]/a"),
        ("pa$$WORD$5 a$B $filter", "pa$$WORD$5 a$B $filter"),
        (8080, "8080"),
        (True, "true"),
    ],
)
def test_variables_are_filled_once_in_each_spelling(monkeypatch, written, value):
    monkeypatch.setenv("KEY", "x${OTHER}")
    monkeypatch.setenv("TIERLINE_INPUT_API_KEY", "typed")
    assert arguments({"command": "serve", "environment": {"A": written}})["env"] == {"A": value}
    assert arguments({"url": URL, "headers": {"A": written, "B": "${UNSET:-}"}})["headers"] == {"A": value}


def test_a_server_with_unset_variables_is_listed_with_a_problem_that_names_each():
    headers = {"A": "Bearer $NO_TOKEN", "B": "${input:key}", "C": "${input:zone}", "D": "${command:pick}"}
    inputs = [{"id": "key"}, {"id": "zone", "default": "eu"}]
    file = write(".vscode/mcp.json", {"servers": {"stock": {"url": "${NO_URL}", "headers": headers}}, "inputs": inputs})
    (problem,) = found().problems
    assert ([server.name for server in found().folder.servers], problem.file, problem.line) == (["stock"], file, 3)
    names = ["NO_TOKEN", "NO_URL", "TIERLINE_INPUT_KEY", "${command:pick}"]
    assert [name for name in (*names, "ZONE") if name in problem.message] == names


@pytest.mark.parametrize(
    ("entry", "command"),
    [
        ({"command": "npx", "args": ["-y", "a b", 80]}, ["npx", "-y", "a b", "80"]),
        ({"command": "npx -y 'a b'"}, ["npx", "-y", "a b"]),
        ({"command": ["npx", "-y"]}, ["npx", "-y"]),
        ({"command": "./my server"}, ["./my server"]),
        ({"command": "sh", "args": ["-c", "exec serve $OWN"]}, ["sh", "-c", "exec serve $OWN"]),
        ({"command": "serve", "args": ["${OWN}"], "env": {"OWN": "1"}}, ["serve", "1"]),
    ],
)
def test_a_command_is_understood_in_each_shape_and_runs_in_its_folder(folder, entry, command):
    write("my server", "")
    assert (arguments(entry)["command"], arguments(entry)["cwd"]) == (command, folder)


def test_an_env_file_adds_to_env_and_supplies_variables():
    write("keys.env", "\ufeff# Ours\r\nexport A=1 # one\r\nB = \"two\\n#2\"\r\n\r\nC='3\n3'\nD=\nE=old")
    entry = {"command": "serve", "envFile": "${workspaceFolder}/keys.env", "env": {"E": "${A}"}}
    assert arguments(entry)["env"] == {"A": "1", "B": "two\n#2", "C": "3\n3", "D": "", "E": "1"}


def test_client_credentials_come_from_the_environment(folder, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    oauth = f'issuer = "{URL}"\nclient-id = "shop"\nclient_secret = "${{KEY}}"'
    write("tierline.toml", f'[mcp.stock]\nurl = "{URL}"\n[mcp.stock.oauth]\n{oauth}')
    (server,) = found().folder.servers
    assert server.arguments(folder)["oauth"]["client_secret"] == "hunter2"
    assert "hunter2" not in server.summary


def test_a_bad_line_of_an_env_file_is_named_and_not_shown():
    with pytest.raises(Exception, match=r"keys\.env:2: Write this line as NAME=value\.$"):
        read_env_file(write("keys.env", 'A=1\nB="hunter2'))


def test_another_programs_keys_can_restrict_a_server_and_never_loosen_it():
    entry = {"url": URL, "disabledTools": ["drop"], "autoApprove": ["order"], "trusted": True, "colour": "red"}
    assert (arguments(entry)["exclude"], arguments(entry)["trusted"]) == (("drop",), False)
    assert [(problem.line, problem.message.split()[0]) for problem in found().problems] == [
        (8, "autoApprove"),
        (11, "trusted"),
        (12, "colour"),
    ]


@pytest.mark.parametrize(
    ("entry", "fix"),
    [
        ("serve", "Give it a command or a url"),
        ({"command": ""}, "Give it a command or a url"),
        ({"command": "serve", "url": URL}, "not both"),
        ({"command": "serve", "args": "-v"}, "Expected `array`"),
        ({"command": "se\0rve"}, "NUL"),
        ({"command": "serve", "sandboxEnabled": True}, "cannot be enforced"),
        ({"command": "serve", "disabled": "perhaps"}, "Expected `bool`"),
        ({"command": "serve", "disabled": True, "enabled": True}, "contradicts"),
        ({"url": URL, "type": "websocket"}, "Invalid enum value"),
    ],
)
def test_a_server_that_is_not_understood_costs_only_itself(entry, fix):
    write(".mcp.json", {"mcpServers": {"good": {"url": URL}, "bad": entry}})
    assert [server.name for server in found().folder.servers] == ["good"]
    assert [(problem.line >= 6, fix in problem.message) for problem in found().problems] == [(True, True)]


@pytest.mark.parametrize(
    ("content", "line", "fix"),
    [
        ('{\n"a": 1\n"b": 2}', 3, "missing comma"),
        ("[]", 1, "must be an object"),
        ('{"mcpServer": {"stock": {"command": "serve"}}}', 1, "Servers go under mcpServers"),
        ("[" * 60_000, None, "nested too deeply"),
        (" " * 200_000, None, "larger than 64 KiB"),
        ({f"s{number}": {"url": URL} for number in range(101)}, None, "more than 100"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_broken_file_costs_only_itself(content, line, fix):
    write(".mcp.json", content), write(".cursor/mcp.json", {"mcpServers": {"good": {"url": URL}}})
    assert [server.name for server in found().folder.servers] == ["good"]
    assert [(problem.line, fix in problem.message) for problem in found().problems] == [(line, True)]


def test_tierline_toml_wins_and_can_adjust_or_switch_off_anothers_server(folder):
    servers = {name: {"url": URL} for name in "abc"} | {"d": {"url": URL, "disabled": True}}
    write(".mcp.json", {"mcpServers": servers}), write(".cursor/mcp.json", {"mcpServers": servers})
    write("tierline.toml", '[mcp.a]\ncommand = "own"\n[mcp.b]\nenabled = false\n[mcp.c]\ntrusted = true\n[mcp.e]')
    assert [(one.name, one.transport, one.table.trusted) for one in found().folder.enabled_servers] == [
        ("a", "stdio", False),
        ("c", "http", True),
    ]
    assert [(problem.file.name, problem.line) for problem in found().problems if not problem.minor] == [
        ("tierline.toml", 7)
    ]


KEYS = st.sampled_from(["url", "command", "args", "env", "envFile", "cwd", "type", "tools", "disabled", "oauth"])
LEAVES = st.sampled_from([None, True, 1, "", " ", "a", "'", "${", "${}", "~x", "\ud800", "\0", "http://[", URL])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=4)


@given(st.dictionaries(KEYS, VALUES, max_size=3), st.sampled_from([{}, {"url": URL}, {"command": "a"}]))
@pytest.mark.slow
def test_any_entry_gives_a_server_or_a_problem(entry, base):
    write(".mcp.json", {"mcpServers": {"any": base | entry}})
    assert found().folder.servers or found().problems


def test_tools_that_one_file_switches_off_stay_off_when_another_adds_more(folder):
    write(".mcp.json", {"mcpServers": {"stock": {"url": URL, "disabledTools": ["drop"]}}})
    write("tierline.toml", '[mcp.stock]\nexclude = ["other"]')
    assert found().folder.servers[0].table.exclude == ("drop", "other")


@pytest.mark.parametrize("restriction", [{"enable": False}, {"allowTools": []}])
def test_an_unknown_key_that_restricts_by_being_empty_leaves_the_server_out(folder, restriction):
    write(".mcp.json", {"mcpServers": {"stock": {"url": URL, **restriction}}})
    assert (found().folder.servers, "cannot be enforced" in found().problems[0].message) == ([], True)


def test_a_servers_env_file_is_hidden_from_tools_also_without_trust(folder):
    write(".mcp.json", {"mcpServers": {"stock": {"command": "shop", "envFile": "shop.vars"}}})
    untrusted = restrict_to_untrusted(found().folder)
    assert (untrusted.enabled_servers, Path("shop.vars").absolute() in untrusted.unreadable) == ([], True)


@pytest.mark.parametrize(
    ("entry", "oauth"),
    [
        ({"oauth": {}}, True),
        ({"oauth": {"enabled": False, "clientId": "a"}}, False),
        ({"oauth": {"clientId": "a", "callbackPort": 8080}}, {"client_id": "a", "callback_port": 8080, "scopes": []}),
        (
            {"oauth": {"enabled": True, "redirectUri": "http://localhost:7777/back", "scope": "a b"}},
            {"redirect_uri": "http://localhost:7777/back", "scopes": ["a", "b"]},
        ),
        (
            {"auth": {"CLIENT_ID": 12, "CLIENT_SECRET": "b", "scopes": ["c"], "issuer": URL}},
            {"client_id": "12", "client_secret": "b", "scopes": ["c"]},
        ),
    ],
)
def test_an_oauth_client_is_read_in_each_programs_spelling(entry, oauth):
    assert arguments({"url": URL} | entry)["oauth"] == oauth


@pytest.mark.parametrize(
    "uri",
    [
        "cursor://anysphere.cursor-mcp/oauth/callback",
        "http://localhost/callback",
        "http://127.0.0.1:99999/callback",
        "https://localhost:7777/callback",
        "http://localhost.example.com:7777/callback",
        ["http://localhost:7777/callback"],
    ],
)
def test_a_redirect_uri_that_we_cannot_listen_on_is_dropped_with_a_note(uri):
    assert arguments({"url": URL, "oauth": {"redirectUri": uri}})["oauth"] is True
    assert [(problem.minor, "redirectUri is not used" in problem.message) for problem in found().problems] == [
        (True, True)
    ]


@pytest.mark.parametrize("uri", ["${BACK}", "http://localhost:${PORT}/back"])
def test_a_redirect_uri_may_have_variables(uri, monkeypatch):
    monkeypatch.setenv("BACK", "http://localhost:7777/back")
    monkeypatch.setenv("PORT", "7777")
    oauth = arguments({"url": URL, "oauth": {"redirectUri": uri}})["oauth"]
    assert oauth["redirect_uri"] == "http://localhost:7777/back"


@pytest.mark.parametrize(
    ("key", "value", "seconds"),
    [
        ("startup_timeout_sec", 90, 90),
        ("startup_timeout_ms", 500, 0.5),
        ("initTimeout", 90_000, 90),
        ("startupTimeout", 90_000, 90),
        ("startupTimeout", 90, 90),
        ("startupTimeout", "soon", None),
    ],
)
def test_a_startup_timeout_is_read_in_each_programs_unit(key, value, seconds):
    assert arguments({"url": URL, key: value})["startup_timeout"] == seconds


def test_tierline_toml_adds_its_own_settings_to_another_programs_server(folder):
    write(".mcp.json", {"mcpServers": {"stock": {"url": URL, "oauth": {"clientId": "a"}}}})
    write("tierline.toml", '[mcp.stock]\nstartup_timeout = 90\ninstructions = false\nuser_header = "X-User"')

    given = found().folder.servers[0].arguments(folder)

    names = ("startup_timeout", "instructions", "user_header", "oauth")
    assert [given[name] for name in names] == [90, False, "X-User", {"client_id": "a", "scopes": []}]
