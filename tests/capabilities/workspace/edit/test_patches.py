import difflib
import errno
import os
import shutil
import stat
import subprocess

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.workspace_tools import bound, contents, failure, fill, put, use
from tierline.capabilities.workspace import Workspace
from tierline.capabilities.workspace.edit.patches import apply_hunks, parse_patch

CODE = "def one():\n    return 0\n\ndef two():\n    return 0\n"
FIXED = b"def one():\n    return 0\n\ndef two():\n    return 2\n"
HUNK = " def two():\n-    return 0\n+    return 2\n"
DIFF = f"--- a/a.py\n+++ b/a.py\n@@ -4,2 +4,2 @@\n{HUNK}"


def enveloped(body):
    return f"*** Begin Patch\n{body}*** End Patch\n"


def apply(root, patch):
    return use(Workspace(root), "apply_patch", patch=patch)


@pytest.mark.parametrize(
    "patch",
    [
        DIFF,
        DIFF.replace("\n", "\r\n"),
        "\ufeff" + DIFF.rstrip(),
        DIFF.replace("-4,2 +4,2", "-90,7 +91,1"),
        DIFF.replace("@@ -4,2 +4,2 @@", "@@ ... @@"),
        DIFF.replace(" def two():", "\n def two():  "),
        f"Here is the fix:\n\n```diff\n{DIFF}```\n\nThat should do.",
        f"From 1a2b\nSubject: Fix\n\n---\n a.py | 2 +-\n\ndiff --git a/a.py b/a.py\nindex 1..2\n{DIFF}-- \n2.39.5\n\n",
        f"--- a.py.orig\t2026-01-01\n+++ a.py\t2026-01-02\n@@ -4,2 +4,2 @@\n{HUNK}",
        "--- a.py\n+++ a.py\n@@ -5 +5 @@\n-    return 0\n+    return 2\n",
        enveloped(f"*** Update File: a.py\n@@\n{HUNK}"),
        enveloped(f"*** Update File: a.py\n{HUNK}\n"),
        enveloped(f"*** Update File: a.py\n{DIFF}"),
        enveloped("*** Update File: a.py\n@@ def two():\n-    return 0\n+    return 2\n"),
        enveloped("*** Update File: a.py\n@@\n-    return 0\n+    return 2\n*** End of File\n"),
        "apply_patch <<'EOF'\n" + enveloped(f"*** Update File: a.py\n@@\n{HUNK}") + "EOF\n",
        "".join(f"  {line}\n" for line in enveloped(f"*** Update File: a.py\n@@\n{HUNK}").splitlines()),
    ],
    ids=lambda patch: "",
)
async def test_a_patch_applies_in_each_way_that_models_write_it(root, patch):
    put(root / "a.py", CODE)

    assert (await apply(root, patch), contents(root)) == ("Applied the patch: changed a.py.", {"a.py": FIXED})


async def test_an_envelope_adds_changes_moves_and_deletes(root):
    fill(root, {"a.py": CODE, "gone": b"\0"})
    (root / "a.py").chmod(0o750)
    patch = (
        f"*** Add File: n/new.md\n+# A\n\n+b\n*** Update File: a.py\n*** Move to: m/b.py\n@@\n{HUNK}"
        "*** Delete File: gone\n*** Add File: empty\n*** Update File: n/new.md\n@@\n+c\n"
    )

    result = await apply(root, enveloped(patch))

    assert result == "Applied the patch: added n/new.md, deleted a.py, added m/b.py, deleted gone, added empty."
    assert contents(root) == {"n/new.md": b"# A\n\nb\nc\n", "m/b.py": FIXED, "empty": b""}
    assert stat.S_IMODE((root / "m/b.py").stat().st_mode) == 0o750


async def test_what_git_writes_gives_the_tree_that_git_saw(root, tmp_path):
    def git(*arguments):
        return subprocess.run(["git", "-C", theirs, *arguments], check=True, capture_output=True).stdout.decode()

    long = "".join(f"line {n}\n" for n in range(40))
    fill(root, {"old name": long, "é.sql": "-- a\nb", "gone": "x\n", "run": "y\n", "same": "z\n" * 9, "b/c": "1\n"})
    theirs = shutil.copytree(root, tmp_path / "theirs")
    git("init", "-q"), git("add", ".")
    before = git("write-tree").strip()
    for name in ("old name", "gone", "same"):
        (theirs / name).unlink()
    fill(theirs, {"new name": long.replace("line 3", "3"), "é.sql": "++ b\nb\n", "d/same": "z\n" * 9, "b/c": "2"})
    fill(theirs, {"blank": "", "tool": "#!/bin/sh\n"})
    for name in ("run", "tool"):
        (theirs / name).chmod(0o755)
    git("add", ".")

    await apply(root, git("diff", "--cached", "-M", before))

    shutil.rmtree(theirs / ".git")
    assert contents(root) == contents(theirs)
    assert sorted(name for name in contents(root) if (root / name).stat().st_mode & 0o100) == ["run", "tool"]


