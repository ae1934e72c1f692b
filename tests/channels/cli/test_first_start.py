import json
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pexpect
import pytest

from tests.support.installed_command import at_terminal, tierline
from tierline.channels.cli.first_start import offer_model_setup
from tierline.channels.cli.options import CommandFlags
from tierline.channels.common.screen import ConsoleScreen
from tierline.foundation.models.local.model_file import DEFAULT_LOCAL_MODEL, locate_model_file
from tierline.foundation.system.dirs import user_config_dir
from tierline.testing import StrictProvider

pytestmark = pytest.mark.slow

KEY = "sk-stored-0123456789abcdef"


@pytest.fixture
def personal_file(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TERM", "dumb")
    user_config_dir().mkdir(parents=True)
    return user_config_dir() / "tierline.toml"


@pytest.fixture
def listing():
    """A server that lists two models at /v1, and nothing elsewhere."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            self.send_response(200 if self.path == "/v1/models" else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"data": [{"id": "a"}, {"id": "b:8b"}]}).encode() if "v1" in self.path else b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def converse(terminal, *exchanges):
    for prompt, typed in exchanges:
        terminal.expect_exact(prompt)
        terminal.sendline(typed)
    terminal.expect(pexpect.EOF)
    terminal.close()
    return terminal.before


def test_a_provider_and_its_key_serve_this_start_and_the_next(personal_file, monkeypatch):
    with StrictProvider("Hello.", protocol="anthropic") as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.base_url)
        exchanges = [("choice: ", "1"), ("choice: ", "anthropic"), ("not shown", KEY), ("y/N", "y"), ("]: ", "strict")]
        assert "Hello." in converse(at_terminal("run", "Hi"), *exchanges)
        assert "Hello." in converse(at_terminal("run", "Hi"))

    assert personal_file.read_text() == 'model = "anthropic:strict"\n'
    assert [headers["x-api-key"] for headers in server.headers] == [KEY, KEY]


def test_a_typed_server_is_saved_beside_what_the_file_has(personal_file, listing):
    before = '# Mine.\r\nbell = false\r\n\r\n[policy]\r\ndeny = ["shell(rm)"]\r\n'
    personal_file.write_bytes(f"\ufeff{before}".encode())
    wrong = [("choice: ", "2"), ("addresses: ", f"{listing.url}/other")]
    right = [("choice: ", "2"), ("addresses: ", listing.url.removeprefix("http://")), ("choice: ", "2")]
    converse(at_terminal(), *wrong, *right, ("> ", "/exit"))

    added = f'model = "openai-chat:b:8b"\r\nbase_url = "{listing.url}/v1"\r\n'
    assert personal_file.read_bytes().decode() == "\ufeff" + before.replace("false\r\n", f"false\r\n{added}")


def test_the_usual_addresses_are_tried_only_once_a_local_server_is_chosen(personal_file, listing):
    paths = {"ollama": "o", "lmstudio": "v1", "llamacpp": "l", "vllm": "v"}
    personal_file.write_text("".join(f'[providers.{n}]\nbase_url = "{listing.url}/{p}"\n' for n, p in paths.items()))
    urls = {row["name"]: row["base_url"] for row in json.loads(tierline("models", "--json").stdout)}
    assert all(urls[name].startswith(listing.url) for name in paths)  # Or this would call a server of the user's.
    terminal = at_terminal()
    terminal.expect_exact("choice: ")
    assert listing.paths == []
    terminal.sendline("2")
    converse(terminal, ("addresses: ", ""), ("choice: ", "a"), ("> ", "/exit"))

    assert tomllib.loads(personal_file.read_text())["model"] == "lmstudio:a"


def test_the_embedded_model_is_described_and_nobody_is_asked_without_a_terminal(personal_file):
    assert (tierline(stdin="/model\n").stdout.startswith("The model is local"), personal_file.exists()) == (True, False)
    terminal = at_terminal()
    terminal.expect("6.2 GB download, small and slow, with no shell")
    converse(terminal, ("choice: ", "3"), ("> ", "/exit"))

    assert personal_file.read_text() == 'model = "local"\n'


def test_one_goal_is_not_held_up_once_the_embedded_model_is_there(personal_file, capsys):
    file, _ = locate_model_file(DEFAULT_LOCAL_MODEL)
    file.parent.mkdir(parents=True)
    file.touch()
    screen = ConsoleScreen()
    screen.interactive = True

    offer_model_setup(screen, CommandFlags(), only_before_download=True)

    assert (capsys.readouterr().err, personal_file.exists()) == ("", False)
