"""What one process is to do, and the one tool that every runtime is given. Only the standard library is used."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

MAX_STEPS = 100_000
TIMEOUT = 600.0  # The openai SDK's 5 s to connect would turn a busy machine into failed runs.
STORE = Path("store")  # In the scratch folder where a process starts, like the next.
EFFECTS = Path("effects")
ERRAND = "bench errand"  # The prompt at which a manager delegates, and its clerk calls `lookup` and then `order`.

Run = Callable[[str, str | None], Awaitable[str]]


@dataclass(frozen=True)
class Job:
    steps: int = 1  # Tool calls in a run.
    chunks: int = 5  # In its answer.
    latency: int = 0  # Milliseconds before each reply.
    together: int = 1  # Runs at once.
    laps: int = 1  # Times that those are made.
    warm: bool = True  # Whether a short run comes first, unmeasured.
    persist: bool = False  # Tierline and the journalled floors always do.
    writes: bool = False  # Whether the tool is declared a write, where a runtime can be told.
    tools: int = 1
    resume: bool = False  # Go on with the session, with no new prompt.
    traced: bool = False  # Whether each call leaves a line in EFFECTS.
    hang_at: str = ""  # The key at which the tool has its effect and never returns.
    cpu_limit: float = 0  # Measured seconds after which the process is stopped.
    profile: str = ""  # A file for cProfile's account of the measured part.
    entry: str = "build"  # The function of the runtime's module that gives `run`.
    variant: str = ""
    url: str = ""
    born: float = 0  # When the process was started, by the monotonic clock.

    @property
    def prompt(self) -> str:
        if self.entry == "approval":
            return ERRAND
        return f"bench steps={self.steps} chunks={self.chunks} latency={self.latency}"

    @property
    def answer(self) -> str:
        """What the model says if every result was in its last request, or the status of a run that is to stop."""
        if self.entry == "approval":
            return "seen=2" if self.resume else "waiting"
        if self.entry == "stop_short":
            return "limit"
        return f"seen={self.steps}" + " tok" * (self.chunks - 1)


class Tally:
    job = Job()
    calls = 0


_LETTERS = (b"abcdefghijklmnopqrstuvwxyz      ") * 8
_random = random.Random(0)


def look_up(key: str) -> str:
    """1 KB that differs from call to call, so that no store can shrink by sharing it."""
    Tally.calls += 1
    if Tally.job.traced:
        with EFFECTS.open("a") as effects:
            effects.write(f"{key} {time.time()}\n")
    return f"[[{key}]]{_random.randbytes(1024).translate(_LETTERS).decode()}"[:1024]


async def lookup(key: str) -> str:
    """Look up a key."""
    result = look_up(key)
    if key == Tally.job.hang_at:
        await asyncio.sleep(TIMEOUT)
    return result


async def order(key: str) -> str:
    """Order a key."""
    return look_up(key)
