"""Tools with effects that tests can count, and short ways to read what a run did."""

import asyncio

from tierline import tool


class Shop:
    def __init__(self):
        self.orders = []
        self.lookups = []

    @tool(effect="read")
    async def stock(self, sku: str) -> int:
        """Count the units on hand."""
        self.lookups.append(sku)
        return 7

    @tool
    async def order(self, sku: str, units: int = 1) -> str:
        """Order more."""
        self.orders.append((sku, units))
        return f"ordered {units} of {sku}"


class Stall:
    """A tool that does not return until it is told to."""

    def __init__(self, effect="write", name="stall", **options):
        self.entered, self.release, self.runs = asyncio.Event(), asyncio.Event(), 0

        async def stall() -> str:
            self.runs += 1
            self.entered.set()
            await self.release.wait()
            return "released"

        self.tool = tool(stall, effect=effect, name=name, **options)


def results(model):
    """The tool results in the last request that a scripted model received."""
    return [message.text for message in model.requests[-1].messages if hasattr(message, "call_id")]


def texts(model):
    return [message.text for message in model.requests[-1].messages]


async def of_type(session, kind):
    return [event for event in await session.events() if event.type == kind]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)
