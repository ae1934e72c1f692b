"""`tierline inspect`, `trust` and `allowed`: what a folder declares, and what it is allowed to do.

None of them starts or imports anything that the folder declares.
"""

from pathlib import Path
from typing import Any

import click

from tierline.channels.cli.options import CommandFlags, json_option
from tierline.channels.common.screen import ConsoleScreen, abbreviate
from tierline.coding.always_allow import AlwaysAllowRules
from tierline.coding.inspection import FolderInspection, inspect_folder
from tierline.config import trust as trusting
from tierline.config.compat.agent_files import AgentFile
from tierline.config.folder import ProjectFolder, read_folder
from tierline.config.tierline_toml import CONFIG_FILE_NAME, ProjectConfig, read_config
from tierline.core.errors import UsageError


@click.command()
@click.option("--config", metavar="FILE", help="Inspect this file and its folder, in place of ./tierline.toml.")
@json_option
def inspect(config: str | None, as_json: bool) -> None:
    """Show what this folder's configuration loads, and what it skips and why. Starts nothing."""
    screen = ConsoleScreen()
    found = inspect_folder(CommandFlags(config=config).project(screen).file, named=bool(config))
    if as_json:
        screen.json(_inspection_to_json(found))
    else:
        _print_inspection(screen, found)


@click.command()
@click.option("--revoke", is_flag=True, help="Stop trusting it.")
def trust(revoke: bool) -> None:
    """Let this folder run its code and servers, use its skills and agents, and loosen policy."""
    screen = ConsoleScreen()
    root = Path.cwd()
    if revoke:
        trusting.revoke(ProjectFolder(root))
        screen.line(f"{root} is not trusted.")
        return
    file = root / CONFIG_FILE_NAME if (root / CONFIG_FILE_NAME).exists() else None
    folder = read_folder(root, file, read_config(file) if file else ProjectConfig())
    trusting.grant(folder, "trusted")
    powers = trusting.settings_needing_trust(folder)
    screen.line(f"Trusted {root}", ", which sets:" if powers else ".")
    for power in powers:
        screen.line(f"    {power}")


@click.command()
@click.option("--forget", metavar="RULE", multiple=True, help="Ask about this again. Repeatable.")
@click.option("--forget-all", is_flag=True, help="Ask about all of them again.")
def allowed(forget: tuple[str, ...], forget_all: bool) -> None:
    """List what you have said to always allow in this folder."""
    screen = ConsoleScreen()
    allowances = AlwaysAllowRules(Path.cwd())
    rules = allowances.rules()
    if unknown := [rule for rule in forget if rule not in rules]:
        raise UsageError(f"There is no rule {unknown[0]!r:.200} here. `tierline allowed` lists them.")
    for rule in rules if forget_all else forget:
        allowances.remove(rule)
        screen.line(f"Forgot {rule}")
    for rule in () if forget else allowances.rules():
        screen.row(rule)
    if not allowances.rules():
        screen.line(f"Nothing is always allowed in {Path.cwd()}.")


def _inspection_to_json(found: FolderInspection) -> dict[str, Any]:
    folder = found.folder
    return {
        "tools": found.tools,
        "skills": [{"name": skill.name, "description": skill.description} for skill in folder.skills],
        "agents": [{"name": one.name, "description": one.description, "tools": one.tools} for one in folder.agents],
        "mcp_servers": [{"name": server.name, "transport": server.transport} for server in folder.enabled_servers],
        "problems": [
            {"file": _display_path(one.file), "message": f"Line {one.line}: {one.message}" if one.line else one.message}
            for one in found.problems
        ],
    }


def _print_inspection(screen: ConsoleScreen, found: FolderInspection) -> None:
    folder = found.folder
    sections = {
        "Tools": [(", ".join(found.tools), "")],
        "Instructions": [(_display_path(file), "") for file in found.guidance],
        "Skills": [(skill.name, abbreviate(skill.description, 80)) for skill in folder.skills],
        "Agents": [
            (agent.name, f"{abbreviate(agent.description, 60)} ({_describe_agent_tools(agent)})")
            for agent in folder.agents
        ],
        "MCP servers": [
            (one.name, f"{one.transport if one.table.enabled else 'switched off'}, from {_display_path(one.file)}")
            for one in folder.servers
        ],
        "Left out until you run `tierline trust`": [(power, "") for power in found.awaiting_trust],
    }
    for title, rows in sections.items():
        if rows:
            screen.row((title, "bold"))
        width = max((len(name) for name, _ in rows), default=0)
        for name, detail in rows:
            screen.row(f"  {name.ljust(width)}  " if detail else f"  {name}", (detail, "dim"))
    screen.row(("Problems" if found.problems else "No problems", "bold"))
    for problem in sorted(found.problems, key=lambda problem: problem.minor):
        level = ("note: ", "dim") if problem.minor else ("warning: ", "bold yellow")
        screen.row(
            f"  {_display_path(problem.file)}{f':{problem.line}' if problem.line else ''}: ", level, problem.message
        )


def _describe_agent_tools(agent: AgentFile) -> str:
    tools = "inherits its tools" if agent.tools is None else ", ".join(agent.tools) or "no tools"
    but = f", but not {', '.join(agent.denied)}" if agent.denied else ""
    return tools + but + {"deny": "; only reads", "ask": "; each write asks"}.get(agent.writes or "", "")


def _display_path(path: Path) -> str:
    return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else str(path)


COMMANDS = (inspect, trust, allowed)
