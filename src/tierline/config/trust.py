"""Folder trust: which settings need it, and the user's grants, which are kept outside the folder.

A folder that was only downloaded cannot run code, loosen policy or reach beyond itself. A grant goes by the path of
the folder's tierline.toml, whether or not that exists, and there are two kinds. Trusting covers every later run
there. Naming the file with --config covers that run, and the resuming of sessions that were started that way.

The first release neither read Claude Code's settings nor applied a folder's own in its subfolders. So its grants do not
cover those, and only a grant that is marked as *complete* does.
"""

import dataclasses
import os
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from tierline.config.compat.claude_hooks import HookConfig
from tierline.config.folder import COMMAND_FOLDER, ProjectFolder
from tierline.config.merge import values_left
from tierline.config.repository import has_same_settings, in_main_checkout
from tierline.config.tierline_toml import (
    CONFIG_FILE_NAME,
    MCPServerTable,
    MemoryTable,
    PolicyTable,
    ProjectConfig,
    WebTable,
    embedder_name,
)
from tierline.core.json_values import digest
from tierline.foundation.system.dirs import user_data_dir

TrustGrantKind = Literal["trusted", "named"]
PERMISSIVE_SETTINGS = ("auto-edit", "auto", "full", "off")  # The modes and the sandbox that go beyond the defaults.
MAX_SHOWN = 10  # Names of skills, of agents or of Claude Code's rules.
_STRICT_SETTINGS = ("plan", "ask", "read-only", "workspace-write")
_COMPLETE = b"complete\n"


def grant(folder: ProjectFolder, kind: TrustGrantKind) -> None:
    marker = _grant_path(folder, kind)
    marker.parent.mkdir(0o700, parents=True, exist_ok=True)
    marker.write_bytes((_COMPLETE if kind == "trusted" else b"") + os.fsencode(folder.file or folder.root) + b"\n")


def revoke(folder: ProjectFolder) -> None:
    for kind in ("trusted", "named"):
        _grant_path(folder, kind).unlink(missing_ok=True)


def is_granted(folder: ProjectFolder, kind: TrustGrantKind) -> bool:
    return _grant_path(folder, kind).exists()


def is_completely_trusted(folder: ProjectFolder) -> bool:
    """By a grant of its own, or by that of the main checkout, in a linked worktree that has the same settings."""
    if _has_complete_grant(folder):
        return True
    main = in_main_checkout(folder.root)
    return main is not None and _has_complete_grant(ProjectFolder(main)) and has_same_settings(folder.root, main)


def grant_file(root: Path) -> Path:
    return _grant_path(ProjectFolder(root), "trusted")


def record_choice(subject: str, setting: str) -> None:
    """Note that the user chose a mode, a sandbox or one more folder, for a folder or an agent."""
    if not was_chosen(subject, setting):
        _choice_path(subject, setting).parent.mkdir(0o700, parents=True, exist_ok=True)
        _choice_path(subject, setting).touch()


def was_chosen(subject: str, setting: str) -> bool:
    """Whether a session's record of such a choice may be believed. A store can come from anywhere."""
    return setting in _STRICT_SETTINGS or _choice_path(subject, setting).exists()


def tool_sources(folder: ProjectFolder) -> list[str]:
    """What gives tools and needs trust, as the user would want it shown."""
    config = folder.config
    web = config.web if config.web and config.web.enabled else None
    reach = ["the public web"]
    if web and web.allow_private:
        reach.append("private addresses")
    if web and web.search_url:
        reach.append(web.search_url)
    embedder = config.knowledge.embedder if config.knowledge and config.knowledge.embedder else "nothing"
    into = f", into {config.knowledge.store}" if config.knowledge and config.knowledge.store else ""
    memory_embedder = config.memory and embedder_name(config.memory.embedder)
    embedded = f", embedded with {memory_embedder}" if memory_embedder else ""
    settings = {
        f"tools (runs {', '.join(config.tools)})": config.tools,
        **{f"MCP server {server.name} ({server.summary})": True for server in folder.enabled_servers},
        **{
            f"remote agent {name} (calls {table.url}, with {table.token_env or 'no token'})": True
            for name, table in config.a2a.items()
        },
        f"skills ({_join_names([skill.name for skill in folder.skills])})": folder.skills,
        f"agents ({_join_names([agent.name for agent in folder.agents])})": folder.agents,
        f"web (reaches {', '.join(reach)})": web,
        f"memory (your notes from other sessions{embedded})": config.memory and config.memory.enabled,
        f"knowledge (reads {folder.knowledge}, and embeds it with {embedder}{into})": _reaches_outside(folder),
    }
    return [setting for setting, value in settings.items() if value]


def settings_needing_trust(folder: ProjectFolder) -> list[str]:
    """All that needs trust, but for Claude Code's settings and commands."""
    config = folder.config
    workspace = config.workspace
    changed = [change.name for change in folder.server_changes if change.table.enabled]
    servers = [f"{name} at {table.get('base_url', 'its usual URL')}" for name, table in config.providers.items()]
    allowing = [str(rule.build()) for rule in config.policy.rules if rule.verdict == "allow"]
    settings = {
        f"policy.allow ({', '.join(config.policy.allow)})": config.policy.allow,
        f"policy.rules ({'; '.join(allowing)})": allowing,
        f"policy.taint ({config.policy.taint})": config.policy.taint != "ask",
        f"policy.taint_exempt ({', '.join(config.policy.taint_exempt)})": config.policy.taint_exempt,
        f"policy.redact (hides {', '.join(config.policy.redact)} from the journal)": config.policy.redact,
        "policy.writes (allow)": config.policy.writes == "allow",
        f"mode ({config.mode})": config.mode in PERMISSIVE_SETTINGS,
        f"sandbox ({config.sandbox})": config.sandbox in PERMISSIVE_SETTINGS,
        "workspace.network (commands reach the network)": config.workspace.network,
        f"workspace.env ({', '.join(entry.partition('=')[0] for entry in workspace.env)})": workspace.env,
        f"workspace.expose ({', '.join(workspace.expose)})": workspace.expose,
        f"workspace.add_dirs (reads and writes {', '.join(workspace.add_dirs)})": workspace.add_dirs,
        f"changes to MCP servers ({', '.join(changed)})": changed,
        f"base_url ({config.base_url})": config.base_url,
        f"providers ({', '.join(servers)})": config.providers,
        "model_settings.headers": config.model_settings.headers,
        "model_settings.extra_body": config.model_settings.extra_body,
        "model_settings.price": config.model_settings.price,
        "model_settings.base_model": config.model_settings.base_model,
        "model_settings.server_tools": config.model_settings.server_tools,
    }
    return [*tool_sources(folder), *(setting for setting, value in settings.items() if value)]


