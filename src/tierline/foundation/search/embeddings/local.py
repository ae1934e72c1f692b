"""Embeddings on this machine. A model is fetched once, loaded once in a process, and never run on the event loop."""

import difflib
import threading
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tierline.core.errors import ModelError, UsageError, describe_error
from tierline.foundation.system.concurrency import run_in_thread
from tierline.foundation.system.dirs import user_cache_dir
from tierline.foundation.system.extras import require_extra

if TYPE_CHECKING:
    from fastembed import TextEmbedding

DEFAULT_EMBEDDING_MODEL = "Xenova/all-MiniLM-L6-v2"
_TOKENIZER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_COMPLETE_MARKER = ".whole"  # Written last, so that a download that was cut short is taken up again.

_loaded_models: dict[str, "TextEmbedding"] = {}
_load_lock = threading.Lock()


class LocalEmbeddingBackend:
    secrets = ()

    def __init__(self, name: str) -> None:
        require_extra("embeddings", "A local embedder", "fastembed")
        self._name = name

    async def embed_batch(self, texts: list[str]) -> list[list[float]]:
        return await run_in_thread(lambda: self._run(texts))

    def _run(self, texts: list[str]) -> list[list[float]]:
        if (key := self._name.lower()) not in _loaded_models:
            with _load_lock:
                _loaded_models[key] = _loaded_models.get(key) or _load_model(self._name)
        try:
            return [vector.astype(float).tolist() for vector in _loaded_models[key].embed(texts, batch_size=len(texts))]
        except Exception as error:  # onnxruntime's errors have no base of their own.
            reason = describe_error(error)
            raise ModelError(f"{self._name} failed ({reason}). If memory is short, lower batch_size.") from None


def _load_model(name: str) -> "TextEmbedding":
    from fastembed import TextEmbedding

    known = _supported_models()
    if not (model := known.get(name.lower())):
        near = difflib.get_close_matches(name.lower(), known, n=1)
        hint = f"Did you mean local:{known[near[0]]['model']}? " if near else ""
        raise UsageError(
            f"fastembed has no model {name!r:.100}. {hint}fastembed.TextEmbedding.list_supported_models() lists them."
        )
    folder = user_cache_dir().absolute() / "embeddings" / model["model"].replace("/", "--")
    if not (folder / _COMPLETE_MARKER).exists():
        patterns = [*_TOKENIZER_FILES, model["model_file"], *model["additional_files"]]
        _download_model(model["sources"]["hf"], patterns, folder)
    try:
        return TextEmbedding(model["model"], cache_dir=str(folder), specific_model_path=str(folder))
    except Exception as error:
        raise ModelError(
            f"{name} could not be loaded ({describe_error(error)}). Delete {folder}, and it will be fetched again."
        ) from None


def _supported_models() -> dict[str, dict[str, Any]]:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    names = {model["model"].lower() for model in TextEmbedding.list_supported_models()}
    if DEFAULT_EMBEDDING_MODEL.lower() not in names:
        TextEmbedding.add_custom_model(
            DEFAULT_EMBEDDING_MODEL, PoolingType.MEAN, True, ModelSource(hf=DEFAULT_EMBEDDING_MODEL), dim=384
        )
    return {model["model"].lower(): model for model in TextEmbedding.list_supported_models() if model["sources"]["hf"]}


def _download_model(repo: str, patterns: list[str], folder: Path) -> None:
    """fastembed's own download sleeps between attempts, and then raises an error that does not say what went wrong."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    from tierline.foundation.huggingface import list_repository

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(f"{folder} cannot be made ({error.strerror}). Set XDG_CACHE_HOME to another folder.") from None
    try:
        revision, files = list_repository(repo)
        for file in files:
            if any(fnmatch(file, pattern) for pattern in patterns):
                hub.hf_hub_download(repo, file, revision=revision, local_dir=folder)
        (folder / _COMPLETE_MARKER).touch()
    except HfHubHTTPError as error:
        raise ModelError(
            f"The model hub answered {error.response.status_code} for {repo}. "
            "Try again later, or name another model. If the repository is gated, set HF_TOKEN."
        ) from None
    except Exception as error:  # Which HTTP library raises it depends on the version of the hub's client.
        raise ModelError(
            f"{repo} could not be downloaded to {folder} ({describe_error(error)}). "
            "The first use needs the network and room on that disk: see to those and try again.",
            kind="transport",
        ) from None
