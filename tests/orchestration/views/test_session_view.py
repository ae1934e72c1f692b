from pydantic import BaseModel

from tests.support.long_runs import batch_agent, desk_agent
from tierline import Agent, Answer, Plugin, Policy, ToolCall, drive
from tierline import events as e
from tierline.events import MessageChanged, SessionView, ToolCallChanged
from tierline.models import Reply
from tierline.testing import Scripted, call
from tierline.tools import BoundCall, Elicitation, Tool, ToolSpec

TURN = "run1/turn1"


def shown(view):
    messages = [(message.author, message.is_root, message.text) for message in view.messages if message.text]
    calls = [(one.tool, one.arguments, one.status, one.subagent and one.subagent.name) for one in view.calls]
    return messages, calls, [(step.name, step.status) for step in view.steps], list(view.questions)


def words(*events):
    view = SessionView()
    changes = [change for event in events for change in view.apply(event)]
    return [(change.what, change.delta) for change in changes if isinstance(change, MessageChanged)]


def manager(shop):
    buyer = Agent(Scripted(call("order", sku="A", units=3), "Bought."), name="buyer", tools=[shop.order])
    return Agent(
        Scripted(call("buyer", task="Buy A"), "Done."), tools=[buyer], policy=Policy(ask=["order"]), store=":memory:"
    )


async def test_a_live_run_and_its_stored_journal_give_the_same_view(shop):
    session, live = manager(shop).session(), SessionView()
    edit = Answer(approve=True, arguments={"sku": "A", "units": 1})

    await drive(session, "Restock", on_event=live.apply, on_question=lambda question: edit)

    assert shown(live) == shown(SessionView().load(await session.events()))
    assert shown(live) == (
        [("user", True, "Restock"), ("model", False, "Bought."), ("model", True, "Done.")],
        [("buyer", {"task": "Buy A"}, "ok", None), ("order", {"sku": "A", "units": 1}, "ok", "buyer")],
        [("buyer", "ok")],
        [],
    )


async def test_cancelling_ends_every_call_subagent_and_question(shop):
    session = manager(shop).session()
    await session.run("Restock")
    await session.cancel()

    _, calls, steps, questions = shown(SessionView().load(await session.events()))

    assert ([status for _, _, status, _ in calls], steps, questions) == (
        ["cancelled"] * 2,
        [("buyer", "cancelled")],
        [],
    )


async def test_a_fork_has_the_same_open_questions_in_the_view_as_in_the_kernel(shop):
    session = manager(shop).session()
    (question,) = (await session.run("Restock")).questions
    await session.answer(question.id, Answer(approve=True, arguments={"sku": "A", "units": 1}))
    fork = await session.fork()

    view = SessionView().load(await fork.events())

    assert [asked.question for asked in view.questions.values()] == await fork.questions() == [question]
    assert view.calls[-1].arguments == {"sku": "A", "units": 3}


async def test_a_plugins_changes_to_a_call_and_to_the_answer_are_shown(shop):
    class Editor(Plugin):
        async def prepare_call(self, ctx, call):
            return ToolCall(call.name, call.arguments | {"units": 1})

        async def around_run(self, ctx, proceed):
            return (await proceed()).upper()

    agent = Agent(
        Scripted(call("order", sku="A", units=3), "Done."), tools=[shop.order], plugins=[Editor()], store=":memory:"
    )
    view = SessionView()

    changes = [change async for event in agent.stream("Order") for change in view.apply(event)]

    whats = [change.what for change in changes if isinstance(change, ToolCallChanged)]
    assert (whats, view.calls[0].arguments["units"]) == (["requested", "edited", "started", "finished"], 1)
    assert (view.messages[-1].author, view.answer) == ("plugin", "DONE.")


async def test_a_typed_answer_is_not_shown_twice_for_being_spelt_another_way():
    class Count(BaseModel):
        rows: int

    agent = Agent(Scripted('```json\n{ "rows": 3 }\n```'), output=Count, store=":memory:")

    view = SessionView().load([event async for event in agent.stream("Count")])

    assert [message.author for message in view.messages] == ["user", "model"]


def test_the_text_of_a_failed_attempt_is_taken_back():
    assert words(
        e.ModelStarted("a", seq=1, path=TURN),
        e.TextDelta("Hal", "agent", path=TURN),
        e.ModelFinished(Reply(), "Overloaded.", "rate", seq=2, path=TURN),
    ) == [("started", ""), ("text", "Hal"), ("retracted", "Hal"), ("dropped", "")]


def test_the_stored_reply_completes_what_was_streamed_and_late_text_is_ignored():
    assert words(
        e.ModelStarted("a", seq=1, path=TURN),
        e.TextDelta("Hel", "agent", path=TURN),
        finished := e.ModelFinished(Reply("Hello"), seq=2, path=TURN),
        e.TextDelta("lo", "agent", path=TURN),
        finished,
    ) == [("started", ""), ("text", "Hel"), ("text", "lo"), ("completed", "")]


