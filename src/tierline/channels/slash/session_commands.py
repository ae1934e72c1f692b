"""The commands that act on the conversation: they name it, copy it, take it back or go to another."""

from typing import cast, get_args

from tierline.channels.common.mentions import strip_attached_files
from tierline.channels.common.screen import abbreviate
from tierline.channels.slash import reports
from tierline.channels.slash.host import CommandChoice, SlashCommandHost, show_text
from tierline.coding.session_names import SessionNames
from tierline.coding.session_rewind import RewindResult, RewindScope
from tierline.core.errors import UsageError

_REWIND_SCOPES: dict[RewindScope, tuple[str, str]] = {
    "both": ("Files and conversation", ""),
    "files": ("Only the files", "the conversation goes on"),
    "conversation": ("Only the conversation", "the files stay as they are"),
}
_REWIND_USAGE = (
    "Give a turn's number, as in /rewind 2, or nothing to choose from a list. "
    "After it, `files` or `conversation` takes back only that."
)


async def rename(host: SlashCommandHost, name: str) -> None:
    if not name:
        raise UsageError("Give a name, as in /rename login bug.")
    name = await SessionNames(host.store).rename(host.coding.session.id, name)
    show_text(host, f"This session is now named {name}.")


async def resume(host: SlashCommandHost, wanted: str) -> None:
    names = SessionNames(host.store)
    if not wanted:
        if not (others := [found for found in await host.coding.sessions() if found.session != host.coding.session.id]):
            raise UsageError("This folder has no other session to resume.")
        choices = [
            CommandChoice(names.title(one, 40), reports.describe_session(one), f"/resume {one.session}")
            for one in others
        ]
        if (at := await host.choose("Resume which session?", choices)) is None:
            return
        wanted = others[at].session
    id = await names.resolve(wanted)
    await host.coding.switch(id)
    show_text(host, f"Resumed session {names.name(id) or id}.")
    await host.on_session_changed()


async def fork(host: SlashCommandHost, _: str) -> None:
    parent = host.coding.session.id
    await host.coding.fork()
    if await host.coding.events():
        SessionNames(host.store).mark_copy(host.coding.session.id, parent, "fork")
    show_text(host, f"This is now session {host.coding.session.id}, a copy. /resume {parent} goes back.")
    await host.on_session_changed(replay=False)


async def clear(host: SlashCommandHost, _: str) -> None:
    previous = host.coding.session
    await host.coding.clear()
    way_back = f" /resume {previous.id} goes back." if await previous.events() else ""
    show_text(host, f"This is a new conversation.{way_back}")
    await host.on_session_changed()


async def rewind(host: SlashCommandHost, argument: str) -> None:
    turn, scope, force = _parse_rewind(argument)
    if host.is_editor:
        if scope not in (None, "files"):
            raise UsageError("In an editor a rewind takes back only the files. For the conversation, use a terminal.")
        scope = "files"
    if turn is None:
        if (turn := await _choose_turn(host, scope)) is None:
            return
        if not (scope := scope or await _choose_scope(host, turn)):
            return
    parent = host.coding.session.id
    rewound = await host.coding.rewind(turn, force=force, scope=scope or "both")
    if not rewound.done:
        _show_refusal(host, rewound, _rewind_line(turn, scope))
    elif scope == "files":
        show_text(host, " ".join([f"The files are as before turn {turn}.", *_describe_files(rewound)]))
        if changed := reports.join_names([*rewound.restored, *rewound.removed]):
            host.coding.add_note(f"The user has undone your changes to these files, from turn {turn} on: {changed}.")
    else:
        files = ["The files stay as they are."] if scope == "conversation" else _describe_files(rewound)
        show_text(host, " ".join([f"Rewound to before turn {turn}.", *files]))
    if rewound.done:
        for note in rewound.notes:
            show_text(host, note)
    if rewound.session != parent:
        show_text(host, f"The conversation as it was is session {parent}.", "dim")
        await host.on_session_changed(strip_attached_files(rewound.text), replay=False)


def _parse_rewind(argument: str) -> tuple[int | None, RewindScope | None, bool]:
    words = [word.lstrip("-") if word.startswith("--") else word for word in argument.lower().split()]
    turns = [int(word) for word in words if word.isdecimal() and len(word) < 10]
    scopes = [cast(RewindScope, word) for word in words if word in get_args(RewindScope)]
    force = "force" in words and bool(turns)
    if len(turns) > 1 or len(scopes) > 1 or len(turns) + len(scopes) + force != len(words):
        raise UsageError(_REWIND_USAGE)
    return next(iter(turns), None), next(iter(scopes), None), force


def _rewind_line(turn: int, scope: RewindScope | None) -> str:
    return f"/rewind {turn}" if scope in (None, "both") else f"/rewind {turn} {scope}"


async def _choose_turn(host: SlashCommandHost, scope: RewindScope | None) -> int | None:
    if not (turns := await host.coding.turns()):
        raise UsageError("There is nothing to rewind yet.")
    choices = [
        CommandChoice(
            abbreviate(strip_attached_files(one.text), 56),
            f"{one.at.astimezone():%H:%M}",
            _rewind_line(one.number, scope),
        )
        for one in turns
    ]
    at = await host.choose("Go back to before which message?", choices)
    return None if at is None else turns[at].number


async def _choose_scope(host: SlashCommandHost, turn: int) -> RewindScope | None:
    choices = [CommandChoice(*texts, _rewind_line(turn, scope)) for scope, texts in _REWIND_SCOPES.items()]
    at = await host.choose("Take back what?", choices)
    return None if at is None else list(_REWIND_SCOPES)[at]


def _show_refusal(host: SlashCommandHost, rewound: RewindResult, line: str) -> None:
    show_text(host, f"These files have changed since the agent wrote them: {reports.join_names(rewound.conflicts)}.")
    show_text(host, " ".join([*rewound.notes, f"Nothing is rewound. To overwrite those changes: {line} force"]))


def _describe_files(rewound: RewindResult) -> list[str]:
    lists = (("Restored", rewound.restored), ("Removed", rewound.removed))
    return [f"{verb} {reports.join_names(paths)}." for verb, paths in lists if paths] or ["No file was changed."]


async def compact(host: SlashCommandHost, focus: str) -> None:
    if not (before := await host.coding.events()):
        raise UsageError("There is nothing to compact yet.")
    if error := (await host.coding.compact(focus)).error:
        raise UsageError(error)
    if not any(event.type == "context.compacted" for event in await host.coding.events(before[-1].seq)):
        show_text(host, "The conversation is too short to be compacted.")
    elif host.is_editor:
        show_text(host, "Context compacted.")


async def processes(host: SlashCommandHost, argument: str) -> None:
    shell = host.coding.shell
    known = shell.processes(host.coding.session.id) if shell else []
    match argument.split():
        case []:
            host.show(reports.processes(known))
        case ["stop", id] if shell and (found := next((one for one in known if str(one.id) == id), None)):
            await shell.stop(host.coding.session.id, found.id)
            show_text(host, f"Stopped {id}.")
        case _:
            raise UsageError("/processes lists them, and /processes stop ID ends one of those.")
