"""Starts what is measured. It sees none of the user's keys, proxies or files, and its telemetry is off from birth."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from bench.environments import CACHE, ROOT, python
from bench.job import STORE, Job
from bench.roster import RUNTIMES

PATIENCE = 3600  # Seconds that one process may take.
SILENT = {
    "AGNO_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}

Sample = dict[str, Any]  # The worker's figures; or an `error`; or `stopped`, the CPU seconds that it had by then.


@contextmanager
def model(log: Path | None = None) -> Iterator[str]:
    """Runs the scripted model, and yields its URL."""
    command = [sys.executable, "-m", "bench.model", *([log] if log else [])]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (url := server.stdout.readline().strip()):
                raise SystemExit("The scripted model did not start.")
            yield url
        finally:
            server.kill()


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder to run in. It is in the cache because /tmp is often memory, where a sync costs nothing."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=CACHE) as folder:
        (Path(folder) / STORE).mkdir()
        yield Path(folder)


@dataclass(frozen=True)
class Rig:
    url: str
    samples: int = 3
    shrink: int = 1  # Divides every size.
    thorough: bool = False
    profiles: Path | None = None
    here: bool = False  # Use this interpreter for all.

    def size(self, full: int) -> int:
        return max(1, full // self.shrink)

    def spawn(self, runtime: str, folder: Path, *arguments: str) -> subprocess.Popen[str]:
        environment = {"PATH": os.defpath, "HOME": str(folder), "PYTHONPATH": str(ROOT), "LANG": "C.UTF-8", **SILENT}
        if not self.here:
            environment["PYTHONPYCACHEPREFIX"] = str(CACHE / "bytecode")
        return subprocess.Popen(
            [sys.executable if self.here else python(RUNTIMES[runtime].environment), *arguments],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def start(self, runtime: str, job: Job, folder: Path) -> subprocess.Popen[str]:
        entry = RUNTIMES[runtime]
        job = replace(job, url=self.url, variant=entry.variant, born=time.monotonic())
        return self.spawn(runtime, folder, "-m", "bench.worker", entry.module, json.dumps(asdict(job)))

    def sample(self, runtime: str, job: Job, folder: Path, name: str = "") -> Sample:
        """Does a job in a fresh process. One that has a name is profiled, if that was asked for."""
        if self.profiles and name:
            job = replace(job, profile=str(self.profiles / f"{name}-{runtime}.prof"))
        process = self.start(runtime, job, folder)
        output = finish(process)
        if process.returncode == -signal.SIGPROF:
            return {"stopped": job.cpu_limit}
        if process.returncode:
            return {"error": output}
        files = [file for file in (folder / STORE).rglob("*") if file.is_file() and not file.name.endswith("-shm")]
        return json.loads(output.splitlines()[-1]) | {"bytes": sum(file.stat().st_size for file in files)}

    def fresh(self, runtime: str, job: Job, name: str = "") -> Sample:
        with scratch() as folder:
            return self.sample(runtime, job, folder, name)


def finish(process: subprocess.Popen[str], patience: float = PATIENCE) -> str:
    """What a process printed, or the end of its complaint if it failed."""
    with process:
        try:
            output, errors = process.communicate(timeout=patience)
        except subprocess.TimeoutExpired:
            return f"no end in {patience} s"
        finally:
            process.kill()
    return f"exit {process.returncode}: {errors.strip()[-600:]}" if process.returncode else output


def progress(sample: Sample) -> str:
    if "error" in sample:
        return f"FAILED {sample['error']}"
    return f"{sample['cpu']:.3f} s of CPU" if "cpu" in sample else f"stopped after {sample['stopped']:.1f} s of CPU"
