"""The sources that research retrieved. They are read from the journal, so no model's account can add to them."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tierline.core.context import ToolCallRecord
from tierline.core.json_values import as_text
from tierline.core.tools import READ_MORE, SEARCH_TOOLS
from tierline.foundation.search.full_text import significant_words

PASSAGE_CHARS = 900
MAX_SOURCE = 300_000  # Characters of one result that are looked through.
_PASSAGES = re.compile(
    rf"\S.{{0,{PASSAGE_CHARS}}}(?:\Z|\n\n)|\S.{{0,{PASSAGE_CHARS}}}(?:\n|[.!?] )|\S.{{0,{PASSAGE_CHARS}}}\s|"
    rf"\S{{1,{PASSAGE_CHARS}}}",
    re.DOTALL,
)


@dataclass(frozen=True)
class ResearchSource:
    """It is recorded in the journal, so its fields keep their names."""

    label: str
    text: str
    named: bool = True  # Whether its label is a file or a URL. If not, it holds the model's own words.

    @property
    def evidence(self) -> str:
        return f"{self.label}\n{self.text}" if self.named else self.text


def retrieved_sources(calls: Iterable[ToolCallRecord]) -> list[ResearchSource]:
    """A subagent's answer is no source, though what it read is."""
    return list(dict.fromkeys(source for call in calls for source in _sources_of_call(call) if source.text.strip()))


def select_excerpts(sources: list[ResearchSource], topics: list[str], max_chars: int) -> list[ResearchSource]:
    """The passages that bear most on the topics, which choose in turn, within `max_chars`, joined by label."""
    found = ((source.label, text.strip()) for source in sources for text in _PASSAGES.findall(source.text[:MAX_SOURCE]))
    passages = list(dict.fromkeys(found))
    words = [word_stems(text) for _, text in passages]
    uses = Counter(word for each in words for word in each)

    def ranked(topic: str) -> list[int]:
        wanted = word_stems(topic)
        scores = [math.fsum(math.log(1 + len(words) / uses[word]) for word in each & wanted) for each in words]
        return sorted(range(len(passages)), key=lambda index: -scores[index])

    chosen = set()
    for index in dict.fromkeys(index for turn in zip(*map(ranked, topics), strict=True) for index in turn):
        if (cost := sum(map(len, passages[index])) + 12) <= max_chars:
            max_chars -= cost
            chosen.add(index)
    texts: dict[str, list[str]] = {}
    for label, text in (passages[index] for index in sorted(chosen)):
        texts.setdefault(label, []).append(text)
    named = {source.label: source.named for source in sources}
    return [ResearchSource(label, "\n".join(parts), named[label]) for label, parts in texts.items()]


def word_stems(text: str) -> set[str]:
    return {word[:5] for word in significant_words(text)}


def _sources_of_call(call: ToolCallRecord) -> Iterator[ResearchSource]:
    if call.outcome != "ok" or call.effect == "composite" or call.value is None:
        return
    if call.tool in (READ_MORE, SEARCH_TOOLS) or call.is_instructions:
        return
    match call.value:
        case {"passages": [*passages]} if all(isinstance(p, dict) and {"source", "text"} <= p.keys() for p in passages):
            for passage in passages:
                place = f" ({passage['place']})" if passage.get("place") else ""
                yield ResearchSource(_one_line(f"{passage['source']}{place}"), as_text(passage["text"]))
        case value:
            address = next((call.arguments[name] for name in ("url", "uri", "path") if name in call.arguments), None)
            text = "\n".join(_flatten_json(value, ""))
            for asked in () if address else _flatten_json(list(call.arguments.values()), ""):
                if " " in asked:  # A result may echo its query.
                    text = text.replace(f'"{asked}"', "").replace(f"for {asked}", "")
            label = as_text(address or f"{call.tool} {as_text(call.arguments):.200}")
            yield ResearchSource(_one_line(label), text, bool(address))


def _flatten_json(value: object, name: str) -> Iterator[str]:
    """JSON as lines of plain text, in which a quotation or a figure stands as a writer would copy it."""
    if isinstance(value, dict):
        yield from (line for key, item in value.items() for line in _flatten_json(item, f"{key}: "))
    elif isinstance(value, list):
        yield from (line for item in value for line in _flatten_json(item, name))
    else:
        yield name + as_text(value)


def _one_line(label: str) -> str:
    return " ".join(label.split())[:2000]
