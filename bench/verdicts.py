"""Reads the comparison's samples as figures, and holds ours to its targets. A failed sample spoils its figure."""

from statistics import median
from typing import Any, NamedTuple

from bench.roster import RUNTIMES
from bench.tables import number, table

Results = dict[str, Any]
TIMES = "\N{MULTIPLICATION SIGN}"
NEAR_FLOOR = 1.5
AIM_MIB = 80
MUST_KB, AIM_KB = 350, 200
LINEAR = 1.15  # How much more a later step may add to the store than an earlier one, given that it grows by pages.


class Figure(NamedTuple):
    title: str
    unit: str
    cell: str
    field: str
    scale: float = 1
    per: str = ""  # The job's field to divide by.
    must: float = 0  # Times less than the best peer.
    aim: float = 0

    def values(self, results: Results, runtime: str, field: str = "") -> list[float]:
        cell, field = results["cells"].get(self.cell, {"samples": {}}), field or self.field
        samples = cell["samples"].get(runtime, [])
        if any("error" in sample or field not in sample for sample in samples):
            return []
        return [sample[field] * self.scale / cell["job"].get(self.per, 1) for sample in samples]

    def of(self, results: Results, runtime: str) -> float | None:
        return median(values) if (values := self.values(results, runtime)) else None

    def stopped(self, results: Results, runtime: str) -> float:
        """The least that this figure would have been for a peer that was stopped, or 0."""
        return sum(self.values(results, runtime, "stopped")) if self.field == "cpu" else 0

    def text(self, results: Results, runtime: str) -> str:
        if values := self.values(results, runtime):
            return number(median(values))
        if self.values(results, runtime, "stopped"):
            return f"over {number(least)}" if (least := self.stopped(results, runtime)) else "stopped"
        return "fails" if results["cells"].get(self.cell, {}).get("samples", {}).get(runtime) else ""

    def best_peer(self, results: Results) -> tuple[float, str] | None:
        """A peer that was stopped counts at what it had used, so stopping one never adds to our lead."""
        names = [name for name, runtime in RUNTIMES.items() if runtime.kind == "peer"]
        peers = [(self.of(results, name) or self.stopped(results, name), name) for name in names]
        return min(((value, name) for value, name in peers if value), default=None)


STEP = Figure("CPU per step, 100 steps", "ms", "steps100", "cpu", 1e3, "steps", 5, 10)
LATE_STEP = Figure("CPU per step, 500 steps", "ms", "steps500", "cpu", 1e3, "steps", 10, 20)
CHUNK = Figure("CPU per chunk, in a burst", "µs", "chunks", "cpu", 1e6, "chunks", 5, 10)
CROWD = Figure("500 runs at once, CPU", "s", "crowd", "cpu", must=4, aim=8)
MEMORY = Figure("500 runs at once, memory", "MiB", "crowd", "mib", must=1)
COLD = Figure("Cold start, CPU", "s", "cold", "process_cpu", must=1.7, aim=2.5)
COLD_WALL = Figure("Cold start, wall", "s", "cold", "process_wall")
STORE = Figure("Store after 100 steps", "KB", "store", "bytes", 1e-3)
PERSISTED_STEP = Figure("CPU per step, first run", "ms", "store", "cpu", 1e3, "steps")
TIMINGS = (STEP, LATE_STEP, CHUNK, CROWD, MEMORY, COLD)


def judged(target: str, met: bool | None) -> str:
    return f"{target}: {'not measured' if met is None else 'met' if met else 'MISSED'}"


def stores(results: Results) -> list[float | None]:
    return [STORE._replace(cell=cell).of(results, "tierline") for cell in ("store", "store200", "store400")]


def targets(figure: Figure, results: Results, ours: float, lead: float | None) -> list[str]:
    """What must be reached and what is aimed at, each with its verdict."""
    if figure is STORE:
        small, middle, large = stores(results)
        linear = large - middle <= LINEAR * 2 * (middle - small) if small and middle and large else None
        must = f"{judged(f'under {MUST_KB} KB', ours < MUST_KB)}; {judged('linear', linear)}"
        return [must, judged(f"under {AIM_KB} KB", ours < AIM_KB)]
    if figure is MEMORY:
        return [judged("less", lead and lead > 1), judged(f"under {AIM_MIB} MiB", ours < AIM_MIB)]
    return [judged(f"{times:g}{TIMES}", lead and lead >= times) for times in (figure.must, figure.aim)]


def verdicts(results: Results) -> str:
    rows = []
    for figure in (*TIMINGS, STORE):
        if not (values := figure.values(results, "tierline")):
            continue
        ours, best = median(values), figure.best_peer(results)
        spread = f" ({number(min(values))} to {number(max(values))})" if values[1:] else ""
        lead = best and best[0] / ours
        peer = f"{number(best[0])}, {results['labels'][best[1]]}" if best else ""
        rounds = (
            [theirs / own for theirs, own in zip(figure.values(results, best[1]), values, strict=False)] if best else []
        )
        swing = f" ({min(rounds):.1f} to {max(rounds):.1f})" if rounds[1:] else ""
        against = [peer, f"{lead:.1f}{TIMES}{swing}" if lead else "", *targets(figure, results, ours, lead)]
        rows.append([f"{figure.title}, {figure.unit}", number(ours) + spread, *against])
        if figure is STEP and (floor := figure.of(results, "floor-journal")):
            near = judged(f"within {NEAR_FLOOR}{TIMES}", ours <= NEAR_FLOOR * floor)
            rows.append(["The same, over the journalled bare loop", f"{ours / floor:.2f}{TIMES}", "", "", "", near])
    return table(["Cell", "Tierline (range)", "Best peer", "Lead (by round)", "Must", "Aim"], rows)


def grid(results: Results, figures: tuple[Figure, ...]) -> str:
    """Every runtime's figures, or nothing if none of them was measured."""
    figures = tuple(figure for figure in figures if figure.cell in results["cells"])
    rows = [[label, *(figure.text(results, name) for figure in figures)] for name, label in results["labels"].items()]
    head = ["Runtime", *(f"{figure.title}, {figure.unit}" for figure in figures)]
    return table(head, [row for row in rows if any(row[1:])]) if figures else ""


def sections(results: Results) -> dict[str, str]:
    sizes = [number(size) if size else "" for size in stores(results)]
    growth = table(["Steps of 1 KB", "100", "200", "400"], [["Tierline's store, KB", *sizes]]) if any(sizes) else ""
    return {
        "timings": grid(results, (*TIMINGS, COLD_WALL)),
        "stores": f"{grid(results, (STORE, PERSISTED_STEP))}\n\n{growth}".strip(),
        "verdicts": verdicts(results),
    }
