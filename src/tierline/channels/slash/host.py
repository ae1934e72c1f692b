"""`SlashCommandHost`: what a command needs of the channel that runs it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from rich.console import RenderableType

from tierline.channels.common import layout
from tierline.channels.common.screen import styled_text
from tierline.coding.session import CodingSession
from tierline.core.store import Store


class CommandChoice(NamedTuple):
    label: str
    detail: str
    command: str  # What to type for it, where there is no dialog.


class SlashCommandHost(Protocol):
    @property
    def coding(self) -> CodingSession: ...
    @property
    def store(self) -> Store: ...

    @property
    def is_editor(self) -> bool:
        """An editor keeps its own list of conversations, so no command may go to another."""

    @property
    def key_help(self) -> Sequence[tuple[str, str]]: ...

    def show(self, item: RenderableType, *, compact: bool = False) -> None:
        """What is `compact` follows the like with no empty line."""

    def write_to_terminal(self, codes: str) -> bool:
        """Send control codes as they are. False if there is no terminal that takes them."""

    async def choose(self, title: str, choices: Sequence[CommandChoice]) -> int | None:
        """The position of the person's choice, or None if they made none."""

    async def on_session_changed(self, draft: str = "", *, replay: bool = True) -> None:
        """The user has switched to another session. `draft` is a message to offer for editing."""

    def exit(self) -> None: ...


def show_text(host: SlashCommandHost, text: str, style: str = "") -> None:
    host.show(styled_text((text, style)))


def list_choices(host: SlashCommandHost, title: str, choices: Sequence[CommandChoice]) -> None:
    """For a host with no dialogs."""
    show_text(host, f"{title} Give one of these commands:")
    host.show(layout.grid(((one.command, one.label, one.detail) for one in choices), "cyan", "", "dim"))
