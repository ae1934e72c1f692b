"""What one command gets beyond the sandbox, with the real bubblewrap and git."""

import os
import shlex
import socket
import subprocess
import sys

import pytest

from tests.support.workspace_tools import FakeWorkspaceContext, bound, failure, fill, use
from tierline import Workspace
from tierline.capabilities.workspace.coding_toolset import CodingWorkspace

pytestmark = pytest.mark.slow
OK = "[exit code 0]"


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "protocol.file.allow=always", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder, files):
    fill(folder, files)
    git(folder, "add", "-f", *files)
    git(folder, "commit", "-m", "By the user")


class ModelCallContext(FakeWorkspaceContext):
    messages = ("Go",)


async def sh(workspace, command, *access):
    return await use(
        workspace, "shell", ModelCallContext(), command=command, **({"access": list(access)} if access else {})
    )


@pytest.fixture
def repo(root, home):
    settings = '[user]\nname = A\nemail = a@example.com\n[includeIf "gitdir:~/code/"]\npath = work'
    fill(home, {".gitconfig": settings, "work": "[user]\nemail = work@example.com"})
    git(root, "init", "-b", "main")
    commit(root, {"top": "1\n", "part/file": "1\n"})
    return root


async def test_access_is_made_absolute_once_and_only_the_coding_agent_has_it(root, home):
    workspace = CodingWorkspace(root)
    first = await bound(workspace, "shell", command="ls", access=["../other/", "git", "~/.m2", "git"])
    assert first.arguments == {"command": "ls", "access": ["git", f"{home}/code/other", f"{home}/.m2"]}
    assert (await bound(workspace, "shell", **first.arguments)).arguments == first.arguments
    assert workspace.shell.tools[0].labels == {"command", "escalates", "sandboxed"}
    assert "access" not in str(Workspace(root).shell.tools[0].spec)
    off = CodingWorkspace(root, sandbox="off")
    assert (await bound(off, "shell", command="ls", access=["/"])).arguments == {"command": "ls"}
    for wide in ("/", "~", "../../..", "//", "/proc/1"):
        assert '"all"' in await failure(bound(workspace, "shell", command="ls", access=[wide]))


@pytest.mark.parametrize("place", ["code/project", "code/project/part", "code/worktree", "code/outer/inner"])
async def test_everyday_git_works_with_the_users_address_and_hook(repo, home, place):
    git(repo, "worktree", "add", home / "code/worktree")
    git(home, "init", "code/outer")
    git(home / "code/outer", "submodule", "add", repo, "inner")
    folder = home / place
    git(folder, "config", "remote.up.url", "https://example.com/up")
    git(folder, "config", "remote.up.fetch", "+refs/heads/*:refs/remotes/up/*")
    git(folder, "switch", "-c", "theirs")
    commit(folder.parent if folder.name == "part" else folder, {"top": "2\n"})
    git(folder, "update-ref", "refs/remotes/up/topic", "HEAD")
    git(folder, "switch", "-")
    hook = folder / git(folder, "rev-parse", "--git-path", "hooks/pre-commit")
    hook.write_text("#!/bin/sh\ntest -e ~/work || echo the hook ran confined")
    hook.chmod(0o755)
    workspace = CodingWorkspace(folder)

    assert '"git" in access.\n[exit code 128]' in await sh(workspace, "echo 1 > new; git add new")
    assert "the hook ran confined" in await sh(workspace, "git add new && git commit -m New", "git")
    for command in (
        "git switch -c a && git branch -m b && git mv new moved && git stash && git stash pop && git commit -am Moved",
        "git rebase theirs && git tag -a v1 -m One && git switch --track up/topic && git merge b && git branch -d b",
    ):
        result = await sh(workspace, command, "git")
        assert result.endswith(OK)
        assert not any(word in result for word in ("error", "person", "access", "warning: up"))

    assert git(folder, "log", "-2", "--format=%s %ae") == "Moved work@example.com\nNew work@example.com"
    assert (git(folder, "status", "--porcelain"), git(folder, "config", "branch.topic.remote")) == ("", "up")


