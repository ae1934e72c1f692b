"""Checks a request's key, bearer token or AWS signature. The signature follows AWS's Signature Version 4."""

import hashlib
import hmac
import re
from collections.abc import Callable
from dataclasses import dataclass
from email.message import Message as Headers
from urllib.parse import quote, unquote

from tierline.testing.strict.rules import RequestRejectedError, require
from tierline.testing.strict.services import MockedService

_ALGORITHM = "AWS4-HMAC-SHA256"
_SIGNATURE = re.compile(
    rf"{_ALGORITHM} Credential=[^/]+/(?P<scope>(?P<day>\d{{8}})/[a-z0-9-]+/(?P<service>[^/]+)/aws4_request), ?"
    r"SignedHeaders=(?P<headers>[^,]+), ?Signature=(?P<signature>[0-9a-f]{64})"
)
_KEY_HEADERS = ("x-api-key", "api-key", "x-goog-api-key")
# Where a cloud reads an API key, apart from Authorization.
_CLOUD_KEY_HEADERS = {
    "azure": "api-key",
    "azure-chat": "api-key",
    "azure-anthropic": "x-api-key",
    "bedrock-anthropic": "x-api-key",
    "bedrock-runtime-anthropic": "x-api-key",
    "vertex": "x-goog-api-key",
}


@dataclass(frozen=True)
class StrictCredentialChecker:
    """What the server takes as valid. With neither given, any credential of the right form will do."""

    token: str | Callable[[], str] | None = None
    aws_secret_key: str | None = None

    def check(self, service: MockedService, path: str, headers: Headers, body: bytes) -> None:
        authorization = headers.get("Authorization", "")
        if service.cloud == "aws" and authorization.startswith(_ALGORITHM):
            require(not headers["x-api-key"], "The request has both a signature and an API key.", "auth")
            require(self.aws_secret_key or self.token is None, "The bearer token is missing.", "auth")
            self._check_signature(service, path, headers, body)
            return
        scheme, _, bearer = authorization.partition(" ")
        bearer = bearer if scheme.lower() == "bearer" else ""
        names = [_CLOUD_KEY_HEADERS.get(service.name, "")] if service.cloud else _KEY_HEADERS
        key = next(filter(None, map(headers.get, names)), "")
        require(bearer or key or not service.cloud, "The request is missing an authentication token.", "auth")
        if self.token is None:
            require(not self.aws_secret_key, "The request is not signed.", "auth")
            return
        # Entra and Google issue tokens that are no API keys, and a key beside a token is read first.
        require(not key or service.cloud not in ("azure", "google"), "The API key is invalid.", "auth")
        valid = self.token() if callable(self.token) else self.token
        require((key or bearer) == valid, "The bearer token is invalid or has expired.", "auth")

    def _check_signature(self, service: MockedService, path: str, headers: Headers, body: bytes) -> None:
        found = _SIGNATURE.fullmatch(headers["Authorization"])
        if not found:
            raise _signature_error("The Authorization header is incomplete.", "IncompleteSignatureException")
        if found["service"] != service.signing_name:
            raise _signature_error(f"Credential should be scoped to correct service: '{service.signing_name}'.")
        signed = found["headers"].split(";")
        needed = {"host", "x-amz-date"}
        if "x-amz-security-token" in headers:
            needed.add("x-amz-security-token")
        if unsigned := sorted(needed - set(signed)):
            raise _signature_error(f"'{unsigned[0]}' must be a 'SignedHeader'.", "IncompleteSignatureException")
        if not headers.get("x-amz-date", "").startswith(found["day"]):
            raise _signature_error("Date in Credential scope does not match the date of the request.")
        if self.aws_secret_key is None:
            return
        request = _canonical_request(path, headers, signed, body)
        text = "\n".join([_ALGORITHM, headers["x-amz-date"], found["scope"], _sha256(request.encode())])
        key = f"AWS4{self.aws_secret_key}".encode()
        for step in (*found["scope"].split("/"), text):
            key = hmac.digest(key, step.encode(), "sha256")
        if key.hex() != found["signature"]:
            raise _signature_error("The request signature we calculated does not match the signature you provided.")


def _canonical_request(target: str, headers: Headers, signed: list[str], body: bytes) -> str:
    path, _, query = target.partition("?")
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    encoded = sorted((quote(unquote(name), safe=""), quote(unquote(value), safe="")) for name, _, value in pairs)
    values = {name: ",".join(" ".join(value.split()) for value in headers.get_all(name, ())) for name in signed}
    lines = [
        "POST",
        quote(path),  # Every service but S3 encodes the path a second time.
        "&".join(f"{name}={value}" for name, value in encoded),
        "".join(f"{name}:{value}\n" for name, value in sorted(values.items())),
        ";".join(sorted(signed)),
        _sha256(body),
    ]
    return "\n".join(lines)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _signature_error(message: str, code: str = "InvalidSignatureException") -> RequestRejectedError:
    return RequestRejectedError(message, "auth", code=code)
