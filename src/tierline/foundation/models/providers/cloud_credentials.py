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
from tierline.foundation.models.credentials.token_cache import (
    CloudToken,
    CloudTokenCache,
    CloudTokenSource,
    TokenCacheKey,
    get_token_cache,
)
from tierline.foundation.models.providers.catalogue import CLOUD_CREDENTIAL_LABELS, CloudName, ProviderConfig
from tierline.foundation.models.transport.failures import ProviderFailure
from tierline.foundation.models.transport.request_credential import RequestCredential, RequestSigner
from tierline.foundation.system.extras import require_extra
from tierline.foundation.system.hosts import is_loopback
from tierline.foundation.text.redaction import register_secrets


class CloudAuthLibrary(NamedTuple):
    source: Callable[[str], CloudTokenSource]
    extra: str
    modules: tuple[str, ...]  # A package stands before its modules, as looking for those imports it.
    variable_prefixes: tuple[str, ...]  # Of the environment variables that it reads.
    permission_advice: str  # For when the server rejects the credentials.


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
        config: ProviderConfig,
        base_url: str,
        *,
        optional: bool,
        timeout: float,
        path_prefix: Callable[[str], str],
    ) -> None:
        self._cloud = cloud
        self._library = CLOUD_AUTH_LIBRARIES[cloud]
        self._config = config
        self._base_url = base_url
        self._optional = optional
        self._timeout = timeout
        self._path_prefix = path_prefix
        self._unusable: ProviderFailure | None = None
        feature = f"{provider} without {config.key_names[0]}" if config.key_names else provider
        try:
            require_extra(self._library.extra, feature, *self._library.modules)
        except UsageError:
            if not optional:
                raise
            advice = f"Install tierline[{self._library.extra}] to use {CLOUD_CREDENTIAL_LABELS[cloud]}."
            self._unusable = ProviderFailure("auth", "", advice)

    async def get(self) -> RequestCredential:
        if reason := self._unusable or self._insecure_url:
            return self._without_token(reason, None)
        cache = get_token_cache(self._cache_key)
        token = cache.current()
        if self._optional and not token and cache.failure:  # A search takes seconds, so only a rejection repeats it.
            return self._without_token(cache.failure, cache)
        cached = token is not None
        try:
            token = token or await cache.renew(self._timeout)
            register_secrets(token.secrets)
            sign = self._signer(token)
        except ProviderFailure as failure:
            if self._optional:
                return self._without_token(failure, cache)
            raise self._with_api_key_advice(failure) from None
        identity = digest((self._base_url, self._cloud, token.principal))[:16]
        rejected = partial(self._token_rejected, cache, token, cached)
        prefix = self._path_prefix(token.project)
        return RequestCredential(identity, token.headers, token.secrets, sign, prefix, rejected)

    @cached_property
    def _cache_key(self) -> TokenCacheKey:
        prefixes = (*self._library.variable_prefixes, "HOME", "SSL_CERT_")
        variables = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
        scope = "" if self._cloud == "aws" else self._config.scope
        return TokenCacheKey(self._library.source, scope, digest(ascii(variables)))

    @cached_property
    def _insecure_url(self) -> ProviderFailure | None:
        url = URL(self._base_url)
        if url.scheme == "https" or is_loopback(url.host or ""):
            return None
        advice = "A cloud's credentials go to another machine only over HTTPS, so use an https URL."
        return ProviderFailure("auth", "", advice)

    @cached_property
    def _signing_scope(self) -> tuple[str, str] | ProviderFailure:
        try:
            service, region = aws.signing_scope(self._base_url, self._config.scope or "bedrock")
        except UsageError as error:
            return ProviderFailure("auth", "needs a signature for a region", str(error))
        if not region:
            return ProviderFailure("auth", "needs a signature for a region", aws.REGION_ADVICE)
        return service, region

    def _signer(self, token: CloudToken) -> RequestSigner | None:
        if token.aws_keys is None:
            return None
        if isinstance(scope := self._signing_scope, ProviderFailure):
            raise replace(scope)
        return partial(aws.sign_request, token.aws_keys, *scope)

    def _without_token(self, reason: ProviderFailure, cache: CloudTokenCache | None) -> RequestCredential:
        def rejected(failure: ProviderFailure) -> None:
            if cache:
                cache.discard(None)
            failure.description = f"{failure.description.rstrip('. ')}. No credentials were sent"
            if reason.description:
                failure.description += f": it {reason.description.replace('was not asked', 'got none')}"
            failure.kind = reason.kind
            failure.advice = self._with_api_key_advice(reason).advice

        identity = digest((self._base_url, ""))[:16]
        return RequestCredential(identity, path_prefix=self._path_prefix(""), on_rejected=rejected)

    def _token_rejected(
        self, cache: CloudTokenCache, token: CloudToken, cached: bool, failure: ProviderFailure
    ) -> None:
        cache.discard(token)
        failure.advice = failure.advice or self._library.permission_advice
        # A token can be revoked before its time, and another program can replace the keys in a file.
        if cached and (failure.status == 401 or (failure.code or "").startswith("ExpiredToken")):
            failure.retry = True

    def _with_api_key_advice(self, failure: ProviderFailure) -> ProviderFailure:
        if not (failure.kind == "auth" and failure.advice and self._config.key_names):
            return failure
        return replace(
            failure, advice=f"{failure.advice.rstrip('.')}; for an API key, set {self._config.key_names[0]}."
        )
