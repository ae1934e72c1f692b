"""The support desk and the patterns use only public names, and pass strict type checks with nothing silenced."""

import ast
import json
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = [ROOT / "examples/support_desk", ROOT / "examples/patterns"]
FILES = [file for folder in FOLDERS for file in sorted(folder.glob("*.py"))]
PUBLIC_MODULES = {
    "tierline",
    *(f"tierline.{name}" for name in ("errors", "events", "models", "stores", "testing", "tools")),
}


def private_names(node):
    match node:
        case ast.Import():
            return [one.name for one in node.names if one.name.startswith("tierline")]
        case ast.ImportFrom(module=str(module)) if module.startswith("tierline"):
            public = import_module(module).__all__ if module in PUBLIC_MODULES else ()
            return [f"{module}.{one.name}" for one in node.names if one.name not in public]
        case ast.Attribute(attr=name) if name.startswith("_"):
            return [name]
    return []


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_no_private_name_is_used_and_no_check_is_silenced(file):
    source = file.read_text()

    assert [name for node in ast.walk(ast.parse(source)) for name in private_names(node)] == []
    assert re.findall(r"\bcast\(|# *(?:type|pyright|mypy):|noqa", source) == []


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_mypy_passes_them_in_strict_mode():
    command = [sys.executable, "-m", "mypy", "--strict", *FOLDERS]

    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert checked.stdout == f"Success: no issues found in {len(FILES)} source files\n"


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_pyright_passes_them_in_strict_mode(tmp_path):
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"typeCheckingMode": "strict"}))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable, "-p", tmp_path, *FILES]
    offline = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # Or it asks whether there is a newer version.

    report = json.loads(subprocess.run(command, env=offline, capture_output=True, text=True).stdout)

    assert (report["generalDiagnostics"], report["summary"]["filesAnalyzed"]) == ([], len(FILES))
