"""The routes of sessions, questions and memory. Each is one call of the hub, which decides who may make it."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Header, Path, Query, Request, Response

from tierline.channels.http import schemas
from tierline.channels.http.dependencies import CurrentCaller, CurrentHub, IdempotencyKeyHeader
from tierline.channels.http.schemas import MAX_SEQ, json_response
from tierline.channels.http.sse import EVENT_STREAM_SCHEMA, EventStreamResponse, stream_frames
from tierline.channels.http.view_changes import ViewChangeEncoder, encode_question
from tierline.channels.hub import Caller, Hub
from tierline.channels.hub.subscription import FollowUntil
from tierline.core.errors import NotFoundError, UsageError
from tierline.core.events import EPOCH
from tierline.core.files import File
from tierline.core.json_values import checked_name
from tierline.core.records import MICROSECOND
from tierline.core.results import Answer
from tierline.core.store import notes_of
from tierline.core.tenants import scoped_notes
from tierline.orchestration.views.history import conversation_history
from tierline.orchestration.views.question_view import QuestionView

router = APIRouter(prefix="/v1", tags=["sessions"])
_SUMMARY_FIELDS = [name for name in schemas.SessionSummaryBody.model_fields if name != "tenant"]


@router.get("/me", response_model=schemas.CallerBody)
async def me(caller: CurrentCaller) -> Response:
    """Whom the token stands for."""
    return json_response({"name": caller.name, "roles": caller.roles} | _tenant_field(caller.tenant))


@router.get("/sessions", response_model=schemas.SessionListBody)
async def list_sessions(
    hub: CurrentHub, caller: CurrentCaller, limit: Annotated[int, Query(ge=1, le=1000)] = 50, before: str | None = None
) -> Response:
    """Your sessions, the latest first. An admin gets those of everyone in their tenant."""
    found = await hub.sessions(caller, limit, None if before is None else _parse_cursor(before))
    listed = [{name: getattr(one, name) for name in _SUMMARY_FIELDS} | _tenant_field(one.tenant) for one in found]
    cursor = f"{(found[-1].updated - EPOCH) // MICROSECOND}.{found[-1].session}" if len(found) == limit else None
    return json_response({"sessions": listed, "next": cursor})


@router.post("/sessions", response_model=schemas.AcceptedSessionBody, status_code=202)
async def start_session(
    hub: CurrentHub, caller: CurrentCaller, body: schemas.SendMessageBody, key: IdempotencyKeyHeader = None
) -> Response:
    """Send the first message of a new session, whose id the server chooses."""
    return await send_message(hub, caller, hub.new_id(caller, key), body, key)


@router.get("/sessions/{id}", response_model=schemas.SessionBody)
async def get_session(hub: CurrentHub, caller: CurrentCaller, id: str) -> Response:
    """Where a session stands."""
    return json_response(await _session_body(hub, caller, id))


@router.post("/sessions/{id}/messages", response_model=schemas.AcceptedSessionBody, status_code=202)
async def send_message(
    hub: CurrentHub, caller: CurrentCaller, id: str, body: schemas.SendMessageBody, key: IdempotencyKeyHeader = None
) -> Response:
    """Start a run, or steer the one that is going. A session that is not there yet is created."""
    history = [message.model_dump() for message in body.history]
    files = [file if isinstance(file, bytes) else File(file.data, file.name, file.media_type) for file in body.files]
    after = await hub.send(
        caller, id, body.text, agent=body.agent, key=key, without=body.without, files=files, history=history
    )
    return json_response(await _session_body(hub, caller, id) | {"after": after}, 202)


@router.get("/sessions/{id}/messages", response_model=schemas.MessageListBody)
async def list_messages(
    request: Request,
    hub: CurrentHub,
    caller: CurrentCaller,
    id: str,
    tools: Annotated[bool, Query(description="Add the agent's tool calls and their results.")] = False,
) -> Response:
    """The whole conversation, oldest first."""
    journal = await hub.reader(caller, id, request.state.claim)  # So that it counts against the quota of memory.
    messages = [
        message.to_dict() | {"files": [file.name for file in message.files], "at": message.at}
        for message in conversation_history(await journal.load(), tools=tools)
    ]
    return json_response({"messages": messages})


@router.post("/sessions/{id}/questions/{question}", response_model=schemas.AnswerAcceptedBody)
async def answer_question(
    hub: CurrentHub, caller: CurrentCaller, id: str, question: str, body: schemas.AnswerBody
) -> Response:
    """Answer a question. The run then goes on. To approve takes the role approver."""
    answer = Answer(approve=body.approve, arguments=body.arguments, reason=body.reason, value=body.value)
    after = await hub.answer(caller, id, question, answer)
    return json_response({"session": id, "question": question, "after": after})


@router.get("/sessions/{id}/events", response_class=Response, responses={200: EVENT_STREAM_SCHEMA})
async def follow_events(
    request: Request,
    hub: CurrentHub,
    caller: CurrentCaller,
    id: str,
    after: Annotated[int, Query(ge=0, le=MAX_SEQ)] = 0,
    until: FollowUntil = "end",
    view: Annotated[bool, Query(description="Add `changes` to each event: what it means for a chat.")] = False,
    last: Annotated[int | None, Header(alias="Last-Event-ID", ge=0, le=MAX_SEQ)] = None,
) -> Response:
    """The session's events, as server-sent events. The stream ends at the run's end, at its next pause, or never."""
    journal = await hub.reader(caller, id, request.state.claim)
    if last is not None:
        after = last
    encoder = ViewChangeEncoder(journal) if view else None
    if encoder:
        await encoder.skip_to(after)
    partials = hub.partial_outputs(await hub.summary(caller, id))
    batches = hub.batches(caller, journal, after, until)
    return EventStreamResponse(stream_frames(batches, request.state.is_token_valid, encoder, partials))


@router.post("/sessions/{id}/cancel", response_model=schemas.SessionBody)
async def cancel_run(hub: CurrentHub, caller: CurrentCaller, id: str, key: IdempotencyKeyHeader = None) -> Response:
    """Stop the run, if there is one, and withdraw its questions."""
    await hub.cancel(caller, id, key=key)
    return await get_session(hub, caller, id)


@router.post("/sessions/{id}/resume", response_model=schemas.AcceptedSessionBody, status_code=202)
async def resume_run(
    hub: CurrentHub,
    caller: CurrentCaller,
    id: str,
    body: schemas.ResumeBody | None = None,
    key: IdempotencyKeyHeader = None,
) -> Response:
    """Go on after a failure, a limit or a fork. To change a limit takes the role admin."""
    budget = None
    if body and (limits := body.model_dump(exclude={"retry_failed"}, exclude_none=True)):
        budget = await hub.changed_budget(caller, id, limits)
    after = await hub.resume(caller, id, budget=budget, key=key, retry_failed=bool(body and body.retry_failed))
    return json_response(await _session_body(hub, caller, id) | {"after": after}, 202)


@router.get("/sessions/{id}/undo", response_model=schemas.UndoPlanBody)
async def plan_undo(
    hub: CurrentHub, caller: CurrentCaller, id: str, run: Annotated[int | None, Query(ge=1, le=MAX_SEQ)] = None
) -> Response:
    """The writes of a run that an undo would take back, and those that it cannot. It takes the role admin."""
    return json_response({"undo": await hub.undo_plan(caller, id, run=run)})


@router.post("/sessions/{id}/undo", response_model=schemas.AcceptedSessionBody, status_code=202)
async def undo_run(
    hub: CurrentHub,
    caller: CurrentCaller,
    id: str,
    body: schemas.UndoBody | None = None,
    key: IdempotencyKeyHeader = None,
) -> Response:
    """Undo the writes of a run, the last first. It takes the role admin, and a session that is not running."""
    after = await hub.undo(caller, id, run=body.run if body else None, key=key)
    return json_response(await _session_body(hub, caller, id) | {"after": after}, 202)


@router.post("/sessions/{id}/fork", response_model=schemas.SessionBody, status_code=201)
async def fork_session(
    hub: CurrentHub,
    caller: CurrentCaller,
    id: str,
    body: schemas.ForkBody | None = None,
    key: IdempotencyKeyHeader = None,
) -> Response:
    """Copy a session. The copy does nothing until it gets a message or an answer, or is resumed."""
    body = body or schemas.ForkBody(at=None)
    if body.id and ("/" in body.id or body.id in (".", "..")):
        raise UsageError(f"No URL could name a session {body.id!r:.60}. Give the fork another id.")
    fork = await hub.fork(caller, id, body.at, id=body.id, key=key)
    return json_response(await _session_body(hub, caller, fork), 201)


@router.get("/questions", response_model=schemas.QuestionListBody)
async def list_questions(hub: CurrentHub, caller: CurrentCaller) -> Response:
    """The open questions of your sessions and, for an approver, all open approvals of their tenant."""
    questions = [
        {"session": one.session, "agent": one.agent, "owner": one.owner, "goal": one.goal}
        | _tenant_field(one.tenant)
        | encode_question(QuestionView(asked))
        for one, asked in await hub.inbox(caller)
    ]
    return json_response({"questions": questions})


@router.get("/memory", response_model=schemas.MemoryNoteListBody)
async def list_notes(hub: CurrentHub, caller: CurrentCaller) -> Response:
    """What the agents remember about you."""
    notes = await scoped_notes(notes_of(hub.store), caller.tenant).read(caller.name)
    listed = [{"number": note.number, "text": note.text, "written": note.written} for note in notes]
    return json_response({"notes": listed})


@router.delete("/memory/{number}", status_code=204)
async def forget_note(hub: CurrentHub, caller: CurrentCaller, number: Annotated[int, Path(ge=1, le=MAX_SEQ)]) -> None:
    """Erase one of those notes."""
    if not await scoped_notes(notes_of(hub.store), caller.tenant).remove(caller.name, number):
        raise NotFoundError(f"You have no note {number}.")


async def _session_body(hub: Hub, caller: Caller, id: str) -> dict[str, Any]:
    result = await hub.result(caller, id)
    tenant = (await hub.summary(caller, id)).tenant if caller.is_operator else caller.tenant
    return result.to_dict() | _tenant_field(tenant)


def _tenant_field(tenant: str | None) -> dict[str, Any]:
    return {} if tenant is None else {"tenant": tenant}


def _parse_cursor(cursor: str) -> tuple[datetime, str]:
    time, _, session = cursor.partition(".")
    try:
        return EPOCH + int(time) * MICROSECOND, checked_name(session, "A session id")
    except (ValueError, OverflowError):
        raise UsageError("`before` must be the `next` of an earlier page.") from None
