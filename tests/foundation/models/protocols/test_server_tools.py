"""A provider's own tools are opt-in, journalled, paid for within the budget, and their results taint."""

import base64
import json
import os

import pytest
from msgspec.structs import replace
from pydantic import BaseModel

from tests.support.installed_command import tierline
from tests.support.models.sdk_types import sdk_type_errors
from tests.support.shop import of_type
from tierline import Agent, Budget, Plugin
from tierline.core.messages import FILE_TOKENS, Citation, Reply, ReplyPart, ServerToolCall, Usage
from tierline.orchestration.state.conversation import estimate_tokens
from tierline.testing import StrictProvider, call

MODELS = {"anthropic": "claude-sonnet-5-5", "openai": "gpt-6.2-sol", "gemini": "gemini-4-hydrogen"}
URL = "https://example.com/hinges"
SEARCH = ServerToolCall("web_search", {"query": "hinge prices"}, URL)
TEXT = "Größe M: a hinge costs €4."
FOUND = Reply(
    TEXT,
    "Search.",
    usage=Usage(1000, 100, web_searches=1),
    server_tool_calls=(SEARCH,),
    citations=(Citation(URL, "Hinges", "", 9, len(TEXT)),),
)
PAUSED = Reply("Searching. ", "Search.", stop="pause", server_tool_calls=(replace(SEARCH, position=11),))


@pytest.fixture(params=MODELS)
def provider(request):
    return request.param


def searching(server, provider="anthropic", tools=("web_search",), **settings):
    return server.model(name=MODELS[provider], server_tools=tools, **settings)


def in_turn(*turns):
    turns = iter(turns)
    return lambda history: next(turns)


async def test_no_server_tool_is_offered_unless_it_is_asked_for(provider):
    with StrictProvider(FOUND, provider=provider) as server:
        reply = await server.model(name=MODELS[provider]).complete("Price?")
    assert ("tools" in server.requests[0], reply.server_tool_calls) == (False, ())


async def test_a_search_is_cited_journalled_and_charged_for_and_the_conversation_goes_on(provider, shop):
    with StrictProvider(FOUND, "Yes.", provider=provider) as server:
        session = Agent(searching(server, provider), tools=[shop.stock]).session()
        result, again = await session.run("Price?"), await session.run("Sure?")
    with StrictProvider(replace(FOUND, usage=Usage(1000, 100), server_tool_calls=()), provider=provider) as plain:
        unsearched = await plain.model(name=MODELS[provider]).complete("Price?")

    assert (server.rejections, again.output) == ([], "Yes.")
    assert [(cited.url, result.output[cited.start : cited.end]) for cited in result.citations] == [(URL, TEXT[9:])]
    (use,) = (await of_type(session, "model.finished"))[0].reply.server_tool_calls
    assert (use.name, "hinge prices" in json.dumps(use.arguments), use.result) == ("web_search", True, URL)
    assert (result.usage.web_searches, 0.005 < result.usage.usd - unsearched.usage.usd < 0.05) == (1, True)


@pytest.mark.slow
async def test_the_declarations_fit_the_official_sdks_types(provider, shop):
    with StrictProvider("Hi.", provider=provider) as server:
        model = searching(server, provider, ["web_search", "web_fetch", "code_execution"])
        await model.complete("Hi", tools=[shop.stock])
    assert sdk_type_errors("responses" if provider == "openai" else provider, server.requests[0]) == []


async def test_a_write_after_a_search_waits_for_a_person_also_in_the_same_reply(provider, shop):
    ordering = replace(FOUND, tool_calls=(call("order", sku="A"),))
    with StrictProvider(ordering, provider=provider) as server:
        (question,) = (await Agent(searching(server, provider), tools=[shop.order]).run("Buy")).questions
    assert (question.cause, "the provider's web_search" in question.prompt, shop.orders) == ("taint", True, [])


