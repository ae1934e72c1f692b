import errno
import os
import stat

import pytest

from tests.support.workspace_tools import FakeWorkspaceContext, bound, failure, put
from tierline.capabilities.workspace import Workspace
from tierline.capabilities.workspace.toolset import FILE_TOOLS
from tierline.core.errors import UsageError
from tierline.core.limits import MAX_TEXT
from tierline.core.tools import WithFiles

BOM = b"\xef\xbb\xbf"
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
OTHER_ARGUMENTS = {"read": {}, "write": {"content": "new"}, "edit": {"old": "old", "new": "new"}}
every_access = pytest.mark.parametrize("access", OTHER_ARGUMENTS)


async def bind(workspace, access, path, **arguments):
    return await bound(workspace, f"{access}_file", **{"path": str(path), **OTHER_ARGUMENTS[access], **arguments})


async def call(workspace, access, path, **arguments):
    return await (await bind(workspace, access, path, **arguments)).run(FakeWorkspaceContext())


async def test_the_same_tools_are_offered_at_every_step(root):
    workspace = Workspace(root)

    tools = await workspace.tools(None)

    assert tools is await workspace.tools(None)
    assert [tool.name for tool in tools] == workspace.names == [*FILE_TOOLS, *(t.name for t in workspace.shell.tools)]
    assert [(tool.name, tool.effect, tool.labels, tool.spec.parameters["required"]) for tool in tools[:6]] == [
        ("read_file", "read", set(), ["path"]),
        ("write_file", "write", {"edits"}, ["path", "content"]),
        ("edit_file", "write", {"edits"}, ["path", "old", "new"]),
        ("apply_patch", "write", {"edits"}, ["patch"]),
        ("glob", "read", set(), ["pattern"]),
        ("grep", "read", set(), ["pattern"]),
    ]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"write": []}, ["read_file", "glob", "grep"]),
        ({"read": []}, ["write_file"]),
        ({"read": [], "write": []}, []),
        ({"read": ["in"], "write": ["out"]}, ["read_file", "write_file", "glob", "grep"]),
        ({"tools": ["grep", "edit_file"]}, ["edit_file", "grep"]),
        ({"tools": ["shell", "edit_file"], "write": []}, ["shell"]),
        ({"tools": ["shell", "write_file", "glob"], "sandbox": "read-only"}, ["glob", "shell"]),
    ],
)
async def test_only_wanted_tools_that_have_a_folder_to_work_in_are_offered(root, options, names):
    workspace = Workspace(root, **options)

    assert [tool.name for tool in await workspace.tools(None)] == names
    assert (workspace.shell is not None) == ("shell" in names)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"read": "docs"}, r"Write read=\['docs'\]"),
        ({"protect": "runs.db"}, "must be a list"),
        ({"tools": "grep"}, "must be a list"),
        ({"tools": ["find"]}, "no tool named 'find'. Choose from: read_file"),
        ({"sandbox": "none"}, "no sandbox named"),
        ({"write": True}, "list of paths"),
        ({"write": ["../other"]}, "outside"),
        ({"read": ["a.txt"]}, "is a file"),
        ({"path": "a.txt"}, "not a folder"),
        ({"path": "missing"}, "not a folder"),
    ],
)
def test_a_setting_that_makes_no_sense_is_a_usage_error(root, monkeypatch, options, message):
    monkeypatch.chdir(put(root / "a.txt").parent)

    with pytest.raises(UsageError, match=message):
        Workspace(**options)


@every_access
@pytest.mark.parametrize(
    "path", ["../work-2/a.txt", "{outside}/a.txt", "file", "folder/a.txt", "dangling", "loop/../file", "~/a.txt"]
)
async def test_a_path_that_leaves_the_workspace_is_refused_before_anyone_is_asked(root, access, path):
    outside = put(root.parent / "work-2/a.txt").parent
    links = {"file": outside / "a.txt", "folder": outside, "dangling": outside / "b.txt", "loop": "loop"}
    for name, target in links.items():
        (root / name).symlink_to(target)

    message = await failure(bind(Workspace(root), access, path.format(outside=outside)))

    assert f"You may {access} other files in the workspace" in message


@every_access
async def test_a_link_that_appears_while_a_call_waits_is_refused_when_it_runs(root, access):
    outside = put(root.parent / "a.txt")
    invocation = await bind(Workspace(root), access, "a.txt")
    (root / "a.txt").symlink_to(outside)

    assert "outside the allowed folders" in await failure(invocation.run(FakeWorkspaceContext()))
    assert outside.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("access", "folders"), [("read", "docs/"), ("write", "docs/new/, out/"), ("edit", "docs/new/")]
)
async def test_named_folders_confine_each_tool_and_the_refusal_names_them(root, access, folders):
    workspace = Workspace(root, read=["docs"], write=["out", "docs/new"])
    put(root / "docs/new/a.txt")

    assert await call(workspace, access, "docs/new/a.txt")
    assert f"other files in {folders}, by" in await failure(bind(workspace, access, "docs-2/a.txt"))


