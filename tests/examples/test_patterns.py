import json

import pytest

from examples.patterns import customer_service, flight_booking
from tierline.testing import Scripted, call

TO_LISBON = {"origin": "OSL", "destination": "LIS", "day": "2027-05-03"}
CHEAP = {"number": "NA101", **TO_LISBON, "euros": 180}
DEAR = {"number": "NA205", **TO_LISBON, "euros": 240}
TO_ROME = {"number": "NA330", "origin": "OSL", "destination": "FCO", "day": "2027-05-04", "euros": 95}


def travel_model(*answers):
    """Plays all three agents. The searcher lists the flights unless it sees the list, and gives the next answer."""
    remaining = iter(answers)

    def play(messages):
        if messages[0].text.startswith("NA101"):
            return json.dumps([CHEAP, DEAR, TO_ROME])
        if not messages[0].text.startswith("Find a flight"):
            return json.dumps({"row": 1, "letter": "A"} if "window" in messages[-1].text else {})
        return json.dumps(next(remaining)) if any("NA205" in one.text for one in messages) else call("list_flights")

    return Scripted(play)


def traveller(*lines):
    remaining = iter(lines)
    return lambda prompt: next(remaining)


async def test_flights_are_extracted_once_across_four_retries_and_a_second_search():
    model = travel_model(TO_ROME, TO_ROME, TO_ROME, TO_ROME, CHEAP, DEAR)

    booked = await flight_booking.book(model, traveller("n", "y", "A nice one", "At a window, in front"))

    assert booked == "Booked NA205, seat 1A."
    assert sum("List every flight" in request.instructions for request in model.requests) == 1


async def test_a_fifth_wrong_flight_ends_the_search():
    with pytest.raises(RuntimeError, match="NA330 does not go from OSL to LIS"):
        await flight_booking.book(travel_model(*[TO_ROME] * 5, CHEAP), traveller())


async def test_a_malformed_flight_is_sent_back_and_not_taken_for_no_flight():
    model = travel_model(CHEAP | {"euros": "about 180"}, CHEAP)

    assert await flight_booking.book(model, traveller("y", "window")) == "Booked NA101, seat 1A."


async def test_the_search_may_find_no_flight():
    assert await flight_booking.book(travel_model({}), traveller()) == "There is no such flight."


async def test_a_conversation_is_handed_there_and_back_and_goes_on_in_a_new_session(capsys):
    turns = [
        *[call("handoff_to_baggage"), call("read_baggage_rules"), "23 kg."],
        *[call("handoff_to_triage"), call("handoff_to_seating"), call("change_seat", seat="12A"), "Done."],
        *[call("change_seat", seat="14C"), "Done again."],
    ]
    model = Scripted(lambda messages: turns.pop(0))

    await customer_service.main(model)

    assert capsys.readouterr().out.splitlines() == [
        "user: How heavy may my bag be?",
        "triage: handoff_to_baggage()",
        "tool: The conversation is now with baggage.",
        "baggage: read_baggage_rules()",
        "tool: Each passenger may bring one bag of up to 23 kg.",
        "baggage: 23 kg.",
        "-- Now with baggage. Flight: None. Seat: None.",
        "user: Move me to seat 12A.",
        "baggage: handoff_to_triage()",
        "tool: The conversation is now with triage.",
        "triage: handoff_to_seating()",
        "tool: The conversation is now with seating.",
        "seating: change_seat()",
        "tool: The passenger has seat 12A on NA101.",
        "seating: Done.",
        "-- Now with seating. Flight: NA101. Seat: 12A.",
        "user: Make that 14C.",
        "seating: change_seat()",
        "tool: The passenger has seat 14C on NA101.",
        "seating: Done again.",
        "-- Now with seating. Flight: NA101. Seat: 14C.",
    ]
    carried = ["How heavy may my bag be?", "23 kg.", "Move me to seat 12A.", "Done.", "Make that 14C."]
    assert [message.text for message in model.requests[-2].messages] == carried


async def test_a_passenger_without_a_flight_is_not_handed_to_seating(capsys):
    model = Scripted(call("handoff_to_seating"), "You have no flight.")

    await customer_service.chat(model, customer_service.Booking("passenger-2"), ["Move me to seat 12A."])

    assert capsys.readouterr().out.endswith("-- Now with triage. Flight: None. Seat: None.\n")
