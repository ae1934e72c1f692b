"""Replay and crash tests of a run that has a tenant, deps, settings of its own, validators and a typed subagent."""

from dataclasses import dataclass, field

import pytest

from tests.support.audited_sessions import command
from tierline import Agent, Budget, Context, File, Handoff, Policy, Retry, tool
from tierline.core.errors import UsageError
from tierline.foundation.stores import archive
from tierline.testing import Scripted, StrictProvider, call, crash_test, replay

HISTORY = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "How can I help?"}]
START = {"user": "clerk", "tenant": "north", "history": HISTORY, "values": {"order": 12}, "budget": Budget(steps=9)}


@dataclass
class Deps:
    most: int = 100
    refunds: list = field(default_factory=list)


@dataclass
class Claim:
    usd: int


@tool
def refund(ctx: Context[Deps], usd: int) -> str:
    ctx.deps.refunds.append((ctx.tenant, ctx.user, ctx.get("order"), usd))
    return "Refunded."


def within_limit(ctx: Context[Deps], claim: Claim) -> Claim:
    if claim.usd > ctx.deps.most:
        raise Retry(f"At most {ctx.deps.most}.")
    return claim


def instructions(ctx: Context[Deps]) -> str:
    return f"Refund order {ctx.get('order')} for {ctx.tenant}, up to {ctx.deps.most}."


def own_model():
    model = Scripted(
        "Was in the history.", call("assess", usd=80), call("refund", usd=80), '{"usd": 800}', '{"usd": 80}'
    )
    model.name = "north's own"
    return model


def desk(**changes):
    assess = Agent(Scripted("Fair."), name="assess", input_type=Claim)
    options = {"instructions": instructions, "validators": [within_limit], "tools": [assess, refund]}
    policy = Policy(ask=["refund"])
    return Agent(
        Scripted(),
        deps_type=Deps,
        output=Claim,
        tenants=["north"],
        policy=policy,
        store=":memory:",
        **options | changes,
    )


DESK = desk()
DEPS = Deps()


@pytest.fixture
def export(tmp_path):
    async def export(agent, session):
        with (path := tmp_path / "session.jsonl").open("wb") as file:
            archive.write_archive(session.id, await agent.store.read(session.id), file)
        return path

    return export


@pytest.fixture
def refunded(export):
    async def refunded(agent):
        session = agent.session()
        waiting = await session.run("Refund", deps=Deps(), model=own_model(), files=[File("usd\n80", "a.csv")], **START)
        await session.answer(waiting.questions[0].id, True)
        assert (await session.resume(deps=Deps(), model=own_model())).output == Claim(80)
        return await export(agent, session)

    return refunded


async def test_a_run_with_every_setting_replays_with_its_deps_and_no_tool_runs(refunded):
    replay(await refunded(desk()), desk(), deps=(deps := Deps()))
    assert deps.refunds == []


@pytest.mark.parametrize(
    ("changes", "deps", "difference"),
    [
        ({}, Deps(most=90), r"\+instructions: .*up to 90"),
        ({"validators": []}, Deps(), "is input.received"),
        ({"tools": [Agent(Scripted(), name="assess"), refund]}, Deps(), "tools.assess.parameters"),
    ],
)
async def test_other_instructions_validators_or_arguments_of_a_subagent_differ(refunded, changes, deps, difference):
    file = await refunded(desk())
    with pytest.raises(AssertionError, match=difference):
        replay(file, desk(**changes), deps=deps)


@pytest.mark.parametrize("changes", [{"validators": []}, {"instructions": "Refund."}])
async def test_code_that_reads_deps_has_the_replay_ask_for_them(export, changes):
    session = (agent := desk(**changes)).session()
    await session.run("Refund", deps=Deps(), tenant="north", model=Scripted('{"usd": 80}'))
    with pytest.raises(UsageError, match=r"reads its deps at run1.*Give replay deps="):
        replay(await export(agent, session), agent)


async def test_a_tool_needs_no_deps_in_a_replay_and_a_resume_that_lacked_them_is_no_difference(export):
    agent = Agent(Scripted(call("refund", usd=80), "Done."), tools=[refund], policy=Policy(ask=["refund"]))
    session = agent.session()
    waiting = await session.run("Refund", deps=Deps())
    await session.answer(waiting.questions[0].id, True)
    assert [(await session.resume(deps=deps)).cause for deps in (None, Deps())] == ["settings", None]

    for deps in (None, Deps()):
        replay(await export(agent, session), agent, deps=deps)


@pytest.mark.parametrize(
    ("budget", "cause"),
    [
        (Budget(steps=1), "steps"),
        (Budget(tenant_usd_per_day=1e-6), "tenant_usd_per_day"),
        (Budget(tenant_usd_per_month=1e-6), "tenant_usd_per_month"),
    ],
)
async def test_a_run_that_met_its_own_budget_replays(export, shop, budget, cause):
    with StrictProvider(call("stock", sku="A-17"), "Seven.") as server:
        agent = Agent(server.model(price={"input": 3, "output": 15}), tools=[shop.stock])
        session = agent.session()
        assert (await session.run("Count", tenant="north", budget=budget)).cause == cause
    replay(await export(agent, session), agent)


def reader(window, name="scripted"):
    def brain(history):
        if len(history) == 1:
            return call("handoff_to_reader")
        return call("page", number=len(history)) if len(history) < 14 else "Read."

    model = Scripted(brain)
    model.window = window
    model.name = name
    return model


@pytest.mark.parametrize(("agents", "own"), [(None, 6000), (6000, None)])
async def test_the_window_of_a_runs_own_model_counts_also_after_a_handoff(export, agents, own):
    page = tool(lambda number: f"{number} " * 2500, name="page", effect="read")
    specialist = Agent(reader(agents), name="reader", tools=[page])
    session = (agent := Agent(reader(agents), tools=[Handoff(specialist)])).session()
    assert (await session.run("Read", model=reader(own, "own"))).output == "Read."
    file = await export(agent, session)

    replay(file, agent, model=reader(own))
    if own:
        with pytest.raises(UsageError, match=r"compacted for a model of its own \(own\)"):
            replay(file, agent)
    else:
        replay(file, agent)


@pytest.mark.slow
async def test_the_command_takes_deps_and_asks_for_them(refunded):
    words = ("replay", await refunded(desk()), "--agent", f"{__name__}:DESK")
    assert command(*words, "--deps", f"{__name__}:DEPS").code == 0
    assert ((lacking := command(*words)).code, "--deps" in lacking.err) == (2, True)


@pytest.mark.slow
async def test_a_run_with_every_setting_survives_each_crash_with_them():
    deps = Deps()
    options = START | {"history": iter(HISTORY)}

    report = await crash_test(desk, "Refund", deps=deps, model=own_model(), effects=lambda: deps.refunds, **options)

    assert (report.failures, report.trials > 20) == ([], True)
    assert set(deps.refunds) == {("north", "clerk", 12, 80)}
