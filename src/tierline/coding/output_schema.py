"""A JSON Schema as the type of an answer. A run's origin records it, so that a resume and a replay have it too."""

from dataclasses import replace
from itertools import islice
from typing import Annotated, Any

import msgspec

from tierline.core.context import AgentSpec
from tierline.core.errors import UsageError
from tierline.core.json_schema import checked_input_schema, schema_for_model
from tierline.core.json_values import as_text
from tierline.core.output import OutputSchema

ORIGIN_KEY = "output_schema"
MAX_SCHEMA_BYTES = 100 << 10


def with_output_schema(agent: AgentSpec, origin: dict[str, str]) -> AgentSpec:
    """The agent as it is, unless the origin has a schema."""
    return replace(agent, output=parse_output_schema(origin[ORIGIN_KEY])) if ORIGIN_KEY in origin else agent


def parse_output_schema(text: str) -> OutputSchema:
    from jsonschema import Draft202012Validator
    from pydantic import AfterValidator, Field
    from referencing import Registry

    try:
        written = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"The schema of the answer is not a JSON object ({error}).") from None
    schema = checked_input_schema("the answer", written)
    validator = Draft202012Validator(schema, registry=Registry())  # An empty one, so that nothing is fetched.

    def check(answer: dict[str, Any]) -> dict[str, Any]:
        errors = islice(validator.iter_errors(answer), 10)
        if problems := [f"{error.json_path}: {error.message:.200}" for error in errors]:
            raise ValueError("; ".join(problems))
        return answer

    # A strategy passes on only the type, so that carries the schema as well.
    output = OutputSchema(Annotated[dict[str, Any], AfterValidator(check), Field(description=as_text(schema))])
    output.instructions = output.instructions.replace(as_text(output.schema), as_text(schema))
    output.schema = schema_for_model(schema)
    if not output.schema["properties"]:  # A server would take that to allow only the empty object.
        del output.schema["properties"]
    return output
