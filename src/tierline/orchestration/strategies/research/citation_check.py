"""Checks each sentence of a report against the sources it cites. What fails is marked, and loses its citation.

This compares words, figures, quotations and links. It cannot tell that a sentence reverses its source's meaning.
"""

import re
from dataclasses import dataclass
from functools import cached_property

from tierline.capabilities import citations
from tierline.orchestration.strategies.research.sources import ResearchSource, word_stems

UNVERIFIED = "[unverified]"
LINK_REMOVED = "[link removed]"
MIN_SHARED_WORDS = 0.3  # The least part of a sentence's words that its sources must have.

_TRAILING_CITATIONS = rf"(?: ?{citations.CITATION.pattern}){{0,30}}+"
# A citation on a line of its own belongs to what came before it.
_DETACHED_CITATIONS = re.compile(rf"\n\n?(?=\[\d){_TRAILING_CITATIONS}(?= *$)", re.MULTILINE)
_SENTENCE = re.compile(
    rf"(?:^[ #*]*+\d[\d.]*+\)? )?\S(?:.*?(?:[.!?][\"”')*]{{0,4}}{_TRAILING_CITATIONS}(?= +[^ a-z\[]| *$)|"
    rf"。{_TRAILING_CITATIONS})|.*)"
)
_URL = re.compile(
    r"(?:(?i:https?://|www\.)|(?<![\w:/])//(?=\w)|(?<![\w./@-])(?=[a-z0-9][a-z0-9.-]{0,99}\.[a-z]{2,20}/\w))"
    r"(?:[^\s<>\"'`()\[\]\\|]|\([^\s()]{0,99}\))+(?<![.,;:!?*])"
)
_LINK = re.compile(r"!?\[([^\[\]\n]{0,300})\]\( ?((?:[^\s()]|\([^\s()]{0,99}\)){0,2000}+)[^()\n]{0,200}\)")
_CODE = re.compile(r"^ *```(?s:.*?)(?:^ *```|\Z)|`[^`\n]+`", re.MULTILINE)
_CODE_PLACEHOLDER = "\ue000"  # Stands for a piece of code while the prose around it is checked.
_QUOTATION = re.compile(r"[\"“]([^\"“”\n]+)[\"”]")
_SOURCE_LIST = re.compile(
    r"^[#* ]*+(?:sources|references|bibliography|citations|works cited)[*: ]*+\n\n?(?:[^#\n].*\n?|\n(?=[-*\[\d]))*",
    re.IGNORECASE | re.MULTILINE,
)


@dataclass(frozen=True)
class CheckedReport:
    text: str
    problems: list[str]  # Worded for the writer.
    cited: list[int]


@dataclass
class _ResearchEvidence:
    text: str

    @cached_property
    def figures(self) -> set[str]:
        return citations.extract_figures(self.text)

    @cached_property
    def stems(self) -> set[str]:
        return word_stems(self.text)

    @cached_property
    def words(self) -> str:
        return _normalize_words(self.text)


class ResearchReportChecker:
    def __init__(self, sources: list[ResearchSource], question: str) -> None:
        self._sources = [_ResearchEvidence(source.evidence) for source in sources]
        self._question = _ResearchEvidence(question)
        self._numbers_by_url = {_normalize_url(source.label): n for n, source in enumerate(sources, 1) if source.named}
        self._known_urls = {_normalize_url(url) for source in sources for url in _URL.findall(source.text)}
        self._known_urls.update(self._numbers_by_url)

    def check(self, report: str) -> CheckedReport:
        problems: list[str] = []
        text = self.remove_unknown_links(_SOURCE_LIST.sub("", report.replace(_CODE_PLACEHOLDER, "")), problems)
        code = iter(_CODE.findall(text))
        text = citations.normalize_citations(_CODE.sub(_CODE_PLACEHOLDER, text))
        lines = _DETACHED_CITATIONS.sub(lambda found: f" {found[0].strip()}", text)
        text = "\n".join(self._check_line(line, problems) for line in lines.split("\n"))
        if not (cited := citations.cited_numbers(text)):
            problems.append("No statement is supported by a source. Put a number such as [1] after each.")
        return CheckedReport(re.sub(_CODE_PLACEHOLDER, lambda _: next(code), text).strip(), problems, cited)

    def remove_unknown_links(self, text: str, problems: list[str]) -> str:
        def is_known(url: str) -> bool:
            if not (known := url.startswith("#") or _normalize_url(url) in self._known_urls):
                problems.append(f"The link {url:.200} is in no source.")
            return known

        def check_link(found: re.Match[str]) -> str:
            if not is_known(found[2]):
                return f"[{found[1]}] {LINK_REMOVED}" if found[1].isdigit() else f"{found[1]} {LINK_REMOVED}"
            if number := self._numbers_by_url.get(_normalize_url(found[2])):  # A link to a source cites it.
                return f"[{number}]" if found[1].isdigit() else f"{found[1]} [{number}]"
            return found[0].removeprefix("!")  # An image would be fetched when the report is shown.

        return _URL.sub(lambda found: found[0] if is_known(found[0]) else LINK_REMOVED, _LINK.sub(check_link, text))

    def _check_line(self, line: str, problems: list[str]) -> str:
        def mark_if_unsupported(sentence: str) -> str:
            if not (problem := self._sentence_problem(sentence)):
                return sentence
            problems.append(f'"{sentence.replace(_CODE_PLACEHOLDER, "..."):.200}": {problem}')
            return f"{re.sub(' ?' + citations.CITATION.pattern, '', sentence).rstrip()} {UNVERIFIED}"

        if line.startswith("|") and line.rstrip().endswith("|"):  # After a table's last bar, a mark would not be shown.
            row = line.rstrip().removesuffix("|")
            return line if (marked := mark_if_unsupported(row)) == row else f"{marked} |"
        return _SENTENCE.sub(lambda found: mark_if_unsupported(found[0]), line)

    def _sentence_problem(self, sentence: str) -> str | None:
        numbers = citations.cited_numbers(sentence)
        if unknown := [number for number in numbers if not 1 <= number <= len(self._sources)]:
            return f"there is no source [{unknown[0]}]."
        claims = _URL.sub(" ", citations.strip_citations_and_numbering(sentence)).replace(LINK_REMOVED, " ")
        support = [self._sources[number - 1] for number in numbers] or self._sources
        where = "the sources that it cites" if numbers else "any source"
        given = [self._question, *support]
        for figure in citations.unsupported_figures(claims, set()):
            if all(citations.unsupported_figures(figure, each.figures) for each in given):
                return f"the figure {figure} is not in {where}."
        for quotation in map(_normalize_words, _QUOTATION.findall(claims)):
            if quotation.count(" ") >= 2 and not any(quotation in each.words for each in given):
                return f"its quotation is not in {where}."
        words = word_stems(claims)
        shared = sum(any(word in each.stems for each in support) for word in words)
        least = 0 if _CODE_PLACEHOLDER in claims else 1
        if numbers and shared < max(MIN_SHARED_WORDS * len(words), least):
            return "the sources that it cites do not speak of this."
        return None


def _normalize_words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


def _normalize_url(url: str) -> str:
    return re.sub(r"^(https?:)?(//)?(www\.)?", "", url.partition("#")[0].rstrip(".,;:!?*/"), flags=re.IGNORECASE)