async def test_git_access_plants_no_hook_and_no_setting(repo, home):
    git(repo, "worktree", "add", home / "other")
    git(repo, "config", "core.hooksPath", ".hooks")
    git(repo, "config", "include.path", "../shared")
    fill(repo, {"shared": ""})
    subprocess.run(["rm", "-r", repo / ".git/hooks"], check=True)
    before = (repo / ".git/config").read_text()
    workspace = CodingWorkspace(repo)
    files = (".git/hooks/x", ".hooks/x", ".git/config", "shared", ".git/worktrees/other/commondir")
    tries = [*(f"echo x >> {name}" for name in files), "mv .git moved", "git config alias.x y", "mv .hooks moved"]
    script = "; ".join(f"({each}) 2>/dev/null && echo '{each}'" for each in tries)

    assert await sh(workspace, f"{script}; git worktree prune 2>/dev/null; true", "git") == OK
    assert await sh(workspace, f"{script}; true") == OK
    assert '"all" in access' in await sh(workspace, "git config core.fsmonitor x", "git")
    assert ((repo / ".git/config").read_text(), git(home / "other", "status", "-s")) == (before, "")


async def test_what_no_mount_can_prevent_is_put_right_afterwards(repo):
    steps = [
        "git init -q inner && git -C inner commit -qm One --allow-empty && git -C inner config core.fsmonitor x",
        "git add inner; mkdir -p .git/rebase-merge .git/modules/a/b/hooks",
        r"printf 'pick 1\nexec x\n' > .git/rebase-merge/git-rebase-todo",
        "touch .git/modules/a/b/hooks/post-checkout; git config -f .git/modules/a/b/config core.pager x",
        "echo x > .git/config.worktree; echo .. > .git/commondir; echo broken > .git/HEAD",
    ]
    assert "Only a person may change" in await sh(CodingWorkspace(repo), "; ".join(steps), "git")

    aside = [".git/HEAD", ".git/commondir", ".git/config.worktree", "inner/.git/config"]
    aside += [".git/modules/a/b/config", ".git/modules/a/b/hooks/post-checkout"]
    assert set(repo.rglob("*.blocked")) == {repo / f"{name}.blocked" for name in aside}
    assert (repo / ".git/rebase-merge/git-rebase-todo").read_text() == "pick 1\n"
    assert git(repo, "log", "--format=%s") == "By the user"


async def test_of_the_settings_that_change_while_git_may_write_them_only_the_harmless_stay(repo):
    fill(repo, {".git/hooks/post-checkout": "#!/bin/sh\ngit config core.fsmonitor x"})
    (repo / ".git/hooks/post-checkout").chmod(0o755)
    command = "git remote add up https://example.com/up && git remote add near ./part && git switch -c a"

    result = await sh(CodingWorkspace(repo), command, "git")

    assert "Only a person may change core.fsmonitor, remote.near.url in .git/config" in result
    assert git(repo, "config", "--get-regexp", "url|fsmonitor") == "remote.up.url https://example.com/up"


async def test_a_commit_that_must_be_signed_is_not_made_without(repo):
    git(repo, "config", "--global", "commit.gpgsign", "true")
    result = await sh(CodingWorkspace(repo), "git commit --allow-empty -m New", "git")
    assert 'must be signed, and the sandbox has no keys: if the task needs this, run it again with "all"' in result
    assert git(repo, "log", "--format=%s") == "By the user"


async def test_a_token_in_gits_settings_stays_hidden_and_the_rest_holds(repo):
    git(repo, "remote", "add", "origin", "https://me:hunter2@example.com/up")
    command = "git commit -qm New --allow-empty; git remote get-url origin; grep -r hunter2 .git"
    assert await sh(CodingWorkspace(repo), command, "git") == "https://example.com/up\n[exit code 1]"


