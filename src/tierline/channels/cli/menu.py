"""A numbered menu on plain lines."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import UsageError

T = TypeVar("T")


def ask_for_choice(screen: ConsoleScreen, choices: Mapping[str, T], parse: Callable[[str], T] | None = None) -> T:
    """`choices` are by their labels. `parse` takes any other answer, and raises `UsageError` to have it asked again."""
    numbered = {str(number): label for number, label in enumerate(choices, 1)}
    for number, label in numbered.items():
        screen.line((f"{number:>3}. ", "cyan"), label)
    while True:
        typed = screen.ask("Your choice: ")
        if (label := numbered.get(typed, typed)) in choices:
            return choices[label]
        if not (parse and typed) or typed.isdigit():
            screen.line(f"Give a number from 1 to {len(choices)}, or press Ctrl-C to leave.")
            continue
        try:
            return parse(typed)
        except UsageError as error:
            screen.problem("error", str(error))
