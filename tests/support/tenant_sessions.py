"""Sessions of several tenants whose users have the same names."""

from tierline import Agent, Reply
from tierline.core.messages import Usage
from tierline.testing import Scripted


async def chat(store, id, tenant, user="clerk", usd=1.0):
    """One run of one request, which costs `usd`."""
    reply = Reply(text="Noted.", usage=Usage(input_tokens=10, output_tokens=2, usd=usd))
    session = Agent(Scripted(lambda messages: reply), store=store).session(id)
    assert (await session.run(f"The secret of {user} at {tenant}", user=user, tenant=tenant)).status == "completed"
    return session


async def neighbours(store):
    """A clerk in north, in south and in no tenant, who spend $1, $2 and $4, and north's manager, who spends $8."""
    await chat(store, "n", "north", usd=1)
    await chat(store, "s", "south", usd=2)
    await chat(store, "plain", None, usd=4)
    await chat(store, "m", "north", "manager", usd=8)


async def statuses(store):
    return {summary.session: summary.status for summary in await store.sessions(99)}
