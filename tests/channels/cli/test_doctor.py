import asyncio
import json
import signal
import socket
import subprocess

import pytest

from tests.support.faulty_model_server import FaultyModelServer
from tests.support.installed_command import TIERLINE, tierline
from tests.support.wire import KEY

pytestmark = pytest.mark.slow

PROBES = ["connection", "streaming", "tool call", "parallel calls", "structured output", "context"]
NOTHING_RAN = {"connection": "failed"} | dict.fromkeys(PROBES[1:], "not_run")
NO_TOOLS = {"tool call": "failed", "parallel calls": "not_run"}


@pytest.fixture
async def server():
    yield (server := await FaultyModelServer().start())
    await server.stop()


def at(server, model="openai-chat:m"):
    return "--model", model, "--base-url", f"{server.url}/v1"


async def doctor(*words):
    return await asyncio.to_thread(tierline, "doctor", *words)


async def diagnosis(*words):
    """The status of each probe that did not pass, and all that was said of those."""
    done = await doctor(*words, "--json")
    report = json.loads(done.stdout)
    found = [finding for finding in report["findings"] if finding["status"] != "passed"]
    statuses = {finding["probe"]: finding["status"] for finding in found}
    assert [finding["probe"] for finding in report["findings"]] == PROBES
    assert (done.returncode, report["ok"]) == ((1, False) if "failed" in statuses.values() else (0, True))
    assert all(finding["fix"] for finding in found if finding["status"] != "not_run")
    return statuses, " ".join(f"{finding['detail']} {finding['fix']}" for finding in found)


async def test_a_sound_server_passes_every_probe(server):
    done = await doctor(*at(server))

    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        f"Probing openai-chat:m at {server.url}/v1 (named by --model)",
        "passed   connection         The server answered.",
        "passed   streaming          The text came in 30 pieces.",
        "passed   tool call          The model called the tool and used its result.",
        "passed   parallel calls     The model made two calls in one turn and used both results.",
        "passed   structured output  The server holds the answer to the schema.",
        "passed   context            The server counted 6,023 tokens, and the model recalled the start of a prompt of "
        "about 6,000.",
        "passed 6 · 6,127 tokens in, 40 out",
    ]


