"""The output of the read-only slash commands, such as /cost and /tools. An empty list says how to fill it."""

from collections import Counter
from collections.abc import Sequence

import msgspec
from rich.console import Group, RenderableType

from tierline.capabilities.shell import ProcessInfo
from tierline.channels.common import layout
from tierline.channels.common.format import format_tokens
from tierline.channels.common.screen import abbreviate
from tierline.channels.common.usage_meter import SessionUsageMeter, format_rounded_tokens
from tierline.channels.terminal.input.mentions import strip_attached_files
from tierline.coding.session import CodingSession
from tierline.core.messages import Reply, ToolMessage
from tierline.core.store import SessionSummary, Store
from tierline.orchestration.journal import read_state

_VERDICT_LABELS = {"allow": "runs", "ask": "asks", "deny": "denied"}


def describe_session(summary: SessionSummary) -> str:
    return f"{summary.session} · {summary.status} · {summary.updated.astimezone():%b %d %H:%M}"


def join_names(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")


async def sessions(bench: CodingSession) -> RenderableType:
    rows = [
        (
            "▸" if one.session == bench.session.id else " ",
            describe_session(one),
            abbreviate(strip_attached_files(one.goal), 60),
        )
        for one in await bench.sessions()
    ]
    return _grid_or_hint(rows, "This folder has no sessions yet.", "cyan", "dim", "")


async def cost(bench: CodingSession) -> RenderableType:
    meter = await _read_usage(bench)
    usd = meter.usage.usd
    money = f"${usd or 0:.4f}" if usd is not None or not meter.steps else "unknown, as the model has no known price"
    return layout.grid(
        [("Requests", f"{meter.steps:,}"), ("Tokens", format_tokens(meter.usage)), ("Cost", money)], "dim", ""
    )


async def context(bench: CodingSession, store: Store) -> RenderableType:
    thread = (await read_state(store, bench.session.id)).root
    meter = await _read_usage(bench)
    window = bench.model.window
    sizes = Counter({"Instructions": len(thread.instructions), "Tool schemas": len(msgspec.json.encode(thread.tools))})
    for message in thread.messages:
        if isinstance(message, Reply):
            sizes["Replies"] += len(message.text) + len(msgspec.json.encode(message.tool_calls))
        else:
            sizes["Tool results" if isinstance(message, ToolMessage) else "Your messages"] += len(message.text)
    counted = None if meter.workflow else meter.context
    used = counted or sizes.total() // 4  # A token is about four characters.
    room = f"of {window:,} tokens ({used / window:.0%})" if window else "tokens, of a window whose size is not known"
    shares = {name: size / sizes.total() for name, size in sizes.items() if thread.messages}
    rows = [
        (name, f"≈ {format_rounded_tokens(round(used * share))}", "█" * round(20 * share))
        for name, share in shares.items()
    ]
    total = layout.text(f"{'' if counted or not used else 'About '}{used:,} {room}")
    return Group(total, layout.grid(rows, "dim", "", "cyan"))


async def tools(bench: CodingSession) -> RenderableType:
    rows = [
        (
            tool.name,
            _VERDICT_LABELS[verdict],
            abbreviate(tool.spec.description.strip().partition("\n")[0].partition(". ")[0].rstrip(".:"), 90),
        )
        for tool, verdict in await bench.tools()
    ]
    return _grid_or_hint(rows, "The agent has no tools.", "cyan", "", "dim")


async def skills(bench: CodingSession) -> RenderableType:
    rows = [(name, abbreviate(description, 150)) for name, description in bench.skills]
    return _grid_or_hint(rows, "There are no skills. Put one in skills/NAME/SKILL.md.", "cyan", "")


async def agents(bench: CodingSession) -> RenderableType:
    rows = [(name, abbreviate(description, 150)) for name, description in bench.agents]
    return _grid_or_hint(rows, "There are no subagents. Put one in agents/NAME.md.", "cyan", "")


async def servers(bench: CodingSession) -> RenderableType:
    offered = Counter(tool.source for tool, _ in (await bench.tools() if bench.servers else ()))
    rows = [(name, f"tools: {offered[name]}", address) for name, address in bench.servers]
    return _grid_or_hint(
        rows, "There are no MCP servers. Add one to tierline.toml, under [mcp.NAME].", "cyan", "", "dim"
    )


def processes(known: Sequence[ProcessInfo]) -> RenderableType:
    rows = [
        (str(one.id), "running" if one.running else f"exit {one.exit_code}", abbreviate(one.command)) for one in known
    ]
    return _grid_or_hint(rows, "There are no background processes.", "cyan", "", "dim")


def _grid_or_hint(rows: Sequence[Sequence[str]], empty: str, *styles: str) -> RenderableType:
    return layout.grid(rows, *styles) if rows else layout.text(empty)


async def _read_usage(bench: CodingSession) -> SessionUsageMeter:
    meter = SessionUsageMeter()
    for event in await bench.session.events():
        meter.count(event)
    return meter
