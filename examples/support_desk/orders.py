"""An order, from the stock to the carrier. It may wait for days, and is undone if it cannot be finished.

A crash can come after a step's commit and before Tierline's record of it, so each step is safe to repeat.
"""

from datetime import timedelta
from decimal import Decimal

from pydantic import BaseModel
from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from tierline import Context, ToolError, tool, workflow

from .database import Customer, Order, Product

TIME_TO_PAY = timedelta(days=3)


class Payment(BaseModel):
    order: int
    amount: Decimal


@tool(effect="idempotent")
def release_stock(ctx: Context[Customer], item: str, original_key: str) -> None:
    """`original_key` is the idempotency key that `reserve_stock` had."""
    cancel = update(Order).filter_by(reserve_key=original_key).where(Order.delivery != "cancelled")
    with ctx.deps.engine.begin() as db:
        if db.execute(cancel.values(delivery="cancelled")).rowcount:
            db.execute(update(Product).filter_by(tenant=ctx.deps.tenant, item=item).values(stock=Product.stock + 1))


@tool(effect="idempotent", undo=release_stock)
def reserve_stock(ctx: Context[Customer], item: str) -> int:
    """Returns the number of the new order."""
    tenant = ctx.deps.tenant
    with Session(ctx.deps.engine) as db, db.begin():
        if number := db.scalar(select(Order.number).filter_by(reserve_key=ctx.idempotency_key)):
            return number
        take_one = update(Product).filter_by(tenant=tenant, item=item).where(Product.stock > 0)
        price = db.scalar(take_one.values(stock=Product.stock - 1).returning(Product.price))
        if price is None:
            raise ToolError(f"The shop has no {item} in stock.")
        number = (db.scalar(select(func.max(Order.number)).filter_by(tenant=tenant)) or 0) + 1
        key = ctx.idempotency_key
        db.add(Order(tenant=tenant, number=number, customer=ctx.deps.name, item=item, total=price, reserve_key=key))
    return number


@tool(effect="idempotent")
def refund_payment(ctx: Context[Customer], order: int, amount: Decimal) -> None:
    """A real desk would call its payment provider here, and send the key."""
    change = update(Order).filter_by(tenant=ctx.deps.tenant, number=order)
    with ctx.deps.engine.begin() as db:
        db.execute(change.values(refunded=amount, refund_key=ctx.idempotency_key))


@tool(effect="idempotent", undo=refund_payment)
def record_payment(ctx: Context[Customer], order: int, amount: Decimal) -> None:
    with ctx.deps.engine.begin() as db:
        db.execute(update(Order).filter_by(tenant=ctx.deps.tenant, number=order).values(paid=amount))


@tool(effect="idempotent", retries=3)
def ship(ctx: Context[Customer], order: int) -> None:
    """A real desk would call its carrier here. An exception is tried again, but a `ToolError` is final."""
    with Session(ctx.deps.engine) as db, db.begin():
        found = db.get_one(Order, (ctx.deps.tenant, order))
        if found.paid - (found.refunded or 0) < found.total:
            raise ToolError(f"Order {order} is not paid in full.")
        if db.get_one(Product, (found.tenant, found.item)).is_oversized:
            raise ToolError(f"The carrier refused order {order}, because it is too large.")
        found.delivery = "shipped"


# The first step was once called "hold". Orders that began then go on, and do not reserve a second time.
@workflow(background=True, undo_on_failure=True, renamed={"hold": "reserve"})
async def place_order(ctx: Context[Customer], item: str) -> str:
    """Order one item. It is reserved at once, and shipped when the customer has paid."""
    order = await ctx.call("reserve", reserve_stock, item=item)
    # Trusted, since the route checks the signature and a Payment has no text. Otherwise each later write would ask.
    payment = await ctx.wait("payment", f"paid:{order}", output=Payment, timeout=TIME_TO_PAY, trusted=True)
    if payment is None:
        raise ToolError(f"Order {order} was not paid in time.")
    await ctx.call("record", record_payment, order=order, amount=payment.amount)
    await ctx.call("ship", ship, order=order)
    return f"Order {order} is paid and shipped."
