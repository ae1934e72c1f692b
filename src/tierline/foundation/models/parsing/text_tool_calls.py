"""Finds tool calls that a model wrote as text. Only an offered tool counts, and never in a quote or in code."""

import json
import re
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tierline.core.limits import MAX_CALLS
from tierline.foundation.models.parsing.tool_arguments import parse_lenient_json

_MARKER_PATTERN = re.compile(
    r"""^[ \t>*-]*+ (?P<fence>`{3,}+|~{3,}+) (?P<info>[^`\n]*+)$
      | (?P<result> <tool_response> | ^Observation: )
      | (?: <tool_call>\s*+ )? <function=(?P<xml>[^>\s]{1,64})>
      | \[TOOL_CALLS\] (?P<named>[\w-]{1,64}) \[ARGS\]
      | ^Action: [ ]*+ (?P<acted>[\w-]{1,64}) \s*+ ^Action[ ]Input: \s*+
      | (?: <tool_call> | \[TOOL_CALLS\] | ^Action: ) \s*+""",
    re.MULTILINE | re.VERBOSE,
)
_QUOTE_BEFORE_CALL = re.compile(r"""\A(?:[ ]{4}|\t|[ ]*>)|(?:["'`(\u201c\u2018\u00ab]|<code>|<pre>)\Z""")
# After a call, a sentence goes on only if the call was its subject.
_PROSE_AFTER_CALL = re.compile(
    r"""[ ]*+(?:[.,;:)"'`\u201d\u2019\u00bb]|</code>|</pre>|[a-z](?![^\n]{0,40}<tool_call>))"""
)
_XML_PARAMETER = re.compile(r"\s*+<parameter=([^>\s]+)>\n?((?:(?!<parameter=).)*?)\n?</parameter>", re.DOTALL)
_XML_END = re.compile(r"\s*</function>")
_XML_BROKEN = re.compile(r"\s*+(<parameter=|\Z)")
_CLOSING_TAG = re.compile(r"(\s*</tool_call>)?")
_JSON_CALL_NAME = re.compile(r'[\[{\s]*+"name"\s*:\s*"([^"]{1,64})"')
_raw_decode = json.JSONDecoder(strict=False).raw_decode


class TextToolCall(NamedTuple):
    name: str
    arguments: str | None  # JSON, or None if the call is not whole.


def extract_text_tool_calls(text: str, tools: Container[str], *, typed: bool) -> tuple[str, list[TextToolCall]]:
    """Return the text before the first call, and the calls. What follows them was written without their results.

    A text that is all JSON is the answer if one that is `typed` is wanted, and otherwise may be a bare call.
    """
    if text.lstrip().startswith(("{", "[", '"')):
        with suppress(ValueError):
            value = parse_lenient_json(text)
            calls = [] if typed else _calls_from_json(value, tools, bare=True)
            return ("", calls) if calls else (text, [])
    if not (found := list(_find_marked_calls(text, tools))):
        return text, []
    start, _ = found[0]
    return text[:start].rstrip(), [call for _, call in found]


def _find_marked_calls(text: str, tools: Container[str]) -> Iterator[tuple[int, TextToolCall]]:
    at = 0
    tries = MAX_CALLS + 1
    fence = ""
    any_found = False
    while tries and (mark := _MARKER_PATTERN.search(text, at)):
        line = max(at, text.rfind("\n", at, mark.start()) + 1)
        before = text[line : mark.start()]
        at = mark.end()
        if mark["fence"]:
            closes = fence and mark["fence"].startswith(fence) and not mark["info"].strip()
            fence = "" if closes else fence or mark["fence"]
        elif fence or mark["result"]:
            if any_found and not fence:
                return
        else:
            tries -= 1
            if mark["xml"]:
                calls, end = _parse_xml_call(mark["xml"], text, at)
            else:
                calls, end = _parse_json_call(text, at, tools, mark["named"] or mark["acted"])
            at = closed.end() if (closed := _CLOSING_TAG.match(text, end)) else end
            in_code = before.count("`") % 2 and "`" in text[at:].partition("\n")[0]
            if not (in_code or _QUOTE_BEFORE_CALL.search(before) or _PROSE_AFTER_CALL.match(text, at)):
                for call in (call for call in calls if call.name in tools):
                    any_found = True
                    yield mark.start(), call


def _parse_xml_call(name: str, text: str, at: int) -> tuple[list[TextToolCall], int]:
    arguments = {}
    while parameter := _XML_PARAMETER.match(text, at):
        arguments[parameter[1]] = parameter[2]
        at = parameter.end()
    if end := _XML_END.match(text, at):
        return [TextToolCall(name, json.dumps(arguments))], end.end()
    # The rest may be inside an argument, where a marker is only text.
    if arguments or _XML_BROKEN.match(text, at):
        return [TextToolCall(name, None)], len(text)
    return [], at


def _parse_json_call(text: str, at: int, tools: Container[str], name: str | None) -> tuple[list[TextToolCall], int]:
    try:
        value, end = _raw_decode(text, at)
        return _calls_from_json({"name": name, "arguments": value} if name else value, tools, bare=False), end
    except (ValueError, RecursionError):
        if not name and (named := _JSON_CALL_NAME.match(text, at)):
            name = named[1]
        return ([TextToolCall(name, None)], len(text)) if name else ([], at)


def _calls_from_json(value: Any, tools: Container[str], *, bare: bool) -> list[TextToolCall]:
    calls = []
    for item in value[: MAX_CALLS + 1] if isinstance(value, list) else [value]:
        if not (isinstance(item, dict) and isinstance(name := item.get("name"), str) and name in tools):
            return []
        given = item.get("arguments", item.get("parameters"))
        if item.keys() - {"name", "arguments", "parameters", "id", "type"} or (bare and given is None):
            return []
        calls.append(TextToolCall(name, json.dumps(given)))
    return calls
