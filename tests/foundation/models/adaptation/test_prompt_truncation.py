"""A server that would cut a prompt short is never left to do so in silence."""

import json

import pytest
from aiohttp import web

from tests.foundation.models.adaptation.test_ollama import Ollama
from tests.support.wire import says
from tierline import Agent, Model, ModelError, tool

ROWS = json.dumps([{"id": n, "sku": f"A-{n}", "qty": n * 7} for n in range(900)], separators=(",", ":"))
CODE = "".join(f"def total_{n}(rows):\n    return sum(row.amount for row in rows if row.open)\n\n" for n in range(420))
PROSE = "Notwithstanding the aforementioned circumstances, representatives acknowledged responsibility. " * 300


@pytest.mark.parametrize(
    ("prompt", "counted", "warns"),
    [(ROWS, 4096, True), (CODE, 4096, True), (CODE, 8000, False), (PROSE, 3600, False), ("=" * 40_000, 700, False)],
    ids=["rows", "code", "all of the code", "long words", "one long rule"],
)
async def test_a_count_below_what_the_prompt_must_have_is_a_warning_event(wire, prompt, counted, warns):
    events = [event async for event in Agent(wire(says("Done.", input=counted))).stream(prompt[:32_000])]
    assert [f"read {counted:,} tokens" in event.text for event in events if event.type == "warning"] == [True] * warns


@pytest.fixture
async def ollama():
    """It counts three characters to a token, and like the real one cuts a longer prompt to its window."""
    server = Ollama()
    server.prompts = []

    async def chat(request):
        messages = (await request.json())["messages"]
        server.prompts.append(sum(len(message["content"] or "") for message in messages) // 3)
        read = {"id": "a", "function": {"name": "read", "arguments": "{}"}}
        message = {"tool_calls": [read]} if messages[-1]["content"] == "Read" else {"content": "Done."}
        usage = {"prompt_tokens": min(server.prompts[-1], server.default_window), "completion_tokens": 1}
        return web.json_response({"choices": [{"message": message}], "usage": usage})

    app = web.Application()
    app.router.add_route("*", "/api/{route}", server.handle)
    app.router.add_post("/v1/chat/completions", chat)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server.model = Model("ollama:smol", base_url=f"http://127.0.0.1:{runner.addresses[0][1]}/v1")
    yield server
    await runner.cleanup()


async def test_an_agent_shortens_a_long_result_to_ollamas_window_and_says_that_the_window_is_small(ollama):
    agent = Agent(ollama.model, tools=[tool(lambda: CODE, name="read", effect="read")])
    events = [event async for event in agent.stream("Read")]
    assert (events[-1].output, ollama.model.window, max(ollama.prompts) < 4096) == ("Done.", 4096, True)
    (warning,) = [event.text for event in events if event.type == "warning"]
    assert "only 4,096 tokens" in warning


async def test_a_prompt_that_ollama_would_cut_is_not_sent_until_its_window_has_been_raised(ollama):
    with pytest.raises(ModelError, match=r"4,096 tokens.*OLLAMA_CONTEXT_LENGTH") as raised:
        await ollama.model.complete(CODE[:20_000])
    assert (raised.value.kind, ollama.prompts) == ("overflow", [])
    ollama.default_window = 8192
    assert (await ollama.model.complete(CODE[:20_000])).text == "Done."


async def test_a_reply_to_a_prompt_that_filled_the_window_is_not_used(ollama):
    with pytest.raises(ModelError, match="4,096 tokens"):
        await ollama.model.complete(PROSE[:13_000])
    assert ollama.prompts == [4333]
