"""Bare `tierline`: an interactive chat, in a window where the terminal can draw one, otherwise on plain lines."""

import asyncio
import os
import sys
from contextlib import redirect_stdout, suppress
from functools import partial

from tierline.channels.cli.options import CommandFlags
from tierline.channels.cli.run_driver import reopen_session
from tierline.channels.common.screen import ConsoleScreen
from tierline.coding.session import CodingSession
from tierline.core.errors import UsageError
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.orchestration.session_client import checked_session_id
from tierline.orchestration.sync import block_on


def run_chat(flags: CommandFlags, session: str | None, latest: bool) -> int:
    if session is not None and latest:
        raise UsageError("Give --session or --continue, but not both.")
    screen = ConsoleScreen()
    open_session = partial(_open_session, flags, None if session is None else checked_session_id(session), latest)
    is_dumb = os.environ.get("TERM", "").lower() in ("dumb", "unknown")
    if is_dumb or flags.as_json or not (screen.interactive and sys.stdout.isatty()):
        from tierline.channels.cli.line_chat import LineChat

        with redirect_stdout(sys.stderr):
            coding_session = open_session(screen)
        return LineChat(flags, screen, coding_session).run()

    from tierline.channels.terminal.app import TerminalApp

    chat = TerminalApp(lambda: flags.session_store, open_session)
    asyncio.run(chat.run())
    if chat.session_id and not isinstance(flags.session_store, InMemoryStore):
        with suppress(OSError):  # The terminal may have been closed.
            screen.line(("\nTo go on: ", "dim"), flags.command("--session", chat.session_id))
    return 0


def _open_session(flags: CommandFlags, id: str | None, latest: bool, screen: ConsoleScreen) -> CodingSession:
    store = flags.session_store
    project = flags.project(screen, attended=screen.interactive)
    if id is None:
        coding_session = block_on(CodingSession.open(project, store, latest=latest, yes=flags.yes))
        if latest and not block_on(store.read(coding_session.session.id)):
            screen.problem("warning", "This folder has no session to continue, so this is a new one.")
    elif block_on(store.read(id)):
        coding_session, _ = reopen_session(screen, flags, id)
    else:
        coding_session = CodingSession(project.start(store, {}), id, yes=flags.yes)
    coding_session.budget = flags.budget(coding_session.budget)
    return coding_session
