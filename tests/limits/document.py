"""Reads the table in docs/limits.md. A row is named by its area and its subject, as in "Runs: A goal or message"."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
UNITS = {"MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "million": 10**6, "days": 86400}
_NUMBER = re.compile(rf"(?<![\w.-])(\d+(?:,\d{{3}})*(?:\.\d+)?)(?:\^(\d+))?(?: ({'|'.join(UNITS)})\b)?")


def numbers_in(text):
    """In bytes and seconds, where they have a unit."""
    return [
        float(digits.replace(",", "")) ** int(power or 1) * UNITS.get(unit, 1)
        for digits, power, unit in _NUMBER.findall(text)
    ]


def documented_limits():
    """By the name of each row, the numbers in its column "Limit"."""
    text = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", (ROOT / "docs/limits.md").read_text())
    rows = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")][1:]
    limits = {f"{area}: {what}": numbers_in(limit) for area, what, limit, _ in rows}
    assert len(limits) == len(rows), "Two rows have one name."
    return limits
