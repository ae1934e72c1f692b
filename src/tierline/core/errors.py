"""Every error that the runtime raises on purpose. Each message says what happened and what to do next."""

from typing import TYPE_CHECKING, Literal, get_args

if TYPE_CHECKING:
    from tierline.core.messages import Usage
    from tierline.core.results import StopReason

Outcome = Literal["ok", "error", "denied", "unknown", "cancelled"]
ModelFailure = Literal["auth", "quota", "rate", "transport", "overflow", "refusal", "malformed", "request"]


class TierlineError(Exception):
    """The base of Tierline's errors. Its message names the cause and the remedy, so show it without a traceback.

    A run that fails does not raise. It returns a `Result` whose `status` is "failed".

    Example:
        try:
            await agent.session("no-such-session").resume()
        except TierlineError as error:
            print(error)
    """


class UsageError(TierlineError, ValueError):
    """An argument, setting, file or command cannot be accepted. It is a `ValueError` too.

    Example:
        try:
            Budget(steps=-1)
        except UsageError as error:
            print(error)
    """


class NotFoundError(UsageError):
    """There is no such session, agent or question, or none that this caller may know of. In HTTP it is a 404.

    Example:
        try:
            await hub.result(caller, "no-such-session")
        except NotFoundError:
            print("There is no such ticket.")
    """


class ForbiddenError(UsageError):
    """The caller lacks a role. In HTTP it is a 403.

    Example:
        try:
            await hub.send(Caller("auditor", roles=["approver"]), "ticket-8", "Hello")
        except ForbiddenError as error:
            print(error)
    """


class ConflictError(UsageError):
    """The session's state does not allow the command, as when a question was answered already. In HTTP it is a 409.

    Example:
        manager = Caller("manager", roles=["approver"], tenant="north")
        await hub.answer(manager, "ticket-7", question.id, approve=True)
        try:
            await hub.answer(manager, "ticket-7", question.id, approve=False)
        except ConflictError:
            print("It has been answered already.")
    """


class SessionBusyError(TierlineError):
    """Another run holds the session, in this process or another. Wait for it, send it a message, or cancel it.

    Example:
        try:
            await session.run("Make it five units")
        except SessionBusyError:
            await session.send("Make it five units")
    """


class StoreError(TierlineError):
    """The store cannot be opened, read or written, or a journal is damaged. A custom store raises it too.

    Example:
        try:
            await Admin("README.md").sessions()
        except StoreError as error:
            print(error)
    """


class ToolError(TierlineError):
    """A call did not succeed. Raise it in a tool to give the model this message, and catch it around `Context.call`.

    Args:
        message: What the model is told, as it stands.
        outcome: Give "unknown" if the tool cannot tell whether its effect took place. A repeat of such a write needs a
            person's approval.

    Example:
        def cancel_order(number: int) -> str:
            raise ToolError(f"Order {number} has been shipped. Offer a return.")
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
        def at_most_ten(order: Order) -> Order:
            if order.units > 10:
                raise Retry("Order at most 10 units.")
            return order
    """


class BudgetShareError(ToolError):
    """A step has spent the share of the budget that `Context.with_budget_share` gave it. The run itself can go on.

    Example:
        try:
            notes = await ctx.with_budget_share(0.5).run_agent("search", "Find suppliers of A-17")
        except BudgetShareError:
            notes = "The search was cut short."
    """


class ServerUnavailableError(ToolError):
    """A server that the agent requires did not answer. If that ends the run, its cause is "server".

    Example:
        class Warehouse:
            async def tools(self, ctx: Context) -> list[Tool]:
                raise ServerUnavailableError("The warehouse does not answer. Start it, and resume.")
    """


class ResultLostError(ToolError):
    """A tool did run, and its result cannot be passed on."""


class ToolBugError(ToolError):
    """A call has failed for what is likely a bug: arguments that do not fit, or an error such as `NameError`."""


class AgentStoppedError(TierlineError):
    """An agent cannot reach an answer. That ends the run if it is the root, and is an error result if not.

    Args:
        message: Becomes the `error` of the `Result`.
        status: Becomes its `status`.
        cause: Becomes its `cause`.

    Example:
        class Closed(Plugin):
            async def around_run(self, ctx, proceed):
                raise AgentStoppedError("The shop is closed. Resume tomorrow.")
    """

    def __init__(
        self, message: str, status: Literal["limit", "failed"] = "failed", cause: "StopReason | None" = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.cause = cause


class ModelError(TierlineError):
    """A model request failed. `Model` and `Embedder` raise it, while an agent's run reports it in its `Result`.

    Args:
        message: What went wrong.
        kind: "auth", "quota", "rate", "transport", "overflow" (too long), "refusal", "malformed" (the reply) or
            "request".
        retry_after: The wait that the server asked for, in seconds.
        status: The HTTP status.
        code: The provider's own code for the error.

    Attributes:
        transient: Whether the same request may succeed in a moment.
        usage: What the server counted all the same.
        unmetered: Whether the server was at work on a reply, and may charge for more than `usage`.

    Example:
        try:
            await model.complete("Hello")
        except ModelError as error:
            print(error.kind, error.status, error.retry_after)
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
        self.transient: bool = kind in ("rate", "transport", "malformed")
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


def is_programming_error(error: BaseException) -> bool:
    """Whether it points to a bug, which a deploy may mend, as opposed to a failure that code raises on purpose."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_programming_error, error.exceptions))
    if isinstance(error, ToolError) and error.__cause__:  # As a graph reports the error of a node.
        return is_programming_error(error.__cause__)
    bugs = (NameError, AttributeError, TypeError, LookupError, ImportError, SyntaxError, ArithmeticError)
    return isinstance(error, (*bugs, NotImplementedError))


def may_be_bug(error: BaseException) -> bool:
    """As `is_programming_error`, but wider, for where a bug must not be taken for a deliberate failure."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(may_be_bug, error.exceptions))
    if isinstance(error, ToolBugError | UsageError | AssertionError) or type(error).__module__.startswith("pydantic"):
        return True
    return (
        may_be_bug(error.__cause__) if isinstance(error, ToolError) and error.__cause__ else is_programming_error(error)
    )


describe = describe_error  # The name under which it was first released.
