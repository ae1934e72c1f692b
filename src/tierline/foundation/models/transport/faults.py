"""Sorts what a server complains of into the few kinds that call for different action, whichever provider it is."""

import json
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from tierline.core.errors import ModelFailure

MAX_ERROR = 100_000  # Bytes of an error that are read.

ADVICE: dict[ModelFailure, str] = {
    "auth": "Check the API key.",
    "quota": "Check the account's credit.",
    "rate": "Wait and try again, or name a fallback model.",
    "transport": "Try again in a moment.",
    "overflow": "The conversation is too long for this model: start a new session, or use a model with more room.",
    "refusal": "Reword the request.",
    "malformed": "Try again, or use a stronger model.",
    "request": "Check the model's name and settings, and the base URL.",
}
# Words that say more than the status does. The first match counts.
_WORDS: dict[ModelFailure, str] = {
    "quota": r"insufficient[_ ](quota|balance|credits)|credit balance is too low|billing_(error|hard_limit)",
    "auth": r"API_KEY_INVALID|API key not valid|(invalid|incorrect)[_ ]api[_ ]key",
    "overflow": (
        r"context[_ ](length|window|size|limit)|(prompt|input) is too long|maximum prompt length"
        r"|exceeds the maximum number of tokens|request_too_large|reduce the length of the messages"
    ),
    "malformed": r"tool_use_failed|json_validate_failed|(failed to parse|error parsing) tool call",
    "refusal": r"content_filter|content_policy|policy_violation|bio_policy|invalid_prompt",
}
# An error inside a 200 has no status, but its name stands for one.
_STATUS = {"authentication": 401, "permission": 403, "rate_limit": 429, "invalid": 400, "not_found": 404}


@dataclass
class Fault(Exception):
    """A failure as the end of a sentence, which the endpoint begins with its address."""

    kind: ModelFailure
    what: str
    advice: str | None = None
    status: int | None = None
    code: str | None = None
    retry_after: float | None = None
    retry: bool | None = None  # Set if the server itself says whether to.
    of_the_line: bool = False  # Whether the connection failed, and not the server's work.


def reported(body: bytes, status: int | None = None, headers: Mapping[str, str] | None = None) -> Fault:
    """Read an error response or, without a `status`, an error that arrived inside a 200."""
    text, headers = body[:MAX_ERROR].decode(errors="replace"), headers or {}
    error = _innermost(text)
    names = [str(error[key]) for key in ("code", "type", "status") if error.get(key)]
    message = error.get("message") or error.get("detail") or error.get("error") or text
    if isinstance(more := error.get("metadata"), dict) and more.get("raw"):  # A gateway quotes its upstream there.
        message = f"{message}: {more['raw']}"
    what = f"answered {status}: {message}" if status else f"reported an error: {message}"
    status = status or _status(error, " ".join(names))
    # Gemini words a day's limit like a minute's, and only the name of the quota tells them apart.
    kind = "quota" if re.search(r'"quotaId":\s*"\w*PerDay', text) else _kind(status, " ".join([*names, str(message)]))
    code = next((name for name in names if not name.isdigit()), None)
    retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    return Fault(kind, what, status=status, code=code, retry_after=_wait(headers, text), retry=retry)


def _innermost(text: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    for key in (0, "response", "choices", 0, "error"):
        with suppress(LookupError, TypeError):
            if isinstance(found[key], dict | list) and found[key] and (key == "error" or "error" not in found):
                found = found[key]
    return found if isinstance(found, dict) else {}


def _status(error: dict[str, Any], names: str) -> int:
    for key in ("status_code", "code", "status"):
        if re.fullmatch(r"[45][0-9][0-9]", str(error.get(key))):
            return int(error[key])
    return next((status for word, status in _STATUS.items() if word in names.lower()), 500)


def _kind(status: int, words: str) -> ModelFailure:
    kind = next((kind for kind, pattern in _WORDS.items() if re.search(pattern, words, re.IGNORECASE)), None)
    if status == 429:  # Limits on tokens a minute are worded much like overflows.
        return "quota" if kind == "quota" else "rate"
    known: dict[int, ModelFailure] = {401: "auth", 402: "quota", 403: "auth", 413: "overflow"}
    return kind or known.get(status) or ("transport" if status in (408, 409) or status >= 500 else "request")


def _wait(headers: Mapping[str, str], body: str) -> float | None:
    """The seconds that the server asks for, in any of four ways."""
    delay = re.search(r'"retryDelay":\s*"([0-9.]{1,20})s"', body)
    after = headers.get("Retry-After", "")
    ways: tuple[Callable[[], float], ...] = (
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(after),
        lambda: max(0.0, parsedate_to_datetime(after).timestamp() - time.time()),
        lambda: float(delay[1] if delay else ""),
    )
    for read in ways:
        with suppress(ValueError, OverflowError):
            if 0 <= (seconds := read()) < float("inf"):
                return seconds
    return None
