"""docs/limits.md says what the source does. To add a limit, see sources.py."""

import inspect
import re
from importlib import import_module
from unittest.mock import ANY

import pytest

from tests.limits.document import ROOT, documented_limits, numbers_in
from tests.limits.sources import SOURCES, UNDOCUMENTED, Given, Same, Written
from tierline.capabilities.a2a.sdk import load_sdk

PACKAGE = ROOT / "src/tierline"
LIMITS = documented_limits()
LIMIT_NAME = r"\bMAX_[A-Z0-9_]+"


def default(function, parameter):
    return inspect.signature(function).parameters[parameter].default


def values(source):
    match source:
        case Given():
            return [ANY]
        case Written(file, pattern, plus):
            return [int(re.search(pattern, (PACKAGE / file).read_text())[1]) + plus]
        case Same(first, second):
            assert values(first) == values(second)
            return values(first)
    load_sdk()
    module, expressions = source.split(": ")
    return eval(f"[{expressions}]", {"default": default}, vars(import_module(f"tierline.{module}")))


def constants_named(sources):
    texts = [text for source in sources for text in (source if isinstance(source, Same) else [source])]
    return {
        f"{text.partition(':')[0]}: {name}"
        for text in texts
        if isinstance(text, str)
        for name in re.findall(LIMIT_NAME, text)
    }


def constants_defined():
    found = set()
    for file in PACKAGE.rglob("*.py"):
        module = ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")
        for targets in re.findall(r"(?m)^([A-Z][A-Z0-9_, ]*)(?::.*)? = ", file.read_text()):
            found |= {f"{module}: {name}" for name in re.findall(LIMIT_NAME, targets)}
    return found


def test_numbers_are_read_with_their_units():
    text = "4,096 UTF-16 units, 3.75 MB; 1,000, with 2 KiB, `seconds=10` and 2^53"

    assert numbers_in(text) == [4096, 3_750_000, 1000, 2048, 10, 2**53]


def test_every_row_has_its_sources_and_all_sources_have_their_row():
    assert set(LIMITS) == set(SOURCES)


@pytest.mark.slow  # It imports most of the package.
@pytest.mark.parametrize("row", SOURCES)
def test_a_row_gives_the_numbers_of_the_source(row):
    assert LIMITS[row] == [value for source in SOURCES[row] for value in values(source)]


def test_every_limit_in_the_source_has_a_row_or_a_reason_to_have_none():
    documented = constants_named(source for sources in SOURCES.values() for source in sources)
    exempt = constants_named(source for sources in UNDOCUMENTED.values() for source in sources)

    assert sorted(constants_defined() - documented - exempt) == [], "Add these to SOURCES or UNDOCUMENTED."
    assert sorted(exempt - (constants_defined() - documented)) == [], "Remove these from UNDOCUMENTED."
