"""A workflow that waits for the payment of the order that its goal names, and the caller that reports payments."""

from datetime import timedelta

from pydantic import BaseModel

from tierline import Agent, Caller, Context, workflow
from tierline.testing import Scripted

PAYMENTS = Caller("payments", ["signaller"])


class Payment(BaseModel):
    cents: int
    note: str = ""


def seller(store, timeout=timedelta(days=3), **options):
    @workflow
    async def sell(ctx: Context, order: str) -> str:
        paid = await ctx.wait("payment", f"paid:{order}", output=Payment, timeout=timeout)
        return "Unpaid." if paid is None else f"Paid {paid.cents}."

    return Agent(Scripted(), strategy=sell, store=store, **options)
