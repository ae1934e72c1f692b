import re
import subprocess
import sys

import pytest

from tests.support.wire import DONE, KEY, delta, event, refuses, says
from tierline import Agent, Model
from tierline.foundation.models.providers.catalogue import ProviderCatalogue

ENTRIES = ProviderCatalogue().entries


def test_every_provider_has_a_source_and_can_be_built(monkeypatch):
    for name, entry in ENTRIES.items():
        for variable in re.findall(r"\$\{(\w+)\}", entry.base_url):
            monkeypatch.setenv(variable, "https://own.test/" if entry.base_url.startswith("$") else "own")
        url = Model(f"{name}:m", api_key=KEY).base_url
        assert entry.source, name
        assert url.startswith("https://") if not entry.key_optional else url.startswith("http://127.0.0.1:"), name
    assert len({name.partition("-")[0] for name in ENTRIES}) >= 75


@pytest.mark.parametrize(
    ("variables", "name", "chosen_by"),
    [
        ({}, "local", None),
        ({"HF_TOKEN": "t", "GOOGLE_API_KEY": "k", "OPENAI_API_KEY": " "}, "local", None),
        ({"GROQ_API_KEY": "k"}, f"groq:{ENTRIES['groq'].default_model}", "GROQ_API_KEY"),
        (
            {"GROQ_API_KEY": "k", "ANTHROPIC_API_KEY": "k"},
            f"anthropic:{ENTRIES['anthropic'].default_model}",
            "ANTHROPIC_API_KEY",
        ),
        ({"GROQ_API_KEY": "k", "TIERLINE_MODEL": "ollama:m"}, "ollama:m", "TIERLINE_MODEL"),
    ],
)
def test_with_no_name_the_environment_chooses(monkeypatch, variables, name, chosen_by):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert (Model().name, Model().chosen_by) == (name, chosen_by)


@pytest.mark.parametrize(
    ("spec", "variable", "path", "header"),
    [
        ("openai:m", "OPENAI_BASE_URL", "/responses", ("Authorization", "Bearer k")),
        ("anthropic:m", "ANTHROPIC_BASE_URL", "/v1/messages", ("x-api-key", "k")),
        (
            "gemini:m",
            "GOOGLE_GEMINI_BASE_URL",
            "/v1beta/models/m:streamGenerateContent?alt=sse",
            ("x-goog-api-key", "k"),
        ),
        ("azure-chat:m", "AZURE_OPENAI_ENDPOINT", "/openai/v1/chat/completions", ("api-key", "k")),
    ],
)
async def test_the_server_and_key_come_from_the_providers_own_variables(
    wire, monkeypatch, spec, variable, path, header
):
    monkeypatch.setenv(variable, f"{wire.url}/")
    monkeypatch.setenv(ENTRIES[spec[:-2]].key_names[0], "k\n")
    wire.responses.append(refuses(404))
    await Agent(spec).run("go")
    assert (wire.paths, wire.headers[0][header[0]]) == ([path], header[1])


