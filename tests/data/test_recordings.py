"""Real providers' responses, against what their own SDKs make of them. `make data DATA=FOLDER` runs these."""

import itertools
import json
from pathlib import Path

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict

from tests.support.wire import PROVIDERS, decode
from tierline import ModelError
from tierline.foundation.models.transport.failures import ProviderFailure

KINDS = {"tool_use_failed": "malformed", "insufficient_quota": "quota", 429: "rate"}


def pytest_generate_tests(metafunc):
    folder = Path(metafunc.config.getoption("data")) / "recordings"
    index = json.loads((folder / "index.json").read_text("utf-8"))
    assert index
    cases = [case | {"body": (folder / case["file"]).read_bytes()} for case in index]
    cases = [case for case in cases if case["status"] == 200 or "wire" in metafunc.fixturenames]
    metafunc.parametrize("case", cases, ids=[case["file"] for case in cases])


def check(reply, expected):
    calls = [
        {"id": wanted["id"] and made.id, "name": made.name, "arguments": made.arguments}
        for made, wanted in zip(reply.tool_calls, expected["tool_calls"], strict=True)
    ]
    assert (reply.text, reply.reasoning, calls) == (expected["text"], expected["reasoning"], expected["tool_calls"])
    assert {name: asdict(reply.usage)[name] for name in expected["usage"]} == expected["usage"]
    assert (reply.stop, [made.problem for made in reply.tool_calls if made.problem]) == ("end", [])


async def test_a_recording_is_read_as_its_sdk_reads_it(wire, case):
    kind = "text/event-stream" if case["stream"] else "application/json"
    response = web.Response(body=case["body"], status=case["status"], content_type=kind)
    model = wire(response, spec=f"{PROVIDERS[case['api'].removeprefix('openai-')]}:m")
    if not (error := case["expected"].get("error")):
        check(await model.complete("go"), case["expected"])
        return
    with pytest.raises(ModelError) as raised:
        await model.complete("go")
    assert error["message"].rstrip(".") in str(raised.value)
    assert raised.value.kind == KINDS.get(error["code"], "request")
    assert raised.value.code == (error["code"] if isinstance(error["code"], str) else error["type"])


@settings(max_examples=30)
@given(cuts=st.lists(st.floats(0, 1), max_size=40) | st.sampled_from([1, 2, 7]))
def test_it_is_read_the_same_however_its_bytes_are_split(case, cuts):
    body, protocol, expected = case["body"], case["api"].removeprefix("openai-"), case["expected"]
    places = range(0, len(body), cuts) if isinstance(cuts, int) else sorted(int(cut * len(body)) for cut in cuts)
    pieces = [body[a:b] for a, b in itertools.pairwise([0, *places, len(body)])]
    if expected.get("error"):
        with pytest.raises(ProviderFailure) as raised:
            decode(protocol, pieces)
        assert expected["error"]["message"] in raised.value.description
        return
    check(reply := decode(protocol, pieces), expected)
    kept = json.dumps([part.fields for part in reply.parts])
    names = ('"signature"', '"redacted_thinking"', '"encrypted_content"', '"thoughtSignature"')
    assert sum(map(kept.count, names)) == expected["opaque_blocks"]
