"""What a store needs: its protocol, and the optional parts for memory and the usage ledger."""

from tierline.core.ledger import Reservation, UsageLedger
from tierline.core.memory import MemoryNote, MemoryStore
from tierline.core.records import StoredRecord
from tierline.core.store import InboxMessage, Lease, SessionSummary, Store, StoreNotification

__all__ = [
    "InboxMessage",
    "Lease",
    "MemoryNote",
    "MemoryStore",
    "Reservation",
    "SessionSummary",
    "Store",
    "StoreNotification",
    "StoredRecord",
    "UsageLedger",
]
