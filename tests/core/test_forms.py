import pytest

from tierline.core.forms import is_confirmation, validate_form


@pytest.mark.parametrize(
    ("name", "required", "yes"), [("go", True, True), ("confirmed", False, True), ("also_backups", False, False)]
)
def test_yes_sets_a_boolean_only_if_that_is_what_was_asked(name, required, yes):
    schema = {"properties": {name: {"type": "boolean", "default": False}}, "required": [name] * required}
    assert (is_confirmation(schema), validate_form(schema, None)) == (yes, {name: yes})


def test_values_may_be_given_as_a_person_types_them():
    colours = {"type": "array", "items": {"anyOf": [{"const": "red"}, {"const": "blue"}]}}
    schema = {"properties": {"price": {"type": "number"}, "rush": {"type": "boolean"}, "colours": colours}}
    typed = '{"price": "1.5", "rush": "No", "colours": "red, blue"}'
    assert validate_form(schema, typed) == {"price": 1.5, "rush": False, "colours": ["red", "blue"]}
