import os
import subprocess

import pytest

from tests.support.workspace_tools import bound, contents, failure, fill, put, use
from tierline import Agent
from tierline.capabilities.workspace import Workspace, disk
from tierline.capabilities.workspace.access import guarded_paths
from tierline.foundation.stores.sqlite.database_file import connect
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow

KEY = "-----BEGIN PRIVATE KEY-----\nsesame\n"
SECRETS = {
    **dict.fromkeys([".env", "app/.ENV.local", "prod.env", "id_rsa", "tls/site.key", "tls/site.pem"], "sesame"),
    **dict.fromkeys([".aws/config", ".kube/config", "credentials.json", ".netrc", "keys/a", "runs.db-wal"], "sesame"),
    "deploy_key": KEY,
    "both.pem": f"-----BEGIN CERTIFICATE-----\n{KEY}",
    ".npmrc": "//registry.example/:_authToken=sesame",
    ".git/config": "[remote]\nurl = https://me:sesame@git.example/a",
    ".git/modules/a/config": "[http]\nextraheader = sesame",
    "data/tierline/trust.json": "sesame",
}
HARMLESS = {
    **dict.fromkeys([".env.example", "id_rsa.pub", "credentials/index.ts", "secrets.py", "sort_key", "a.db"], "plain"),
    "ca.pem": "-----BEGIN CERTIFICATE-----\nplain",
    "web/.npmrc": "_authToken=${TOKEN}\nplain",
    "venv/.env/bin/activate": "plain",
}


@pytest.fixture
def workspace(root, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(root / "data"))
    fill(root, {**SECRETS, **HARMLESS})
    put(root.parent / "outside/a", "sesame")
    for name, target in {"to-env": ".env", "to-file": "../outside/a", "to-folder": "../outside"}.items():
        (root / name).symlink_to(target)
    return Workspace(root, protect=["keys", "runs.db"])


