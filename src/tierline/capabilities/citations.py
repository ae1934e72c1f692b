"""Reads citations such as [2] or [1, 3] in a model's text, and finds the figures that a text gives."""

import re

MAX_SPAN = 50  # Two numbers that lie further apart are not taken for a range.
CITATION = re.compile(r"\[(\d{1,9}(?:, \d{1,9})*)\]")
_CITATION_VARIANTS = re.compile(
    r"(?:\[\[?|【)\^?(?:sources? ?)?(\d{1,9}(?: ?[,;\u2013-] ?\d{1,9}){0,30})(?:, pp?\.[^\]\n]{1,12})?(?:\]\]?|】)",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"\d+(?:[.,]\d+)*")
_NUMBERING = re.compile(r"^(?:[ *]*+\d{1,2}[.)] |#++ *+\**\d[\d.]*+\)? |\| *+\d{1,2} *+\|)", re.MULTILINE)


def normalize_citations(text: str) -> str:
    """With each citation in the one form, however the model wrote it: [Source 2], [^2], [1-3] or [2, p. 4]."""

    def numbers(written: re.Match[str]) -> str:
        listed: list[int] = []
        for part in re.split("[,;]", written[1]):
            ends = [int(number) for number in re.findall(r"\d+", part)]
            listed += range(ends[0], ends[-1] + 1) if 0 < ends[-1] - ends[0] < MAX_SPAN else ends
        return f"[{', '.join(map(str, listed))}]"

    return _CITATION_VARIANTS.sub(numbers, text)


def cited_numbers(text: str) -> list[int]:
    return sorted({int(number) for group in CITATION.findall(text) for number in group.split(",")})


def strip_citations_and_numbering(text: str) -> str:
    """The text without the numbers that claim nothing."""
    return _NUMBERING.sub("", CITATION.sub(" ", text))


def extract_figures(support: str) -> set[str]:
    """Also 3.11 for the version 3.11.4."""
    found = _FIGURE.findall(support)
    return {*map(_normalize_figure, found), *(figure.rpartition(".")[0] for figure in found if figure.count(".") > 1)}


def unsupported_figures(claimed: str, given: set[str]) -> list[str]:
    return [figure for figure in _FIGURE.findall(claimed) if given.isdisjoint((figure, _normalize_figure(figure)))]


def _normalize_figure(figure: str) -> str:
    """1,200.00 and 1200 are one figure, as are 03 and 3, and 2.50 and 2.5."""
    return re.sub(r"^0+(?=\d)|,(?=\d{3}\b)|\.00?$|(?<=\.\d)0$", "", figure)
