"""A conversation, into a new session and out of one."""

import json

import pytest

from tests.support.shop import texts
from tierline import Agent, Context, File, Handoff, Plugin, Policy, Retry, tool
from tierline.core.limits import MAX_HISTORY
from tierline.errors import StoreError, UsageError
from tierline.testing import Scripted, StrictProvider, call

EARLIER = [{"role": "user", "content": "I am in Oslo."}, {"role": "assistant", "content": "Noted."}]
LOOKUP = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": '{"sku": "A"}'}}
WITH_CALL = [
    {"role": "user", "content": "How many?"},
    {"role": "assistant", "content": None, "tool_calls": [LOOKUP]},
    {"role": "tool", "tool_call_id": "c1", "content": "7"},
    {"role": "assistant", "content": "Seven."},
]


def fine():
    return Scripted(lambda _: "Fine.")


async def spoken(session, **options):
    return [(message.role, message.text) for message in await session.messages(**options)]


async def test_history_seeds_the_conversation_for_this_run_and_the_next():
    session = Agent(model := fine()).session()
    await session.run("Where am I?", history=EARLIER)
    await session.run("Thanks")

    assert texts(model) == ["I am in Oslo.", "Noted.", "Where am I?", "Fine.", "Thanks"]
    assert [text for _, text in await spoken(session)] == [*texts(model), "Fine."]


async def test_history_for_a_session_that_has_one_is_refused_and_cancels_nothing(shop):
    session = Agent(Scripted(call("order", sku="A")), tools=[shop.order], policy=Policy(ask=["order"])).session()
    await session.run("Order")

    with pytest.raises(UsageError, match="only seeds a new session"):
        await session.run("Again", history=EARLIER)
    assert (await session.result()).status == "waiting"


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic", "gemini", "converse"])
async def test_every_provider_accepts_a_history_as_applications_keep_it(shop, protocol):
    untidy = [
        {"role": "assistant", "content": "Welcome!"},
        {"role": "user", "content": [{"type": "text", "text": "Hello"}], "name": "clerk"},
        {"role": "assistant", "content": " "},
        *WITH_CALL,
        {"role": "user", "content": "One more thing."},
    ]
    with StrictProvider(lambda _: "Fine.", protocol=protocol) as server:
        result = await Agent(server.model(), tools=[shop.stock]).run("Go on", history=untidy)
    assert (result.output, result.error, len(server.requests)) == ("Fine.", None, 1)


