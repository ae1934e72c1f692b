"""An agent behaves alike over every protocol, and sends nothing that a hosted provider would refuse."""

import json
from itertools import pairwise, product

import pytest
from pydantic import BaseModel, Field

from tests.support import strict_requests
from tests.support.strict_requests import PDF, PNG
from tierline import Agent, ModelError, Policy, tool
from tierline.core.messages import Reply, ToolCall, ToolMessage, Usage
from tierline.testing import StrictProvider, call
from tierline.testing.strict.reasoning import MockReasoningState

pytestmark = pytest.mark.slow

PROTOCOLS = [*strict_requests.PROTOCOLS, "converse"]
HISTORY = {"responses": "input", "gemini": "contents"}
SCRIPT = (
    Reply("Let me look.", "Count both first.", (call("stock", sku="Ä-17"), call("stock", sku="B-2"), call("audit"))),
    Reply("", "One of them is low.", (call("order", sku="B-2", units=3),)),
    call("stock", sku="B-2"),
    Reply("Ordered three.", "That is all."),
    Reply("You are welcome.", "Be polite."),
)


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@tool(effect="read")
def audit() -> str:
    """Check the books."""
    raise RuntimeError("The books are closed")


def buyer(model, shop, **options):
    return Agent(model, instructions="Be brief.", tools=[shop.stock, shop.order, audit], **options)


def watched(*turns, protocol):
    """A server, and the history of each request as it understood it."""
    seen = []

    def brain(history):
        seen.append(history)
        return turns[sum(isinstance(message, Reply) for message in history)]

    return StrictProvider(brain, protocol=protocol), seen


def replies(history):
    return [message for message in history if isinstance(message, Reply)]


def outline(history):
    """A history without its ids, which each protocol has its own rules for."""

    def line(message):
        if isinstance(message, Reply):
            return message.text, [(made.name, made.arguments) for made in message.tool_calls]
        if isinstance(message, ToolMessage):
            return message.name, "failed" if message.failed else message.text
        return message.text

    return [line(message) for message in history]


OUTLINE = [
    "Top up",
    ("Let me look.", [("stock", {"sku": "Ä-17"}), ("stock", {"sku": "B-2"}), ("audit", {})]),
    ("stock", "7"),
    ("stock", "7"),
    ("audit", "failed"),
    ("", [("order", {"sku": "B-2", "units": 3})]),
    ("order", "ordered 3 of B-2"),
    ("", [("stock", {"sku": "B-2"})]),
    ("stock", "7"),
]


def assert_each_extends_the_last(server, protocol):
    """Down to the order of keys. Only the mark of where the cache ends may move."""

    def unmarked(pairs):
        return {name: value for name, value in pairs if name != "cache_control"}

    bodies = [json.loads(json.dumps(body), object_pairs_hook=unmarked) for body in server.requests]
    key = HISTORY.get(protocol, "messages")
    for earlier, later in pairwise(bodies):
        assert json.dumps(later | {key: later[key][: len(earlier[key])]}) == json.dumps(earlier)


async def approve(agent):
    session = agent.session("s")
    (question,) = await session.questions()
    await session.answer(question.id, approve=True)
    return await session.resume()


async def test_a_conversation_keeps_its_reasoning_its_parallel_calls_and_a_failure(protocol, shop):
    server, seen = watched(*SCRIPT, protocol=protocol)
    with server:
        agent = buyer(server.model(), shop)
        outputs = [(await agent.run(goal, session="s")).output for goal in ("Top up", "Thanks")]

    assert (server.rejections, outputs, shop.orders) == ([], ["Ordered three.", "You are welcome."], [("B-2", 3)])
    assert outline(seen[-1]) == [*OUTLINE, ("Ordered three.", []), "Thanks"]
    assert [reply.reasoning for reply in replies(seen[3])] == ["Count both first.", "One of them is low.", ""]
    assert "The books are closed" in seen[-1][4].text
    assert_each_extends_the_last(server, protocol)


async def test_a_pause_for_approval_and_a_new_agent_change_nothing_that_is_sent(protocol, shop, tmp_path):
    def agent():
        return buyer(server.model(), shop, policy=Policy(ask=["order"]), store=tmp_path / "s.db")

    server, seen = watched(*SCRIPT, protocol=protocol)
    with server:
        assert ((await agent().run("Top up", session="s")).status, shop.orders) == ("waiting", [])
        result = await approve(agent())

    assert (server.rejections, result.output, shop.orders) == ([], "Ordered three.", [("B-2", 3)])
    assert outline(seen[-1]) == OUTLINE
    assert [reply.reasoning for reply in replies(seen[-1])] == ["Count both first.", "One of them is low.", ""]
    assert_each_extends_the_last(server, protocol)


async def test_text_and_reasoning_stream_apart_and_in_pieces(protocol):
    text, thought = "Seven units are on the shelf.", "The user wants a number."
    with StrictProvider(Reply(text, thought), protocol=protocol) as server:
        events = [event async for event in Agent(server.model()).stream("How many?")]

    for type, whole in [("text.delta", text), ("reasoning.delta", thought)]:
        pieces = [event.text for event in events if event.type == type]
        assert ("".join(pieces), len(pieces) > 1) == (whole, True)


