import pytest
from pydantic import BaseModel

from tests.support.shop import of_type
from tierline import Agent, AskUser, Handoff, Policy, Todos, WithFiles, tool
from tierline.capabilities import tool_index
from tierline.testing import Scripted, call


def last(history):
    return history[-1].text


async def test_a_todo_list_is_a_value_that_channels_can_read():
    todos = [{"text": "Count", "status": "done"}, {"text": "Order", "status": "doing"}]
    session = Agent(
        Scripted(call("write_todos", todos=todos), last), tools=[Todos()], policy=Policy(writes="deny")
    ).session()
    assert (await session.run("go")).output == "1 of 2 done."
    assert [(event.name, event.value) for event in await of_type(session, "value.recorded")] == [("todos", todos)]


async def test_the_user_is_asked_with_options_and_may_say_something_else():
    session = Agent(
        Scripted(call("ask_user", question="Which?", options=["Red", "Blue"]), last), tools=[AskUser()]
    ).session()
    (question,) = (await session.run("go")).questions
    await session.answer(question.id, value="Green")
    assert (question.prompt, question.options, (await session.resume()).output) == ("Which?", ("Red", "Blue"), "Green")


async def test_a_handoff_passes_the_whole_conversation_for_good_under_the_first_agents_policy(shop):
    def build():
        model = Scripted("unused", call("order", sku="A"), "Ordered.", call("handoff_to_desk"))
        buyer = Agent(model, name="buyer", instructions="Buy.", tools=[shop.order, Handoff(lambda: desk)])
        script = Scripted([call("handoff_to_buyer"), call("stock", sku="A")], *["unused"] * 3, "Back at the desk.")
        desk = Agent(script, name="desk", tools=[Handoff(buyer), shop.stock], policy=Policy(ask=["order"]))
        return desk.session("s"), model

    assert (await build()[0].run("Top up A")).status == "waiting"
    session, model = build()
    await session.answer("q1", approve=True)

    assert ((await session.resume()).output, shop.lookups, shop.orders) == ("Ordered.", ["A"], [("A", 1)])
    request = model.requests[0]
    assert (request.instructions, request.messages[0].text) == ("Buy.", "Top up A")
    assert [spec.name for spec in request.tools] == ["order", "handoff_to_desk"]
    assert (await build()[0].run("Something else")).output == "Back at the desk."


async def test_of_two_handoffs_in_one_turn_the_first_counts_and_the_answer_keeps_its_type():
    class Answer(BaseModel):
        by: str

    others = [Agent(Scripted("unused", f'{{"by": "{name}"}}'), name=name) for name in "ab"]
    model = Scripted([call("handoff_to_a"), call("handoff_to_b")])
    assert (await Agent(model, tools=[Handoff(*others)], output=Answer).run("go")).output == Answer(by="a")


async def test_a_tool_can_show_the_model_an_image():
    png = b"\x89PNG\r\n\x1a\n"
    model = Scripted(call("chart"), "Seen.")
    await Agent(model, tools=[tool(lambda: WithFiles("A chart.", [png]), name="chart")]).run("go")
    result = model.requests[-1].messages[-1]
    assert (result.text, [file.data for file in result.files]) == ("A chart.", [png])


@pytest.fixture
def many(monkeypatch, shop):
    monkeypatch.setattr(tool_index, "default_embedder", lambda: None)
    return [
        *(tool(lambda: "ran", name=f"filler{n}", description=f"Does job{n}.") for n in range(40)),
        shop.order,
        Todos(),
    ]


async def test_past_the_threshold_a_model_sees_the_meta_tools_and_what_it_has_found_also_after_a_resume(many, shop):
    def session(model):
        return Agent(model, tools=many, policy=Policy(ask=["order"])).session("s")

    turns = (call("search_tools", query="order more"), call("order", sku="A"), call("filler7"), last)
    await session(before := Scripted(*turns)).run("go")
    await session(Scripted()).answer("q1", approve=True)
    result = await session(after := Scripted(*turns)).resume()

    seen = [[spec.name for spec in request.tools] for request in (*before.requests, after.requests[0])]
    assert seen == [["write_todos", "search_tools"], *[["write_todos", "search_tools", "order"]] * 2]
    assert (shop.orders, result.output) == ([("A", 1)], "ran")


@pytest.mark.parametrize(("dropped", "options"), [(1, {}), (0, {"search_past": None})])
async def test_up_to_the_threshold_or_with_none_every_tool_is_shown(many, dropped, options):
    await Agent(model := Scripted("Hi."), tools=many[dropped:], **options).run("go")
    assert len(model.requests[0].tools) == len(many) - dropped


async def test_agents_of_a_handoff_cannot_share_a_name():
    with pytest.raises(ValueError, match="Two agents of a handoff"):
        await Agent(Scripted(), tools=[Handoff(Agent(Scripted()))]).run("go")