async def test_the_network_comes_with_the_users_settings_and_not_their_keys(root, home, monkeypatch):
    npmrc = "\ufeffregistry=https://example.com/\r\n//example.com/:_authToken=hunter2\r\ncafile=~/ca.crt\r\n"
    pip = "[global]\n# hunter2\nindex-url = https://me:hunter2@example.com/simple\n"
    fill(home, {".npmrc": npmrc, ".config/pip/pip.conf": pip, "ca.crt": "-----BEGIN CERTIFICATE-----\n"})
    monkeypatch.setenv("UV_INDEX_OWN_PASSWORD", "hunter2")
    monkeypatch.setenv("UV_NATIVE_TLS", "1")
    workspace = CodingWorkspace(root)
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f": </dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert '"network" in access' in await sh(workspace, connect)
        assert await sh(workspace, connect, "network") == OK
    shown = await sh(workspace, "env; cat $NPM_CONFIG_USERCONFIG $PIP_CONFIG_FILE ~/ca.crt", "network")

    assert ("hunter2" in shown, shown.endswith(OK)) == (False, True)
    for line in ("registry=https://example.com/", "index-url = https://example.com/simple", "UV_NATIVE_TLS=1"):
        assert line in shown.splitlines()


async def test_a_folder_is_opened_for_one_command_less_its_secrets(root, home):
    config = home / ".config"
    fill(config, {"a/file": "text\n", "a/.env": "key", "tierline/keys": "key", "gh/token": "key"})
    (home / "link").symlink_to(config)
    workspace = CodingWorkspace(root, sandbox="read-only")
    command = "touch here ~/.config/tierline/x 2>/dev/null; cd ~/.config; cat a/file; grep -r key .; touch a/new"

    assert await sh(workspace, command, "~/.config") == f"text\n{OK}"
    assert await sh(workspace, "test -e ~/.config/a") == "[exit code 1]"
    assert [path.exists() for path in (config / "a/new", root / "here", config / "tierline/x")] == [True, False, False]
    assert f"Ask for {config}" in await failure(sh(workspace, "ls", "~/link"))
    assert "never opened" in await failure(sh(workspace, "ls", "~/.ssh"))
    assert await sh(workspace, "touch ~/new/cache/file", "~/new/cache") == OK
    assert (home / "new/cache/file").exists()


async def test_a_blocked_write_names_its_folder_which_can_then_be_written(root, home):
    fill(home, {".cargo/registry/old": ""})
    workspace = CodingWorkspace(root)
    assert f'"{home}/.cargo/registry" in access' in await sh(workspace, "touch ~/.cargo/registry/new")
    assert await sh(workspace, "touch ~/.cargo/registry/new", "~/.cargo") == OK


async def test_a_write_to_a_read_only_file_is_not_blamed_on_the_shells_folder(root):
    fill(root, {"docs/a": ""})
    result = await sh(CodingWorkspace(root, read_only=["docs"]), "echo x > docs/a")
    assert 'read-only on purpose: if the task needs this, run it again with "all"' in result


async def test_all_is_no_sandbox(root, home, monkeypatch):
    monkeypatch.setenv("SOME_SERVICE", "mine")
    await sh(CodingWorkspace(root), "echo $SOME_SERVICE > ~/made", "all")
    assert (home / "made").read_text() == "mine\n"


async def test_input_for_a_process_with_access_needs_that_access_too(root):
    workspace = CodingWorkspace(root)
    await use(workspace, "shell", command="head -1", background=True, access=["network"])
    assert 'access=["network"]' in await failure(use(workspace, "process_input", id=1, text="no\n", access=["git"]))
    assert (await use(workspace, "process_input", id=1, text="yes\n", access=["network"])).startswith("yes")


async def test_a_command_that_only_looks_cannot_write_even_through_gits_settings(repo):
    git(repo, "config", "diff.external", "touch made; true")
    fill(repo, {"top": "2\n"})
    assert "Read-only file system" in await sh(CodingWorkspace(repo), "git diff")
    assert not (repo / "made").exists()


@pytest.mark.parametrize("kind", [Workspace, CodingWorkspace])
async def test_hidden_files_that_git_tracks_look_unchanged(repo, kind):
    commit(repo, {".env.test": "public\n", "a/.env": "old\n", "tierline.toml": "# mine\n", "private/a": "mine\n"})
    fill(repo, {"a/.env": "a new key\n"})
    workspace = kind(repo, protect=["tierline.toml", "private"])

    shown = await sh(workspace, "git status -s; git diff HEAD; cat .env.test a/.env tierline.toml; ls private")

    assert shown == (f"public\n{OK}" if kind is CodingWorkspace else OK)


