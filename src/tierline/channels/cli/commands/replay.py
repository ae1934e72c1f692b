"""`tierline replay`: checks that an agent still does what an exported session shows.

It opens no store, and imports only the code that a flag or a trusted folder names.
"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, get_args

import click

from tierline.capabilities.shell import SandboxKind
from tierline.channels.cli.options import CommandFlags, config_option
from tierline.channels.common.screen import ConsoleScreen
from tierline.config.imports import load_object
from tierline.core.errors import TierlineError, UsageError
from tierline.orchestration.sync import block_on

_DIFF_STYLES = {"-": "red", "+": "green", "@": "dim"}


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--agent", metavar="MODULE:NAME", help="An Agent written in Python. By default this folder's own.")
@click.option("--deps", metavar="MODULE:NAME", help="The object that the agent reads as its deps.")
@config_option
@click.option("--strategy", metavar="NAME", help="By default the one that the session had.")
@click.option("--sandbox", type=click.Choice(get_args(SandboxKind)), help="By default the one that the session had.")
def replay(files: tuple[Path, ...], deps: str | None, **given: Any) -> int:
    """Check that the agent still does what each exported FILE shows. No model is asked, and no tool runs."""
    flags = CommandFlags(**given)
    screen = ConsoleScreen()
    code = 0
    if flags.agent and (flags.config or flags.sandbox):
        raise UsageError("--agent names a whole agent, so it does not go with --config or --sandbox.")
    for file in files:
        try:
            code = max(code, _replay_file(screen, flags, file, deps))
        except TierlineError as error:  # The other files are still worth their verdicts.
            screen.problem("error", str(error) if str(file) in str(error) else f"{file}: {error}")
            code = 2
    return code


def _replay_file(screen: ConsoleScreen, flags: CommandFlags, file: Path, deps_reference: str | None) -> int:
    from tierline.testing.replay.agent_factory import factory_from_agent, factory_from_project, placeholder_api_keys
    from tierline.testing.replay.recording import SessionRecording
    from tierline.testing.replay.runner import first_divergence

    recording = SessionRecording(file)
    with redirect_stdout(sys.stderr):
        with placeholder_api_keys(recording):
            agent = flags.python_agent
            deps = load_object(deps_reference, Path.cwd()) if deps_reference else None
        if agent:
            factory = factory_from_agent(agent, flags.strategy)
        else:
            factory = factory_from_project(flags.project(screen), recording)
        divergence = block_on(first_divergence(recording, factory, deps))
    if not divergence:
        screen.row(("same", "green"), f"  {file}", (f"  {len(recording.events):,} events", "dim"))
        return 0
    screen.row(("differs", "bold red"), f"  {file}: {divergence.headline}")
    for line in divergence.diff:
        screen.row((line, _DIFF_STYLES.get(line[0], "")))
    return 1
