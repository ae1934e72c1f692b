"""Tokenization for full-text search. Texts and queries are split alike, and no query text is read as syntax."""

import re
import unicodedata

TOKENIZER = "porter unicode61 remove_diacritics 2"
MAX_WORDS = 64  # Different words of one query that are looked for.

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_CJK_RANGES = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_CJK_RANGES}]|[^\\W_{_CJK_RANGES}]+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_STOP_WORDS_TEXT = """
    a about also am an and any are as at be been but by can could did do does for from had has have how i if in into is
    it its me my of on or our please should so some that the their them there these they this those to us was we were
    what when where which who will with would you your
"""
_STOP_WORDS = frozenset(_STOP_WORDS_TEXT.split())


def split_identifier(name: str) -> str:
    """A name as the words that it is made of: `get_userID` is `get user ID`."""
    return " ".join(_CAMEL_CASE_BOUNDARY.sub(" ", word) for word in _WORD.findall(name))


def indexable_text(text: str) -> str:
    """What to index. A camel-case word is there whole and in parts, so that `github` and `hub` both find GitHub."""
    words = " ".join(_WORD.findall(unicodedata.normalize("NFKC", text)))
    camel_case = (word for word in words.split() if not word[1:].islower() and _CAMEL_CASE_BOUNDARY.search(word))
    return " ".join([words, *(_CAMEL_CASE_BOUNDARY.sub(" ", word) for word in camel_case)])


def fts_query(query: str) -> str:
    """An FTS5 expression for any word of `query` that tells texts apart. It is empty if the query has no word."""
    return " OR ".join(f'"{word}"' for word in significant_words(query)[:MAX_WORDS])


def significant_words(text: str) -> list[str]:
    """The different words of a text, without the commonest, unless those are all that it has."""
    words = list(dict.fromkeys(indexable_text(text).lower().split()))
    return [word for word in words if word not in _STOP_WORDS] or words