@pytest.mark.parametrize(("first", "second"), list(product(PROTOCOLS, repeat=2)))
async def test_another_model_takes_over_half_way_and_gets_no_reasoning_but_its_own(first, second, shop, tmp_path):
    def agent(model):
        return buyer(model, shop, policy=Policy(ask=["order"]), store=tmp_path / "s.db")

    script = (*SCRIPT[:2], Reply("", "Count again.", (SCRIPT[2],)), *SCRIPT[3:])
    (one, seen_by_one), (other, seen_by_other) = watched(*script, protocol=first), watched(*script, protocol=second)
    with one, other:
        models = one.model(name="one"), other.model(name="other")
        await agent(models[0]).run("Top up", session="s")
        taken_over = await approve(agent(models[1]))
        taken_back = await agent(models[0]).run("Thanks", session="s")

    assert (one.rejections, other.rejections) == ([], [])
    assert (taken_over.output, taken_back.output) == ("Ordered three.", "You are welcome.")
    assert (outline(seen_by_other[-1]), outline(seen_by_one[-1])[:-2]) == (OUTLINE, OUTLINE)
    assert [reply.reasoning for reply in replies(seen_by_other[-1])] == ["", "", "Count again."]
    for author, turns, reader in [(models[0], script[:2], other), (models[1], script[2:4], one)]:
        private = [
            form for turn in turns for form in (turn.reasoning, MockReasoningState(author.name).seal(turn.reasoning))
        ]
        assert [form for form in private if form in json.dumps(reader.requests)] == []
    assert second == "chat" or MockReasoningState(models[1].name).seal("Count again.") in json.dumps(other.requests)
    assert_each_extends_the_last(other, second)


@pytest.mark.parametrize(
    ("origin", "rounds"),
    [
        ("chat", [["search_web:1"], ["search_web:1"]]),
        ("chat", [["functions.Read:0", "functions.Read.0", "functions_Read_0"]]),
        ("chat", [["call_0", "call_1"], ["call_0", "call_1"]]),
        ("responses", [["c" * 63 + "1", "c" * 63 + "2"]]),
        ("anthropic", [["toolu_" + "x" * 70]]),
        ("gemini", [["", ""], [""]]),
    ],
    ids=["repeated", "alike", "legal and repeated", "long", "longer", "missing"],
)
async def test_odd_ids_go_back_as_they_came_and_survive_a_switch(protocol, origin, rounds, shop, tmp_path):
    turns = [[ToolCall("stock", {"sku": f"{n}-{m}"}, id) for m, id in enumerate(ids)] for n, ids in enumerate(rounds)]
    script = (*turns, "Seven each.", call("stock", sku="Z"), "Seven too.")
    (one, seen), other = watched(*script, protocol=origin), StrictProvider(*script, protocol=protocol)
    with one, other:
        await buyer(one.model(name="one"), shop, store=tmp_path / "s.db").run("Count", session="s")
        result = await buyer(other.model(name="other"), shop, store=tmp_path / "s.db").run("And Z?", session="s")

    assert (one.rejections, other.rejections, result.output) == ([], [], "Seven too.")
    assert shop.lookups == [*(made.arguments["sku"] for turn in turns for made in turn), "Z"]
    if origin != "gemini":
        assert [[made.id for made in reply.tool_calls] for reply in replies(seen[-1])] == rounds
    assert_each_extends_the_last(other, protocol)


@pytest.mark.parametrize("name", ['fetch report" />', "1st", "größe", "x" * 200], ids=lambda name: name[:12])
async def test_an_invented_name_is_answered_with_an_error_and_goes_back_legal(protocol, name, shop):
    server, seen = watched(Reply("", "Try this.", (call(name),)), "Sorry.", protocol=protocol)
    with server:
        result = await buyer(server.model(), shop).run("go")
    assert (server.rejections, result.output, seen[-1][-1].failed) == ([], "Sorry.", True)


@pytest.mark.parametrize(
    "useless",
    [Reply(), Reply(" \n"), Reply(reasoning="Hmm."), Reply(reasoning="Hmm, so", stop="length")],
    ids=["nothing", "blank", "only reasoning", "cut while reasoning"],
)
async def test_an_empty_reply_is_asked_for_again_and_never_sent_back(protocol, useless, shop):
    turns = iter([call("stock", sku="A"), useless, "Seven."])
    with StrictProvider(lambda history: next(turns), protocol=protocol) as server:
        result = await buyer(server.model(), shop).run("go")
    assert (server.rejections, result.output, result.steps) == ([], "Seven.", 3)


async def test_blank_text_beside_a_call_is_no_empty_turn(protocol, shop):
    with StrictProvider(Reply("\n\n", "Count.", (call("stock", sku="A"),)), "Seven.", protocol=protocol) as server:
        result = await buyer(server.model(), shop).run("go")
    assert (server.rejections, result.output) == ([], "Seven.")


