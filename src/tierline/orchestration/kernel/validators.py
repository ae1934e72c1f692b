"""Puts an agent's answer to its validators. They run again if the run is resumed before it has ended."""

from typing import Any

from tierline.core.context import AgentSpec, Context
from tierline.core.errors import UsageError
from tierline.core.json_values import to_json_value


async def validated_answer(spec: AgentSpec, ctx: Context, answer: Any) -> Any:
    """The answer as the validators leave it, as JSON. Raises `Retry` if one sends it back."""
    if not spec.validators:
        return answer
    output = spec.output
    dump = output.dump if output else to_json_value
    typed = output.load(answer) if output else answer
    before = dump(typed)
    for validate in spec.validators:
        typed = await validate(ctx, typed)
    after = dump(typed)
    if after == before:  # What the model wrote is kept, since a type may change a value each time that it loads it.
        return answer
    try:
        if output:
            output.check(after)
        elif isinstance(answer, str) and not isinstance(after, str):
            raise UsageError("The answer must be text.")
    except UsageError as error:
        raise UsageError(f"A validator returned {type(typed).__name__}. {error}") from None
    return after
