"""llama.cpp's server with SmolLM2-135M, as the tests run it, but with a window that holds the coding task."""

import asyncio
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evals.live.trial import Target
from tierline.foundation.models.local import worker_manager
from tierline.foundation.models.local.model_file import locate_model_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 8192  # The model's own.
MAX_TOKENS = 96  # So small a model often does not stop by itself.


@contextmanager
def llama_cpp_targets() -> Iterator[list[Target]]:
    """One for each protocol that the server speaks."""
    path, repo = locate_model_file(MODEL)
    if not path.exists():
        asyncio.run(worker_manager.ensure_worker(path, repo))
        worker_manager.stop_all_workers()
    key = secrets.token_urlsafe(32)
    command = [sys.executable, "-m", __name__, path]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        print(key, file=server.stdin, flush=True)
        url = server.stdout.readline().strip()
        options = {"api_key": key, "price": {"input": 0}, "window": WINDOW, "max_tokens": MAX_TOKENS, "retries": 0}
        yield [
            Target(f"{provider}:smollm2", {"base_url": base_url, **options})
            for provider, base_url in {"openai-chat": f"{url}/v1", "openai": f"{url}/v1", "anthropic": url}.items()
        ]


def serve(path: str) -> None:
    """Read a key, print the URL, and live until standard input closes."""
    import xllamacpp

    from tests.support.models.llama_server import TEMPLATE

    params = xllamacpp.CommonParams()
    params.model.path = path
    params.chat_template = TEMPLATE
    params.n_ctx = WINDOW
    params.n_parallel = 1
    params.sampling.temp = 0
    params.hostnames = ["127.0.0.1"]
    params.api_keys = [input()]
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1  # On a busy machine, two are far slower.
    params.warmup = False
    params.verbosity = 0
    server = xllamacpp.Server(params)
    print(server.listening_address, flush=True)
    sys.stdin.read()
    os._exit(0)  # At once: llama.cpp's destructors would wait for the request in hand.


if __name__ == "__main__":
    serve(sys.argv[1])
