"""`tierline log`: shows a session's journal. It only reads the store, and needs no model or configuration."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import click
import msgspec

from tierline.channels.cli.options import CommandFlags, store_option
from tierline.channels.cli.output.outline import SessionOutline
from tierline.channels.cli.output.tree import OutlineRenderer
from tierline.channels.common.event_summary import summarize_event
from tierline.channels.common.screen import ConsoleScreen
from tierline.core import events as e
from tierline.core.errors import StoreError, UsageError
from tierline.core.json_values import checked_name
from tierline.core.messages import Reply, Request, ToolMessage
from tierline.core.records import StoredRecord, erasure_event
from tierline.core.store import Store
from tierline.orchestration.journal import verified_events
from tierline.orchestration.runner import no_session_error
from tierline.orchestration.state.session_state import rebuild_requests
from tierline.orchestration.sync import block_on


@click.command()
@click.argument("session")
@click.option("--flat", is_flag=True, help="List the events, one a line, in place of the tree.")
@click.option("--request", "number", type=click.IntRange(1), metavar="N", help="Show all that model request N held.")
@store_option
@click.option("--json", "as_json", is_flag=True, help="Print each event whole, or the request, as a line of JSON.")
def log(session: str, flat: bool, number: int | None, store: str | None, as_json: bool) -> None:
    """Draw what a SESSION did and where it stands, checking its hash chain on the way."""
    screen = ConsoleScreen()
    flags = CommandFlags(store)
    session = flags.session_id(checked_name(session, "A session id"))
    records, held = block_on(_read_journal(flags.existing_store(), session))
    if not records:
        raise no_session_error(session)
    if number:
        _show_request(screen, records, number, as_json)
    elif erased := erasure_event(records):
        for record in records[:-1]:
            _show_erased_record(screen, record, as_json)
        _show_event(screen, erased, as_json)
    elif flat or as_json:
        for event in verified_events(records):
            _show_event(screen, event, as_json)
    else:
        outline = SessionOutline()
        try:
            for event in verified_events(records):
                outline.add(event)
        except StoreError:  # A tree of what is left would show a run that stopped where it did not.
            screen.line("To see the events before the fault, add --flat.")
            raise
        OutlineRenderer(outline, held, datetime.now(UTC)).draw(screen)


async def _read_journal(store: Store, session: str) -> tuple[Sequence[StoredRecord], bool]:
    """A run that starts or ends during the read is not taken for one that died."""
    held = await store.held(session)
    return await store.read(session), held or await store.held(session)


def _show_event(screen: ConsoleScreen, event: e.Event, as_json: bool) -> None:
    if as_json:
        screen.json(event.to_dict())
    else:
        _print_event_row(screen, event.seq, event.at, event.type, event.path, summarize_event(event))


def _show_erased_record(screen: ConsoleScreen, record: StoredRecord, as_json: bool) -> None:
    if as_json:
        envelope = {"seq": record.seq, "at": record.time, "path": record.path, "actor": record.actor}
        screen.json({"type": record.type, **msgspec.to_builtins(envelope), "erased": True})
    else:
        _print_event_row(screen, record.seq, record.time, record.type, record.path, f"{record.actor}: (erased)")


def _print_event_row(screen: ConsoleScreen, seq: int, at: datetime, type: str, path: str, text: str) -> None:
    screen.row((f"{seq:4} {at.astimezone():%H:%M:%S} ", "dim"), (f"{type:17} ", "cyan"), (f"{path:16} ", "dim"), text)


def _show_request(screen: ConsoleScreen, records: Sequence[StoredRecord], number: int, as_json: bool) -> None:
    count = 0
    for count, (started, request) in enumerate(rebuild_requests(verified_events(records)), 1):
        if count == number and as_json:
            return screen.json({"model": started.model, "path": started.path, **msgspec.to_builtins(request)})
        if count == number:
            screen.row((f"request {number} to {started.model} at {started.path}", "bold"))
            for heading, text in _request_sections(request):
                screen.row((f"\n── {heading}", "cyan"))
                screen.answer(f"{text}\n")
            return None
    raise UsageError(f"There is no request {number}: this session has made {count}. The tree numbers them.")


def _request_sections(request: Request) -> Iterator[tuple[str, str]]:
    if request.instructions:
        yield "instructions", request.instructions
    for tool in request.tools:
        yield f"tool {tool.name}", f"{tool.description}\n{_to_json(tool.parameters)}"
    if request.output:
        yield "output schema", _to_json(request.output)
    for message in request.messages:
        if isinstance(message, Reply):
            if message.reasoning:
                yield "reasoning", message.reasoning
            calls = [f"→ {call.name} {_to_json(call.arguments)} ({call.id})" for call in message.tool_calls]
            yield "assistant", "\n".join(filter(None, [message.text, *calls]))
        else:
            files = [f"[{file.name}: {file.media_type}, {len(file.data):,} bytes]" for file in message.files]
            heading = f"result of {message.name} ({message.call_id})" if isinstance(message, ToolMessage) else "user"
            yield heading, "\n".join([message.text, *files])


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
