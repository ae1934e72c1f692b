import re

from tierline import Agent, Policy
from tierline.channels.cli.output.renderer import CLIRenderer
from tierline.channels.common.screen import ConsoleScreen
from tierline.testing import Scripted, call


def order(units: int) -> str:
    return "Ordered."


async def test_a_resumed_run_prints_only_what_is_new_at_the_depth_of_its_subagent(capsys):
    buyer = Agent(Scripted(call("order", units=3), "Bought."), name="buyer", tools=[order])
    model = Scripted(call("buyer", task="Buy"), "Done.")
    session = Agent(model, tools=[buyer], policy=Policy(ask=["order"]), store=":memory:").session()
    await session.answer((await session.run("Restock")).questions[0].id, approve=True)

    renderer = CLIRenderer(ConsoleScreen(), stream_answer=True, history=await session.events())
    async for event in session.resume_stream():
        renderer.show(event)

    printed = capsys.readouterr()
    lines = re.sub(r" \(.*?\)", "", printed.err).splitlines()
    assert (lines, printed.out) == (["  ✓ order  Ordered.", "  buyer: Bought.", "✓ buyer  Bought."], "Done.\n")
