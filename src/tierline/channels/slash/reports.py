"""The output of the read-only slash commands, such as /cost and /tools. An empty list says how to fill it."""

from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version

import msgspec
from rich.console import Group, RenderableType

from tierline.capabilities.shell import ProcessInfo
from tierline.channels.common import layout
from tierline.channels.common.format import format_tokens
from tierline.channels.common.screen import abbreviate, styled_text
from tierline.coding.session import CodingSession
from tierline.coding.session_names import SessionNames
from tierline.core.messages import Reply, ToolMessage
from tierline.core.store import SessionSummary, Store
from tierline.governance.policy.modes import PERMISSION_MODES
from tierline.orchestration.journal import read_state
from tierline.orchestration.views.session_view import SessionView

_VERDICT_LABELS = {"allow": "runs", "ask": "asks", "deny": "denied"}


def describe_session(summary: SessionSummary) -> str:
    return f"{summary.session} · {summary.status} · {summary.updated.astimezone():%b %d %H:%M}"


def join_names(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")


async def sessions(coding: CodingSession, store: Store) -> RenderableType:
    names = SessionNames(store)
    rows = []
    for summary in await coding.sessions():
        mark = "▸" if summary.session == coding.session.id else " "
        rows.append((mark, describe_session(summary), names.title(summary)))
    return grid_or_hint(rows, "This folder has no sessions yet.", "cyan", "dim", "")


async def status(coding: CodingSession, store: Store) -> RenderableType:
    view = SessionView(keep_finished=False).load(await coding.events())
    session = coding.session.id
    name = SessionNames(store).name(session)
    window = f" of {coding.model.window:,}" if coding.model.window else ""
    rows = [
        ("Version", version("tierline")),
        ("Session", f"{name} ({session})" if name else session),
        ("Folder", str(coding.root or "")),
        ("Other folders", "\n".join(_added_folders(coding))),
        ("Configuration", "\n".join(map(str, coding.folder.tables if coding.folder else ()))),
        ("Model", coding.model.name),
        ("Effort", coding.effort or "the model's own default"),
        ("Mode", f"{coding.mode}. {PERMISSION_MODES[coding.mode]}"),
        ("Sandbox", coding.sandbox or ""),
        ("Context", "" if view.context_tokens is None else f"{view.context_tokens:,}{window} tokens"),
        ("Tokens", format_tokens(view.usage)),
        ("Cost", "" if view.usage.usd is None else f"${view.usage.usd:.4f}"),
        *(("Warning", notice) for notice in coding.notices),
    ]
    return layout.grid((row for row in rows if row[1]), "dim", "")


async def sandbox(coding: CodingSession) -> RenderableType:
    if not (shell := coding.shell):
        return styled_text("The agent has no shell, so it runs no commands.")
    if not coding.folder:
        return styled_text(shell.sandbox_problem or "An agent written in Python chooses its own sandbox.")
    if coding.sandbox == "off" or shell.sandbox_problem:
        return styled_text(shell.sandbox_problem or "The sandbox is off, so a command can do whatever you can.")
    table = coding.folder.config.workspace
    folders = [str(coding.root)] if table.write is None else table.write
    writable = [] if coding.sandbox == "read-only" else [*folders, *_added_folders(coding)]
    rows = [
        ("Sandbox", coding.sandbox or ""),
        ("Writes", "\n".join([*writable, "A temporary folder of its own"])),
        ("Hidden", "Secret files, and all of your home folder but toolchains"),
        ("Exposed", ", ".join(table.expose)),
        ("Git", "Can be read, and not changed"),
        ("Network", "On" if table.network else "Off"),
        ("Variables", ", ".join(["The usual ones for toolchains", *table.env])),
    ]
    ways = [
        ("One command", "Approve it. The question says what more it gets"),
        ("Commands like it", "/permissions allow shell+git(git commit *), or shell+network(npm install *)"),
        ("A folder", "/add-dir FOLDER"),
        ("For good", "network, env, expose or add_dirs under [workspace] in tierline.toml"),
        ("No sandbox", "Run it yourself with !COMMAND, or start with --sandbox off"),
    ]
    now = layout.grid((row for row in rows if row[1]), "dim", "")
    return Group(now, styled_text(("\nTo get more:", "bold")), layout.grid(ways, "dim", ""))


def _added_folders(coding: CodingSession) -> list[str]:
    return list(map(str, coding.workspace.added_dirs)) if coding.workspace else []


async def cost(coding: CodingSession) -> RenderableType:
    view = SessionView(keep_finished=False).load(await coding.events())
    if view.usage.usd is None and view.model_requests:
        money = "unknown, as the model has no known price"
    else:
        money = f"${view.usage.usd or 0:.4f}"
    rows = [("Requests", f"{view.model_requests:,}"), ("Tokens", format_tokens(view.usage)), ("Cost", money)]
    return layout.grid(rows, "dim", "")


async def context(coding: CodingSession, store: Store) -> RenderableType:
    root = (await read_state(store, coding.session.id)).root
    window = coding.model.window
    sizes = Counter({"Instructions": len(root.instructions), "Tool schemas": len(msgspec.json.encode(root.tools))})
    for message in root.messages:
        if isinstance(message, Reply):
            sizes["Replies"] += len(message.text) + len(msgspec.json.encode(message.tool_calls))
        else:
            sizes["Tool results" if isinstance(message, ToolMessage) else "Your messages"] += len(message.text)
    counted = _root_context_tokens(SessionView().load(await coding.events()))
    used = counted or sizes.total() // 4  # A token is about four characters.
    room = f"of {window:,} tokens ({used / window:.0%})" if window else "tokens, of a window whose size is not known"
    shares = {name: size / sizes.total() for name, size in sizes.items() if root.messages}
    rows = [(name, f"≈ {round(used * share):,}", "█" * round(20 * share)) for name, share in shares.items()]
    total = styled_text(f"{'' if counted or not used else 'About '}{used:,} {room}")
    return Group(total, layout.grid(rows, "dim", "", "cyan"))


async def tools(coding: CodingSession) -> RenderableType:
    rows = []
    for tool, verdict in await coding.tools():
        first_sentence = tool.spec.description.strip().partition("\n")[0].partition(". ")[0].rstrip(".:")
        rows.append((tool.name, _VERDICT_LABELS[verdict], abbreviate(first_sentence, 90)))
    return grid_or_hint(rows, "The agent has no tools.", "cyan", "", "dim")


async def skills(coding: CodingSession) -> RenderableType:
    rows = [(name, abbreviate(description, 150)) for name, description in coding.skills]
    return grid_or_hint(rows, "There are no skills. Put one in skills/NAME/SKILL.md.", "cyan", "")


async def agents(coding: CodingSession) -> RenderableType:
    rows = [(name, abbreviate(description, 150)) for name, description in coding.agents]
    return grid_or_hint(rows, "There are no subagents. Put one in agents/NAME.md.", "cyan", "")


async def servers(coding: CodingSession) -> RenderableType:
    offered = Counter(tool.source for tool, _ in (await coding.tools() if coding.servers else ()))
    rows = [(name, f"tools: {offered[name]}", address) for name, address in coding.servers]
    hint = "There are no MCP servers. Add one to tierline.toml, under [mcp.NAME]."
    return grid_or_hint(rows, hint, "cyan", "", "dim")


def processes(known: Sequence[ProcessInfo]) -> RenderableType:
    rows = [
        (str(one.id), "running" if one.running else f"exit {one.exit_code}", abbreviate(one.command)) for one in known
    ]
    return grid_or_hint(rows, "There are no background processes.", "cyan", "", "dim")


def grid_or_hint(rows: Sequence[Sequence[str]], empty: str, *styles: str) -> RenderableType:
    return layout.grid(rows, *styles) if rows else styled_text(empty)


def _root_context_tokens(view: SessionView) -> int | None:
    """As the provider counted them. Under a workflow, the view's count is that of a step's conversation."""
    authors = [
        message.author for message in view.messages if message.is_root and message.author in ("model", "workflow")
    ]
    return None if view.workflow or authors[-1:] == ["workflow"] else view.context_tokens
