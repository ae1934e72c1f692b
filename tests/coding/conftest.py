import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The project folder, of a user who has no skills of their own."""
    folder = tmp_path / "shop [new]"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder
