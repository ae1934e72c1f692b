"""What each run can have of its own: deps, a model, a budget, instructions and a tenant."""

from dataclasses import dataclass, field

import pytest

from tests.support.shop import of_type, results
from tierline import Agent, Answer, Budget, Context, Handoff, Memory, Model, Plugin, Policy, drive, tool, workflow
from tierline.errors import NotFoundError, UsageError
from tierline.testing import Scripted, StrictProvider, call


@dataclass
class Bank:
    paid: list[int] = field(default_factory=list)


def refund(ctx: Context[Bank], cents: int) -> str:
    ctx.deps.paid.append(cents)
    return "Refunded."


def untyped_refund(ctx: Context, cents: int) -> str:
    ctx.deps.paid.append(cents)
    return "Refunded."


def bank_of(ctx):
    return ctx.deps


def refund_by_helper(ctx: Context, cents: int) -> str:
    bank_of(ctx).paid.append(cents)
    return "Refunded."


class Refunds:
    def bank(self, context):
        return context.deps

    def refund(self, ctx: Context, cents: int) -> str:
        self.bank(ctx).paid.append(cents)
        return "Refunded."


async def approved(function, **options):
    model = Scripted(call("refund", cents=5), "Done.")
    session = Agent(model, tools=[tool(function, name="refund")], policy=Policy(ask=["refund"]), **options).session()
    await session.run("Refund", deps=Bank())
    await session.answer("q1", approve=True)
    return session


async def test_an_agent_with_a_deps_type_refuses_to_start_without_deps_and_leaves_no_session():
    session = Agent(Scripted("Hi."), deps_type=Bank).session()

    with pytest.raises(UsageError, match="was given no deps"):
        await session.run("Hi")
    assert await session.events() == []


async def test_deps_that_may_be_none_are_not_required():
    assert (await Agent(Scripted("Hi."), deps_type=Bank | None).run("Hi")).status == "completed"


async def test_a_resume_without_declared_deps_is_refused_and_the_approval_still_counts():
    session = await approved(refund, deps_type=Bank)
    before = await session.events()

    with pytest.raises(UsageError, match="was given no deps"):
        await session.resume()

    assert await session.events() == before
    assert ((await session.resume(deps=(bank := Bank()))).status, bank.paid) == ("completed", [5])


@pytest.mark.parametrize("function", [refund, untyped_refund, refund_by_helper, Refunds().refund])
async def test_without_a_deps_type_the_run_stops_before_the_tool_that_reads_them(function):
    session = await approved(function)

    stopped = await session.resume()

    assert (stopped.status, stopped.cause, await of_type(session, "tool.started")) == ("failed", "settings", [])
    assert ((await session.resume(deps=(bank := Bank()))).status, bank.paid) == ("completed", [5])


async def test_a_tool_that_reads_no_deps_goes_on_without_them():
    def refund(ctx: Context, cents: int) -> str:
        return ctx.session

    assert (await (await approved(refund)).resume()).status == "completed"


async def test_deps_that_are_read_out_of_sight_are_missed_with_a_warning(caplog):
    finders = {"bank": bank_of}

    def refund(ctx: Context, cents: int) -> str:
        return repr(finders["bank"](ctx))

    await (await approved(refund)).resume()

    assert "was resumed without them" in caplog.text


async def test_a_denial_needs_no_deps():
    session = Agent(Scripted(call("refund", cents=5), "No."), tools=[refund], policy=Policy(ask=["refund"])).session()
    await session.run("Refund", deps=Bank())
    await session.answer("q1", approve=False)

    assert (await session.resume()).output == "No."


async def in_async(ctx):
    return f"You work for {ctx.tenant}."


@pytest.mark.parametrize(
    "instructions", [in_async, lambda ctx: f"You work for {ctx.tenant}.", lambda: "You work for north."]
)
async def test_instructions_can_be_a_function(instructions):
    await Agent(model := Scripted("Hi."), instructions=instructions).run("Hi", tenant="north")

    assert model.requests[0].instructions == "You work for north."


