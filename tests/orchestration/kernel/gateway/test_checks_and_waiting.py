"""A call that cannot succeed is not asked about, and a call that waits is no loop."""

from dataclasses import replace

from tierline import Agent, Plugin, Policy, ToolError, tool
from tierline.core.plugin import ApprovalRequiredError
from tierline.foundation.stores.archive import write_archive
from tierline.testing import Scripted, call, replay


def with_hooks(function, **hooks):
    plain = tool(function).as_tool()

    def bind(arguments):
        return replace(plain.bind(arguments), **{name: hook(**arguments) for name, hook in hooks.items()})

    return replace(plain, bind=bind)


def stock_agent(stock, *replies):
    def take(units: int) -> str:
        stock["units"] -= units
        return "Taken."

    def enough(units):
        async def check(ctx):
            if units > stock["units"]:
                raise ToolError(f"Only {stock['units']} are left.")

        return check

    return Agent(Scripted(*replies), tools=[with_hooks(take, check=enough)], policy=Policy(writes="ask"))


async def test_a_call_is_checked_against_what_the_calls_before_it_left_and_that_replays(tmp_path):
    stock = {"units": 5}
    agent = stock_agent(stock, [call("take", units=4), call("take", units=3)], "Done.")
    session = agent.session()

    (question,) = (await session.run("Take them")).questions
    await session.answer(question.id, approve=True)
    result = await session.resume()

    results = [event.value for event in await session.events() if event.type == "tool.finished"]
    assert (result.status, results, stock) == ("completed", ["Taken.", "Only 1 are left."], {"units": 1})
    with (tmp_path / "run.jsonl").open("wb") as file:
        write_archive(session.id, await agent.store.read(session.id), file)
    replay(tmp_path / "run.jsonl", stock_agent({"units": 0}))


async def test_only_results_that_do_not_say_to_wait_count_as_a_loop():
    async def status_after(results):
        left = list(results)

        def poll() -> str:
            return left.pop(0)

        polling = with_hooks(poll, is_waiting=lambda: lambda result: result == "running")
        return (await Agent(Scripted(*[call("poll")] * len(left), "Built."), tools=[polling]).run("Wait")).status

    assert await status_after(["running"] * 12 + ["ended"]) == "completed"
    assert await status_after(["ended"] * 12) == "limit"


async def test_a_plugin_can_ask_for_approval_but_not_lift_a_denial():
    class Careful(Plugin):
        async def prepare_call(self, ctx, call):
            raise ApprovalRequiredError("it is Friday", call)

    def deploy() -> str:
        return "Deployed."

    async def outcome(policy):
        agent = Agent(Scripted(call("deploy"), "Done."), tools=[deploy], plugins=[Careful()], policy=policy)
        return [question.prompt for question in (await agent.run("Deploy")).questions]

    assert await outcome(Policy(allow=["deploy"])) == ["Policy asks before this call (it is Friday)."]
    assert await outcome(Policy(deny=["deploy"])) == []
