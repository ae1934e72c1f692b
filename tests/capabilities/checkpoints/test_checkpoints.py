"""Real files, real commands and real git. Each turn's message names the calls that the scripted model makes."""

import asyncio
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.images import commit_all, git, picture
from tierline import Agent, Policy, Workspace
from tierline.capabilities.checkpoints import CheckpointPlugin, snapshots
from tierline.capabilities.checkpoints.pruning import DAY_SECONDS, prune_checkpoints
from tierline.capabilities.checkpoints.storage import ShadowRepository, checkpoints_dir
from tierline.coding.session_rewind import list_turns, rewind_session
from tierline.core.errors import SessionBusyError, UsageError
from tierline.core.messages import UserMessage
from tierline.foundation.system.dirs import user_data_dir
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow


def obey(messages):
    last = messages[-1]
    calls = json.loads(last.text) if isinstance(last, UserMessage) else []
    return [call(name, **arguments) for name, arguments in calls] or "Done."


def sh(command, **more):
    return "shell", {"command": command, **more}


def put(path, content):
    return "write_file", {"path": path, "content": content}


class Work:
    def __init__(self, root, store=":memory:", protect=(), keep_days=None, **options):
        self.root, self.id = root, "s"
        self.workspace = Workspace(root, sandbox="off")
        self.checkpoints = CheckpointPlugin(self.workspace, protect, keep_days=keep_days)
        self.agent = Agent(Scripted(obey), tools=[self.workspace], plugins=[self.checkpoints], store=store, **options)

    @property
    def session(self):
        return self.agent.session(self.id)

    async def turn(self, *calls):
        return await self.session.run(json.dumps(calls))

    async def rewind(self, turn, force=False, scope="both"):
        rewound = await rewind_session(self.agent.store, self.id, turn, self.checkpoints, force=force, scope=scope)
        self.id = rewound.session
        return rewound

    def user(self, command):
        subprocess.run(command, shell=True, cwd=self.root, check=True)

    def texts(self):
        return {path: found[1].decode() for path, found in picture(self.root).items() if isinstance(found[1], bytes)}


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "my project").mkdir()
    (root / "a").write_text("a")
    (root / "b").write_text("b")
    return root


@pytest.fixture
def work(root):
    return Work(root)


def kept(rewound):
    return Path(re.search(r"kept in (.*)\. Copy", " ".join(rewound.notes))[1])


def changed(rewound):
    return rewound.restored, rewound.removed


def copied():
    """All that the shadow holds."""
    repositories = user_data_dir().glob("checkpoints/*/contents.git")
    return "".join(git(each, "cat-file", "--batch", "--batch-all-objects") for each in repositories)


async def until(path):
    while not path.exists():
        await asyncio.sleep(0.01)


async def test_bytes_modes_links_and_folders_come_back_whatever_git_is_told(work, root, tmp_path, monkeypatch):
    (root / ".gitattributes").write_text("* text=auto eol=lf ident filter=spoil\n")
    (root / "windows.txt").write_bytes(b"\xef\xbb\xbfone $Id$\r\ntwo\n\xe9")
    (root / os.fsdecode(b'caf\xe9 \n"odd"')).write_bytes(b"\0\1")
    work.user("mkdir -p empty/too own inner; chmod 700 own; echo x > own/x; chmod 640 a; chmod 755 b; ln -s own/ link")
    work.user("ln -s /nowhere broken; echo y > inner/y")
    commit_all(root / "inner"), commit_all(root)
    git(root, "config", "filter.spoil.clean", "touch spoilt"), git(root, "config", "core.fsmonitor", "touch spoilt")
    monkeypatch.setenv("GIT_DIR", str(root / ".git"))
    monkeypatch.setenv("GIT_OBJECT_DIRECTORY", str(root / ".git/objects"))
    before = picture(root)

    await work.turn(
        sh("rm -r empty own caf* link broken; echo > own; mkdir -p link/deep new/er; chmod 644 b; echo z > inner/y"),
        sh("ln -sf b a; echo q > link/deep/q"),
        put("windows.txt", "gone"),
        put("made/by/tool.txt", "new"),
    )
    after = picture(root)
    rewound = await work.rewind(1)

    assert (picture(root), rewound.conflicts) == (before, [])
    assert {"a", "b", "inner/y", "windows.txt", "own/x"} < set(rewound.restored)
    assert rewound.removed == ["link/deep/q", "made/by/tool.txt", "own"]
    assert picture(kept(rewound))["inner/y"] == after["inner/y"]


