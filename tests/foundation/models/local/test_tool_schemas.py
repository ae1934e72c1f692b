from datetime import date
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from tierline.core.messages import ToolSpec
from tierline.foundation.models.local.grammar import enforceable_schema
from tierline.foundation.models.local.signatures import signature


class Node(BaseModel):
    children: list["Node"]


class Booking(BaseModel):
    day: date = Field(description="When it starts.")
    size: Literal["S", "L"] = "S"
    tree: Node | None = None


def kept(schema):
    return enforceable_schema(schema, schema)


def test_a_signature_shows_types_defaults_and_nested_models():
    assert signature(ToolSpec("book", "Book a\nroom.", Booking.model_json_schema())) == (
        'book(day: date string (When it starts), size?: "S" | "L" = "S", tree?: {children: list[object]} | null): '
        "Book a room."
    )


def test_a_tool_needs_neither_parameters_nor_a_description():
    assert signature(ToolSpec("now", "", {})) == "now()"


def test_a_grammar_keeps_the_shape_and_leaves_the_rest_to_validation():
    class Search(BaseModel):
        pattern: str = Field(pattern="^a+$")  # A property may have the name of a keyword.
        format: Path
        limit: int = Field(5, ge=1, le=2**63)

    assert kept(Search.model_json_schema()) == {
        "type": "object",
        "properties": {
            "pattern": {"type": "string"},
            "format": {"type": "string"},
            "limit": {"type": "integer", "minimum": 1},
        },
        "required": ["pattern", "format"],
        "additionalProperties": False,
    }


def test_a_reference_to_a_definition_is_kept():
    assert kept(Node.model_json_schema())["$ref"] == "#/$defs/Node"


@pytest.mark.parametrize("reference", ["#/$defs/Missing", "other.json", "#/properties/a"])
def test_any_other_reference_allows_any_value(reference):
    assert kept({"$ref": reference}) == {}


def test_a_mapping_keeps_its_free_keys():
    mapping = {"type": "object", "additionalProperties": {"type": "integer"}}

    assert kept(mapping) == mapping
