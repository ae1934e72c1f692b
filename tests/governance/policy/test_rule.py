import asyncio
from dataclasses import replace

import pytest
from pydantic import BaseModel

from tests.support.shop import results
from tierline import Agent, Policy, Question, Rule, Workspace, tool
from tierline.core.errors import UsageError
from tierline.core.policy import CallPrincipal, RateLimit
from tierline.governance.policy.modes import PermissionModePolicy
from tierline.testing import Scripted, call


class Address(BaseModel):
    country: str = "FR"


def order(quantity: int = 500, to: Address | None = None): ...
def copy(source_path: str, destination: str = ""): ...
def shell(command: str): ...


ORDER, COPY, SHELL = (tool(each).as_tool() for each in (order, copy, shell))
STOCK = tool(lambda: None, name="stock", effect="read", private=True).as_tool()
SERVED = replace(tool(order, name="erp__order", effect="idempotent").as_tool(), source="erp", alias="order")
TOOLS = [ORDER, COPY, SHELL, STOCK, SERVED]


def verdict(rule, found=ORDER, caller=CallPrincipal(), writes=None, **arguments):  # noqa: B008
    return Policy(rules=[rule], writes=writes).decide(found, arguments, caller).verdict


@pytest.mark.parametrize(
    ("options", "denied", "allowed"),
    [
        ({"tool": "ORD*"}, ["order", "erp__order"], ["order"]),
        ({"server": "erp", "tool": "order"}, ["erp__order"], ["erp__order"]),
        ({"effect": "write", "tool": "*order"}, ["order", "erp__order"], ["order"]),
        ({"label": ["private", "sends"]}, ["stock"], ["stock"]),
    ],
)
def test_a_rule_that_restricts_is_read_more_broadly_than_one_that_allows(options, denied, allowed):
    assert [each.name for each in TOOLS if Rule("deny", **options).covers(each)] == denied
    assert [each.name for each in TOOLS if Rule("allow", **options).covers(each)] == allowed


@pytest.mark.parametrize("when", ["quantity > 100", lambda given: given["quantity"] > 100])
@pytest.mark.parametrize("quantity", ["5", "500", None, [500], {"n": 500}])
def test_a_value_that_cannot_be_judged_is_restricted_and_never_allowed(when, quantity):
    found = [verdict(Rule(kind, when=when), quantity=quantity) for kind in ("ask", "deny")]
    assert [*found, verdict(Rule("allow", when=when), writes="ask", quantity=quantity)] == ["ask", "deny", "ask"]


def test_doubt_does_not_soften_a_denial():
    assert verdict(Rule("ask", when="quantity > 100"), writes="deny", quantity="5") == "deny"


def test_a_function_that_returns_nothing_is_in_doubt():
    assert verdict(Rule("deny", when=lambda given: None)) == "deny"


def test_a_misspelt_argument_allows_nothing():
    assert verdict(Rule("allow", when="too is None"), writes="ask", to={}) == "ask"


def test_defaults_count_as_given_at_any_depth():
    assert verdict(Rule("allow", when="quantity == 500 and to.country == 'FR'"), writes="deny", to={}) == "allow"
    assert verdict(Rule("deny", when="to.country is not None"), to={}) == "deny"


def test_delegating_escapes_no_rule_and_inherits_no_allowance():
    below = CallPrincipal(("agent", "Buyer", "clerk"))
    assert verdict(Rule("deny", agent="buyer"), caller=below) == "deny"
    assert [verdict(Rule("allow", agent=name), caller=below, writes="ask") for name in ("buyer", "clerk")] == [
        "ask",
        "allow",
    ]


def test_the_strictest_wins_on_the_terms_of_all():
    rules = [
        Rule("limit", tool="order", per_minute=5),
        Rule("allow", tool="order"),
        Rule("ask", name="big", when="quantity > 100", approver="Buyer", expires=600),
        Rule("ask", when="quantity > 400", approver="finance", expires=60),
    ]
    decision = Policy(ask=["order"], rules=rules).decide(ORDER, {})
    assert (decision.verdict, decision.rule) == ("ask", "the rule `big`")
    assert (decision.expires, decision.approvers) == (60, ("buyer", "finance"))
    assert Policy(deny=["order"], rules=rules).decide(ORDER, {}).rule == "deny order"


@pytest.mark.parametrize(("mode", "words"), [("ask", "ask writes"), ("full", "full mode")])
def test_a_limit_gives_a_rate_and_no_verdict(mode, words):
    decision = PermissionModePolicy(Policy(rules=[Rule("limit", tool="order", at_once=2)]), mode).decide(ORDER, {})
    assert (decision.rule, decision.rates) == (words, (RateLimit("limit order, 2 at once", None, 2),))


def test_a_missing_sandbox_keeps_the_terms():
    policy = Policy(rules=[Rule("ask", tool="shell", approver="ops")])
    assert policy.decide(replace(SHELL, labels=frozenset(["unconfined"])), {"command": "ls"}).approvers == ("ops",)


