"""The real bubblewrap, against files and servers that each test makes for itself."""

import contextlib
import shlex
import socket
import subprocess
import venv

import pytest

from tests.support.shell_commands import agent_for, run, shell_in
from tierline import Agent, Policy, Workspace
from tierline.capabilities.shell import path_guard
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def git(folder, *arguments):
    subprocess.run(["git", "-C", folder, *arguments], check=True, capture_output=True)


async def succeeding(shell, *commands):
    """Those of the commands that succeed, when run one after another."""
    script = "; ".join(f"({command}) >/dev/null 2>&1 && echo {number}" for number, command in enumerate(commands))
    (text,) = await run(shell, f"{script}; true")
    assert text.endswith("[exit code 0]")
    return [commands[int(line)] for line in text.splitlines()[:-1]]


def python(code):
    return f".venv/bin/python -c {shlex.quote(f'import socket; {code}')}"


@pytest.fixture
def project(root):
    """With a .venv that links to this Python, which may well live under a home."""
    venv.create(root / ".venv", symlinks=True)
    return root


async def test_only_the_workspace_can_be_changed_and_home_is_hidden(root, home):
    write(home, {".ssh/id": "key", "code/other/file": "theirs", ".cargo/credentials.toml": "key", ".cargo/bin/x": "x"})
    (root / "link").symlink_to(home / "code/other")
    fine = ["echo made > made", "cat ~/.cargo/bin/x", "echo scribble > ~/.profile"]
    barred = ["cat ~/.ssh/id", "cat ~/.cargo/credentials.toml", "cat link/file", "echo x > link/file"]
    barred += ["echo x > ~/.cargo/bin/x", "test -w /usr", "grep -v '^CapEff:.0*$' /proc/self/status | grep CapEff"]

    assert await succeeding(shell_in(root), *fine, *barred) == fine
    assert ((root / "made").read_text(), (home / ".profile").exists()) == ("made\n", False)


async def test_a_read_only_sandbox_writes_nothing_but_tmp(root):
    write(root, {"file": "text"})
    commands = ["cat file", "touch /tmp/x", "touch new", "rm file"]
    assert await succeeding(shell_in(root, sandbox="read-only"), *commands) == commands[:2]


async def test_a_command_is_held_to_the_readable_and_writable_folders(root):
    write(root, {"src/a": "a", "private/b": "b", "drop/c": "c"})
    shell = shell_in(root, readable=[root / "src", root / "out"], writable=[root / "out", root / "drop"])
    commands = ["cat src/a", "touch out/new", "cat private/b", "cat drop/c", "touch src/new", "touch new"]
    assert await succeeding(shell, *commands) == commands[:2]


async def test_home_as_the_workspace_keeps_its_dot_files(home):
    write(home, {".ssh/id": "key", ".bashrc": "mine", "notes": "text", ".local/bin/x": "x", ".local/share/key": "key"})
    commands = ["echo more >> notes", "cat .local/bin/x", "cat .ssh/id", "echo x >> .bashrc", "cat .local/share/key"]
    assert await succeeding(shell_in(home), *commands) == commands[:2]


async def test_guarded_files_cannot_be_read_changed_or_moved_from_under_their_guard(root):
    files = {".env": "key", "a/keys/id": "key", "a/b/mcp.json": "mine", ".git/config": "mine"}
    write(root, files)
    shell = shell_in(root, hidden=[".env", "a/keys", "a/keys/id", "absent"], read_only=["a/b/mcp.json", "a/keys/id"])
    fine = ["cat a/b/mcp.json", "touch a/b/new"]
    barred = ["grep -r key .", "echo x > .env", "rm .env", "mv .env x", "ln .env x", "touch a/keys/new", "mv a z"]
    barred += ["echo x > a/b/mcp.json", "mv a/b a/z", "mkdir .git/hooks", "echo x > .git/config", "mv .git x"]

    assert await succeeding(shell, *fine, *barred) == fine
    assert {name: (root / name).read_text() for name in files} == files


