"""A dialog that waits for the person. Nothing that they began to type before they could read it can answer it.

No choice is made for them, and no single key answers. A dialog that opens unprompted also waits for a pause in typing.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from tierline.channels.common import layout
from tierline.channels.common.layout import StyledLine
from tierline.channels.common.screen import styled_text

TYPING_PAUSE_SECONDS = 0.4


class DialogChoice(NamedTuple):
    label: str
    word: str = ""  # What may be typed in place of its number, as may that word's first letter.
    detail: str = ""


class TerminalDialog:
    """Its answer is the position of a choice, or text if it `accepts_text`, or None if it was dismissed.

    One that `can_wait` is dismissed by Esc or by a message, also if it opened unprompted.
    """

    def __init__(
        self,
        title: str,
        choices: Sequence[DialogChoice] = (),
        *,
        accepts_text: bool = False,
        unprompted: bool = False,
        can_wait: bool = False,
    ) -> None:
        self.title = title
        self.choices = choices
        self.accepts_text = accepts_text
        self.is_unprompted = unprompted
        self.can_wait = can_wait
        self.answer: asyncio.Future[int | str | None] = asyncio.get_running_loop().create_future()
        self.is_armed = not unprompted
        self.has_stale_text = False  # Text that was begun before it was armed is a message, and no answer.
        self.selected: int | None = None

    @property
    def is_listening(self) -> bool:
        return self.is_armed and not self.has_stale_text

    def move(self, by: int) -> None:
        if self.selected is None:
            self.selected = -1 if by > 0 else 0
        self.selected = (self.selected + by) % len(self.choices)

    def chosen(self, typed: str) -> int | None:
        """The choice that Enter would make now."""
        if not self.is_listening:
            return None
        if not (typed := typed.strip().lower()):
            return self.selected
        spellings: list[tuple[str, ...]] = [
            (str(number), word, word[:1]) for number, (_, word, _) in enumerate(self.choices, 1)
        ]
        if self.accepts_text:  # An option may itself be a number.
            spellings = [(label.lower(),) for label, _, _ in self.choices] + spellings
        return next((at % len(self.choices) for at, known in enumerate(spellings) if typed in known), None)

    def submit(self, typed: str) -> bool:
        """Take what Enter was pressed on as the answer, if it is one."""
        if (chosen := self.chosen(typed)) is not None:
            self.close(chosen)
        elif self.is_listening and self.accepts_text and (typed.strip() or not self.choices):
            self.close(typed)
        return self.answer.done()

    def close(self, answer: int | str | None = None) -> None:
        if not self.answer.done():
            self.answer.set_result(answer)

    def draw(self, typed: str, width: int, room: int) -> list[StyledLine]:
        chosen = self.chosen(typed)
        shown = max(4, room - 3)
        first = max(0, (chosen or 0) - shown + 1)
        plain = "" if self.is_listening else "dim"
        lines = [[], *layout.draw(styled_text((self.title, "bold")), width, ("? ", "bold yellow"))[-4:]]
        for at, (label, word, detail) in list(enumerate(self.choices))[first : first + shown]:
            style = "bold cyan" if at == chosen else plain
            mark = (f"{'▸' if at == chosen else ' '} {at + 1}. ", style)
            parts = ((label, style), (f" ({word[:1]})" if word else "", "dim"), (f"  {detail}", "dim"))
            lines += [layout.row(width, mark, *parts)] if detail else layout.draw(styled_text(*parts), width, mark)
        if later := len(self.choices[first + shown :]):
            lines.append(layout.row(width, (f"  … {later} more", "dim")))
        return lines

    @property
    def hint(self) -> str:
        if not self.is_listening:
            return "Send or clear your message, then answer" if self.has_stale_text else ""
        how = "Choose or type an answer" if self.accepts_text else "Choose by number or ↑↓"
        escape = "stops" if self.is_unprompted else "goes back"
        if self.can_wait:
            escape = "leaves it for later"
        return f"{how if self.choices else 'Type your answer'}, then Enter · Esc {escape}"
