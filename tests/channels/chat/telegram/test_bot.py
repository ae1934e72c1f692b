"""A bot on the real library and a real hub, against the mock of the Bot API."""

import asyncio
import json
import logging
import re
from contextlib import asynccontextmanager

import pytest

from tests.support.shop import Stall, results, texts, until
from tests.support.telegram_bot import RATES, bot_on, settled
from tests.support.telegram_mock import TOKEN, MockTelegram, RefusalError, buttons, labels, units
from tierline import Agent, AskUser, Caller, Context, Hub, ModelError, Policy, Reply, workflow
from tierline.channels.chat.bot import HELP_TEXT
from tierline.channels.chat.telegram.bot import TelegramBot
from tierline.channels.chat.telegram.bot_api import TelegramBotAPI
from tierline.core.errors import StoreError, UsageError
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow

CLERK, MANAGER, STRANGER, GROUP = 11, 22, 33, -1001234567890
USERS = {CLERK: Caller("clerk"), MANAGER: Caller("manager", ["user", "approver"])}
ROOT = Caller("root", ["admin"])
ORDER = call("order", sku="A-17", units=3)


@pytest.fixture
async def telegram():
    async with MockTelegram() as mock:
        yield mock


@asynccontextmanager
async def bot(telegram, agent, users=USERS):
    async with Hub(agent, drain=0) as hub, bot_on(hub, telegram, users):
        yield hub


def buyer(shop, *turns):
    return Agent(Scripted(*turns or (ORDER, "Done.")), tools=[shop.order], policy=Policy(ask=["order"]))


def echo():
    return Agent(Scripted(lambda messages: f"{messages[-1].text} of {len(messages)}"))


async def session(hub):
    return (await hub.sessions(ROOT))[0].session


class Dictated(Scripted):
    """Streams what the test puts in `words`. An error is a failed attempt, and None ends the reply."""

    def __init__(self):
        super().__init__()
        self.words = asyncio.Queue()

    async def reply(self, request, listener):
        text = ""
        await listener.attempt(self.name)
        while (word := await self.words.get()) is not None:
            if isinstance(word, ModelError):
                await listener.failed(word)
                await listener.attempt(self.name)
                text = ""
            else:
                listener.text(word)
                text += word
        return Reply(text)

    def say(self, *words):
        for word in words:
            self.words.put_nowait(word)


async def test_a_reply_streams_by_editing_one_message_as_plain_text_without_previews(telegram):
    async with bot(telegram, Agent(model := Dictated())):
        telegram.say(CLERK, "How many?")
        model.say("<b>Seven</b>")
        first = await telegram.shows(CLERK, "Seven")
        model.say(*[" *_["] * 500, " http://shop.example", None)
        last = await telegram.shows(CLERK, "shop.example")

    writes = [given for method, given in telegram.requests if "text" in given]
    assert telegram.texts(CLERK) == ["<b>Seven</b>" + " *_[" * 500 + " http://shop.example"]
    assert (first["message_id"], len(writes) < 10, telegram.refusals) == (last["message_id"], True, [])
    assert {(one.get("parse_mode"), one["link_preview_options"]) for one in writes} == {(None, '{"is_disabled": true}')}


@pytest.mark.parametrize("chat", [CLERK, GROUP])
async def test_a_long_reply_is_cut_into_messages_within_the_length_and_the_rate(telegram, chat):
    text = "a" + "😀" * 5000 + "word " * 2000 + "end."
    async with bot(telegram, Agent(Scripted(text))):
        telegram.say(CLERK, "Talk", chat)
        await telegram.shows(chat, "end.")

    assert "".join(telegram.texts(chat)).replace(" ", "") == text.replace(" ", "")
    assert (units(telegram.texts(chat)[0]), telegram.refusals) == (4095, [])


async def test_a_reply_past_twenty_messages_says_where_the_rest_is(telegram):
    async with bot(telegram, Agent(Scripted("x" * 200_000))):
        telegram.say(CLERK, "Talk")
        await telegram.shows(CLERK, "journal has all of it")

    assert len(telegram.texts(CLERK)) == 21