@pytest.mark.parametrize("seed", range(2))
async def test_any_work_can_be_rewound_turn_by_turn(work, root, tmp_path, seed):
    chance, pictures = random.Random(seed), []
    (outside := tmp_path / "outside").mkdir()
    steps = [
        "echo $RANDOM > {}",
        "rm -rf {}",
        "mkdir -p {}",
        "mv {} {}",
        "ln -sfn {} {}",
        "chmod 750 {}",
        "cp -r {} {}",
    ]
    names = ["a", "b", "c", "a/b", "c/a", "c/a/b"]
    for _ in range(5):
        pictures.append(picture(root))
        commands = ["; ".join(s.format(*chance.sample(names, 2)) for s in chance.choices(steps, k=6)) for _ in "12"]
        await work.turn(sh(commands[0]), put(chance.choice(names), "written"), sh(commands[1]))
    await work.turn(sh(f"rm -rf a c; ln -s {outside} a; ln -s {outside} c"))

    for turn in (5, 3, 2, 1):
        assert ((await work.rewind(turn)).conflicts, picture(root)) == ([], pictures[turn - 1])
    assert picture(outside) == {}


async def test_what_only_the_user_changed_is_left_alone_also_while_a_turn_waits(root):
    work = Work(root, policy=Policy(ask=["write_file"]))
    await work.turn(sh("echo -n agent > a; mkdir new; touch new/theirs"))
    work.user("echo -n user > b; echo -n user > new/mine")
    [question] = (await work.turn(sh("touch c"), put("d", "agent"))).questions
    work.user("echo -n user > e")
    await work.session.answer(question.id, approve=True)
    await work.session.resume()

    assert changed(await work.rewind(1)) == (["a"], ["c", "d", "new/theirs"])
    assert work.texts() == {"a": "a", "b": "user", "e": "user", "new/mine": "user"}


async def test_the_users_version_is_what_comes_back_if_it_was_there_first(work):
    await work.turn()
    work.user("echo -n user > a")
    await work.turn(sh("echo agent > a"))
    assert ((await work.rewind(1)).done, work.texts()["a"]) == (True, "user")


@pytest.mark.parametrize("later", [(), (sh("echo -n ' again' >> a"),)], ids=["last", "between"])
async def test_the_users_later_edit_stops_a_rewind_and_is_kept_by_a_forced_one(work, root, later):
    await work.turn(sh("echo -n agent | tee a b"))
    work.user("echo -n ' user' >> a")
    await work.turn(*later)
    before = picture(root)

    refused = await work.rewind(1)
    assert (refused.done, refused.conflicts, refused.session, picture(root)) == (False, ["a"], "s", before)
    forced = await work.rewind(1, force=True)
    assert (forced.conflicts, work.texts()) == (["a"], {"a": "a", "b": "b"})
    assert (kept(forced) / "a").read_bytes() == before["a"][1]


