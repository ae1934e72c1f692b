"""Microsoft Entra tokens, from azure-identity's default chain, which is imported at first use."""

import logging
import os
import re
import time
from typing import Any

from tierline.foundation.models.credentials.error_text import redacted_error_summary
from tierline.foundation.models.credentials.token_cache import CloudToken
from tierline.foundation.models.transport.failures import ProviderFailure
from tierline.foundation.models.transport.network import certificate_file

SIGN_IN_ADVICE = "Run `az login`, or set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET."
RENEWAL_MARGIN = 300  # Seconds before a token expires at which azure-identity renews it.
# The chain keeps only the wording of its members' errors.
_TRANSIENT_ERROR = re.compile(
    r"Failed to establish a new connection|Failed to resolve|Connection (aborted|reset|refused)|timed out"
    r"|temporarily.unavailable|server_error|HTTP Error: 5\d\d|too many 5\d\d",
    re.IGNORECASE,
)
_NULL_HANDLER = logging.NullHandler()


class AzureTokenSource:
    def __init__(self, scope: str) -> None:
        # Python would print its warnings, which repeat our error, and also when a gateway needs no token.
        logging.getLogger("azure.identity").addHandler(_NULL_HANDLER)
        self._scope = scope or "https://cognitiveservices.azure.com/.default"
        self._chain: Any = None

    def fetch(self) -> CloudToken:
        from azure.identity import DefaultAzureCredential

        if self._chain is None:
            self._chain = DefaultAzureCredential(
                connection_verify=certificate_file() or True,
                # Else Microsoft's public host is asked about the user's own authority, which a private cloud prevents.
                disable_instance_discovery=bool(os.environ.get("AZURE_AUTHORITY_HOST")),
            )
        issued = self._chain.get_token_info(self._scope)
        renew_at = min(issued.refresh_on or issued.expires_on, issued.expires_on - RENEWAL_MARGIN)
        return CloudToken(
            principal="",  # The limits are the deployment's, whoever calls it.
            secrets=(issued.token,),
            needs_renewal=lambda: time.time() >= renew_at,
            headers={"authorization": f"Bearer {issued.token}"},
        )

    def explain(self, error: Exception) -> ProviderFailure:
        # The chain stops at the first member that is set up and fails, so the last one that it lists matters.
        attempts = re.findall(r"^\t(\w+Credential: .*)", str(error), re.MULTILINE)
        reason = attempts[-1] if attempts else str(error)
        description = f"needs a Microsoft Entra token, which could not be had ({redacted_error_summary(reason)})"
        if _TRANSIENT_ERROR.search(reason):
            return ProviderFailure("transport", description)
        return ProviderFailure("auth", description, SIGN_IN_ADVICE)
