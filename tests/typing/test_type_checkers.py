"""The public API under mypy and pyright, both strict, as a user's program meets it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.mypy_cache import mypy_cache

pytestmark = pytest.mark.slow
PROGRAM = Path(__file__).with_name("program.py")


def expected_lines(checker):
    lines = PROGRAM.read_text(encoding="utf-8").splitlines()
    return {number for number, line in enumerate(lines, 1) if re.search(rf"  # error(: {checker})?$", line)}


def check(folder, *command):
    shutil.copy(PROGRAM, folder)
    return subprocess.run([sys.executable, "-m", *command, PROGRAM.name], cwd=folder, capture_output=True, text=True)


@pytest.mark.timeout(400)
def test_mypy_reports_each_mistake_and_nothing_else(tmp_path):
    report = check(tmp_path, "mypy", "--strict", "--follow-imports=silent", "--cache-dir", mypy_cache("user")).stdout

    assert set(map(int, re.findall(r"^program\.py:(\d+): error", report, re.MULTILINE))) == expected_lines("mypy"), (
        report
    )


def test_pyright_reports_each_mistake_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # It would ask the package index for a later version.
    (tmp_path / "pyrightconfig.json").write_text('{"typeCheckingMode": "strict"}')

    found = json.loads(check(tmp_path, "pyright", "--outputjson", "--pythonpath", sys.executable).stdout)

    problems = {one["range"]["start"]["line"] + 1: one["message"] for one in found["generalDiagnostics"]}
    assert problems.keys() == expected_lines("pyright"), "\n".join(map(str, problems.items()))
