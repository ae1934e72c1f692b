"""`SignalReceipt`, which tells the sender of a signal what became of it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class SignalReceipt:
    """What became of a signal that a hub has stored.

    Attributes:
        status: "delivered" if a wait has taken it, "kept" if none has yet, or "repeat" if its key was used before.
        session: The session that has it, if this request gave it to one.

    Example:
        receipt = await hub.signal(Caller("payments", ["signaller"]), "paid:A-17", key="event-81")
        print(receipt.status, receipt.session)
    """

    status: Literal["delivered", "kept", "repeat"]
    session: str | None = None
