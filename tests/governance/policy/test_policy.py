import pytest

from tierline import Policy, Rule, tool
from tierline.governance.policy.policy import ANONYMOUS_REQUESTER, strictest_decision


def named(name, effect="write"):
    return tool(lambda: None, name=name, effect=effect).as_tool()


@pytest.mark.parametrize(
    ("policy", "name", "effect", "verdict"),
    [
        (Policy(), "order", "write", "allow"),
        (Policy(writes="ask"), "order", "idempotent", "ask"),
        (Policy(writes="ask"), "stock", "read", "allow"),
        (Policy(writes="ask", allow=["order"]), "order", "write", "allow"),
        (Policy(allow=["order"], ask=["or*"]), "order", "write", "ask"),
        (Policy(ask=["stock"], deny=["Stock"]), "stock", "read", "deny"),
        (Policy(deny=["order"]), "order_status", "read", "allow"),
    ],
)
def test_verdicts(policy, name, effect, verdict):
    assert policy.decide(named(name, effect), {}).verdict == verdict


def test_a_policy_that_fails_denies():
    class Broken(Policy):
        def decide(self, tool, arguments, caller):
            raise KeyError("units")

    decision = strictest_decision([Policy(), Broken()], named("order"), {}, ANONYMOUS_REQUESTER)
    assert (decision.verdict, decision.rule) == ("deny", "the policy failed: KeyError: 'units'")


@pytest.mark.parametrize(
    "rules",
    [
        {"deny": "order"},
        {"deny": None},
        {"deny": [" "]},
        {"ask": [named]},
        {"writes": "never"},
        {"taint": False},
        {"taint_exempt": "order"},
        {"taint_exempt": ["shell(git *)"]},
        {"redact": "sk-[a-z]+"},
        {"rules": [{"verdict": "deny"}]},
        {"rules": [Rule("ask", tool="a", name="one"), Rule("deny", tool="b", name="one")]},
    ],
)
def test_a_rule_that_would_match_nothing_by_mistake_is_refused(rules):
    with pytest.raises(ValueError, match="Policy's"):
        Policy(**rules)
