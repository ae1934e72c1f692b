"""Runs seeded histories on every store, and prints the first that breaks a promise in its smallest form."""

import argparse
import json
import os
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context

from tests.simulation.histories import generate
from tests.simulation.known_faults import KNOWN_FAULTS
from tests.simulation.simulator import STORES, Simulator

BATCH = 250
SHARES = ("memory",) * 5 + ("sqlite",) * 3 + ("postgres",) * 2


def store_of(seed, options):
    return options.store or SHARES[seed % len(SHARES)]


def faulty(options):
    return KNOWN_FAULTS[options.fault].undo_fix() if options.fault else nullcontext()


def sweep(seeds, options):
    counts, failures = Counter(), []
    with Simulator() as simulator, faulty(options):
        for seed in seeds:
            outcome = simulator.run(seed, generate(seed), store_of(seed, options))
            counts += outcome.counts + Counter([f"histories on {store_of(seed, options)}"])
            failures += [(seed, violation) for violation in outcome.violations[:1]]
    return counts, failures


def explain(seed, options):
    store, history = store_of(seed, options), generate(seed)
    with Simulator() as simulator, faulty(options):
        if found := simulator.run(seed, history, store).violations:
            history = simulator.shrink(seed, history, store, found[0].promise)
        outcome = simulator.run(seed, history, store)
    print(*map(json.dumps, history), "", *outcome.trace, "", sep="\n")
    for error in outcome.errors:
        traceback.print_exception(error)
    for violation in outcome.violations:
        print(f"Seed {seed} on {store} breaks '{violation.promise}': {violation.detail}")
    return bool(outcome.violations)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--histories", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="run only this history, and show it")
    parser.add_argument("--store", choices=STORES, help="by default the seed chooses")
    parser.add_argument("--fault", choices=KNOWN_FAULTS, help="take out the fix of this known fault")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if options.seed is not None:
        return explain(options.seed, options)

    seeds, began = range(options.first, options.first + options.histories), time.monotonic()
    batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
    counts, failures = Counter(), []
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        for more, failed in pool.map(sweep, batches, [options] * len(batches)):
            counts += more
            failures += failed
            for seed, violation in failed:
                print(f"--seed {seed}: {violation.promise}: {violation.detail:.300}", flush=True)
    print(*(f"{count:12,} {name}" for name, count in sorted(counts.items())), sep="\n")
    print(f"{len(failures)} of {len(seeds):,} histories break a promise ({time.monotonic() - began:.0f} s).")
    return explain(failures[0][0], options) or True if failures else False
