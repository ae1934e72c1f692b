import asyncio
import sys
from dataclasses import make_dataclass
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.support.mcp_client.harness import SERVER
from tests.support.shop import of_type, results
from tierline import MCP, Agent, Code, Policy, Todos, ToolError, tool
from tierline.capabilities.code import run_code
from tierline.capabilities.code.limits import ScriptLimits
from tierline.testing import Scripted, call


def script(code):
    return call("run_code", code=code)


async def outputs(*codes, tools=(), **limits):
    model = Scripted(*map(script, codes), "ok")
    assert (await Agent(model, tools=[Code(tools, **limits)]).run("go")).status == "completed"
    return results(model)


async def test_tools_plain_or_async_and_agents_are_functions_and_the_last_expression_is_the_result(shop):
    def double(number: int) -> int:
        return 2 * number

    code = "import asyncio\nf = double\nawait asyncio.gather(stock('A'), f(number=4), clerk('Count'))"
    clerk = Agent(Scripted("[1, 2]"), name="clerk", output=list[int])
    assert await outputs(code, "print('a')\n{1, 2}", "x = 1", tools=[shop.stock, double, clerk]) == [
        "[7,8,[1,2]]",
        "a\n[1,2]",
        "(no output)",
    ]


@pytest.mark.slow
async def test_an_mcp_servers_tools_are_typed_functions():
    model = Scripted(script("sorted(await stock('A'))"), "ok")
    await Agent(model, tools=[MCP(command=[sys.executable, SERVER, "modern"])], strategy="codeact").run("go")
    assert "async def stock(sku: str) -> {'" in model.requests[0].tools[0].description
    assert results(model)[0].startswith('["')


async def test_the_model_is_shown_signatures_and_only_the_tools_that_act_on_the_conversation():
    class Part(BaseModel):
        name: str
        parts: list["Part"] = []

    def find(kind: Literal["bolt", "nut"], limit: int | None = 5) -> list[Part]:
        """Find parts.

        Args:
            limit: At most.
        """

    model = Scripted("ok")
    await Agent(model, tools=[find, tool(find, name="sum"), tool(find, name="a-b"), Todos()], strategy="codeact").run(
        "go"
    )

    code, todos = model.requests[0].tools
    assert todos.name == "write_todos"
    assert code.description.split("\n\n")[1] == (
        "async def find(kind: Literal['bolt', 'nut'], limit: int | None = 5) "
        "-> list[{'name': str, 'parts': list[dict]}]:\n"
        '    """Find parts.\n    limit: At most."""'
    )
    assert ("def sum_(" in code.description, "def a_b(" in code.description) == (True, True)


async def test_past_forty_functions_a_script_searches_for_their_signatures(monkeypatch):
    monkeypatch.setattr("tierline.capabilities.tool_index.default_embedder", lambda: None)
    many = [
        tool(lambda: "sunny", name=f"f{n}", description="Tell the weather." if n == 7 else "Other.") for n in range(50)
    ]
    found, called = await outputs("await find_functions('weather')", "await f7()", tools=many)
    assert (found.startswith("async def f7()"), called) == (True, "sunny")


async def test_variables_last_over_runs_errors_and_processes_and_no_call_is_made_again(shop):
    first = (
        "import random\nreceipt = await order('A')\nluck = random.random()\ndef shout(): return receipt.upper()\nluck"
    )
    model = Scripted(script(first), script("later = 2\n1 / 0"), "ok", script("[shout(), later, luck]"), "ok")
    agent = Agent(model, tools=[shop.order], strategy="codeact")
    await agent.run("go", session="s")
    run_code._dumps.clear()

    await agent.run("again", session="s")

    assert (results(model)[2], shop.orders) == (f'["ORDERED 1 OF A",2,{results(model)[0]}]', [("A", 1)])


async def test_sessions_forks_and_subagents_each_have_their_own_variables():
    def brain(history):
        return "ok" if hasattr(history[-1], "call_id") else script(history[-1].text)

    async def value(session, code):
        await session.run(code)
        return (await of_type(session, "tool.finished"))[-1].value

    inner = Agent(Scripted(script("x"), lambda history: history[-1].text), name="inner", strategy="codeact")
    agent = Agent(Scripted(brain), tools=[inner], strategy="codeact")
    await value(one := agent.session(), "x = [1]")
    fork = await one.fork()
    assert (await value(one, "x.append(2)\nx"), await value(fork, "x.append(3)\nx")) == ([1, 2], [1, 3])
    assert "NameError" in await value(agent.session(), "x")
    assert "NameError" in await value(one, "await inner('go')")


