"""Describes a form as text, for channels that can show nothing else, so nobody has to guess a field or a choice."""

from typing import Any

from tierline.core.forms import field_choices, form_fields


def form_lines(schema: dict[str, Any] | None) -> list[str]:
    """A line for each field, with its choices or type, and its description."""
    return [
        f"{name} ({_choices_or_type(field)}) {field.get('description', '')}".strip()
        for name, field in form_fields(schema).items()
    ]


def _choices_or_type(field: dict[str, Any]) -> str:
    return " | ".join(map(str, field_choices(field))) or str(field.get("type", "any"))
