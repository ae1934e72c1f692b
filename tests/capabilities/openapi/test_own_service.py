"""Tierline's own HTTP service, driven through the tools that its document gives."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from yarl import URL

from tests.support.http_service import serving_http, token
from tests.support.tool_runs import run_calls
from tierline import Agent, AskUser, OpenAPI
from tierline.testing import Scripted, StrictProvider, call

pytestmark = pytest.mark.slow


@pytest.fixture
async def service():
    model = Scripted(call("ask_user", question="Which size?"), lambda messages: f"Size {messages[-1].text}.")
    async with serving_http(Agent(model, tools=[AskUser()], store=":memory:")) as running:
        yield running


@asynccontextmanager
async def losing_first_reply(url):
    """A proxy that passes every request on, and hangs up when the first one is answered."""
    requests = []

    async def relay(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        content = await reader.readuntil(b"}")
        requests.append(head.decode().lower())
        reply, upstream = await asyncio.open_connection("127.0.0.1", URL(url).port)
        upstream.write(head[:-2] + b"Connection: close\r\n\r\n" + content)
        answer = await reply.read()
        if len(requests) > 1:
            writer.write(answer)
        upstream.close()
        writer.close()

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", requests


async def test_a_session_is_started_read_and_answered(service):
    api = OpenAPI(f"{service.url}/openapi.json", auth=token("clerk"))

    ((_, started),) = await run_calls([api], call("start_session", text="Order a shirt"))
    id = started["session"]
    ended = await run_calls(
        [api],
        call("follow_events", id=id, until="pause"),
        call("get_session", id=id),
        call("answer_question", id=id, question="q1", value="M"),
        call("follow_events", id=id),
        call("get_session", id=id),
        call("get_session", id="missing"),
    )

    assert [outcome for outcome, _ in ended] == ["ok"] * 5 + ["error"]
    events, waiting, _, _, finished, missing = (value for _, value in ended)
    assert "question.asked" in [event["data"]["type"] for event in events["events"]]
    assert (waiting["status"], finished["output"], "answered 404" in missing) == ("waiting", "Size M.", True)


async def test_a_post_whose_reply_is_lost_is_unknown_and_is_repeated_only_by_a_person_with_the_same_key(service):
    async with losing_first_reply(service.url) as (url, requests):
        api = OpenAPI(service.app.openapi(), base_url=url, auth=lambda ctx: token(ctx.user))
        start = call("start_session", text="Order a shirt")
        agent = Agent(Scripted(start, start, "Done."), tools=[api], store=":memory:")
        session = agent.session("caller")

        paused = await agent.run("Go", session="caller", user="clerk")

        outcomes = [event.outcome for event in await session.events() if event.type == "tool.finished"]
        assert (outcomes, paused.questions[0].cause, len(requests)) == (["unknown"], "unknown_outcome", 1)

        await session.answer(paused.questions[0].id, approve=True)
        result = await session.resume()

    sessions = (await service.get("/v1/sessions"))[1]["sessions"]
    assert (result.status, len(requests), len(sessions)) == ("completed", 2, 1)


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic", "gemini", "converse"])
async def test_every_operation_is_offered_in_a_form_that_providers_accept(service, protocol):
    spec = service.app.openapi()
    api = OpenAPI(spec, base_url=service.url)

    assert len(await api.tools(None)) == sum(map(len, spec["paths"].values()))
    with StrictProvider("Done.", protocol=protocol) as provider:
        result = await Agent(provider.model(), tools=[api], store=":memory:").run("Go")

    assert (result.output, provider.rejections) == ("Done.", [])
