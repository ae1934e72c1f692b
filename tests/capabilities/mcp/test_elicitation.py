"""A server's question is an ordinary one, in both eras of the protocol."""

import asyncio
import sys

import pytest

from tests.support.crashes import CrashingStore
from tests.support.mcp_client.harness import SERVER, MCPServerProcess, agent, lines
from tierline import MCP, Policy
from tierline.core.tools import qualified_name
from tierline.testing import call

pytestmark = pytest.mark.slow
ORDER = call("order", sku="A")


@pytest.fixture(scope="module", params=["modern", "legacy"])
def running(request, tmp_path_factory):
    with MCPServerProcess(request.param, "streamable-http", tmp_path_factory.mktemp("shop") / "effects") as served:
        yield served


@pytest.fixture
def served(running):
    running.effects.unlink(missing_ok=True)
    return running


async def test_it_waits_in_the_journal_and_the_clock_of_the_call_stands_still(served):
    session = agent([MCP(served.url, timeout=1.5)], ORDER).session()
    (question,) = (await session.run("go")).questions
    assert (question.kind, question.cause, question.prompt) == ("approval", "tool", "Order A?")
    assert (question.tool, question.arguments, lines(served.effects)) == ("order", {"sku": "A"}, [])
    with pytest.raises(ValueError, match="a person must answer"):
        await session.answer(question.id, approve=True, automatic=True)

    await asyncio.sleep(1.6)
    await session.answer(question.id, approve=True)

    assert ((await session.resume()).output, lines(served.effects)) == ("ordered A", ["order A"])
    assert ((await session.resume()).status, lines(served.effects)) == ("completed", ["order A"])


async def test_a_refusal_goes_to_the_server_and_policy_asks_only_once(served):
    session = agent([MCP(served.url)], ORDER, policy=Policy(ask=["order"])).session()
    causes = []
    result = await session.run("go")
    while result.questions:
        causes.append(result.questions[0].cause)
        await session.answer(result.questions[0].id, approve=causes[-1] == "policy")
        result = await session.resume()
    assert (causes, result.output.startswith("Error"), lines(served.effects)) == (["policy", "tool"], True, [])


async def test_a_form_is_checked_while_it_is_open_and_a_call_may_ask_twice(served):
    session = agent([MCP(served.url)], call("ship")).session()
    await session.run("go")
    await session.answer("q1", approve=True)
    (form,) = (await session.resume()).questions
    for wrong in (None, "many", {"units": 3, "speed": "warp"}, {"units": 3, "colour": "red"}):
        with pytest.raises(ValueError, match=r"units|speed"):
            await session.answer(form.id, approve=True, value=wrong)
    await session.answer(form.id, value="3")
    assert (form.kind, (await session.resume()).output) == ("input", "3 slow")


async def test_the_questions_of_sessions_that_share_a_server_do_not_cross(served):
    server = MCP(served.url)
    sessions = {sku: agent([server], call("order", sku=sku)).session() for sku in "ABCD"}
    results = await asyncio.gather(*(session.run("go") for session in sessions.values()))
    assert [result.questions[0].prompt for result in results] == [f"Order {sku}?" for sku in sessions]
    for sku in "DB":
        await sessions[sku].answer("q1", approve=True)
        await sessions[sku].resume()
    assert lines(served.effects) == ["order D", "order B"]


async def test_after_a_restart_of_the_client_the_answer_counts_and_an_older_server_needs_leave_to_start_again(served):
    first = MCP(served.url)
    await agent([first], ORDER).run("go", session="s")
    await first.close()
    session = agent([MCP(served.url)], ORDER).session("s")
    await session.answer("q1", approve=True)
    result = await session.resume()
    if served.era == "legacy":
        assert ("would be done again" in result.questions[0].prompt, lines(served.effects)) == (True, [])
        await session.answer("q2", approve=True)
        result = await session.resume()
    assert (result.output, lines(served.effects)) == ("ordered A", ["order A"])


async def test_an_approval_waits_for_a_server_that_is_down(served):
    policy = Policy(ask=["shop.eu__stock"])
    sessions = [
        agent([server], call(qualified_name("shop.eu", "stock"), sku="A"), policy=policy).session("s")
        for server in (MCP(served.url, name="shop.eu"), MCP(command=["nowhere"]))
    ]
    await sessions[0].run("go")
    await sessions[0].answer("q1", approve=True)
    assert [(await session.resume()).status for session in reversed(sessions)] == ["failed", "completed"]


async def test_calls_that_take_turns_each_get_their_whole_time(served):
    server = MCP(served.url, timeout=4)
    results = await asyncio.gather(*(agent([server], call("slow", seconds=1.5)).run("go") for _ in range(3)))
    assert [result.output for result in results] == [str(served.process.pid)] * 3


async def test_an_approval_is_spent_once_even_if_its_result_is_lost_or_the_session_is_forked(served):
    store = CrashingStore()
    session = agent([MCP(served.url)], ORDER, store=store).session()
    await session.run("go")
    await session.answer("q1", approve=True)
    fork = await session.fork()
    store.crash_at(lambda record: record.type == "tool.finished")
    await session.resume()
    store.restart()

    assert "Outcome unknown" in (await session.resume()).output
    assert ((await fork.resume()).status, lines(served.effects)) == ("waiting", ["order A"])


@pytest.mark.parametrize("again", [True, False])
async def test_a_write_that_its_server_has_forgotten_starts_again_only_if_a_person_agrees(tmp_path, again):
    def session():
        server = MCP(command=[sys.executable, SERVER, "modern"], env={"EFFECTS": str(tmp_path / "effects")})
        return agent([server], ORDER).session("s")

    await session().run("go")
    await session().answer("q1", approve=True)
    assert ((await session().resume()).status, lines(tmp_path / "effects")) == ("waiting", [])
    await session().answer("q2", approve=again)
    assert ((await session().resume()).status, lines(tmp_path / "effects")) == ("completed", ["order A"] * again)
