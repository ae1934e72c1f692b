"""What a store needs (its protocol, limits, errors and optional parts), and what `Admin` reads from one."""

from tierline.core.knowledge import KnowledgeChunk, KnowledgeDocument, KnowledgeFilter, KnowledgeStore, Passage
from tierline.core.ledger import PENDING_SECONDS, Reservation, UsageLedger
from tierline.core.limits import MAX_INBOX
from tierline.core.memory import MAX_NOTES, MemoryNote, MemoryStore, notes_full_error
from tierline.core.records import StoredRecord
from tierline.core.signals import (
    MAX_MAILBOX_BYTES,
    MAX_MAILBOX_SIGNALS,
    SignalMailbox,
    SignalWaiter,
    StoredSignal,
    mailbox_full_error,
)
from tierline.core.store import (
    InboxMessage,
    Lease,
    PagedStore,
    SessionSummary,
    Store,
    StoreNotification,
    TenantStore,
    inbox_full_error,
    lease_lost_error,
    page_length,
    session_busy_error,
)
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.governance.audit.cost import CostTotals
from tierline.governance.audit.cost_report import CostReport, CostRow
from tierline.orchestration.admin.retention import SessionErasure, UserErasure

__all__ = [
    "MAX_INBOX",
    "MAX_MAILBOX_BYTES",
    "MAX_MAILBOX_SIGNALS",
    "MAX_NOTES",
    "PENDING_SECONDS",
    "CostReport",
    "CostRow",
    "CostTotals",
    "InMemoryStore",
    "InboxMessage",
    "KnowledgeChunk",
    "KnowledgeDocument",
    "KnowledgeFilter",
    "KnowledgeStore",
    "Lease",
    "MemoryNote",
    "MemoryStore",
    "PagedStore",
    "Passage",
    "Reservation",
    "SessionErasure",
    "SessionSummary",
    "SignalMailbox",
    "SignalWaiter",
    "Store",
    "StoreNotification",
    "StoredRecord",
    "StoredSignal",
    "TenantStore",
    "UsageLedger",
    "UserErasure",
    "inbox_full_error",
    "lease_lost_error",
    "mailbox_full_error",
    "notes_full_error",
    "page_length",
    "session_busy_error",
]
