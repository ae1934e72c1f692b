from tierline import Agent, Policy, ToolCall
from tierline.channels.mcp_server.service import MCPToolService
from tierline.testing import Scripted


def stock() -> int:
    """Count the units on hand."""
    return 3


def order() -> str:
    """Order more."""
    return "ordered"


async def test_a_server_warns_once_of_an_idle_rule_and_never_of_a_rule_for_another_of_its_tools(caplog):
    agent = Agent(Scripted(), tools=[stock, order], policy=Policy(ask=["order"], deny=["refund"]), store=":memory:")
    service = MCPToolService(agent.spec, agent.store, agent.budget)

    statuses = []
    for name in ("stock", "order"):
        await service.tools()
        statuses.append((await service.session(ToolCall(name), None, "client").run(name)).status)

    assert statuses == ["completed", "waiting"]
    assert caplog.messages == ["The rule `deny refund` matches no tool."]
