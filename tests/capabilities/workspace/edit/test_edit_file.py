import asyncio
import codecs

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.workspace_tools import FakeWorkspaceContext, bound, contents, failure, fill, put, use
from tierline import Agent
from tierline.capabilities.workspace import FileChange, Workspace, disk
from tierline.capabilities.workspace.edit.write_plan import replace_text
from tierline.testing import Scripted, call

BOM = codecs.BOM_UTF8
# The mark, the encoding, what may be in the file around the edit, and what the edit may write.
STYLES = [
    (b"", "utf-8", "aé日😀\t", "bß語"),
    (BOM, "utf-8", "aé日\udcff", "bß語"),
    (codecs.BOM_UTF16_LE, "utf-16-le", "aé\u0a0d😀", "bß😀"),
    (codecs.BOM_UTF16_BE, "utf-16-be", "aé\u0d0a😀", "bß😀"),
    (codecs.BOM_UTF32_LE, "utf-32-le", "aé😀", "bß😀"),
    (b"", "latin-1", "aé\x81\x85ÿ", "b "),
    (b"", "shift_jis", "a日表ソ", "b "),
    (b"", "gbk", "a联通", "b "),
    (b"", "cp1251", "aяЖ", "b "),
]


@settings(max_examples=200)
@given(st.data(), st.sampled_from(STYLES))
@pytest.mark.slow
def test_any_edit_leaves_all_other_bytes_alone(data, style):
    mark, encoding, around, written = style
    head, tail = (data.draw(st.text(st.sampled_from(around + "\r\n"), max_size=12)) for _ in range(2))
    old, new = (data.draw(st.text(written, max_size=5)) for _ in range(2))

    def saved(middle):
        return mark + f"{head}{middle}{tail}".encode(encoding, "surrogateescape")

    assert replace_text(saved(f"<{old}>"), f"<{old}>", new) == saved(new)


lines = st.text("aé \n", max_size=6)


@given(lines, lines, lines, lines, st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(STYLES[:6]))
def test_an_edit_of_several_lines_is_the_same_in_every_style_of_file(head, old, new, tail, ending, style):
    def saved(middle):
        return style[0] + f"fïrst\n{head}{middle}{tail}".replace("\n", ending).encode(style[1])

    text = f"fïrst\n{head}{old}{tail}"
    assume(old != new and text.find(old) == text.rfind(old))

    assert replace_text(saved(old), old, new) == saved(new)


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"foo\r\nbar\r\n", "foo", "FOO", b"FOO\r\nbar\r\n"),
        (b"foo\r\nbar\r\n", "foo\nbar", "1\n2\n3", b"1\r\n2\r\n3\r\n"),
        (b"foo\r\nbar\r\n", "foo\r\n", "", b"bar\r\n"),
        (b"foo\r\nbar", "bar", "bar\nbaz", b"foo\r\nbar\r\nbaz"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "a\nB\nc\nd", b"a\r\nB\nc\r\nd\n"),
        (BOM + b"foo \xc3\xa9", "foo", "\\1", BOM + b"\\1 \xc3\xa9"),
        (b"x = 1;\n// caf\xe9\n", "1", "2", b"x = 2;\n// caf\xe9\n"),
        (b"caf\xe9\n", "café", "thé €", b"th\xe9 \x80\n"),
        (b"\xc3\xa9\xc3\xa9 \xe9 x", "x", "日", b"\xc3\xa9\xc3\xa9 \xe9 \xe6\x97\xa5"),
    ],
)
async def test_an_edit_changes_only_the_bytes_that_it_names(root, before, old, new, after):
    file = put(root / "a.txt", before)

    result = await use(Workspace(root), "edit_file", path="a.txt", old=old, new=new)

    assert (result, file.read_bytes()) == ("Edited and saved a.txt.", after)


async def test_every_match_is_replaced_on_request(root):
    file = put(root / "a.txt", b"x\r\nx\nxx")

    await use(Workspace(root), "edit_file", path="a.txt", old="x", new="y\nz", replace_all=True)

    assert file.read_bytes() == b"y\r\nz\r\ny\nz\ny\r\nzy\r\nz"


SOURCE = b"def total(items):\n\treturn sum(items)\n\nzzz\n# caf\xe9\n"


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("nothing like it", "x", "not in it. Read the file"),
        ("total(items):\n    return", "x", "other spaces"),
        ("def total(items):\n\treturn sum(item)", "x", "lines 1 to 3:\ndef total(items):\n\treturn sum(items)\n"),
        ("return sum(values)", "x", "lines 1 to 3:\ndef total(items):\n\treturn sum(items)\n"),
        ("return len(items)", "return sum(items)", "may have been made"),
        ("items", "x", "lines 1 and 2"),
        ("zz", "x", "more than once"),
        ("", "x", "is empty"),
        ("def", "def", "are the same"),
        ("zzz", "日", "'日' cannot be written"),
    ],
)
async def test_an_edit_that_cannot_be_made_changes_nothing_and_says_what_would_help(root, old, new, advice):
    file = put(root / "a.txt", SOURCE)

    assert advice in await failure(use(Workspace(root), "edit_file", path="a.txt", old=old, new=new))
    assert file.read_bytes() == SOURCE


