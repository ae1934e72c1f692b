"""Times glob and grep on a made-up tree of 100,000 files, against ripgrep on the same tree in the same run."""

import argparse
import asyncio
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tierline.capabilities.workspace import Workspace
from tierline.capabilities.workspace.access.boundary import WorkspaceBoundary
from tierline.capabilities.workspace.access.guarded_paths import SETTLE_NS, GuardedPathFinder

# The tool, its pattern, and ripgrep's arguments for the same job.
JOBS = [
    ("glob", "**/module7/file3.py", ["--files", "--glob", "**/module7/file3.py"]),
    ("grep", "total_3_7_11\\b", ["-n", "total_3_7_11\\b"]),
    ("grep", r"def \w+_7_11\(items, step=19", ["-n", r"def \w+_7_11\(items, step=19"]),
    ("grep", r"_3_7_11\([^)]*\)", ["-n", r"_3_7_11\([^)]*\)"]),
]


def build(root, packages):
    """Each package has 2,000 files of 60 lines, and an ignore file that hides 100 more."""
    for package in range(packages):
        for module in range(100):
            (folder := root / f"package{package}/module{module}").mkdir(parents=True)
            (folder / "made.log").write_text("def total_3_7_11(items):\n")
            for file in range(20):
                name = f"total_{package}_{module}_{file}"
                text = "".join(f"def {name}(items, step={n}):\n    return sum(items[::step])\n\n" for n in range(20))
                (folder / f"file{file}.py").write_text(text)
        (root / f"package{package}/.gitignore").write_text("*.log\n")


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def compare(root, tool, pattern, arguments, rounds):
    """The two take turns, so that a busy moment slows both."""
    invocation = Workspace(root, tools=[tool]).offered[0].bind({"pattern": pattern})
    command = ["rg", "--no-config", "--hidden", "--no-require-git", *arguments]
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(timed(lambda: asyncio.run(invocation.run(None))))
        theirs.append(timed(lambda: subprocess.check_output(command, cwd=root, stdin=subprocess.DEVNULL, text=True)))
    if (lines := sorted(ours[0][1].splitlines())) != sorted(theirs[0][1].splitlines()):
        sys.exit(f"{tool} {pattern} and ripgrep found different things.")
    one, other = (statistics.median(seconds for seconds, _ in runs) for runs in (ours, theirs))
    print(f"{tool} {pattern:32} {len(lines):3} results {one:6.2f} s   ripgrep {other:5.2f} s   ratio {one / other:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packages", type=int, default=50, help="Of 2,000 files each; from 4 to 200.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not shutil.which("rg"):
        sys.exit("This compares with ripgrep. Install it first.")
    with tempfile.TemporaryDirectory() as folder:
        build(root := Path(folder), options.packages)
        time.sleep(SETTLE_NS / 10**9)
        for job in JOBS:
            compare(root, *job, options.rounds)
        survey = GuardedPathFinder(WorkspaceBoundary(root, None, None, ()))
        first, later = (timed(survey.guarded)[0] for _ in range(2))
        print(f"Finding the files to guard: {first:.2f} s before the first command, {later:.2f} s before a later one")


if __name__ == "__main__":
    main()
