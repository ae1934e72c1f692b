"""`make bench ARGS="..."`. Everything is installed first, and then measured on a network that has only loopback."""

import argparse
import json
import os
import platform
import resource
import shutil
import socket
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from bench import crashes, growth, page, speed
from bench.environments import ROOT, python
from bench.rig import Rig, model
from bench.roster import FLOORS, RUNTIMES

SUITES = {"speed": speed, "growth": growth, "crashes": crashes}
OFFLINE = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--unshare-pid", "--proc", "/proc", "--die-with-parent"]


def arguments() -> argparse.Namespace:
    listed = "; ".join(f"{name}: {' '.join(suite.CELLS)}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser("python -m bench", description="Measures Tierline and its peers.")
    add = parser.add_argument
    add("cells", nargs="*", default=["speed"], help=f"all, suites or cells; by default speed. {listed}")
    add("--runtimes", nargs="+", choices=[*RUNTIMES, "floors"], metavar="NAME", help=f"floors {' '.join(RUNTIMES)}")
    add("--samples", type=int, default=3, help="fresh processes for each figure (3)")
    add("--thorough", action="store_true", help="let slow peers finish the long cells")
    add("--shrink", type=int, default=1, metavar="N", help="divide every size by N, to try the harness")
    add("--profile", action="store_true", help="save cProfile's account of each cell, which spoils its figure")
    add("--here", action="store_true", help="install nothing, and use this interpreter")
    add("--out", type=Path, default=ROOT / "build" / "bench", help="the folder for the results (build/bench)")
    add("--publish", action="store_true", help="put the results in bench/results and docs/performance.md")
    given = parser.parse_args()
    known = {"all", *SUITES, *(cell for suite in SUITES.values() for cell in suite.CELLS)}
    if unknown := set(given.cells) - known:
        parser.error(f"There is no cell {min(unknown)}. Choose from {listed}.")
    if min(given.samples, given.shrink) < 1:
        parser.error("--samples and --shrink must be 1 or more.")
    partial = given.runtimes or given.shrink > 1 or given.profile or given.here or {*given.cells} - {"all", *SUITES}
    if given.publish and partial:
        parser.error("--publish takes whole suites, with no --runtimes, --shrink, --profile or --here.")
    if sys.platform != "linux":
        parser.error("The benchmark needs Linux.")
    given.runtimes = [*given.runtimes, *FLOORS * ("floors" in given.runtimes)] if given.runtimes else list(RUNTIMES)
    return given


def offline() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def go_offline() -> None:
    if offline():
        return
    if shutil.which("bwrap") and not subprocess.run([*OFFLINE, "true"], capture_output=True).returncode:
        if not os.environ.get("BENCH_INSIDE"):  # Some kernels give every network a few dead tunnels.
            command = [*OFFLINE, sys.executable, "-m", "bench", *sys.argv[1:]]
            os.execvpe("bwrap", command, os.environ | {"BENCH_INSIDE": "1"})
    else:
        print("Without bubblewrap, only their own settings keep the peers off the network.", file=sys.stderr)


def machine() -> dict[str, Any]:
    processor = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
    return {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "python": platform.python_version(),
        "processor": processor or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "load": round(os.getloadavg()[0], 2),
        "offline": offline(),
    }


def failed(found: Any, ours: bool = False) -> bool:
    """Whether a sample of Tierline's went wrong, anywhere in a suite's results."""
    if isinstance(found, dict):
        return (ours and "error" in found) or any(failed(v, ours or k == "tierline") for k, v in found.items())
    return isinstance(found, list) and any(failed(item, ours) for item in found)


def main() -> None:
    given = arguments()
    plan = {}
    for name, suite in SUITES.items():
        cells = [cell for cell in suite.CELLS if {"all", name, cell} & {*given.cells}]
        if cells and (runtimes := [runtime for runtime in suite.ENTRANTS if runtime in given.runtimes]):
            plan[name] = cells, runtimes
    if not plan:
        raise SystemExit("None of those runtimes takes part in those cells.")
    for runtime in [runtime for _, runtimes in plan.values() for runtime in runtimes if not given.here]:
        python(RUNTIMES[runtime].environment)
    go_offline()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    out, wrong = given.out.resolve(), False
    out.mkdir(parents=True, exist_ok=True)
    with model() as url:
        rig = Rig(url, given.samples, given.shrink, given.thorough, out if given.profile else None, given.here)
        for name, (cells, runtimes) in plan.items():
            results = {"machine": machine(), "samples": rig.samples, "shrink": rig.shrink}
            results["labels"] = {key: runtime.label for key, runtime in RUNTIMES.items() if key in runtimes}
            results["cells"] = SUITES[name].measure(rig, cells, runtimes)
            (file := out / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")
            print("", *filter(None, page.SECTIONS[name](results).values()), f"Saved as {file}", sep="\n\n", flush=True)
            wrong |= failed(results["cells"])
    if rig.shrink > 1:
        print(f"Every size was divided by {rig.shrink}, so titles and verdicts do not apply.")
    if wrong:
        raise SystemExit("Tierline failed a check. The results have the error.")
    if given.publish:
        page.RESULTS.mkdir(exist_ok=True)
        for name in plan:
            shutil.copy(out / f"{name}.json", page.RESULTS)
        page.write()


if __name__ == "__main__":
    main()
