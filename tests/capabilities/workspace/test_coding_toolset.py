"""The file tools as the coding agent's model has them, in real runs."""

import random
import re

import pytest

from tests.support.tool_runs import run_calls
from tests.support.workspace_tools import FakeWorkspaceContext, bound, contents, failure, fill, put, use
from tierline import Agent, Context, File, Policy, Workspace, workflow
from tierline.capabilities.workspace import numbered_lines
from tierline.capabilities.workspace.coding_toolset import CheckedWorkspace, CodingWorkspace
from tierline.capabilities.workspace.toolset import FILE_TOOLS
from tierline.core.limits import MAX_RESULT_CHARS
from tierline.testing import Scripted, call

TWENTY = "".join(f"line {number}\n" for number in range(1, 21))
READ = call("read_file", path="a.py")
OVERWRITE = call("write_file", path="a.py", content="new\n")
UNREAD = (
    "Cannot write a.py: it exists already, and you have not read it, so its content would be lost. "
    "Read it first, or choose another name."
)


@pytest.fixture
def workspace(root):
    return CodingWorkspace(root, tools=FILE_TOOLS)


def envelope(*lines):
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch"])


def test_the_tools_keep_the_plain_names_and_parameters(root):
    plain, checked, coding = (
        [tool.spec for tool in kind(root, tools=FILE_TOOLS, write=["docs"]).offered]
        for kind in (Workspace, CheckedWorkspace, CodingWorkspace)
    )

    assert checked == plain
    assert [(spec.name, spec.parameters) for spec in coding] == [(spec.name, spec.parameters) for spec in plain]
    assert coding[1].description == "Create a text file, or replace one that you have read. Only in docs/"


@pytest.mark.parametrize(
    ("data", "arguments", "shown"),
    [
        (b"\xef\xbb\xbfa\r\n\r\n\tb\x0cc", {}, "1\ta\n2\t\n3\t\tb\x0cc\n[Lines 1 to 3 of 3.]"),
        (TWENTY, {"offset": 9, "limit": 2}, "9\tline 9\n10\tline 10\n[Lines 9 to 10 of 20. To go on, use offset=11.]"),
        (TWENTY, {"offset": -1}, "20\tline 20\n[Lines 20 to 20 of 20.]"),
        (b"", {}, "[The file is empty.]"),
        (b"caf\xe9\n", {}, "1\tcafé\n[Lines 1 to 1 of 1.]\n[This file is not UTF-8. It is shown as Windows-1252.]"),
    ],
)
async def test_a_read_gives_numbered_lines_and_their_range(root, workspace, data, arguments, shown):
    put(root / "a.py", data)

    assert await run_calls([workspace], call("read_file", path="a.py", **arguments)) == [("ok", shown)]


@pytest.mark.parametrize("window", [None, 8000])
async def test_following_the_offsets_reads_a_large_file_whole_and_no_page_is_cut(root, workspace, window):
    lines = [f"value_{number} = {'word ' * (number % 17)}" for number in range(1500)]
    put(root / "a.py", "\n".join(lines))
    pages = []

    def read_on(messages):
        pages.extend(message.text for message in messages[-1:] if message.text.endswith("]"))
        if not pages:
            return READ
        offset = re.search(r"use offset=(\d+)\.\]$", pages[-1])
        return call("read_file", path="a.py", offset=int(offset[1])) if offset else "Done."

    model = Scripted(*[read_on] * 40)
    model.window = window
    await Agent(model, tools=[workspace], store=":memory:").run("Go")

    assert [row for page in pages for row in page.split("\n")[:-1]] == [f"{n}\t{x}" for n, x in enumerate(lines, 1)]
    assert max(map(len, pages)) < (window or MAX_RESULT_CHARS)


