"""The messages that the worker process sends to its parent, one JSON line each.

The worker itself never writes to the terminal.
"""

from collections.abc import Callable

from msgspec import Struct

LOCAL_CONTEXT_WINDOW = 16_384  # Tokens. The memory for all of them is taken at load: 1.2 GB for the default model.


class WorkerNotice(Struct, frozen=True, tag=True):
    text: str


class WorkerProgress(Struct, frozen=True, tag=True):
    """`done` and `total` are bytes."""

    phase: str
    done: int
    total: int


class WorkerReady(Struct, frozen=True, tag=True):
    """The model is being served. `markers` are the strings that it would read as structure, and not as text."""

    url: str
    window: int
    template: str
    markers: tuple[str, ...]


class WorkerFailed(Struct, frozen=True, tag=True):
    message: str
    logged: bool = False  # Whether the cause is in llama.cpp's log.


WorkerMessage = WorkerNotice | WorkerProgress | WorkerReady | WorkerFailed
WorkerMessageSender = Callable[[WorkerMessage], None]


def format_download_size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
