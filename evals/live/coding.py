"""The row-count example as a task for the coding agent, with a file of 1,500 lines that does not fit its window."""

import itertools
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tierline import Agent, Budget, Event, Result, Workspace
from tierline.coding.project import CodingProject
from tierline.coding.session import CodingSession
from tierline.core.messages import ModelBackend
from tierline.foundation.stores import open_store
from tierline.testing import Scripted, call

SITE = Path(__file__).parents[2] / "examples/row_count/site"
PAGE = "web/page.py"
LINES = 1500
TEST_COMMAND = "python3 -B check_page.py"
STEPS = 20
# The window forces a compaction on any model, and keeps each request cheap. Without a max_tokens, a cap in dollars
# would fit the reply into that window too, and leave no room for thinking.
SETTINGS = {"window": 10_000, "max_tokens": 4096}
GOAL = (
    f'The page prints "80,000 row". Run the tests with `{TEST_COMMAND}`. Then read all {LINES:,} lines of {PAGE} '
    "yourself with read_file, once, and read on wherever the result is cut. Do not search in place of reading. "
    "Then fix the page, and run the tests again."
)

_WORDS = (
    ("north", "south", "east", "west", "upper", "lower", "old", "new", "great", "little", "high", "far", "mid", "long"),
    ("oak", "ash", "elm", "pine", "stone", "mill", "salt", "fox", "swan", "rose", "iron"),
    ("hill", "field", "bridge", "wood", "lake", "gate", "green", "park", "port", "town"),
)


@dataclass(frozen=True)
class Attempt:
    result: Result
    events: Sequence[Event]
    fixed: bool

    @property
    def unread_lines(self) -> int:
        results = "\n".join(str(event.value) for event in self.events if event.type == "tool.finished")
        return sum(line.strip() not in results for line in page_lines())

    @property
    def compactions(self) -> list[str]:
        return [event.how for event in self.events if event.type == "context.compacted"]


def page_lines() -> list[str]:
    """The example's page between two tables. The code is far past the first page that is read, so it takes paging."""
    code = (SITE / PAGE).read_text().splitlines()
    regions = [f'    "{" ".join(words)}",' for words in itertools.product(*_WORDS)]
    end = ["]", "", "", *code, "", "", "FORMER_REGIONS = [", *regions[-150:], "]"]
    return ["REGIONS = [", *regions[: LINES - 1 - len(end)], *end]


def make_site(folder: Path) -> Path:
    site = Path(shutil.copytree(SITE, folder / "site", ignore=shutil.ignore_patterns("__pycache__")))
    (site / PAGE).write_text("\n".join(page_lines()) + "\n")
    return site


def sandbox_problem(site: Path) -> str | None:
    return Workspace(site).shell.sandbox_problem


async def passes_tests(site: Path) -> bool:
    """Run the original tests. That is done in the sandbox, since a model has edited the code."""
    shutil.copy(SITE / "check_page.py", site)
    script = Scripted(call("shell", command=TEST_COMMAND), lambda history: history[-1].text)
    result = await Agent(script, tools=[Workspace(site)], store=":memory:").run("Run the tests.")
    return "All 2 tests passed." in (result.output or "")


async def fix_page(model: ModelBackend, site: Path, budget: Budget) -> Attempt:
    """Do what `tierline run --yes GOAL` does in `site`, with a model that is already made."""
    project = CodingProject(consent=lambda folder, settings: False, model=model.name, folder=site, needs_model=False)
    setup = project.start(open_store(":memory:"), {})
    setup.agent = setup.builder.agent(model, None)
    session = CodingSession(setup, "row-count", budget=budget, yes=True)
    try:
        streamed = [event async for event in session.stream(GOAL)]
    finally:
        await session.close()
    return Attempt(streamed[-1].result, await session.events(), await passes_tests(site))
