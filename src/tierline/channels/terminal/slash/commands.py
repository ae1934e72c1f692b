"""The slash commands. Each works through a `SlashCommandHost`, so it is the same in a window and on plain lines."""

import difflib
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from rich.console import RenderableType

from tierline.channels.common import layout
from tierline.channels.common.screen import abbreviate
from tierline.channels.terminal.input.mentions import strip_attached_files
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
    def bench(self) -> CodingSession: ...
    @property
    def store(self) -> Store: ...

    def show(self, item: RenderableType) -> None: ...

    async def pick(self, title: str, choices: Sequence[DialogChoice]) -> int | None:
        """The position of the person's choice, or None if they made none."""

    async def arrive(self, draft: str = "", *, replay: bool = True) -> None:
        """The workbench has gone to another session. `draft` is a message to offer for editing."""

    def leave(self) -> None: ...


class SlashCommand(NamedTuple):
    act: Callable[[SlashCommandHost, str], Awaitable[None]]
    summary: str
    argument: str = ""
    idle: bool = False  # Whether it has to wait until no run is going on.
    firm: bool = False  # Whether it must not be stopped half-way.


def is_command(text: str) -> bool:
    return bool(_COMMAND_PATTERN.fullmatch(text.strip()))


def parse(text: str) -> tuple[SlashCommand, str]:
    found = _COMMAND_PATTERN.fullmatch(text.strip())
    assert found
    name = found[1].lower()
    argument = found[2] or ""
    begun = [known for known in COMMANDS if known.startswith(name)]
    if not (command := COMMANDS.get("exit" if name == "quit" else begun[0] if len(begun) == 1 else name)):
        close = difflib.get_close_matches(name[:40], COMMANDS, 1)
        raise UsageError(f"There is no /{name:.40}. {f'Did you mean /{close[0]}?' if close else '/help lists them.'}")
    if argument and not command.argument:
        raise UsageError(f"/{name} takes nothing after it.")
    return command, argument


def _show_text(desk: SlashCommandHost, text: str) -> None:
    desk.show(layout.text(text))


def _report_command(
    make: Callable[[CodingSession], Awaitable[RenderableType]],
) -> Callable[[SlashCommandHost, str], Awaitable[None]]:
    async def act(desk: SlashCommandHost, _: str) -> None:
        desk.show(await make(desk.bench))

    return act


async def _help_command(desk: SlashCommandHost, _: str) -> None:
    rows = [(f"/{name} {command.argument}".strip(), command.summary) for name, command in COMMANDS.items()]
    desk.show(layout.grid([*rows, ("", ""), *_KEY_HELP], "cyan", ""))


async def _model_command(desk: SlashCommandHost, spec: str) -> None:
    if spec:
        desk.bench.set_model(spec)
    how = "" if spec else " Change it with /model PROVIDER:NAME. `tierline models` lists the providers."
    _show_text(desk, f"The model is {desk.bench.model.name}.{how}")


async def _mode_command(desk: SlashCommandHost, name: str) -> None:
    if not name:
        rows = (("▸" if mode == desk.bench.mode else " ", mode, summary) for mode, summary in PERMISSION_MODES.items())
        desk.show(layout.grid(rows, "cyan", "bold", "dim"))
    else:
        desk.bench.set_mode(mode := validate_permission_mode(name.lower()))
        _show_text(desk, f"The mode is {mode}. {PERMISSION_MODES[mode]}.")


async def _resume_command(desk: SlashCommandHost, id: str) -> None:
    if not id:
        if not (others := [found for found in await desk.bench.sessions() if found.session != desk.bench.session.id]):
            raise UsageError("This folder has no other session to resume.")
        choices = [
            DialogChoice(abbreviate(strip_attached_files(one.goal), 40), detail=reports.describe_session(one))
            for one in others
        ]
        if (at := await desk.pick("Resume which session?", choices)) is None:
            return
        id = others[at].session
    await desk.bench.switch(id)
    _show_text(desk, f"Resumed session {id}.")
    await desk.arrive()


async def _fork_command(desk: SlashCommandHost, _: str) -> None:
    parent = desk.bench.session.id
    await desk.bench.fork()
    _show_text(desk, f"This is now session {desk.bench.session.id}, a copy. /resume {parent} goes back.")
    await desk.arrive(replay=False)


