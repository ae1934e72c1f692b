import asyncio
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.postgres import sql
from tierline import Knowledge, ModelError, TierlineError
from tierline.capabilities.knowledge import source_files
from tierline.capabilities.knowledge.indexer import IndexReport

only_sqlite = pytest.mark.parametrize("index", ["sqlite"], indirect=True)


def stored(index):
    if isinstance(index, str):
        tables = "tierline_knowledge_1.documents d FULL JOIN tierline_knowledge_1.chunks ON d.id = document"
        return str(sql(index, f"SELECT source, place, text, words FROM {tables}")).encode()
    return b"".join(file.read_bytes() for file in index.parent.glob("index.db*"))


async def sources(knowledge, query):
    return [passage.source for passage in await knowledge.search(query)]


async def test_only_what_changed_is_embedded_again(knowledge, write, folder, embedder):
    write({"a.md": "# One\napples\n# Two\npears", "b.txt": "bolts", "sub/c.txt": "cables", "same.txt": "sand"})
    assert await knowledge().index() == IndexReport(added=["a.md", "b.txt", "same.txt", "sub/c.txt"])

    write({"a.md": "# One\napples\n# Two\nplums", "d.txt": "drills", "same.txt": "sand"})
    (folder / "b.txt").unlink()
    embedder.seen.clear()

    assert await knowledge().index() == IndexReport(added=["d.txt"], changed=["a.md"], removed=["b.txt"])
    assert embedder.seen == ["length", "a Two\nplums", "d \ndrills"]
    assert [await sources(knowledge(), word) for word in ("pears", "bolts", "plums")] == [[], [], ["a.md"]]


