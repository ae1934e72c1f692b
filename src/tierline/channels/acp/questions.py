"""Asks a run's questions in the best way that the editor supports. Only a choice that says yes approves."""

from acp import schema
from pydantic import ValidationError

from tierline.channels.acp.editor import ACPEditor, message_chunk
from tierline.channels.acp.tool_calls import ACPToolCall
from tierline.channels.common.access_warning import access_warning
from tierline.channels.common.markdown_text import code_fence
from tierline.channels.common.screen import abbreviate
from tierline.coding.automatic_answers import RuleOffer
from tierline.coding.session import AllowForSession, AlwaysAllow
from tierline.core.results import Answer
from tierline.foundation.text.escaping import escape_controls
from tierline.governance.policy.suggested_rules import describe_rules
from tierline.orchestration.views.question_view import QuestionView


class QuestionPutOffError(Exception):
    """The person leaves a background call's question for later."""


async def ask_for_approval(
    editor: ACPEditor, view: QuestionView, call: ACPToolCall, offer: RuleOffer, *, can_wait: bool
) -> Answer:
    question = view.question
    options = [_permission_option("once", "Allow once", "allow_once")]
    if offer.project:
        options.append(_permission_option("always", f"Always allow {', '.join(offer.project)}", "allow_always"))
    if offer.session:
        name = f"Allow {describe_rules(offer.session)} for this session"
        options.append(_permission_option("session", name, "allow_always"))
    options.append(_permission_option("reject", "Reject", "reject_once"))
    is_plain = question.cause == "policy" and not (question.defaults and call.kind == "other")
    reason = "" if is_plain else _with_fields(question.prompt, view)
    reason = "\n".join(filter(None, [reason, access_warning(question)]))
    chosen = await _choose(editor, call.asking(reason), options, can_wait)
    remembering = {"session": AllowForSession(), "always": AlwaysAllow()}
    return remembering.get(chosen or "", Answer(approve=chosen == "once"))


async def ask_for_input(
    editor: ACPEditor, view: QuestionView, call: ACPToolCall, problem: str, *, can_wait: bool
) -> Answer | None:
    """Returns None if the person's next message is to be the answer. `problem` is why their last was refused."""
    question = view.question
    prompt = f"{problem}\n{question.prompt}".strip()
    if editor.has_forms and (form := _elicitation_schema(view)):
        if can_wait:  # A form that is closed declines the question.
            await _choose(editor, call.asking(prompt), [_permission_option("now", "Answer now", "allow_once")], True)
        content = await editor.fill_form(call.id, f"{problem}\n{view.text}".strip(), form)
        return Answer(approve=False) if content is None else view.read_form(content)
    if (values := view.suggestions) or question.schema or can_wait:
        options = [
            _permission_option(str(number), abbreviate(value, 200), "allow_once") for number, value in enumerate(values)
        ]
        options.append(_permission_option("type", "Type an answer", "allow_once"))
        options.append(_permission_option("decline", "Decline", "reject_once"))
        chosen = await _choose(editor, call.asking(prompt), options, can_wait)
        if chosen is None or chosen == "decline":
            return Answer(approve=False)
        if chosen != "type":
            return Answer(approve=True, value=values[int(chosen)])
    quoted = code_fence(escape_controls(_with_fields(prompt, view)))
    how = ", as a JSON object" if len(view.fields) > 1 else ""
    await editor.show([message_chunk(f"\n\n{quoted}\n\nYour next message is the answer{how}.")])
    return None


async def _choose(
    editor: ACPEditor, call: schema.ToolCallUpdate, options: list[schema.PermissionOption], can_wait: bool
) -> str | None:
    later = [_permission_option("later", "Decide later", "reject_once")] if can_wait else []
    if (chosen := await editor.request_permission(call, [*options, *later])) == "later":
        raise QuestionPutOffError
    return chosen


def _permission_option(id: str, name: str, kind: schema.PermissionOptionKind) -> schema.PermissionOption:
    return schema.PermissionOption(option_id=id, name=escape_controls(name), kind=kind)


def _elicitation_schema(view: QuestionView) -> schema.ElicitationSchema | None:
    try:
        return schema.ElicitationSchema.model_validate(view.form_schema)
    except ValidationError:
        return None


def _with_fields(prompt: str, view: QuestionView) -> str:
    return "\n".join([prompt, *(field.label for field in view.fields)])
