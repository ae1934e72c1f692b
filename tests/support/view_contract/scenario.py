"""One run that every channel must show alike.

It has a retry, a subagent, an edited call, a message that steers it, a compaction and a write of unknown outcome.
"""

from dataclasses import dataclass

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


@dataclass
class Scenario:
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
    return Scenario(agent, live, await session.events())
