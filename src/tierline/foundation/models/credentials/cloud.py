"""A cloud's default credentials, for one server.

Where they are optional, as at a user's own base URL, a request goes without them if there are none to be had.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from yarl import URL

from tierline.core.errors import UsageError
from tierline.core.values import digest
from tierline.foundation.extras import require_extra
from tierline.foundation.hosts import is_loopback
from tierline.foundation.models.catalogue import CLOUD_CREDENTIALS, Cloud, Entry
from tierline.foundation.models.credentials import aws, azure, google
from tierline.foundation.models.credentials.credential import Credential, Signer
from tierline.foundation.models.credentials.tokens import CacheKey, Token, TokenCache, TokenSource, token_cache
from tierline.foundation.models.transport.faults import Fault
from tierline.foundation.redaction import keep_secret


class Library(NamedTuple):
    source: Callable[[str], TokenSource]
    extra: str
    modules: tuple[str, ...]  # A package stands before its modules, as looking for those imports it.
    variables: tuple[str, ...]  # How the names of those that it reads begin.
    permission: str  # What to check when the server rejects them.


LIBRARIES: dict[Cloud, Library] = {
    "aws": Library(
        aws.AwsTokenSource,
        "bedrock",
        ("botocore",),
        ("AWS_", "BOTO_"),
        "Check that the AWS credentials are current, and that their IAM policy lets them invoke this model here.",
    ),
    "google": Library(
        google.GoogleTokenSource,
        "vertex",
        ("google", "google.auth", "requests"),
        ("GOOGLE_", "GCLOUD_", "GCE_", "CLOUDSDK_"),
        "Check that the project has the Vertex AI API enabled, and that the account has the role Vertex AI User in it.",
    ),
    "azure": Library(
        azure.AzureTokenSource,
        "azure",
        ("azure", "azure.identity"),
        ("AZURE_", "IDENTITY_", "MSI_"),
        "Check the token's tenant and scope, and that the identity has a role such as Cognitive Services User here.",
    ),
}


class CloudCredentials:
    def __init__(
        self,
        provider: str,
        cloud: Cloud,
        entry: Entry,
        base_url: str,
        *,
        optional: bool,
        seconds: float,
        path_prefix: Callable[[str], str],
    ) -> None:
        self._cloud = cloud
        self._library = LIBRARIES[cloud]
        self._entry = entry
        self._base_url = base_url
        self._optional = optional
        self._seconds = seconds
        self._path_prefix = path_prefix
        self._unusable: Fault | None = None
        feature = f"{provider} without {entry.key_names[0]}" if entry.key_names else provider
        try:
            require_extra(self._library.extra, feature, *self._library.modules)
        except UsageError:
            if not optional:
                raise
            advice = f"Install tierline[{self._library.extra}] to use {CLOUD_CREDENTIALS[cloud]}."
            self._unusable = Fault("auth", "", advice)

    async def get(self) -> Credential:
        if reason := self._unusable or self._in_the_clear:
            return self._without_token(reason, None)
        cache = token_cache(self._key)
        token = cache.current()
        if self._optional and not token and cache.failure:  # A search takes seconds, so only a rejection repeats it.
            return self._without_token(cache.failure, cache)
        cached = token is not None
        try:
            token = token or await cache.renew(self._seconds)
            keep_secret(token.secrets)
            sign = self._signer(token)
        except Fault as fault:
            if self._optional:
                return self._without_token(fault, cache)
            raise self._offering_a_key(fault) from None
        identity = digest((self._base_url, self._cloud, token.principal))[:16]
        rejected = partial(self._token_rejected, cache, token, cached)
        return Credential(identity, token.headers, token.secrets, sign, self._path_prefix(token.project), rejected)

    @cached_property
    def _key(self) -> CacheKey:
        starts = (*self._library.variables, "HOME", "SSL_CERT_")
        variables = sorted(item for item in os.environ.items() if item[0].startswith(starts))
        scope = "" if self._cloud == "aws" else self._entry.scope
        return CacheKey(self._library.source, scope, digest(ascii(variables)))

    @cached_property
    def _in_the_clear(self) -> Fault | None:
        url = URL(self._base_url)
        if url.scheme == "https" or is_loopback(url.host or ""):
            return None
        return Fault("auth", "", "A cloud's credentials go to another machine only over HTTPS, so use an https URL.")

    @cached_property
    def _signing_scope(self) -> tuple[str, str] | Fault:
        try:
            service, region = aws.signing_scope(self._base_url, self._entry.scope or "bedrock")
        except UsageError as error:
            return Fault("auth", "needs a signature for a region", str(error))
        return (service, region) if region else Fault("auth", "needs a signature for a region", aws.NAME_A_REGION)

    def _signer(self, token: Token) -> "Signer | None":
        if token.aws_keys is None:
            return None
        if isinstance(scope := self._signing_scope, Fault):
            raise replace(scope)
        return partial(aws.sign, token.aws_keys, *scope)

    def _without_token(self, reason: Fault, cache: TokenCache | None) -> Credential:
        def rejected(fault: Fault) -> None:
            if cache:
                cache.discard(None)
            fault.what = f"{fault.what.rstrip('. ')}. No credentials were sent"
            if reason.what:
                fault.what += f": it {reason.what.replace('was not asked', 'got none')}"
            fault.kind = reason.kind
            fault.advice = self._offering_a_key(reason).advice

        identity = digest((self._base_url, ""))[:16]
        return Credential(identity, path_prefix=self._path_prefix(""), on_rejected=rejected)

    def _token_rejected(self, cache: TokenCache, token: Token, cached: bool, fault: Fault) -> None:
        cache.discard(token)
        fault.advice = fault.advice or self._library.permission
        # A token can be revoked before its time, and another program can replace the keys in a file.
        if cached and (fault.status == 401 or (fault.code or "").startswith("ExpiredToken")):
            fault.retry = True

    def _offering_a_key(self, fault: Fault) -> Fault:
        if not (fault.kind == "auth" and fault.advice and self._entry.key_names):
            return fault
        return replace(fault, advice=f"{fault.advice.rstrip('.')}; for an API key, set {self._entry.key_names[0]}.")