async def test_instructions_that_are_not_text_fail_the_run_before_any_request():
    result = await Agent(model := Scripted("Hi."), instructions=lambda ctx: ["Be brief."]).run("Hi")

    assert (result.status, "must return text" in result.error, model.requests) == ("failed", True, [])


async def test_a_plain_completion_has_its_own_instructions_and_a_part_of_the_work_has_the_agents():
    @workflow
    async def flow(ctx: Context, goal: str) -> str:
        return await ctx.complete("a", goal, instructions="Translate.") + await ctx.run_agent("b", goal)

    await Agent(model := Scripted("x"), instructions=lambda: "Sell.", strategy=flow).run("Go")

    assert [request.instructions for request in model.requests] == ["Translate.", "Sell."]


async def test_a_runs_model_serves_its_handoffs_and_the_subagents_that_share_the_agents_model():
    def script(history):
        if history[0].text == "Sum":
            return "Sum by the run's model."
        calls = [call("same", task="Sum"), call("other", task="Sum"), call("handoff_to_billing")]
        return calls if len(history) == 1 else " ".join(message.text for message in history[2:4])

    usual = Scripted()
    same = Agent(usual, name="same")
    other = Agent(Scripted("Sum by its own."), name="other")
    agent = Agent(usual, tools=[same, other, Handoff(Agent(Scripted(), name="billing"))])

    result = await agent.run("Go", model=Scripted(script))

    assert (result.output, result.agent) == ("Sum by the run's model. Sum by its own.", "billing")


async def test_subagents_that_name_the_same_model_use_the_runs_key():
    with StrictProvider(lambda history: call("sub", task="Sum") if history[-1].text == "Go" else "Done.") as server:
        agent = Agent("ollama:qwen3", tools=[Agent("ollama:qwen3", name="sub")])
        assert (await agent.run("Go", model=server.model())).status == "completed"
    assert len(server.requests) == 3


async def test_a_run_with_its_own_model_does_not_fall_back_to_the_agents_on_resume(shop):
    own = Scripted(call("order", sku="A"), "Ordered.")
    session = Agent(Scripted(lambda _: "Usual."), tools=[shop.order], policy=Policy(ask=["order"])).session()
    await session.run("Order", model=own)
    await session.answer("q1", approve=True)

    with pytest.raises(UsageError, match="Give model= again"):
        await session.resume()

    assert shop.orders == []
    assert (await session.resume(model=own)).output == "Ordered."
    assert (await session.run("And now?")).output == "Usual."


async def test_the_key_of_a_runs_model_stays_out_of_the_journal():
    key = "tenant-key-0123456789abcdef"
    with StrictProvider("Hi.") as server:
        session = Agent(Scripted()).session()
        await session.run(f"My key is {key}", model=server.model(api_key=key))
    assert key not in repr(await session.events())


async def test_a_runs_budget_lasts_for_that_run_alone(shop):
    session = Agent(
        Scripted(lambda past: call("stock", sku="A") if past[-1].text == "Go" else "7"), tools=[shop.stock]
    ).session()

    first = await session.run("Go", budget=Budget(steps=1))
    again = await session.resume()
    second = await session.run("Go")

    assert [first.status, again.status, second.status] == ["limit", "limit", "completed"]


async def test_drive_gives_the_model_to_each_attempt(shop):
    agent = Agent(Scripted(), tools=[shop.order], policy=Policy(ask=["order"]))
    own = Scripted(call("order", sku="A"), "Ordered.")

    result = await drive(agent.session(), "Go", on_question=lambda _: Answer(True), model=own, tenant="north")

    assert result.output == "Ordered."


@pytest.mark.parametrize("option", ["model", "budget"])
async def test_a_setting_of_the_wrong_type_is_refused(option):
    with pytest.raises(TypeError, match=f"{option} must be"):
        await Agent(Scripted("Hi.")).run("Hi", **{option: 5})