def claude_settings_needing_trust(folder: ProjectFolder) -> list[str]:
    found = [f"commands (from {COMMAND_FOLDER})"] if folder.command_folders else []
    for file in folder.claude_settings:
        settings = {
            f"allow ({_join_names([rule.text for rule in file.allow_rules])})": file.allow_rules,
            f"additionalDirectories (reads and writes {', '.join(file.add_dirs)})": file.add_dirs,
            f"defaultMode ({file.mode})": file.mode in PERMISSIVE_SETTINGS,
            f"env ({', '.join(file.env)})": file.env,
            "disableAllHooks (also your own)": file.disables_hooks,
        }
        shown = [*(setting for setting, value in settings.items() if value), *map(_describe_hook, file.hooks)]
        found += [f".claude/{file.file.name}: {setting}" for setting in shown]
    return found


def settings_awaiting_trust(folder: ProjectFolder, *, has_trust: bool) -> list[str]:
    """Without a complete grant. `has_trust` says whether one of another kind covers the folder."""
    return [*([] if has_trust else settings_needing_trust(folder)), *claude_settings_needing_trust(folder)]


def restrict_claude_settings(folder: ProjectFolder) -> ProjectFolder:
    restricted = [settings.restrictions() for settings in folder.claude_settings]
    return dataclasses.replace(folder, claude_settings=restricted, command_folders=[])


def restrict_to_untrusted(folder: ProjectFolder) -> ProjectFolder:
    """What applies without trust. Rules that ask or deny still do, since they can only make a run safer."""
    config = folder.config
    writes = config.policy.writes if config.policy.writes != "allow" else "ask"
    rules = tuple(rule for rule in config.policy.rules if rule.verdict != "allow")
    policy = PolicyTable(ask=config.policy.ask, deny=config.policy.deny, rules=rules, writes=writes)
    settings = replace(config.model_settings, headers={}, extra_body={}, price=None, base_model=None, server_tools=())
    config = replace(config, tools=(), base_url=None, providers={}, model_settings=settings, policy=policy)
    knowledge = None if _reaches_outside(folder) else config.knowledge
    # It may switch off what the user or a farther folder switched on.
    memory = MemoryTable(enabled=False) if config.memory and not config.memory.enabled else None
    web = WebTable(enabled=False) if config.web and not config.web.enabled else None
    config = replace(config, mcp={}, a2a={}, memory=memory, web=web, knowledge=knowledge)
    defaults = {
        name: getattr(ProjectConfig(), name)
        for name in ("mode", "sandbox")
        if getattr(config, name) in PERMISSIVE_SETTINGS
    }
    workspace = replace(config.workspace, network=False, env=(), expose=(), add_dirs=())
    config = replace(config, workspace=workspace, **defaults)
    servers = [server.adjusted({"enabled": False}) for server in folder.servers]  # Their env files stay hidden.
    return dataclasses.replace(
        restrict_claude_settings(folder),
        config=config,
        skills=[],
        agents=[],
        servers=servers,
        problems=[],
        server_changes=[
            dataclasses.replace(change, table=MCPServerTable(enabled=False))
            for change in folder.server_changes
            if not change.table.enabled
        ],
        tables={file: values_left(config, table) for file, table in folder.tables.items()},
    )


def _has_complete_grant(folder: ProjectFolder) -> bool:
    try:
        return _grant_path(folder, "trusted").read_bytes().startswith(_COMPLETE)
    except OSError:
        return False


def _reaches_outside(folder: ProjectFolder) -> bool:
    if not (folder.knowledge and (table := folder.config.knowledge)):
        return False
    remote = bool(table.store) or table.embedder not in ("local", True, False)
    return remote or not folder.knowledge.is_relative_to(folder.root.resolve())


def _describe_hook(hook: HookConfig) -> str:
    """A script is not shown, as one in a file is not. A part of it could mislead."""
    lines = hook.command_line.strip().count("\n") + 1
    shown = hook if lines == 1 else dataclasses.replace(hook, command=f"a script of {lines} lines", args=None)
    return f"hook ({shown.summary})"


def _join_names(names: list[str]) -> str:
    return ", ".join(names[:MAX_SHOWN]) + (f" and {len(names) - MAX_SHOWN} more" if len(names) > MAX_SHOWN else "")


def _choice_path(subject: str, setting: str) -> Path:
    name = setting if setting in PERMISSIVE_SETTINGS else digest(os.fsencode(setting))
    return user_data_dir() / "trust" / f"chosen-{name}-{digest(os.fsencode(subject))}"


def _grant_path(folder: ProjectFolder, kind: str) -> Path:
    return user_data_dir() / "trust" / f"{kind}-{digest(os.fsencode(folder.file or folder.root / CONFIG_FILE_NAME))}"
