"""The protocol of a policy: what the gateway asks about a call, and the decision that it gets back."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from tierline.core.tools import Tool

Verdict = Literal["allow", "ask", "deny"]
Containment = Literal["ask", "quiet", "off"]  # Of writes and sends after an untrusted read, the strictest first.


class CallPrincipal(Struct, frozen=True):
    """Who makes a call: the agents from the root down, and the roles of the run's user."""

    agents: tuple[str, ...] = ()
    roles: tuple[str, ...] = ()


class RateLimit(Struct, frozen=True):
    """All the calls that have a rate of this `name` share it."""

    name: str
    per_minute: int | None = None
    at_once: int | None = None


class PolicyDecision(Struct, frozen=True):
    verdict: Verdict
    rule: str  # What decided it, in words for the journal.
    expires: float | None = None  # Seconds from the question within which the call must be approved and start.
    approvers: tuple[str, ...] = ()  # Roles, all of which whoever approves must have.
    rates: tuple[RateLimit, ...] = ()
    by_rule: bool = False  # Whether a `Rule` decided it, as opposed to a list of names or a default.
    only_reads: bool = False  # Whether this call of a tool that can write is sure not to write or send.


class PolicyProtocol(Protocol):
    @property
    def redact(self) -> Sequence[str]:
        """Regular expressions for the secrets to keep out of the journal."""

    def decide(self, tool: Tool, arguments: dict[str, Any], caller: CallPrincipal, /) -> PolicyDecision: ...

    def containment(self, tool: Tool) -> Containment | None:
        """None leaves it to the policies above, and at the root means "ask"."""

    def lint(self, tools: Sequence[Tool], *, complete: bool) -> list[str]:
        """A sentence on each rule that matches none of the tools. Unless they are `complete`, only on likely slips."""
