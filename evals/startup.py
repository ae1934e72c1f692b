"""How long bare `tierline` takes to show its prompt, against importing the libraries that it draws with.

Both are timed in turns, each in a pseudo-terminal, with bytecode cached. It exits with 1 if the ratio is past 3.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pexpect

ROUNDS = 15
LIMIT = 3.0
LIBRARIES = [sys.executable, "-c", "import prompt_toolkit, rich.markdown"]
TIERLINE = [str(Path(sys.executable).with_name("tierline")), "--model", "anthropic:claude-sonnet-5-6"]


def timed(command: list[str], scratch: Path, *signs: object) -> list[float]:
    """The seconds until each sign has come. No message is sent, so the model is never called."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment |= {"TERM": "xterm", "ANTHROPIC_API_KEY": "unused", "XDG_DATA_HOME": str(scratch / "data")}
    environment |= {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    seconds, start = [], time.perf_counter()
    with pexpect.spawn(command[0], command[1:], cwd=scratch / "project", env=environment, timeout=120) as process:
        for sign in signs:
            process.expect(sign)
            seconds.append(time.perf_counter() - start)
    return seconds


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        subprocess.run(["git", "init", "-q", scratch / "project"], check=True)
        rounds = [
            (*timed(LIBRARIES, scratch, pexpect.EOF), *timed(TIERLINE, scratch, "Ask anything", "context"))
            for _ in range(ROUNDS + 1)
        ][1:]  # The first round fills the cache.
    libraries, prompt, ready = map(statistics.median, zip(*rounds, strict=True))
    print(f"Medians of {ROUNDS} rounds")
    for label, seconds in [("Importing the libraries", libraries), ("The prompt", prompt), ("The agent, too", ready)]:
        print(f"{label:24} {seconds * 1000:5.0f} ms  {seconds / libraries:.2f}x")
    return int(prompt / libraries > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
