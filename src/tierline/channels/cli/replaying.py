"""`tierline replay`. It opens no store, and imports only the code that a flag or a trusted folder names."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, get_args

import click

from tierline.capabilities.shell import SandboxKind
from tierline.channels.cli.options import Flags, config_option
from tierline.channels.cli.screen import Screen
from tierline.core.errors import TierlineError, UsageError
from tierline.orchestration.blocking import block_on

_STYLES = {"-": "red", "+": "green", "@": "dim"}


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--agent", metavar="MODULE:NAME", help="An Agent written in Python. By default this folder's own.")
@config_option
@click.option("--strategy", metavar="NAME", help="By default the one that the session had.")
@click.option("--sandbox", type=click.Choice(get_args(SandboxKind)), help="By default the one that the session had.")
def replay(files: tuple[Path, ...], **given: Any) -> int:
    """Check that the agent still does what each exported FILE shows. No model is asked, and no tool runs."""
    flags, screen, code = Flags(**given), Screen(), 0
    if flags.agent and (flags.config or flags.sandbox):
        raise UsageError("--agent names a whole agent, so it does not go with --config or --sandbox.")
    for file in files:
        try:
            code = max(code, _replay(screen, flags, file))
        except TierlineError as error:  # The other files are still worth their verdicts.
            screen.problem("error", str(error) if str(file) in str(error) else f"{file}: {error}")
            code = 2
    return code


def _replay(screen: Screen, flags: Flags, file: Path) -> int:
    from tierline.testing.replay.casting import from_code, from_folder, keyless
    from tierline.testing.replay.playback import first_divergence
    from tierline.testing.replay.recording import Recording

    recording = Recording(file)
    with redirect_stdout(sys.stderr):
        with keyless(recording):
            agent = flags.python_agent
        casting = from_code(agent, flags.strategy) if agent else from_folder(flags.project(screen), recording)
        divergence = block_on(first_divergence(recording, casting))
    if not divergence:
        screen.row(("same", "green"), f"  {file}", (f"  {len(recording.events):,} events", "dim"))
        return 0
    screen.row(("differs", "bold red"), f"  {file}: {divergence.headline}")
    for line in divergence.diff:
        screen.row((line, _STYLES.get(line[0], "")))
    return 1


COMMANDS = (replay,)