@pytest.mark.parametrize(
    ("history", "problem"),
    [
        ("Hello", "must be a list"),
        (["Hello"], "Message 1"),
        ([{"role": "system", "content": "Be brief."}], "goes in instructions"),
        ([*EARLIER, {"role": "human", "content": "Hi"}], "Message 3 .*'human'"),
        ([{"role": "user", "message": "Hi"}], "has no content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
        (WITH_CALL[:2], "ends before the result"),
        (WITH_CALL[2:], "names no open call"),
        ([*WITH_CALL[:2], *EARLIER], "has to come first"),
        (EARLIER * MAX_HISTORY, "may have 10,000 messages"),
    ],
    ids=range(10),
)
async def test_a_history_that_no_model_would_take_is_refused_with_its_cause(history, problem):
    with pytest.raises(UsageError, match=problem):
        await Agent(fine()).run("Hi", history=history)


async def test_an_imported_result_counts_as_untrusted_unless_its_tool_is_known_not_to_be(shop):
    @tool(sends=True)
    def mail(to: str) -> str:
        return "Sent."

    agent = Agent(
        Scripted(lambda past: "Sent." if past[-1].text == "Sent." else call("mail", to="x@example.org")), tools=[mail]
    )

    assert [question.cause for question in (await agent.run("Go", history=WITH_CALL)).questions] == ["taint"]
    for untrusted, status in [(False, "completed"), (True, "waiting")]:
        knowing = agent.replace(tools=[mail, tool(shop.stock, untrusted=untrusted)])
        assert (await knowing.run("Go", history=WITH_CALL)).status == status


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("tools", [False, True])
async def test_messages_seed_another_session_with_the_agent_that_held_them(as_json, tools):
    billing = Agent(Scripted(lambda _: "Billing here."), name="billing")
    triage = Agent(Scripted(["One moment.", call("handoff_to_billing")]), name="triage", tools=[Handoff(billing)])
    first = triage.session()
    await first.run("My bill")
    history = await first.messages(tools=tools)

    second = triage.session()
    given = json.loads(json.dumps([message.to_dict() for message in history])) if as_json else history
    result = await second.run("And?", history=given)

    assert [message.agent for message in history if message.role == "assistant"] == ["triage", "billing"]
    assert (result.agent, result.output) == ("billing", "Billing here.")
    assert (await spoken(second, tools=tools))[:-2] == await spoken(first, tools=tools)


async def test_messages_have_calls_only_on_request_and_never_a_subagents(shop):
    sub = Agent(Scripted(call("stock", sku="A"), "Seven."), name="sub", tools=[shop.stock])
    session = Agent(Scripted(call("sub", task="Count"), "There are 7."), tools=[sub]).session()
    await session.run("How many?", files=[File(b"a,b\n1,2\n", "stock.csv")])
    await session.send("Thanks")

    assert await spoken(session) == [("user", "How many?"), ("assistant", "There are 7."), ("user", "Thanks")]
    assert (await spoken(session, tools=True))[1:3] == [("assistant", ""), ("tool", "Seven.")]
    assert [file.name for file in (await session.messages())[0].files] == ["stock.csv"]


async def test_messages_show_the_answer_that_counted_and_no_other():
    def check(answer):
        if "secret" in answer:
            raise Retry("Leave that out.")
        return answer.upper()

    session = Agent(Scripted("The secret is 7.", "Cannot say."), validators=[check]).session()
    await session.run("Tell")

    assert await spoken(session) == [("user", "Tell"), ("assistant", "CANNOT SAY.")]


async def test_messages_leave_out_what_a_plugin_refused_or_replaced():
    class Censor(Plugin):
        async def prepare_input(self, ctx, text):
            return text.replace("4111", "[card]")

        async def around_run(self, ctx, proceed):
            raise ValueError(f"Not fit to show: {len(await proceed())} characters")

    session = Agent(Scripted("Rude."), plugins=[Censor()]).session()
    await session.run("Card 4111")

    assert await spoken(session) == [("user", "Card [card]")]


async def test_messages_outlast_a_compaction():
    session = Agent(fine(), keep_last=1).session()
    for goal in "ABC":
        await session.run(goal)

    assert [text for _, text in await spoken(session)] == ["A", "Fine.", "B", "Fine.", "C", "Fine."]


async def test_values_go_in_with_a_run_and_can_be_read_after_it():
    def choose(ctx: Context) -> None:
        ctx.set("seat", f"12{ctx.get('side')}")

    session = Agent(Scripted(call("choose"), "Done."), tools=[choose]).session()
    await session.run("Choose", values={"side": "A"})

    assert (await session.values(), await session.get("meal", "none")) == ({"side": "A", "seat": "12A"}, "none")


async def test_an_erased_session_has_no_messages():
    session = Agent(fine()).session()
    await session.run("Hi", history=EARLIER)
    await session.erase(reason="The customer asked")

    with pytest.raises(StoreError, match="was erased"):
        await session.messages()


@pytest.mark.parametrize(("is_open", "holder"), [(True, "billing"), (False, "agent")])
async def test_work_is_done_on_a_handoff_and_can_refuse_it(is_open, holder):
    def assign(ctx):
        if not ctx.deps["is_open"]:
            raise Retry("Billing is closed.")
        ctx.set("desk", 4)

    model = Scripted(call("handoff_to_billing"), "Done.")
    session = Agent(model, tools=[Handoff(Agent(model, name="billing"), on_handoff=assign)]).session()
    result = await session.run("My bill", deps={"is_open": is_open})

    assert (result.agent, await session.values()) == (holder, {"desk": 4} if is_open else {})
