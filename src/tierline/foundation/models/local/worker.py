"""The worker process that downloads and serves one model. It lives only while its parent holds its stdin open.

llama.cpp cannot be interrupted while it loads, logs straight to the file descriptors, and aborts on what it does not
expect. In a process of its own, none of that reaches the program that uses it.
"""

import os
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from tierline.core.errors import ModelError, describe_error
from tierline.foundation.models.local.gguf_metadata import read_gguf_metadata
from tierline.foundation.models.local.worker_messages import (
    LOCAL_CONTEXT_WINDOW,
    WorkerFailed,
    WorkerMessage,
    WorkerNotice,
    WorkerReady,
)

# Token types in a GGUF vocabulary.
_CONTROL_TOKEN = 3
_USER_DEFINED_TOKEN = 4


def main(path: Path, repo: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # What Ctrl-C ends is for the parent to decide.
    key = sys.stdin.readline().strip()  # Other users can read a command line.
    message_fd = os.dup(1)
    os.dup2(2, 1)
    cleanup = ExitStack()
    threading.Thread(target=_exit_with_parent, args=(cleanup,), daemon=True).start()

    with os.fdopen(message_fd, "wb") as pipe:

        def send(message: WorkerMessage) -> None:
            pipe.write(msgspec.json.encode(message) + b"\n")
            pipe.flush()

        try:
            if repo and not path.exists():
                from tierline.foundation.models.local.download.huggingface import download_model

                download_model(repo, path, send, cleanup)
                notice = "Loading the model and reading the prompt. On a small machine this takes a minute or so."
                send(WorkerNotice(notice))
            _server, ready = _start_server(path, key, is_downloaded=bool(repo))
        except ModelError as error:
            send(WorkerFailed(str(error), logged=path.exists()))
        except Exception as error:
            reason = describe_error(error)
            send(WorkerFailed(f"{repo or path} could not be set up ({reason}). Put that right and try again."))
        else:
            send(ready)
            threading.Event().wait()


def _exit_with_parent(cleanup: ExitStack) -> None:
    try:
        while os.read(0, 1):
            pass
        cleanup.close()
    finally:
        os._exit(0)  # At once: llama.cpp's destructors would wait for the request in hand.


def _start_server(path: Path, key: str, *, is_downloaded: bool) -> tuple[object, WorkerReady]:
    import xllamacpp

    try:
        metadata = read_gguf_metadata(path)
        template = metadata.get("tokenizer.chat_template", "")
        trained_window = metadata.get(f"{metadata.get('general.architecture')}.context_length")
        window = min(LOCAL_CONTEXT_WINDOW, trained_window or LOCAL_CONTEXT_WINDOW)
        params = xllamacpp.CommonParams()
        params.model.path = str(path)
        params.hostnames = ["127.0.0.1"]
        params.api_keys = [key]
        params.ui = params.endpoint_slots = params.cors_credentials = False
        params.cors_origins = ""
        params.n_ctx = window
        params.n_batch = params.n_ubatch = 128  # A cancelled request is noticed only between batches.
        params.cache_ram_mib = 1024  # For the prefixes of sessions that take turns.
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = _thread_count(params.cpuparams.n_threads)
        params.warmup = False
        params.verbosity = 1  # Errors only.
        server = xllamacpp.Server(params)
    except (RuntimeError, ValueError) as error:
        advice = "Delete it, and it will be made again" if is_downloaded else "Check that it is whole, and a chat model"
        raise ModelError(f"{path} could not be loaded ({error}). {advice}.") from None
    return server, WorkerReady(server.listening_address, window, template, _special_tokens(metadata, template))


def _thread_count(cores: int) -> int:
    """Threads that outnumber the cores wait for one another at every layer."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, cores) if cores > 0 else allowed


def _special_tokens(metadata: dict[str, Any], template: str) -> tuple[str, ...]:
    tokens = zip(metadata.get("tokenizer.ggml.tokens", ()), metadata.get("tokenizer.ggml.token_type", ()), strict=False)
    # Some vocabularies add plain text, such as runs of spaces. What the template writes is structure.
    return tuple(
        text
        for text, kind in tokens
        if kind == _CONTROL_TOKEN or (kind == _USER_DEFINED_TOKEN and text.strip() and text in template)
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
