import asyncio
import json
from dataclasses import dataclass
from typing import Any

import pytest
from a2a import types
from a2a.server.tasks.task_manager import append_artifact_to_task
from a2a.utils import errors
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.support.a2a_client import output, peer, phase, said
from tests.support.http_service import serving_http
from tests.support.long_runs import desk_agent
from tests.support.shop import Stall, of_type, texts, until
from tierline import Agent, AskUser, Budget, Context, Policy, workflow
from tierline.capabilities.a2a.parts import part_data
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow
ORDER = call("order", sku="A-17", units=3)
PNG = b"\x89PNG\r\n\x1a\n"


def echo(messages):
    return messages[-1].text


def buyer(shop, *turns, store=":memory:", tools=(), **options):
    model = Scripted(*(turns or (ORDER, echo)))
    tools = [shop.stock, shop.order, *tools]
    return Agent(model, name="buyer", tools=tools, policy=Policy(ask=["order"]), store=store, **options)


async def test_each_agent_has_a_card_whose_url_is_the_one_that_was_used(shop):
    agents = [buyer(shop, description="Buys parts."), Agent(Scripted("Counted."), name="counter")]
    async with serving_http(agents, wrap=lambda app: Starlette(routes=[Mount("/shop", app)])) as service:
        _, card = await service.get("/shop/.well-known/agent-card.json")
        refusals = [
            await service.get("/shop/.well-known/agent-card.json", by=None),
            await service.post("/shop/a2a/buyer", {}, by=None),
            await service.get("/shop/a2a/nobody/.well-known/agent-card.json"),
        ]
        async with peer(f"{service.url}/shop/a2a/counter") as counter, peer(f"{service.url}/shop") as default:
            task = await counter.say("Count")
            with pytest.raises(errors.TaskNotFoundError):
                await default.get(task)

    assert (card["description"], output(task)) == ("Buys parts.", "Counted.")
    assert card["supportedInterfaces"][0]["url"] == f"{service.url}/shop/a2a/buyer"
    assert [status for status, _ in refusals] == [401, 401, 404]


async def test_a_stream_drafts_the_answer_and_ends_with_the_whole_of_it(shop):
    agent = buyer(shop, ["Let me look.", call("stock", sku="A-17")], "There are seven.")
    async with serving_http(agent) as service, peer(service.url, streaming=True) as root:
        first, *events = [event async for event in root.stream("Count")]
        fetched = await root.get(task := first.task)

    drafts = []
    for update in (event.artifact_update for event in events if event.HasField("artifact_update")):
        append_artifact_to_task(task, update)
        drafts.append("".join(part.text for part in task.artifacts[0].parts))
    statuses = [event.status_update for event in events if event.HasField("status_update")]
    assert all(any(whole.startswith(draft) for whole in ("Let me look.", "There are seven.")) for draft in drafts)
    assert (drafts[-1], task.artifacts, phase(statuses[-1])) == ("There are seven.", fetched.artifacts, "completed")


async def test_calls_and_text_are_streamed_also_to_a_reader_who_comes_in_the_middle_of_a_request(shop):
    stall, thinking, thought = Stall("read"), asyncio.Event(), asyncio.Event()

    async def slowly(messages):
        thinking.set()
        await thought.wait()
        return "There are seven."

    agent = buyer(shop, call("stall"), call("stock", sku="A-17"), slowly, tools=[stall.tool])
    async with serving_http(agent) as service, peer(service.url, streaming=True) as root:
        task = (await anext(early := root.stream("Count"))).task
        stall.release.set()
        await thinking.wait()
        await anext(late := root.subscribe(task))
        await until(lambda: len(service.hub._subscriptions) == 2)
        thought.set()
        heard = [[event async for event in events] for events in (early, late)]

    for events in heard:
        chunks = [part.text for event in events for part in event.artifact_update.artifact.parts]
        assert chunks == ["There", " are", " seven.", "There are seven."]
    assert "Calling stock." in [part.text for event in heard[0] for part in event.status_update.status.message.parts]


async def test_files_keep_their_names_and_one_of_a_text_type_is_part_of_the_message(shop):
    agent = buyer(shop, "Seen.")
    rows = types.Part(raw="a,ü".encode("utf-16"), media_type="text/csv", filename="a.csv")
    async with serving_http(agent) as service, peer(service.url, "clerk") as clerk:
        await clerk.say("Look", rows, types.Part(raw=PNG, media_type="image/png", filename="chart.png"))

    (message,) = agent.spec.model.requests[0].messages
    assert message.text == 'Look\n<file name="a.csv" type="text/csv">\na,ü\n</file>'
    assert [file.name for file in message.files] == ["chart.png"]


