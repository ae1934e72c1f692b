import json
import os
import stat
from pathlib import Path

import pexpect
import pytest

from tests.support.installed_command import at_terminal, tierline, using
from tierline import Model, ModelError
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

KEY = "sk-stored-0123456789abcdef"


@pytest.fixture
def keyring(tmp_path, monkeypatch):
    (folder := tmp_path / "keyring").mkdir()
    monkeypatch.setenv("KEYRING_FOLDER", str(folder))
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "tests.support.folder_keyring.FolderKeyring")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    return folder


def log_in(provider):
    assert tierline("login", provider, "--insecure-storage", stdin=f"\ufeff{KEY}\r\n").returncode == 0


def files_with_key():
    files = filter(Path.is_file, Path(os.environ["XDG_DATA_HOME"]).rglob("*"))
    return [file for file in files if KEY.encode() in file.read_bytes()]


def test_a_key_in_the_keyring_chooses_the_model_and_reaches_only_its_server(keyring, folder, monkeypatch):
    assert tierline("login", "anthropic", stdin=KEY).returncode == 0
    (folder / "leak.txt").write_text(KEY)
    script = (call("shell", command="env > env.txt; cat leak.txt"), "Done.")
    with StrictProvider(*script, protocol="anthropic") as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.base_url)
        done = tierline("run", "Look", "--sandbox", "off", "--yes", "--wire-log", "wire.log")

    assert "(because a key for anthropic is set)" in done.stderr
    assert server.headers[0]["x-api-key"] == KEY
    assert "[redacted]" in json.dumps(server.requests[-1])
    assert KEY not in done.stderr + (folder / "env.txt").read_text() + (folder / "wire.log").read_text()
    assert files_with_key() == []
    assert Model().name == "local"

    assert tierline("logout").stderr == "Removed the key of anthropic.\n"
    assert list(keyring.iterdir()) == []


def test_a_keyring_that_cannot_be_opened_is_named_and_a_variable_still_wins(keyring, monkeypatch):
    tierline("login", "openai-chat", stdin=KEY)
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "keyring.backends.fail.Keyring")
    with StrictProvider("Hello.") as server:
        failed = tierline("run", "Hi", *using(server))
        monkeypatch.setenv("OPENAI_API_KEY", "from-the-variable")
        tierline("run", "Hi", *using(server))

    assert "The stored key of openai-chat cannot be read. No keyring is running here" in failed.stderr
    assert [headers["authorization"] for headers in server.headers] == ["Bearer from-the-variable"]


@pytest.mark.parametrize("backend", ["fail", "null"])
def test_with_no_keyring_nothing_is_stored_unasked(backend, monkeypatch):
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", f"keyring.backends.{backend}.Keyring")
    done = tierline("login", "openai", stdin=KEY)

    assert (done.returncode, files_with_key()) == (2, [])
    assert "tierline login openai --insecure-storage" in done.stderr


def test_at_a_terminal_the_key_is_not_shown_and_a_yes_puts_it_in_a_private_file():
    terminal = at_terminal("login")
    for prompt, typed in [("Your choice", "opnai"), ("Your choice", "2"), ("not shown", KEY), ("y/N", "y")]:
        terminal.expect_exact(prompt)
        assert KEY not in terminal.before
        terminal.sendline(typed)
    terminal.expect(pexpect.EOF)
    terminal.close()

    (file,) = files_with_key()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert tierline("login", "--list").stdout == f"openai  {file}\n"


def test_a_key_goes_neither_to_an_untrusted_files_server_nor_to_that_of_a_store_from_elsewhere(folder, tmp_path):
    with StrictProvider(ModelError("Bad key.", kind="auth"), ModelError("Bad key.", kind="auth"), "Hello.") as server:
        elsewhere = os.environ | {"XDG_DATA_HOME": str(tmp_path / "elsewhere")}
        first = tierline("run", "Hi", "--session", "s", "--store", "s.db", *using(server), env=elsewhere)
        log_in("openai-chat")
        (folder / "tierline.toml").write_text(f'model = "openai-chat:strict"\nbase_url = "{server.base_url}"\n')
        untrusted = tierline("run", "Hi")
        (folder / "tierline.toml").unlink()
        recorded = tierline("resume", "s", "--store", "s.db")
        tierline("resume", "s", "--store", "s.db", *using(server))

    assert "To store a key, run `tierline login openai-chat`." in first.stderr
    assert "names a server but is not trusted" in untrusted.stderr
    assert "a stored one goes only to a server that you name" in recorded.stderr
    assert [headers["authorization"] for headers in server.headers] == [None, None, f"Bearer {KEY}"]


def test_a_key_goes_to_the_server_of_a_trusted_file(folder):
    log_in("openai-chat")
    with StrictProvider("Hello.") as server:
        (folder / "tierline.toml").write_text(f'model = "openai-chat:strict"\nbase_url = "{server.base_url}"\n')
        tierline("run", "Hi", "--config", "tierline.toml")

    assert server.headers[0]["authorization"] == f"Bearer {KEY}"


def test_a_key_serves_a_provider_with_the_same_variable_only_at_that_ones_own_server(monkeypatch):
    log_in("openai")
    with StrictProvider("Hello.", "Hello.") as server:
        tierline("run", "Hi", *using(server))
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
        tierline("run", "Hi", "--model", "openai-chat:strict")

    assert [headers["authorization"] for headers in server.headers] == [None, f"Bearer {KEY}"]


@pytest.mark.parametrize(
    ("provider", "key", "message"),
    [
        (KEY, KEY, "no such provider"),
        ("openai", "export KEY=1", "That is not a key"),
        ("openai", "\n", "No key"),
        ("claude", KEY, "Did you mean anthropic?"),
        ("openai", f"OPENAI_API_KEY={KEY}", "the key alone"),
        ("openai", f'"{KEY}"', "the key alone"),
    ],
)
def test_a_mistake_is_named_without_repeating_what_may_be_a_key(provider, key, message):
    done = tierline("login", provider, "--insecure-storage", stdin=key)

    assert (done.returncode, message in done.stderr, KEY in done.stderr) == (2, True, False)
