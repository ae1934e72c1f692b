"""Known keys, and secrets of a stated pattern, never reach the journal, nor so a model or a log."""

import os
import re
from collections.abc import Iterable

from msgspec.json import encode

from tierline.core.context import AgentSpec
from tierline.core.errors import UsageError
from tierline.core.values import digest, well_formed

MARK = "[redacted]"
MIN_LENGTH = 12  # Shorter values are placeholders, such as "none", or words that ordinary text has too.
_SECRET_WORD = re.compile("auth|key|token|secret|passw(?:or)?d?|cookie|^sig$|^code$", re.IGNORECASE)


def names_secret(name: str, *, ambient: bool = False) -> bool:
    """Whether a header, flag or variable of this name holds a secret.

    The `ambient` environment is full of other programs' settings, such as GIT_AUTHOR_NAME and KEY_VAULT_URL, whose
    values a model has to be able to read. So there the word counts only at the end of the name.
    """
    return any(not ambient or word.end() == len(name) for word in _SECRET_WORD.finditer(name))


class Redactor:
    """Knows the secrets in the environment, and those that it is told."""

    def __init__(self) -> None:
        self._secrets: dict[str, bytes] = {}  # Each with its spelling inside JSON.
        self._patterns: dict[re.Pattern[str], None] = {}
        values = (os.environ[name] for name in os.environ if names_secret(name, ambient=True))
        self.learn(value for value in values if not os.path.lexists(value))  # The path of a key is not the key.

    def learn(self, secrets: Iterable[str], shortest: int = MIN_LENGTH) -> None:
        for secret in secrets:
            if len(secret := well_formed(secret.strip())) >= shortest:
                self._secrets[secret] = encode(secret)[1:-1]

    def learn_of(self, agent: AgentSpec) -> None:
        self.learn(agent.secrets)
        self._patterns |= dict.fromkeys(map(re.compile, agent.policy.redact if agent.policy else ()))

    def finds(self, json: bytes) -> bool:
        """Whether there may be a secret in it. A pattern can be tried only on decoded text."""
        return bool(self._patterns) or any(spelling in json for spelling in self._secrets.values())

    def redact(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):  # One may be part of another.
            text = text.replace(secret, MARK)
        for pattern in self._patterns:
            text = pattern.sub(MARK, text)
        return text


def checked_pattern(pattern: object) -> str:
    """A pattern for secrets must not also take the journal's own words and digests."""
    try:
        compiled = re.compile(pattern)  # type: ignore[call-overload]
    except (re.error, TypeError) as error:
        raise UsageError(f"{pattern!r:.80} is not a regular expression: {error}.") from None
    ours = ["", "completed", "assistant", "run1/turn1/call0", *(digest(n) + digest(-n)[:8] for n in (1, 2, 3))]
    if any(map(compiled.search, ours)):
        raise UsageError(f"The pattern {pattern!r:.80} would also redact ordinary words or digests. Give it a prefix.")
    return str(pattern)
