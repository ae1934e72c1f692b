"""The agents: triage, and the two specialists that it hands tickets to. One set of them serves all tenants."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, Field
from sqlalchemy import Engine, select, update
from sqlalchemy.orm import Session

from tierline import Agent, Context, Handoff, Policy, Retry, Rule, ToolError, tool

from .database import Order


@dataclass(frozen=True)
class Customer:
    """The deps: whose ticket this is. Tools learn that from here, so no model can ask for another's orders."""

    engine: Engine
    tenant: str
    name: str
    shop_instructions: str

    def orders(self) -> dict[int, Order]:
        with Session(self.engine) as db:
            found = db.scalars(select(Order).filter_by(tenant=self.tenant, customer=self.name))
            return {order.number: order for order in found}


class TicketReply(BaseModel):
    message: str = Field(description="What to tell the customer.")
    order: int | None = Field(description="The number of the order that this is about.")


@tool(effect="read")
def list_orders(ctx: Context[Customer]) -> list[dict[str, object]]:
    """List the customer's orders."""
    return [
        {"order": one.number, "item": one.item, "total": one.total, "delivery": one.delivery, "refunded": one.refunded}
        for one in ctx.deps.orders().values()
    ]


@tool(effect="idempotent")
def refund(ctx: Context[Customer], order: int, amount: Annotated[Decimal, Field(gt=0, decimal_places=2)]) -> str:
    """Refund an order, in whole or in part."""
    found = ctx.deps.orders().get(order)
    if found is None or amount > found.total:
        raise Retry("The customer has no such order, or paid less for it. Look at list_orders.")
    # An order gets one refund, so that small ones cannot add up. After a crash the call comes again with the same key.
    is_open = Order.refund_key.is_(None) | (Order.refund_key == ctx.idempotency_key)
    change = update(Order).filter_by(tenant=found.tenant, number=order).where(is_open)
    with ctx.deps.engine.begin() as db:
        if not db.execute(change.values(refunded=amount, refund_key=ctx.idempotency_key)).rowcount:
            raise ToolError(f"Order {order} has had its refund already.")
    return f"Refunded {amount} for order {order}."


def check_order(ctx: Context[Customer], reply: TicketReply) -> TicketReply:
    """A validator. It sends back a reply about an order that the customer does not have."""
    if reply.order is not None and reply.order not in ctx.deps.orders():
        raise Retry(f"The customer has no order {reply.order}. Name one of theirs, or null.")
    return reply


def for_each_shop(job: str) -> Callable[[Context[Customer]], str]:
    return lambda ctx: f"{ctx.deps.shop_instructions} {job}"


billing = Agent(
    name="billing",
    description="Handles refunds.",
    instructions=for_each_shop("Look up the order, and refund it if the customer asks you to."),
    tools=[list_orders, refund],
    deps_type=Customer,
)
shipping = Agent(
    name="shipping",
    description="Knows where orders are.",
    instructions=for_each_shop("Look up the order, and tell the customer about its delivery."),
    tools=[list_orders],
    deps_type=Customer,
)
# The first agent's output type, validators and policy still hold after a handoff.
triage = Agent(
    name="triage",
    instructions=for_each_shop("Hand the ticket to billing or to shipping."),
    tools=[Handoff(billing, shipping)],
    deps_type=Customer,
    output=TicketReply,
    validators=[check_order],
    policy=Policy(rules=[Rule("ask", tool="refund", when="amount > 100", approver="manager")]),
)
