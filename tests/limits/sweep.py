"""`make limits`: tries limits of size and nesting, each in a process with a cap on memory and processor time.

At a limit the work must succeed. Past it must come the documented refusal, and never a kill.
Arguments choose the trials whose names begin with them.
"""

import asyncio
import inspect
import os
import re
import resource
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from tests.limits.document import ROOT
from tests.limits.trial import LIMITS, TRIALS

MEMORY = 1 << 30
CPU_SECONDS = 60

for area in ("runs", "files", "documents", "flowgram", "openapi", "servers", "stores", "coding", "instructions"):
    import_module(f"tests.limits.trials_of_{area}")

# By reason, the beginnings of the names of rows that have no trial.
NOT_TRIED = {
    "It bounds time, a rate or work at once, and not size": [
        "Runs: Unusable",
        "Runs: Starts",
        "Runs: Requests in a row",
        "Runs: Time",
        "Tools: Times",
        "Runs: A hub's",
        "OpenAPI: A read of",
        "Runs: A resumed",
        "Runs: Iterations",
        "Tools: A call's time",
        "Tools: Questions",
        "Models: A server's",
        "Models: A key function",
        "Models: Changed",
        "Models: Continuations",
        "Models: Asking",
        "Strategies: A script's computing",
        "Strategies: A script's reads",
        "Strategies: Rounds",
        "FlowGram: Scripts at once",
        "Files: Time",
        "MCP client: Starting",
        "MCP client: Listing",
        "MCP client: Connections",
        "MCP client: Times",
        "MCP client: Calls",
        "Rewind: Time",
        "Hooks: A hook's time",
        "Hooks: Times",
        "Command line: The wait",
        "Knowledge: Another",
        "Web: Conversions",
        "Policy: `expires`",
        "A2A: An outage",
        "Telegram: Messages and",
        "SQLite:",
        "Ledger:",
        "Replay: The wait",
        "Deploy check: The time",
        "Deploy check: Placeholders",
        "Evals: Attempts",
        "Evals: Resumes",
    ],
    "It only shortens or passes over what another limit has bounded": [
        "Runs: A goal, message",
        "Runs: A summary",
        "Tools: A query",
        "Tools: Exceptions",
        "Models: Rotating",
        "Models: The readable",
        "Strategies: A prompt",
        "Strategies: A plan",
        "Strategies: One result",
        "Skills: Descriptions",
        "Knowledge: Keywords",
        "Knowledge: A query and",
        "Memory: Words",
        "Policy: Words",
        "OpenAPI: An operation's",
        "A2A: A data part",
        "Telemetry:",
        "Replay: A diff",
        "Deploy check: A report",
        "Evals: A result",
        "Evals: What a judge",
    ],
    "It bounds a setting in the programmer's own code or files": [
        "Strategies: Your own",
        "Admin:",
        "MCP client: A `headers`",
        "Policy: An example",
        "Policy: A glob",
        "Audit: The key",
    ],
    "Input at the limit takes minutes to make, or more memory than the cap": [
        "Runs: The events",
        "Models: An image",
        "Rewind: A folder",
        "Audit: An exported",
    ],
    "It needs a model's weights, Postgres, Temporal, a browser or a terminal": [
        "Embedded model:",
        "Embeddings:",
        "Postgres:",
        "Fleet:",
        "Lab:",
        "Terminal:",
        "Rewind: A file",
    ],
    "It needs one of Tierline's own servers or bots, which this sweep does not start": [
        "Service:",
        "AG-UI:",
        "MCP server:",
        "Editors:",
        "FlowGram: Keys",
        "A2A: Sessions",
        "A2A: A page",
        "A2A: A request",
        "Telegram: Questions that",
        "Telegram: Conversations",
    ],
}


def reason_not_tried(row):
    return next((reason for reason, rows in NOT_TRIED.items() if row.startswith(tuple(rows))), None)


def run_capped(name):
    """Whether the trial passed, and a line about it."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {"PATH": os.environ["PATH"], "HOME": folder, "TMPDIR": folder, "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", "tests.limits.sweep", "--here", name]
        environment["OPENBLAS_NUM_THREADS"] = "1"  # Each thread's buffer would count against the cap.
        ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if ended.returncode:
        return False, f"exit {ended.returncode}: {ended.stdout[-300:]} {ended.stderr[-700:]}"
    return True, ended.stdout.splitlines()[-1]


def _outcome(attempt, size):
    os.chdir(tempfile.mkdtemp())
    os.environ["XDG_DATA_HOME"] = tempfile.mkdtemp()
    print(f"size {size:,}", flush=True)
    try:
        outcome = attempt(size)
        return str(asyncio.run(outcome) if inspect.iscoroutine(outcome) else outcome)
    except ValueError as error:
        return f"error: {error}"


def _run_here(name):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, attempt, limit, refusal, far, slack = TRIALS[name]
    outcome = _outcome(attempt, limit - slack)
    if "MemoryError" in outcome or (refusal and (outcome.startswith("error:") or re.search(refusal, outcome))):
        sys.exit(f"At the limit: {outcome:.600}")
    past = limit + slack + 1
    for size in sorted({past, max(far, past)}) if refusal else ():
        if not re.search(refusal, outcome := _outcome(attempt, size)):
            sys.exit(f"Past the limit: {outcome:.600}")
    used = resource.getrusage(resource.RUSAGE_SELF)
    # In KiB. `ru_maxrss` would count the peak of the process that started this one.
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    if peak << 10 > 0.9 * MEMORY:  # A MemoryError may have been caught, and reported in other words.
        sys.exit(f"It took {peak >> 10} MiB, which is nearly all that it had: {outcome:.300}")
    print(f"{used.ru_utime + used.ru_stime:4.1f} s {peak >> 10:4} MiB  {outcome[:70]!r}")


def main(chosen):
    failures = 0
    for name in TRIALS:
        if not chosen or name.startswith(chosen):
            passed, line = run_capped(name)
            failures += not passed
            print(f"{'ok    ' if passed else 'FAILED'} {name:32} {line}", flush=True)
    if not chosen:
        tried = {trial.row for trial in TRIALS.values()}
        for reason in NOT_TRIED:
            rows = [row for row in LIMITS if row not in tried and reason_not_tried(row) == reason]
            print(f"\nNot tried. {reason}:", *rows, sep="\n  ")
        print(f"\n{len(TRIALS)} trials of {len(tried)} of the {len(LIMITS)} rows, and {failures} failed.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(_run_here(sys.argv[2]) if sys.argv[1:2] == ["--here"] else main(tuple(sys.argv[1:])))
