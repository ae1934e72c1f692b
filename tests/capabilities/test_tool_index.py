import asyncio

import pytest

from tierline import ModelError
from tierline.capabilities import tool_index
from tierline.capabilities.tool_index import ToolIndex, default_embedder
from tierline.core.messages import ToolSpec

SPECS = [
    ToolSpec("get_weather", "The forecast for a city.", {"properties": {"postcode": {"description": "A district"}}}),
    ToolSpec("sendEmail", "Deliver a message to an address.", {"properties": {"to": True}}),
    ToolSpec("list_issues", "Open tickets on GitHub.", {}),
    ToolSpec("issues", "List issues, and list issues again.", {"properties": []}),
    ToolSpec("convert_currency", "", {}),
    ToolSpec("translate", "翻译文本 au café", {}),
]


class Counting:
    """Vectors that tell only whether a text is about the weather."""

    def __init__(self):
        self.seen, self.error = [], None

    async def embed(self, texts):
        self.seen += texts
        await asyncio.sleep(0)
        if self.error:
            raise self.error
        return [[3.0, 0.0] if "weather" in text or "umbrella" in text else [0.0, 2.0] for text in texts]


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("weather", ["get_weather"]),
        ("sending emails", ["sendEmail"]),
        ("what are the forecasts?", ["get_weather"]),
        ("district", ["get_weather"]),
        ("github", ["list_issues"]),
        ("convertCurrency", ["convert_currency"]),
        ("翻译", ["translate"]),
        ("CAFE", ["translate"]),
        ('weather" NEAR(* ^x: \0 \ud800', ["get_weather"]),
        ("weather " + "x" * 100_000, ["get_weather"]),
        ("zebra", []),
        ("?!", []),
        (" ", []),
    ],
    ids=lambda value: ascii(value)[:30],
)
async def test_keywords_find_the_tools_that_share_a_word(query, names):
    assert await ToolIndex(SPECS, None).search(query, 5) == names


async def test_a_tool_that_is_asked_for_by_name_comes_first():
    index = ToolIndex(SPECS, None)
    assert await index.search("use list_issues", 2) == ["list_issues", "issues"]
    assert await index.search("issues", 1) == ["issues"]


async def test_no_tools_or_no_room_gives_nothing():
    assert await ToolIndex([], Counting()).search("weather", 5) == []
    assert await ToolIndex(SPECS, None).search("weather", -1) == []


async def test_texts_are_embedded_at_the_first_search_and_only_once():
    index = ToolIndex(SPECS[:2], embedder := Counting())
    assert embedder.seen == []

    assert await asyncio.gather(*(index.search("umbrella", 1) for _ in range(3))) == [["get_weather"]] * 3
    assert embedder.seen.count("get weather") == 1

    embedder.seen.clear()
    await ToolIndex(SPECS[:3], embedder).search("umbrella", 1)
    assert embedder.seen == ["list issues", "Open tickets on GitHub.", "umbrella"]


async def test_an_embedder_that_fails_leaves_keywords_and_is_tried_again_later(caplog, monkeypatch):
    index = ToolIndex(SPECS, embedder := Counting())
    embedder.error = ModelError("No network.")

    assert [await index.search("weather", 5) for _ in range(2)] == [["get_weather"]] * 2
    assert caplog.messages == ["Tool search goes on with keywords alone. No network."]

    embedder.error = None
    monkeypatch.setattr(tool_index, "RETRY_SECONDS", 0)
    assert await index.search("umbrella", 1) == ["get_weather"]


@pytest.mark.model
async def test_real_embeddings_find_a_tool_for_each_clause_without_a_shared_word():
    found = await ToolIndex(SPECS, default_embedder()).search("will it rain, and how many yen is ten dollars", 2)
    assert set(found) == {"get_weather", "convert_currency"}
