"""Puts a question to the person in the best way that their editor has. Only a choice that says yes approves."""

from contextlib import suppress
from typing import Any

from acp import schema
from pydantic import ValidationError

from tierline.channels.acp.calls import Card, fenced
from tierline.channels.acp.editor import Editor, said
from tierline.channels.cli.screen import brief, safe
from tierline.core.forms import choices, fields
from tierline.core.results import Question

Answer = dict[str, Any]  # The arguments for `Workbench.answer`.
MAX_BUTTONS = 20
_FIELD = "answer"


async def approve(editor: Editor, question: Question, card: Card, rules: list[str]) -> Answer:
    """`rules` is what "always" would remember."""
    always = [_option("always", f"Always allow {', '.join(rules)}", "allow_always")] if rules else []
    options = [_option("once", "Allow once", "allow_once"), *always, _option("reject", "Reject", "reject_once")]
    is_plain = question.cause == "policy" and not (question.defaults and card.kind == "other")
    why = "" if is_plain else "\n".join([question.prompt, *_fields(question)])
    chosen = await editor.choose(card.asking(why), options)
    return {"approve": chosen in ("once", "always"), "always": chosen == "always"}


async def inquire(editor: Editor, question: Question, card: Card, problem: str = "") -> Answer | None:
    """Returns None if the person's next message is to be the answer. `problem` is why their last was refused."""
    prompt = f"{problem}\n{question.prompt}".strip()
    if editor.has_forms and (form := _form(question)):
        likely = f"\nLikely answers: {'; '.join(question.options)}" if question.options else ""
        if (content := await editor.fill(card.id, prompt + likely, form)) is None:
            return {"approve": False}
        return {"approve": True, "value": content if question.schema else content.get(_FIELD)}
    if (values := _likely(question)) or question.schema:
        options = [_option(str(number), brief(value, 200), "allow_once") for number, value in enumerate(values)]
        options += [_option("type", "Type an answer", "allow_once"), _option("decline", "Decline", "reject_once")]
        if (chosen := await editor.choose(card.asking(prompt), options)) in (None, "decline"):
            return {"approve": False}
        if chosen and chosen != "type":
            return {"approve": True, "value": values[int(chosen)]}
    lines = _fields(question)
    how = "Your next message is the answer" + (", as a JSON object." if len(lines) > 1 else ".")
    await editor.show([said(f"\n\n{fenced(safe(chr(10).join([prompt, *lines])))}\n\n{how}")])
    return None


def _option(id: str, name: str, kind: schema.PermissionOptionKind) -> schema.PermissionOption:
    return schema.PermissionOption(option_id=id, name=safe(name), kind=kind)


def _form(question: Question) -> schema.ElicitationSchema | None:
    wanted = question.schema or {"properties": {_FIELD: {"type": "string", "title": "Answer"}}, "required": [_FIELD]}
    with suppress(ValidationError):
        return schema.ElicitationSchema.model_validate(wanted)
    return None


def _likely(question: Question) -> list[Any]:
    form = list(fields(question.schema).values())
    return (choices(form[0]) if len(form) == 1 else list(question.options))[:MAX_BUTTONS]


def _fields(question: Question) -> list[str]:
    return [
        f"{name} ({' | '.join(map(str, choices(field))) or field.get('type')}) {field.get('description', '')}".strip()
        for name, field in fields(question.schema).items()
    ]
