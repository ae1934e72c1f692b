"""A workflow that is written as a list of steps, so that a test can change it in one word."""

from pydantic import BaseModel

from tierline import Agent, Context, tool, workflow
from tierline.testing import Scripted


class Payment(BaseModel):
    cents: int


class Receipt(BaseModel):
    number: str


class Warehouse:
    """`log` has all that really ran."""

    def __init__(self):
        self.log = []
        self.model = Scripted(self._reply)

    def _reply(self, messages):
        self.log.append("model")
        return "Noted."

    @tool
    async def reserve(self, sku: str) -> str:
        self.log.append(f"reserve {sku}")
        return "reserved"

    @tool
    async def ship(self) -> str:
        self.log.append("ship")
        return "shipped"

    @tool
    async def audit(self) -> None:
        self.log.append("audit")

    @tool(effect="read")
    async def best_sku(self) -> str:
        self.log.append("best_sku")
        return "A-17"

    @tool(effect="read")
    async def prices(self) -> dict:
        self.log.append("prices")
        return {"A-17": 5}

    @tool(effect="read")
    async def is_open(self) -> bool:
        self.log.append("is_open")
        return True

    def agent(self, steps, store, policy=None, **options):
        """Each step is a function of the context and this warehouse. One that returns `STOP` ends the workflow."""

        async def sell(ctx: Context, order: str) -> str:
            for step in steps:
                if await step(ctx, self) is STOP:
                    break
            return "Sold."

        return Agent(self.model, name="shop", strategy=workflow(sell, **options), store=store, policy=policy)


STOP = object()


def reserve(key="reserve", sku="A-17"):
    return lambda ctx, shop: ctx.call(key, shop.reserve, sku=sku)


def payment(key="payment", output=Payment):
    return lambda ctx, shop: ctx.wait(key, "paid", output=output, trusted=True)


def step(name):
    return lambda ctx, shop: ctx.call(name, getattr(shop, name))


def confirm(key="ok", prompt="Go on?"):
    return lambda ctx, shop: ctx.confirm(key, prompt)


SALE = [reserve(), payment(), step("ship")]


async def run_to_end(agent, id):
    """A real resume, with every approval given and the payment sent."""
    session = agent.session(id)
    result = await session.resume()
    while result.status == "waiting":
        for question in result.questions:
            await session.answer(question.id, approve=True)
        if result.waiting_for:
            await session.signal("paid", {"cents": 500, "number": "R-1"})
        result = await session.resume()
    return result