@pytest.mark.parametrize(
    ("faults", "statuses", "words"),
    [
        ("one piece", {"streaming": "warning"}, ["one piece", "Turn streaming on"]),
        ("no usage", {"connection": "warning"}, ["no usage", "Budgets rest on estimates"]),
        ("thinks in text", {"connection": "warning"}, ["--reasoning-parser", "--reasoning-format"]),
        ("no jinja", NO_TOOLS, ["answered 500", "start it with --jinja"]),
        ("no tools", NO_TOOLS, ["does not support tools", "ollama show"]),
        ("ignores tools", NO_TOOLS, ['no call. It said: "It is 1234."', "--enable-auto-tool-choice"]),
        ("invents", NO_TOOLS, ["cannot be run", "'lookup'"]),
        ("drops results", NO_TOOLS, ["did not use the result", "chat template"]),
        ("busy", NO_TOOLS, ["429", "Wait and try again"]),
        (
            "calls as text",
            {"tool call": "warning", "parallel calls": "warning"},
            ["written as text", "--jinja", "--enable-auto-tool-choice"],
        ),
        ("arguments as objects", {"tool call": "warning", "parallel calls": "warning"}, ["makes up for this"]),
        ("one call", {"parallel calls": "warning"}, ["made one", "parallel_tool_calls = true"]),
        ("one call in history", {"parallel calls": "failed"}, ["single tool-calls", "parallel_tool_calls = false"]),
        ("ignores schema", {"structured output": "warning"}, ["when the prompt gave it", "apply JSON schemas"]),
        ("ignores schema, careless", {"structured output": "warning"}, ["only after a correction"]),
        ("refuses schema", {"structured output": "warning"}, ["refuses response_format"]),
        ("ignores schema, no JSON", {"structured output": "failed"}, ["no usable answer", "apply JSON schemas"]),
        ("forgetful", {"context": "warning"}, ["fails on a short prompt too"]),
        ("thinks for ever", dict.fromkeys(PROBES[1:], "warning"), ["still thinking", "Set reasoning"]),
        (
            "mute",
            {"streaming": "failed", **NO_TOOLS, "structured output": "failed", "context": "warning"},
            ["no text", "chat template"],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_fault_shows_in_its_own_probe_with_its_fix(server, faults, statuses, words):
    server.faults = set(faults.split(", "))

    found, said = await diagnosis(*at(server))

    assert (found, [word for word in words if word not in said]) == (statuses, [])


@pytest.mark.parametrize(
    ("faults", "statuses", "words"),
    [
        ("cuts start", {"context": "failed"}, "read 4,096 tokens of about 6,000"),
        ("cuts middle", {"context": "failed"}, "read 4,096 tokens of about 6,000"),
        ("cuts start, no usage", {"connection": "warning", "context": "failed"}, "recalls that of a short one"),
        ("cuts start, counts first", {"context": "warning"}, "counts before it cuts"),
        ("none", {"context": "warning"}, "available context size (4096 tokens)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_small_context_fails_if_the_server_hides_it_and_warns_if_it_says_so(server, faults, statuses, words):
    server.faults, server.window = set(faults.split(", ")), 4096

    found, said = await diagnosis(*at(server, "ollama:m"))

    assert found == statuses
    assert [word in said for word in (words, "OLLAMA_CONTEXT_LENGTH", "num_ctx", "vLLM")] == [True, True, True, False]


async def test_a_cut_further_out_takes_a_longer_prompt_to_find(server):
    server.faults, server.window = {"cuts start"}, 8192

    assert (await diagnosis(*at(server)))[0] == {}
    assert (await diagnosis(*at(server), "--context", 20_000))[0] == {"context": "failed"}


async def test_a_server_too_slow_for_the_long_prompt_is_not_said_to_cut_it(server, folder):
    (folder / "tierline.toml").write_text("[model_settings]\ntimeout = 3\n")
    server.faults = {"reads slowly"}

    found, said = await diagnosis(*at(server), "--config", "tierline.toml")

    assert (found, "Raise timeout" in said) == ({"context": "warning"}, True)


async def test_nothing_else_is_tried_on_a_server_that_is_down():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        found, said = await diagnosis("--model", "ollama:m", "--base-url", url)

    assert (found, "Start the server" in said) == (NOTHING_RAN, True)


async def test_a_wrong_key_is_named_by_its_variable_and_never_shown(server, monkeypatch):
    server.key = "another"
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    found, said = await diagnosis(*at(server))

    assert (found, "OPENAI_API_KEY" in said, KEY in said, len(server.bodies)) == (NOTHING_RAN, True, False, 1)


async def test_a_wrong_path_or_protocol_is_told_from_a_server_that_is_down(server):
    assert "ends in /v1" in (await diagnosis("--model", "openai-chat:m", "--base-url", server.url))[1]
    assert "openai-chat:NAME" in (await diagnosis(*at(server, "openai:m")))[1]


async def test_the_configured_model_is_probed_with_no_retry_fallback_or_forced_call(server, folder):
    (folder / "tierline.toml").write_text(
        f'model = "ollama:m"\nbase_url = "{server.url}/v1"\nfallback = "spare:other"\n'
        f'[providers.spare]\nbase_url = "{server.url}/v1"\n'
        '[model_settings]\ntool_choice = "order"\ntemperature = 0.5\nprice = { input = 3 }\n'
    )
    server.faults = {"busy"}

    done = await doctor("--config", "tierline.toml")

    assert done.stdout.startswith(f"Probing ollama:m at {server.url}/v1 (named in tierline.toml)\n")
    assert done.stdout.endswith(" · $0.0181\n")
    chats = [body for body in server.bodies if "messages" in body]  # Ollama is also asked for its context window.
    sent = [(body["model"], body["temperature"], body.get("tool_choice")) for body in chats]
    assert sent == [("m", 0.5, None)] * 5


async def test_a_model_that_the_environment_chose_says_so(server, monkeypatch):
    monkeypatch.setenv("TIERLINE_MODEL", "ollama:m")

    report = json.loads((await doctor("--base-url", f"{server.url}/v1?key={KEY}", "--json")).stdout)

    del report["findings"]
    assert report == {
        "model": "ollama:m",
        "base_url": f"{server.url}/v1",
        "why": "because TIERLINE_MODEL is set",
        "ok": True,
        "usage": {"input_tokens": 6127, "output_tokens": 40, "usd": None},
    }


async def test_a_result_shows_while_the_next_probe_still_waits(server):
    server.faults = {"hangs on tools"}
    process = await asyncio.create_subprocess_exec(TIERLINE, "doctor", *at(server), stdout=subprocess.PIPE)
    lines = [await process.stdout.readline() for _ in range(3)]
    process.send_signal(signal.SIGINT)

    assert lines[-1].split()[:2] == [b"passed", b"streaming"]
    assert ((await process.communicate())[0], process.returncode) == (b"", 130)


async def test_what_the_model_says_cannot_drive_the_terminal(server):
    server.faults = {"drops results"}
    assert "I cannot \\x1b[2Jtell." in (await doctor(*at(server))).stdout


@pytest.mark.parametrize(
    "words", [("--context", "10"), ("--context", "lots"), ("--model", "nobody:m"), ("--base-url", "nowhere")]
)
async def test_bad_usage_exits_2_and_sends_nothing(server, words):
    done = await doctor(*at(server), *words)
    assert (done.returncode, done.stdout, server.bodies) == (2, "", [])


@pytest.mark.model
@pytest.mark.timeout(600)
async def test_an_embedded_model_shows_its_window_without_reading_a_long_prompt():
    done = await doctor("--model", "local:HuggingFaceTB/SmolLM2-135M-Instruct", "--json")

    report = json.loads(done.stdout)
    statuses = [finding["status"] for finding in report["findings"]]
    del statuses[2]  # It is too small to be sure of a tool.
    assert statuses == ["passed", "passed", "not_run", "passed", "passed"]
    assert "8,192 tokens is refused" in report["findings"][-1]["detail"]
    assert report["usage"]["input_tokens"] < 1000
