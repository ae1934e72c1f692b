"""The registry of secrets that a process learns as it runs. Its memory and its search time are both bounded."""

import threading
from collections import OrderedDict

from msgspec.json import decode, encode

PERMANENT_SECRETS = 256  # The first are never dropped: those of start-up, such as a store's password, do not rotate.
RECENT_SECRETS = 10_000  # Of the others, those that were added most recently.
_LINEAR_SEARCH_LIMIT = 32  # Up to here it is faster to search for each in turn.
_WORD_BYTES = 8
_STRIDE = 4  # A secret must have _WORD_BYTES + _STRIDE - 1 bytes.


class SecretRegistry:
    """Any thread may use it. Secrets are held as they are spelt inside JSON.

    A search reads the words of a text that start at every fourth byte. Wherever a secret stands, one of its last four
    overlapping words is among those, so an index of them finds it in a time that depends on the text alone.
    """

    def __init__(self) -> None:
        self._permanent: set[bytes] = set()
        self._recent: OrderedDict[bytes, None] = OrderedDict()
        self._by_word: dict[int, set[bytes]] = {}
        self._tenants: dict[bytes, set[str | None]] = {}  # Those that each was added for. None stands for all.
        self.renew_lock()

    def renew_lock(self) -> None:
        """After a fork, the thread that held it may be gone."""
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._permanent)

    def add(self, secret: str, tenant: str | None = None) -> None:
        encoded = encode(secret)[1:-1]
        with self._lock:
            self._tenants.setdefault(encoded, set()).add(tenant)
            if encoded in self._permanent:
                return
            if encoded in self._recent:
                self._recent.move_to_end(encoded)
                return
            for word in _last_words(encoded):
                self._by_word.setdefault(word, set()).add(encoded)
            if len(self._permanent) < PERMANENT_SECRETS:
                self._permanent.add(encoded)
            else:
                self._recent[encoded] = None
            if len(self._recent) > RECENT_SECRETS:
                self._drop(self._recent.popitem(last=False)[0])

    def found_in(self, json: bytes, tenant: str | None = None) -> list[str]:
        with self._lock:
            if len(self._permanent) <= _LINEAR_SEARCH_LIMIT:
                candidates = list(self._permanent)
            else:
                words = {word for start in (0, _STRIDE) for word in self._by_word.keys() & _words(json, start)}
                candidates = list({encoded for word in words for encoded in self._by_word[word]})
            candidates = [encoded for encoded in candidates if not self._tenants[encoded].isdisjoint((None, tenant))]
        return [decode(b'"%b"' % encoded) for encoded in candidates if encoded in json]

    def _drop(self, encoded: bytes) -> None:
        del self._tenants[encoded]
        for word in _last_words(encoded):
            self._by_word[word].remove(encoded)
            if not self._by_word[word]:
                del self._by_word[word]


def _words(data: bytes, start: int) -> memoryview:
    view = memoryview(data)[start:]
    return view[: len(view) - len(view) % _WORD_BYTES].cast("Q")


def _last_words(encoded: bytes) -> set[int]:
    """Tokens of one issuer begin alike, and end differently."""
    return {_words(encoded, len(encoded) - _WORD_BYTES - back)[0] for back in range(_STRIDE)}
