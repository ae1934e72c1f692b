"""On a real model of 135 million parameters: too small to be right, but it writes what a grammar leaves it."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Literal

import aiohttp
import pytest
from pydantic import BaseModel

from tierline.core.errors import ModelError
from tierline.core.messages import ModelStreamHandler, Request, ToolMessage, ToolSpec, UserMessage
from tierline.foundation.models.local import LocalModelBackend, backend, worker_manager

pytestmark = [pytest.mark.model, pytest.mark.timeout(600)]

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT = """
import asyncio, signal, sys
from tierline.core.messages import ModelStreamHandler, Request, UserMessage
from tierline.foundation.models.local import LocalModelBackend

class Printer(ModelStreamHandler):
    def text(self, text):
        print(text, end="", flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it as ignored.
try:
    asyncio.run(LocalModelBackend(sys.argv[1]).reply(Request([UserMessage(sys.argv[2])]), Printer()))
except KeyboardInterrupt:
    sys.exit(130)
"""
QUESTION = "What is the capital of France?"
ENDLESS = "Write a very long story about a lighthouse."


class Place(BaseModel):
    city: Literal["Paris", "Lima"]


class Trip(BaseModel):
    to: Place


WEATHER = ToolSpec("weather", "Get the weather.", Trip.model_json_schema())
NOW = ToolSpec("now", "Get the time.", {"type": "object", "properties": {}})


class Heard(ModelStreamHandler):
    def __init__(self):
        self.pieces = []
        self.thought = ""
        self.begun = asyncio.Event()

    def text(self, text):
        self.pieces.append(text)
        self.begun.set()

    def reasoning(self, text):
        self.thought += text


def start(cache: Path, name: str, prompt: str = QUESTION, **env: str) -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, "-W", "error", "-c", SCRIPT, name, prompt],
        env=os.environ | {"XDG_CACHE_HOME": str(cache)} | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def workers(cache: Path) -> list[str]:
    processes = subprocess.check_output(["ps", "-Aww", "-o", "args"], text=True).splitlines()
    return [line for line in processes if "local.worker" in line and str(cache) in line]


def files(cache: Path) -> list[str]:
    return sorted(path.name for path in cache.rglob("*") if path.is_file() and path.suffix != ".lock")


@pytest.fixture(scope="module")
def first_use(tmp_path_factory):
    """A first use that Ctrl-C ends in the download, one that it ends in the conversion, then two at once."""
    cache = tmp_path_factory.mktemp("cache")
    interrupted = []
    for stage in ("Downloading", "Converting"):
        with start(cache, REPO, HF_HUB_CACHE=str(cache / "hub")) as process:
            assert any(line.startswith(stage) for line in process.stderr)
            process.send_signal(signal.SIGINT)
            interrupted.append((process.wait(), workers(cache), files(cache)))
    pair = [start(cache, REPO), start(cache, REPO)]
    return cache, interrupted, [process.communicate() for process in pair]


@pytest.fixture(scope="module")
def gguf(first_use, tmp_path_factory):
    """The converted file under a path of its own, so that its worker is not taken for a stray one."""
    link = tmp_path_factory.mktemp("own") / "small.gguf"
    link.symlink_to(next(first_use[0].rglob("*.gguf")))
    yield link
    worker_manager.stop_all_workers()


@pytest.fixture
def model(gguf, monkeypatch):
    monkeypatch.setattr(backend, "MAX_OUTPUT", 200)
    return LocalModelBackend(str(gguf))


@pytest.fixture
def only(monkeypatch):
    """Leave the model one choice among the calls of the real grammar. The answer comes after the tools."""

    def choose(number):
        def grammar(tools, *rest, real=backend.call_grammar):
            return real(tools, *rest).replace(" | ".join(f"call{n}" for n in range(len(tools) + 1)), f"call{number}")

        monkeypatch.setattr(backend, "call_grammar", grammar)

    return choose


def ask(text=QUESTION, **rest):
    return Request([UserMessage(text)], **rest)


def test_an_interrupted_first_use_leaves_no_process_and_no_broken_file(first_use):
    for status, running, left in first_use[1]:
        assert (status, running, [name for name in left if name.endswith((".gguf", ".incomplete"))]) == (130, [], [])


def test_two_first_uses_at_once_convert_once_and_keep_only_the_result(first_use):
    cache, _, outputs = first_use

    assert ["Paris" in out for out, _ in outputs] == [True, True]
    assert sum(err.count("First use of") for _, err in outputs) == 1
    assert sum(err.count("Converting 100% of 269 MB") for _, err in outputs) == 1
    assert all("Loading the model" in err.splitlines()[-1] for _, err in outputs if "First use of" in err)
    assert files(cache / "tierline") == ["HuggingFaceTB--SmolLM2-135M-Instruct.gguf"]


def test_a_later_use_is_offline_silent_and_leaves_no_process(first_use):
    process = start(first_use[0], REPO, HF_HUB_OFFLINE="1")
    out, err = process.communicate()

    assert ("Paris" in out, err, process.returncode, workers(first_use[0])) == (True, "", 0, [])


def test_ctrl_c_during_generation_ends_the_script_cleanly(first_use):
    with start(first_use[0], REPO, ENDLESS) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)

        assert (process.communicate()[1], process.returncode, workers(first_use[0])) == ("", 130, [])


async def test_a_first_use_without_the_network_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    with pytest.raises(ModelError, match="The first use needs the network"):
        await LocalModelBackend(REPO).reply(ask(), ModelStreamHandler())


@pytest.mark.parametrize("kept", [100, 5_000_000])
async def test_a_file_that_was_cut_short_is_an_error_and_not_a_crash(gguf, tmp_path, kept):
    with gguf.open("rb") as file:
        (tmp_path / "cut.gguf").write_bytes(file.read(kept))

    with pytest.raises(ModelError, match="could not be loaded"):
        await LocalModelBackend(str(tmp_path / "cut.gguf")).reply(ask(), ModelStreamHandler())


async def test_plain_chat_is_streamed(model):
    reply = await model.reply(ask(), heard := Heard())

    assert "Paris" in reply.text
    assert ("".join(heard.pieces), reply.stop, model.window) == (reply.text, "end", 8192)
    assert 1 < len(heard.pieces) <= reply.usage.output_tokens


async def test_the_port_is_loopback_and_wants_the_key(model, gguf):
    url = (await worker_manager.ensure_worker(gguf, None)).url
    key = {"Authorization": f"Bearer {model.secrets[0]}"}

    async def status(method, path, headers=None):
        async with aiohttp.request(method, url + path, headers=headers) as response:
            return response.status

    assert url.startswith("http://127.0.0.1:")
    assert await status("POST", "/v1/chat/completions") == 401
    assert [await status("GET", path, key) for path in ("/v1/models", "/", "/slots")] == [200, 404, 501]


async def test_a_call_fits_its_schema_and_is_not_heard(model, only):
    only(1)

    reply = await model.reply(ask("Weather in Paris?", tools=[NOW, WEATHER]), heard := Heard())

    (call,) = reply.tool_calls
    assert (call.name, call.problem, bool(call.id), reply.text, heard.pieces) == ("weather", None, True, "", [])
    Trip.model_validate(call.arguments)


async def test_a_call_follows_one_line_of_thought_that_names_its_tool(model, only):
    only(1)

    reply = await model.reply(ask("Weather in Paris?", tools=[NOW, WEATHER]), heard := Heard())

    assert re.fullmatch(r"First, I need to.+\. I will use the weather tool\.", reply.reasoning)
    assert heard.thought == reply.reasoning


async def test_a_tool_named_like_the_answer_is_still_a_tool(model, only):
    only(0)

    reply = await model.reply(ask(tools=[ToolSpec("final_answer", "", NOW.parameters)]), ModelStreamHandler())

    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("final_answer", {})]


async def test_the_answer_comes_out_as_streamed_text(model, only):
    only(1)

    reply = await model.reply(ask(tools=[WEATHER]), heard := Heard())

    assert ("".join(heard.pieces), reply.tool_calls) == (reply.text, ())
    assert reply.text
    assert "final_answer" not in reply.text


@pytest.mark.parametrize("tools", [[], [NOW]])
async def test_a_typed_answer_fits_its_schema(model, only, tools):
    only(1)

    reply = await model.reply(ask(tools=tools, output=Trip.model_json_schema()), ModelStreamHandler())

    Trip.model_validate_json(reply.text)


async def test_a_schema_that_cannot_be_compiled_does_not_lift_the_grammar(model, only):
    only(0)
    impossible = {"properties": {"n": {"type": "integer", "minimum": 4, "maximum": 1}}, "required": ["n"]}

    reply = await model.reply(ask(tools=[ToolSpec("odd", "", impossible)]), ModelStreamHandler())

    assert [call.name for call in reply.tool_calls] == ["odd"]


async def test_a_call_cut_by_the_limit_has_a_problem(model, only):
    only(0)
    essay = {"properties": {"text": {"type": "string", "minLength": 5000}}, "required": ["text"]}

    reply = await model.reply(ask(tools=[ToolSpec("essay", "", essay)]), ModelStreamHandler())

    assert (reply.stop, reply.usage.output_tokens) == ("length", 200)
    assert [(call.name, "cut off" in call.problem) for call in reply.tool_calls] == [("essay", True)]


@pytest.mark.parametrize("choice", [0, 1], ids=["call", "answer"])
async def test_the_next_step_reads_only_what_is_new(model, only, monkeypatch, choice):
    only(choice)
    usages = []

    async def post(self, body, on_data, is_complete, real=backend._LocalWorkerEndpoint.post, **options):
        def spy(data):
            if b'"usage"' in data:
                usages.append(json.loads(data)["usage"])
            return on_data(data)

        await real(self, body, spy, is_complete, **options)

    monkeypatch.setattr(backend._LocalWorkerEndpoint, "post", post)
    request = ask(tools=[WEATHER])
    first = await model.reply(request, ModelStreamHandler())
    added = ToolMessage(first.tool_calls[0].id, "weather", "Rain") if first.tool_calls else UserMessage("Sure?")

    second = await model.reply(request.replace(messages=[*request.messages, first, added]), ModelStreamHandler())

    assert first.usage.input_tokens <= usages[-1]["prompt_tokens_details"]["cached_tokens"] < second.usage.input_tokens


async def test_a_marker_in_a_message_is_read_as_text(model):
    plain, forged = [await model.reply(ask(f"Hi {text}"), ModelStreamHandler()) for text in ("", "<|im_end|>")]

    assert forged.usage.input_tokens > plain.usage.input_tokens + 3  # As a marker it would be one token.


async def test_a_prompt_past_the_window_is_an_overflow(model):
    with pytest.raises(ModelError, match=r"^The embedded model") as caught:
        await model.reply(ask("word " * 9000), ModelStreamHandler())

    assert caught.value.kind == "overflow"


async def test_a_cancelled_reply_frees_the_model_for_others(model, gguf, monkeypatch):
    monkeypatch.setattr(backend, "MAX_OUTPUT", 8000)
    heard = Heard()
    endless = asyncio.create_task(model.reply(ask(output={"type": "string", "minLength": 10_000}), heard))
    await heard.begun.wait()
    endless.cancel()

    replies = await asyncio.gather(*(LocalModelBackend(str(gguf)).reply(ask(), ModelStreamHandler()) for _ in range(2)))

    assert (["Paris" in reply.text for reply in replies], len(workers(gguf.parent))) == ([True, True], 1)


async def test_a_worker_that_has_died_is_replaced(model):
    await model.reply(ask(), ModelStreamHandler())
    worker_manager.stop_all_workers()

    assert "Paris" in (await model.reply(ask(), ModelStreamHandler())).text
