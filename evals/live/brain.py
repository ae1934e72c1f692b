"""Stands in for a model behind the strict provider. It reasons at every step, and answers from what it was sent."""

import io
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageColor

from evals.live import checks, coding
from tierline import Reply, ToolCall
from tierline.core.messages import Attachment, Citation, Message, ServerToolCall, ToolMessage, UserMessage
from tierline.testing import call

SOURCE = "https://python.example/downloads"
SUMMARY = "Goal: fix the page.\nDone: ran the tests, and read the page.\nNext: fix it, and run the tests again."


def answer_request(history: Sequence[Message], body: Any) -> Reply:
    """`body` is the request as it came, for the settings that a real server would apply."""
    thinking = f"There are {len(history)} messages so far, and the last one decides what I do next."
    move = _with_tool_choice(_next_move(history), body)
    if not isinstance(move, str):
        return Reply("", thinking, tuple(move))
    for stop in _find(body, "stop", "stop_sequences", "stopSequences") or ():
        move = move.partition(stop)[0]
    if "Search the web" not in history[-1].text:
        return Reply(move, thinking)
    # The strict provider drops these unless the request offers the search.
    search = ServerToolCall("web_search", {"query": "latest Python"}, SOURCE)
    return Reply(move, thinking, server_tool_calls=(search,), citations=(Citation(SOURCE, "Python", end=len(move)),))


def _with_tool_choice(move: str | list[ToolCall], body: Any) -> str | list[ToolCall]:
    choice = _find(body, "tool_choice", "toolChoice", "functionCallingConfig")
    words = re.findall(r"\w+", json.dumps(choice).lower())
    if "opening_hours" in words or "required" in words or "any" in words:
        return [call("opening_hours")]
    # Converse has no choice of none, so there the tools are left out.
    may_call = "none" not in words and _find(body, "tools")
    return move if isinstance(move, str) or may_call else "I cannot use a tool."


def _find(body: Any, *names: str) -> Any:
    """The first field with one of the names, in the request or its objects of settings."""
    if not isinstance(body, dict):
        return None
    own = (body[name] for name in names if name in body)
    return next(own, None) or next(filter(None, (_find(inner, *names) for inner in body.values())), None)


def _next_move(history: Sequence[Message]) -> str | list[ToolCall]:
    said = [message for message in history if isinstance(message, UserMessage)]
    prompt = " ".join(message.text for message in said)
    if prompt.startswith("<request>"):
        return SUMMARY
    if coding.GOAL in prompt:
        return _next_coding_move(history)
    if results := [message.text for message in history if isinstance(message, ToolMessage)]:
        codes = re.findall(r"\d{6}", " ".join(results))
        if "report it" in prompt:
            return json.dumps({"lockers": [{"number": 7, "code": code} for code in codes]})
        return " ".join(results)
    if files := [file for message in said for file in message.files]:
        return _describe(files[0])
    return _first_move(prompt)


def _first_move(prompt: str) -> str | list[ToolCall]:
    if checks.RIDDLE in prompt:
        return [call("locker_code", locker=11 + 13 + 17 + 19 + 23 + 29)]
    if lockers := re.search(r"lockers? (\d+)(?: and (\d+))?", prompt):
        return [call("locker_code", locker=int(number)) for number in lockers.groups() if number]
    if "Find parcels" in prompt:
        return [call("find_parcels", **{"filter[status]": "open", "$top": 3, "parcel größe": "XL"})]
    if form := re.search(r'Set (\w+) to "(\d+)"', prompt):
        blank = {f"line_{number}": None for number in range(1, checks.NULLABLE_FIELDS + 1)}
        return json.dumps(blank | {form[1]: form[2]})
    if "Describe a parcel" in prompt:
        return '{"tint": "teal", "fragile": true}'
    if "Search the web" in prompt:
        return "The latest release is on the page of downloads."
    if "Count from 1 to 30" in prompt:
        return ", ".join(map(str, range(1, 31)))
    return "ready" if checks.READY in prompt else "I do not know."


def _next_coding_move(history: Sequence[Message]) -> str | list[ToolCall]:
    last = history[-1]
    if not isinstance(last, ToolMessage):
        return [call("shell", command=coding.TEST_COMMAND)]
    if last.failed and last.name != "shell":
        return f"I stopped, because {last.name} failed. {last.text}"
    if last.name == "shell":
        return [call("read_file", path=coding.PAGE)] if "FAILED" in last.text else f"I am done. {last.text}"
    if more := re.search(r"To go on, use offset=(\d+)", last.text):
        return [call("read_file", path=coding.PAGE, offset=int(more[1]))]
    if last.name == "read_file" and (fault := re.search(r'noun = "row"', last.text)):
        return [call("edit_file", path=coding.PAGE, old=fault[0], new=f'{fault[0]} if count == 1 else "rows"')]
    return [call("shell", command=coding.TEST_COMMAND)] if last.name == "edit_file" else "I found no fault."


def _describe(file: Attachment) -> str:
    if file.media_type == "application/pdf":
        return " ".join(re.findall(r"\((.*?)\) Tj", file.data.decode()))
    image = Image.open(io.BytesIO(file.data)).convert("RGB")
    return " ".join(_colour(image.getpixel((image.width * quarter // 4, 0))) for quarter in (1, 3))


def _colour(pixel: tuple[int, ...]) -> str:
    return min(checks.COLOURS, key=lambda name: math.dist(pixel, ImageColor.getrgb(name)))
