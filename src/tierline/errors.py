"""The errors that Tierline raises, and that tools, models and stores raise to it."""

from tierline.core.errors import (
    AgentStoppedError,
    BudgetShareError,
    ConflictError,
    ForbiddenError,
    ModelError,
    NotFoundError,
    Retry,
    ServerUnavailableError,
    SessionBusyError,
    StoreError,
    TierlineError,
    ToolError,
    UsageError,
)

__all__ = [
    "AgentStoppedError",
    "BudgetShareError",
    "ConflictError",
    "ForbiddenError",
    "ModelError",
    "NotFoundError",
    "Retry",
    "ServerUnavailableError",
    "SessionBusyError",
    "StoreError",
    "TierlineError",
    "ToolError",
    "UsageError",
]
