"""`SessionView` itself, as a channel of one's own would use it."""

from tests.support.view_contract.scenario import Shown
from tierline.events import NoticeAdded, QuestionChanged, SessionView

SHOWS = {"user_messages", "replies", "calls", "units_ordered", "subagents", "questions", "compactions"}


async def show(scenario, events, folder):
    view = SessionView()
    changes = [change for event in events for change in view.apply(event)]
    asked = [change.view for change in changes if isinstance(change, QuestionChanged) and change.what == "opened"]
    return Shown(
        user_messages=[message.text for message in view.messages if message.author == "user"],
        replies=[
            message.text for message in view.messages if message.is_root and message.author != "user" and message.text
        ],
        calls=[(call.tool, "ok" if call.status == "ok" else "not ok") for call in view.calls],
        units_ordered=next((call.arguments["units"] for call in view.calls if call.tool == "order"), None),
        subagents=[step.name for step in view.steps],
        questions=[question.question.tool for question in asked],
        compactions=sum(isinstance(change, NoticeAdded) and change.kind == "compaction" for change in changes),
        text=" ".join(
            [
                *(message.text for message in view.messages),
                *(change.text for change in changes if isinstance(change, NoticeAdded) and change.kind != "compaction"),
            ]
        ),
    )
