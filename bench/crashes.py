"""What is left after a process dies, with each runtime's own persistence on. Effects are counted outside the runtime.

The model asks again for any result that it cannot see. So a repeat before the first new request is the runtime's own
doing, and a later one follows from the history that the runtime sent.
"""

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.job import EFFECTS, Job
from bench.rig import Rig, Sample, finish, model, scratch
from bench.roster import PERSISTING
from bench.tables import table

CELLS = ("kill", "approval")
ENTRANTS = (*PERSISTING, "pydantic-ai-dbos")
WRITING = Job(steps=5, latency=200, warm=False, persist=True, writes=True, traced=True)
ASKING = Job(warm=False, traced=True, entry="approval")
FATAL = "k3"
# What the adapter has to do for an approval, besides answering it. DBOS would only wrap Pydantic AI's way.
CARRIED = {
    "tierline": "Nothing",
    "agno": "Nothing",
    "langchain": "Nothing",
    "strands": "Stores the interrupts' ids",
    "openai-agents": "Stores the run's state",
    "pydantic-ai-steps": "Stores both histories, and passes the question up and the answer down",
}


def effects(folder: Path) -> list[tuple[str, float]]:
    lines = (folder / EFFECTS).read_text().splitlines() if (folder / EFFECTS).exists() else []
    return [(key, float(at)) for key, at in map(str.split, lines)]


def kill(rig: Rig, runtime: str, *, resume: bool) -> Sample:
    """Kills a run inside its third write, after the effect, and starts the session again in a new process."""
    with scratch() as folder, model(log := folder / "requests") as url:
        rig = replace(rig, url=url)
        with rig.start(runtime, replace(WRITING, hang_at=FATAL), folder) as victim:
            try:
                deadline = time.monotonic() + 120
                while FATAL not in dict(effects(folder)):
                    if victim.poll() is not None or time.monotonic() > deadline:
                        return {"error": f"The write was never reached: {finish(victim, 1)}"}
                    time.sleep(0.02)
                time.sleep(0.5)  # Writes in the background land, which is the best case for a runtime.
            finally:
                victim.kill()
        killed = time.time()
        ending = rig.sample(runtime, replace(WRITING, resume=resume), folder)
        asked = [one for one in map(json.loads, log.read_text().splitlines()) if one["time"] > killed]
        made = effects(folder)
    first = asked[0] if asked else {"time": time.time(), "body": {"messages": []}}
    calls = [call for message in first["body"]["messages"] for call in message.get("tool_calls") or ()]
    waits = ending.get("answer") == "waiting"
    return {
        "effects": [key for key, _ in made],
        "by_runtime": any(killed < at < first["time"] for _, at in made),
        "told": any(FATAL in call["function"]["arguments"] for call in calls),
        "waits": waits,
        **({"error": ending["error"]} if "error" in ending and not waits else {}),
    }


def approval(rig: Rig, runtime: str) -> Sample:
    """A subagent writes, and asks to write again. That process ends, and another approves and goes on."""
    with scratch() as folder:
        for job, due in [(ASKING, ["k1"]), (replace(ASKING, resume=True), None)]:
            sample = rig.sample(runtime, job, folder)
            made = [key for key, _ in effects(folder)]
            if "error" in sample or (due and made != due):
                return {"effects": made, "error": sample.get("error", "It wrote without approval.")}
        return {"effects": made}


def measure(rig: Rig, chosen: Sequence[str], runtimes: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for runtime in runtimes:
        own = found[runtime] = {}
        if "kill" in chosen:
            own |= {"resumed": kill(rig, runtime, resume=True), "repeated": kill(rig, runtime, resume=False)}
        if "approval" in chosen and runtime in CARRIED:
            own["approval"] = approval(rig, runtime)
        print(f"crashes {runtime}: {own}", file=sys.stderr)
    return found


def after_kill(sample: Sample) -> str:
    made = sample.get("effects", [])
    if made.count(FATAL) < 2:
        if "error" in sample:
            return "Once, and the run fails" if made else "Not measured"
        return "Once: a person is asked" if sample["waits"] else "Once"
    if sample["by_runtime"]:
        return "Twice: the runtime runs it again"
    if made.count("k1") > 1:
        return "Twice, as are the writes before it"
    return f"Twice: the model {'sees the call, and nothing stops another' if sample['told'] else 'sees no trace of it'}"


def after_approval(sample: Sample) -> str:
    if "error" in sample:
        return "Fails"
    return "Each write once" if sample["effects"] == ["k1", "k2"] else "A write is repeated"


def sections(results: dict[str, Any]) -> dict[str, str]:
    found = [(name, results["labels"][name], own) for name, own in results["cells"].items()]
    kills = [
        [label, *map(after_kill, (own["resumed"], own["repeated"]))] for _, label, own in found if "resumed" in own
    ]
    asks = [
        [label.partition(",")[0], after_approval(own["approval"]), CARRIED[name]]
        for name, label, own in found
        if "approval" in own
    ]
    return {
        "kill": table(["The write is made", "On resume", "When the request is sent again"], kills) if kills else "",
        "approval": table(["Runtime", "Outcome", "What the application adds"], asks) if asks else "",
    }
