"""Secret redaction. Known keys and stated patterns never reach the journal, and so reach no model or log."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from msgspec import Struct, structs
from msgspec.json import encode

from tierline.core.context import AgentSpec
from tierline.core.errors import UsageError
from tierline.core.event_path import EventPath
from tierline.core.json_values import digest, replace_surrogates
from tierline.core.messages import Attachment
from tierline.foundation.text.secret_registry import SecretRegistry

REDACTION_MARK = "[redacted]"
MIN_LENGTH = 12  # Shorter values are placeholders, such as "none", or words that ordinary text has too.
# The fields of events that hold the runtime's own words, names and switches, which no pattern may touch.
_RUNTIME_FIELDS = {
    *("kind", "cause", "verdict", "outcome", "effect", "status", "stop", "how", "failure", "media_type", "shrunk"),
    *("nonce", "seal", "origin", "id", "call_id", "trace", "session", "parent"),
    *("process", "idempotency_key", "spent", "key", "name_digest", "item", "path", "wait", "undoes"),
    *("agent", "tool", "name", "model", "roles", "budget"),
}
_SECRET_WORD = re.compile(
    "auth|key(?:_base)?|token|secret|pass(?:w(?:or)?d?|phrase)|(?<![a-z])pass$|credentials?|cookie|^sig$|^code$",
    re.IGNORECASE,
)
_TEXT_FILE = re.compile(rb'"media_type":"(?:text/|application/json")')  # In JSON, where its text is base64.
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_secret_registry = SecretRegistry()
_current_tenant: ContextVar[str | None] = ContextVar("current_tenant", default=None)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_secret_registry.renew_lock)


@lru_cache(4096)
def is_secret_name(name: str, *, ambient: bool = False) -> bool:
    """Whether a header, flag or variable of this name holds a secret.

    The `ambient` environment is full of other programs' settings, such as GIT_AUTHOR_NAME and KEY_VAULT_URL, whose
    values a model has to be able to read. So there the word counts only at the end of the name.
    """
    return any(not ambient or word.end() == len(name) for word in _SECRET_WORD.finditer(name))


def secret_values(named: Iterable[tuple[str, str]]) -> list[str]:
    """The values whose names say that they are secret, without a scheme such as `Bearer`."""
    return [value.rpartition(" ")[2] for name, value in named if is_secret_name(name)]


def without_url_passwords(text: str) -> str:
    return _URL_CREDENTIALS.sub(f"{REDACTION_MARK}@", text)


@contextmanager
def secrets_of_tenant(tenant: str | None) -> Iterator[None]:
    """What is registered in here is redacted for this tenant alone. Its key could otherwise blank another's text."""
    token = _current_tenant.set(tenant)
    try:
        yield
    finally:
        _current_tenant.reset(token)


def register_secrets(secrets: Iterable[str]) -> None:
    """Add secrets to every redactor of this process, also those in use: a store's password, or a renewed token.

    Registering one again is cheap, and one that is registered at each use is never dropped for newer ones.
    """
    for secret in secrets:
        if len(secret := replace_surrogates(secret.strip())) >= MIN_LENGTH:
            _secret_registry.add(secret, _current_tenant.get())


class SecretRedactor:
    """Knows the secrets in the environment, those of `register_secrets`, and those that it is given."""

    def __init__(self, tenant: str | None = None) -> None:
        self.tenant = tenant  # Whose registered secrets it knows. By default those of the run that uses it.
        self._secrets: dict[str, bytes] = {}  # Each with its spelling inside JSON.
        self._patterns: dict[re.Pattern[str], None] = {}
        values = (os.environ[name] for name in os.environ if is_secret_name(name, ambient=True))
        self.add_secrets(value for value in values if not os.path.lexists(value))  # The path of a key is not the key.

    def add_secrets(self, secrets: Iterable[str], shortest: int = MIN_LENGTH) -> None:
        for secret in secrets:
            if len(secret := replace_surrogates(secret.strip())) >= shortest:
                self._secrets[secret] = encode(secret)[1:-1]

    def add_agent_secrets(self, agent: AgentSpec) -> None:
        self.add_secrets(agent.secrets)
        self._patterns |= dict.fromkeys(map(re.compile, agent.policy.redact if agent.policy else ()))

    def may_contain_secret(self, json: bytes) -> bool:
        """Whether there may be a secret in it. A pattern can be tried only on decoded text."""
        if self._patterns or any(map(json.__contains__, self._secrets.values())) or _TEXT_FILE.search(json):
            return True
        return bool(_secret_registry and _secret_registry.found_in(json, self.tenant or _current_tenant.get()))

    def clean(self, value: Any, *, patterns: bool = True) -> Any:
        """An event, or a part of one, with no secret in it and no text that UTF-8 cannot hold."""
        match value:
            case str():
                return self.redact(replace_surrogates(value), patterns=patterns)
            case Attachment():
                data = self.redact(value.data.decode(errors="replace")).encode() if value.is_text else value.data
                return structs.replace(value, data=data, name=self.clean(value.name, patterns=value.is_named))
            case Struct():
                cleaned = {
                    name: self.clean(part, patterns=name not in _RUNTIME_FIELDS)
                    for name, part in structs.asdict(value).items()
                    if type(part) is not int or name in ("value", "output")  # Other numbers are the runtime's counts.
                }
                return structs.replace(value, **cleaned)
            case dict():
                keys = (self.clean(key, patterns=patterns) if isinstance(key, str) else key for key in value)
                return dict(zip(keys, self.clean(list(value.values()), patterns=patterns), strict=True))
            case list() | tuple():
                return [self.clean(item, patterns=patterns) for item in value]
            case int() if patterns and type(value) is int:
                return REDACTION_MARK if any(pattern.fullmatch(str(value)) for pattern in self._patterns) else value
        return value

    def redact(self, text: str, *, patterns: bool = True) -> str:
        registered: list[str] = []
        if _secret_registry and len(text) >= MIN_LENGTH:
            registered = _secret_registry.found_in(
                encode(replace_surrogates(text)), self.tenant or _current_tenant.get()
            )
        for secret in sorted((*self._secrets, *registered), key=len, reverse=True):  # One may be part of another.
            text = text.replace(secret, REDACTION_MARK)
        for pattern in self._patterns if patterns else ():
            text = pattern.sub(REDACTION_MARK, text)
        return text


def validate_redaction_pattern(pattern: object) -> str:
    """Recorded values hold digests too, such as those of checkpoints, so a pattern must not take those."""
    try:
        compiled = re.compile(pattern)  # type: ignore[call-overload]
    except (re.error, TypeError) as error:
        raise UsageError(f"{pattern!r:.80} is not a regular expression: {error}.") from None
    turn = EventPath(EventPath.of_run(1)).turn(1)
    ours = ["", EventPath(turn).call(0), *(digest(n) + digest(-n)[:8] for n in (1, 2, 3))]
    if any(map(compiled.search, ours)):
        raise UsageError(
            f"The pattern {pattern!r:.80} would also redact the journal's own paths or digests. Give it a prefix."
        )
    return str(pattern)
