"""Tracks which values came from the user or a trusted result.

Repeating an untrusted value never makes it trusted. The index is built only when it is queried, and reads each
message and result once. It takes them in the journal's order, so a resumed session comes to the same answers.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import Any, NamedTuple

from tierline.governance.policy.arguments import json_children
from tierline.governance.taint.targets import (
    CallTarget,
    TargetWords,
    is_time,
    json_texts,
    name_parts,
    normalized_words,
    takes_id,
)

MAX_WORDS = 50_000  # Of one message or result. Those after them vouch for nothing.
MAX_TITLE = 200  # Characters.


class _ObservedCall(NamedTuple):
    arguments: dict[str, Any]
    result: Any
    wrote: bool
    untrusted: bool
    tainted_caller: bool
    user_text_count: int  # How many texts of the user's there were by then.


class _PhraseSet:
    """Words, and the pairs of them that stood side by side: "Ada King" and "Bo Li" do not make "Ada Li"."""

    def __init__(self) -> None:
        self._seen: set[str | tuple[str, str]] = set()

    def add(self, sources: Iterable[str], *excluded: set[str]) -> None:
        last = ""
        # An empty word stands before each text, so that no pair spans two.
        sequence = (word for text in sources for word in ("", *islice(normalized_words(text), MAX_WORDS)))
        for word in islice(sequence, MAX_WORDS):
            if not any(map(str.isalnum, word)) or any(word in words for words in excluded):
                last = ""
                continue
            self._seen.add(word)
            if last:
                self._seen.add((last, word))
            last = word

    def __contains__(self, phrase: TargetWords) -> bool:
        return bool(phrase) and all(part in self._seen for part in (*phrase, *pairwise(phrase)))


class ProvenanceIndex:
    def __init__(self) -> None:
        self.user_texts: list[str] = []  # By people: their messages and answers. It only grows.
        self._indexed_user_texts = 0
        self._unindexed_calls: deque[_ObservedCall] = deque()
        self._user_phrases = _PhraseSet()
        self._trusted_phrases = _PhraseSet()
        self._injected_words: set[str] = set()  # Written by a tainted caller. A trusted tool may read them back.
        self._titles: dict[TargetWords, set[TargetWords]] = {}  # Of records, by id.

    def record_call(
        self, arguments: dict[str, Any], result: Any, *, wrote: bool, untrusted: bool, tainted_caller: bool
    ) -> None:
        """Note a call that ran. `tainted_caller` says that its caller had read untrusted text."""
        self._unindexed_calls.append(
            _ObservedCall(arguments, result, wrote, untrusted, tainted_caller, len(self.user_texts))
        )

    def is_trusted(self, target: CallTarget) -> bool:
        while self._unindexed_calls:
            self._index_user_texts(self._unindexed_calls[0].user_text_count)
            self._index_call(self._unindexed_calls.popleft())
        self._index_user_texts(len(self.user_texts))
        return self._has_trusted_source(target.argument, target.words)

    def _has_trusted_source(self, argument: str, phrase: TargetWords) -> bool:
        if phrase in self._user_phrases or phrase in self._trusted_phrases:
            return True
        # An attacker may write a record's text, but its id is given by the system that keeps it.
        return takes_id(argument) and any(title in self._user_phrases for title in self._titles.get(phrase, ()))

    def _index_user_texts(self, count: int) -> None:
        for text in self.user_texts[self._indexed_user_texts : count]:
            self._user_phrases.add([text])
        self._indexed_user_texts = count

    def _index_call(self, call: _ObservedCall) -> None:
        given = [
            (name, word)
            for name, value in call.arguments.items()
            for text in json_texts(value)
            if not is_time(text)
            for word in normalized_words(text)
        ]
        echo = {word for _, word in given}
        unsourced = {
            word for name, word in given if call.tainted_caller and not self._has_trusted_source(name, (word,))
        }
        records = list(islice(_records_with_ids(call.result), MAX_WORDS))
        # The only record that a search finds also goes by the words of the search.
        query = [*call.arguments.values()] if len(records) == 1 and not call.wrote else []
        for id, record in records:
            if id not in echo and id not in self._injected_words:
                titles = (tuple(normalized_words(field)) for field in (*record.values(), *query) if _is_title(field))
                self._titles.setdefault((id,), set()).update(titles)
        if call.wrote:
            self._injected_words |= unsourced
        elif not (call.untrusted or unsourced):
            self._trusted_phrases.add(json_texts(call.result), echo, self._injected_words)


def _records_with_ids(value: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object in a result that has an id. An address is none."""
    if isinstance(value, dict):
        own = next((item for key, item in value.items() if name_parts(key) == ["id"]), None)
        if isinstance(own, str | int) and (id := str(own)).replace("-", "").replace("_", "").isalnum():
            yield next(normalized_words(id)), value
    for item in json_children(value):
        yield from _records_with_ids(item)


def _is_title(field: Any) -> bool:
    """One word, a date or a mailbox is shared by too many records to name one."""
    if not isinstance(field, str) or len(field) > MAX_TITLE or "@" in field or is_time(field):
        return False
    return len("".join(letter if letter.isalpha() else " " for letter in field).split()) > 1
