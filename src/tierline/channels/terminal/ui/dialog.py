"""A dialog that waits for the person. Nothing that they began to type before they could read it can answer it.

No choice is made for them, and no single key answers. A dialog that opens by itself also waits for a pause in
typing.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from tierline.channels.common import layout
from tierline.channels.common.layout import StyledLine

TYPING_PAUSE_SECONDS = 0.4  # Seconds.


class DialogChoice(NamedTuple):
    label: str
    word: str = ""  # What may be typed in place of its number, as may that word's first letter.
    detail: str = ""


class TerminalDialog:
    """Its answer is the position of a choice, or text if it is `free`, or None if it was dismissed."""

    def __init__(
        self, title: str, choices: Sequence[DialogChoice] = (), *, free: bool = False, unbidden: bool = False
    ) -> None:
        self.title = title
        self.choices = choices
        self.free = free
        self.unbidden = unbidden
        self.answer: asyncio.Future[int | str | None] = asyncio.get_running_loop().create_future()
        self.armed = not unbidden
        self.stale = False  # Whether the text in the prompt was begun before it was armed, and so is a message.
        self.selected: int | None = None

    @property
    def listening(self) -> bool:
        return self.armed and not self.stale

    def move(self, by: int) -> None:
        start = self.selected if self.selected is not None else -1 if by > 0 else 0
        self.selected = (start + by) % len(self.choices)

    def chosen(self, typed: str) -> int | None:
        """The choice that Enter would make now."""
        if not self.listening:
            return None
        if not (typed := typed.strip().lower()):
            return self.selected
        spellings: list[tuple[str, ...]] = [
            (str(number), word, word[:1]) for number, (_, word, _) in enumerate(self.choices, 1)
        ]
        if self.free:  # An option may itself be a number.
            spellings = [(label.lower(),) for label, _, _ in self.choices] + spellings
        return next((at % len(self.choices) for at, known in enumerate(spellings) if typed in known), None)

    def offer(self, typed: str) -> bool:
        """Take what Enter was pressed on as the answer, if it is one."""
        if (chosen := self.chosen(typed)) is not None:
            self.close(chosen)
        elif self.listening and self.free and (typed.strip() or not self.choices):
            self.close(typed)
        return self.answer.done()

    def close(self, answer: int | str | None = None) -> None:
        if not self.answer.done():
            self.answer.set_result(answer)

    def draw(self, typed: str, width: int, room: int) -> list[StyledLine]:
        chosen = self.chosen(typed)
        shown = max(4, room - 3)
        first = max(0, (chosen or 0) - shown + 1)
        lines = [[], *layout.draw(layout.text((self.title, "bold")), width, ("? ", "bold yellow"))[-4:]]
        for at, (label, word, detail) in list(enumerate(self.choices))[first : first + shown]:
            style = "bold cyan" if at == chosen else "" if self.listening else "dim"
            mark = (f"{'▸' if at == chosen else ' '} {at + 1}. ", style)
            said = ((label, style), (f" ({word[:1]})" if word else "", "dim"), (f"  {detail}", "dim"))
            lines += [layout.row(width, mark, *said)] if detail else layout.draw(layout.text(*said), width, mark)
        if later := len(self.choices[first + shown :]):
            lines.append(layout.row(width, (f"  … {later} more", "dim")))
        return lines

    @property
    def hint(self) -> str:
        if not self.listening:
            return "Send or clear your message, then answer" if self.stale else ""
        how = "Choose or type an answer" if self.free else "Choose by number or ↑↓"
        escape = "stops" if self.unbidden else "goes back"
        return f"{how if self.choices else 'Type your answer'}, then Enter · Esc {escape}"
