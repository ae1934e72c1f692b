"""Every request that an adapter sends fits the official SDK's own types, whatever the settings."""

import json
import re

import pytest
from pydantic import BaseModel

from tests.support.models.sdk_types import sdk_type_errors
from tests.support.strict_requests import PDF, PNG, PROTOCOLS
from tierline import Agent
from tierline.core.messages import Reply
from tierline.testing import StrictProvider, call

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("protocol", PROTOCOLS)]

SETTINGS = [
    ("temperature", 0),
    ("top_p", 0.5),
    ("max_tokens", 2000),
    ("stop", ["END"]),
    *(("reasoning", level) for level in ("none", "minimal", "low", "medium", "high", "xhigh", "max", 2048)),
    *(("tool_choice", choice) for choice in ("auto", "none", "required", "stock")),
    ("cache", False),
]
LACKING = {
    "chat": [("reasoning", 2048)],
    "responses": [("stop", ["END"]), ("reasoning", 2048)],
    "anthropic": [("reasoning", "minimal")],
    "gemini": [("reasoning", "max")],
}
# What these ask for may be what a service does unasked.
UNSPOKEN = [("tool_choice", "auto"), ("cache", False), ("reasoning", "none")]


class Count(BaseModel):
    units: int


def unexplained(protocol, server):
    """The faults of every request, less the fields that a service takes although its SDK does not know them."""
    found = set()
    for body, headers in zip(server.requests, server.headers, strict=True):
        allowed = []
        if protocol == "chat":  # Only ever sent to the compatible server that it came from.
            allowed.append(r"body\.messages\.\d+\.reasoning_content is unknown")
        if headers["anthropic-version"] == "2023-06-01":  # The SDK describes the newer version, which dropped them.
            allowed.append(r"body\.(temperature|top_p) is unknown")
        found |= {
            fault for fault in sdk_type_errors(protocol, body) if not any(re.fullmatch(rule, fault) for rule in allowed)
        }
    return sorted(found)


async def converse(protocol, shop, **settings):
    """Send one of everything: instructions, tools, files, reasoning, calls, results, a failure and a schema."""
    first = Reply("Let me look.", "Count first.", (call("stock", sku="A"), call("missing")))
    with StrictProvider(
        lambda history: first if history[-1].text == "Count" else '{"units": 7}', protocol=protocol
    ) as server:
        model = server.model(**settings)
        agent = Agent(model, instructions="Be brief.", tools=[shop.stock, shop.order], output=Count, store=":memory:")
        await agent.run("Count", session="s", files=[PNG, PDF])
        await agent.run("Again", session="s")
        assert server.rejections == []
        await model.complete("Once more", output=Count)
    assert len(server.requests) == 4
    return server


async def test_the_default_requests_fit(protocol, shop):
    assert unexplained(protocol, await converse(protocol, shop)) == []


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
async def test_a_setting_is_sent_as_the_sdk_would_send_it_or_else_refused(protocol, setting, shop):
    if setting in LACKING[protocol]:
        with pytest.raises(ValueError, match=setting[0]):
            await converse(protocol, shop, **dict([setting]))
        return
    server, plain = await converse(protocol, shop, **dict([setting])), await converse(protocol, shop)
    assert unexplained(protocol, server) == []
    assert setting in UNSPOKEN or server.requests[0] != plain.requests[0]


@pytest.mark.parametrize("reasoning", ["high", 2048])
@pytest.mark.parametrize("setting", [setting for setting in SETTINGS if setting[0] != "reasoning"], ids=str)
async def test_a_setting_goes_with_reasoning_or_is_refused_before_any_request(protocol, setting, reasoning, shop):
    settings = dict([setting], reasoning=reasoning)
    with StrictProvider(protocol=protocol) as server:
        try:
            server.model(**settings)
        except ValueError:
            return
    assert unexplained(protocol, await converse(protocol, shop, **settings)) == []


async def test_a_history_from_another_model_fits(protocol, shop, tmp_path):
    script = Reply("Let me look.", "Count first.", (call("stock", sku="A"),)), "Seven.", "You are welcome."
    with StrictProvider(*script, protocol="responses") as origin, StrictProvider(*script, protocol=protocol) as server:
        for model, goal in [(origin.model(name="origin"), "Count"), (server.model(), "Thanks")]:
            await Agent(model, tools=[shop.stock], store=tmp_path / "s.db").run(goal, session="s")
    assert (server.rejections, [sdk_type_errors(protocol, body) for body in server.requests]) == ([], [[]])


async def test_extra_headers_and_fields_are_sent_and_the_check_sees_the_fields(protocol, shop):
    server = await converse(protocol, shop, headers={"X-Team": "buyers"}, extra_body={"invented": 1})
    assert [(h["x-team"], body["invented"]) for h, body in zip(server.headers, server.requests, strict=True)] == [
        ("buyers", 1)
    ] * 4
    (fault,) = unexplained(protocol, server)
    assert fault.startswith("body.invented")


@pytest.mark.parametrize(
    ("sound", "spoilt"),
    [
        ('"role": "user"', '"role": "user", "mood": "calm"'),
        ('"Let me look."', "7"),
        ('"name": "stock"', '"name": "stock", "title": "Stock"'),
    ],
    ids=["a key in a message", "a type in a reply", "a key in a call"],
)
async def test_the_check_finds_a_fault_deep_in_the_history(protocol, sound, spoilt, shop):
    server = await converse(protocol, shop)
    key = next(key for key in ("messages", "input", "contents") if key in server.requests[1])
    server.requests[1][key] = json.loads(json.dumps(server.requests[1][key]).replace(sound, spoilt))
    assert {fault.split(".")[1] for fault in unexplained(protocol, server)} == {key}
