"""A rule sees a Decimal, a date, a UUID or an enum as the tool does, and still as the text that is in the journal."""

import enum
import json
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from pydantic import BaseModel, Field

from tierline import Agent, Policy, Rule, tool
from tierline.core.policy import CallPrincipal
from tierline.testing import Scripted, call

ACCOUNT = UUID(int=7)


class Speed(enum.Enum):
    FAST = "fast"


class Level(enum.Enum):
    HIGH = 2


@dataclass
class Tax:
    rate: Decimal


class Line(BaseModel):
    price: Decimal = Field(alias="unitPrice")
    taxes: dict[str, Tax] = {}


@tool
def refund(
    amount: Decimal = Decimal(5),
    fee: Decimal | None = None,
    lines: tuple[Line, ...] = (),
    code: str = "5",
    either: float | str = "5",
    day: date = date(2026, 3, 1),
    account: UUID = ACCOUNT,
    speed: Speed = Speed.FAST,
    level: Level = Level.HIGH,
):
    return "Refunded."


def matches(when, **arguments):
    """True, False, or None for doubt."""
    made = refund.as_tool()
    result = Rule("ask", when=when).evaluate(made, made.bind(arguments).arguments, CallPrincipal())
    return result if isinstance(result, bool) else None


@pytest.mark.parametrize("when", ["amount > 100", lambda a: a["amount"] > 100, lambda a: Decimal(a["amount"]) > 100])
def test_a_decimal_is_compared_exactly(when):
    small = [5, "5.00", 100, "100.000", "-1e30"]
    large = [100.01, 1e30, "100.000000000000000000000000000001", "1e999999"]
    assert [matches(when, amount=amount) for amount in small + large] == [False] * 5 + [True] * 4


@pytest.mark.parametrize(
    ("when", "arguments", "expected"),
    [
        ("amount == 5 and amount in [5] and amount < 6", {}, True),
        ("amount >= 100.01 and amount <= 100.01", {"amount": "100.01"}, True),
        ("amount + fee == 0.3", {"amount": 0.1, "fee": 0.2}, True),
        ("amount + 0.01 > amount", {"amount": 1e30}, True),
        ("amount + 1 > 5", {"amount": "1e5000"}, None),
        ("amount > fee", {"amount": 9, "fee": 10}, False),
        ("fee > 1", {}, None),
        ("any(line.unitPrice * 3 > 100 for line in lines)", {"lines": [{"unitPrice": "33.34"}]}, True),
        ("lines[0].taxes.vat.rate > 1", {"lines": [{"unitPrice": 1, "taxes": {"vat": {"rate": "0.2"}}}]}, False),
        ('amount == "5" and amount.startswith("5") and day == "2026-03-01" and level == 2', {}, True),
        ("code > 100", {}, None),
        ("either > 100", {"either": "5"}, None),
    ],
)
def test_conditions(when, arguments, expected):
    assert matches(when, **arguments) is expected


@pytest.mark.parametrize(
    "when",
    [
        lambda a: a["amount"] == 5 and a["amount"] == "5" and a["amount"] != 6,
        lambda a: float(a["amount"]) == int(a["amount"]) == 5 and json.dumps(a["amount"]) == '"5"',
        lambda a: a["amount"] in {"5", "6"} and a["account"] in {ACCOUNT, None} and a["speed"] not in {"slow", None},
        lambda a: {ACCOUNT: 10}[a["account"]] > a["amount"],
        lambda a: a["fee"] >= 100.01 and a["amount"] < a["fee"] and abs(a["amount"]) - 1 == 4,
        lambda a: sum(line["unitPrice"] * 2 for line in a["lines"]) == Decimal("0.2"),
        lambda a: a["day"] + timedelta(1) > date(2026, 3, 1) and a["day"].year == 2026 and a["day"] < "2027",
        lambda a: a["speed"] == Speed.FAST and a["speed"] == "fast" and a["account"] == str(ACCOUNT),
        lambda a: a["level"] == Level.HIGH and a["level"] > 1 and a["level"] in {2, 3},
    ],
)
def test_a_function_may_use_the_type_or_the_text(when):
    assert matches(when, fee="100.01", lines=[{"unitPrice": 0.1}]) is True


def test_a_function_cannot_take_text_for_a_number():
    assert [matches(lambda a, name=name: a[name] > 100) for name in ("code", "either")] == [None, None]


async def test_only_a_large_refund_waits_and_the_question_holds_plain_json():
    model = Scripted(call("refund", amount="5.00"), call("refund", amount=100.01))
    policy = Policy(rules=[Rule("ask", tool="refund", when="amount > 100")])
    (question,) = (await Agent(model, tools=[refund], policy=policy).run("Refund")).questions
    assert (question.arguments, type(question.arguments["amount"])) == ({"amount": "100.01"}, str)


AGENT = Agent(
    Scripted(), tools=[refund], policy=Policy(writes="allow", rules=[Rule("deny", tool="refund", when="amount > 100")])
)


@pytest.mark.slow
def test_the_explain_command_agrees():
    from click.testing import CliRunner

    from tierline.channels.cli.commands.policy import explain

    def verdict(text):
        return json.loads(CliRunner().invoke(explain, [text, "--json", "--agent", f"{__name__}:AGENT"]).stdout)[
            "verdict"
        ]

    assert [verdict('refund(amount="5.00")'), verdict("refund(amount=100.01)")] == ["allow", "deny"]
