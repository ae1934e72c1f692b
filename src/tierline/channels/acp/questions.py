"""Asks a run's questions in the best way that the editor supports. Only a choice that says yes approves."""

from contextlib import suppress
from typing import Any

from acp import schema
from pydantic import ValidationError

from tierline.channels.acp.editor import ACPEditor, message_chunk
from tierline.channels.acp.tool_calls import ACPToolCall, code_fence
from tierline.channels.common.screen import abbreviate, escape_text
from tierline.coding.session import AlwaysAllow
from tierline.core.forms import field_choices, form_fields
from tierline.core.results import Answer, Question

MAX_BUTTONS = 20
_ANSWER_FIELD = "answer"


async def ask_for_approval(editor: ACPEditor, question: Question, card: ACPToolCall, rules: list[str]) -> Answer:
    """`rules` is what "always" would remember."""
    always = [_permission_option("always", f"Always allow {', '.join(rules)}", "allow_always")] if rules else []
    options = [
        _permission_option("once", "Allow once", "allow_once"),
        *always,
        _permission_option("reject", "Reject", "reject_once"),
    ]
    is_plain = question.cause == "policy" and not (question.defaults and card.kind == "other")
    why = "" if is_plain else "\n".join([question.prompt, *_field_lines(question)])
    chosen = await editor.choose(card.asking(why), options)
    return AlwaysAllow() if chosen == "always" else Answer(approve=chosen == "once")


async def ask_for_input(editor: ACPEditor, question: Question, card: ACPToolCall, problem: str = "") -> Answer | None:
    """Returns None if the person's next message is to be the answer. `problem` is why their last was refused."""
    prompt = f"{problem}\n{question.prompt}".strip()
    if editor.has_forms and (form := _elicitation_schema(question)):
        likely = f"\nLikely answers: {'; '.join(question.options)}" if question.options else ""
        if (content := await editor.fill(card.id, prompt + likely, form)) is None:
            return Answer(approve=False)
        return Answer(approve=True, value=content if question.schema else content.get(_ANSWER_FIELD))
    if (values := _suggested_answers(question)) or question.schema:
        options = [
            _permission_option(str(number), abbreviate(value, 200), "allow_once") for number, value in enumerate(values)
        ]
        options += [
            _permission_option("type", "Type an answer", "allow_once"),
            _permission_option("decline", "Decline", "reject_once"),
        ]
        if (chosen := await editor.choose(card.asking(prompt), options)) in (None, "decline"):
            return Answer(approve=False)
        if chosen and chosen != "type":
            return Answer(approve=True, value=values[int(chosen)])
    lines = _field_lines(question)
    how = "Your next message is the answer" + (", as a JSON object." if len(lines) > 1 else ".")
    await editor.show([message_chunk(f"\n\n{code_fence(escape_text(chr(10).join([prompt, *lines])))}\n\n{how}")])
    return None


def _permission_option(id: str, name: str, kind: schema.PermissionOptionKind) -> schema.PermissionOption:
    return schema.PermissionOption(option_id=id, name=escape_text(name), kind=kind)


def _elicitation_schema(question: Question) -> schema.ElicitationSchema | None:
    wanted = question.schema or {
        "properties": {_ANSWER_FIELD: {"type": "string", "title": "Answer"}},
        "required": [_ANSWER_FIELD],
    }
    with suppress(ValidationError):
        return schema.ElicitationSchema.model_validate(wanted)
    return None


def _suggested_answers(question: Question) -> list[Any]:
    form = list(form_fields(question.schema).values())
    return (field_choices(form[0]) if len(form) == 1 else list(question.options))[:MAX_BUTTONS]


def _field_lines(question: Question) -> list[str]:
    return [
        f"{name} ({' | '.join(map(str, field_choices(field))) or field.get('type')}) "
        f"{field.get('description', '')}".strip()
        for name, field in form_fields(question.schema).items()
    ]
