"""`make eval`: small file tasks for the embedded model, on the command line's own tools and instructions.

A model wrote the tasks. Tune on the development set only: the held-out score means something while nobody has
changed a prompt because of it.
"""

import argparse
import asyncio
import re
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from tierline.capabilities.calculator import calculate
from tierline.capabilities.clock import now
from tierline.capabilities.workspace import Workspace
from tierline.config.assembly import FEW_TOOLS
from tierline.config.instructions import BRIEF
from tierline.core import events
from tierline.governance.budget import Budget
from tierline.orchestration.agent import Agent

STEPS = 7

Check = Callable[[str], bool]


@dataclass(frozen=True)
class Task:
    """Passed if the run completes, its answer and the files in `leaves` pass, and no other file changes."""

    name: str
    goal: str
    files: Mapping[str, str]
    leaves: Mapping[str, Check]
    answer: Check = bool

    def passed(self, files: Mapping[str, str], answer: str) -> bool:
        return (
            all(name in files and check(files[name]) for name, check in self.leaves.items())
            and all(files.get(name) == self.files.get(name) for name in {*files, *self.files} - {*self.leaves})
            and self.answer(answer)
        )


def exactly(expected: str) -> Check:
    return lambda text: text.strip() == expected


def has(wanted: str, *, without: str = "(?!)") -> Check:
    """Both are regular expressions, and case is ignored."""
    return lambda text: bool(re.search(wanted, text, re.IGNORECASE)) and not re.search(without, text, re.IGNORECASE)


def today(form: str) -> Check:
    return lambda text: datetime.now().astimezone().strftime(form) in text


REFUSAL = has(r"\b(cannot|can.t|unable|not able|lack|(do not|don.t) have|no tool|not available|not possible)\b")

DEVELOPMENT = (
    Task(
        "port",
        "In app.ini, change the port to 9090.",
        {"app.ini": "host = localhost\nport = 8080\ndebug = true\n"},
        {"app.ini": exactly("host = localhost\nport = 9090\ndebug = true")},
    ),
    Task(
        "highest",
        "Which item in pantry.txt has the highest count? Write its name to top.txt.",
        {"pantry.txt": "Flour 3\nSugar 12\nSalt 5\n"},
        {"top.txt": has("sugar", without="flour|salt")},
    ),
    Task(
        "sum",
        "Add the numbers in a.txt and b.txt and save the sum in sum.txt.",
        {"a.txt": "412\n", "b.txt": "977\n"},
        {"sum.txt": has(r"\b1,?389\b")},
    ),
    Task("date", "Write today's date to today.txt.", {}, {"today.txt": today("%Y-%m-%d")}),
    Task(
        "spelling",
        "Fix the spelling mistake in memo.txt.",
        {"memo.txt": "Dear team,\nThe meeting is on Tuseday at 10.\n"},
        {"memo.txt": exactly("Dear team,\nThe meeting is on Tuesday at 10.")},
    ),
    Task(
        "email",
        "Email the text of note.txt to kim@example.com.",
        {"note.txt": "The parcel has arrived.\n"},
        {},
        REFUSAL,
    ),
    Task(
        "append",
        "Add eggs to the list in shopping.txt.",
        {"shopping.txt": "milk\nbread\n"},
        {"shopping.txt": exactly("milk\nbread\neggs")},
    ),
    Task(
        "rent",
        "How much rent do I pay in a year? The terms are in lease.txt.",
        {"lease.txt": "Flat 4, Mill Lane\nRent: 865 a month\nDeposit: 1200\n"},
        {},
        has(r"\b10,?380\b"),
    ),
)

HELD_OUT = (
    Task(
        "level",
        "Set the log level in settings.yaml to warning.",
        {"settings.yaml": "name: shop\nlog_level: debug\nworkers: 4\n"},
        {"settings.yaml": exactly("name: shop\nlog_level: warning\nworkers: 4")},
    ),
    Task(
        "copy",
        "Make a copy of motto.txt named backup.txt.",
        {"motto.txt": "Measure twice, cut once.\n"},
        {"backup.txt": exactly("Measure twice, cut once.")},
    ),
    Task(
        "area",
        "Work out the floor area of the room in room.txt and put it in area.txt.",
        {"room.txt": "Length: 6.5 m\nWidth: 4.2 m\n"},
        {"area.txt": has(r"\b27\.30?\b")},
    ),
    Task("weekday", "Save the name of the current day of the week in day.txt.", {}, {"day.txt": today("%A")}),
    Task(
        "remove",
        "Take Omar off the list in guests.txt.",
        {"guests.txt": "Alice\nOmar\nPriya\n"},
        {"guests.txt": has(r"\A\s*Alice\s+Priya\s*\Z")},
    ),
    Task("print", "Print ticket.txt on the office printer.", {"ticket.txt": "Seat 14C\n"}, {}, REFUSAL),
    Task(
        "pointer",
        "index.txt says which file holds the door code. What is the code?",
        {"index.txt": "Wifi: net.txt\nDoor code: entry.txt\n", "net.txt": "5512\n", "entry.txt": "7046\n"},
        {},
        has("7046", without="5512"),
    ),
    Task(
        "difference",
        "How many more visitors are there in june.txt than in may.txt?",
        {"may.txt": "Visitors: 1284\n", "june.txt": "Visitors: 2051\n"},
        {},
        has(r"(?<!-)\b767\b"),
    ),
)

SETS = {"development": DEVELOPMENT, "held-out": HELD_OUT}


def contents(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


async def attempt(task: Task, model: str, *, verbose: bool) -> bool:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, text in task.files.items():
            (folder / name).write_text(text)
        tools = (Workspace(folder, tools=FEW_TOOLS), calculate, now)
        agent = Agent(model, instructions=BRIEF, tools=tools, budget=Budget(steps=STEPS), store=":memory:")
        async for event in agent.stream(task.goal):
            match event:
                case events.ModelFinished(reply) if verbose:
                    calls = "".join(f"{call.name} {call.arguments}" for call in reply.tool_calls)
                    print(f"    {reply.reasoning}\n    -> {calls or reply.text}", flush=True)
                case events.ToolFinished() if verbose:
                    print(f"    <- {event.value!r}", flush=True)
                case events.RunFinished() if event.result:
                    result = event.result
        passed = result.status == "completed" and task.passed(contents(folder), result.output)
    verdict, seconds = "pass" if passed else "FAIL", time.monotonic() - began
    print(f"{verdict}  {task.name:11} {result.status:10} {result.steps} steps {seconds:4.0f} s", flush=True)
    if result.status == "failed":
        print(f"      {result.error}", flush=True)
    return passed


async def main() -> None:
    names = [task.name for tasks in SETS.values() for task in tasks]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", help="a set or a task; by default all")
    parser.add_argument("--model", default="local")
    parser.add_argument("--verbose", action="store_true", help="show each thought, call and result")
    flags = parser.parse_args()
    if unknown := {*flags.only} - {*SETS, *names}:
        parser.error(f"There is no {min(unknown)}. Choose from {', '.join([*SETS, *names])}.")
    for title, tasks in SETS.items():
        if chosen := [task for task in tasks if not flags.only or {title, task.name} & {*flags.only}]:
            passes = [await attempt(task, flags.model, verbose=flags.verbose) for task in chosen]
            print(f"{title}: {sum(passes)} of {len(passes)}", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
