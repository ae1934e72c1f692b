import pkgutil
import subprocess
import sys

import tierline
from tests.support.surface import FILE, surface


def test_every_public_name_is_there():
    assert [name for name in tierline.__all__ if getattr(getattr(tierline, name), "__name__", "") != name] == [
        "AnyEvent",
        "StreamEvent",
    ]  # Unions.


def test_names_flags_and_routes_are_as_they_were_pinned():
    assert surface() == FILE.read_text(encoding="utf-8"), "If the change is meant, run: python -m tests.support.surface"


def test_importing_the_package_loads_no_extra():
    heavy = {"mcp", "numpy", "fastembed", "xllamacpp", "pypdf", "markdownify", "genai_prices", "yaml", "aiohttp"}
    heavy |= {"pydantic_monty", "acp", "prompt_toolkit", "tree_sitter", "fastapi", "uvicorn", "a2a", "telegram"}
    heavy |= {"psycopg", "temporalio", "opentelemetry", "huggingface_hub"}
    script = f"import sys; from tierline import *; print(sys.modules.keys() & {heavy})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_names_that_extensions_imported_from_core_are_still_there():
    names = FILE.with_name("core-names-06fc7a2.txt").read_text(encoding="utf-8").split()

    assert len([pkgutil.resolve_name(name) for name in names]) == 95
