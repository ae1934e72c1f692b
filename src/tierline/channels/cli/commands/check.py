"""`tierline check`: says before a deploy which stored sessions would go on with the new code. It writes nothing."""

import gc
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

import click

from tierline.channels.cli.options import json_option, sessions_argument, store_option
from tierline.channels.common.screen import ConsoleScreen
from tierline.coding.project import load_agent
from tierline.config.imports import load_object
from tierline.orchestration.sync import block_on


@click.command()
@sessions_argument
@click.option(
    "--agent", "agents", metavar="MODULE:NAME", multiple=True, required=True, help="An Agent, as it now is. Repeatable."
)
@click.option("--deps", metavar="MODULE:NAME", help="The object that its workflows read as their deps.")
@click.option(
    "--history",
    type=click.IntRange(0),
    default=1000,
    show_default=True,
    metavar="N",
    help="Try the policy on the past calls of the latest N sessions.",
)
@click.option("--strict", is_flag=True, help="Also fail if it could not tell, or if other agents have unfinished ones.")
@store_option
@json_option
def check(
    session: tuple[str, ...],
    agents: tuple[str, ...],
    deps: str | None,
    history: int,
    strict: bool,
    store: str | None,
    as_json: bool,
) -> int:
    """Say which unfinished sessions would go on with new code. Nothing is written, and no tool or model is called.

    It exits with 1 if any would not. It also lists the stored calls on which the policy now decides otherwise.
    """
    from tierline.testing.deploys import check_deploy
    from tierline.testing.replay.agent_factory import placeholder_api_keys

    screen = ConsoleScreen()
    with redirect_stdout(sys.stderr):  # What the workflows print is no part of the report.
        with placeholder_api_keys():
            loaded = [load_agent(reference) for reference in dict.fromkeys(agents)]
            given = load_object(deps, Path.cwd()) if deps else None
        gc.freeze()  # Each session leaves cycles, and to collect those need not scan all that was imported.
        report = block_on(check_deploy(loaded, store=store, sessions=session or None, deps=given, history=history))
    is_ok = report.ok and (report.is_conclusive or not strict)
    if as_json:
        screen.json({"ok": is_ok} | asdict(report))
    else:
        for line in str(report).split("\n"):
            screen.row(line)
    return 0 if is_ok else 1
