"""Scores passages for a query with a BERT cross-encoder, from its publisher's own weights and off the event loop.

Its six layers are a few lines of numpy, which spares users both torch and a third party's conversion of the model.
"""

import json
import math
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tierline.core.errors import ModelError, describe_error
from tierline.foundation.system.concurrency import run_in_thread
from tierline.foundation.system.dirs import user_cache_dir

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
MAX_TOKENS = 512  # Of the query and a passage together. The longer is cut.
_FILES = ("config.json", "tokenizer.json", "model.safetensors")

Matrix = NDArray[np.float32]


class _CrossEncoder:
    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        self._config = json.loads((folder / "config.json").read_bytes())
        self._weights = _read_safetensors(folder / "model.safetensors")
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.enable_truncation(MAX_TOKENS)
        self._tokenizer.no_padding()

    def score(self, query: str, text: str) -> float:
        tokens = self._tokenizer.encode(query, text)
        parts = {"word": tokens.ids, "position": list(range(len(tokens.ids))), "token_type": tokens.type_ids}
        embedded = [self._weights[f"embeddings.{name}_embeddings.weight"][ids] for name, ids in parts.items()]
        hidden = self._layer_norm("embeddings", np.sum(embedded, axis=0))
        for layer in (f"encoder.layer.{number}" for number in range(self._config["num_hidden_layers"])):
            context = self._attention(f"{layer}.attention.self", hidden)
            attended = self._linear(f"{layer}.attention.output.dense", context)
            hidden = self._layer_norm(f"{layer}.attention.output", hidden + attended)
            intermediate = _gelu(self._linear(f"{layer}.intermediate.dense", hidden))
            hidden = self._layer_norm(f"{layer}.output", hidden + self._linear(f"{layer}.output.dense", intermediate))
        return float(self._linear("classifier", np.tanh(self._linear("pooler.dense", hidden[0])))[0])

    def _attention(self, name: str, hidden: Matrix) -> Matrix:
        shape = len(hidden), self._config["num_attention_heads"], -1
        query, key, value = (
            self._linear(f"{name}.{part}", hidden).reshape(shape).swapaxes(0, 1) for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(1, 2) / math.sqrt(query.shape[-1])
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        context: Matrix = weights @ value / weights.sum(-1, keepdims=True)
        return context.swapaxes(0, 1).reshape(hidden.shape)

    def _linear(self, name: str, hidden: Matrix) -> Matrix:
        return hidden @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _layer_norm(self, name: str, hidden: Matrix) -> Matrix:
        deviation = np.sqrt(hidden.var(-1, keepdims=True) + self._config["layer_norm_eps"])
        normalized: Matrix = (hidden - hidden.mean(-1, keepdims=True)) / deviation
        return normalized * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"]


_loaded_models: list[_CrossEncoder] = []
_load_lock = threading.Lock()


async def rerank_scores(query: str, texts: Sequence[str]) -> list[float]:
    """A score for each text, from about -11 to 11. Above 0, the model takes it for an answer to the query."""
    model = await run_in_thread(_load_model)
    return await run_in_thread(lambda: [model.score(query, text) for text in texts])


def _load_model() -> _CrossEncoder:
    folder = user_cache_dir().absolute() / "rerankers" / MODEL.replace("/", "--")
    with _load_lock:
        try:
            if not _loaded_models:
                for file in (file for file in _FILES if not (folder / file).exists()):
                    from huggingface_hub import hf_hub_download

                    hf_hub_download(MODEL, file, local_dir=folder)  # It gives a file its name only once it is whole.
                _loaded_models.append(_CrossEncoder(folder))
        except Exception as error:  # The hub's client and the tokenizer have no common base for theirs.
            raise ModelError(
                f"The reranker {MODEL} could not be loaded ({describe_error(error)}). Its first use needs the network. "
                f"If {folder} is damaged, delete it. To search without it, leave rerank out."
            ) from None
        return _loaded_models[0]


def _read_safetensors(file: Path) -> dict[str, Matrix]:
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in json.loads(data[8:start]).items():
        if entry.get("dtype") == "F32":
            numbers = np.frombuffer(data, "<f4", math.prod(entry["shape"]), start + entry["data_offsets"][0])
            tensors[name.removeprefix("bert.")] = numbers.reshape(entry["shape"]).copy()
    return tensors


def _gelu(x: Matrix) -> Matrix:
    """The form with tanh, as numpy has no erf."""
    result: Matrix = 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))
    return result
