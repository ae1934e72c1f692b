"""`tierline rewind`: takes files and conversation back. It needs no model, key or trust, and runs no agent."""

import click

from tierline.channels.cli.options import CommandFlags, store_option
from tierline.channels.common.mentions import strip_attached_files
from tierline.channels.common.screen import ConsoleScreen, abbreviate
from tierline.coding.agent_builder import stored_checkpoints
from tierline.coding.agent_setup import read_origin
from tierline.coding.session_rewind import RewindScope, list_turns, rewind_session
from tierline.orchestration.session_client import SessionClient
from tierline.orchestration.sync import block_on

MAX_LISTED = 50  # Files.


@click.command()
@click.argument("session")
@click.argument("turn", type=int, required=False)
@click.option("--force", is_flag=True, help="Also overwrite files that you have changed since. A copy is kept.")
@click.option("--only", type=click.Choice(["files", "conversation"]), help="Take back that, and leave the other.")
@store_option
def rewind(session: str, turn: int | None, force: bool, only: RewindScope | None, store: str | None) -> int:
    """Go back to just before a TURN of a SESSION, with the files. With no TURN, list the turns."""
    flags = CommandFlags(store)
    screen = ConsoleScreen()
    session_store = flags.existing_store()
    session = flags.session_id(session)
    client = SessionClient(session_store, session)
    origin = block_on(read_origin(session_store, session))
    if turn is None:
        turns = list_turns(block_on(client.events()))
        for point in turns:
            when = f"{point.at.astimezone():%Y-%m-%d %H:%M}"
            screen.row(f"{point.number:3}  ", (f"{when}  ", "dim"), abbreviate(strip_attached_files(point.text), 56))
        screen.line(f"To go back: {flags.command('rewind', session, 'TURN')}" if turns else "It has no turns yet.")
        return 0
    checkpoints = stored_checkpoints(session_store, origin)
    rewound = block_on(rewind_session(session_store, session, turn, checkpoints, force=force, scope=only or "both"))
    if rewound.done:
        _print_paths(screen, "Restored:" if rewound.restored else "No file was restored.", rewound.restored)
        if rewound.removed:
            _print_paths(screen, "Removed:", rewound.removed)
        if rewound.conflicts:
            _print_paths(screen, "Your own changes were overwritten in:", rewound.conflicts)
    else:
        title = "Nothing was rewound, because these files may hold changes of your own:"
        _print_paths(screen, title, rewound.conflicts)
    for note in rewound.notes:
        screen.line(note)
    if not rewound.done:
        words = ["rewind", session, str(turn), *(["--only", only] if only else []), "--force"]
        screen.line("  To overwrite them, keeping a copy: ", flags.command(*words))
        return 1
    what = "The files are as" if only == "files" else "Back to"
    screen.line(f"{what} before turn {turn}: {abbreviate(strip_attached_files(rewound.text), 56)}")
    screen.line("  To go on: ", flags.command("run", "GOAL", "--session", rewound.session))
    screen.row(rewound.session)
    return 0


def _print_paths(screen: ConsoleScreen, title: str, paths: list[str]) -> None:
    screen.line((title, "bold"))
    for path in paths[:MAX_LISTED]:
        screen.line(f"    {path}".replace("\n", "\\n"))
    if len(paths) > MAX_LISTED:
        screen.line(f"    and {len(paths) - MAX_LISTED:,} more")
