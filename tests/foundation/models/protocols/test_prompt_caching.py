"""What sessions share is read from the provider's cache, and so is a conversation after a turn of many calls."""

import pytest

from tierline import Agent, tool
from tierline.core.messages import Reply
from tierline.testing import StrictProvider, call

INSTRUCTIONS = "Count the stock with care. " * 1500
CLAUDES = [
    ("anthropic", "claude-sonnet-5-5"),
    ("bedrock-anthropic", "anthropic.claude-sonnet-5-5"),
    ("bedrock-converse", "us.anthropic.claude-sonnet-5-5"),
    ("vertex-anthropic", "claude-sonnet-5-5"),
]


@tool(effect="read", description="Count the units of one product. " * 800)
def stock(sku: str) -> int:
    return 7


@pytest.fixture(autouse=True)
def project(monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "acme")


@pytest.mark.parametrize(("provider", "name"), [*CLAUDES, ("openai", "gpt-6.2-sol"), ("azure", "gpt-6.2-sol")])
async def test_a_second_session_reads_the_tools_and_instructions_from_the_cache(provider, name):
    with StrictProvider("Seven.", provider=provider, count_tokens=True) as server:
        agent = Agent(server.model(name=name), instructions=INSTRUCTIONS, tools=[stock])
        first, second = (await agent.run("Count A")).usage, (await agent.run("Count B")).usage
    assert first.cache_read_tokens == 0
    assert second.cache_read_tokens > 0.95 * second.input_tokens


@pytest.mark.parametrize(("provider", "name"), CLAUDES)
async def test_an_agent_with_other_instructions_still_reads_the_tools(provider, name):
    with StrictProvider("Seven.", provider=provider, count_tokens=True) as server:
        model = server.model(name=name)
        await Agent(model, instructions=INSTRUCTIONS, tools=[stock]).run("Count")
        usage = (await Agent(model, instructions="Be brief.", tools=[stock]).run("Count")).usage
    assert usage.cache_read_tokens > 0.9 * usage.input_tokens


@pytest.mark.parametrize(("provider", "name"), CLAUDES)
async def test_a_turn_of_many_calls_does_not_lose_the_conversation(provider, name):
    many = Reply("", "Count all.", tuple(call("stock", sku=str(n)) for n in range(15)))
    with StrictProvider(many, "Seven each.", provider=provider, count_tokens=True) as server:
        session = Agent(server.model(name=name), instructions="Be brief.", tools=[stock]).session()
        await session.run(INSTRUCTIONS[:30_000])
    first, second = (event.reply.usage for event in await session.events() if event.type == "model.finished")
    assert (server.rejections, second.cache_read_tokens) == ([], first.input_tokens)


async def test_openrouter_gets_a_breakpoint_after_claudes_instructions():
    with StrictProvider("Hi.", provider="openrouter") as server:
        for name in ("anthropic/claude-sonnet-5.5", "z-ai/glm-5.3"):
            await server.model(name=name).complete("Hi", instructions="Be brief.")
    marked = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    assert [body["messages"][0]["content"] for body in server.requests] == [marked, "Be brief."]


@pytest.mark.parametrize(
    ("settings", "marker"),
    [
        ({"extra_body": {"cache_control": {"ttl": "1h"}}}, {"type": "ephemeral", "ttl": "1h"}),
        ({"extra_body": {"cache_control": None}}, None),
        ({"cache": False}, None),
    ],
)
async def test_every_breakpoint_follows_the_users_choice(settings, marker):
    with StrictProvider("Hi.", provider="anthropic") as server:
        await server.model(name="claude-sonnet-5-5", **settings).complete("Hi", instructions="Be brief.", tools=[stock])
    (body,) = server.requests
    assert [part.get("cache_control") for part in (body, *body["system"], *body["tools"])] == [marker] * 3
