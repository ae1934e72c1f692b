"""Where the tests that run mypy keep its cache."""

import os
from pathlib import Path


def mypy_cache(name: str) -> Path:
    """A folder for each set of options, because a run with other options replaces what is cached."""
    return Path(__file__).parents[2] / os.environ.get("MYPY_CACHE_DIR", ".mypy_cache") / name
