"""Merges the layers of a configuration into the one `ProjectFolder` that an agent is built from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tierline.config.compat.claude_settings import ClaudeSettings
from tierline.config.folder import ProjectFolder, first_of_each_name
from tierline.config.mcp_servers import MCPServerConfig
from tierline.config.merge import merge_tables
from tierline.config.tierline_toml import ProjectConfig, RuleTable, SettingsTable
from tierline.core.errors import UsageError
from tierline.foundation.files.user_files import FileProblem, is_folder


@dataclass(frozen=True)
class ConfigLayer:
    """What applies of one folder. The paths in `table` are absolute, or begin at the workspace."""

    folder: ProjectFolder
    table: SettingsTable = field(default_factory=dict)
    is_trusted: bool = False


def merge_layers(layers: Sequence[ConfigLayer], workspace: Path) -> ProjectFolder:
    """The farthest comes first. The last gives the result its `root` and `file`."""
    folders = [layer.folder for layer in layers]
    claude_settings = [settings for folder in folders for settings in folder.claude_settings]
    problems = [problem for folder in folders for problem in folder.problems]
    problems += [problem for settings in claude_settings for problem in settings.problems]
    merged: SettingsTable = {}
    for layer in layers:
        tables = {settings.file: _as_table(settings) for settings in layer.folder.claude_settings}
        for file, table in (*tables.items(), (layer.folder.file, layer.table)):
            usable = _without_missing_folders(table, file or layer.folder.root, problems)
            merged = merge_tables(merged, usable, is_trusted=layer.is_trusted, workspace=workspace)
    if rules := merged.get("policy", {}).get("rules"):
        merged["policy"] = merged["policy"] | {"rules": _with_unique_names(rules)}
    switches = [settings.disables_hooks for settings in claude_settings if settings.disables_hooks is not None]
    hooks = [] if switches and switches[-1] else [hook for settings in claude_settings for hook in settings.hooks]
    try:
        config = msgspec.convert(merged, ProjectConfig)
    except msgspec.ValidationError as error:
        files = ", ".join(str(folder.file) for folder in folders if folder.file)
        raise UsageError(f"The settings of {files} do not go together: {error}") from None
    return ProjectFolder(
        folders[-1].root,
        folders[-1].file,
        config,
        skills=first_of_each_name(skill for folder in reversed(folders) for skill in folder.skills),
        agents=first_of_each_name(agent for folder in reversed(folders) for agent in folder.agents),
        servers=_without_disabled(_merge_servers(folders, problems), claude_settings),
        problems=problems,
        hooks=hooks,
        command_folders=[path for folder in reversed(folders) for path in folder.command_folders],
        claude_settings=claude_settings,
        tables={file: table for folder in folders for file, table in folder.tables.items()},
    )


def _as_table(settings: ClaudeSettings) -> SettingsTable:
    workspace = {
        "protect": tuple(path for rule in settings.rules for path in rule.protect),
        "read_only": tuple(path for rule in settings.rules for path in rule.read_only),
        "add_dirs": tuple(settings.add_dirs),
        "env": tuple(f"{name}={value}" for name, value in settings.env.items()),
    }
    return {"workspace": workspace} | ({"mode": settings.mode} if settings.mode else {})


def _without_missing_folders(table: SettingsTable, file: Path, problems: list[FileProblem]) -> SettingsTable:
    named = table.get("workspace", {}).get("add_dirs", ())
    if not (missing := [name for name in named if not is_folder(Path(name))]):
        return table
    # Claude Code adds folders by itself, and they stay in its file once they are gone.
    problems += [FileProblem(file, None, f"There is no folder {name}.", file.suffix == ".json") for name in missing]
    return table | {"workspace": table["workspace"] | {"add_dirs": tuple(one for one in named if one not in missing)}}


def _with_unique_names(rules: Sequence[RuleTable]) -> list[RuleTable]:
    """A rule that has the name of another file's rule does not take its place."""
    names = [rule.name for rule in rules]
    repeats = [names[:at].count(name) if name else 0 for at, name in enumerate(names)]
    return [
        msgspec.structs.replace(rule, name=f"{rule.name:.100} ({count + 1})") if count else rule
        for rule, count in zip(rules, repeats, strict=True)
    ]


def _without_disabled(servers: list[MCPServerConfig], files: Sequence[ClaudeSettings]) -> list[MCPServerConfig]:
    disabled = {(".mcp.json", name) for settings in files for name in settings.disabled_servers}
    return [one.adjusted({"enabled": False}) if (one.file.name, one.name) in disabled else one for one in servers]


def _merge_servers(folders: Sequence[ProjectFolder], problems: list[FileProblem]) -> list[MCPServerConfig]:
    """One that gives way stays listed, switched off, so that its env file stays hidden."""
    servers: list[MCPServerConfig] = []
    for folder in folders:
        for change in folder.server_changes:
            if change.table.enabled and not any(server.name == change.name for server in servers):
                problems.append(change.unusable("Give it a url or a command.").problem)
            given = msgspec.to_builtins(change.table)
            servers = [server.adjusted(given) if server.name == change.name else server for server in servers]
        taken = {server.name for server in folder.enabled_servers}
        farther = [server.adjusted({"enabled": False}) if server.name in taken else server for server in servers]
        servers = [*folder.servers, *farther]
    return servers