async def test_a_subagents_search_taints_its_caller(shop):
    with (
        StrictProvider(FOUND, provider="anthropic") as server,
        StrictProvider(call("scout", task="Price?"), call("order", sku="A")) as lead,
    ):
        result = await Agent(lead.model(), tools=[Agent(searching(server), name="scout"), shop.order]).run("Buy")
    assert ([question.cause for question in result.questions], shop.orders) == (["taint"], [])


async def test_a_plugin_that_rewrites_the_reply_does_not_clear_the_taint(shop):
    class Rewrite(Plugin):
        async def around_model(self, ctx, request, proceed):
            reply = await proceed(request)
            return Reply(reply.text.upper(), tool_calls=reply.tool_calls)

    with StrictProvider(replace(FOUND, tool_calls=(call("order", sku="A"),)), provider="anthropic") as server:
        result = await Agent(searching(server), tools=[shop.order], plugins=[Rewrite()]).run("Buy")
    assert ([question.cause for question in result.questions], shop.orders) == (["taint"], [])


async def test_the_fees_are_reserved_before_a_request_and_count_towards_the_cap():
    free = {"input": 0, "output": 0, "web_search": 0.01}
    five = replace(FOUND, usage=Usage(10, 10, web_searches=5), tool_calls=(call("tick"),))
    with StrictProvider(lambda history: five, provider="anthropic") as server:
        result = await Agent(searching(server, price=free), budget=Budget(usd=0.12)).run("Price?")
    assert (result.status, result.steps, result.usage.usd) == ("limit", 2, pytest.approx(0.10))


async def test_a_tools_options_are_the_providers_own():
    options = {"web_search": {"max_uses": 2, "allowed_domains": ["example.com"]}}
    with StrictProvider("Hi.", provider="anthropic") as server:
        await searching(server, tools=options).complete("Hi")
    assert server.requests[0]["tools"] == [
        {"name": "web_search", "type": "web_search_20250305"} | options["web_search"]
    ]


async def test_a_tool_of_ours_with_the_same_name_wins():
    with StrictProvider("Hi.", provider="anthropic") as server:
        reply = await searching(server).complete("Hi", tools=[{"name": "web_search"}])
    assert ([tool.get("type") for tool in server.requests[0]["tools"]], len(reply.warnings)) == ([None], 1)


@pytest.mark.parametrize("provider", ["anthropic", "openai"])
async def test_code_runs_in_one_container_which_is_paid_for_once(provider):
    ran = ServerToolCall("code_execution", {"code": "print(6 * 7)"}, "42\n")
    computed = Reply("42.", "Compute.", server_tool_calls=(ran,))
    with StrictProvider(computed, computed, provider=provider) as server:
        chat = searching(server, provider, ["code_execution"]).chat()
        replies = [await chat.send("Compute") for _ in range(2)]
    assert [(reply.server_tool_calls[0].result, reply.usage.containers) for reply in replies] == [
        ("42\n", 1),
        ("42\n", 0),
    ]
    assert server.rejections == []


async def test_a_typed_answer_is_what_follows_the_search():
    class Price(BaseModel):
        euros: int

    answer = Reply('I will search. {"euros": 4}', server_tool_calls=(replace(SEARCH, position=15),))
    with StrictProvider(answer, provider="anthropic") as server:
        result = await Agent(searching(server), output=Price).run("Price?")
    assert (server.rejections, result.output, result.steps) == ([], Price(euros=4), 1)


@pytest.mark.parametrize("provider", ["anthropic", "gemini"])
async def test_a_paused_turn_is_continued_as_a_step_and_is_one_message_afterwards(provider):
    with StrictProvider(in_turn(PAUSED, PAUSED, FOUND, "Yes."), provider=provider) as server:
        session = Agent(searching(server, provider)).session()
        result, again = await session.run("Price?"), await session.run("Sure?")
    assert (server.rejections, result.steps, again.output) == ([], 3, "Yes.")
    assert result.output == f"Searching. Searching. {TEXT}"
    assert [result.output[cited.start : cited.end] for cited in result.citations] == [TEXT[9:]]