@pytest.mark.parametrize(
    ("rule", "command", "expected"),
    [
        (Rule("deny", tool="shell(git push *)"), "cd a && git push", "deny"),
        (Rule("deny", tool="shell(git push *)"), "git $WHAT", "ask"),
        (Rule("deny", tool="shell(git push *)"), "git log", "allow"),
        (Rule("allow", tool="shell(git *)"), "git log", "allow"),
        (Rule("allow", tool="shell(git *)"), "git log; touch a", "ask"),
        (Rule("deny", path="secrets"), "ls", "ask"),
        (Rule("deny", path="secrets", label="edits"), "ls", "allow"),
    ],
)
def test_commands(rule, command, expected):
    assert verdict(rule, SHELL, command=command) == expected


@pytest.mark.parametrize(
    ("path", "denied", "allowed"),
    [
        ("data/hr/pay.csv", True, True),
        ("./data//hr/./pay.csv", True, True),
        ("data\\hr\\pay.csv", True, True),
        ("DATA/HR./pay.csv", True, False),
        ("data/hr/../../a", True, False),
        ("docs/../data/hr/pay.csv", True, False),
        ("/srv/data/hr/pay.csv", True, False),
        ("C:\\data\\hr\\pay.csv", True, False),
        ("~/data/hr/pay.csv", True, False),
        ("file:///data/hr/pay.csv", True, False),
        ("data/h*/pay.csv", True, False),
        ("data", True, False),
        (".", True, False),
        (7, True, False),
        ("data/hr2/pay.csv", False, False),
    ],
)
def test_a_path_that_only_the_tool_can_resolve_fails_closed(path, denied, allowed):
    arguments = {"source_path": path, "destination": path}
    assert (verdict(Rule("deny", path="data/hr/**"), COPY, **arguments) == "deny") is denied
    assert (verdict(Rule("allow", path="data/hr/**"), COPY, writes="ask", **arguments) == "allow") is allowed


def test_one_path_is_enough_to_restrict_and_all_are_needed_to_allow():
    arguments = {"source_path": "/srv/docs/a", "destination": "/srv/b"}
    assert verdict(Rule("deny", path="/srv/docs"), COPY, **arguments) == "deny"
    assert verdict(Rule("allow", path="/srv/docs/"), COPY, writes="ask", **arguments) == "ask"
    assert verdict(Rule("allow", path="/srv/"), COPY, writes="ask", **arguments) == "allow"
    assert [verdict(Rule("deny", path="docs", tool=name)) for name in ("*", "order")] == ["allow", "deny"]


async def test_the_workspace_is_judged_by_the_files_that_it_would_really_touch(tmp_path):
    (tmp_path / "payroll").mkdir()
    (tmp_path / "payroll/june.csv").write_text("wages\n")
    (tmp_path / "notes.md").write_text("wages are due\n")
    (tmp_path / "docs").symlink_to("payroll")
    (tmp_path / "alias.txt").symlink_to("payroll/june.csv")
    move = "*** Begin Patch\n*** Update File: notes.md\n*** Move to: docs/n.md\n@@\n-wages are due\n+a\n*** End Patch"
    denied = [
        call("read_file", path="docs/june.csv"),
        call("read_file", path=str(tmp_path / "a/../payroll/june.csv")),
        call("write_file", path="PAYROLL/new.csv", content="a"),
        call("apply_patch", patch=move),
        call("grep", pattern="wages"),
        call("grep", pattern="wages", glob="*.txt"),
    ]
    model = Scripted([*denied, call("grep", pattern="wages", glob="*.md")], "Done.")
    policy = Policy(rules=[Rule("deny", path="payroll/**")])
    await Agent(model, tools=[Workspace(tmp_path)], policy=policy, store=":memory:").run("Go")

    *refusals, found = results(model)
    assert ["Policy denied this call (the rule `deny path payroll/**`)" in text for text in refusals] == [True] * 6
    assert "notes.md" in found
    assert [each.name for each in (tmp_path / "payroll").iterdir()] == ["june.csv"]


def test_a_link_does_not_carry_an_allowance_out_of_its_folder(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/up").symlink_to("..")
    (write,) = Workspace(tmp_path, tools=["write_file"]).offered
    found = [verdict(Rule("allow", path="docs/"), write, writes="ask", path=path) for path in ("docs/a", "docs/up/a")]
    assert found == ["allow", "ask"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "which calls it is for"),
        ({"tool": []}, "not empty"),
        ({"label": "sned"}, "label cannot be"),
        ({"effect": "writes"}, "Did you mean write"),
        ({"path": "../a"}, "cannot be used"),
        ({"path": "*.{a,b}"}, "as a list"),
        ({"tool": "a", "per_minute": 1}, 'only with the verdict "limit"'),
        ({"tool": "a", "expires": float("inf")}, "up to a year"),
        ({"tool": "a", "approver": ["a"]}, "approver must be"),
        ({"when": asyncio.sleep}, "plain function"),
        ({"when": "quantity > 100", "match": "order(quantity=100)"}, "must match .*, but it does not"),
        ({"when": "quantty > 100", "match": "order(quantity=101)"}, "must match .*, but it is in doubt"),
        ({"when": "quantity >= 100", "not_match": "order(quantity=100)"}, "must not match .*, but it does"),
        ({"path": "docs/a", "not_match": "copy(path='../b')"}, "must not match .*, but it is in doubt"),
        ({"server": "erp", "match": "crm__order()"}, "must match"),
    ],
)
def test_a_rule_that_is_wrong_is_refused_when_it_is_made(options, message):
    with pytest.raises(UsageError, match=message):
        Rule("ask", **options)


