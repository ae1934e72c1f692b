import asyncio
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tierline import Embedder
from tierline.core.errors import UsageError
from tierline.foundation.search.embeddings import local
from tierline.foundation.system.dirs import user_cache_dir

FOLDER = "embeddings/Xenova--all-MiniLM-L6-v2"
SCRIPT = """
import asyncio, tierline
try:
    print(len(asyncio.run(tierline.Embedder().embed(["cat"]))[0]))
except tierline.ModelError as error:
    print(error.kind, error)
"""


def in_a_new_process(**env):
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def similarity(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


@pytest.fixture
def no_hub():
    """The address of a hub that refuses every connection."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastembed", None)
    with pytest.raises(UsageError, match=r"install.*tierline\[embeddings\]"):
        Embedder()


async def test_an_unknown_model_is_refused_with_the_nearest_name():
    with pytest.raises(UsageError, match=r"Did you mean local:BAAI/bge-small-en-v1\.5\?"):
        await Embedder("local:BAAI/bge-smal-en-v1.5").embed(["cat"])


@pytest.mark.slow
def test_a_first_use_with_no_network_says_so(tmp_path, no_hub):
    done = in_a_new_process(XDG_CACHE_HOME=str(tmp_path), HF_ENDPOINT=no_hub)
    assert re.fullmatch(r"transport \S+ could not be downloaded .* The first use needs the network.*\n", done.stdout)
    assert done.stderr == ""


@pytest.mark.slow
def test_a_cache_that_cannot_be_made_names_the_variable_that_moves_it(tmp_path, no_hub):
    (tmp_path / "file").touch()
    assert "Set XDG_CACHE_HOME" in in_a_new_process(XDG_CACHE_HOME=str(tmp_path / "file"), HF_ENDPOINT=no_hub).stdout


@pytest.mark.model
@pytest.mark.timeout(600)
class TestWithTheRealModel:
    @pytest.fixture(autouse=True)
    async def fetched(self):
        await Embedder().embed(["cat"])

    async def test_texts_that_mean_the_same_lie_together(self):
        embedder = Embedder()
        cat, invoice, kitten = await embedder.embed(["A cat sleeps.", "The invoice is overdue.", "A kitten naps."])

        assert similarity(cat, kitten) > 0.5 > 0.2 > similarity(cat, invoice)
        assert (type(cat[0]), len(cat), embedder.dimensions) == (float, 384, 384)
        assert similarity(cat, cat) == pytest.approx(1, abs=1e-4)

    async def test_a_vector_does_not_depend_on_its_batch(self):
        texts = ["word " * 19_000, "a", "猫が寝ている", "caf\udce9 \0", "A sentence of middling length."]
        together, apart = await Embedder().embed(texts), await Embedder(batch_size=1).embed(texts)
        assert together == [pytest.approx(vector, abs=1e-4) for vector in apart]

    async def test_only_the_first_512_tokens_count(self):
        read, unread = ("word " * 500, "word " * 510)
        a, b, c, d = await Embedder().embed([read + "cat", read + "tax", unread + "cat", unread + "tax"])
        assert (a == pytest.approx(b, abs=1e-6), c == pytest.approx(d, abs=1e-6)) == (False, True)

    async def test_the_model_is_loaded_once_and_off_the_event_loop(self, monkeypatch):
        threads, load = [], local._load_model
        monkeypatch.setattr(local, "_loaded_models", {})
        monkeypatch.setattr(local, "_load_model", lambda name: threads.append(threading.current_thread()) or load(name))

        await asyncio.gather(
            *(Embedder(spec).embed(["cat"]) for spec in ("local", "local", f"local:{local.DEFAULT_EMBEDDING_MODEL}"))
        )

        assert [thread is threading.current_thread() for thread in threads] == [False]

    def test_once_fetched_it_needs_no_network_and_prints_nothing(self, no_hub):
        done = in_a_new_process(HF_ENDPOINT=no_hub)
        assert (done.stdout, done.stderr) == ("384\n", "")

    def test_a_damaged_file_says_what_to_delete(self, tmp_path):
        copy = tmp_path / "tierline" / FOLDER
        shutil.copytree(user_cache_dir() / FOLDER, copy, ignore=shutil.ignore_patterns("*.onnx"))
        (copy / "onnx/model.onnx").write_text("half")
        assert f"Delete {copy}," in in_a_new_process(XDG_CACHE_HOME=str(tmp_path)).stdout

    def test_the_example_in_the_manual_prints_what_it_says(self):
        page = (Path(__file__).parents[4] / "docs/embeddings.md").read_text()
        (block,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
        assert subprocess.check_output([sys.executable, "-c", block], text=True) == block.rpartition("# ")[2]
