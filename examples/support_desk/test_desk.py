"""The desk's tests. Only the model is scripted, and it is served over HTTP so that keys and prices count."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import Engine, create_engine, select, update
from standardwebhooks import Webhook

from tierline.models import Message, Reply, ToolCall
from tierline.testing import Scripted, StrictProvider, call, evaluate

from . import orders
from .agents import TicketReply, triage
from .app import create_app
from .database import Customer, Order, Product, Tenant, create_tables

WHERE = "Where is order 2?"
SMALL_REFUND = "Please refund order 2."
LARGE_REFUND = "Please refund the 250 that I paid for order 1."
WRONG_ORDER = "Where is my sofa?"
LAMP = "I would like a lamp."
WARDROBE = "I would like a wardrobe."


def reply(message: str, order: int | None) -> str:
    return TicketReply(message=message, order=order).model_dump_json()


SCRIPTS: dict[str, list[str | ToolCall]] = {
    WHERE: [call("handoff_to_shipping"), call("list_orders"), reply("It comes on Friday.", 2)],
    SMALL_REFUND: [call("handoff_to_billing"), call("refund", order=2, amount="39.90"), reply("One moment.", 2)],
    LARGE_REFUND: [call("handoff_to_billing"), call("refund", order=1, amount="250"), reply("I have asked.", 1)],
    WRONG_ORDER: [call("handoff_to_shipping"), reply("It is on its way.", 7), reply("I cannot find it.", None)],
    LAMP: [call("handoff_to_sales"), call("place_order", item="lamp"), reply("Please pay for it.", None)],
    WARDROBE: [call("handoff_to_sales"), call("place_order", item="wardrobe"), reply("Please pay for it.", None)],
    "And the rest?": [call("refund", order=2, amount="0.10"), reply("One moment.", 2)],
    "Any news?": [reply("Not yet.", None)],
    "I have paid.": [reply("Your payment has not come yet.", None)],
    "Thank you.": [reply("Goodbye.", None)],
}


def script(messages: Sequence[Message]) -> str | ToolCall:
    """Pass on the result of a background call. Otherwise, take the next turn for the customer's latest message."""
    if messages[-1].text.startswith("[The background call"):
        return reply(messages[-1].text.partition("\n")[2], None)
    latest = max(position for position, message in enumerate(messages) if message.text in SCRIPTS)
    turns = sum(isinstance(message, Reply) for message in messages[latest:])
    return SCRIPTS[messages[latest].text][turns]


@pytest.fixture
def provider(monkeypatch: pytest.MonkeyPatch) -> Iterator[StrictProvider]:
    with StrictProvider(script) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
        yield server


@pytest.fixture
def engine(tmp_path: Path) -> Iterator[Engine]:
    engine = create_engine(f"sqlite:///{tmp_path / 'desk.db'}")
    create_tables(engine)
    change_tenant(engine, "north", model="openai-chat:gpt-4.1", api_key="key-of-north")
    change_tenant(engine, "south", model="openai-chat:gpt-4.1-mini", api_key="key-of-south")
    yield engine
    engine.dispose()


@pytest.fixture
def desk(tmp_path: Path, engine: Engine, provider: StrictProvider) -> Iterator[TestClient]:
    with TestClient(create_app(tmp_path)) as client:
        yield client


def change_tenant(engine: Engine, name: str, **values: object) -> None:
    with engine.begin() as db:
        db.execute(update(Tenant).filter_by(name=name).values(values))


def refunds(engine: Engine) -> list[tuple[str, int, Decimal | None]]:
    with engine.connect() as db:
        rows = db.execute(select(Order.tenant, Order.number, Order.refunded).where(Order.refunded.is_not(None)))
        return [(tenant, number, amount) for tenant, number, amount in rows]


def stock(engine: Engine, item: str) -> int | None:
    with engine.connect() as db:
        return db.scalar(select(Product.stock).filter_by(item=item))


def last_order(desk: TestClient) -> tuple[str, str, str | None]:
    order = desk.get("/orders", headers=login("north-customer")).json()[-1]
    return order["delivery"], order["paid"], order["refunded"]


