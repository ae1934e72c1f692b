"""`ProviderFailure`, and the sorting of any provider's errors into the few kinds that need different action.

`KNOWN_ERRORS` lists the errors whose status misleads, or whose remedy is not the usual one. They are recognised by
their codes and wording.
"""

import json
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from tierline.core.errors import ModelFailure


class _KnownError(NamedTuple):
    pattern: str  # Searched for in the error's codes and message, in either case.
    kind: ModelFailure
    advice: str | None = None  # One sentence.
    persistent: bool = False  # Whether it outlasts the retries that its kind would get.


_SPEND_LIMIT_ADVICE = "Raise the spend or usage limit in the provider's console, or wait until it resets."

# The first match counts.
KNOWN_ERRORS = (
    # OpenAI and Groq. No wait lets such a request pass, and compaction does.
    _KnownError(
        r"request too large for .{0,200}tokens per min",
        "overflow",
        "This one request has more tokens than the account may use in a minute: "
        "start a new session, lower max_tokens, or have the limit raised.",
    ),
    # OpenAI and Anthropic
    _KnownError(r"(spend|usage)_limit_(exceeded|reached)", "quota", _SPEND_LIMIT_ADVICE),
    _KnownError(r"reached your specified .{0,40}usage limits", "quota", _SPEND_LIMIT_ADVICE),
    _KnownError(r"data_residency_mismatch", "request", "Use the base URL of the project's data residency region."),
    # llama.cpp, in a 500
    _KnownError(r"image input is not supported", "request", "Use a model with vision, and give the server its mmproj."),
    # Z.ai, whose codes for a limit that passes are 1302 and 1305
    _KnownError(r"^(1113|130[89]|131[013-9]|132[01]) ", "quota", "Check the account's balance, and its plan's limits."),
    # Gemini and Vertex AI
    _KnownError(r"FAILED_PRECONDITION.*billing|BILLING_DISABLED", "quota", "Enable billing for the Google project."),
    _KnownError(r"SERVICE_DISABLED", "auth", "Enable this API for the project in the Google Cloud console."),
    _KnownError(
        r"USER_PROJECT_DENIED", "auth", "Name a project that the account may use in GOOGLE_CLOUD_QUOTA_PROJECT."
    ),
    _KnownError(
        r"publisher model .{0,300}(not found|not servable)",
        "request",
        "Check the model's name, that it is enabled in Model Garden, and that GOOGLE_CLOUD_LOCATION serves it.",
    ),
    _KnownError(
        r"quota exceeded for aiplatform",
        "rate",
        "Wait and try again, or ask for more quota for this model and location, as a new project may have none.",
    ),
    # Bedrock
    _KnownError(
        r"too many tokens per day", "quota", "Wait for the daily quota to reset, or raise it in Service Quotas."
    ),
    _KnownError(r"ServiceQuotaExceededException", "quota", "Raise the account's quota in AWS Service Quotas."),
    _KnownError(
        r"on-demand throughput isn.t supported",
        "request",
        "Name the model's inference profile, whose id starts with an area, as in us.MODEL or global.MODEL.",
    ),
    _KnownError(
        r"use case details have not been submitted", "auth", "Submit the use case form in the Bedrock console."
    ),
    _KnownError(
        r"MPAgreementBeingCreated",
        "transport",
        "AWS is still setting up the subscription to this model, so try again in 15 minutes.",
        persistent=True,
    ),
    _KnownError(r"signature (expired|not yet current)|RequestTimeTooSkewed", "auth", "Set this machine's clock right."),
    _KnownError(r"ExpiredToken", "auth", "Renew the AWS credentials, as with `aws sso login`."),
    _KnownError(r"produced invalid sequence as part of ToolUse", "malformed"),
    _KnownError(r"Model(Error|StreamError|NotReady)Exception", "transport"),
    # Azure
    _KnownError(
        r"DeploymentNotFound",
        "request",
        "Give the name of a deployment of this Azure resource, which need not be that of its model.",
    ),
    _KnownError(
        r"AuthenticationTypeDisabled",
        "auth",
        "This resource takes no keys, so leave the key out to use Microsoft Entra.",
    ),
    _KnownError(
        r"tenant provided in token does not match",
        "auth",
        "Sign in to the resource's own tenant, with `az login --tenant` or AZURE_TENANT_ID.",
    ),
    _KnownError(
        r"custom subdomain for token authentication",
        "auth",
        "Use the resource's own endpoint, since a regional one takes no Microsoft Entra tokens.",
    ),
    _KnownError(
        r"public access is disabled|virtual network/firewall rules",
        "auth",
        "Connect through the resource's private endpoint, or from a network that its firewall allows.",
    ),
)


MAX_ERROR = 100_000  # Bytes of an error that are read.

