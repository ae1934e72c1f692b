"""What a case may expect of an answer, a file or an argument. A plain value must be equal, and a table says more."""

import re
from datetime import datetime
from typing import Any

from msgspec import UNSET, Struct

from tierline.core.errors import UsageError
from tierline.core.values import as_text

_NOW = re.compile(r"\{now:([^{}]+)\}")


class Match(Struct, frozen=True):
    """All that is given must hold. Only `equals` minds case. `matches` and `lacks` are regular expressions."""

    equals: Any = UNSET
    contains: str | tuple[str, ...] = ()
    matches: str | None = None
    lacks: str | None = None

    def __post_init__(self) -> None:
        if self.equals is UNSET and not (self.contains or self.matches or self.lacks):
            raise UsageError("it checks nothing. Give equals, contains, matches or lacks")
        for pattern in filter(None, (self.matches, self.lacks)):
            try:
                re.compile(pattern)
            except (re.error, OverflowError) as error:
                raise UsageError(f"{pattern!r} is not a regular expression ({error})") from None

    def fault(self, value: Any) -> str | None:
        """What the value should do and does not, as in "should contain 7"."""
        text = as_text(value)
        if self.equals is not UNSET and not _equal(self.equals, value):
            return f"should be {self.equals!r}"
        for part in [self.contains] if isinstance(self.contains, str) else self.contains:
            wanted = _NOW.sub(lambda found: datetime.now().astimezone().strftime(found[1]), part)
            if wanted.casefold() not in text.casefold():
                return f"should contain {wanted!r}"
        if self.matches and not re.search(self.matches, text, re.IGNORECASE):
            return f"should match /{self.matches}/"
        if self.lacks and re.search(self.lacks, text, re.IGNORECASE):
            return f"should not match /{self.lacks}/"
        return None

    def __str__(self) -> str:
        given = ((name, getattr(self, name)) for name in ("contains", "matches", "lacks"))
        words = [f"<{name} {value}>" for name, value in given if value]
        return " ".join(words if self.equals is UNSET else [repr(self.equals), *words])


def _equal(wanted: Any, value: Any) -> bool:
    if isinstance(value, str):  # An answer or a file is text, even where the case has a number.
        return as_text(wanted).strip() == value.replace("\r\n", "\n").strip()
    return bool(wanted == value) and isinstance(wanted, bool) == isinstance(value, bool)
