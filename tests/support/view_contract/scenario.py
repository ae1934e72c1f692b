"""The sessions that every channel must show alike.

The first has a retry, a subagent, an edited call, a steering message, a compaction and a write of unknown outcome.
The second has a background call that outlasts two runs, a wait, a tool's retry and an undo.
"""

from dataclasses import dataclass

from tests.support.long_runs import desk_agent
from tierline import Agent, Answer, ModelError, Policy, drive, tool
from tierline.models import Reply, ToolCall, Usage
from tierline.testing import Scripted, call

USER = "clerk"
SESSION = "restock"
FALSE_START = "A false start"
SUMMARY = "summary-notes"


@dataclass
class Shown:
    """What a person is left with. A field is None if the channel has no way to show such a thing."""

    user_messages: list[str] | None = None
    replies: list[str] | None = None  # Of the root agent, without what was taken back.
    calls: list[tuple[str, str]] | None = None  # Each tool, and "ok" or "not ok", in the order of their requests.
    units_ordered: int | None = None  # As the finished call of `order` is shown.
    subagents: list[str] | None = None
    questions: list[str] | None = None  # The tool that each was about.
    compactions: int | None = None
    text: str = ""  # All that the channel sent or printed, whether or not it was taken back.


EXPECTED = Shown(
    user_messages=["Restock A-17", "And pay at once"],
    replies=["Asking the buyer.", "Reading the terms.", "Paying now.", "The payment may have failed."],
    calls=[("buyer", "ok"), ("order", "ok"), ("terms", "ok"), ("pay", "not ok")],
    units_ordered=2,
    subagents=["buyer"],
    questions=["order"],
    compactions=1,
)


EXPECTED_OF_LONG_SESSION = Shown(
    user_messages=["Refund", "Sell", "Look", "Sell", "Reserve"],
    replies=["It is pending.", "Result: seven", "Result: 500", "Result: refunded", "Result: sent"],
    calls=[("sell", "not ok"), *((tool, "ok") for tool in ("refund", "stock", "sell", "reserve", "email", "release"))],
    questions=["refund", "release"],
)


@dataclass
class Scenario:
    expected: Shown
    agent: Agent  # Its store has the finished session.
    live: list  # The events as a reader of the run got them, streamed text included.
    stored: list


class Manager:
    """A model that fails once part-way through its first reply, and once finds its conversation too long."""

    name = "manager"
    window = None
    secrets = ()

    def __init__(self):
        self._turns = [
            Reply("Asking the buyer.", tool_calls=(ToolCall("buyer", {"task": "Buy A-17"}, "1"),)),
            Reply("Reading the terms.", tool_calls=(ToolCall("terms", {"notes": "Net thirty. " * 400}, "2"),)),
            ModelError("The prompt is too long.", kind="overflow"),
            Reply(f"Goal: restock.\nDone: {SUMMARY}.\nNext: pay."),
            Reply("Paying now.", tool_calls=(ToolCall("pay", {}, "3"),)),
            Reply("The payment may have failed."),
        ]
        self._has_failed = False

    async def reply(self, request, listener):
        await listener.attempt(self.name)
        if not self._has_failed:
            self._has_failed = True
            listener.text(FALSE_START)
            await listener.failed(ModelError("The connection broke.", kind="transport"))
            await listener.attempt(self.name)
        if isinstance(turn := self._turns.pop(0), ModelError):
            raise turn
        for word in turn.text.split(" ")[:-1]:
            listener.text(f"{word} ")
        listener.text(turn.text.split(" ")[-1])
        return Reply(turn.text, tool_calls=turn.tool_calls, usage=Usage(10, 10))


def order(sku: str, units: int) -> str:
    return "Ordered."


@tool(effect="read")
def terms(notes: str) -> str:
    return "Accepted."


def pay() -> str:
    raise TimeoutError


async def run_scenario(store):
    buyer = Agent(Scripted(call("order", sku="A-17", units=900), "The buyer is done."), name="buyer", tools=[order])
    agent = Agent(Manager(), name="manager", tools=[buyer, terms, pay], policy=Policy(ask=["order"]), store=store)
    session, live = agent.session(SESSION), []

    async def steer_and_edit(question):
        await session.send("And pay at once", by=USER)
        return Answer(approve=True, arguments={"sku": "A-17", "units": 2})

    await drive(session, "Restock A-17", user=USER, on_event=live.append, on_question=steer_and_edit)
    return Scenario(EXPECTED, agent, live, await session.events())


async def run_long_session(store):
    agent = desk_agent(lambda effect: None, store=store)
    session, live = agent.session(SESSION), []

    async def follow(goal=None):
        user = USER if goal else None
        await drive(session, goal, user=user, on_event=live.append, on_question=lambda question: None)

    async def catch_up():
        live.extend(await session.events(max(event.seq for event in live)))

    for goal in ("Refund", "Sell", "Look", "Sell"):
        await follow(goal)
    await session.signal("paid:A-17", 500)
    await catch_up()
    await follow()
    await session.answer("q1", approve=True)
    await catch_up()
    await follow()
    await follow("Reserve")
    await session.undo()
    await session.answer("q2", approve=True)
    await catch_up()
    await follow()
    return Scenario(EXPECTED_OF_LONG_SESSION, agent, live, await session.events())