async def test_a_page_that_a_compaction_has_shortened_comes_back_with_one_read_more(root, workspace):
    put(root / "a.py", "".join(f"value_{number} = {number}\n" for number in range(3000)))
    reads = [call("read_file", path="a.py", offset=offset) for offset in range(1, 3000, 200)]
    first_page = []

    def read_again(messages):
        first_page.append(messages[2].text)
        found = re.search(r"read_more with id=(\d+), offset=(\d+)", messages[2].text)
        return call("read_more", id=int(found[1]), offset=int(found[2]))

    model = Scripted(*reads, read_again, lambda messages: messages[-1].text)
    model.window = 12_000
    rest = (await Agent(model, tools=[workspace], store=":memory:").run("Go")).output

    *rows, footer, _, end = (first_page[0].rpartition("\n[")[0] + rest).split("\n")
    assert rows == [f"{number + 1}\tvalue_{number} = {number}" for number in range(len(rows))]
    assert (footer, end) == (f"[Lines 1 to {len(rows)} of 3000. To go on, use offset={len(rows) + 1}.]", "[End.]")


async def test_a_long_line_is_cut_with_a_mark_and_gets_the_whole_page_when_read_alone(root, workspace):
    put(root / "a.py", f"{'x' * 2500}\n{'y' * 90_000}\n")
    alone = [call("read_file", path="a.py", offset=number, limit=1) for number in (1, 2)]

    assert [value for _, value in await run_calls([workspace], READ, *alone)] == [
        f"1\t{'x' * 2000}[… 500 more characters]\n2\t{'y' * 2000}[… 88,000 more characters]\n"
        "[Lines 1 to 2 of 2. For more of a line that is cut, read it with limit=1.]",
        f"1\t{'x' * 2500}\n[Lines 1 to 1 of 2. To go on, use offset=2.]",
        f"2\t{'y' * 28_000}[… 62,000 more characters]\n[Lines 2 to 2 of 2.]",
    ]


async def test_an_edit_shows_its_lines_with_some_around_them(root, workspace):
    put(root / "a.py", TWENTY.replace("\n", "\r\n"))

    [(_, shown)] = await run_calls([workspace], call("edit_file", path="a.py", old="line 5\n", new="five\nsix\n"))

    assert shown.split("\n") == [
        "Edited a.py.",
        *("2\tline 2", "3\tline 3", "4\tline 4"),
        *("-5\tline 5", "+5\tfive", "+6\tsix"),
        *("7\tline 6", "8\tline 7", "9\tline 8"),
    ]


async def test_replace_all_is_counted_and_distant_places_are_parted(root, workspace):
    put(root / "a.py", TWENTY)

    [(_, shown)] = await run_calls([workspace], call("edit_file", path="a.py", old="e 2", new="e 0", replace_all=True))

    assert shown.split("\n") == [
        "Edited a.py (2 replacements).",
        *("1\tline 1", "-2\tline 2", "+2\tline 0", "3\tline 3", "4\tline 4", "5\tline 5"),
        "...",
        *("17\tline 17", "18\tline 18", "19\tline 19", "-20\tline 20", "+20\tline 00"),
    ]


async def test_a_change_far_into_a_long_line_is_shown(root, workspace):
    put(root / "a.py", f"{'x' * 900} old\n")

    [(_, shown)] = await run_calls([workspace], call("edit_file", path="a.py", old="old", new="new"))

    assert shown == f"Edited a.py.\n-1\t…{'x' * 49} old\n+1\t…{'x' * 49} new"


async def test_the_result_of_a_huge_edit_is_bounded(root, workspace):
    put(root / "a.py", "".join(f"old {number} {'x' * 300}\nkept {number}\n" for number in range(10_000)))

    [(_, shown)] = await run_calls([workspace], call("edit_file", path="a.py", old="old", new="new", replace_all=True))

    first, *rows, last = shown.split("\n")
    assert (first, last) == ("Edited a.py (10,000 replacements).", "[More lines changed than are shown.]")
    assert len(rows) == numbered_lines.MAX_CHANGE_ROWS
    assert len(shown) < MAX_RESULT_CHARS


