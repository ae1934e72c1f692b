"""One sample, in a fresh process: `python -m bench.worker MODULE JOB`. Work that was not all done gives no figure."""

import asyncio
import json
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from bench.job import Job, Run, Tally


def peak_mib() -> float:
    """Not getrusage's, which counts the parent's memory from before the exec."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


@contextmanager
def profiled(file: str) -> Iterator[None]:
    if not file:
        yield
        return
    import cProfile

    with cProfile.Profile() as profile:
        yield
    profile.dump_stats(file)


async def laps(job: Job, run: Run) -> dict[str, str] | None:
    """Makes the runs, and says what went wrong, if anything."""
    prompt, expected = None if job.resume else job.prompt, job.answer
    for lap in range(job.laps):
        runs = [run(f"s{lap * job.together + number}", prompt) for number in range(job.together)]
        for answer in await asyncio.gather(*runs, return_exceptions=True):
            if answer != expected:
                return {"error": f"after {Tally.calls} calls: {answer!r:.300}", "answer": str(answer)[:300]}
    calls = 0 if job.resume else job.steps * job.together * job.laps
    return None if job.traced or Tally.calls == calls else {"error": f"{Tally.calls} calls were made, not {calls}"}


async def measure(module: Any, job: Job) -> dict[str, Any]:
    imported = time.process_time()
    async with getattr(module, job.entry)(job) as run:
        built = time.process_time()
        if job.warm:
            await run("warm", Job().prompt)
            Tally.calls = 0
        signal.setitimer(signal.ITIMER_PROF, job.cpu_limit)
        with profiled(job.profile):
            cpu, wall = time.process_time(), time.monotonic()
            error = await laps(job, run)
            cpu_end, wall_end = time.process_time(), time.monotonic()
        signal.setitimer(signal.ITIMER_PROF, 0)
        peak = peak_mib()
        if not error and hasattr(module, "check") and (missing := await module.check(job)):
            error = {"error": missing}
    if error:
        return error
    return {
        "cpu": cpu_end - cpu,
        "wall": wall_end - wall,
        "build_cpu": built - imported,
        "process_cpu": cpu_end,
        "process_wall": wall_end - job.born,
        "mib": peak,
    }


if __name__ == "__main__":
    Tally.job = Job(**json.loads(sys.argv[2]))
    result = asyncio.run(measure(import_module(f"bench.runtimes.{sys.argv[1]}"), Tally.job))
    print("\n" + json.dumps(result), flush=True)  # A peer may have left a line open.
