"""Every error that the runtime raises on purpose. Each message says what happened and what to do next."""

from typing import TYPE_CHECKING, Literal, get_args

if TYPE_CHECKING:
    from tierline.core.messages import Usage
    from tierline.core.results import StopReason

Outcome = Literal["ok", "error", "denied", "unknown", "cancelled"]
ModelFailure = Literal["auth", "quota", "rate", "transport", "overflow", "refusal", "malformed", "request"]


class TierlineError(Exception):
    """Something that the user can put right, so a channel shows the message and no traceback."""


class UsageError(TierlineError, ValueError):
    """An argument, setting or command that cannot be accepted."""


class NotFoundError(UsageError):
    """There is no such session, agent or question, or none that this caller may know of. In HTTP it is a 404."""


class ForbiddenError(UsageError):
    """The caller lacks a role. In HTTP it is a 403."""


class ConflictError(UsageError):
    """The session's state does not allow the command, as when a question was answered already. In HTTP it is a 409."""


class SessionBusyError(TierlineError):
    """Another run holds the session."""


class StoreError(TierlineError):
    """The journal cannot be read or written."""


class ToolError(TierlineError):
    """A call did not succeed. The message goes to the model as it stands.

    A tool raises it with `outcome="unknown"` when it cannot tell whether its effect took place.
    """

    def __init__(self, message: str, *, outcome: Outcome = "error") -> None:
        if outcome not in get_args(Outcome):  # It may be a slip for "unknown", so it must not count as a failure.
            message = f"{message} (Its outcome {outcome!r:.40} is none of {', '.join(get_args(Outcome))}.)"
            outcome = "unknown"
        super().__init__(message)
        self.outcome = outcome


class Retry(ToolError):
    """Raised by a validator or a tool, to send the model's answer or call back to it with this message.

    Example:
        raise Retry("Order at most 10 units.")
    """


class BudgetShareError(ToolError):
    """A step has spent the share of the budget that `Context.with_budget_share` gave it. The run itself can go on."""


class ServerUnavailableError(ToolError):
    """A server that the agent requires did not answer. If that ends the run, its cause is "server"."""


class AgentStoppedError(TierlineError):
    """An agent cannot reach an answer. That ends the run if it is the root, and is an error result if not."""

    def __init__(
        self, message: str, status: Literal["limit", "failed"] = "failed", cause: "StopReason | None" = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.cause = cause


class ModelError(TierlineError):
    """A model request failed.

    `status` and `code` are the server's own, `retry_after` is the wait that it asked for, in seconds, and `usage` is
    what it counted all the same. `transient` says whether the same request may succeed in a moment.
    `unmetered` says that the server was at work on a reply, and may charge for more than `usage`.
    """

    def __init__(
        self,
        message: str,
        *,
        kind: ModelFailure = "request",
        retry_after: float | None = None,
        status: int | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.status = status
        self.code = code
        self.transient = kind in ("rate", "transport", "malformed")
        self.usage: Usage | None = None
        self.unmetered = False
        self.timed_out = False  # Whether the server did not answer within the model's timeout.
        self.advice: str | None = None  # The remedy that ends the message, unless that is the usual one for `kind`.

    @property
    def outage(self) -> bool:
        """Whether the fault lies with the service or the account, and not with this conversation."""
        return self.kind in ("rate", "transport", "auth", "quota")


def describe_error(error: BaseException) -> str:
    """Our own errors read as sentences; any other needs its type to make sense."""
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(describe_error, error.exceptions))
    try:
        words = str(error)
    except Exception:
        return type(error).__name__
    return words if isinstance(error, TierlineError) else f"{type(error).__name__}: {words}".removesuffix(": ")


describe = describe_error  # The name under which it was first released.