async def test_git_never_records_or_loses_a_hidden_file(repo):
    commit(repo, {"a/.env": "old\n", "tierline.toml": "# mine\n", "private/a": "mine\n", ".gitignore": "*.key"})
    files = {"a/.env": "a new key\n", ".env": "key", "b.key": "key"}
    fill(repo, files)
    workspace = CodingWorkspace(repo, protect=["tierline.toml", "private"])

    first = await sh(workspace, "echo 2 > top; git add -A && git commit -qm Two", "git")
    for command in (
        "echo 3 > top; git commit -qam Three",
        "echo 4 > top; git stash -qu && git stash pop -q && git checkout -q . && git reset -q --hard",
        "git checkout -q HEAD~ && git checkout -q main",
    ):
        assert await sh(workspace, command, "git") == OK
    for command in ("git add -f b.key", "git read-tree HEAD; git commit -am Empty"):
        assert not (await sh(workspace, command, "git")).endswith(OK)

    assert first.endswith(f'hidden files: .env, a/.env. To commit those takes "all" in access.\n{OK}')
    assert git(repo, "diff", "--name-only", "HEAD~2", "HEAD") == "top"
    assert git(repo, "status", "--porcelain").split() == ["M", "a/.env", "??", ".env"]
    assert {name: (repo / name).read_text() for name in files} == files


@pytest.mark.parametrize("name", ["tierline.toml", "rules/new"])
async def test_git_does_not_begin_a_checkout_that_a_guarded_file_would_stop(repo, name):
    commit(repo, {"tierline.toml": "# old\n", "rules/a": "old\n"})
    git(repo, "switch", "-c", "other")
    commit(repo, {name: "# new\n", "top": "2\n"})
    git(repo, "update-ref", "refs/remotes/up/topic", "HEAD")
    git(repo, "switch", "main")
    workspace = CodingWorkspace(repo, protect=["tierline.toml"], read_only=["rules"])
    ways = ("switch -", "checkout topic", "merge other", "pull . other", "rebase other", "cherry-pick other")
    line = "; ".join(f"git {way}" for way in (*ways, "-C part reset --hard other"))

    result = await sh(workspace, line, "git")

    assert (result.count(f"was not run:\n{name}\n"), '"all" in access' in result) == (7, True)
    assert git(repo, "status", "--short", "--branch") == "## main"
    assert (await sh(workspace, "git switch other", "all")).endswith(OK)


async def test_the_users_change_to_a_read_only_file_is_committed_and_never_half_stashed(repo):
    commit(repo, {"rules/a": "old\n"})
    fill(repo, {"rules/a": "new\n", "top": "2\n"})
    workspace = CodingWorkspace(repo, read_only=["rules"])
    assert "was not run:\nrules/a" in await sh(workspace, "git stash", "git")
    assert await sh(workspace, "git commit -qam New && git stash list", "git") == OK
    assert git(repo, "show", "HEAD:rules/a", "HEAD:top") == "new\n2"


async def test_a_hidden_file_that_the_user_has_staged_is_shown_and_committed_as_it_is(repo):
    commit(repo, {"tierline.toml": "# old\n"})
    workspace = CodingWorkspace(repo, protect=["tierline.toml"])
    assert await sh(workspace, "git status -s") == OK
    fill(repo, {"tierline.toml": "# old\n# new\n"})
    git(repo, "add", "tierline.toml")

    assert await sh(workspace, "git status -s") == f"M  tierline.toml\n{OK}"
    assert (
        await sh(workspace, "git diff --cached --numstat && git commit -qm New", "git") == f"1\t0\ttierline.toml\n{OK}"
    )
    assert git(repo, "show", "HEAD:tierline.toml") == "# old\n# new"


async def test_a_commit_from_a_subfolder_empties_no_env_file_above_it(repo):
    commit(repo, {".env.test": "public\n", ".env": "old\n"})
    fill(repo, {".env": "key\n", "part/file": "2\n"})
    workspace = CodingWorkspace(repo / "part", protect=["**/private"])
    assert await sh(workspace, "git status -s; cat ../.env*") == f" M file\npublic\n{OK}"
    await sh(workspace, "git commit -am New", "git")
    assert git(repo, "diff", "--name-only", "HEAD~", "HEAD") == "part/file"


async def test_git_access_is_refused_in_the_home(home):
    assert 'Ask for "all"' in await failure(sh(CodingWorkspace(home), "git commit -am New", "git"))


