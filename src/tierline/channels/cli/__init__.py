"""The `tierline` command. A user's mistake ends in one message and exit code 2, never in a traceback."""

import io
import logging
import sys
from typing import Any

import click

from tierline.channels.cli import (
    auditing,
    chatting,
    cluster,
    completing,
    costing,
    doctor,
    editing,
    evaluating,
    explaining,
    fleet,
    inspecting,
    keeping,
    models,
    reading,
    replaying,
    rewinding,
    running,
    service,
    serving,
    steering,
    storing,
    telegram,
)
from tierline.channels.cli.options import Flags, run_options, strategy_option
from tierline.channels.cli.screen import Screen
from tierline.core.errors import TierlineError
from tierline.foundation.log_escaping import escape_record

SECTIONS = {
    "Run and steer": (running, steering, rewinding),
    "Set up and check": (inspecting, explaining, models, doctor, completing),
    "Read and keep sessions": (reading, costing, auditing, keeping, storing),
    "Test an agent": (replaying, evaluating),
    "Serve people and programs": (service, serving, editing, telegram),
    "Scale out": (fleet, cluster),
}


class _Sectioned(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, modules in SECTIONS.items():
            commands = (command for module in modules for command in module.COMMANDS)
            with formatter.section(heading):
                formatter.write_dl([(one.name.ljust(width), one.get_short_help_str(limit=200)) for one in commands])


@click.group(
    cls=_Sectioned,
    commands=[command for modules in SECTIONS.values() for module in modules for command in module.COMMANDS],
    invoke_without_command=True,
    subcommand_metavar="[COMMAND [ARGS]...]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.option("--continue", "-c", "latest", is_flag=True, help="Go on with this folder's last conversation.")
@click.option("--session", metavar="ID", help="Go on with this conversation, or start it under this id.")
@strategy_option
@run_options
@click.version_option(package_name="tierline")
@click.pass_context
def cli(ctx: click.Context, /, session: str | None, latest: bool, **given: Any) -> int:
    """Talk to an agent that works in this folder. For one task instead: tierline run "your goal"

    \b
    Exit codes: 0 completed, 1 failed, 2 bad usage or input,
    3 waiting for a person, 4 a limit was met, 130 cancelled.
    """
    if ctx.invoked_subcommand is None:
        return chatting.converse(Flags(**given), session, latest)
    if any(ctx.get_parameter_source(name) is click.ParameterSource.COMMANDLINE for name in ctx.params):
        raise click.UsageError(f"A command's flags go after its name: tierline {ctx.invoked_subcommand} --help")
    return 0


completing.offer_sessions(cli)


def main() -> None:
    logging.getLogger("tierline.warnings").addHandler(logging.NullHandler())  # The screen shows those.
    if logging.lastResort:  # It prints what libraries log, and they quote clients and servers too.
        logging.lastResort.addFilter(escape_record)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A model may write what the terminal's encoding lacks.
            stream.reconfigure(errors="replace")
    try:
        sys.exit(cli.main(prog_name="tierline", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (TierlineError, OSError) as error:
        Screen().problem("error", str(error))
        sys.exit(2)
    except click.Abort:
        sys.exit(130)