async def test_the_messages_of_a_failed_attempt_are_taken_back(telegram):
    async with bot(telegram, Agent(model := Dictated())):
        telegram.say(CLERK, "How many?")
        model.say("wrong " * 1000, "still")
        await telegram.shows(CLERK, "still")
        model.say(ModelError("The connection broke."), "Seven.", None)
        await until(lambda: telegram.texts(CLERK) == ["Seven."])


async def test_a_flood_limit_is_waited_out_and_an_outage_is_outlasted(telegram):
    telegram.faults["getUpdates"] = [RefusalError(502, "Bad Gateway")]
    telegram.faults["sendMessage"] = [RefusalError(429, "Too Many Requests: retry after 1", retry_after=1)]
    async with bot(telegram, echo()):
        telegram.say(CLERK, "Hi")
        await telegram.shows(CLERK, "Hi of 1")

    assert telegram.refusals == ["Bad Gateway", "Too Many Requests: retry after 1"]


async def test_a_reply_that_was_deleted_is_sent_again_and_a_block_stops_nothing(telegram):
    telegram.faults["sendMessage"] = [RefusalError(403, "Forbidden: bot was blocked by the user")]
    async with bot(telegram, Agent(model := Dictated())):
        telegram.say(CLERK, "/start")
        await until(lambda: telegram.refusals)
        telegram.say(CLERK, "How many?")
        model.say("Seven")
        del telegram.messages[CLERK, (await telegram.shows(CLERK, "Seven"))["message_id"]]
        model.say(" units.", None)
        await until(lambda: telegram.texts(CLERK) == ["Seven units."])


async def test_a_chat_is_a_session_until_new_also_across_a_restart(telegram):
    async with bot(telegram, agent := echo()):
        for text, reply in [("/start", "/new starts"), ("a", "a of 1"), ("b", "b of 3"), ("/new@Shop_bot", "a new")]:
            telegram.say(CLERK, text)
            await telegram.shows(CLERK, reply)
    async with bot(telegram, agent):
        for text, reply in [("c", "c of 1"), ("/new@other_bot", "c of 1"), ("/etc", "/etc of 3"), ("/new d", "d of 1")]:
            telegram.say(CLERK, text)
            await telegram.shows(CLERK, reply)

    new = "This is a new conversation."
    assert telegram.texts(CLERK) == [HELP_TEXT, "a of 1", "b of 3", new, "c of 1", "/etc of 3", new, "d of 1"]


async def test_cancel_stops_the_work_and_a_failure_is_told(telegram):
    stall = Stall("read")
    async with bot(telegram, Agent(Scripted(call("stall"), ModelError("It broke.")), tools=[stall.tool])):
        telegram.say(CLERK, "/cancel")
        telegram.say(CLERK, None, voice={"file_id": "a", "file_unique_id": "a", "duration": 1})
        telegram.say(CLERK, "Go")
        await stall.entered.wait()
        telegram.say(CLERK, "/cancel")
        await telegram.shows(CLERK, "was cancelled")
        telegram.say(CLERK, "Again")
        await telegram.shows(CLERK, "It broke")

    assert telegram.texts(CLERK) == [
        "There is nothing to cancel.",
        "Only text can be read here.",
        "The run was cancelled.",
        "The run stopped. It broke.",
    ]


@pytest.mark.parametrize(
    ("label", "orders", "outcome"), [("Approve", [("A-17", 3)], "Approved"), ("Deny", [], "Denied")]
)
async def test_an_approval_is_a_button_under_the_exact_arguments(telegram, shop, label, orders, outcome):
    async with bot(telegram, buyer(shop)):
        telegram.say(MANAGER, "Top up")
        card = await telegram.shows(MANAGER, "Approve order?")
        assert await telegram.toast(telegram.press(MANAGER, card, label)) == ""
        await telegram.shows(MANAGER, "Done.")
        again = await telegram.toast(telegram.press(MANAGER, card, "Approve"))

    assert json.loads(card["text"].partition("Arguments:")[2]) == {"sku": "A-17", "units": 3}
    assert (shop.orders, again) == (orders, "This question is no longer open.")
    assert telegram.texts(MANAGER) == [f"{card['text']}\n\n{outcome} by manager.", "Done."]
    assert labels(await telegram.shows(MANAGER, outcome)) == []


