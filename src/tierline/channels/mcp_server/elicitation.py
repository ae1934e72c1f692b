"""Questions as MCP elicitation forms that any client can show.

Only an acceptance, with nothing in it that says no, approves.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import mcp_types as types

from tierline.core.forms import form_fields
from tierline.core.json_values import escaped_json
from tierline.core.results import Question

_ANSWER_FIELD = "answer"


def build_form(session: str, question: Question, problem: str | None = None) -> types.ElicitRequestFormParams:
    """`problem` is why the last answer was refused."""
    lines = [problem, question.prompt]
    if question.kind == "approval":
        lines.insert(1, f"Approve {question.tool} with the arguments {escaped_json(question.arguments)}?")
    if question.roles:  # A client cannot vouch for one.
        roles = ", ".join(question.roles)
        lines.append(
            f"Someone with the role {roles} must first approve {question.id} of session {session}, on the server."
        )
    if question.options:
        lines.append(f"Likely answers: {', '.join(question.options)}")
    schema = question.schema
    if schema is None and question.kind == "input":
        schema = {"properties": {_ANSWER_FIELD: {"type": "string", "title": "Answer"}}, "required": [_ANSWER_FIELD]}
    schema = {"type": "object", "properties": {}} | (schema or {})
    return types.ElicitRequestFormParams(message="\n".join(filter(None, lines)), requested_schema=schema)


def parse_answer(question: Question, response: types.ElicitResult) -> dict[str, Any]:
    """The arguments for `Session.answer`."""
    content = response.content or {}
    if response.action != "accept":
        return {"approve": False}
    if known := form_fields(question.schema):
        return {"approve": True, "value": {name: value for name, value in content.items() if name in known}}
    if question.kind == "input" and question.schema is None:
        return {"approve": True, "value": content.get(_ANSWER_FIELD)}
    return {"approve": not any(value is False for value in content.values())}


def questions_by_key(questions: Sequence[Question]) -> dict[str, Question]:
    """Name each question as its tool did, with the key of `ctx.ask`, if that is its own. Otherwise by its id."""
    keys = {q.id: q.path.rpartition("/")[2] if q.cause == "tool" else q.id for q in questions}
    clash = max(Counter(keys.values()).values(), default=0) > 1
    return {question.id if clash else keys[question.id]: question for question in questions}
