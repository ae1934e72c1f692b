"""The comparison with peers. Runtimes take turns within a cell, so that a change of load meets them all."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

from bench.job import Job
from bench.rig import Rig, Sample, progress
from bench.roster import PERSISTING, RUNTIMES, TIMED

BEHIND = 1.25  # In a long cell, a peer is stopped at this multiple of the fastest peer's CPU.


class Cell(NamedTuple):
    job: Job
    runtimes: Sequence[str] = TIMED
    long: bool = False
    once: bool = False  # Its figure does not vary.


def cells(rig: Rig) -> dict[str, Cell]:
    stored = Job(steps=rig.size(100), persist=True, warm=False)
    return {
        "steps100": Cell(Job(steps=rig.size(100))),
        "steps500": Cell(Job(steps=rig.size(500)), long=True),
        "chunks": Cell(Job(steps=0, chunks=rig.size(5000))),
        "crowd": Cell(Job(steps=5, together=rig.size(500), latency=200 // rig.shrink), long=True),
        "cold": Cell(Job(warm=False)),
        "store": Cell(stored, (*PERSISTING, "langchain-delta", "floor-journal"), once=True),
        "store200": Cell(replace(stored, steps=2 * stored.steps), ["tierline"], once=True),
        "store400": Cell(replace(stored, steps=4 * stored.steps), ["tierline"], once=True),
    }


CELLS = ("steps100", "steps500", "chunks", "crowd", "cold", "store")
ENTRANTS = tuple(dict.fromkeys(name for cell in cells(Rig("")).values() for name in cell.runtimes))


def measure(rig: Rig, chosen: Sequence[str], runtimes: Sequence[str]) -> dict[str, Any]:
    if "cold" in chosen:  # No cold start is to pay for compiling bytecode.
        for runtime in [name for name in TIMED if name in runtimes and not rig.here]:
            rig.fresh(runtime, Job(warm=False))
    return {
        name: {"job": vars(cell.job), "samples": race(rig, name, cell, [r for r in cell.runtimes if r in runtimes])}
        for name, cell in cells(rig).items()
        if name.startswith(tuple(chosen))
    }


def race(rig: Rig, name: str, cell: Cell, runtimes: list[str]) -> dict[str, list[Sample]]:
    samples: dict[str, list[Sample]] = {runtime: [] for runtime in runtimes}
    for _ in range(1 if cell.once else rig.samples):
        for runtime, own in samples.items():
            if own and "cpu" not in own[-1]:
                continue
            limit = 0.0
            if cell.long and not rig.thorough and RUNTIMES[runtime].kind == "peer" and not own:
                limit = BEHIND * fastest(samples)
            own.append(rig.fresh(runtime, replace(cell.job, cpu_limit=limit), name))
            print(f"{name} {runtime}: {progress(own[-1])}", file=sys.stderr)
    return samples


def fastest(samples: dict[str, list[Sample]]) -> float:
    """The least CPU of a peer so far, or 0."""
    peers = [own for runtime, own in samples.items() if RUNTIMES[runtime].kind == "peer" and own]
    return min((median(one["cpu"] for one in own) for own in peers if "cpu" in own[-1]), default=0.0)
