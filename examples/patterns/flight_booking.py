"""Flight booking: a union as output, a validator that sees deps, a subagent, and a search that goes on.

Run it with `python -m examples.patterns.flight_booking`. It uses `$TIERLINE_MODEL`, or else the default model.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Literal

from pydantic import BaseModel, Field

from tierline import Agent, Context, Model, Retry, workflow
from tierline.models import ModelBackend

TIMETABLE = """\
NA101 leaves Oslo (OSL) for Lisbon (LIS) on 3 May 2027, for 180 euros.
NA205 leaves Oslo (OSL) for Lisbon (LIS) on 3 May 2027, for 240 euros.
NA330 leaves Oslo (OSL) for Rome (FCO) on 4 May 2027, for 95 euros.
"""


class Flight(BaseModel):
    number: str
    origin: str = Field(description="An airport code.")
    destination: str = Field(description="An airport code.")
    day: date
    euros: int


class NoFlight(BaseModel):
    """No flight fits, or all that do were turned down."""


class Seat(BaseModel):
    row: int = Field(ge=1, le=30)
    letter: Literal["A", "B", "C", "D", "E", "F"]


class NoSeat(BaseModel):
    """The traveller's words name no seat."""


@dataclass(frozen=True)
class Trip:
    origin: str
    destination: str
    day: date
    timetable: str


extractor = Agent(name="extractor", instructions="List every flight in the text.", output=list[Flight])


@workflow
async def list_flights(ctx: Context[Trip]) -> list[Flight]:
    """List all flights."""
    return await ctx.run_agent("extract", ctx.deps.timetable, agent=extractor)


def check_flight(ctx: Context[Trip], found: Flight | NoFlight) -> Flight | NoFlight:
    """`Retry` goes on in the same conversation, so the model still has the list, and need not extract it again."""
    trip = ctx.deps
    wanted = (trip.origin, trip.destination, trip.day)
    if isinstance(found, Flight) and (found.origin, found.destination, found.day) != wanted:
        raise Retry(f"{found.number} does not go from {trip.origin} to {trip.destination} on {trip.day}.")
    return found


searcher = Agent(
    name="searcher",
    instructions="Find the cheapest flight that fits. List the flights only once.",
    tools=[list_flights],
    deps_type=Trip,
    output=Flight | NoFlight,
    validators=[check_flight],
    retries=4,
    store=":memory:",
)
seater = Agent(
    name="seater",
    instructions="Say which seat the traveller wants. Row 1 is at the front. A and F are at the windows.",
    output=Seat | NoSeat,
    store=":memory:",
)


async def choose_flight(trip: Trip, model: ModelBackend, ask: Callable[[str], str]) -> Flight | None:
    session = searcher.session()  # It carries the history from one search to the next.
    request = f"Find a flight from {trip.origin} to {trip.destination} on {trip.day}."
    while True:
        result = await session.run(request, deps=trip, model=model)
        match result.output:
            case Flight() as flight:
                if ask(f"Take {flight.number} for {flight.euros} euros? [y/n] ") == "y":
                    return flight
                request = "Suggest another flight."
            case NoFlight():
                return None
            case None:
                raise RuntimeError(result.error)


async def choose_seat(model: ModelBackend, ask: Callable[[str], str]) -> Seat:
    session = seater.session()
    while True:
        result = await session.run(ask("Which seat would you like? "), model=model)
        if result.output is None:
            raise RuntimeError(result.error)
        if isinstance(result.output, Seat):
            return result.output


async def book(model: ModelBackend, ask: Callable[[str], str]) -> str:
    flight = await choose_flight(Trip("OSL", "LIS", date(2027, 5, 3), TIMETABLE), model, ask)
    if flight is None:
        return "There is no such flight."
    seat = await choose_seat(model, ask)
    return f"Booked {flight.number}, seat {seat.row}{seat.letter}."


if __name__ == "__main__":
    print(asyncio.run(book(Model(), input)))
