"""Runs scripted calls of some tools through a real agent, and says how each ended."""

from tierline import Agent
from tierline.testing import Scripted


async def run_calls(tools, *calls, policy=None, **run_options):
    """The outcome and the value of each call that finished. Each has a turn of its own."""
    agent = Agent(Scripted(*calls, "Done."), tools=tools, policy=policy, store=":memory:")
    result = await agent.run("Go", **run_options)
    assert result.status != "failed", result.error
    events = await agent.session(result.session).events()
    return [(event.outcome, event.value) for event in events if event.type == "tool.finished"]
