"""The terminal's key bindings. None throws typed text away: what is cleared goes into the history."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition, has_completions, is_searching
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys

from tierline.channels.slash.dispatch import is_command
from tierline.channels.terminal.ui.window import TerminalWindow

_CONFIRM_EXIT_HINT = "Press Ctrl-C again to leave"
KEY_HELP = [
    ("Enter", "Send. During a run, steer it"),
    ("Ctrl-J", "New line. So do Shift-Enter, Alt-Enter, and \\ and then Enter"),
    ("Esc", "Interrupt the run"),
    ("@", "Send a file. @file:10-20 sends those lines, and @folder/ a listing"),
    ("!", "Run a shell command yourself"),
    ("Ctrl-V", "Paste an image"),
    ("Shift-Tab", "Next mode"),
    ("↑, Ctrl-R", "Earlier messages"),
    ("Ctrl-O", "Show all of the last result or thought"),
    ("Ctrl-G", "Write in your editor"),
    ("Ctrl-D", "Leave"),
]


class KeyActions(Protocol):
    """What the keys ask of the application."""

    @property
    def is_busy(self) -> bool: ...
    def submit(self, text: str) -> bool: ...
    def interrupt(self) -> None: ...
    def cycle_mode(self) -> None: ...
    def expand(self) -> None: ...
    def exit(self) -> None: ...


def build_key_bindings(window: TerminalWindow, actions: KeyActions) -> KeyBindings:
    keys = KeyBindings()
    buffer = window.buffer
    empty = Condition(lambda: not buffer.text)
    choosing = Condition(lambda: bool(window.dialog and window.dialog.choices)) & empty

    def bind(*names: str, to: Callable[[], object], when: Callable[[], bool] = lambda: True) -> None:
        def handler(_: KeyPressEvent) -> None:
            to()

        keys.add(*names, filter=Condition(when) & ~is_searching)(handler)

    @keys.add("enter", filter=~is_searching)
    def enter(_: KeyPressEvent) -> None:
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            _on_enter(window, actions)

    @keys.add(Keys.BracketedPaste, filter=~is_searching)
    def paste(event: KeyPressEvent) -> None:
        window.paste(event.data)

    bind("escape", "enter", to=partial(buffer.insert_text, "\n"))
    bind("c-j", to=partial(buffer.insert_text, "\n"))  # Shift-Enter arrives as this too.
    bind("escape", to=partial(_on_escape, window, actions))
    bind("tab", to=partial(_on_tab, buffer), when=has_completions)
    bind("s-tab", to=actions.cycle_mode, when=~has_completions)
    bind("up", to=partial(_move_selection, window, -1), when=choosing)
    bind("down", to=partial(_move_selection, window, 1), when=choosing)
    bind("c-c", to=partial(_on_ctrl_c, window, actions))
    bind("c-d", to=actions.exit, when=empty)
    bind("c-g", to=buffer.open_in_editor)
    bind("c-o", to=actions.expand)
    bind("c-v", to=lambda: window.app.create_background_task(window.paste_image()))
    bind("c-z", to=window.app.suspend_to_background)
    bind(Keys.SIGINT, to=actions.interrupt)
    return keys


def _on_enter(window: TerminalWindow, actions: KeyActions) -> None:
    buffer = window.buffer
    dialog = window.dialog
    typed = window.typed
    if window.is_reading_clipboard:  # The message would go without its image.
        return
    if (menu := buffer.complete_state) and menu.current_completion and not is_command(typed):
        buffer.complete_state = None
        return
    if dialog and not (dialog.is_unprompted and is_command(typed)) and dialog.submit(typed):
        window.dialog = None  # At once, as more keys may be on their way.
        buffer.reset()
    elif not dialog or typed.strip():
        if dialog and dialog.is_unprompted and (is_command(typed) or not dialog.can_wait):
            # Whoever is sending messages may not have seen it yet.
            dialog.is_armed = False
            dialog.selected = None
        elif dialog:
            dialog.close()
        if actions.submit(typed):
            window.clear_to_history()


def _on_tab(buffer: Buffer) -> None:
    if (menu := buffer.complete_state) and len(menu.completions) == 1:
        buffer.apply_completion(menu.completions[0])
    else:
        buffer.complete_next()


def _on_escape(window: TerminalWindow, actions: KeyActions) -> None:
    if window.buffer.complete_state:
        window.buffer.complete_state = None
    elif window.dialog and window.dialog.can_wait:
        window.dialog.close()
    elif window.dialog and not window.dialog.is_unprompted:
        window.clear_to_history()
        window.dialog.close()
    else:
        actions.interrupt()


def _move_selection(window: TerminalWindow, by: int) -> None:
    if window.dialog and window.dialog.is_listening:
        window.dialog.move(by)


def _on_ctrl_c(window: TerminalWindow, actions: KeyActions) -> None:
    if actions.is_busy or window.dialog:
        actions.interrupt()
    elif window.buffer.text:
        window.clear_to_history()
    elif window.last_flash == _CONFIRM_EXIT_HINT:
        actions.exit()
    else:
        window.flash = _CONFIRM_EXIT_HINT
