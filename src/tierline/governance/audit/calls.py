"""The audit export: one row for each call at any depth, with its request, its approval and its outcome.

A signal is a row too.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct, field

from tierline.core import events as e
from tierline.core.event_path import EventPath
from tierline.core.records import StoredRecord, count_copied_events, to_event

# These have a column of their own, or are no part of the evidence.
_NOT_IN_TRAIL = ("path", "session", "owner", "tenant", "tool", "state", "schema", "options", "text")


class AuditRow(Struct):
    """A call may be decided and asked about more than once. The columns hold the last time, and `trail` all of them."""

    session: str
    seq: int
    path: str
    user: str | None = None
    client: str | None = None  # The MCP client that made the call, by the name that it gave.
    tool: str | None = None
    arguments: dict[str, Any] | None = None  # As they were requested.
    changed_arguments: dict[str, Any] | None = None  # As a plugin or a person left them.
    effect: str | None = None
    decision: str | None = None
    rule: str | None = None
    question: str | None = None
    cause: str | None = None
    prompt: str | None = None
    answer: str | None = None
    approver: str | None = None
    approver_roles: list[str] | None = None
    automatic: bool | None = None
    reason: str | None = None
    outcome: str | None = None
    requested_at: datetime | None = None
    decided_at: datetime | None = None
    asked_at: datetime | None = None
    answered_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    copied: bool = False  # All of it happened in the session that this one was forked from.
    erased: bool = False
    trail: list[dict[str, Any]] = field(default_factory=list)
    undoes: str | None = None  # The path of the write that this call undoes.
    signal: str | None = None
    actor: str | None = None  # Who sent the signal, or asked for the undo.


_TIME_COLUMNS = {
    e.ToolRequested.type: "requested_at",
    e.ToolDecided.type: "decided_at",
    e.QuestionAsked.type: "asked_at",
    e.QuestionAnswered.type: "answered_at",
    e.ToolStarted.type: "started_at",
    e.ToolFinished.type: "finished_at",
}
# A call that is tried again is decided and approved anew. A workflow only goes on.
_ENDING_COLUMNS = ("outcome", "finished_at")
_ATTEMPT_COLUMNS = ("effect", "decision", "rule", "question", "cause", "prompt", "decided_at", "asked_at", "started_at")
_ANSWER_COLUMNS = ("answer", "approver", "approver_roles", "automatic", "reason", "answered_at")


def audit_rows(session: str, records: Sequence[StoredRecord]) -> list[AuditRow]:
    """A verified journal's calls, signals and questions of workflows, in the order in which they began."""
    rows: dict[str, AuditRow] = {}
    signals: list[AuditRow] = []
    undo_actors: dict[str, str | None] = {}  # By the path of the run that they asked for.
    undo_actor: str | None = None
    users: dict[str, str | None] = {}  # By the run's path.
    client: str | None = None
    unsent: dict[str, dict[str, Any]] = {}  # The arguments of calls that have not reached the gateway, by path.
    copied_events = count_copied_events(records)
    for record in records:
        event = to_event(record) if record.payload else None
        if isinstance(event, e.RunStarted):
            users.setdefault(event.path, event.user)
            undo_actors.setdefault(event.path, undo_actor if event.undoes else None)
            if event.origin is not None:
                client = event.origin.get("client")
        elif isinstance(event, e.ModelFinished) and event.error is None:
            unsent |= {EventPath(event.path).call(n): call.arguments for n, call in enumerate(event.reply.tool_calls)}
        elif record.type == e.UndoRequested.type:
            undo_actor = record.actor
        elif record.type == e.SignalReceived.type:
            row = AuditRow(session, record.seq, record.path, users.get(EventPath(record.path).run), client)
            row.copied = record.seq <= copied_events
            signals.append(_with_signal(row, record, event))
        elif record.type == e.StepReopened.type and record.path in rows:
            rows[record.path].copied = record.seq <= copied_events
            _reopen(rows[record.path], event)
        elif record.type.startswith(("tool.", "question.")):
            if record.path not in rows:
                user = users.get(EventPath(record.path).run)
                arguments = unsent.pop(record.path, None)
                rows[record.path] = AuditRow(session, record.seq, record.path, user, client, arguments=arguments)
                rows[record.path].actor = undo_actors.get(EventPath(record.path).run)
            row = rows[record.path]
            row.copied = record.seq <= copied_events
            row.erased = event is None
            _add_envelope(row, record)
            if event:
                _add_content(row, event)
    return sorted([*rows.values(), *signals], key=lambda row: row.seq)


def _with_signal(row: AuditRow, record: StoredRecord, event: e.Event | None) -> AuditRow:
    """Its value is left out, as a call's result is."""
    row.actor = record.actor
    row.finished_at = record.time
    row.erased = event is None
    if isinstance(event, e.SignalReceived):
        row.signal = event.name
        row.requested_at = event.sent
    return row


def _reopen(row: AuditRow, event: e.Event | None) -> None:
    """The trail keeps how the call had ended."""
    if event:
        row.trail.append(_trail_entry(event) | {"outcome": row.outcome})
    _clear(row, _ENDING_COLUMNS)
    if row.effect != "composite":
        _clear(row, (*_ATTEMPT_COLUMNS, *_ANSWER_COLUMNS))


def _clear(row: AuditRow, columns: Sequence[str]) -> None:
    for column in columns:
        setattr(row, column, None)


def _add_envelope(row: AuditRow, record: StoredRecord) -> None:
    """Who and when, which an erasure leaves."""
    if record.type in _TIME_COLUMNS:
        setattr(row, _TIME_COLUMNS[record.type], record.time)
    if record.type == e.QuestionAsked.type:
        _clear(row, _ANSWER_COLUMNS)
    elif record.type == e.QuestionAnswered.type:
        row.approver = record.actor


def _add_content(row: AuditRow, event: e.Event) -> None:
    match event:
        case e.ToolRequested():
            row.tool = event.tool
            row.arguments = event.arguments
            row.undoes = event.undoes
            return
        case e.ToolFinished():
            row.tool = event.tool
            row.outcome = event.outcome
            return
        case e.ToolDecided():
            row.decision = event.verdict
            row.rule = event.rule
        case e.QuestionAsked():
            row.tool = event.tool
            row.question = event.id
            row.cause = event.cause
            row.prompt = event.prompt
        case e.QuestionAnswered():
            decision = "approved" if event.approve else "denied"
            row.answer = "withdrawn" if event.withdrawn else decision
            row.approver_roles = list(event.roles)
            row.automatic = event.automatic
            row.reason = event.reason
        case e.ToolStarted():
            row.effect = event.effect
    if isinstance(event, e.ToolDecided | e.QuestionAnswered) and event.arguments is not None:
        row.changed_arguments = event.arguments
    row.trail.append(_trail_entry(event))


def _trail_entry(event: e.Event) -> dict[str, Any]:
    return {name: value for name, value in event.to_dict().items() if name not in _NOT_IN_TRAIL}