async def test_parallel_edits_of_one_file_all_land_whatever_they_call_it(root):
    file = put(root / "a.txt", "".join(f"<{n}>\n" for n in range(20)))
    (root / "link").symlink_to(file)
    edits = [
        await bound(Workspace(root), "edit_file", path=("a.txt", "link")[n % 2], old=f"<{n}>", new=f"{n}")
        if n % 3
        else await bound(Workspace(root), "apply_patch", patch=f"--- a.txt\n+++ a.txt\n@@\n-<{n}>\n+{n}")
        for n in range(20)
    ]
    shared = FakeWorkspaceContext()

    results = await asyncio.gather(*(edit.run(shared) for edit in edits))

    assert [result for result in results if "Other changes" in result] == []
    assert file.read_text() == "".join(f"{n}\n" for n in range(20))


def test_a_change_by_another_program_in_the_middle_of_a_write_is_kept(root):
    file = put(root / "a.txt", b"theirs")

    with pytest.raises(disk.FileWriteError):
        disk.commit({file: disk.FileWrite(b"as it was read", b"ours")})

    assert contents(root) == {"a.txt": b"theirs"}


async def results(agent):
    await agent.run("Go on", session="s")
    return [event.value for event in await agent.session("s").events() if event.type == "tool.finished"]


async def test_a_file_that_changed_since_it_was_read_must_be_read_again_even_after_a_restart(root, tmp_path):
    file = put(root / "a.txt")
    read, write = call("read_file", path="a.txt"), call("write_file", path="a.txt", content="ours")
    script = (read, "Read.", write, "Refused.", read, write, call("write_file", path="a.txt", content="again"), "Done.")

    def restarted():
        return Agent(Scripted(*script), tools=[Workspace(root)], store=tmp_path / "runs.db")

    await results(restarted())
    file.write_text("theirs")

    assert "changed since you read it" in (await results(restarted()))[-1]
    assert (await results(restarted()))[-3:] == ["theirs", "Wrote a.txt (4 bytes).", "Wrote a.txt (5 bytes)."]


async def test_what_a_subagent_wrote_is_news_to_its_caller(root):
    file, workspace = put(root / "a.txt"), Workspace(root)
    inner = Agent(Scripted(call("write_file", path="a.txt", content="inner"), "Done."), name="inner", tools=[workspace])
    script = (call("read_file", path="a.txt"), call("inner", task="Go"), call("write_file", path="a.txt", content="x"))

    last = (await results(Agent(Scripted(*script, "Done."), tools=[workspace, inner], store=":memory:")))[-1]

    assert ("changed since you read it" in last, file.read_text()) == (True, "inner")


async def test_an_edit_keeps_another_change_and_does_not_count_as_having_read_it(root):
    file, workspace, ctx = put(root / "a.txt", "one\n"), Workspace(root), FakeWorkspaceContext()
    await use(workspace, "read_file", ctx, path="a.txt")
    file.write_text("one\ntheirs\n")

    assert "since you read it" in await use(workspace, "edit_file", ctx, path="a.txt", old="one", new="two")
    assert "would be lost" in await failure(use(workspace, "write_file", ctx, path="a.txt", content="two\n"))
    assert "would be lost" in await failure(use(workspace, "apply_patch", ctx, patch="*** Delete File: a.txt"))
    assert file.read_text() == "two\ntheirs\n"


async def test_a_file_takes_one_short_value_and_reading_it_again_records_nothing(root):
    fill(root, {"a.txt": "x" * 5000, "b.txt": "y"})
    script = [call("read_file", path=name) for name in ("a.txt", "b.txt", "./a.txt")]
    agent = Agent(Scripted(*script, "Done."), tools=[Workspace(root)], store=":memory:")

    await agent.run("Read", session="s")

    events = await agent.session("s").events()
    assert [len(event.value) for event in events if event.type == "value.recorded"] == [20, 20]


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("latin-1", "\n")])
async def test_a_file_is_rewritten_in_its_own_style_whether_or_not_it_was_read(root, encoding, ending):
    fill(root, dict.fromkeys("ab", f"é{ending}".encode(encoding)))
    workspace, ctx = Workspace(root), FakeWorkspaceContext()
    await use(workspace, "read_file", ctx, path="a")

    for name in "ab":
        await use(workspace, "write_file", ctx, path=name, content="ü\n")

    assert contents(root) == dict.fromkeys("ab", f"ü{ending}".encode(encoding))


@pytest.mark.parametrize(
    ("tool", "arguments", "changes"),
    [
        ("write_file", {"path": "n/b", "content": "x"}, [FileChange("n/b", None, "x")]),
        ("edit_file", {"path": "a", "old": "one", "new": "two"}, [FileChange("a", "one\n", "two\n")]),
        (
            "apply_patch",
            {"patch": "*** Update File: a\n*** Move to: b"},
            [FileChange("a", "one\n", None), FileChange("b", None, "one\n")],
        ),
        ("edit_file", {"path": "a", "old": "three", "new": "two"}, []),
        ("write_file", {"path": ".env", "content": "x"}, []),
        ("write_file", {"path": 3}, []),
        ("write_file", {"path": "a", "content": "\ud800"}, []),
        ("read_file", {"path": "a"}, []),
        ("order", {}, []),
    ],
)
def test_a_preview_shows_what_a_call_would_do_and_does_nothing(root, tool, arguments, changes):
    put(root / "a", b"one\r\n")

    assert Workspace(root).preview(tool, arguments) == changes
    assert [(file.name, file.read_bytes()) for file in root.iterdir()] == [("a", b"one\r\n")]