async def test_absolute_paths_inside_are_fine_even_when_the_workspace_is_a_link(root):
    put(root / "a.txt")
    (link := root.parent / "link").symlink_to(root)

    assert [await call(Workspace(link), "read", folder / "a.txt") for folder in (root, link)] == ["old", "old"]


@every_access
@pytest.mark.parametrize(
    "path", ["runs.db", "RUNS.DB", "runs.db-wal", "keys/a", "to-store", ".env", "app/.ENV.local", "to-env", ".env.ci"]
)
async def test_protected_files_and_secrets_are_neither_read_nor_written(root, access, path):
    for name, target in {"to-store": "runs.db", "to-env": ".env", ".env.ci": "settings"}.items():
        (root / name).symlink_to(target)

    message = await failure(bind(Workspace(root, protect=[root / "runs.db", "keys"]), access, path))

    assert "it is protected" in message or "secrets" in message


@pytest.mark.parametrize("path", [".git/HEAD", "lib/.GIT/hooks/x", "lib/.git", "tierline.toml", "a/Tierline.TOML"])
async def test_git_and_the_configuration_can_be_read_but_never_changed(root, path):
    put(root / path)

    assert await call(Workspace(root), "read", path) == "old"
    assert "may change" in await failure(bind(Workspace(root), "write", path))
    assert "may change" in await failure(bind(Workspace(root), "edit", path))


@pytest.mark.parametrize(
    "path", [".env.example", ".env.local.sample", ".gitignore", "runs.db.md", "a b/é.txt", "n" * 255]
)
async def test_names_that_only_look_special_are_ordinary(root, path):
    workspace = Workspace(root, protect=["runs.db"])

    await call(workspace, "write", path)

    assert await call(workspace, "read", path) == "new"


@every_access
@pytest.mark.parametrize(
    "path", ["a\0b", "a\nb", "n" * 300, "n" * 5000, "a.txt/b", "loop"], ids=lambda path: repr(path[:9])
)
async def test_an_impossible_path_is_a_tool_error_that_does_not_show_where_the_workspace_is(root, access, path):
    put(root / "a.txt")
    (root / "loop").symlink_to("loop")

    assert str(root) not in await failure(call(Workspace(root), access, path))


@pytest.mark.parametrize("data", [b"a\n\xc3\xa9\n", b"a\r\n\xc3\xa9\r\n", b"a\r\xc3\xa9\r", BOM + b"a\r\n\xc3\xa9\n"])
async def test_a_bom_and_line_endings_make_no_difference_to_what_is_read(root, data):
    assert await call(Workspace(root), "read", put(root / "a.txt", data)) == "a\né\n"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "utf-8-sig"])
async def test_a_file_with_a_byte_order_mark_reads_as_a_plain_one(root, encoding):
    assert await call(Workspace(root), "read", put(root / "a.txt", "a\r\né😀\r\n".encode(encoding))) == "a\né😀\n"


async def test_a_legacy_file_is_read_with_a_word_on_its_encoding(root):
    text = await call(Workspace(root), "read", put(root / "a.txt", b"caf\xe9 \x80\n"))

    assert text == "café €\n\n[This file is not UTF-8. It is shown as Windows-1252.]"


@pytest.mark.parametrize("access", ["read", "edit"])
@pytest.mark.parametrize("data", ["old".encode("utf-16-le"), "old".encode("utf-16")[:-1], b"\x7fELF\0\0old"])
async def test_a_binary_file_is_refused_with_the_cause_and_left_alone(root, access, data):
    file = put(root / "a.txt", data)

    assert "binary, or UTF-16 without" in await failure(call(Workspace(root), access, "a.txt"))
    assert file.read_bytes() == data


@pytest.mark.parametrize(
    ("lines", "text"),
    [
        ({"offset": 2, "limit": 2}, "b\x0cb\nc\n[Lines 2 to 3 of 4.]"),
        ({"offset": 4, "limit": 9}, "d\n[Lines 4 to 4 of 4.]"),
        ({"offset": -2}, "c\nd\n[Lines 3 to 4 of 4.]"),
        ({"offset": 0, "limit": 1}, "a\n[Lines 1 to 1 of 4.]"),
        ({"limit": 2000}, "a\nb\x0cb\nc\nd\n"),
    ],
)
async def test_a_range_gives_its_lines_and_says_where_they_lie(root, lines, text):
    assert await call(Workspace(root), "read", put(root / "a.txt", b"a\r\nb\x0cb\r\nc\r\nd\r\n"), **lines) == text


async def test_a_range_past_the_end_says_how_long_the_file_is(root):
    assert "only 2 lines" in await failure(call(Workspace(root), "read", put(root / "a.txt", b"a\nb"), offset=3))