async def test_a_settled_file_is_not_opened_until_it_changes(knowledge, write, folder, monkeypatch):
    monkeypatch.setattr(source_files, "SETTLE_SECONDS", -1)
    write({"a.txt": "apples"})
    await knowledge().index()
    with monkeypatch.context() as patch:
        patch.setattr(source_files, "MAX_BYTES", 0)  # Opening it would now be a problem.
        assert await knowledge().index() == IndexReport()

    before = (folder / "a.txt").stat()
    write({"new.txt": "grapes"})
    (folder / "new.txt").replace(folder / "a.txt")
    os.utime(folder / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert await knowledge().index() == IndexReport(changed=["a.txt"])


async def test_progress_counts_files_and_parts_of_a_long_one(knowledge, write):
    write({"a.txt": "apples", "b.md": "".join(f"# Part {n}\ntext\n" for n in range(128))})
    told = []
    for _ in range(2):
        await knowledge().index(lambda *step: told.append(step))
    assert told == [("a.txt", 0, 2), ("a.txt", 1, 2), ("b.md", 1, 2), ("b.md", 1.5, 2), ("b.md", 2, 2)]


async def test_a_bad_file_is_reported_until_it_is_mended_and_costs_only_itself(knowledge, write, monkeypatch):
    monkeypatch.setattr(source_files, "MAX_BYTES", 20)
    write({"a.txt": "apples", "b.txt": "bolts"})
    await knowledge().index()
    write({"a.txt": b"apples\ncaf\xe9", "big.txt": "x" * 21, "empty.pdf": ""})
    problems = {
        "a.txt": "line 2 is not UTF-8. Save it as UTF-8.",
        "big.txt": "it has 21 bytes, and the limit is 20. Split it.",
    }

    assert [(await knowledge().index()).problems for _ in range(2)] == [problems, problems]
    assert await sources(knowledge(), "apples bolts") == ["b.txt"]

    write({"a.txt": "apples"})
    assert (await knowledge().index()).added == ["a.txt"]


async def test_hidden_and_secret_files_and_links_are_left_out(knowledge, write, folder, tmp_path, embedder):
    hidden = [".env", ".git/notes.txt", "~$draft.docx", "credentials.json", "Chrome Passwords.csv", "secrets/a.txt"]
    others = ["token.json", "secrets.prod.json", "node_modules/a.md", "drafts/a.md", "photo.png"]
    write(dict.fromkeys([*hidden, *others], "swordfish") | {"password-policy.md": "long ones", "auth/tokens.md": "jwt"})
    write({"deploy.txt": "swordfish\n-----BEGIN " + "PRIVATE KEY-----\n" + "A" * 64})
    (tmp_path / "outside.txt").write_text("swordfish")
    for name, target in {"out.txt": "../outside.txt", "up": "..", "env.txt": ".env", "loop.txt": "loop.txt"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe.txt")

    report = await knowledge(exclude=["drafts/"]).index()

    assert (report.added, list(report.problems)) == (["password-policy.md", "auth/tokens.md"], ["deploy.txt"])
    assert (report.skipped["out.txt"], report.skipped["credentials.json"]) == ("a link", "named as a secret")
    assert "swordfish" not in str(embedder.seen)


async def test_a_name_that_is_not_utf8_is_indexed(knowledge, write):
    write({"caf\udce9.txt": "apples"})
    assert await sources(knowledge(), "apples") == ["caf?.txt"]


async def test_masking_comes_before_the_store_and_the_embedder_and_erases_the_old_index(
    knowledge, write, embedder, index
):
    write({"from zelda@example.com.md": "# zelda@example.com\nRefunds: zelda@example.com or +44 20 7946 0958"})
    plain = knowledge(refresh=False)
    await plain.index()
    assert b"zelda" in stored(index)
    embedder.seen.clear()

    (found,) = await knowledge(mask=True).search("refunds zelda@example.com")

    assert (found.source, found.place, found.text) == ("from [email]", "[email]", "Refunds: [email] or [phone]")
    kept = stored(index) + str(embedder.seen).encode()
    assert (b"zelda" in kept, b"7946" in kept) == (False, False)
    with pytest.raises(TierlineError, match="Call index"):
        await plain.search("refunds")


@pytest.mark.parametrize("change", [{"name": "other"}, {"width": 64}])
async def test_another_embedder_makes_the_index_again(knowledge, write, embedder, change):
    write({"a.txt": "apples"})
    await knowledge().index()
    assert (await knowledge(embedder=type(embedder)(**change)).index()).added == ["a.txt"]


async def test_indexing_goes_on_from_where_the_embedder_failed(knowledge, write, embedder):
    class Failing(type(embedder)):
        async def embed(self, texts):
            if "bolts" in texts[0]:
                raise ModelError("Down.")
            return await super().embed(texts)

    write({"a.txt": "apples", "b.txt": "bolts"})
    with pytest.raises(ModelError):
        await knowledge(embedder=Failing()).index()
    assert await knowledge().index() == IndexReport(added=["b.txt"])


async def test_searches_at_once_index_once_and_two_objects_share_a_file(knowledge, write, embedder):
    write({"a.txt": "apples"})
    one, other = knowledge(), knowledge()
    assert await asyncio.gather(*(sources(one, "apples") for _ in range(3))) == [["a.txt"]] * 3
    assert embedder.seen.count("a \napples") == 1

    write({"b.txt": "bolts"})
    assert await asyncio.gather(sources(one, "bolts"), sources(other, "bolts")) == [["b.txt"]] * 2


async def test_a_folder_that_vanishes_is_an_error_and_keeps_its_index(knowledge, write, folder):
    write({"a.txt": "apples"})
    await (found := knowledge()).index()
    folder.rename(folder.with_name("away"))
    with pytest.raises(TierlineError, match="cannot be read"):
        await found.index()
    folder.with_name("away").rename(folder)
    assert await found.index() == IndexReport()


async def test_the_index_is_private_in_the_cache_and_may_be_deleted(folder, write, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write({"a.txt": "apples"})
    await (found := Knowledge(folder, embedder=None)).index()
    (file,) = (tmp_path / "cache/tierline/knowledge").iterdir()
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)

    shutil.rmtree(tmp_path / "cache")
    assert await sources(found, "apple") == ["a.txt"]


@only_sqlite
async def test_an_index_of_another_version_is_made_again(knowledge, write, tmp_path):
    write({"a.txt": "apples"})
    await knowledge().index()
    with closing(sqlite3.connect(tmp_path / "index.db")) as db:
        db.execute("PRAGMA user_version = 99")
    assert await knowledge().index() == IndexReport(added=["a.txt"])


@only_sqlite
async def test_a_file_that_is_not_an_index_is_left_alone(knowledge, tmp_path):
    with closing(sqlite3.connect(tmp_path / "index.db")) as db:
        db.execute("CREATE TABLE documents (a)")
    (tmp_path / "notes").write_text("Not a database. " * 20)
    for name, message in {"index.db": "not a knowledge index", "notes": "cannot be used"}.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(TierlineError, match=message):
            await knowledge(store=tmp_path / name).index()
        assert (tmp_path / name).read_bytes() == before


@pytest.mark.slow
def test_importing_tierline_loads_no_extra():
    code = "import sys, tierline; print({'numpy', 'fastembed', 'pypdf', 'docx', 'markdownify', 'bs4'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
