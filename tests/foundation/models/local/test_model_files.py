import json
import subprocess
import sys

import pytest

from tierline.core.errors import ModelError, UsageError
from tierline.foundation.models.local import LocalModelBackend
from tierline.foundation.models.local.download.checkpoint import TransformersCheckpoint
from tierline.foundation.models.local.download.huggingface import pick_gguf
from tierline.foundation.models.local.worker_manager import DownloadProgressBar
from tierline.foundation.models.local.worker_messages import WorkerProgress


def test_a_name_builds_the_same_model_from_any_folder(tmp_path, monkeypatch):
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    monkeypatch.chdir(tmp_path)

    names = [LocalModelBackend(name).name for name in (None, "m.gguf", "Some/Model-1.5B")]

    assert names == ["local", f"local:{tmp_path / 'm.gguf'}", "local:Some/Model-1.5B"]


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("missing.gguf", "cannot be read"),
        ("page.gguf", "not a GGUF file"),
        *((name, "neither") for name in ("qwen", "a/b/c", "../b", "a--b/c", "a b/c", "/a")),
    ],
)
def test_a_name_that_cannot_work_is_refused_at_once(name, problem, tmp_path, monkeypatch):
    (tmp_path / "page.gguf").write_text("<html>")
    monkeypatch.chdir(tmp_path)

    with pytest.raises(UsageError, match=problem):
        LocalModelBackend(name)


def test_naming_a_model_loads_no_heavy_library():
    script = (
        "import sys; from tierline.foundation.models.local import LocalModelBackend; LocalModelBackend(None);"
        "print(sorted({'xllamacpp', 'numpy', 'gguf', 'huggingface_hub'} & sys.modules.keys()))"
    )

    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_a_whole_four_bit_file_is_preferred():
    others = {"README.md": 1, "mmproj-Q4_K_M.gguf": 2, "m-Q4_K_M-00001-of-00002.gguf": 3}

    assert pick_gguf(others | {"m-Q2_K.gguf": 4, "m-Q4_0.gguf": 5, "m-f16.gguf": 9}) == "m-Q4_0.gguf"
    assert pick_gguf(others) is None


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"model_type": "bert"}, "its architecture is bert"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope scaling"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({}, "its tokenizer"),
    ],
)
def test_a_checkpoint_that_would_convert_wrongly_is_refused_from_its_small_files(change, problem, tmp_path):
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
    config = dict.fromkeys([*sizes, "max_position_embeddings", "rms_norm_eps"], 1) | {"model_type": "llama"}
    (tmp_path / "config.json").write_text(json.dumps(config | change))

    with pytest.raises(ModelError, match=problem):
        TransformersCheckpoint("a/b", {"config.json": tmp_path / "config.json"})


def test_progress_in_a_log_is_one_line_for_each_tenth(capsys):
    display = DownloadProgressBar()
    for done in range(1001):
        display.progress(WorkerProgress("Downloading", done * 2_000_000, 2 * 10**9))

    assert capsys.readouterr().err.splitlines() == [f"Downloading {n:3}% of 2.0 GB" for n in range(0, 101, 10)]


def test_progress_on_a_terminal_redraws_one_line_and_ends_it_when_interrupted(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    display = DownloadProgressBar()
    for done in range(3):
        display.progress(WorkerProgress("Converting", done, 10))
    display.close()

    shown = capsys.readouterr().err
    assert (shown.count("\r"), shown.count("\n"), shown[-1]) == (3, 1, "\n")
