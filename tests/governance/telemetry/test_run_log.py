import logging

from tierline import Agent, Policy
from tierline.testing import Scripted, call


async def test_a_run_is_logged_without_its_content_and_a_name_cannot_forge_a_line(shop, caplog):
    caplog.set_level(logging.DEBUG, "tierline")
    model = Scripted([call("stock", sku="private"), call("no\nsuch tool"), call("order", sku="private")])
    agent = Agent(model, tools=[shop.stock, shop.order], policy=Policy(ask=["order"]), store=":memory:")

    await agent.run("private", session="s")

    lines = [(record.levelname, record.message.partition(" seconds")[0]) for record in caplog.records]
    assert sorted(lines) == [
        ("DEBUG", "model.finished session=s path=run1/turn1 outcome=ok input_tokens=10 output_tokens=10"),
        ("DEBUG", "model.started session=s path=run1/turn1 model=scripted"),
        ("DEBUG", "tool.finished session=s path=run1/turn1/call0 tool=stock outcome=ok"),
        ("DEBUG", "tool.started session=s path=run1/turn1/call0 tool=stock effect=read"),
        ("INFO", "question.asked session=s path=run1/turn1/call2 id=q1 cause=policy tool=order"),
        ("INFO", "run.finished session=s path=run1 status=waiting"),
        ("INFO", "run.started session=s path=run1"),
        ("INFO", "tool.finished session=s path=run1/turn1/call1 tool='no\\nsuch tool' outcome=error"),
    ]
    assert caplog.records[-1].tierline["status"] == "waiting"
    assert logging.getLogger("tierline").handlers == logging.getLogger("tierline.runs").handlers == []
