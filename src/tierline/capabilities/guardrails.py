"""The `Guardrails` plugin: checks on an agent's input and output.

A check that raises refuses the value. A check can change a value only by returning another.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from tierline.capabilities.function_tools import call_sync_or_async
from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError, describe_error
from tierline.core.json_values import checked_json_value, checked_text
from tierline.core.plugin import Plugin

GuardrailCheck = Callable[[Any], object]


class Guardrails(Plugin):
    """Checks on what an agent is told and on what it answers.

    A check is a function, sync or async. It returns None to let the value pass, returns another to take its place,
    or raises to refuse it, which fails the run. Checks run in order, each on what the last has left.

    Args:
        input: For the text of each goal and each message.
        output: For the answer: its text or, if it is typed, its JSON value.

    Example:
        def hide_card_numbers(text: str) -> str:
            return re.sub("[0-9]{16}", "[card]", text)

        agent = Agent(model, plugins=[Guardrails(input=[hide_card_numbers])])
    """

    def __init__(self, *, input: Sequence[GuardrailCheck] = (), output: Sequence[GuardrailCheck] = ()) -> None:
        for name, checks in (("input", input), ("output", output)):
            if not (isinstance(checks, list | tuple) and all(map(callable, checks))):
                raise UsageError(f"A guardrail's {name} must be a list of functions. Write {name}=[check].")
        self._input = tuple(input)
        self._output = tuple(output)

    async def prepare_input(self, ctx: Context, text: str) -> str:
        """Run the `input` checks on a goal or a message."""
        return str(await _run_checks(self._input, text, partial(checked_text, what="What it returned"), "message"))

    async def around_run(self, ctx: Context, proceed: Callable[[], Awaitable[Any]]) -> Any:
        """Run the `output` checks on the agent's answer."""
        return await _run_checks(self._output, await proceed(), _validate_answer, "answer")


async def _run_checks(checks: Sequence[GuardrailCheck], value: Any, validate: Callable[..., Any], what: str) -> Any:
    for check in checks:
        try:
            copy = checked_json_value(value, "It")  # A copy, since only what a check returns counts.
            returned = await call_sync_or_async(check, copy)
            value = value if returned is None else validate(returned)
        except Exception as error:
            name = getattr(check, "__name__", type(check).__name__)
            raise ToolError(f"The guardrail {name} refused the {what}: {describe_error(error):.2000}") from None
    return value


def _validate_answer(value: object) -> Any:
    if isinstance(value, bool):  # Whoever returns False means to refuse, and must not have it taken for the answer.
        raise UsageError("It returned True or False. Return None to pass the answer, and raise to refuse it.")
    return checked_json_value(value, "What it returned")
