"""The /commands. Each works through a `Desk`, so it is the same in the window and on plain lines."""

import difflib
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from rich.console import RenderableType

from tierline.channels.cli.screen import brief
from tierline.channels.terminal import ink, reports
from tierline.channels.terminal.dialog import Choice
from tierline.channels.terminal.mentions import as_typed
from tierline.config.workbench import Workbench
from tierline.core.errors import UsageError
from tierline.core.store import Store
from tierline.governance.modes import MODES, checked_mode

_COMMAND = re.compile(r"/([A-Za-z]+)(?:\s+(.*))?", re.DOTALL)  # So a message may begin with a path.
_KEYS = [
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


class Desk(Protocol):
    @property
    def bench(self) -> Workbench: ...
    @property
    def store(self) -> Store: ...

    def show(self, item: RenderableType) -> None: ...

    async def pick(self, title: str, choices: Sequence[Choice]) -> int | None:
        """The position of the person's choice, or None if they made none."""

    async def arrive(self, draft: str = "", *, replay: bool = True) -> None:
        """The workbench has gone to another session. `draft` is a message to offer for editing."""

    def leave(self) -> None: ...


class Command(NamedTuple):
    act: Callable[[Desk, str], Awaitable[None]]
    summary: str
    argument: str = ""
    idle: bool = False  # Whether it has to wait until no run is going on.
    firm: bool = False  # Whether it must not be stopped half-way.


def is_command(text: str) -> bool:
    return bool(_COMMAND.fullmatch(text.strip()))


def parse(text: str) -> tuple[Command, str]:
    found = _COMMAND.fullmatch(text.strip())
    assert found
    name, argument = found[1].lower(), found[2] or ""
    begun = [known for known in COMMANDS if known.startswith(name)]
    if not (command := COMMANDS.get("exit" if name == "quit" else begun[0] if len(begun) == 1 else name)):
        close = difflib.get_close_matches(name[:40], COMMANDS, 1)
        raise UsageError(f"There is no /{name:.40}. {f'Did you mean /{close[0]}?' if close else '/help lists them.'}")
    if argument and not command.argument:
        raise UsageError(f"/{name} takes nothing after it.")
    return command, argument


def _say(desk: Desk, text: str) -> None:
    desk.show(ink.text(text))


def _report(make: Callable[[Workbench], Awaitable[RenderableType]]) -> Callable[[Desk, str], Awaitable[None]]:
    async def act(desk: Desk, _: str) -> None:
        desk.show(await make(desk.bench))

    return act


async def _help(desk: Desk, _: str) -> None:
    rows = [(f"/{name} {command.argument}".strip(), command.summary) for name, command in COMMANDS.items()]
    desk.show(ink.grid([*rows, ("", ""), *_KEYS], "cyan", ""))


async def _model(desk: Desk, spec: str) -> None:
    if spec:
        desk.bench.set_model(spec)
    how = "" if spec else " Change it with /model PROVIDER:NAME. `tierline models` lists the providers."
    _say(desk, f"The model is {desk.bench.model.name}.{how}")


async def _mode(desk: Desk, name: str) -> None:
    if not name:
        rows = (("▸" if mode == desk.bench.mode else " ", mode, summary) for mode, summary in MODES.items())
        desk.show(ink.grid(rows, "cyan", "bold", "dim"))
    else:
        desk.bench.set_mode(mode := checked_mode(name.lower()))
        _say(desk, f"The mode is {mode}. {MODES[mode]}.")


async def _resume(desk: Desk, id: str) -> None:
    if not id:
        if not (others := [found for found in await desk.bench.sessions() if found.session != desk.bench.session.id]):
            raise UsageError("This folder has no other session to resume.")
        choices = [Choice(brief(as_typed(one.goal), 40), detail=reports.about(one)) for one in others]
        if (at := await desk.pick("Resume which session?", choices)) is None:
            return
        id = others[at].session
    await desk.bench.switch(id)
    _say(desk, f"Resumed session {id}.")
    await desk.arrive()


async def _fork(desk: Desk, _: str) -> None:
    parent = desk.bench.session.id
    await desk.bench.fork()
    _say(desk, f"This is now session {desk.bench.session.id}, a copy. /resume {parent} goes back.")
    await desk.arrive(replay=False)


async def _clear(desk: Desk, _: str) -> None:
    left = desk.bench.session
    await desk.bench.clear()
    _say(desk, f"This is a new conversation.{f' /resume {left.id} goes back.' if await left.events() else ''}")
    await desk.arrive()


async def _rewind(desk: Desk, argument: str) -> None:
    if not (words := re.fullmatch(r"(?:(\d{1,9})( +force)?)?", argument)):
        raise UsageError("Give a turn's number, as in /rewind 2, or nothing to choose from a list.")
    turn, parent = int(words[1]) if words[1] else None, desk.bench.session.id
    if turn is None:
        if not (turns := await desk.bench.turns()):
            raise UsageError("There is nothing to rewind yet.")
        choices = [Choice(brief(as_typed(one.text), 56), detail=f"{one.at.astimezone():%H:%M}") for one in turns]
        if (at := await desk.pick("Take files and conversation back to before which message?", choices)) is None:
            return
        turn = turns[at].number
    if not (rewound := await desk.bench.rewind(turn, force=bool(words[2]))).done:
        _say(desk, f"These files have changed since the agent wrote them: {reports.some(rewound.conflicts)}.")
        _say(desk, " ".join([*rewound.notes, f"Nothing is rewound. To overwrite those changes: /rewind {turn} force"]))
        return
    files = f"Restored {reports.some(rewound.restored)}." if rewound.restored else "No file was changed."
    _say(desk, " ".join([f"Rewound to before turn {turn}.", files, *rewound.notes]))
    desk.show(ink.text((f"The conversation as it was is session {parent}.", "dim")))
    await desk.arrive(as_typed(rewound.text), replay=False)


async def _compact(desk: Desk, _: str) -> None:
    if not (before := await desk.bench.session.events()):
        raise UsageError("There is nothing to compact yet.")
    if error := (await desk.bench.session.compact()).error:
        raise UsageError(error)
    if not any(event.type == "context.compacted" for event in await desk.bench.session.events(before[-1].seq)):
        _say(desk, "The conversation is too short to be compacted.")


async def _context(desk: Desk, _: str) -> None:
    desk.show(await reports.context(desk.bench, desk.store))


async def _processes(desk: Desk, argument: str) -> None:
    shell = desk.bench.shell
    known = shell.processes(desk.bench.session.id) if shell else []
    match argument.split():
        case []:
            desk.show(reports.processes(known))
        case ["stop", id] if shell and (found := next((one for one in known if str(one.id) == id), None)):
            await shell.stop(desk.bench.session.id, found.id)
            _say(desk, f"Stopped {id}.")
        case _:
            raise UsageError("/processes lists them, and /processes stop ID ends one of those.")


async def _exit(desk: Desk, _: str) -> None:
    desk.leave()


COMMANDS = {
    "help": Command(_help, "List commands and keys"),
    "model": Command(_model, "Show or change the model", "[SPEC]"),
    "mode": Command(_mode, "Show or change what needs your approval", "[MODE]"),
    "sessions": Command(_report(reports.sessions), "List this folder's sessions"),
    "resume": Command(_resume, "Go to another session", "[ID]", idle=True),
    "fork": Command(_fork, "Go on in a copy of this session", idle=True),
    "rewind": Command(_rewind, "Take files and conversation back", "[TURN]", idle=True, firm=True),
    "compact": Command(_compact, "Summarise the conversation, to make room", idle=True),
    "context": Command(_context, "Show what fills the context"),
    "cost": Command(_report(reports.cost), "Show tokens and money spent"),
    "tools": Command(_report(reports.tools), "List tools, and which of them ask"),
    "skills": Command(_report(reports.skills), "List skills"),
    "agents": Command(_report(reports.agents), "List subagents"),
    "mcp": Command(_report(reports.servers), "List MCP servers and their tools"),
    "processes": Command(_processes, "List background processes, or stop one", "[stop ID]"),
    "clear": Command(_clear, "Start a new conversation", idle=True),
    "exit": Command(_exit, "Leave"),
}
