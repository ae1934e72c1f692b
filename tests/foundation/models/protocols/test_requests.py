import json

import msgspec
import pytest
from pydantic import BaseModel

from tests.support.wire import DONE, KEY, delta, fragment, refuses, says
from tierline import Agent, Plugin, Policy
from tierline.foundation.models.protocols.openai_chat import OpenAIChatAdapter
from tierline.testing import StrictProvider, call


async def test_the_whole_request(wire):
    extra = {"stream_options": None, "top_k": 5, "tools": [{"type": "web_search"}]}
    model = wire(
        says("Hi"),
        spec="OpenAI-Chat: qwen3:8b",
        base_url=f"{wire.url}/v1/?v=1",
        headers={"X-Team": "a"},
        extra_body=extra,
    )

    await model.complete(" Hi ", tools=[{"name": "ping"}])

    ping = {"name": "ping", "description": "", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": ping}, {"type": "web_search"}]
    messages = [{"role": "user", "content": "Hi"}]
    assert wire.bodies == [{"model": "qwen3:8b", "stream": True, "tools": tools, "messages": messages, "top_k": 5}]
    assert wire.paths == ["/v1/chat/completions?v=1"]
    assert (wire.headers[0]["Authorization"], wire.headers[0]["X-Team"]) == (f"Bearer {KEY}", "a")


async def sent_back(wire, shop, stream, **options):
    """The assistant's message in the request that follows a call, after a pause and a new process's reading."""
    wire.responses += [[*stream, DONE], says("Done.")]
    for go in ("run", "resume"):
        session = Agent(wire(**options), tools=[shop.order], policy=Policy(ask=["order"])).session("s")
        if go == "run":
            await session.run("go")
            await session.answer("q1", approve=True)
        else:
            assert (await session.resume()).output == "Done."
    return wire.bodies[-1]["messages"][1]


ORDER = fragment('{"sku": "A"}', "order", id="functions.order:0")


@pytest.mark.parametrize(
    ("options", "stream", "back"),
    [
        ({}, [delta(reasoning_content="Hm")], {"reasoning_content": "Hm"}),
        ({}, [delta(reasoning="Hm")], {"reasoning": "Hm"}),
        ({}, [delta(content="<think>Hm</think>")], {}),
        ({"spec": "deepseek:m"}, [], {"reasoning_content": ""}),
        ({"providers": {"openai-chat": {"reasoning_field": ""}}}, [delta(reasoning="Hm")], {}),
        (
            {},
            [
                delta(reasoning_details=[{"type": "t", "index": 0} | part])
                for part in ({"text": "H"}, {"text": "m"}, {"signature": "s"})
            ],
            {"reasoning_details": [{"type": "t", "index": 0, "text": "Hm", "signature": "s"}]},
        ),
    ],
)
async def test_reasoning_and_ids_go_back_as_the_provider_wants_them(wire, shop, options, stream, back):
    function = {"name": "order", "arguments": '{"sku":"A"}'}
    calls = [{"id": "functions.order:0", "type": "function", "function": function}]
    message = await sent_back(wire, shop, [*stream, ORDER], **options)
    assert message == {"role": "assistant", "content": None, "tool_calls": calls} | back


async def test_unknown_fields_of_a_call_go_back_unchanged(wire, shop):
    signed = {"google": {"thought_signature": "abc"}}
    message = await sent_back(wire, shop, [fragment({"sku": "A"}, "order", id="a", extra_content=signed)])
    assert message["tool_calls"][0]["extra_content"] == signed


def signed(thought):
    blocks = [{"type": "thinking", "thinking": thought, "signature": "sig"}, {"type": "text", "text": "Call 555."}]
    return {"type": "message", "content": blocks, "stop_reason": "end_turn"}


async def test_thinking_that_a_secret_was_redacted_from_is_not_sent_with_its_broken_signature(wire):
    session = Agent(wire(signed(f"It is {KEY}"), signed("Hm"), signed("Hm"), spec="anthropic:m")).session()
    for _ in range(3):
        await session.run("go")
    assert [len(message["content"]) for message in wire.bodies[-1]["messages"][1::2]] == [1, 2]


async def test_a_plugins_change_to_a_signed_reply_is_what_is_sent(wire):
    class Mask(Plugin):
        async def around_model(self, ctx, request, proceed):
            return msgspec.structs.replace(await proceed(request), text="Call a hidden number.")

    session = Agent(wire(signed("Hm"), signed("Hm"), spec="anthropic:m"), plugins=[Mask()]).session()
    for _ in range(2):
        await session.run("go")
    assert wire.bodies[-1]["messages"][1]["content"] == [
        signed("Hm")["content"][0],
        {"type": "text", "text": "Call a hidden number."},
    ]


async def test_a_call_id_that_is_used_again_runs_again_and_is_replaced_for_a_stricter_provider(wire, shop):
    stream = [[fragment({"sku": sku}, "stock", id="stock:1"), DONE] for sku in "AB"]
    await Agent(wire(*stream, says("Seven.")), tools=[shop.stock]).run("go", session="s")
    await Agent(wire(says("Yes."), spec="mistral:m"), tools=[shop.stock]).run("Sure?", session="s")

    own, other = ([m["tool_call_id"] for m in body["messages"] if m["role"] == "tool"] for body in wire.bodies[2:])
    assert (shop.lookups, own, len(set(other))) == (["A", "B"], ["stock:1"] * 2, 2)
    assert [(len(id), id.isalnum(), json.dumps(wire.bodies[3]).count(id)) for id in other] == [(9, True, 2)] * 2


async def test_a_forced_call_is_not_forced_again_after_its_result(wire, shop):
    model = wire([fragment({"sku": "A"}, "stock", id="a"), DONE], says("Seven."), tool_choice="stock")
    await Agent(model, tools=[shop.stock]).run("go")
    forced = {"type": "function", "function": {"name": "stock"}}
    assert [body.get("tool_choice") for body in wire.bodies] == [forced, None]


async def test_a_server_that_refuses_the_schema_is_asked_in_words(wire):
    class Count(BaseModel):
        units: int

    reply = await wire(refuses(400, "response_format is not supported"), says('{"units": 3}')).complete(
        "go", output=Count
    )
    assert (reply.output, ["response_format" in body for body in wire.bodies]) == (Count(units=3), [True, False])


async def test_each_message_is_encoded_once(shop, monkeypatch):
    encoded = []
    for name in ("encode_user_message", "encode_reply", "encode_tool_result"):
        real = getattr(OpenAIChatAdapter, name)
        monkeypatch.setattr(OpenAIChatAdapter, name, lambda *given, real=real: encoded.append(given) or real(*given))
    with StrictProvider(*(call("stock", sku=str(n)) for n in range(10)), "ok") as server:
        agent = Agent(server.model(), tools=[shop.stock])
        encoded.clear()
        await agent.run("go")
    assert len(encoded) == len(server.requests[-1]["messages"]) == 21
