"""ACP, as the updates that an editor is sent. Stored events are what it gets when it loads the session."""

from tests.support.acp_editor import ACPTestSession
from tests.support.view_contract.scenario import SESSION, Shown
from tierline.channels.acp.renderer import ACPRenderer

# An editor is sent its user's messages only in a replay. A question is a request, and a compaction has no update.
SHOWS = {"replies", "calls", "units_ordered", "subagents"}
TAKEN_BACK = "*(The text above is taken back.)*\n\n"


async def show(scenario, events, folder):
    renderer = ACPRenderer(folder, None)
    updates = [update for event in events for update in renderer.render(event, replay=events is scenario.stored)]
    sent = [update.model_dump(mode="json", by_alias=True, exclude_none=True) for update in updates]
    session = ACPTestSession(None, SESSION, updates=sent)
    replies = {}
    for chunk in session.of("agent_message_chunk"):
        replies[chunk["messageId"]] = replies.get(chunk["messageId"], "") + chunk["content"]["text"]
    return Shown(
        replies=[text.rpartition(TAKEN_BACK)[2] for text in replies.values()],
        calls=[(call["name"], "ok" if call["status"] == "completed" else "not ok") for call in session.calls],
        units_ordered=next((call["rawInput"]["units"] for call in session.calls if call["name"] == "order"), None),
        subagents=[call["title"].partition(": ")[0] for call in session.calls if ": " in call["title"]],
        text=f"{session.text()} {sent}",
    )
