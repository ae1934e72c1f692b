"""An agent on the SDK's own server, which knows nothing of Tierline. Its first word says what it does."""

import asyncio
import socket
from contextlib import asynccontextmanager, nullcontext

import uvicorn
from a2a.helpers import new_data_part, new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, Part
from starlette.applications import Starlette

from tests.support.shop import until


def bound(port=0):
    return socket.create_server(("127.0.0.1", port))


@asynccontextmanager
async def listening(app, sock=None):
    """Real uvicorn, on the test's own event loop."""
    with sock or bound() as sock:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=0.2))
        server.capture_signals = nullcontext
        task = asyncio.create_task(server.serve([sock]))
        await until(lambda: server.started or task.done())
        try:
            yield f"http://127.0.0.1:{sock.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


class Supplier(AgentExecutor):
    def __init__(self):
        self.url, self.down, self.release = "", False, asyncio.Event()
        self.messages, self.headers, self.cancelled = [], [], []

    @property
    def heard(self):
        return [message.parts[0].text for message in self.messages]

    async def execute(self, context, event_queue):
        self.messages.append(context.message)
        word = context.get_user_input()
        if word == "chat":
            await event_queue.enqueue_event(new_text_message("Hello."))
            return
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)

        def saying(text):
            return task.new_agent_message([Part(text=text)])

        await task.start_work(saying("Looking."))
        if word in (questions := {"ask": "Which colour?", "red": "How many?", "ramble": "Well, " * 20_000}):
            await task.requires_input(saying(questions[word]))
        elif word == "sign":
            await task.requires_auth(saying("Sign in first."))
        elif word == "fail":
            await task.failed(saying("No stock."))
        elif word == "stall":
            await self.release.wait()
            await task.complete(saying("Released."))
        elif word == "count":
            await task.add_artifact([new_data_part({"units": 3})])
            await task.complete()
        else:
            await task.add_artifact([Part(text="Got ")], artifact_id="a")
            await task.add_artifact([Part(text=word)], artifact_id="a", append=True)
            await task.complete()

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


@asynccontextmanager
async def supplying(binding="JSONRPC", version="1.0", streaming=True, origin=None):
    supplier, sock = Supplier(), bound()
    url = f"{origin or f'http://127.0.0.1:{sock.getsockname()[1]}'}/rpc"
    card = AgentCard(
        name="Supplier",
        description="Sells parts.",
        version="1",
        supported_interfaces=[AgentInterface(url=url, protocol_binding=binding, protocol_version=version)],
        capabilities=AgentCapabilities(streaming=streaming),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[AgentSkill(id="quote", name="quote", description="Gives a price.", tags=["price"])],
    )
    handler = DefaultRequestHandler(supplier, InMemoryTaskStore(), card)
    rpc = create_jsonrpc_routes(handler, "/rpc", enable_v0_3_compat=version != "1.0")
    routes = rpc if binding == "JSONRPC" else create_rest_routes(handler, path_prefix="/rpc")
    inner = Starlette(routes=[*create_agent_card_routes(card), *routes])

    async def app(scope, receive, send):
        if scope["type"] == "http":
            supplier.headers.append({name.decode(): value.decode() for name, value in scope["headers"]})
            if supplier.down:
                await send({"type": "http.response.start", "status": 503})
                return await send({"type": "http.response.body"})
        return await inner(scope, receive, send)

    async with listening(app, sock) as supplier.url:
        try:
            yield supplier
        finally:
            await handler.aclose()
