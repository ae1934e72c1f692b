"""The slash commands. Each works through a `SlashCommandHost`, so it is the same in a window and on plain lines."""

import difflib
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from rich.console import RenderableType

from tierline.channels.common import layout
from tierline.channels.common.mentions import strip_attached_files
from tierline.channels.common.screen import abbreviate, styled_text
from tierline.channels.terminal.slash import reports
from tierline.channels.terminal.ui.dialog import DialogChoice
from tierline.coding.session import CodingSession
from tierline.core.errors import UsageError
from tierline.core.store import Store
from tierline.governance.policy.modes import PERMISSION_MODES, validate_permission_mode

_COMMAND_PATTERN = re.compile(r"/([A-Za-z]+)(?:\s+(.*))?", re.DOTALL)  # So a message may begin with a path.
_KEY_HELP = [
    ("Enter", "Send. During a run, steer it"),
    ("Alt-Enter", "New line. So does \\ and then Enter"),
    ("Esc", "Interrupt the run"),
    ("@", "Name a file, which is sent along"),
    ("Shift-Tab", "Next mode"),
    ("↑, Ctrl-R", "Earlier messages"),
    ("Ctrl-O", "Show all of the last result or thought"),
    ("Ctrl-G", "Write in your editor"),
    ("Ctrl-D", "Leave"),
]


class SlashCommandHost(Protocol):
    @property
    def coding(self) -> CodingSession: ...
    @property
    def store(self) -> Store: ...

    def show(self, item: RenderableType) -> None: ...

    async def choose(self, title: str, choices: Sequence[DialogChoice]) -> int | None:
        """The position of the person's choice, or None if they made none."""

    async def on_session_changed(self, draft: str = "", *, replay: bool = True) -> None:
        """The user has switched to another session. `draft` is a message to offer for editing."""

    def exit(self) -> None: ...


SlashCommandHandler = Callable[[SlashCommandHost, str], Awaitable[None]]


class SlashCommand(NamedTuple):
    handler: SlashCommandHandler
    summary: str
    argument: str = ""
    needs_idle: bool = False  # Whether it has to wait until no run is going on.
    uninterruptible: bool = False


def is_command(text: str) -> bool:
    return bool(_COMMAND_PATTERN.fullmatch(text.strip()))


def parse(text: str) -> tuple[SlashCommand, str]:
    found = _COMMAND_PATTERN.fullmatch(text.strip())
    assert found
    name = found[1].lower()
    argument = found[2] or ""
    matches = [known for known in COMMANDS if known.startswith(name)]
    if name == "quit":
        command = COMMANDS["exit"]
    elif name in COMMANDS:
        command = COMMANDS[name]
    elif len(matches) == 1:
        command = COMMANDS[matches[0]]
    else:
        close = difflib.get_close_matches(name[:40], COMMANDS, 1)
        advice = f"Did you mean /{close[0]}?" if close else "/help lists them."
        raise UsageError(f"There is no /{name:.40}. {advice}")
    if argument and not command.argument:
        raise UsageError(f"/{name} takes nothing after it.")
    return command, argument


def _show_text(host: SlashCommandHost, text: str) -> None:
    host.show(styled_text(text))


def _report_command(report: Callable[[CodingSession], Awaitable[RenderableType]]) -> SlashCommandHandler:
    async def handler(host: SlashCommandHost, _: str) -> None:
        host.show(await report(host.coding))

    return handler


async def _help_command(host: SlashCommandHost, _: str) -> None:
    rows = [(f"/{name} {command.argument}".strip(), command.summary) for name, command in COMMANDS.items()]
    host.show(layout.grid([*rows, ("", ""), *_KEY_HELP], "cyan", ""))


async def _model_command(host: SlashCommandHost, spec: str) -> None:
    if spec:
        host.coding.set_model(spec)
    how = "" if spec else " Change it with /model PROVIDER:NAME. `tierline models` lists the providers."
    _show_text(host, f"The model is {host.coding.model.name}.{how}")


async def _mode_command(host: SlashCommandHost, name: str) -> None:
    if not name:
        rows = (("▸" if mode == host.coding.mode else " ", mode, summary) for mode, summary in PERMISSION_MODES.items())
        host.show(layout.grid(rows, "cyan", "bold", "dim"))
    else:
        mode = validate_permission_mode(name.lower())
        host.coding.set_mode(mode)
        _show_text(host, f"The mode is {mode}. {PERMISSION_MODES[mode]}.")


async def _resume_command(host: SlashCommandHost, id: str) -> None:
    if not id:
        if not (others := [found for found in await host.coding.sessions() if found.session != host.coding.session.id]):
            raise UsageError("This folder has no other session to resume.")
        choices = [
            DialogChoice(abbreviate(strip_attached_files(one.goal), 40), detail=reports.describe_session(one))
            for one in others
        ]
        if (at := await host.choose("Resume which session?", choices)) is None:
            return
        id = others[at].session
    await host.coding.switch(id)
    _show_text(host, f"Resumed session {id}.")
    await host.on_session_changed()


