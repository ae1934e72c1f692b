"""The commands that read the store. They run nothing, and need no model or configuration."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import click
import msgspec

from tierline.channels.cli.gist import gist
from tierline.channels.cli.options import Flags, json_option, store_option
from tierline.channels.cli.outline import Outline
from tierline.channels.cli.screen import Screen, brief
from tierline.channels.cli.tree import Tree
from tierline.config.workbench import as_it_stands
from tierline.core import events as e
from tierline.core.errors import StoreError, UsageError
from tierline.core.messages import Reply, Request, ToolMessage
from tierline.core.records import Record, erasure
from tierline.core.store import Store, Summary
from tierline.core.values import checked_name
from tierline.orchestration.blocking import block_on
from tierline.orchestration.drive import no_session
from tierline.orchestration.journal import history
from tierline.orchestration.requests import requests


@click.command()
@click.option("--limit", type=click.IntRange(1, 10**9), default=30, show_default=True, help="How many to list.")
@store_option
@json_option
def sessions(limit: int, store: str | None, as_json: bool) -> None:
    """List the latest sessions."""
    screen, found = Screen(), block_on(_summaries(Flags(store).existing_journals(), limit))
    if as_json:
        screen.json([summary._asdict() | {"updated": summary.updated.isoformat()} for summary in found])
    elif not found:
        screen.line('There are no sessions here yet. Start one with: tierline run "your goal"')
    else:
        width = max(len("SESSION"), *(len(summary.session) for summary in found))
        screen.row((f"{'SESSION':{width}}  {'STATUS':11}  {'UPDATED':16}  GOAL", "bold"))
        for one in found:
            when = f"{one.updated.astimezone():%Y-%m-%d %H:%M}"
            screen.row(f"{one.session:{width}}  {one.status:11}  {when}  {brief(one.goal, 60)}")


async def _summaries(store: Store, limit: int) -> list[Summary]:
    return [await as_it_stands(store, found) for found in await store.sessions(limit)]


@click.command()
@click.argument("session")
@click.option("--flat", is_flag=True, help="List the events, one a line, in place of the tree.")
@click.option("--request", "number", type=click.IntRange(1), metavar="N", help="Show all that model request N held.")
@store_option
@click.option("--json", "as_json", is_flag=True, help="Print each event whole, or the request, as a line of JSON.")
def log(session: str, flat: bool, number: int | None, store: str | None, as_json: bool) -> None:
    """Draw what a SESSION did and where it stands, checking its hash chain on the way."""
    screen = Screen()
    records, held = block_on(_read(Flags(store).existing_journals(), checked_name(session, "A session id")))
    if not records:
        raise no_session(session)
    if number:
        _show_request(screen, records, number, as_json)
    elif erased := erasure(records):
        for record in records[:-1]:
            _show_envelope(screen, record, as_json)
        _show_event(screen, erased, as_json)
    elif flat or as_json:
        for event in history(records):
            _show_event(screen, event, as_json)
    else:
        outline = Outline()
        try:
            for event in history(records):
                outline.add(event)
        except StoreError:  # A tree of what is left would show a run that stopped where it did not.
            screen.line("To see the events before the fault, add --flat.")
            raise
        Tree(outline, held, datetime.now(UTC)).draw(screen)


async def _read(store: Store, session: str) -> tuple[Sequence[Record], bool]:
    """A run that starts or ends during the read is not taken for one that died."""
    held = await store.held(session)
    return await store.read(session), held or await store.held(session)


def _show_event(screen: Screen, event: e.Event, as_json: bool) -> None:
    if as_json:
        screen.json(event.to_dict())
    else:
        _row(screen, event.seq, event.at, event.type, event.path, gist(event))


def _show_envelope(screen: Screen, record: Record, as_json: bool) -> None:
    if as_json:
        place = {"seq": record.seq, "at": record.time, "path": record.path, "actor": record.actor}
        screen.json({"type": record.type, **msgspec.to_builtins(place), "erased": True})
    else:
        _row(screen, record.seq, record.time, record.type, record.path, f"{record.actor}: (erased)")


def _row(screen: Screen, seq: int, at: datetime, type: str, path: str, said: str) -> None:
    screen.row((f"{seq:4} {at.astimezone():%H:%M:%S} ", "dim"), (f"{type:17} ", "cyan"), (f"{path:16} ", "dim"), said)


def _show_request(screen: Screen, records: Sequence[Record], number: int, as_json: bool) -> None:
    count = 0
    for count, (started, request) in enumerate(requests(history(records)), 1):
        if count == number and as_json:
            return screen.json({"model": started.model, "path": started.path, **msgspec.to_builtins(request)})
        if count == number:
            screen.row((f"request {number} to {started.model} at {started.path}", "bold"))
            for heading, text in _sections(request):
                screen.row((f"\n── {heading}", "cyan"))
                screen.answer(f"{text}\n")
            return None
    raise UsageError(f"There is no request {number}: this session has made {count}. The tree numbers them.")


def _sections(request: Request) -> Iterator[tuple[str, str]]:
    if request.instructions:
        yield "instructions", request.instructions
    for tool in request.tools:
        yield f"tool {tool.name}", f"{tool.description}\n{_json(tool.parameters)}"
    if request.output:
        yield "output schema", _json(request.output)
    for message in request.messages:
        if isinstance(message, Reply):
            if message.reasoning:
                yield "reasoning", message.reasoning
            calls = [f"→ {call.name} {_json(call.arguments)} ({call.id})" for call in message.tool_calls]
            yield "assistant", "\n".join(filter(None, [message.text, *calls]))
        else:
            files = [f"[{file.name}: {file.media_type}, {len(file.data):,} bytes]" for file in message.files]
            heading = f"result of {message.name} ({message.call_id})" if isinstance(message, ToolMessage) else "user"
            yield heading, "\n".join([message.text, *files])


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


COMMANDS = (sessions, log)
