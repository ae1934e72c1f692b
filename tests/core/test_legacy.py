"""A field decides wherever there is one. The wording counts only in events from before that field."""

import pytest

from tierline import Agent, Plugin
from tierline.core import events as e
from tierline.core import legacy
from tierline.models import UserMessage
from tierline.testing import Scripted

BY_RULE = "Policy asks before this call (the rule `ask order when units > 100`)."
PINNED = "[Kept from the earlier part of this conversation.]\nThe plan: none"


@pytest.mark.parametrize(
    ("prompt", "field", "expected"),
    [
        (BY_RULE, None, True),
        ("Policy asks before this call (ask order).", None, False),
        (BY_RULE, False, False),
        ("Reworded", True, True),
    ],
)
def test_whether_a_rule_asked(prompt, field, expected):
    question = e.QuestionAsked("q1", "approval", "policy", "order", {}, prompt, by_rule=field)

    assert legacy.asked_by_rule(question) is expected


def test_the_title_of_a_task():
    prompt = "<request>\nGo\n</request>\n\nYour step is 2: Count the rows\n\nDo only your step."
    tasks = [e.InputReceived(prompt), e.InputReceived(prompt, title="Other"), e.InputReceived("Your step is 2: x")]

    assert [legacy.task_title(task) for task in tasks] == ["Count the rows", "Other", None]


def test_whether_a_message_was_refused():
    replaced = {3: "[This message was refused, so it is left out.]"}
    deliveries = [e.InputDelivered(1000, replaced), e.InputDelivered(1000, replaced, refused=())]

    assert [legacy.was_refused(delivery, 3) for delivery in deliveries] == [True, False]


def test_whether_a_step_met_its_share_of_the_budget():
    text = "The agent 'agent' stopped without an answer. Its share of the budget is spent."
    failures = [e.ValueRecorded(text, failed=True), e.ValueRecorded(text, failed=True, over_budget=False)]

    assert [legacy.was_over_budget(failure) for failure in failures] == [True, False]


def test_the_kind_of_a_message_that_a_compaction_wrote():
    assert [legacy.with_kind(UserMessage(text)).kind for text in (PINNED, "Hello")] == ["pinned", "input"]


async def test_a_user_who_writes_as_a_compaction_does_is_still_summarised():
    class Prompts(Plugin):
        async def around_model(self, ctx, request, proceed):
            prompts.append(request.messages[0].text)
            return await proceed(request)

    prompts = []
    session = Agent(Scripted(lambda history: "Noted. " * 300), plugins=[Prompts()], store=":memory:").session()
    await session.run(f"{PINNED} Keep the order at 43 units.")
    await session.run("Go on")

    await session.compact()

    assert "43 units" in prompts[-1].partition("<conversation>")[2]
