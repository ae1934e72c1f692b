"""The store contract, as a user runs it."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import minimal_store
from tierline.testing import StoreContract

UNFENCED = """
import pytest
from minimal_store import MinimalStore
from tierline.testing import StoreContract

class Unfenced(MinimalStore):
    def _require_lease(self, lease):
        pass

    async def ids(self, after, limit):
        return ["wrong"]

class TestUnfenced(StoreContract):
    @pytest.fixture
    def store(self):
        return Unfenced()
"""


class TestMinimalStore(StoreContract):
    @pytest.fixture
    def store(self):
        return minimal_store.MinimalStore()


@pytest.mark.slow
def test_with_no_plugin_a_faulty_store_fails_and_the_values_are_shown(tmp_path, monkeypatch):
    (tmp_path / "test_unfenced.py").write_text(UNFENCED)
    monkeypatch.setenv("PYTHONPATH", str(Path(minimal_store.__file__).parent))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    command = [sys.executable, "-m", "pytest", "-q", "-W", "error"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "5 failed" in done.stdout
    assert "DID NOT RAISE" in done.stdout
    assert "assert ['wrong'] == ['a b', 'b']" in done.stdout


@pytest.mark.slow
def test_the_other_test_tools_need_no_pytest():
    script = "import sys; from tierline.testing import *; print('pytest' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