async def test_a_guarded_name_that_was_free_or_a_link_is_put_right_and_nothing_is_lost(root, home):
    write(root, {"real.json": "mine", "tierline.toml.blocked": "older"})
    write(home, {"editor/mcp.json": "the user's"})
    (root / ".mcp.json").symlink_to("real.json")
    shell = shell_in(root, read_only=["tierline.toml", ".mcp.json", ".vscode/mcp.json"])

    (text,) = await run(shell, "echo x > tierline.toml; ln -sf /dev/null .mcp.json; ln -s ~/editor .vscode; touch .git")

    assert "Only a person may change tierline.toml" in text
    aside = {f"{name}.blocked" for name in (".git", ".mcp.json", ".vscode", "tierline.toml")}
    assert {path.name for path in root.iterdir()} == {*aside, ".mcp.json", "real.json", "tierline.toml.blocked1"}
    assert ((root / ".mcp.json").read_text(), (home / "editor/mcp.json").read_text()) == ("mine", "the user's")


async def test_more_guarded_files_than_can_be_covered_stops_the_command(root, monkeypatch):
    monkeypatch.setattr(path_guard, "MAX_GUARDED", 2)
    write(root, dict.fromkeys("abc", "key"))
    assert (await run(shell_in(root, hidden="abc"), "cat a"))[0].startswith("Not run")


async def test_the_environment_holds_no_keys(root, monkeypatch):
    for name in ("SOME_SERVICE", "PYTHON_API_KEY", "HTTPS_PROXY", "GOFLAGS"):
        monkeypatch.setenv(name, "http://me:hunter2@127.0.0.1")
    monkeypatch.setenv("TZ", "Etc/UTC")
    (text,) = await run(shell_in(root, network=True), "env; cat /proc/*/environ")
    assert ("hunter2" in text, "TZ=Etc/UTC" in text) == (False, True)


async def test_tmp_is_private_to_a_session_and_lasts_between_its_commands(root, tmp_path):
    write(tmp_path, {"beside": "x"})
    shell = shell_in(root)
    assert (await run(shell, "echo kept > /tmp/note", "cat /tmp/note"))[1] == "kept\n[exit code 0]"
    assert await run(shell, f"test -e /tmp/note || test -e {tmp_path}/beside", session="other") == ["[exit code 1]"]


@pytest.mark.parametrize("network", [False, True])
async def test_the_network_is_a_setting_and_unix_sockets_are_never_reached(project, network):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.socket(socket.AF_UNIX) as stream,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams,
        contextlib.chdir(project),  # A socket's path has to be short.
    ):
        stream.bind("stream")
        stream.listen()
        datagrams.bind("datagrams")
        commands = [
            python("import asyncio; socket.socketpair(); asyncio.run(asyncio.sleep(0))"),
            python(f"socket.create_connection({server.getsockname()})"),
            python("socket.socket(socket.AF_UNIX).connect('stream')"),
            python("socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', 'datagrams')"),
        ]
        assert await succeeding(shell_in(project, sandbox="off"), *commands) == commands
        shell = shell_in(project, network=network)
        assert await succeeding(shell, *commands) == commands[: 1 + network]
    assert shell.tools[0].labels == ({"command", "sends"} if network else {"command"})


async def test_a_sessions_commands_reach_its_background_server_and_not_the_hosts(project):
    with socket.create_server(("127.0.0.1", 0)) as hosts:
        serve = python("s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1]); s.accept()")
        shell = shell_in(project)
        await run(shell, call("shell", command=f"{serve} > port", background=True))
        own = "until test -s port; do sleep 0.02; done; : </dev/tcp/127.0.0.1/$(cat port)"
        assert await succeeding(shell, own, f": </dev/tcp/127.0.0.1/{hosts.getsockname()[1]}") == [own]
    await shell.stop("s", 1)


