"""A `ChatAPI` in memory, with limits and ids that are unlike Telegram's."""

from itertools import count

from tierline.channels.chat.api import ChatLimits


class InMemoryChatAPI:
    platform = "memo"
    bot_id = "B1"
    name = "shop"
    limits = ChatLimits(message_length=400, button_label_length=10, typing_seconds=60)

    def __init__(self):
        self.ids = count(1)
        self.pages = {}  # What each of the bot's messages shows, by its id.
        self.written = []  # Every text, also those that were edited or deleted.
        self.notes = []

    @property
    def texts(self):
        return [page.text for page in self.pages.values()]

    async def wait_until_writable(self, chat):
        pass

    async def show(self, address, page, message):
        assert len(page.text) <= self.limits.message_length
        message = message or next(self.ids)
        self.pages[message] = page
        self.written.append(page.text)
        return message

    async def delete(self, address, message):
        del self.pages[message]

    async def show_typing(self, address):
        pass

    async def acknowledge(self, press, note):
        self.notes.append(note)