async def test_a_hidden_file_in_conflict_is_not_resolved_as_an_empty_one(repo):
    commit(repo, {".env": "old\n"})
    git(repo, "branch", "other")
    commit(repo, {".env": "one\n"})
    git(repo, "switch", "other")
    commit(repo, {".env": "two\n"})
    subprocess.run(["git", "-C", repo, "merge", "main"], capture_output=True)
    assert '"all" in access' in await sh(CodingWorkspace(repo), "git add -A", "git")
    assert git(repo, "status", "--porcelain") == "UU .env"


async def test_a_new_repository_gets_the_users_settings_as_they_are_now_and_none_of_a_command(root, home):
    workspace = CodingWorkspace(root)
    await sh(workspace, "echo a > file; for each in /tmp/.gitconfig*; do git config -f $each user.name Other; done")
    settings = '[user]\nname = A\n[includeIf "gitdir:~/code/"]\npath = work\n[filter "up"]\nclean = tr a A'
    work = "[user]\nemail = work@example.com\n[core]\nhooksPath = ~/hooks"
    fill(home, {".gitconfig": settings, "work": work, ".config/git/attributes": "file filter=up"})
    fill(home, {"hooks/pre-commit": "#!/bin/sh\necho hooked"})
    (home / "hooks/pre-commit").chmod(0o755)

    assert await sh(workspace, "git init -qb main && git add -A && git commit -qm One", "git") == f"hooked\n{OK}"

    assert git(root, "show", "-s", "--format=%an %ae", "HEAD", "HEAD:file").split() == ["A", "work@example.com", "A"]


async def test_git_lfs_gets_a_place_to_write_where_the_repository_is_read_only(repo):
    (repo / ".git/lfs").mkdir()
    assert await sh(CodingWorkspace(repo), 'touch "$(git config lfs.storage)/object" && ! touch .git/x 2>&-') == OK


async def test_huskys_hooks_are_guarded_like_those_that_start_them(repo):
    git(repo, "config", "core.hooksPath", ".husky/_")
    fill(repo, {".husky/pre-commit": "mine\n"})
    await sh(CodingWorkspace(repo), "echo x >> .husky/pre-commit; echo x > .husky/pre-push")
    assert (repo / ".husky/pre-commit").read_text() == "mine\n"
    assert not (repo / ".husky/pre-push").exists()


async def test_a_folder_that_is_given_gets_no_settings_for_claude_code(root, home):
    (other := home / "other").mkdir()
    await sh(CodingWorkspace(root), "mkdir ~/other/.claude; echo {} > ~/other/.claude/settings.json", "~/other")
    assert [path.name for path in (other / ".claude").iterdir()] == ["settings.json.blocked"]


@pytest.mark.parametrize("kind", [Workspace, CodingWorkspace])
async def test_a_repository_that_a_command_makes_gets_no_hidden_file(root, home, kind):
    fill(home, {".gitconfig": "[user]\nname = A\nemail = a@example.com"})
    fill(root, {"file": "text", "a [1]/.env": "key"})
    await sh(kind(root), "git init && git add -A && git commit -m First")
    assert git(root, "ls-tree", "-r", "--name-only", "HEAD") == "file"


async def test_a_rebase_goes_on_after_a_conflict_beside_a_changed_hidden_file(repo):
    commit(repo, {".env": "old\n"})
    git(repo, "branch", "other")
    commit(repo, {"top": "2\n"})
    git(repo, "switch", "other")
    commit(repo, {"top": "3\n"})
    fill(repo, {".env": "a new key\n"})
    workspace = CodingWorkspace(repo)

    assert "CONFLICT" in await sh(workspace, "git rebase main", "git")
    assert (await sh(workspace, "echo 4 > top; git add -A && git rebase --continue", "git")).endswith(OK)

    assert (git(repo, "show", "HEAD:top", "HEAD:.env"), (repo / ".env").read_text()) == ("4\nold", "a new key\n")


