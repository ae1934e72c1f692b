"""The examples in the README and the docs are run, each page from top to bottom."""

import ast
import inspect
import re
from pathlib import Path

import pytest

from tierline.config.tierline_toml import ProjectConfig, read_config
from tierline.core.events import STORED_EVENT_TYPES
from tierline.testing import Scripted, call

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
@pytest.mark.slow
async def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        result = eval(compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.iscoroutine(result):
            await result


def test_the_readme_example_prints_what_it_says(capsys):
    """With a script in place of the embedded model, which the demo's test runs."""
    (block,) = blocks(ROOT / "README.md", "python")
    exec(block.replace('"local"', "model"), {"model": Scripted(call("order", sku="A-17", units=3))})
    assert capsys.readouterr().out == block.rpartition("# ")[2]


@pytest.mark.parametrize("block", [block for page in PAGES for block in blocks(page, "toml")])
def test_the_configuration_examples_load(tmp_path, block):
    (tmp_path / "tierline.toml").write_text(block)
    assert read_config(tmp_path / "tierline.toml") != ProjectConfig()


def test_every_event_is_documented():
    text = (ROOT / "docs/architecture.md").read_text()
    assert [name for name in STORED_EVENT_TYPES if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text(errors="replace")  # It may be a picture.
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
