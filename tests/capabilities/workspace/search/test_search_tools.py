import asyncio
import os
import subprocess

import pytest

from tests.support.workspace_tools import failure, fill, put, use
from tierline.capabilities.workspace import Workspace
from tierline.capabilities.workspace.search import globs, search_tools

pytestmark = pytest.mark.slow

TREE = {
    ".gitignore": "\ufeff*.log\r\nbuild/\r\n!keep.log\r\n",
    "a.log": "hit",
    "keep.log": "hit",
    "build/out/a.js": "hit",
    ".github/ci.yml": "hit",
    "src/.gitignore": "/made.py\n",
    "src/made.py": "hit",
    "src/b.log": "hit",
    "src/deep/made.py": "hit",
}


def git(folder, *arguments):
    subprocess.run(["git", "-C", folder, *arguments], check=True, capture_output=True)


async def found(workspace, tool, pattern, **arguments):
    return (await use(workspace, tool, pattern=pattern, **arguments)).splitlines()


@pytest.mark.parametrize("repositories", [[], ["."], [".", "src/deep"], ["src/deep"]])
async def test_ignore_files_apply_at_every_depth_with_or_without_a_repository(root, repositories):
    fill(root, TREE)
    for name in repositories:
        git(root / name, "init")
    workspace, hits = Workspace(root), [".github/ci.yml", "keep.log", "src/deep/made.py"]

    assert await found(workspace, "grep", "hit", files_only=True) == hits
    assert await found(workspace, "glob", "**") == workspace.paths() == sorted([*hits, ".gitignore", "src/.gitignore"])
    assert await found(workspace, "glob", "*.{py,log}", path="src") == ["src/deep/made.py"]


async def test_the_rules_of_the_repository_around_the_workspace_apply(root):
    fill(root, TREE)
    git(root, "init")
    put(root / ".git/info/exclude", "deep\n")

    assert Workspace(root / "src").paths() == [".gitignore"]
    assert Workspace(root / "build").paths() == ["out/a.js"]


@pytest.mark.parametrize("path", ["build", "build/out", "build/out/a.js"])
async def test_what_is_ignored_is_searched_when_it_is_named(root, path):
    fill(root, TREE)

    assert await found(Workspace(root), "grep", "hit", path=path) == ["build/out/a.js:1:hit"]


async def test_nothing_in_the_folder_can_make_a_search_run_a_program(root, monkeypatch):
    put(root / "bin/git", f"#!/bin/sh\ntouch {root}/ran\n").chmod(0o755)
    fill(root, {"inner/a": "hit", ".gitconfig": f"[core]\nfsmonitor = {root}/bin/git\n", "json.py": "open('ran', 'w')"})
    for folder in (root, root / "inner"):
        git(folder, "init")
        git(folder, "config", "core.fsmonitor", f"{root}/bin/git")
    monkeypatch.setenv("PATH", os.pathsep.join([f"{root}/bin", "bin", os.environ["PATH"]]))
    monkeypatch.setenv("HOME", str(root))

    assert await found(Workspace(root), "grep", "hit") == ["inner/a:1:hit"]
    assert not (root / "ran").exists()


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.py", "a.py src/b.py src/x/c.py"),
        ("./*.py", "a.py"),
        ("src/*.py", "src/b.py"),
        ("src/**/*.py", "src/b.py src/x/c.py"),
        ("**/x/**", "src/x/c.py"),
        ("src/", "src/b.py src/x/c.py"),
        ("{a,{b,c}}.p?", "a.py src/b.py src/x/c.py"),
        ("app/[id]/*", "app/[id]/d.ts"),
        ("!*.py", "app/[id]/d.ts"),
        ("*a" * 40 + "b", ""),
    ],
)
def test_a_glob_picks_the_paths_that_people_expect(pattern, names):
    paths = ["a.py", "app/[id]/d.ts", "src/b.py", "src/x/c.py", "a" * 200]

    assert [name for name in globs.filter_by_glob(paths, pattern) if "." in name] == names.split()


