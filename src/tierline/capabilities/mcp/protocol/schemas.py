"""The schema of an MCP tool's result."""

from typing import Any

OUTPUT_SCHEMA_KEY = "tierline/returns"  # Where a listed tool keeps the schema of its result.


def unwrap_output_schema(schema: object) -> dict[str, Any] | None:
    """A result loses the wrapper of a value that is no object, and so does its schema."""
    match schema:
        case {"properties": {"result": dict(inner), **others}, **rest} if not others:
            return inner | {"$defs": rest.get("$defs")}
    return schema if isinstance(schema, dict) else None
