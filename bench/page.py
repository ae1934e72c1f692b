"""Every figure of docs/performance.md comes from bench/results. `python -m bench.page` writes them, and the chart."""

import json
import re
from typing import Any

from bench import chart, crashes, growth, verdicts
from bench.environments import ROOT

RESULTS = ROOT / "bench" / "results"
PAGE = ROOT / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
SECTIONS = {"speed": verdicts.sections, "growth": growth.sections, "crashes": crashes.sections}


def conditions(results: dict[str, Any]) -> str:
    samples = results["samples"]
    return (
        "Measured on {date} with Python {python}, on {cores} cores ({processor}), at a load of {load} beforehand. "
    ).format(**results["machine"]) + (f"Medians of {samples}." if samples > 1 else "One sample of each.")


def saved(suite: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{suite}.json").read_text())


def filled(page: str) -> str:
    """The page, with each table between its `<!-- NAME -->` and the next `<!-- end -->`."""
    parts = {}
    for suite, sections in SECTIONS.items():
        if (RESULTS / f"{suite}.json").exists():
            parts |= sections(results := saved(suite)) | {f"{suite} conditions": conditions(results)}
    return re.sub(
        r"<!-- ([a-z ]+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n\n{parts.get(found[1], 'Not measured yet.')}\n\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def write() -> None:
    PAGE.write_text(filled(PAGE.read_text()))
    if (RESULTS / "speed.json").exists():
        CHART.write_text(chart.draw(saved("speed")))
    print(f"Wrote {PAGE}")


if __name__ == "__main__":
    write()
