import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierline.foundation.models.transport.failures import ProviderFailure
from tierline.foundation.models.transport.response_body import MAX_REPLY, ResponseBodyParser
from tierline.foundation.models.transport.sse import SSEParser

LINES = [
    *("\ufeffdata: é", ""),
    *(": keep-alive", "event: unused", ""),
    *("data:a", "data:  b", "data", "id: 1", "retry: 5", ""),
    *("database: no", "Data: no", " data: no", ""),
    *("data: x\u2028y:z", "event:first", "event: last", ""),
    "data: open",
]
EVENTS = [(b"", "é".encode()), (b"", b"a\n b\n"), (b"last", "x\u2028y:z".encode())]


def cut(stream, places):
    return [stream[a:b] for a, b in itertools.pairwise([0, *sorted(places), len(stream)])]


@given(st.sampled_from(["\n", "\r\n", "\r"]), st.lists(st.integers(0, 200)))
def test_events_do_not_depend_on_line_ends_or_on_how_the_bytes_arrive(end, places):
    parser = SSEParser()
    assert [event for piece in cut(end.join(LINES).encode(), places) for event in parser.feed(piece)] == EVENTS


@given(st.sampled_from(["\ufeff\r\n {}\n", "\ufeffdata: {}", "\n\n:\nevent: ping\ndata: hi\n\ndata: {}\n"]), st.data())
def test_a_body_is_known_by_its_first_character(text, data):
    taken = []
    body = ResponseBodyParser(taken.append)
    for piece in cut(text.encode(), data.draw(st.lists(st.integers(0, 12)))):
        body.feed(piece)
    body.end()
    assert taken == [b"{}"]


@pytest.mark.parametrize("start", [b"data: ", b"{", b" "])
def test_a_reply_past_the_limit_is_refused(start):
    body = ResponseBodyParser(print)
    body.feed(start + b" " * (MAX_REPLY - len(start)))
    with pytest.raises(ProviderFailure) as raised:
        body.feed(b" ")
    assert "more than 64 MiB" in raised.value.description