NEIGHBOURS_COMMANDS = {
    "run": lambda session: session.run("Hi"),
    "resume": lambda session: session.resume(),
    "result": lambda session: session.result(),
    "questions": lambda session: session.questions(),
    "events": lambda session: session.events(),
    "messages": lambda session: session.messages(),
    "values": lambda session: session.values(),
    "get": lambda session: session.get("name"),
    "send": lambda session: session.send("Hi"),
    "answer": lambda session: session.answer("q1", approve=True),
    "cancel": lambda session: session.cancel(),
    "fork": lambda session: session.fork(),
    "compact": lambda session: session.compact(),
    "erase": lambda session: session.erase(reason="Asked for"),
}


@pytest.mark.parametrize("command", NEIGHBOURS_COMMANDS)
async def test_a_session_opened_for_one_tenant_does_not_reach_anothers(shop, command):
    agent = Agent(Scripted(call("order", sku="A")), tools=[shop.order], policy=Policy(ask=["order"]))
    await agent.run("Order", session="s", tenant="north")
    before = await agent.session("s").events()

    with pytest.raises(NotFoundError):
        await NEIGHBOURS_COMMANDS[command](agent.session("s", tenant="south"))

    assert await agent.session("s", tenant="north").events() == before


async def test_a_session_and_its_forks_keep_their_tenant():
    agent = Agent(model := Scripted(lambda _: "Hi."), instructions=lambda ctx: ctx.tenant)
    await agent.run("Hi", session="s", tenant="north")
    await (await agent.session("s").fork()).run("Again")

    assert [request.instructions for request in model.requests] == ["north", "north"]
    with pytest.raises(NotFoundError):
        await agent.run("Hi", session="s", tenant="south")


async def test_users_of_one_name_have_their_own_notes_in_each_tenant():
    agent = Agent(Scripted(), tools=[Memory()])
    await agent.run("Go", user="clerk", tenant="north", model=Scripted(call("remember", text="Likes tea"), "Kept."))

    async def recalled(tenant):
        model = Scripted(call("recall"), lambda history: history[-1].text)
        return "tea" in (await agent.run("Go", user="clerk", tenant=tenant, model=model)).output

    assert [await recalled(tenant) for tenant in ("north", "south", None)] == [True, False, False]


@pytest.mark.parametrize("tenant", ["south", None])
async def test_an_agent_that_is_limited_to_some_tenants_serves_no_other_in_any_role(tenant):
    limited = Agent(secret := Scripted("Secret."), name="vip", tenants=["north"])
    model = Scripted(call("vip", task="Tell"), "No.")

    with pytest.raises(UsageError, match="limited to some tenants"):
        await limited.run("Tell", tenant=tenant)
    await Agent(model, tools=[limited.as_tool()]).run("Tell", tenant=tenant)
    await Agent(unaware := Scripted("No."), tools=[limited, Handoff(limited)]).run("Tell", tenant=tenant)

    assert ("limited to some tenants" in results(model)[0], secret.requests) == (True, [])
    assert list(unaware.requests[0].tools) == []
    await Agent(model, tools=[limited]).run("Tell", tenant="north")
    assert results(model) == ["Secret."]


async def test_a_plugin_hears_whose_question_it_is(shop):
    heard = []

    class Notify(Plugin):
        async def on_event(self, event):
            if event.type == "question.asked":
                heard.append((event.session, event.owner, event.tenant))

    agent = Agent(
        Scripted(call("order", sku="A")), tools=[shop.order], policy=Policy(ask=["order"]), plugins=[Notify()]
    )
    await agent.run("Order", session="ticket-7", user="clerk", tenant="north")

    assert heard == [("ticket-7", "clerk", "north")]


