import tomllib

import pytest

from tierline.config.toml_parser import parse_toml

DOTS = "a." * 200


@pytest.mark.parametrize(
    "value",
    [f'"\\"{DOTS}"', f"'{DOTS}'", f'"""\n""{DOTS}\\""""', f"'''\n''{DOTS}''''", f"1 # {DOTS}", str([1.5] * 200)],
    ids=["escaped", "literal", "lines", "literal lines", "comment", "numbers"],
)
def test_dots_that_are_in_no_key_do_not_count_and_hide_none_that_are(value):
    text = f"value = {value}\n"

    assert parse_toml(text) == tomllib.loads(text)
    with pytest.raises(ValueError, match="more than 100 parts"):
        parse_toml(f"{text}{DOTS}a = 1")


@pytest.mark.parametrize("text", [f"[{DOTS}a]", f"b = {{{DOTS}a = 1}}", '"a" . ' * 200 + "a = 1"], ids=range(3))
def test_a_long_key_is_refused_wherever_it_is(text):
    with pytest.raises(ValueError, match="more than 100 parts"):
        parse_toml(text)
