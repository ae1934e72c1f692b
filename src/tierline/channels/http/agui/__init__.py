"""AG-UI 1.0. A thread is a session, and a run is one look at it: the work does not end with the connection."""

from typing import Annotated

from ag_ui.core import RunAgentInput
from fastapi import APIRouter, Body, Request, Response
from pydantic import WrapValidator

from tierline.channels.http.agui.exchange import Exchange
from tierline.channels.http.bodies import few_faults
from tierline.channels.http.given import TheCaller, TheHub
from tierline.channels.http.streaming import EVENTS, EventStream

router = APIRouter(prefix="/ag-ui", tags=["AG-UI"])
RunInput = Annotated[RunAgentInput, Body(), WrapValidator(few_faults)]


@router.post("", response_class=Response, responses={200: EVENTS})
async def run_default_agent(request: Request, hub: TheHub, caller: TheCaller, body: RunInput) -> EventStream:
    """Run the default agent, for an AG-UI client."""
    return await run_agent(request, hub, caller, hub.served(None).name, body)


@router.post("/{agent}", response_class=Response, responses={200: EVENTS})
async def run_agent(request: Request, hub: TheHub, caller: TheCaller, agent: str, body: RunInput) -> EventStream:
    """Take a thread's new messages and answers, and stream its events until it is at rest."""
    exchange = await Exchange.open(hub, caller, hub.served(agent).name, body, request.state.claim)
    return EventStream(exchange.frames(request.state.still))
