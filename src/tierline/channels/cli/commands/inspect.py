"""`tierline inspect`: shows what a folder declares, without starting or importing any of it."""

from pathlib import Path
from typing import Any

import click

from tierline.channels.cli.options import CommandFlags, json_option
from tierline.channels.common.screen import ConsoleScreen, abbreviate
from tierline.coding.inspection import FolderInspection, inspect_folder
from tierline.config.compat.agent_files import AgentFile

_WIDEST_COLUMN = 48


@click.command()
@click.option("--config", metavar="FILE", help="Inspect this file and its folder, in place of ./tierline.toml.")
@click.option("--sources", is_flag=True, help="With --json, also give the files, rules, commands and hooks.")
@json_option
def inspect(config: str | None, sources: bool, as_json: bool) -> None:
    """Show what this folder's configuration loads, and what it skips and why. Starts nothing."""
    screen = ConsoleScreen()
    inspection = inspect_folder(CommandFlags(config=config).project(screen).file, named=bool(config))
    if as_json:
        screen.json(_inspection_to_json(inspection) | (_sources_to_json(inspection) if sources else {}))
    else:
        _print_inspection(screen, inspection)


def _inspection_to_json(inspection: FolderInspection) -> dict[str, Any]:
    folder = inspection.folder
    return {
        "tools": inspection.tools,
        "skills": [{"name": skill.name, "description": skill.description} for skill in folder.skills],
        "agents": [{"name": one.name, "description": one.description, "tools": one.tools} for one in folder.agents],
        "mcp_servers": [{"name": server.name, "transport": server.transport} for server in folder.enabled_servers],
        "problems": [
            {"file": _display_path(one.file), "message": f"Line {one.line}: {one.message}" if one.line else one.message}
            for one in inspection.problems
        ],
    }


def _sources_to_json(inspection: FolderInspection) -> dict[str, Any]:
    return {
        "settings_files": [_display_path(file) for file in _settings_files(inspection)],
        "instruction_files": [_display_path(file) for file in inspection.instruction_files],
        "rules": [
            {"verdict": rule.verdict, "rule": rule.text, "file": _display_path(rule.file)} for rule in inspection.rules
        ],
        "commands": [{"name": one.name, "file": _display_path(one.file)} for one in inspection.commands],
        "hooks": [{"hook": hook.summary, "file": _display_path(hook.file)} for hook in inspection.folder.hooks],
    }


def _print_inspection(screen: ConsoleScreen, inspection: FolderInspection) -> None:
    folder = inspection.folder
    sections = {
        "Tools": [(", ".join(inspection.tools), "")],
        "Settings": [(_short_path(file), "") for file in _settings_files(inspection)],
        "Instructions": [(_short_path(file), "") for file in inspection.instruction_files],
        "Rules": [
            (f"{rule.verdict} {rule.text}", _source(rule.file) + ("" if rule.is_needed else "; changes nothing here"))
            for rule in inspection.rules
        ],
        "Hooks": [(hook.summary, _source(hook.file)) for hook in folder.hooks],
        "Commands": [(f"/{command.name}", _source(command.file)) for command in inspection.commands],
        "Skills": [(one.name, f"{abbreviate(one.description, 80)} ({_source(one.file)})") for one in folder.skills],
        "Agents": [
            (agent.name, f"{abbreviate(agent.description, 60)} ({_describe_agent_tools(agent)}; {_source(agent.file)})")
            for agent in folder.agents
        ],
        "MCP servers": [
            (one.name, f"{one.transport if one.table.enabled else 'switched off'}, from {_short_path(one.file)}")
            for one in folder.servers
        ],
        "Left out until you run `tierline trust`": [(setting, "") for setting in inspection.awaiting_trust],
    }
    for title, rows in sections.items():
        if rows:
            screen.row((title, "bold"))
        width = max((len(name) for name, _ in rows if len(name) <= _WIDEST_COLUMN), default=0)
        for name, detail in rows:
            screen.row(f"  {name.ljust(width)}  " if detail else f"  {name}", (detail, "dim"))
    screen.row(("Problems" if inspection.problems else "No problems", "bold"))
    for problem in sorted(inspection.problems, key=lambda problem: problem.minor):
        level = ("note: ", "dim") if problem.minor else ("warning: ", "bold yellow")
        line = f":{problem.line}" if problem.line else ""
        screen.row(f"  {_short_path(problem.file)}{line}: ", level, problem.message)


def _describe_agent_tools(agent: AgentFile) -> str:
    tools = "inherits its tools" if agent.tools is None else ", ".join(agent.tools) or "no tools"
    but = f", but not {', '.join(agent.denied)}" if agent.denied else ""
    return tools + but + {"deny": "; only reads", "ask": "; each write asks"}.get(agent.writes or "", "")


def _settings_files(inspection: FolderInspection) -> list[Path]:
    return [*inspection.folder.tables, *(settings.file for settings in inspection.folder.claude_settings)]


def _source(file: Path) -> str:
    return f"from {_short_path(file)}"


def _short_path(path: Path) -> str:
    """For a person. JSON has paths that a program can open."""
    is_in_home = path.is_relative_to(Path.home()) and not path.is_relative_to(Path.cwd())
    return f"~/{path.relative_to(Path.home()).as_posix()}" if is_in_home else _display_path(path)


def _display_path(path: Path) -> str:
    return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else str(path)
