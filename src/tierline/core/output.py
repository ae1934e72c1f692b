"""Structured output. It is asked for in the prompt and checked in code, so it works with any model and tools."""

import re
from typing import TYPE_CHECKING, Any

import msgspec

from tierline.core.errors import UsageError
from tierline.core.json_values import as_text, to_json_value
from tierline.core.messages import Reply

if TYPE_CHECKING:
    from pydantic import ValidationError

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class OutputSchema:
    """The type of a final answer."""

    def __init__(self, shape: Any) -> None:
        from pydantic import PydanticUserError, TypeAdapter

        self.type = shape
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(shape)
            self.schema = self._adapter.json_schema()
        except (PydanticUserError, SyntaxError) as error:
            raise UsageError(f"output={shape!r} is not a type that JSON can hold: {error}") from None
        self.instructions = f"Give your final answer as JSON alone, matching this schema:\n{as_text(self.schema)}"

    @classmethod
    def of(cls, shape: Any) -> "OutputSchema | None":
        return None if shape in (str, None) else cls(shape)

    def extract(self, answer: str) -> Any:
        """Return the JSON in a model's answer. Raises ValueError, worded for the model, if it does not fit."""
        value = parse_json_answer(answer)
        self.load(value)
        return value

    def load(self, value: Any) -> Any:
        """Turn recorded JSON into the type."""
        from pydantic import ValidationError

        try:
            return self._adapter.validate_json(msgspec.json.encode(value))
        except ValidationError as error:
            raise UsageError(f"The answer does not fit the schema: {describe_validation_error(error)}.") from None


def parse_json_answer(answer: str) -> Any:
    """The JSON in a model's answer, bare or in a code fence. Otherwise raises ValueError, worded for the model."""
    fenced = None if answer.lstrip().startswith(("{", "[", '"')) else _FENCED.search(answer)
    try:
        return to_json_value(msgspec.json.decode(fenced[1] if fenced else answer))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"The answer is not JSON ({error}).") from None


def check_not_truncated(answer: Reply) -> None:
    """Raises ValueError, worded for the model, if it did not get to the end of its answer."""
    if answer.stop == "length":
        raise ValueError("The answer was cut off by the output limit. It has to be shorter.")


def describe_validation_error(error: "ValidationError") -> str:
    """What pydantic found, short enough for a model to act on."""
    found = error.errors(include_url=False, include_input=False)
    lines = [f"{'.'.join(map(str, item['loc'])) or 'the value'}: {item['msg']}" for item in found[:10]]
    return "; ".join(lines) + (f"; and {len(found) - 10} more" if len(found) > 10 else "")
