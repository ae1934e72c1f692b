"""Embeddings on this machine. A model is fetched once, loaded once in a process, and never run on the event loop."""

import difflib
import threading
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tierline.core.errors import ModelError, UsageError, describe
from tierline.foundation.extras import require_extra
from tierline.foundation.folders import cache_folder
from tierline.foundation.threads import in_thread

if TYPE_CHECKING:
    from fastembed import TextEmbedding

DEFAULT = "Xenova/all-MiniLM-L6-v2"
_COMMON = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_WHOLE = ".whole"  # Written last, so that a download that was cut short is taken up again.

_loaded: dict[str, "TextEmbedding"] = {}
_loading = threading.Lock()


class Local:
    secrets = ()

    def __init__(self, name: str) -> None:
        require_extra("embeddings", "A local embedder", "fastembed")
        self._name = name

    async def vectors(self, texts: list[str]) -> list[list[float]]:
        return await in_thread(lambda: self._run(texts))

    def _run(self, texts: list[str]) -> list[list[float]]:
        if (key := self._name.lower()) not in _loaded:
            with _loading:
                _loaded[key] = _loaded.get(key) or _load(self._name)
        try:
            return [vector.astype(float).tolist() for vector in _loaded[key].embed(texts, batch_size=len(texts))]
        except Exception as error:  # onnxruntime's errors have no base of their own.
            raise ModelError(
                f"{self._name} failed ({describe(error)}). If memory is short, lower batch_size."
            ) from None


def _load(name: str) -> "TextEmbedding":
    from fastembed import TextEmbedding

    known = _known()
    if not (model := known.get(name.lower())):
        near = difflib.get_close_matches(name.lower(), known, n=1)
        raise UsageError(
            f"fastembed has no model {name!r:.100}. "
            + (f"Did you mean local:{known[near[0]]['model']}? " if near else "")
            + "fastembed.TextEmbedding.list_supported_models() lists them."
        )
    folder = cache_folder().absolute() / "embeddings" / model["model"].replace("/", "--")
    if not (folder / _WHOLE).exists():
        _fetch(model["sources"]["hf"], [*_COMMON, model["model_file"], *model["additional_files"]], folder)
    try:
        return TextEmbedding(model["model"], cache_dir=str(folder), specific_model_path=str(folder))
    except Exception as error:
        raise ModelError(
            f"{name} could not be loaded ({describe(error)}). Delete {folder}, and it will be fetched again."
        ) from None


def _known() -> dict[str, dict[str, Any]]:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    if all(model["model"].lower() != DEFAULT.lower() for model in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(DEFAULT, PoolingType.MEAN, True, ModelSource(hf=DEFAULT), dim=384)
    return {model["model"].lower(): model for model in TextEmbedding.list_supported_models() if model["sources"]["hf"]}


def _fetch(repo: str, patterns: list[str], folder: Path) -> None:
    """fastembed's own download sleeps between attempts, and then raises an error that does not say what went wrong."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    from tierline.foundation.hub_listing import listing

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(f"{folder} cannot be made ({error.strerror}). Set XDG_CACHE_HOME to another folder.") from None
    try:
        revision, files = listing(repo)
        for file in files:
            if any(fnmatch(file, pattern) for pattern in patterns):
                hub.hf_hub_download(repo, file, revision=revision, local_dir=folder)
        (folder / _WHOLE).touch()
    except HfHubHTTPError as error:
        raise ModelError(
            f"The model hub answered {error.response.status_code} for {repo}. "
            "Try again later, or name another model. If the repository is gated, set HF_TOKEN."
        ) from None
    except Exception as error:  # Which HTTP library raises it depends on the version of the hub's client.
        raise ModelError(
            f"{repo} could not be downloaded to {folder} ({describe(error)}). "
            "The first use needs the network and room on that disk: see to those and try again.",
            kind="transport",
        ) from None
