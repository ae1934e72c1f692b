"""The routes. The application says who is calling, and the hub decides what that caller may reach."""

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Body, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic_core import to_json
from sqlalchemy import URL, create_engine, select
from sqlalchemy.orm import Session
from standardwebhooks import Webhook, WebhookVerificationError

from tierline import Caller, Hub
from tierline.errors import ConflictError, ForbiddenError, NotFoundError, UsageError

from .agents import TicketReply
from .database import Customer, Notification, Order, Tenant, User, create_tables, hash_token
from .hub import create_hub

STATUS_CODES = {ForbiddenError: 403, NotFoundError: 404, ConflictError: 409, UsageError: 422}


def authenticate(request: Request, token: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> Caller:
    with Session(request.state.engine) as db:
        user = db.scalar(select(User).filter_by(token_hash=hash_token(token.credentials)))
    if user is None:
        raise HTTPException(401, "That token is not known.")
    return Caller(user.name, roles=["approver", "manager"] if user.is_manager else ["user"], tenant=user.tenant)


def get_hub(request: Request) -> Hub[Customer]:
    hub: Hub[Customer] = request.state.hub
    return hub


CurrentCaller = Annotated[Caller, Depends(authenticate)]
DeskHub = Annotated[Hub[Customer], Depends(get_hub)]
Text = Annotated[str, Body(embed=True, max_length=4000)]
router = APIRouter()


@router.post("/tickets")
async def open_ticket(hub: DeskHub, caller: CurrentCaller, text: Text) -> StreamingResponse:
    ticket = hub.new_id(caller)
    return stream_reply(hub, caller, ticket, await hub.send(caller, ticket, text))


@router.post("/tickets/{ticket}/messages")
async def add_message(hub: DeskHub, caller: CurrentCaller, ticket: str, text: Text) -> StreamingResponse:
    await hub.summary(caller, ticket)  # A 404 for an unknown id, under which `send` would open a ticket.
    return stream_reply(hub, caller, ticket, await hub.send(caller, ticket, text))


@router.get("/tickets/{ticket}/reply")
async def wait_for_reply(hub: DeskHub, caller: CurrentCaller, ticket: str) -> StreamingResponse:
    await hub.summary(caller, ticket)  # Once the stream has begun, it is too late for a 404.
    return stream_reply(hub, caller, ticket, 0)


@router.get("/tickets/{ticket}/messages")
async def list_messages(hub: DeskHub, caller: CurrentCaller, ticket: str) -> list[dict[str, object]]:
    return [message.to_dict() for message in await hub.messages(caller, ticket)]


@router.get("/orders")
def list_orders(request: Request, caller: CurrentCaller) -> list[dict[str, object]]:
    with Session(request.state.engine) as db:
        found = db.scalars(select(Order).filter_by(tenant=caller.tenant, customer=caller.name))
        return [order.summary() for order in found]


@router.post("/webhooks/{tenant}")
async def receive_webhook(request: Request, hub: DeskHub, tenant: str) -> dict[str, str]:
    """The payment provider calls this. Only here does a caller get the role that may send a signal."""
    with Session(request.state.engine) as db:
        secret = db.scalar(select(Tenant.webhook_secret).filter_by(name=tenant))
    if secret is None:
        raise HTTPException(404, "That shop is not known.")
    try:
        event = Webhook(secret).verify(await request.body(), dict(request.headers))
    except WebhookVerificationError as error:
        raise HTTPException(401, str(error)) from error
    if event["type"] != "payment.succeeded":
        return {"status": "ignored"}
    provider = Caller("payment-provider", roles=["signaller"], tenant=tenant)
    payment = event["data"]
    # It is stored before this returns, also if no order waits yet. An event that is sent again counts once.
    receipt = await hub.signal(provider, f"paid:{payment['order']}", payment, key=request.headers["webhook-id"])
    return {"status": receipt.status}


@router.get("/notifications")
def list_notifications(request: Request, caller: CurrentCaller) -> list[dict[str, str]]:
    caller.require("manager", "read notifications")
    with Session(request.state.engine) as db:
        found = db.scalars(select(Notification).filter_by(tenant=caller.tenant))
        return [{"ticket": one.ticket, "question": one.question, "text": one.text} for one in found]


@router.post("/tickets/{ticket}/questions/{question}", status_code=204)
async def answer(
    hub: DeskHub, caller: CurrentCaller, ticket: str, question: str, approve: Annotated[bool, Body(embed=True)]
) -> None:
    await hub.answer(caller, ticket, question, approve)


def stream_reply(hub: Hub[Customer], caller: Caller, ticket: str, after: int) -> StreamingResponse:
    """Server-sent events: the reply as it grows, and then the result. The run goes on if the client leaves."""

    async def events() -> AsyncGenerator[str]:
        yield server_sent_event("ticket", ticket)
        async for event in hub.follow(caller, ticket, after, output=TicketReply):
            if event.type == "output.partial":
                yield server_sent_event("partial", event.output)
        result = await hub.result(caller, ticket, output=TicketReply)
        # The words of `result.error` are for the operator, who finds them in the log. The customer gets the cause.
        outcome = {"status": result.status, "agent": result.agent, "reply": result.output, "cause": result.cause}
        yield server_sent_event("result", outcome)

    return StreamingResponse(events(), media_type="text/event-stream")


def server_sent_event(name: str, data: object) -> str:
    return f"event: {name}\ndata: {to_json(data).decode()}\n\n"


def error_response(request: Request, error: Exception) -> JSONResponse:
    status = next(status for kind, status in STATUS_CODES.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error)}, status)


def create_app(folder: Path) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncGenerator[dict[str, object]]:
        async with create_hub(engine, folder / "sessions.db") as hub:
            yield {"engine": engine, "hub": hub}
        engine.dispose()

    folder.mkdir(parents=True, exist_ok=True)
    engine = create_engine(URL.create("sqlite", database=str(folder / "desk.db")))
    create_tables(engine)
    app = FastAPI(title="Support desk", lifespan=lifespan)
    app.include_router(router)
    app.add_exception_handler(UsageError, error_response)
    return app