async def test_long_arguments_are_all_shown_before_the_button_and_nothing_in_them_is_invisible(telegram, shop):
    sku = "A\u200b\u202e\U000e0041\n" + " " * 8000 + "😀" * 2000
    async with bot(telegram, buyer(shop, call("order", sku=sku))):
        telegram.say(MANAGER, "Top up")
        await until(lambda: any(map(buttons, telegram.messages.values())))
        shown = list(map(dict, telegram.messages.values()))

    whole = "".join(message["text"].strip("…") for message in shown).partition("Arguments:")[2]
    assert (json.loads(whole)["sku"], whole.replace("\n", "").isprintable()) == (sku, True)
    assert [labels(message) for message in shown] == [[]] * (len(shown) - 1) + [["Approve", "Deny"]]


async def test_what_is_too_long_to_show_cannot_be_approved_from_the_chat(telegram, shop):
    async with bot(telegram, buyer(shop, call("order", sku="x" * 40_000), "Done.")):
        telegram.say(MANAGER, "Top up")
        card = await telegram.shows(MANAGER, "too long to show whole")
        made_up = buttons(card)[0]["callback_data"][:-1] + "1"
        assert "no longer open" in await telegram.toast(telegram.press(MANAGER, card, data=made_up))

    assert (labels(card), shop.orders) == (["Deny"], [])


async def test_a_page_that_telegram_refuses_leaves_the_rest_without_a_button(telegram, shop):
    telegram.faults["sendMessage"] = [RefusalError(400, "Bad Request: not enough rights")]
    async with bot(telegram, buyer(shop, call("order", sku="x" * 5000))):
        telegram.say(MANAGER, "Top up")
        await until(lambda: telegram.refusals)

    assert telegram.messages == {}


async def test_in_a_group_only_listed_people_are_heard_and_only_an_approver_approves(telegram, shop, caplog):
    async with bot(telegram, agent := buyer(shop)) as hub:
        telegram.say(STRANGER, "Hello")
        telegram.say(STRANGER, "Top up", GROUP)
        telegram.say(CLERK, "Top up", GROUP, is_topic_message=True, message_thread_id=5)
        card = await telegram.shows(GROUP, "Approve order?")
        ignored = telegram.press(STRANGER, card, "Approve")
        telegram.say(STRANGER, "/cancel", GROUP)
        assert "takes the role approver" in await telegram.toast(telegram.press(CLERK, card, "Approve"))
        elsewhere = card | {"chat": {"id": MANAGER, "type": "private"}}
        assert "no longer open" in await telegram.toast(telegram.press(MANAGER, elsewhere, "Approve"))
        assert shop.orders == []
        telegram.press(MANAGER, card, "Approve")
        done = await telegram.shows(GROUP, "Done.")
        (summary,) = await hub.sessions(ROOT)
        answer = next(one for one in await hub.events(ROOT, summary.session) if one.type == "question.answered")

    assert (summary.owner, answer.actor, done["message_thread_id"]) == ("clerk", "manager", 5)
    assert (ignored in telegram.toasts, telegram.texts(STRANGER), len(agent.spec.model.requests)) == (False, [], 2)
    assert caplog.text.count("user 33 is not listed") == 1


async def test_a_message_is_never_an_approval(telegram, shop):
    async with bot(telegram, agent := buyer(shop)):
        telegram.say(MANAGER, "Top up")
        card = await telegram.shows(MANAGER, "Approve order?")
        telegram.say(MANAGER, "yes", reply_to_message=card)
        await telegram.shows(MANAGER, "once its question is answered")
        assert shop.orders == []
        telegram.press(MANAGER, card, "Deny")
        await telegram.shows(MANAGER, "Done.")

    assert texts(agent.spec.model)[-1] == "yes"


async def test_input_is_given_by_a_button_a_reply_or_the_next_message(telegram):
    long = "The supplier in the north, " * 5
    asks = [call("ask_user", question=f"{word}?", options=["A", long]) for word in ("One", "Two", "Three", "Four")]
    async with bot(telegram, Agent(model := Scripted(asks[:3], asks[3], "Done."), tools=[AskUser()])):
        telegram.say(CLERK, "Ask")
        one, two, three = [await telegram.shows(CLERK, word) for word in ("One?", "Two?", "Three?")]
        telegram.press(CLERK, one, labels(one)[1])
        telegram.say(CLERK, "second", reply_to_message=two)
        telegram.press(CLERK, three, "Decline")
        await telegram.shows(CLERK, "Four?")
        await settled(telegram)
        telegram.say(CLERK, "fourth")
        await telegram.shows(CLERK, "Done.")

    assert results(model) == [long, "second", "Error: A person declined to answer.", "fourth"]
    assert f"2. {long}" in one["text"]