async def test_two_scripts_of_one_turn_run_in_order():
    model = Scripted([script("import asyncio\nawait asyncio.sleep(0.05)\nx = 1"), script("x + 1")], "ok")
    await Agent(model, strategy="codeact").run("go")
    assert results(model)[1] == "2"


async def test_a_model_that_sends_the_same_failing_script_again_and_again_is_stopped():
    result = await Agent(Scripted(lambda history: script("1 / 0")), strategy="codeact").run("go")
    assert (result.status, "repeated" in result.error, result.steps) == ("limit", True, 5)


async def test_an_error_has_its_line_what_was_printed_and_the_calls_that_were_made(shop):
    (error,) = await outputs("print('began')\nawait order('A')\nawait stock(sku=[])", tools=[shop.order, shop.stock])
    assert error.split("\n")[:4] == [
        "Error: began",
        "Traceback (most recent call last):",
        "  This script, line 3, in <module>",
        "    await stock(sku=[])",
    ]
    assert "RuntimeError: The arguments do not fit stock" in error
    assert 'These writes were made before that, so do not repeat them: order {"sku":"A"}.' in error


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("x = [1,\n2", "line 2"),
        ("order('A')", "Not run, because not awaited: order"),
        ("async def main(): await order('A')\nmain()", "because it was not awaited"),
        ("async def order(sku): return 'ordered'\nawait order('A')", "the function order exists already"),
        ("await order('A', 1, 2)", "order takes these arguments, once each: sku, units"),
        ("await order('A', sku='B')", "order takes these arguments"),
        ("await refund('A')", "NameError: name 'refund' is not defined"),
        (f"open({__file__!r}).read()", "PermissionError"),
        ("import pathlib\npathlib.Path('x').write_text('x')", "PermissionError"),
        ("import os\nos.environ['PATH']", "not supported"),
        ("import socket", "No module named 'socket'"),
        ("while True:\n  try: pass\n  except BaseException: pass", "may compute for 0.3 s"),
        ("import time\ntime.sleep(3600)", "may compute for 0.3 s, and sleep for as long"),
        ("'a' * 10**10", "MemoryError"),
        ("def f(): f()\nf()", "RecursionError"),
        ("while True: print('a' * 1000)", "MemoryError"),
        ("while True: await stock('A')", "may make 20 calls at most"),
        ("a = ['x' * 10000]\nfor _ in range(60): a = [a, a]\na", "10,000,000 characters"),
    ],
)
async def test_a_script_that_goes_wrong_or_too_far_is_an_error_and_the_next_one_works(shop, code, error):
    given = await outputs("kept = 1", code, "kept", tools=[shop.order, shop.stock], seconds=0.3, calls=20)
    assert (error in given[1], given[2], shop.orders) == (True, "1", []), given[1]


async def test_parallel_calls_ask_together_and_a_resumed_script_takes_the_same_turns(shop):
    code = """
import asyncio, datetime, random, time
tag, done = f"{random.random()} {datetime.datetime.now()}", []
async def buy(sku):
    try:
        await order(sku)
    except PermissionError:
        sku += " refused"
    time.sleep(0.001)
    done.append(sku)
await asyncio.gather(*[buy(sku) for sku in "ABC"])
await order(f"{done} {tag}")
"""
    model = Scripted(script(code), "ok")
    session = Agent(model, tools=[shop.order], policy=Policy(ask=["order"]), strategy="codeact").session()
    assert len((await session.run("go")).questions) == 3
    for id in ("q3", "q1", "q2"):
        await session.answer(id, approve=id != "q1")
        result = await session.resume()
    (last,) = result.questions
    await session.answer(last.id, approve=True, arguments=last.arguments | {"units": 2})

    assert last.arguments["sku"].startswith("['C', 'A refused', 'B']")
    assert ((await session.resume()).status, shop.orders) == (
        "completed",
        [("C", 1), ("B", 1), (last.arguments["sku"], 2)],
    )
    assert "A person changed the arguments" in results(model)[0]


async def test_when_one_of_gathered_calls_fails_the_others_end_and_the_script_can_go_on(shop):
    code = "import asyncio\ntry: await asyncio.gather(stock([]), order('A'))\nexcept Exception: pass\nawait stock('B')"
    assert ((await outputs(code, tools=[shop.stock, shop.order]))[0][0], shop.orders) == ("7", [("A", 1)])


async def test_sleeps_side_by_side_count_once_against_the_limit():
    code = "import asyncio\nlen(await asyncio.gather(*[asyncio.sleep(0.1) for _ in range(30)]))"
    assert await outputs(code, seconds=1) == ["30"]