@pytest.mark.parametrize(
    ("policy", "problem", "likely"),
    [
        (Policy(deny=["ordr"]), "The rule `deny ordr` matches no tool. Did you mean order?", True),
        (Policy(ask=["refund"]), "The rule `ask refund` matches no tool.", False),
        (Policy(taint_exempt=["stok"]), "`taint_exempt stok` matches no tool. Did you mean stock?", True),
        (Rule("ask", name="a", tool=["order", "pay"]), "The rule `a` matches no tool named pay.", False),
        (Rule("ask", name="a", server="erpp"), "The rule `a` matches no server named erpp. Did you mean erp?", True),
        (Rule("ask", name="a", tool="stock", effect="write"), "The rule `a` matches no tool.", False),
        (Rule("ask", name="a", tool="order", path="a"), "The rule `a` matches no tool that takes a path.", False),
        (
            Rule("allow", name="a", tool="order", when="to.contry == 'FR'"),
            "The rule `a` reads the argument contry, which order does not have. Did you mean country?",
            True,
        ),
        (
            Rule("ask", name="a", when="quantity > 1"),
            "The rule `a` reads the argument quantity, which copy and 2 more do not have. So it may catch every call.",
            True,
        ),
    ],
)
def test_a_rule_that_guards_nothing_is_reported(policy, problem, likely):
    policy = Policy(rules=[policy]) if isinstance(policy, Rule) else policy
    assert policy.lint(TOOLS, complete=True) == [problem]
    assert policy.lint(TOOLS, complete=False) == [problem] * likely


def test_sound_rules_are_not_reported():
    rules = [Rule("ask", when="quantity is not None and quantity > 1"), Rule("deny", path="a")]
    assert Policy(allow=["shell(ls)"], deny=["run_code", "erp__*"], rules=rules).lint(TOOLS, complete=True) == []


async def test_a_subagents_large_order_waits_for_the_role_that_the_rule_names(shop):
    orders = [call("order", sku="A", units=100), call("order", sku="B", units="101")]
    buyer = Agent(Scripted(orders, "Done."), name="buyer", tools=[shop.order])
    rule = Rule("ask", tool="order", when="units > 100", agent="buyer", unless_role="Chief", approver="finance")
    model = Scripted(call("buyer", task="Buy"), "Done.")
    agent = Agent(model, tools=[buyer], policy=Policy(rules=[rule]), store=":memory:")

    (question,) = (await agent.run("Go", session="s")).questions
    with pytest.raises(UsageError, match="role finance"):
        await agent.session("s").answer(question.id, approve=True, roles=["sales"])
    assert shop.orders == [("A", 100)]
    await agent.session("s").answer(question.id, approve=True, roles=["Finance"])
    await agent.session("s").resume()
    assert shop.orders == [("A", 100), ("B", 101)]
    assert (await agent.run("Go", roles=["chief"])).status == "completed"


async def test_at_once_holds_back_the_calls_of_one_turn():
    running, most = [], []

    @tool(effect="read")
    async def look(n: int):
        running.append(n)
        most.append(len(running))
        await asyncio.sleep(0.02)
        running.remove(n)

    model = Scripted([call("look", n=n) for n in range(4)], "Done.")
    await Agent(model, tools=[look], policy=Policy(rules=[Rule("limit", tool="look", at_once=1)])).run("Go")
    assert most == [1] * 4


async def test_a_run_warns_of_a_misspelt_rule(shop):
    agent = Agent(Scripted("Done."), tools=[shop.order], policy=Policy(deny=["oder"]), store=":memory:")
    warnings = [event.text async for event in agent.stream("Go") if event.type == "warning"]
    assert warnings == ["The rule `deny oder` matches no tool. Did you mean order?"]


async def test_an_approval_that_expires_while_its_call_waits_for_a_rate_does_not_run(shop, monkeypatch):
    answered = asyncio.Event()

    async def slow():
        await answered.wait()
        await asyncio.sleep(0.02)
        monkeypatch.setattr(Question, "expired", True)

    rules = [Rule("ask", tool="order", expires=3600), Rule("limit", tool="*", at_once=1)]
    tools = [tool(slow, concurrent=True), tool(shop.order, concurrent=True)]
    session = Agent(
        Scripted([call("slow"), call("order", sku="A")], "Done."), tools=tools, policy=Policy(rules=rules)
    ).session()
    async for event in session.stream("go"):
        if event.type == "question.asked":
            await session.answer(event.id, approve=True)
            answered.set()
    assert (event.result.status, shop.orders) == ("completed", [])
