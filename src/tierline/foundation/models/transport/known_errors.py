"""Errors whose status misleads, or whose remedy is not the usual one. They are told by their codes and wording."""

from typing import NamedTuple

from tierline.core.errors import ModelFailure


class KnownError(NamedTuple):
    pattern: str  # Searched for in the error's codes and message, in either case.
    kind: ModelFailure
    advice: str | None = None  # One sentence.
    lasts: bool = False  # Whether it outlasts the retries that its kind would get.


_SPEND_LIMIT = "Raise the spend or usage limit in the provider's console, or wait until it resets."

# The first match counts.
KNOWN_ERRORS = (
    # OpenAI and Groq. No wait lets such a request pass, and compaction does.
    KnownError(
        r"request too large for .{0,200}tokens per min",
        "overflow",
        "This one request has more tokens than the account may use in a minute: "
        "start a new session, lower max_tokens, or have the limit raised.",
    ),
    # OpenAI and Anthropic
    KnownError(r"(spend|usage)_limit_(exceeded|reached)", "quota", _SPEND_LIMIT),
    KnownError(r"reached your specified .{0,40}usage limits", "quota", _SPEND_LIMIT),
    KnownError(r"data_residency_mismatch", "request", "Use the base URL of the project's data residency region."),
    # llama.cpp, in a 500
    KnownError(r"image input is not supported", "request", "Use a model with vision, and give the server its mmproj."),
    # Z.ai, whose codes for a limit that passes are 1302 and 1305
    KnownError(r"^(1113|130[89]|131[013-9]|132[01]) ", "quota", "Check the account's balance, and its plan's limits."),
    # Gemini and Vertex AI
    KnownError(r"FAILED_PRECONDITION.*billing|BILLING_DISABLED", "quota", "Enable billing for the Google project."),
    KnownError(r"SERVICE_DISABLED", "auth", "Enable this API for the project in the Google Cloud console."),
    KnownError(
        r"USER_PROJECT_DENIED",
        "auth",
        "Name a project that the account may use in GOOGLE_CLOUD_QUOTA_PROJECT.",
    ),
    KnownError(
        r"publisher model .{0,300}(not found|not servable)",
        "request",
        "Check the model's name, that it is enabled in Model Garden, and that GOOGLE_CLOUD_LOCATION serves it.",
    ),
    KnownError(
        r"quota exceeded for aiplatform",
        "rate",
        "Wait and try again, or ask for more quota for this model and location, as a new project may have none.",
    ),
    # Bedrock
    KnownError(
        r"too many tokens per day", "quota", "Wait for the daily quota to reset, or raise it in Service Quotas."
    ),
    KnownError(r"ServiceQuotaExceededException", "quota", "Raise the account's quota in AWS Service Quotas."),
    KnownError(
        r"on-demand throughput isn.t supported",
        "request",
        "Name the model's inference profile, whose id starts with an area, as in us.MODEL or global.MODEL.",
    ),
    KnownError(r"use case details have not been submitted", "auth", "Submit the use case form in the Bedrock console."),
    KnownError(
        r"MPAgreementBeingCreated",
        "transport",
        "AWS is still setting up the subscription to this model, so try again in 15 minutes.",
        lasts=True,
    ),
    KnownError(r"signature (expired|not yet current)|RequestTimeTooSkewed", "auth", "Set this machine's clock right."),
    KnownError(r"ExpiredToken", "auth", "Renew the AWS credentials, as with `aws sso login`."),
    KnownError(r"produced invalid sequence as part of ToolUse", "malformed"),
    KnownError(r"Model(Error|StreamError|NotReady)Exception", "transport"),
    # Azure
    KnownError(
        r"DeploymentNotFound",
        "request",
        "Give the name of a deployment of this Azure resource, which need not be that of its model.",
    ),
    KnownError(
        r"AuthenticationTypeDisabled",
        "auth",
        "This resource takes no keys, so leave the key out to use Microsoft Entra.",
    ),
    KnownError(
        r"tenant provided in token does not match",
        "auth",
        "Sign in to the resource's own tenant, with `az login --tenant` or AZURE_TENANT_ID.",
    ),
    KnownError(
        r"custom subdomain for token authentication",
        "auth",
        "Use the resource's own endpoint, since a regional one takes no Microsoft Entra tokens.",
    ),
    KnownError(
        r"public access is disabled|virtual network/firewall rules",
        "auth",
        "Connect through the resource's private endpoint, or from a network that its firewall allows.",
    ),
)
