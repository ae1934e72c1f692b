from contextlib import suppress
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tierline.capabilities.builtin.calculator import calculate
from tierline.core.errors import ToolError

quick = settings(derandomize=True, deadline=None, database=None, max_examples=200)


async def result(expression):
    return await calculate.as_tool().bind({"expression": expression}).run(None)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("0.1 + 0.2", "0.3"),
        ("19.99 * 3", "59.97"),
        ("1.10 - 1.1", "0"),
        ("1 / 3 * 3", "1"),
        ("2 / 3", "0.6666666666666667"),
        ("12345678901234567890.12 + 0.01", "12345678901234567890.13"),
        ("2 ** 1000 + 1", str(2**1000 + 1)),
        ("10 ** 999", str(10**999)),
        ("1e3 + 1_000.5", "2000.5"),
        ("1e-20 * 3", "3e-20"),
        ("2 * 3^2 + 1", "19"),
        ("2^3^2", "512"),
        ("-2^2", "-4"),
        ("2^-2", "0.25"),
        ("-7 // 2", "-4"),
        ("-7 % 3", "2"),
        (" (1 +\n 2) \N{MULTIPLICATION SIGN} 4 \N{DIVISION SIGN} 8", "1.5"),
        ("round(2.675, 2)", "2.68"),
        ("round(-2.5)", "-3"),
        ("round(1250, -2)", "1300"),
        ("round(1000 * (1 + 0.05/365)^(365*30), 2)", "4481.23"),
        ("sqrt(2)^2", "2"),
        ("27^(1/3)", "3"),
        ("floor(log(1000, 10)) + ceil(0.1)", "4"),
        ("sum([1.1, 2.2]) + max(1, 200) + min(4,5) + abs(-1)", "208.3"),
        ("pi", "3.14159265358979"),
        ("ln(e)", "1"),
        ("+".join(["1"] * 1000), "1000"),
    ],
    ids=lambda value: value[:30],
)
async def test_results_are_those_that_a_person_expects(expression, expected):
    assert await result(expression) == expected


@pytest.mark.parametrize(
    ("expression", "advice"),
    [
        ("1,234 + 1", "no comma"),
        ("sum(1,234, 5)", "no comma"),
        ("1,5 + 1", "a point for decimals"),
        ("200 * 15% + 3", "15% as 0.15"),
        ("15% of 200", "15% as 0.15"),
        ("$5 + 1", "no units"),
        ("2 # 3", "plain numbers"),
        ("", "plain numbers"),
        ("True + 1", "known names"),
        ("2j", "known names"),
        ("print(1)", "known names"),
        ("pi.real", "known names"),
        ("sqrt(1, 2)", "does not take 2"),
        ("round(1, 0.5)", "whole number"),
        ("1 / 0", "divides by zero"),
        ("0 ^ -1", "divides by zero"),
        ("sqrt(-1)", "not defined"),
        ("(-8) ^ 0.5", "not defined"),
    ],
)
async def test_what_cannot_be_calculated_or_might_be_misread_is_refused_with_advice(expression, advice):
    with pytest.raises(ToolError, match=advice):
        await result(expression)


@pytest.mark.parametrize(
    ("expression", "limit"),
    [
        ("9**9**9", "1,000 digits"),
        ("9^9^9^9", "1,000 digits"),
        ("10**1000", "1,000 digits"),
        ("10**999 * 10**999", "1,000 digits"),
        ("1e999999999", "1,000 digits"),
        ("exp(1000)", "1e308"),
        ("round(1, 10**9)", "at most 1,000"),
        ("1" * 2001, "2,000 characters"),
        ("-" * 51 + "1", "50 levels"),
        ("-" * 1999 + "1", "50 levels"),
        ("(" * 900 + "1" + ")" * 900, "50 levels"),
    ],
    ids=lambda value: value[:20],
)
async def test_past_a_limit_the_error_states_it(expression, limit):
    with pytest.raises(ToolError, match=limit):
        await result(expression)


@quick
@given(st.lists(st.decimals(-(10**12), 10**12, places=2), min_size=1, max_size=20))
def test_sums_of_money_are_exact(amounts):
    assert Decimal(calculate(" + ".join(map(str, amounts)))) == sum(amounts)


@quick
@given(
    st.recursive(
        st.sampled_from(["0", "1", "(-1)", "0.5", "9", "pi", "1e300", "1e999", "1e-999", "1e-9999"]),
        lambda inner: (
            st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "//", "%", "^"]), inner)
            | st.builds("{}({})".format, st.sampled_from(["sqrt", "exp", "log", "floor", "tan", "round"]), inner)
            | st.builds("{}({}, {})".format, st.sampled_from(["round", "log", "sum", "abs"]), inner, inner)
        ),
        max_leaves=8,
    )
    | st.text(max_size=20)
)
def test_any_expression_gives_a_finite_number_or_a_tool_error(expression):
    with suppress(ToolError):
        assert Decimal(calculate(expression)).is_finite()


def test_calculating_only_reads():
    assert calculate.as_tool().effect == "read"