@pytest.mark.parametrize(("data", "kind"), [(PNG, "image/png"), (b"%PDF-1.7\n%%EOF\n", "application/pdf")])
async def test_an_image_or_a_pdf_is_attached_for_the_model_to_look_at(root, data, kind):
    result = await call(Workspace(root), "read", put(root / "a", data))

    assert result == WithFiles(f"a ({kind}, {len(data)} bytes) is attached.", [data])


async def test_text_that_mentions_the_mark_of_a_pdf_is_text(root):
    assert await call(Workspace(root), "read", put(root / "a.py", b'MARK = "%PDF-"')) == 'MARK = "%PDF-"'


async def test_an_image_that_providers_would_refuse_is_not_attached(root):
    assert "smaller copy" in await failure(call(Workspace(root), "read", put(root / "a.png", PNG.ljust(4_000_000))))


async def test_a_file_may_reach_the_size_limit_but_not_pass_it(root):
    workspace, file = Workspace(root), put(root / "a.txt", b"old".ljust(MAX_TEXT))

    assert len(await call(workspace, "read", "a.txt")) == MAX_TEXT
    assert "10,000,000 bytes" in await failure(call(workspace, "edit", "a.txt", new="older"))
    os.truncate(file, MAX_TEXT + 1)
    assert "10,000,000 bytes" in await failure(call(workspace, "read", "a.txt"))


@every_access
async def test_a_pipe_is_refused_without_waiting_for_its_other_end(root, access):
    os.mkfifo(root / "pipe")

    assert "it is a pipe" in await failure(call(Workspace(root), access, "pipe"))


async def test_reading_a_folder_lists_what_may_be_read(root):
    for name in ("b.txt", "a/c.txt", ".env", "runs.db"):
        put(root / name)

    assert await call(Workspace(root, protect=["runs.db"]), "read", ".") == "a/\nb.txt"


async def test_a_long_listing_says_how_much_it_leaves_out(root):
    for number in range(205):
        put(root / f"{number:03}")

    assert (await call(Workspace(root), "read", ".")).splitlines()[-2:] == ["199", "(and 5 more)"]


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("docs/readme", "Did you mean docs/README.md?"),
        ("doc/README.md", "Did you mean docs?"),
        ("docs/plan", "docs/ holds: README.md"),
        ("env", "The workspace holds: docs/"),
    ],
)
async def test_the_error_for_a_missing_file_says_what_is_there(root, path, hint):
    put(root / "docs/README.md")
    put(root / ".env")

    assert await failure(call(Workspace(root), "read", path)) == f"Cannot read {path}: it does not exist. {hint}"


async def test_a_hint_never_lists_a_folder_that_may_not_be_read(root):
    put(root / "private.txt")

    assert "private" not in await failure(call(Workspace(root, read=["docs"]), "read", "docs/a.txt"))


async def test_a_write_makes_its_folders_and_stores_exactly_the_content(root):
    result = await call(Workspace(root), "write", "a/b/c.txt", content="é\r\nx\n ")

    assert result == "Wrote a/b/c.txt (7 bytes)."
    assert [(file.name, file.read_bytes()) for file in (root / "a/b").iterdir()] == [("c.txt", b"\xc3\xa9\r\nx\n ")]


@pytest.mark.parametrize("path", ["", ".", "new/"])
async def test_a_folder_cannot_be_written_as_a_file(root, path):
    assert "a folder" in await failure(call(Workspace(root), "write", path))


async def test_an_existing_file_keeps_its_mode_and_a_new_one_follows_the_umask(root):
    put(root / "run.sh").chmod(0o755)
    before = os.umask(0o027)
    try:
        for name in ("run.sh", "new.txt"):
            await call(Workspace(root), "write", name)
    finally:
        os.umask(before)

    assert {file.name: stat.S_IMODE(file.stat().st_mode) for file in root.iterdir()} == {
        "run.sh": 0o755,
        "new.txt": 0o640,
    }


@pytest.mark.parametrize("access", ["write", "edit"])
async def test_a_read_only_file_is_respected(root, access):
    (file := put(root / "a.txt")).chmod(0o444)

    assert "read-only" in await failure(call(Workspace(root), access, "a.txt"))
    assert file.read_bytes() == b"old"


@pytest.mark.parametrize("access", ["write", "edit"])
async def test_a_change_goes_through_a_link_and_leaves_it_a_link(root, access):
    (root / "link").symlink_to(file := put(root / "a.txt"))

    await call(Workspace(root), access, "link")

    assert ((root / "link").is_symlink(), file.read_bytes()) == (True, b"new")


async def test_a_write_that_fails_halfway_leaves_the_old_file_and_nothing_else(root, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    put(root / "a.txt")
    monkeypatch.setattr(os, "fsync", full)

    assert "Cannot write a.txt: No space left on device" in await failure(call(Workspace(root), "write", "a.txt"))
    assert [(file.name, file.read_bytes()) for file in root.iterdir()] == [("a.txt", b"old")]
