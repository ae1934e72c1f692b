"""Downloads a model from the Hugging Face Hub into Tierline's cache.

A model file in the cache is always complete: it is made in a folder of its own, under a lock, and then renamed.
"""

import io
import os
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hub
from filelock import FileLock, Timeout
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils.tqdm import tqdm

from tierline.core.errors import ModelError, describe_error
from tierline.foundation.huggingface import list_repository
from tierline.foundation.models.local.download.checkpoint import CONFIG_FILES, TransformersCheckpoint, conversion_error
from tierline.foundation.models.local.download.convert import convert_to_gguf, estimate_gguf_size
from tierline.foundation.models.local.worker_messages import (
    WorkerMessageSender,
    WorkerNotice,
    WorkerProgress,
    format_download_size,
)

_PREFERRED_QUANTISATIONS = ("q4_k_m", "q4_0", "q4", "q5", "q6", "q8")
_PARTIAL_GGUF = re.compile(r"mmproj|imatrix|-\d{5}-of-\d{5}\.gguf$")  # GGUF files that are not a whole model.
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def download_model(repo: str, target: Path, send: WorkerMessageSender, cleanup: ExitStack) -> None:
    """Make `target` from a repository, unless another process does so first. An interruption closes `cleanup`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        send(WorkerNotice(f"Waiting for another process that is fetching {repo}."))
        lock.acquire()
    try:
        with cleanup:
            folder = target.with_suffix(".partial")
            cleanup.callback(_delete_incomplete_files, folder)
            _delete_incomplete_files(folder)  # After a process that was killed outright.
            if not target.exists():
                _build_model_file(repo, folder, target, send)
    except HfHubHTTPError as error:
        raise ModelError(
            f"The model hub answered {error.response.status_code} for {repo}. "
            "Check the name. If the repository is private or gated, set HF_TOKEN."
        ) from None
    except (httpx2.HTTPError, OfflineModeIsEnabled) as error:
        raise ModelError(
            f"{repo} could not be downloaded ({describe_error(error)}). "
            "The first use needs the network: connect and try again, or name a file as local:PATH.gguf."
        ) from None
    finally:
        lock.release()


def pick_gguf(sizes: Mapping[str, int]) -> str | None:
    """The repository's best file for a small machine."""

    def rank(name: str) -> tuple[int, int]:
        matches = (n for n, kind in enumerate(_PREFERRED_QUANTISATIONS) if kind in name.lower())
        return next(matches, len(_PREFERRED_QUANTISATIONS)), sizes[name]

    complete = [name for name in sizes if name.endswith(".gguf") and not _PARTIAL_GGUF.search(name.lower())]
    return min(complete, key=rank, default=None)


def _delete_incomplete_files(folder: Path) -> None:
    """Delete half-written files, which the hub's client does not resume. Whole ones serve the next attempt."""
    for file in folder.rglob("*.incomplete"):
        file.unlink(missing_ok=True)


def _build_model_file(repo: str, folder: Path, target: Path, send: WorkerMessageSender) -> None:
    files = _ModelRepoFiles(repo, folder, send)
    staged = folder / "made.incomplete"
    if gguf_name := pick_gguf(files.sizes):
        files.announce([gguf_name], target)
        found = files.download([gguf_name])[gguf_name]
        if found.is_relative_to(folder):
            found.replace(staged)
        else:
            shutil.copyfile(found, staged)
    else:
        weights = sorted(filter(_WEIGHT_FILE.fullmatch, files.sizes))
        if not weights:
            raise conversion_error(repo, "it has neither a model in one GGUF file nor safetensors")
        try:
            configs = {name: files.get(name) for name in CONFIG_FILES if name in files.sizes}
            checkpoint = TransformersCheckpoint(repo, configs)
        except ModelError:
            shutil.rmtree(folder)
            raise
        files.announce(weights, target, estimate_gguf_size(sum(files.sizes[name] for name in weights)))
        convert_to_gguf(checkpoint, list(files.download(weights).values()), staged, send)
    with staged.open("r+b") as file:
        os.fsync(file.fileno())  # Or a power cut could keep the rename and lose the data.
    staged.replace(target)
    shutil.rmtree(folder, ignore_errors=True)


class _ModelRepoFiles:
    """One revision of a repository. Files that an interrupted attempt finished, or that the user has, are reused."""

    def __init__(self, repo: str, folder: Path, send: WorkerMessageSender) -> None:
        self._repo = repo
        self._folder = folder
        self._send = send
        self._revision, self.sizes = list_repository(repo)
        folder.mkdir(exist_ok=True)

    def announce(self, names: Collection[str], target: Path, converted: int = 0) -> None:
        """Say what the download costs, or refuse it if it cannot fit."""
        missing = sum(self.sizes[name] for name in names if not (self._cached(name) or (self._folder / name).exists()))
        kept = converted or sum(self.sizes[name] for name in names)
        needed = missing + converted if converted else kept
        free = shutil.disk_usage(self._folder).free
        if needed > free:
            raise ModelError(
                f"{self._repo} needs {format_download_size(needed)} of disk in {target.parent}, "
                f"which has {format_download_size(free)} free. "
                "Make room, or set XDG_CACHE_HOME to a folder on another disk."
            )
        self._send(
            WorkerNotice(
                f"First use of {self._repo}: downloading {format_download_size(missing)}. "
                f"It needs {format_download_size(needed)} of disk now, "
                f"and about {format_download_size(kept)} stays in {target.parent}."
            )
        )

    def download(self, names: Collection[str]) -> dict[str, Path]:
        done = 0
        total = sum(self.sizes[name] for name in names)
        send = self._send

        class _ProgressReporter(tqdm):
            def __init__(self, **options: Any) -> None:
                super().__init__(**options | {"disable": False, "file": io.StringIO()})  # type: ignore[no-untyped-call]

            def display(self, *_: Any, **__: Any) -> None:
                send(WorkerProgress("Downloading", done + int(self.n), total))

            def update_transfer(self, count: int) -> None:
                """Without this, a Xet download opens a second bar that counts compressed bytes."""

        paths = {}
        for name in names:
            paths[name] = self.get(name, _ProgressReporter)
            done += self.sizes[name]
            send(WorkerProgress("Downloading", done, total))
        return paths

    def get(self, name: str, bar: type[tqdm] | None = None) -> Path:
        # `local_dir` keeps the download out of the user's hub cache, where it would not be ours to delete.
        return self._cached(name) or Path(
            hub.hf_hub_download(self._repo, name, revision=self._revision, local_dir=self._folder, tqdm_class=bar)
        )

    def _cached(self, name: str) -> Path | None:
        found = hub.try_to_load_from_cache(self._repo, name, revision=self._revision)
        return Path(found) if isinstance(found, str) else None
