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
from tierline.core.json_values import digest
from tierline.foundation.models.credentials import aws, azure, google
from tierline.foundation.models.credentials.credential import RequestCredential, RequestSigner
from tierline.foundation.models.credentials.token_cache import (
    CloudToken,
    CloudTokenCache,
    CloudTokenSource,
    TokenCacheKey,
    get_token_cache,
)
from tierline.foundation.models.providers.catalogue import CLOUD_CREDENTIAL_LABELS, CloudName, ProviderConfig
from tierline.foundation.models.transport.failures import ProviderFailure
from tierline.foundation.system.extras import require_extra
from tierline.foundation.system.hosts import is_loopback
from tierline.foundation.text.redaction import register_secrets


class CloudAuthLibrary(NamedTuple):
    source: Callable[[str], CloudTokenSource]
    extra: str
    modules: tuple[str, ...]  # A package stands before its modules, as looking for those imports it.
    variables: tuple[str, ...]  # How the names of those that it reads begin.
    permission: str  # What to check when the server rejects them.


CLOUD_AUTH_LIBRARIES: dict[CloudName, CloudAuthLibrary] = {
    "aws": CloudAuthLibrary(
        aws.AWSTokenSource,
        "bedrock",
        ("botocore",),
        ("AWS_", "BOTO_"),
        "Check that the AWS credentials are current, and that their IAM policy lets them invoke this model here.",
    ),
    "google": CloudAuthLibrary(
        google.GoogleTokenSource,
        "vertex",
        ("google", "google.auth", "requests"),
        ("GOOGLE_", "GCLOUD_", "GCE_", "CLOUDSDK_"),
        "Check that the project has the Vertex AI API enabled, and that the account has the role Vertex AI User in it.",
    ),
    "azure": CloudAuthLibrary(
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
        cloud: CloudName,
        entry: ProviderConfig,
        base_url: str,
        *,
        optional: bool,
        seconds: float,
        path_prefix: Callable[[str], str],
    ) -> None:
        self._cloud = cloud
        self._library = CLOUD_AUTH_LIBRARIES[cloud]
        self._entry = entry
        self._base_url = base_url
        self._optional = optional
        self._seconds = seconds
        self._path_prefix = path_prefix
        self._unusable: ProviderFailure | None = None
        feature = f"{provider} without {entry.key_names[0]}" if entry.key_names else provider
        try:
            require_extra(self._library.extra, feature, *self._library.modules)
        except UsageError:
            if not optional:
                raise
            advice = f"Install tierline[{self._library.extra}] to use {CLOUD_CREDENTIAL_LABELS[cloud]}."
            self._unusable = ProviderFailure("auth", "", advice)

    async def get(self) -> RequestCredential:
        if reason := self._unusable or self._in_the_clear:
            return self._without_token(reason, None)
        cache = get_token_cache(self._key)
        token = cache.current()
        if self._optional and not token and cache.failure:  # A search takes seconds, so only a rejection repeats it.
            return self._without_token(cache.failure, cache)
        cached = token is not None
        try:
            token = token or await cache.renew(self._seconds)
            register_secrets(token.secrets)
            sign = self._signer(token)
        except ProviderFailure as fault:
            if self._optional:
                return self._without_token(fault, cache)
            raise self._offering_a_key(fault) from None
        identity = digest((self._base_url, self._cloud, token.principal))[:16]
        rejected = partial(self._token_rejected, cache, token, cached)
        return RequestCredential(
            identity, token.headers, token.secrets, sign, self._path_prefix(token.project), rejected
        )

    @cached_property
    def _key(self) -> TokenCacheKey:
        starts = (*self._library.variables, "HOME", "SSL_CERT_")
        variables = sorted(item for item in os.environ.items() if item[0].startswith(starts))
        scope = "" if self._cloud == "aws" else self._entry.scope
        return TokenCacheKey(self._library.source, scope, digest(ascii(variables)))

    @cached_property
    def _in_the_clear(self) -> ProviderFailure | None:
        url = URL(self._base_url)
        if url.scheme == "https" or is_loopback(url.host or ""):
            return None
        return ProviderFailure(
            "auth", "", "A cloud's credentials go to another machine only over HTTPS, so use an https URL."
        )

    @cached_property
    def _signing_scope(self) -> tuple[str, str] | ProviderFailure:
        try:
            service, region = aws.signing_scope(self._base_url, self._entry.scope or "bedrock")
        except UsageError as error:
            return ProviderFailure("auth", "needs a signature for a region", str(error))
        return (
            (service, region)
            if region
            else ProviderFailure("auth", "needs a signature for a region", aws.REGION_ADVICE)
        )

    def _signer(self, token: CloudToken) -> "RequestSigner | None":
        if token.aws_keys is None:
            return None
        if isinstance(scope := self._signing_scope, ProviderFailure):
            raise replace(scope)
        return partial(aws.sign_request, token.aws_keys, *scope)

    def _without_token(self, reason: ProviderFailure, cache: CloudTokenCache | None) -> RequestCredential:
        def rejected(fault: ProviderFailure) -> None:
            if cache:
                cache.discard(None)
            fault.what = f"{fault.what.rstrip('. ')}. No credentials were sent"
            if reason.what:
                fault.what += f": it {reason.what.replace('was not asked', 'got none')}"
            fault.kind = reason.kind
            fault.advice = self._offering_a_key(reason).advice

        identity = digest((self._base_url, ""))[:16]
        return RequestCredential(identity, path_prefix=self._path_prefix(""), on_rejected=rejected)

    def _token_rejected(self, cache: CloudTokenCache, token: CloudToken, cached: bool, fault: ProviderFailure) -> None:
        cache.discard(token)
        fault.advice = fault.advice or self._library.permission
        # A token can be revoked before its time, and another program can replace the keys in a file.
        if cached and (fault.status == 401 or (fault.code or "").startswith("ExpiredToken")):
            fault.retry = True

    def _offering_a_key(self, fault: ProviderFailure) -> ProviderFailure:
        if not (fault.kind == "auth" and fault.advice and self._entry.key_names):
            return fault
        return replace(fault, advice=f"{fault.advice.rstrip('.')}; for an API key, set {self._entry.key_names[0]}.")
