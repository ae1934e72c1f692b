"""Tenants whose users all have one name, and the work of the tenant north, which the others must not find."""

import pytest

from tests.support.shop import until
from tierline import Agent, Caller, Policy
from tierline.testing import Scripted, call

SECRET = "hush-hush"
ROLES = ("user", "approver", "admin")
NORTH = Caller("clerk", tenant="north")
SOUTH = Caller("clerk", tenant="south")
OPERATOR = Caller("root", ["admin"])
# By the name of their token, as in "south-admin". The one admin who has no tenant is the operator.
CALLERS = {f"{tenant}-{role}": Caller("clerk", [role], tenant) for tenant in ("north", "south") for role in ROLES}
CALLERS |= {"none-user": Caller("clerk"), "none-approver": Caller("clerk", ["approver"]), "root": OPERATOR}
NEIGHBOURS = [name for name in CALLERS if name.startswith(("south", "none"))]
CALLERS |= {f"{tenant}-signaller": Caller("clerk", ["signaller"], tenant) for tenant in ("north", "south")}
each_neighbour = pytest.mark.parametrize("neighbour", NEIGHBOURS)


async def identify(token):
    return CALLERS.get(token.removeprefix("token-of-"))


def buyer(shop, **options):
    """It orders what its goal names, once that is approved."""
    model = Scripted(lambda history: call("order", sku=history[0].text), "Ordered.", "Anything else?")
    return Agent(model, tools=[shop.order], policy=Policy(ask=["order"]), **{"store": ":memory:"} | options)


async def settled(hub, caller, session):
    _ = [event async for event in hub.follow(caller, session)]
    await until(lambda: session not in hub.engine._tasks)
    return await hub.result(caller, session)


async def start(hub, caller, session, text=SECRET, **options):
    await hub.send(caller, session, text, **options)
    return await settled(hub, caller, session)


async def stored(store, *sessions):
    """All that the store has of these sessions, also the commands that wait."""
    return [(await store.summary(id), await store.read(id), await store.inbox(id)) for id in sessions]
