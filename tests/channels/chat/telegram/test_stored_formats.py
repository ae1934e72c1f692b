"""Buttons that have been sent, and bookmarks that have been stored, outlast an upgrade."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from tierline import Answer, Question
from tierline.channels.chat.bookmarks import ChatBinding, ChatBookmark, ChatBookmarkStore
from tierline.channels.chat.questions import inbox_card, question_card
from tierline.channels.chat.telegram.bot_api import TelegramBotAPI
from tierline.foundation.stores import open_store
from tierline.orchestration.views.question_view import QuestionView

YES, NO = Answer(approve=True), Answer(approve=False)
LONG = "The supplier in the north, by the old harbour"
ORDER = {"sku": "A-17", "units": 3}
APPROVAL = Question("q1", "approval", "policy", "run1/turn1/call0", "order", ORDER, "Policy asks before this call.")
OPTIONS = Question("q2", "input", "tool", "run1/turn2/call0/ask", "ask_user", {}, "Which?", ("A", LONG))
SIZE = {"properties": {"size": {"enum": [1, None], "default": 1}}}
FORM = Question("q3", "input", "tool", "run1/turn1/size", "pack", {}, "Which?", schema=SIZE)


@pytest.mark.parametrize(
    ("question", "prefix", "answers"),
    [
        (APPROVAL, "7:q1:146c68c697de4f9a", [YES, NO]),
        (OPTIONS, "7:q2:6a7c358ef86532d0", [Answer(value="A"), Answer(value=LONG), NO]),
        (FORM, "7:q3:4e420abf666a0f4a", [Answer(value=1), Answer(value=None), NO]),
    ],
)
def test_the_data_of_a_button_never_changes(question, prefix, answers):
    card = question_card(QuestionView(question), TelegramBotAPI.limits, 7)

    assert card.answers == {f"{prefix}:{position}": answer for position, answer in enumerate(answers)}


def test_the_data_of_a_button_in_the_inbox_never_changes():
    card = inbox_card(
        SimpleNamespace(agent="buyer", session="s", owner="clerk", tenant=None), APPROVAL, TelegramBotAPI.limits
    )

    assert card.pages[0].buttons[0].data == "i0f4657778ae14ff7aeeb:q1:146c68c697de4f9a:0"


async def test_a_stored_bookmark_is_read():
    notes = open_store(":memory:").notes
    stored = '{"session":"telegram-a","number":3,"heard":5,"start":8,"shown":9,"messages":{"q1":[4]}}'
    await notes.add("telegram\t42\t[11,null,11]", "key", stored, datetime.now(UTC))

    bookmark = await ChatBookmarkStore(notes, TelegramBotAPI.platform, 42).read(ChatBinding(11, None, 11))

    assert bookmark == ChatBookmark("telegram-a", tag=3, last_handled=5, start=8, shown=9, messages={"q1": [4]})
