"""Reads citations such as [2] or [1, 3] in a model's text, and holds its figures against what it cites."""

import re

CITATION = re.compile(r"\[\^?(\d{1,9}(?:\s*[,;]\s*\d{1,9})*)\]")
_FIGURE = re.compile(r"\d+(?:[.,]\d+)*")
_LIST_NUMBER = re.compile(r"^[ #*]*\d{1,2}[.)] ", re.MULTILINE)


def cited(text: str) -> list[int]:
    return sorted({int(number) for group in CITATION.findall(text) for number in re.split("[,;]", group)})


def claims(text: str) -> str:
    """The text without the numbers that claim nothing."""
    return _LIST_NUMBER.sub("", CITATION.sub(" ", text))


def invented(claimed: str, support: str) -> list[str]:
    """The figures that are claimed, and that the supporting text does not have."""
    given = {_plain(figure) for figure in _FIGURE.findall(support)}
    return [figure for figure in _FIGURE.findall(claimed) if _plain(figure) not in given]


def _plain(figure: str) -> str:
    """1,200.00 and 1200 are one figure, as are 03 and 3."""
    return re.sub(r"^0+(?=\d)|,(?=\d{3}\b)|\.00?$", "", figure)