@pytest.mark.parametrize("pattern", ["x/*.py", "src/x/*.py", "{root}/src/x/*.py"])
async def test_a_glob_may_start_at_the_path_or_at_the_workspace(root, pattern):
    fill(root, {"src/x/a.py": "", "x/b.py": ""})

    assert await found(Workspace(root), "glob", pattern.format(root=root), path="src") == ["src/x/a.py"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("pattern", ["^café$", r"\A\s*caf\w\Z"])
async def test_grep_sees_a_file_as_read_file_does(root, encoding, pattern):
    fill(root, {"a": "café\r\n\r\ncafé\r\n".encode(encoding), "binary": "café\n\0"})

    assert await found(Workspace(root), "grep", pattern) == ["a:1:café", "a:3:café"]


async def test_grep_can_ignore_case_pick_files_and_show_context(root):
    fill(root, {"a.py": "1\n2\nHit\n4\nhit\n6\n7\n", "b.js": "hit"})

    lines = await found(Workspace(root), "grep", ".*hit", glob="*.py", ignore_case=True, context=1)

    assert lines == ["a.py-2-2", "a.py:3:Hit", "a.py-4-4", "a.py:5:hit", "a.py-6-6"]


async def test_results_are_bounded_and_in_order_however_many_processes_search(root, monkeypatch):
    monkeypatch.setattr(search_tools, "FILES_PER_PROCESS", 50)
    fill(root, {f"{n:03}": "hit" for n in range(230)})

    *paths, more = await found(Workspace(root), "glob", "*")
    *lines, note = await found(Workspace(root), "grep", "hit")

    assert (paths, lines) == ([f"{n:03}" for n in range(200)], [f"{n:03}:1:hit" for n in range(200)])
    assert (more[:13], note[:16]) == ("[And 30 more.", "[There are more.")


async def test_a_long_line_is_cut_around_its_match_and_a_large_file_is_named(root):
    fill(root, {"a": "x" * 5000 + "hit" + "y" * 5000, "log": "hit\n" * 2_500_001})

    assert await found(Workspace(root), "grep", "hit") == [
        f"a:1:…{'x' * 100}hit{'y' * 197}…",
        "[Not searched, being over 10,000,000 bytes: log]",
    ]


async def test_a_regex_that_would_run_for_ever_is_stopped_with_what_it_found(root, monkeypatch):
    monkeypatch.setattr(search_tools, "FILE_SECONDS", 1.0)
    fill(root, {"a": "aab", "b": "a" * 100})

    first, note = await found(Workspace(root), "grep", "(a+)+b")

    assert (first, "was stopped" in note) == ("a:1:aab", True)


async def test_a_cancelled_search_ends_its_processes(root, monkeypatch):
    put(root / "a", "a" * 100)
    started, start = [], search_tools.WorkspaceSearchTools._start_scanner
    monkeypatch.setattr(
        search_tools.WorkspaceSearchTools, "_start_scanner", lambda self: started.append(start(self)) or started[-1]
    )
    task = asyncio.create_task(found(Workspace(root), "grep", "(a+)+b"))
    while not started:
        await asyncio.sleep(0.01)

    task.cancel()
    await asyncio.wait([task])

    assert started[0].wait() < 0


@pytest.mark.parametrize(
    ("tool", "arguments", "advice"),
    [
        ("grep", {"pattern": "f("}, "not a regex"),
        ("grep", {"pattern": "[[:digit:]]"}, "not a regex"),
        ("grep", {"pattern": ""}, "one line"),
        ("grep", {"pattern": "x", "path": "scr"}, "does not exist"),
        ("grep", {"pattern": "x", "path": "a\0"}, "not a path"),
        ("glob", {"pattern": "*", "path": ".."}, "outside"),
        ("glob", {"pattern": "*", "path": ".git"}, "inside .git"),
        ("glob", {"pattern": "../*"}, "leaves the workspace"),
        ("glob", {"pattern": "{a,b}" * 30}, "alternatives"),
    ],
)
async def test_a_search_that_makes_no_sense_says_what_to_change(root, tool, arguments, advice):
    assert advice in await failure(use(Workspace(root), tool, **arguments))


async def test_pipes_and_names_that_cannot_be_typed_are_passed_over(root):
    fill(root, {"a": "hit", "line\nbreak": "hit", os.fsdecode(b"\xff"): "hit"})
    os.mkfifo(root / "pipe")

    assert await found(Workspace(root), "grep", "hit") == ["a:1:hit"]
    assert await found(Workspace(root), "glob", "*") == ["a"]


@pytest.mark.parametrize("place", ["main", "linked"])
async def test_a_tracked_file_is_found_although_it_is_ignored(root, place):
    fill(root / "main", dict.fromkeys(["out/kept", "out/gone", "old/a"], "hit") | {".gitignore": "out\nold\n"})
    commit = ["-c", "user.name=A", "-c", "user.email=a@example.com", "commit", "-m", "First"]
    for step in (["init"], ["add", "-f", "."], commit, ["worktree", "add", "../linked"]):
        git(root / "main", *step)
    (root / place / "out/gone").rename(root / place / "out/made")
    (root / place / "old").rename(root / "outside")
    (root / place / "old").symlink_to(root / "outside")

    assert Workspace(root / place).paths() == [".gitignore", "out/kept"]