async def test_a_cut_reply_is_not_taken_for_an_answer(protocol):
    turns = iter([Reply("The first half of", stop="length"), "All of it."])
    with StrictProvider(lambda history: next(turns), protocol=protocol) as server:
        result = await Agent(server.model()).run("go")
    assert (server.rejections, result.output) == ([], "All of it.")


async def test_input_includes_the_cache_and_output_includes_reasoning(protocol, shop):
    written = 0 if protocol == "gemini" else 10  # Gemini does not report writes.
    each = Usage(100, 40, cache_read_tokens=60, cache_write_tokens=written, reasoning_tokens=25)
    script = Reply("", "Count.", (call("stock", sku="A"),), each), Reply("Seven.", usage=each)
    with StrictProvider(*script, protocol=protocol) as server:
        result = await buyer(server.model(), shop).run("go")
    reasoning = 0 if protocol == "converse" else 50  # Converse does not count it apart.
    assert result.usage == Usage(200, 80, None, 120, 2 * written, reasoning)


class Line(BaseModel):
    sku: str = Field(min_length=1)
    units: int = Field(default=1, ge=1)


class Order(BaseModel):
    first: Line = Field(description="The most urgent.")
    rest: list[Line] = []
    note: str | None = None


class Tally(BaseModel):
    units: dict[str, int]


class Count(BaseModel):
    units: int


ANSWERS = [
    (Count, '{"units": 7}', Count(units=7)),
    (Order, '{"first": {"sku": "A"}}', Order(first=Line(sku="A"))),
    (Tally, '{"units": {"A": 7}}', Tally(units={"A": 7})),
    (list[int], "[7]", [7]),
]


@pytest.mark.parametrize(("shape", "answer", "value"), ANSWERS, ids=["flat", "nested", "open", "list"])
async def test_a_typed_answer_comes_alone_and_after_tools(protocol, shape, answer, value, shop):
    with StrictProvider(answer, protocol=protocol) as server:
        alone = await server.model().complete("Count", output=shape)
    with StrictProvider(call("stock", sku="A"), "Seven, I think.", answer, protocol=protocol) as server:
        result = await buyer(server.model(), shop, output=shape).run("Count")
    assert (server.rejections, alone.output, result.output, shop.lookups) == ([], value, value, ["A"])


async def test_a_chat_server_is_not_held_to_a_schema_while_it_may_call_tools(shop):
    with StrictProvider(call("stock", sku="A"), '{"units": 7}') as server:
        await buyer(server.model(), shop, output=Count).run("Count")
    assert ["response_format" in body for body in server.requests] == [False, False]


async def test_an_image_and_a_pdf_arrive_whole_also_after_a_resume(protocol, shop, tmp_path):
    def agent():
        return buyer(server.model(), shop, policy=Policy(ask=["order"]), store=tmp_path / "s.db")

    (tmp_path / "list.pdf").write_bytes(PDF)
    server, seen = watched(call("order", sku="A"), "Ordered.", protocol=protocol)
    with server:
        await agent().run("Order these", session="s", files=[PNG, tmp_path / "list.pdf"])
        (tmp_path / "list.pdf").unlink()
        result = await approve(agent())

    assert (server.rejections, result.output) == ([], "Ordered.")
    sent = [(history[0].text, [(file.media_type, file.data) for file in history[0].files]) for history in seen]
    text = '[The files above, in order: one with no name, "list.pdf"]\n\nOrder these'
    assert sent == [(text, [("image/png", PNG), ("application/pdf", PDF)])] * 2
    assert_each_extends_the_last(server, protocol)


@pytest.mark.parametrize("kind", ["auth", "quota", "rate", "transport", "overflow", "refusal", "request"])
async def test_a_failure_has_the_same_kind_everywhere(protocol, kind):
    server = StrictProvider(ModelError("Not this one", kind=kind), protocol=protocol)
    with server, pytest.raises(ModelError) as caught:
        await server.model().complete("go")
    assert (caught.value.kind, server.rejections) == (kind, [])
    assert kind == "refusal" or "Not this one" in str(caught.value)


async def test_the_wait_that_a_server_asks_for_is_read(protocol):
    server = StrictProvider(ModelError("Slow down", kind="rate", retry_after=34), protocol=protocol)
    with server, pytest.raises(ModelError) as caught:
        await server.model().complete("go")
    assert caught.value.retry_after == 34


@pytest.mark.parametrize(("kind", "status", "requests"), [("rate", "completed", 2), ("quota", "failed", 1)])
async def test_only_a_failure_that_may_pass_is_tried_again(protocol, kind, status, requests):
    turns = iter([ModelError("Not now", kind=kind, retry_after=0), "Now."])
    with StrictProvider(lambda history: next(turns), protocol=protocol) as server:
        result = await Agent(server.model(retries=2)).run("go")
    assert (result.status, result.steps, server.requests) == (status, requests, server.requests[:1] * requests)