@pytest.mark.parametrize("place", ["code/project", "code/project/part", "worktree"])
async def test_git_reads_a_repository_with_the_users_settings_and_cannot_change_it(root, home, place):
    settings = '[user]\nname = A "\\"B\\""\nemail = a@example.com\n[core]\nexcludesFile = ~/ignored\n[hub]\ntoken = key'
    write(home, {".gitconfig": settings, "ignored": "*.log"})
    write(root, {"top": "1\n", "part/file": "1\n"})
    for step in (["init"], ["add", "."], ["commit", "-m", "First"], ["worktree", "add", home / "worktree"]):
        git(root, *step)
    write(root, {".env": "key", ".git/info/exclude": ".env"})
    command = (
        "touch a.log; echo 2 > $(find . -name file); git status --porcelain; git diff --shortstat; git log --format=%s"
    )
    shell = shell_in(home / place, hidden=[".env"])

    assert await run(shell, f"{command}; git config user.name") == [
        ' M part/file\n 1 file changed, 1 insertion(+), 1 deletion(-)\nFirst\nA "B"\n[exit code 0]'
    ]
    assert await succeeding(shell, "git commit -am Second", "git config hub.token", f"grep key {root}/.env") == []


async def test_a_program_on_the_path_runs_from_home_but_a_link_cannot_expose_a_secret(root, home, monkeypatch):
    write(home, {"kit/bin/tool": "#!/bin/sh\ncat ${0%/*}/../lib/data", "kit/lib/data": "works", ".ssh/bin/python": ""})
    (home / "kit/bin/tool").chmod(0o755)
    (root / ".venv/bin").mkdir(parents=True)
    (root / ".venv/bin/python").symlink_to(home / ".ssh/bin/python")
    write(root, {".git": f"gitdir: {home}/.ssh", ".venv/bin/bwrap": "#!/bin/sh\necho ready"})
    (root / ".venv/bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{root}/.venv/bin:{home}/kit/bin:{home}", prepend=":")
    assert await run(shell_in(root), "tool; test -e ~/.ssh") == ["works\n[exit code 1]"]


@pytest.mark.parametrize(
    ("bwrap", "says"), [(None, "not installed"), ("echo No permission >&2; exit 1", "No permission")]
)
async def test_without_a_sandbox_it_says_so_and_every_command_asks(root, tmp_path, monkeypatch, bwrap, says):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SOME_SERVICE", "hunter2")
    if bwrap:
        write(tmp_path, {"bwrap": f"#!/bin/sh\n{bwrap}"})
        (tmp_path / "bwrap").chmod(0o755)
    shell = shell_in(root)
    agent = agent_for(shell, "echo ran$SOME_SERVICE > file", policy=Policy(allow=["*"]))

    (question,) = (await agent.run("Go", session="s")).questions

    assert (says in shell.sandbox_problem, shell.confined, (root / "file").exists()) == (True, False, False)
    assert "Sandboxed" not in shell.tools[0].spec.description
    await agent.session("s").answer(question.id, approve=True)
    await agent.session("s").resume()
    assert (root / "file").read_text() == "ran\n"
    off = shell_in(root, sandbox="off")
    assert (off.sandbox_problem, await run(off, "echo $SOME_SERVICE")) == (None, ["hunter2\n[exit code 0]"])


async def test_what_the_user_makes_beside_a_background_process_is_kept_and_a_move_is_told(root, caplog):
    workspace = Workspace(root)
    await run(workspace.shell, call("shell", command="read x", background=True))
    git(root, "init")
    git(root, "remote", "add", "origin", "../elsewhere")
    write(root, {"tierline.toml": "mine"})
    await workspace.shell.stop("s", 1)

    await Agent(Scripted("Hello."), tools=[workspace], store=":memory:").run("Hello")

    assert [path.name for path in root.rglob("*.blocked")] == ["tierline.toml.blocked"]
    assert "now named tierline.toml.blocked. A person who made it can rename it back" in caplog.text
    git(root, "remote", "get-url", "origin")


async def test_a_new_repository_stays_without_what_would_start_a_program(root):
    commit = "git -c user.name=A -c user.email=a@example.com commit --allow-empty -m First"
    await run(shell_in(root), f"git init; {commit}; touch .git/hooks/pre-push; git config core.fsmonitor true")

    assert {path.name for path in root.rglob("*.blocked")} == {"config.blocked", "pre-push.blocked"}
    git(root, "log")