@pytest.mark.parametrize("version", ["2", "4"])
async def test_the_users_git_sees_their_changes_at_every_moment_of_a_command(repo, version):
    """So it does after a crash, too."""
    commit(repo, {"a/.env": "old\n", "tierline.toml": "# old\n", "rules/a": "old\n", ".mcp.json": "{}"})
    git(repo, "update-index", "--index-version", version, "--skip-worktree", "top")
    fill(repo, {"a/.env": "new\n"})
    workspace = CodingWorkspace(repo, protect=["tierline.toml", ".mcp.json"], read_only=["rules"])
    await use(workspace, "shell", command="head -1", background=True, access=["git"])
    fill(repo, {"tierline.toml": "# new\n", "rules/a": "new\n"})

    meanwhile = git(repo, "--no-optional-locks", "status", "--porcelain").split()
    await use(workspace, "process_stop", id=1)

    assert meanwhile == ["M", "a/.env", "M", "rules/a", "M", "tierline.toml"]
    assert git(repo, "status", "--porcelain").split() == meanwhile
    assert [line for line in git(repo, "ls-files", "-v").splitlines() if line[0] != "H"] == ["S top"]


async def test_long_output_is_kept_for_a_model_and_cut_for_a_program(root):
    workspace = CodingWorkspace(root)
    assert await sh(workspace, "seq 20000") == "".join(f"{number}\n" for number in range(1, 20_001)) + OK
    assert "bytes left out" in await sh(workspace, "seq 200000")
    assert "bytes left out" in await use(workspace, "shell", command="seq 20000")


async def test_only_a_wait_on_a_running_process_counts_as_waiting(root):
    workspace = Workspace(root)
    waiting = (await bound(workspace, "process_output", id=1, wait=5)).is_waiting
    assert (waiting("text\n[running]"), waiting("[running]\n[exit code 0]")) == (True, False)
    assert (await bound(workspace, "process_output", id=1)).is_waiting is None


async def test_the_file_tools_read_what_a_command_wrote_to_its_tmp_and_follow_no_link_out(root, home):
    fill(home, {"private": "key"})
    workspace = CodingWorkspace(root)
    await sh(workspace, "echo failed > /tmp/test.log; ln -s ~/private /tmp/link")

    assert await use(workspace, "read_file", path="/tmp/test.log") == "failed\n"
    assert await use(workspace, "grep", pattern="fail", path="/tmp/test.log") == "test.log:1:failed"
    for path in ("/tmp/link", f"/tmp/../..{home}/private", f"{home}/private"):
        assert "key" not in await failure(use(workspace, "read_file", path=path))


async def test_the_file_tools_plant_no_hook_either(repo):
    git(repo, "config", "core.hooksPath", ".hooks")
    refusal = await failure(use(CodingWorkspace(repo), "write_file", path=".hooks/pre-commit", content="x"))
    assert ("only a person" in refusal, (repo / ".hooks").exists()) == (True, False)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


async def serve(workspace, ctx, port):
    """Starts a server that answers in capitals, and returns what the model is told until its port is known."""
    code = f"s = socket.create_server(('', {port}))\nwhile c := s.accept()[0]: c.sendall(c.recv(9).upper()); c.close()"
    command = shlex.join([os.path.realpath(sys.executable), "-c", f"import socket; {code}"])
    told = await use(workspace, "shell", ctx, command=command, background=True)
    id = workspace.shell.processes(ctx.session)[-1].id
    while f"Port {port}" not in told:
        assert told.endswith("[running]")
        told = await use(workspace, "process_output", ctx, id=id, wait=0.1)
    return told


async def test_the_user_reaches_a_background_server_while_it_runs_and_hears_of_a_taken_port(root, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(os.path.realpath(sys.executable)), prepend=":")  # noqa: PTH120
    workspace = CodingWorkspace(root)
    ctx = ModelCallContext()
    warnings = []
    ctx.warn = warnings.append
    port = free_port()

    assert f"http://127.0.0.1:{port}" in await serve(workspace, ctx, port)
    with socket.create_connection(("127.0.0.1", port), timeout=20) as connection:
        connection.sendall(b"hello")
        assert connection.makefile().read() == "HELLO"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", port))
    with socket.create_server(("127.0.0.1", 0)) as users:
        assert "is taken" in await serve(workspace, ctx, users.getsockname()[1])
        await workspace.shell.stop(ctx.session, 2)
    await workspace.shell.stop(ctx.session, 1)

    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    assert ["is taken" in warning for warning in warnings] == [False, True]
