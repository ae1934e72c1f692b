"""Customer service: handoffs there and back, a typed context, and a conversation that moves to a new session.

Run it with `python -m examples.patterns.customer_service`. It uses `$TIERLINE_MODEL`, or else the default model.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

from tierline import Agent, Context, Handoff, HistoryMessage, Model, Retry, tool
from tierline.models import ModelBackend

FLIGHTS_BY_PASSENGER = {"passenger-1": "NA101"}


@dataclass
class Booking:
    """The deps, which tools change. They are not stored: what must outlast the process goes in `ctx.set`."""

    passenger: str
    flight: str | None = None
    seat: str | None = None


@tool(effect="read")
def read_baggage_rules() -> str:
    """Read the rules on baggage."""
    return "Each passenger may bring one bag of up to 23 kg."


@tool(effect="idempotent")
def change_seat(ctx: Context[Booking], seat: str) -> str:
    """Move the passenger to a seat, such as 12A."""
    ctx.deps.seat = seat
    return f"The passenger has seat {seat} on {ctx.deps.flight}."


def look_up_flight(ctx: Context[Booking]) -> None:
    """Runs on the handoff to seating, which an error here refuses."""
    if ctx.deps.passenger not in FLIGHTS_BY_PASSENGER:
        raise Retry("This passenger has no flight, so there is no seat to change.")
    ctx.deps.flight = FLIGHTS_BY_PASSENGER[ctx.deps.passenger]


back_to_triage = Handoff(lambda: triage)
baggage = Agent(
    name="baggage",
    description="Answers questions on baggage.",
    instructions="Answer from the baggage rules. Hand anything else to triage.",
    tools=[read_baggage_rules, back_to_triage],
)
seating = Agent(
    name="seating",
    description="Changes seats.",
    instructions="Change the passenger's seat. Hand anything else to triage.",
    tools=[change_seat, back_to_triage],
    deps_type=Booking,
)
triage: Agent[Booking, str] = Agent(
    name="triage",
    description="Finds the right agent.",
    instructions="Hand the passenger to the agent that can help.",
    tools=[Handoff(baggage), Handoff(seating, on_handoff=look_up_flight)],
    deps_type=Booking,
    store=":memory:",
)


async def chat(
    model: ModelBackend, booking: Booking, lines: Iterable[str], history: list[HistoryMessage] | None = None
) -> list[HistoryMessage]:
    """Talk in a new session, which begins with `history`. Returns what has been said."""
    session = triage.session()
    shown = len(history or [])
    for line in lines:
        result = await session.run(line, deps=booking, model=model, history=history)
        if result.status != "completed":
            raise RuntimeError(result.error or result.status)
        history = None  # Only a session's first run takes one.
        messages = await session.messages(tools=True)
        for message in messages[shown:]:
            calls = ", ".join(f"{call.name}()" for call in message.tool_calls)
            print(f"{message.agent or message.role}: {message.text or calls}")
        shown = len(messages)
        print(f"-- Now with {result.agent}. Flight: {booking.flight}. Seat: {booking.seat}.")
    # Without the tools' results, which a new session would treat as untrusted text.
    return await session.messages()


async def main(model: ModelBackend) -> None:
    booking = Booking("passenger-1")
    history = await chat(model, booking, ["How heavy may my bag be?", "Move me to seat 12A."])
    await chat(model, booking, ["Make that 14C."], history)  # The history says that seating holds the conversation.


if __name__ == "__main__":
    asyncio.run(main(Model()))
