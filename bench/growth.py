"""Tierline alone, at two sizes of each job, so that a cost which grows faster than its job shows."""

import json
import resource
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from bench.job import STORE, Job
from bench.rig import Rig, Sample, finish, progress, scratch
from bench.tables import number, table
from bench.verdicts import TIMES

OURS = "tierline"
ENTRANTS = (OURS,)
LISTED = 20
Part = Iterator[tuple[str, Sample]]


def writes(rig: Rig, size: int) -> Part:
    for _ in range(rig.samples):
        yield "read", rig.fresh(OURS, Job(steps=size))
        yield "write", rig.fresh(OURS, Job(steps=size, writes=True), f"writes{size}")


def resume(rig: Rig, size: int) -> Part:
    """From opening the store to the next answer, whose request holds the whole session."""
    with scratch() as stopped:
        yield "made", rig.sample(OURS, Job(steps=size, entry="stop_short", warm=False), stopped, f"long{size}")
        for _ in range(rig.samples):
            with scratch() as folder:
                shutil.copytree(stopped / STORE, folder / STORE, dirs_exist_ok=True)
                yield "resumed", rig.sample(OURS, Job(steps=size, resume=True), folder, f"resume{size}")


def tools(rig: Rig, size: int) -> Part:
    for _ in range(rig.samples):
        yield "runs", rig.fresh(OURS, Job(tools=size, laps=20), f"tools{size}-runs")
        yield "steps", rig.fresh(OURS, Job(tools=size, steps=100), f"tools{size}-steps")


def runs(rig: Rig, size: int) -> Part:
    """Each run is a session, so this also fills the store that is then listed."""
    with scratch() as folder:
        yield "runs", rig.sample(OURS, Job(laps=size), folder, f"runs{size}")
        for _ in range(rig.samples):
            yield "listed", listing(rig, folder, size)


def listing(rig: Rig, folder: Path, stored: int) -> Sample:
    command = ["-m", "tierline", "sessions", "--json", "--limit", str(LISTED), "--store", str(STORE / "runs.db")]
    cpu, wall = children_cpu(), time.monotonic()
    output = finish(process := rig.spawn(OURS, folder, *command))
    sample = {"cpu": children_cpu() - cpu, "wall": time.monotonic() - wall}
    latest = [f"s{number}" for number in reversed(range(stored))][:LISTED]
    if process.returncode or [found["session"] for found in json.loads(output)][: len(latest)] != latest:
        return {"error": f"The latest sessions were not listed: {output:.300}"}
    return sample


def children_cpu() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


class Cell(NamedTuple):
    make: Callable[[Rig, int], Part]
    sizes: tuple[int, int]
    of: str


CELLS = {
    "writes": Cell(writes, (100, 500), "steps"),
    "resume": Cell(resume, (1000, 10_000), "steps"),
    "tools": Cell(tools, (100, 1000), "tools"),
    "runs": Cell(runs, (10_000, 100_000), "sessions"),
}
# A title, its cell and part, and its value given a sample and the size.
FIGURES: list[tuple[str, str, str, Callable[[Sample, int], float]]] = [
    ("Wall time per step with a read, ms", "writes", "read", lambda one, size: 1e3 * one["wall"] / size),
    ("Wall time per step with a write, ms", "writes", "write", lambda one, size: 1e3 * one["wall"] / size),
    ("Resume to the next answer, CPU, s", "resume", "resumed", lambda one, _: one["cpu"]),
    ("Resume, peak memory, MiB", "resume", "resumed", lambda one, _: one["mib"]),
    ("Building the agent, CPU, s", "tools", "runs", lambda one, _: one["build_cpu"]),
    ("CPU per run of one step, ms", "tools", "runs", lambda one, _: 1e3 * one["cpu"] / 20),
    ("CPU per step in a run of 100, ms", "tools", "steps", lambda one, _: 1e3 * one["cpu"] / 100),
    ("Runs in one process, peak memory, MiB", "runs", "runs", lambda one, _: one["mib"]),
    ("Runs in one process, CPU for each, ms", "runs", "runs", lambda one, size: 1e3 * one["cpu"] / size),
    ("`tierline sessions`, wall, s", "runs", "listed", lambda one, _: one["wall"]),
]


def measure(rig: Rig, chosen: Sequence[str], runtimes: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {name: [] for name in chosen}
    for name in chosen:
        for size in map(rig.size, CELLS[name].sizes):
            parts: dict[str, list[Sample]] = {}
            for part, sample in CELLS[name].make(rig, size):
                parts.setdefault(part, []).append(sample)
                print(f"{name} {size} {part}: {progress(sample)}", file=sys.stderr)
            found[name].append({"size": size, OURS: parts})
    return found


def sections(results: dict[str, Any]) -> dict[str, str]:
    rows = []
    for title, name, part, value in FIGURES:
        if not (sizes := results["cells"].get(name)):
            continue
        among = f"{' and '.join(format(at['size'], ',') for at in sizes)} {CELLS[name].of}"
        if any("error" in sample for at in sizes for sample in at[OURS][part]):
            rows.append([title, among, "fails", "", ""])
            continue
        small, large = (median(value(sample, at["size"]) for sample in at[OURS][part]) for at in sizes)
        rows.append([title, among, number(small), number(large), f"{large / small:.1f}{TIMES}"])
    return {"growth": table(["Figure", "At", "Smaller", "Larger", "Growth"], rows)}
