"""`ChatAPI`: what the chat channel needs of an app, and the types that pass between the two.

A message's id is a positive integer that grows within its chat.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tierline.core.errors import TierlineError

ChatId = int | str  # Of a chat, a topic, a user or a bot.


class ChatAddress(NamedTuple):
    chat: ChatId
    topic: ChatId | None = None


class ChatButton(NamedTuple):
    label: str
    data: str  # At most 64 bytes.


class ChatPage(NamedTuple):
    """What one message shows."""

    text: str
    buttons: tuple[ChatButton, ...] = ()


@dataclass(frozen=True)
class IncomingChatMessage:
    address: ChatAddress
    user: ChatId
    id: int
    text: str | None  # None if it has something else, such as a photo.
    is_private: bool = False  # Whether only its writer can read the chat.
    is_forwarded: bool = False
    replied_buttons: tuple[str, ...] = ()  # The data of the buttons on the message that it replies to.


@dataclass(frozen=True)
class ChatButtonPress:
    chat: ChatId
    user: ChatId
    id: str
    data: str


ChatUpdate = IncomingChatMessage | ChatButtonPress


@dataclass(frozen=True)
class ChatLimits:
    message_length: int  # At least 400, to leave room for the channel's own notes.
    button_label_length: int  # In characters.
    typing_seconds: float  # How often to renew the sign that the bot is typing.
    # Cuts a text to a message's length, for an app that counts some characters as more than one.
    truncate: Callable[[str, int], str] = lambda text, length: text[:length]


class ChatRefusedError(TierlineError):
    """The app will not do it, however often it is asked."""


class ChatAPI(Protocol):
    """A bot's connection to an app. It keeps to the app's rate limits, and retries whatever may yet succeed."""

    platform: str  # Begins the ids of the app's sessions, and the keys that are stored for it.
    bot_id: ChatId
    name: str  # The bot's, as in `/new@NAME`.
    limits: ChatLimits

    async def wait_until_writable(self, chat: ChatId) -> None: ...

    async def show(self, address: ChatAddress, page: ChatPage, message: int | None) -> int:
        """Make a message show the page, as plain text. If there is none, or it is gone, send one.

        Returns its id, or raises `ChatRefusedError`.
        """

    async def delete(self, address: ChatAddress, message: int) -> None: ...

    async def show_typing(self, address: ChatAddress) -> None: ...

    async def acknowledge(self, press: ChatButtonPress, note: str) -> None:
        """End the wait of whoever pressed a button, and show them the note unless it is empty."""
