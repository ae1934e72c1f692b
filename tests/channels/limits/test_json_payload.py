import json

import pytest

from tierline.channels.limits import stdio
from tierline.channels.limits.json_payload import (
    MAX_VALUES,
    JsonLimitError,
    check_form_answer,
    check_json,
    check_json_text,
)

MANY = [1] * MAX_VALUES


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (json.dumps(MANY).encode(), "JSON values"),
        (json.dumps([[]] * MAX_VALUES).encode(), "JSON values"),
        (json.dumps(dict.fromkeys(range(MAX_VALUES), "")).encode(), "JSON values"),
        (json.dumps(["\\", MANY, "\\"]).encode(), "JSON values"),
        (json.dumps(['"', MANY, '"']).encode(), "JSON values"),
        (b"[" * 257 + b"]" * 257, "levels"),
        (b'["]]]",' * 257, "levels"),
        (b"9" * 11_000, "digits"),
        (json.dumps([10**999] * 11).encode(), "digits"),
        (json.dumps(["\u2200", MANY], ensure_ascii=False).encode("utf-16-le"), "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_costly_json_is_refused(data, reason):
    with pytest.raises(JsonLimitError, match=reason):
        check_json(data)


@pytest.mark.parametrize("text", [",[{" * MAX_VALUES, '\\",' * MAX_VALUES, "9" * 20_000], ids=len)
def test_what_is_inside_a_string_does_not_count(text):
    assert check_json(json.dumps({"text": text}).encode()) == 2


def test_a_text_is_measured_only_if_it_looks_like_json():
    check_json_text("So, " * 300_000, "The goal")
    with pytest.raises(JsonLimitError, match="The goal"):
        check_json_text(" " + json.dumps(MANY * 3), "The goal")


def test_a_list_that_is_typed_into_a_form_is_measured():
    with pytest.raises(JsonLimitError):
        check_form_answer({"tags": "a," * (MAX_VALUES + 1)})


async def test_a_costly_line_is_answered_and_the_next_is_read(monkeypatch):
    monkeypatch.setattr(stdio, "MAX_LINE", 100)
    chunks = [
        b'{"method": "a", "params": [1, 2, 3, 4, 5, 6], "id": 7}\n{"id": "x", "result": [1, 2, 3, 4, 5, 6]}\n',
        b'"' + b"a" * 200,
        b'a"\n{"id"',
        b": 9}",
        b"",
    ]
    replies = []

    async def read(size):
        return chunks.pop(0)

    async def reply(refusal):
        replies.append(refusal)

    lines = [json.loads(line) async for line in stdio.read_lines_within_limits(read, reply, 5)]

    assert [refusal["id"] for refusal in replies] == [7, None]
    assert [(line["id"], "error" in line) for line in lines] == [("x", True), (9, False)]