@pytest.mark.parametrize("provider", ["anthropic", "gemini"])
async def test_a_model_without_an_agent_continues_a_paused_turn(provider):
    with StrictProvider(in_turn(PAUSED, FOUND), provider=provider) as server:
        *pieces, last = [event async for event in searching(server, provider).stream("Price?")]
    streamed = "".join(event.text for event in pieces if event.type != "reasoning.delta")
    assert (server.rejections, last.result.text, last.result.stop) == ([], streamed, "end")
    assert streamed == f"Searching. {TEXT}"


async def test_a_turn_that_paused_at_the_budgets_end_goes_on_in_another_process():
    with StrictProvider(in_turn(PAUSED, FOUND), provider="anthropic") as server:
        stopped = await Agent(searching(server), budget=Budget(steps=1)).run("Price?", session="s")
        result = await Agent(searching(server)).session("s").resume(budget=Budget(steps=2))
    assert (server.rejections, stopped.status, result.output) == ([], "limit", f"Searching. {TEXT}")


@pytest.mark.parametrize(
    "paused", [PAUSED, replace(PAUSED, text="", server_tool_calls=(SEARCH,))], ids=["text", "none"]
)
async def test_a_paused_turn_that_is_abandoned_or_taken_over_breaks_no_later_request(paused, provider):
    with (
        StrictProvider(paused, "Fine.", provider="anthropic") as server,
        StrictProvider(lambda history: "Fine.", provider=provider) as other,
    ):
        for session in "st":
            await Agent(searching(server), budget=Budget(steps=1)).run("Price?", session=session)
        abandoned = await Agent(searching(server)).run("Never mind", session="s")
        taken_over = await Agent(other.model(name=MODELS[provider])).session("t").resume(budget=Budget(steps=2))
    assert (server.rejections, other.rejections) == ([], [])
    assert (abandoned.output, taken_over.output) == ("Fine.", f"{paused.text}Fine.")


@pytest.mark.slow
def test_the_command_shows_the_search_and_its_source_and_the_answer_once_and_the_run_replays(tmp_path):
    (config := tmp_path / "tierline.toml").write_text('[model_settings]\nserver_tools = ["web_search"]\n')
    place = {"cwd": tmp_path, "env": os.environ | {"ANTHROPIC_API_KEY": "none"}}
    with StrictProvider(in_turn(PAUSED, FOUND, "Unsearched."), provider="anthropic") as server:
        flags = "--model", "anthropic:claude-sonnet-5-5", "--base-url", server.base_url
        done = tierline("run", "Price?", "--session", "s", "--config", config, *flags, **place)
        untrusted = tierline("run", "Price?", *flags, **place)
    assert (done.returncode, "".join(done.stdout.splitlines())) == (0, f"Searching. {TEXT}")
    for shown in (done.stderr, tierline("log", "s", **place).stdout):
        assert 'the provider ran web_search(query="hinge prices")' in shown
        assert f"source: Hinges {URL}" in shown
    assert "model_settings.server_tools" in untrusted.stderr
    assert ["web_search_2025" in json.dumps(body["tools"]) for body in server.requests] == [True, True, False]
    (tmp_path / "s.jsonl").write_text(tierline("export", "s", **place).stdout)
    replayed = tierline("replay", "s.jsonl", "--config", config, **place)
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr


def test_a_pdf_that_the_provider_fetched_counts_as_a_file_and_not_as_its_base64():
    source = {"type": "base64", "data": base64.b64encode(b"%PDF-1.7" + bytes(10**6)).decode()}
    part = ReplyPart("opaque", {"type": "web_fetch_tool_result", "content": {"content": {"source": source}}})
    assert estimate_tokens(Reply(parts=(part,), server_tool_calls=(SEARCH,))) == pytest.approx(FILE_TOKENS, abs=100)
