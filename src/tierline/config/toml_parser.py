"""Parses untrusted TOML, within limits.

`tomllib` takes time and memory by the square of a dotted key's length, and about a kilobyte for each table.
"""

import re
import tomllib
from typing import Any

from tierline.core.errors import UsageError
from tierline.core.limits import MAX_NESTING

MAX_TABLES = 500_000  # With lists, and the parts of dotted keys.

# No closing quote is required, so that a string without one is passed over only once.
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'''
    r"""|'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+""",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"\.(?:[\w \t-]*+\.){{{MAX_NESTING - 1}}}")


def parse_toml(text: str) -> dict[str, Any]:
    """Raises `UsageError`, with a message that follows the file's name."""
    structure = _STRING_OR_COMMENT.sub("_", text)
    if sum(map(structure.count, ".[{")) > MAX_TABLES:
        raise UsageError(f"it has more than {MAX_TABLES:,} tables and lists, or they are nested too deeply. Split it.")
    if _LONG_KEY.search(structure):
        raise UsageError(f"a key has more than {MAX_NESTING} parts. Shorten it.")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"it is not valid TOML: {error}.") from None