async def _fork_command(host: SlashCommandHost, _: str) -> None:
    parent = host.coding.session.id
    await host.coding.fork()
    _show_text(host, f"This is now session {host.coding.session.id}, a copy. /resume {parent} goes back.")
    await host.on_session_changed(replay=False)


async def _clear_command(host: SlashCommandHost, _: str) -> None:
    previous = host.coding.session
    await host.coding.clear()
    way_back = f" /resume {previous.id} goes back." if await previous.events() else ""
    _show_text(host, f"This is a new conversation.{way_back}")
    await host.on_session_changed()


async def _rewind_command(host: SlashCommandHost, argument: str) -> None:
    if not (words := re.fullmatch(r"(?:(\d{1,9})( +force)?)?", argument)):
        raise UsageError("Give a turn's number, as in /rewind 2, or nothing to choose from a list.")
    turn = int(words[1]) if words[1] else None
    parent = host.coding.session.id
    if turn is None:
        if not (turns := await host.coding.turns()):
            raise UsageError("There is nothing to rewind yet.")
        choices = [
            DialogChoice(abbreviate(strip_attached_files(one.text), 56), detail=f"{one.at.astimezone():%H:%M}")
            for one in turns
        ]
        if (at := await host.choose("Take files and conversation back to before which message?", choices)) is None:
            return
        turn = turns[at].number
    rewound = await host.coding.rewind(turn, force=bool(words[2]))
    if not rewound.done:
        conflicts = reports.join_names(rewound.conflicts)
        advice = f"Nothing is rewound. To overwrite those changes: /rewind {turn} force"
        _show_text(host, f"These files have changed since the agent wrote them: {conflicts}.")
        _show_text(host, " ".join([*rewound.notes, advice]))
        return
    files = f"Restored {reports.join_names(rewound.restored)}." if rewound.restored else "No file was changed."
    _show_text(host, " ".join([f"Rewound to before turn {turn}.", files, *rewound.notes]))
    host.show(styled_text((f"The conversation as it was is session {parent}.", "dim")))
    await host.on_session_changed(strip_attached_files(rewound.text), replay=False)


async def _compact_command(host: SlashCommandHost, _: str) -> None:
    if not (before := await host.coding.events()):
        raise UsageError("There is nothing to compact yet.")
    if error := (await host.coding.session.compact()).error:
        raise UsageError(error)
    if not any(event.type == "context.compacted" for event in await host.coding.events(before[-1].seq)):
        _show_text(host, "The conversation is too short to be compacted.")


async def _context_command(host: SlashCommandHost, _: str) -> None:
    host.show(await reports.context(host.coding, host.store))


async def _processes_command(host: SlashCommandHost, argument: str) -> None:
    shell = host.coding.shell
    known = shell.processes(host.coding.session.id) if shell else []
    match argument.split():
        case []:
            host.show(reports.processes(known))
        case ["stop", id] if shell and (found := next((one for one in known if str(one.id) == id), None)):
            await shell.stop(host.coding.session.id, found.id)
            _show_text(host, f"Stopped {id}.")
        case _:
            raise UsageError("/processes lists them, and /processes stop ID ends one of those.")


async def _exit_command(host: SlashCommandHost, _: str) -> None:
    host.exit()


COMMANDS = {
    "help": SlashCommand(_help_command, "List commands and keys"),
    "model": SlashCommand(_model_command, "Show or change the model", "[SPEC]"),
    "mode": SlashCommand(_mode_command, "Show or change what needs your approval", "[MODE]"),
    "sessions": SlashCommand(_report_command(reports.sessions), "List this folder's sessions"),
    "resume": SlashCommand(_resume_command, "Go to another session", "[ID]", needs_idle=True),
    "fork": SlashCommand(_fork_command, "Go on in a copy of this session", needs_idle=True),
    "rewind": SlashCommand(
        _rewind_command, "Take files and conversation back", "[TURN]", needs_idle=True, uninterruptible=True
    ),
    "compact": SlashCommand(_compact_command, "Summarise the conversation, to make room", needs_idle=True),
    "context": SlashCommand(_context_command, "Show what fills the context"),
    "cost": SlashCommand(_report_command(reports.cost), "Show tokens and money spent"),
    "tools": SlashCommand(_report_command(reports.tools), "List tools, and which of them ask"),
    "skills": SlashCommand(_report_command(reports.skills), "List skills"),
    "agents": SlashCommand(_report_command(reports.agents), "List subagents"),
    "mcp": SlashCommand(_report_command(reports.servers), "List MCP servers and their tools"),
    "processes": SlashCommand(_processes_command, "List background processes, or stop one", "[stop ID]"),
    "clear": SlashCommand(_clear_command, "Start a new conversation", needs_idle=True),
    "exit": SlashCommand(_exit_command, "Leave"),
}
