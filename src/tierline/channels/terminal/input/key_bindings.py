"""The terminal's key bindings. None throws typed text away: what is cleared goes into the history."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition, has_completions, is_searching
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys

from tierline.channels.terminal.slash.commands import is_command

if TYPE_CHECKING:
    from tierline.channels.terminal.app import TerminalApp
    from tierline.channels.terminal.ui.window import TerminalWindow

_SHIFT_ENTER = "\x1b[27;2;13~"  # From a terminal that tells it from Enter.
_CONFIRM_EXIT_HINT = "Press Ctrl-C again to leave"


def build_key_bindings(window: TerminalWindow, chat: TerminalApp) -> KeyBindings:
    keys = KeyBindings()
    buffer = window.buffer
    empty = Condition(lambda: not buffer.text)
    choosing = Condition(lambda: bool(window.dialog and window.dialog.choices)) & empty

    def bind(*names: str, to: Callable[[], object], when: Callable[[], bool] = lambda: True) -> None:
        def act(_: KeyPressEvent) -> None:
            to()

        keys.add(*names, filter=Condition(when) & ~is_searching)(act)

    @keys.add("enter", filter=~is_searching)
    def enter(event: KeyPressEvent) -> None:
        if event.data == _SHIFT_ENTER or buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor(event.data != _SHIFT_ENTER)
            buffer.insert_text("\n")
        else:
            _on_enter(window, chat)

    @keys.add(Keys.BracketedPaste, filter=~is_searching)
    def paste(event: KeyPressEvent) -> None:
        window.paste(event.data)

    bind("escape", "enter", to=partial(buffer.insert_text, "\n"))
    bind("escape", to=partial(_on_escape, window, chat))
    bind("tab", to=partial(_on_tab, buffer), when=has_completions)
    bind("s-tab", to=chat.next_mode, when=~has_completions)
    bind("up", to=partial(_move_selection, window, -1), when=choosing)
    bind("down", to=partial(_move_selection, window, 1), when=choosing)
    bind("c-c", to=partial(_on_ctrl_c, window, chat))
    bind("c-d", to=chat.leave, when=empty)
    bind("c-g", to=buffer.open_in_editor)
    bind("c-o", to=chat.expand)
    bind("c-z", to=lambda: window.app.suspend_to_background())
    bind(Keys.SIGINT, to=chat.interrupt)
    return keys


def _on_enter(window: TerminalWindow, chat: TerminalApp) -> None:
    buffer = window.buffer
    dialog = window.dialog
    typed = window.typed
    if (menu := buffer.complete_state) and menu.current_completion and not is_command(typed):
        buffer.complete_state = None
        return
    if dialog and not (dialog.unbidden and is_command(typed)) and dialog.offer(typed):
        window.dialog = None  # At once, as more keys may be on their way.
        buffer.reset()
    elif not dialog or typed.strip():
        if dialog and dialog.unbidden:
            # Whoever is sending messages may not have seen it yet.
            dialog.armed = False
            dialog.selected = None
        elif dialog:
            dialog.close()
        if chat.submit(typed):
            window.shelve()


def _on_tab(buffer: Buffer) -> None:
    if (menu := buffer.complete_state) and len(menu.completions) == 1:
        buffer.apply_completion(menu.completions[0])
    else:
        buffer.complete_next()


def _on_escape(window: TerminalWindow, chat: TerminalApp) -> None:
    if window.buffer.complete_state:
        window.buffer.complete_state = None
    elif window.dialog and not window.dialog.unbidden:
        window.shelve()
        window.dialog.close()
    else:
        chat.interrupt()


def _move_selection(window: TerminalWindow, by: int) -> None:
    if window.dialog and window.dialog.listening:
        window.dialog.move(by)


def _on_ctrl_c(window: TerminalWindow, chat: TerminalApp) -> None:
    if chat.activity or window.dialog:
        chat.interrupt()
    elif window.buffer.text:
        window.shelve()
    elif window.flashed == _CONFIRM_EXIT_HINT:
        chat.leave()
    else:
        window.flash = _CONFIRM_EXIT_HINT
