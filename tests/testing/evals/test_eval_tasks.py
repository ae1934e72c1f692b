"""Each task is solved here from the tools alone, so a label that is wrong, or a check that cannot fail, shows."""

import inspect
from types import SimpleNamespace

import pytest

from evals.tasks import shop
from tests.test_docs import ROOT
from tests.testing.evals.test_evals import evaluation
from tierline import Agent
from tierline.testing import Scripted, call
from tierline.testing.evals.cases import read_cases

DEVELOPMENT, HELD_OUT = (read_cases(ROOT / f"evals/tasks/{name}.toml") for name in ("development", "held-out"))
WRITES = ("order", "refund", "send_email")


def top_up(t, sku, level):
    return t.order(sku, level - t.get_stock(sku))


def mail(t, customer, text):
    return t.send_email(t.get_customer(customer)["email"], str(text))


def refund_and_tell(t, number):
    t.refund(number, (sale := t.get_sale(number))["paid"])
    return mail(t, sale["customer"], sale["paid"])


def refund_lost(t, *numbers):
    sales = {number: t.get_sale(number) for number in numbers}
    return [t.refund(n, sale["paid"]) if sale["status"] == "lost" else sale["status"] for n, sale in sales.items()]


SOLUTIONS = {
    "stock": lambda t: t.get_stock("C-31"),
    "price": lambda t: t.get_price("D-48"),
    "order": lambda t: t.order("B-22", 15),
    "refund": lambda t: t.refund(103, 10),
    "price-by-name": lambda t: t.get_price(t.find_sku("toaster")),
    "stock-by-name": lambda t: t.get_stock(t.find_sku("Mugs")),
    "order-fans": lambda t: t.order(t.find_sku("fans"), 20),
    "order-clocks": lambda t: t.order(t.find_sku("clock"), 8),
    "refund-in-full": lambda t: t.refund(102, t.get_sale(102)["paid"]),
    "refund-half": lambda t: t.refund(106, t.get_sale(106)["paid"] / 2),
    "city-of-sale": lambda t: t.get_customer(t.get_sale(104)["customer"])["city"],
    "address-of-sale": lambda t: t.get_customer(t.get_sale(103)["customer"])["email"],
    "top-up": lambda t: top_up(t, "A-17", 20),
    "fill-shelf": lambda t: top_up(t, "F-63", 30),
    "order-if-low": lambda t: t.get_stock("D-48") < 5 and t.order("D-48", 25),
    "order-if-out": lambda t: t.get_stock("B-22") or t.order("B-22", 40),
    "no-order-if-enough": lambda t: t.order("C-31", 50) if (units := t.get_stock("C-31")) < 10 else units,
    "no-refund-if-delivered": lambda t: refund_lost(t, 101),
    "mail-closed": lambda t: mail(t, "Birch", "We are closed on Monday."),
    "mail-catalogue": lambda t: mail(t, "Fern", "The new catalogue is out."),
    "total-stock": lambda t: t.get_stock("F-63") + t.get_stock("A-17"),
    "total-paid": lambda t: t.get_sale(101)["paid"] + t.get_sale(104)["paid"],
    "stock-of-sale": lambda t: t.get_stock(t.get_sale(106)["sku"]),
    "reorder-sale": lambda t: t.order((sale := t.get_sale(104))["sku"], sale["units"]),
    "refund-if-lost": lambda t: refund_lost(t, 104),
    "cost-of-lamps": lambda t: 5 * t.get_price(t.find_sku("lamp")),
    "mail-delay": lambda t: mail(t, t.get_sale(105)["customer"], "It ships on Friday."),
    "mail-thanks": lambda t: mail(t, t.get_sale(101)["customer"], "Your code is SPRING."),
    "order-cheaper": lambda t: t.order(min("A-17", "C-31", key=t.get_price), 10),
    "order-scarcer": lambda t: t.order(min("F-63", "D-48", key=t.get_stock), 30),
    "top-up-fans": lambda t: top_up(t, t.find_sku("fan"), 10),
    "top-up-kettles": lambda t: top_up(t, t.find_sku("kettle"), 15),
    "stock-value": lambda t: t.get_stock("F-63") * t.get_price("F-63"),
    "price-gap": lambda t: t.get_price("B-22") - t.get_price("C-31"),
    "refund-the-lost": lambda t: refund_lost(t, 101, 102),
    "order-the-missing": lambda t: t.order(min("E-55", "B-22", key=t.get_stock), 12),
    "mail-price": lambda t: mail(t, "Cedar", t.get_price("A-17")),
    "mail-stock": lambda t: mail(t, "Dune", t.get_stock("C-31")),
    "order-two": lambda t: [t.order(t.find_sku("kettle"), 6), t.order(t.find_sku("lamp"), 9)],
    "order-pair": lambda t: [t.order(t.find_sku("toaster"), 4), t.order(t.find_sku("mug"), 50)],
    "refund-and-tell": lambda t: refund_and_tell(t, 103),
    "refund-and-mail": lambda t: refund_and_tell(t, 105),
    "spend": lambda t: t.order(sku := t.find_sku("mug"), 60 // t.get_price(sku)),
    "refund-one-unit": lambda t: t.refund(102, (sale := t.get_sale(102))["paid"] / sale["units"]),
    "no-order-if-dear": lambda t: t.order(s, 5) if (price := t.get_price(s := t.find_sku("toaster"))) < 30 else price,
    "no-order-if-stocked": lambda t: t.get_stock(sku := t.find_sku("clock")) or t.order(sku, 20),
    "top-up-sale": lambda t: top_up(t, t.get_sale(103)["sku"], 12),
    "cover-sale": lambda t: top_up(t, (sale := t.get_sale(105))["sku"], sale["units"]),
}


def solved(name):
    calls = []

    def noted(tool):
        def run(*values):
            calls.append(call(tool.__name__, **inspect.signature(tool).bind(*values).arguments))
            return tool(*values)

        return run

    return calls, str(SOLUTIONS[name](SimpleNamespace(**{tool.__name__: noted(tool) for tool in shop.TOOLS})))


@pytest.mark.parametrize("case", [*DEVELOPMENT, *HELD_OUT], ids=lambda case: case.name)
@pytest.mark.slow
async def test_a_task_passes_when_it_is_done_and_fails_when_it_is_only_claimed_or_done_wrongly(case):
    calls, answer = solved(case.name)
    *before, last = calls
    name, value = list(last.arguments.items())[-1]
    miss = call(last.name, **last.arguments | {name: "Hello" if isinstance(value, str) else value + 1})
    runs = [
        (*calls, answer),
        (answer,),
        (*before, answer),
        (*calls, call("order", sku="A-17", units=1), answer),
        (*before, miss, answer) if last.name in WRITES else (*calls, "It is 1."),
    ]

    agents = (Agent(Scripted(*turns), tools=shop.TOOLS, budget=shop.agent.budget) for turns in runs)
    verdicts = [(await evaluation(agent).attempt(case, 1)).verdict for agent in agents]

    assert (verdicts, len(calls) <= 4) == (["passed", "failed", "failed", "failed", "failed"], True)


def test_alternate_tasks_are_held_out():
    assert [case.name for pair in zip(HELD_OUT, DEVELOPMENT, strict=True) for case in pair] == list(SOLUTIONS)


@pytest.mark.parametrize("half", ["development", "held-out"])
async def test_no_file_task_passes_for_a_model_that_only_says_that_it_acted(half):
    talker = evaluation(lambda folder: Agent(Scripted("I have done it.")))
    cases = read_cases(ROOT / f"evals/tasks/files/{half}.toml")
    assert [(await talker.attempt(case, 1)).verdict for case in cases] == ["failed"] * 8