def test_a_reader_that_missed_the_start_of_a_reply_gets_it_whole():
    assert words(
        e.ModelStarted("a", seq=1, path=TURN),
        e.TextDelta("lo", "agent", path=TURN),
        e.ModelFinished(Reply("Hello"), seq=2, path=TURN),
    )[2:] == [("retracted", "lo"), ("text", "Hello"), ("completed", "")]


async def test_a_view_can_begin_at_any_event_and_need_keep_nothing_that_has_ended(shop):
    session = manager(shop).session()
    await drive(session, "Restock", on_question=lambda question: Answer(approve=True))
    events = await session.events()

    views = [SessionView(keep_finished=False).load(events[start:]) for start in range(len(events))]

    assert {(view.answer, view.owner_of(f"{TURN}/call0/buyer"), *view.messages, *view.calls) for view in views} == {
        ("Done.", None)
    }


async def test_a_fork_reopens_the_approval_of_a_call_that_has_since_asked_for_itself():
    async def ask(ctx):
        return Elicitation("Sure?", {}, None)

    tool = Tool(ToolSpec("order", "", {}), lambda arguments: BoundCall(arguments, ask, resume=lambda *given: ask(None)))
    session = Agent(Scripted(call("order")), tools=[tool], policy=Policy(ask=["order"]), store=":memory:").session()
    await session.run("Order")
    await session.answer("q1", approve=True)
    await session.resume()
    fork = await session.fork()

    view = SessionView().load(await fork.events())

    assert view.questions.keys() == {question.id for question in await fork.questions()} == {"q1", "q2"}


def test_a_paused_reply_that_never_went_on_is_no_part_of_the_next_answer():
    view = SessionView().load(
        [
            e.ModelFinished(Reply("Searching", stop="pause"), seq=1, path=TURN),
            e.InputDelivered(1000, seq=2, path="run2"),
            e.ModelFinished(Reply("Seven."), seq=3, path="run2/turn1"),
            e.RunFinished("completed", "Seven.", seq=4, path="run2"),
        ]
    )

    assert [message.text for message in view.messages] == ["Searching", "Seven."]


def test_a_call_that_its_workflow_gave_up_on_ends_with_the_run():
    events = [e.ToolRequested("order", {}, seq=1, path=f"{TURN}/buy"), e.RunFinished("completed", seq=2, path="run1")]

    assert [call.status for call in SessionView().load(events).calls] == ["cancelled"]


async def test_a_background_call_stays_open_when_a_later_run_is_replaced_and_ends_with_a_cancel():
    session = desk_agent(print, store=":memory:").session()
    for goal in ("Refund", "Sell", "News?"):
        await session.run(goal)

    view = SessionView().load(await session.events())
    assert [(one.tool, one.status) for one in view.calls] == [("refund", "waiting"), ("sell", "cancelled")]
    assert (view.has_replied, view.waiting_for, view.is_in_background(view.calls[0].path)) == (True, (), True)

    await session.cancel()
    view.load(await session.events())
    assert (view.calls[0].status, view.questions, view.is_in_background(view.calls[0].path)) == ("cancelled", {}, False)


async def test_a_signal_that_came_early_is_not_waited_for():
    session = desk_agent(print, store=":memory:").session()
    await session.signal("paid:A-17", 5)
    await session.run("Sell")
    assert SessionView().load(await session.events()).waiting_for == ()

    await session.run("Sell")
    assert SessionView().load(await session.events()).waiting_for == ("paid:A-17",)


async def test_a_step_that_is_tried_again_is_the_same_call_and_its_answer_replaces_the_first():
    mended = []
    session = batch_agent(lambda: mended, store=":memory:").session()
    await session.run("Collect")
    mended.append(True)
    await session.resume(retry_failed=True)

    view = SessionView()
    changes = [change for event in await session.events() for change in view.apply(event)]

    steps = [change.what for change in changes if isinstance(change, ToolCallChanged)]
    assert steps == ["requested", "started", "finished", "reopened", "started", "finished"]
    assert [(one.status, one.value) for one in view.calls] == [("ok", "page")]
    assert [message.text for message in await session.messages()] == ["Collect", "Got the page."]


async def test_a_history_has_each_reply_once_and_a_background_result_as_the_tools_own():
    agent = desk_agent(print, store=":memory:")
    session = agent.session()
    await session.run("Refund")
    await session.resume()
    await session.run("News?")
    assert (await agent.run("News?", history=await session.messages(tools=True))).output == "Not yet."
    await session.answer("q1", approve=True)
    await session.resume()
    await session.undo()

    spoken = [message.text for message in await session.messages()]
    whole = await session.messages(tools=True)

    assert spoken == ["Refund", "It is pending.", "News?", "Not yet.", "Result: refunded"]
    (result,) = [message.text for message in whole if message.role == "tool"]
    assert (result.startswith("Status: pending"), result.endswith("\nrefunded")) == (True, True)
    assert (await agent.run("News?", history=whole)).output == "Not yet."
