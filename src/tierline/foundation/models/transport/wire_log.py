"""The opt-in wire log: one line of JSON for each raw request and each raw response."""

import json
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tierline.core.errors import UsageError
from tierline.foundation.text.redaction import REDACTION_MARK, SecretRedactor

_SAFE_HEADER_PREFIXES = (
    *("accept", "anthropic-", "content-", "retry-after", "user-agent", "x-ratelimit-", "x-request-id", "request-id"),
    *("x-amz-date", "x-amzn-errortype", "x-amzn-requestid", "x-goog-user-project", "x-server-timeout"),
)


class WireLog:
    def __init__(self, path: str, redactor: SecretRedactor) -> None:
        self._path = Path(os.path.expanduser(path)).absolute()
        self._redactor = redactor
        self._append(b"")

    def write(self, exchange_id: str, headers: Mapping[str, str], body: str, **fields: Any) -> None:
        """`exchange_id` pairs a response with its request. Only headers that are known to be harmless keep a value."""
        entry = {"at": datetime.now(UTC).isoformat(), "exchange": exchange_id, **fields}
        entry["headers"] = {
            name: value if name.lower().startswith(_SAFE_HEADER_PREFIXES) else REDACTION_MARK
            for name, value in headers.items()
        }
        entry["body"] = self._redactor.redact(body)
        self._append(f"{json.dumps(entry)}\n".encode())

    def _append(self, line: bytes) -> None:
        try:
            with open(self._path, "ab", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(line)
        except OSError as error:
            raise UsageError(f"The wire log {self._path} cannot be written ({error.strerror}). Name another.") from None
