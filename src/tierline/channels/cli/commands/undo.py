"""`tierline undo`: takes back the writes of a run, after showing which it can and cannot."""

import sys
from contextlib import redirect_stdout, suppress
from typing import Any

import click
import msgspec

from tierline.channels.cli.options import (
    CommandFlags,
    agent_option,
    by_option,
    json_option,
    model_options,
    permission_options,
    store_option,
)
from tierline.channels.cli.output.undo import undo_lines
from tierline.channels.cli.run_driver import EXIT_CODES, drive_run, reopen_session
from tierline.channels.common.format import format_count
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.results import UndoItem
from tierline.orchestration.journal import read_state
from tierline.orchestration.run_start import run_to_undo
from tierline.orchestration.sync import block_on


@click.command()
@click.argument("session")
@click.option("--run", type=int, metavar="N", help="The run's number. By default the latest that was no undo.")
@click.option("--dry-run", is_flag=True, help="Only show what can and cannot be undone.")
@click.option("--yes", "-y", is_flag=True, help="Start without asking, and approve what policy would ask about.")
@by_option
@agent_option
@model_options
@permission_options
@store_option
@json_option
def undo(session: str, run: int | None, dry_run: bool, by: str | None, **given: Any) -> int:
    """Take back the writes of a SESSION's run, the last first, with their tools' undo hooks."""
    flags = CommandFlags(**given)
    session = flags.session_id(session)
    screen = ConsoleScreen()
    coding_session, _ = reopen_session(screen, flags, session)
    state = block_on(read_state(flags.existing_store(), session))
    run = run_to_undo(state, run)  # Fixed now, so that a run which starts meanwhile is not the one that is undone.
    with redirect_stdout(sys.stderr):
        plan = block_on(coding_session.session.undo_plan(run=run))
    _print_plan(screen, run, plan, to_stdout=dry_run and not flags.as_json)
    if not plan and (
        others := sorted({call.run for call in state.acting_calls.values() if call.effect != "composite"})
    ):
        screen.line(f"Runs that did, for --run: {', '.join(map(str, others[-20:]))}.")
    if coding_session.workspace:
        screen.line("To take back changes to files: ", flags.command("rewind", session, with_agent=False))
    count = sum(item.status == "pending" for item in plan)
    is_under_way = state.unfinished and state.undoes == run
    if count and state.unfinished and not is_under_way:
        screen.line((f"Run {state.run} has not finished, and an undo cancels it.", "yellow"))
    if dry_run:
        code = 0
    elif not (count or is_under_way):
        screen.line("There is nothing to undo.")
        code = 0
    elif flags.yes or (screen.interactive and _confirm(screen, count)):
        return drive_run(screen, flags, coding_session, first_attempt=coding_session.undo_stream(run, by))
    elif screen.interactive:
        screen.line("Nothing was undone.")
        code = EXIT_CODES["cancelled"]
    else:
        screen.line("Nothing was undone. To go on: ", flags.command("undo", session, "--run", str(run), "--yes"))
        code = EXIT_CODES["waiting"]
    if flags.as_json:
        screen.json({"session": session, "run": run, "undo": msgspec.to_builtins(plan)})
    return code


def _print_plan(screen: ConsoleScreen, run: int, plan: list[UndoItem], *, to_stdout: bool) -> None:
    show = screen.row if to_stdout else screen.line
    show((f"The writes of run {run}, the last first:" if plan else f"Run {run} made no writes.", "bold"))
    for parts in undo_lines(plan):
        show(*parts)


def _confirm(screen: ConsoleScreen, count: int) -> bool:
    with suppress(EOFError):
        return screen.ask(f"Undo {format_count(count, 'write')}? [y/N]: ").lower() in ("y", "yes")
    return False
