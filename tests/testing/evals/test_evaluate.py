"""`evaluate` runs cases from Python, for users of tenants and with deps."""

import json

import pytest

from tests.support.audited_sessions import command
from tierline import Agent, Context, Handoff, Policy, Rule, tool, workflow
from tierline.core.errors import UsageError
from tierline.core.messages import Reply, Usage
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.testing import Scripted, call, evaluate

CASES = """
[defaults]
goal = "Refund"
approve = "refund"
user = "clerk"

[[case]]
name = "north"
tenant = "north"
roles = "Manager"
output = "clerk of north used the north ledger"

[[case]]
name = "south"
tenant = "south"
output = "clerk of south used the south ledger"
"""
GREETS = {"name": "greets", "goal": "Hello"}


@tool
def refund(ctx: Context) -> str:
    return f"{ctx.user} of {ctx.tenant} used the {ctx.deps}"


def desk(folder=None, **options):
    return Agent(Scripted(call("refund"), lambda history: history[-1].text), tools=[refund], **options)


async def ledger_of(case):
    return f"{case.tenant} ledger"


LEDGER = "north ledger"


@pytest.fixture
def cases(tmp_path):
    (path := tmp_path / "cases.toml").write_text(CASES)
    return path


async def test_each_case_runs_as_its_user_with_its_deps_also_after_an_approval(cases):
    agent = desk(store=InMemoryStore())

    report = await evaluate(agent, cases, deps_for=ledger_of, repeat=2)

    assert (bool(report), report.passed, report.failed, report.score) == (True, 4, 0, 1.0), str(report)
    assert [(each.case, each.number) for each in report.attempts] == [
        (c, n) for n in (1, 2) for c in ("north", "south")
    ]
    assert await agent.store.sessions(10) == []


async def test_policy_reads_the_roles_of_a_case(cases):
    agent = desk(policy=Policy(rules=[Rule("deny", tool="refund", role="manager")]))
    report = await evaluate(agent, cases, deps_for=ledger_of)
    assert [each.verdict for each in report.attempts] == ["failed", "passed"]


async def test_a_case_starts_from_its_history_and_values():
    model = Scripted(lambda history: history[1].text)
    agent = Agent(model, instructions=lambda ctx: f"The seat is {ctx.get('seat')}.")
    history = [{"role": "user", "content": "My order?"}, {"role": "assistant", "content": "A-17"}]

    report = await evaluate(agent, [GREETS | {"history": history, "values": {"seat": "4C"}, "output": "A-17"}])

    assert (report.passed, model.requests[0].instructions) == (1, "The seat is 4C.")


async def test_an_agent_that_lacks_its_deps_is_not_scored():
    with pytest.raises(UsageError, match=r"The case greets cannot be run.*was given no deps"):
        await evaluate(desk(deps_type=str), [GREETS])


async def test_a_model_that_is_given_does_the_work_of_the_whole_team_also_after_an_approval():
    triage = Agent(Scripted(), tools=[Handoff(Agent(Scripted(), name="refunds", tools=[refund]))])
    model = Scripted(call("handoff_to_refunds"), call("refund"), "Refunded.")

    report = await evaluate(triage, [GREETS | {"approve": "*", "calls": "refund"}], model=model, deps=LEDGER)

    assert (report.passed, len(model.requests)) == (1, 3), str(report)


async def test_a_case_approves_what_needs_a_role_only_if_it_names_that_role():
    agent = desk(policy=Policy(rules=[Rule("ask", tool="refund", approver="manager")]))
    case = GREETS | {"approve": "refund", "calls": "refund"}

    lacking = await evaluate(agent, [case | {"approver_roles": "clerk"}], deps=LEDGER)
    named = await evaluate(agent, [case | {"approver_roles": "Manager"}], deps=LEDGER)

    assert ("needs approver_roles = ['manager']" in str(lacking), named.passed) == (True, 1)


async def test_a_report_says_which_case_failed_and_why(cases):
    report = await evaluate(desk(), str(cases), deps="north ledger")

    assert (bool(report), report.passed, report.failed, report.score) == (False, 1, 1, 0.5)
    assert str(report).splitlines()[1:] == [
        "south passed 0 of 1:",
        "  The output should be 'clerk of south used the south ledger', and is: clerk of south used the north ledger",
    ]


async def test_cases_in_python_are_costed_and_kept_in_the_store_that_is_named():
    agent = Agent(Scripted(Reply("Hi.\x1b[2J", usage=Usage(10, 10, usd=0.25))))
    given = [
        GREETS | {"output": {"contains": "hi"}},
        GREETS | {"name": "grins", "output": "Ha."},
        GREETS | {"name": "x"},
    ]

    report = await evaluate(agent, given, only="gr*", store=(store := InMemoryStore()))

    assert (report.usd, str(report).splitlines()[0]) == (0.5, "1 of 2 attempts passed, for $0.5000.")
    assert "\x1b" not in str(report)
    assert {each.session for each in await store.sessions(10)} == {each.session for each in report.attempts}


@pytest.mark.parametrize(
    ("given", "options", "complaint"),
    [
        ([], {}, "is empty"),
        (GREETS, {}, "or a list"),
        ("nowhere.toml", {}, "nowhere.toml: It cannot be read"),
        ([GREETS | {"tennant": "north"}], {}, "Did you mean tenant?"),
        ([GREETS | {"user": ""}], {}, "its user must be"),
        ([GREETS | {"history": [{"role": "system", "content": "Hi"}]}], {}, "in case 1.*goes in instructions"),
        ([GREETS, GREETS], {}, "two cases are named"),
        ([GREETS], {"repeat": 0}, "repeat must be"),
        ([GREETS], {"deps": 1, "deps_for": ledger_of}, "either deps"),
        ([GREETS], {"deps_for": "ledger"}, "takes a function of the case"),
        ([GREETS], {"deps_for": lambda case: {}[case.name]}, "The deps of greets could not be made"),
    ],
)
async def test_what_cannot_be_evaluated_is_refused_with_its_cause(given, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        await evaluate(desk(), given, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "name", "passed"), [("--deps", "LEDGER", 1), ("--deps-for", "ledger_of", 2)])
def test_the_command_takes_deps_too(cases, flag, name, passed):
    done = command("eval", cases, "--agent", f"{__name__}:desk", flag, f"{__name__}:{name}", "--json")
    assert json.loads(done.out)["passed"] == passed


async def test_a_case_sends_the_signals_that_it_gives_and_says_which_one_it_lacks():
    @workflow
    async def sell(ctx: Context, goal: str) -> int:
        return await ctx.wait("payment", f"paid:{goal}", output=int)

    cases = [
        {"name": "paid", "goal": "A", "signals": {"paid:*": 5}, "output": 5},
        {"name": "waits", "goal": "A", "status": "waiting"},
        {"name": "unpaid", "goal": "A", "signals": {"paid:B": 5}},
        {"name": "mistyped", "goal": "A", "signals": {"paid:A": "much"}},
    ]

    report = await evaluate(Agent(Scripted(), strategy=sell), cases)

    failures = {attempt.case: " ".join(attempt.failures) for attempt in report.attempts}
    assert (failures["paid"], failures["waits"]) == ("", "")
    assert failures["unpaid"].startswith("The status is waiting, not completed. It waits for the signal paid:A")
    assert failures["mistyped"].startswith("The case's signal was refused.")