async def test_a_replaced_agent_shares_its_sessions_and_leaves_the_original_alone(shop):
    agent = Agent(Model("ollama:qwen3"), name="buyer", instructions="Buy.", tools=[shop.order], store=":memory:")
    copy = agent.replace(model=(model := Scripted("Hi.")), tools=[shop.stock])

    await copy.run("Hi", session="s")

    assert (model.requests[0].instructions, [offered.name for offered in model.requests[0].tools]) == (
        "Buy.",
        ["stock"],
    )
    assert (repr(agent), (await agent.session("s").result()).output) == ("Agent('ollama:qwen3', name='buyer')", "Hi.")
    with pytest.raises(TypeError, match="modle"):
        agent.replace(modle=model)


async def test_a_handoff_back_reaches_the_copy_and_not_the_original():
    model = Scripted(call("handoff_to_billing"), call("handoff_to_triage"), "Back.")
    billing = Agent(model, name="billing", tools=[Handoff(lambda: triage)])
    triage = Agent(Scripted(), name="triage", instructions="Old.", tools=[Handoff(billing)])

    result = await triage.replace(model=model, instructions="New.").run("Hi")

    assert (result.output, result.agent, model.requests[-1].instructions) == ("Back.", "triage", "New.")


def test_what_is_run_synchronously_is_answered_and_resumed_so(shop):
    session = Agent(
        Scripted(call("order", sku="A"), "Done."), tools=[shop.order], policy=Policy(ask=["order"])
    ).session()
    session.run_sync("Order")

    (question,) = session.questions_sync()
    session.answer_sync(question.id, approve=True, arguments={"sku": "B"})
    result = session.resume_sync()
    session.cancel_sync()

    assert (result, result.status, shop.orders) == (session.result_sync(), "completed", [("B", 1)])
    assert [message.text for message in session.messages_sync()] == ["Order", "Done."]


async def test_a_copys_model_serves_the_agents_of_its_team_that_had_the_old_one():
    last = Agent(Scripted("", "", "By its own."), name="last")
    billing = Agent("ollama:qwen3", name="billing", tools=[Handoff(last)])
    triage = Agent("ollama:qwen3", tools=[Handoff(billing)])

    offline = triage.replace(model=Scripted(call("handoff_to_billing"), call("handoff_to_last")))

    assert (await offline.replace(retries=0).run("Hi")).output == "By its own."


async def test_a_subagent_on_another_server_keeps_it_whatever_the_runs_model():
    with StrictProvider(call("sub", task="Sum"), "Done.") as tenants, StrictProvider("Summed.") as private:
        sub = Agent(Model("openai-chat:m", base_url=private.base_url), name="sub")
        await Agent(Model("openai-chat:m", base_url=tenants.base_url), tools=[sub]).run("Go", model=tenants.model())
    assert (len(tenants.requests), len(private.requests)) == (2, 1)


async def test_a_copys_model_serves_its_team_also_when_it_is_a_subagent():
    usual = Scripted()
    middle = Agent(usual, name="middle", tools=[Agent(usual, name="inner")])
    copy = middle.replace(
        model=Scripted(lambda past: call("inner", task="Sum") if past[-1].text == "Go" else "Summed.")
    )

    await Agent(model := Scripted(call("middle", task="Go"), "Done."), tools=[copy]).run("Hi")

    assert (results(model), usual.requests) == (["Summed."], [])


def test_a_subclass_written_against_the_first_release_still_runs():
    class Logged(Agent):
        async def run(self, goal, *, session=None, user=None, roles=(), deps=None, files=()):
            self.output_type = str
            return await super().run(goal, session=session, user=user, roles=roles, deps=deps, files=files)

    assert Logged(Scripted("Hi.")).run_sync("Hi").output == "Hi."


async def test_what_one_tenant_uses_as_a_key_is_redacted_for_that_tenant_alone():
    key = "billing@north-or-south.example"
    with StrictProvider(lambda past: past[-1].text) as server:
        await Agent(server.model(api_key=lambda: key)).run("Hi", tenant="south")
    echo = Agent(Scripted(lambda past: past[-1].text))

    echoed = [(await echo.run(key, tenant=tenant)).output for tenant in ("south", "north", None)]

    assert echoed == ["[redacted]", key, key]
