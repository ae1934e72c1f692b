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
from tierline.orchestration.workflows.flowgram.document import FlowGramDocumentError

__all__ = [
    "AgentStoppedError",
    "BudgetShareError",
    "ConflictError",
    "FlowGramDocumentError",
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