def test_the_rows_of_any_change_turn_the_old_text_into_the_new(monkeypatch):
    monkeypatch.setattr(numbered_lines, "COMPARED_LINES", 4)
    chance = random.Random(1)
    for _ in range(500):
        old = chance.choices("abcdef", k=chance.randrange(30))
        new = [line for kept in old for line in chance.choices([[kept], [], [kept, "a"], ["g"]], [15, 1, 1, 1])[0]]

        rows = numbered_lines.format_changes([("a", "\n".join(old), "\n".join(new))], with_names=False)

        parsed = [re.fullmatch(r"([-+]?)(\d+)\t(.)", row).groups() for row in rows if row != "..."]
        assert all((old if mark == "-" else new)[int(number) - 1] == line for mark, number, line in parsed)
        assert len(set(parsed)) == len(parsed)
        rest = {
            sign: [line for number, line in enumerate(lines, 1) if (sign, str(number), line) not in parsed]
            for sign, lines in (("-", old), ("+", new))
        }
        assert rest["-"] == rest["+"]


async def test_a_patch_shows_the_lines_of_the_files_that_it_changed_or_moved(root, workspace):
    fill(root, {"a.py": "a\n", "b.py": "b\n", "c.py": "c\n"})
    patch = envelope(
        *("*** Update File: a.py", "-a", "+A"),
        *("*** Update File: b.py", "*** Move to: moved.py", " b", "+B"),
        *("*** Delete File: c.py", "*** Add File: d.py", "+d"),
    )

    [(_, shown)] = await run_calls([workspace], call("apply_patch", patch=patch))

    assert shown.split("\n") == [
        "Applied the patch: changed a.py, deleted b.py, added moved.py, deleted c.py, added d.py.",
        *("a.py:", "-1\ta", "+1\tA"),
        *("moved.py:", "1\tb", "+2\tB"),
    ]


@pytest.mark.parametrize(
    ("edit", "is_told"),
    [
        (call("edit_file", path="a.py", old="3\tline 3", new="x"), True),
        (call("edit_file", path="a.py", old="line 3\n     4\tline 4\n", new="x"), True),
        (call("apply_patch", patch=envelope("*** Update File: a.py", " 3\tline 3", "-4\tline 4")), True),
        (call("edit_file", path="a.py", old="\tline 3", new="x"), False),
        (call("edit_file", path="a.py", old="42", new="x"), False),
    ],
)
async def test_an_edit_that_quotes_line_numbers_is_told_so(root, workspace, edit, is_told):
    put(root / "a.py", TWENTY)

    [(outcome, error)] = await run_calls([workspace], edit)

    assert (outcome, "copied line numbers" in error) == ("error", is_told)


async def test_an_unread_file_is_not_overwritten_until_it_is_read(root, workspace):
    put(root / "a.py", "precious\n")

    ended = await run_calls([workspace], OVERWRITE, READ, OVERWRITE)

    assert ended == [("error", UNREAD), ("ok", "1\tprecious\n[Lines 1 to 1 of 1.]"), ("ok", "Wrote a.py (4 bytes).")]


@pytest.mark.parametrize(
    ("files", "options", "before"),
    [
        ({}, {}, [call("write_file", path="a.py", content="first")]),
        ({"a.py": ""}, {}, []),
        ({"a.py": "new\n"}, {}, []),
        ({"a.py": b"\0"}, {}, [READ]),
        ({"a.py": "old"}, {"read": []}, []),
        ({"a.py": "old"}, {"tools": ["write_file"]}, []),
    ],
)
async def test_a_write_needs_no_read_that_could_show_nothing(root, files, options, before):
    fill(root, files)

    await run_calls([CodingWorkspace(root, **{"tools": FILE_TOOLS, **options})], *before, OVERWRITE)

    assert contents(root) == {"a.py": b"new\n"}


