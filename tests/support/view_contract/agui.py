"""AG-UI, as a client reads its events."""

import json

from ag_ui import core as ui

from tests.support.view_contract.scenario import SESSION, Shown
from tierline import Result
from tierline.channels.http.agui.renderer import AGUIRenderer
from tierline.events import RunFinished, SessionView

SHOWS = {"user_messages", "replies", "calls", "units_ordered", "subagents", "questions"}


async def show(scenario, events, folder):
    sent = [event.model_dump(mode="json", by_alias=True, exclude_none=True) for event in _render(events)]
    messages = _client_messages(sent)
    calls = [call for message in messages for call in message.get("toolCalls", ())]
    outcomes = {one["toolCallId"]: one["metadata"]["outcome"] for one in messages if one["role"] == "tool"}
    order = next((call["function"] for call in calls if call["function"]["name"] == "order"), None)
    interrupts = [one for event in sent for one in event.get("outcome", {}).get("interrupts", ())]
    interrupts += [one for event in sent for one in event.get("metadata", {}).get("pendingQuestions", ())]
    subagents = {event["subagentRunId"]: event["name"] for event in sent if event["type"] == "SUBAGENT_STARTED"}
    return Shown(
        user_messages=[one["content"] for one in messages if one["role"] == "user"],
        replies=[one["content"] for one in messages if _is_root_reply(one)],
        calls=[(call["function"]["name"], "ok" if outcomes[call["id"]] == "ok" else "not ok") for call in calls],
        units_ordered=order and json.loads(order["arguments"])["units"],
        subagents=list(subagents.values()),
        questions=[tool for _, tool in sorted({(one["id"], one["metadata"]["tool"]) for one in interrupts})],
        text=json.dumps(sent),
    )


def _is_root_reply(message):
    return message["role"] == "assistant" and message.get("content") and not message.get("subagentRunId")


def _render(events):
    """One AG-UI run for each attempt, which ends as the server would end it."""
    view = SessionView(keep_finished=False)
    renderer = AGUIRenderer(ui.RunAgentInput(thread_id=SESSION, run_id="r", messages=[]), {}, view)
    has_begun = False
    for event in events:
        if not has_begun:
            yield from renderer.begin([])
            has_begun = True
        for change in view.apply(event):
            yield from renderer.render(change)
        if isinstance(event, RunFinished):
            questions = [one.question for one in view.questions.values()]
            yield from renderer.end(
                Result(SESSION, event.status, event.output, questions=questions, waiting_for=view.waiting_for)
            )
            has_begun = False


def _client_messages(events):
    messages = {}
    for event in events:
        match event["type"]:
            case "MESSAGES_SNAPSHOT":
                messages = {one["id"]: one for one in event["messages"]}
            case "TEXT_MESSAGE_START":
                messages[event["messageId"]] = event | {"content": ""}
            case "TEXT_MESSAGE_CONTENT":
                messages[event["messageId"]]["content"] += event["delta"]
            case "TOOL_CALL_START":
                call = {"id": event["toolCallId"], "function": {"name": event["toolCallName"], "arguments": ""}}
                parent = messages.setdefault(event["parentMessageId"], event | {"role": "assistant", "content": ""})
                parent.setdefault("toolCalls", []).append(call)
            case "TOOL_CALL_ARGS":
                call["function"]["arguments"] += event["delta"]
            case "TOOL_CALL_RESULT":
                messages[event["messageId"]] = event
    return list(messages.values())