async def test_a_form_says_what_is_wrong_with_an_answer_and_only_its_owner_fills_it(telegram):
    form = {"properties": {"sku": {"type": "string"}, "units": {"type": "integer"}}, "required": ["sku", "units"]}

    @workflow
    async def ask(ctx: Context, goal: str) -> object:
        return await ctx.ask("order", "What?", schema=form)

    async with bot(telegram, Agent(Scripted(), strategy=ask)):
        telegram.say(CLERK, "Go", GROUP)
        card = await telegram.shows(GROUP, "with a JSON object")
        telegram.say(MANAGER, '{"sku": "B", "units": 9}', GROUP, reply_to_message=card)
        await telegram.shows(GROUP, "You have no session")
        telegram.say(CLERK, "three", GROUP, reply_to_message=card)
        await telegram.shows(GROUP, "these fields: sku, units")
        telegram.say(CLERK, '{"sku": "A", "units": 3}', GROUP, reply_to_message=card)
        await telegram.shows(GROUP, '{"sku":"A","units":3}')


async def test_an_answer_from_another_channel_closes_the_question_in_the_chat(telegram, shop):
    async with bot(telegram, buyer(shop)) as hub:
        telegram.say(CLERK, "Top up")
        await telegram.shows(CLERK, "Approve order?")
        await hub.answer(ROOT, await session(hub), "q1", True, arguments={"sku": "A-17", "units": 1})
        await telegram.shows(CLERK, "Done.")

    assert labels(await telegram.shows(CLERK, "Approved by root, with other arguments.")) == []


async def test_new_withdraws_the_question_and_its_button_fits_no_later_one(telegram, shop):
    async with bot(telegram, buyer(shop)):
        telegram.say(MANAGER, "Top up")
        old = await telegram.shows(MANAGER, "Approve order?")
        telegram.say(MANAGER, "/new Top up")
        await until(lambda: sum("Approve order?" in text for text in telegram.texts(MANAGER)) == 2)
        assert "no longer open" in await telegram.toast(telegram.press(MANAGER, old, "Approve"))

    assert (shop.orders, (await telegram.shows(MANAGER, "Withdrawn"))["message_id"]) == ([], old["message_id"])


async def test_updates_that_are_delivered_again_run_once(telegram):
    async with bot(telegram, agent := echo()):
        updates = [telegram.say(CLERK, "a")]
        await telegram.shows(CLERK, "a of 1")
        updates += [telegram.say(CLERK, text) for text in ("/new", "b")]
        await telegram.shows(CLERK, "b of 1")
    before = telegram.texts(CLERK)
    async with bot(telegram, agent):
        for update in updates:
            telegram.deliver(update)

    assert (len(agent.spec.model.requests), telegram.texts(CLERK)) == (2, before)


async def test_a_message_runs_once_even_if_the_bot_stopped_before_it_could_note_that(telegram, monkeypatch):
    async with bot(telegram, agent := echo()) as hub:
        send, stopped = hub.send, asyncio.Event()

        async def send_and_fail_once(*args, **named):
            await send(*args, **named)
            if not stopped.is_set():
                stopped.set()
                raise StoreError("The disk is full.")

        monkeypatch.setattr(hub, "send", send_and_fail_once)
        monkeypatch.setattr("tierline.channels.chat.telegram.bot.RETRY_SECONDS", 0)
        telegram.say(CLERK, "a")
        await telegram.shows(CLERK, "a of 1")

    assert (len(agent.spec.model.requests), telegram.texts(CLERK)) == (1, ["a of 1"])


async def test_after_a_restart_an_old_button_works(telegram, shop):
    async with bot(telegram, agent := buyer(shop, ["First this.", ORDER], "Done.")):
        telegram.say(MANAGER, "Top up")
        card = await telegram.shows(MANAGER, "Approve order?")
    async with bot(telegram, agent):
        await until(lambda: telegram.refusals)
        telegram.press(MANAGER, card, "Approve")
        await telegram.shows(MANAGER, "Done.")

    assert telegram.texts(MANAGER) == ["First this.", f"{card['text']}\n\nApproved by manager.", "Done."]
    assert (shop.orders, "not modified" in telegram.refusals[0]) == ([("A-17", 3)], True)