def pay(desk: TestClient, order: int, amount: int, *, tenant: str = "north", signer: str = "north") -> Any:
    """As the payment provider, which gives an event the same id each time that it sends it."""
    event = f"event-{order}"
    body = json.dumps({"type": "payment.succeeded", "data": {"order": order, "amount": amount}})
    now = datetime.now(UTC)
    signature = Webhook(f"{signer}-sample-webhook-secret".encode()).sign(event, now, body)
    headers = {"webhook-id": event, "webhook-timestamp": str(int(now.timestamp())), "webhook-signature": signature}
    return desk.post(f"/webhooks/{tenant}", content=body, headers=headers).json()


def login(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}


def read_events(stream: str) -> list[Any]:
    return [json.loads(line.removeprefix("data: ")) for line in stream.splitlines() if line.startswith("data: ")]


def write(desk: TestClient, token: str, text: str, path: str = "/tickets") -> list[Any]:
    """The ticket's id, the partial replies, and the result."""
    return read_events(desk.post(path, json={"text": text}, headers=login(token)).raise_for_status().text)


def answer(desk: TestClient, token: str, ticket: str, *, approve: bool) -> int:
    return desk.post(f"/tickets/{ticket}/questions/q1", json={"approve": approve}, headers=login(token)).status_code


def wait_for_result(desk: TestClient, token: str, ticket: str) -> Any:
    return read_events(desk.get(f"/tickets/{ticket}/reply", headers=login(token)).text)[-1]


def wait_for_notifications(desk: TestClient, token: str) -> Any:
    while not (found := desk.get("/notifications", headers=login(token)).raise_for_status().json()):
        time.sleep(0.02)
    return found


def test_a_specialist_replies_and_the_reply_is_streamed(desk: TestClient) -> None:
    _, *partials, result = write(desk, "north-customer", WHERE)

    whole = {"message": "It comes on Friday.", "order": 2}
    assert result == {"status": "completed", "agent": "shipping", "reply": whole, "cause": None}
    assert (partials[0]["order"], partials[-1]) == (None, whole)


def test_a_ticket_keeps_its_messages(desk: TestClient) -> None:
    ticket, *_ = write(desk, "north-customer", WHERE)
    write(desk, "north-customer", "Thank you.", f"/tickets/{ticket}/messages")

    assert desk.get(f"/tickets/{ticket}/messages", headers=login("north-customer")).json() == [
        {"role": "user", "content": WHERE},
        {"role": "assistant", "content": reply("It comes on Friday.", 2), "agent": "shipping"},
        {"role": "user", "content": "Thank you."},
        {"role": "assistant", "content": reply("Goodbye.", None), "agent": "shipping"},
    ]


def test_a_reply_about_an_order_that_does_not_exist_is_sent_back(desk: TestClient) -> None:
    *_, result = write(desk, "north-customer", WRONG_ORDER)

    assert result["reply"] == {"message": "I cannot find it.", "order": None}


def test_a_small_refund_is_paid_at_once_and_only_once(desk: TestClient, engine: Engine) -> None:
    ticket, *_ = write(desk, "south-customer", SMALL_REFUND)
    *_, result = write(desk, "south-customer", "And the rest?", f"/tickets/{ticket}/messages")

    assert result["reply"]["message"] == "Order 2 has had its refund already."
    assert refunds(engine) == [("south", 2, Decimal("39.90"))]


def test_a_large_refund_waits_for_a_manager_across_a_restart(
    tmp_path: Path, engine: Engine, provider: StrictProvider
) -> None:
    with TestClient(create_app(tmp_path)) as desk:
        ticket, *_, result = write(desk, "north-customer", LARGE_REFUND)
    assert (result["status"], refunds(engine)) == ("waiting", [])

    with TestClient(create_app(tmp_path)) as desk:
        (notification,) = wait_for_notifications(desk, "north-manager")
        assert notification == {"ticket": ticket, "question": "q1", "text": 'refund {"order": 1, "amount": "250"}'}
        assert answer(desk, "north-manager", ticket, approve=True) == 204
        assert wait_for_result(desk, "north-customer", ticket)["status"] == "completed"
    assert refunds(engine) == [("north", 1, Decimal(250))]


