"""The chat channel, with a chat that is brought up to date after every event."""

import re

from tests.support.memory_chat import InMemoryChatAPI
from tests.support.view_contract.scenario import Shown
from tierline.channels.chat.api import ChatAddress
from tierline.channels.chat.conversation import ChatMessageSync
from tierline.channels.chat.renderer import ChatRenderer

SHOWS = {"replies", "questions"}
NOTICES = ("Waiting for the signal", "A new request replaced", "Undoing ", "These writes were undone")


async def show(scenario, events, folder):
    async def save():
        pass

    api = InMemoryChatAPI()
    renderer = ChatRenderer(api.limits, tag=1)
    sync = ChatMessageSync(api, ChatAddress("C1"), {}, save)
    for event in events:
        renderer.apply(event)
        while await sync.sync_one(renderer.posts):
            pass
    return Shown(
        replies=[text for text in api.texts if not text.startswith(("Approve ", *NOTICES))],
        questions=re.findall(r"^Approve (\w+)\?", "\n".join(api.texts), re.MULTILINE),
        text=" ".join(api.written),
    )
