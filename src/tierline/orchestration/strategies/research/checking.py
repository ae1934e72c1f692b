"""Holds each sentence of a report against the sources that it cites. What fails is marked, and loses its citation.

This compares words, figures, quotations and links. It cannot tell that a sentence turns its source's meaning round.
"""

import re
from dataclasses import dataclass

from tierline.capabilities import citations
from tierline.orchestration.strategies.research.sources import Source, stems

UNVERIFIED = "[unverified]"
NO_LINK = "[link removed]"
SHARED = 0.3  # The least part of a sentence's words that its sources must have.

_CITED = r"(?: ?\[\^?\d[\d,; ]{0,60}\])*"
_SENTENCE = re.compile(
    rf"(?:^[ #*]*\d+[.)] +)?\S(?:.*?(?:[.!?][\"”')*]*{_CITED}(?=\s+[^\sa-z\[]|\s*$)|。{_CITED})|.*)", re.MULTILINE
)
_URL = re.compile(r"(?:https?://|www\.)(?:[^\s<>\"'`()\[\]\\]|\([^\s()]*\))+", re.IGNORECASE)
_LINK = re.compile(r"!?\[([^\[\]\n]*)\]\(((?:[^\s()]|\([^\s()]*\))*)(?: \"[^\"\n]*\")?\)")
_QUOTATION = re.compile(r"[\"“]([^\"“”\n]+)[\"”]")
_OWN_LIST = re.compile(
    r"^[#* ]*(?:sources|references|bibliography|citations)[*: ]*\n(?:\s*^ *(?:[-*\[]|\d+[.)]).*)*",
    re.IGNORECASE | re.MULTILINE,
)


@dataclass(frozen=True)
class Checked:
    text: str
    faults: list[str]  # Worded for the writer.
    cited: list[int]


def check(report: str, sources: list[Source], question: str) -> Checked:
    everything = "\n".join(f"{source.label}\n{source.text}" for source in sources)
    known = {_address(url) for url in _URL.findall(everything)} | {_address(source.label) for source in sources}
    faults: list[str] = []

    def link(found: re.Match[str]) -> str:
        if _address(found[2]) in known:
            return found[0].removeprefix("!")  # An image would be fetched when the report is shown.
        faults.append(f"The link {found[2]:.200} is in no source.")
        return f"{found[1]} {NO_LINK}"

    def url(found: re.Match[str]) -> str:
        if _address(found[0]) in known:
            return found[0]
        faults.append(f"The link {found[0]:.200} is in no source.")
        return NO_LINK + found[0][len(found[0].rstrip(".,;:!?*")) :]

    def sentence(found: re.Match[str]) -> str:
        if not (fault := _fault(found[0], sources, everything, question)):
            return found[0]
        faults.append(f'"{found[0]:.200}": {fault}')
        return f"{re.sub(r' *' + citations.CITATION.pattern, '', found[0]).rstrip()} {UNVERIFIED}".lstrip()

    text = _URL.sub(url, _LINK.sub(link, _OWN_LIST.sub("", report)))
    # A citation that stands on a line of its own belongs to what came before it.
    text = _SENTENCE.sub(
        sentence, re.sub(rf"(?<=\S)[ \n]+(?=\[\^?\d[\d,; ]*\]{_CITED} *$)", " ", text, flags=re.MULTILINE)
    )
    if not (cited := citations.cited(text)):
        faults.append("No statement is supported by a source. Put a number such as [1] after each.")
    return Checked(text.strip(), faults, cited)


def _fault(sentence: str, sources: list[Source], everything: str, question: str) -> str | None:
    numbers = citations.cited(sentence)
    if unknown := [number for number in numbers if not 1 <= number <= len(sources)]:
        return f"there is no source [{unknown[0]}]."
    claims = _URL.sub(" ", citations.claims(sentence)).replace(NO_LINK, " ")
    support = "\n".join(f"{sources[n - 1].label}\n{sources[n - 1].text}" for n in numbers) or everything
    where = "the sources that it cites" if numbers else "any source"
    if invented := citations.invented(claims, f"{question} {support}"):
        return f"the figure {invented[0]} is not in {where}."
    for quotation in _QUOTATION.findall(claims):
        if len(quotation.split()) >= 3 and _words(quotation) not in _words(f"{question} {support}"):
            return f"its quotation is not in {where}."
    words = stems(claims)
    if numbers and (not words or len(words & stems(support)) < SHARED * len(words)):
        return "the sources that it cites do not speak of this."
    return None


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


def _address(url: str) -> str:
    return re.sub(r"^(https?://)?(www\.)?", "", url.partition("#")[0].rstrip(".,;:!?*/"), flags=re.IGNORECASE)
