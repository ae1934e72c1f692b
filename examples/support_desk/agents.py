"""The agents: triage, and the three specialists that it hands tickets to. One set of them serves all tenants."""

from collections.abc import Callable
from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, Field
from sqlalchemy import update

from tierline import Agent, Context, Handoff, Policy, Retry, Rule, ToolError, tool

from .database import Customer, Order
from .orders import place_order


class TicketReply(BaseModel):
    message: str = Field(description="What to tell the customer.")
    order: int | None = Field(description="The number of the order that this is about.")


@tool(effect="read")
def list_orders(ctx: Context[Customer]) -> list[dict[str, object]]:
    """List the customer's orders."""
    return [order.summary() for order in ctx.deps.orders().values()]


# In the background, so that the customer can go on talking while a manager decides.
@tool(effect="idempotent", background=True)
def refund(ctx: Context[Customer], order: int, amount: Annotated[Decimal, Field(gt=0, decimal_places=2)]) -> str:
    """Refund an order, in whole or in part."""
    found = ctx.deps.orders().get(order)
    if found is None or amount > found.paid:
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
sales = Agent(
    name="sales",
    description="Takes new orders.",
    instructions=for_each_shop("Place the order, and ask the customer to pay for it."),
    tools=[list_orders, place_order],
    deps_type=Customer,
)
# The first agent's output type, validators and policy still hold after a handoff.
triage = Agent(
    name="triage",
    instructions=for_each_shop("Hand the ticket to billing, shipping or sales."),
    tools=[Handoff(billing, shipping, sales)],
    deps_type=Customer,
    output=TicketReply,
    validators=[check_order],
    policy=Policy(rules=[Rule("ask", tool="refund", when="amount > 100", approver="manager")]),
)