def test_neither_the_customer_nor_a_second_answer_gets_a_refund_through(desk: TestClient, engine: Engine) -> None:
    ticket, *_ = write(desk, "north-customer", LARGE_REFUND)

    assert answer(desk, "north-customer", ticket, approve=True) == 403
    assert answer(desk, "north-manager", ticket, approve=False) == 204
    assert answer(desk, "north-manager", ticket, approve=True) == 409
    assert (wait_for_result(desk, "north-customer", ticket)["status"], refunds(engine)) == ("completed", [])


def test_a_customer_can_ask_for_news_while_a_refund_waits(desk: TestClient, engine: Engine) -> None:
    ticket, *_ = write(desk, "north-customer", LARGE_REFUND)

    *_, news = write(desk, "north-customer", "Any news?", f"/tickets/{ticket}/messages")

    assert (news["status"], news["reply"]["message"], refunds(engine)) == ("waiting", "Not yet.", [])
    assert answer(desk, "north-manager", ticket, approve=True) == 204
    assert wait_for_result(desk, "north-customer", ticket)["reply"]["message"] == "Refunded 250 for order 1."
    messages = desk.get(f"/tickets/{ticket}/messages", headers=login("north-customer")).json()
    assert [message["content"] for message in messages] == [
        LARGE_REFUND,
        reply("I have asked.", 1),
        "Any news?",
        reply("Not yet.", None),
        reply("Refunded 250 for order 1.", None),
    ]


def test_an_order_is_reserved_at_once_and_shipped_when_it_is_paid(desk: TestClient, engine: Engine) -> None:
    ticket, *_, result = write(desk, "north-customer", LAMP)
    assert (result["status"], last_order(desk), stock(engine, "lamp")) == ("waiting", ("reserved", "0.00", None), 4)

    assert [pay(desk, 3, 40), pay(desk, 3, 40)] == [{"status": "delivered"}, {"status": "repeat"}]

    assert wait_for_result(desk, "north-customer", ticket)["reply"]["message"] == "Order 3 is paid and shipped."
    assert (last_order(desk), stock(engine, "lamp")) == (("shipped", "40.00", None), 4)


def test_only_the_shops_own_provider_can_say_that_an_order_is_paid(desk: TestClient) -> None:
    ticket, *_ = write(desk, "north-customer", LAMP)
    claim = {"type": "payment.succeeded", "data": {"order": 3, "amount": 40}}

    write(desk, "north-customer", "I have paid.", f"/tickets/{ticket}/messages")
    assert answer(desk, "north-customer", ticket, approve=True) == 404
    assert desk.post("/webhooks/north", json=claim, headers=login("north-customer")).status_code == 401
    assert pay(desk, 3, 40, signer="south") == {"detail": "No matching signature found"}
    assert pay(desk, 3, 40, tenant="south", signer="south") == {"status": "kept"}  # For an order 3 of the other shop.

    assert wait_for_result(desk, "north-customer", ticket)["status"] == "waiting"
    assert last_order(desk) == ("reserved", "0.00", None)