async def test_a_context_is_a_conversation_and_takes_data_and_files(shop):
    agent = buyer(shop, "One.", "Two.")
    async with serving_http(agent) as service, peer(service.url, "clerk") as clerk:
        first = await clerk.say("Look", {"units": 3}, types.Part(raw=PNG, media_type="image/png"))
        second = await clerk.say("Again", context=first.context_id)
        with pytest.raises(errors.UnsupportedOperationError, match="contextId alone"):
            await clerk.say("More", to=first)
        with pytest.raises(errors.ContentTypeNotSupportedError):
            await clerk.say("Look", types.Part(raw=b"PK", media_type="application/zip"))
        assert [output(await clerk.get(task)) for task in (first, second)] == ["One.", "Two."]

    assert texts(agent.spec.model) == ['Look\n\n{"units":3}', "One.", "Again"]
    assert agent.spec.model.requests[0].messages[0].files[0].data == PNG


@pytest.mark.parametrize(
    ("units", "kind"),
    [("7", "data"), ('{"a":' * 24 + "7" + "}" * 24, "data"), ("[" * 60 + "]" * 60, "text"), (str(2**53 + 1), "text")],
    ids=["plain", "deep", "too deep", "too exact"],
)
async def test_a_typed_answer_is_data_unless_that_would_change_it(shop, units, kind):
    @dataclass
    class Count:
        units: Any

    async with serving_http(buyer(shop, f'{{"units": {units}}}', output=Count)) as service, peer(service.url) as root:
        (part,) = (await root.say("Count")).artifacts[0].parts
    assert (part_data(part), part.WhichOneof("content")) == ({"units": json.loads(units)}, kind)


async def test_only_a_clear_yes_approves(shop):
    unclear = [["sure"], ["yes, but only one"], ["yes?"], ["q9: yes"], [{}], [{"approve": "yes"}], [{"value": "yes"}]]
    unclear += [[{"approve": True, "aprove": False}], ["No", {"approve": True}], [{"approve": True}] * 2, [" "]]
    async with serving_http(agent := buyer(shop)) as service, peer(service.url) as root:
        task = await root.say("Top up")
        for reply in unclear:
            again = await root.say(*reply, to=task)
            assert (phase(again), said(again).partition("\n")[2], shop.orders) == ("input_required", said(task), [])
        done = await root.say(" Yes. ", to=task)

    (answer,) = await of_type(agent.session(task.context_id), "question.answered")
    assert said(task).startswith('Approve order with the arguments {"sku": "A-17", "units": 3}?')
    assert (done.id, output(done), answer.actor) == (task.id, "ordered 3 of A-17", "root")


async def test_a_data_part_can_change_the_arguments(shop):
    async with serving_http(buyer(shop)) as service, peer(service.url) as root:
        task = await root.say("Top up")
        (question,) = part_data(task.status.message.parts[1])["questions"]
        edited = question["arguments"] | {"units": 2}
        await root.say({"question": question["id"], "approve": True, "arguments": edited}, to=task)
    assert shop.orders == [("A-17", 2)]


async def test_a_user_may_give_input_and_deny_but_not_approve(shop):
    agent = buyer(shop, call("ask_user", question="Which?"), ORDER, echo, tools=[AskUser()])
    async with serving_http(agent) as service, peer(service.url, "clerk") as clerk:
        task = await clerk.say("Top up")
        await clerk.say("A-17", to=task)
        refused = await clerk.say("yes", to=task)
        done = await clerk.say("no", to=task)

    assert (said(task), phase(refused), "role approver" in said(refused)) == ("Which?", "input_required", True)
    assert ("A-17" in texts(agent.spec.model), "denied" in output(done), shop.orders) == (True, True, [])


async def test_a_message_that_is_sent_again_counts_once(shop):
    agent = buyer(shop, [ORDER, call("order", sku="B-2")], "Done.")
    async with serving_http(agent) as service, peer(service.url) as root:
        tasks = await asyncio.gather(*(root.say("Top up", id="m1") for _ in range(3)))
        replies = [await root.say("yes", to=tasks[0], id="m2") for _ in range(2)]
        with pytest.raises(errors.InvalidRequestError, match="another request"):
            await root.say("Something else", id="m1")
        assert ([phase(task) for task in replies], shop.orders) == (["input_required"] * 2, [("A-17", 3)])
        endings = [output(await root.say("yes", to=tasks[0], id="m3")) for _ in range(2)]

    assert (len({task.id for task in tasks}), endings, len(agent.spec.model.requests)) == (1, ["Done."] * 2, 2)