DEFAULT_ADVICE: dict[ModelFailure, str] = {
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
_KIND_PATTERNS: dict[ModelFailure, str] = {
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
_STATUS_BY_ERROR_NAME = {
    "authentication": 401,
    "permission|accessdenied": 403,
    "rate_limit|too_many_requests|throttling": 429,
    "invalid|validation|image|data_residency": 400,
    "not_?found": 404,
}
_DAILY_QUOTA = _KnownError("", "quota", "Wait for the daily quota to reset, or move the project to a higher tier.")


@dataclass
class ProviderFailure(Exception):
    """`description` is the end of a sentence, which the endpoint begins with its address."""

    kind: ModelFailure
    description: str
    advice: str | None = None
    status: int | None = None
    code: str | None = None
    retry_after: float | None = None
    retry: bool | None = None  # Set if the server itself says whether to.
    connection_lost: bool = False  # As opposed to a failure that the server reported.
    timed_out: bool = False
    unmetered: bool = False  # Whether the server got the request and then fell silent, so that it may still charge.


def parse_provider_error(
    body: bytes, status: int | None = None, headers: Mapping[str, str] | None = None
) -> ProviderFailure:
    """Read an error response or, without a `status`, an error that arrived inside a 200."""
    text = body[:MAX_ERROR].decode(errors="replace")
    headers = headers or {}
    error = _innermost_error(text)
    aws_name = headers.get("x-amzn-errortype", "").partition(":")[0]
    names = [str(name) for name in (error.get("code"), error.get("type"), error.get("status"), aws_name) if name]
    message = next(filter(None, map(error.get, ("message", "Message", "detail", "error"))), text or aws_name)
    if isinstance(more := error.get("metadata"), dict) and more.get("raw"):  # A gateway quotes its upstream there.
        message = f"{message}: {more['raw']}"
    description = f"answered {status}: {message}" if status else f"reported an error: {message}"
    status = status or _infer_status(error, " ".join(names))
    words = " ".join([*names, *_detailed_codes(error), str(message)])
    known = _match_known_error(words, text)
    kind = known.kind if known else _classify_failure(status, words)
    code = next((name for name in names if not name.isdigit()), None)
    retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    if kind in ("quota", "overflow") or (known and known.persistent):
        retry = False  # A server that goes by the status alone says to retry these too.
    advice = known.advice if known else None
    return ProviderFailure(
        kind,
        description,
        advice,
        status=status,
        code=code,
        retry_after=_retry_after_seconds(headers, text),
        retry=retry,
    )


def _detailed_codes(error: dict[str, Any]) -> list[str]:
    """Anthropic has one object of details, and Google a list of them."""
    details = error.get("details")
    objects = [detail for detail in (details if isinstance(details, list) else [details]) if isinstance(detail, dict)]
    return [str(detail[key]) for detail in objects for key in ("error_code", "reason") if key in detail]


def _match_known_error(words: str, text: str) -> _KnownError | None:
    # Gemini words a day's limit like a minute's, and only the name of the quota tells them apart.
    if re.search(r'"quotaId":\s*"\w*PerDay', text):
        return _DAILY_QUOTA
    return next((known for known in KNOWN_ERRORS if re.search(known.pattern, words[:2000], re.IGNORECASE)), None)


def _innermost_error(text: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    for key in (0, "response", "choices", 0, "error"):
        with suppress(LookupError, TypeError):
            if isinstance(found[key], dict | list) and found[key] and (key == "error" or "error" not in found):
                found = found[key]
    return found if isinstance(found, dict) else {}


def _infer_status(error: dict[str, Any], names: str) -> int:
    for key in ("status_code", "code", "status"):
        if re.fullmatch(r"[45][0-9][0-9]", str(error.get(key))):
            return int(error[key])
    statuses = (status for name, status in _STATUS_BY_ERROR_NAME.items() if re.search(name, names, re.IGNORECASE))
    return next(statuses, 500)


def _classify_failure(status: int, words: str) -> ModelFailure:
    kind = next((kind for kind, pattern in _KIND_PATTERNS.items() if re.search(pattern, words, re.IGNORECASE)), None)
    if status == 429:  # Limits on tokens a minute are worded much like overflows.
        return "quota" if kind == "quota" else "rate"
    known: dict[int, ModelFailure] = {401: "auth", 402: "quota", 403: "auth", 413: "overflow"}
    default: ModelFailure = "transport" if status in (408, 409) or status >= 500 else "request"
    return kind or known.get(status, default)


def _retry_after_seconds(headers: Mapping[str, str], body: str) -> float | None:
    """The seconds that the server asks for, in any of four ways."""
    delay = re.search(r'"retryDelay":\s*"([0-9.]{1,20})s"', body)
    after = headers.get("Retry-After", "")
    parsers: tuple[Callable[[], float], ...] = (
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(after),
        lambda: max(0.0, parsedate_to_datetime(after).timestamp() - time.time()),
        lambda: float(delay[1] if delay else ""),
    )
    for parse in parsers:
        with suppress(ValueError, OverflowError):
            if 0 <= (seconds := parse()) < float("inf"):
                return seconds
    return None
