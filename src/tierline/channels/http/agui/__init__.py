"""The AG-UI 1.0 routes. A thread is a session, and a run is one view of it: the work outlives the connection."""

from typing import Annotated

from ag_ui.core import RunAgentInput
from fastapi import APIRouter, Body, Request, Response
from pydantic import WrapValidator

from tierline.channels.http.agui.handler import AGUIRequestHandler
from tierline.channels.http.dependencies import CurrentCaller, CurrentHub
from tierline.channels.http.schemas import limit_validation_errors
from tierline.channels.http.sse import EVENT_STREAM_SCHEMA, EventStreamResponse

router = APIRouter(prefix="/ag-ui", tags=["AG-UI"])
AGUIRunInput = Annotated[RunAgentInput, Body(), WrapValidator(limit_validation_errors)]


@router.post("", response_class=Response, responses={200: EVENT_STREAM_SCHEMA})
async def run_default_agent(
    request: Request, hub: CurrentHub, caller: CurrentCaller, body: AGUIRunInput
) -> EventStreamResponse:
    """Run the default agent, for an AG-UI client."""
    return await run_agent(request, hub, caller, hub.served_to(caller).name, body)


@router.post("/{agent}", response_class=Response, responses={200: EVENT_STREAM_SCHEMA})
async def run_agent(
    request: Request, hub: CurrentHub, caller: CurrentCaller, agent: str, body: AGUIRunInput
) -> EventStreamResponse:
    """Take a thread's new messages and answers, and stream its events until it is at rest."""
    handler = await AGUIRequestHandler.open(hub, caller, hub.served_to(caller, agent).name, body, request.state.claim)
    return EventStreamResponse(handler.frames(request.state.is_token_valid))
