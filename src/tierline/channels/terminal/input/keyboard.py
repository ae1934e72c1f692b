"""Reads the keyboard of a POSIX terminal, where prompt_toolkit alone would type unknown key codes as text.

A key in the CSI u or the modifyOtherKeys form becomes its traditional code. Enter with a modifier becomes Ctrl-J.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prompt_toolkit.input import Input, create_input
from prompt_toolkit.input.ansi_escape_sequences import ANSI_SEQUENCES
from prompt_toolkit.output import Output

_SHIFT = 1
_ALT = 2
_CONTROL = 4
_LOCKS = 64 | 128
_KEY_RELEASE = "3"
_KEYPAD_CHARACTERS = dict(enumerate(b"0123456789./*-+\r=,", 57399))
# The keypad's Left, Right, Up, Down, Page Up, Page Down, Home, End, Insert and Delete.
_KEYPAD_CODES = dict(enumerate(["D", "C", "A", "B", "5~", "6~", "H", "F", "2~", "3~"], 57417))
_PASTE_START = "\x1b[200~"
_PASTE_END = "\x1b[201~"
_CSI = re.compile(r"\x1b\[(?!\[)[0-?]{0,64}[@-~]")  # The Linux console's function keys begin with two brackets.
_UNFINISHED_CSI = re.compile(r"\x1b(\[[0-?]{0,64})?\Z")
_CSI_U = re.compile(r"\x1b\[(?P<code>\d+)(:\d*(:(?P<base>\d+))?)?(;(?P<modifiers>\d*)(:(?P<event>\d))?(;[\d:]*)?)?u")
_MODIFY_OTHER_KEYS = re.compile(r"\x1b\[27;(?P<modifiers>\d+);(?P<code>\d+)~")
_FUNCTION_KEY = re.compile(r"\x1b\[(?P<number>\d+);(?P<modifiers>\d+)(?P<final>[A-Z~])")
# At level 1, xterm's modifyOtherKeys tells Shift-Enter from Enter, and leaves Ctrl-C and its like as they are.
_XTERM_ON_OFF = ("\x1b[>4;1m", "\x1b[>4m")
# These have only kitty's protocol. Its flags ask for distinct codes, and for each key's place on a US keyboard.
_KITTY_ON_OFF = ("\x1b[>5u", "\x1b[<u")
_KITTY_PROTOCOL_TERMINALS = ("xterm-kitty", "alacritty")


class KeyCodeTranslator:
    """Translates a stream, in which a code may be split between two reads. Pasted text is left as it is."""

    def __init__(self) -> None:
        self._held = ""
        self._is_pasting = False

    def feed(self, data: str) -> str:
        data = self._held + data
        unfinished = _UNFINISHED_CSI.search(data)
        self._held = unfinished[0] if unfinished else ""
        return _CSI.sub(self._translate, data.removesuffix(self._held))

    def flush(self) -> str:
        """What was held back, once nothing has followed it: as a rule, the Esc key."""
        if self._is_pasting:
            return ""
        held = self._held
        self._held = ""
        return held

    def _translate(self, found: re.Match[str]) -> str:
        code = found[0]
        if code in (_PASTE_START, _PASTE_END):
            is_stray = code == _PASTE_END and not self._is_pasting
            self._is_pasting = code == _PASTE_START
            return "" if is_stray else code
        if self._is_pasting:
            return code
        if key := _CSI_U.fullmatch(code) or _MODIFY_OTHER_KEYS.fullmatch(code):
            fields = key.groupdict()
            if fields.get("event") == _KEY_RELEASE:
                return ""
            # Ctrl-C has another letter's code in a layout such as the Greek one.
            number = key["code"] if int(key["code"]) < 128 else fields.get("base") or key["code"]
            return _traditional_code(int(number), _modifiers(key))
        if key := _FUNCTION_KEY.fullmatch(code):
            if modifiers := _modifiers(key):
                code = f"\x1b[{key['number']};{modifiers + 1}{key['final']}"
            else:
                code = f"\x1b[{key['number']}~" if key["final"] == "~" else f"\x1b[{key['final']}"
        return code if code in ANSI_SEQUENCES else ""


def _modifiers(key: re.Match[str]) -> int:
    """Without Caps Lock and Num Lock."""
    return (int(key["modifiers"] or 1) - 1) & ~_LOCKS


def _traditional_code(code: int, modifiers: int) -> str:
    """Empty for a key that has none."""
    code = _KEYPAD_CHARACTERS.get(code, code)
    if code == ord("\r"):
        return "\n" if modifiers else "\r"
    if code in _KEYPAD_CODES:
        return f"\x1b[{_KEYPAD_CODES[code]}"
    if code > sys.maxunicode or modifiers & ~(_SHIFT | _ALT | _CONTROL):
        return ""
    key = chr(code)
    if key == "\t" and modifiers & _SHIFT:
        return "\x1b[Z"
    if key not in "\t\x1b\x7f\b":
        if not key.isprintable():  # Keys such as Caps Lock have codes from the private use area.
            return ""
        if modifiers & _CONTROL:
            if not (key.isascii() and (key.isalpha() or key in "@[\\]^_ ")):
                return ""
            key = chr(code & 0x1F)
        elif modifiers & _SHIFT:
            key = key.upper()
    return f"\x1b{key}" if modifiers & _ALT else key


if sys.platform != "win32":
    import fcntl
    import termios

    from prompt_toolkit.input.vt100 import Vt100Input
    from prompt_toolkit.key_binding import KeyPress

    class TerminalKeyboard(Vt100Input):
        def __init__(self, output: Output) -> None:
            super().__init__(sys.stdin)
            self._output = output
            is_kitty = os.environ.get("TERM") in _KITTY_PROTOCOL_TERMINALS
            self._report_modifiers, self._reset_modifiers = _KITTY_ON_OFF if is_kitty else _XTERM_ON_OFF
            self._translator = KeyCodeTranslator()
            self._typed_ahead = 0  # Bytes that came before raw mode, when the terminal made a line feed of Enter.

        def read_keys(self) -> list[KeyPress]:
            data = self.stdin_reader.read().encode(errors="surrogateescape")
            early = data[: self._typed_ahead]
            self._typed_ahead -= len(early)
            data = (early.replace(b"\n", b"\r") + data[len(early) :]).replace(b"\r\n", b"\r")
            self.vt100_parser.feed(self._translator.feed(data.decode(errors="surrogateescape")))
            keys = self._buffer
            self._buffer = []
            return keys

        def flush_keys(self) -> list[KeyPress]:
            self.vt100_parser.feed(self._translator.flush())
            return super().flush_keys()

        @contextmanager
        def raw_mode(self) -> Iterator[None]:
            with super().raw_mode():
                self._on_raw_mode()
                try:
                    yield
                finally:
                    self._write(self._reset_modifiers)

        @contextmanager
        def cooked_mode(self) -> Iterator[None]:
            self._write(self._reset_modifiers)
            try:
                with super().cooked_mode():
                    yield
            finally:
                self._on_raw_mode()

        def _on_raw_mode(self) -> None:
            with suppress(OSError):
                waiting = fcntl.ioctl(self.fileno(), termios.FIONREAD, bytes(4))
                self._typed_ahead = int.from_bytes(waiting, sys.byteorder)
            self._write(self._report_modifiers)

        def _write(self, code: str) -> None:
            with suppress(OSError):  # The terminal may have gone.
                self._output.write_raw(code)
                self._output.flush()


def create_keyboard(output: Output) -> Input:
    if sys.platform != "win32":
        return TerminalKeyboard(output)
    return create_input()
