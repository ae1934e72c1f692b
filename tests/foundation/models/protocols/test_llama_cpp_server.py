"""Three adapters against llama.cpp's own server, with a model of 135 million parameters and no retries."""

import asyncio
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.support.wire import KEY
from tierline import Model, ModelError, Reply, ToolCall
from tierline.core.messages import ToolMessage, UserMessage
from tierline.foundation.models.local import worker_manager
from tierline.foundation.models.local.model_file import locate_model_file

pytestmark = [pytest.mark.model, pytest.mark.timeout(600)]

QUESTION = "What is the capital of France?"


class Place(BaseModel):
    city: Literal["Paris", "Lima"]


def weather(city: Literal["Paris", "Lima"]) -> str:
    """Get the weather."""


def lookup(sky):
    return [
        UserMessage("What is the weather in Lima?"),
        Reply(tool_calls=(ToolCall("weather", {"city": "Lima"}, sky),)),
        ToolMessage(sky, "weather", sky),
        Reply(f"It is {sky}."),
    ]


@pytest.fixture(scope="module")
def url():
    path, repo = locate_model_file("HuggingFaceTB/SmolLM2-135M-Instruct")
    if not path.exists():
        asyncio.run(worker_manager.ensure_worker(path, repo))
        worker_manager.stop_all_workers()
    command = [sys.executable, "-P", Path(__file__).parents[3] / "support/models/llama_server.py", path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        print(KEY, file=server.stdin, flush=True)
        yield server.stdout.readline().strip()


@pytest.fixture(params=["openai-chat", "openai", "anthropic"])
def model(request, url):
    base_url = url if request.param == "anthropic" else f"{url}/v1"
    return Model(f"{request.param}:small", base_url=base_url, api_key=KEY, retries=0, temperature=0, max_tokens=48)


async def test_text_streams_and_is_counted_alike_whether_cached_or_not(model):
    model = model.replace(max_tokens=7)

    *deltas, last = [event async for event in model.stream(QUESTION)]
    again = await model.complete(QUESTION)

    assert [delta.text for delta in deltas] == ["The", " capital", " of", " France", " is", " Paris", "."]
    assert (last.result.text, last.result.repairs) == ("The capital of France is Paris.", ())
    assert [(reply.usage.input_tokens, reply.usage.output_tokens) for reply in (last.result, again)] == [(16, 7)] * 2
    assert again.usage.cache_read_tokens == 15


async def test_a_forced_call_is_read_and_its_result_reaches_the_model(model):
    # llama.cpp lets text come before a forced call, and without examples this model never gets to the end of that.
    chat = model.replace(tool_choice="required").chat(tools=[weather], history=[*lookup("Foggy"), *lookup("Windy")])

    asked = await chat.send("What is the weather in Paris?")
    answer = await chat.send(results=["Sunny"])

    assert [(call.name, call.arguments) for call in asked.tool_calls] == [("weather", {"city": "Paris"})]
    assert ("sunny" in answer.text.lower(), answer.tool_calls, asked.repairs + answer.repairs) == (True, [], ())


async def test_an_answer_is_typed(model):
    # Only over Chat Completions does llama.cpp apply the schema. Over the others the model has to be shown.
    example = [UserMessage("What is the capital of Peru?"), Reply('{"city": "Lima"}')]
    chat = model.chat(history=[] if model.name.startswith("openai-chat:") else example)

    assert (await chat.send(QUESTION, output=Place)).output == Place(city="Paris")


async def test_a_prompt_past_the_window_is_an_overflow(model):
    with pytest.raises(ModelError, match="1024 tokens") as caught:
        await model.complete("word " * 2000)
    assert (caught.value.kind, caught.value.status, caught.value.transient) == ("overflow", 400, False)


async def test_a_wrong_key_is_an_auth_error(model):
    with pytest.raises(ModelError, match="Check the API key") as caught:
        await model.replace(api_key="sk-wrong").complete(QUESTION)
    assert (caught.value.kind, caught.value.status, caught.value.transient) == ("auth", 401, False)
