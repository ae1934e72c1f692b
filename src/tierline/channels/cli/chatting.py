"""Bare `tierline`: a conversation, in a window where the terminal can draw one, and otherwise on plain lines."""

import asyncio
import os
import sys
from contextlib import redirect_stdout, suppress
from functools import partial

from tierline.channels.cli.options import Flags
from tierline.channels.cli.running import reopen
from tierline.channels.cli.screen import Screen
from tierline.config.workbench import Workbench
from tierline.core.errors import UsageError
from tierline.foundation.stores.memory import MemoryStore
from tierline.orchestration.blocking import block_on
from tierline.orchestration.commands import checked_id


def converse(flags: Flags, session: str | None, latest: bool) -> int:
    if session is not None and latest:
        raise UsageError("Give --session or --continue, but not both.")
    screen, open = Screen(), partial(_open, flags, None if session is None else checked_id(session), latest)
    dumb = os.environ.get("TERM", "").lower() in ("dumb", "unknown")
    if dumb or flags.as_json or not (screen.interactive and sys.stdout.isatty()):
        from tierline.channels.terminal.plain import Lines

        with redirect_stdout(sys.stderr):
            bench = open(screen)
        return Lines(flags, screen, bench).converse()

    from tierline.channels.terminal.chat import Chat

    chat = Chat(flags, open)
    asyncio.run(chat.converse())
    if chat.session and not isinstance(flags.journals, MemoryStore):
        with suppress(OSError):  # The terminal may have been closed.
            screen.line(("\nTo go on: ", "dim"), flags.command("--session", chat.session))
    return 0


def _open(flags: Flags, id: str | None, latest: bool, screen: Screen) -> Workbench:
    store = flags.journals
    if id is None:
        bench = block_on(Workbench.open(flags.project(screen), store, latest=latest, yes=flags.yes))
        if latest and not block_on(store.read(bench.session.id)):
            screen.problem("warning", "This folder has no session to continue, so this is a new one.")
    elif block_on(store.read(id)):
        bench, _ = reopen(screen, flags, id)
    else:
        bench = Workbench(flags.project(screen).start(store, {}), id, yes=flags.yes)
    bench.budget = flags.budget(bench.budget)
    return bench
