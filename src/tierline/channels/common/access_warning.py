"""The sentence with which every channel says what an approval would give a command beyond the sandbox."""

from tierline.coding.automatic_answers import access_of
from tierline.core.results import Question


def access_warning(question: Question) -> str:
    access = access_of(question)
    return f"Beyond the sandbox, this one command gets {access.describe()}." if access else ""