ODD = ["@@\n", "```\n", "*** Begin Patch\n"]
texts = st.lists(st.sampled_from(["a\n", "b\n", "\n", " a\n", "é\n", "-- a\n", *ODD]), max_size=9)
styles = st.sampled_from([("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("latin-1", "\n")])


@settings(max_examples=200)
@given(texts, texts, st.booleans(), st.booleans(), st.integers(0, 3), styles)
def test_the_diff_of_any_two_texts_turns_one_into_the_other(old, new, old_open, new_open, context, style):
    old, new = ["ï\n", *old, *["end"] * old_open], ["ï\n", *new, *["end"] * new_open]
    assume(old != new)
    lines = difflib.unified_diff(old, new, "a/f", "b/f", n=context)
    (file,) = parse_patch(
        "".join(line if line[-1] == "\n" else f"{line}\n\\ No newline at end of file\n" for line in lines)
    )

    def saved(text):
        return "".join(text).replace("\n", style[1]).encode(style[0])

    assert apply_hunks(saved(old), file.hunks) == saved(new)


async def test_a_hunk_that_has_lost_its_one_blank_line_still_goes_before_it(root):
    put(root / "a", "one\n\ntwo\n")

    await apply(root, "--- a/a\n+++ b/a\n@@ -2 +2,2 @@\n+new\n\n")

    assert contents(root) == {"a": b"one\nnew\n\ntwo\n"}


async def test_lines_that_a_hunk_only_quotes_keep_their_bytes(root):
    put(root / "a", b"caf\xe9  \r\n\tone\nkept\r\ntwo")

    await apply(root, enveloped("*** Update File: a\n café\n-\tone \n+\t1\n kept\n-two\n+2\n"))

    assert contents(root) == {"a": b"caf\xe9  \r\n\t1\nkept\r\n2"}


@pytest.mark.parametrize(
    ("second", "advice"),
    [
        ("*** Update File: b.py\n def two():\n-    return 1\n+x\n", "nearest text, lines 3 to 5:\n\ndef two():"),
        ("*** Update File: b.py\n-    return 0\n+x\n", "fits at lines 2 and 5"),
        (f"*** Update File: b.py\n@@\n{HUNK}@@\n{HUNK}", "two hunks change the same lines"),
        ("*** Update File: b.py\n@@ def three():\n+x\n", "goes after 'def three():'"),
        ("*** Update File: b.py\ndef two():\n-    return 0\n", "'def two():' is not part of a hunk"),
        ("*** Update File: b.py\n def two():\n", "changes nothing"),
        (f"*** Update File: c.py\n{HUNK}", "does not exist"),
        (f"*** Update File: locked\n{HUNK}", "read-only"),
        ("*** Add File: b.py\n+x\n", "exists already"),
        ("*** Add File: b.py/c\n+x\n", "is a file"),
        ("*** Add File: new\n+x\n", "Cannot write new"),
        ("*** Add File: c\n-x\n", "must start with +"),
        ("*** Update File: b.py\n*** Move to: a.py\n", "exists already"),
        ("*** Delete File: link\n", "is a link"),
        ("*** Delete File: locked\n", "read-only"),
        ("*** Delete File: b.py\n-def one():\n", "more lines than the patch removes"),
    ],
)
async def test_a_patch_with_one_bad_part_changes_nothing(root, second, advice):
    fill(root, dict.fromkeys(["a.py", "b.py", "locked"], CODE))
    (root / "locked").chmod(0o444)
    (root / "link").symlink_to("b.py")
    before = (contents(root), sorted(root.rglob("*")))

    message = await failure(apply(root, enveloped(f"*** Update File: a.py\n{HUNK}*** Add File: new/d/x\n+x\n{second}")))

    assert advice in message
    assert (contents(root), sorted(root.rglob("*"))) == before


async def test_a_rename_that_fails_halfway_is_undone(root, monkeypatch):
    def replace(source, target, **folders):
        if target == "c.py":
            raise OSError(errno.EIO, "Input/output error")
        rename(source, target, **folders)

    fill(root, {"a.py": CODE, "c.py": CODE})
    rename, before = os.replace, contents(root)
    monkeypatch.setattr(os, "replace", replace)
    patch = f"*** Update File: a.py\n{HUNK}*** Add File: b.py\n+x\n*** Update File: c.py\n{HUNK}"

    assert "No file was changed. Cannot write c.py: Input/output error" in await failure(apply(root, enveloped(patch)))
    assert contents(root) == before


@pytest.mark.parametrize(
    ("patch", "advice"),
    [
        ("", "naming a file"),
        (f"@@ -4,2 +4,2 @@\n{HUNK}", "naming a file"),
        (f"*** Begin Patch\n*** Update File: a.py\n{HUNK}", "cut short"),
        ("diff --git a/a b/a\nBinary files a/a and b/a differ\n", "binary files"),
        ("diff --git a/a b/a\nnew file mode 120000\n--- /dev/null\n+++ b/a\n@@ -0,0 +1 @@\n+/x\n", "links"),
        ("".join(f"*** Add File: {n}\n" for n in range(101)), "100 files"),
        ('--- "a/\\777"\n+++ "b/\\777"\n@@\n+x\n', "cannot be read"),
        (DIFF + enveloped("*** Add File: b\n+x\n"), "naming a file"),
    ],
    ids=lambda value: "",
)
async def test_a_patch_that_cannot_be_read_is_refused_before_anyone_is_asked(root, patch, advice):
    assert advice in await failure(bound(Workspace(root), "apply_patch", patch=patch))


@pytest.mark.parametrize("hunk", ["-    echo 1\n+    echo 2\n", "-echo 1\n+echo 2\n", "     echo 1\n+    echo 2\n"])
async def test_a_hunk_with_the_wrong_indentation_is_refused_and_shown_the_right_one(root, hunk):
    file = put(root / "Makefile", "all:\n\techo 1\n")

    assert "\techo 1" in await failure(apply(root, enveloped(f"*** Update File: Makefile\n@@\n{hunk}")))
    assert file.read_text() == "all:\n\techo 1\n"
