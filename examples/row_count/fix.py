"""A page prints "80,000 row". The agent runs the tests, reads the code, fixes it, and runs the tests again.

It works on a copy of `site`, and may write only under `web/`, so it cannot "fix" the tests instead.
"""

import argparse
import asyncio
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tierline import Agent, Budget, Model, Workspace, tool
from tierline.testing import Scripted, call

GOAL = 'The page prints "80,000 row". Run the tests, read the file that fails, fix it, and run the tests again.'
INSTRUCTIONS = "You fix bugs in a small site. If you lack a tool that you need, stop and say so."


def brain(history: Sequence[Any]) -> Any:
    """Stands in for a model: chooses the next move from the last result."""
    last = history[-1]
    match getattr(last, "name", None):
        case None:
            return call("run_tests")
        case "run_tests" if last.failed:
            return "I cannot check a fix without running the tests. I need a run_tests tool."
        case name if last.failed:
            return f"I stopped, because {name} failed. {last.text}"
        case "run_tests" if "FAILED" in last.text:
            return call("read_file", path="web/page.py")
        case "read_file":
            return call("edit_file", path="web/page.py", old='"row"', new='"row" if count == 1 else "rows"')
        case "edit_file":
            return call("run_tests")
        case _:
            return 'Fixed: the page now prints "80,000 rows", and the tests pass.'


def tools_for(site: Path) -> tuple[Workspace, Any]:
    # This runs code that the model has edited, with no sandbox. Use a model that you would trust with that.
    @tool(effect="idempotent", timeout=90)
    def run_tests() -> str:
        """Run the site's tests."""
        done = subprocess.run(
            [sys.executable, "-B", "check_page.py"], cwd=site, capture_output=True, text=True, timeout=60
        )
        return done.stdout + done.stderr

    return Workspace(site, write=["web"], tools=["read_file", "write_file", "edit_file"]), run_tests


def build(site: Path, model: Model | Scripted, *, can_test: bool = True) -> Agent:
    files, run_tests = tools_for(site)
    tools = [files, *([run_tests] if can_test else [])]
    return Agent(model, name="fixer", instructions=INSTRUCTIONS, tools=tools, budget=Budget(steps=12), store=":memory:")


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a live model, such as local; by default the scripted brain")
    parser.add_argument("--base-url")
    parser.add_argument("--without-tests", action="store_true", help="take the run_tests tool away")
    flags = parser.parse_args()
    model = Model(flags.model, base_url=flags.base_url) if flags.model else Scripted(brain)

    with tempfile.TemporaryDirectory() as scratch:
        site = Path(shutil.copytree(Path(__file__).with_name("site"), Path(scratch, "site")))
        async for event in build(site, model, can_test=not flags.without_tests).stream(GOAL):
            if event.type == "tool.requested":
                print(f"-> {event.tool} {event.arguments}", flush=True)
            elif event.type == "tool.finished":
                print(f"   {event.outcome}: {event.value!r}", flush=True)
    result = event.result
    print(f"{result.status} in {result.steps} steps: {result.output or result.error!r}")
    return result.status != "completed"


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
