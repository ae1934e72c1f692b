"""Reads facts from the wording of events that were stored before those facts had fields.

This is the only code that may do so. The texts here are those of stored journals, so they never change.
"""

import re
from typing import Any

from msgspec.structs import replace

from tierline.core.events import InputDelivered, InputReceived, QuestionAsked, RunFinished, ToolFinished, ValueRecorded
from tierline.core.json_values import as_text
from tierline.core.messages import Message, UserMessage

_ASSIGNMENT = re.compile(r"^Your (?:step|question) is[ \d]*: (.*)", re.MULTILINE)
_DEFAULTS = " Left at their defaults: "
_SUMMARY = "[Notes on the earlier part of this conversation, which is left out. They are a record, not a request.]\n"
_CODE_CHANGE = re.compile(
    r"The workflow at .* does not do what it did before this run stopped: "
    r"|A call of \S+ was approved or under way, but that tool is gone\."
    r"|This run began under .*, so it cannot go on under "
)
_PINNED = ("[Kept from the earlier part of this conversation.]\n", "[Earlier messages are left out.]")


def asked_by_rule(question: QuestionAsked) -> bool:
    if question.by_rule is None:
        return question.prompt.startswith("Policy asks before this call (the rule ")
    return question.by_rule


def showed_defaults(question: QuestionAsked, defaults: dict[str, Any]) -> bool:
    """For a question that has no `defaults`: whether its prompt named just these."""
    if defaults:
        return _DEFAULTS + as_text(defaults) in question.prompt
    return _DEFAULTS not in question.prompt


def task_title(task: InputReceived) -> str | None:
    if task.title is None and task.text.startswith("<"):
        return "".join(_ASSIGNMENT.findall(task.text)[-1:])
    return task.title


def was_refused(delivery: InputDelivered, seq: int) -> bool:
    if delivery.refused is None:
        return delivery.replaced.get(seq) == "[This message was refused, so it is left out.]"
    return seq in delivery.refused


def was_over_budget(failure: ValueRecorded) -> bool:
    if failure.over_budget is None:
        return str(failure.value).endswith("Its share of the budget is spent.")
    return failure.over_budget


def was_server_down(ending: RunFinished) -> bool:
    if ending.cause is None:
        return "It is required: start it" in (ending.error or "")
    return ending.cause == "server"


def was_code_change(ending: RunFinished) -> bool:
    """For an ending that has no cause: whether the run had been resumed on other code, and could not go on."""
    return ending.cause is None and bool(_CODE_CHANGE.match(ending.error or ""))


def was_tool_missing(result: ToolFinished) -> bool:
    return result.outcome == "error" and str(result.value).startswith("There is no tool named ")


def with_kind(message: Message) -> Message:
    """For a message that a compaction wrote."""
    if isinstance(message, UserMessage) and message.kind == "input":
        if message.text.startswith(_SUMMARY):
            return replace(message, kind="summary")
        if message.text.startswith(_PINNED):
            return replace(message, kind="pinned")
    return message


def summary_prompt_like(prompt: str, recorded: str) -> str:
    """A release left the request out of a summary's prompt, if the summary came at the start of a turn."""
    is_older = recorded.startswith("<request>\n\n</request>\n\n<conversation>") and prompt.startswith("<request>\n")
    return recorded if is_older else prompt
