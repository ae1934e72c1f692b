"""What a write would do, for a person to look at before it is done."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Change:
    """One file's text before and after, as `read_file` shows it. None means that the file does not exist."""

    path: str
    before: str | None
    after: str | None
