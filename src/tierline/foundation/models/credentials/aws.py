"""AWS credentials from botocore's default chain, and Signature Version 4. botocore is imported at first use."""

import importlib.util
import os
import re
from collections.abc import Mapping
from typing import Any

from yarl import URL

from tierline.core.errors import UsageError, describe_error
from tierline.foundation.models.credentials.error_text import exception_chain, redacted_error_summary
from tierline.foundation.models.credentials.token_cache import CloudToken
from tierline.foundation.models.transport.failures import ProviderFailure
from tierline.foundation.models.transport.network import certificate_file

SIGN_IN_ADVICE = (
    "Run `aws sso login` or `aws configure`, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
)
REGION_ADVICE = "Set AWS_REGION, or give your AWS profile a region."
# Public, FIPS and VPC endpoints all have these two labels.
_BEDROCK_HOST = re.compile(r"(?:^|\.)bedrock-(runtime|mantle)(?:-fips)?\.([a-z]+(?:-[a-z]+)+-\d+)\.")


class AWSTokenSource:
    def __init__(self, scope: str) -> None:
        self._credentials: Any = None
        self._profile = ""

    def fetch(self) -> CloudToken:
        from botocore.exceptions import NoCredentialsError
        from botocore.session import Session

        if self._credentials is None:
            session = Session()
            if not session.get_config_variable("ca_bundle") and (bundle := certificate_file()):
                session.set_config_variable("ca_bundle", bundle)
            self._profile = f"{session.get_config_variable('profile')} {os.environ.get('AWS_ROLE_ARN')}"
            self._credentials = session.get_credentials()
        if self._credentials is None:
            raise NoCredentialsError
        keys = self._credentials.get_frozen_credentials()
        # A variable from a file with Windows line ends has a carriage return, which no header may hold.
        parts = {name: getattr(keys, name) for name in ("access_key", "secret_key", "token")}
        keys = keys._replace(**{name: value and value.strip() for name, value in parts.items()})
        return CloudToken(
            principal=self._profile if keys.token else keys.access_key,  # Temporary keys change at each renewal.
            secrets=(keys.secret_key, keys.token or ""),
            needs_renewal=getattr(self._credentials, "refresh_needed", lambda: False),
            aws_keys=keys,
        )

    def explain(self, error: Exception) -> ProviderFailure:
        from botocore import exceptions

        if isinstance(error, exceptions.NoCredentialsError):
            return ProviderFailure("auth", "needs AWS credentials, and none were found", SIGN_IN_ADVICE)
        description = f"needs AWS credentials, which could not be had ({redacted_error_summary(describe_error(error))})"
        network = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.MetadataRetrievalError)
        response = error.response if isinstance(error, exceptions.ClientError) else {}
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        throttled = "Throttl" in (response.get("Error", {}).get("Code") or "")
        if status >= 500 or throttled or any(isinstance(cause, network) for cause in exception_chain(error)):
            return ProviderFailure("transport", description)
        return ProviderFailure("auth", description, SIGN_IN_ADVICE)


def sign_request(
    keys: object, service: str, region: str, url: URL, headers: Mapping[str, str], body: bytes
) -> dict[str, str]:
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest

    request = AWSRequest("POST", str(url.with_query(None)), headers, body, params=list(url.query.items()))
    SigV4Auth(keys, service, region).add_auth(request)
    return dict(request.headers)


def signing_scope(base_url: str, service: str) -> tuple[str, str | None]:
    """The service and region to sign for. A host of Bedrock's own says both."""
    if named := _BEDROCK_HOST.search(URL(base_url).host or ""):
        return "bedrock" if named[1] == "runtime" else "bedrock-mantle", named[2]
    return service, default_region()


def default_region() -> str | None:
    variables = (os.environ.get(name, "").strip() for name in ("AWS_REGION", "AWS_DEFAULT_REGION"))
    region = next(filter(None, variables), None) or _region_of_profile()
    if region and not re.fullmatch(r"[A-Za-z0-9-]+", region):  # It becomes part of a host's name.
        raise UsageError(f"{region!r:.60} is not an AWS region. Set AWS_REGION to one such as us-east-1.")
    return region


def _region_of_profile() -> str | None:
    if not importlib.util.find_spec("botocore"):
        return None
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        region: str | None = Session().get_scoped_config().get("region")
    except BotoCoreError as error:
        raise UsageError(f"The AWS profile cannot be read ({error}). Check AWS_PROFILE and ~/.aws/config.") from None
    return region
