"""Google's Application Default Credentials, from google-auth, which is imported at first use."""

from typing import Any

from tierline.foundation.models.credentials.error_text import exception_chain, redacted_error_summary
from tierline.foundation.models.credentials.token_cache import CloudToken
from tierline.foundation.models.transport.failures import ProviderFailure
from tierline.foundation.models.transport.network import certificate_file

SIGN_IN_ADVICE = "Run `gcloud auth application-default login`, or name a key file in GOOGLE_APPLICATION_CREDENTIALS."


class GoogleTokenSource:
    def __init__(self, scope: str) -> None:
        self._scope = scope or "https://www.googleapis.com/auth/cloud-platform"
        self._credentials: Any = None
        self._project: str | None = None

    def fetch(self) -> CloudToken:
        import google.auth
        import requests
        from google.auth.transport.requests import Request

        with requests.Session() as session:
            session.verify = certificate_file() or True
            request = Request(session)
            if self._credentials is None:
                self._credentials, self._project = google.auth.default([self._scope], request)
            credentials = self._credentials
            credentials.refresh(request)
        headers = {"authorization": f"Bearer {credentials.token}"}
        if credentials.quota_project_id:
            headers["x-goog-user-project"] = credentials.quota_project_id
        project = self._project or credentials.quota_project_id or ""
        return CloudToken(
            principal=project,  # Vertex AI's limits are the project's.
            secrets=(credentials.token,),
            needs_renewal=lambda: not credentials.valid,
            headers=headers,
            project=project,
        )

    def explain(self, error: Exception) -> ProviderFailure:
        from google.auth import exceptions

        # The later arguments of its errors are the token server's whole response.
        reason = redacted_error_summary(str(error.args[0] if error.args else ""))
        description = f"needs Google credentials, which could not be had ({reason})"
        unreachable = any(isinstance(cause, exceptions.TransportError) for cause in exception_chain(error))
        if unreachable or getattr(error, "retryable", False):
            return ProviderFailure("transport", description)
        return ProviderFailure("auth", description, SIGN_IN_ADVICE)