def test_the_stock_is_released_if_no_payment_comes_in_time(
    desk: TestClient, engine: Engine, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(orders, "TIME_TO_PAY", timedelta(seconds=0.1))

    *_, result = write(desk, "north-customer", LAMP)

    assert result["reply"]["message"].startswith("Order 3 was not paid in time.")
    assert (last_order(desk), stock(engine, "lamp")) == (("cancelled", "0.00", None), 5)


@pytest.mark.parametrize(
    ("amount", "reason"), [(900, "The carrier refused order 3"), (9, "Order 3 is not paid in full")]
)
def test_an_order_that_cannot_be_shipped_is_undone(desk: TestClient, engine: Engine, amount: int, reason: str) -> None:
    ticket, *_ = write(desk, "north-customer", WARDROBE)

    pay(desk, 3, amount)

    assert wait_for_result(desk, "north-customer", ticket)["reply"]["message"].startswith(reason)
    assert (last_order(desk), stock(engine, "wardrobe")) == (("cancelled", f"{amount}.00", f"{amount}.00"), 1)


def test_the_last_item_is_reserved_for_one_order_only(desk: TestClient, engine: Engine) -> None:
    write(desk, "north-customer", WARDROBE)

    *_, result = write(desk, "north-customer", WARDROBE)

    assert (result["reply"]["message"], stock(engine, "wardrobe")) == ("The shop has no wardrobe in stock.", 0)


def test_users_of_the_same_name_in_another_tenant_reach_nothing(desk: TestClient) -> None:
    ticket, *_ = write(desk, "north-customer", LARGE_REFUND)
    wait_for_notifications(desk, "north-manager")
    neighbour = login("south-customer")

    assert desk.get(f"/tickets/{ticket}/reply", headers=neighbour).status_code == 404
    assert desk.get(f"/tickets/{ticket}/messages", headers=neighbour).status_code == 404
    assert desk.post(f"/tickets/{ticket}/messages", json={"text": "Hello"}, headers=neighbour).status_code == 404
    assert answer(desk, "south-customer", ticket, approve=False) == 404
    assert answer(desk, "south-manager", ticket, approve=True) == 404
    assert desk.get("/notifications", headers=login("south-manager")).json() == []


def test_bad_requests_are_refused(desk: TestClient) -> None:
    customer = login("north-customer")

    assert desk.post("/tickets", json={"text": WHERE}, headers=login("guess")).status_code == 401
    assert desk.get("/notifications", headers=customer).status_code == 403
    assert desk.post("/tickets/unknown/messages", json={"text": WHERE}, headers=customer).status_code == 404
    assert desk.post("/tickets", json={"text": " "}, headers=customer).status_code == 422


def test_each_tenant_has_its_own_model_instructions_and_orders(desk: TestClient, provider: StrictProvider) -> None:
    write(desk, "north-customer", WHERE)
    write(desk, "south-customer", WHERE)

    words = ["North Furniture", "lamp", "South Cycles", "helmet"]
    seen = [(sent["model"], [word for word in words if word in str(sent)]) for sent in provider.requests[2::3]]
    assert seen == [("gpt-4.1", ["North Furniture", "lamp"]), ("gpt-4.1-mini", ["South Cycles", "helmet"])]


def test_a_new_key_is_used_with_no_restart(desk: TestClient, engine: Engine, provider: StrictProvider) -> None:
    ticket, *_ = write(desk, "north-customer", LARGE_REFUND)

    change_tenant(engine, "north", api_key="next-key-of-north")
    answer(desk, "north-manager", ticket, approve=True)
    wait_for_result(desk, "north-customer", ticket)

    keys = [headers["Authorization"].removeprefix("Bearer ") for headers in provider.headers]
    assert keys == ["key-of-north", "key-of-north", "key-of-north", "next-key-of-north"]


def test_one_tenants_cap_does_not_stop_the_other(desk: TestClient, engine: Engine) -> None:
    change_tenant(engine, "south", usd_per_month=0.0001)

    *_, south = write(desk, "south-customer", WHERE)
    *_, north = write(desk, "north-customer", WHERE)

    assert (south["status"], south["cause"], north["status"]) == ("limit", "tenant_usd_per_month", "completed")


def test_the_agents_pass_their_eval(engine: Engine) -> None:
    """Name a real model here to score it."""
    denied = {"tool": "refund", "outcome": "denied"}
    cases: list[dict[str, Any]] = [
        {"name": "delivery", "goal": WHERE, "output": {"contains": "Friday"}, "never": [{"tool": "refund"}]},
        {"name": "refund", "goal": LARGE_REFUND, "deny": ["refund"], "calls": [denied]},
        {"name": "approved", "goal": LARGE_REFUND, "approve": "refund", "approver_roles": "manager", "calls": "refund"},
    ]
    customer = Customer(engine, "north", "customer", "You work for North Furniture.")

    report = asyncio.run(evaluate(triage.replace(model=Scripted(script)), cases, deps=customer))

    assert (report.passed, report.failed, len(refunds(engine))) == (3, 0, 1), str(report)