async def test_no_file_tool_reaches_a_secret(workspace):
    for path in (*SECRETS, "to-env", "to-file", "to-folder/a"):
        for tool, arguments in [
            ("read_file", {"path": path}),
            ("write_file", {"path": path, "content": ""}),
            ("edit_file", {"path": path, "old": "s", "new": "t"}),
            ("grep", {"pattern": ".", "path": path}),
            ("apply_patch", {"patch": f"*** Delete File: {path}"}),
            ("apply_patch", {"patch": f"*** Update File: {path}\n*** Move to: b"}),
            ("apply_patch", {"patch": f"*** Update File: sort_key\n*** Move to: {path}"}),
            ("apply_patch", {"patch": f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+x"}),
        ]:
            assert (await failure(bound(workspace, tool, **arguments))).startswith("Cannot ")


async def test_a_search_finds_all_that_is_harmless_and_nothing_else(workspace):
    assert (await use(workspace, "glob", pattern="*")).split() == workspace.paths() == sorted(HARMLESS)
    assert (await use(workspace, "grep", pattern=".", files_only=True)).split() == sorted(HARMLESS)
    assert (await use(workspace, "grep", pattern="sesame")).startswith("No matches")


async def test_a_search_keeps_to_the_folders_that_may_be_read(root):
    fill(root, dict.fromkeys(["a", "docs/b", "docs/in/c", "docs-2/d", "src/e"], "hit"))
    workspace = Workspace(root, read=["docs", "docs/in", "src", "missing"])

    assert (await use(workspace, "grep", pattern="hit", files_only=True)).split() == ["docs/b", "docs/in/c", "src/e"]


async def test_a_command_sees_all_that_is_harmless_and_no_secret(workspace, root):
    put(root / ".gitignore", "*\n")

    output = await use(workspace, "shell", command="grep -rs sesame .; cat to-env; grep -rl plain . | cut -c3-")

    assert "sesame" not in output
    assert set(HARMLESS) <= set(output.split())


async def test_a_command_changes_neither_secrets_nor_configuration(root):
    names = [".env", "tierline.toml", "app/tierline.toml", "app/.git/HEAD", ".vscode/mcp.json", "agents/a.md"]
    fill(root, dict.fromkeys(names, "old"))
    command = f"for f in {' '.join(names)} free .mcp.json; do printf new > $f; done"

    await use(Workspace(root, read_only=["agents/*.md"]), "shell", command=command)

    assert contents(root) == {**dict.fromkeys(names, b"old"), "free": b"new", ".mcp.json.blocked": b"new"}


async def test_git_keeps_its_configuration_in_a_command_if_no_token_is_there(root):
    subprocess.run(["git", "init", "-q", root], check=True)

    assert await use(Workspace(root), "shell", command="git config --local core.bare") == "false\n[exit code 0]"


async def test_a_secret_that_appears_between_commands_is_covered(root, monkeypatch):
    monkeypatch.setattr(guarded_paths, "SETTLE_NS", 0)
    put(root / "app/.npmrc", "")
    put(root / "lib/a")
    workspace = Workspace(root)
    await use(workspace, "shell", command="true")
    fill(root, {"app/.npmrc": "_authToken=sesame", "lib/.env": "sesame"})

    assert "sesame" not in await use(workspace, "shell", command="cat app/.npmrc lib/.env")


@pytest.mark.parametrize("name", ["runs.db", "state/journal"])
async def test_a_store_in_the_workspace_is_guarded_without_being_named(root, name):
    script = [
        call("glob", pattern="*"),
        call("write_file", path=name, content=""),
        call("apply_patch", patch=f"*** Delete File: {name}-wal"),
        call("shell", command=f"cat {name} {name}-wal | grep -ac 'The go''al'; rm -f {name}*"),
    ]
    agent = Agent(Scripted(*script, "Done."), tools=[Workspace(root)], store=root / name)

    await agent.run("The goal", session="s")

    listed, written, deleted, ran = (e.value for e in await agent.session("s").events() if e.type == "tool.finished")
    assert listed.startswith("No files match")
    assert all("it is protected" in message for message in (written, deleted))
    assert ("0" in ran.splitlines(), (root / name).exists()) == (True, True)


async def test_a_store_that_nobody_has_open_is_known_by_its_header(root):
    connect(root / "old.db").close()

    assert "it is protected" in await failure(bound(Workspace(root), "write_file", path="old.db", content=""))


def test_a_link_put_into_a_path_after_it_was_judged_is_not_followed(root):
    outside = put(root.parent / "outside/a")
    (root / "folder").symlink_to(outside.parent)
    (root / "file").symlink_to(outside)

    for real in (root / "folder/a", root / "file"):
        with pytest.raises(OSError, match=r"Not a directory|symbolic links"):
            disk.load(real)
        with pytest.raises(disk.FileWriteError):
            disk.commit({real: disk.FileWrite(b"old", b"new")})

    assert contents(outside.parent) == {"a": b"old"}


async def test_what_only_looks_like_a_secret_can_be_exposed_to_every_tool(root):
    fill(root, {"tests/a.key": "plain\n", ".env.test": "plain\n", "tests/kept.key": "sesame", ".env": "sesame"})
    (root / "link.key").symlink_to(".env")
    workspace = Workspace(root, expose=["tests/*.key", ".env.test", "link.key"], protect=["tests/kept.key"])

    await use(workspace, "edit_file", path="tests/a.key", old="plain", new="new")

    assert workspace.paths() == [".env.test", "tests/a.key"]
    assert await use(workspace, "shell", command="cat .env* link.key tests/*") == "plain\nnew\n[exit code 0]"


async def test_a_folder_that_cannot_be_listed_is_hidden_from_commands(root, monkeypatch):
    fill(root, {"locked/.env": "sesame", "open": "plain"})
    scandir = os.scandir

    def refusing(folder):  # The system refuses root nothing.
        if folder == str(root / "locked"):
            raise PermissionError
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refusing)

    assert await use(Workspace(root), "shell", command="cat locked/.env open 2>&-") == "plain\n[exit code 1]"
