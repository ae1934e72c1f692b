"""Size limits for the JSON of an MCP or A2A reply.

A reply is measured before it is parsed, since parsing costs memory for each value. The largest result, 10,000,000
characters, fits if its rows have 17 characters or more, and 3 for each value or key. The SDKs take about 200 bytes
for a number and over 1,000 for a small object, so higher limits would not fit in 1 GiB.
"""

import json

from tierline.foundation.text.json_size import JsonSize, without_escapes, without_strings

MAX_VALUES = 3_500_000  # With the keys of objects.
MAX_CONTAINERS = 600_000  # Lists and objects, which cost the most.


def json_size_problem(size: JsonSize) -> str | None:
    """What there is too much of, in words that follow "its reply", or None."""
    if size.containers > MAX_CONTAINERS:
        return f"has more than {MAX_CONTAINERS:,} JSON lists and objects"
    if size.values + size.keys > MAX_VALUES:
        return f"has more than {MAX_VALUES:,} JSON values and keys"
    return None


def reply_size_problem(data: bytes, *, only_json: bool = True) -> str | None:
    """Amid other text, or in another encoding, there is no telling where a string begins. Its content then counts."""
    problem = json_size_problem(JsonSize().plus(data))
    if problem and only_json and json.detect_encoding(data).startswith("utf-8"):
        return json_size_problem(JsonSize().plus(without_strings(without_escapes(data))))
    return problem
