"""The row-count example in the Agent Lab. Choose the scripted brain or a live model, and watch it work.

Each session has its own copy of `site`, and an edit waits for your approval.
"""

import argparse
import asyncio
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fix import GOAL, INSTRUCTIONS, brain, tools_for

from tierline import Agent, Budget, Context, Hub, Model, Policy, TierlineError, serve_http
from tierline.testing import Scripted


class Sites:
    """A toolset that gives each session the tools of a fresh site."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._tools: dict[str, Any] = {}

    async def tools(self, ctx: Context) -> Sequence[Any]:
        if ctx.session not in self._tools:
            site = shutil.copytree(Path(__file__).with_name("site"), self._scratch / str(len(self._tools)))
            self._tools[ctx.session] = tools_for(Path(site))
        files, run_tests = self._tools[ctx.session]
        return [run_tests, *await files.tools(ctx)]


async def unhurried(history: Sequence[Any]) -> Any:
    await asyncio.sleep(0.3)  # Long enough to see each step arrive.
    return brain(history)


def agents(scratch: Path, model: Model) -> list[Agent]:
    policy = Policy(ask=["edit_file", "write_file"])
    shared = {"instructions": INSTRUCTIONS, "tools": [Sites(scratch)], "policy": policy, "budget": Budget(steps=12)}
    choices = [
        ("scripted", Scripted(unhurried), "A few lines of Python choose each move. It needs no key."),
        ("live", model, "A real model chooses each move."),
    ]
    return [Agent(model, name=name, description=about, store=":memory:", **shared) for name, model, about in choices]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="the live model; by default that of your key, or else the embedded one")
    parser.add_argument("--base-url")
    parser.add_argument("--port", type=int, default=8000)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(f"In the Lab, send: {GOAL}", file=sys.stderr)
        serve_http(Hub(agents(Path(scratch), Model(flags.model, base_url=flags.base_url)), drain=1), port=flags.port)


if __name__ == "__main__":
    try:
        main()
    except TierlineError as error:
        raise SystemExit(f"error: {error}") from None