async def _clear_command(desk: SlashCommandHost, _: str) -> None:
    left = desk.bench.session
    await desk.bench.clear()
    _show_text(desk, f"This is a new conversation.{f' /resume {left.id} goes back.' if await left.events() else ''}")
    await desk.arrive()


async def _rewind_command(desk: SlashCommandHost, argument: str) -> None:
    if not (words := re.fullmatch(r"(?:(\d{1,9})( +force)?)?", argument)):
        raise UsageError("Give a turn's number, as in /rewind 2, or nothing to choose from a list.")
    turn = int(words[1]) if words[1] else None
    parent = desk.bench.session.id
    if turn is None:
        if not (turns := await desk.bench.turns()):
            raise UsageError("There is nothing to rewind yet.")
        choices = [
            DialogChoice(abbreviate(strip_attached_files(one.text), 56), detail=f"{one.at.astimezone():%H:%M}")
            for one in turns
        ]
        if (at := await desk.pick("Take files and conversation back to before which message?", choices)) is None:
            return
        turn = turns[at].number
    if not (rewound := await desk.bench.rewind(turn, force=bool(words[2]))).done:
        _show_text(
            desk, f"These files have changed since the agent wrote them: {reports.join_names(rewound.conflicts)}."
        )
        _show_text(
            desk, " ".join([*rewound.notes, f"Nothing is rewound. To overwrite those changes: /rewind {turn} force"])
        )
        return
    files = f"Restored {reports.join_names(rewound.restored)}." if rewound.restored else "No file was changed."
    _show_text(desk, " ".join([f"Rewound to before turn {turn}.", files, *rewound.notes]))
    desk.show(layout.text((f"The conversation as it was is session {parent}.", "dim")))
    await desk.arrive(strip_attached_files(rewound.text), replay=False)


async def _compact_command(desk: SlashCommandHost, _: str) -> None:
    if not (before := await desk.bench.session.events()):
        raise UsageError("There is nothing to compact yet.")
    if error := (await desk.bench.session.compact()).error:
        raise UsageError(error)
    if not any(event.type == "context.compacted" for event in await desk.bench.session.events(before[-1].seq)):
        _show_text(desk, "The conversation is too short to be compacted.")


async def _context_command(desk: SlashCommandHost, _: str) -> None:
    desk.show(await reports.context(desk.bench, desk.store))


async def _processes_command(desk: SlashCommandHost, argument: str) -> None:
    shell = desk.bench.shell
    known = shell.processes(desk.bench.session.id) if shell else []
    match argument.split():
        case []:
            desk.show(reports.processes(known))
        case ["stop", id] if shell and (found := next((one for one in known if str(one.id) == id), None)):
            await shell.stop(desk.bench.session.id, found.id)
            _show_text(desk, f"Stopped {id}.")
        case _:
            raise UsageError("/processes lists them, and /processes stop ID ends one of those.")


async def _exit_command(desk: SlashCommandHost, _: str) -> None:
    desk.leave()


COMMANDS = {
    "help": SlashCommand(_help_command, "List commands and keys"),
    "model": SlashCommand(_model_command, "Show or change the model", "[SPEC]"),
    "mode": SlashCommand(_mode_command, "Show or change what needs your approval", "[MODE]"),
    "sessions": SlashCommand(_report_command(reports.sessions), "List this folder's sessions"),
    "resume": SlashCommand(_resume_command, "Go to another session", "[ID]", idle=True),
    "fork": SlashCommand(_fork_command, "Go on in a copy of this session", idle=True),
    "rewind": SlashCommand(_rewind_command, "Take files and conversation back", "[TURN]", idle=True, firm=True),
    "compact": SlashCommand(_compact_command, "Summarise the conversation, to make room", idle=True),
    "context": SlashCommand(_context_command, "Show what fills the context"),
    "cost": SlashCommand(_report_command(reports.cost), "Show tokens and money spent"),
    "tools": SlashCommand(_report_command(reports.tools), "List tools, and which of them ask"),
    "skills": SlashCommand(_report_command(reports.skills), "List skills"),
    "agents": SlashCommand(_report_command(reports.agents), "List subagents"),
    "mcp": SlashCommand(_report_command(reports.servers), "List MCP servers and their tools"),
    "processes": SlashCommand(_processes_command, "List background processes, or stop one", "[stop ID]"),
    "clear": SlashCommand(_clear_command, "Start a new conversation", idle=True),
    "exit": SlashCommand(_exit_command, "Leave"),
}
