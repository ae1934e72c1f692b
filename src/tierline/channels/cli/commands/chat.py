"""Bare `tierline`: an interactive chat, in a window where the terminal can draw one, otherwise on plain lines."""

import asyncio
import os
import sys
from contextlib import redirect_stdout, suppress
from functools import partial

from tierline.channels.cli.commands.run import GoalFlags
from tierline.channels.cli.first_start import offer_model_setup
from tierline.channels.cli.run_driver import find_session, reopen_session
from tierline.channels.common.screen import ConsoleScreen
from tierline.coding.session import CodingSession
from tierline.coding.session_names import SessionNames
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.orchestration.session_client import new_session_id
from tierline.orchestration.sync import block_on


def run_chat(flags: GoalFlags, first_message: str) -> int:
    screen = ConsoleScreen()
    id = find_session(screen, flags, flags.session, latest=flags.latest)
    if id is None or not block_on(flags.session_store.read(id)):
        offer_model_setup(screen, flags)
    open_session = partial(_open_session, flags, id)
    is_dumb = os.environ.get("TERM", "").lower() in ("dumb", "unknown")
    if is_dumb or flags.as_json or not (screen.interactive and sys.stdout.isatty()):
        from tierline.channels.cli.line_chat import LineChat

        with redirect_stdout(sys.stderr):
            coding_session = open_session(screen)
        return LineChat(flags, screen, coding_session, first_message).run()

    from tierline.channels.terminal.app import TerminalApp

    chat = TerminalApp(lambda: flags.session_store, open_session, first_message)
    asyncio.run(chat.run())
    if chat.session_id and not isinstance(flags.session_store, InMemoryStore):
        with suppress(OSError):  # The terminal may have been closed.
            screen.line(("\nTo go on: ", "dim"), flags.command("--session", chat.session_id))
    return 0


def _open_session(flags: GoalFlags, id: str | None, screen: ConsoleScreen) -> CodingSession:
    store = flags.session_store
    coding_session: CodingSession
    if id is not None and block_on(store.read(id)):
        coding_session, _ = reopen_session(screen, flags, id, for_chat=True)
    else:
        setup = flags.project(screen, attended=screen.interactive).start(store, {})
        coding_session = CodingSession(setup, id or new_session_id(), yes=flags.yes)
    coding_session.budget = flags.budget(coding_session.budget)
    if flags.name is not None:
        block_on(SessionNames(store).rename(coding_session.session.id, flags.name))
    return coding_session
