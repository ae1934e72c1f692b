"""The routes of FlowGram's task API, at the paths that its editor expects. The hub decides who may reach a task."""

from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from http import HTTPStatus
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, Field

from tierline.channels.flowgram.report import build_report, task_outputs
from tierline.channels.flowgram.tasks import FLOWGRAM_AGENT, FlowGramServedAgent
from tierline.channels.http.dependencies import CurrentCaller, CurrentHub, IdempotencyKeyHeader
from tierline.channels.http.schemas import json_response
from tierline.channels.hub import Caller, Hub
from tierline.core.errors import NotFoundError, TierlineError
from tierline.core.results import Result
from tierline.foundation.system.concurrency import run_in_thread
from tierline.orchestration.workflows.flowgram.document import FlowGramDocumentError

TaskId = Annotated[str, Query(alias="taskID")]


class FlowGramSubmissionBody(BaseModel):
    document: str = Field(alias="schema", description="The editor's JSON, in a string.")
    inputs: dict[str, Any] = {}


class FlowGramTaskBody(BaseModel):
    id: str = Field(alias="taskID")


def build_router(hub: Hub) -> APIRouter:
    """It has no routes unless `add_flowgram` was called."""
    router = APIRouter(prefix="/api", tags=["flowgram"], route_class=_FlowGramRoute)
    if not isinstance(tasks := hub.agents.get(FLOWGRAM_AGENT), FlowGramServedAgent):
        return router

    @router.post("/task/validate")
    async def validate_task(caller: CurrentCaller, body: FlowGramSubmissionBody) -> dict[str, Any]:
        """Whether a document can run with these inputs and, if not, each node that is wrong and why."""
        hub.served_to(caller, FLOWGRAM_AGENT)
        try:
            await tasks.service.accept(caller, body.document, body.inputs)
        except FlowGramDocumentError as error:
            return {"valid": False, "errors": error.problems}
        return {"valid": True}

    @router.post("/task/run")
    async def run_task(
        caller: CurrentCaller, body: FlowGramSubmissionBody, key: IdempotencyKeyHeader = None
    ) -> FlowGramTaskBody:
        """Start a task. Its id is that of a session."""
        hub.served_to(caller, FLOWGRAM_AGENT)
        goal = await tasks.service.accept(caller, body.document, body.inputs)
        id = hub.new_id(caller, key)
        await hub.send(caller, id, goal, agent=FLOWGRAM_AGENT, key=key)
        return FlowGramTaskBody(taskID=id)

    router.get("/task/report")(report_task)
    router.get("/task/result")(task_result)
    router.put("/task/cancel")(cancel_task)
    router.get("/info")(server_info)
    return router


async def report_task(request: Request, hub: CurrentHub, caller: CurrentCaller, id: TaskId) -> Response:
    """The status of the task, and of each node with its inputs and outputs."""
    journal = await hub.reader(caller, id, request.state.claim)
    result = await _load_task_result(hub, caller, id)
    events = await journal.load()
    return json_response(await run_in_thread(lambda: build_report(result, events)))


async def task_result(hub: CurrentHub, caller: CurrentCaller, id: TaskId) -> Response:
    """The outputs, which are empty until the task has succeeded."""
    return json_response(task_outputs(await _load_task_result(hub, caller, id)))


async def cancel_task(hub: CurrentHub, caller: CurrentCaller, body: FlowGramTaskBody) -> dict[str, bool]:
    """Stop the task, unless it has ended, and withdraw its questions."""
    result = await _load_task_result(hub, caller, body.id)
    if result.status not in ("failed", "limit"):  # Its report would no longer say why.
        await hub.cancel(caller, body.id)
    return {"success": True}


async def server_info() -> dict[str, str]:
    """What runs the tasks."""
    about = {"name": "tierline", "title": "Tierline", "description": "Runs FlowGram documents as durable workflows."}
    return about | {"runtime": "python", "version": version("tierline"), "time": datetime.now(UTC).isoformat()}


async def _load_task_result(hub: Hub, caller: Caller, id: str) -> Result:
    if (await hub.summary(caller, id)).agent != FLOWGRAM_AGENT:
        raise NotFoundError(f"Session {id} is not a FlowGram task. Read it under /v1/sessions.")
    return await hub.result(caller, id)


class _FlowGramRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def with_codes(request: Request) -> Response:
            """The editor tells a refusal by its `code`, and does not look at the status."""
            try:
                return await handle(request)
            except TierlineError as error:
                status = HTTPStatus((await request.app.exception_handlers[TierlineError](request, error)).status_code)
                return json_response({"error": str(error), "message": str(error), "code": status.name}, status)

        return with_codes
