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
from tierline.foundation.models.transport.known_errors import KNOWN_ERRORS, KnownError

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
    "quota": (
        r"insufficient[_ ](quota|balance|credits)|credit balance is too low|billing_(error|hard_limit)"
        r"|credit_balance_exhausted|exceeded_current_quota"
    ),
    "auth": r"API_KEY_INVALID|API key not valid|(invalid|incorrect)[_ ]api[_ ]key",
    "overflow": (
        r"context[_ ](length|window|size|limit)|(prompt|input) is too long|maximum prompt length"
        r"|exceeds the maximum number of tokens|request_too_large|reduce the length of the messages"
        r"|input tokens exceeded|number of tokens allowed"
    ),
    "malformed": r"tool_use_failed|json_validate_failed|(failed to parse|error parsing) tool call",
    "refusal": r"content_filter|content_policy|policy_violation|bio_policy|invalid_prompt",
}
# An error inside a 200 has no status, but its name stands for one.
_STATUS = {
    "authentication": 401,
    "permission|accessdenied": 403,
    "rate_limit|too_many_requests|throttling": 429,
    "invalid|validation|image|data_residency": 400,
    "not_?found": 404,
}
_DAILY_QUOTA = KnownError("", "quota", "Wait for the daily quota to reset, or move the project to a higher tier.")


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
    is_silence: bool = False  # Whether the request was sent, and the server then said nothing for too long.


def reported(body: bytes, status: int | None = None, headers: Mapping[str, str] | None = None) -> Fault:
    """Read an error response or, without a `status`, an error that arrived inside a 200."""
    text, headers = body[:MAX_ERROR].decode(errors="replace"), headers or {}
    error = _innermost(text)
    aws_name = headers.get("x-amzn-errortype", "").partition(":")[0]
    names = [str(name) for name in (error.get("code"), error.get("type"), error.get("status"), aws_name) if name]
    message = next(filter(None, map(error.get, ("message", "Message", "detail", "error"))), text or aws_name)
    if isinstance(more := error.get("metadata"), dict) and more.get("raw"):  # A gateway quotes its upstream there.
        message = f"{message}: {more['raw']}"
    what = f"answered {status}: {message}" if status else f"reported an error: {message}"
    status = status or _status(error, " ".join(names))
    words = " ".join([*names, *_detailed_codes(error), str(message)])
    known = _known(words, text)
    kind = known.kind if known else _kind(status, words)
    code = next((name for name in names if not name.isdigit()), None)
    retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    if kind in ("quota", "overflow") or (known and known.lasts):
        retry = False  # A server that goes by the status alone says to retry these too.
    advice = known.advice if known else None
    return Fault(kind, what, advice, status=status, code=code, retry_after=_wait(headers, text), retry=retry)


def _detailed_codes(error: dict[str, Any]) -> list[str]:
    """Anthropic has one object of details, and Google a list of them."""
    details = error.get("details")
    objects = [detail for detail in (details if isinstance(details, list) else [details]) if isinstance(detail, dict)]
    return [str(detail[key]) for detail in objects for key in ("error_code", "reason") if key in detail]


def _known(words: str, text: str) -> KnownError | None:
    # Gemini words a day's limit like a minute's, and only the name of the quota tells them apart.
    if re.search(r'"quotaId":\s*"\w*PerDay', text):
        return _DAILY_QUOTA
    return next((known for known in KNOWN_ERRORS if re.search(known.pattern, words[:2000], re.IGNORECASE)), None)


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
    return next((status for word, status in _STATUS.items() if re.search(word, names, re.IGNORECASE)), 500)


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