async def test_a_read_counts_in_a_later_process_but_not_in_another_conversation(root, tmp_path):
    put(root / "a.py", "precious\n")

    async def run(session, step):
        tools = [CodingWorkspace(root, tools=FILE_TOOLS)]
        await Agent(Scripted(*step), tools=tools, store=tmp_path / "runs.db").session(session).run("Go")
        return (root / "a.py").read_text()

    await run("one", [READ, "Done."])
    assert await run("two", [OVERWRITE, "Done."]) == "precious\n"
    assert await run("one", [READ, "Done.", OVERWRITE, "Done."]) == "new\n"


@pytest.mark.parametrize(
    ("goal", "files", "after"),
    [
        ('Redo @a.py\n<file path="a.py">\none\ntwo\n</file>', [], "new\n"),
        ("Redo @a.py", [File("one\r\ntwo\r\n", "a.txt")], "new\n"),
        ('Redo @a.py:1\n<file path="a.py">\none\n</file>', [], "one\ntwo\n"),
        ("Write one\ntwo", [], "one\ntwo\n"),
    ],
)
async def test_a_file_that_the_user_sent_whole_counts_as_read(root, workspace, goal, files, after):
    put(root / "a.py", "one\r\ntwo\r\n")

    await Agent(Scripted(OVERWRITE, "Done."), tools=[workspace], store=":memory:").run(goal, files=files)

    assert (root / "a.py").read_text() == after


@pytest.mark.parametrize(("automatic", "after"), [(False, "new\n"), (True, "precious\n")])
async def test_a_write_that_waited_under_the_plain_tools_goes_on_if_a_person_approves(root, tmp_path, automatic, after):
    put(root / "a.py", "precious\n")

    def session(kind):
        options = {"policy": Policy(writes="ask"), "store": tmp_path / "runs.db"}
        return Agent(Scripted(OVERWRITE, "Done."), tools=[kind(root, tools=FILE_TOOLS)], **options).session("one")

    await session(Workspace).run("Go")
    await session(CodingWorkspace).answer("q1", approve=True, automatic=automatic)
    await session(CodingWorkspace).resume()

    assert (root / "a.py").read_text() == after


async def test_a_workflow_gets_the_plain_results(root, workspace):
    fill(root, {"a.py": "one\n", "b.py": "unread\n"})

    @workflow
    async def copy(ctx: Context) -> str:
        await ctx.call("write", "write_file", path="b.py", content=await ctx.call("read", "read_file", path="a.py"))
        return await ctx.call("edit", "edit_file", path="b.py", old="one", new="one two")

    assert (await run_calls([workspace, copy], call("copy")))[-1] == ("ok", "Edited and saved b.py.")
    assert (root / "b.py").read_text() == "one two\n"


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("edit_file", {"path": "a.py", "old": "absent", "new": "x"}),
        ("edit_file", {"path": "a.py", "old": "line", "new": "x"}),
        ("edit_file", {"path": "missing.py", "old": "a", "new": "x"}),
        ("edit_file", {"path": "locked.py", "old": "old", "new": "x"}),
        ("write_file", {"path": "a.py/b.py", "content": "x"}),
        ("apply_patch", {"patch": envelope("*** Add File: b.py", "+b", "*** Add File: a.py", "+a")}),
    ],
)
async def test_the_check_raises_the_error_of_the_call(root, tool, arguments):
    put(root / "a.py", TWENTY)
    put(root / "locked.py").chmod(0o444)
    checked = await bound(CheckedWorkspace(root), tool, **arguments)

    error = await failure(checked.check(FakeWorkspaceContext()))

    assert error == await failure(use(Workspace(root), tool, **arguments))


async def test_the_check_of_a_good_call_leaves_no_trace(root):
    ctx = FakeWorkspaceContext()

    await (await bound(CheckedWorkspace(root), "write_file", path="new/a.py", content="x")).check(ctx)

    assert (list(root.iterdir()), ctx.values) == ([], {})
