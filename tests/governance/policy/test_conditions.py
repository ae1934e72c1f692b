import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierline.core.errors import UsageError
from tierline.governance.policy.arguments import parse_call
from tierline.governance.policy.conditions import RuleCondition
from tierline.governance.policy.three_valued import UndecidableMatch

DOUBT = "doubt"
CASES = [
    ("n > 100", {"n": 101}, True),
    ("n > 100", {"n": 100}, False),
    ("n > 100", {"n": "5"}, DOUBT),
    ("n > 100", {"n": True}, DOUBT),
    ("n > 100", {"n": float("nan")}, DOUBT),
    ("not n > 100", {}, DOUBT),
    ("-1 < n <= 2.5", {"n": 2}, True),
    ("n == 1", {"n": 1.0}, True),
    ("n != 1", {"n": "1"}, DOUBT),
    ("n * price - 1 >= 999", {"n": 10, "price": 100.0}, True),
    ("n * price > 0", {"n": 10**400, "price": 1.5}, DOUBT),
    ("n * price > 0", {"n": 10**9, "price": "a"}, DOUBT),
    ("n > 1 or rush", {"rush": True}, True),
    ("n > 1 and rush", {"rush": False}, False),
    ("rush", {"rush": "false"}, DOUBT),
    ("rush == true", {"rush": 1}, DOUBT),
    ("cc is not None and cc == 'a'", {}, False),
    ("cc == null", {"cc": 0}, False),
    ("env == 'prod'", {"env": "Prod "}, DOUBT),
    ("env in ['prod', 'live']", {"env": "dev"}, False),
    ("env not in ['dev']", {"env": ["dev"]}, DOUBT),
    ("env in ['dev', None]", {}, True),
    ("'admin' in tags", {"tags": ["a", "admin"]}, True),
    ("'DROP' in sql", {"sql": "drop table a"}, DOUBT),
    ("ids == [1]", {"ids": ["1"]}, DOUBT),
    ("to.country == 'FR'", {"to": {"country": "FR"}}, True),
    ("to.country is None", {"to": "FR"}, DOUBT),
    ("lines[-1]['unit price'] > 5", {"lines": [{"unit price": 6}]}, True),
    ("lines[3].n > 5", {"lines": []}, DOUBT),
    ("arguments['from'] == 'me'", {"from": "me"}, True),
    ("len(to) > 1", {"to": ["a", "b"]}, True),
    ("len(to) > 1", {"to": 22}, DOUBT),
    ("glob(to, '*@example.com')", {"to": "a@example.com.test"}, False),
    ("glob(to, ['a*', 'b*'])", {"to": ["a"]}, DOUBT),
    ("sku.startswith('A-')", {"sku": "a-17"}, DOUBT),
    ("all(t.endswith('@example.com') for t in to)", {"to": ["a@example.com", "b@example.org"]}, False),
    ("any(line.n > 9 for line in lines)", {"lines": [{"n": 1}, {"n": "10"}]}, DOUBT),
    ("any(line.n > 9 for line in lines)", {"lines": "none"}, DOUBT),
    ("n > 1\n  and n < 3  # Small.", {"n": 2}, True),
]


@pytest.mark.parametrize(("text", "arguments", "expected"), CASES)
def test_a_condition_holds_fails_or_is_in_doubt(text, arguments, expected):
    truth = RuleCondition(text).evaluate(arguments)
    assert (DOUBT if isinstance(truth, UndecidableMatch) else truth) == expected


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.just("n"), inner), max_leaves=4)
CONDITIONS = [RuleCondition(text) for text, _, _ in CASES]


@given(JSON)
@pytest.mark.slow
def test_no_value_makes_a_condition_raise(value):
    for condition in CONDITIONS:
        arguments = {path[0]: value for path in condition.argument_paths}
        assert isinstance(condition.evaluate(arguments), bool | UndecidableMatch)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("n = 1", "cannot be read"),
        ("n > 1 && m > 1", "cannot be read"),
        ("open('a') == 1", "not allowed"),
        ("n ** 999 > 1", "not allowed"),
        ("n + 1", "no test"),
        ("n > '100'", "without quotes"),
        ("env in ('prod')", "needs a list"),
        ("'n' == 1", "names no argument"),
        ("glob(to, pattern)", "text in quotes"),
        ("any(any(b for b in a) for a in rows)", "one plain loop"),
        ("not " * 100 + "n", "too deeply"),
        ("n" * 3000, "2,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_not_on_the_list_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        RuleCondition(text)


def test_a_call_is_read_as_people_write_it():
    text = """ mail__send-it(to=['a'], n=-2, rush=true, more={"a": null}, **{"from": "me"}) """
    assert parse_call(text) == (
        "mail__send-it",
        {"to": ["a"], "n": -2, "rush": True, "more": {"a": None}, "from": "me"},
    )
    assert parse_call("now") == ("now", {})


@pytest.mark.parametrize(
    "text", ["", "order(1)", "order(n=m)", "order(n=1", "order(n=1)(n=2)", "order(**3)", "a(b=\0)"]
)
def test_anything_else_is_no_call(text):
    with pytest.raises(UsageError, match="is not a call"):
        parse_call(text)