async def test_a_bare_yes_does_not_reach_a_question_that_the_client_may_not_have_seen(shop):
    agent = buyer(shop, ORDER, call("order", sku="B-2"), "Done.")
    async with serving_http(agent) as service, peer(service.url) as root:
        task = await root.say("Top up")
        await service.post(f"/v1/sessions/{task.context_id}/questions/q1", {"approve": True}, by="root")
        await service.settled(task.context_id, by="root")
        late = await root.say("yes", to=task)
        assert ('Begin with "q2:"' in said(late), shop.orders) == (True, [("A-17", 3)])
        assert output(await root.say("q2: yes", to=task)) == "Done."


async def test_a_task_outlasts_its_server_and_can_be_answered_over_the_http_api(shop, tmp_path):
    async with serving_http(buyer(shop, store=tmp_path / "runs.db")) as service, peer(service.url, "clerk") as clerk:
        task = await clerk.say("Top up")
    async with (
        serving_http(buyer(shop, store=tmp_path / "runs.db")) as service,
        peer(service.url, "clerk", streaming=True) as clerk,
    ):
        events = clerk.subscribe(task)
        assert (await anext(events)).task == task
        await service.post(f"/v1/sessions/{task.context_id}/questions/q1", {"approve": True}, by="manager")
        *_, last = [event async for event in events]
        assert (phase(last.status_update), output(await clerk.get(task))) == ("completed", "ordered 3 of A-17")
        with pytest.raises(errors.UnsupportedOperationError):
            await anext(clerk.subscribe(task))


@pytest.mark.parametrize("other", ["other", "manager"])
async def test_the_task_of_another_user_is_not_found(shop, other):
    async with serving_http(buyer(shop)) as service, peer(service.url, "clerk") as clerk:
        task = await clerk.say("Top up")
        async with peer(service.url, other, streaming=True) as stranger:
            for attempt in (
                stranger.get(task),
                stranger.cancel(task),
                stranger.say("yes", to=task),
                anext(stranger.subscribe(task)),
            ):
                with pytest.raises(errors.TaskNotFoundError):
                    await attempt
            with pytest.raises((errors.TaskNotFoundError, errors.InvalidRequestError), match=r"no session|role user"):
                await stranger.say("More", context=task.context_id)
            assert [(await stranger.list(**only)).total_size for only in ({}, {"context_id": task.context_id})] == [
                0,
                0,
            ]
        assert await clerk.get(task) == task


@pytest.mark.parametrize("turn", [ORDER, call("stall")], ids=["waiting", "working"])
async def test_a_cancel_ends_the_task_and_frees_its_context(shop, turn):
    agent = buyer(shop, turn, "Done.", tools=[Stall("read").tool])
    async with serving_http(agent) as service, peer(service.url, "clerk") as clerk:
        task = await clerk.say("Top up", return_immediately=True)
        async for event in service.stream(task.context_id):
            if event["type"] in ("tool.started", "run.finished"):
                break
        with pytest.raises(errors.UnsupportedOperationError, match="unfinished task"):
            await clerk.say("More", context=task.context_id)
        assert phase(await clerk.cancel(task)) == "canceled"
        with pytest.raises(errors.TaskNotCancelableError):
            await clerk.cancel(task)
        assert output(await clerk.say("More", context=task.context_id)) == "Done."


async def test_a_limit_fails_the_task_for_good_once_another_follows(shop):
    agent = buyer(shop, call("stock", sku="A-17"), "Done.", budget=Budget(steps=1))
    async with serving_http(agent) as service, peer(service.url) as root:
        first = await root.say("Count")
        second = await root.say("Go on", context=first.context_id)
        assert (phase(first), "step" in said(first), output(second)) == ("failed", True, "Done.")
        assert await root.get(first) == first


async def test_a_workflow_asks_for_a_form_and_works_while_it_sleeps():
    @workflow
    async def restock(ctx: Context, goal: str) -> str:
        form = {"properties": {"sku": {"type": "string"}, "units": {"type": "integer"}}, "required": ["sku", "units"]}
        await ctx.ask("what", "What is needed?", schema=form)
        await ctx.sleep("delivery", 3600)
        return "Delivered."

    agent = Agent(Scripted(), strategy=restock, store=":memory:")
    async with serving_http(agent) as service, peer(service.url, "clerk") as clerk:
        task = await clerk.say("Top up")
        assert "needs a value for: units" in said(await clerk.say('{"sku": "A-17"}', to=task))
        await clerk.say({"value": {"sku": "A-17", "units": 3}}, to=task, return_immediately=True)
        await service.settled(task.context_id)
        asleep = await clerk.get(task)
    assert (phase(asleep), said(asleep).startswith("Sleeping until")) == ("working", True)