async def test_a_script_cannot_hide_an_unknown_outcome():
    def pay() -> None:
        raise ToolError("the line dropped", outcome="unknown")

    (given,) = await outputs("try:\n  await pay()\nexcept Exception:\n  pass\n'paid'", tools=[pay])
    assert given.startswith("paid\n[Outcome unknown: pay")


TOO_MUCH = "The arguments and results of a script's calls may take 1 MiB."


@pytest.fixture
def small_call_data(monkeypatch):
    monkeypatch.setattr(ScriptLimits, "call_data", 1 << 20)


@tool(effect="read")
def length(value: object) -> int:
    return len(value)


@tool(effect="read")
async def page() -> str:
    await asyncio.sleep(0)
    return "x" * 300_000


@tool(effect="read")
async def report() -> object:
    return make_dataclass("Report", ["text"])("x" * 300_000)


@tool(effect="read")
def broken() -> str:
    raise ToolError("x" * 50_000)


@pytest.mark.parametrize(
    "code",
    [
        "for _ in range(50): await length('x' * 300_000)",
        "for _ in range(50): await length([[]] * 10_000)",
        "await asyncio.gather(*[length('x' * 300_000) for _ in range(50)])",
        "for _ in range(50): await page()",
        "await asyncio.gather(*[page() for _ in range(50)])",
        "await asyncio.gather(*[report() for _ in range(50)])",
        "for _ in range(50):\n  try: await broken()\n  except BaseException: pass",
    ],
)
async def test_the_journal_keeps_only_so_much_of_one_scripts_calls(small_call_data, code):
    model = Scripted(script("import asyncio\nkept = 1"), script(code), script("kept, len(await page())"), "ok")
    session = Agent(model, tools=[length, page, report, broken], strategy="codeact").session()

    await session.run("go")

    kept = sum(len(str(event.arguments)) for event in await of_type(session, "tool.requested"))
    kept += sum(len(str(event.value)) for event in await of_type(session, "tool.finished"))
    assert TOO_MUCH in results(model)[1]
    assert (results(model)[2], kept < 1_500_000) == ("[1,300000]", True)


async def test_a_write_whose_result_does_not_fit_is_still_reported_as_made(small_call_data):
    def export(name: str) -> str:
        return "x" * 2_000_000

    (given,) = await outputs("try: await export('a')\nexcept BaseException: pass\nawait export('b')", tools=[export])

    assert TOO_MUCH in given
    assert given.endswith('do not repeat them: export {"name":"a"}.')


async def test_a_resumed_script_meets_the_limit_on_data_at_the_same_call(small_call_data, shop):
    model = Scripted(script("for n in range(9):\n  await page()\n  await order(str(n))"), "ok")
    session = Agent(model, tools=[page, shop.order], policy=Policy(ask=["order"]), strategy="codeact").session()

    result = await session.run("go")
    while result.questions:
        await session.answer(result.questions[0].id, approve=True)
        result = await session.resume()

    assert (TOO_MUCH in results(model)[0], shop.orders) == (True, [("0", 1), ("1", 1), ("2", 1)])


async def test_a_script_that_was_recorded_with_no_limit_on_data_gives_its_variables_again(monkeypatch):
    model = Scripted(script("pages = [await page() for _ in range(9)]"), "ok", script("len(pages)"), "ok")
    session = Agent(model, tools=[page], strategy="codeact").session()
    monkeypatch.setattr(ScriptLimits, "call_data", None)
    await session.run("go")

    monkeypatch.setattr(ScriptLimits, "call_data", 1 << 20)
    run_code._dumps.clear()
    await session.run("again")

    assert results(model)[-1] == "9"


async def test_only_so_many_reads_of_a_script_run_at_once_and_all_can_be_asked_about():
    running = []
    most = []

    @tool(effect="read")
    async def look(number: int) -> int:
        running.append(number)
        await asyncio.sleep(0.01)
        most.append(len(running))
        running.remove(number)
        return 1

    model = Scripted(script("import asyncio\nsum(await asyncio.gather(*[look(n) for n in range(40)]))"), "ok")
    session = Agent(model, tools=[look], policy=Policy(ask=["look"]), strategy="codeact").session()

    asked = []
    result = await session.run("go")
    while result.questions:
        asked.append(len(result.questions))
        for question in result.questions:
            await session.answer(question.id, approve=True)
        result = await session.resume()

    assert (results(model), asked, max(most) <= 32) == (["40"], [32, 8], True)
