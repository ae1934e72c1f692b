import asyncio
from dataclasses import dataclass

import pytest

from tests.support.wire import DONE, delta, fragment, refuses, says
from tierline import Agent, ModelError
from tierline.foundation.files import attachments
from tierline.testing import Scripted, StrictProvider, call

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


@dataclass
class Order:
    sku: str
    units: int = 1


def stock(sku: str) -> int:
    """Count the units on hand."""


def said(body):
    return [(message["role"], message["content"]) for message in body["messages"]]


async def test_a_stream_ends_with_the_whole_reply(wire):
    model = wire([delta(content="No")], [delta(reasoning="Hm"), delta(content="H"), *says("i")], retries=1)
    *live, last = [event async for event in model.stream("go")]
    assert [getattr(event, "text", "<reset>") for event in live] == ["No", "<reset>", "Hm", "H", "i"]
    assert (last.result.text, last.result.reasoning, last.result.model) == ("Hi", "Hm", "openai-chat:m")


async def test_a_chat_remembers_what_succeeded_and_nothing_else(wire):
    model = wire(says("One."), refuses(500), [delta(content="Le"), None], says(" "), says("Two."))
    chat = model.chat(
        instructions="Be brief.", history=[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    )
    await chat.send("First")
    with pytest.raises(ModelError):
        await chat.send("Fails")
    async for _ in chat.stream("Left"):
        break
    await chat.send("Gets no answer")
    await model.chat(instructions="Be brief.", history=chat.messages).send("Second")

    assert said(wire.bodies[-1]) == [
        *[("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "First"), ("assistant", "One.")],
        *[("user", "Gets no answer"), ("user", "Second")],
    ]


async def test_a_chat_goes_on_from_a_sessions_messages_and_from_calls_that_await_their_results():
    session = Agent(Scripted("Yes?")).session()
    await session.run("Hi")
    with StrictProvider("Yes?", call("stock"), "Seven.") as server:
        first = server.model().chat(history=await session.messages(), tools=[{"name": "stock"}])
        await first.send("How many?")
        second = server.model().chat(history=[{"role": "user", "content": "Hi"}, *first.messages[1:]])
        assert (await second.send(results=[7])).output == "Seven."


async def test_a_chat_takes_one_exchange_at_a_time(wire):
    chat = wire(says("One.")).chat()
    first, second = await asyncio.gather(chat.send("a"), chat.send("b"), return_exceptions=True)
    assert (first.text, "still waiting" in str(second)) == ("One.", True)


async def test_tools_come_first_and_the_typed_answer_after_them(wire):
    chat = wire([fragment({"sku": "A"}, "stock", id="a"), DONE], says('{"sku": "A", "units": 43}')).chat(tools=[stock])
    first = await chat.send("Top up A", output=Order)
    with pytest.raises(ValueError, match="made 1 calls"):
        await chat.send("Well?")
    second = await chat.send(results=[7], output=Order)

    assert (first.output, first.tool_calls[0].arguments, second.output) == (None, {"sku": "A"}, Order("A", 43))
    assert (said(wire.bodies[1])[-1], ["response_format" in body for body in wire.bodies]) == (
        ("tool", "7"),
        [False] * 2,
    )


async def test_an_answer_that_does_not_fit_is_corrected_twice_at_most(wire):
    model = wire(says("Sure!"), says('{"sku": 1}'), says('```json\n{"sku": "A"}\n```'), *[says("No.")] * 3)
    reply = await model.complete("go", output=Order)
    assert (reply.output, reply.usage.output_tokens) == (Order("A"), 3)
    assert "sku: Input should be a valid string" in said(wire.bodies[2])[-1][1]
    with pytest.raises(ModelError, match="no usable answer in 3 tries"):
        await model.complete("go", output=Order)


@pytest.mark.parametrize(
    ("shape", "answer", "native"),
    [(Order, '{"sku": "A"}', True), (dict[str, int], "{}", False), (list[int], "[]", False)],
)
async def test_a_schema_is_enforced_by_the_server_only_if_that_refuses_no_good_answer(wire, shape, answer, native):
    await wire(says(answer)).complete("go", output=shape)
    assert ("response_format" in wire.bodies[0]) == native


async def test_a_file_is_known_by_its_content_and_not_by_its_name(wire, tmp_path):
    (tmp_path / "chart.jpg").write_bytes(PNG)
    await wire(says("A chart.")).complete("What?", files=[tmp_path / "chart.jpg", b"%PDF-1.4"])
    image, document, _ = wire.bodies[0]["messages"][0]["content"]
    assert (image["image_url"]["url"][:22], document["file"]["filename"]) == ("data:image/png;base64,", "file2.pdf")


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ("a.png", "must be a list"),
        (["nowhere.png"], "cannot be read"),
        ([b"text"], "not a PNG"),
        ([PNG] * 21, "20 files"),
        ([PNG] * 4, "MB"),
    ],
)
async def test_files_that_cannot_be_sent_are_refused_before_any_request(wire, monkeypatch, files, complaint):
    monkeypatch.setattr(attachments, "MAX_FILE_BYTES", 100)
    with pytest.raises(ValueError, match=complaint):
        await wire().complete("What?", files=files)
