import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from tests.support.clouds import frame
from tests.support.wire import KEY
from tierline.foundation.models.providers.account import ProviderAccount
from tierline.foundation.models.providers.catalogue import ProviderCatalogue
from tierline.foundation.models.settings import ModelSettings
from tierline.foundation.models.transport.aws_eventstream import CONTENT_TYPE
from tierline.foundation.models.transport.failures import ProviderFailure
from tierline.foundation.models.transport.response_body import ResponseBodyParser

EVENTS = [{"messageStart": {"role": "assistant"}}, {"contentBlockDelta": {"delta": {"text": "é\n"}}}, {"metadata": {}}]
FRAMES = [frame(name, payload) for event in EVENTS for name, payload in event.items()]
STREAM = b"".join(FRAMES)


def read(*pieces, content_type=CONTENT_TYPE):
    taken = []
    body = ResponseBodyParser(lambda document: taken.append(json.loads(document)), content_type)
    for piece in pieces:
        body.feed(piece)
    body.end()
    return taken


@given(st.lists(st.integers(0, len(STREAM))), st.sampled_from([CONTENT_TYPE, "", "text/plain"]))
def test_each_frame_is_one_document_however_the_bytes_are_split_and_labelled(cuts, content_type):
    edges = [0, *sorted(cuts), len(STREAM)]
    assert read(*map(STREAM.__getitem__, map(slice, edges, edges[1:])), content_type=content_type) == EVENTS


def test_any_byte_that_is_changed_is_a_transport_fault():
    for at in range(len(STREAM)):
        with pytest.raises(ProviderFailure, match="corrupt") as raised:
            read(STREAM[:at] + bytes([STREAM[at] ^ 1]) + STREAM[at + 1 :])
        assert raised.value.kind == "transport"


def test_a_stream_that_ends_inside_a_frame_is_a_failure_of_the_connection():
    for length in range(1, len(FRAMES[1])):
        with pytest.raises(ProviderFailure) as raised:
            read(FRAMES[0], FRAMES[1][:length])
        assert (raised.value.kind, raised.value.connection_lost) == ("transport", True)


def test_a_document_that_is_labelled_as_frames_is_read_as_a_document():
    assert read(b' {"a"', b": 1}") == [{"a": 1}]


@pytest.mark.parametrize(
    ("name", "message", "kind"),
    [
        ("throttlingException", "Too many requests", "rate"),
        ("validationException", "Input is too long for requested model.", "overflow"),
        ("validationException", "Blank text", "request"),
        ("modelStreamErrorException", "The stream failed", "transport"),
        ("modelStreamErrorException", "Model produced invalid sequence as part of ToolUse.", "malformed"),
        ("internalServerException", "Oh", "transport"),
        ("serviceUnavailableException", "Busy", "transport"),
    ],
)
async def test_an_exception_frame_is_sorted_by_its_name_after_the_events_before_it(wire, name, message, kind):
    stream = FRAMES[0] + frame(name, {"message": message}, "exception")
    wire.responses.append(web.Response(body=stream, content_type=CONTENT_TYPE))
    account = ProviderAccount(
        "bedrock-converse", ProviderCatalogue().entries["bedrock-converse"], ModelSettings(), wire.url, KEY
    )
    taken = []
    with pytest.raises(ProviderFailure) as raised:
        await account.endpoint("model/m/converse-stream").post(b"{}", taken.append)
    assert (len(taken), raised.value.kind, raised.value.code, message in raised.value.description) == (
        1,
        kind,
        name,
        True,
    )
