"""The escape codes that call a person back to the terminal: the bell, and a desktop notification."""

from collections.abc import Mapping

from tierline.channels.common.screen import abbreviate
from tierline.foundation.text.escaping import escape_controls

_BELL = "\a"
# By TERM_PROGRAM or TERM. Another terminal might print the code, or take it for something else.
_OSC_9_TERMINALS = {"iTerm.app", "WezTerm", "ghostty", "xterm-ghostty", "xterm-kitty"}
_OSC_777_TERMINALS = {"foot", "foot-extra"}


def notification_codes(text: str, environment: Mapping[str, str]) -> str:
    if "TMUX" in environment or "STY" in environment:  # A multiplexer passes on only the bell.
        return _BELL
    names = {environment.get("TERM_PROGRAM"), environment.get("TERM")}
    text = escape_controls(abbreviate(text))
    if names & _OSC_9_TERMINALS:
        return f"\x1b]9;Tierline: {text}\x1b\\{_BELL}"
    if names & _OSC_777_TERMINALS:
        return f"\x1b]777;notify;Tierline;{text}\x1b\\{_BELL}"
    return _BELL
