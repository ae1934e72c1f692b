"""Claude's thinking is valid only after the prompt that led to it. Whatever changes that prompt, a run goes on."""

import json

import pytest

from tierline import Agent, Handoff, Plugin, Policy, tool
from tierline.core.messages import Reply, ToolMessage
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow
MODELS = {
    "anthropic": "claude-sonnet-5-5",
    "azure-anthropic": "claude-opus-5-6",
    "bedrock-anthropic": "anthropic.claude-sonnet-5-5",
    "bedrock-converse": "us.anthropic.claude-sonnet-5-5",
    "openrouter": "anthropic/claude-sonnet-5.5",
    "vertex-anthropic": "claude-sonnet-5-6",
}


@tool(effect="read")
def fetch(size: int) -> str:
    """Fetch so many characters."""
    return "word " * (size // 5)


class Claude:
    """Thinks before each of its turns, and before a summary, which it is asked for with no tools."""

    def __init__(self, provider):
        self.turns, self.seen = [], []
        self._name = MODELS[provider]
        self.server = StrictProvider(self._think, provider=provider)

    def _think(self, history):
        if history[-1].text.startswith("<request>"):
            return Reply("Goal: fetch.\nDone: some.\nNext: more.", "Sum up.")
        self.seen.append([message.reasoning for message in history if isinstance(message, Reply)])
        turn = self.turns.pop(0) if self.turns else "Done."
        thought = f"Thought {len(self.seen)}"
        return Reply(turn, thought) if isinstance(turn, str) else Reply("", thought, (turn,))

    def agent(self, *turns, tools=(fetch,), settings=None, **options):
        self.turns += turns
        return Agent(self.server.model(name=self._name, **settings or {}), tools=tools, **options)


@pytest.fixture(params=MODELS)
def claude(request, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "acme")
    with (made := Claude(request.param)).server:
        yield made


async def finishes(claude, agent, *goals):
    statuses = [(await agent.run(goal, session="s")).status for goal in goals or ["Go"]]
    assert (set(statuses), claude.server.rejections) == ({"completed"}, [])


async def test_all_thinking_goes_back_while_nothing_changes_also_after_a_resume(claude):
    options = {"policy": Policy(ask=["fetch"])}
    await claude.agent(call("fetch", size=10), **options).run("Go", session="s")
    session = (agent := claude.agent(**options)).session("s")
    await session.answer("q1", approve=True)
    await session.resume()
    await finishes(claude, agent, "More")
    assert claude.seen[-1] == ["Thought 1", "Thought 2"]


async def test_a_long_result_costs_only_the_thinking_before_it(claude):
    await finishes(claude, claude.agent(call("fetch", size=40_000), call("fetch", size=10)))
    assert claude.seen == [[], [""], ["", "Thought 2"]]


async def test_a_tool_search(claude):
    many = [tool(lambda: 1, name=f"count_{n}", description=f"Count shelf {n}.", effect="read") for n in range(45)]
    await finishes(claude, claude.agent(call("search_tools", query="shelf 7"), call("count_7"), tools=many))
    assert claude.seen[-1] == ["", "Thought 2"]


async def test_compaction(claude):
    agent = claude.agent(*(call("fetch", size=9000 + 5 * n) for n in range(10)), settings={"window": 12_000})
    await finishes(claude, agent)
    await agent.session("s").compact()
    await finishes(claude, agent, "More")
    assert {"shrink", "summary"} <= {getattr(event, "how", None) for event in await agent.session("s").events()}


async def test_keep_last(claude):
    await finishes(claude, claude.agent(keep_last=3), "1", "2", "3", "4")


async def test_instructions_that_change_and_change_back(claude):
    class Mode(Plugin):
        text = None

        async def instructions(self, ctx):
            return self.text

    agent = claude.agent(plugins=[mode := Mode()])
    for mode.text in ("Plan only.", None, "Plan only.", "Plan only."):
        await finishes(claude, agent)
    assert claude.seen == [[], [""], ["Thought 1", ""], ["Thought 1", "", "Thought 3"]]


async def test_a_handoff(claude):
    clerk = claude.agent(name="clerk", instructions="You handle refunds.")
    await finishes(claude, claude.agent(call("handoff_to_clerk"), call("fetch", size=10), tools=[Handoff(clerk)]))
    assert claude.seen[-1] == ["", "Thought 2"]
    assert "You handle refunds." in json.dumps(claude.server.requests[-1])


async def test_a_list_of_tools_that_changes(claude):
    class Growing:
        steps = 0

        async def tools(self, ctx):
            self.steps += 1
            return [fetch, *([tool(lambda: 1, name="late")] if self.steps > 1 else [])]

    await finishes(claude, claude.agent(call("fetch", size=10), call("fetch", size=20), tools=[Growing()]))
    assert claude.seen[-1] == ["", "Thought 2"]


async def test_an_unknown_model_that_binds_is_refused_once_in_a_conversation(claude):
    sizes = (40_000, 10, 20)
    await claude.agent(*(call("fetch", size=n) for n in sizes), settings={"base_model": "new"}).run("Go", session="s")
    again = claude.agent(settings={"base_model": "new"}, instructions="Be brief.")
    assert ((await again.run("More", session="s")).status, len(claude.server.rejections)) == ("completed", 1)


async def test_thinking_that_was_stored_without_its_prompt_is_left_out(claude):
    model = claude.agent(call("fetch", size=10)).spec.model
    chat = model.chat(tools=[fetch])
    await chat.send("Go")
    asked, reply = chat.messages
    older = Reply(
        reply.text, reply.reasoning, reply.tool_calls, origin=reply.origin, parts=reply.parts, seal=reply.seal
    )
    history = [asked, older, ToolMessage(reply.tool_calls[0].id, "fetch", "word")]
    await model.chat(instructions="Be brief.", tools=[fetch], history=history).send("More")
    assert (claude.server.rejections, claude.seen[-1]) == ([], [""])
