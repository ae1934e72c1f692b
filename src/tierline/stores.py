"""What a store needs: its protocol, limits and errors, and the optional paging, tenants, memory and ledger."""

from tierline.core.knowledge import KnowledgeChunk, KnowledgeDocument, KnowledgeFilter, KnowledgeStore, Passage
from tierline.core.ledger import PENDING_SECONDS, Reservation, UsageLedger
from tierline.core.limits import MAX_INBOX
from tierline.core.memory import MAX_NOTES, MemoryNote, MemoryStore, notes_full_error
from tierline.core.records import StoredRecord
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

__all__ = [
    "MAX_INBOX",
    "MAX_NOTES",
    "PENDING_SECONDS",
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
    "SessionSummary",
    "Store",
    "StoreNotification",
    "StoredRecord",
    "TenantStore",
    "UsageLedger",
    "inbox_full_error",
    "lease_lost_error",
    "notes_full_error",
    "page_length",
    "session_busy_error",
]
