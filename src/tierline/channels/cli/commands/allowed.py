"""`tierline allowed`: lists and removes the "always allow" rules of a folder."""

from pathlib import Path

import click

from tierline.channels.common.screen import ConsoleScreen
from tierline.coding.always_allow import AlwaysAllowRules
from tierline.core.errors import UsageError


@click.command()
@click.option("--forget", metavar="RULE", multiple=True, help="Ask about this again. Repeatable.")
@click.option("--forget-all", is_flag=True, help="Ask about all of them again.")
def allowed(forget: tuple[str, ...], forget_all: bool) -> None:
    """List what you have said to always allow in this folder."""
    screen = ConsoleScreen()
    always_allow = AlwaysAllowRules(Path.cwd())
    rules = always_allow.rules()
    if unknown := [rule for rule in forget if rule not in rules]:
        raise UsageError(f"There is no rule {unknown[0]!r:.200} here. `tierline allowed` lists them.")
    for rule in rules if forget_all else forget:
        always_allow.remove(rule)
        screen.line(f"Forgot {rule}")
    remaining = always_allow.rules()
    if not forget:
        for rule in remaining:
            screen.row(rule)
    if not remaining:
        screen.line(f"Nothing is always allowed in {Path.cwd()}.")
