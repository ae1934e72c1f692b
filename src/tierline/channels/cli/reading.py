"""The commands that read the store. They run nothing, and need no model or configuration."""

import click

from tierline.channels.cli.options import Flags, json_option, store_option
from tierline.channels.cli.progress import tokens
from tierline.channels.cli.screen import Screen, brief, signature
from tierline.core import events as e
from tierline.core.store import Store, Summary
from tierline.core.values import checked_name
from tierline.orchestration.blocking import block_on
from tierline.orchestration.drive import no_session
from tierline.orchestration.journal import history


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
        for id, _, goal, status, updated in found:
            screen.row(f"{id:{width}}  {status:11}  {updated.astimezone():%Y-%m-%d %H:%M}  {brief(goal, 60)}")


async def _summaries(store: Store, limit: int) -> list[Summary]:
    return [
        found._replace(status="interrupted")
        if found.status == "running" and not await store.held(found.session)
        else found
        for found in await store.sessions(limit)
    ]


@click.command()
@click.argument("session")
@store_option
@click.option("--json", "as_json", is_flag=True, help="Print each event whole, as a line of JSON.")
def log(session: str, store: str | None, as_json: bool) -> None:
    """Show the journal of a SESSION, checking its hash chain on the way."""
    screen = Screen()
    if not (records := block_on(Flags(store).existing_journals().read(checked_name(session, "A session id")))):
        raise no_session(session)
    for event in history(records):
        if as_json:
            screen.json(event.to_dict())
        else:
            when = f"{event.seq:4} {event.at.astimezone():%H:%M:%S} "
            screen.row((when, "dim"), (f"{event.type:17} ", "cyan"), (f"{event.path:16} ", "dim"), _gist(event))


def _gist(event: e.Event) -> str:
    match event:
        case e.SessionCreated():
            return f"agent {event.agent}, {event.at.astimezone():%Y-%m-%d}"
        case e.SessionForked():
            return f"from {event.parent}"
        case e.InputReceived():
            return f"{event.actor}: {brief(event.text)}{''.join(f' [{brief(file.name)}]' for file in event.files)}"
        case e.CancelRequested():
            return f"by {event.actor}"
        case e.RunFinished():
            return f"{event.status} {brief(event.error or '')}"
        case e.ContextHanded():
            return f"to {event.agent}"
        case e.ContextCompacted():
            return f"{event.how}: messages {event.start} to {event.stop}"
        case e.StrategyStarted():
            return event.name
        case e.StrategyFinished():
            return brief(event.output)
        case e.SleepStarted():
            return f"until {event.until.astimezone():%Y-%m-%d %H:%M:%S}"
        case e.ModelStarted():
            return event.model
        case e.ModelFinished(reply=reply):
            said = event.error or reply.text or f"calls {', '.join(call.name for call in reply.tool_calls)}"
            notes = [*(f"repaired: {note}" for note in reply.repairs), *(f"warning: {note}" for note in reply.warnings)]
            return f"\n{' ' * 14}".join([f"{brief(said)} ({tokens(reply.usage)})", *notes])
        case e.ToolRequested():
            return signature(event.tool, event.arguments)
        case e.ToolDecided():
            return f"{event.verdict} (rule: {brief(event.rule)})"
        case e.ToolStarted():
            return f"{event.tool} ({event.effect})"
        case e.ToolReconciled():
            return "it took effect" if event.happened else "it did not take effect"
        case e.ToolFinished():
            return f"{event.outcome}: {brief(event.value)}"
        case e.QuestionAsked():
            return f"{event.id} {brief(event.prompt)}"
        case e.QuestionAnswered():
            return f"{event.id} {_verdict(event)}"
        case e.ValueRecorded(failed=True):
            return f"failed: {brief(event.value)}"
        case e.ValueRecorded():
            return f"{event.name or 'step'} = {brief(event.value)}"
        case _:
            return ""


def _verdict(answer: e.QuestionAnswered) -> str:
    if answer.withdrawn:
        return f"withdrawn, because {answer.reason}"
    verb = "denied" if not answer.approve else "approved" if answer.value in (None, {}) else "answered"
    detail = answer.arguments or answer.value or answer.reason
    return (
        f"{verb} by {answer.actor}{' (automatic)' if answer.automatic else ''}{f': {brief(detail)}' if detail else ''}"
    )


COMMANDS = (sessions, log)