async def test_after_a_restart_an_unfinished_reply_ends_in_the_message_that_it_began_in(telegram):
    async with bot(telegram, agent := Agent(model := Dictated())):
        telegram.say(CLERK, "How many?")
        model.say("Sev")
        await telegram.shows(CLERK, "Sev")
    model.say("Eight.", None)
    async with bot(telegram, agent):
        await until(lambda: telegram.texts(CLERK) == ["Eight."])


async def test_what_happened_while_the_bot_was_down_arrives_unless_its_user_is_no_longer_listed(telegram, shop):
    async with bot(telegram, agent := buyer(shop)) as hub:
        telegram.say(CLERK, "Top up")
        card, id = await telegram.shows(CLERK, "Approve order?"), await session(hub)
    await agent.session(id).answer("q1", False, by="manager")
    await agent.session(id).resume()
    async with bot(telegram, agent, {MANAGER: USERS[MANAGER]}):
        telegram.say(MANAGER, "/start")
        await telegram.shows(MANAGER, HELP_TEXT)
    assert telegram.texts(CLERK) == [card["text"]]
    async with bot(telegram, agent):
        await telegram.shows(CLERK, "Done.")

    assert telegram.texts(CLERK) == [f"{card['text']}\n\nDenied by manager.", "Done."]


async def test_the_token_reaches_no_log_and_no_journal(telegram, caplog):
    caplog.set_level(logging.DEBUG)
    telegram.faults["sendMessage"] = [RefusalError(502, f"No way to /bot{TOKEN.replace(':', '%3A')}/sendMessage")]
    async with bot(telegram, echo()) as hub:
        telegram.say(CLERK, f"Is {TOKEN} yours?")
        await telegram.shows(CLERK, "yours? of 1")
        journal = str([event.to_dict() for event in await hub.events(ROOT, await session(hub))])

    assert re.search("Calling Bot API.*No way to", caplog.text, re.DOTALL)
    assert TOKEN.partition(":")[2] not in caplog.text + journal


async def test_a_wrong_token_and_a_second_poller_stop_the_bot_with_the_reason(telegram):
    with pytest.raises(UsageError, match=r"^127.0.0.1 does not know the bot's token. Check it with @BotFather.$"):
        await TelegramBotAPI(TOKEN + "x", telegram.url, RATES).__aenter__()
    telegram.faults["getUpdates"] = [RefusalError(409, "Conflict: terminated by other getUpdates request")]
    async with TelegramBotAPI(TOKEN, telegram.url, RATES) as api, Hub(echo()) as hub:
        with pytest.raises(UsageError, match="Another program, or a webhook"):
            await TelegramBot(hub, api, USERS).run()


async def test_the_inbox_has_what_a_person_may_see_of_other_channels_and_is_never_shown_in_a_group(telegram):
    agent = Agent(Scripted(call("ask_user", question="Which?"), lambda messages: messages[-1].text), tools=[AskUser()])
    async with bot(telegram, agent) as hub:
        await hub.send(USERS[CLERK], "elsewhere", "Go")
        _ = [event async for event in hub.follow(ROOT, "elsewhere")]
        for user, chat in ((MANAGER, None), (CLERK, GROUP), (CLERK, None)):
            telegram.say(user, "/inbox", chat)
        card = await telegram.shows(CLERK, "in the session elsewhere of clerk:\n\nWhich?")
        telegram.say(CLERK, "The blue one", reply_to_message=card)
        await telegram.shows(CLERK, "Your answer was taken.")
        _ = [event async for event in hub.follow(ROOT, "elsewhere")]
        assert (await hub.result(ROOT, "elsewhere")).output == "The blue one"
        assert "no longer open" in await telegram.toast(telegram.press(CLERK, card, "Decline"))

    assert telegram.texts(MANAGER) == ["No question waits for you."]
    assert telegram.texts(GROUP) == ["Everyone here would read your inbox. Ask for it in a private chat."]
