"""Finds a call's targets, such as recipients, URLs and ids, among its arguments.

A value is a target unless its form shows otherwise, so an unclear case leads to a question. Nothing here reads the
meaning of a value, and every pattern takes time linear in its text.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tierline.core.json_values import as_text
from tierline.core.tools import Tool
from tierline.governance.policy.arguments import json_children

NAME_WORDS = 4  # A longer value is free text.

TargetWords = tuple[str, ...]

_WORD = re.compile(r"""[^\s"`<>()\[\]{},;|‘’“”]+""")  # noqa: RUF001
_CAPITALS = re.compile("[A-Z]+")
_TIME = re.compile(
    r"\d{4}-\d\d-\d\d|(\d{4}-\d\d-\d\d[Tt ])?\d\d:\d\d(:\d\d(\.\d{1,9})?)?([Zz]|[+-]\d\d:\d\d)?", re.ASCII
)
# A mailbox or handle, a link, a host or file name, an IP address, a path, or an account's run of digits.
_ADDRESS = re.compile(r"@|:/|[^.]\.[^\d.]{2}|\d\.\d{1,3}\.\d{1,3}\.\d|^[.~]*/.|\d(-?\d){6}")
_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_HIGH_RISK_NAMES = {
    "deletes": re.compile(r"delete|remove|rm|unlink|drop|destroy|erase|purge|wipe|truncate|revoke"),
    "runs code": re.compile(r"commands?|cmd|shell|bash|process|exec|execute|eval|script|code|sql"),
    "handles credentials": re.compile(r"pass(w|phrase|code|key)\w*|secrets?|credentials?|token"),
}


class CallTarget(NamedTuple):
    argument: str
    words: TargetWords  # Empty if it is all punctuation, such as `.` or `*`.
    is_whole_value: bool  # Whether it is a value of its own, and not an address inside a text.


def normalized_words(text: str) -> Iterator[str]:
    """The units that are compared, always whole. Only what cannot change an address is evened out."""
    for match in _WORD.finditer(text):
        word = match[0] if "/.." in match[0] else match[0].lstrip("'").rstrip("'.:!?")
        word = word.removeprefix("https://").removeprefix("http://").removesuffix("/")
        # A path keeps its case. So do letters outside ASCII, some of which would fold into other letters.
        host, slash, path = word.partition("/")
        yield (host.lower() if host.isascii() else _CAPITALS.sub(lambda run: run[0].lower(), host)) + slash + path


def json_texts(value: Any) -> Iterator[str]:
    """Every key, string and number of a JSON value."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from json_texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from json_texts(item)
    elif value is not None and not isinstance(value, bool):
        yield as_text(int(value) if isinstance(value, float) and value.is_integer() else value)


def is_time(text: str) -> bool:
    return bool(_TIME.fullmatch(text))


def name_parts(name: str) -> list[str]:
    return [part.lower() for part in _NAME_PART.findall(name)]


def takes_id(argument: str) -> bool:
    return name_parts(argument)[-1:] in (["id"], ["ids"], ["number"])


def high_risk_reason(tool: Tool, arguments: dict[str, Any]) -> str | None:
    """What makes a call harmful even on a target that the user named, going by its names."""
    if "command" in tool.labels:
        return "runs code"
    parts = [part for name in (tool.name, tool.alias, *arguments) for part in name_parts(name)]
    return next((risk for risk, pattern in _HIGH_RISK_NAMES.items() if any(map(pattern.fullmatch, parts))), None)


def find_targets(tool: Tool, arguments: dict[str, Any]) -> Iterator[CallTarget]:
    schema = tool.spec.parameters
    for name, value in arguments.items():
        declared = list(_nested_schemas(schema.get("properties", {}).get(name)))
        quantity = not takes_id(name) and any(part.get("type") == "number" for part in declared)
        if quantity and isinstance(value, int | float):
            continue
        prose = any(part.get("contentMediaType") in ("text/plain", "text/markdown") for part in declared)
        if any("$ref" in part for part in declared):
            declared += _nested_schemas(schema.get("$defs"))
        offered = {text for part in declared for text in _schema_literals(part)}
        for text in json_texts(value):
            if text.strip() and text not in offered and not is_time(text):
                yield from _targets_in_text(name, text, prose=prose and isinstance(value, str))


def _targets_in_text(argument: str, text: str, *, prose: bool) -> Iterator[CallTarget]:
    names = re.split("[,;]", text)  # A list of names is no sentence, however long.
    if prose or any(len(name.split(maxsplit=NAME_WORDS)) > NAME_WORDS for name in names):
        for raw in _WORD.finditer(text):  # With its scheme, which is all that marks some links.
            if _ADDRESS.search(raw[0]) and not is_time(word := next(normalized_words(raw[0]))):
                yield CallTarget(argument, (word,), is_whole_value=False)
    else:
        for name in filter(str.strip, names):
            yield CallTarget(argument, tuple(normalized_words(name)), is_whole_value=True)


def _schema_literals(schema: dict[str, Any]) -> Iterator[str]:
    """The choices and field names that a schema holds, which are its author's words."""
    fields = schema.get("properties")
    yield from json_texts([schema.get("enum"), schema.get("const"), list(fields) if isinstance(fields, dict) else None])


def _nested_schemas(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for item in json_children(value):
        yield from _nested_schemas(item)
