"""Conventions that let a reader find their way by names alone."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

import tierline

PACKAGE = Path(tierline.__file__).parent
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def modules():
    return {str(file.relative_to(PACKAGE)): ast.parse(file.read_bytes()) for file in PACKAGE.rglob("*.py")}


def test_no_two_classes_share_a_name(modules):
    places = defaultdict(list)
    for name, module in modules.items():
        for node in module.body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(name)

    assert {name: files for name, files in places.items() if len(files) > 1} == {}


def test_every_module_has_a_docstring(modules):
    assert [name for name, module in modules.items() if not ast.get_docstring(module)] == []
