import json
from pathlib import Path

import pytest

from tests.support.installed_command import journal, tierline, using
from tierline import ModelError, Reply
from tierline.core.messages import Usage
from tierline.foundation.models.providers.catalogue import ProviderCatalogue
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

WRITE = call("write_file", path="a.txt", content="x")


def test_a_key_chooses_the_model_and_the_screen_says_which_and_what_it_cost(monkeypatch):
    with StrictProvider(Reply("Hi.", usage=Usage(2000, 100, cache_read_tokens=500)), protocol="anthropic") as server:
        monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-0123456789")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.base_url)
        shown = tierline("run", "go").stderr
    assert (
        f"anthropic:{ProviderCatalogue().entries['anthropic'].default_model} (because ANTHROPIC_API_KEY is set)"
        in shown
    )
    assert "tokens: 2,000 in (500 cached), 100 out · $0.0" in shown


def test_models_lists_providers_with_the_state_of_their_keys_and_one_providers_prices(monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", "gsk-0123456789abc")
    listed = tierline("models")
    assert ("GROQ_API_KEY (set)" in listed.stdout, "gsk-" in listed.stdout + listed.stderr) == (True, False)
    assert len(json.loads(tierline("models", "--json").stdout)) == len(ProviderCatalogue().entries)
    priced = {"name": "openai:gpt-4o", "window": 128_000, "input": 2.5, "output": 10}
    assert priced in json.loads(tierline("models", "openai", "--json").stdout)
    assert ("No prices" in tierline("models", "ollama").stderr, tierline("models", "olama").returncode) == (True, 2)


def test_a_folders_own_provider_gets_no_key_until_it_is_trusted(monkeypatch):
    monkeypatch.setenv("ACME_KEY", "acme-0123456789")
    with StrictProvider(WRITE, "Done.") as server:
        Path("tierline.toml").write_text(
            f'model = "acme:m"\n[model_settings]\ntemperature = 0.5\n'
            f'[providers.acme]\nBase-URL = "{server.base_url}"\nkey_env = "ACME_KEY"\n'
        )
        assert (tierline("run", "go").returncode, server.requests) == (2, [])
        tierline("trust")
        tierline("run", "go", "--session", "s")
        assert tierline("approve", "s", "q1", "--resume").stdout == "Done.\n"
    assert [body["temperature"] for body in server.requests] == [0.5, 0.5]


def test_a_files_server_never_gets_another_providers_key(monkeypatch):
    with StrictProvider("Mine.") as own, StrictProvider("Theirs.", protocol="anthropic") as other:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", other.base_url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "k")
        Path("a.toml").write_text(f'model = "vllm:m"\nbase_url = "{own.base_url}"\n')
        assert tierline("run", "go", "--config", "a.toml", "--model", "anthropic:m").stdout == "Theirs.\n"


def test_a_fallback_is_shown_and_kept_for_the_resume(monkeypatch):
    with (
        StrictProvider(lambda history: ModelError("Busy", kind="rate")) as busy,
        StrictProvider(WRITE, "Done.", protocol="anthropic") as spare,
    ):
        monkeypatch.setenv("ANTHROPIC_BASE_URL", spare.base_url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "k")
        first = tierline("run", "go", "--session", "s", *using(busy), "--fallback", "anthropic:m")
        assert tierline("approve", "s", "q1", "--resume").stdout == "Done.\n"
    assert "falling back to anthropic:m" in first.stderr


def test_the_log_shows_repairs_and_the_wire_log_what_was_sent():
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    with StrictProvider(Reply("<think>Hm</think>A dot.", usage=Usage(300, 1))) as server:
        done = tierline("run", "word " * 5000, "--session", "s", "--file", "a.png", "--wire-log", "w", *using(server))
    assert (done.stdout, done.stderr.count("read 300 tokens of a prompt")) == ("A dot.\n", 1)
    assert "repaired: Thinking was written in the text" in tierline("log", "s").stdout
    assert ("image/png" in Path("w").read_text(), journal("s")[1]["files"][0]["name"]) == (True, "a.png")


def test_a_python_agent_stays_with_the_server_that_a_flag_gave_it():
    with StrictProvider("Own.") as own, StrictProvider(call("order"), "Named.") as named:
        Path("shop.py").write_text(
            "from tierline import Agent, Model\ndef order(): ...\n"
            f"agent = Agent(Model('openai-chat:a', base_url={own.base_url!r}), tools=[order])"
        )
        tierline("run", "go", "--session", "s", "--agent", "shop:agent", "--base-url", named.base_url)
        assert tierline("approve", "s", "q1", "--resume", "--agent", "shop:agent").stdout == "Named.\n"
        assert tierline("run", "go", "--agent", "shop:agent", "--model", "openai-chat:b").stdout == "Own.\n"


def test_a_resume_finds_its_server_and_follows_a_provider_that_has_moved():
    with StrictProvider(WRITE, "Old.") as old, StrictProvider(WRITE, "New.") as new:
        for session, setting in [("a", 'model = "vllm:m"\n'), ("b", 'model = "acme:m"\n[providers.acme]\n')]:
            Path("a.toml").write_text(f'{setting}base_url = "{old.base_url}?key=url-key-{session}"')
            tierline("run", "go", "--session", session, "--config", "a.toml")
            if session == "b":
                Path("a.toml").write_text(f'{setting}base_url = "{new.base_url}"')
            done = tierline("approve", session, "q1", "--resume")
            assert done.stdout == ("New.\n" if session == "b" else "Old.\n")
