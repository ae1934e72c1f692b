"""Questions as MCP elicitation forms that any client can show.

Only an acceptance, with nothing in it that says no, approves.
"""

from collections.abc import Sequence

import mcp_types as types

from tierline.core.event_path import EventPath
from tierline.core.results import Answer, Question
from tierline.orchestration.views.question_view import QuestionView


def build_form(session: str, question: Question, problem: str | None) -> types.ElicitRequestFormParams:
    """`problem` is why the last answer was refused."""
    view = QuestionView(question)
    lines = [problem, view.text]
    if question.roles:  # A client cannot vouch for one.
        roles = ", ".join(question.roles)
        lines.append(
            f"Someone with the role {roles} must first approve {question.id} of session {session}, on the server."
        )
    return types.ElicitRequestFormParams(message="\n".join(filter(None, lines)), requested_schema=view.form_schema)


def parse_answer(question: Question, response: types.ElicitResult) -> Answer:
    if response.action != "accept":
        return Answer(approve=False)
    return QuestionView(question).read_form(response.content or {})


def questions_by_key(questions: Sequence[Question]) -> dict[str, Question]:
    """Name each question as its tool did, with the key of `ctx.ask`. If two would share a name, all go by their ids."""
    by_key = {_key(question): question for question in questions}
    return by_key if len(by_key) == len(questions) else {question.id: question for question in questions}


def _key(question: Question) -> str:
    return EventPath(question.path).name if question.cause == "tool" else question.id
