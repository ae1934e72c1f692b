"""The benchmark, for Tierline and the floor at a tiny size. What it finds is checked, and never how long it took."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench import chart, page

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_harness_checks_and_reports_a_tiny_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tiny = ["--runtimes", "tierline", "floor-journal", "--shrink", "50", "--samples", "1", "--here", "--out", tmp_path]

    done = subprocess.run(
        [sys.executable, "-m", "bench", "crowd", "approval", *tiny], cwd=ROOT, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    cell = json.loads((tmp_path / "speed.json").read_text())["cells"]["crowd"]
    assert (cell["job"]["together"], cell["job"]["steps"]) == (10, 5)
    stored = {runtime: sample["bytes"] > 10 * 5 * 1024 for runtime, (sample,) in cell["samples"].items()}
    assert stored == {"tierline": True, "floor-journal": True}
    assert "less: not measured" in done.stdout  # With no peer there is no verdict.
    crashes = json.loads((tmp_path / "crashes.json").read_text())["cells"]
    assert crashes == {"tierline": {"approval": {"effects": ["k1", "k2"]}}}


def test_the_page_and_its_chart_show_the_saved_results():
    assert page.PAGE.read_text() == page.filled(page.PAGE.read_text())
    assert page.CHART.read_text() == chart.draw(page.saved("speed"))
