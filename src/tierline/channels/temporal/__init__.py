"""The engine that hands sessions to Temporal, which says who runs one and when. The journal stays the only authority.

Only ids and times cross Temporal, so what it forgets or repeats costs time and nothing else. The other side
is in `temporal_worker`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tierline.core.errors import UsageError
from tierline.core.store import Store
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.foundation.system.extras import require_extra

if TYPE_CHECKING:
    from tierline.channels.temporal.client import TemporalEngine

DEFAULT_TASK_QUEUE = "tierline"


def create_temporal_engine(address: str, queue: str, store: Store) -> TemporalEngine:
    """Nothing connects until it is used."""
    require_extra("temporal", "Running on Temporal", "temporalio")
    if isinstance(store, InMemoryStore):
        raise UsageError("No other process can reach a store in memory. Name a shared one with --store.")
    from tierline.channels.temporal.client import TemporalEngine

    return TemporalEngine(address, queue)