async def test_a_link_or_a_folder_of_the_users_that_is_in_the_way_is_a_conflict(work, root, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    work.user("mkdir src; echo -n x > src/x")
    await work.turn(sh("rm src/x a; mkdir a"))
    work.user(f"rmdir src; ln -s {outside} src; echo -n mine > a/mine")

    assert (await work.rewind(1)).conflicts == ["a", "src"]
    forced = await work.rewind(1, force=True)
    assert (work.texts(), picture(outside)) == ({"a": "a", "b": "b", "src/x": "x"}, {})
    assert (kept(forced) / "a/mine").read_text() == "mine"


async def test_ignored_files_are_covered_once_a_file_tool_has_edited_them(work):
    work.user("printf 'build\\n*.log' > .gitignore; mkdir build logs; echo -n 1 | tee build/x build/y logs/old.log")
    await work.turn(put("build/x", "2"), sh("echo -n 3 | tee build/x build/y logs/new.txt"))
    assert changed(await work.rewind(1)) == (["build/x"], ["logs/new.txt"])
    assert (work.texts()["build/x"], work.texts()["build/y"]) == ("1", "3")


async def test_a_change_of_what_is_ignored_neither_makes_nor_removes_files(work, root):
    work.user("printf 'data\\nlocal' > .gitignore; mkdir data; echo 1 | tee data/rows local")
    before = picture(root)
    await work.turn(sh("echo a > .gitignore; echo changed | tee a local"))
    assert (await work.rewind(1)).restored == [".gitignore", "a"]
    assert picture(root) | {"local": before["local"]} == before


async def test_secrets_and_the_journal_are_never_copied(root):
    work = Work(root, store=root / "runs", protect=[root / "runs", root / "private"])
    work.user("mkdir private .ssh; echo hunter2 | tee .env id_rsa private/notes .ssh/anything")
    await work.turn(sh("echo swordfish | tee a .env .env.local; rm id_rsa"))
    rewound = await work.rewind(1)

    assert (copied().count(" blob "), "hunter2" in copied(), rewound.restored) == (3, False, ["a"])
    assert rewound.notes[0].endswith("special: .env.local, id_rsa.")


async def test_a_huge_file_is_not_copied_and_so_is_never_removed(work, root):
    (root / "huge").write_bytes(b"")
    os.truncate(root / "huge", snapshots.MAX_FILE + 1)
    await work.turn(sh(f"mv huge moved; truncate -s {snapshots.MAX_FILE + 1} a"))
    rewound = await work.rewind(1)
    assert (rewound.restored, (root / "a").read_text(), (root / "moved").exists()) == (["a"], "a", True)
    assert "special: huge, moved." in rewound.notes[0]


async def test_a_turn_that_only_looks_copies_nothing_and_an_edit_copies_only_its_file(work):
    await work.turn(
        ("read_file", {"path": "a"}), ("grep", {"pattern": "a"}), sh("cd . && find . -name a | wc; git status")
    )
    assert not (user_data_dir() / "checkpoints").exists()
    await work.turn(put("a", "new"))
    assert copied().count(" blob ") == 2
    await work.turn(sh("find . -name b -delete"), sh("echo new > c"))
    assert changed(await work.rewind(3)) == (["b"], ["c"])


@pytest.mark.parametrize("why", ["home folder", "over 1 files", "over 0 GiB"])
async def test_where_the_folder_cannot_be_compared_edits_are_still_covered_and_the_rest_is_said(
    work, root, monkeypatch, why
):
    monkeypatch.setenv("HOME", str(root if "home" in why else root / ".." / "elsewhere"))
    monkeypatch.setattr(snapshots, "MAX_FILES", 1 if "files" in why else 100)
    monkeypatch.setattr(snapshots, "MAX_BYTES", 1 if "GiB" in why else 100)
    events = work.session.stream(json.dumps([sh("echo -n c > b"), put("a", "c")]))
    [warning] = [event.text async for event in events if event.type == "warning"]
    rewound = await work.rewind(1)
    assert (why in warning, why in rewound.notes[0], work.texts()) == (True, True, {"a": "a", "b": "c"})


async def test_without_git_the_work_goes_on_and_a_git_in_the_project_is_never_run(root, monkeypatch):
    (root / "git").write_text("#!/bin/sh\n: > ran")
    (root / "git").chmod(0o755)
    monkeypatch.setenv("PATH", str(root))
    work = Work(root)
    await work.turn(put("a", "new"))
    assert "git is not installed" in (await work.rewind(1)).notes[0]
    assert (work.texts()["a"], (root / "ran").exists()) == ("new", False)


async def test_a_shadow_that_was_deleted_is_reported_and_begun_again(work, root):
    await work.turn(sh("echo -n 1 > a"))
    shutil.rmtree(user_data_dir() / "checkpoints")
    await work.turn(sh("echo -n 2 | tee a b"))
    assert "its record is not in" in (await work.rewind(1)).notes[0]
    assert work.texts() == {"a": "1", "b": "b"}


async def test_nothing_is_touched_if_a_content_is_lost(work, root):
    await work.turn(sh("echo -n 1 | tee a c"))
    for loose in user_data_dir().glob("checkpoints/*/contents.git/objects/??"):
        shutil.rmtree(loose)
    with pytest.raises(UsageError, match="Nothing was rewound, because contents are missing"):
        await work.rewind(1)
    assert work.texts() == {"a": "1", "b": "b", "c": "1"}


async def test_a_command_that_is_cancelled_is_covered_and_a_running_session_is_not_rewound(work, root):
    running = asyncio.create_task(work.turn(sh("echo 1 | tee a c; sleep 60")))
    await until(root / "c")
    with pytest.raises(SessionBusyError):
        await work.rewind(1)
    await work.session.cancel()
    await running
    work.user("echo -n user > b")
    assert ((await work.rewind(1)).done, work.texts()) == (True, {"a": "a", "b": "user"})


async def test_after_a_crash_what_changed_may_be_anyones(root, tmp_path):
    script = f"""
import asyncio, os, pathlib
from tests.capabilities.checkpoints.test_checkpoints import Work, sh
work = Work(pathlib.Path({str(root)!r}), {str(tmp_path / "s.db")!r})
asyncio.run(work.turn(sh(f"echo 1 > a; kill -9 {{os.getpid()}}")))
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3]).returncode == -9
    work = Work(root, tmp_path / "s.db")
    assert (await work.rewind(1)).conflicts == ["a"]
    assert ((await work.rewind(1, force=True)).done, work.texts()) == (True, {"a": "a", "b": "b"})


async def test_a_background_process_is_covered_during_its_turn_and_stopped_by_a_rewind(work, root):
    server, late = sh("sleep 60", background=True), sh("sleep 0.7; echo 1 > a", background=True)
    await work.turn(server, late, ("process_output", {"id": 2, "wait": 60}))
    work.user("echo -n user > b")
    assert (await work.rewind(1)).restored == ["a"]
    assert (work.texts(), work.workspace.shell.processes("s")[0].running) == ({"a": "a", "b": "user"}, False)


async def test_a_subagents_changes_are_covered(root):
    work = Work(root)
    helper = Agent(Scripted(obey), name="helper", tools=[work.workspace])
    work.agent = Agent(Scripted(obey), tools=[helper], plugins=[work.checkpoints], store=":memory:")
    await work.turn(*(("helper", {"task": json.dumps([made])}) for made in (sh("echo 1 > a"), put("b", "2"))))
    assert ((await work.rewind(1)).restored, work.texts()) == (["a", "b"], {"a": "a", "b": "b"})


async def test_only_the_files_or_only_the_conversation_can_be_taken_back(work):
    await work.turn(put("a", "1"))
    await work.turn(put("a", "2"))
    assert ((await work.rewind(2, scope="files")).session, work.texts()["a"]) == ("s", "1")
    await work.turn(sh("echo -n 3 > a"))
    rewound = await work.rewind(3, scope="conversation")
    assert (changed(rewound), work.texts()["a"], len(list_turns(await work.session.events()))) == (([], []), "3", 2)


COMMIT = "git -c user.name=t -c user.email=t@example.com commit -qam work"


@pytest.mark.parametrize(
    ("command", "told"),
    [
        (f"git mv a c; {COMMIT}", "Commits stay"),
        (f"git switch -qc 'fix;$x'; git mv a c; {COMMIT}", "git is on the branch fix;$x"),
        (f"git switch -q --detach; git mv a c; {COMMIT}", "git is on the commit"),
        ("git mv a c", "what was staged for a, c"),
    ],
)
async def test_a_rewind_leaves_the_repository_as_it_is_and_says_how_to_take_that_back(work, root, command, told):
    commit_all(root)
    work.user("echo -n mine > b")
    status = git(root, "status", "--short", "--branch"), git(root, "rev-parse", "HEAD")
    await work.turn(sh(command))
    repository = {path: path.read_bytes() for path in (root / ".git").rglob("*") if path.is_file()}

    [note] = [note for note in (await work.rewind(1)).notes if told in note]
    assert {path.name: path.read_text() for path in root.glob("?")} == {"a": "a", "b": "mine"}
    assert repository == {path: path.read_bytes() for path in (root / ".git").rglob("*") if path.is_file()}
    work.user(note.splitlines()[-1])
    assert (git(root, "status", "--short", "--branch"), git(root, "rev-parse", "HEAD")) == status


def prune_up_to(root, moment, days=30):
    """As when that time is `days` ago, and what came before it is overdue."""
    for path in user_data_dir().glob("checkpoints/*/[lo]*/*"):
        if path.stat().st_mtime < moment:
            os.utime(path, (0, 0))
    prune_checkpoints(root, moment + days * DAY_SECONDS)


async def test_pruning_frees_old_contents_and_later_turns_are_still_rewound_by_a_running_process(work, root):
    await work.turn(put("a", "oldest"))
    await work.turn(put("a", "kept"), sh("touch c"))
    await asyncio.sleep(0.02)
    moment = time.time()
    await asyncio.sleep(0.02)
    await work.turn(put("a", "latest"))
    prune_up_to(root, moment)
    await work.turn(sh("rm a b"))

    assert "oldest" not in copied()
    with pytest.raises(UsageError, match=r"Nothing was rewound.* pruned .* rewind to turn 3 or a later one"):
        await work.rewind(2, force=True)
    assert work.texts() == {"c": ""}
    await work.rewind(3)
    assert work.texts() == {"a": "kept", "b": "b", "c": ""}
    assert (await work.rewind(1, scope="conversation")).done


async def test_a_process_copies_again_what_pruning_has_removed_under_it(work, root, monkeypatch):
    monkeypatch.setattr(snapshots, "SETTLE_NS", 0)
    await work.turn(sh("touch c"))
    prune_up_to(root, time.time())
    assert copied() == ""
    await work.turn(sh("rm a"))
    assert changed(await work.rewind(2)) == (["a"], [])


async def test_each_project_is_pruned_by_its_own_days_unless_it_is_in_use_and_one_that_is_gone_goes_whole(tmp_path):
    days = {"short": 1, "long": 90, "gone": 90, "busy": 1}
    for name, kept_for in days.items():
        (tmp_path / name).mkdir()
        await Work(tmp_path / name, keep_days=kept_for).turn(put("a", name))
    shutil.rmtree(tmp_path / "gone")
    with ShadowRepository(tmp_path / "busy").locked():
        prune_checkpoints(tmp_path, time.time() + 10 * DAY_SECONDS)

    left = {each.name.partition("-")[0]: len(list(each.glob("ledger/*"))) for each in checkpoints_dir().iterdir()}
    assert left == {"short": 0, "long": 1, "busy": 1}


async def test_a_first_run_prunes_behind_it(root):
    await Work(root).turn(put("a", "new"))
    [entry] = user_data_dir().glob("checkpoints/*/ledger/*")
    os.utime(entry, (0, 0))
    await Work(root, keep_days=30).turn()
    async with asyncio.timeout(30):
        while entry.exists():
            await asyncio.sleep(0.01)
