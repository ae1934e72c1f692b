"""The part of the chat channel that knows of no app."""

import asyncio
import re
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path

from tests.support.long_runs import desk_agent
from tests.support.memory_chat import InMemoryChatAPI
from tests.support.shop import until
from tierline import Agent, Caller, Hub, Plugin, Policy
from tierline.channels import chat
from tierline.channels.chat.api import ChatAddress, ChatButtonPress, IncomingChatMessage
from tierline.channels.chat.bot import ChatBot
from tierline.testing import Scripted, call

MANAGER = Caller("manager", ["user", "approver"])


class Room:
    def __init__(self, hub, users):
        self.hub = hub
        self.api = InMemoryChatAPI()
        self.bot = ChatBot(hub, self.api, users)

    async def say(self, text, user="U1"):
        await self.bot.handle(IncomingChatMessage(ChatAddress("C1", "T1"), user, next(self.api.ids), text))

    async def press(self, button, user="U1"):
        await self.bot.handle(ChatButtonPress("C1", user, "press", button.data))

    async def buttons(self):
        await until(lambda: any(page.buttons for page in self.api.pages.values()))
        return [button for page in self.api.pages.values() for button in page.buttons]


@asynccontextmanager
async def room_of(agent, users=None, store=":memory:"):
    async def serve():
        async with room.bot.running():
            is_running.set()
            await asyncio.Future()

    async with Hub(agent, store=store, drain=0) as hub:
        room, is_running = Room(hub, users or {"U1": MANAGER}), asyncio.Event()
        serving = asyncio.create_task(serve())
        await is_running.wait()
        try:
            yield room
        finally:
            serving.cancel()
            with suppress(asyncio.CancelledError):
                await serving


def buyer(shop, sku):
    return Agent(Scripted(call("order", sku=sku, units=3), "Done."), tools=[shop.order], policy=Policy(ask=["order"]))


async def test_a_conversation_goes_by_the_apps_own_limits_and_ids():
    async with room_of(Agent(Scripted("😀" * 500, lambda messages: f"That is {len(messages)} messages."))) as room:
        await room.say("Hello", user="stranger")
        await room.say("Smile")
        await until(lambda: "".join(room.api.texts) == "😀" * 500)
        await room.say("Count")
        await until(lambda: room.api.texts[-1].endswith("messages."))
        (summary,) = await room.hub.sessions(MANAGER)

    assert room.api.texts == ["😀" * 400, "😀" * 100, "That is 3 messages."]
    assert summary.session.startswith("memo-")


async def test_an_approval_is_shown_whole_within_the_apps_limits_and_its_button_approves(shop):
    sku = "x" * 700
    async with room_of(buyer(shop, sku)) as room:
        await room.say("Top up")
        approve, deny = await room.buttons()
        await room.press(approve, user="stranger")
        assert shop.orders == []
        await room.press(approve)
        await until(lambda: room.api.texts[-1] == "Done.")
        await room.press(deny)

    *card, _ = room.api.texts
    assert (len(card), sku in "".join(text.strip("…") for text in card)) == (3, True)
    assert card[-1].endswith("Approved by manager.")
    assert (shop.orders, room.api.notes) == ([(sku, 3)], ["", "This question is no longer open."])


async def test_what_is_too_long_for_the_apps_limits_can_only_be_denied(shop):
    async with room_of(buyer(shop, "x" * 3000)) as room:
        await room.say("Top up")
        (deny,) = await room.buttons()
        await room.press(deny)
        await until(lambda: room.api.texts[-1] == "Done.")

    assert (deny.label, shop.orders) == ("Deny", [])


async def test_a_plugins_last_word_takes_the_place_of_the_reply():
    class Censor(Plugin):
        async def around_run(self, ctx, proceed):
            await proceed()
            return "No comment."

    async with room_of(Agent(Scripted("The price is seven."), plugins=[Censor()])) as room:
        await room.say("How much?")
        await until(lambda: room.api.texts == ["No comment."])


def test_only_its_own_folder_knows_of_telegram():
    neutral = Path(chat.__file__).parent.glob("*.py")

    assert [file.name for file in neutral if re.search("(?i)telegram|utf-16|4_?096", file.read_text())] == []


async def test_an_admin_of_another_tenant_cannot_press_a_button_or_find_its_question(shop):
    users = {"U1": Caller("clerk", ["admin"], "north"), "U2": Caller("clerk", ["admin"], "south")}
    async with room_of(buyer(shop, "A-17"), users) as room:
        await room.say("Order")
        approve, _ = await room.buttons()
        await room.press(approve, "U2")
        await room.bot.handle(IncomingChatMessage(ChatAddress("C2", None), "U2", 99, "/inbox", is_private=True))
        await until(lambda: "No question waits for you." in room.api.texts)
        assert (room.api.notes, shop.orders) == (["This question is no longer open."], [])

        await room.press(approve)
        await until(lambda: "Done." in room.api.texts)
        assert [one.tenant for one in await room.hub.store.sessions(9)] == ["north"]


async def test_someone_who_changes_tenant_has_a_conversation_in_each(tmp_path):
    agent = Agent(Scripted("First.", "Second."))
    for number, (tenant, reply) in enumerate([("north", "First."), ("south", "First."), ("north", "Second.")], 1):
        async with room_of(agent, {"U1": Caller("clerk", tenant=tenant)}, tmp_path / "runs.db") as room:
            room.api.ids = count(100 * number)
            await room.say("Hello")
            await until(lambda: reply in room.api.texts)  # noqa: B023 (it is called at once)
    assert sorted(one.tenant for one in await room.hub.store.sessions(9)) == ["north", "south"]


async def test_a_message_is_answered_while_a_background_calls_buttons_still_work():
    effects = []
    async with room_of(desk_agent(effects.append)) as room:
        await room.say("Refund")
        approve, _ = await room.buttons()
        await until(lambda: "It is pending." in room.api.texts)
        await room.say("News?")
        await until(lambda: "Not yet." in room.api.texts)
        await room.press(approve)
        await until(lambda: "Result: refunded" in room.api.texts)

    others = [text for text in room.api.texts if not text.startswith("Approve refund?")]
    assert (others, effects) == (["It is pending.", "Not yet.", "Result: refunded"], ["refund"])


async def test_a_run_that_waits_for_a_signal_says_which_and_that_a_message_has_to_wait():
    async with room_of(desk_agent(print)) as room:
        await room.say("Sell")
        await until(lambda: room.api.texts)
        await room.say("News?")
        await until(lambda: len(room.api.texts) == 2)

    assert room.api.texts == [
        "Waiting for the signal paid:A-17.",
        "The agent will read that once it has the signal paid:A-17. Or send /cancel.",
    ]