@pytest.mark.parametrize("ending", ["", "/", "/openai", "/openai/v1", "/openai/v1/"])
def test_azures_endpoint_may_have_its_path_already(monkeypatch, ending):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"https://openai{ending}")
    assert Model("azure:m", api_key=KEY).base_url == "https://openai/openai/v1"


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        ("0.0.0.0", "http://127.0.0.1:11434/v1"),
        ("[::]:9000", "http://127.0.0.1:9000/v1"),
        (":9000", "http://127.0.0.1:9000/v1"),
        (' "gpu.test" ', "http://gpu.test:11434/v1"),
        ("gpu.test:9000/", "http://gpu.test:9000/v1"),
        ("::1", "http://[::1]:11434/v1"),
        ("http://gpu.test", "http://gpu.test/v1"),
        ("https://gpu.test/ollama/v1", "https://gpu.test/ollama/v1"),
    ],
)
def test_ollamas_host_is_read_as_its_own_client_reads_it(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert Model("ollama:m").base_url == url


def test_a_base_url_wins_over_ollamas_host_which_must_otherwise_be_one(monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", "gpu.test:port")
    assert Model("ollama:m", providers={"ollama": HERE}).base_url == Model("ollama:m", **HERE).base_url
    with pytest.raises(ValueError, match="OLLAMA_HOST is not a host"):
        Model("ollama:m")


async def test_a_users_own_provider(wire, monkeypatch):
    monkeypatch.setenv("ACME_KEY", "k")
    monkeypatch.setenv("ACME_TEAM", "blue")
    acme = {"base_url": wire.url, "key_env": "ACME_KEY", "headers": {"X-Team": "${ACME_TEAM}"}, "stream_usage": False}
    wire.responses.append(says("Hi"))
    await Model("acme:m", providers={"Acme": acme}).complete("go")
    assert (wire.headers[0]["Authorization"], wire.headers[0]["X-Team"]) == ("Bearer k", "blue")
    assert "stream_options" not in wire.bodies[0]


HERE = {"base_url": "http://127.0.0.1/v1"}


@pytest.mark.parametrize(
    ("spec", "options", "complaint"),
    [
        ("gpt-5", {}, "Name it as provider:model"),
        ("antropic:m", {}, "such as anthropic:NAME"),
        ("google:m", {}, "such as gemini:NAME"),
        ("ollama:", {}, "Name one of ollama's models"),
        ("groq:m", {}, "Set GROQ_API_KEY"),
        ("azure:m", {"api_key": "k"}, "needs the variable AZURE_OPENAI_ENDPOINT"),
        (None, HERE, "no model"),
        ("vllm:m", {"base_url": "localhost:8080"}, "must start with http"),
        ("vllm:m", {"base_url": "http://me:secret@127.0.0.1/v1"}, "user name or password"),
        ("vllm:m", {"api_key": "a\r\nX: y"}, "character that HTTP forbids"),
        ("vllm:m", {"headers": {"X: y": "z"}}, "character that HTTP forbids"),
        ("vllm:m", {"retries": -1}, "retries"),
        ("vllm:m", {"reasoning": "hard"}, "reasoning"),
        ("vllm:m", {"reasoning": 2000}, "has no reasoning=2000"),
        ("openai:m", HERE | {"stop": ["x"]}, "has no stop"),
        ("vllm:m", {"fallback": "groq:m"}, "Set GROQ_API_KEY"),
        ("acme:m", {"providers": {"acme": {}}}, "base_url"),
        ("local", HERE, "no base URL"),
        ("local", {"tool_choice": "none"}, "no setting tool_choice"),
    ],
)
def test_a_model_that_cannot_work_is_refused_at_once(spec, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        Model(spec, **options)


def test_a_misspelt_setting_is_refused():
    with pytest.raises(TypeError, match="Did you mean temperature"):
        Model("vllm:m", temprature=0)


def test_a_model_of_another_provider_takes_over_no_key_or_server():
    model = Model("groq:a", api_key=KEY, **HERE)
    same, other = model.replace("groq:b"), model.replace("vllm:b")
    assert [(KEY in m.secrets, m.base_url == HERE["base_url"]) for m in (same, other)] == [(True, True), (False, False)]


USED = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 400}}


@pytest.mark.parametrize(
    ("spec", "options", "usd", "window"),
    [
        ("openai-chat:gpt-4o-2024-08-06", {}, (600 * 2.5 + 400 * 1.25 + 100 * 10) / 1e6, 128_000),
        ("openai-chat:gpt-oss-120b", {}, None, None),
        ("groq:never-heard-of", {}, None, None),
        ("ollama:gpt-4o", {}, None, None),
        ("ollama:m", {"price": {"input": 1, "output": 2, "cache_read": 0}, "window": 9000}, 0.0008, 9000),
    ],
)
async def test_a_price_is_known_or_is_none(wire, spec, options, usd, window):
    model = wire([delta(content="Hi"), event(usage=USED), DONE], spec=spec, **options)
    assert ((await Agent(model).run("go")).usage.usd, model.window) == (usd and pytest.approx(usd), window)


async def test_a_run_has_no_price_if_any_of_its_replies_has_none(wire):
    priced = {"price": {"input": 1e6}}
    first = await Agent(
        wire(says(""), refuses(503, headers={"Retry-After": "0"}), says("Hi"), retries=1, **priced)
    ).run("go")
    second = await Agent(wire(says(""), refuses(401), says("Hi"), fallback=wire(), **priced)).run("go")
    assert (first.usage.usd, second.usage.usd) == (2.0, None)


def test_prices_are_not_loaded_for_a_model_that_can_have_none():
    script = """if True:
        import sys, tierline
        assert tierline.Model("openai-chat:qwen3", base_url="http://127.0.0.1/v1").window is None
        assert tierline.Model("anthropic:claude-sonnet-5-6", api_key="k").name
        print(sys.modules.keys() & {"genai_prices", "openai", "anthropic", "numpy"})"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