async def test_tasks_are_listed_latest_first_by_page_and_filter(shop):
    agent = buyer(shop, lambda messages: ORDER if messages[-1].text == "Order" else "Done.")
    async with serving_http(agent) as service, peer(service.url, "clerk") as clerk:
        one, two = await clerk.say("One", context="a"), await clerk.say("Two", context="b")
        three = await clerk.say("Order", context="a")
        first = await clerk.list(page_size=2)
        pages = [
            first,
            await clerk.list(page_size=2, page_token=first.next_page_token),
            await clerk.list(context_id="a"),
            await clerk.list(status="TASK_STATE_INPUT_REQUIRED"),
            await clerk.list(status_timestamp_after=two.status.timestamp, include_artifacts=True),
        ]

    wanted = [[three, two], [one], [three, one], [three], [three, two]]
    assert [[task.id for task in page.tasks] for page in pages] == [[task.id for task in page] for page in wanted]
    assert (first.total_size, pages[1].next_page_token, len(first.tasks[1].artifacts)) == (3, "", 0)
    assert pages[4].tasks[1] == two


async def test_a_faulty_request_gets_the_error_that_the_protocol_names(shop, caplog):
    def message(**changes):
        return {"message": {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "Count"}]} | changes}

    cases = [
        ("SendMessage", {}, -32602),
        ("SendMessage", message(parts=[]), -32602),
        ("SendMessage", message(parts=[{"text": " "}]), -32602),
        ("SendMessage", message(messageId=""), -32602),
        ("SendMessage", message(role="ROLE_AGENT"), -32602),
        ("SendMessage", message(contextId="c" * 201), -32602),
        ("SendMessage", message(parts="Count"), -32602),
        ("SendStreamingMessage", message(taskId="none:2"), -32001),
        ("SendMessage", message() | {"configuration": {"taskPushNotificationConfig": {}}}, -32003),
        ("SendMessage", message(parts=[{"data": float("nan")}]), -32700),
        ("GetTask", {"id": "\ud800"}, -32700),
        ("GetTask", {"id": "\0"}, -32001),
        ("ListTasks", {"pageSize": 101}, -32602),
        ("ListTasks", {"pageToken": "next"}, -32602),
        ("ListTaskPushNotificationConfigs", {"taskId": "none:2"}, -32003),
        ("GetExtendedAgentCard", {}, -32004),
        ("message/send", message(), -32601),
    ]
    async with serving_http(buyer(shop)) as service:

        async def code(method, params, version="1.0"):
            request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            return (await service.post("/a2a/buyer", request, headers={"A2A-Version": version}))[1]["error"]["code"]

        assert [await code(method, params) for method, params, _ in cases] == [wanted for *_, wanted in cases]
        assert await code("SendMessage", message(), "0.3") == -32009
        assert (await service.get("/v1/sessions"))[1]["sessions"] == []
    assert "Traceback" not in caplog.text


async def test_a_stream_that_ends_without_an_answer_leaves_no_draft_in_its_place(shop):
    heard = asyncio.Event()

    async def late(messages):
        await heard.wait()
        return ["It is ordered.", ORDER]

    async with serving_http(buyer(shop, late)) as service, peer(service.url, streaming=True) as root:
        await anext(events := root.stream("Top up"))
        await until(lambda: service.hub._subscriptions)
        heard.set()
        chunks = [part.text async for event in events for part in event.artifact_update.artifact.parts]
    assert chunks == ["It", " is", " ordered.", ""]


async def test_a_form_is_told_in_words_with_its_choices():
    @workflow
    async def restock(ctx: Context, goal: str) -> object:
        size = {"type": "string", "enum": ["S", "M"], "description": "Of the box."}
        return await ctx.ask("what", "Which?", schema={"properties": {"size": size}})

    async with (
        serving_http(Agent(Scripted(), strategy=restock, store=":memory:")) as service,
        peer(service.url) as root,
    ):
        assert said(await root.say("Top up")) == "Which?\nsize (S | M) Of the box."


async def test_a_new_task_takes_over_the_question_of_a_background_call():
    async with serving_http(desk_agent(print)) as service, peer(service.url) as root:
        first = await root.say("Refund")
        second = await root.say("News?", context=first.context_id)
        last = await root.say("yes", to=second)
        ended = await root.get(first)

    assert [(phase(task), said(task).splitlines()[0]) for task in (first, second)] == [
        ("input_required", "It is pending."),
        ("input_required", "Not yet."),
    ]
    assert [(phase(task), output(task)) for task in (ended, last)] == [
        ("completed", "It is pending."),
        ("completed", "Result: refunded"),
    ]


async def test_a_task_that_has_replied_and_waits_for_a_signal_says_both_and_goes_on_working():
    async with serving_http(desk_agent(print)) as service, peer(service.url, streaming=True) as root:
        async for event in root.stream("Track"):
            if len(parts := event.status_update.status.message.parts) == 2:
                break

    assert phase(event.status_update) == "working"
    assert [part.text for part in parts] == ["It is pending.", "Waiting for the signal paid:A-17."]
